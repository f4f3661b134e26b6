"""The strands of a node's code: its own coroutine or thread, and those that it starts."""

import asyncio
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from decimal import Decimal
from itertools import dropwhile, takewhile
from types import FrameType

import orjson
from pydantic import BaseModel

from waypost.engine.fingerprints import identity_of
from waypost.plain import digest

_EVENT_LOOP = ("asyncio.events", "asyncio.base_events", "asyncio.runners")
_FRAMEWORKS = frozenset(["waypost", "langchain", "langchain_core", "langgraph", "langsmith", *sys.stdlib_module_names])

_acting_for: ContextVar[tuple[object, list[FrameType]] | None] = ContextVar("waypost_acting_for", default=None)


def strand() -> object:
    """The coroutine or the thread that is running."""
    if waiting := _acting_for.get():
        return waiting[0]
    return asyncio.current_task() if asyncio._get_running_loop() else threading.get_ident()


def calls() -> list[FrameType]:
    """The functions that the running strand is in, outermost first."""
    if waiting := _acting_for.get():
        return waiting[1]
    found = []
    frame: FrameType | None = sys._getframe(1)  # With this function's own frame, the list would hold itself.
    while frame and frame.f_globals.get("__name__") not in _EVENT_LOOP:
        found.append(frame)
        frame = frame.f_back
    return found[::-1]


def users_calls() -> list[FrameType]:
    """Those of `calls` that are in no framework."""
    return [each for each in calls() if _package_of(each) not in _FRAMEWORKS]


def is_importing() -> bool:
    """Whether the code that called Waypost is at the top of a module, which a node may be the first to import."""
    outside = dropwhile("waypost".__eq__, map(_package_of, reversed(calls())))
    return "importlib" in takewhile("waypost".__ne__, outside)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


class Names:
    """What tells a node's strands apart when it runs again: their functions, and the data given to those."""

    def __init__(self) -> None:
        self._by_first_call: dict[FrameType, str | None] = {}
        self._arguments: dict[int, tuple[object, str]] = {}

    def of(self, calls: Sequence[FrameType]) -> str | None:
        if calls and calls[0] not in self._by_first_call:
            self.rename(calls, digest([[call.f_code.co_name, *self._given_to(call)] for call in calls], size=4))
        return self._by_first_call[calls[0]] if calls else None

    def rename(self, calls: Sequence[FrameType], name: str | None) -> None:
        self._by_first_call[calls[0]] = name

    def _given_to(self, call: FrameType) -> Iterator[str]:
        """The data that a function was given.

        An argument counts as it was first seen, since it may be a list or a dict that all the strands fill.
        """
        code, values = call.f_code, call.f_locals
        # What a function closes over is mostly shared, and may change, so it counts only if there is nothing else.
        for value in map(values.get, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] or code.co_freevars):
            if id(value) not in self._arguments:
                self._arguments[id(value)] = (value, _as_text(value))
            yield self._arguments[id(value)][1]


@contextmanager
def acting_for_caller() -> Iterator[None]:
    """A coroutine that is started here counts as the running strand, which does nothing but wait for it."""
    token = _acting_for.set((strand(), calls()))
    try:
        yield
    finally:
        _acting_for.reset(token)


def _as_text(value: object) -> str:
    """A value as part of a strand's name.

    A float is left out, since it may be a random delay. So is a framework's object, which holds ids that change with
    each attempt.
    """
    with suppress(TypeError):
        if not isinstance(value, float):
            return digest(orjson.dumps(value, _fields, orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS).decode(), size=4)
    return ""


def _fields(value: object) -> object:
    if isinstance(value, Decimal):
        return str(value)
    if type(value).__module__.partition(".")[0] in _FRAMEWORKS:
        raise TypeError
    return vars(value) if isinstance(value, BaseModel) else identity_of(value)
