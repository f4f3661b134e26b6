"""What runs wait for. A row is settled once: by a person, the clock, a signal or the items of a map.

A row that waits for a person is a request, and its state is "open". Nothing else can approve a call. Any other row
is "armed", and waits.py settles it. `wake_at` is when the clock next has something to do with a row.
"""

import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from waypost import payloads
from waypost.approvals import USER, Approval, Vote
from waypost.errors import NotFound
from waypost.plain import as_text, digest, dumps, loads, shorten
from waypost.records import Request, RequestKind, moment
from waypost.storage.database import Row, Tx, insert_into
from waypost.storage.runs import RunTx, searchable

WaitKind = Literal["timer", "signal", "items"]

SELECT = "SELECT * FROM requests"
OF_PEOPLE = "about <> 'wait'"
"""The condition for the rows that are requests."""
DECISIONS = "x-decisions"
"""In a request's schema: which of "approve", "edit", "reject" and "respond" are allowed, if not the first three."""
APPROVED = ("approved", "edited")
MAX_SEARCHED = 20_000


@dataclass(frozen=True)
class Ask:
    """What to wait for. Asking again with the same `key` and `kind` finds the same row."""

    key: str
    kind: RequestKind | WaitKind
    about: str
    reason: str
    worker: str | None = None
    tool: str | None = None
    args: Any = None
    schema: Any = None
    expires: float | None = None
    approval: Approval | None = None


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
        reason=row["amended_reason"] or row["reason"],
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
        approval=row["approval"] and Approval(**loads(row["approval"])),
        votes=tuple(Vote(by, tuple(groups), moment(at), late) for by, groups, at, late in loads(row["votes"]) or ()),
    )


def find(tx: Tx, request_id: str) -> Request:
    row = tx.one(f"{SELECT} WHERE id = :id AND {OF_PEOPLE}", id=searchable(request_id))
    if row is None:
        raise NotFound(f"There is no request {shorten(str(request_id), 60)!r}. `waypost inbox` lists the open ones.")
    return as_request(row)


def reread(tx: Tx, id: str) -> Request:
    """A request or another wait, as it stands now."""
    return as_request(tx.all(f"{SELECT} WHERE id = :id", id=id)[0])


def open_of(tx: Tx, run_id: str, state: str = "open") -> list[Request]:
    rows = tx.all(f"{SELECT} WHERE run_id = :id AND state = :state ORDER BY seq", id=run_id, state=state)
    return [as_request(row) for row in rows]


def with_keys(tx: Tx, run_id: str, keys: list[str]) -> list[Row]:
    """Oldest first, so that the last with a key is the one that counts."""
    return tx.all(f"{SELECT} WHERE run_id = :id AND key IN :keys ORDER BY attempt", id=run_id, keys=keys)


def is_overdue(request: Request, now: float) -> bool:
    return request.state == "open" and request.expires_at is not None and request.expires_at <= moment(now)


def latest(run: RunTx, key: str, kind: str) -> Row | None:
    return run.tx.one(
        f"{SELECT} WHERE run_id = :id AND key = :key AND kind = :kind ORDER BY attempt DESC LIMIT 1",
        id=run.id,
        key=key,
        kind=kind,
    )


def standing(run: RunTx, key: str, kind: str) -> Request | None:
    """The row with this key that is not settled, or whose outcome has not been acted on."""
    return _unless_spent(run, latest(run, key, kind))


def _unless_spent(run: RunTx, row: Row | None) -> Request | None:
    if row is None or row["spent"]:
        return None
    request = as_request(row)
    return settle(run, request, "expired") if is_overdue(request, run.tx.now) else request


def request_id(run_id: str, key: str, kind: str, attempt: int) -> str:
    return digest(run_id, key, kind, attempt, size=8)


