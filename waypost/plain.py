"""Plain data: what may be stored, and its JSON form. Nothing read back from it ever runs code."""

import base64
import dataclasses
import hashlib
import io
import math
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import orjson
from pydantic_core import PydanticSerializationError, to_jsonable_python

from waypost.errors import InvalidInput

MAX_DEPTH = 100


def storable(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def plain(value: Any, _depth: int = 0) -> Any:
    """Turn a value into dicts, lists, text, numbers, booleans and None, or raise `InvalidInput`."""
    if _depth > MAX_DEPTH:
        raise InvalidInput(f"The value is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    inner = _depth + 1
    match value:
        case None | bool():
            return value
        case Enum():
            return plain(value.value, inner)
        case str():
            return storable(str(value))
        case int():
            return int(value) if -(2**63) <= value < 2**63 else str(value)
        case float():
            return float(value) if math.isfinite(value) else str(value)
        case Mapping():
            return {str(plain(key, inner)): plain(item, inner) for key, item in value.items()}
        case list() | tuple():
            return [plain(item, inner) for item in value]
        case set() | frozenset():
            return sorted((plain(item, inner) for item in value), key=dumps)
        case bytes() | bytearray():
            return {"base64": base64.b64encode(value).decode()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name), inner) for field in dataclasses.fields(value)}
    if hasattr(value, "__array__") and hasattr(value, "tolist"):
        return plain(value.tolist(), inner)
    if not isinstance(value, io.IOBase | Iterator):
        try:
            return plain(to_jsonable_python(value, bytes_mode="base64"), inner)
        except (PydanticSerializationError, ValueError):
            pass
    raise InvalidInput(
        f"A {type(value).__name__} cannot be stored. "
        "Use text, numbers, dates, lists, dicts, dataclasses or Pydantic models."
    )


def shown(value: Any) -> Any:
    """Plain data. A graph's state can hold what has no such form, and that part is named by its type."""
    try:
        return plain(value)
    except InvalidInput:
        if isinstance(value, Mapping):
            return {str(key): shown(item) for key, item in value.items()}
        return f"<{type(value).__name__}>"


def dumps(value: Any) -> str:
    """JSON for plain data."""
    return orjson.dumps(value).decode()


def loads(text: str | bytes | None) -> Any:
    """Plain data from JSON. A NULL column is None."""
    return None if text is None else orjson.loads(text)


def digest(*parts: Any, size: int = 16) -> str:
    """A stable name for plain data, whatever the order of its keys."""
    return hashlib.blake2b(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS), digest_size=size).hexdigest()


def as_text(value: Any) -> str:
    """Text as it is, and other plain data as JSON."""
    return value if isinstance(value, str) else dumps(value)


def shorten(text: str, length: int) -> str:
    """At most `length` characters, ending in an ellipsis if any were dropped."""
    return text if len(text) <= length else text[: length - 1] + "…"
