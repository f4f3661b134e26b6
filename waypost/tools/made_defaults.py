"""The ids and times that validation fills in for a call's arguments, by a default factory or a validator.

Each validation makes new ones. A write stores those that it begins with, so that a retry, its `verify` and its undo
all mean the same thing.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from pydantic import BaseModel, PydanticUserError, RootModel, TypeAdapter

from waypost.plain import digest, plain
from waypost.storage.classes import input_name
from waypost.storage.steps import Entry
from waypost.telemetry.credentials import is_named_secret
from waypost.telemetry.masking import mask_secrets
from waypost.tools.definition import Tool
from waypost.tools.schemas import Checked

Path = tuple[str, ...]
"""The way to a value, by the names that a call gives."""

_SCALARS = (str, int, float, Decimal, UUID, date, time)


def to_store(entry: Entry, checked: Checked) -> dict[str, Any]:
    """The details that the entry lacks. Keys go by its arguments, so an edited call gets values of its own."""
    made = {_key(entry, path): plain(each) for path, each in _made(checked).items() if not _is_secret(path, str(each))}
    return {"made": made} if made.keys() - entry.details.get("made", {}).keys() else {}


def restored(entry: Entry, checked: Checked) -> Checked:
    """The entry's arguments, as `checked`, with the values that its call first began with."""
    if checked.parsed is None or not (stored := entry.details.get("made")):
        return checked

    def as_stored(path: Path, fresh: Any) -> Any:
        if (key := _key(entry, path)) in stored and plain(fresh) != stored[key]:
            with suppress(ValueError, PydanticUserError):  # Its type has changed, or cannot be read from JSON.
                return TypeAdapter(type(fresh)).validate_python(stored[key])
        return fresh

    parsed = _swapped(checked.parsed, checked.read, as_stored)
    values = checked.values | {name: getattr(parsed, own) for own, name in checked.names.items()}
    return replace(checked, values=values, parsed=parsed)


def for_langchain(tool: Tool, checked: Checked) -> dict[str, Any]:
    """The arguments to hand a LangChain tool already parsed, since it would make ids of its own for them.

    Its validators may expect what a model sends, so this is done only if something else relies on those ids.
    """
    if checked.parsed is None or not (tool.verify or tool.undo or tool.effect == "idempotent"):
        return {}
    made = {path[0] for path in _made(checked)}
    return {name: deepcopy(part) for _, name, part in _parts(checked.parsed) if name in made}


def _key(entry: Entry, path: Path) -> str:
    return digest(entry.input, *path, size=8)


def _is_secret(path: Path, text: str) -> bool:
    """A factory may read a credential from the environment or a vault."""
    return mask_secrets(text) != text or any(is_named_secret(name, text) for name in path)


def _made(checked: Checked) -> dict[Path, Any]:
    made: dict[Path, Any] = {}
    _swapped(checked.parsed, checked.read, made.setdefault)
    return made


def _swapped(value: Any, given: Any, swap: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """The parsed value, or a copy, with `swap` applied to each scalar for which the call gave nothing."""
    if isinstance(value, _SCALARS):
        return swap(path, value) if given is None or given == "" else value
    changed = {}
    for place, name, part in _parts(value):
        given_part = given if isinstance(value, RootModel) else _given_for(name, given)
        if (new := _swapped(part, given_part, swap, (*path, str(name)))) is not part:
            changed[place] = new
    if not changed:
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [changed.get(place, part) for place, part in enumerate(value)])
    value = copy(value)
    for place, new in changed.items():
        if isinstance(value, dict | list):
            value[place] = new
        else:
            object.__setattr__(value, place, new)
    return value


def _parts(value: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each part's place in the value, its name in a call, and the part itself. A fixed default is left out."""
    if isinstance(value, BaseModel):
        for place, field in type(value).model_fields.items():
            if (part := getattr(value, place, None)) is not field.default:
                yield place, input_name(type(value), place), part
    elif dataclasses.is_dataclass(value):
        for each in dataclasses.fields(value):
            if (part := getattr(value, each.name, None)) is not each.default:
                yield each.name, each.name, part
    elif isinstance(value, dict | list | tuple):
        yield from ((at, at, part) for at, part in (value.items() if isinstance(value, dict) else enumerate(value)))


def _given_for(name: Any, given: Any) -> Any:
    if isinstance(given, Mapping):
        return given.get(str(name))
    if isinstance(given, list) and isinstance(name, int):
        return given[name] if name < len(given) else None
    return given  # A validator built the whole value from this.