def ask(run: RunTx, asked: Ask) -> Request:
    """Open a request or arm a wait, unless it stands already: a node that runs again asks once."""
    earlier, now = latest(run, asked.key, asked.kind), run.tx.now
    if request := _unless_spent(run, earlier):
        return request
    attempt = earlier["attempt"] + 1 if earlier else 0
    new_id, until = request_id(run.id, asked.key, asked.kind, attempt), None
    if asked.expires is not None:
        until = now + asked.expires
    if asked.approval and USER in asked.approval.by and not run["user_id"]:
        advice = "It needs its own user, and this run has none. Cancel the run, and start it with user=."
        asked = replace(asked, reason=f"{asked.reason} {advice}")
    if asked.about == "wait":
        when = moment(until).isoformat() if until else None
        seq = run.emit(payloads.Wait(wait=new_id, kind=asked.kind, until=when, reason=asked.reason), asked.worker)
    else:
        seq = run.emit(
            payloads.Asked(request=new_id, kind=asked.kind, about=asked.about, tool=asked.tool), asked.worker
        )
    columns = {
        "id": new_id, "run_id": run.id, "key": asked.key, "kind": asked.kind, "about": asked.about,
        "workflow": run["workflow"], "user_id": run["user_id"], "worker": asked.worker,
        "reason": searchable(asked.reason), "state": "armed" if asked.about == "wait" else "open",
        "tool": asked.tool and searchable(asked.tool), "args": dumps(asked.args), "schema": dumps(asked.schema),
        "attempt": attempt, "seq": seq, "created_at": now, "expires_at": until,
        "wake_at": next_wake(asked.approval, now, until, now),
        "approval": asked.approval and dumps(asked.approval.stored()),
        "has_seats": int(bool(asked.approval and asked.approval.by)),
    }  # fmt: skip
    if asked.about != "wait":
        # An answer under review is not for its user to read, and a search must not give it away.
        names = ["id", "run_id", "user_id", "workflow", "tool", "reason", *["args"] * (asked.about != "answer")]
        columns["words"] = folded(" ".join([run["title"], *(str(columns[name] or "") for name in names)]))
    request = as_request(run.tx.all(insert_into("requests", *columns) + " RETURNING *", **columns)[0])
    if request.approval:
        list_seats(run, request)
    return request


def folded(text: str) -> str:
    """Text as the inbox's search compares it: in one case, with full-width letters and digits as ordinary ones."""
    return unicodedata.normalize("NFKC", searchable(text[:MAX_SEARCHED])).casefold()


