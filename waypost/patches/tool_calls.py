"""Hooks in LangChain's tools, so that a call from a workflow's own code is a step of its run."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from functools import cache, partial, wraps
from itertools import dropwhile
from traceback import walk_tb
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool, StructuredTool, base
from langchain_core.tools.base import _DirectlyInjectedToolArg
from langchain_core.utils.pydantic import is_basemodel_instance

from waypost.engine import bare_threads
from waypost.engine.attempt import under_way
from waypost.engine.bridge import Caller
from waypost.engine.scope import Scope, current, in_tool, node_scope
from waypost.errors import Forbidden
from waypost.patches.nodes import NODE
from waypost.storage.classes import input_name

Input = Any
"""Arguments by name, an instance of the tool's schema, or the value of its only parameter."""
Record = Callable[
    [Scope, BaseTool, Input, dict[str, Any], dict[str, Any], str | None, Callable[[Input], Awaitable[Any]]],
    Awaitable[Any],
]
"""Takes the scope, the tool, its input, the part of that which is not injected, what its caller added to
`configurable`, the call's id, and how to run it."""

OPTIONS = "waypost_tool"
"""The attribute of a LangChain tool that holds the `Tool` whose options it has."""
PASSES_THROUGH = "waypost_passes_through"
"""The attribute of a LangChain tool that only calls a `Tool`. It holds that one, which records the call itself."""

_Tool: Any = BaseTool
_Structured: Any = StructuredTool
_run, _arun, _ainvoke = _Tool.run, _Tool.arun, _Structured.ainvoke
_format_output, _parse_input = base._format_output, _Tool._parse_input

_Change = Callable[[dict[str, Any]], dict[str, Any]]
_after_parsing: ContextVar[tuple[BaseTool, _Change] | None] = ContextVar("waypost_after_parsing", default=None)


@cache
def install(record: Record) -> None:
    def recorded(scope: Scope, tool: Any, given: Input, kwargs: dict[str, Any], make: Any) -> Awaitable[Any]:
        added = _added_to(kwargs.get("config") or {})
        return record(scope, tool, given, _own_args(tool, given), added, kwargs.get("tool_call_id"), make)

    @wraps(_run)
    def run(tool: Any, tool_input: Input, *args: Any, **kwargs: Any) -> Any:
        if (scope := _calling_scope(tool, kwargs)) is None:
            return _run(tool, tool_input, *args, **kwargs)
        caller = Caller(scope.attempt)

        def make(given: Input) -> Awaitable[Any]:
            call = partial(_run, tool, given, *args, **kwargs)
            # A call with a time-out needs a thread that its caller can leave behind.
            return scope.attempt.services.node_threads.run(call) if _has_options(scope, tool) else caller.call(call)

        return caller.wait_for(recorded(scope, tool, tool_input, kwargs, make))

    @wraps(_arun)
    async def arun(tool: Any, tool_input: Input, *args: Any, **kwargs: Any) -> Any:
        if (scope := _calling_scope(tool, kwargs)) is None:
            return await _arun(tool, tool_input, *args, **kwargs)

        def make(given: Input) -> Awaitable[Any]:
            if _is_sync(tool):
                return scope.attempt.services.node_threads.run(partial(_run, tool, given, *args, **kwargs))
            return _arun(tool, given, *args, **kwargs)  # type: ignore[no-any-return]

        return await recorded(scope, tool, tool_input, kwargs, make)

    @wraps(_ainvoke)
    async def ainvoke(tool: Any, *args: Any, **kwargs: Any) -> Any:
        # LangChain would give a sync tool's whole call to a thread, which would be held while the call waits.
        is_in_run = (scope := current.get()) and scope.attempt.loop is asyncio.get_running_loop()
        return await (_Tool.ainvoke if is_in_run and _is_sync(tool) else _ainvoke)(tool, *args, **kwargs)

    _Tool.run, _Tool.arun, _Structured.ainvoke = run, arun, ainvoke
    base._format_output, _Tool._parse_input = _noting_errors, _parse_and_change


