"""Reversing finished writes, newest first. What cannot be reversed goes to a person."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, cast

from langgraph.errors import GraphBubbleUp

from waypost.engine import failures, references
from waypost.engine.bridge import Caller
from waypost.engine.control_flow import GivenUp, as_halt
from waypost.engine.fingerprints import Fingerprint
from waypost.engine.scope import Block, Scope, node_scope, open_blocks
from waypost.engine.tasks import Step
from waypost.engine.threads import is_async
from waypost.errors import InvalidInput
from waypost.plain import digest, dumps, plain
from waypost.records import Reversal
from waypost.storage import calls, items, requests, reversals, steps
from waypost.storage.requests import Ask
from waypost.storage.runs import RunTx
from waypost.storage.steps import Entry
from waypost.tools import declared, from_nodes, made_defaults
from waypost.tools.context import ToolContext
from waypost.tools.definition import Tool, tool, undoable
from waypost.tools.execution import known_by, propose

LATE_RESULT_SECONDS = 30.0
"""How long an undo waits for the result of a write that was under way, before it asks a person."""


async def reverse(scope: Scope, run_id: str, keys: list[str] | None = None) -> list[Reversal]:
    """Undo a run's writes, or those of these steps. Returns what became of each."""
    read = partial(scope.attempt.read, lambda tx: reversals.plan(tx, run_id, keys))
    await scope.attempt.journal.flush()
    until = time.monotonic() + LATE_RESULT_SECONDS
    while await scope.attempt.read(partial(reversals.is_writing, run_id=run_id, me=scope.attempt.services.owner)):
        if keys is not None or time.monotonic() > until:
            break
        await scope.attempt.sleep(0.1)
    left: set[tuple[tuple[str, str], str]] = set()
    while True:
        plan = await read()
        if not (to_do := [each for each in plan if each.action != "none" and (each.place, each.action) not in left]):
            return plan
        for due in to_do:
            if not await _reverse_one(scope, due):
                left.add((due.place, due.action))
                if due.action == "ask" and due.undo:
                    break  # It was in doubt, and a person may have settled that meanwhile.


async def _reverse_one(scope: Scope, due: Reversal) -> bool:
    """Whether the write was undone. If it was not, a person has been told."""
    attempt, name = scope.attempt, f"{scope.place}undo:{digest(*due.place, size=6)}"
    write = await attempt.read(lambda tx: steps.find(tx, *due.place))
    assert write is not None
    original = _tool_of(scope, write, due.undo) if due.undo else None
    if due.action != "undo" or original is None:
        why = due.reason or f"Its undo, {due.undo}, is not in today's code."
        advice = "Reverse it by hand if need be, then approve to go on."
        if original and due.call.state in steps.UNSETTLED:
            advice = "Resolve that first, then approve to go on. If it happened, it is then undone."
        await _ask(scope, f"{name}:{due.action}", due, f"{why} {advice}")
        return False
    undoer, args = _undoer(original, due, write)
    for tries in range(2**31):
        step = scope.fixed(f"{name}.{tries}", "tool", undoer.name, known_by(undoer.name, args))
        try:
            call = replace(await propose(scope, undoer, args, step), undoes=due.place)
        except InvalidInput as error:
            await _ask(scope, step.key, due, f"Its undo does not take its arguments and result: {error}.")
            return False
        outcome = await from_nodes.settled(scope.inside(Step(step)), call)
        if outcome.state == "done":
            await attempt.commit(partial(reversals.mark, place=due.place), "undone")
            return True
        advice = "Approve to try again, or answer to go on without it."
        if outcome.state != "failed" or not await _ask(
            scope, step.key, due, f"Its undo failed: {outcome.result} {advice}"
        ):
            break
    return False


def _tool_of(scope: Scope, write: Entry, undo: str) -> Tool | None:
    """Today's tool with the undo of this name. One that a run made for itself is never taken from elsewhere."""
    attempt, services = scope.attempt, scope.attempt.services
    if write.details.get("is_own_undo"):
        return cast("Tool | None", services.of_runs.get((write.run_id, write.key)))
    found: Tool | None = services.undoable.get((attempt.app, undo))
    if found is None and (app := services.apps.get(attempt.app)):
        found = app.code_named(Tool, undo, undoable.get(undo), services.apps)
        if found and found.is_foreign and (in_code := declared.in_code_of(app, found.name)):
            found = replace(found, parameters=in_code.parameters)  # Options by name come without them.
    return found


async def _find_own_undos(scope: Scope, step: Step) -> None:
    """An agent or an item that ended before a restart makes no call again, but its node has made its tools again."""
    attempt, of_runs = scope.attempt, scope.attempt.services.of_runs
    made = [each for each in references.within(step.definition, (Tool,), stop_at=Tool) if each.is_made_in_a_run]
    if not made:
        return
    for due in await attempt.read(lambda tx: reversals.plan(tx, attempt.run_id, [step.key])):
        named = {id(each.undo): each for each in made if each.undo_name == due.undo}
        if len(named) == 1 and due.place not in of_runs:
            of_runs.keep(*due.place, named.popitem()[1])


