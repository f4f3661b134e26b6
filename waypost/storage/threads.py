"""Threads as LangGraph's clients see them. One exists once it has a run, or once a client has made it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from waypost.plain import dumps, loads
from waypost.storage import blobs
from waypost.storage.database import Row, Tx
from waypost.storage.views import thread_column

_LATEST = (
    "NOT EXISTS (SELECT 1 FROM runs AS later WHERE later.thread_id = runs.thread_id AND later.position > runs.position)"
)
_HEADS = (
    "SELECT runs.thread, threads.metadata, COALESCE(threads.created_at, (SELECT MIN(created_at) FROM runs AS "
    "earlier WHERE earlier.thread_id = runs.thread_id)) AS created_at, runs.updated_at, runs.id AS run_id, "
    "runs.workflow, runs.status FROM runs LEFT JOIN threads ON threads.thread_id = runs.thread_id "
    f"WHERE runs.{{column}} = :value AND {_LATEST} "
    "UNION ALL SELECT thread, metadata, created_at, created_at, NULL, NULL, NULL FROM threads "
    "WHERE {column} = :value AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.thread_id = threads.thread_id)"
)


@dataclass(frozen=True)
class Thread:
    """`run_id` and `status` are those of its latest run."""

    name: str
    metadata: Mapping[str, Any]
    created_at: float
    updated_at: float
    run_id: str | None
    status: str | None


def _as_thread(row: Row) -> Thread:
    named = dict.fromkeys(("graph_id", "assistant_id"), row["workflow"]) if row["workflow"] else {}
    return Thread(
        name=json.loads(row["thread"]),
        metadata=(loads(row["metadata"]) or {}) | named,
        created_at=row["created_at"],
        updated_at=row["updated_at"],
        run_id=row["run_id"],
        status=row["status"],
    )


def find(tx: Tx, thread_id: str) -> Thread | None:
    row = tx.one(_HEADS.format(column="thread_id"), value=thread_id)
    return None if row is None else _as_thread(row)


def of_user(tx: Tx, user: str) -> list[Thread]:
    return [_as_thread(row) for row in tx.all(_HEADS.format(column="user_id"), value=user)]


def create(tx: Tx, thread_id: str, user: str, name: str, metadata: Mapping[str, Any]) -> bool:
    """False if it exists already."""
    tx.lock(f"thread:{thread_id}")
    if find(tx, thread_id):
        return False
    tx.run(
        "INSERT INTO threads (thread_id, user_id, thread, metadata, created_at) "
        "VALUES (:id, :user, :thread, :metadata, :now)",
        id=thread_id,
        user=user,
        thread=thread_column(name),
        metadata=dumps(metadata),
        now=tx.now,
    )
    return True


def has_decided(tx: Tx, thread_id: str) -> bool:
    """Whether any request on the thread was ever settled."""
    sql = (
        "SELECT 1 FROM runs JOIN requests ON requests.run_id = runs.id "
        "WHERE runs.thread_id = :id AND requests.state <> 'open' LIMIT 1"
    )
    return tx.one(sql, id=thread_id) is not None


def last_event(tx: Tx, run_id: str, types: tuple[str, ...]) -> int:
    """The number of the run's latest event of these types, or 0."""
    sql = "SELECT seq FROM events WHERE run_id = :id AND type IN :types ORDER BY seq DESC LIMIT 1"
    row = tx.one(sql, id=run_id, types=types)
    return 0 if row is None else int(row["seq"])


def run_with(tx: Tx, thread_id: str, name: str, data: bytes) -> str | None:
    """The thread's latest run that keeps this value under this name."""
    sql = (
        "SELECT runs.id FROM runs JOIN run_values ON run_values.run_id = runs.id WHERE runs.thread_id = :id "
        "AND run_values.name = :name AND run_values.data = :data ORDER BY runs.position DESC LIMIT 1"
    )
    row = tx.one(sql, id=thread_id, name=name, data=data)
    return None if row is None else str(row["id"])


def newest_state(tx: Tx, run: Row) -> tuple[bytes, dict[str, bytes]] | None:
    """The run's newest checkpoint, or until it has one its thread's, with the messages that it refers to."""
    row = tx.one(
        "SELECT checkpoints.data FROM checkpoints JOIN runs ON runs.id = checkpoints.run_id "
        "WHERE checkpoints.thread_id = :thread AND ns = '' AND runs.position <= :position "
        "ORDER BY runs.position DESC, step DESC, checkpoints.id DESC LIMIT 1",
        thread=run["thread_id"],
        position=run["position"],
    )
    if row is None:
        return None
    data = bytes(row["data"])
    return data, blobs.read(tx, run["thread_id"], blobs.refs_in(data))
