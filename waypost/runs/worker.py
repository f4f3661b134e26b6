"""The scheduler of a worker or a server: it wakes what is due, drives so many runs at once, and does chores.

It holds only what SQL says is due, so a crash loses nothing. Redis, if there is one, only brings runs sooner.
"""

import asyncio
import contextvars
import logging
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

from waypost.errors import Incompatible, NotFound, StorageError, describe
from waypost.payloads import Emitted
from waypost.runs.registry import UnknownItem
from waypost.storage import user_quota
from waypost.storage.database import Row
from waypost.storage.runs import RunTx, app_of

if TYPE_CHECKING:
    from waypost.runs.queue import RedisQueue
    from waypost.runs.runner import AsyncRunner

logger = logging.getLogger("waypost")

Job = tuple[str, int]
"""A run's id, and its number of events when it became due."""

SWEEP_SECONDS = 1.0
POLL_SECONDS = 0.25
SWEEP_RUNS = 500
OFFER_AGAIN_SECONDS = 30.0
SETBACK_SECONDS = 5.0
INCOMPATIBLE_SETBACK_SECONDS = 300.0
RENEWAL_SECONDS = 2.0
LEARNING_AT_ONCE = 2
CHORES_AT_ONCE = 16
"""Of each other kind."""


@dataclass(frozen=True)
class Setback:
    """Why a run could not be driven here, and until when it is left alone."""

    reason: str
    until: float


async def work(runner: "AsyncRunner", stop: asyncio.Event) -> None:
    """Drive the runner's workflows until `stop` is set, then hand their runs over at a checkpoint."""
    await Worker(runner).serve(stop)


async def _due(runner: "AsyncRunner", limit: int) -> list[Row]:
    rows = await runner.due(limit=limit)
    if cap := runner.settings.worker.per_user:  # One user's backlog must not fill the list.
        rows = [row for row in rows if row["status"] == "running"]
        rows += await runner.services.store.db.read(lambda tx: user_quota.within(tx, cap, runner.apps, limit))
    return rows


def _redis_queue(runner: "AsyncRunner") -> "RedisQueue | None":
    return cast("RedisQueue", runner.queue) if runner.settings.redis else None


