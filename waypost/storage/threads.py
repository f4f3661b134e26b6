"""Threads as LangGraph's clients see them. One exists once it has a run, or once a client has made it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from waypost.plain import dumps, loads
from waypost.records import ENDED
from waypost.storage import retention, spending
from waypost.storage.database import Row, Tx
from waypost.storage.requests import OF_PEOPLE
from waypost.storage.views import thread_column

_LATEST = (
    "(runs.is_held = 0 OR runs.position = 1) AND NOT EXISTS (SELECT 1 FROM runs AS later "
    "WHERE later.thread_id = runs.thread_id AND later.position > runs.position AND later.is_held = 0)"
)
"""The condition for a thread's current run: the latest that is not queued behind another."""
_CHECKPOINTS = (
    "SELECT checkpoints.id, parent_id, step, run_id, runs.position FROM checkpoints LEFT JOIN runs "
    "ON runs.id = checkpoints.run_id AND runs.thread_id = :thread WHERE checkpoints.thread_id = :thread AND ns = ''"
)
"""A checkpoint that was copied from another thread has no position."""
_SETTLED = (
    f"(EXISTS (SELECT 1 FROM requests WHERE run_id = runs.id AND state <> 'open' AND {OF_PEOPLE}) "
    "OR EXISTS (SELECT 1 FROM runs AS item WHERE item.root = runs.id))"
)
"""The condition for a run that may have a settled request. Any run with items counts, to save searching those."""
_OWN = "threads.metadata, threads.updated_at AS changed_at, threads.deleted_at, threads.holds_name, threads.tickets"
_HEADS = (
    f"SELECT runs.thread_id, runs.user_id, runs.thread, {_OWN}, COALESCE(threads.created_at, (SELECT MIN(created_at) "
    "FROM runs AS earlier WHERE earlier.thread_id = runs.thread_id)) AS created_at, runs.updated_at, "
    "runs.id AS run_id, runs.workflow, runs.status FROM runs LEFT JOIN threads ON threads.thread_id = runs.thread_id "
    f"WHERE runs.{{column}} = :value AND {_LATEST} "
    f"UNION ALL SELECT thread_id, user_id, thread, {_OWN}, created_at, created_at, NULL, NULL, NULL FROM threads "
    "WHERE {column} = :value AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.thread_id = threads.thread_id)"
)


@dataclass(frozen=True)
class Thread:
    """`id` is a digest of its user and its `name`. `run_id` and `status` are those of its current run."""

    id: str
    user: str
    name: str
    metadata: Mapping[str, Any]
    created_at: float
    updated_at: float
    state_updated_at: float
    run_id: str | None
    status: str | None
    holds_name: bool
    is_deleted: bool
    tickets: Mapping[str, Any]


def _as_thread(row: Row) -> Thread:
    metadata = loads(row["metadata"]) or {}
    if row["workflow"] and (metadata.get("graph_id") != row["workflow"] or "assistant_id" not in metadata):
        metadata |= dict.fromkeys(("graph_id", "assistant_id"), row["workflow"])
    return Thread(
        id=row["thread_id"],
        user=row["user_id"],
        name=json.loads(row["thread"]),
        metadata=metadata,
        created_at=row["created_at"],
        updated_at=max(row["updated_at"], row["changed_at"] or 0),
        state_updated_at=row["updated_at"],
        run_id=row["run_id"],
        status=row["status"],
        holds_name=bool(row["holds_name"]),
        is_deleted=row["deleted_at"] is not None,
        tickets=loads(row["tickets"]) or {},
    )


def find(tx: Tx, thread_id: str) -> Thread | None:
    row = tx.one(_HEADS.format(column="thread_id"), value=thread_id)
    return None if row is None else _as_thread(row)


def of_user(tx: Tx, user: str) -> list[Thread]:
    return [_as_thread(row) for row in tx.all(_HEADS.format(column="user_id"), value=user)]


