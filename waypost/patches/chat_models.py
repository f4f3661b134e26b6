"""Hooks in LangChain's chat models, so that a call from a user's own code in a run is a step of that run.

Each hook takes its model by position only, since `model=` is also an option of a call.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager, nullcontext
from functools import cache, reduce, wraps
from operator import add
from typing import Any, cast

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import ensure_config

from waypost.engine.bridge import Caller
from waypost.engine.direct_models import DirectCall, calling_scope
from waypost.engine.scope import Scope, current, in_tool
from waypost.engine.strands import acting_for_caller, calls
from waypost.patches import unobserved_calls
from waypost.plain import dumps, shown

_Model: Any = BaseChatModel
_generate, _agenerate = _Model._generate_with_cache, _Model._agenerate_with_cache
_stream, _astream, _agenerate_all = _Model.stream, _Model.astream, _Model.agenerate
# A monitoring library may have wrapped it first, and must then see every call.
_IS_LANGCHAINS_OWN = not hasattr(_agenerate_all, "__wrapped__") and _agenerate_all.__module__ == _Model.__module__
_TURN_FUNCTIONS = ("_execute_model_sync", "_execute_model_async")
"""`create_agent` asks for its turns in these."""


@cache
def install() -> None:
    _Model._generate_with_cache, _Model._agenerate_with_cache = _recorded, _arecorded
    _Model.stream, _Model.astream, _Model.agenerate = _recorded_stream, _arecorded_stream, _generate_all


class _Tokens(BaseCallbackHandler):
    """LangChain streams a call that has a handler with these two `tap` methods."""

    run_inline = True

    def __init__(self, call: DirectCall) -> None:
        self._call = call

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        if chunk is not None:
            self._call.say(chunk.message)

    def tap_output_aiter(self, run_id: Any, output: Any) -> Any:
        return output

    tap_output_iter = tap_output_aiter


class _RecordedModel(BaseChatModel):
    """Gives a recorded reply through LangChain, so that code which reads the call's events or callbacks gets it too."""

    reply: Any

    @classmethod
    def of(cls, model: Any, reply: BaseMessage) -> "_RecordedModel":
        same = {name: getattr(model, name) for name in ("callbacks", "tags", "metadata")}
        is_whole = not isinstance(reply, AIMessage)
        return cls(
            reply=reply, name=model.get_name(), cache=False, output_version=None, disable_streaming=is_whole, **same
        )

    @property
    def _llm_type(self) -> str:
        return "recorded"

    def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
        return _as_result([self.reply])

    def _stream(self, *args: Any, **kwargs: Any) -> Iterator[ChatGenerationChunk]:
        yield ChatGenerationChunk(message=_as_chunk(self.reply))


@contextmanager
def _inside_model() -> Iterator[None]:
    """A model that calls another model is recorded as one call."""
    node, tool = current.set(None), in_tool.set(None)
    try:
        yield
    finally:
        current.reset(node)
        in_tool.reset(tool)


def _is_aside(scope: Scope) -> bool:
    """Whether a middleware of `create_agent` is calling a model for itself."""
    is_in_agent = scope.task is not None and scope.task.is_library_code
    return is_in_agent and not any(each.f_code.co_name in _TURN_FUNCTIONS for each in reversed(calls()))


def _call_of(model: Any, messages: list[BaseMessage], manager: Any, options: dict[str, Any]) -> DirectCall | None:
    if (scope := calling_scope()) is None or manager is None:
        return None
    return DirectCall(scope, model, messages, options, manager.metadata, manager.tags, is_aside=_is_aside(scope))


def _recorded(
    model: Any, /, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
) -> Any:
    if (call := _call_of(model, messages, run_manager, kwargs)) is None:
        return _generate(model, messages, stop, run_manager, **kwargs)
    caller, made = Caller(call.scope.attempt), []

    def ask() -> list[BaseMessage]:
        run_manager.handlers = [*run_manager.handlers, *[_Tokens(call)] * call.is_followed]
        with _inside_model():
            made.append(_generate(model, messages, stop, run_manager, **kwargs))
        return [each.message for each in made[0].generations]

    replies = caller.wait_for(call.make(lambda: caller.call(ask)))
    if not made and model._should_stream(async_api=False, run_manager=run_manager, **kwargs):
        _generate(_RecordedModel.of(model, replies[0]), messages, stop, run_manager, stream=True)
    return made[0] if made else _as_result(replies)