class Worker:
    """Drives up to `concurrency` runs at once. With 0, it only feeds the queue and does chores for other workers.

    A job from Redis is finished as soon as its run is in line here. From then on, the lease in SQL guards the run.
    Without Redis, the worker is itself the runner's queue, and takes runs from each user in turn.
    """

    def __init__(
        self,
        runner: "AsyncRunner",
        concurrency: int | None = None,
        *,
        grace: float | None = None,
        sweep: float | None = None,
    ) -> None:
        self.concurrency = runner.settings.worker.concurrency if concurrency is None else concurrency
        self.active: dict[Job, asyncio.Task[None]] = {}
        self.setbacks: dict[str, Setback] = {}
        self.is_serving = False
        self._runner = runner
        self._settings = runner.settings.worker
        self._grace = self._settings.grace if grace is None else grace
        self._sweep_seconds = sweep
        self._queue = _redis_queue(runner)
        self._orphans: list[Job] = []
        self._lines: dict[str, deque[Job]] = {}
        self._in_line: set[Job] = set()
        self._offers: asyncio.Queue[list[Row]] = asyncio.Queue()
        self._seen: dict[Job, float] = {}
        self._offered: dict[Job, float] = {}
        self._chores: dict[tuple[str, str, int], asyncio.Task[None]] = {}
        self._chores_due = asyncio.Event()
        self._room = asyncio.Event()
        self._freed = asyncio.Event()
        # Runs start in this context, so that they do not join the trace of the job that brought them.
        self._context = contextvars.copy_context()

    @property
    def load(self) -> int:
        """How many runs it drives or has in line."""
        return len(self.active) + len(self._in_line)

    async def serve(self, stop: asyncio.Event) -> None:
        runner = self._runner
        runner.learns_at_once, learned_at_once = False, runner.learns_at_once
        runner.services.store.listeners.append(self._on_events)
        # With no queue, the runner would drive each run that it makes due, such as a map's items, beyond `concurrency`.
        queue, runner.queue = runner.queue, runner.queue or self
        self.is_serving = True
        self._fill()
        tasks = [asyncio.create_task(each) for each in (stop.wait(), self._sweep_on(), self._do_chores())]
        jobs = [asyncio.create_task(self._take_jobs(app)) for app in runner.apps if self._queue and self.concurrency]
        if self._queue:
            jobs.append(asyncio.create_task(self._offer_on(self._queue)))
        try:
            ended, _ = await asyncio.wait(tasks + jobs, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                task.result()
        finally:
            self.is_serving = False
            self._room.set()
            for task in tasks + jobs:
                task.cancel()
            await self._hand_over()
            if jobs:
                from waypost.storage.redis import end

                await asyncio.wait(jobs, timeout=1)
                await end(*jobs)
            runner.services.store.listeners.remove(self._on_events)
            runner.learns_at_once, runner.queue = learned_at_once, queue

    async def put(self, run: Row) -> None:
        """Something has happened to the run, so it is worth a look even after a setback."""
        self.setbacks.pop(run["id"], None)
        if app_of(run) in self._runner.apps:
            self._line_up((run["id"], run["events"]), run["user_id"])
            self._fill()

    # Starting runs

    @property
    def _free(self) -> int:
        return self.concurrency - len(self.active) if self.is_serving else 0

    def _line_up(self, job: Job, user: str) -> None:
        if job not in self._in_line and job not in self.active:
            self._in_line.add(job)
            line = self._lines.setdefault(user, deque())
            # A run that has begun, and that someone may just have approved, goes before new ones.
            (line.appendleft if job[1] > 1 else line.append)(job)

    def _leave_line(self, taken: set[Job]) -> None:
        """Drop the jobs that other workers have taken. Trying to claim each would keep other runs waiting."""
        if taken := taken & self._in_line:
            self._in_line -= taken
            lines = {user: deque(job for job in line if job not in taken) for user, line in self._lines.items()}
            self._lines = {user: line for user, line in lines.items() if line}

    def _fill(self) -> None:
        """Start runs while there is room. A dead worker's go first, since they have waited for its lease to end."""
        while self._free and (self._orphans or self._lines):
            self._begin(self._orphans.pop(0) if self._orphans else self._next_in_line())
        (self._room.set if self._free or not self.is_serving else self._room.clear)()

    def _next_in_line(self) -> Job:
        line = self._lines.pop(user := next(iter(self._lines)))
        self._in_line.remove(job := line.popleft())
        if line:
            self._lines[user] = line
        return job

    def _begin(self, job: Job) -> None:
        if job not in self.active and not self._is_set_back(job[0]):
            self.setbacks.pop(job[0], None)
            self.active[job] = asyncio.create_task(self._drive(job), context=self._context.copy())

    def _is_set_back(self, run_id: str) -> bool:
        return run_id in self.setbacks and time.monotonic() < self.setbacks[run_id].until

    async def _drive(self, job: Job) -> None:
        runner, run_id, cap = self._runner, job[0], self._settings.per_user
        db = runner.services.store.db
        try:
            if cap and not await db.write(partial(user_quota.reserve, run_id=run_id, cap=cap), "quota"):
                self._offered.pop(job, None)
            elif self.is_serving:
                await runner.drive(run_id)
                if cap and self._queue:
                    await self._queue.put_all(
                        await db.read(lambda tx: user_quota.within(tx, cap, runner.apps, 1, run_id))
                    )
        except NotFound:
            pass  # It was erased.
        except UnknownItem as error:
            self.setbacks[run_id] = Setback(str(error), time.monotonic() + SWEEP_SECONDS)
        except Incompatible as error:
            logger.warning("%s This process leaves run %s to others.", error, run_id)
            self.setbacks[run_id] = Setback(str(error), time.monotonic() + INCOMPATIBLE_SETBACK_SECONDS)
        except Exception as error:
            if self.is_serving:
                logger.error("Run %s was not driven, and will be tried again: %s", run_id, describe(error))
            self.setbacks[run_id] = Setback(
                "It met an error, and will be tried again.", time.monotonic() + SETBACK_SECONDS
            )
        finally:
            del self.active[job]
            self._freed.set()
            self._fill()

    # Finding work

    async def _take_jobs(self, workflow: str) -> None:
        async def take(run_id: str, events: int) -> None:
            self._line_up((run_id, events), "")
            self._fill()
            await self._room.wait()  # A full worker leaves the next job to others.

        assert self._queue is not None
        await self._queue.serve(workflow, take, self._runner.settings.lease)

    async def _offer_on(self, queue: "RedisQueue") -> None:
        """Put due runs on the Redis queue. This is apart from the sweep, so that a slow Redis does not hold that up."""
        while True:
            await queue.put_all(await self._offers.get())

    @property
    def _polls(self) -> bool:
        return self._queue is None or not self._queue.link.is_up

    async def _sweep_on(self) -> None:
        while True:
            self._freed.clear()
            try:
                await self._sweep()
            except StorageError as error:
                logger.warning("Cannot look for due runs: %s", error)
                await asyncio.sleep(SWEEP_SECONDS)
            is_eager = self._polls and self.concurrency and not self._sweep_seconds
            await asyncio.sleep(POLL_SECONDS / 5 if is_eager else self._sweep_seconds or SWEEP_SECONDS)
            if is_eager:
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await self._freed.wait()

    async def _sweep(self) -> None:
        """Read from SQL what is due. Put it on the queue again, and start what the queue has failed to deliver."""
        due = await self._due()
        now = time.monotonic()
        self._leave_line(self._seen.keys() - due.keys())
        self._seen = {job: self._seen.get(job, now) for job in due}
        mine = self._runner.driver.drives if self.concurrency else ()
        orphans = [job for job, row in due.items() if row["status"] == "running" and job[0] not in mine]
        # While the database was away nobody could renew a lease, so live owners first get the time to.
        is_settled = now > self._runner.services.store.db.recovered_at + RENEWAL_SECONDS
        self._orphans = orphans if is_settled else []
        self._fill()

        queued = [job for job, row in due.items() if row["status"] == "queued" and job not in self.active]
        if self._runner.queue is self:
            for job in queued:
                self._line_up(job, due[job]["user_id"])
            self._fill()
        elif self._free:
            # With room here, a job that has not come is lost, or held by a worker that is frozen or full.
            missed = [job for job in queued if self._polls or self._seen[job] < now]
            for job in missed[: self._free]:
                self._begin(job)
            if missed:
                self._offered.clear()
            self._fill()
        if not self._polls and self._offers.empty():
            self._offered = {j: at for j, at in self._offered.items() if at > now - OFFER_AGAIN_SECONDS}
            new = [job for job in queued if job not in self._offered and job not in self.active]
            self._offered |= dict.fromkeys(new, now)
            self._offers.put_nowait([due[job] for job in new])

    async def _due(self) -> dict[Job, Row]:
        rows = await _due(self._runner, limit := SWEEP_RUNS + len(self.setbacks))
        if len(rows) < limit:
            self.setbacks = {row["id"]: self.setbacks[row["id"]] for row in rows if row["id"] in self.setbacks}
        return {(row["id"], row["events"]): row for row in rows if not self._is_set_back(row["id"])}

    async def _do_chores(self) -> None:
        chores = self._runner.chores

        async def do(key: tuple[str, str, int], chore: Row) -> None:
            try:
                with suppress(StorageError):  # It is still owed, and the sweep reports the cause.
                    await chores.do(chore)
                    self._chores_due.set()
            finally:
                del self._chores[key]

        while True:
            self._chores_due.clear()
            for kind in list(chores.handlers):
                most = CHORES_AT_ONCE if kind != "learn" else LEARNING_AT_ONCE if self._free else 0
                room = most - sum(key[0] == kind for key in self._chores)
                with suppress(StorageError):
                    due = await chores.due([kind], limit=most) if room > 0 else []
                    keyed = {(kind, chore["run_id"], chore["seq"]): chore for chore in due}
                    for key in [key for key in keyed if key not in self._chores][:room]:
                        self._chores[key] = self._runner.services.spawn(do(key, keyed[key]))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._chores_due.wait(), self._sweep_seconds or SWEEP_SECONDS)

    def _on_events(self, run: RunTx, events: list[Emitted]) -> None:
        if run.owes_chores:
            self._chores_due.set()

    # Stopping

    async def _hand_over(self) -> None:
        runner, grace = self._runner, self._grace
        deadline = time.monotonic() + grace
        for run_id, _ in self.active:
            if drive := runner.driver.drives.get(run_id):
                drive.stop("queued", grace)
        # Each run is offered as soon as it is let go, so that none waits for the slowest.
        while self.active:
            await asyncio.wait(self.active.values(), return_when=asyncio.FIRST_COMPLETED)
            await self._offer_all()
        await self._offer_all()
        # A write that outlived its time-out may yet settle its own unknown outcome.
        while runner.services.calls or any(kind == "learn" for kind, _, _ in self._chores):
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(POLL_SECONDS / 5)
        # A chore that is cut short stays owed.
        for task in list(self._chores.values()):
            task.cancel()

    async def _offer_all(self) -> None:
        if self._queue:
            with suppress(StorageError, TimeoutError):
                async with asyncio.timeout(2 * SWEEP_SECONDS):
                    due = await _due(self._runner, self.concurrency)
                    await self._queue.put_all([row for row in due if row["status"] == "queued"])
