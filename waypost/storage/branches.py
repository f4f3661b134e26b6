"""A thread's branches. A run usually goes on from the one before it, and an edit goes on from an earlier one.

The runs in between stay on the record. They are left out of the conversation, and their writes are not repeated.

A branch or a fork has JSON in `runs.fork`, with these keys:

    ancestors   the runs whose writes it must not repeat unasked, each with its thread
    after       the position of the run that it goes on from
    left_out    what its conversation no longer shows; see `unseen_writes`
    says        by turn, what the user says in a fork
    passes_on   it only changed the state, so the thread's next run inherits the rest
"""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from waypost import payloads
from waypost.plain import dumps, loads
from waypost.records import Request
from waypost.storage import requests, unseen_writes
from waypost.storage.database import Row, Tx
from waypost.storage.runs import RunTx

START_VALUE = "start"
"""Names the run value that holds a `Start`."""
CONFIG_VALUE = "config"
"""Names the run value that holds what its client put in the graph's config, besides `configurable`."""
EMPTY = ""
"""In place of a checkpoint's id: the thread as it was before its first run."""


@dataclass(frozen=True)
class Start:
    """How a client's run begins, where that is not simply with its input, from the thread's newest state.

    kind: what its input is. An "update" changes the state and runs no node. With "go_on" it is a change to make
        first, or None, and then the nodes run that are due, or those in `goto`.
    checkpoint: the one to begin from. `after` is the position of the run that made it, and `is_midway` says that
        this run went on from there.
    keeps_history: no message of its input may take the place of an earlier one.
    """

    kind: Literal["input", "update", "go_on"] = "input"
    checkpoint: str | None = None
    after: int = 0
    is_midway: bool = False
    as_node: str | None = None
    goto: Any = None
    passes_breakpoint: bool = False
    break_before: list[str] | str = field(default_factory=list)
    break_after: list[str] | str = field(default_factory=list)
    keeps_history: bool = False

    def stored(self) -> bytes:
        return dumps(asdict(self)).encode()

    @classmethod
    def of(cls, stored: bytes | None) -> "Start":
        return cls(**loads(stored) or {})


def mark(run: RunTx, start: Start) -> None:
    """Make a new run a fork of the runs that it goes back over.

    An update can make a node due again, whose finished calls are in the runs before it.
    """
    run.put_value(START_VALUE, start.stored())
    if start.checkpoint is None and start.kind != "update":
        return
    origin: dict[str, Any] = {"says": {}}
    if start.kind == "update" and (start.checkpoint is not None or run["fork"]):
        origin["passes_on"] = True
    if start.checkpoint is not None:
        earlier = ancestors(run.tx, run["thread_id"], start.after + (not start.is_midway), run["position"] - 1)
        left_out = unseen_writes.going_back(run.tx, run["thread_id"], start.checkpoint, list(earlier))
        origin["after"] = start.after
    else:
        earlier = ancestors(run.tx, run["thread_id"], 0, run["position"] - 1)
        left_out = unseen_writes.left_out_by(run)
    run.set(fork=dumps(origin | {"ancestors": earlier, "left_out": left_out}))


def inherited(last: Row | None) -> dict[str, str]:
    """The columns for the run after `last`. An update that went back ran no node, so that run is the real fork."""
    origin = loads(last["fork"]) if last and last["fork"] else {}
    passed = {name: origin[name] for name in ("ancestors", "left_out", "says") if name in origin}
    return {"fork": dumps(passed)} if origin.get("passes_on") else {}


def ancestors(tx: Tx, thread_id: str, first: int, last: int) -> dict[str, str]:
    """The runs at these positions and those that they are forks of, each with its thread."""
    sql = "SELECT id, fork FROM runs WHERE thread_id = :thread AND position BETWEEN :first AND :last"
    found: dict[str, str] = {}
    for row in tx.all(sql, thread=thread_id, first=first, last=last):
        found |= (loads(row["fork"]) or {}).get("ancestors", {}) | {row["id"]: thread_id}
    return found


def is_only_its_users(run: RunTx) -> bool:
    """Whether the run's user began every run of its thread through a client, and nobody else decided or signalled."""
    tx, ids = run.tx, list(ancestors(run.tx, run["thread_id"], 0, run["position"]))
    sql = "SELECT COUNT(*) AS n FROM run_values WHERE run_id IN :ids AND name = :name"
    if run["parent"] or not run["user_id"] or tx.all(sql, ids=ids, name=CONFIG_VALUE)[0]["n"] < len(ids):
        return False
    starters = tx.all("SELECT data FROM events WHERE run_id IN :ids AND seq = 1", ids=ids)
    people = {payloads.Created(**loads(row["data"])).by or run["user_id"] for row in starters}
    runs = "SELECT id FROM runs WHERE id IN :ids UNION SELECT runs.id FROM runs JOIN found ON runs.root = found.id"
    sql = f"WITH RECURSIVE found AS ({runs}) {requests.SELECT} WHERE run_id IN (SELECT id FROM found) AND state IN :yes"
    for each in map(requests.as_request, tx.all(sql, ids=ids, yes=(*requests.APPROVED, "answered", "signalled"))):
        people |= {each.decided_by, *(vote.by for vote in each.votes)}
    return people == {run["user_id"]}


def follows(tx: Tx, thread_id: str) -> dict[int, int]:
    """Maps each branch's position to that of the run it goes on from. One cancelled before it began is left out."""
    rows = tx.all(
        "SELECT position, fork FROM runs WHERE thread_id = :thread AND fork IS NOT NULL AND (status <> 'cancelled' "
        "OR EXISTS (SELECT 1 FROM checkpoints WHERE thread_id = :thread AND ns = '' AND run_id = runs.id))",
        thread=thread_id,
    )
    return {row["position"]: origin["after"] for row in rows if "after" in (origin := loads(row["fork"]))}


def left_out(tx: Tx, run: Row) -> list[int]:
    """The positions before a run that are on other branches. It holds 0 too, so that it is never empty."""
    skipped, position = [0], run["position"]
    for branch, after in sorted(follows(tx, run["thread_id"]).items(), reverse=True) if position > 1 else ():
        if branch <= position:
            skipped += range(after + 1, branch)
            position = after
    return skipped


def requests_at(tx: Tx, thread_id: str, checkpoint_id: str) -> list[Request]:
    """All the requests of the run that made this checkpoint."""
    made = "SELECT run_id FROM checkpoints WHERE thread_id = :thread AND ns = '' AND id = :id"
    rows = tx.all(f"{requests.SELECT} WHERE run_id IN ({made})", thread=thread_id, id=checkpoint_id)
    return [requests.as_request(row) for row in rows]
