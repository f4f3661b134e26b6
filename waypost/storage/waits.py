"""Settling what no person settles: timers, deadlines, reminders and signals."""

from collections.abc import Collection
from typing import Any

from waypost import payloads
from waypost.errors import InvalidInput
from waypost.plain import digest, dumps, loads
from waypost.records import Request, moment
from waypost.storage import requests
from waypost.storage.database import Row, Tx
from waypost.storage.requests import Ask, WaitKind
from waypost.storage.runs import RunTx

AT_ONCE = 500
MAX_SECONDS = 100 * 366 * 86_400
MAX_UNTAKEN_SIGNALS = 10_000
"""For each user."""
_STOPPED = ("paused", "failed")
"""A run with such a status may never go on, so it takes no signal until it is resumed."""
_TOPIC = "user_id = :user AND topic = :topic"


def wait(key: str, kind: WaitKind, reason: str, worker: str | None, seconds: float | None, topic: str = "") -> Ask:
    return Ask(key, kind, "wait", reason, worker, topic or None, expires=seconds)


def arm(run: RunTx, asked: Ask) -> Request:
    """Store a wait unless it is stored already, settle it if it can be, and return it."""
    if (asked.expires or 0) > MAX_SECONDS:
        raise InvalidInput("A run cannot wait for more than 100 years. Give an earlier time.")
    if asked.kind == "signal":
        _lock_topic(run.tx, run["user_id"], asked.tool or "")
    armed = requests.ask(run, asked)
    return _check(run, armed) if armed.state == "armed" else armed


def due(tx: Tx) -> list[str]:
    """The runs with a row whose time has come."""
    sql = "SELECT run_id FROM requests WHERE wake_at IS NOT NULL AND wake_at <= :now ORDER BY wake_at LIMIT :limit"
    return list(dict.fromkeys(row["run_id"] for row in tx.all(sql, now=tx.now, limit=AT_ONCE)))


def fire(run: RunTx) -> None:
    """Act on each of the run's rows whose time has come."""
    sql = f"{requests.SELECT} WHERE run_id = :id AND wake_at IS NOT NULL AND wake_at <= :now ORDER BY wake_at, seq"
    for row in run.tx.all(sql, id=run.id, now=run.tx.now):
        request = requests.as_request(row)
        if request.state == "armed" and request.tool and run["status"] in _STOPPED:
            run.tx.run("UPDATE requests SET wake_at = NULL WHERE id = :id", id=request.id)
            _pass_on(run, request.tool)
        elif request.state == "armed":
            _check(run, request)
        elif requests.is_overdue(request, run.tx.now):
            requests.settle(run, request, "expired")
        else:
            _remind(run, request, row)


def look_again(run: RunTx) -> None:
    """On a resume, let each `receive` take a signal that came meanwhile, or time out."""
    run.tx.run("UPDATE requests SET wake_at = 0 WHERE run_id = :id AND state = 'armed' AND kind = 'signal'", id=run.id)
    fire(run)


def withdraw(run: RunTx, keys: Collection[str] | None = None) -> list[Request]:
    """Close the waits that no code will come back to, and return them. With `keys`, only those waits or requests.

    A signal that was meant for one of them, and that its code has not read, goes to the next receiver.
    """
    unread = "key IN (SELECT key FROM steps WHERE run_id = :id AND kind = 'wait' AND settled_seq IS NULL)"
    which = "state IN ('armed', 'signalled'" + (")" if keys is None else ", 'open') AND key IN :keys")
    sql = f"{requests.SELECT} WHERE run_id = :id AND {which} AND (state <> 'signalled' OR spent = 0 AND {unread})"
    found = [requests.as_request(row) for row in run.tx.all(f"{sql} ORDER BY seq DESC", id=run.id, keys=keys)]
    for each in found:
        if each.state == "signalled":
            _give_back(run, each)
            continue
        requests.settle(run, each, "closed")
        if each.about == "wait" and each.tool:
            _pass_on(run, each.tool)
    return found


def _give_back(run: RunTx, signalled: Request) -> None:
    """Put the signal that this wait took back at the front of its topic."""
    assert signalled.tool and signalled.decided_at
    _lock_topic(run.tx, run["user_id"], signalled.tool)
    requests.spend(run, signalled)
    run.tx.run(
        "INSERT INTO signals (user_id, topic, number, value, sent_by, is_taken, created_at) "
        "SELECT :user, :topic, COALESCE(MIN(number), 1) - 1, :value, CAST(:by AS TEXT), 0, :at "
        f"FROM signals WHERE {_TOPIC}",
        user=run["user_id"],
        topic=signalled.tool,
        value=dumps(signalled.value),
        by=signalled.decided_by,
        at=signalled.decided_at.timestamp(),
    )
    _wake_a_receiver(run.tx, run["user_id"], signalled.tool)


def _pass_on(run: RunTx, topic: str) -> None:
    _lock_topic(run.tx, run["user_id"], topic)
    if _oldest_signal(run.tx, run["user_id"], topic):
        _wake_a_receiver(run.tx, run["user_id"], topic)


