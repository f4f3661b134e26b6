"""One attempt at a tool's function, and what its ending says about the world."""

import asyncio
import inspect
import time
from collections.abc import Callable, Coroutine
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from langchain_core.tools import ToolException
from langgraph.errors import GraphInterrupt, ParentCommand

from waypost.engine.control_flow import Parked, as_halt
from waypost.engine.scope import Scope, current, in_tool
from waypost.engine.services import Services
from waypost.engine.tasks import Step, Task, Turn
from waypost.engine.threads import is_async
from waypost.errors import ToolError, describe
from waypost.models import media
from waypost.models.sdks import is_instance
from waypost.patches import tool_calls, tool_config
from waypost.plain import plain, shorten
from waypost.telemetry.masking import mask_secrets
from waypost.telemetry.tracing import span
from waypost.tools import made_defaults
from waypost.tools.admission import Begun, Call
from waypost.tools.context import ToolContext
from waypost.tools.definition import Enclosing, Tool, inside_tool

MAX_RESULT_CHARS = 5_000_000
MAX_MEDIA_BYTES = 15_000_000
_CANNOT_ASK = 'interrupt(), which only a tool with effect="read" can do. For a write, use tool(approval=True)'
_PASSING_STATUS = (408, 425, 429, 500, 502, 503, 504)
_PASSING_ERRORS = (
    "builtins.ConnectionError", "builtins.TimeoutError", "httpx.TransportError", "httpx2.TransportError",
    "requests.ConnectionError", "requests.Timeout", "urllib3.exceptions.TimeoutError", "aiohttp.ClientConnectionError",
    "redis.ConnectionError", "redis.TimeoutError", "botocore.exceptions.ConnectionError",
    "botocore.exceptions.ReadTimeoutError", "google.auth.exceptions.TransportError", "sqlalchemy.exc.TimeoutError",
    "playwright.sync_api.TimeoutError", "playwright.async_api.TimeoutError",
    "openai.APIConnectionError", "anthropic.APIConnectionError",
)  # fmt: skip


@dataclass(frozen=True)
class Ending:
    """The function returned, `refused` (nothing happened), `broke` (who knows), or was `halted` by a wait or a stop.

    `value` is plain data, or the halt. `detail` and `live` are as in `Outcome`. A result is not reusable, by a cache,
    if it depends on a person's answer or on a wait.
    """

    how: Literal["returned", "refused", "broke", "halted"]
    value: Any
    seconds: float
    note: str | None = None
    is_passing: bool = False
    is_reusable: bool = True
    detail: dict[str, Any] = field(default_factory=dict)
    live: tuple[Any, ...] = ()


Invoker = Callable[[Scope, Call, Begun, Any], Coroutine[Any, Any, Ending]]


async def invoke(scope: Scope, call: Call, begun: Begun, function: Any = None) -> Ending:
    """Call the tool, or `function` in its place. Run this in an asyncio task of its own: it changes the context."""
    attempt, tool, checked = scope.attempt, call.tool, begun.checked
    body = await body_of(scope, call, begun)
    current.set(None)
    in_tool.set(body)
    inside_tool.set(Enclosing(tool.name, tool.effect, attempt.roles))
    services, context = attempt.services, ToolContext.of(attempt, call.step)
    function = function or tool.function
    takes = tool.context_names if function is tool.function else _context_names(function, tool)
    # A copy, so that a tool which changes its arguments does not change the call, or its next attempt.
    values = deepcopy(checked.values if checked.raw is None else checked.raw)
    if tool.original is not None:
        tool_calls.after_parsing(tool.original, made_defaults.for_langchain(tool, checked))
    bound = partial(function, **(values | dict.fromkeys(takes, context)))
    is_awaited = tool.is_async if function is tool.function else is_async(function)
    proceed = partial(services.threads.call, bound, is_async=is_awaited, patience=tool.timeout)
    began = time.monotonic()
    try:
        async with span(attempt.traced, "tool", tool.name, checked.values) as traced, running(body):
            tool_config.enter(body)
            intercept = services.intercept
            result = traced.output = await (
                intercept(tool, checked.values, context, proceed) if intercept else proceed()
            )
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return Ending("broke", "CancelledError", _since(began))
    except (Exception, SystemExit) as error:
        return ending_of(error, body, began)
    ending = returned(result, tool, began)
    return replace(ending, is_reusable=False) if body.task and body.task.reached else ending


