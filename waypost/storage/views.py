"""Rows as the records that users hold. Nothing here loads LangChain until a message is looked at."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from waypost.plain import loads
from waypost.records import Content, Event, Request, Run, Step, ToolCall, Usage, moment
from waypost.storage import blobs, requests
from waypost.storage.database import Row, Tx
from waypost.storage.runs import read_value, searchable

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

Rebuild = Callable[[bytes, dict[str, bytes]], tuple[Any, Any]]
"""Turns a run's stored output into its value, and what was stored beside it."""


def thread_column(name: str) -> str:
    """A thread's name may be any string, even one that a text column cannot hold."""
    return json.dumps(name)


def as_runs(tx: Tx, rows: Sequence[Row], content: Callable[[Row], Callable[[], Content]]) -> list[Run]:
    pending: dict[str, list[Request]] = defaultdict(list)
    ids = [row["id"] for row in rows if row["status"] not in ("completed", "cancelled")]
    if ids:
        for found in tx.all(f"{requests.SELECT} WHERE run_id IN :ids AND state = 'open' ORDER BY seq", ids=ids):
            if not requests.is_overdue(request := requests.as_request(found), tx.now):
                pending[request.run_id].append(request)
    return [
        Run(
            id=row["id"],
            workflow=row["workflow"],
            thread=json.loads(row["thread"]),
            user=row["user_id"] or None,
            status=row["status"],
            phase=row["phase"],
            plan=[Step(**step) for step in loads(row["plan"]) or ()],
            pending=pending[row["id"]],
            error=row["error"],
            usage=Usage(*loads(row["usage"])),
            created_at=moment(row["created_at"]),
            updated_at=moment(row["updated_at"]),
            title=row["title"],
            roles=tuple(loads(row["roles"])),
            context=loads(row["context"]),
            version=row["version"],
            parent=row["parent"],
            _read=content(row),
        )
        for row in rows
    ]


def fetch_content(tx: Tx, row: Row, rebuild: Rebuild) -> Callable[[], Content]:
    """Read the bytes of a run's messages and output now; the function returned decodes them."""
    stored = read_value(tx, row["id"], "output")
    found = blobs.read(tx, row["thread_id"], blobs.refs_in(stored)) if stored else {}
    said = tx.all(
        "SELECT blobs.data FROM runs JOIN events ON events.run_id = runs.id "
        "JOIN blobs ON blobs.thread_id = runs.thread_id AND blobs.ref = events.message "
        "WHERE runs.thread_id = :thread AND runs.position <= :position AND events.worker IS NULL "
        "AND (runs.id <> :id OR events.seq <= :seq) ORDER BY runs.position, events.seq",
        thread=row["thread_id"],
        position=row["position"],
        id=row["id"],
        seq=row["events"],
    )

    def decode() -> Content:
        output, extra = rebuild(stored, found) if stored else (None, {})
        if extra.get("is_state"):
            return Content(_as_messages(output.get("messages") if isinstance(output, dict) else None), output)
        # A message that was masked or edited comes again under the same id.
        messages = (blobs.decode_message(bytes(each["data"])) for each in said)
        return Content(list({message.id: message for message in messages}.values()), output)

    return decode


def _as_messages(said: Any) -> "list[BaseMessage]":
    """Without LangGraph's reducer, a graph's `messages` holds whatever its nodes put there."""
    from langchain_core.messages import convert_to_messages

    messages = []
    for each in said if isinstance(said, list | tuple) else ():
        with suppress(ValueError, TypeError, KeyError, NotImplementedError):
            messages += convert_to_messages([each])
    return messages


