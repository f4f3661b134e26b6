"""Changing a run. Every change locks the run's row first, so changes to one run take turns."""

import logging
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from waypost.errors import NotFound
from waypost.plain import dumps, loads, shorten, storable
from waypost.records import ENDED, Event, moment
from waypost.storage.database import Database, Row, Tx

T = TypeVar("T")
Listener = Callable[[Row, list[Event]], None]

logger = logging.getLogger("waypost")

_INSERT_EVENT = (
    "INSERT INTO events (run_id, seq, at, type, worker, message, data) "
    "VALUES (:run_id, :seq, :at, :type, :worker, :message, :data)"
)


def searchable(text: object) -> str:
    """An id as typed, made safe to look up."""
    return storable(str(text)).replace("\0", "?")


def find_run(tx: Tx, run_id: str, lock: bool = False) -> Row:
    row = tx.one("SELECT * FROM runs WHERE id = :id" + (" FOR UPDATE" if lock else ""), id=searchable(run_id))
    if row is None:
        raise NotFound(f"There is no run {shorten(str(run_id), 60)!r}. `waypost runs` lists them.")
    return row


def read_value(tx: Tx, run_id: str, name: str) -> bytes | None:
    row = tx.one("SELECT data FROM run_values WHERE run_id = :id AND name = :name", id=run_id, name=name)
    return bytes(row["data"]) if row else None


def read_values(tx: Tx, run_id: str, like: str) -> dict[str, bytes]:
    """Those whose names fit an SQL pattern, oldest first."""
    sql = "SELECT name, data FROM run_values WHERE run_id = :id AND name LIKE :like ORDER BY seq"
    return {row["name"]: bytes(row["data"]) for row in tx.all(sql, id=run_id, like=like)}


def kept_modes(tx: Tx, run_id: str) -> list[str]:
    """The stream modes of its graph that a run keeps as events."""
    return list(loads(read_value(tx, run_id, "stream_mode")) or ())


class RunTx:
    """A transaction that holds one run. Indexing it reads the run's columns, changes included."""

    def __init__(self, tx: Tx, row: Row) -> None:
        self.tx = tx
        self.id: str = row["id"]
        self.events: list[Event] = []
        self._row = row
        self._changes: dict[str, Any] = {}
        self._event_rows: list[dict[str, Any]] = []

    def __getitem__(self, column: str) -> Any:
        return self._changes[column] if column in self._changes else self._row[column]

    def set(self, **columns: Any) -> None:
        self._changes.update(columns)

    def emit(self, type: str, worker: str | None = None, message: str | None = None, /, **data: Any) -> int:
        """Append an event, and return its number. `message` refers to a stored message."""
        seq: int = self["events"] + 1
        self.set(events=seq)
        self.events.append(Event(self.id, seq, moment(self.tx.now), type, worker, data))
        self._event_rows.append(
            {"run_id": self.id, "seq": seq, "at": self.tx.now, "type": type, "worker": worker}
            | {"message": message, "data": dumps(data)}
        )
        return seq

    def move(self, status: str, **data: Any) -> None:
        """Change the status, with an event of that name. Only a running run has an owner."""
        self.set(status=status)
        if status != "running":
            self.set(owner=None, lease_until=None, pause=0)
        self.emit(status, **data)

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

    def owe(self, kind: str) -> None:
        """Note a chore that must follow the latest event."""
        self.tx.run(
            "INSERT INTO chores (run_id, kind, seq, due_at) VALUES (:id, :kind, :seq, :now)",
            id=self.id,
            kind=kind,
            seq=self["events"],
            now=self.tx.now,
        )

    def finish(self) -> None:
        if self._event_rows:
            self.tx.many(_INSERT_EVENT, self._event_rows)
        if self._changes:
            columns = ", ".join(f"{name} = :{name}" for name in self._changes)
            sql = f"UPDATE runs SET {columns}, updated_at = :now WHERE id = :id"
            self.tx.run(sql, id=self.id, now=self.tx.now, **self._changes)


class RunStore:
    """Commits changes to runs, then tells the listeners in this process."""

    def __init__(self, db: Database) -> None:
        self.db = db
        self.listeners: list[Listener] = []
        self.chores_on_stop: list[str] = []
        """The kinds of chore that are owed whenever a run begins to wait, or ends."""

    async def change(self, run: str | Callable[[Tx], Row], work: Callable[[RunTx], T], point: str) -> T:
        """Commit `work` on a run, given by its id or by a function that finds and locks its row."""

        def transact(tx: Tx) -> tuple[T, RunTx]:
            held = RunTx(tx, find_run(tx, run, lock=True) if isinstance(run, str) else run(tx))
            before = held["status"]
            result = work(held)
            if held["status"] != before and held["status"] in ("waiting", *ENDED):
                for kind in self.chores_on_stop:
                    held.owe(kind)
            held.finish()
            return result, held

        result, held = await self.db.write(transact, point)
        for listener in self.listeners if held.events else ():
            try:
                listener(held, held.events)
            except Exception:
                logger.exception("A listener failed on run %s; the run goes on.", held.id)
        return result