async def _ask(scope: Scope, key: str, due: Reversal, why: str) -> bool:
    """Whether a person approved, and did not answer. A rejection ends the run."""
    reason = f"{due.call.tool} was not undone. {why}"
    approval = await scope.attempt.read(partial(calls.undo_approval, place=due.place))
    asked = Ask(key, "stuck", "undo", reason, scope.worker, due.call.tool, due.call.args, approval=approval)
    request = await scope.decision(asked)
    if request.state == "rejected":
        scope.attempt.journal.stage(partial(requests.spend, request=request))  # A resume asks again.
        raise GivenUp(f"{reason} {request.decided_by or 'A person'} ended the undo.")
    return request.state == "approved"


def _undoer(original: Tool, due: Reversal, write: Entry) -> tuple[Tool, dict[str, Any]]:
    """The undo as a tool, and its arguments: those of the write, with their defaults, and its result."""
    undo, args, result = original.undo, due.call.args, due.call.result
    assert undo is not None
    values = partial(_validated, original, write)
    if isinstance(undo, Tool):
        given = plain(values(args)), result
        return replace(undo, undo=None), dict(zip(undo.parameters.schema["properties"], given, strict=False))
    takes_context = len(inspect.signature(undo).parameters) > 2

    def call(args: dict[str, Any], result: Any, ctx: ToolContext) -> Any:
        return undo(values(args), result, *[ctx] * takes_context)

    async def acall(args: dict[str, Any], result: Any, ctx: ToolContext) -> Any:
        return await call(args, result, ctx)

    function: Callable[..., Any] = acall if is_async(undo) else call
    made = tool(function, name=f"undo_{original.name}", timeout=original.timeout or 30)
    return made, {"args": args, "result": result}


def _validated(original: Tool, write: Entry, args: dict[str, Any]) -> dict[str, Any]:
    try:
        return made_defaults.restored(write, original.parameters.check(args)).values
    except InvalidInput:  # Its parameters have changed since.
        return args


class saga:
    """In a node: if an error leaves the block, its finished writes are undone, newest first, and the error goes on.

    Use `async with` in an async node. If the node is tried again after that, the block begins afresh.
    """

    def __enter__(self) -> None:
        if asyncio._get_running_loop():
            raise InvalidInput("In an async node, write `async with saga():`.")
        self._open()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if undoing := self._close(error):
            Caller(self._scope.attempt).wait_for(undoing)

    async def __aenter__(self) -> None:
        self._open()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if undoing := self._close(error):
            await undoing

    def _open(self) -> None:
        self._scope, self._task = node_scope("saga()")
        self._step: Step | None = None
        self._block = Block(self._task, self._bind)
        self._token = open_blocks.set((*open_blocks.get(), self._block))

    def _bind(self, first_step: Fingerprint) -> None:
        step = self._step = self._scope.reach("saga", "saga", first_step)
        stage, entry = self._scope.attempt.journal.stage, step.recorded
        if entry and entry.may_retry:
            undone = entry.details["keys"]
            self._task.pass_over(undone)
            stage(lambda run: steps.flag(run, steps.inside(run.tx, run.id, undone), "is_retired", True))
        if entry is None or entry.may_retry:
            stage(partial(steps.begin, step=step.id, detail=None))
        self._block.error = failures.recorded(entry)
        for outer in open_blocks.get()[: open_blocks.get().index(self._block)]:
            outer.keys += [step.key] if outer.task is self._task else []

    def _close(self, error: BaseException | None) -> Awaitable[None] | None:
        """The undoing, if the block has failed. An error that it ended with before stands, whatever it did now."""
        open_blocks.reset(self._token)
        if self._step is None or self._task.halt or as_halt(error) or not isinstance(error, Exception | None):
            return None
        cause = self._block.error if error is None or isinstance(error, GraphBubbleUp) else error
        return None if cause is None else self._task.run(self._step, self._undo(self._step, cause))

    async def _undo(self, step: Step, error: Exception) -> None:
        scope, block, services = self._scope.inside(step), self._block, self._scope.attempt.services
        recorded = step.recorded.details["keys"] if block.error and step.recorded else []
        await self._task.wait_for_steps(step, block.keys)
        keys = list(dict.fromkeys([*recorded, *block.keys]))
        self._task.pass_over(keys)
        fail = partial(_fail, step=step, error=failures.stored(error), keys=keys)
        # An item that failed could be resumed, and would go on from writes that are undone.
        for key in await scope.attempt.commit(fail, "flush"):
            cancel = partial(services.items.cancel_items, key=key)
            await services.store.change(partial(items.lock_from_below, run_id=scope.attempt.run_id), cancel, "cancel")
        for each in list(self._task.reached):
            if each.definition and each.key in keys:
                await _find_own_undos(scope, each)
        await reverse(scope._replace(place=f"{step.key}/"), scope.attempt.run_id, keys)
        raise error


def _fail(run: RunTx, step: Step, error: dict[str, Any], keys: list[str]) -> list[str]:
    """Returns the keys of the maps that the block made."""
    if (entry := steps.get(run, step.key)).is_open:
        steps.settle(run, entry, "failed", error, detail=dumps({"keys": keys}))
    inside = steps.inside(run.tx, run.id, keys)
    return [each.key for each in steps.newest(run.tx, run.id, ["map"]) if each.key in inside]
