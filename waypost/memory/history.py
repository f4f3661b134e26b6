"""A history that every provider accepts: each call has its own id, and is followed by exactly one result."""

from collections.abc import Iterable, Sequence
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, convert_to_messages

from waypost.errors import InvalidInput
from waypost.plain import digest, shorten, storable

NOT_RUN = "This call was not run."
_NOTE = "note:"


def as_messages(value: Any, what: str) -> list[BaseMessage]:
    """Text, a message, or a list of messages in any of LangChain's forms. The result is a copy, with ids."""
    items = (
        value if isinstance(value, list) or (isinstance(value, tuple) and not _is_pair(value)) else [value]
    )
    try:
        messages = convert_to_messages(storable(item) if isinstance(item, str) else item for item in items)
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise InvalidInput(
            f"{what} is neither text nor messages ({shorten(str(error).splitlines()[0], 120)}). "
            'Give text, or a list like [{"role": "user", "content": "..."}].'
        ) from None
    return [message.model_copy(update={"id": message.id or uuid4().hex}) for message in messages]


def _is_pair(value: tuple[Any, ...]) -> bool:
    return len(value) == 2 and isinstance(value[0], str)


def note(name: str, text: str) -> HumanMessage:
    """Words from Waypost, or from a reviewer, to the model."""
    return HumanMessage(text, id=f"{_NOTE}{name}")


def is_note(message: BaseMessage) -> bool:
    return bool(message.id and message.id.startswith(_NOTE))


def calls_of(message: BaseMessage) -> list[Any]:
    return [*message.tool_calls, *message.invalid_tool_calls] if isinstance(message, AIMessage) else []


def with_unique_ids(reply: AIMessage, history: Sequence[BaseMessage], seed: str) -> AIMessage:
    """Replace the call ids that are missing or used before. Others stay: signatures can hang on them."""
    if not (calls := calls_of(reply)):
        return reply
    # Not isinstance, which is slow for these classes, on a path that sees every message each turn.
    taken = {message.__dict__.get("tool_call_id") for message in history}
    renamed: list[tuple[Any, str]] = []
    mended = []
    for position, call in enumerate(calls):
        if not call["id"] or call["id"] in taken:
            renamed.append((call["id"], new := f"call_{digest(seed, position, size=12)}"))
            call = call | {"id": new}
        taken.add(call["id"])
        mended.append(call)
    if not renamed:
        return reply
    split = len(reply.tool_calls)
    update = {"tool_calls": mended[:split], "invalid_tool_calls": mended[split:]}
    update["additional_kwargs"] = {k: v for k, v in reply.additional_kwargs.items() if k != "tool_calls"}  # type: ignore[assignment]
    if isinstance(reply.content, list):
        update["content"] = _renamed_blocks(reply.content, [call["id"] for call in mended])
    return reply.model_copy(update=update)


def _renamed_blocks(blocks: list[Any], ids: list[str]) -> list[Any]:
    """Some providers hold each call in the content too."""
    fields = {"tool_use": "id", "tool_call": "id", "function_call": "call_id"}
    left = iter(ids)
    return [
        block | {fields[block["type"]]: next(left, None)}
        if isinstance(block, dict) and block.get("type") in fields
        else block
        for block in blocks
    ]


def unanswered(messages: Sequence[BaseMessage]) -> list[Any]:
    """The calls at the end of a history that have no result yet."""
    answered = set()
    for message in reversed(messages):
        if not isinstance(message, ToolMessage):
            return [call for call in calls_of(message) if call["id"] not in answered]
        answered.add(message.tool_call_id)
    return []


def result(call: Any, text: str, id: str, *, ok: bool) -> ToolMessage:
    status = "success" if ok else "error"
    return ToolMessage(text, tool_call_id=call["id"], name=call["name"] or "unknown", id=id, status=status)


def repaired(messages: Iterable[BaseMessage]) -> list[BaseMessage]:
    """Mend a history that came from outside: close open calls, and drop results that answer none."""
    mended: list[BaseMessage] = []
    waiting: list[tuple[Any, Any]] = []

    def close() -> None:
        mended.extend(result(call, NOT_RUN, f"closed:{call['id']}", ok=False) for _, call in waiting)
        waiting.clear()

    for message in messages:
        if isinstance(message, ToolMessage):
            if match := next((pair for pair in waiting if pair[0] == message.tool_call_id), None):
                waiting.remove(match)
                same = match[1]["id"] == message.tool_call_id
                mended.append(
                    message if same else message.model_copy(update={"tool_call_id": match[1]["id"]})
                )
            continue
        close()
        if isinstance(message, AIMessage):
            given, message = calls_of(message), with_unique_ids(message, mended, str(message.id))
            waiting.extend((old["id"], new) for old, new in zip(given, calls_of(message), strict=True))
        mended.append(message)
    close()
    return mended
