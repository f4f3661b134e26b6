"""Pages and counts of requests and runs, for the server. Each uses an index, and reads only the rows that it shows.

A search for words is the exception.
"""

import re
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time
from typing import Any, Literal

from waypost.approvals import USER
from waypost.records import Request, Usage, moment
from waypost.storage import items, requests, steps
from waypost.storage.database import Row, Tx
from waypost.storage.runs import find_run, searchable

Order = Literal["oldest", "newest", "expiring"]

MAX_WORDS = 10
FEW = 300
"""Up to this many of a person's requests are looked up by id. With more, a scan of everyone's soon fills a page."""
_EXACT = ("workflow", "tool", "status", "root")
_OPEN = "state = 'open' AND (expires_at IS NULL OR expires_at > :now)"
_SETTLED = f"state <> 'open' AND {requests.OF_PEOPLE}"
_DEADLINE = "COALESCE(expires_at, 1e18)"
_WORDS_OF_A_RUN = "LOWER(id || ' ' || user_id || ' ' || title || ' ' || COALESCE(error, ''))"
"""Must equal the expression of the index `runs_by_words`, or SQLite will not use that."""
_SEAT = "EXISTS (SELECT 1 FROM seats WHERE request_id = requests.id AND"
_HAS_OPEN_SEAT = (
    f"{_SEAT} seats.kind <> 'voter' AND opens_at <= :now AND CASE WHEN requests.user_id = :name "
    f"THEN seats.kind = 'group' AND name = '{USER}' ELSE name <> '{USER}' AND name IN :groups END) "
    f"AND NOT {_SEAT} seats.kind = 'voter' AND name = :name)"
)
_IS_NOT_OWN_APPROVAL = "(user_id <> :name OR kind = 'question' AND (about = 'question' OR workflow IN :asking))"
_WAS_NAMED = f"user_id = :name OR {_SEAT} name IN :groups)"


@dataclass(frozen=True)
class Search:
    """Which requests or runs a page holds. An empty field means any, and each word of `text` must be found.

    `settled` requests come in the order in which they were settled.
    A search `to_decide` leaves out a person's own requests that wait for an approver.
    A page that goes `backwards` ends before the row that it is given, rather than beginning after it.
    """

    text: str = ""
    workflow: str = ""
    tool: str = ""
    status: str = ""
    root: str = ""
    settled: bool = False
    to_decide: bool = False
    order: Order = "oldest"
    backwards: bool = False


EVERYTHING = Search()


@dataclass(frozen=True)
class Decider:
    """A person whose lists leave out the requests that are for other groups."""

    name: str
    groups: tuple[str, ...]
    user_interrupts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Listed:
    """A run as a list shows it. It `is_pausing` from when a pause is asked for until it stops."""

    id: str
    workflow: str
    user: str | None
    title: str
    status: str
    is_pausing: bool
    error: str | None
    usage: Usage
    created_at: datetime
    updated_at: datetime


@dataclass(frozen=True)
class Day:
    """A day in UTC: the runs started on it, and the US dollars spent on models."""

    day: date
    runs: int
    cost: float


def _of(user: str | None) -> str:
    return "" if user is None else "AND user_id = :user"


def _for(tx: Tx, user: str | None, decider: Decider | None, search: Search) -> tuple[str, dict[str, Any]]:
    """The condition for a person's open or settled requests, and its parameters."""
    state = _SETTLED if search.settled else _OPEN
    if decider is None:
        return state, {}
    unseated = f"has_seats = 0 AND {_IS_NOT_OWN_APPROVAL}" if search.to_decide else "has_seats = 0"
    theirs = f"{state} AND ({unseated} OR {_WAS_NAMED if search.settled else _HAS_OPEN_SEAT})"
    params: dict[str, Any] = {"name": decider.name, "groups": decider.groups, "asking": decider.user_interrupts}
    if user is not None:
        return theirs, params
    sources = (
        "request_id AS id FROM seats WHERE name IN :groups AND kind IN :kinds ORDER BY name",
        f"id FROM requests WHERE {state} AND has_seats = 0 ORDER BY has_seats, id",
        f"id FROM requests WHERE {state} AND user_id IN :names ORDER BY user_id",
    )
    # Each is in the order of its index, or PostgreSQL would read the table in the hope of an early end.
    candidates = tx.all(
        " UNION ALL ".join(f"SELECT id FROM (SELECT {each} LIMIT {FEW + 1}) AS found" for each in sources),
        names=[decider.name],
        kinds=["named"] if search.settled else ["group", "stand_in"],
        now=tx.now,
        **params,
    )
    if len(candidates) > FEW:
        return theirs, params
    # IS TRUE keeps the database from reading an index of everyone's requests instead.
    return f"id IN :ids AND ({theirs}) IS TRUE", params | {"ids": [row["id"] for row in candidates]}