def create(tx: Tx, thread_id: str, user: str, name: str, metadata: Mapping[str, Any], wants_name: bool) -> bool:
    """False if it exists already.

    With `wants_name`, graphs get its name as their `thread_id`, unless another user's thread has taken that name.
    """
    tx.lock(f"thread:{thread_id}")
    if find(tx, thread_id):
        return False
    _insert(tx, thread_id, user, name, tx.now)
    tx.run("UPDATE threads SET metadata = :metadata WHERE thread_id = :id", id=thread_id, metadata=dumps(metadata))
    if wants_name:
        tx.lock(f"name:{thread_column(name)}")
        tx.run(
            "UPDATE threads SET holds_name = 1 WHERE thread_id = :id "
            "AND NOT EXISTS (SELECT 1 FROM threads WHERE thread = :name AND holds_name = 1)",
            id=thread_id,
            name=thread_column(name),
        )
    return True


def _insert(tx: Tx, thread_id: str, user: str, name: str, created_at: float) -> None:
    tx.run(
        "INSERT INTO threads (thread_id, user_id, thread, metadata, created_at) "
        "VALUES (:id, :user, :thread, '{}', :at) ON CONFLICT (thread_id) DO NOTHING",
        id=thread_id,
        user=user,
        thread=thread_column(name),
        at=created_at,
    )


