"""The record of steps: tool calls, model calls, questions, nested graphs and values that are worked out once.

A step has one entry for each try. An entry is open until it is settled, and after that its input, state and output
never change: a retry, an edit, a late result and an undo each add an entry. Code that comes to the step again gets
its current entry. A tool's entry goes through these states:

held ──approved──► started ──► done | failed
  └─► rejected      ▲   └────► unknown ──► done | abandoned
      expired       └─ ready ◄────┘        ("ready": cleared for one more attempt)
      edited
"""

import json
from collections.abc import Collection, Iterable
from typing import Any, Literal, NamedTuple

from waypost import payloads
from waypost.plain import as_text, digest, dumps, loads
from waypost.storage import long_results
from waypost.storage.database import Row, Tx, assignments
from waypost.storage.runs import RunTx, searchable

Kind = Literal["tool", "task", "model", "value", "question", "wait", "child", "graph", "subtask", "saga", "map"]
"""A "task" is given to a team's worker, a "child" is run with `invoke`, and a "subtask" is LangGraph's `@task`."""

UNSETTLED = ("started", "unknown")
OPEN = ("held", "ready", *UNSETTLED)


class Identity(NamedTuple):
    """Which step this is. `key` is given once; `parent` is the key of the step that it runs inside.

    A step of a user's own code is found again in its `place`, by `kind`, `name` and `digest`, which is that of
    its input. `clock` holds the times in that input, and `strand` names the coroutine or thread that made it, unless
    that is the code's own. An agent's own steps have fixed keys, and no place. `signature` tells apart steps whose
    inputs are equal.
    """

    key: str
    kind: Kind
    name: str
    worker: str | None = None
    parent: str | None = None
    place: str | None = None
    digest: str | None = None
    clock: str | None = None
    strand: str | None = None
    signature: str | None = None


class Entry(NamedTuple):
    """One try at a step. `input` and `output` are JSON."""

    run_id: str
    thread_id: str
    key: str
    kind: Kind
    name: str
    worker: str | None
    parent: str | None
    place: str | None
    digest: str | None
    clock: str | None
    state: str
    seq: int
    started_at: float
    number: int = 0
    input: str | None = None
    output: str | None = None
    note: str | None = None
    settled_seq: int | None = None
    seconds: float | None = None
    is_current: int = 1
    is_owed: int = 0
    """It is a write, or holds one, so code that runs again must come to it before it begins another."""
    may_retry: int = 0
    """It failed the run, or a retry policy asked for it, so code that comes to it tries again."""
    is_retired: int = 0
    """It belongs to a saga that was undone and begun again."""
    detail: str | None = None
    """JSON that only its kind reads, such as a worker's history."""
    effect: str | None = None
    action: str | None = None
    """Names what a tool call does: two calls that do the same have the same."""
    signature: str | None = None
    owner: str | None = None
    attempt: int = 0
    tries: int = 0
    has_ended: int = 0
    """Proof that the latest attempt is no longer running."""
    strand: str | None = None

    @property
    def args(self) -> Any:
        return loads(self.input)

    @property
    def result(self) -> Any:
        return loads(self.output)

    @property
    def details(self) -> dict[str, Any]:
        return loads(self.detail) or {}

    @property
    def is_open(self) -> bool:
        return self.settled_seq is None

    @property
    def has_broken(self) -> bool:
        """A LangChain write raised. Its graph got that as a failure, though the write may have happened."""
        return self.state == "failed" and self.details.get("broke_in") is not None

    @property
    def is_only_in_state(self) -> bool:
        """A library's tool changed only the graph's state, so a branch from before it has nothing to repeat."""
        return bool(self.details.get("is_only_in_state"))

    @property
    def named(self) -> payloads.CallRef:
        """How an event refers to this entry."""
        named: payloads.CallRef = {"key": self.key, "tool": self.name}
        return {**named, "entry": self.number} if self.number else named


