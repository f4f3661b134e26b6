"""Turns a prompt into a request, and reads structured output from the reply.

A route is one way to ask, such as a JSON Schema, a forced tool or plain instructions. They are tried best first.
"""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from pydantic import BaseModel, ValidationError

from waypost.models import action, thinking, tool_additions
from waypost.models.client import Call, Client
from waypost.models.contract import Prompt
from waypost.models.history import instructed
from waypost.models.text import answer_text, find_json
from waypost.plain import dumps, shorten

_TAKES_SCHEMA = ("openai", "anthropic", "google", "ollama", "groq")
_OPEN_OBJECT = re.compile(r'"additionalProperties":(?!false)')


class _Output(NamedTuple):
    name: str
    schema: dict[str, Any]
    tools: tuple[dict[str, Any], ...]
    request: str


@lru_cache(maxsize=256)
def _output(model: type[BaseModel]) -> _Output:
    schema = model.model_json_schema()
    name = re.sub(r"[^a-zA-Z0-9_-]", "", model.__name__)[:64] or "Reply"
    tool = {"name": name, "description": schema.get("description") or "Give the reply.", "parameters": schema}
    request = f"Reply with only JSON that fits this JSON Schema:\n{dumps(schema)}"
    return _Output(name, schema, ({"type": "function", "function": tool},), request)


def acts(prompt: Prompt, client: Client) -> bool:
    """Whether the model is asked in action mode, where it writes its calls as JSON."""
    if client.mode != "action" or prompt.output:
        return False
    return bool(prompt.tools) or any(isinstance(message, ToolMessage) for message in prompt.messages)


def routes_for(prompt: Prompt, client: Client, acting: bool) -> list[str]:
    """The routes that this client's server has not refused. The last is always kept."""
    if acting or (prompt.output and client.mode == "action"):
        routes = ["json_schema", "prompted"]
    elif prompt.output:
        routes = ["json_schema", "forced_tool", "tool", "prompted"]
    elif prompt.must_call and prompt.tools:
        routes = ["forced_tool", "tool"]
    elif client.takes_added_tools and _with_added_tools(prompt.messages, prompt):
        routes = ["added_tools", "tool"]
    else:
        return ["tool"]
    unfit = set(client.refused)
    if client.family not in _TAKES_SCHEMA:
        unfit.add("json_schema")
    if client.profile.get("tool_choice") is False:
        unfit.add("forced_tool")
    if client.family == "anthropic":
        # Its client closes every object of a schema, which would turn each dict field into {}.
        if acting or (prompt.output and _OPEN_OBJECT.search(_output(prompt.output).request)):
            unfit.add("json_schema")
        if client.params.get("thinking", {}).get("type") in ("enabled", "adaptive"):
            unfit.add("forced_tool")
    return [route for route in routes[:-1] if route not in unfit] + routes[-1:]


def shape(prompt: Prompt, client: Client, route: str, acting: bool, notes: Sequence[BaseMessage]) -> Call:
    """The request for one route. `notes` are what the gateway has told the model about its earlier tries."""
    messages = [*prompt.messages, *notes] if notes else prompt.messages
    if acting:
        text, schema = action.briefing(prompt.tools, prompt.must_call)
        messages = instructed(action.rewrite(messages), text)
        return Call(messages, schema=schema if route == "json_schema" else None)
    if route == "added_tools" and (call := _with_added_tools(messages, prompt)):
        return call
    if prompt.output is None:
        return Call(messages, prompt.tools, prompt.must_call if route == "forced_tool" else None)
    output = _output(prompt.output)
    if client.mode == "action":
        messages = action.rewrite(messages, wrap_answers=False)
    if route == "forced_tool":
        return Call(messages, output.tools, output.name)
    if route == "tool":
        return Call(instructed(messages, f"Give your reply by calling {output.name}."), output.tools)
    # A server that enforces a schema by grammar never shows it to the model, so the prompt has it too.
    return Call(instructed(messages, output.request), schema=output.schema if route == "json_schema" else None)


def _with_added_tools(messages: Sequence[BaseMessage], prompt: Prompt) -> Call | None:
    found = tool_additions.appended(messages, prompt.tools, thinking.offers(messages))
    return Call(*found) if found else None


def parse_output(message: AIMessage, model: type[BaseModel]) -> BaseModel:
    """The instance in a reply's calls or text, or `ValueError` in words meant for the model."""
    name = _output(model).name
    values: list[Any] = [call["args"] for call in sorted(message.tool_calls, key=lambda c: c["name"] != name)]
    problems = [call["error"] or "" for call in message.invalid_tool_calls]
    try:
        values.append(find_json(answer_text(message)))
    except ValueError as error:
        problems.append(str(error))
    invalid = []
    for value in values:
        try:
            return model.model_validate_json(json.dumps(value))
        except ValidationError as error:
            found = [f"{'.'.join(map(str, e['loc'])) or 'reply'}: {e['msg']}" for e in error.errors()[:10]]
            invalid.append("; ".join(found))
    raise ValueError(shorten((invalid + problems)[0], 1000))


def correction(message: AIMessage, model: type[BaseModel], problem: str) -> list[BaseMessage]:
    """The failed reply and what was wrong with it, as plain text, which is valid on every route."""
    attempts = [json.dumps(call["args"], ensure_ascii=False) for call in message.tool_calls]
    attempts += [call["args"] or "" for call in message.invalid_tool_calls]
    said = "\n".join(attempts) or answer_text(message) or "{}"
    return [AIMessage(said), HumanMessage(f"That is not valid. {problem}\n{_output(model).request}")]
