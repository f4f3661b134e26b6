"""Adapts a conversation to the rules of one server, whichever models wrote it. It changes no message in place."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolCall

from waypost.models import attachments
from waypost.models.client import Client
from waypost.models.text import answer_text, as_blocks
from waypost.models.thinking import without_thinking
from waypost.models.tool_additions import is_addition

ORIGIN = "waypost_origin"
_GO_ON = "Go on with your part of the conversation, as your instructions say."
_RECEIVED = "I have the results."
_CALL_BLOCKS = ("tool_use", "function_call", "tool_call", "tool_call_chunk", "invalid_tool_call")
_SIGNATURES = "__gemini_function_call_thought_signatures__"


def all_calls(message: AIMessage) -> list[ToolCall]:
    """Every call of a message. An invalid one gets empty arguments, since many servers parse earlier calls too."""
    broken = [
        ToolCall(name=call["name"] or "unknown", args={}, id=call["id"], type="tool_call")
        for call in message.invalid_tool_calls
    ]
    return message.tool_calls + broken


def adapt(messages: Sequence[BaseMessage], client: Client, without: frozenset[str]) -> Sequence[BaseMessage]:
    """The messages to send to this client. A longer history only adds to them, which keeps prompt caches valid."""
    if client.family == "custom":
        return messages
    adapted: list[BaseMessage] = []
    allow_system = "system" not in without
    for message in attachments.placed(messages, client, without):
        if is_addition(message):
            if not _awaits_reply(adapted):
                _append(adapted, HumanMessage(_GO_ON), client)
            adapted.append(message)
            continue
        if isinstance(message, SystemMessage):
            message = message if allow_system else HumanMessage(message.content)
        elif client.family != "openai" or client.has_chat_template:
            allow_system = False  # These servers take system messages only before the conversation.
        if isinstance(message, AIMessage):
            message = _reply(message, client)
        if "thinking" in without:
            message = without_thinking(message)
        if message.content or message.type == "tool" or getattr(message, "tool_calls", None):
            _append(adapted, message, client)
    if not _awaits_reply(adapted):
        _append(adapted, HumanMessage(_GO_ON), client)
    return adapted


def _awaits_reply(adapted: list[BaseMessage]) -> bool:
    return bool(adapted) and (adapted[-1].type not in ("ai", "system") or is_addition(adapted[-1]))


def _append(adapted: list[BaseMessage], message: BaseMessage, client: Client) -> None:
    """Add a message so that the user speaks first and the roles alternate."""
    last = adapted[-1].type if adapted else None
    if last == message.type and last in ("human", "system"):
        adapted[-1] = adapted[-1].model_copy(update={"content": _merged(adapted[-1].content, message.content)})
        return
    if message.type == "ai" and not _awaits_reply(adapted):
        adapted.append(HumanMessage(_GO_ON))
    elif message.type == "human" and last == "tool" and client.has_chat_template:
        adapted.append(AIMessage(_RECEIVED))
    adapted.append(message)


def _merged(first: str | list[Any], second: str | list[Any]) -> str | list[Any]:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [*as_blocks(first), *as_blocks(second)]


def _reply(message: AIMessage, client: Client) -> AIMessage:
    metadata, calls = message.response_metadata, all_calls(message)
    origin = metadata.get(ORIGIN) or f"{metadata.get('model_provider', client.provider)}@{client.url or ''}"
    if origin != client.origin:
        # Reasoning, signatures and server tools mean something only to the server that made them.
        return AIMessage(answer_text(message), tool_calls=calls)
    changes: dict[str, Any] = {}
    if message.invalid_tool_calls:
        changes |= {"tool_calls": calls, "invalid_tool_calls": []}
    ids = [call["id"] for call in calls]
    if isinstance(message.content, list):
        written = [_call_id(block) for block in message.content if _is_call(block)]
        if written and (changes or written != ids):
            changes["content"] = _relinked(message.content, ids, written)
    signatures = message.additional_kwargs.get(_SIGNATURES)
    if signatures and not signatures.keys() & set(ids):
        renamed = dict(zip(ids, signatures.values(), strict=False))
        changes["additional_kwargs"] = message.additional_kwargs | {_SIGNATURES: renamed}
    return message.model_copy(update=changes) if changes else message


def _is_call(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") in _CALL_BLOCKS


def _call_id(block: Any) -> Any:
    return block.get("call_id", block.get("id"))


def _relinked(content: list[Any], ids: list[str | None], written: list[Any]) -> list[Any]:
    """Content whose own copies of the calls agree with the ids that the results answer."""
    renamed = iter(written if sorted(map(str, written)) == sorted(map(str, ids)) else ids)
    blocks = []
    for block in content:
        if not _is_call(block):
            blocks.append(block)
        elif "call_id" in block and (call_id := next(renamed, None)):
            # OpenAI's Responses API ties a reasoning item to the call after it, so that one must stay.
            blocks.append(block | {"call_id": call_id})
    return blocks  # The clients write the other blocks anew from the calls.


def instructed(messages: Sequence[BaseMessage], text: str) -> list[BaseMessage]:
    """The messages with more instructions, in the one system message that every chat template allows."""
    if not messages or not isinstance(messages[0], SystemMessage):
        return [SystemMessage(text), *messages]
    content = messages[0].content
    if isinstance(content, str):
        return [SystemMessage(f"{content}\n\n{text}".lstrip()), *messages[1:]]
    return [SystemMessage([*content, {"type": "text", "text": text}]), *messages[1:]]