COLUMNS = Entry._fields
_LONG_OUTPUT = "SELECT data FROM blobs WHERE blobs.thread_id = steps.thread_id AND ref = steps.output_ref"
SELECT = f"SELECT {', '.join(COLUMNS)}, ({_LONG_OUTPUT}) AS long_output, output_ref FROM steps"
_INSERT = f"INSERT INTO steps ({', '.join(COLUMNS)}) VALUES ({', '.join(f':{name}' for name in COLUMNS)})"
_NEWEST = "NOT EXISTS (SELECT 1 FROM steps AS s WHERE s.run_id = steps.run_id AND s.key = steps.key "
_NEWEST += "AND s.number > steps.number)"


def as_entry(row: Row) -> Entry:
    entry = Entry._make(map(row.__getitem__, COLUMNS))
    if row["output_ref"] is None:
        return entry
    text = long_results.text_of(row["long_output"])
    return entry._replace(output=text if entry.output is None else dumps(text))


def _select(tx: Tx, where: str, /, **params: Any) -> list[Entry]:
    return [as_entry(row) for row in tx.all(f"{SELECT} WHERE {where}", **params)]


# Reading


def find(tx: Tx, run_id: str, key: str) -> Entry | None:
    """A step's current entry."""
    found = _select(tx, "run_id = :id AND key = :key AND is_current = 1", id=run_id, key=key)
    return found[0] if found else None


def get(run: RunTx, key: str) -> Entry:
    """A step that this run has entered."""
    entry = find(run.tx, run.id, key)
    assert entry is not None, key
    return entry


def at_places(tx: Tx, run_id: str, places: list[str]) -> list[Entry]:
    """The steps that the code at these places has made, oldest first."""
    where = "run_id = :id AND place IS NOT NULL AND place IN :places AND is_current = 1 ORDER BY started_at, seq"
    return _select(tx, where, id=run_id, places=places)


def to_retry(tx: Tx, run_id: str, step: Identity) -> list[Entry]:
    """The failed steps of this one's name and place that ended their code."""
    where = "run_id = :id AND place IS NOT NULL AND place = :place AND name = :name"
    return _select(tx, f"{where} AND is_current = 1 AND may_retry = 1", id=run_id, place=step.place, name=step.name)


def still_open(tx: Tx, run_id: str, kind: Kind = "tool") -> list[Entry]:
    return _select(tx, "run_id = :id AND settled_seq IS NULL AND kind = :kind ORDER BY seq", id=run_id, kind=kind)


def open_call_of_each_tool(tx: Tx, run_id: str) -> list[Entry]:
    """One open call for each tool that has any, since a wide fan-out has thousands that are alike."""
    is_open = "run_id = :id AND settled_seq IS NULL AND kind = 'tool'"
    keys = f"SELECT MIN(key) AS key FROM steps WHERE {is_open} GROUP BY worker, name, signature, parent IS NULL"
    found = entries(tx, run_id, chosen) if (chosen := [row["key"] for row in tx.all(keys, id=run_id)]) else []
    return [each for each in found if each.is_open]


def newest(tx: Tx, run_id: str, kinds: Collection[Kind]) -> list[Entry]:
    """Each step's last entry, which is the last that is known of it, in the order that the steps began."""
    first = "(SELECT MIN(seq) FROM steps AS s WHERE s.run_id = steps.run_id AND s.key = steps.key)"
    return _select(tx, f"run_id = :id AND kind IN :kinds AND {_NEWEST} ORDER BY {first}", id=run_id, kinds=list(kinds))


def entries(tx: Tx, run_id: str, keys: list[str] | None = None) -> list[Entry]:
    """Every entry of these steps, or of all, each step's in order."""
    some = "" if keys is None else "AND key IN :keys"
    return _select(tx, f"run_id = :id {some} ORDER BY key, number", id=run_id, keys=keys)


def values(tx: Tx, run_id: str, name: str) -> list[Entry]:
    where = "run_id = :id AND kind = 'value' AND name = :name AND is_current = 1 ORDER BY seq"
    return _select(tx, where, id=run_id, name=name)


