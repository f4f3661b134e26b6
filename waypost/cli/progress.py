"""A run's progress: a line for each thing done and, on a terminal, a live view of what is under way."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from waypost.cli import text
from waypost.cli.lines import LABEL_WIDTH, MARKS, Line, Narrator
from waypost.cli.output import STYLES, Screen
from waypost.records import Event

TOKEN_LINES = 6
_INDENT = " " * (LABEL_WIDTH + 2)


class Progress:
    """`seen` is the number of the last stored event that it was given."""

    def __init__(self, screen: Screen, *, quiet: bool = False) -> None:
        self.screen = screen
        self.seen = 0
        self._quiet = quiet
        self._narrator = Narrator()
        self._busy: dict[str, str] = {}
        self._drafts: dict[str | None, str] = {}
        self._tokens = 0
        self._cost = 0.0
        self._began = time.monotonic()
        self._spinner = Spinner("dots", style="cyan")

    def add(self, event: Event, *, silently: bool = False) -> None:
        self.seen = event.seq or self.seen
        self._track(event)
        for line in self._narrator.tell(event):
            # Without a live view of the plan, its steps are told as they change.
            if not silently and (not line.is_minor or (line.label == "step" and not self.screen.is_terminal)):
                self.show(line)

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

    def _track(self, event: Event) -> None:
        data, worker = event.data, event.worker
        match event.type:
            case "token":
                self._drafts[worker] = (self._drafts.get(worker, "") + data["text"])[-2000:]
            case "token_reset" | "message":
                self._drafts.pop(worker, None)
            case "model":
                self._tokens += data.get("input_tokens", 0) + data.get("output_tokens", 0)
                self._cost += data.get("cost") or 0
            case "tool_started":
                self._busy[data["key"]] = f"{f'[{worker}] ' if worker else ''}{data['tool']}"
            case "task_started":
                self._busy[data["key"]] = f"[{worker}] {(data.get('args') or {}).get('task', '')}"
            case "tool_finished" | "task_finished" | "tool_error":
                self._busy.pop(data["key"], None)
                self._drafts.pop(worker, None)

    def _view(self) -> RenderableType:
        # Drawn from another thread, so each collection is copied first.
        rows = [
            Text(f"{MARKS[step['state']]} {text.line(step['title'])}", STYLES.get(step["state"], "dim"))
            for step in self._narrator.plans.get(None, ())
        ]
        rows += [Text(f"… {text.line(name, 200)}", "cyan") for name in self._busy.copy().values()]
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
        return Group(Text(), *rows[-max(self.screen.height - 4, 1) :], self._spinner)
