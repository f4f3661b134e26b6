"""Where in a run some code is working, and how it keeps values, waits and asks people from there."""

import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from waypost import payloads
from waypost.engine import bare_threads, strands
from waypost.engine.attempt import Attempt
from waypost.engine.control_flow import Failed, GivenUp, Parked
from waypost.engine.fingerprints import Fingerprint
from waypost.engine.limits import Meter, WorkerMeter
from waypost.engine.live import LiveToken
from waypost.engine.tasks import Step, Task, idle
from waypost.errors import InvalidInput
from waypost.plain import digest, dumps, loads
from waypost.records import Event, Limits, Request, Usage, moment
from waypost.storage import calls, requests, steps, views, votes
from waypost.storage.journal import is_loop_blocked
from waypost.storage.requests import Ask
from waypost.storage.states import Codec
from waypost.storage.steps import Entry, Identity, Kind
from waypost.telemetry.pseudonyms import pseudonym
from waypost.telemetry.tracing import span

POLL_SECONDS = 0.25
GUIDANCE = "A person gives this guidance: "


@dataclass(frozen=True)
class Rules:
    """What a workflow says about the code that it runs: tools' options by name, and who answers its questions."""

    name: str = ""
    codec: Codec = field(default_factory=Codec)
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    approvers: Any = None


@dataclass(eq=False)
class Block:
    """A part of some code, such as an open `saga()`: its steps so far, and the error that it is known to end with."""

    task: Task
    bind: Callable[[Fingerprint], None] | None
    """Finds the block on the record by its first step, so that blocks which run side by side are told apart."""
    keys: list[str] = field(default_factory=list)
    error: Exception | None = None


