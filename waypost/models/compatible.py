"""What LangChain's OpenAI client leaves out for compatible servers: their reasoning, in both directions."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from waypost.models.text import parse_json

_CARRIED = ("reasoning_content", "reasoning", "reasoning_details", "extra_content", "thought_signature")
_KEPT = "waypost_carried"
_OPENAI_MODEL = re.compile(r"gpt-\d|o\d|chatgpt")


def _keep(raw: Mapping[str, Any], message: Any) -> None:
    kept = {name: raw[name] for name in _CARRIED if raw.get(name)}
    # By position, because a call's id may be missing or be replaced.
    for position, call in enumerate(raw.get("tool_calls") or ()):
        if call.get("extra_content"):
            kept[f"call {call.get('index') or position}"] = call["extra_content"]
    if reasoning := kept.pop("reasoning_content", None):
        message.additional_kwargs["reasoning_content"] = reasoning
    if kept:
        message.additional_kwargs[_KEPT] = kept


def _restore(message: AIMessage, sent: dict[str, Any]) -> None:
    kept = message.additional_kwargs.get(_KEPT, {})
    sent.update({name: kept[name] for name in _CARRIED if name in kept})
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


@cache
def _subclass(base: Any) -> Any:
    def payload(self: Any, input_: Any, **kwargs: Any) -> Any:
        sent = base._get_request_payload(self, input_, **kwargs)
        if "messages" not in sent:
            return sent
        for message, each in zip(self._convert_input(input_).to_messages(), sent["messages"], strict=False):
            if isinstance(message, AIMessage):
                _restore(message, each)
                if message.tool_calls and "deepseek" in (self.model_name or "").lower():
                    each.setdefault("reasoning_content", "")  # Required of other models' turns too.
        name, url = self.model_name or "", self.openai_api_base
        if url and "max_completion_tokens" in sent and not _OPENAI_MODEL.match(name):
            sent["max_tokens"] = sent.pop("max_completion_tokens")  # Many servers ignore the newer name.
        return sent

    def result(self: Any, response: Any, generation_info: Any = None) -> Any:
        if getattr(response, "choices", None) == []:
            return ChatResult(generations=[ChatGeneration(message=AIMessage(""))])
        raws = [choice.message for choice in getattr(response, "choices", None) or () if choice.message]
        # LangChain raises on arguments that are JSON but no object, so hand it ones that it calls invalid.
        masked = {}
        for call in (raws[0].tool_calls or ()) if raws else ():
            function = getattr(call, "function", None)
            if function and isinstance(function.arguments, str) and _is_unusable(function.arguments):
                masked[f"!{function.arguments}"] = function.arguments
                function.arguments = f"!{function.arguments}"
        made = base._create_chat_result(self, response, generation_info)
        for raw, generation in zip(raws, made.generations, strict=False):
            _keep(raw.model_dump(warnings=False), generation.message)
            for call in getattr(generation.message, "invalid_tool_calls", ()):
                call["args"] = masked.get(call["args"], call["args"])
        return made

    def chunk(self: Any, raw: Any, *args: Any, **kwargs: Any) -> Any:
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


def carry_reasoning(model: BaseChatModel) -> None:
    """Make our own copy of an OpenAI-style model keep what the server sent, and send it back."""
    object.__setattr__(model, "__class__", _subclass(type(model)))
