"""A user's memories in SQL: reading them with their history, and deleting them.

A row's text never changes, so whatever is derived from it can be kept by its id. Its column `changed` is the user's
version at its last change, by which a search catches up without reading the rest.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from waypost.plain import dumps, loads
from waypost.records import moment
from waypost.storage import memory_marks, recalls
from waypost.storage.database import Row, Tx

_OF_USER = "SELECT * FROM memories WHERE user_id = :user"
# With a subquery, because SQLite would otherwise read all of the user's rows through the primary key.
_CHANGED = "user_id = :user AND id IN (SELECT id FROM memories WHERE user_id = :user AND changed > :version)"
_EXPIRED = "FROM memories WHERE ttl IS NOT NULL AND used_at + ttl <= :now AND replaced_by IS NULL"
CURRENT = f"{_OF_USER} AND replaced_by IS NULL"


@dataclass(frozen=True, slots=True)
class MemoryItem:
    """One memory. `source` is "api", "store", "run:<id>" or "tool:<name>". Only a search sets `score`."""

    id: str
    user: str
    text: str
    kind: str
    source: str
    created_at: datetime
    updated_at: datetime
    used_at: datetime
    key: str | None = None
    thread: str | None = None
    topic: str | None = None
    entities: tuple[str, ...] = ()
    pinned: bool = False
    replaced_by: str | None = None
    conflicts_with: str | None = None
    namespace: tuple[str, ...] | None = None
    value: Any = None
    score: float | None = None


def items(tx: Tx, user: str, *, history: bool = False) -> list[MemoryItem]:
    """The user's memories, oldest first."""
    rows = tx.all(f"{_OF_USER if history else CURRENT} ORDER BY created_at, seq", user=user)
    return [as_item(row) for row in rows]


def stored(tx: Tx, user: str, namespace: tuple[str, ...] | None, key: str) -> MemoryItem | None:
    """The current memory with this key. One that has no key goes by its id."""
    row = tx.one(
        f"{CURRENT} AND COALESCE(namespace, 'null') = :namespace AND COALESCE(key, id) = :key",
        user=user,
        namespace=dumps(namespace),
        key=key,
    )
    return None if row is None else as_item(row)


def changed_since(tx: Tx, user: str, version: int) -> list[MemoryItem]:
    """The memories that were added, repeated or replaced after that version, oldest first."""
    rows = tx.all(f"SELECT * FROM memories WHERE {_CHANGED} ORDER BY created_at, seq", user=user, version=version)
    return [as_item(row) for row in rows]


def replaced_since(tx: Tx, user: str, version: int) -> list[str]:
    """The ids of the memories that went to the history after that version."""
    rows = tx.all(f"SELECT id FROM memories WHERE {_CHANGED} AND replaced_by IS NOT NULL", user=user, version=version)
    return [row["id"] for row in rows]


def current_ids(tx: Tx, user: str, among: Collection[str] | None = None) -> set[str]:
    sql = "SELECT id FROM memories WHERE user_id = :user AND replaced_by IS NULL"
    rows = tx.all(sql, user=user) if among is None else tx.all(f"{sql} AND id IN :ids", user=user, ids=among)
    return {row["id"] for row in rows}


def stored_ids(tx: Tx, user: str, among: Collection[str]) -> set[str]:
    """Those of these memories that still exist, if only in the history."""
    rows = tx.all("SELECT id FROM memories WHERE user_id = :user AND id IN :ids", user=user, ids=among)
    return {row["id"] for row in rows}


def summaries(tx: Tx, user: str) -> list[MemoryItem]:
    """The episodes that were learned from runs."""
    rows = tx.all(f"{_OF_USER} AND kind = 'episode' AND substr(source, 1, 4) = 'run:'", user=user)
    return [as_item(row) for row in rows]


def users(tx: Tx) -> list[str]:
    return [row["user_id"] for row in tx.all("SELECT DISTINCT user_id FROM memories ORDER BY user_id")]


def lineage(tx: Tx, user: str, ids: Collection[str]) -> list[MemoryItem]:
    """These memories and all that they replaced, oldest first."""
    found = rows = tx.all(f"{_OF_USER} AND id IN :ids", user=user, ids=ids)
    while rows:
        rows = tx.all(f"{_OF_USER} AND replaced_by IN :ids", user=user, ids=[row["id"] for row in rows])
        found = found + rows
    unique = {row["id"]: row for row in sorted(found, key=lambda row: (row["created_at"], row["seq"]))}
    return [as_item(row) for row in unique.values()]