def inside(tx: Tx, run_id: str, keys: Iterable[str]) -> set[str]:
    """These keys, and those of the steps that ran inside them at any depth."""
    found, level = set(keys), list(keys)
    while level:
        sql = "SELECT key FROM steps WHERE run_id = :id AND parent IS NOT NULL AND parent IN :keys"
        level = list({row["key"] for row in tx.all(sql, id=run_id, keys=level)} - found)
        found.update(level)
    return found


def has_run_graph(tx: Tx, call: Entry) -> bool:
    """Whether a call's function has invoked a graph. The steps of that say what the call did."""
    return any(entry.kind in ("graph", "child") for entry in at_places(tx, call.run_id, [call.key]))


def is_in_doubt(tx: Tx, call: Entry) -> bool:
    """Whether nobody knows what a write did."""
    return call.state in (*UNSETTLED, "abandoned") and not has_run_graph(tx, call)


def writes_by(tx: Tx, run_id: str, tool: str) -> list[Entry]:
    """The last entry of each of a run's writes with this tool, oldest first."""
    where = f"run_id = :id AND kind = 'tool' AND name = :name AND effect <> 'read' AND {_NEWEST} ORDER BY seq"
    return _select(tx, where, id=run_id, name=searchable(tool))


def ancestors(run: RunTx | Row) -> dict[str, str]:
    """The runs that this one is a fork of, with their threads."""
    return json.loads(run["fork"])["ancestors"] if run["fork"] else {}


def twins(run: RunTx, actions: Collection[str]) -> list[Entry]:
    """The calls that did one of these, or were proposed as one, on this thread and on those that it branched from."""
    same = "SELECT run_id, key FROM steps WHERE thread_id = :thread AND action IS NOT NULL AND action = :action"
    found = {
        (row["run_id"], row["key"])
        for thread in _threads_of(run)
        for action in actions
        for row in run.tx.all(same, thread=thread, action=action)
    }
    return [entries(run.tx, run_id, [key])[-1] for run_id, key in sorted(found)]


def actions_with_input(run: RunTx, name: str, args: Any) -> set[str]:
    """The actions of the calls on those threads that were given these arguments, with their keys in any order."""
    alike = (
        "SELECT action, input FROM steps WHERE thread_id = :thread AND action IS NOT NULL "
        "AND name = :name AND LENGTH(input) = LENGTH(:input)"
    )
    text, wanted = dumps(args), digest(args)
    rows = (row for thread in _threads_of(run) for row in run.tx.all(alike, thread=thread, name=name, input=text))
    return {row["action"] for row in rows if digest(loads(row["input"])) == wanted}


def _threads_of(run: RunTx) -> set[str]:
    return {run["thread_id"], *ancestors(run).values()}


def success_rates(tx: Tx) -> dict[str, float]:
    """Each tool's share of successful calls in the latest runs, smoothed so that one call decides little."""
    rows = tx.all(
        "SELECT name, COUNT(*) AS calls, SUM(CASE WHEN state = 'done' THEN 1 ELSE 0 END) AS done FROM steps "
        "WHERE run_id IN (SELECT id FROM runs ORDER BY created_at DESC LIMIT 200) "
        "AND kind = 'tool' AND state IN ('done', 'failed', 'unknown') GROUP BY name"
    )
    return {row["name"]: (row["done"] + 2) / (row["calls"] + 2) for row in rows}


# Writing


def insert(tx: Tx, added: Iterable[Entry]) -> None:
    tx.many(_INSERT, [entry._asdict() for entry in added])


