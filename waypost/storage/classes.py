"""Names for the classes of stored values, and the way back from a name to a class. Nothing is ever imported."""

import dataclasses
import sys
import typing
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

Name = tuple[Any, ...]
"""A module, a qualified name, and the names of a generic class's arguments."""

_UNION, _NONE = ("typing", "Union"), ("types", "NoneType")


def name_of(cls: Any) -> Name:
    if cls is None or cls is NoneType:
        return _NONE
    generic = getattr(cls, "__pydantic_generic_metadata__", None) or {}
    origin, args = generic.get("origin") or get_origin(cls), generic.get("args") or get_args(cls)
    if origin is not None:
        return (*(_UNION if origin in (Union, UnionType) else name_of(origin)), *map(name_of, args))
    return (cls.__module__, cls.__qualname__) if isinstance(cls, type) else ("", repr(cls))


class Classes:
    """Finds a class among those `named`, their subclasses, and the modules that the process has loaded."""

    def __init__(self, named: Iterable[type] = ()) -> None:
        self.named = {name_of(cls): cls for cls in named}

    def find(self, name: Name) -> Any:
        """The class, or None."""
        if name in self.named:
            return self.named[name]
        module, qualname, *args = name
        if args:
            origin = Union if name[:2] == _UNION else self.find(name[:2])
            found = tuple(self.find(arg) for arg in args)
            return None if origin is None or None in found else origin[found]
        owner: Any = sys.modules.get(module)
        for part in qualname.split("."):
            owner = getattr(owner, "__dict__", {}).get(part)
        if isinstance(owner, type):
            return owner
        # It was defined in a function, or it has moved, as it does when a script is later served as a module.
        family = {name_of(each): each for cls in self.named.values() for each in _with_subclasses(cls)}
        moved = [cls for known, cls in self.named.items() if known[1:] == (qualname,)]
        return family.get(name) or (moved[0] if len(moved) == 1 else None)

    def can_find(self, cls: type) -> bool:
        """A class that was defined again with the same fields, as a notebook's are, counts as the same."""
        found = self.find(name := name_of(cls))
        return found is cls or (
            found is not None and name_of(found) == name and fields_of(found).keys() == fields_of(cls).keys()
        )


def _with_subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for each in subclasses:
        yield from _with_subclasses(each)


@lru_cache(maxsize=1024)
def fields_of(cls: type) -> dict[str, Any]:
    """The annotations of a model, a dataclass, a named tuple or a `TypedDict`. Other classes have none."""
    if hasattr(cls, "__pydantic_complete__") and hasattr(cls, "model_fields"):
        return {
            name: Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
            for name, field in cls.model_fields.items()
        }
    if dataclasses.is_dataclass(cls):
        written = {field.name: field.type for field in dataclasses.fields(cls)}
    elif hasattr(cls, "__required_keys__"):
        written = dict(getattr(cls, "__annotations__", {}))
    else:
        written = dict.fromkeys(getattr(cls, "_fields", ()) if issubclass(cls, tuple) else (), Any)
    with suppress(NameError, TypeError):  # An annotation in quotes may name what only a type checker imports.
        hints = typing.get_type_hints(cls, include_extras=True) if written else {}
        return {name: hints.get(name, annotation) for name, annotation in written.items()}
    return written


def parts_of(annotation: Any) -> list[Any]:
    """The annotations that this one is made of. Those of a class's fields are not among them."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return [get_args(annotation)[0]]
    if origin is Literal:
        return [type(value) for value in get_args(annotation)]
    if origin is not None:
        return [origin, *get_args(annotation)]
    if isinstance(annotation, type):
        return []
    # A NewType, a `type` alias or a TypeVar.
    return [part for name in ("__supertype__", "__value__", "__bound__") if (part := getattr(annotation, name, None))]


def reachable(annotations: Iterable[Any], enters: typing.Callable[[type], bool]) -> list[Any]:
    """These annotations and all that they are made of, with the fields of each class that `enters` accepts."""
    seen: dict[int, Any] = {}
    waiting = list(annotations)
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen[id(each)] = each
            waiting += fields_of(each).values() if isinstance(each, type) and enters(each) else parts_of(each)
    return list(seen.values())


def input_name(cls: type, field: str) -> str:
    """The name under which a class's validation takes a field: its alias, if it has a plain one."""
    alias = getattr(getattr(cls, "model_fields", {}).get(field), "validation_alias", None)
    return alias if isinstance(alias, str) else field