def after_parsing(tool: BaseTool, change: _Change | None) -> None:
    """Have the tool's next call in this context take `change` of its parsed arguments.

    Passing it values that are parsed already would not do, since its validators would convert them again.
    """
    _after_parsing.set(change and (tool, change))


def _parse_and_change(self: BaseTool, tool_input: Input, tool_call_id: str | None) -> Any:
    parsed = _parse_input(self, tool_input, tool_call_id)
    if (wanted := _after_parsing.get()) and wanted[0] is self and isinstance(parsed, dict):
        _after_parsing.set(None)
        return wanted[1](parsed)
    return parsed


def _noting_errors(content: Any, artifact: Any, tool_call_id: str | None, name: str, status: str) -> Any:
    """A tool with `handle_tool_error` gives code its error as plain text. Only here is that told from a result."""
    if status == "error" and (scope := current.get()) and scope.task and scope.task.tool == name:
        scope.task.has_reported_error = True
    return _format_output(content, artifact, tool_call_id, name, status)


def _is_sync(tool: Any) -> bool:
    """Whether a tool has only a sync function. A subclass may have an `invoke` or an `_arun` of its own."""
    return type(tool) is StructuredTool and tool.coroutine is None


def _calling_scope(tool: Any, kwargs: dict[str, Any]) -> Scope | None:
    if PASSES_THROUGH in vars(tool):
        return None
    # A thread that was given only the node's config has no context.
    node = (kwargs.get("config") or {}).get("configurable", {}).get(NODE)
    scope = current.get() or (node.scope if node and in_tool.get() is None else None)
    # What a node left running may outlive its attempt, and is stopped with it.
    if scope and scope.task and (scope.task.halt or not scope.task.has_ended or _has_options(scope, tool)):
        return scope
    bare_threads.refuse_call(tool.name, is_foreign=OPTIONS not in vars(tool))
    if OPTIONS in vars(tool):
        node_scope(f"Calling {tool.name}")[1].check()
    if any(tool.name in attempt.gated_names for attempt in list(under_way)) and not _is_agents_call(tool):
        raise Forbidden(
            f"{tool.name} needs approval, and was called from a Waypost tool or from a thread that belongs to no run. "
            "Call it from a node, and for threads use asyncio.to_thread or a ThreadPoolExecutor."
        )
    return None


def _has_options(scope: Scope, tool: Any) -> bool:
    return OPTIONS in vars(tool) or tool.name in scope.rules.tools or tool.name in scope.attempt.services.settings.tools


def _is_agents_call(tool: Any) -> bool:
    """An agent that has a LangChain tool makes its calls through the gate, as a Waypost tool of that name."""
    scope = in_tool.get()
    return bool(scope and scope.steps and scope.steps[-1].id.name == tool.name)


def _added_to(config: dict[str, Any]) -> dict[str, Any]:
    around = (var_child_runnable_config.get() or {}).get("configurable", {})
    return {
        name: value
        for name, value in config.get("configurable", {}).items()
        if value is not around.get(name) and not name.startswith(("__", "checkpoint_"))
    }


def refused_its_input(error: BaseException) -> bool:
    """Whether a tool raised this while LangChain parsed its input, and so before its function began."""
    entries = {inspect.unwrap(each).__code__ for each in (_run, _arun)}
    calls = (frame.f_code for frame, _ in walk_tb(error.__traceback__))
    inside = (code for code in dropwhile(lambda code: code not in entries, calls) if code not in entries)
    return next((code.co_name for code in inside), None) == "_to_args_and_kwargs"


def by_name(tool: BaseTool, given: Input) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    if is_basemodel_instance(given):
        return {input_name(type(given), name): value for name, value in given}
    return {next(iter(tool.args), "input"): given}


def _own_args(tool: Any, given: Input) -> dict[str, Any]:
    # LangGraph also injects its runtime where LangChain sees no injection, such as a bare `runtime` parameter.
    given = {
        name: each for name, each in by_name(tool, given).items() if not isinstance(each, _DirectlyInjectedToolArg)
    }
    args: dict[str, Any] = tool._filter_injected_args(given)
    # LangChain hides these names too, and a model may have used one.
    return args | {name: given[name] for name in given.keys() - args.keys() if name in tool.args}
