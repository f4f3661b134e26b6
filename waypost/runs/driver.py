"""Driving runs: claim one, advance its graph to the next stop, and let go. The lease is renewed meanwhile."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from langchain_core.runnables.config import var_child_runnable_config

from waypost.engine import failures
from waypost.engine.attempt import Attempt, under_way
from waypost.engine.branches import Branches
from waypost.engine.control_flow import Failed, Parked, Stopped, Unrepeatable
from waypost.engine.scope import Scope, current, in_tool, open_blocks
from waypost.engine.services import Services
from waypost.errors import Incompatible, ModelFailed, StorageError, WaypostError, describe
from waypost.graphs.definition import INVOKED, Definition
from waypost.plain import plain, shorten
from waypost.runs import lifecycle
from waypost.runs.registry import Registry, UnknownItem
from waypost.storage import items, spending, steps
from waypost.storage.database import Row, Tx
from waypost.storage.journal import Journal, LeaseLost
from waypost.storage.runs import RunTx, working_values
from waypost.telemetry.masking import mask_secrets
from waypost.telemetry.tracing import AttemptInfo, trace_attempt
from waypost.tools.definition import inside_tool

logger = logging.getLogger("waypost")

HEARTBEAT_SECONDS = 1.0


class Claim(NamedTuple):
    """A run that this process has just come to own. `spent` is its user's spending today."""

    row: Row
    definition: Definition
    values: dict[str, bytes]
    spent: float


@dataclass
class Drive:
    """One run in this process."""

    task: asyncio.Task[None] = field(init=False)
    attempt: Attempt | None = None
    graph: asyncio.Task[Any] | None = None
    stop_as: str | None = None
    is_lost: bool = False
    again: bool = False
    """The run was queued while this drive was letting go of it."""

    def stop(self, status: str, grace: float | None) -> None:
        """Stop at the next checkpoint. After `grace` seconds, model calls and reads are cut short; writes never."""
        self.stop_as = self.stop_as or status
        if self.attempt:
            self.attempt.stop(status)
        if grace is not None:
            asyncio.get_running_loop().call_later(grace, lambda: self.graph and self.graph.cancel())

    def lose(self) -> None:
        self.is_lost = True
        self.stop("queued", 0)


