"""The response cache's keys and values. The user is part of every key."""

from collections.abc import Sequence

from langchain_core.messages import AIMessage, BaseMessage

from waypost.models.client import Client
from waypost.models.contract import Prompt, Reply
from waypost.plain import digest, dumps, loads, plain
from waypost.records import Usage


def reply_key(clients: Sequence[Client], prompt: Prompt, user: str | None) -> str:
    """A digest of all that shapes a reply. The ids of messages and calls do not."""
    models = [
        [each.key, each.spec.describe(), repr(each.model._get_invocation_params()), repr(each.spec.options)]
        if each.family != "custom"
        else each.key
        for each in clients
    ]
    output = prompt.output.model_json_schema() if prompt.output else None
    asked = [prompt.purpose, prompt.tools, prompt.must_call, output, prompt.escalate]
    return "reply:" + digest(plain([user, models, asked, [_said(each) for each in prompt.messages]]), size=32)


def _said(message: BaseMessage) -> list[object]:
    said = [message.type, message.name, message.content, getattr(message, "status", None)]
    if isinstance(message, AIMessage):
        said += [[call["name"], call["args"]] for call in (*message.tool_calls, *message.invalid_tool_calls)]
    return [*said, getattr(message, "role", None)]


def pack(reply: Reply) -> bytes:
    """A reply as plain JSON. It will be a new message, and a free one, when it is used again."""
    message = reply.message.model_dump(exclude={"id", "usage_metadata"})
    return dumps(plain([message, reply.model, reply.params])).encode()


def unpack(value: bytes) -> Reply:
    """The reply that `pack` was given, without its parsed output."""
    message, model, params = loads(value)
    return Reply(AIMessage(**message), model, params, Usage())
