"""What a caller who is not an admin may give to a run: their own words, and nothing that the code trusts."""

from collections.abc import Mapping
from typing import Any

from waypost.errors import Forbidden
from waypost.graphs.definition import Definition
from waypost.graphs.workflow import Workflow
from waypost.plain import shorten

_SAID = ("messages", "task")


def own_words(definition: Definition, input: Any) -> Any:
    """The input with its messages rebuilt as the user's own, or `Forbidden`."""
    if not isinstance(input, list | Mapping):
        return input
    if isinstance(input, list) or not (isinstance(definition, Workflow) or "messages" in input):
        return _messages(input)
    if not _declares_input(definition) and (state := [key for key in input if key not in _SAID]):
        raise Forbidden(
            f"Only an admin may set {shorten(state[0], 60)!r} in the state of {definition.name}. "
            "To let users give it, name it in the graph's `input_schema`."
        )
    return {key: _messages(value) if key == "messages" else value for key, value in input.items()}


def _declares_input(definition: Definition) -> bool:
    """Where its author names none, a graph takes its whole state, in which {"approved": true} is believed."""
    if (builder := getattr(definition.compiled, "builder", None)) is None:
        return True  # An entrypoint's input is its function's argument.
    is_derived = builder.input_schema.__module__.startswith(
        "langchain."
    )  # By `create_agent`, from the state.
    return builder.input_schema is not builder.state_schema and not is_derived


def _messages(given: Any) -> Any:
    if isinstance(given, str):
        return given
    # Without its id, since a message that has an earlier one's id takes its place.
    return [
        {"role": "user", "content": _content(each)}
        for each in (given if isinstance(given, list) else [given])
    ]


def _content(message: Any) -> Any:
    match message:
        case str(content) | ["user" | "human", content]:
            pass
        case {"content": content} if message.get("role", message.get("type")) in ("user", "human"):
            pass
        case _:
            raise Forbidden(
                "Only an admin may send messages other than the user's own. Send text, or "
                '[{"role": "user", "content": "..."}]; a thread keeps the earlier turns.'
            )
    return [_block(each) for each in content] if isinstance(content, list) else content


def _block(block: Any) -> Any:
    """Other blocks can pose as a tool's result, or have a provider's client open an address or a file."""
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:image/"):
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image" | "audio" | "file" as kind, "base64": str(data), "mime_type": str(mime)}:
            return {"type": kind, "base64": data, "mime_type": mime}
    raise Forbidden(
        "Only an admin may send content other than text and inline (base64) images, audio and files."
    )
