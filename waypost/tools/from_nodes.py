"""Calling a tool from a node of a user's own graph."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from waypost.engine.fingerprints import Fingerprint
from waypost.engine.scope import Scope, node_scope
from waypost.engine.tasks import Step
from waypost.errors import Abandoned, InvalidInput, Rejected, ToolError
from waypost.plain import plain
from waypost.tools import arguments, named_options
from waypost.tools.admission import Call, Held, Outcome
from waypost.tools.definition import Tool
from waypost.tools.execution import known_by, perform, propose, stored_outcome
from waypost.tools.invoking import Invoker, invoke

T = TypeVar("T")
_ERRORS = {"rejected": Rejected, "expired": Rejected, "abandoned": Abandoned}


def call_tool(tool: Tool, args: Mapping[str, Any]) -> Awaitable[Any]:
    scope, _ = node_scope(f"Calling {tool.name}")
    tool, given = named_options.applied(scope, tool), plain(args)

    async def result(scope: Scope, step: Step) -> Any:
        try:
            call = await propose(scope, tool, given, step.id)
            arguments.refuse_changed(args, call.proposed.checked.values)
        except InvalidInput as error:
            await stored_outcome(scope, step.key)  # Raises if the call is open: the tool has changed.
            raise InvalidInput(
                f"The arguments do not fit {tool.name}: {error}.{arguments.advice_for(args, error)}"
            ) from None
        outcome = await settled(scope, call)
        if outcome.state == "done":
            return outcome.result
        raise as_error(tool, outcome)

    return as_step(scope, tool, given, result)


def as_step(scope: Scope, tool: Tool, args: Any, work: Callable[[Scope, Step], Awaitable[T]]) -> Awaitable[T]:
    """Make a call a step of the code that makes it. The step is found now, in the caller's own thread."""
    task = scope.task
    assert task is not None
    tool.check_roles(scope.attempt.roles)
    step = scope.reach("tool", tool.name, Fingerprint(known_by(tool.name, args)))

    async def run() -> T:
        made = task.run(step, work(scope.inside(step), step))
        if tool.effect == "read" and not tool.approval:
            return await made
        # Cancelling the caller must not drop a call that a person is being asked about.
        task.enter(step)
        under_way = scope.attempt.services.spawn(_awaited(made))
        under_way.add_done_callback(lambda _: task.leave(step))
        return await asyncio.shield(under_way)

    return run()


async def settled(scope: Scope, call: Call, invoker: Invoker = invoke) -> Outcome:
    await scope.trace_decisions()
    while isinstance(outcome := await perform(scope, call, invoker=invoker), Held):
        await scope.wait(outcome.wait_ids)
    return outcome


def as_error(tool: Tool, outcome: Outcome) -> Exception:
    return _ERRORS.get(outcome.state, ToolError)(f"{tool.name}: {outcome.result}")


async def _awaited(work: Awaitable[T]) -> T:
    return await work
