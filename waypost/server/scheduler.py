"""The queue of a server without Redis: so many runs at once, and users take turns."""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass

from waypost.errors import Incompatible, NotFound, describe
from waypost.runs.runner import AsyncRunner
from waypost.storage.database import Row

logger = logging.getLogger("waypost")

RETRY_SECONDS = 5.0


@dataclass(frozen=True)
class Setback:
    """Why a run could not be driven when it had so many `events`, and until when it is left alone."""

    reason: str
    events: int
    until: float


class Scheduler:
    """It holds only what SQL already says is due, so a crash loses nothing: `sweep` finds it again."""

    def __init__(self, runner: AsyncRunner, concurrency: int, queue: int) -> None:
        self.setbacks: dict[str, Setback] = {}
        self._runner = runner
        self._concurrency = concurrency
        self._capacity = concurrency + queue
        self._lines: dict[str, deque[Row]] = {}
        self._waiting: set[str] = set()
        self._running: dict[str, asyncio.Task[None]] = {}
        self._again: dict[str, Row] = {}
        self._is_stopped = False

    @property
    def room(self) -> int:
        """How many more runs it can take."""
        return self._capacity - len(self._waiting) - len(self._running)

    @property
    def has_free_place(self) -> bool:
        return len(self._running) < self._concurrency

    async def put(self, run: Row) -> None:
        if run["id"] in self._running:
            self._again[run["id"]] = run  # Its drive may be letting go just now, and miss what is new.
        else:
            self._line_up(run)
            self._fill()

    async def sweep(self) -> None:
        """Take up what is due: after a restart, an expiry, or a change by another process."""
        limit = self._capacity + len(self.setbacks)
        due = await self._runner.due(limit=limit)
        if len(due) < limit:
            self.setbacks = {row["id"]: self.setbacks[row["id"]] for row in due if row["id"] in self.setbacks}
        for run in due:
            if run["id"] not in self._running:
                self._line_up(run)
        self._fill()

    def stop(self) -> None:
        """Begin no more runs. They stay queued in SQL, for the next server."""
        self._is_stopped = True

    def _line_up(self, run: Row) -> None:
        setback = self.setbacks.get(run["id"])
        if setback and setback.events == run["events"] and time.monotonic() < setback.until:
            return
        if run["id"] in self._waiting or run["workflow"] not in self._runner.workflows:
            return
        self._waiting.add(run["id"])
        line = self._lines.setdefault(run["user_id"], deque())
        # A run that has begun, and that someone may just have approved, goes before new ones.
        (line.appendleft if run["events"] > 1 else line.append)(run)

    def _fill(self) -> None:
        while self._lines and self.has_free_place and not self._is_stopped:
            user = next(iter(self._lines))
            line = self._lines.pop(user)
            run = line.popleft()
            if line:
                self._lines[user] = line
            self._waiting.remove(run["id"])
            self.setbacks.pop(run["id"], None)
            self._running[run["id"]] = asyncio.create_task(self._drive(run))

    async def _drive(self, run: Row) -> None:
        try:
            await self._runner.drive(run["id"])
        except NotFound:
            pass  # It was erased.
        except Exception as error:
            if not self._is_stopped:
                logger.warning("Run %s cannot go on now: %s", run["id"], describe(error))
            # This process's code will not change, so only news of the run is worth another try.
            is_final = isinstance(error, Incompatible)
            self.setbacks[run["id"]] = Setback(
                str(error) if is_final else "The server met an error, and will try again.",
                run["events"],
                float("inf") if is_final else time.monotonic() + RETRY_SECONDS,
            )
        finally:
            del self._running[run["id"]]
            if again := self._again.pop(run["id"], None):
                self._line_up(again)
            self._fill()
