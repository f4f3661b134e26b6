"""`AsyncRunner`: the one implementation of everything that users do with runs."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, Unpack
from zoneinfo import ZoneInfo

from waypost import payloads
from waypost.errors import Incompatible, InvalidInput, NotFound
from waypost.plain import check_name, dumps, plain
from waypost.records import UNFINISHED, Event, Run, Schedule
from waypost.runs import lifecycle, schedules, starting
from waypost.runs.deciding import Decider
from waypost.settings import Settings, load_settings
from waypost.spelling import check_options, checks_options
from waypost.storage import items, retention, reversals, rewinds, waits
from waypost.storage.branches import Start
from waypost.storage.runs import RunTx

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings

    from waypost.graphs.definition import Definition
    from waypost.memory.retrieval import Reranker
    from waypost.models.choice import Model
    from waypost.runs.driver import Claim
    from waypost.runs.replay import Replay

logger = logging.getLogger("waypost")

RECOVER_AT_ONCE = 100
MAX_SIGNAL_BYTES = 1_000_000


class RunOptions(TypedDict, total=False):
    """The options of a new run. `AsyncRunner.run` describes them."""

    user: str | None
    roles: Iterable[str]
    thread: str | None
    context: Mapping[str, Any] | None
    key: str | None
    version: str | None
    stream_mode: str | Iterable[str]
    configurable: Mapping[str, Any] | None
    if_busy: str
    at: datetime | None
    by: str | None
    values: Mapping[str, bytes]
    start: Start | None
    """The server's own: what it keeps with a run for a client, and how that client's run begins."""
    before_storing: Callable[[str], Awaitable[None]] | None
    """Also the server's own. It is given the run's id, before any worker can find the run."""


@checks_options
class AsyncRunner(Decider):
    """Runs agents, teams and workflows on one database. Closing it stops its runs at a checkpoint.

    Args:
        *workflows: Those that it can run, and whose stored runs it can go on with.
        db: A file path or a postgresql:// URL. By default, `.waypost/waypost.db` in the project's folder.
        redis: A URL, for a queue and for limits that several processes share.
        lease: The seconds until a silent owner counts as dead.
        deps: Clients and secrets, which tools find in `ctx.deps`. They are never stored.
        embeddings: The embedder for memory and knowledge.
        reranker: What reorders their search results.
        settings: Used in place of the settings file and the `WAYPOST_*` variables.
    """

    def __init__(
        self,
        *workflows: "Definition",
        db: str | os.PathLike[str] | None = None,
        redis: str | None = None,
        lease: float | None = None,
        deps: Any = None,
        embeddings: "Embeddings | None" = None,
        reranker: "Reranker | None" = None,
        settings: Settings | None = None,
    ) -> None:
        settings = load_settings(settings, db=db and os.fspath(db), redis=redis, lease=lease)
        super().__init__(workflows, settings, deps, embeddings, reranker)

    # Starting

    async def run(self, workflow: "str | Definition", input: Any, **options: Unpack[RunOptions]) -> Run:
        """Drive a new run until it waits, sleeps or ends. Cancelling this call stops the run at a checkpoint.

        A run that fails is returned, not raised.

        Keyword Args:
            user: Whose run it is. Threads, keys, memories and budgets belong to their user.
            thread: Carries a conversation over several runs.
            key: The same key gives the same run, so that sending it twice is safe.
            if_busy: What to do if the thread has an unfinished run: "reject" (the default), "queue" or "interrupt".
            context: Plain data for instructions, tools and a graph's `Runtime.context`. It is stored.
            configurable: Plain data for a graph's config. It is stored.
            roles: The names that tools can require with `roles=`.
            version: The version of the agent or the workflow to use.
            stream_mode: Which of LangGraph's stream modes to keep as events.
            at: When to start, if not now.
            by: Who starts it, if that is not its user.
        """
        return await self._attend(await self._create(workflow, input, options, begins=self.queue is None))

    async def start(self, workflow: "str | Definition", input: Any, **options: Unpack[RunOptions]) -> Run:
        """Start a run in the background, and return at once. It takes the options of `run`."""
        run_id = await self._create(workflow, input, options)
        run = await self.get(run_id)
        await self._dispatch(run_id)
        return run

    async def stream(
        self, workflow: "str | Definition", input: Any, **options: Unpack[RunOptions]
    ) -> AsyncIterator[Event]:
        """Start a run, and yield its events and tokens until its next stop."""
        run_id = await self._create(workflow, input, options)
        async for event in self._stream(run_id):
            yield event

    async def schedule(
        self,
        name: str,
        workflow: "str | Definition",
        cron: str,
        *,
        input: Any = None,
        timezone: str | ZoneInfo = "UTC",
        until: datetime | None = None,
        **options: Unpack[RunOptions],
    ) -> Schedule:
        """Store a schedule, in place of any with this name. Each tick starts one run with `input` and `options`.

        A server, a worker, `wait` or `recover` starts it. Ticks that were missed in an outage start one run.
        """
        of_one_run = ("key", "at", "before_storing")
        shared = [each for each in RunOptions.__annotations__ if each not in of_one_run]
        check_options("A schedule", options, ["input", "timezone", "until", *shared])
        definition = self._definition_for(workflow, options)
        check = partial(schedules.check, self.services, definition, name, cron, input, timezone, until, options)
        columns = await self._registry.first_in_thread(definition, check)
        return await self.services.store.db.write(partial(schedules.save, columns=columns), "schedule")

    async def schedules(self, user: str | None = None) -> list[Schedule]:
        """The stored schedules, by name: one user's, or everyone's."""
        return await self._read(partial(schedules.listed, user=user))

    async def unschedule(self, name: str) -> None:
        """Delete a schedule, or raise `NotFound`. The runs that it has started go on."""
        check_name("name", name)
        await self.services.store.db.write(partial(schedules.delete, name=name), "schedule")

    # Control

    async def send(
        self, topic: str, value: Any, *, user: str | None = None, key: str | None = None, by: str | None = None
    ) -> None:
        """Store a signal for one `receive` in a run of this user's, however early. A repeated `key` is one signal."""
        self._check_open()
        for what, name in (("topic", topic), ("user", user), ("key", key), ("by", by)):
            if name is not None or what == "topic":
                check_name(what, name)
        if (value := plain(value)) is None:
            raise InvalidInput("A signal cannot be None, which is what receive() gives at its time-out. Send True.")
        if (size := len(dumps(value).encode())) > MAX_SIGNAL_BYTES:
            raise InvalidInput(
                f"The signal takes {size:,} bytes, and the limit is {MAX_SIGNAL_BYTES:,}. Send a reference to it."
            )
        send = partial(waits.send, user=user or "", topic=topic, value=value, key=key, by=by)
        if run_id := await self.services.store.db.write(send, "signal"):
            await self._fire(run_id)
            with suppress(NotFound):
                await self._leave(run_id)

    async def resume(self, run_id: str, *, by: str | None = None, wait: bool = True) -> Run:
        """Go on with a paused or failed run, or take over from a dead owner."""
        if (drive := self._drive_of(run_id)) and (drive.stop_as or (await self._row(run_id))["pause"]):
            drive.stop("paused", None)
            await asyncio.wait([drive.task])
        me = self.services.owner

        def revive(run: RunTx) -> None:
            if wait:
                self._registry.check_model(run)
            lifecycle.revive(run, self._code_for(run.tx, run, wait and run["status"] != "completed"), me, plain(by))

        if wait:
            await self._outwait_lease(run_id)
        await self._control(run_id, revive, "resume")
        return await self._attend(run_id) if wait else await self._leave(run_id)

    async def pause(self, run_id: str, *, by: str | None = None) -> Run:
        """Ask a run to stop before its next call. This returns at once; `wait` returns when it has stopped."""
        await self._control(run_id, lambda run: lifecycle.pause(run, self.services.owner, plain(by)), "pause")
        if drive := self._drive_of(run_id):
            drive.stop("paused", None)
        return await self.get(run_id)

    async def cancel(self, run_id: str, *, by: str | None = None) -> Run:
        """End a run for good. A write that has begun is not undone, and its result is still recorded."""
        await self._control(run_id, lambda run: lifecycle.cancel(run, plain(by)), "cancel")
        return await self.get(run_id)

    async def undo(self, run_id: str, *, by: str | None = None, wait: bool = True) -> Run:
        """Reverse a run's writes, newest first, after cancelling it if it is unfinished. See `undo_plan` first.

        The undo is a run of its own, which this returns, and there is one for each run. It asks a person about
        each write that it cannot reverse. Its output lists the calls that were "undone" and those "left".
        """
        self._check_open()
        if by is not None:
            check_name("by", by)
        original, _ = await self._read(lambda tx: (row := reversals.whole(tx, run_id), self._code_for(tx, row, wait)))
        new = starting.prepare_undo(original, by)

        def begin(run: RunTx) -> str:
            if run["events"] == 0:
                items.lock_from_below(run.tx, run_id)
                if (undone := run.other(run_id))["status"] == "completed":
                    lifecycle.cancel_items(undone, by)  # One that failed could be resumed, and write again.
                else:
                    lifecycle.cancel(undone, by)
                undone.emit(payloads.Undo(run=run.id, by=by))
            return starting.fill(run, new)

        undo_id = await self.services.store.change(lambda tx: starting.insert(tx, new), begin, "create")
        return await self._attend(undo_id) if wait else await self._leave(undo_id)

    async def recover(self) -> list[Run]:
        """Drive every run of this runner's workflows that is due and has no live owner. Paused runs stay paused."""
        slots = asyncio.Semaphore(RECOVER_AT_ONCE)

        async def take_up(run_id: str) -> Run | None:
            async with slots:
                try:
                    run = await self._go_on(run_id)
                    return await self._go_on_with_items(run_id) if run.progress else run
                except Incompatible as error:
                    logger.warning("%s", error)
                    return None

        # An item is taken up with its root, and one run's end can make the next on its thread due.
        found: dict[str, Run | None] = {}
        while due := await self._read_roots(await self.due()) - found.keys():
            found |= zip(ordered := sorted(due), await asyncio.gather(*map(take_up, ordered)), strict=True)
        for chore in await self.chores.due(limit=2**31):
            await self.chores.do(chore)
        return sorted(filter(None, found.values()), key=lambda run: run.created_at)

    # Looking back

    async def replay(self, run_id: str, *, allow_nodes: bool = False) -> "Replay":
        """Run today's code against a run's record, with no model call and no effect, up to the first difference."""
        from waypost.runs.replay import replay

        return await replay(self.services, self._registry, run_id, allow_nodes)

    async def fork(
        self,
        run_id: str,
        at: int = 0,
        *,
        input: Any = None,
        model: "Model | None" = None,
        allow_nodes: bool = False,
        by: str | None = None,
        wait: bool = True,
    ) -> Run:
        """Branch onto a new thread, keeping the run's first `at` turns. Their writes are not repeated.

        `input` replaces the run's input if `at` is 0, and otherwise is what the user says at that point.
        """
        from waypost.runs.forks import fork

        self._check_open()
        forked = await fork(self.services, self._registry, run_id, at, input, model, allow_nodes, by)
        return await self._attend(forked) if wait else await self._leave(forked)

    async def feedback(self, run_id: str, score: float, *, comment: str | None = None, by: str | None = None) -> None:
        """Rate a run. Versions are compared on the mean, and LangSmith gets it if the run was traced."""
        if not isinstance(score, int | float) or not abs(score) < 1e300:
            raise InvalidInput(f"A score is a number, such as 1 for good and 0 for bad, not {score!r}.")
        data = plain({"score": float(score), "comment": comment, "by": by})
        starting.check_size(self.services, "The comment", len(dumps(data)))
        await self.services.store.change(run_id, lambda run: run.emit(payloads.Feedback(**data)), "feedback")
        if link := await self._trace_link(run_id):
            from waypost.telemetry.tracing import send_feedback

            send_feedback(link, float(score), comment)

    async def prune(self, older_than: timedelta | float) -> int:
        """Delete the threads whose runs all ended that long ago, unless a write is unsettled. Counts the runs."""
        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        if not (isinstance(seconds, int | float) and seconds >= 0):
            raise InvalidInput(f"older_than={older_than!r} is not an age. Give seconds, or a timedelta.")
        total = 0
        while deleted := await self.services.store.db.write(lambda tx: retention.prune(tx, seconds), "prune"):
            total += deleted
        return total

    async def erase_user(self, user: str) -> int:
        """Cancel a user's runs, and erase them and all memories from the database's files. Counts the runs."""
        check_name("user", user)
        db, total = self.services.store.db, 0
        for status in UNFINISHED:
            for run in await self.runs(user=user, status=status):
                with suppress(InvalidInput):  # It completed meanwhile.
                    await self.cancel(run.id)
        while deleted := await db.write(lambda tx: retention.erase(tx, user), "erase"):
            total += deleted
        for forget in self.services.on_erase:
            forget(user)
        try:
            await self.services.controls.cache_forget(user)
            await self.memory.forget(user, scrub=False)
        finally:
            await db.scrub()
        return total

    async def restored(self, *, nothing_lost: bool = False) -> int:
        """Say that the database went back in time. Each next write of its runs is then verified, or asked about.

        `nothing_lost` takes that back, as after a failover to a synchronous replica. Counts the unfinished runs.
        """
        return await self.services.store.db.write(partial(rewinds.declare, has_lost=not nothing_lost), "restored")

    def _definition_for(self, workflow: "str | Definition", options: RunOptions) -> "Definition":
        self._check_open()
        if isinstance(workflow, str):
            return self._registry.named(workflow, options.get("version"))
        return self._registry.add(workflow)

    async def _create(
        self, workflow: "str | Definition", input: Any, options: RunOptions, *, begins: bool = False
    ) -> str:
        """Store a new run. If it `begins` here, the same commit claims it."""
        check_options("A run", options, RunOptions.__annotations__)
        definition = self._definition_for(workflow, options)
        given: dict[str, Any] = dict(options)
        before_storing = given.pop("before_storing", None)
        prepare = partial(starting.prepare, self.services, definition, input, **given)
        new = await self._registry.first_in_thread(definition, prepare)
        if before_storing:
            await before_storing(new.id)
        driver = self.driver if begins else None

        def create(run: RunTx) -> "tuple[str, Claim | None]":
            is_new = run["events"] == 0
            return starting.fill(run, new), driver.claim(run) if driver and is_new else None

        commit = self.services.store.change(lambda tx: starting.insert(tx, new), create, "create")
        return await driver.launch_new(commit) if driver else (await commit)[0]