async def body_of(scope: Scope, call: Call, begun: Begun) -> Scope:
    """The scope of a tool's function. One that may run again from its start is a task, and can ask and wait."""
    tool, step = call.tool, scope.steps[-1] if scope.steps else None
    if step is None or step.key != call.key:
        scope = scope.inside(step := Step(call.step))
    if tool.effect != "read" and not tool.is_foreign:
        return scope
    turn = step.task.turn if step.task else Turn()
    task = Task(scope.attempt, call.key, f"the tool {tool.name}", turn, tool=tool.name, is_write=tool.effect != "read")
    if begun.entry.attempt > 1 or begun.is_retry:
        await scope.attempt.journal.flush()
        await task.load()
    return scope._replace(place=f"{call.key}/", task=task)


class running:
    """Around a tool's function: a wait or a stop that it catches still ends it."""

    def __init__(self, body: Scope) -> None:
        self._task = body.task

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._task:
            await self._task.finish(None if isinstance(error, ParentCommand) else error)


def ending_of(error: BaseException, body: Scope, began: float) -> Ending:
    task, halt = body.task, as_halt(error)
    # A write is entered again unasked only where its author made it ask, or had it run a graph.
    if task and halt and (isinstance(halt, Parked) or task.has_run_graph or not task.is_write):
        is_cut = task.is_write and not any(step.id.kind in ("question", "graph", "child") for step in task.reached)
        return Ending("halted", halt, _since(began), detail={"is_cut": is_cut})
    if isinstance(error, ToolError | ToolException):
        return Ending("refused", _safe(str(error) or "The tool refused the call."), _since(began))
    if isinstance(error, GraphInterrupt):
        return Ending("broke", _CANNOT_ASK, _since(began))
    return Ending("broke", _safe(describe(error)), _since(began), is_passing=_is_passing(error))


def returned(result: Any, tool: Tool, began: float) -> Ending:
    seconds = _since(began)
    try:
        value = plain(result)
    except Exception as error:
        problem = f"its result is lost. {_safe(describe(error))}"
        if tool.effect == "read":
            return Ending("refused", f"The call ran, but {problem}", seconds)
        return Ending("returned", f"The call succeeded, but {problem}", seconds)
    text, attached = media.split(value)
    if len(text) > MAX_RESULT_CHARS:
        note = f"Only the first {MAX_RESULT_CHARS:,} of its {len(text):,} characters were kept."
        return Ending("returned", text[:MAX_RESULT_CHARS], seconds, note)
    if (size := sum(len(block.get("base64", "")) for block in attached) * 3 // 4) > MAX_MEDIA_BYTES:
        note = f"Its attachments were not kept: they have {size:,} bytes, and the limit is {MAX_MEDIA_BYTES:,}."
        return Ending("returned", text, seconds, note)
    return Ending("returned", value, seconds)


def _since(began: float) -> float:
    return round(time.monotonic() - began, 4)


async def consult(services: Services, function: Callable[..., Any], timeout: float, *args: Any) -> Any:
    """Call a predicate, a guard or `verify` with as many of `args` as it takes."""
    parameters = inspect.signature(function).parameters.values()
    if not any(each.kind is each.VAR_POSITIONAL for each in parameters):
        args = args[: sum(_is_to_fill(each, is_first=not number) for number, each in enumerate(parameters))]
    scope = current.get() or in_tool.get()
    aside = in_tool.set(scope and scope._replace(task=None))
    token, outer = current.set(None), inside_tool.set(Enclosing("A guard, rule or check", "read", ()))
    try:
        async with asyncio.timeout(timeout):
            call = partial(function, *args)
            return await services.threads.call(call, is_async=is_async(function), patience=timeout)
    finally:
        current.reset(token)
        in_tool.reset(aside)
        inside_tool.reset(outer)


def _is_to_fill(parameter: inspect.Parameter, *, is_first: bool) -> bool:
    """One with a default of its own keeps it, as `limit` in `lambda args, limit=100`, unless it is the context."""
    is_context = parameter.name in ("ctx", "context") or "ToolContext" in str(parameter.annotation)
    is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    return is_positional and (parameter.default is parameter.empty or is_first or is_context)


def _context_names(function: Callable[..., Any], tool: Tool) -> list[str]:
    return [name for name in tool.context_names if name in inspect.signature(function).parameters]


def _safe(text: str) -> str:
    """An exception's text often quotes a URL or a header, and this is stored."""
    return mask_secrets(shorten(plain(text), 2000))


def _is_passing(error: BaseException) -> bool:
    """Whether the same call may well work a moment later: a connection was lost, or the other side was busy."""
    if isinstance(reason := getattr(error, "reason", None), OSError):  # urllib wraps the socket's error.
        error = reason
    response = getattr(error, "response", error)
    statuses = [getattr(each, name, None) for each in (error, response) for name in ("status_code", "status")]
    return is_instance(error, *_PASSING_ERRORS) or any(status in _PASSING_STATUS for status in statuses)
