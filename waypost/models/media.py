"""Images, sound and files in messages and in tools' results, in whichever provider's shape they are written."""

import mimetypes
import re
from typing import Any

from langchain_core.messages import HumanMessage

from waypost.plain import as_text

Block = dict[str, Any]

_KINDS = ("image", "audio", "video", "file")
_TYPES = {*_KINDS, "image_url", "input_image", "input_audio", "input_file", "document", "media", "file_data"}
# Bedrock's and Gemini's own blocks have no `type`.
_UNTYPED = {"image", "document", "video", "inline_data", "file_data"}
_SOURCES = ("base64", "url", "file_id")
_LINK_FIELDS = {"type", "mime_type", *_SOURCES}
_LINK_FIELDS |= {"extras", "source_type", "detail", "cache_control", "source", "image_url"}
_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,")


def is_media(block: object) -> bool:
    """Whether a block of a message's content is an image, a sound, a video or a file."""
    if not isinstance(block, dict):
        return False
    return block["type"] in _TYPES if isinstance(block.get("type"), str) else not _UNTYPED.isdisjoint(block)


def inline(base64: str, mime_type: str, filename: str | None = None) -> Block:
    """LangChain's standard block for some bytes."""
    kind = mime_type.partition("/")[0]
    block = {"type": kind if kind in _KINDS else "file", "base64": base64, "mime_type": mime_type}
    if block["type"] == "file":  # OpenAI takes no file without a name.
        block["filename"] = filename or f"attachment{mimetypes.guess_extension(mime_type) or ''}"
    return block


def standard(block: Block) -> Block | None:
    """A media block in LangChain's standard shape, which every client translates. None if it cannot be read."""
    try:
        found = _translated(block)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    if found.get("type") == "text-plain":
        return {"type": "text", "text": found["text"]}
    source = next((name for name in _SOURCES if found.get(name) and isinstance(found[name], str)), None)
    if found.get("type") not in _KINDS or source is None:
        return None
    extras = found["extras"] if isinstance(found.get("extras"), dict) else {}
    value = found[source]
    mime_type = found["mime_type"] if isinstance(found.get("mime_type"), str) else None
    if source == "url" and (head := _DATA_URL.match(value)):
        source, value, mime_type = "base64", value[head.end() :], head[1]
    if source == "base64":
        return inline(value, mime_type, found.get("filename") or extras.get("filename")) if mime_type else None
    return {"type": found["type"], source: value} | ({"mime_type": mime_type} if mime_type else {})


def _translated(block: Block) -> Block:
    """LangChain reads most shapes. These are the ones that it does not."""
    match block:
        case {"type": "image_url" | "input_image", "image_url": str(url)}:
            return {"type": "image", "url": url}
        case {"type": "input_image"}:
            return {"type": "image", "file_id": block["file_id"]}
        case {"type": "input_file"}:
            return block | {"type": "file", "url": block.get("file_data") or block.get("file_url")}
        case {"type": "image" | "audio", "data": str(data), "mimeType": str(mime_type)}:  # MCP's
            return inline(data, mime_type)
        case {"type": "media", "data": str(data), "mime_type": str(mime_type)}:  # Gemini's
            return inline(data, mime_type)
        case {"file_uri": str(url), "mime_type": str(mime_type)}:
            return {"type": inline("", mime_type)["type"], "url": url, "mime_type": mime_type}
    return dict(HumanMessage([block]).content_blocks[0])


def label(block: Block) -> str:
    """What a block is, for a model that has to name it or is not shown it."""
    found = standard(block) or {}
    return str(next(filter(None, map(found.get, ("url", "file_id", "filename", "mime_type"))), "unreadable"))


def split(result: Any) -> tuple[str, list[Block]]:
    """A tool's result as text and standard media blocks. The text marks the place of each block by its number.

    A result holds media only if it is a media block, or a list of nothing but text and media blocks.
    """
    items = result if isinstance(result, list) else [result]
    blocks = [_as_block(item) for item in items] if any(map(is_media, items)) else [None]
    lines: list[str] = []
    found: list[Block] = []
    for block in blocks:
        if block is None:
            return as_text(result), []
        if block["type"] == "text":
            lines.append(block["text"])
        else:
            found.append(block)
            lines.append(f"[Attachment {len(found)}: {label(block)}]")
    return "\n".join(lines), found


def _as_block(item: Any) -> Block | None:
    match item:
        case str(text) | {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
    block = standard(item) if is_media(item) else None
    if block is None or "base64" in block:
        return block
    # A row of a listing, such as {"type": "file", "url": ...}, is data, and must not be fetched. So a link counts
    # only if it says what kind of media it leads to, and nothing else. LangChain gives its own blocks an id.
    fields = item.keys() - ({"id"} if str(item.get("id")).startswith("lc_") else set())
    names_its_kind = block["type"] == "image" or "mime_type" in block
    return block if names_its_kind and fields <= _LINK_FIELDS else None
