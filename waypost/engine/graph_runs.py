"""A user's own graph while it runs: each of its nodes is a task, and each subgraph or `@task` in one is a step."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from langgraph.errors import GraphInterrupt, ParentCommand

from waypost import payloads
from waypost.engine import failures, fingerprints, questions
from waypost.engine.control_flow import Failed, GivenUp, Parked, Stopped, as_halt
from waypost.engine.failures import Blame
from waypost.engine.fingerprints import Fingerprint
from waypost.engine.scope import Scope
from waypost.engine.tasks import AdoptedSteps, Record, Step, Task, Turn, question_rows
from waypost.errors import Incompatible
from waypost.plain import digest
from waypost.storage import requests, steps
from waypost.storage.database import Tx
from waypost.storage.requests import Ask
from waypost.storage.resting import Resting
from waypost.storage.runs import RunTx


@dataclass(frozen=True)
class Node:
    """One of LangGraph's tasks. `position` tells apart those of one name, and it follows `checkpoint`."""

    id: str
    name: str
    step: int
    position: str
    checkpoint: str
    is_own: bool
    old_question_ids: Collection[str] = ()
    """The ids under which release 0.1.0 would have stored its questions."""


@dataclass(eq=False)
class GraphRun:
    """One invocation of a graph. `step` is what it is to the code that invoked it, unless it is a workflow's own."""

    scope: Scope
    step: Step | None = None
    resting: Resting = field(default_factory=Resting)
    has_passed_breakpoint: bool = False
    is_open: bool = False
    is_checkpointed: bool = True
    """By Waypost. A graph that is not runs again from its start, so it is never stopped between two nodes."""
    keeps_own_pauses: bool = False
    """It has a checkpointer of its own, and the code that invokes it resumes it."""
    first_step: int = 0
    is_resumed: bool = False
    break_before: Collection[str] = ()
    break_after: Collection[str] = ()
    upcoming: list[str] = field(default_factory=list)
    waits: list[str] = field(default_factory=list)
    """What it was parked on, once it has ended."""
    subtasks: dict[str, tuple[Scope, Step, str]] = field(default_factory=dict)
    running: dict[str, "NodeRun"] = field(default_factory=dict)
    _turn: tuple[int, Turn] | None = None
    _breakpoint: tuple[int, asyncio.Future[None]] | None = None
    _broke_after: int | None = None

    @classmethod
    def inside(cls, scope: Scope, nodes: Iterable[str], input: Any, *, is_the_node: bool) -> "tuple[GraphRun, int]":
        """The run of a subgraph that a task invokes, and the number that sets it apart from the task's others."""
        task = scope.task
        assert task is not None
        known_by = Fingerprint("node") if is_the_node else fingerprints.of_value(input)
        step = scope.reach("graph", digest(sorted(nodes), size=4), known_by)
        number = _enter(scope, step)
        place = f"{task.place}/{number}/" if number else f"{task.place}/"
        # Tools that run side by side share their node's namespace.
        number = int(digest(step.key, size=6), 16) + 1 if task.tool else number
        return cls(scope.inside(step, place=place, is_subgraph=True), step), number

    def begin(self) -> None:
        if self.step and self.step.task:
            self.step.task.open_graphs += 1

    def end(self, error: BaseException | None) -> None:
        halt = as_halt(error)
        self.waits = [*halt.wait_ids, *self.resting.waits] if isinstance(halt, Parked) else []
        if self.step and self.step.task:
            self.step.task.open_graphs -= 1
            end_step(self.scope, self.step, error)

    def refuse_missing(self, name: str) -> None:
        error = changed_graph(self.scope.attempt.run_id, self.scope.rules.name, name)
        self.begin()
        self.end(halt := Failed(error))
        raise halt

    def subtask(self, parent_id: str, name: str, input: Any) -> "tuple[Step, int] | None":
        """A node calls a `@task`. Returns its step and its number, or None if the node is not being followed."""
        parent = self.running.get(parent_id)
        if parent is None or parent.scope.task is None:
            return None
        step = parent.scope.reach("subtask", name, fingerprints.of_value(input))
        return step, _enter(parent.scope, step)

    def expect(self, parent_id: str, node_id: str, step: Step, is_answered: Callable[[], bool]) -> None:
        """LangGraph is about to run a `@task`, unless its cache answers for it."""
        parent = self.running[parent_id]
        assert step.task is not None
        # Release 0.1.0 did not set a node's tasks apart from the nodes of its subgraph.
        mark = "/" if self.scope.attempt.is_from_first_release else ">"
        self.subtasks[node_id] = (parent.scope, step, parent.place + mark)
        step.task.about_to_begin.append(lambda: node_id in self.subtasks and not is_answered())

    @property
    def is_writing(self) -> bool:
        return any(each.scope.task and each.scope.task.is_writing for each in list(self.running.values()))

    def turn(self, step: int) -> Turn:
        if self._turn is None or self._turn[0] != step:
            self._turn = (step, Turn())
        return self._turn[1]

    def before_step_ends(self) -> None:
        if self.resting.left_out:
            raise Parked(self.resting.waits)

    def after_step(self, step: int, ran: Iterable[str]) -> None:
        """An `interrupt_after` is recorded with the step's checkpoint, so that no kill can pass it."""
        if _any_named(ran, self.break_after):
            self._broke_after = step
            self.scope.keep(f"{step}:breakpoint", True)

    async def pass_breakpoint(self, step: int) -> None:
        """Ask at an `interrupt_before` or an `interrupt_after`, once for all the nodes of the step."""
        if self.break_before or self.break_after:
            if self._breakpoint is None or self._breakpoint[0] != step:
                self._breakpoint = (step, asyncio.ensure_future(self._ask_at_breakpoint(step)))
            await asyncio.shield(self._breakpoint[1])

    async def _ask_at_breakpoint(self, step: int) -> None:
        scope, attempt = self.scope, self.scope.attempt
        is_first = self.is_resumed and step == self.first_step
        if attempt.replayed or (is_first and self.has_passed_breakpoint):
            return
        is_after = self._broke_after == step - 1
        if is_first and self.break_after:
            is_after = attempt.is_from_first_release or bool(await scope.kept(f"{step - 1}:breakpoint"))
        if is_after or _any_named(self.upcoming, self.break_before):
            await pass_breakpoint(scope, f"{scope.place}step@{step}", self.upcoming)