class Driver:
    def __init__(self, services: Services, registry: Registry, afterwards: Callable[[str], Awaitable[None]]) -> None:
        self.drives: dict[str, Drive] = {}
        self.ending: dict[str, Drive] = {}
        """Drives that have let go of their runs, and are doing what comes afterwards."""
        self._services = services
        self._registry = registry
        services.owner.take_lock()
        self._afterwards = afterwards
        self._heartbeat: asyncio.Task[None] | None = None
        self._is_closed = False

    def claim(self, run: RunTx) -> Claim | None:
        """Take the run if it is due."""
        services, definition, is_new = self._services, self._registry.for_run(run.tx, run), run["fence"] == 0
        if not lifecycle.claim(run, services.owner, services.settings.lease, definition.kind):
            return None
        self._registry.check_model(run)
        if not is_new:
            lifecycle.check_code(run, definition)
        spent = spending.today(run.tx, run["user_id"]) if services.settings.gateway.daily_budget else 0.0
        return Claim(run, definition, working_values(run.tx, run.id), spent)

    def launch(self, run_id: str, claimed: Claim | None = None) -> Drive:
        """Drive the run in the background if it is due. If it is being driven here already, that drive."""
        if drive := self.drives.get(run_id):
            drive.again = True
            return drive
        drive = self.drives[run_id] = Drive()
        drive.task = self._services.spawn(self._drive(run_id, drive, claimed))
        if self._heartbeat is None:
            self._heartbeat = asyncio.create_task(self._keep_leases())
        return drive

    async def launch_new(self, commit: Coroutine[Any, Any, tuple[str, Claim | None]]) -> str:
        """Make a commit that creates a run and may claim it, and drive that run. Returns its id.

        The commit goes on if its caller is cancelled or the runner closes. The run is then handed back, queued.
        """
        creating = self._services.spawn(commit)
        try:
            run_id, claimed = await asyncio.shield(creating)
        except asyncio.CancelledError:
            self._services.spawn(self._hand_back(creating))
            raise
        if self._is_closed:
            await self._services.spawn(self._hand_back(creating))
        elif claimed:
            self.launch(run_id, claimed)
        return run_id

    async def close(self, grace: float, chore_grace: float) -> None:
        self._is_closed = True
        for drive in self.drives.values():
            drive.stop("queued", grace)
        while self.drives:
            await asyncio.wait([drive.task for drive in self.drives.values()], timeout=0.05)
        if self.ending:
            _, unfinished = await asyncio.wait([drive.task for drive in self.ending.values()], timeout=chore_grace)
            for task in unfinished:
                task.cancel()
        if self._heartbeat:
            self._heartbeat.cancel()

    async def _hand_back(self, creating: Awaitable[tuple[str, Claim | None]]) -> None:
        _, claimed = await creating
        if claimed:
            with suppress(LeaseLost, StorageError):  # It is another's already, or will be when its lease ends.
                journal = Journal(self._services.store, claimed.row)
                await journal.commit(lambda run: lifecycle.stop(run, "queued"), "release")

    async def _drive(self, run_id: str, drive: Drive, claimed: Claim | None) -> None:
        # A run started from inside another run, or inside a LangChain call, is no part of it.
        var_child_runnable_config.set(None)
        current.set(None)
        inside_tool.set(None)
        in_tool.set(None)
        open_blocks.set(())
        try:
            drive.again = True
            while drive.again:
                drive.again = False
                await self._attempt(run_id, drive, claimed)
                claimed = None
                drive.again &= not drive.stop_as
        finally:
            del self.drives[run_id]
        self.ending[run_id] = drive
        try:
            await self._afterwards(run_id)
        finally:
            self.ending.pop(run_id, None)

    async def _attempt(self, run_id: str, drive: Drive, claimed: Claim | None) -> None:
        services = self._services

        try:
            claimed = claimed or await services.store.change(run_id, self.claim, "claim")
        except UnknownItem as error:
            if await services.store.change(run_id, items.ask_for_code, "items"):
                raise
            raise Incompatible(f"{error} Make that at the top of a module, then resume the item.") from None
        if claimed is None:
            return
        row, definition, values, spent = claimed
        attempt = drive.attempt = Attempt(services, row, definition.limits, values)
        attempt.journal.spent_today = spent
        if drive.stop_as:
            attempt.stop(drive.stop_as)
        info = AttemptInfo(
            run_id,
            row["workflow"],
            attempt.thread,
            row["thread_id"],
            attempt.user,
            row["version"],
            row["fence"],
        )
        try:
            under_way.add(attempt)
            with trace_attempt(services.settings.telemetry, info) as trace:
                attempt.traced = trace.enabled

                def config() -> Any:
                    made = trace.config()
                    attempt.journal.emit(trace.links[-1])
                    return made

                attempt.trace_config = config
                while not await self._advance(drive, attempt, definition, values["input"]):
                    attempt.branches = Branches()
        except LeaseLost:
            logger.info("Run %s has another owner now, or was cancelled.", run_id)
        finally:
            drive.attempt = None
            under_way.discard(attempt)

    async def _advance(self, drive: Drive, attempt: Attempt, definition: Definition, stored: bytes) -> bool:
        """Advance the graph, then release the run. False if a decision came meanwhile."""

        async def advance() -> None:
            has_budget = self._services.settings.gateway.daily_budget is not None
            check = partial(definition.check, self._services, attempt.user, attempt.context, has_budget)
            await self._registry.first_in_thread(definition, check)
            await definition.advance(Scope(attempt), definition.codec.decode(stored))

        graph = drive.graph = asyncio.create_task(advance())
        try:
            await asyncio.wait([graph])
        finally:
            graph.cancel()
        error = Stopped() if graph.cancelled() else graph.exception()
        if drive.is_lost or isinstance(error, LeaseLost):
            attempt.stop("queued")
            raise LeaseLost
        if attempt.writes:
            await asyncio.wait(attempt.writes.values())
        commit = attempt.journal.commit
        match error:
            case None:
                try:
                    await commit(partial(_complete, attempt=attempt, definition=definition), "release")
                except Incompatible as dropped:
                    await self._fail(attempt, dropped)
            case Parked():
                return await commit(lambda run: lifecycle.park(run, error.wait_ids, attempt.stop_as), "release")
            case Stopped():
                await commit(lambda run: lifecycle.stop(run, attempt.stop_as or "paused"), "release")
            case _:
                await self._fail(attempt, error.error if isinstance(error, Failed) else error)
        return True

    async def _fail(self, attempt: Attempt, error: BaseException | str) -> None:
        text = error if isinstance(error, str) else describe(error)
        kind = (
            "ended"
            if isinstance(error, str)
            else error.kind
            if isinstance(error, ModelFailed)
            else type(error).__name__
        )
        if not isinstance(error, str | WaypostError):
            logger.error("Run %s failed.", attempt.run_id, exc_info=error)
            if frames := traceback.extract_tb(error.__traceback__):
                text += f" (at {Path(frames[-1].filename).name}:{frames[-1].lineno})"
        text = mask_secrets(shorten(plain(text), 4000))
        if isinstance(error, Incompatible) and not isinstance(error, Unrepeatable):
            await attempt.journal.commit(lambda run: lifecycle.leave(run, text), "release")
            raise error
        attempt.journal.stage(failures.blame_of(error).allow_retry)
        await attempt.journal.commit(lambda run: lifecycle.fail(run, text, kind), "release")

    async def _keep_leases(self) -> None:
        """Renew every lease in one statement, and notice pauses and cancellations from other processes."""
        services, lease = self._services, self._services.settings.lease

        def renew(tx: Tx) -> list[Row]:
            # In the order of `items.lock_from_below`.
            mine = "SELECT id FROM runs WHERE owner = :owner AND id IN :ids ORDER BY root IS NULL, id FOR UPDATE"
            return tx.all(
                f"UPDATE runs SET lease_until = :until WHERE id IN ({mine}) RETURNING id, fence, pause",
                until=tx.now + lease,
                owner=services.owner.id,
                ids=list(held),
            )

        while self.drives:
            await asyncio.sleep(min(lease / 3, HEARTBEAT_SECONDS))
            held = {run_id: (drive, drive.attempt) for run_id, drive in self.drives.items() if drive.attempt}
            try:
                rows = {row["id"]: row for row in await services.store.db.write(renew, "lease")} if held else {}
            except StorageError as error:
                logger.warning("Leases were not renewed: %s", error)
                continue
            for run_id, (drive, attempt) in held.items():
                row = rows.get(run_id)
                if drive.attempt is not attempt or drive.graph is None or drive.graph.done():
                    continue
                if row is None or row["fence"] != attempt.journal.fence:
                    drive.lose()
                elif row["pause"]:
                    attempt.stop("paused")
        self._heartbeat = None


def _complete(run: RunTx, attempt: Attempt, definition: Definition) -> None:
    # A fork says its user's words again, which they may since have had forgotten.
    may_learn = attempt.user is not None and not attempt.is_fork
    lifecycle.complete(run, may_learn and (definition.learns or _has_invoked_a_learner(run, definition)))


def _has_invoked_a_learner(run: RunTx, definition: Definition) -> bool:
    return not definition.is_agent and bool(steps.values(run.tx, run.id, INVOKED))