def enter(run: RunTx, step: Identity, state: str, **columns: Any) -> Entry:
    """Give a new step its first entry."""
    seq = columns.pop("seq", run["events"] + 1)
    entry = Entry(
        run.id, run["thread_id"], step.key, step.kind, searchable(step.name), step.worker, step.parent, step.place,
        step.digest, step.clock, state, seq, columns.pop("started_at", run.tx.now),
        settled_seq=None if state in OPEN else seq, strand=step.strand, signature=step.signature, **columns,
    )  # fmt: skip
    insert(run.tx, [entry])
    return entry


def begin(run: RunTx, step: Identity, **columns: Any) -> Entry:
    """The current entry of a step that is not a tool call. A new one begins if there is none, or it may be retried."""
    entry = find(run.tx, run.id, step.key)
    if entry is None:
        return enter(run, step, "started", **columns)
    return follow(run, entry, "started", **columns) if entry.may_retry else entry


def follow(run: RunTx, entry: Entry, state: str, *, is_current: bool = True, **columns: Any) -> Entry:
    """Add an entry after a settled one. One that is not current is news for people, which code never gets."""
    assert not entry.is_open, entry
    if is_current:
        _set(run, entry, is_current=0)
    seq, number = run["events"] + 1, entries(run.tx, run.id, [entry.key])[-1].number + 1
    fresh: dict[str, Any] = {"output": None, "note": None, "seconds": None, "may_retry": 0, "has_ended": 0}
    fresh |= {"number": number, "seq": seq, "settled_seq": None if state in OPEN else seq, "state": state}
    added = entry._replace(**(fresh | columns), is_current=int(is_current))
    insert(run.tx, [added])
    return added


def update(run: RunTx, entry: Entry, **columns: Any) -> Entry:
    """Move an open entry on."""
    assert entry.is_open, entry
    return _set(run, entry, **columns)


def settle(run: RunTx, entry: Entry, state: str, result: Any = None, **columns: Any) -> Entry:
    """A tool's long result goes to a blob, as its message will say it. The row then only shows whether it is text."""
    assert entry.is_open, entry
    columns |= {"state": state, "settled_seq": run["events"] + 1, "output": dumps(result)}
    stored = columns
    if entry.kind == "tool" and len(columns["output"]) >= long_results.LONG_TEXT:
        ref = long_results.write(run.tx, entry.thread_id, as_text(result))
        stored = columns | {"output": '""' if isinstance(result, str) else None, "output_ref": ref}
    _write(run, entry, stored)
    return entry._replace(**columns)


def keep(run: RunTx, step: Identity, value: Any) -> None:
    """Record a value. If it has one already, this one takes its place for code that reads it."""
    if entry := find(run.tx, run.id, step.key):
        follow(run, entry, "done", output=dumps(value))
    else:
        enter(run, step, "done", output=dumps(value), seq=run["events"])


def flag(run: RunTx, keys: Iterable[str], column: Literal["is_owed", "is_retired"], value: bool) -> None:
    sql = f"UPDATE steps SET {column} = :value WHERE run_id = :id AND key IN :keys AND {column} <> :value"
    run.tx.run(sql, id=run.id, keys=list(keys), value=int(value))


def adopt(run: RunTx, entry: Entry, place: str) -> None:
    """Give a step the place that release 0.1.0 did not record."""
    _set(run, entry, place=place)


def allow_retry(run: RunTx, keys: Iterable[str]) -> None:
    """Let code that comes to these failed steps try them again. A call whose approval expired is asked again."""
    sql = "UPDATE steps SET may_retry = 1 WHERE run_id = :id AND key IN :keys AND is_current = 1 AND state IN :states"
    run.tx.run(sql, id=run.id, keys=list(keys), states=["failed", "expired"])


def _set(run: RunTx, entry: Entry, **columns: Any) -> Entry:
    _write(run, entry, columns)
    return entry._replace(**columns)


def _write(run: RunTx, entry: Entry, columns: dict[str, Any]) -> None:
    sql = f"UPDATE steps SET {assignments(*columns)} WHERE run_id = :_run AND key = :_key AND number = :_number"
    run.tx.run(sql, _run=run.id, _key=entry.key, _number=entry.number, **columns)
