"""The kinds of value that MessagePack has no form for: how each is taken apart, and put together again.

A kind's tag and the shape of its parts are stored, so they never change. An object is put together from its
attributes, with no constructor or validator run, since those may convert a value a second time.
"""

import dataclasses
import ipaddress
import pathlib
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cache, cached_property, lru_cache
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import AnyUrl, BaseModel
from pydantic_core import PydanticUndefined, TzInfo

from waypost.plain import LongFloat


class Kind(NamedTuple):
    """How one kind of value is stored: `parts` takes it apart, and `build` puts it together.

    A kind with `without_class` also stores the name of the value's class, and `build` takes that class first.
    `without_class` turns the parts into plain data, for a reader who does not have the class.
    """

    tag: str
    parts: Callable[[Any], Any]
    build: Callable[..., Any]
    without_class: Callable[[Any], Any] | None = None


class Unstorable(Exception):
    """A value would not come back as it is. The text says what it is and what to do."""


# The standard library


def _zone(value: datetime | time) -> Any:
    """Another library's time zone is stored as its offset, if the offset is all there is to it."""
    zone = value.tzinfo
    if zone is None or type(zone) in _BY_CLASS:
        return zone
    offset = value.utcoffset()
    seasons = [value.replace(month=month, day=1) for month in (1, 4, 7, 10)] if isinstance(value, datetime) else []
    if offset is None or any(each.utcoffset() != offset for each in seasons):
        raise Unstorable(f"a time in a {type(zone).__name__} zone would lose its clock changes. Use zoneinfo.ZoneInfo")
    return timezone(offset)


def _zone_key(zone: ZoneInfo) -> str:
    if zone.key is None:
        raise Unstorable("a ZoneInfo that was read from a file has no name. Use ZoneInfo(name)")
    return zone.key


def _clock(cls: type[datetime | time]) -> Kind:
    return Kind(
        cls.__name__,
        lambda value: [value.replace(tzinfo=None).isoformat(), _zone(value), value.fold],
        lambda parts: cls.fromisoformat(parts[0]).replace(tzinfo=parts[1], fold=parts[2]),
    )


_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float, str, bool, tuple, Counter, deque, Decimal)}


def _defaultdict_parts(value: defaultdict[Any, Any]) -> list[Any]:
    if value.default_factory is not None and value.default_factory not in _FACTORIES.values():
        raise Unstorable("a defaultdict would lose its own function. Use a dict, or a factory such as list or int")
    return [value.default_factory and value.default_factory.__name__, dict(value)]


def _converted(cls: type, to: Callable[[Any], Any]) -> tuple[type, Kind]:
    return cls, Kind(cls.__name__, to, cls)


def _called(cls: type, *attributes: str) -> tuple[type, Kind]:
    return cls, Kind(cls.__name__, lambda value: [getattr(value, name) for name in attributes], lambda args: cls(*args))