class NodeRun:
    """One node of one step, over all the tries of its retry policy."""

    def __init__(self, graph: GraphRun, node: Node, bound: object) -> None:
        self.graph, self.node, self.bound = graph, node, bound
        self.is_resumed = graph.is_resumed and node.step == graph.first_step
        self.caller: Scope | None
        self.step: Step | None
        self.caller, self.step, inside = graph.subtasks.get(node.id, (None, None, graph.scope.place))
        # A graph with a checkpointer of its own counts its steps on from the last invocation.
        self._number = node.step - graph.first_step - 1 if graph.keeps_own_pauses else node.step
        self.place = f"{inside}{node.name}@{self._number}{node.position}"
        around = self.caller.inside(self.step) if self.caller and self.step else graph.scope
        within = node.checkpoint if graph.is_checkpointed else around.within or ""
        self.scope = around._replace(within=within, is_node=True, is_subgraph=graph.scope.is_subgraph)
        self._blame: Blame | None = None

    def enter(self) -> None:
        """Called before the node's first try."""
        self.graph.running[self.node.id] = self
        for step in (self.graph.step, self.step):
            if step and step.task:
                step.task.enter(step)
        self.graph.subtasks.pop(self.node.id, None)

    def leave(self, error: BaseException | None) -> None:
        """Called after the node's last try."""
        self.graph.running.pop(self.node.id, None)
        if self.caller and self.step:
            end_step(self.caller, self.step, error)
        for step in (self.graph.step, self.step):
            if step and step.task:
                step.task.leave(step)

    async def linger(self, error: Exception) -> None:
        """Delay a node's error or pause while LangGraph would cancel work beside it that must finish."""
        self.graph.running.pop(self.node.id, None)
        if self.step and self.step.task:
            await self.step.task.let_others_stop(self.step, error)
        elif not isinstance(error, GraphInterrupt):
            while self.graph.is_writing:  # noqa: ASYNC110 (its nodes may be in other threads)
                await asyncio.sleep(0.01)

    async def begin(self) -> Scope:
        """A try begins. Returns the scope for the node's code."""
        graph, node, scope, attempt = self.graph, self.node, self.scope, self.scope.attempt
        if self._blame is not None:
            attempt.journal.stage(self._blame.allow_retry)
            attempt.run_again()
        if node.name == "__start__" and not self.step:
            return await self._open_task()
        if wait_ids := graph.resting.waiting.get(node.id):
            raise Parked(wait_ids)
        if any(step.task and step.task.has_ended and step.task.halt for step in scope.steps):
            raise Stopped  # The node that invoked this graph has stopped already.
        if graph.is_checkpointed:
            attempt.check()
        if not self.step:
            await graph.pass_breakpoint(self._number)
        if node.is_own:
            return scope
        if graph.is_checkpointed and scope.seconds_left <= 0:
            await scope.within_limits(turns=False)
        scope = await self._open_task()
        if not node.name.startswith("__"):
            attempt.journal.phase = node.name
            scope.emit(payloads.Node(node=node.name, step=node.step))
            attempt.flush_soon()
        return scope

    async def end(self, error: BaseException | None) -> None:
        """A try has ended. This raises if the node must not end so."""
        task = self.scope.task
        try:
            if task and not task.has_ended:
                await task.finish(None if isinstance(error, ParentCommand) else self._as_question(error))
        finally:
            self._blame = failures.blame_of(error)

    def _as_question(self, error: BaseException | None) -> BaseException | None:
        """Make a question of a `GraphInterrupt` that the node raised itself. It is asked anew each time."""
        if not (isinstance(error, GraphInterrupt) and error.args and error.args[0]) or as_halt(error):
            return error
        try:
            while not self.graph.keeps_own_pauses:
                questions.answer_to(self.scope, error.args[0][0].value, None)
        except Exception as halt:
            return halt
        return error

    async def _open_task(self) -> Scope:
        attempt = self.scope.attempt
        task = Task(attempt, self.place, f"the node {self.node.name}", self.graph.turn(self.node.step))
        self.scope = self.scope._replace(task=task)
        if attempt.has_past:
            await task.load()
        if attempt.is_from_first_release:
            task.take(await attempt.read(self._old_questions))
        return self.scope

    def _old_questions(self, tx: Tx) -> Record:
        """Release 0.1.0 knew a question by LangGraph's id for it, and in a copy by nothing but its value."""
        attempt = self.scope.attempt
        found = steps.at_places(tx, attempt.run_id, [""])
        taken, ids = attempt.local(AdoptedSteps), {None, *self.node.old_question_ids}
        found = [each for each in found if each.signature in ids and taken.get(each.key, self.place) == self.place]
        return Record(found, question_rows(tx, attempt.run_id, found))


