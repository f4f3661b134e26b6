"""The ids and times that default factories put in a call's arguments.

Each validation makes new ones. A write stores those that it begins with, so that a retry, its `verify` and its undo
all mean the same thing.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from waypost.plain import digest, plain
from waypost.storage.steps import Entry
from waypost.telemetry.masking import mask_secrets
from waypost.tools.definition import Tool
from waypost.tools.schemas import Checked

_SCALARS = (str, int, float, Decimal, UUID, date, time)


def to_store(entry: Entry, checked: Checked) -> dict[str, Any]:
    """The details that the entry lacks. Keys go by its arguments, so an edited call gets values of its own."""
    made = {_key(entry, path): plain(getattr(holder, name)) for path, holder, name in _fields(checked.parsed)}
    # A factory may read a credential from the environment.
    made = {key: value for key, value in made.items() if mask_secrets(str(value)) == str(value)}
    return {"made": made} if made.keys() - entry.details.get("made", {}).keys() else {}


def restored(entry: Entry, checked: Checked) -> Checked:
    """The entry's arguments, as `checked`, with the values that its call first began with."""
    if checked.parsed is None or not (stored := entry.details.get("made")):
        return checked
    parsed = deepcopy(checked.parsed)
    for path, holder, name in _fields(parsed):
        if (key := _key(entry, path)) in stored and plain(fresh := getattr(holder, name)) != stored[key]:
            with suppress(ValueError, PydanticUserError):  # Its type has changed, or cannot be read from JSON.
                object.__setattr__(holder, name, TypeAdapter(type(fresh)).validate_python(stored[key]))
    values = checked.values | {name: getattr(parsed, own) for own, name in checked.names.items()}
    return replace(checked, values=values, parsed=parsed)


def for_langchain(tool: Tool, checked: Checked) -> dict[str, Any]:
    """The arguments to hand a LangChain tool already parsed, since it would make ids of its own for them.

    Its validators may expect what a model sends, so this is done only if something else relies on those ids.
    """
    if not (tool.verify or tool.undo or tool.effect == "idempotent"):
        return {}
    made = {path[0] for path, _, _ in _fields(checked.parsed)}
    return {name: deepcopy(checked.values[name]) for own, name in checked.names.items() if own in made}


def _key(entry: Entry, path: tuple[str, ...]) -> str:
    return digest(entry.input, *path, size=8)


def _fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any, str]]:
    """The path, the object and the name of each field that a factory may have filled."""
    parts: Mapping[Any, Any] = {}
    made = []
    if isinstance(value, BaseModel):
        parts, fields = dict(value), type(value).model_fields
        made = [name for name in fields.keys() - value.model_fields_set if fields[name].default_factory]
    elif dataclasses.is_dataclass(value):
        parts = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
        made = [each.name for each in dataclasses.fields(value) if each.default_factory is not dataclasses.MISSING]
    elif isinstance(value, Mapping):
        parts = value
    elif isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    for name, part in parts.items():
        if not isinstance(part, _SCALARS):
            yield from _fields(part, (*path, str(name)))
        elif name in made:
            yield (*path, name), value, name