def _filters(user: str | None, search: Search, holds_word: str) -> tuple[str, dict[str, Any]]:
    """SQL that begins with AND, and its parameters. `holds_word` is a LIKE with a place for one word's pattern."""
    params = {name: searchable(value) for name in _EXACT if (value := getattr(search, name))}
    clauses = [_of(user), *(f"AND {name} = :{name}" for name in params)]
    for number, word in enumerate(searchable(search.text).split()[:MAX_WORDS]):
        clauses.append(f"AND {holds_word.format(f':word{number}')} ESCAPE '!'")
        params[f"word{number}"] = f"%{re.sub('[!%_]', lambda found: f'!{found[0]}', word[:200])}%"
    return " ".join(clauses), params | {"user": searchable(user)}


def _page(
    tx: Tx, table: str, where: str, keys: tuple[str, ...], search: Search, start: str | None, **params: Any
) -> list[Row]:
    """The rows next to the row whose id is `start`. `keys` give the order, and the first of them has an index."""
    sign, direction = ("<", " DESC") if (search.order == "newest") != search.backwards else (">", "")
    named = ", ".join(f"{key} AS key{number}" for number, key in enumerate(keys))
    row = tx.one(f"SELECT {named} FROM {table} WHERE id = :id", id=searchable(start)) if start else None
    if row and row["key0"] is not None:
        marks = {f"key{number}": row[f"key{number}"] for number in range(len(keys))}
        where += f" AND {keys[0]} {sign}= :key0 AND ({', '.join(keys)}) {sign} (:{', :'.join(marks)})"
        params |= marks
    select = requests.SELECT if table == "requests" else f"SELECT * FROM {table}"
    order = ", ".join(key + direction for key in keys)
    rows = tx.all(f"{select} WHERE {where} ORDER BY {order} LIMIT :limit", now=tx.now, **params)
    return rows[::-1] if search.backwards else rows


def inbox(
    tx: Tx, user: str | None, after: str | None, limit: int, search: Search = EVERYTHING, decider: Decider | None = None
) -> list[Request]:
    """A page of requests, next to the request `after`. By default they are the open ones, oldest first."""
    filters, params = _filters(user, replace(search, text=requests.folded(search.text)), "words LIKE {}")
    keys: tuple[str, ...] = ("decided_at" if search.settled else "created_at", "run_id", "seq")
    if search.order == "expiring" and not search.settled:
        keys = (_DEADLINE, *keys)
    theirs, person = _for(tx, user, decider, search)
    rows = _page(tx, "requests", f"{theirs} {filters}", keys, search, after, limit=limit, **params, **person)
    return [requests.as_request(row) for row in rows]


def some_requests(tx: Tx, user: str | None, ids: list[str]) -> list[Request]:
    rows = tx.all(
        f"{requests.SELECT} WHERE id IN :ids AND {requests.OF_PEOPLE} {_of(user)}",
        ids=[searchable(each) for each in ids],
        user=searchable(user),
    )
    return [requests.as_request(row) for row in rows]


def requests_around(tx: Tx, run_id: str) -> list[Request]:
    """A run's requests, and the requests with seats of every run whose data it may show.

    Those are the earlier runs of its thread, the run that it undoes, those that it is a fork or a copy of, its items,
    and so on for each of them.
    """
    related, new = set[str](), {find_run(tx, run_id)["id"]}
    while new:
        rows = tx.all(
            "SELECT id, undoes, fork FROM runs JOIN "
            "(SELECT thread_id, MAX(position) AS last FROM runs WHERE id IN :ids GROUP BY thread_id) AS found "
            "ON runs.thread_id = found.thread_id AND position <= found.last",
            ids=list(new),
        )
        ids = [row["id"] for row in rows]
        related.update(new, ids)
        new = {row["id"] for row in tx.all("SELECT id FROM runs WHERE root IS NOT NULL AND root IN :ids", ids=ids)}
        new = new.union(*(filter(None, [row["undoes"], *steps.ancestors(row)]) for row in rows)) - related
    sql = f"{requests.SELECT} WHERE run_id IN :ids AND {requests.OF_PEOPLE} AND (has_seats = 1 OR run_id = :id)"
    return [requests.as_request(row) for row in tx.all(f"{sql} ORDER BY seq", ids=list(related), id=run_id)]


def _listed(row: Row) -> Listed:
    return Listed(
        id=row["id"],
        workflow=row["workflow"],
        user=row["user_id"] or None,
        title=row["title"],
        status=row["status"],
        is_pausing=bool(row["pause"]),
        error=row["error"],
        usage=items.total_usage(row),
        created_at=moment(row["created_at"]),
        updated_at=moment(row["updated_at"]),
    )


