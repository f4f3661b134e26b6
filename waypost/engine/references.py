"""Following what a user's code refers to, without running it: the globals that it names, closures and attributes."""

import gc
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

MAX_OBJECTS = 200_000
_HOLDERS = (dict, list, tuple, set, frozenset, partial, MethodType, CellType, staticmethod, classmethod, property)
_OF_GRAPHS = ("waypost.graphs", "waypost.nodes", "waypost.tools", "waypost.patches", "langgraph", "langchain")
"""Of the libraries' objects, only these and their heirs are opened. A logger or a runner would lead to all the code."""
_makers: set[str] = set()


def within(start: object, kinds: tuple[type, ...], *, stop_at: type) -> list[Any]:
    """The objects of these kinds that `start` refers to, directly or through anything but a `stop_at`."""
    reached, seen = [start], {id(start)}
    for each in reached:
        if len(reached) < MAX_OBJECTS and (each is start or not issubclass(type(each), stop_at)):
            new = {id(part): part for part in _parts(each) if gc.is_tracked(part) and id(part) not in seen}
            reached += new.values()
            seen.update(new)
    return [each for each in reached if issubclass(type(each), kinds)]


def _parts(value: Any) -> Iterable[object]:
    """The objects that this one refers to. It goes by types alone, since a proxy may run code for any attribute."""
    kind = type(value)
    if kind is FunctionType:
        names = set(_names(value.__code__)) if _is_users(value.__module__) else ()
        parts = [*map(value.__globals__.get, names), *gc.get_referents(*value.__closure__ or ())]
        for module in (part for part in parts if type(part) is ModuleType):
            known = set(map(id, parts))
            parts += [part for part in map(vars(module).get, names) if id(part) not in known]
        return [*parts, value.__defaults__, value.__kwdefaults__]
    if issubclass(kind, type):
        is_open = _is_users(value.__module__)
    else:
        is_of_graphs = any(str(each.__module__).startswith(_OF_GRAPHS) for each in kind.__mro__)
        is_open = kind in _HOLDERS or is_of_graphs or _is_users(kind.__module__)
    return gc.get_referents(value) if is_open else ()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _is_users(module: object) -> bool:
    """Whether this is the user's code. An installed package is not, unless it has made an agent, team or workflow."""
    package = str(module).partition(".")[0]
    if package == "waypost" or package in sys.stdlib_module_names:
        return False
    return package in _makers or "-packages" not in str(getattr(sys.modules.get(str(module)), "__file__", ""))


def note_maker() -> None:
    """Remember the package whose code has called Waypost."""
    frame = sys._getframe()
    while (package := frame.f_globals.get("__name__", "").partition(".")[0]) == "waypost" and frame.f_back:
        frame = frame.f_back
    _makers.add(package)
