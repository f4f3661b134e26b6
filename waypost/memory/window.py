"""Keeps a prompt within its budget. It shrinks rarely and by a lot, as each change empties the provider's cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage

from waypost.memory.history import calls_of, is_note
from waypost.models.text import answer_text
from waypost.models.tokens import MESSAGE_TOKENS, count_messages, count_text
from waypost.plain import dumps, plain

CLEARED = "[This old result was cleared to save room."
RECENT_RESULTS = 0.25
"""The share of the room that the newest results keep when older ones are cleared."""
AFTER_CLEARING = 0.5
"""If clearing leaves more than this share in use, old turns are summarised too."""
AFTER_SUMMARY = 0.25
FROM_A_PERSON = "from_a_person"
"""A metadata key that marks a result which may hold a person's words. No call can fetch those again, so they stay."""
_WORTH_CLEARING = 200


@dataclass(frozen=True)
class Compaction:
    """The messages that stay, and the turns that a summary must stand in for."""

    kept: list[BaseMessage]
    dropped: list[BaseMessage]
    cleared: int


class Tally:
    """The tokens and call ids of a prompt's messages. Those mostly grow at the end, so only new ones are counted."""

    def __init__(self) -> None:
        self.tokens = 0
        self.call_ids: set[str] = set()
        self._counted: list[BaseMessage] = []

    def update(self, messages: list[BaseMessage]) -> Self:
        if messages[: len(self._counted)] != self._counted:
            self.tokens, self.call_ids, self._counted = 0, set(), []
        new = messages[len(self._counted) :]
        self.tokens += count_messages(new)
        self.call_ids.update(message.tool_call_id for message in new if isinstance(message, ToolMessage))
        self._counted += new
        return self


def head(text: str, tokens: int) -> str:
    """The longest start of `text` that takes about `tokens` at most."""
    text = text[: max(tokens, 0) * 6]
    while text and (size := count_text(text)) > tokens:
        text = text[: int(len(text) * tokens / size * 0.98)]
    return text


def compact(messages: Sequence[BaseMessage], room: int, goal_id: str | None) -> Compaction:
    """Clear old results; if that frees too little, drop old turns. The goal and the last turn stay."""
    turns = _turns(messages)
    slim = [turns[-1]]
    results = count_messages([message for message in turns[-1] if isinstance(message, ToolMessage)])
    for turn in reversed(turns[:-1]):
        results += count_messages(turn[1:])
        slim.append([turn[0], *map(_cleared, turn[1:])] if results > room * RECENT_RESULTS else turn)
    slim.reverse()

    sizes = [count_messages(turn) for turn in slim]
    total = sum(sizes)
    target = room * (AFTER_SUMMARY if total > room * AFTER_CLEARING else 1)
    kept: list[BaseMessage] = []
    dropped: list[BaseMessage] = []
    is_past_goal = False
    for whole, turn, size in zip(turns[:-1], slim, sizes, strict=False):
        is_past_goal |= turn[0].id == goal_id
        if turn[0].id == goal_id or isinstance(turn[0], SystemMessage):
            kept += turn
        # What is kept of earlier exchanges starts with the user's words, as some providers require.
        elif total > target or (dropped and not kept and not is_past_goal and isinstance(turn[0], AIMessage)):
            dropped += whole
            total -= size
        else:
            kept += turn
    before = set(map(id, messages))
    kept += _squeezed(turns[-1], room - count_messages(kept))
    return Compaction(kept, dropped, sum(id(message) not in before for message in kept))


def transcript(messages: Sequence[BaseMessage], tokens: int) -> str:
    """Messages as text of about `tokens` at most. The longest are cut first, then the oldest left out."""
    lines = [_line(message) for message in messages]
    sizes = [count_text(line) + 1 for line in lines]
    cap = max(sizes, default=0)
    while cap > 40 and sum(min(size, cap) for size in sizes) > tokens:
        cap = int(cap * 0.7)
    shown: list[str] = []
    for line, size in zip(reversed(lines), reversed(sizes), strict=True):
        if (tokens := tokens - min(size, cap)) < 0:
            break
        shown.append(line if size <= cap else head(line, cap - 2) + "…")
    return "\n".join(reversed(shown))


def as_data(label: str, text: str) -> str:
    """Fence text that came from users or tools, so that it cannot pass for instructions."""
    return f"<{label}>\n{text.replace(f'</{label}', f'< /{label}')}\n</{label}>"


def _turns(messages: Sequence[BaseMessage]) -> list[list[BaseMessage]]:
    """The messages in groups: each with the results and notes that follow it. Compaction never splits a group."""
    turns: list[list[BaseMessage]] = []
    for message in messages:
        if turns and (message.type == "tool" or is_note(message)):
            turns[-1].append(message)
        else:
            turns.append([message])
    return turns


def _pointer(message: BaseMessage) -> str:
    ref = message.response_metadata.get("ref")
    return f' read_result(ref="{ref}") has all of it.]' if ref else "]"


def _cleared(message: BaseMessage) -> BaseMessage:
    if FROM_A_PERSON in message.response_metadata:
        return message
    if message.type != "tool" or (isinstance(message.content, str) and len(message.content) < _WORTH_CLEARING):
        return message
    return message.model_copy(update={"content": CLEARED + _pointer(message), "artifact": None})


def _squeezed(turn: list[BaseMessage], room: int) -> list[BaseMessage]:
    if len(turn) == 1 or count_messages(turn) <= room:
        return turn
    each = (room - count_messages(turn[:1])) // (len(turn) - 1) - 40

    def cut(message: BaseMessage) -> BaseMessage:
        if message.type != "tool" or count_messages([message]) - MESSAGE_TOKENS <= max(each, 40):
            return message
        text = f"{head(message.text, each)}\n[This result was cut to save room.{_pointer(message)}"
        return message.model_copy(update={"content": text})

    return [turn[0], *map(cut, turn[1:])]


def _line(message: BaseMessage) -> str:
    if message.type == "tool":
        return f"result of {message.name}: {message.text}"
    calls = [f"calls {call['name']}({dumps(plain(call['args']))})" for call in calls_of(message)]
    who = {"ai": "assistant", "human": "note" if is_note(message) else "user"}.get(message.type, message.type)
    return f"{who}: {' '.join(filter(None, [answer_text(message), *calls]))}"
