"""The ledger: each call's intent is committed before it runs, and its outcome after.

held ──approved──► started ──► done | failed
  └─► rejected      ▲   └────► unknown ──► done | abandoned
      expired       └─ ready ◄────┘        ("ready": cleared for one more attempt)
"""

import json
from dataclasses import dataclass
from typing import Any

from waypost.plain import dumps, loads
from waypost.storage import requests
from waypost.storage.database import Row, Tx
from waypost.storage.runs import RunTx, searchable

UNSETTLED = ("started", "unknown")
OPEN = ("held", "ready", *UNSETTLED)


@dataclass(frozen=True)
class Intent:
    """A call as it enters the ledger."""

    key: str
    kind: str
    worker: str | None
    tool: str
    effect: str
    args: Any
    proposed: str
    digest: str
    signature: str | None = None


def find(tx: Tx, run_id: str, key: str) -> Row | None:
    return tx.one("SELECT * FROM calls WHERE run_id = :id AND key = :key", id=run_id, key=key)


def get(run: RunTx, key: str) -> Row:
    """A call that this run has entered."""
    row = find(run.tx, run.id, key)
    assert row is not None, key
    return row


def enter(run: RunTx, intent: Intent, state: str, *, owner: str | None = None, note: str | None = None) -> None:
    begun = int(state == "started")
    run.tx.run(
        "INSERT INTO calls (run_id, thread_id, key, kind, worker, tool, effect, args, proposed, digest, "
        "signature, state, owner, note, attempt, tries, seq, started_at) VALUES (:run_id, :thread_id, :key, "
        ":kind, :worker, :tool, :effect, :args, :proposed, :digest, :signature, :state, :owner, :note, "
        ":begun, :begun, :seq, :now)",
        **(vars(intent) | {"args": dumps(intent.args)}),
        run_id=run.id,
        thread_id=run["thread_id"],
        state=state,
        owner=owner,
        note=note and searchable(note),
        begun=begun,
        seq=run["events"] + 1,
        now=run.tx.now,
    )


def update(run: RunTx, key: str, **columns: Any) -> None:
    changes = ", ".join(f"{name} = :{name}" for name in columns)
    run.tx.run(f"UPDATE calls SET {changes} WHERE run_id = :run_id AND key = :key", run_id=run.id, key=key, **columns)


def reopen(run: RunTx, key: str) -> None:
    """Let a call that failed with no effect be made again."""
    if get(run, key)["state"] == "failed":
        update(run, key, state="ready", tries=0)


def ancestors(run: RunTx) -> dict[str, str]:
    """The runs that this one is a fork of, with their threads."""
    return json.loads(run["fork"])["ancestors"] if run["fork"] else {}


def twins(run: RunTx, digest: str) -> list[Row]:
    """The calls with the same tool and arguments, on this thread and on those that it branched from."""
    sql = "SELECT run_id, state FROM calls WHERE thread_id = :thread AND digest = :digest"
    threads = [run["thread_id"], *ancestors(run).values()]
    return [row for thread in threads for row in run.tx.all(sql, thread=thread, digest=digest)]


def refuse(run: RunTx, key: str, state: str, reason: str | None = None) -> Row:
    """End a held call as "rejected" or "expired"."""
    why = f"A person rejected this call.{f' Their reason: {reason}' if reason else ''}"
    update(run, key, note=None)
    finish(run, get(run, key), state, "Nobody approved this call in time." if state == "expired" else why)
    return get(run, key)


def finish(run: RunTx, call: Row, state: str, result: Any, *, note: str | None = None, **data: Any) -> str | None:
    """Store a call's outcome, and return all of its notes. This settles a request about an unknown outcome."""
    seconds = data.pop("seconds", None)
    notes = " ".join(filter(None, [call["note"], note])) or None
    update(run, call["key"], state=state, result=dumps(result), note=notes and searchable(notes), seconds=seconds)
    event = f"{call['kind']}_finished"
    run.emit(event, call["worker"], key=call["key"], tool=call["tool"], state=state, seconds=seconds, **data)
    if call["state"] == "unknown":
        request = requests.standing(run, call["key"], "unknown_outcome")
        if request and request.state == "open":
            requests.settle(run, request, "happened" if state == "done" else "did_not_happen", result)
            requests.spend(run, request)
    return notes


def result_of(call: Row) -> Any:
    return loads(call["result"])


def success_rates(tx: Tx) -> dict[str, float]:
    """Each tool's share of successful calls in the latest runs, smoothed so that one call decides little."""
    rows = tx.all(
        "SELECT tool, COUNT(*) AS calls, SUM(CASE WHEN state = 'done' THEN 1 ELSE 0 END) AS done FROM calls "
        "WHERE run_id IN (SELECT id FROM runs ORDER BY created_at DESC LIMIT 200) "
        "AND state IN ('done', 'failed', 'unknown') GROUP BY tool"
    )
    return {row["tool"]: (row["done"] + 2) / (row["calls"] + 2) for row in rows}
