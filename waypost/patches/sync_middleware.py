"""Finding the nodes of `create_agent` that LangChain can only run synchronously.

Its async nodes fail on middleware that has `wrap_model_call` or `wrap_tool_call` without the async twin.
"""

import inspect
from typing import Any

from waypost.patches.shared_commits import is_model_node

_MISSING = {"AgentMiddleware.awrap_model_call", "AgentMiddleware.awrap_tool_call"}


def is_sync_only(node: Any) -> bool:
    if is_model_node(node):
        return _lacks_async(_closure(node.afunc).get("awrap_model_call_handler"))
    return _lacks_async(getattr(node, "_awrap_tool_call", None))


def _lacks_async(handler: Any) -> bool:
    """LangChain traces each middleware's method, and chains them in closures."""
    if not inspect.isfunction(handler):
        return False
    if inspect.ismethod(method := inspect.unwrap(handler, stop=inspect.ismethod)):
        return method.__qualname__ in _MISSING
    return handler.__module__ == "langchain.agents.factory" and any(map(_lacks_async, _closure(handler).values()))


def _closure(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