def _change(tx: Tx, thread: Thread, column: str, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Change a JSON column under the row's lock. A thread that began with a run gets its row now."""
    if find(tx, thread.id) is None:
        return  # It was erased meanwhile, and must not come back.
    _insert(tx, thread.id, thread.user, thread.name, thread.created_at)
    if row := tx.one(f"SELECT {column} FROM threads WHERE thread_id = :id FOR UPDATE", id=thread.id):
        value = dumps(change(loads(row[column]) or {}))
        tx.run(f"UPDATE threads SET {column} = :value WHERE thread_id = :id", id=thread.id, value=value)


def add_metadata(tx: Tx, thread: Thread, metadata: Mapping[str, Any]) -> None:
    _change(tx, thread, "metadata", lambda held: {**held, **metadata})
    tx.run("UPDATE threads SET updated_at = :now WHERE thread_id = :id", id=thread.id, now=tx.now)


def change_ticket(tx: Tx, thread: Thread, caller: str, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    _change(tx, thread, "tickets", lambda held: held | {caller: change(held.get(caller, {}))})


def mark_deleted(tx: Tx, thread: Thread) -> None:
    _change(tx, thread, "metadata", lambda _: {})
    tx.run("UPDATE threads SET deleted_at = :now, expires_at = NULL WHERE thread_id = :id", id=thread.id, now=tx.now)


def delete_if_ended(tx: Tx, thread: Thread) -> bool:
    """Erase it, unless it has an unfinished run. One with a write, a request or the items of a map is only
    marked, so that nobody can delete the audit trail of a payment.
    """
    tx.lock(f"thread:{thread.id}")
    if unfinished(tx, thread.id):
        return False
    is_kept = tx.one(
        "SELECT 1 FROM runs WHERE thread_id = :id AND ("
        "EXISTS (SELECT 1 FROM steps WHERE run_id = runs.id AND kind = 'tool' AND effect <> 'read') "
        f"OR EXISTS (SELECT 1 FROM requests WHERE run_id = runs.id AND {OF_PEOPLE}) "
        "OR EXISTS (SELECT 1 FROM runs AS item WHERE item.root = runs.id)) LIMIT 1",
        id=thread.id,
    )
    if is_kept:
        mark_deleted(tx, thread)
    else:
        spending.count_runs(tx, tx.all("SELECT user_id, created_at FROM runs WHERE thread_id = :id", id=thread.id))
        retention.delete_threads(tx, [thread.id])
    return True


def delete_if_empty(tx: Tx, thread_id: str) -> None:
    tx.lock(f"thread:{thread_id}")
    if not tx.one("SELECT 1 FROM runs WHERE thread_id = :id LIMIT 1", id=thread_id):
        retention.delete_threads(tx, [thread_id])


def expire_in(tx: Tx, thread_id: str, seconds: float) -> None:
    tx.run("UPDATE threads SET expires_at = :at WHERE thread_id = :id", id=thread_id, at=tx.now + seconds)


def expired(tx: Tx) -> list[Thread]:
    sql = "SELECT thread_id FROM threads WHERE expires_at <= :now ORDER BY expires_at LIMIT :batch"
    found = [find(tx, row["thread_id"]) for row in tx.all(sql, now=tx.now, batch=retention.BATCH)]
    return [thread for thread in found if thread]


def unfinished(tx: Tx, thread_id: str) -> list[str]:
    """The ids of its runs that have not ended, oldest first."""
    sql = "SELECT id FROM runs WHERE thread_id = :id AND NOT (status IN :ended) ORDER BY position"
    return [row["id"] for row in tx.all(sql, id=thread_id, ended=ENDED)]


def has_settled(tx: Tx, run_id: str) -> bool:
    """Whether any request of the run may ever have been settled."""
    return tx.one(f"SELECT 1 FROM runs WHERE id = :id AND {_SETTLED}", id=run_id) is not None


def has_decided(tx: Tx, thread_id: str) -> bool:
    """Whether any request on the thread may ever have been settled."""
    return tx.one(f"SELECT 1 FROM runs WHERE thread_id = :id AND {_SETTLED} LIMIT 1", id=thread_id) is not None


def runs_from(tx: Tx, thread_id: str, position: int) -> list[Row]:
    """The run at this position, or the first, and the next one whose turn has come."""
    sql = "SELECT * FROM runs WHERE thread_id = :id AND position >= :position AND is_held = 0 ORDER BY position LIMIT 2"
    return tx.all(sql, id=thread_id, position=position)


def last_event(tx: Tx, run_id: str, types: tuple[str, ...], before: int) -> Row | None:
    """The run's latest event of these types before the one with this number."""
    sql = (
        "SELECT seq, data FROM events WHERE run_id = :id AND seq < :before AND type IN :types ORDER BY seq DESC LIMIT 1"
    )
    return tx.one(sql, id=run_id, types=types, before=min(before, 2**31 - 1))


def leg_start(tx: Tx, run_id: str, stops: tuple[str, ...], seq: int) -> int:
    """The number of the stop from which the run last went on before the event number `seq`, or 0."""
    began = last_event(tx, run_id, ("queued", "running"), seq + 1)
    stop = began and last_event(tx, run_id, stops, began["seq"])
    return stop["seq"] if stop else 0


def run_with(tx: Tx, thread_id: str, name: str, data: bytes) -> str | None:
    """The thread's latest run that keeps this value under this name."""
    sql = (
        "SELECT runs.id FROM runs JOIN run_values ON run_values.run_id = runs.id WHERE runs.thread_id = :id "
        "AND run_values.name = :name AND run_values.data = :data ORDER BY runs.position DESC LIMIT 1"
    )
    row = tx.one(sql, id=thread_id, name=name, data=data)
    return None if row is None else str(row["id"])


def checkpoints(tx: Tx, thread_id: str) -> list[Row]:
    """Those of the thread's outermost graph, oldest first."""
    return tx.all(f"{_CHECKPOINTS} ORDER BY step, checkpoints.id", thread=thread_id)


def newest_checkpoint(tx: Tx, run: Row) -> Row | None:
    """The run's newest, or until it has one its thread's."""
    sql = f"{_CHECKPOINTS} AND COALESCE(runs.position, 0) <= :position ORDER BY step DESC, checkpoints.id DESC LIMIT 1"
    return tx.one(sql, thread=run["thread_id"], position=run["position"])
