"""The ids and times that validation makes for a call's arguments, by a default factory or a validator.

Each validation makes new ones. A write stores those that it begins with, so that a retry, its `verify` and its undo
all mean the same thing.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from waypost.plain import digest, plain
from waypost.storage.steps import Entry
from waypost.telemetry.credentials import is_named_secret
from waypost.telemetry.masking import mask_secrets
from waypost.tools import identity
from waypost.tools.definition import Tool
from waypost.tools.schemas import Checked, Path

Swap = Callable[[Path, Any, bool], Any]
"""Takes a scalar's path, the scalar and whether a factory filled its field. Returns what is to stand in its place."""

_SCALARS = (str, int, float, Decimal, UUID, date, time)
_NOT_A_DIGIT = re.compile(r"\D")


def check(tool: Tool, args: Mapping[str, Any]) -> Checked:
    """Check a call's arguments, and find what was made for them: by a factory, anew each time, or from the clock."""
    checked = tool.parameters.check(args)
    if not checked.may_vary or tool.effect == "read":
        return checked
    again = tool.parameters.check(args)
    second, made = _scalars(again.parsed), dict[Path, Any]()

    def note(path: Path, value: Any, is_from_factory: bool) -> Any:
        return made.setdefault(path, value) if is_from_factory or second.get(path, value) != value else value

    _swapped(checked.parsed, note)
    dated = {path: value for path, value in _from_the_clock(checked) if path not in made}
    # An id that a validator makes must not hide a repeat.
    is_steady = again.canonical == checked.canonical
    canonical = checked.canonical if is_steady else identity.of_json(checked.read, tool.parameters.schema)
    return replace(checked, made=made | dated, canonical=canonical, may_be_dated=bool(dated))


def to_store(entry: Entry, checked: Checked) -> dict[str, Any]:
    """The details that the entry lacks. Keys go by its arguments, so an edited call gets values of its own."""
    key, found = _keys_of(entry), checked.made.items()
    made = {key(path): plain(each) for path, each in found if not _is_secret(_as_named(checked, path), str(each))}
    return {"made": made} if made.keys() - entry.details.get("made", {}).keys() else {}


def restored(entry: Entry, checked: Checked) -> Checked:
    """The entry's arguments, as `checked`, with the values that its call first began with."""
    if checked.parsed is None or not (stored := entry.details.get("made")):
        return checked
    made, key_of = dict(checked.made), _keys_of(entry)

    def as_stored(path: Path, value: Any, _: bool) -> Any:
        if (key := key_of(path)) not in stored:
            return value
        with suppress(ValueError, PydanticUserError):  # Its type has changed, or cannot be read from JSON.
            value = value if plain(value) == stored[key] else TypeAdapter(type(value)).validate_python(stored[key])
        made[path] = value
        return value

    parsed = _swapped(checked.parsed, as_stored)
    values = checked.values | {name: getattr(parsed, own) for own, name in checked.names.items()}
    return replace(checked, values=values, parsed=parsed, made=made)


def for_langchain(tool: Tool, checked: Checked) -> Callable[[dict[str, Any]], dict[str, Any]] | None:
    """What puts the call's ids into the arguments that a LangChain tool has parsed, in place of its own.

    None unless something else relies on those ids.
    """
    if not (checked.made and (tool.verify or tool.undo or tool.effect == "idempotent")):
        return None
    names = {path[0] for path in checked.made}

    def as_made(path: Path, value: Any, _: bool) -> Any:
        made = checked.made.get(path, value)
        return made if type(made) is type(value) else value  # LangChain may have chosen another member of a union.

    return lambda parsed: parsed | {name: _swapped(parsed[name], as_made, (name,)) for name in names & parsed.keys()}


def _from_the_clock(checked: Checked) -> Iterator[tuple[Path, Any]]:
    """What validation added that is a date or a time, or spells out today's.

    A second validation cannot show these: it gives the same date, and mostly the same second.
    """
    if checked.parsed is None or len(checked.names) < len(type(checked.parsed).model_fields):
        return  # Its validators lacked a LangChain tool's injected arguments, so the tool's own values may be better.
    given, marks = _scalars(checked.read), _digits_of_today()
    texts = set(map(str, given.values()))
    for path, value in _scalars(checked.parsed).items():
        is_given = value in texts if isinstance(value, str) else given.get(_as_named(checked, path), "") != ""
        if not is_given and (isinstance(value, date | time) or marks.search(_NOT_A_DIGIT.sub("", str(value)))):
            yield path, value


def _digits_of_today() -> re.Pattern[str]:
    """The digits of today's date in its usual orders and in any time zone, and the first ones of the Unix time."""
    now = datetime.now(UTC)
    days = [now + timedelta(days=ahead) for ahead in (-1, 0, 1)]
    dates = {f"{day:{order}}" for day in days for order in ("%Y%m", "%y%m%d", "%d%m%Y", "%m%d%Y")}
    seconds = {str(int(now.timestamp()) - ago)[:6] for ago in (0, 60)}
    return re.compile("|".join(sorted(dates | seconds)))


def _scalars(value: Any) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    _swapped(value, lambda path, scalar, _: found.setdefault(path, scalar))
    return found


def _as_named(checked: Checked, path: Path) -> Path:
    """The path, beginning with the name that a call gives the parameter."""
    return (checked.names.get(path[0], path[0]), *path[1:])


def _keys_of(entry: Entry) -> Callable[[Path], str]:
    arguments = digest(entry.input)
    return lambda path: digest(arguments, *path, size=8)


def _is_secret(path: Path, text: str) -> bool:
    """A factory may read a credential from the environment or a vault."""
    return mask_secrets(text) != text or any(is_named_secret(name, text) for name in path)


def _swapped(value: Any, swap: Swap, path: Path = (), is_from_factory: bool = False) -> Any:
    """A parsed value with `swap` applied to each scalar in it. What changes is copied."""
    if isinstance(value, _SCALARS):
        return swap(path, value, is_from_factory)
    parts, filled = _parts(value)
    # A list that validation makes anew may have grown, and then its places mean other items.
    size = f"/{len(value)}" if isinstance(value, list | tuple) else ""
    swapped = ((at, part, _swapped(part, swap, (*path, f"{at}{size}"), at in filled)) for at, part in parts)
    if not (changed := {at: new for at, part, new in swapped if new is not part}):
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [changed.get(at, part) for at, part in enumerate(value)])
    value = copy(value)
    for at, new in changed.items():
        if isinstance(value, dict | list):
            value[at] = new
        else:
            object.__setattr__(value, at, new)
    return value


def _parts(value: Any) -> tuple[Iterable[tuple[Any, Any]], set[str]]:
    """A value's parts by their places, and the fields among those that a factory may have filled."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        filled = {name for name in fields.keys() - value.model_fields_set if fields[name].default_factory}
        return [(name, getattr(value, name, None)) for name in fields], filled
    if dataclasses.is_dataclass(value):
        listed = dataclasses.fields(value)
        filled = {each.name for each in listed if each.default_factory is not dataclasses.MISSING}
        return [(each.name, getattr(value, each.name, None)) for each in listed], filled
    if isinstance(value, dict):
        return value.items(), set()
    return enumerate(value) if isinstance(value, list | tuple) else (), set()
