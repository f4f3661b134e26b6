"""A run's progress: a line for each thing done and, on a terminal, a live view of what is under way."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from waypost import payloads
from waypost.cli import text
from waypost.cli.lines import LABEL_WIDTH, Line, line_of, plan_text
from waypost.cli.output import STYLES, Screen
from waypost.drawing.timeline import Entry, Items, Reading
from waypost.records import Event

TOKEN_LINES = 6
_INDENT = " " * (LABEL_WIDTH + 2)


class Progress:
    """`seen` is the number of the last stored event that it was given."""

    def __init__(self, screen: Screen, *, quiet: bool = False) -> None:
        self.screen = screen
        self.seen = 0
        self._quiet = quiet
        self._reading = Reading()
        self._drafts: dict[str | None, str] = {}
        self._items: Items | None = None
        self._tokens = 0
        self._cost = 0.0
        self._began = time.monotonic()
        self._spinner = Spinner("dots", style="cyan")

    def add(self, event: Event, *, silently: bool = False) -> None:
        self.seen = event.seq or self.seen
        self._follow_drafts(event)
        for entry in self._reading.add(event):
            self._tokens += entry.tokens or 0
            self._cost += entry.cost or 0
            # Without a live view of the plan, its steps are told as they change.
            if not silently and (not entry.is_minor or (entry.kind == "plan" and not self.screen.is_terminal)):
                self.show(line_of(entry))

    def count_items(self, counts: Mapping[str, int]) -> None:
        """Take the items of the run's `map`. A terminal has a bar, and anything else a line at each tenth."""
        before, self._items = self._items, (now := Items(counts))
        if not self.screen.is_terminal and (before is None or before.tenths != now.tenths):
            self.show(Line("items", str(now), "cyan"))

    def show(self, line: Line) -> None:
        if not self._quiet:
            self.screen.hang(line.head(), Text(line.body), clip=line.label in ("result", "done"))

    @contextmanager
    def live(self) -> Iterator[None]:
        if self._quiet or not self.screen.is_terminal:
            yield
            return
        self._began = time.monotonic()
        with Live(console=self.screen, get_renderable=self._view, transient=True, refresh_per_second=12):
            yield

    def _follow_drafts(self, event: Event) -> None:
        match event.payload:
            case payloads.Token(text=more):
                self._drafts[event.worker] = (self._drafts.get(event.worker, "") + more)[-2000:]
            case payloads.TokenReset() | payloads.Message() | payloads.Finished() | payloads.ToolError():
                self._drafts.pop(event.worker, None)

    def _view(self) -> RenderableType:
        # Drawn from another thread, so each collection is copied first.
        plan = self._reading.plans.get(None, ())
        rows = [Text(plan_text([step]), STYLES.get(step["state"], "dim")) for step in plan]
        rows += [Text(f"… {_under_way(entry)}", "cyan") for entry in self._reading.busy.copy().values()]
        room = max(self.screen.width - len(_INDENT), 10)
        for worker, draft in self._drafts.copy().items():
            if worker:
                rows.append(Text(text.line(f"[{worker}] {draft[-room // 2 :]}"), "italic"))
            else:
                rows += list(Text(text.prose(draft.strip()), "italic").wrap(self.screen, room))[-TOKEN_LINES:]
        rows = [Text.assemble(_INDENT, row, no_wrap=True, overflow="ellipsis") for row in rows]
        cost = f", {text.dollars(self._cost)}" if self._cost else ""
        status = f"{time.monotonic() - self._began:.0f} s, {text.count(self._tokens, 'token')}{cost}"
        self._spinner.update(text=Text(f"{status}. Ctrl-C pauses.", "dim"))
        return Group(Text(), *rows[-max(self.screen.height - 5, 1) :], *self._bar(), self._spinner)

    def _bar(self) -> list[RenderableType]:
        if (items := self._items) is None:
            return []
        row = Table.grid(padding=(0, 1))
        row.add_row(_INDENT[1:], ProgressBar(items.total, items.ended, width=20), Text(str(items), no_wrap=True))
        return [row]


def _under_way(entry: Entry) -> str:
    return text.line(f"{f'[{entry.worker}] ' if entry.worker else ''}{entry.name or entry.detail}", 200)
