"""Offers Claude new tools in the middle of a conversation, without changing the request's list of tools.

A change to a request's list of tools empties the cache and voids all earlier thinking. Anthropic documents another
way: keep the list, and define each new tool in a system message that stays in its place.
"""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage, SystemMessage

from waypost.models import dialects

Tools = tuple[dict[str, Any], ...]
Offer = list[list[str]]
"""The names of the tools in a request's list, and of those that its messages added."""


def is_addition(message: BaseMessage) -> bool:
    return isinstance(message, SystemMessage) and "adds_tools" in message.additional_kwargs


def offer_of(messages: Sequence[BaseMessage], tools: Tools) -> Offer:
    added = [name for message in messages if is_addition(message) for name in message.additional_kwargs["adds_tools"]]
    return [list(_by_name(tools)), added]


def appended(
    messages: Sequence[BaseMessage], tools: Tools, offers: Sequence[Offer | None]
) -> tuple[list[BaseMessage], Tools] | None:
    """The messages with new tools defined among them, and the unchanged list of tools to send with those.

    `offers` says for each message which tools were on offer. The result is None if no tool is new, or if one was
    withdrawn, since its definition is then no longer known.
    """
    by_name = _by_name(tools)
    listed, added = next(filter(None, reversed(offers)), ([], []))
    if not listed or listed == list(by_name) or len(by_name) < len(tools) or not by_name.keys() >= {*listed, *added}:
        return None
    result: list[BaseMessage] = []
    missing = {name: tool for name, tool in by_name.items() if name not in listed}
    for message, offer in zip(messages, offers, strict=True):
        if offer and offer[0] == listed:
            result += _addition([missing.pop(name) for name in offer[1] if name in missing])
        result.append(message)
    return [*result, *_addition(list(missing.values()))], tuple(by_name[name] for name in listed)


def _by_name(tools: Tools) -> dict[str, dict[str, Any]]:
    return {tool["function"]["name"]: tool for tool in tools if "function" in tool}


def _addition(tools: list[dict[str, Any]]) -> list[BaseMessage]:
    from langchain_anthropic import convert_to_anthropic_tool

    blocks: list[Any] = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": convert_to_anthropic_tool(tool)}}
        for tool in dialects.declared(tools, "anthropic")
    ]
    return [SystemMessage(blocks, additional_kwargs={"adds_tools": list(_by_name(tuple(tools)))})] if tools else []
