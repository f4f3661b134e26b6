"""What makes two calls the same: plain data that is equal exactly when their validated arguments are.

Its digest is stored, and a call is compared with those of earlier releases. So a value keeps its JSON form, a field
that has its default is left out, and a class is named only where the JSON could be that of another.
"""

import dataclasses
from collections import deque
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from functools import lru_cache
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel, Field, RootModel
from pydantic.fields import FieldInfo

from waypost.errors import InvalidInput
from waypost.plain import digest, dumps, is_long_integer, plain
from waypost.storage.classes import fields_of, reachable

_CLASS = "$class"


class _Allowed(NamedTuple):
    """The classes that a field's annotation allows, down to the next model or dataclass, and whether it has a union."""

    classes: frozenset[type] = frozenset()
    has_variants: bool = False


def of_json(arguments: Mapping[str, Any], schema: Mapping[str, Any]) -> Any:
    listed, given = schema["properties"].items(), _form(dict(arguments), _Allowed())
    defaults = {name: part["default"] for name, part in listed if isinstance(part, dict) and "default" in part}
    return {k: v for k, v in given.items() if k not in defaults or not _is_same(v, _form(defaults[k], _Allowed()))}


def _is_same(one: Any, other: Any) -> bool:
    return bool(one == other) and digest(one) == digest(other)  # In Python, True == 1.


def _form(value: Any, allowed: _Allowed) -> Any:
    cls: type = type(value)
    match value:
        case Enum():
            form = _form(value.value, _Allowed())
        case None | bool() | str():
            return plain(value)
        case int() | float():
            # 10 and 10.0 are the same payment.
            form = plain(int(value) if isinstance(value, int) or value.is_integer() else float(value))
            # A digest takes a long integer for its digits as text.
            could_be_text = allowed.has_variants or not allowed.classes & {int, float}
            return _named(int, form) if is_long_integer(form) and could_be_text else form
        case Mapping():
            form = {_key(key): _form(item, allowed) for key, item in value.items()}
            return _named(dict, form) if _CLASS in form else form
        case list():
            return [_form(item, allowed) for item in value]
        case tuple() | deque():
            form = [_form(item, allowed) for item in value]
        case set() | frozenset():
            form = sorted((_form(item, allowed) for item in value), key=dumps)
        case Decimal():
            form = _digits(value)
        case datetime() if value.utcoffset() and 1 < value.year < 9999:
            form = plain(value.astimezone(UTC))
        case _ if _is_record(cls):
            return of_record(value) if _is_evident(cls, allowed) else _named(cls, of_record(value))
        case _ if hasattr(value, "get_secret_value"):
            form = digest(_form(value.get_secret_value(), allowed))
        case _:
            form = plain(value)
    return _named(cls, form) if allowed.has_variants else form


def _named(cls: type, form: Any) -> dict[str, Any]:
    return {_CLASS: cls.__qualname__, "value": form}


def _key(key: Any) -> str:
    return str(_form(key, _Allowed()) if isinstance(key, Decimal | datetime) else key)


def _digits(number: Decimal) -> str:
    """Without trailing zeros. `Decimal.normalize` would round to the precision of the thread's context."""
    if not number.is_finite():
        return str(number)
    exact = number.normalize(Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)) if number else Decimal(0)
    return f"{exact:f}" if abs(exact.adjusted()) < 100 else str(exact)


def _is_record(cls: type) -> bool:
    return issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls)


def of_record(record: Any) -> Any:
    """The form of a model or a dataclass."""
    forms = {}
    for name, (field, allowed) in _layout(record.__class__).items():
        try:
            form = _form(getattr(record, name, None), allowed)
        except InvalidInput:  # A class of the user's own, which only its serializer can write.
            if not isinstance(record, BaseModel):
                raise
            form = _form(record.model_dump(include={name}, by_alias=False, warnings=False).get(name), allowed)
        if isinstance(record, RootModel):
            return form
        if not _has_default(record, name, field, form, allowed):
            forms[field.serialization_alias or name] = form
    return forms | _form(getattr(record, "model_extra", None) or {}, _Allowed())


def _has_default(record: Any, name: str, field: FieldInfo, form: Any, allowed: _Allowed) -> bool:
    if field.is_required():
        return False
    # A factory may give a new id or the time, and leaving that out twice is making the same call twice.
    if field.default_factory and isinstance(record, BaseModel) and name not in record.model_fields_set:
        return True
    try:
        default = field.get_default(call_default_factory=True, validated_data=getattr(record, "__dict__", {}))
        value = getattr(record, name, None)
        is_number = type(value) in (int, float, Decimal) and type(default) in (int, float, Decimal)
        return value is default or (value == default if is_number else _is_same(form, _form(default, allowed)))
    except InvalidInput:
        return False


@lru_cache(maxsize=1024)
def _layout(cls: Any) -> dict[str, tuple[FieldInfo, _Allowed]]:
    fields = getattr(cls, "__pydantic_fields__", None) or {
        each.name: _as_field(each) for each in (dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ())
    }
    return {name: (fields[name], _allowed_by(annotation)) for name, annotation in fields_of(cls).items()}


def _as_field(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return Field(default_factory=field.default_factory)
    return Field() if field.default is dataclasses.MISSING else Field(field.default)


def _allowed_by(annotation: Any) -> _Allowed:
    parts = reachable([annotation], lambda cls: not _is_record(cls))
    unions = (get_args(each) for each in parts if get_origin(each) in (Union, UnionType))
    has_variants = any(sum(member is not NoneType for member in members) > 1 for members in unions)
    return _Allowed(frozenset(each for each in parts if isinstance(each, type)), has_variants)


@lru_cache(maxsize=1024)
def _is_evident(cls: type, allowed: _Allowed) -> bool:
    """Whether the fields of a model or a dataclass tell its class from all the others that are allowed."""
    if cls not in allowed.classes or (allowed.has_variants and issubclass(cls, RootModel)):
        return False
    rivals = (each for each in allowed.classes - {cls} if _is_record(each) or issubclass(each, Mapping) or each is Any)
    return not allowed.has_variants or all(_is_record(each) and _stands_out(cls, each) for each in rivals)


def _stands_out(cls: type, rival: type) -> bool:
    """Whether `cls` always has a field that `rival` never has, or never with the same value."""
    theirs = {field.serialization_alias or name: field for name, (field, _) in _layout(rival).items()}
    for name, (field, _) in _layout(cls).items():
        if not field.is_required():
            continue
        if (other := theirs.get(field.serialization_alias or name)) is None:
            if getattr(rival, "model_config", {}).get("extra") != "allow":
                return True
        elif get_origin(field.annotation) is get_origin(other.annotation) is Literal and not any(
            plain(tag) in plain(get_args(other.annotation)) for tag in get_args(field.annotation)
        ):
            return True
    return False