def list_runs(tx: Tx, filters: dict[str, Any], before: Row | None, limit: int | None) -> list[Row]:
    """Newest first. `filters` maps columns to values, where None means any."""
    used = {column: searchable(value) for column, value in filters.items() if value is not None}
    clauses = [f"{column} = :{column}" for column in used]
    params: dict[str, Any] = dict(used)
    if before is not None:
        clauses.append("created_at <= :time AND (created_at < :time OR id < :before)")
        params |= {"time": before["created_at"], "before": before["id"]}
    sql = f"SELECT * FROM runs WHERE {' AND '.join(clauses) or '1 = 1'} ORDER BY created_at DESC, id DESC"
    return tx.all(f"{sql} LIMIT :limit", limit=2**31 if limit is None else limit, **params)


def inbox(tx: Tx, user: str | None, limit: int | None) -> list[Request]:
    """Open requests, oldest first, the overdue ones included."""
    mine = "" if user is None else "AND user_id = :user"
    rows = tx.all(
        f"{requests.SELECT} WHERE state = 'open' {mine} ORDER BY created_at, run_id, seq LIMIT :limit",
        user=searchable(user),
        limit=2**31 if limit is None else limit,
    )
    return [requests.as_request(row) for row in rows]


def requests_of(tx: Tx, run_id: str) -> list[Request]:
    return [requests.as_request(row) for row in tx.all(f"{requests.SELECT} WHERE run_id = :id ORDER BY seq", id=run_id)]


def tool_calls(tx: Tx, run_id: str, keys: list[str] | None = None) -> list[ToolCall]:
    some = "" if keys is None else "AND key IN :keys"
    rows = tx.all(f"SELECT * FROM calls WHERE run_id = :id {some} ORDER BY seq", id=run_id, keys=keys)
    return [
        ToolCall(
            key=row["key"],
            kind=row["kind"],
            worker=row["worker"],
            tool=row["tool"],
            effect=row["effect"],
            args=loads(row["args"]),
            state=row["state"],
            result=loads(row["result"]),
            attempt=row["attempt"],
            started_at=moment(row["started_at"]),
            seconds=row["seconds"],
        )
        for row in rows
    ]


def events(tx: Tx, run: Row, after: int) -> list[Event]:
    """A run's events. They are stored as references, and filled in here from what they refer to."""
    rows = tx.all("SELECT * FROM events WHERE run_id = :id AND seq > :seq ORDER BY seq", id=run["id"], seq=after)
    data = [loads(row["data"]) for row in rows]
    keys = [each["key"] for each in data if "key" in each and "tool" in each]
    calls = {call.key: call for call in tool_calls(tx, run["id"], keys)} if keys else {}
    ids = [each["request"] for each in data if "request" in each]
    asked = {row["id"]: row for row in tx.all(f"{requests.SELECT} WHERE id IN :ids", ids=ids)} if ids else {}
    said = blobs.read(tx, run["thread_id"], [row["message"] for row in rows if row["message"]])
    for row, each in zip(rows, data, strict=True):
        if row["message"]:
            each |= _message_fields(blobs.unpack(said[row["message"]]))
        elif row["type"] == "request":
            each |= {
                "reason": asked[each["request"]]["reason"],
                "args": loads(asked[each["request"]]["args"]),
            }
        elif row["type"] == "decision":
            request = asked[each["request"]]  # If it was reopened, its value is a later decision's.
            each["value"] = loads(request["value"]) if request["decided_at"] == row["at"] else None
        elif call := calls.get(each.get("key")):
            each |= {"result": call.result} if row["type"].endswith("_finished") else {"args": call.args}
    return [
        Event(run["id"], row["seq"], moment(row["at"]), row["type"], row["worker"], each)
        for row, each in zip(rows, data, strict=True)
    ]


def text_of(content: str | list[Any]) -> str:
    """The words in a message's content."""
    blocks = [content] if isinstance(content, str) else content
    return "".join(b if isinstance(b, str) else b.get("text", "") * (b.get("type") == "text") for b in blocks)


def _message_fields(message: dict[str, Any]) -> dict[str, Any]:
    calls = [{"name": call["name"], "args": call["args"]} for call in message.get("tool_calls", ())]
    return {"id": message.get("id"), "role": message["type"], "text": text_of(message["content"]), "calls": calls}