_AS_TEXT = (
    *(Decimal, UUID, Fraction),
    *(pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
    *(getattr(ipaddress, f"IPv{n}{what}") for n in (4, 6) for what in ("Address", "Interface", "Network")),
)
_BY_CLASS: dict[type, Kind] = dict(
    [
        *(_converted(cls, str) for cls in _AS_TEXT),
        *(_converted(cls, list) for cls in (tuple, set, frozenset)),
        *(_converted(cls, dict) for cls in (Counter, OrderedDict, MappingProxyType)),
        _converted(bytearray, bytes),
        _converted(ZoneInfo, _zone_key),
        _converted(TzInfo, lambda zone: zone.utcoffset(None).total_seconds()),
        _converted(LongFloat, lambda number: number.text),
        _called(date, "year", "month", "day"),
        _called(timedelta, "days", "seconds", "microseconds"),
        _called(complex, "real", "imag"),
        _called(range, "start", "stop", "step"),
        (datetime, _clock(datetime)),
        (time, _clock(time)),
        (timezone, Kind("timezone", lambda zone: list(zone.__getinitargs__()), lambda args: timezone(*args))),
        (deque, Kind("deque", lambda value: [list(value), value.maxlen], lambda args: deque(*args))),
        (defaultdict, Kind("defaultdict", _defaultdict_parts, lambda p: defaultdict(p[0] and _FACTORIES[p[0]], p[1]))),
        (re.Pattern, Kind("Pattern", lambda value: [value.pattern, value.flags], lambda args: re.compile(*args))),
        (SimpleNamespace, Kind("namespace", vars, lambda fields: SimpleNamespace(**fields))),
        # These come here only if they are too long, are not UTF-8, or have keys that are not text.
        (int, Kind("int", hex, lambda text: int(text, 16))),
        (str, Kind("str", lambda s: s.encode(errors="surrogatepass"), lambda b: b.decode(errors="surrogatepass"))),
        (dict, Kind("dict", lambda value: [list(pair) for pair in value.items()], dict)),
    ]
)


# Objects


@lru_cache(maxsize=1024)
def _slots(cls: type) -> list[str]:
    declared = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return [name for each in declared for name, slot in each.items() if isinstance(slot, MemberDescriptorType)]


def _attributes(value: Any) -> dict[str, Any]:
    """All but those that are worked out again when they are asked for."""
    cls: type = type(value)
    own = getattr(value, "__dict__", {}) | {name: getattr(value, name) for name in _slots(cls) if hasattr(value, name)}
    own.pop("__orig_class__", None)
    return {name: item for name, item in own.items() if not isinstance(getattr(cls, name, None), cached_property)}


def _with_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    slots = _slots(value.__class__)
    for name, item in attributes.items():
        if name in slots:
            object.__setattr__(value, name, item)
        elif hasattr(value, "__dict__"):
            vars(value)[name] = item
    return value


def _new_fields(cls: Any, stored: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The defaults of the fields that a dataclass has gained since a value was stored."""
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if field.name in stored:
            continue
        if field.default is not dataclasses.MISSING:
            yield field.name, field.default
        elif field.default_factory is not dataclasses.MISSING:
            yield field.name, field.default_factory()
        elif field.init:
            raise ValueError(f"its new field {field.name} has no default")


def _build_object(cls: type, attributes: dict[str, Any]) -> Any:
    return _with_attributes(object.__new__(cls), attributes | dict(_new_fields(cls, attributes)))


def _model_parts(model: BaseModel) -> list[Any]:
    fields = {name: vars(model)[name] for name in type(model).model_fields if name in vars(model)}
    unset = [name for name in fields if name not in model.model_fields_set]
    return [fields, unset, model.model_extra, model.__pydantic_private__]


def _build_model(cls: type[BaseModel], parts: list[Any]) -> BaseModel:
    stored, unset, extra, private = parts
    fields: dict[str, Any] = {}
    for name, field in cls.model_fields.items():
        if name not in stored and field.is_required():
            raise ValueError(f"its field {name} was not stored, and has no default")
        fields[name] = (
            stored[name] if name in stored else field.get_default(call_default_factory=True, validated_data=fields)
        )
    private = dict(private or {})
    for name, attribute in cls.__private_attributes__.items():
        if (
            name not in private
            and (default := attribute.get_default(call_default_factory=True)) is not PydanticUndefined
        ):
            private[name] = default
    model = cls.__new__(cls)
    state = {
        "__dict__": fields,
        "__pydantic_fields_set__": (stored.keys() & fields.keys()).difference(unset).union(extra or ()),
        "__pydantic_extra__": (extra or {}) if cls.model_config.get("extra") == "allow" else None,
        "__pydantic_private__": private if private or cls.__private_attributes__ else None,
    }
    BaseModel.__setstate__(model, state)
    return model


def _dumped(model: BaseModel) -> Any:
    with suppress(Exception):  # The user's serializers and validators may raise anything.
        dump = model.model_dump(by_alias=True, round_trip=True, warnings=False)
        if type(model).model_validate(dump) == model:
            return dump
    raise Unstorable(f"a {type(model).__name__} is not equal to what its own dump validates as")


def _error_parts(error: BaseException) -> list[Any]:
    parts = [list(error.__reduce__()[1] if type(error).__module__ == "builtins" else error.args), vars(error)]
    with suppress(Exception):
        if str(_build_error(type(error), parts)) == str(error):
            return parts
    raise Unstorable(f"a {type(error).__name__} would lose its message. Keep str(error) instead")


def _build_error(cls: type[BaseException], parts: list[Any]) -> BaseException:
    error = cls(*parts[0]) if cls.__module__ == "builtins" else cls.__new__(cls, *parts[0])
    return _with_attributes(error, parts[1])  # type: ignore[no-any-return]


def _row_parts(row: Any) -> dict[str, Any]:
    if type(row).__module__.startswith("langgraph.") and "transcript_id" in row._fields:
        raise Unstorable("Waypost's checkpointer has no tables for a TranscriptChannel. Use add_messages")
    return dict(zip(row._fields, row, strict=True))


def _build_row(cls: Any, fields: dict[str, Any]) -> Any:
    known = cls._field_defaults | fields
    return tuple.__new__(cls, [known[name] for name in cls._fields])


def _subclass_of(base: Any) -> Kind:
    """Such as the text of a LangChain message, whose class derives from `str`."""

    def build(cls: type, parts: list[Any]) -> Any:
        value = base.__new__(cls, parts[0])
        if base in (list, dict, set):
            base.__init__(value, parts[0])
        return _with_attributes(value, parts[1])

    as_base = str.__str__ if base is str else base
    return Kind(
        f"sub{base.__name__}", lambda value: [as_base(value), _attributes(value)], build, lambda parts: parts[0]
    )


def _array_parts(value: Any) -> list[Any]:
    if value.dtype.kind in "OVT":
        raise Unstorable(f"a NumPy array of {value.dtype} has no portable form. Use its tolist()")
    return [value.dtype.str, list(value.shape), value.tobytes()]


def _build_array(parts: list[Any]) -> Any:
    import numpy

    return numpy.frombuffer(parts[2], parts[0]).reshape(parts[1]).copy()


def _build_send(parts: list[Any]) -> Any:
    from langgraph.types import Send

    return Send(parts[0], parts[1], timeout=parts[2])


def _same(parts: Any) -> Any:
    return parts


MODEL = Kind("model", _model_parts, _build_model, lambda parts: parts[0] | (parts[2] or {}))
DUMPED = Kind("dumped", _dumped, lambda cls, dump: cls.model_validate(dump), _same)
"""For a model that holds what only its own serializers can write. Its validators run, so it must be a named class."""
_OBJECT = Kind("object", _attributes, _build_object, _same)
_ENUM = Kind("enum", lambda member: member.value, lambda cls, value: cls(value), _same)
_ROW = Kind("row", _row_parts, _build_row, _same)
_URL = Kind("url", str, lambda cls, text: cls(text), _same)
_ERROR = Kind("error", _error_parts, _build_error, lambda parts: " ".join(map(str, parts[0])))
_SEND = Kind("Send", lambda send: [send.node, send.arg, send.timeout], _build_send)
_ARRAY = Kind("array", _array_parts, _build_array)
_SCALAR = Kind("scalar", _array_parts, lambda parts: _build_array(parts)[()])
_SUBCLASSES: dict[type, Kind] = {
    base: _subclass_of(base) for base in (str, int, float, bytes, list, dict, tuple, set, frozenset)
}

BY_TAG = {
    kind.tag: kind
    for kind in (
        *_BY_CLASS.values(),
        *_SUBCLASSES.values(),
        *(MODEL, DUMPED, _OBJECT, _ENUM, _ROW, _URL, _ERROR, _SEND, _ARRAY, _SCALAR),
    )
}


def _derives(cls: type, module: str, *names: str) -> bool:
    """Whether it derives from one of a module's classes, which is not imported to find out."""
    return module in sys.modules and issubclass(cls, tuple(getattr(sys.modules[module], name) for name in names))


@lru_cache(maxsize=1024)
def kind_of(cls: type) -> Kind | None:
    """How values of this class are stored, or None if they cannot be."""
    if cls in _BY_CLASS:
        return _BY_CLASS[cls]
    for base, kind in ((BaseModel, MODEL), (Enum, _ENUM), (AnyUrl, _URL), (BaseException, _ERROR)):
        if issubclass(cls, base):
            return kind
    if cls.__module__ == "numpy":
        return _ARRAY if cls.__name__ == "ndarray" else _SCALAR if _derives(cls, "numpy", "generic") else None
    if _derives(cls, "langgraph.types", "Send"):
        return _SEND
    if issubclass(cls, tuple) and hasattr(cls, "_field_defaults"):
        return _ROW
    # What a base class written in C holds besides is out of reach.
    native = next(
        base for base in cls.__mro__ if "__new__" in vars(base) and not isinstance(vars(base)["__new__"], staticmethod)
    )
    is_record = (
        dataclasses.is_dataclass(cls)
        or _derives(cls, "pydantic.types", "Secret", "SecretStr", "SecretBytes")
        or _derives(cls, "pydantic.v1", "BaseModel")
        or _derives(cls, "langgraph.store.base", "Item")
    )
    if native is object:
        return _OBJECT if is_record else None
    return None if native is cls or issubclass(cls, OrderedDict | defaultdict) else _SUBCLASSES.get(native)


# Messages


@cache
def message_classes() -> dict[str, Any]:
    """LangChain's own classes of message, by their `type`."""
    from langchain_core import messages

    names = ["AI", "Human", "System", "Tool", "Chat", "Function"]
    classes = [getattr(messages, f"{name}Message{chunk}") for name in names for chunk in ("", "Chunk")]
    return {cls.model_fields["type"].default: cls for cls in (*classes, messages.RemoveMessage)}


def is_message(cls: type) -> bool:
    """A user's own subclass is not: it has fields of its own, and is stored as any other model is."""
    return cls.__module__.startswith("langchain_core.messages.") and cls in message_classes().values()


_EMPTY_BY_DEFAULT = {"additional_kwargs", "response_metadata", "tool_calls", "invalid_tool_calls", "tool_call_chunks"}


def message_fields(message: BaseModel) -> dict[str, Any]:
    """Those that do not have their empty default."""
    given = vars(message).items()
    fields = {name: item for name, item in given if (item if name in _EMPTY_BY_DEFAULT else item is not None)}
    return fields | message.__pydantic_extra__ if message.__pydantic_extra__ else fields


def build_message(fields: dict[str, Any]) -> Any:
    if fields["type"] == "ai":
        # Spelled out, so that LangChain does not derive calls again from a provider's raw fields.
        fields = {"tool_calls": [], "invalid_tool_calls": []} | fields
    return message_classes()[fields["type"]].model_construct(
        **({"additional_kwargs": {}, "response_metadata": {}} | fields)
    )
