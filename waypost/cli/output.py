"""Where text goes. Results go to standard output, and everything else to standard error."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from waypost.cli import text
from waypost.records import Run

STYLES = {
    "completed": "green", "done": "green", "approved": "green", "answered": "green", "happened": "green",
    "failed": "red", "cancelled": "red", "rejected": "red", "expired": "red", "unknown_outcome": "red",
    "waiting": "yellow", "paused": "yellow", "approval": "yellow", "question": "yellow", "stuck": "yellow",
    "sleeping": "blue", "running": "cyan", "queued": "cyan", "started": "cyan",
}  # fmt: skip


class Screen(Console):
    """A console that takes no markup. A reader that goes away, as `head` does, stops nothing."""

    def __init__(self, file: TextIO) -> None:
        super().__init__(file=file, markup=False, emoji=False, highlight=False)

    def on_broken_pipe(self) -> None:
        self.quiet = True
        discard(self.file)

    def say(self, *parts: str | Text | tuple[str, str]) -> None:
        """One line that is not wrapped, so that a command in it can be copied."""
        self.print(Text.assemble(*parts), soft_wrap=True)

    def hang(self, head: Text, body: Text, *, clip: bool = False) -> None:
        """`body` beside `head`. Its further lines are indented, so that none can pass for a line of ours."""
        room = max(self.width - head.cell_len, 10)
        lines: Iterable[Text] = body.split(allow_blank=True)
        if self.is_terminal and not clip:
            lines = body.wrap(self, room, overflow="fold")
        shown = []
        for number, each in enumerate(lines):
            if self.is_terminal and clip:
                each.truncate(room, overflow="ellipsis")
            shown.append(Text.assemble(" " * head.cell_len if number else head, each))
            shown[-1].rstrip()
        self.say(Text("\n").join(shown))

    def table(self, head: Sequence[str], rows: Iterable[Sequence[str]], *, clip: bool = True) -> None:
        """Columns that align by what a terminal draws. Only the last is ever cut."""
        cells = [[text.prose(cell).replace("\n", " ") for cell in row] for row in (head, *rows)]
        widths = [max(cell_len(row[column]) for row in cells) for column in range(len(head) - 1)]
        for number, row in enumerate(cells):
            start = Text(style="" if number else "bold")
            for title, cell, width in zip(head, row, widths, strict=False):
                style = STYLES.get(cell, "") if title in ("STATUS", "KIND") else ""
                start.append(cell + " " * (width - cell_len(cell) + 2), style)
            self.hang(start, Text(row[-1], "" if number else "bold"), clip=clip)


def stdout() -> Screen:
    return Screen(sys.stdout)


def stderr() -> Screen:
    return Screen(sys.stderr)


def note(message: str) -> None:
    stderr().say(text.line(message))


def write(result: str, end: str = "\n") -> None:
    try:
        print(result, end=end, flush=True)
    except BrokenPipeError:
        discard(sys.stdout)


def write_json(value: Any, indent: int | None = 2) -> None:
    encoded = text.literal(value, indent)
    is_utf8 = (sys.stdout.encoding or "").lower().replace("-", "") == "utf8"
    write(encoded if is_utf8 else json.dumps(json.loads(encoded), indent=indent))


def write_table(head: Sequence[str], rows: Iterable[Sequence[str]], if_none: str, *, clip: bool = False) -> None:
    if rows := list(rows):
        stdout().table(head, rows, clip=clip)
    else:
        note(if_none)


def discard(file: Any) -> None:
    """Python flushes once more at its exit, which must not fail again."""
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, file.fileno())
    os.close(null)


def run_data(run: Run, *, with_output: bool = False) -> dict[str, Any]:
    data = {each.name: getattr(run, each.name) for each in fields(run) if not each.name.startswith("_")}
    return data | {"output": run.output} if with_output else data
