"""Changing a run. Every change locks the run's row first, so changes to one run take turns."""

import logging
from collections.abc import Callable, Collection
from itertools import pairwise
from typing import Any, TypeVar

from waypost import payloads
from waypost.errors import NotFound
from waypost.payloads import Emitted
from waypost.plain import dumps, loads, shorten
from waypost.plain import searchable as searchable
from waypost.storage import long_results
from waypost.storage.database import Database, Row, Tx, assignments

T = TypeVar("T")
P = TypeVar("P", bound=payloads.Payload)
Listener = Callable[["RunTx", list[Emitted]], None]

STEPS, SUBGRAPHS = "steps", "subgraphs"
"""Stream modes for LangGraph's clients: each checkpoint and task of the graph, and all that its subgraphs stream."""
UPDATE_EVENTS = (payloads.Updates.type, payloads.Stream.type)
"""The types of the events that can hold what a graph's node returned."""

logger = logging.getLogger("waypost")

_INSERT_EVENT = (
    "INSERT INTO events (run_id, seq, at, type, worker, message, data) "
    "VALUES (:run_id, :seq, :at, :type, :worker, :message, :data)"
)


def find_run(tx: Tx, run_id: str, lock: bool = False) -> Row:
    row = tx.one("SELECT * FROM runs WHERE id = :id" + (" FOR UPDATE" if lock else ""), id=searchable(run_id))
    if row is None:
        raise NotFound(f"There is no run {shorten(str(run_id), 60)!r}. `waypost runs` lists them.")
    return row


APP = "COALESCE(app, workflow)"
"""SQL for `app_of`."""


def app_of(run: Row) -> str:
    """The code that a runner needs for this run: its workflow, with a pinned version; for an item, its root's."""
    return str(run["app"] or run["workflow"])


def app_name(workflow: str, pinned_version: str | None) -> str:
    return workflow if pinned_version is None else f"{workflow}/{pinned_version}"


def working_values(tx: Tx, run_id: str) -> dict[str, bytes]:
    """All of a run's values but its output."""
    rows = tx.all("SELECT name, data FROM run_values WHERE run_id = :id AND name <> 'output'", id=run_id)
    return {row["name"]: bytes(row["data"]) for row in rows}


def was_cut_off(tx: Tx, run_id: str, since: int) -> bool:
    """Whether, from this event on, the run has had to go on from a kill or a failure, and not from a wait."""
    sql = "SELECT type FROM events WHERE run_id = :id AND seq >= :since AND type IN :types ORDER BY seq"
    moves = tx.all(sql, id=run_id, since=since, types=["running", "waiting", "sleeping", "paused"])
    return any(before["type"] == after["type"] == "running" for before, after in pairwise(moves))


def read_value(tx: Tx, run_id: str, name: str) -> bytes | None:
    row = tx.one("SELECT data FROM run_values WHERE run_id = :id AND name = :name", id=run_id, name=name)
    return bytes(row["data"]) if row else None


def stored_events(tx: Tx, run_id: str, kind: type[P]) -> dict[int, P]:
    """A run's events of one type, by number and in order, without what is filled in from other tables."""
    sql = "SELECT seq, data FROM events WHERE run_id = :id AND type = :type ORDER BY seq"
    return {row["seq"]: kind(**loads(row["data"])) for row in tx.all(sql, id=run_id, type=kind.type)}


def kept_modes(tx: Tx, run_id: str) -> list[str]:
    """The stream modes of its graph that a run keeps as events."""
    return list(loads(read_value(tx, run_id, "stream_mode")) or ())


