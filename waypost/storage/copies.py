"""Copying a run's record: for a fork within the database, and for a replay into a scratch one."""

from collections.abc import Iterable, Mapping
from typing import Any

from waypost.plain import dumps
from waypost.records import Usage
from waypost.storage.database import Row, Tx
from waypost.storage.ledger import OPEN
from waypost.storage.requests import INHERITED, request_id
from waypost.storage.runs import RunTx

Tables = dict[str, list[dict[str, Any]]]
_EARLIER = "SELECT id FROM runs WHERE thread_id = :thread AND position < :position"
VERSION_OF = "version:"
"""Starts the name of a run value that holds a nested agent's version. A fork keeps it wherever it is cut."""
_OWN_VALUES = ("input", "version", "output")


def snapshot(tx: Tx, run: Row) -> Tables:
    """All that the run began with and all that it was told, as rows of a run that has not started."""
    params = {"id": run["id"], "thread": run["thread_id"], "position": run["position"], "meters": "%:meter"}
    params |= {"task": "%:%", "worker": "%/%#%"}

    def rows(table: str, where: str) -> list[dict[str, Any]]:
        return [dict(row) for row in tx.all(f"SELECT * FROM {table} WHERE {where}", **params)]  # type: ignore[call-overload]

    # A fork's thread starts with checkpoints of runs that are not on it. A subgraph with `checkpointer=True` keeps
    # its state over runs too; other namespaces are one task's or one worker's.
    before = (
        "thread_id = :thread AND ns NOT LIKE :task AND ns NOT LIKE :worker "
        "AND run_id NOT IN (SELECT id FROM runs WHERE thread_id = :thread AND position >= :position)"
    )
    fresh = {
        "status": "queued",
        "fence": 0,
        "pause": 0,
        "owner": None,
        "allowance": None,
        "plan": None,
        "error": None,
    }
    return {
        "runs": rows("runs", f"id IN ({_EARLIER})")
        + [row | fresh | {"usage": dumps(Usage().values())} for row in rows("runs", "id = :id")],
        "blobs": rows("blobs", "thread_id = :thread"),
        "checkpoints": rows("checkpoints", before),
        "checkpoint_writes": rows("checkpoint_writes", before),
        "run_values": rows("run_values", "run_id = :id AND name <> 'output' AND name NOT LIKE :meters"),
        # A replay goes down into each task again, unless it is one that was given up.
        "calls": rows("calls", f"(run_id = :id OR run_id IN ({_EARLIER})) AND (kind = 'tool' OR state = 'failed')"),
        "replies": rows("replies", "run_id = :id"),
        "requests": [_inheritable(row) for row in rows("requests", "run_id = :id")],
    }


def insert(tx: Tx, tables: Mapping[str, Iterable[Mapping[str, Any]]]) -> None:
    for table, given in tables.items():
        if rows := list(given):
            names = list(rows[0])
            tx.many(
                f"INSERT INTO {table} ({', '.join(names)}) VALUES ({', '.join(f':{name}' for name in names)})",
                rows,
            )


def fork(run: RunTx, parent: Row, cut: int) -> None:
    """Give `run` its parent's start, and what was settled in the parent before event number `cut`."""
    tx, thread, own = run.tx, {"thread_id": run["thread_id"]}, {"run_id": run.id}
    tables = snapshot(tx, parent)
    calls = tx.all("SELECT * FROM calls WHERE run_id = :id AND seq < :cut", id=parent["id"], cut=cut)
    settled = [dict(row) for row in calls if row["state"] not in OPEN]  # type: ignore[call-overload]
    decided = [
        row | own | {"id": request_id(run.id, row["key"], row["kind"], row["attempt"])}
        for row in tables["requests"]
        if row["seq"] < cut and row["state"] != "open" and row["about"] not in ("call", "limit", "step")
    ]
    insert(
        tx,
        {table: [row | thread for row in tables[table]] for table in ("blobs", "checkpoints", "checkpoint_writes")}
        | {
            "run_values": [
                row | own
                for row in tables["run_values"]
                if (row["seq"] < cut or row["name"].startswith(f":{VERSION_OF}")) and row["name"] not in _OWN_VALUES
            ],
            "calls": [row | own | thread for row in settled],
            "replies": [row | own for row in tables["replies"] if row["seq"] < cut],
            "requests": decided,
        },
    )
    said = tx.all(
        "SELECT events.message FROM runs JOIN events ON events.run_id = runs.id WHERE runs.thread_id = :thread "
        "AND (runs.position < :position OR (runs.id = :id AND events.type = 'history')) "
        "AND events.message IS NOT NULL AND events.worker IS NULL ORDER BY runs.position, events.seq",
        thread=parent["thread_id"],
        position=parent["position"],
        id=parent["id"],
    )
    for row in said:
        run.emit("history", None, row["message"])


def _inheritable(request: dict[str, Any]) -> dict[str, Any]:
    """A tool's question has its call's key, which is the same in every copy."""
    is_a_nodes = request["about"] == "interrupt" and not (request["kind"] == "question" and request["tool"])
    return request | {"key": f"{INHERITED}{request['seq']}"} if is_a_nodes else request
