"""The minutes as Markdown, in the meeting's language. What people or the model said stays text."""

import html
import re
from collections.abc import Iterator

from examples.meeting_minutes.records import Item, Minutes, Source
from examples.meeting_minutes.text import one_line

# Markup, and what viewers turn into links or mentions by themselves.
_MARKUP = re.compile(r"[\\`*_\[\]~|$#@]|:(?=//)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= |$)", re.IGNORECASE)
_PHRASES = {
    "attendees": ("Attendees: {}", "参会人：{}"),
    "comma": (", ", "、"),
    "topics": ("Topics", "议题"),
    "decisions": ("Decisions", "决定"),
    "actions": ("Action items", "待办事项"),
    "risks": ("Risks", "风险"),
    "review": ("To check", "待核对"),
    "none": ("None.", "无。"),
    "action": ("Owner: {}. Due: {}.", "负责人：{}。期限：{}。"),
    "unsaid": ("not said", "未提及"),
    "unconfirmed": ("{} **(unconfirmed)**", "{} **（未确认）**"),
    "outsider": ("none ({} matches no single attendee)", "无（{} 无法对应到某位参会人）"),
    "changed": ("**Changed later**, at {}.", "**后有变更**，见{}。"),
    "turn": ("turn {}", "第 {} 条发言"),
    "line": ("line {}", "第 {} 行"),
    "quote": ("{}: “{}”", "{}：“{}”"),
    "noted": ("Noted there as: {}", "该处记为：{}"),
    "loose": ("In no item: {}", "未列入任何条目：{}"),
    "gap": ("**Turns {} to {} are not fully covered.**", "**第 {} 至 {} 条发言未完整整理。**"),
}


def render(minutes: Minutes) -> str:
    return "\n\n".join(_Page(minutes).blocks()) + "\n"


def _text(text: str) -> str:
    return html.escape(_MARKUP.sub(r"\\\g<0>", one_line(text)), quote=False)


class _Page:
    def __init__(self, minutes: Minutes) -> None:
        self.minutes = minutes

    def say(self, phrase: str, *values: object) -> str:
        return _PHRASES[phrase][self.minutes.language == "zh"].format(*values)

    def blocks(self) -> Iterator[str]:
        minutes, say = self.minutes, self.say
        yield f"# {_text(minutes.title)}"
        yield from (f"> {_text(line)}" for line in minutes.heading)
        yield say("attendees", say("comma").join(map(_text, minutes.attendees)) or say("unsaid"))
        review = [say("gap", gap.first_turn, gap.last_turn) for gap in minutes.gaps]
        review += [say("loose", self.quoted(source)) for source in minutes.loose_ends]
        if review:
            yield f"## {say('review')}"
            yield "\n".join(f"- {line}" for line in review)
        for section in ("topics", "decisions", "actions", "risks"):
            yield f"## {say(section)}"
            yield "\n".join("\n  - ".join(self.item(each)) for each in getattr(minutes, section)) or say("none")

    def item(self, item: Item) -> Iterator[str]:
        say = self.say
        yield f"- {_text(item.text)}"
        if item.kind == "action":
            nobody = say("outsider", _text(item.outsider)) if item.outsider else say("unsaid")
            owner = _text(item.owner) if item.owner else nobody
            due = _text(item.due) if item.due else say("unsaid")
            yield say(
                "action",
                owner if item.owner_confirmed else say("unconfirmed", owner),
                due if item.due_confirmed else say("unconfirmed", due),
            )
        if item.changed_at:
            yield say("changed", self.place(item.changed_at))
        for source in item.sources:
            yield self.quoted(source) + ("" if source.note == item.text else " " + say("noted", _text(source.note)))

    def place(self, source: Source) -> str:
        return source.time or (self.say("line", source.line) if source.line else self.say("turn", source.turn))

    def quoted(self, source: Source) -> str:
        return self.say("quote", f"{self.place(source)} {_text(source.speaker)}".strip(), _text(source.quote))