def next_wake(approval: Approval | None, created: float, expires: float | None, now: float) -> float | None:
    """The first of a row's deadline, its escalation and its next reminder that is still to come."""
    times = [] if expires is None else [expires]
    if approval and approval.escalate and created + approval.escalate[0] > now:
        times.append(created + approval.escalate[0])
    if approval and approval.remind:
        times.append(created + approval.remind * ((now - created) // approval.remind + 1))
    return min(times, default=None)


def list_seats(run: RunTx, request: Request) -> None:
    """Write a request's rows in `seats`, by which an inbox finds the requests that a person can or could decide."""
    run.tx.run("DELETE FROM seats WHERE request_id = :id", id=request.id)
    if request.approval is None:
        return
    if request.state != "open":
        seats = [("named", group, 0.0) for group in request.approval.groups]
    else:
        seats = [("group", seat, 0.0) for seat in request.open_seats]
        seats += [("voter", vote.by, 0.0) for vote in request.votes]
        if (escalate := request.approval.escalate) and not any(vote.is_escalated for vote in request.votes):
            seats.append(("stand_in", escalate[1], request.created_at.timestamp() + escalate[0]))
    run.tx.many(
        "INSERT INTO seats (request_id, run_id, kind, name, opens_at) VALUES (:id, :run, :kind, :name, :at)",
        [{"id": request.id, "run": run.id, "kind": kind, "name": name, "at": at} for kind, name, at in seats],
    )


def settle(run: RunTx, request: Request, state: str, value: Any = None, by: str | None = None) -> Request:
    """Settle a row. A run that waited for it is queued in the same transaction, so a crash cannot leave it waiting."""
    [row] = run.tx.all(
        "UPDATE requests SET state = :state, value = :value, decided_by = :by, decided_at = :now, "
        "spent = :spent, wake_at = NULL WHERE id = :id RETURNING *",
        id=request.id,
        state=state,
        value=dumps(value),
        by=by,
        now=run.tx.now,
        spent=int(state == "closed"),
    )
    if request.about == "wait":
        run.emit(payloads.Woke(wait=request.id, kind=request.kind, state=state, by=by, value=value), request.worker)
    else:
        _emit_decision(run, request, state, value, by)
    if run["status"] in ("waiting", "sleeping") and state != "closed":
        run.move(payloads.Queued())
    settled = as_request(row)
    if request.approval:
        list_seats(run, settled)
    return settled


def _emit_decision(run: RunTx, request: Request, state: str, value: Any, by: str | None) -> None:
    decided = payloads.Decided(
        request=request.id, kind=request.kind, tool=request.tool, state=state, by=by, value=value
    )
    run.emit(decided, request.worker)


def spend(run: RunTx, request: Request) -> None:
    """Mark a settled row as acted on, so that one approval cannot be used twice."""
    run.tx.run("UPDATE requests SET spent = 1 WHERE id = :id", id=request.id)


def reopen(run: RunTx, request: Request) -> None:
    """Open a request again whose approval could not be acted on. The events still show that approval."""
    votes = list(request.votes[:-1])
    expires = request.expires_at.timestamp() if request.expires_at else None
    run.tx.run(
        "UPDATE requests SET state = 'open', value = NULL, decided_by = NULL, decided_at = NULL, spent = 0, "
        "votes = :votes, wake_at = :wake WHERE id = :id",
        id=request.id,
        votes=stored_votes(votes),
        wake=next_wake(request.approval, request.created_at.timestamp(), expires, run.tx.now),
    )
    _emit_decision(run, request, "reopened", None, None)
    list_seats(run, reread(run.tx, request.id))


def stored_votes(votes: list[Vote]) -> str:
    return dumps([[vote.by, vote.groups, vote.at.timestamp(), vote.is_escalated] for vote in votes])


def amend(run: RunTx, request: Request, reason: str) -> None:
    """Tell those who read the request from now on what has changed. Its event keeps the first wording."""
    run.tx.run("UPDATE requests SET amended_reason = :reason WHERE id = :id", id=request.id, reason=searchable(reason))


def close_open(run: RunTx) -> None:
    """Close a run's requests. An unknown outcome stays open, since it needs an answer whatever becomes of the run."""
    for request in open_of(run.tx, run.id):
        if request.kind != "unknown_outcome":
            settle(run, request, "closed")


_SETTLED = "(state NOT IN ('open', 'armed') OR expires_at <= :now OR (state = 'armed' AND wake_at <= :now))"
"""The condition for a row that is no longer waited for, or that the clock has something to say about."""


def settled_among(tx: Tx, ids: Collection[str]) -> set[str]:
    """Those of these rows that can be acted on. So can one that is not stored yet."""
    sql = f"SELECT id FROM requests WHERE id IN :ids AND {_SETTLED} IS NOT TRUE"
    return set(ids).difference(row["id"] for row in tx.all(sql, ids=ids, now=tx.now))


def any_settled(tx: Tx, ids: list[str]) -> bool:
    sql = f"SELECT COUNT(*) AS n FROM requests WHERE id IN :ids AND {_SETTLED} IS NOT TRUE"
    return bool(tx.all(sql, ids=ids, now=tx.now)[0]["n"] < len(set(ids)))


def any_overdue(tx: Tx) -> bool:
    sql = "SELECT 1 FROM requests WHERE wake_at IS NOT NULL AND wake_at <= :now AND expires_at <= :now"
    # Without the order of its index, PostgreSQL would read the table in the hope of an early end.
    return tx.one(f"{sql} ORDER BY wake_at LIMIT 1", now=tx.now) is not None
