"""The server's pages and counts. Each reads an index, and only as much of it as it shows."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time

from waypost.records import Request
from waypost.storage import requests
from waypost.storage.database import Tx
from waypost.storage.runs import searchable

_OPEN = "state = 'open' AND (expires_at IS NULL OR expires_at > :now)"


@dataclass(frozen=True)
class Day:
    """A day in UTC: the runs started on it, and the US dollars spent on models."""

    day: date
    runs: int
    cost: float


def _of(user: str | None) -> str:
    return "" if user is None else "AND user_id = :user"


def inbox(tx: Tx, user: str | None, after: str | None, limit: int) -> list[Request]:
    """Open requests, oldest first, from behind the request `after`."""
    last = tx.one("SELECT * FROM requests WHERE id = :id", id=searchable(after)) if after else None
    later = "AND created_at >= :time AND (created_at, run_id, seq) > (:time, :run, :seq)" if last else ""
    rows = tx.all(
        f"{requests.SELECT} WHERE {_OPEN} {_of(user)} {later} ORDER BY created_at, run_id, seq LIMIT :limit",
        now=tx.now,
        user=searchable(user),
        limit=limit,
        **({"time": last["created_at"], "run": last["run_id"], "seq": last["seq"]} if last else {}),
    )
    return [requests.as_request(row) for row in rows]


def some_requests(tx: Tx, user: str | None, ids: list[str]) -> list[Request]:
    rows = tx.all(
        f"{requests.SELECT} WHERE id IN :ids {_of(user)}",
        ids=[searchable(each) for each in ids],
        user=searchable(user),
    )
    return [requests.as_request(row) for row in rows]


def titles(tx: Tx, run_ids: list[str]) -> dict[str, str]:
    return {row["id"]: row["title"] for row in tx.all("SELECT id, title FROM runs WHERE id IN :ids", ids=run_ids)}


def has_asked(tx: Tx, run_id: str) -> bool:
    return tx.one("SELECT 1 FROM requests WHERE run_id = :id LIMIT 1", id=run_id) is not None


def _count(tx: Tx, source: str, most: int, user: str | None) -> int:
    sql = f"SELECT COUNT(*) AS n FROM (SELECT 1 FROM {source} {_of(user)} LIMIT :most) AS found"
    return int(tx.all(sql, most=most, user=searchable(user), now=tx.now)[0]["n"])


def count_open(tx: Tx, user: str | None, most: int) -> int:
    return _count(tx, f"requests WHERE {_OPEN}", most, user)


def count_queued(tx: Tx, user: str | None, most: int) -> int:
    return _count(tx, "runs WHERE status = 'queued'", most, user)


def open_by_kind(tx: Tx) -> dict[str, int]:
    rows = tx.all(f"SELECT kind, COUNT(*) AS n FROM requests WHERE {_OPEN} GROUP BY kind", now=tx.now)
    return {row["kind"]: row["n"] for row in rows}


def day(tx: Tx, user: str | None, which: date) -> Day:
    start, who = datetime.combine(which, time(), UTC).timestamp(), searchable(user)
    sql = f"SELECT COUNT(*) AS n FROM runs WHERE created_at >= :start AND created_at < :stop {_of(user)}"
    runs = tx.all(sql, start=start, stop=start + 86400, user=who)[0]["n"]
    sql = f"SELECT SUM(cost) AS cost FROM spending WHERE day = :day {_of(user)}"
    return Day(which, runs, tx.all(sql, day=which.isoformat(), user=who)[0]["cost"] or 0.0)
