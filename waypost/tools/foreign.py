"""A LangChain tool that a workflow's own code calls: it behaves as under LangGraph, and is on the record.

Its function is a task, like a node's, so a graph, a model or an `interrupt()` inside it is a step too.
"""

import base64
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import finalize

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.errors import ParentCommand
from langgraph.types import Command

from waypost.engine import failures
from waypost.engine.control_flow import Failed, as_halt
from waypost.engine.fingerprints import of_value
from waypost.engine.scope import Scope, current
from waypost.engine.tasks import Step
from waypost.errors import InvalidInput, describe
from waypost.patches.library_tools import stays_in_state
from waypost.patches.tool_calls import OPTIONS, PASSES_THROUGH, Input, after_parsing, by_name, refused_its_input
from waypost.plain import as_text, plain, shown
from waypost.tools import arguments, from_nodes, invoking, made_defaults, named_options
from waypost.tools.admission import Begun, Call, Outcome
from waypost.tools.context import ToolContext
from waypost.tools.definition import Tool
from waypost.tools.execution import propose
from waypost.tools.invoking import Ending
from waypost.tools.langchain_schemas import LeftToTheTool
from waypost.tools.schemas import Parameters

_BARE = ToolMessage("", tool_call_id="")
_known: dict[int, Tool] = {}


def as_tool(original: BaseTool) -> Tool:
    """What a LangChain tool is to the gate, before any options by name."""
    if (tool := _known.get(id(original))) is None:
        tool = Tool(
            original.name,
            original.description,
            print,
            LeftToTheTool(original),
            is_foreign=True,
            timeout=None,
            repeatable=True,
        )
        if (wrapped := vars(original).get(OPTIONS)) is not None:
            tool = replace(wrapped, is_foreign=True, is_wrapped=True)
        _known[id(original)] = tool
        finalize(original, _known.pop, id(original), None)
    return tool


def checker_of_edits(tool: Tool, proposed: Mapping[str, Any]) -> Parameters | None:
    """What can tell whether an edit of these arguments fits the tool. None if only its schema can."""
    own = tool.parameters
    return own.of_edits(proposed) if isinstance(own, LeftToTheTool) else own


def recorded_as(original: BaseTool) -> Tool:
    """The tool that a call to this one is recorded for. `LookupError` if its class could hand the call to another."""
    entries = (getattr(type(original), name) for name in ("invoke", "ainvoke", "run", "arun"))
    if not all(entry.__module__.startswith("langchain_core.") for entry in entries):
        raise LookupError(original.name)
    return vars(original).get(PASSES_THROUGH) or as_tool(original)


