"""The part of `AsyncRunner` that gets runs driven: here, or by whoever takes its queue."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol, Self

from waypost import payloads
from waypost.errors import Incompatible, InvalidInput, WaitTimeout
from waypost.payloads import Emitted
from waypost.records import ENDED, UNFINISHED, Event, Run
from waypost.runs import lifecycle, schedules, starting
from waypost.runs.chores import Chores
from waypost.runs.follower import Follower
from waypost.runs.item_progress import notebook_bar, watching
from waypost.runs.reader import Reader
from waypost.runs.registry import UnknownItem
from waypost.runs.wiring import open_services
from waypost.settings import Settings
from waypost.storage import items, views
from waypost.storage.database import Row, Tx
from waypost.storage.runs import RunTx, find_run

if TYPE_CHECKING:
    from waypost.graphs.definition import Definition
    from waypost.runs.driver import Drive, Driver


CTRL_C = "Ctrl-C"
"""The message with which the blocking runner cancels a call."""
POLL_SECONDS = 0.2
CLOSE_GRACE_SECONDS = 5.0
CHORE_GRACE_SECONDS = 30.0


class Queue(Protocol):
    """Takes the runs that are due, for a server's or a fleet's workers to drive."""

    async def put(self, run: Row) -> None:
        """`run` has at least id, workflow, app, user_id and events. SQL stays the truth, so this may lose it."""


@dataclass(frozen=True)
class _Look:
    """A run, its new events, and the runs under way that it is or waits for: its items, or those ahead of it."""

    row: Row
    events: list[Event]
    under_way: list[Row]
    due: list[Row]


class Dispatcher(Reader):
    def __init__(
        self, workflows: "Iterable[Definition]", settings: Settings, deps: Any, embeddings: Any, reranker: Any
    ) -> None:
        super().__init__(workflows)
        self.services, self.queue = open_services(settings, deps, embeddings, reranker)
        self.services.items, self.services.nested = self, self._registry.nested
        self.services.apps, self.services.of_runs = self._registry.by_app, self._registry.of_runs
        self.settings = self.services.settings
        self.memory = self.services.memory
        self.chores = Chores(self.services, self._registry)
        self.chores.handlers["learn"] = self._learn
        if self.settings.server.notify:
            from waypost.runs import notifications

            notifications.install(self.services, self.chores)
        self.learns_at_once = True
        """Whether a drive ends by learning from its run. A worker does that when it has room."""
        self.is_closed = False
        self.services.store.listeners.append(self._on_events)
        if self.workflows:
            self.services.owner.take_lock()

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

    async def follow(
        self, run_id: str, *, after: int = 0, tokens: bool = True, here: bool = False
    ) -> AsyncIterator[Event]:
        """Yield a run's events after number `after`, then new ones and tokens until its next stop or sleep.

        With `here`, the run and its items are driven in this process even if there is a queue.
        """
        async for event in self._follow(run_id, after, tokens=tokens, here=here):
            yield event

    async def wait(self, run_id: str, timeout: float | None = None) -> Run:
        """Wait for a run's next stop, through any sleep, or raise `WaitTimeout`. One that is due is taken up."""
        try:
            async with asyncio.timeout(timeout) as limit, watching(self.services.store.db, run_id, notebook_bar()):
                async for _ in self._follow(run_id, None, tokens=False, here=False, is_patient=True):
                    pass
        except TimeoutError:
            if not limit.expired():
                raise
            raise WaitTimeout(
                f"Run {run_id} did not stop within {timeout:g} s. It runs or sleeps on; wait again, or pause it."
            ) from None
        return await self.get(run_id)

    async def due(self, *, limit: int = 2**31) -> list[Row]:
        """Wake what the clock has made due, then list the runs that should be running and have no live owner."""
        await self.wake()
        await schedules.tick(self.services, self._registry)
        return await self._read(lambda tx: lifecycle.due(tx, self.services.owner, self.apps, limit))

    async def drive(self, run_id: str) -> None:
        """Drive a run to its next stop if it is due, and otherwise do nothing. This is what a worker does."""
        self._check_open()
        await asyncio.shield(self.driver.launch(run_id).task)

    @cached_property
    def driver(self) -> "Driver":
        from waypost.runs.driver import Driver

        return Driver(self.services, self._registry, self._after_drive)

    def prepare_items(
        self, definition: "Definition", root: Row, key: str, needs_price: bool, inputs: list[tuple[int, Any]]
    ) -> list[Callable[[RunTx], object]]:
        definition.check(self.services, root["user_id"] or None, starting.context_of(root), needs_price)
        made = [starting.prepare_item(self.services, definition, root, key, number, input) for number, input in inputs]
        return [partial(starting.create_item, new=new) for new in made]

    def finds_by_name(self, app: str, definition: "Definition") -> bool:
        return not definition.is_made_in_a_run and self._registry.declared(app, definition.name) is definition

    def cancel_items(self, root: RunTx, key: str) -> None:
        lifecycle.cancel_items(root, None, key)

    def _check_open(self) -> None:
        if self.is_closed:
            raise InvalidInput("This runner is closed. Use it inside its `with` block, or make a new one.")

    async def _go_on(self, run_id: str, here: bool = True) -> Run:
        """Drive a run to its next stop or sleep, or if another owner has it, wait for that one."""
        here = here and (self.queue is None or self._registry.has(await self._row(run_id)))
        try:
            if here and not self.is_closed:
                with suppress(UnknownItem):
                    await asyncio.shield(self.driver.launch(run_id).task)
            run = await self.get(run_id)
            is_under_way = run.status in ("queued", "running") or (run.status == "sleeping" and run.progress)
            if not is_under_way or self.is_closed:
                return run
            async for _ in self._follow(run_id, None, tokens=False, here=here and bool(run.progress)):
                pass
        except asyncio.CancelledError as cause:
            await self._let_go(run_id, cause)
            raise
        return await self.get(run_id)

    async def _go_on_with_items(self, run_id: str) -> Run:
        """A run that waits for a person does not wait for its items. They may have work, and the last wakes it."""

        def under_way(tx: Tx) -> list[str]:
            return [row["id"] for row in items.under_way(tx, run_id) if self._code_for(tx, row, False)]

        while not self.is_closed and (item_ids := await self._read(under_way)):
            await asyncio.gather(*map(self._go_on, item_ids))
        return await self._go_on(run_id)

    async def _read_roots(self, rows: list[Row]) -> set[str]:
        """These runs, with the outermost run that waits for it in the place of each item."""

        def root_of(tx: Tx, row: Row) -> str:
            root = find_run(tx, row["root"]) if row["root"] else None
            return root_of(tx, root) if root and root["status"] not in ENDED else str(row["id"])

        has_items = any(row["root"] for row in rows)
        return (
            await self._read(lambda tx: {root_of(tx, row) for row in rows})
            if has_items
            else {row["id"] for row in rows}
        )

    def _code_for(self, tx: Tx, row: Row, to_drive: bool) -> "Definition | None":
        """A run's code. Lacking it is an error only if nobody else would drive the run."""
        with suppress(UnknownItem):
            if (to_drive and self.queue is None) or self._registry.has(row):
                return self._registry.for_run(tx, row)
        return None

    async def _attend(self, run_id: str, here: bool = True) -> Run:
        """Drive a run for a caller who waits for it. If its code has changed and it has no workers, it fails."""
        try:
            async with watching(self.services.store.db, run_id, notebook_bar()):
                return await self._go_on(run_id, here)
        except Incompatible as error:
            if self.queue is None:
                await self.services.store.change(run_id, partial(lifecycle.give_up, error=str(error)), "release")
            raise

    async def _leave(self, run_id: str) -> Run:
        """Leave a run for whoever takes the queue, or for a later `wait`, `resume` or `recover`."""
        if self.queue:
            await self._dispatch(run_id)
        return await self.get(run_id)

    async def _dispatch(self, run_id: str) -> None:
        if self.is_closed:
            return
        if self.queue is None:
            self.driver.launch(run_id)
        elif (row := await self._row(run_id))["status"] in ("queued", "running") and not row["is_held"]:
            await self.queue.put(row)

    async def _follow(
        self, run_id: str, after: int | None, *, tokens: bool, here: bool, is_patient: bool = False
    ) -> AsyncIterator[Event]:
        """`here` drives what is due even if there is a queue. A patient follower waits through sleep, and in line."""
        drive, offered = None, set()
        async with self.services.live.follow(run_id, tokens=tokens) as news:
            follower = Follower(news, after)
            while True:
                await self.wake()
                for ticked in await schedules.tick(self.services, self._registry) if is_patient else ():
                    await self._dispatch(ticked)
                follower.begin_reading()
                seen = await self._read(partial(self._look, run_id=run_id, after=follower.last_event))
                for event in follower.in_order(seen.events):
                    yield event
                if drive and drive.task.done():
                    with suppress(UnknownItem):
                        await drive.task  # An error of ours, such as `Incompatible`, is the caller's to see.
                is_asleep = seen.row["status"] in ("sleeping", "queued")
                if not (seen.under_way or (is_patient and is_asleep)) or self.is_closed:
                    break
                for row in seen.due:
                    if (here or self.queue is None) and self._registry.has(row):
                        drive = self.driver.launch(row["id"])
                    # A run with an `error` was left for other code. Each offer would only make it fail here again.
                    elif self.queue and not row["error"] and (row["id"], row["events"]) not in offered:
                        offered.add((row["id"], row["events"]))
                        await self.queue.put(row)
                while await follower.hears_tokens(POLL_SECONDS):
                    for token in follower.in_order():
                        yield token
        if ending := drive or (self.driver.ending.get(run_id) if "driver" in vars(self) else None):
            with suppress(UnknownItem):
                await asyncio.shield(ending.task)

    def _look(self, tx: Tx, run_id: str, after: int | None) -> _Look:
        row = head = find_run(tx, run_id)
        if row["is_held"] and row["root"]:
            head = find_run(tx, row["root"])
        elif row["is_held"]:
            ahead = "SELECT * FROM runs WHERE thread_id = :id AND status IN :unfinished ORDER BY position LIMIT 1"
            head = tx.one(ahead, id=row["thread_id"], unfinished=UNFINISHED) or row
        under_way = [head] if head["status"] in ("queued", "running") else []
        under_way += items.under_way(tx, head["id"]) if head["status"] == "sleeping" else []
        under_way = under_way if row["status"] in ("queued", "running", "sleeping") else []
        # An item's code may be made only by a node of the run above it, which may be such an item too.
        above = items.above(tx, head) if head["status"] == "queued" else []
        above = [each for each in above if each["status"] == "queued"]
        due = [each for each in (*above, *under_way) if lifecycle.is_due(each, tx.now, self.services.owner)]
        return _Look(row, [] if after is None else views.events(tx, row, after), under_way, due)

    async def _outwait_lease(self, run_id: str) -> None:
        """An owner on another host is dead only if its lease ends without being renewed."""
        first, me = await self._row(run_id), self.services.owner

        def is_silent(tx: Tx) -> bool:
            row = find_run(tx, run_id)
            return bool(row["status"] == "running" and tx.now < row["lease_until"] == first["lease_until"])

        is_far = first["status"] == "running" and not me.is_local(first["owner"])
        while is_far and await self._read(is_silent):  # noqa: ASYNC110 (another host sets no event here)
            await asyncio.sleep(POLL_SECONDS)

    def _on_events(self, run: RunTx, events: list[Emitted]) -> None:
        self.services.live.publish(run.id)
        drive = self._drive_of(run.id)
        is_due = run["status"] == "queued" and (run.is_newly_due or any(map(_is_late_result, events)))
        if drive and run["status"] == "cancelled":
            drive.lose()
        elif drive and run["pause"] and run["root"]:
            drive.stop("paused", None)
        elif is_due and (self.queue or self._registry.has(run)):
            self.services.spawn(self._dispatch(run.id))

    async def _after_drive(self, run_id: str) -> None:
        if self.learns_at_once and any(
            each.learns for each in (*self.workflows.values(), *self._registry.nested.values())
        ):
            for chore in await self.chores.due(["learn"], run_id):
                await self.chores.do(chore)

    async def _learn(self, run_id: str, seq: int) -> None:
        from waypost.runs.learning import learn_from

        await learn_from(self.services, self._registry, run_id)

    async def _stream(self, run_id: str) -> AsyncIterator[Event]:
        try:
            async for event in self._follow(run_id, 0, tokens=True, here=True):
                yield event
        except asyncio.CancelledError as cause:
            await self._let_go(run_id, cause)
            raise

    async def _let_go(self, run_id: str, cause: asyncio.CancelledError) -> None:
        """Nobody waits for this run any more. Only a person's Ctrl-C means that nobody else should take it up."""
        is_paused = CTRL_C in cause.args
        if drive := self._drive_of(run_id):
            drive.stop("paused" if is_paused else "queued", 0)
            await asyncio.wait([drive.task])
        if is_paused and (await self.get(run_id)).progress:
            with suppress(InvalidInput):  # It has ended.
                await self._control(run_id, lambda run: lifecycle.pause(run, self.services.owner, None), "pause")

    async def _control(self, run_id: str, work: Callable[[RunTx], None], point: str) -> None:
        """Commit a change to a run that covers its items."""
        await self.services.store.change(partial(items.lock_from_below, run_id=run_id), work, point)

    def _drive_of(self, run_id: str) -> "Drive | None":
        """Without making a driver, which would load LangGraph."""
        return self.driver.drives.get(run_id) if "driver" in vars(self) else None


def _is_late_result(event: Emitted) -> bool:
    return isinstance(event.payload, payloads.Finished) and event.payload.late
