"""A timeline's entries as lines for a terminal: the same in live progress and in `waypost show`."""

from dataclasses import dataclass

from rich.text import Text

from waypost.cli import text
from waypost.drawing.timeline import STEP_MARKS, Entry, Steps, Tone

LABEL_WIDTH = 9
_STYLES: dict[Tone, str] = {"plain": "dim", "info": "cyan", "good": "green", "warn": "yellow", "bad": "red"}


@dataclass(frozen=True)
class Line:
    """A labelled line. Its `body` has been escaped, and is safe to print."""

    label: str
    body: str = ""
    style: str = "dim"

    def head(self) -> Text:
        return Text.assemble((self.label.rjust(LABEL_WIDTH), f"bold {self.style}"), "  ")


def plan_text(steps: Steps) -> str:
    return "\n".join(f"{STEP_MARKS[step['state']]} {text.line(step['title'])}" for step in steps)


def line_of(entry: Entry, length: int | None = 300) -> Line:
    """Values are cut to `length` characters, except for a run's answer and its error."""
    until = f"until {text.when(entry.until)}" if entry.until else ""
    head = ", ".join(filter(None, [_subject(entry, length), *map(text.line, entry.notes), until]))
    body = ": ".join(filter(None, [head, _detail(entry, length)]))
    if entry.kind == "request":
        body += f" (request {entry.ref})"
    where = f"[{text.line(entry.worker)}] " if entry.worker else ""
    return Line(entry.label, where + body.replace("\n", f"\n{where}"), _STYLES[entry.tone])


def _subject(entry: Entry, length: int | None) -> str:
    if entry.name is None:
        return f"request {entry.ref}" if entry.kind == "decision" else ""
    if entry.kind not in ("call", "request"):
        return text.line(entry.name) if entry.kind == "model" else text.word(entry.name)
    whole = text.call(entry.name, entry.args)
    return whole if length is None or len(whole) <= length else whole[:length] + "…"


def _detail(entry: Entry, length: int | None) -> str:
    if entry.detail is None:
        return plan_text(entry.steps)
    if entry.kind == "said" and isinstance(entry.detail, str) and (length is None or entry.label == "answer"):
        return text.prose(entry.detail)
    return text.brief(entry.detail, None if entry.kind == "stop" else length)