class RunTx:
    """A transaction that holds one run. Indexing it reads the run's columns, changes included."""

    def __init__(self, tx: Tx, row: Row, held: "dict[str, RunTx] | None" = None) -> None:
        self.tx = tx
        self.id: str = row["id"]
        self.held = {} if held is None else held
        """Every run that the transaction holds, by id."""
        self.held[self.id] = self
        self.moved_from: str | None = None
        """The status that it had, if it has changed and nothing has followed from that yet."""
        self.owes_chores = False
        self.is_newly_due = False
        """Another run's change has made it due, so nobody else will see to it."""
        self.events: list[Emitted] = []
        self._row = row
        self._changes: dict[str, Any] = {}
        self._unwritten: dict[str, Any] = {}
        self._event_rows: list[dict[str, Any]] = []

    def __getitem__(self, column: str) -> Any:
        return self._changes[column] if column in self._changes else self._row[column]

    def other(self, run_id: str) -> "RunTx":
        """Another run, to change in the same transaction."""
        return self.held.get(run_id) or RunTx(self.tx, find_run(self.tx, run_id, lock=True), self.held)

    def set(self, **columns: Any) -> None:
        self._changes |= columns
        self._unwritten |= columns

    def emit(self, payload: payloads.Payload, worker: str | None = None, message: str | None = None) -> int:
        """Append an event, and return its number. `message` refers to a stored message."""
        seq: int = self["events"] + 1
        self.set(events=seq)
        data = vars(payload)
        if payload.private:
            payload = type(payload)(**{name: value for name, value in data.items() if name not in payload.private})
        self.events.append(Emitted(seq, self.tx.now, worker, payload))
        if payload.type in UPDATE_EVENTS:
            data = long_results.cut_from(self.tx, self["thread_id"], data)
        self._event_rows.append(
            {"run_id": self.id, "seq": seq, "at": self.tx.now, "type": payload.type, "worker": worker}
            | {"message": message, "data": dumps(data)}
        )
        return seq

    def move(self, to: payloads.Moved) -> None:
        """Change the status, with its event. Only a running run has an owner."""
        self.moved_from = self.moved_from or self["status"]
        self.set(status=to.type)
        if to.type != "running":
            self.set(owner=None, lease_until=None, pause=0)
        self.emit(to)

    def release(self) -> None:
        """Let a held run be claimed."""
        self.set(is_held=0)
        self.is_newly_due = True

    def put_value(self, name: str, data: bytes) -> None:
        self.tx.run(
            "INSERT INTO run_values (run_id, name, seq, data) VALUES (:id, :name, :seq, :data) "
            "ON CONFLICT (run_id, name) DO UPDATE SET data = excluded.data",
            id=self.id,
            name=name,
            seq=self["events"],
            data=data,
        )

    def keep_modes(self, modes: Collection[str]) -> None:
        if modes:
            self.put_value("stream_mode", dumps(sorted({*kept_modes(self.tx, self.id), *modes})).encode())

    def owe(self, kind: str, seq: int | None = None) -> None:
        """Note a chore that must follow an event: the latest, unless `seq` names another."""
        self.owes_chores = True
        self.tx.run(
            "INSERT INTO chores (run_id, kind, seq, due_at) VALUES (:id, :kind, :seq, :now)",
            id=self.id,
            kind=kind,
            seq=seq or self["events"],
            now=self.tx.now,
        )

    def finish(self) -> None:
        """Write the changes so far."""
        if self._event_rows:
            self.tx.many(_INSERT_EVENT, self._event_rows)
            self._event_rows = []
        if self._unwritten:
            sql = f"UPDATE runs SET {assignments(*self._unwritten)}, updated_at = :now WHERE id = :id"
            self.tx.run(sql, id=self.id, now=self.tx.now, **self._unwritten)
            self._unwritten = {}


class RunStore:
    """Commits changes to runs, then tells the listeners in this process."""

    def __init__(self, db: Database) -> None:
        self.db = db
        self.listeners: list[Listener] = []
        self.chores_on_event: dict[str, list[str]] = {}
        """The kinds of chore that are owed after each event of a type."""
        self.after_move: list[Callable[[RunTx, str], None]] = []
        """Called in the transaction with a run whose status has changed, and the status that it had."""

    def owe_after(self, event_types: Collection[str], kind: str) -> None:
        for type in event_types:
            self.chores_on_event[type] = list({*self.chores_on_event.get(type, ()), kind})

    async def change(
        self, run: str | Callable[[Tx], Row], work: Callable[[RunTx], T], point: str, *, is_firm: bool = False
    ) -> T:
        """Commit `work` on a run, given by its id or by a function that finds and locks its row."""

        def transact(tx: Tx) -> tuple[T, list[RunTx]]:
            first = RunTx(tx, find_run(tx, run, lock=True) if isinstance(run, str) else run(tx))
            result = work(first)
            self._finish(first.held)
            return result, list(first.held.values())

        result, changed = await self.db.write(transact, point, is_firm=is_firm)
        for held in changed:
            for listener in self.listeners if held.events or held.is_newly_due else ():
                try:
                    listener(held, held.events)
                except Exception:
                    logger.exception("A listener failed on run %s; the run goes on.", held.id)
        return result

    def _finish(self, held: dict[str, RunTx]) -> None:
        """One run's move can move others, such as the next on its thread."""
        while True:
            for run in held.values():
                run.finish()
            if not (moved := [(run, run.moved_from) for run in held.values() if run.moved_from]):
                break
            for run, before in moved:
                run.moved_from = None
                for follow in self.after_move:
                    follow(run, before)
                run.finish()
        for run in held.values() if self.chores_on_event else ():
            for event in run.events:
                for kind in self.chores_on_event.get(event.payload.type, ()):
                    run.owe(kind, event.seq)
