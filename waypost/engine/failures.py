"""A failure is an outcome. Code that comes to a failed step again gets the same error, unless it may try again."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError

from waypost.plain import shorten, storable
from waypost.storage import requests, steps
from waypost.storage.runs import RunTx
from waypost.storage.steps import Entry, Identity
from waypost.telemetry.credentials import is_named_secret
from waypost.telemetry.masking import mask_secrets

_BLAME = "_waypost_blame"
MAX_TEXT = 20_000
MAX_DEPTH = 10


@dataclass(frozen=True)
class Blame:
    """The failed steps that an error stands for, and the writes that were made only in handling those."""

    failed: frozenset[str] = frozenset()
    handlers: frozenset[str] = frozenset()

    def __or__(self, other: "Blame") -> "Blame":
        return Blame(self.failed | other.failed, self.handlers | other.handlers)

    def allow_retry(self, run: RunTx) -> None:
        if self.failed:
            steps.allow_retry(run, self.failed)
            steps.flag(run, self.handlers, "is_owed", False)


def blame_of(error: BaseException | str | None) -> Blame:
    found: Blame = getattr(error, _BLAME, Blame())
    return found


def blame(error: BaseException, more: Blame) -> None:
    with suppress(AttributeError):  # An error that takes no attributes cannot have its steps tried again.
        object.__setattr__(error, _BLAME, blame_of(error) | more)


def causes(error: BaseException | None, *, and_context: bool) -> Iterator[BaseException]:
    """The error, and those that it was raised from or groups. `and_context` adds those being handled at the time."""
    seen: set[int] = set()
    waiting = [error]
    while waiting:
        if (each := waiting.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting += [each.__cause__, each.__context__ if and_context else None]
            waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


def stored(error: BaseException) -> dict[str, Any]:
    """An error as plain data: the names of its classes, its text, and those of its attributes that are plain data."""
    found = blame_of(error)
    data: dict[str, Any] = {
        "classes": [[cls.__module__, cls.__qualname__] for cls in type(error).__mro__],
        "text": _safe(str(error)),
        "args": [_safe(each) for each in error.args if _is_simple(each)],
        "fields": {name: _safe(each, name) for name, each in vars(error).items() if _is_simple(each)},
        "failed": sorted(found.failed),
        "handlers": sorted(found.handlers),
    }
    if isinstance(error, OSError):
        data["fields"] |= {"errno": error.errno, "strerror": _safe(error.strerror)}
    if isinstance(error, ValidationError):
        data["problems"] = [error.title, [[each["type"], each["loc"], _safe(each["msg"])] for each in error.errors()]]
    if isinstance(error, BaseExceptionGroup):
        data["group"] = [_safe(error.message), [stored(each) for each in error.exceptions]]
    return data


def rebuilt(data: dict[str, Any]) -> Exception:
    """The error again, of its own class if that is loaded. Nothing is imported, and no constructor of a user's runs."""
    error: Exception
    if "problems" in data:
        title, problems = data["problems"]
        details = [InitErrorDetails(type=PydanticCustomError(t, m), loc=tuple(at), input=None) for t, at, m in problems]
        error = ValidationError.from_exception_data(title, details)
    elif "group" in data:
        error = ExceptionGroup(data["group"][0], [rebuilt(each) for each in data["group"][1]])
    else:
        error = next(filter(None, (_instance(module, name, data) for module, name in data["classes"])), Exception())
    blame(error, Blame(frozenset(data.get("failed", ())), frozenset(data.get("handlers", ()))))
    return error


def recorded(entry: Entry | None) -> Exception | None:
    """The error that code gets from this step, unless it has not failed or may be tried again."""
    return rebuilt(entry.result) if entry and entry.state == "failed" and not entry.may_retry else None


def record(run: RunTx, step: Identity, error: dict[str, Any]) -> None:
    """Settle a step as failed. Nobody is asked any longer about the calls that were held inside it."""
    entry = steps.begin(run, step)
    if entry.is_open:
        steps.settle(run, entry, "failed", error)
    inner = steps.inside(run.tx, run.id, [step.key]) if entry.is_owed else set()
    for request in requests.open_of(run.tx, run.id) if inner else ():
        if request.key in inner and request.kind == "approval":
            requests.settle(run, request, "closed")


def _instance(module: str, name: str, data: dict[str, Any]) -> Exception | None:
    if (cls := _loaded_class(module, name)) is None:
        return None
    # Its own __str__ may need what could not be stored.
    for own_text in ({}, {"__str__": lambda _: data["text"], "__module__": module}):
        with suppress(Exception):
            each: Any = type(cls.__name__, (cls,), own_text) if own_text else cls
            error: Exception = each.__new__(each)
            for field, value in {"args": tuple(data["args"]), **data["fields"]}.items():
                object.__setattr__(error, field, value)
            if str(error) == data["text"]:
                return error
    return None


def _loaded_class(module: str, name: str) -> type[Exception] | None:
    """Find a class among all that are loaded, even one defined in a function. Of several, the newest wins."""
    named = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(named, type) and issubclass(named, Exception):
        return named
    found, waiting = None, [Exception]
    while waiting:
        cls = waiting.pop(0)
        found = cls if (cls.__module__, cls.__qualname__) == (module, name) else found
        waiting += cls.__subclasses__()
    return found


def _is_simple(value: Any, depth: int = 0) -> bool:
    if type(value) is list or (type(value) is dict and all(type(name) is str for name in value)):
        inner = value.values() if type(value) is dict else value
        return depth < MAX_DEPTH and all(_is_simple(each, depth + 1) for each in inner) and len(repr(value)) <= MAX_TEXT
    return value is None or type(value) in (str, bool, float) or (type(value) is int and abs(value) < 2**63)


def _safe(value: Any, key: str = "") -> Any:
    """An exception often quotes a URL or a header, and this is stored. Its `key` may say that it is a credential."""
    if isinstance(value, list):
        if len(value) == 2 and isinstance(value[0], str):  # Headers are often kept as pairs.
            return [_safe(value[0], key), _safe(_safe(value[1], value[0]), key)]
        return [_safe(each, key) for each in value]
    if key and not isinstance(value, bool | None) and is_named_secret(key, str(value)):
        return "[secret]"
    if isinstance(value, dict):
        return {_safe(name): _safe(each, name) for name, each in value.items()}
    return mask_secrets(shorten(storable(value), MAX_TEXT)) if isinstance(value, str) else value