def _check(run: RunTx, armed: Request) -> Request:
    """Settle a wait if its signal or its time has come. A wait for a signal keeps its topic in `tool`."""
    until = armed.expires_at.timestamp() if armed.expires_at else None
    if topic := armed.tool:
        # Under the topic's lock, a signal that races the time-out is either taken here or left for the next.
        _lock_topic(run.tx, run["user_id"], topic)
        signal = _oldest_signal(run.tx, run["user_id"], topic)
        if signal and (until is None or signal["created_at"] <= until + 0.001):
            sql = f"UPDATE signals SET is_taken = 1, value = NULL WHERE {_TOPIC} AND number = :number"
            run.tx.run(sql, user=run["user_id"], topic=topic, number=signal["number"])
            return requests.settle(run, armed, "signalled", loads(signal["value"]), signal["sent_by"])
    if armed.expires_at and armed.expires_at <= moment(run.tx.now):
        fired = requests.settle(run, armed, "fired")
        if topic and signal:
            _wake_a_receiver(run.tx, run["user_id"], topic)
        return fired
    if topic:
        run.tx.run("UPDATE requests SET wake_at = expires_at WHERE id = :id", id=armed.id)
    return armed


def _remind(run: RunTx, request: Request, row: Row) -> None:
    approval, created = request.approval, row["created_at"]
    id, kind, tool = request.id, request.kind, request.tool
    if approval and approval.escalate and row["wake_at"] <= created + approval.escalate[0] <= run.tx.now:
        run.emit(payloads.Escalated(request=id, kind=kind, tool=tool, to=approval.escalate[1]), request.worker)
    elif approval and approval.remind:
        run.emit(payloads.Reminder(request=id, kind=kind, tool=tool), request.worker)
    wake = requests.next_wake(approval, created, row["expires_at"], run.tx.now)
    run.tx.run("UPDATE requests SET wake_at = :wake WHERE id = :id", id=request.id, wake=wake)


def send(tx: Tx, user: str, topic: str, value: Any, key: str | None, by: str | None) -> str | None:
    """Store a signal, unless its key has been used. Returns the run that should now take it, if one waits."""
    _lock_topic(tx, user, topic)
    where, name = {"user": user, "topic": topic}, None if key is None else digest(key)
    if name and tx.one(f"SELECT 1 FROM signals WHERE {_TOPIC} AND key IS NOT NULL AND key = :key", key=name, **where):
        return None
    untaken = "SELECT COUNT(*) AS n FROM signals WHERE user_id = :user AND is_taken = 0"
    if tx.all(untaken, user=user)[0]["n"] >= MAX_UNTAKEN_SIGNALS:
        raise InvalidInput(
            f"This user has {MAX_UNTAKEN_SIGNALS:,} signals that no run has taken, so this one was not stored. "
            "Check the topic's name, or delete old ones with `waypost prune`."
        )
    tx.run(
        "INSERT INTO signals (user_id, topic, number, key, value, sent_by, is_taken, created_at) "
        f"SELECT :user, :topic, COALESCE(MAX(number), 0) + 1, CAST(:key AS TEXT), :value, CAST(:by AS TEXT), 0, :now "
        f"FROM signals WHERE {_TOPIC}",
        key=name,
        value=dumps(value),
        by=by,
        now=tx.now,
        **where,
    )
    return _wake_a_receiver(tx, user, topic)


def receivers(tx: Tx, topic: str) -> list[str]:
    """The users who have a run that waits for a signal on a topic of this name."""
    sql = "SELECT DISTINCT user_id FROM requests WHERE kind = 'signal' AND state = 'armed' AND tool = :topic"
    return sorted(row["user_id"] for row in tx.all(sql, topic=topic))


def _wake_a_receiver(tx: Tx, user: str, topic: str) -> str | None:
    """Make the longest wait on a topic due. Its run takes the signal in a transaction of its own."""
    first = tx.one(
        "SELECT id, run_id FROM requests WHERE kind = 'signal' AND state = 'armed' AND user_id = :user "
        "AND tool = :topic AND (wake_at IS NULL OR wake_at > :now) "
        "AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.id = requests.run_id AND status IN :stopped) "
        "ORDER BY created_at, seq LIMIT 1",
        stopped=_STOPPED,
        user=user,
        topic=topic,
        now=tx.now,
    )
    if first:
        tx.run("UPDATE requests SET wake_at = 0 WHERE id = :id", id=first["id"])
    return first["run_id"] if first else None


def _oldest_signal(tx: Tx, user: str, topic: str) -> Row | None:
    return tx.one(
        f"SELECT * FROM signals WHERE {_TOPIC} AND is_taken = 0 ORDER BY number LIMIT 1", user=user, topic=topic
    )


def _lock_topic(tx: Tx, user: str, topic: str) -> None:
    tx.lock(f"topic:{digest(user, topic)}")
