"""Extends LangChain's OpenAI client for compatible servers: it keeps their reasoning, and reads irregular replies."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from waypost.models.text import parse_json
from waypost.plain import dumps

_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "extra_content", "thought_signature")
CARRIED = "waypost_carried"
"""The key in a message's `additional_kwargs` for the fields that must go back to the server that sent them."""
OLDER_NAME = "waypost_max_tokens"
"""An argument of a call: send the limit as `max_tokens`. Many servers ignore `max_completion_tokens`."""


def _keep(raw: Mapping[str, Any], message: Any) -> None:
    kept = {name: raw[name] for name in _FIELDS if raw.get(name)}
    # By position, because a call's id may be missing or be replaced.
    for position, call in enumerate(raw.get("tool_calls") or ()):
        if call.get("extra_content"):
            kept[f"call {call.get('index') or position}"] = call["extra_content"]
    if reasoning := kept.pop("reasoning_content", None):
        message.additional_kwargs["reasoning_content"] = reasoning
    if kept:
        message.additional_kwargs[CARRIED] = kept


def _restore(message: AIMessage, sent: dict[str, Any]) -> None:
    kept = message.additional_kwargs.get(CARRIED, {})
    sent.update({name: kept[name] for name in _FIELDS if name in kept})
    if (reasoning := message.additional_kwargs.get("reasoning_content")) and "reasoning" not in kept:
        sent["reasoning_content"] = reasoning
    for position, call in enumerate(sent.get("tool_calls") or ()):
        if extra := kept.get(f"call {position}"):
            call["extra_content"] = extra


def _is_unusable(arguments: Any) -> bool:
    try:
        return bool(arguments) and not isinstance(parse_json(arguments), dict | None)
    except ValueError:
        return True


def _keep_digits(sent: Iterable[Any], message: Any) -> None:
    """Parse the calls' arguments again, since LangChain reads a decimal as a float, which holds 17 digits at most."""
    texts = (getattr(getattr(call, "function", None), "arguments", None) for call in sent)
    usable = [text for text in texts if isinstance(text, str) and not _is_unusable(text)]
    if len(usable) == len(getattr(message, "tool_calls", ())):
        for call, text in zip(message.tool_calls, usable, strict=True):
            call["args"] = (text and parse_json(text)) or call["args"]


def _regular(delta: dict[str, Any]) -> dict[str, Any]:
    """Fill in a chunk's missing fields. LangChain silently drops its calls if one lacks a field or it has no role."""
    calls = []
    for call in delta.get("tool_calls") or ():
        function = dict(call.get("function") or {})
        if not isinstance(function.get("arguments"), str | None):
            function["arguments"] = dumps(function["arguments"])
        calls.append({"index": None} | call | {"function": function})
    return delta | {"role": "assistant", "tool_calls": calls}


@cache
def _subclass(base: Any) -> Any:
    def payload(self: Any, input_: Any, **kwargs: Any) -> Any:
        takes_older_name = kwargs.pop(OLDER_NAME, False)
        sent = base._get_request_payload(self, input_, **kwargs)
        if "messages" not in sent:
            return sent
        for message, each in zip(self._convert_input(input_).to_messages(), sent["messages"], strict=False):
            if isinstance(message, AIMessage):
                _restore(message, each)
                if message.tool_calls and "deepseek" in (self.model_name or "").lower():
                    each.setdefault("reasoning_content", "")  # Required of other models' turns too.
        if takes_older_name and "max_completion_tokens" in sent:
            sent["max_tokens"] = sent.pop("max_completion_tokens")
        return sent

    def result(self: Any, response: Any, generation_info: Any = None) -> Any:
        if isinstance(said := getattr(response, "error", None), str) and said:
            raise ValueError({"message": said})  # As LangChain raises an error that comes as an object.
        if getattr(response, "choices", None) == []:
            return ChatResult(generations=[ChatGeneration(message=AIMessage(""))])
        raws = [choice.message for choice in getattr(response, "choices", None) or () if choice.message]
        # LangChain raises on arguments that are JSON but no object. With "!" in front, it marks the call invalid.
        masked = {}
        for call in (raws[0].tool_calls or ()) if raws else ():
            function = getattr(call, "function", None)
            if function and isinstance(function.arguments, str) and _is_unusable(function.arguments):
                masked[f"!{function.arguments}"] = function.arguments
                function.arguments = f"!{function.arguments}"
        made = base._create_chat_result(self, response, generation_info)
        for raw, generation in zip(raws, made.generations, strict=False):
            _keep(raw.model_dump(warnings=False), generation.message)
            _keep_digits(raw.tool_calls or (), generation.message)
            for call in getattr(generation.message, "invalid_tool_calls", ()):
                call["args"] = masked.get(call["args"], call["args"])
        return made

    def chunk(self: Any, raw: Any, *args: Any, **kwargs: Any) -> Any:
        for choice in raw.get("choices") or ():
            choice["delta"] = _regular(choice.get("delta") or {})
        made = base._convert_chunk_to_generation_chunk(self, raw, *args, **kwargs)
        if made and raw.get("choices"):
            _keep(raw["choices"][0]["delta"], made.message)
        return made

    methods = {
        "_get_request_payload": payload,
        "_create_chat_result": result,
        "_convert_chunk_to_generation_chunk": chunk,
    }
    return type(base)(base.__name__, (base,), {"__module__": base.__module__, **methods})


def carrying_reasoning(model: BaseChatModel) -> BaseChatModel:
    """The same OpenAI-style model, made to keep the reasoning that its server sends and to send it back."""
    made: BaseChatModel = object.__new__(_subclass(type(model)))
    made.__setstate__(model.__getstate__())
    return made
