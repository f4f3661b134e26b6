"""LangChain tools in a run that release 0.1.0 began. It recorded no call to them, and so may have made any.

What such a tool did through Waypost is on the record as its node's own steps. So in a node that 0.1.0 has been in, the
tool runs as part of the node. If its call may be a repeat, a person is asked first.
"""

from collections.abc import Awaitable
from functools import partial
from typing import Any

from waypost.engine.control_flow import Failed
from waypost.engine.fingerprints import of_value
from waypost.engine.scope import Block, Scope, open_blocks
from waypost.engine.tasks import idle
from waypost.plain import dumps, loads
from waypost.storage import requests, steps
from waypost.storage.requests import Ask
from waypost.storage.runs import RunTx, was_cut_off
from waypost.storage.steps import Identity
from waypost.tools import named_options
from waypost.tools.admission import Outcome
from waypost.tools.definition import Tool
from waypost.tools.foreign import ForeignCall, as_tool

_ALLOWED = "allowed"
"""Kept in place of the result of a tool with `undo` or `verify`. Its call goes on the record, where those find it."""


def record(scope: Scope, *parts: Any) -> Awaitable[Any]:
    """Make a call to a LangChain tool, on the record wherever it can be. `parts` are those of a `ForeignCall`."""
    call, attempt, task = ForeignCall(*parts), scope.attempt, scope.task
    if not attempt.is_from_first_release or task is None:
        return call.step(scope)
    tool = named_options.applied(scope, as_tool(call.original))
    last_checkpoint, last_move = loads(attempt.values.get("left_at")) or ("", 0)
    is_old_node = not attempt.replayed and (scope.within or "") <= last_checkpoint != ""
    if tool.is_wrapped or tool.approval or not (is_old_node or attempt.is_copy):
        return call.step(scope)
    if not is_old_node and task.expects("tool", tool.name):
        return call.step(scope)
    tool.check_roles(attempt.roles)
    if tool.effect == "read":
        return call.make(call.given)
    step = scope.reach("value", tool.name, of_value(call.args), writes=True)

    async def made_once() -> Any:
        token = open_blocks.set((*open_blocks.get(), inside := Block(task, None)))
        task.enter(step)  # So the node does not end, nor its run wait, in the middle of the call.
        try:
            may_repeat = not is_old_node or await attempt.read(lambda tx: was_cut_off(tx, attempt.run_id, last_move))
            kept = await scope.kept(step.key)
            if may_repeat and not kept:
                kept = await task.run(step, _settled(scope.inside(step), call, step.key))
            if kept and kept != _ALLOWED:
                task.pass_over(kept[1].get("steps", []))
                return call.recalled(scope, Outcome("done", kept[0], detail=kept[1]))
            with idle([step]):  # The steps that the tool makes are the node's own, and must not wait for this one.
                # Steps that the node has yet to reach may be this call's, which could not find them from inside a step.
                if kept or ((tool.undo or tool.verify) and not task.has_unreached_steps):
                    if not kept:
                        scope.keep(step.key, _ALLOWED, "result")
                    return await call.step(scope)
                result = await call.make(call.given)
            seen, detail = call.stored(scope, result)
            write = scope.inside(step).fixed(f"{step.key}:write", "tool", tool.name)
            attempt.journal.stage(partial(_enter_write, write=write, tool=tool, args=call.stored_args, result=seen))
            scope.keep(step.key, [seen, detail | {"steps": inside.keys}], "result")
            return result
        finally:
            task.leave(step)
            open_blocks.reset(token)

    return made_once()


def _enter_write(run: RunTx, write: Identity, tool: Tool, args: dict[str, Any], result: Any) -> None:
    """Put a call that ran as part of its node among the run's writes, so that an undo does not pass it over."""
    if steps.find(run.tx, run.id, write.key) is None:
        columns = {"input": dumps(args), "effect": tool.effect, "detail": dumps({"is_unrecorded": True})}
        steps.settle(run, steps.enter(run, write, "started", **columns), "done", result)


async def _settled(scope: Scope, call: ForeignCall, key: str) -> Any:
    """The result that a person gives. None if they allow the call."""
    said = f"Release 0.1.0 recorded no call to {call.original.name}"
    if scope.attempt.replayed:
        raise Failed(f'{said}, so a replay would make it again. If it only reads, give it {{"effect": "read"}}.')
    reason = f"{said}, and may have made this one. If it did, answer with the result. To make it now, approve."
    asked = Ask(key, "stuck", "unrecorded", reason, scope.worker, args=call.stored_args)
    request = await scope.decision(asked)
    if request.state == "answered":
        return request.value, {}
    await scope.attempt.commit(lambda run: requests.spend(run, request), "request")  # After a kill, it asks again.
    if request.state != "approved":
        raise Failed(f"{request.decided_by or 'A person'} did not allow the call to {call.original.name}.")
    return None