def runs(tx: Tx, user: str | None, after: str | None, limit: int, search: Search) -> list[Listed]:
    """A page of runs, next to the run `after`. The items of a `map` are listed only under their `root`."""
    # The database lowers both sides, since SQLite lowers only ASCII.
    filters, params = _filters(user, search, f"{_WORDS_OF_A_RUN} LIKE LOWER({{}})")
    which, keys = ("root IS NOT NULL", ("item", "id")) if search.root else ("root IS NULL", ("created_at", "id"))
    rows = _page(tx, "runs", f"{which} {filters}", keys, search, after, limit=limit, **params)
    return [_listed(row) for row in rows]


def some_runs(tx: Tx, ids: list[str]) -> dict[str, Listed]:
    return {row["id"]: _listed(row) for row in tx.all("SELECT * FROM runs WHERE id IN :ids", ids=ids)}


def turns(tx: Tx, run_id: str, limit: int, *, and_later: bool) -> list[Listed]:
    """The last runs of a run's thread, oldest first: up to that run, or with `and_later` up to the thread's end."""
    until = "" if and_later else "AND position <= (SELECT position FROM runs WHERE id = :id)"
    rows = tx.all(
        f"SELECT * FROM runs WHERE thread_id = (SELECT thread_id FROM runs WHERE id = :id) {until} "
        "ORDER BY position DESC LIMIT :limit",
        id=run_id,
        limit=limit,
    )
    return [_listed(row) for row in reversed(rows)]


def conversations(tx: Tx, user: str, after: str | None, limit: int, search: Search) -> list[Listed]:
    """A page of a user's threads, each as its latest run with the title of its first."""
    is_latest = (
        "NOT EXISTS (SELECT 1 FROM runs AS later WHERE later.thread_id = runs.thread_id "
        "AND later.position > runs.position)"
    )
    rows = _page(
        tx,
        "runs",
        f"user_id = :user AND root IS NULL AND undoes IS NULL AND {is_latest}",
        ("created_at", "id"),
        search,
        after,
        user=user,
        limit=limit,
    )
    sql = "SELECT thread_id, title FROM runs WHERE thread_id IN :ids AND position = 1"
    titles = {row["thread_id"]: row["title"] for row in tx.all(sql, ids=[row["thread_id"] for row in rows])}
    return [replace(_listed(row), title=titles.get(row["thread_id"], row["title"])) for row in rows]


def awaited_topics(tx: Tx, run_id: str) -> dict[str, str]:
    """The topics on which a run waits for a signal, by the id of each wait."""
    sql = "SELECT id, tool FROM requests WHERE run_id = :id AND state = 'armed' AND kind = 'signal' ORDER BY seq"
    return {row["id"]: row["tool"] for row in tx.all(sql, id=run_id)}


def _count(tx: Tx, source: str, most: int, user: str | None, **params: Any) -> int:
    sql = f"SELECT COUNT(*) AS n FROM (SELECT 1 FROM {source} {_of(user)} LIMIT :most) AS found"
    return int(tx.all(sql, most=most, user=searchable(user), now=tx.now, **params)[0]["n"])


def count_open(tx: Tx, user: str | None, most: int, decider: Decider | None = None) -> int:
    theirs, person = _for(tx, user, decider, Search(to_decide=True))
    return _count(tx, f"requests WHERE {theirs}", most, user, **person)


def count_queued(tx: Tx, user: str | None, most: int) -> int:
    return _count(tx, "runs WHERE status = 'queued' AND root IS NULL", most, user)


def open_by_kind(tx: Tx) -> dict[str, int]:
    rows = tx.all(f"SELECT kind, COUNT(*) AS n FROM requests WHERE {_OPEN} GROUP BY kind", now=tx.now)
    return {row["kind"]: row["n"] for row in rows}


def day(tx: Tx, user: str | None, which: date) -> Day:
    start, who = datetime.combine(which, time(), UTC).timestamp(), searchable(user)
    sql = f"SELECT COUNT(*) AS n FROM runs WHERE created_at >= :start AND created_at < :stop {_of(user)}"
    runs = tx.all(sql, start=start, stop=start + 86400, user=who)[0]["n"]
    sql = f"SELECT SUM(cost) AS cost, SUM(runs) AS pruned FROM spending WHERE day = :day {_of(user)}"
    (kept,) = tx.all(sql, day=which.isoformat(), user=who)
    return Day(which, runs + (kept["pruned"] or 0), kept["cost"] or 0.0)
