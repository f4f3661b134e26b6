"""`@tool`: a function, what it does to the world, and who must agree first."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, Literal, TypedDict, Unpack, get_args, overload
from weakref import WeakValueDictionary

from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool

from waypost.approvals import Approval, in_seconds
from waypost.engine import bare_threads, threads
from waypost.engine.attempt import under_way
from waypost.engine.bridge import blocking
from waypost.engine.scope import current, current_scope, is_in_a_run
from waypost.errors import Forbidden, InvalidInput
from waypost.plain import digest
from waypost.records import Effect
from waypost.settings.gateway import valid_rate
from waypost.spelling import check_options
from waypost.storage.waits import MAX_SECONDS
from waypost.tools import schemas
from waypost.tools.context import ToolContext
from waypost.tools.schemas import Parameters, SchemaParameters

_BY_RISK = ("read", "idempotent", "write")

undoable: "WeakValueDictionary[str, Tool]" = WeakValueDictionary()
"""The newest tool for each `undo_name`. The record holds only that name, and stored data never causes an import."""


@dataclass(frozen=True)
class Enclosing:
    """The tool whose function is running. The tools that it calls get no steps, so they may be no riskier than it."""

    name: str
    effect: Effect
    roles: tuple[str, ...]

    def admit(self, inner: "Tool") -> None:
        if inner.approval:
            raise Forbidden(f"{inner.name} needs approval, so another tool cannot call it. Give it to the agent.")
        if _BY_RISK.index(inner.effect) > _BY_RISK.index(self.effect):
            raise Forbidden(
                f'{self.name} may run again, so it cannot call {inner.name}, whose effect is "{inner.effect}". '
                "Give that tool to the agent, or call it from a write."
            )
        if inner.effect != "read":
            inner.check_roles(self.roles)


inside_tool: ContextVar[Enclosing | None] = ContextVar("waypost_inside_tool", default=None)


class Options(TypedDict, total=False):
    """The keywords of `tool`, beside `name`, `description` and `schema`."""

    effect: Effect
    approval: bool | Approval | Callable[..., Any]
    expires: float | timedelta | None
    timeout: float | timedelta | None
    verify: Callable[..., Any] | None
    repeatable: bool
    retries: int
    retry_for: float | timedelta | None
    undo: Callable[..., Any] | None
    roles: Iterable[str]
    rate: str | None
    concurrency: int | None
    cache: float | timedelta | None
    fallback: Callable[..., Any] | Literal["stale"] | None
    remember: Iterable[str]


@dataclass(frozen=True, eq=False, repr=False)
class Tool:
    """A function that runs behind the gate, and on the record. Make one with `tool`."""

    name: str
    description: str
    function: Callable[..., Any]
    parameters: Parameters
    context_names: tuple[str, ...] = ()
    effect: Effect = "write"
    approval: bool | Approval | Callable[..., Any] = False
    expires: float | None = None
    timeout: float | None = 30
    verify: Callable[..., Any] | None = None
    repeatable: bool = False
    retries: int = 2
    retry_for: float | None = None
    undo: Callable[..., Any] | None = None
    roles: Iterable[str] = ()
    rate: str | None = None
    concurrency: int | None = None
    cache: float | None = None
    fallback: Callable[..., Any] | Literal["stale"] | None = None
    remember: Iterable[str] = ()
    original: BaseTool | None = None
    """The LangChain tool that it was made of."""
    is_foreign: bool = False
    """It stands for a LangChain tool that a workflow's own code calls, and has no function of its own."""
    is_wrapped: bool = False
    """That tool was given Waypost's rules with `tool()`."""
    is_made_in_a_run: bool = False
    """It was given its undo during a run, and that function may hold the run's data, such as its user's client."""
    has_options_from_a_run: bool = False
    """Its approval, its `verify` or another option may be meant for that run's user alone."""

    def __post_init__(self) -> None:
        for name in ("roles", "remember"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value or ()))
        for name in ("timeout", "expires", "cache", "retry_for"):
            object.__setattr__(self, name, in_seconds(getattr(self, name)))
        if problem := self._problem():
            raise InvalidInput(f"Tool {self.name}: {problem}.")
        if self.undo_name and not self.is_made_in_a_run:
            undoable[self.undo_name] = self

    def _problem(self) -> str | None:
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            return "a function with `yield` does nothing when it is called. Return its result instead"
        if self.effect not in get_args(Effect):
            return f'effect={self.effect!r} is not known. Use "read", "idempotent" or "write"'
        if not (isinstance(self.approval, bool | Approval) or callable(self.approval)):
            groups = self.approval if isinstance(self.approval, str | list | tuple) else "finance"
            return (
                f"approval={self.approval!r} is neither a bool, an Approval nor a function of the arguments. "
                f"To name who must approve, write approval=Approval(by={groups!r})"
            )
        editable, listed = getattr(self.approval, "editable", ()), self.parameters.schema.get("properties")
        if unknown := [name for name in editable if listed and name not in listed]:
            return f"Approval(editable=) names {unknown[0]}, which is not one of its parameters"
        if self.retry_for and self.effect == "write":
            return 'retry_for= is for tools with effect="read" or "idempotent": a write that failed may have happened'
        if self.undo and self.effect == "read":
            return 'undo= is for writes, and effect="read" says that there is nothing to undo'
        if not (self.undo is None or _can_undo(self.undo)):
            return "undo= must be a function of a write's arguments and its result, such as `def refund(args, result)`"
        for name in ("timeout", "expires", "cache", "retry_for"):
            value, is_required = getattr(self, name), name == "timeout" and not self.is_foreign
            if (value is not None or is_required) and not (isinstance(value, int | float) and value > 0):
                return f"{name}={value!r} must be a number above 0, in seconds"
        if (self.expires or 0) > MAX_SECONDS:
            return f"expires={self.expires!r} is over 100 years. Leave it out for a request that never expires"
        if not (self.concurrency is None or (isinstance(self.concurrency, int) and self.concurrency > 0)):
            return f"concurrency={self.concurrency!r} must be a whole number above 0"
        if self.repeatable not in (True, False, None):
            return f"repeatable={self.repeatable!r} must be True or False"
        if not (isinstance(self.retries, int) and self.retries >= 0):
            return f"retries={self.retries!r} must be a whole number, 0 or more"
        if self.effect != "read" and (self.cache or self.fallback):
            return 'cache= and fallback= are for tools with effect="read": a write must really run'
        if not (self.fallback in (None, "stale") or callable(self.fallback)):
            return f'fallback={self.fallback!r} is neither a function nor "stale"'
        if isinstance(self.fallback, Tool) and (self.fallback.effect != "read" or self.fallback.approval):
            return f'its fallback {self.fallback.name} must be a plain function, or an ungated tool with effect="read"'
        if not (self.verify is None or callable(self.verify)):
            return "verify= must be a function of the arguments and the ToolContext"
        try:
            self.rate and valid_rate(self.rate)
        except ValueError as error:
            return str(error)
        return None

    def __repr__(self) -> str:
        return f"Tool({self.name!r}, effect={self.effect!r})"

    @cached_property
    def is_async(self) -> bool:
        return threads.is_async(self.function)

    @cached_property
    def signature(self) -> str:
        """Changes when a stored call could mean something else. Rewording a description does not change it."""
        return digest(schemas.without(self.parameters.schema, "description"), size=6)

    @property
    def undo_name(self) -> str | None:
        """The name of its undo on the record. It does not change when the code moves to another module."""
        code = getattr(self.undo, "function", self.undo)
        return self.undo and f"{self.name}:{getattr(getattr(code, 'func', code), '__name__', type(code).__name__)}"

    def allows(self, roles: Iterable[str]) -> bool:
        return not self.roles or not set(self.roles).isdisjoint(roles)

    def check_roles(self, roles: Iterable[str]) -> None:
        if not self.allows(roles):
            raise Forbidden(f"{self.name} needs one of the roles {', '.join(self.roles)}. Start the run with roles=.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """In a workflow's node this is `invoke` or `ainvoke`. Outside a run it is the plain function."""
        if enclosing := inside_tool.get():
            enclosing.admit(self)
        if current.get() is None:
            if not enclosing and (self.effect != "read" or self.approval):
                bare_threads.refuse_call(self.name)
            if under_way and not enclosing and (self.effect != "read" or self.approval):
                raise Forbidden(
                    f"{self.name} was called from a thread that belongs to no run, so it would pass the gate and the "
                    "record. In a node, use asyncio.to_thread or a ThreadPoolExecutor. "
                    f"For the bare function, call {self.name}.function."
                )
            if self.approval and not enclosing and _is_in_a_graph():
                raise Forbidden(
                    f"{self.name} needs approval, and this graph runs without Waypost, so nobody can be asked. "
                    f"Run it as Workflow(name, graph) with a Runner. For the bare function, call {self.name}.function."
                )
            return self.function(*args, **kwargs)
        named = dict(zip(self.parameters.schema["properties"], args, strict=False)) | kwargs
        if len(named) < len(args) + len(kwargs):
            raise InvalidInput(f"{self.name} was given too many arguments, or one of them twice.")
        awaited = _on_event_loop() and inspect.iscoroutinefunction(self.function)
        return self.ainvoke(named) if awaited else self.invoke(named)

    def ainvoke(self, args: Mapping[str, Any] | None = None) -> Awaitable[Any]:
        """Call from an async node of a workflow, through the gate and on the record. The result is plain data."""
        from waypost.tools.from_nodes import call_tool

        return call_tool(self, args or {})

    def invoke(self, args: Mapping[str, Any] | None = None) -> Any:
        """Call from a sync node of a workflow."""
        return blocking(
            current_scope(f"Calling {self.name}").attempt, f"{self.name}.ainvoke({{...}})", lambda: self.ainvoke(args)
        )

    def as_langchain(self) -> BaseTool:
        """For `create_agent` or a `ToolNode` inside a workflow. The gate and the record still apply."""
        from waypost.tools.adapters import to_langchain

        return to_langchain(self)


def _can_undo(undo: Any) -> bool:
    if not callable(undo) or isinstance(undo, Tool):
        return callable(undo)
    signature = inspect.signature(undo)
    try:
        signature.bind(*[None] * (3 if len(signature.parameters) > 2 else 2))
    except TypeError:
        return False
    return True


def as_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options that are being given now, as fields of a `Tool`."""
    undo = options.get("undo")
    return {**options, "is_made_in_a_run": _holds_data(undo) and is_in_a_run()} if undo else dict(options)


def _holds_data(undo: Any) -> bool:
    if isinstance(undo, Tool):
        return undo.has_options_from_a_run or _holds_data(undo.function)
    if not inspect.isfunction(undo):
        return True
    is_nested = "<locals>" in undo.__code__.co_qualname  # `functools.wraps` replaces the function's own name.
    return is_nested and any((undo.__closure__, undo.__defaults__, undo.__kwdefaults__))


def _is_in_a_graph() -> bool:
    return "langgraph_node" in (var_child_runnable_config.get() or {}).get("metadata", {})


def _on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


ToolLike = Tool | BaseTool | Callable[..., Any]


@overload
def tool(
    fn: ToolLike,
    *,
    name: str | None = None,
    description: str | None = None,
    schema: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Tool: ...


@overload
def tool(
    fn: None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    schema: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Callable[[ToolLike], Tool]: ...


def tool(
    fn: ToolLike | None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    schema: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Tool | Callable[[ToolLike], Tool]:
    """Make a tool of a sync or async function, or of a LangChain tool. It is a decorator, with or without options.

    Args:
        name: What the model calls it. By default, the function's name.
        description: What the model is told about it. By default, the docstring.
        schema: A JSON Schema, for a function that takes `**kwargs`.

    Keyword Args:
        effect: "read", "idempotent" (safe to repeat with the same `idempotency_key`) or "write", the default.
        approval: True, an `Approval`, or a function that returns either. That takes the validated arguments and, if it
            has a second parameter, the `ToolContext`.
        expires: The seconds that an approval request stays open.
        timeout: The seconds to wait for one try; 30 by default.
        verify: `verify(args, ctx)` finds out whether a write happened, after a crash, a time-out or an exception.
        repeatable: Whether the same write may run again in a run without approval.
        retries: Further tries for a read or an idempotent call; 2 by default.
        retry_for: The seconds for which a read or an idempotent call keeps trying, asleep in between.
        undo: `undo(args, result)`, with a `ctx` if it takes one, reverses a finished call. It may be a tool.
        roles: The run needs one of these.
        rate: A limit such as "10/minute", over all runs.
        concurrency: How many calls may run at once, over all runs.
        cache: The seconds for which a read's result is used again, for the same user and context.
        fallback: For a read that fails: a function with the same parameters, or "stale" for the last good result.
        remember: The fields of the result that an agent with memory keeps.
    """
    check_options("tool()", options, Options.__annotations__)
    if fn is None:
        return lambda later: tool(later, name=name, description=description, schema=schema, **options)
    if isinstance(fn, BaseTool):
        from waypost.tools.adapters import from_langchain

        fn = from_langchain(fn)
    given = as_fields(options)
    if options and is_in_a_run():
        given["has_options_from_a_run"] = True
    if isinstance(fn, Tool):
        parameters = fn.parameters if schema is None else SchemaParameters(schema, fn.name)
        return replace(
            fn,
            name=name or fn.name,
            description=description or fn.description,
            parameters=parameters,
            **given,
        )
    if not callable(fn):
        raise InvalidInput(f"{fn!r} cannot be a tool. Give a function, or for a name use tool(name=...).")
    name = name or getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
    if name == "<lambda>":
        raise InvalidInput("A lambda has no name for the model to call. Use tool(fn, name=...).")
    if schema is None:
        parameters, hidden = schemas.from_function(fn, name, ToolContext)
    else:
        parameters = SchemaParameters(schema, name)
        hidden = schemas.hidden_in(schemas.signature_of(fn, name), ToolContext)
    description = description or inspect.getdoc(getattr(fn, "func", fn)) or ""
    return Tool(name, description, fn, parameters, tuple(hidden), **given)
