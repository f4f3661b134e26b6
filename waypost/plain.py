"""Plain data: what may be stored, and its JSON form. Nothing read back from it ever runs code."""

import base64
import dataclasses
import hashlib
import io
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any, Self

import orjson
from pydantic_core import PydanticSerializationError, to_jsonable_python

from waypost.errors import InvalidInput

MAX_DEPTH = 100
MAX_NAME = 1000
MAX_DIGITS = 4000
_TOO_LARGE = 10**MAX_DIGITS
_LONG_NUMBER = re.compile(r"[0-9.]{17}")


class LongFloat(float):
    """A JSON number with more digits than a float holds. It is the nearest float, and `text` has the digits."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __getnewargs__(self) -> tuple[Any]:
        return (self.text,)


def exact_float(text: str) -> float:
    """A `parse_float` for Python's JSON decoder that loses no digit."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{shorten(text, 30)} is {'not' if math.isnan(number) else 'too large'} a number")
    is_whole = not _LONG_NUMBER.search(text) or repr(number) == text or Decimal(repr(number)) == Decimal(text)
    return number if is_whole else LongFloat(text)


def storable(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def searchable(text: object) -> str:
    """An id as typed, made safe to look up."""
    return storable(str(text)).replace("\0", "?")


def check_name(what: str, value: object) -> None:
    is_text = isinstance(value, str) and value.strip() and value == searchable(value)
    if not (is_text and len(str(value).encode()) <= MAX_NAME):
        raise InvalidInput(f"{what}={shorten(repr(value), 60)} cannot be used. Give text of 1 to {MAX_NAME:,} bytes.")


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
            if abs(value) >= _TOO_LARGE:
                raise InvalidInput(f"A number of more than {MAX_DIGITS:,} digits cannot be stored. Give it as text.")
            return int(value)
        case LongFloat():
            return value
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
    try:
        return orjson.dumps(value).decode()
    except orjson.JSONEncodeError:
        return orjson.dumps(_with_long_numbers(value, orjson.Fragment)).decode()


_EXACT = json.JSONDecoder(parse_float=exact_float)


def loads(text: str | bytes | None) -> Any:
    """Plain data from JSON, with every digit of its numbers. A NULL column is None."""
    if text is None:
        return None
    text = text if isinstance(text, str) else str(text, "utf-8")
    return _EXACT.decode(text) if text[:1] != '"' and _LONG_NUMBER.search(text) else orjson.loads(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{shorten(name, 60)!r} is given twice")
    return found


TYPED_JSON = json.JSONDecoder(parse_float=exact_float, parse_constant=exact_float, object_pairs_hook=_without_repeats)
"""Reads JSON that a person wrote. It keeps every digit, and refuses NaN, Infinity and a name that is given twice."""


def from_json(text: str, what: str) -> Any:
    """JSON that a person typed, or an `InvalidInput` whose message begins with `what`."""
    try:
        return TYPED_JSON.decode(text)
    except RecursionError:
        raise InvalidInput(f"{what} is nested too deeply. Flatten it.") from None
    except ValueError as error:
        raise InvalidInput(f"{what} is not valid JSON ({error}). Names and text need straight double quotes.") from None


def text_or_boolean(text: str) -> str | bool:
    """Words that a person typed for a graph. As text, "false" would count as true in the graph's `if`."""
    return {"true": True, "false": False}.get(text.strip().lower(), text)


def digest(*parts: Any, size: int = 16) -> str:
    """A stable name for plain data, whatever the order of its keys. Digests are stored, so they never change."""
    try:
        data = orjson.dumps(parts, option=orjson.OPT_SORT_KEYS | orjson.OPT_STRICT_INTEGER)
    except orjson.JSONEncodeError:
        data = orjson.dumps(_with_long_numbers(parts, str), option=orjson.OPT_SORT_KEYS)
    return hashlib.blake2b(data, digest_size=size).hexdigest()


def is_long_integer(value: Any) -> bool:
    """Whether it is an integer that 64 bits cannot hold."""
    return isinstance(value, int) and not -(2**63) <= value < 2**63


def _with_long_numbers(value: Any, written: Callable[[str], Any]) -> Any:
    """orjson writes neither a long integer nor a `LongFloat`: put `written(digits)` in the place of each."""
    match value:
        case dict():
            return {key: _with_long_numbers(item, written) for key, item in value.items()}
        case list() | tuple():
            return [_with_long_numbers(item, written) for item in value]
        case LongFloat():
            return written(value.text)
    return written(str(value)) if is_long_integer(value) else value


def as_text(value: Any) -> str:
    """Text as it is, and other plain data as JSON."""
    return value if isinstance(value, str) else dumps(value)


def shorten(text: str, length: int) -> str:
    """At most `length` characters, ending in an ellipsis if any were dropped."""
    return text if len(text) <= length else text[: length - 1] + "…"