class Scope(NamedTuple):
    """Where in a run some code is working.

    Attributes:
        place: The prefix of every key made here. It is the same each time that the run comes here.
        worker: The path of the team's worker, as people see it.
        branch: The key of the enclosing worker's task.
        steps: The steps that this code runs inside, outermost first.
        task: Set in a user's own node or tool.
        within: Inside a user's graph whose checkpoints Waypost keeps, the id of the one that it is at.
        is_node: Whether this code is a node of a user's graph.
        is_subgraph: Whether that graph is inside another.
        hints: Words for the model's next turn, by id, such as why its task is being tried again.
        is_quiet: Whether tokens are held back, because the answer must be screened first.
    """

    attempt: Attempt
    place: str = ""
    worker: str | None = None
    branch: str = ""
    steps: tuple[Step, ...] = ()
    task: Task | None = None
    within: str | None = None
    is_node: bool = False
    is_subgraph: bool = False
    rules: Rules = Rules()
    hints: Mapping[str, str] = {}
    worker_meters: tuple[WorkerMeter, ...] = ()
    is_quiet: bool = False

    def inside(self, step: Step, **changes: Any) -> "Scope":
        """The scope of the code that a step runs."""
        return self._replace(steps=(*self.steps, step), task=None, is_node=False, **{"is_subgraph": False, **changes})

    def for_child(self, name: str, step: Step, **changes: Any) -> "Scope":
        """The scope of the agent, team or workflow that a step runs."""
        return self.inside(step, place=f"{step.key}/", worker=self.below(name), hints={}, **changes)

    def below(self, name: str) -> str:
        return f"{self.worker}/{name}" if self.worker else name

    @property
    def is_whole_run(self) -> bool:
        """Whether the code here is the run's own agent or team, and not a part of something larger."""
        return self.place == "" and self.within is None

    @property
    def namespace(self) -> str:
        """The prefix of the checkpoint namespaces of the graph that runs here."""
        return self.place and f"{self.attempt.run_id}/{self.place}#"

    def emit(self, payload: payloads.Payload) -> None:
        self.attempt.journal.emit(payload, self.worker)

    def publish(self, payload: payloads.Token | payloads.TokenReset) -> None:
        """Tell those who follow the run now. Nothing is stored."""
        run_id = self.attempt.run_id
        event = Event(run_id, 0, moment(time.time()), payload.type, self.worker, vars(payload))
        self.attempt.services.live.publish(run_id, LiveToken(self.attempt.journal.last_event, event))

    # Steps

    def fixed(self, key: str, kind: Kind, name: str, digest: str | None = None) -> Identity:
        """A step of Waypost's own nodes, which come to the same key each time."""
        return Identity(key, kind, name, self.worker, self.steps[-1].key if self.steps else None, digest=digest)

    def reach(self, kind: Kind, name: str, input: Fingerprint, *, or_next: bool = False, writes: bool = False) -> Step:
        """Find a step of a user's own code on the record by its content, or make a new one.

        With `or_next`, a step whose content is not found is taken for the next recorded one of the same name.
        A value or a wait gives a saga nothing to undo, and so does not begin one, unless it `writes`.
        """
        assert self.task is not None
        parent = self.steps[-1].key if self.steps else None
        blocks = [block for block in open_blocks.get() if block.task is self.task and kind != "saga"]
        for block in blocks if writes or kind not in ("value", "wait") else ():
            if bind := block.bind:
                block.bind = None
                bind(Fingerprint(digest(kind, name, input.masked or input.digest, size=8)))
        step = self.task.reach(Identity("", kind, name, self.worker, parent), input, or_next=or_next)
        for block in blocks:
            if block.error and step.recorded is None:
                raise block.error
            block.keys.append(step.key)
        return step

    async def recorded(self, key: str) -> Entry | None:
        attempt = self.attempt
        return await attempt.read(lambda tx: steps.find(tx, attempt.run_id, key)) if attempt.has_past else None

    async def once(self, name: str, work: Callable[[], Awaitable[Any]], kind: str = "") -> Any:
        """Plain data that is worked out once in a run, so that a resume or a replay sees the same."""
        if entry := await self.recorded(f"{self.place}:{name}"):
            return entry.result
        value = await work()
        self.keep(name, value, kind)
        return value

    def keep(self, name: str, value: Any, kind: str = "") -> None:
        """Record a value. Readers find it by its `kind`, which by default is the end of its name, after any colon."""
        step = self.fixed(f"{self.place}:{name}", "value", kind or name.rpartition(":")[2])
        self.attempt.local(_Kept)[step.key] = value
        self.attempt.journal.stage(lambda run: steps.keep(run, step, value))

    async def kept(self, name: str) -> Any:
        """A recorded value, or None."""
        if (key := f"{self.place}:{name}") in self.attempt.local(_Kept):
            return self.attempt.local(_Kept)[key]
        entry = await self.recorded(key)
        return entry and entry.result

    async def before_write(self, key: str, what: str) -> None:
        """If this write is new, hold it until the code around it has come to every write that it made before."""
        for step in self.steps:
            step.is_write = True
        behind = [step for step in self.steps if step.task and step.task.has_unaccounted_writes]
        if behind and await self.recorded(key) is None:
            if self.attempt.replayed:
                raise self.attempt.replayed.missing(key, f"a call to {what}")
            with idle(self.steps):
                for step in behind:
                    assert step.task is not None
                    await step.task.account_for_writes(step, what)

    # Waits

    async def ask(self, asked: Ask) -> Request:
        """The request as it stands now, opened if this is the first time."""
        request = await self.attempt.journal.commit(lambda run: votes.ask(run, asked), "request")
        await self.trace_decisions()
        return request

    async def decision(self, asked: Ask) -> Request:
        """Ask, and wait for the decision."""
        while (request := await self.ask(asked)).state == "open":
            await self.wait([request.id])
        return request

    @property
    def is_in_write(self) -> bool:
        """Whether this code is a write's own function, or a call that it makes. A pause lets those finish."""
        is_a_call = self.task is None and self.steps and self.steps[-1].id.kind == "tool"
        task = self.steps[-1].task if is_a_call else self.task
        return bool(task and task.is_write)

    async def wait(self, wait_ids: list[str], *, are_new: bool = False) -> None:
        """Return once one of these waits can be acted on. If no worker is busy meanwhile, park the run.

        If they `are_new`, they may be only staged, and there is no need to look: parking commits, and looks once more.
        """
        attempt = self.attempt
        # A tool's function must not wait under its time-out. It ends here, and its caller waits.
        if is_loop_blocked.get() or any(step.task and step.task.tool for step in self.steps):
            raise Parked(wait_ids)
        with idle(self.steps), self._off_the_clock():
            while are_new or not await attempt.services.store.db.read(partial(requests.any_settled, ids=wait_ids)):
                if attempt.stop_as or attempt.branches.should_park():
                    raise Parked(wait_ids)
                await (attempt.journal.flush("request") if are_new else attempt.branches.change(POLL_SECONDS))
                are_new = False
        await self.trace_decisions()

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        """Stop the meters' clocks until the wait is over or, if the worker parks, until it runs again."""
        branches = self.attempt.branches
        with branches.idle(self.branch):
            for meter in self.worker_meters:
                if not branches.is_busy(meter.branch):
                    meter.stop_clock()
            yield
        for meter in self.worker_meters:
            meter.start_clock()

    async def trace_decisions(self) -> None:
        """If the run is traced, give each new decision for this worker a span."""
        attempt = self.attempt
        if not attempt.traced:
            return
        asked = await attempt.services.store.db.read(lambda tx: views.requests_of(tx, attempt.run_id))
        traced = attempt.local(_TracedDecisions)
        traced.update(loads(attempt.values.get("traced")) or ())
        for request in asked:
            if request.decided_at and request.worker in (None, self.worker) and request.id not in traced:
                traced.add(request.id)
                stored = dumps(sorted(traced)).encode()
                attempt.journal.stage(lambda run, stored=stored: run.put_value("traced", stored))  # type: ignore[misc]
                shown = {"request": request.id, "kind": request.kind, "reason": request.reason, "args": request.args}
                async with span(True, "chain", f"{request.state}: {request.tool or request.about}", shown) as made:
                    by = request.decided_by and pseudonym(attempt.services.settings.telemetry, request.decided_by)
                    made.output = {"by": by, "value": request.value}

    async def unstick(
        self, key: str, about: str, reason: str, args: Any = None, meter: Meter | None = None
    ) -> str | None:
        """Ask a person whether to go on. Returns their guidance, if any; a rejection fails the run."""
        worker, approval = (meter or self).worker, None
        if about != "limit":
            approval = await self.attempt.read(partial(calls.stuck_approval, run_id=self.attempt.run_id, worker=worker))
        request = await self.decision(Ask(key, "stuck", about, reason, worker, args=args, approval=approval))
        if request.state == "rejected":
            # If the failed run is resumed, it asks afresh.
            self.attempt.journal.stage(lambda run: requests.spend(run, request))
            why = f": {request.value}" if request.value else "."
            kind = Failed if meter is self.attempt.meter else GivenUp
            raise kind(f"{reason} {request.decided_by or 'A person'} ended it{why}")
        return str(request.value) if request.state == "answered" else None

    # Limits

    def limited(self, name: str, limits: Limits) -> "Scope":
        """This scope under a worker's own limits too."""
        attempt, key = self.attempt, f"{self.place}{name}:limit"
        if key not in attempt.worker_meters:
            attempt.worker_meters[key] = WorkerMeter(
                attempt.journal, attempt.services, limits, attempt.values, key, name, self.worker, self.branch
            )
        meters = (*self.worker_meters, attempt.worker_meters[key])
        for meter in meters:
            meter.start_clock()
        return self._replace(worker_meters=meters)

    @property
    def meters(self) -> tuple[Meter, ...]:
        return (self.attempt.meter, *self.worker_meters)

    @property
    def seconds_left(self) -> float:
        return min(meter.seconds_left for meter in self.meters)

    @property
    def needs_price(self) -> bool:
        return any(meter.needs_price for meter in self.meters)

    def charge(self, usage: Usage) -> None:
        for meter in self.meters:
            meter.charge(usage)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Hold a turn while it is under way, so that parallel workers cannot all take the last one."""
        for meter in self.meters:
            meter.turns_under_way += 1
        try:
            yield
        finally:
            for meter in self.meters:
                meter.turns_under_way -= 1

    async def is_at_limit(self, key: str) -> bool:
        """Whether a limit forbids the model call with this key. No limit forbids one that is on the record."""
        return any(meter.limit_met() for meter in self.meters) and await self.recorded(key) is None

    async def within_limits(self, *, turns: bool = True) -> None:
        """For each limit that is met, ask whether to go on. The workers under it share one request."""
        for meter in self.meters:
            if limit := meter.limit_met(turns=turns):
                grants, args = meter.grants, {"limit": limit, "turns": meter.total.turns}
                reason = f"{meter.name} reached its limit of {limit}."
                meter.grant(grants, await self.unstick(f"{meter.key}:{grants}", "limit", reason, args, meter))

    @property
    def all_hints(self) -> dict[str, str]:
        return {**self.hints} | {
            f"{self.attempt.run_id}:{meter.key}:{meter.grants}": GUIDANCE + meter.guidance
            for meter in self.meters
            if meter.guidance
        }


class _Kept(dict[str, Any]):
    """The values that this attempt has recorded, by key."""


class _TracedDecisions(set[str]):
    """The requests whose decisions have their span."""


current: ContextVar[Scope | None] = ContextVar("waypost_scope", default=None)
"""The scope of the node that is running. It is None in a Waypost tool, whose calls are not steps of the run."""
in_tool: ContextVar[Scope | None] = ContextVar("waypost_tool_scope", default=None)
"""The scope of the Waypost tool, guard or rule that is running."""
in_factory = ContextVar("waypost_in_factory", default=False)
"""Whether a workflow's factory is making the graph of a run."""
open_blocks: ContextVar[tuple[Block, ...]] = ContextVar("waypost_sagas", default=())


def is_in_a_run() -> bool:
    """What code makes now may hold one run's data, so no other run may find it by its name."""
    return bool(current.get() or in_tool.get() or in_factory.get()) and not strands.is_importing()


def current_scope(what: str) -> Scope:
    if (scope := current.get()) is None:
        bare_threads.refuse_call(what.removeprefix("Calling "))
        advice = (
            "A tool cannot do this for its caller: do it in a workflow's node, or make the agent a worker of a Team."
            if in_tool.get()
            else "Call it in a node, and run that graph as Workflow(name, graph). An agent alone goes to Runner().run."
        )
        raise InvalidInput(f"{what} needs a Waypost runner, which keeps its record and its approvals. {advice}")
    return scope


def node_scope(what: str) -> tuple[Scope, Task]:
    """The scope and the task of the user's node that is calling. Anywhere else, this raises `InvalidInput`."""
    scope = current_scope(what)
    if scope.task is None:
        raise InvalidInput(f"{what} can be called only from a node of a Workflow.")
    return scope, scope.task
