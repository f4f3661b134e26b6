"""What a caller who is not an admin may give to a run: their own words, and nothing that the code trusts."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from waypost.errors import Forbidden
from waypost.graphs.definition import Definition
from waypost.graphs.workflow import Workflow
from waypost.plain import shorten

_SAID = ("messages", "task")
_MEDIA = ("image", "audio", "video", "file")
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def user_input(definition: Definition, input: Any, earlier: Collection[str] | None) -> Any:
    """The input with its messages rebuilt as the user's own, or `Forbidden`.

    A message with an earlier one's id would take its place. So ids are kept only if `earlier`, the ids on the
    thread, is known. History that is sent again is then left out.
    """
    if not isinstance(input, list | Mapping):
        return input
    if isinstance(input, list) or not (isinstance(definition, Workflow) or "messages" in input):
        return _messages(input, earlier)
    if (state := [key for key in input if key not in _SAID]) and not _declares_input(definition):
        raise Forbidden(
            f"Only an admin may set {shorten(state[0], 60)!r} in the state of {definition.name}. "
            "To let users give it, name it in the graph's `input_schema`."
        )
    return {key: _messages(value, earlier) if key == "messages" else value for key, value in input.items()}


def _declares_input(definition: Definition) -> bool:
    """Whether the graph has an input schema. Without one a user could set any state, such as {"approved": true}."""
    if (builder := getattr(definition.compiled, "builder", None)) is None:
        return True  # An entrypoint's input is its function's argument.
    # `create_agent` derives one from the state.
    is_derived = builder.input_schema.__module__.startswith("langchain.")
    return builder.input_schema is not builder.state_schema and not is_derived


def _messages(given: Any, earlier: Collection[str] | None) -> Any:
    if isinstance(given, str):
        return given
    messages, rebuilt = given if isinstance(given, list) else [given], []
    for number, message in enumerate(messages, 1):
        id = str(message.get("id")) if isinstance(message, Mapping) else ""
        if earlier and id in earlier and number < len(messages):
            continue
        is_new = earlier is not None and id not in earlier and UUID.fullmatch(id)
        rebuilt.append({"role": "user", "content": _content(message)} | ({"id": id} if is_new else {}))
    return rebuilt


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
    """Only text and inline media pass. Other blocks can pose as a tool's result, or name a URL or file to open."""
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)} if url.startswith("data:image/"):
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": kind, "base64": str(data), "mime_type": str(mime)} if kind in _MEDIA:
            return {"type": kind, "base64": data, "mime_type": mime} | _labels(block)
        case {"type": kind, "source_type": "base64", "data": str(data), "mime_type": str(mime)} if kind in _MEDIA:
            return {"type": kind, "source_type": "base64", "data": data, "mime_type": mime} | _labels(block)
    raise Forbidden("Only an admin may send content other than text and inline (base64) images, audio and files.")


def _labels(block: Mapping[str, Any]) -> dict[str, Any]:
    """What a chat UI shows beside an attachment. Some providers refuse a PDF that has no name."""
    labels = {key: block[key] for key in ("name", "filename", "mimeType") if isinstance(block.get(key), str)}
    return labels | ({"metadata": _labels(inner)} if isinstance(inner := block.get("metadata"), Mapping) else {})
