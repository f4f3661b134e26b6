"""The requests table. It alone opens gates: no resume value does."""

from dataclasses import dataclass
from typing import Any

from waypost.errors import NotFound
from waypost.plain import as_text, digest, dumps, loads, shorten
from waypost.records import Request, RequestKind, moment
from waypost.storage.database import Row, Tx
from waypost.storage.runs import RunTx, searchable

SELECT = "SELECT * FROM requests"
DECISIONS = "x-decisions"
"""In a request's schema: which of "approve", "edit" and "reject" are allowed, if not all."""
INHERITED = "inherited:"
"""Starts the key of a decided `interrupt()` that a fork or a replay took over from its parent."""


@dataclass(frozen=True)
class Ask:
    """What to ask a person. Asking again with the same `key` and `kind` finds the same request."""

    key: str
    kind: RequestKind
    about: str
    reason: str
    worker: str | None = None
    tool: str | None = None
    args: Any = None
    schema: Any = None
    expires: float | None = None


def interruption(key: str, worker: str | None, value: Any, schema: Any) -> Ask:
    """The question for an `interrupt(value)`."""
    names = ("question", "message", "prompt", "description") if isinstance(value, dict) else ()
    said = next((value[name] for name in names if isinstance(value.get(name), str)), value)
    return Ask(key, "question", "interrupt", shorten(as_text(said), 2000), worker, None, value, schema)


def as_request(row: Row) -> Request:
    return Request(
        id=row["id"],
        run_id=row["run_id"],
        kind=row["kind"],
        worker=row["worker"],
        tool=row["tool"],
        args=loads(row["args"]),
        reason=row["reason"],
        expires_at=row["expires_at"] and moment(row["expires_at"]),
        workflow=row["workflow"],
        user=row["user_id"] or None,
        about=row["about"],
        created_at=moment(row["created_at"]),
        state=row["state"],
        value=loads(row["value"]),
        decided_by=row["decided_by"],
        decided_at=row["decided_at"] and moment(row["decided_at"]),
        schema=loads(row["schema"]),
        key=row["key"],
    )


def find(tx: Tx, request_id: str) -> Request:
    row = tx.one(f"{SELECT} WHERE id = :id", id=searchable(request_id))
    if row is None:
        raise NotFound(f"There is no request {shorten(str(request_id), 60)!r}. `waypost inbox` lists the open ones.")
    return as_request(row)


def open_of(tx: Tx, run_id: str) -> list[Request]:
    rows = tx.all(f"{SELECT} WHERE run_id = :id AND state = 'open' ORDER BY seq", id=run_id)
    return [as_request(row) for row in rows]


def is_overdue(request: Request, now: float) -> bool:
    return request.state == "open" and request.expires_at is not None and request.expires_at <= moment(now)


def _latest(run: RunTx, key: str, kind: str) -> Row | None:
    return run.tx.one(
        f"{SELECT} WHERE run_id = :id AND key = :key AND kind = :kind ORDER BY attempt DESC LIMIT 1",
        id=run.id,
        key=key,
        kind=kind,
    )


def standing(run: RunTx, key: str, kind: str) -> Request | None:
    """The request with this key that is open, or whose decision has not been acted on."""
    row = _latest(run, key, kind)
    if row is None or row["spent"]:
        return None
    request = as_request(row)
    return settle(run, request, "expired") if is_overdue(request, run.tx.now) else request


def request_id(run_id: str, key: str, kind: str, attempt: int) -> str:
    return digest(run_id, key, kind, attempt, size=8)