@dataclass(frozen=True)
class ForeignCall:
    """`given` is the tool's input, and `args` the part of it that is not injected. `make` runs the tool on an input."""

    original: BaseTool
    given: Input
    args: dict[str, Any]
    configured: dict[str, Any]
    """What its caller added to `configurable`, which sets two calls apart as their arguments do."""
    call_id: str | None
    make: Callable[[Input], Awaitable[Any]]

    def step(self, scope: Scope) -> Awaitable[Any]:
        tool = named_options.applied(scope, as_tool(self.original))
        known_by = of_value([self.args, self.configured]).digest if self._has_more else self.stored_args
        return from_nodes.as_step(scope, tool, known_by, lambda inner, step: self._result(inner, tool, step))

    @property
    def _has_more(self) -> bool:
        """Whether it depends on something that its stored arguments do not show."""
        try:
            plain(self.args)
        except InvalidInput:
            return True
        return bool(self.configured)

    @cached_property
    def stored_args(self) -> dict[str, Any]:
        stored: dict[str, Any] = shown(self.args)
        return stored

    async def _result(self, scope: Scope, tool: Tool, step: Step) -> Any:
        try:
            call = await propose(scope, tool, self.stored_args, step.id)
            if callable(tool.approval) or tool.verify or tool.undo:  # These get the arguments by way of JSON.
                checked = call.proposed.checked
                arguments.refuse_changed(self.args, checked.values)
                arguments.refuse_changed(self.given, checked.parsed, "input")
        except InvalidInput as error:
            return self._refusal(InvalidInput(f"The arguments do not fit {tool.name}: {error}."))
        has_run = False

        async def invoke(scope: Scope, call: Call, begun: Begun, function: Any) -> Ending:
            nonlocal has_run
            has_run = True
            return await self._invoke(scope, call, begun, function)

        outcome = await from_nodes.settled(scope, call, invoke)
        if outcome.detail.get("sent") and not has_run and step.task and step.task.send:
            step.task.send(scope.rules.codec.decode(base64.b64decode(outcome.detail["sent"])))
        if "error" in outcome.detail and outcome.state == "failed":
            raise outcome.live[0] if outcome.live else failures.rebuilt(outcome.detail["error"])
        if outcome.state != "done":
            return self._refusal(from_nodes.as_error(tool, outcome))
        result = outcome.live[0] if outcome.live else self.recalled(scope, outcome)
        if outcome.detail.get("is_raised"):
            raise ParentCommand(result)
        if outcome.note and isinstance(result, ToolMessage) and isinstance(result.content, str):
            return result.model_copy(update={"content": f"{result.content}\n\n[{outcome.note}]"})
        return result

    def _refusal(self, error: Exception) -> ToolMessage:
        """What a refused call gives: a message if a model made it, and an error if code did."""
        if self.call_id is None:
            raise error
        return ToolMessage(str(error), name=self.original.name, tool_call_id=self.call_id, status="error")

    async def _invoke(self, scope: Scope, call: Call, begun: Begun, function: Any = None) -> Ending:
        if function is not None:
            return await invoking.invoke(scope, call, begun, function)
        body, caller, sent = await invoking.body_of(scope, call, begun), scope.steps[-1].task, list[Any]()
        if body.task and caller and (pass_on := caller.send):

            def send(writes: Sequence[Any]) -> None:
                sent.extend(writes)
                pass_on(writes)

            body.task.send = send
        ending = await self._run(scope, body, call, begun)
        more: dict[str, Any] = {"sent": None} if "sent" in begun.entry.details else {}  # Clear an earlier try's.
        if stays_in_state(self.original, has_sent=bool(sent)):
            more["is_only_in_state"] = True
        with suppress(InvalidInput):  # If it cannot be stored, the state's own checkpoint reports that.
            if sent and ending.how != "halted":
                more["sent"] = base64.b64encode(scope.rules.codec.encode(sent)).decode()
        return (
            replace(ending, detail=ending.detail | more, is_reusable=ending.is_reusable and not sent)
            if more
            else ending
        )

    async def _run(self, scope: Scope, body: Scope, call: Call, begun: Begun) -> Ending:
        tool, began, attempt = call.tool, time.monotonic(), scope.attempt
        current.set(body)
        detail: dict[str, Any] = {}
        has_run = False  # In an eval, a stand-in may answer in the tool's place.

        def proceed() -> Awaitable[Any]:
            nonlocal has_run
            has_run = True
            after_parsing(self.original, made_defaults.for_langchain(tool, begun.checked))
            return self.make(self._input(begun))

        try:
            async with invoking.running(body):
                intercept, context = attempt.services.intercept, ToolContext.of(attempt, call.step)
                result = await (intercept(tool, begun.checked.values, context, proceed) if intercept else proceed())
        except ParentCommand as command:
            result, detail = command.args[0], {"is_raised": True}
        except Exception as error:
            ending = invoking.ending_of(error, body, began)
            # As under LangGraph, its caller gets the exception, unless its options say what to do instead.
            is_plain = tool.effect == "write" and not (tool.verify or tool.is_wrapped or as_halt(error))
            how = "refused" if ending.how == "broke" and is_plain else ending.how
            if ending.how == "halted" or (ending.how == "refused" and (tool.is_wrapped or not has_run)):
                return ending
            if ending.how == "broke" and refused_its_input(error):
                ending = replace(ending, how=(how := "refused"))
            detail = {"error": failures.stored(error), "broke_in": attempt.journal.fence if how != ending.how else None}
            return replace(ending, how=how, detail=detail, live=(error,))
        value, kept = self.stored(scope, result) if has_run else (result, {})
        kept |= {"status": "error"} if body.task and body.task.has_reported_error else {}
        ending = invoking.returned(value, tool, began)
        return replace(
            ending,
            detail=detail | kept,
            live=(result,) if has_run else (),
            is_reusable="value" not in kept and "lost" not in kept,
        )

    def _input(self, begun: Begun) -> Input:
        """The input as it was given, with whatever a person changed."""
        args = begun.entry.args
        exact = args | begun.checked.read  # LangChain would round a long number.
        changed = {name: exact[name] for name, value in args.items() if self.stored_args.get(name, ...) != value}
        if args == self.stored_args and not isinstance(self.given, Mapping):
            return self.given
        given = by_name(self.original, self.given)
        return {name: value for name, value in given.items() if name in args or name not in self.args} | changed

    def stored(self, scope: Scope, result: Any) -> tuple[Any, dict[str, Any]]:
        """What people see of a result, and whatever more it takes to give it back whole."""
        if type(result) is str:
            return result, {}
        content = result.content if isinstance(result, ToolMessage) else result
        is_short = isinstance(content, str) and len(content) <= invoking.MAX_RESULT_CHARS
        if is_short and self._is_bare_message(result):
            return content, {"status": result.status}
        seen = shown(content.update if isinstance(content, Command) else content)
        kept = {"id": self.call_id} | ({"status": result.status} if isinstance(result, ToolMessage) else {})
        try:
            return seen, kept | {"value": base64.b64encode(scope.rules.codec.encode(result)).decode()}
        except InvalidInput as error:
            return seen, kept | {"lost": describe(error)}

    def _is_bare_message(self, result: Any) -> bool:
        """Whether `_message` gives it back from its content and its status."""
        if type(result) is not ToolMessage or result.status not in ("success", "error"):
            return False
        own = {"name": self.original.name, "tool_call_id": self.call_id}
        return result == _BARE.model_copy(update=own | {"content": result.content, "status": result.status})

    def recalled(self, scope: Scope, outcome: Outcome) -> Any:
        detail = outcome.detail
        if "lost" in detail:
            raise Failed(
                f"{self.original.name} has run, and its node must run again, but its result could not be stored. "
                f"{detail['lost']} It is not called a second time: cancel the run."
            )
        if "value" in detail:
            return _readdressed(scope.rules.codec.decode(base64.b64decode(detail["value"])), detail["id"], self.call_id)
        if self.call_id is None:
            return outcome.result
        text = "The call succeeded." if outcome.result is None else as_text(outcome.result)
        return self._message(text, detail.get("status", "success"))

    def _message(self, content: Any, status: Any) -> ToolMessage:
        return ToolMessage(content, name=self.original.name, tool_call_id=self.call_id, status=status)


def _readdressed(result: Any, recorded_id: str | None, call_id: str | None) -> Any:
    """The result with this call's id. A call is matched by its arguments, so it may be recorded under another id."""
    if recorded_id == call_id:
        return result
    if isinstance(result, ToolMessage) and result.tool_call_id == recorded_id:
        return result.model_copy(update={"tool_call_id": call_id})
    if isinstance(result, Command):
        return replace(result, update=_readdressed(result.update, recorded_id, call_id))
    if isinstance(result, dict):
        return {name: _readdressed(each, recorded_id, call_id) for name, each in result.items()}
    return [_readdressed(each, recorded_id, call_id) for each in result] if isinstance(result, list) else result
