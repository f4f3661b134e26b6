"""Keeps a conversation valid for every provider: each call has its own id, and is followed by exactly one result."""

from collections.abc import Iterable, Sequence, Set
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, convert_to_messages

from waypost.errors import InvalidInput
from waypost.plain import digest, shorten, storable

NOT_RUN = "This call was not run."
MEMORIES = "memories"
"""Starts the name of a note that quotes recalled memories."""
_NOTE = "note:"


def as_messages(value: Any, what: str) -> list[BaseMessage]:
    """Text, a message, or a list of messages in any of LangChain's forms. The result is a copy, with ids."""
    items = value if isinstance(value, list) or (isinstance(value, tuple) and not _is_pair(value)) else [value]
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
    """A message to the model that is not the user's: it is from Waypost, or from a reviewer."""
    return HumanMessage(text, id=f"{_NOTE}{name}")


def is_note(message: BaseMessage) -> bool:
    return bool(message.id and message.id.startswith(_NOTE))


def quotes_memories(message: BaseMessage) -> bool:
    return bool(message.id and message.id.startswith(_NOTE + MEMORIES))


def calls_of(message: BaseMessage) -> list[Any]:
    return [*message.tool_calls, *message.invalid_tool_calls] if isinstance(message, AIMessage) else []


def with_unique_ids(reply: AIMessage, used: Set[str], seed: str) -> AIMessage:
    """Replace the call ids that are missing or used before. Others stay, since providers may have signed them."""
    if not (calls := calls_of(reply)):
        return reply
    mended: list[Any] = []
    for position, call in enumerate(calls):
        is_fine = call["id"] and call["id"] not in used and all(call["id"] != each["id"] for each in mended)
        mended.append(call if is_fine else call | {"id": f"call_{digest(seed, position, size=12)}"})
    if mended == calls:
        return reply
    split = len(reply.tool_calls)
    return reply.model_copy(update={"tool_calls": mended[:split], "invalid_tool_calls": mended[split:]})


def unanswered(messages: Sequence[BaseMessage]) -> list[Any]:
    """The calls at the end of a history that have no result yet."""
    answered = set()
    for message in reversed(messages):
        if not isinstance(message, ToolMessage):
            return [call for call in calls_of(message) if call["id"] not in answered]
        answered.add(message.tool_call_id)
    return []


def result(call: Any, text: str, id: str, *, ok: bool, attached: Sequence[dict[str, Any]] = ()) -> ToolMessage:
    status = "success" if ok else "error"
    content: str | list[Any] = [{"type": "text", "text": text}, *attached] if attached else text
    return ToolMessage(content, tool_call_id=call["id"], name=call["name"] or "unknown", id=id, status=status)


def repaired(messages: Iterable[BaseMessage]) -> list[BaseMessage]:
    """Mend a history that came from outside: close open calls, and drop results that answer none."""
    mended: list[BaseMessage] = []
    waiting: list[tuple[Any, Any]] = []
    used: set[str] = set()

    def close() -> None:
        mended.extend(result(call, NOT_RUN, f"closed:{call['id']}", ok=False) for _, call in waiting)
        waiting.clear()

    for message in messages:
        if isinstance(message, ToolMessage):
            if match := next((pair for pair in waiting if pair[0] == message.tool_call_id), None):
                waiting.remove(match)
                same = match[1]["id"] == message.tool_call_id
                mended.append(message if same else message.model_copy(update={"tool_call_id": match[1]["id"]}))
            continue
        close()
        if isinstance(message, AIMessage):
            given, message = calls_of(message), with_unique_ids(message, used, str(message.id))
            used.update(call["id"] for call in calls_of(message))
            waiting.extend((old["id"], new) for old, new in zip(given, calls_of(message), strict=True))
        mended.append(message)
    close()
    return mended
