"""`AsyncRunner`: the one implementation of everything that users do with runs."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol, Self, TypedDict, Unpack

from waypost.errors import Incompatible, InvalidInput, WaitTimeout
from waypost.plain import as_text, dumps, plain
from waypost.records import Event, Run
from waypost.runs import decisions, lifecycle, starting
from waypost.runs.chores import Chores
from waypost.runs.decisions import Decision
from waypost.runs.reader import Reader
from waypost.runs.wiring import open_services
from waypost.settings import Settings, load_settings
from waypost.storage import requests, retention, views
from waypost.storage.database import Row, Tx
from waypost.storage.runs import RunTx, find_run

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings

    from waypost.graphs.definition import Definition
    from waypost.memory.retrieval import Reranker
    from waypost.models.choice import Model
    from waypost.runs.driver import Driver
    from waypost.runs.replay import Replay

logger = logging.getLogger("waypost")

POLL_SECONDS = 0.2
CLOSE_GRACE_SECONDS = 5.0
CHORE_GRACE_SECONDS = 30.0
RECOVER_AT_ONCE = 100


class RunOptions(TypedDict, total=False):
    """`thread` carries a conversation over runs. A repeated `key` gives the same run. Both belong to `user`."""

    user: str | None
    roles: Iterable[str]
    thread: str | None
    context: Mapping[str, Any] | None
    key: str | None
    version: str | None


class Queue(Protocol):
    """Takes the runs that are due, for a server's scheduler or a fleet's workers to drive."""

    async def put(self, run: Row) -> None:
        """`run` has at least id, workflow, user_id and events. SQL stays the truth, so this may lose it."""


class AsyncRunner(Reader):
    """Runs agents, teams and workflows on one database. Closing it stops its runs at a checkpoint.

    db: a file path or a postgresql:// URL. redis: a URL. lease: seconds until a silent owner counts as dead.
    deps: clients and secrets for tools; never stored. embeddings, reranker: for memory and knowledge.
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
        super().__init__(workflows)
        given = {"db": db and os.fspath(db), "redis": redis, "lease": lease}
        self.settings = load_settings(settings, **given)
        self.services, self.queue = open_services(self.settings, deps, embeddings, reranker)
        self.memory = self.services.memory
        self.chores = Chores(self.services)
        self.chores.handlers["learn"] = self._learn
        self.learns_at_once = True
        """Whether a drive ends by learning from its run. A server does that when it has room."""
        self.is_closed = False
        self.services.store.listeners.append(self._on_events)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self, grace: float = CLOSE_GRACE_SECONDS) -> None:
        """Stop this runner's runs, which `resume` or `recover` take up again. A write under way is waited for."""
        if self.is_closed:
            return
        self.is_closed = True
        if "driver" in vars(self):
            await self.driver.close(grace, CHORE_GRACE_SECONDS if grace else 0)
        await self.services.close()

    # Starting

    async def run(self, workflow: "str | Definition", input: Any, **options: Unpack[RunOptions]) -> Run:
        """Drive a new run to its next stop. Cancelling this call, as Ctrl-C does, pauses the run."""
        return await self._go_on(await self._create(workflow, input, options))

    async def start(self, workflow: "str | Definition", input: Any, **options: Unpack[RunOptions]) -> Run:
        """Start a run in the background, and return at once."""
        run_id = await self._create(workflow, input, options)
        run = await self.get(run_id)
        await self._dispatch(run_id)
        return run

    async def stream(
        self, workflow: "str | Definition", input: Any, **options: Unpack[RunOptions]
    ) -> AsyncIterator[Event]:
        """Start a run, and yield its events and tokens until its next stop."""
        run_id = await self._create(workflow, input, options)
        async for event in self._follow(run_id, 0, tokens=True, here=True):
            yield event

    async def follow(self, run_id: str, *, after: int = 0, tokens: bool = True) -> AsyncIterator[Event]:
        """Yield a run's events after number `after`, then new ones and tokens until its next stop."""
        async for event in self._follow(run_id, after, tokens=tokens, here=False):
            yield event

    async def wait(self, run_id: str, timeout: float | None = None) -> Run:
        """Wait for a run's next stop, or raise `WaitTimeout`. A run that is due and has no owner is taken up."""
        try:
            async with asyncio.timeout(timeout) as limit:
                async for _ in self._follow(run_id, None, tokens=False, here=False):
                    pass
        except TimeoutError:
            if not limit.expired():
                raise
            raise WaitTimeout(
                f"Run {run_id} did not stop within {timeout:g} s. It goes on; wait again, or pause it."
            ) from None
        return await self.get(run_id)

    # Deciding

    async def approve(
        self,
        request_id: str,
        *,
        by: str | None = None,
        args: Mapping[str, Any] | None = None,
        wait: bool = True,
    ) -> Run:
        """Go ahead. `args`, if given, take the place of all the proposed arguments."""
        return await self._decide(request_id, Decision("approve", "approved", plain(args), by), wait)

    async def reject(
        self, request_id: str, *, by: str | None = None, reason: str | None = None, wait: bool = True
    ) -> Run:
        """Refuse a call, a plan or an answer, decline a question, or end a stuck run as failed."""
        return await self._decide(
            request_id, Decision("reject", "rejected", reason and as_text(plain(reason)), by), wait
        )

    async def answer(self, request_id: str, value: Any, *, by: str | None = None, wait: bool = True) -> Run:
        """Reply to a question, or let a stuck run go on with this guidance."""
        return await self._decide(request_id, Decision("answer", "answered", plain(value), by), wait)

    async def resolve(
        self, request_id: str, outcome: str, *, result: Any = None, by: str | None = None, wait: bool = True
    ) -> Run:
        """Settle an unknown outcome: "happened" (with its `result`), "retry" or "abandon"."""
        if outcome not in decisions.OUTCOMES or (result is not None and outcome != "happened"):
            raise InvalidInput(
                'An unknown outcome is resolved as "happened" (the only one with a result), "retry" or "abandon".'
            )
        return await self._decide(request_id, Decision("resolve", outcome, plain(result), by), wait)

    # Control

    async def resume(self, run_id: str, *, wait: bool = True) -> Run:
        """Go on with a paused or failed run, or take over from a dead owner."""
        if (drive := self.driver.drives.get(run_id)) and drive.stop_as:
            await asyncio.wait([drive.task])
        me = self.services.owner

        def revive(run: RunTx) -> None:
            lifecycle.revive(run, self._code_for(run.tx, run, wait and run["status"] != "completed"), me)

        if wait:
            await self._outwait_lease(run_id)
        await self.services.store.change(run_id, revive, "resume")
        return await self._go_on(run_id) if wait else await self._leave(run_id)

    async def pause(self, run_id: str) -> Run:
        """Ask a run to stop before its next call. This returns at once; `wait` returns when it has stopped."""
        await self.services.store.change(
            run_id, lambda run: lifecycle.pause(run, self.services.owner), "pause"
        )
        if "driver" in vars(self) and (drive := self.driver.drives.get(run_id)):
            drive.stop("paused", None)
        return await self.get(run_id)

    async def cancel(self, run_id: str, *, by: str | None = None) -> Run:
        """End a run for good. A write that has begun is not undone, and its result is still recorded."""
        await self.services.store.change(run_id, lambda run: lifecycle.cancel(run, plain(by)), "cancel")
        return await self.get(run_id)

    async def recover(self) -> list[Run]:
        """Drive every run of this runner's workflows that is due and has no live owner. Paused runs stay paused."""
        slots = asyncio.Semaphore(RECOVER_AT_ONCE)

        async def take_up(run_id: str) -> Run | None:
            async with slots:
                try:
                    return await self._go_on(run_id)
                except Incompatible as error:
                    logger.warning("%s", error)
                    return None

        found = await asyncio.gather(*(take_up(row["id"]) for row in await self.due()))
        for chore in await self.chores.due(limit=2**31):
            await self.chores.do(chore)
        return [run for run in found if run]

    async def due(self, *, limit: int = 2**31, any_workflow: bool = False) -> list[Row]:
        """Expire what is overdue, then list the runs that should be running and have no live owner."""
        await self._expire()
        names = None if any_workflow else list(self.workflows)
        return await self._read(lambda tx: lifecycle.due(tx, self.services.owner, names, limit))

    async def drive(self, run_id: str) -> None:
        """Drive a run to its next stop if it is due, and otherwise do nothing. This is what a worker does."""
        self._check_open()
        await asyncio.shield(self.driver.launch(run_id).task)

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
        wait: bool = True,
    ) -> Run:
        """Branch onto a new thread, keeping the run's first `at` turns. Their writes are not repeated.

        `input` replaces the run's input if `at` is 0, and otherwise is what the user says at that point.
        """
        from waypost.runs.forks import fork

        self._check_open()
        forked = await fork(self.services, self._registry, run_id, at, input, model, allow_nodes)
        return await self._go_on(forked) if wait else await self._leave(forked)

    async def feedback(
        self, run_id: str, score: float, *, comment: str | None = None, by: str | None = None
    ) -> None:
        """Rate a run. Versions are compared on the mean, and LangSmith gets it if the run was traced."""
        from waypost.telemetry.tracing import send_feedback

        if not isinstance(score, int | float) or isinstance(plain(score), str):
            raise InvalidInput(f"A score is a number, such as 1 for good and 0 for bad, not {score!r}.")
        data = plain({"score": float(score), "comment": comment, "by": by})
        starting.check_size(self.services, "The comment", len(dumps(data)))
        await self.services.store.change(run_id, lambda run: run.emit("feedback", **data), "feedback")
        if link := await self._trace_link(run_id):
            send_feedback(self.settings.telemetry, link, float(score), comment)

    async def prune(self, older_than: timedelta | float) -> int:
        """Delete the threads whose runs all ended that long ago, unless a write is unsettled. Returns the runs deleted."""
        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        if not (isinstance(seconds, int | float) and seconds >= 0):
            raise InvalidInput(f"older_than={older_than!r} is not an age. Give seconds, or a timedelta.")
        total = 0
        while deleted := await self.services.store.db.write(lambda tx: retention.prune(tx, seconds), "prune"):
            total += deleted
        return total

    async def erase_user(self, user: str) -> int:
        """Cancel a user's runs, and erase them and the user's memories from the database's files. Returns the runs erased."""
        starting.check_name("user", user)
        db, total = self.services.store.db, 0
        for status in ("queued", "running", "waiting", "paused"):
            for run in await self.runs(user=user, status=status):
                with suppress(InvalidInput):  # It completed meanwhile.
                    await self.cancel(run.id)
        while deleted := await db.write(lambda tx: retention.erase(tx, user), "erase"):
            total += deleted
        await self.memory.forget(user, scrub=False)
        await self.services.controls.cache_forget(user)
        await db.scrub()
        return total

    # Inside

    @cached_property
    def driver(self) -> "Driver":
        from waypost.runs.driver import Driver

        return Driver(self.services, self._registry, self._after_drive)

    def _check_open(self) -> None:
        if self.is_closed:
            raise InvalidInput("This runner is closed. Use it inside its `with` block, or make a new one.")

    async def _create(self, workflow: "str | Definition", input: Any, options: RunOptions) -> str:
        self._check_open()
        if unknown := sorted(options.keys() - RunOptions.__annotations__.keys()):
            raise InvalidInput(
                f"A run has no option {unknown[0]}. It takes: {', '.join(RunOptions.__annotations__)}."
            )
        definition = (
            self._registry.named(workflow) if isinstance(workflow, str) else self._registry.add(workflow)
        )
        prepare = partial(starting.prepare, self.services, definition, input, **options)
        new = await self._registry.first_in_thread(definition, prepare)
        return await self.services.store.change(
            lambda tx: starting.insert(tx, new), lambda run: starting.fill(run, new), "create"
        )

    async def _decide(self, request_id: str, decision: Decision, wait: bool) -> Run:
        self._check_open()
        if decision.by is not None:
            starting.check_name("by", decision.by)
        starting.check_size(self.services, "The decision", len(dumps(decision.value)))

        def look(tx: Tx) -> Any:
            request = requests.find(tx, request_id)
            return (
                request,
                self._code_for(tx, find_run(tx, request.run_id), wait and request.state == "open"),
                tx.now,
            )

        request, definition, now = await self._read(look)
        decisions.check(request, decision, definition, now)
        await self.services.store.change(
            request.run_id, lambda run: decisions.apply(run, request.id, decision, definition), "decision"
        )
        return (
            await self._go_on(request.run_id, definition is not None)
            if wait
            else await self._leave(request.run_id)
        )

    def _code_for(self, tx: Tx, row: Row, to_drive: bool) -> "Definition | None":
        """A run's code. Lacking it is an error only if nobody else would drive the run."""
        is_needed = to_drive and self.queue is None
        return self._registry.for_run(tx, row) if is_needed or row["workflow"] in self.workflows else None

    async def _go_on(self, run_id: str, here: bool = True) -> Run:
        """Drive a run, or if another owner has it, wait for that one."""
        if here and (self.queue is None or (await self._row(run_id))["workflow"] in self.workflows):
            drive = self.driver.launch(run_id)
            try:
                await asyncio.shield(drive.task)
            except asyncio.CancelledError:
                drive.stop("paused", 0)
                await asyncio.wait([drive.task])
                raise
        run = await self.get(run_id)
        return await self.wait(run_id) if run.status in ("queued", "running") and not self.is_closed else run

    async def _leave(self, run_id: str) -> Run:
        """Leave a run for whoever takes the queue, or for a later `wait`, `resume` or `recover`."""
        if self.queue:
            await self._dispatch(run_id)
        return await self.get(run_id)

    async def _dispatch(self, run_id: str) -> None:
        if self.queue is None:
            self.driver.launch(run_id)
        elif (row := await self._row(run_id))["status"] in ("queued", "running"):
            await self.queue.put(row)

    async def _follow(
        self, run_id: str, after: int | None, *, tokens: bool, here: bool
    ) -> AsyncIterator[Event]:
        def look(tx: Tx) -> tuple[Row, list[Event], bool]:
            row = find_run(tx, run_id)
            is_due = row["status"] == "queued" or lifecycle.is_orphan(row, tx.now, self.services.owner)
            return row, [] if after is None else views.events(tx, row, after), is_due

        await self._expire()
        drive, queued = None, None
        async with self.services.live.follow(run_id, tokens=tokens) as news:
            while True:
                row, events, is_due = await self._read(look)
                # Tokens that came before these events were read belong before the reply that they make up.
                early = [token for _ in range(news.qsize()) if (token := news.get_nowait())]
                for event in _in_order(events, early):
                    yield event
                after = events[-1].seq if events else after
                if drive and drive.task.done():
                    await drive.task  # An error of ours, such as `Incompatible`, is the caller's to see.
                if row["status"] not in ("queued", "running") or self.is_closed:
                    break
                if is_due and (here or self.queue is None) and row["workflow"] in self.workflows:
                    drive = self.driver.launch(run_id)
                elif is_due and self.queue and queued != row["events"]:
                    queued = row["events"]
                    await self.queue.put(row)
                with suppress(TimeoutError):
                    while token := await asyncio.wait_for(news.get(), POLL_SECONDS):
                        yield token
        if drive := drive or ("driver" in vars(self) and self.driver.ending.get(run_id)):
            await asyncio.shield(drive.task)

    async def _outwait_lease(self, run_id: str) -> None:
        """An owner on another host is dead only if its lease ends without being renewed."""
        first, me = await self._row(run_id), self.services.owner

        def is_silent(tx: Tx) -> bool:
            row = find_run(tx, run_id)
            return bool(row["status"] == "running" and tx.now < row["lease_until"] == first["lease_until"])

        while (
            first["status"] == "running" and not me.is_local(first["owner"]) and await self._read(is_silent)
        ):
            await asyncio.sleep(POLL_SECONDS)

    def _on_events(self, run: Row, events: list[Event]) -> None:
        self.services.live.publish(run["id"])
        drive = self.driver.drives.get(run["id"]) if "driver" in vars(self) else None
        if drive and run["status"] == "cancelled":
            drive.lose()
        elif (
            run["status"] == "queued"
            and not self.is_closed
            and any(event.data.get("late") for event in events)
        ):
            self.services.spawn(self._dispatch(run["id"]))

    async def _after_drive(self, run_id: str) -> None:
        if self.learns_at_once and any(definition.learns for definition in self.workflows.values()):
            for chore in await self.chores.due(["learn"], run_id):
                await self.chores.do(chore)

    async def _learn(self, run_id: str, seq: int) -> None:
        from waypost.runs.lessons import learn_from

        await learn_from(self.services, self._registry, run_id)


def _in_order(events: list[Event], tokens: list[Event]) -> list[Event]:
    return sorted([*events, *tokens], key=lambda event: event.at) if tokens else events
