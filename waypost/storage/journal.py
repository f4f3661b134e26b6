"""Commits a run's changes, and refuses them once its lease is lost."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import TypeVar

from waypost import payloads
from waypost.errors import Busy, NotFound
from waypost.plain import dumps, loads
from waypost.records import Usage
from waypost.storage import blobs, items, spending
from waypost.storage.blobs import MessageRefs
from waypost.storage.database import Row
from waypost.storage.runs import RunStore, RunTx

T = TypeVar("T")

_TOOL_CALLS, _SECONDS = map(Usage.__slots__.index, ("tool_calls", "seconds"))

is_loop_blocked: ContextVar[bool] = ContextVar("waypost_loop_is_blocked", default=False)
"""Set for work that runs on a loop of its own, while a blocking call in an async node holds up the run's loop."""


class LeaseLost(Busy):
    """The run has another owner now, or was cancelled."""


class Journal:
    """What is staged goes out, in order, with the next commit. If that fails, it stays staged."""

    def __init__(self, store: RunStore, row: Row) -> None:
        self.store = store
        self.run_id: str = row["id"]
        self.thread_id: str = row["thread_id"]
        self.fence: int = row["fence"]
        self.message_refs = MessageRefs()
        self.phase: str | None = row["phase"]
        self.on_pause: Callable[[], None] = lambda: None
        """Called when a commit finds that someone asked for a pause."""
        self.on_root_spent: Callable[[], None] = lambda: None
        """Called when a commit finds that a run whose item this is has met its cost limit."""
        self.items_cost: float = row["items_cost"]
        self.commits = 0
        self.last_event: int = row["events"]
        """The number of the run's newest event, as of the last commit."""
        self.holds_reply = False
        """A model's reply is staged: something paid for that a crash would lose."""
        self.spent_today = 0.0
        """The user's spending in all runs, as of the last commit that added to it."""
        self.enclosing_checkpoints: set[str] = set()
        """Those that nested graphs have stored checkpoints within."""
        self.charged = Usage(*loads(row["usage"]))
        """The run's usage, without the time of this attempt."""
        self._unsaved_cost = 0.0
        self._began = time.monotonic()
        self._staged: deque[Callable[[RunTx], object]] = deque()
        self._stagers: dict[Callable[[], None], None] = {}
        self._turns = asyncio.Lock()

    @property
    def seconds(self) -> float:
        """The run's working time so far."""
        return self.charged.seconds + time.monotonic() - self._began

    @property
    def is_dirty(self) -> bool:
        return bool(self._staged or self._stagers or self._turns.locked())

    def charge(self, usage: Usage) -> None:
        self.charged += usage
        self._unsaved_cost += usage.cost
        self.spent_today += usage.cost

    def stage(self, work: Callable[[RunTx], object]) -> None:
        self._staged.append(work)

    def take_back(self, work: Callable[[RunTx], object]) -> bool:
        """Drop what was staged. False means that a commit has it already."""
        if is_staged := work in self._staged:
            self._staged.remove(work)
        return is_staged

    def before_commit(self, stager: Callable[[], None]) -> None:
        """Call `stager` once, just before the next commit, so that only its newest state is encoded."""
        self._stagers[stager] = None

    def emit(self, payload: payloads.Payload, worker: str | None = None, message: str | None = None) -> None:
        self._staged.append(lambda run: run.emit(payload, worker, message))

    async def flush(self, point: str = "flush") -> None:
        await self.commit(lambda run: None, point)

    async def commit(self, work: Callable[[RunTx], T], point: str) -> T:
        """Commit what is staged and `work` as one, or raise `LeaseLost`.

        Once it has begun it is never abandoned, or nobody would know what is still staged. A cancellation that
        arrives meanwhile is raised at its end, since the next `await` may be outside the time-out that sent it.
        """
        # A commit that holds the lock on a blocked loop has reached the database already, and cannot let go.
        async with nullcontext() if is_loop_blocked.get() else self._turns:
            stagers, self._stagers = self._stagers, {}
            for stager in stagers:
                stager()
            staged = [self._staged.popleft() for _ in range(len(self._staged))]
            unwritten, phase = dict(self.message_refs.unwritten), self.phase
            usage, seconds, cost = self.charged.values(), round(self.seconds, 6), self._unsaved_cost
            self._unsaved_cost -= cost
            self.holds_reply = False
            cancellations = _cancellations()

            def transact(run: RunTx) -> tuple[T, RunTx, float | None, bool]:
                if run["fence"] != self.fence or run["status"] != "running":
                    raise LeaseLost(f"Run {run.id} is no longer this runner's: it is {run['status']}.")
                blobs.write(run.tx, self.thread_id, unwritten)
                # The run's own count of calls is kept where they begin, in the transaction.
                usage[_TOOL_CALLS], usage[_SECONDS] = loads(run["usage"])[_TOOL_CALLS], seconds
                run.set(usage=dumps(usage), phase=phase)
                for step in staged:
                    step(run)
                spent = spending.add(run.tx, run["user_id"], cost) if cost else None
                is_root_spent = bool(cost) and items.charge(run, cost)
                return work(run), run, spent, is_root_spent

            try:
                result, run, spent, is_root_spent = await self.store.change(self.run_id, transact, point, is_firm=True)
            except BaseException as error:
                self._staged.extendleft(reversed(staged))
                self._unsaved_cost += cost
                if isinstance(error, NotFound):
                    raise LeaseLost(f"Run {self.run_id} was erased.") from None
                raise
            self.commits += 1
            self.last_event = max(self.last_event, run["events"])
            for ref in unwritten:
                self.message_refs.unwritten.pop(ref, None)
            if spent is not None:
                self.spent_today = spent + self._unsaved_cost
            self.items_cost = run["items_cost"]
            if run["pause"]:
                self.on_pause()
            if is_root_spent:
                self.on_root_spent()
            if _cancellations() > cancellations:
                await asyncio.sleep(0)
            return result


def _cancellations() -> int:
    return task.cancelling() if (task := asyncio.current_task()) else 0


def count_tool_call(run: RunTx) -> None:
    """In the transaction in which it begins."""
    usage = loads(run["usage"])
    usage[_TOOL_CALLS] += 1
    run.set(usage=dumps(usage))


def add_usage(run: RunTx, usage: Usage) -> None:
    """Add to a run's stored usage from inside a transaction."""
    run.set(usage=dumps((Usage(*loads(run["usage"])) + usage).values()))
