"""Running an agent, a team or a workflow inside a node, as one of that node's steps."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from waypost.engine import fingerprints
from waypost.engine.graph_runs import begin_step, end_step
from waypost.engine.scope import Scope, node_scope

T = TypeVar("T")


def run_child(definition: Any, input: Any, advance: Callable[[Scope], Coroutine[Any, Any, T]]) -> Awaitable[T]:
    """The child has its own place, version, limits and checkpoints. Only its outcome crosses to the node."""
    scope, task = node_scope(f"{definition.name}.ainvoke")
    step = scope.reach("child", definition.name, fingerprints.of_value(input))
    step.definition = definition

    async def outcome() -> T:
        begin_step(scope, step)
        task.enter(step)
        error: BaseException | None = None
        try:
            # In an asyncio task of its own, which has its own `current` scope.
            return await asyncio.create_task(advance(scope.for_child(definition.name, step)))
        except BaseException as raised:
            error = raised
            await task.let_others_stop(step, error)
            raise
        finally:
            end_step(scope, step, error)
            task.leave(step)

    return outcome()