async def _arecorded(
    model: Any, /, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
) -> Any:
    if (call := _call_of(model, messages, run_manager, kwargs)) is None:
        return await _agenerate(model, messages, stop, run_manager, **kwargs)
    made = []

    async def ask() -> list[BaseMessage]:
        run_manager.handlers = [*run_manager.handlers, *[_Tokens(call)] * call.is_followed]
        with _inside_model():
            made.append(await _agenerate(model, messages, stop, run_manager, **kwargs))
        return [each.message for each in made[0].generations]

    replies = await call.make(ask)
    if not made and model._should_stream(async_api=True, run_manager=run_manager, **kwargs):
        await _agenerate(_RecordedModel.of(model, replies[0]), messages, stop, run_manager, stream=True)
    return made[0] if made else _as_result(replies)


@wraps(_agenerate_all)
async def _generate_all(model: Any, /, messages: list[list[BaseMessage]], *args: Any, **kwargs: Any) -> Any:
    if _IS_LANGCHAINS_OWN and (result := await unobserved_calls.generate(model, messages, *args, **kwargs)):
        return result
    # LangChain gives even a single prompt a coroutine of its own, which would pass for a call beside others.
    with acting_for_caller() if current.get() and len(messages) == 1 else nullcontext():
        return await _agenerate_all(model, messages, *args, **kwargs)


def _streamed_call_of(model: Any, input: Any, config: Any, options: dict[str, Any]) -> DirectCall | None:
    if (scope := calling_scope()) is None:
        return None
    config = ensure_config(config)
    metadata = {**config.get("metadata", {}), **model._get_ls_params(**options)}
    tags = [*config.get("tags", []), *(model.tags or ())]
    messages = model._convert_input(input).to_messages()
    return DirectCall(scope, model, messages, options, metadata, tags, is_aside=_is_aside(scope))


@contextmanager
def _streaming(call: DirectCall, chunks: list[Any]) -> Iterator[None]:
    """The code reads a stream at its own pace, and may leave it. What it has read by then is the reply."""
    error: BaseException | None = None
    try:
        yield
    except GeneratorExit:
        if chunks:
            call.note(_whole(chunks))
        raise
    except Exception as raised:
        error = raised
        if call.is_new:
            call.fail(error)
        raise
    finally:
        if call.step and call.step.task:
            call.step.task.note(call.step, error)


@wraps(_stream)
def _recorded_stream(model: Any, /, input: Any, config: Any = None, **kwargs: Any) -> Iterator[Any]:
    if (call := _streamed_call_of(model, input, config, kwargs)) is None:
        yield from _stream(model, input, config, **kwargs)
        return
    wait_for = Caller(call.scope.attempt).wait_for
    chunks: list[Any] = []
    with _streaming(call, chunks):
        if recorded := wait_for(call.begin()):
            model, kwargs = _RecordedModel.of(model, recorded[0]), {}
        stream = _stream(model, input, config, **kwargs)
        while True:
            with _inside_model():
                chunk = next(stream, None)
            if chunk is None:
                break
            if not recorded:
                chunks.append(chunk)
                call.say(chunk)
            yield chunk
        if not recorded:
            wait_for(call.end(_whole(chunks)))


@wraps(_astream)
async def _arecorded_stream(model: Any, /, input: Any, config: Any = None, **kwargs: Any) -> AsyncIterator[Any]:
    if (call := _streamed_call_of(model, input, config, kwargs)) is None:
        async with aclosing(_astream(model, input, config, **kwargs)) as stream:
            async for chunk in stream:
                yield chunk
        return
    chunks: list[Any] = []
    async with AsyncExitStack() as closing:
        with _streaming(call, chunks):
            if recorded := await call.begin():
                model, kwargs = _RecordedModel.of(model, recorded[0]), {}
            stream = await closing.enter_async_context(aclosing(_astream(model, input, config, **kwargs)))
            while True:
                with _inside_model():
                    chunk = await anext(stream, None)
                if chunk is None:
                    break
                if not recorded:
                    chunks.append(chunk)
                    call.say(chunk)
                yield chunk
            if not recorded:
                await call.end(_whole(chunks))


def _as_result(replies: list[BaseMessage]) -> ChatResult:
    return ChatResult(generations=[ChatGeneration(message=reply) for reply in replies])


def _whole(chunks: list[Any]) -> list[BaseMessage]:
    return [message_chunk_to_message(reduce(add, chunks))]


def _as_chunk(reply: Any) -> AIMessageChunk:
    made = [*({**each, "args": dumps(shown(each["args"]))} for each in reply.tool_calls), *reply.invalid_tool_calls]
    parts = [{"name": c["name"], "args": c["args"], "id": c["id"], "index": n} for n, c in enumerate(made)]
    same = ("content", "additional_kwargs", "response_metadata", "usage_metadata", "id", "name")
    fields = {name: getattr(reply, name) for name in same}
    return AIMessageChunk(tool_call_chunks=cast(Any, parts), chunk_position="last", **fields)