def ask(run: RunTx, asked: Ask) -> Request:
    """Open a request, unless it stands already: a node that runs again asks once."""
    if request := standing(run, asked.key, asked.kind):
        return request
    earlier = _latest(run, asked.key, asked.kind)
    attempt = earlier["attempt"] + 1 if earlier else 0
    new_id = request_id(run.id, asked.key, asked.kind, attempt)
    seq = run.emit("request", asked.worker, request=new_id, kind=asked.kind, about=asked.about, tool=asked.tool)
    run.tx.run(
        "INSERT INTO requests (id, run_id, key, kind, about, workflow, user_id, reason, state, worker, tool, "
        "args, schema, attempt, seq, created_at, expires_at) VALUES (:id, :run_id, :key, :kind, :about, "
        ":workflow, :user_id, :reason, 'open', :worker, :tool, :args, :schema, :attempt, :seq, :now, :until)",
        id=new_id,
        run_id=run.id,
        key=asked.key,
        kind=asked.kind,
        about=asked.about,
        workflow=run["workflow"],
        user_id=run["user_id"],
        reason=searchable(asked.reason),
        worker=asked.worker,
        tool=asked.tool and searchable(asked.tool),
        args=dumps(asked.args),
        schema=dumps(asked.schema),
        attempt=attempt,
        seq=seq,
        now=run.tx.now,
        until=None if asked.expires is None else run.tx.now + asked.expires,
    )
    return find(run.tx, new_id)


def inherit(run: RunTx, asked: Ask) -> None:
    """If the parent run was asked the same, let its decision stand. LangGraph's ids differ from run to run."""
    if _latest(run, asked.key, asked.kind) is None:
        run.tx.run(
            "UPDATE requests SET key = :key WHERE id = (SELECT id FROM requests WHERE run_id = :id "
            "AND key LIKE :inherited AND kind = :kind AND args = :args ORDER BY seq LIMIT 1)",
            key=asked.key,
            id=run.id,
            inherited=f"{INHERITED}%",
            kind=asked.kind,
            args=dumps(asked.args),
        )


def settle(run: RunTx, request: Request, state: str, value: Any = None, by: str | None = None) -> Request:
    """Decide an open request. A waiting run is queued in the same transaction, so none waits for nothing."""
    run.tx.run(
        "UPDATE requests SET state = :state, value = :value, decided_by = :by, decided_at = :now, "
        "spent = :spent WHERE id = :id",
        id=request.id,
        state=state,
        value=dumps(value),
        by=by,
        now=run.tx.now,
        spent=int(state == "closed"),
    )
    run.emit(
        "decision",
        request.worker,
        request=request.id,
        kind=request.kind,
        tool=request.tool,
        state=state,
        by=by,
    )
    if run["status"] == "waiting" and state != "closed":
        run.move("queued")
    return find(run.tx, request.id)


def spend(run: RunTx, request: Request) -> None:
    """Mark a decision as acted on, so that it cannot open anything a second time."""
    run.tx.run("UPDATE requests SET spent = 1 WHERE id = :id", id=request.id)


def reopen(run: RunTx, request: Request) -> None:
    """Undo a decision that came to nothing, and the closing of the requests that were open beside it."""
    closed = run.tx.all(
        f"{SELECT} WHERE run_id = :run_id AND state = 'closed' "
        "AND decided_at >= (SELECT decided_at FROM requests WHERE id = :id)",
        run_id=run.id,
        id=request.id,
    )
    for each in (request, *map(as_request, closed)):
        undone = "state = 'open', value = NULL, decided_by = NULL, decided_at = NULL, spent = 0"
        run.tx.run(f"UPDATE requests SET {undone} WHERE id = :id", id=each.id)
        run.emit("decision", each.worker, request=each.id, kind=each.kind, tool=each.tool, state="reopened", by=None)


def reword(run: RunTx, request: Request, reason: str) -> None:
    run.tx.run("UPDATE requests SET reason = :reason WHERE id = :id", id=request.id, reason=searchable(reason))


def expire(run: RunTx) -> None:
    for request in open_of(run.tx, run.id):
        if is_overdue(request, run.tx.now):
            settle(run, request, "expired")


def close_open(run: RunTx, *, keep_unknown: bool = False) -> None:
    for request in open_of(run.tx, run.id):
        if not (keep_unknown and request.kind == "unknown_outcome"):
            settle(run, request, "closed")


def any_settled(tx: Tx, ids: list[str]) -> bool:
    sql = "SELECT 1 FROM requests WHERE id IN :ids AND (state <> 'open' OR expires_at <= :now) LIMIT 1"
    return tx.one(sql, ids=ids, now=tx.now) is not None
