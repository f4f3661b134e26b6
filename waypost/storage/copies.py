"""Copying a run's record: for a fork within the database, and for a replay into a scratch one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from waypost import payloads
from waypost.plain import dumps
from waypost.records import Usage
from waypost.storage import branches, steps
from waypost.storage.database import Row, Tx, insert_into
from waypost.storage.requests import request_id
from waypost.storage.runs import RunTx, read_value
from waypost.storage.steps import Entry

Tables = dict[str, list[dict[str, Any]]]
VERSION = "version"
"""The kind of value that holds a nested agent's version. A fork keeps it wherever it is cut."""
_EARLIER = "SELECT id FROM runs WHERE thread_id = :thread AND position < :position"
_GIVEN = ("input", "version", "configurable", branches.CONFIG_VALUE, branches.START_VALUE)
_ASKED_AFRESH = ("call", "limit", "step", "wait", "unrecorded")
"""What the requests are about that a fork does not keep."""
_ENCLOSING = ("child", "graph", "subtask", "saga", "question")
"""The steps that a fork keeps though they had not ended, since others are found through them."""


def snapshot(tx: Tx, run: Row) -> Tables:
    """The rows for a replay: the run as if it had not started, with its inputs, its steps and its requests."""
    fresh = {"status": "queued", "fence": 0, "pause": 0, "is_held": 0, "usage": dumps(Usage().values())}
    fresh |= dict.fromkeys(("owner", "allowance", "plan", "error", "root", "starts_at"))
    # A replay goes down into each task again, unless it is one that was given up.
    own = [_unpinned(each) for each in steps.entries(tx, run["id"]) if each.kind != "task" or each.state == "failed"]
    # A fork's saga does not ask about a write that the run which made it has undone.
    own += [each for id in (steps.ancestors(run) if run["parent"] else ()) for each in _undone(tx, id)]
    return _start_of(tx, run) | {
        "runs": _rows(tx, run, "runs", f"id IN ({_EARLIER})")
        + [row | fresh for row in _rows(tx, run, "runs", "id = :id")],
        "run_values": [row for row in _rows(tx, run, "run_values", "run_id = :id") if row["name"] in _GIVEN],
        "steps": _rows(tx, run, "steps", f"run_id IN ({_EARLIER}) AND kind = 'tool'")
        + [each._asdict() | {"output_ref": None} for each in own],
        "requests": _rows(tx, run, "requests", f"run_id = :id OR (run_id IN ({_EARLIER}) AND kind = 'approval')"),
    }


def insert(tx: Tx, tables: Mapping[str, Iterable[Mapping[str, Any]]]) -> None:
    for table, given in tables.items():
        if rows := list(given):
            tx.many(insert_into(table, *rows[0]), rows)


def fork(run: RunTx, parent: Row, cut: int) -> None:
    """Give `run` its parent's start, and its record as it stood before event number `cut`."""
    tx = run.tx
    _begin_as(run, parent, parent["position"])
    by_key: dict[str, list[Entry]] = defaultdict(list)
    for entry in steps.entries(tx, parent["id"]):
        by_key[entry.key].append(entry)
    kept = [seen for each in by_key.values() if (seen := _before(each, cut))]
    kept += [each for each in _undone(tx, parent["id"]) if each.seq < cut]
    steps.insert(tx, [_unpinned(each)._replace(run_id=run.id, thread_id=run["thread_id"]) for each in kept])
    decided = [
        row | {"run_id": run.id, "id": request_id(run.id, row["key"], row["kind"], row["attempt"])}
        for row in _rows(tx, parent, "requests", "run_id = :id")
        if row["seq"] < cut and row["state"] != "open" and row["about"] not in _ASKED_AFRESH
    ]
    insert(tx, {"requests": decided})


def thread(run: RunTx, parent: Row) -> None:
    """Give `run` the state of its parent's thread as it is now. That thread's writes are not repeated unasked."""
    _begin_as(run, parent, parent["position"] + 1)
    run.set(fork=dumps({"ancestors": branches.ancestors(run.tx, parent["thread_id"], 0, 2**31 - 1), "says": {}}))
    for name in ("output", "configurable"):
        if stored := read_value(run.tx, parent["id"], name):
            run.put_value(name, stored)


def _begin_as(run: RunTx, parent: Row, position: int) -> None:
    """Copy the state and the messages that the parent's thread had before this position."""
    tx, own = run.tx, {"thread_id": run["thread_id"]}
    before: Any = {"id": parent["id"], "thread_id": parent["thread_id"], "position": position}
    insert(tx, {table: [row | own for row in rows] for table, rows in _start_of(tx, before).items()})
    said = tx.all(
        "SELECT events.message FROM runs JOIN events ON events.run_id = runs.id WHERE runs.thread_id = :thread "
        "AND (runs.position < :position OR (runs.id = :id AND events.type = 'history')) "
        "AND NOT (runs.position IN :left_out) "
        "AND events.message IS NOT NULL AND events.worker IS NULL ORDER BY runs.position, events.seq",
        thread=parent["thread_id"],
        position=position,
        id=parent["id"],
        left_out=branches.left_out(tx, parent),
    )
    for row in said:
        run.emit(payloads.History(), None, row["message"])


def _before(entries: list[Entry], cut: int) -> Entry | None:
    """The entry that code would have got from a step just before the cut."""
    seen = entries[: 1 + max(number for number, entry in enumerate(entries) if entry.is_current)]
    if (seen[-1].kind, seen[-1].name) == ("value", VERSION):
        return seen[-1]
    settled = [each for each in seen if each.settled_seq is not None and each.settled_seq < cut]
    # A call that would be tried again is a new one in the fork, so that it passes the gate there.
    if settled and settled[-1].state != "edited" and not (settled[-1].kind == "tool" and settled[-1].may_retry):
        return settled[-1]._replace(is_current=1)
    if seen[0].kind in _ENCLOSING and seen[0].seq < cut:
        return seen[0]._replace(state="started", output=None, settled_seq=None, may_retry=0, is_current=1)
    return None


def _undone(tx: Tx, run_id: str) -> list[Entry]:
    return [each for each in steps.newest(tx, run_id, ["tool"]) if each.state == "undone"]


def _unpinned(entry: Entry) -> Entry:
    """Drop the id by which release 0.1.0 knew a question. LangGraph gives the question another id in a copy."""
    return entry._replace(signature=None) if entry.kind == "question" else entry


def _start_of(tx: Tx, run: Row) -> Tables:
    """The thread's messages, and its checkpoints before this run, which in a fork were copied from another thread."""
    later = "SELECT id FROM runs WHERE thread_id = :thread AND position >= :position"
    earlier = f"thread_id = :thread AND run_id NOT IN ({later})"
    lasting = "SELECT ns FROM checkpoints WHERE thread_id = :thread AND enclosing_id IS NULL"
    return {
        "blobs": _rows(tx, run, "blobs", "thread_id = :thread"),
        "checkpoints": _rows(tx, run, "checkpoints", f"{earlier} AND enclosing_id IS NULL"),
        "checkpoint_writes": _rows(tx, run, "checkpoint_writes", f"{earlier} AND ns IN ({lasting})"),
    }


def _rows(tx: Tx, run: Row, table: str, where: str) -> list[dict[str, Any]]:
    found = tx.all(
        f"SELECT * FROM {table} WHERE {where}", id=run["id"], thread=run["thread_id"], position=run["position"]
    )
    return [dict(row) for row in found]  # type: ignore[call-overload]
