"""Checks what callers hand to memory, and turns it into drafts, times and spans."""

import math
import unicodedata
import uuid
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timedelta
from typing import Any

from waypost.errors import InvalidInput
from waypost.plain import digest, shorten, storable
from waypost.records import moment
from waypost.storage.memory_drafts import Draft

When = datetime | date | str | float

KINDS = ("fact", "episode")
MAX_TEXT = 100_000
MAX_NAME_BYTES = 2000
"""Room for 500 characters of any script, and for every user id that a run accepts."""
MAX_ENTITIES = 100


def clean(text: str) -> str:
    """Text that every database can hold."""
    return storable(text).replace("\0", "\ufffd")


def check_user(user: object) -> str:
    if user is None or user == "":
        raise InvalidInput("Memory belongs to a user, and none was given. Pass user=, such as user='ann'.")
    return check_name("user", user)


def check_name(what: str, name: object) -> str:
    # A bad name is refused and not cleaned, because cleaning could give two users, or two keys, the same name.
    if not isinstance(name, str) or clean(name) != name or not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise InvalidInput(
            f"{what}={shorten(repr(name), 60)} cannot be used. "
            f"Give text of 1 to {MAX_NAME_BYTES:,} bytes, with no NUL or lone surrogate."
        )
    return name


def check_roles(roles: object) -> frozenset[str]:
    if isinstance(roles, str):
        roles = [roles]
    if not isinstance(roles, Iterable):
        raise InvalidInput(f"roles={shorten(repr(roles), 60)} is not a list of roles. Give one like ['finance'].")
    return frozenset(check_name("roles", role) for role in roles)


def check_query(query: object, k: object) -> str:
    if not isinstance(query, str):
        raise InvalidInput(f"A query is text, not {type(query).__name__}. Give the words to look for.")
    if isinstance(k, bool) or not isinstance(k, int) or k < 1:
        raise InvalidInput(f"k={k!r} is not a number of results. Give a whole number above 0.")
    return clean(query[:MAX_TEXT])


def check_kind(kind: object, kinds: Sequence[str] = KINDS) -> None:
    if kind not in kinds:
        raise InvalidInput(f"kind={kind!r} is not a kind of memory. Choose from {', '.join(kinds)}.")


def epoch(when: When, what: str = "at") -> float:
    """Seconds since the epoch. A time with no zone is local, as elsewhere in Python."""
    try:
        value = datetime.fromisoformat(when.strip()) if isinstance(when, str) else when
        if isinstance(value, date) and not isinstance(value, datetime):
            value = datetime.combine(value, time())
        if not isinstance(value, bool):
            return moment(value.timestamp() if isinstance(value, datetime) else value).timestamp()
    except (ValueError, TypeError, OverflowError, OSError):
        pass
    raise InvalidInput(
        f"{what}={shorten(repr(when), 60)} is not a time. "
        "Give a datetime, ISO text such as 2026-05-08T13:56, or seconds since the epoch."
    )


def seconds(span: timedelta | float) -> float:
    value = span.total_seconds() if isinstance(span, timedelta) else span
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise InvalidInput(f"older_than={span!r} is not an age. Give a timedelta or seconds, 0 or more.")
    return value


def draft(
    text: str,
    *,
    kind: str = "fact",
    key: str | None = None,
    thread: str | None = None,
    at: When | None = None,
    pinned: bool = False,
    topic: str | None = None,
    entities: Sequence[str] = (),
    source: str = "api",
    replaces: str | None = None,
    conflicts_with: str | None = None,
    **unknown: Any,
) -> Draft:
    """A checked memory, ready to store."""
    if unknown:
        raise InvalidInput(f"A memory has no field {min(unknown)!r}. Use the arguments of `add`.")
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput(f"{shorten(repr(text), 60)} is not a memory. Give some text.")
    if len(text) > MAX_TEXT:
        raise InvalidInput(
            f"A memory holds up to {MAX_TEXT:,} characters, and this has {len(text):,}. "
            "Split it, or add it to a Knowledge."
        )
    check_kind(kind)
    if kind == "episode" and (key is not None or replaces is not None or conflicts_with is not None):
        raise InvalidInput("An episode is one turn and replaces nothing. Leave out key=, or store a fact.")
    if thread is not None and not isinstance(thread, str):
        raise InvalidInput(f"thread={shorten(repr(thread), 60)} is not text. Give the thread's name.")
    entities = [entities] if isinstance(entities, str) else entities
    if not isinstance(entities, list | tuple | set | frozenset) or len(entities) > MAX_ENTITIES:
        raise InvalidInput(f"entities= takes a list of up to {MAX_ENTITIES} names. Give such a list.")
    text = clean(text)
    return Draft(
        id=uuid.uuid4().hex[-16:],
        text=text,
        digest=digest(gist(text), size=12),
        kind=kind,
        source=check_name("source", source),
        at=None if at is None else epoch(at),
        key=_optional("key", key),
        thread=None if thread is None else storable(thread),
        topic=_optional("topic", topic),
        entities=tuple(check_name("entities", entity) for entity in entities),
        pinned=bool(pinned),
        replaces=_optional("replaces", replaces),
        conflicts_with=_optional("conflicts_with", conflicts_with),
    )


def gist(text: str) -> str:
    """The text without case, width, extra spaces or a closing stop. Signs stay: -5 is not 5, nor C++ C."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".。! ")


def _optional(what: str, name: str | None) -> str | None:
    return None if name is None else check_name(what, name)
