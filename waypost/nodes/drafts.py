"""The replies of an agent whose answers are screened. Its model reads them whole; users see only their calls."""

from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage

from waypost.memory.history import calls_of
from waypost.nodes.builtins import ANSWER

Message = TypeVar("Message", bound=BaseMessage)
_MARK = "waypost_draft"


def as_draft(reply: Message) -> Message:
    return reply.model_copy(update={"response_metadata": reply.response_metadata | {_MARK: True}})


def is_draft(message: Any) -> bool:
    return isinstance(message, BaseMessage) and _MARK in message.response_metadata


def passed(draft: BaseMessage) -> BaseMessage:
    metadata = {name: value for name, value in draft.response_metadata.items() if name != _MARK}
    return draft.model_copy(update={"response_metadata": metadata})


def visible(message: Any) -> list[Any]:
    """What a user may see of a message: all of it, a draft's calls, or nothing."""
    if not is_draft(message):
        return [message]
    calls = [
        {
            "name": call["name"],
            "args": call["args"] if isinstance(call["args"], dict) and call["name"] != ANSWER else {},
            "id": call["id"],
        }
        for call in calls_of(message)
    ]
    return [AIMessage("", tool_calls=calls, id=message.id)] if calls else []


def without_drafts(state: Any) -> Any:
    """A graph's state, or a node's update, as a user may see it. An agent inside leaves its drafts there."""
    if type(state) is dict:
        return {name: without_drafts(value) for name, value in state.items()}
    return [without_drafts(shown) for each in state for shown in visible(each)] if type(state) is list else state