def latest(tx: Tx, user: str, id: str) -> MemoryItem | None:
    """This memory, or the one that has since taken its place."""
    row = tx.one(f"{_OF_USER} AND id = :id", user=user, id=id)
    while row is not None and row["replaced_by"] is not None:
        row = tx.one(f"{_OF_USER} AND id = :id", user=user, id=row["replaced_by"])
    return None if row is None else as_item(row)


def remove(tx: Tx, user: str, ids: Collection[str]) -> list[MemoryItem]:
    """Delete these memories with their history, and return what went."""
    version = memory_marks.advance(tx, user, 1)
    memory_marks.note_shrinking(tx, user, version)
    gone = lineage(tx, user, ids)
    ids = [item.id for item in gone]
    tx.run("DELETE FROM memories WHERE user_id = :user AND id IN :ids", user=user, ids=ids)
    if recallable := [item.id for item in gone if item.namespace is None]:
        recalls.erase(tx, user, recallable)
    end_conflicts(tx, user, ids, version)
    return gone


def forget(tx: Tx, user: str, by_run: str | None = None) -> int:
    """Delete all of the user's memories. A run that began before now can add none afterwards."""
    memory_marks.note_forgetting(tx, user, by_run)
    recalls.erase(tx, user)
    return tx.run("DELETE FROM memories WHERE user_id = :user", user=user)


def unused(tx: Tx, user: str, seconds: float) -> list[str]:
    """The unpinned memories that were neither stated nor recalled in so long."""
    rows = tx.all(
        "SELECT id FROM memories WHERE user_id = :user AND used_at < :cutoff "
        "AND (pinned = 0 OR replaced_by IS NOT NULL)",
        user=user,
        cutoff=tx.now - seconds,
    )
    return [row["id"] for row in rows]


def expired(tx: Tx, user: str) -> list[str]:
    """The store's items that were neither put nor read for their `ttl`, which is in seconds."""
    # With "=", SQLite would read all of the user's rows through the primary key, and not the index of expiring ones.
    rows = tx.all(f"SELECT id {_EXPIRED} AND user_id BETWEEN :user AND :user", user=user, now=tx.now)
    return [row["id"] for row in rows]


def expiring(tx: Tx, user: str, among: Collection[str]) -> list[str]:
    sql = "SELECT id FROM memories WHERE user_id = :user AND ttl IS NOT NULL AND id IN :ids"
    return [row["id"] for row in tx.all(sql, user=user, ids=among)]


def users_with_expired(tx: Tx) -> list[str]:
    return [row["user_id"] for row in tx.all(f"SELECT DISTINCT user_id {_EXPIRED}", now=tx.now)]


def touch(tx: Tx, user: str, ids: Collection[str]) -> None:
    memory_marks.lock(tx, user)
    tx.run(
        "UPDATE memories SET used_at = :now WHERE user_id = :user AND id IN :ids",
        now=tx.now,
        user=user,
        ids=ids,
    )


def end_conflicts(tx: Tx, user: str, ids: Iterable[str], version: int) -> None:
    """A conflict ends when one of its sides goes."""
    tx.run(
        "UPDATE memories SET conflicts_with = NULL, changed = :version "
        "WHERE user_id = :user AND conflicts_with IN :ids",
        version=version,
        user=user,
        ids=list(ids),
    )


def as_item(row: Row) -> MemoryItem:
    thread, topic, entities = loads(row["about"])
    return MemoryItem(
        id=row["id"],
        user=row["user_id"],
        text=row["text"],
        kind=row["kind"],
        source=row["source"],
        created_at=moment(row["created_at"]),
        updated_at=moment(row["updated_at"]),
        used_at=moment(row["used_at"]),
        key=row["key"],
        thread=thread,
        topic=topic,
        entities=tuple(entities),
        pinned=bool(row["pinned"]),
        replaced_by=row["replaced_by"],
        conflicts_with=row["conflicts_with"],
        namespace=None if row["namespace"] is None else tuple(loads(row["namespace"])),
        value=loads(row["value"]),
    )