def node_at(place: str) -> str:
    """The name of the node whose `NodeRun.place` this is, in a workflow's own graph."""
    return place.rpartition("@")[0]


async def pass_breakpoint(scope: Scope, key: str, nodes: list[str]) -> None:
    name, what = scope.rules.name, f"to go on to {', '.join(nodes)}"
    asked = Ask(key, "approval", "step", f"{name} asks {what}.", scope.worker, None, {"next": nodes})
    request = await scope.decision(questions.with_approvers(scope, asked))
    if request.state != "approved":
        scope.attempt.journal.stage(lambda run: requests.spend(run, request))  # A resume asks again.
        raise GivenUp(f"{request.decided_by or 'A person'} did not allow {name} {what}.")


def changed_graph(run_id: str, workflow: str, node: str) -> Incompatible:
    return Incompatible(
        f"Run {run_id} stopped before the node {node}, which {workflow} no longer has, or reaches by other edges. "
        "Go on with the earlier code, or cancel the run."
    )


def begin_step(scope: Scope, step: Step, **columns: Any) -> None:
    """Begin a step that runs a graph. One that failed gives its error again, unless it may be retried."""
    assert step.task is not None
    if error := failures.recorded(step.recorded):
        step.task.note(step, error)
        raise error
    if step.recorded is None or step.recorded.may_retry:
        scope.attempt.journal.stage(partial(steps.begin, step=step.id, **columns))


def end_step(scope: Scope, step: Step, error: BaseException | None) -> None:
    """End a step that ran a graph. Only a failure is recorded here, since its result is in its checkpoints."""
    assert step.task is not None
    error = None if isinstance(error, ParentCommand) else error
    step.task.note(step, error)
    if error is None:
        scope.attempt.journal.stage(partial(_settle, key=step.key))
    elif isinstance(error, Exception) and not (as_halt(error) or isinstance(error, GraphInterrupt)):
        scope.attempt.journal.stage(partial(failures.record, step=step.id, error=failures.stored(error)))


def _enter(scope: Scope, step: Step) -> int:
    assert step.task is not None
    number = step.task.number(step)
    begin_step(scope, step, detail=str(number))
    return number


def _settle(run: RunTx, key: str) -> None:
    if (entry := steps.get(run, key)).is_open:
        steps.settle(run, entry, "done")


def _any_named(nodes: Iterable[str], names: Collection[str]) -> bool:
    return any(node in names if names != "*" else not node.startswith("__") for node in nodes)
