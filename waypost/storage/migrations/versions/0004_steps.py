"""All that 0.2.0 adds. Above all, one table of steps takes the place of calls, replies and worked-out values.

Keys stay as they were, and with them idempotency keys and the ids of requests.
"""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import orjson
from alembic import op
from sqlalchemy import Column, Double, Integer, PrimaryKeyConstraint, Text, text

revision = "0004"
down_revision = "0003"

Step = dict[str, Any]

_TEXT = "worker parent place digest clock strand input output output_ref note detail effect action signature owner"
_FLAGS = "number seq is_current is_owed may_retry is_retired attempt tries has_ended"
_OPEN = ("held", "ready", "started", "unknown")
_ZERO: dict[str, Any] = {"nullable": False, "server_default": "0"}
_OF_A_NODE = re.compile(r"(.*)#\d+", re.DOTALL)
_INTERRUPT = re.compile(r"(interrupt:([0-9a-f]+):([0-9a-f]{12}))(?::(\d+))?")
_SIDE_CALL = re.compile(r"(.*/|):(\1\d+:(?:check|summary\d+\+?)):failed", re.DOTALL)


def _columns(kind: Any, names: str, **options: Any) -> list[Column[Any]]:
    return [Column(name, kind, **options) for name in names.split()]


def _add(table: str, kind: Any, names: str, **options: Any) -> None:
    for column in _columns(kind, names, **options):
        op.add_column(table, column)


def _index(name: str, table: str, columns: str, where: str, unique: str = "") -> None:
    op.execute(f"CREATE {unique} INDEX {name} ON {table} ({columns}) WHERE {where}")


def upgrade() -> None:
    _change_runs()
    _change_requests()
    _add_signals_and_schedules()
    _change_other_tables()
    _convert_rows()
    op.drop_table("calls")
    op.drop_table("replies")


def _change_runs() -> None:
    op.create_table(
        "steps",
        *_columns(Text, "run_id key thread_id kind name state", nullable=False),
        *_columns(Integer, _FLAGS, nullable=False),
        Column("settled_seq", Integer),
        Column("started_at", Double, nullable=False),
        Column("seconds", Double),
        *_columns(Text, _TEXT),
        PrimaryKeyConstraint("run_id", "key", "number"),
    )
    _index("steps_by_place", "steps", "run_id, place", "place IS NOT NULL")
    _index("steps_by_parent", "steps", "run_id, parent", "parent IS NOT NULL")
    _index("steps_by_action", "steps", "thread_id, action", "action IS NOT NULL")
    _index("steps_open", "steps", "run_id, kind", "settled_seq IS NULL")

    _add("runs", Text, "app root root_key undoes paused_by")
    _add("runs", Integer, "is_held item", **_ZERO)
    _add("runs", Integer, "format", nullable=False, server_default="2")
    _add("runs", Double, "items_cost", **_ZERO)
    _add("runs", Double, "starts_at cost_ceiling dates_from")
    _index("runs_by_root", "runs", "root, status, is_held, root_key, item", "root IS NOT NULL")
    _index("runs_due", "runs", "created_at", "status = 'queued' AND is_held = 0")
    _index("runs_that_undo", "runs", "undoes", "undoes IS NOT NULL")
    # SQLite searches an index several times faster than the rows. PostgreSQL's cannot hold long text.
    if op.get_bind().dialect.name == "sqlite":
        words = "LOWER(id || ' ' || user_id || ' ' || title || ' ' || COALESCE(error, ''))"
        _index("runs_by_words", "runs", f"created_at, id, {words}", "root IS NULL")

    _add("checkpoint_writes", Text, "waits")
    _add("checkpoints", Text, "enclosing_id")
    _index("checkpoints_nested", "checkpoints", "run_id, enclosing_id", "enclosing_id IS NOT NULL")
    op.create_index("checkpoints_by_step", "checkpoints", ["thread_id", "ns", "step"])


def _change_requests() -> None:
    _add("requests", Text, "approval votes amended_reason words")
    _add("requests", Integer, "has_seats", **_ZERO)
    _add("requests", Double, "wake_at")
    op.drop_index("requests_expiring")
    _index("requests_due", "requests", "wake_at", "wake_at IS NOT NULL")
    _index("requests_by_topic", "requests", "user_id, tool, created_at", "kind = 'signal' AND state = 'armed'")
    op.create_index("requests_by_state", "requests", ["run_id", "state"])

    # These serve the inbox's filters and orders. On SQLite the first holds the words to search, as for runs.
    is_open, is_settled = "state = 'open'", "state <> 'open' AND about <> 'wait'"
    searched = ", run_id, seq, words" if op.get_bind().dialect.name == "sqlite" else ""
    op.drop_index("requests_open")
    for name, time, where in (("open", "created_at", is_open), ("settled", "decided_at", is_settled)):
        _index(f"requests_{name}", "requests", time + searched, where)
        _index(f"requests_{name}_by_workflow", "requests", f"workflow, {time}", where)
        _index(f"requests_{name}_by_tool", "requests", f"tool, {time}", where)
        _index(f"requests_{name}_without_seats", "requests", "has_seats, id", f"{where} AND has_seats = 0")
    _index("requests_open_by_deadline", "requests", "(COALESCE(expires_at, 1e18)), created_at", is_open)
    _index("requests_settled_by_user", "requests", "user_id, decided_at", is_settled)

    op.create_table(
        "seats",
        # `kind` is "group" for an open seat, "stand_in" for the group that it escalates to, or "voter".
        # Once the request is settled, it is "named" for each group that it names.
        *_columns(Text, "request_id run_id kind name", nullable=False),
        Column("opens_at", Double, nullable=False),
        PrimaryKeyConstraint("request_id", "kind", "name"),
    )
    op.create_index("seats_by_name", "seats", ["name", "kind", "request_id"])


def _add_signals_and_schedules() -> None:
    op.create_table(
        "signals",
        # A taken one keeps its `key`, so that a repeat is still known.
        *_columns(Text, "user_id topic", nullable=False),
        *_columns(Integer, "number is_taken", nullable=False),
        *_columns(Text, "key value sent_by"),
        Column("created_at", Double, nullable=False),
        PrimaryKeyConstraint("user_id", "topic", "number"),
    )
    _index("signals_by_key", "signals", "user_id, topic, key", "key IS NOT NULL", "UNIQUE")
    _index("signals_untaken", "signals", "user_id, topic, number", "is_taken = 0")

    op.create_table(
        "schedules",
        Column("name", Text, primary_key=True),
        *_columns(Text, "user_id workflow cron timezone input options", nullable=False),
        *_columns(Double, "created_at updated_at", nullable=False),
        *_columns(Double, "next_at ends_at"),
        *_columns(Text, "last_run error"),
    )
    op.create_index("schedules_due", "schedules", ["next_at"])


def _change_other_tables() -> None:
    op.create_table(
        "rewinds",
        Column("mark", Text, primary_key=True),
        Column("noticed_at", Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.execute("INSERT INTO rewinds VALUES ('', 0)")

    op.create_table(
        "assistants",
        # A row for each version. `user_id` is "" for one that everybody may use. `fields` is JSON.
        *_columns(Text, "user_id id fields", nullable=False),
        *_columns(Integer, "version is_current", nullable=False),
        *_columns(Double, "created_at updated_at", nullable=False),
        PrimaryKeyConstraint("user_id", "id", "version"),
    )

    _add("threads", Double, "updated_at deleted_at expires_at")
    # JSON: for each caller, the pause that a resume of theirs may leave unnamed.
    _add("threads", Text, "tickets")
    # Of all users' threads with one name, at most one is known to graphs by that name.
    _add("threads", Integer, "holds_name", **_ZERO)
    _index("threads_by_name", "threads", "thread", "holds_name = 1", "UNIQUE")
    _index("threads_expiring", "threads", "expires_at", "expires_at IS NOT NULL")

    _add("memories", Integer, "changed", **_ZERO)
    _add("memories", Double, "ttl")
    op.create_index("memories_by_change", "memories", ["user_id", "changed"])
    _index("memories_expiring", "memories", "user_id", "ttl IS NOT NULL")

    _add("tokens", Text, "groups", nullable=False, server_default="[]")
    _add("tokens", Text, "issuer")
    _add("spending", Integer, "runs", **_ZERO)


def _convert_rows() -> None:
    connection = op.get_bind()
    connection.execute(text("UPDATE runs SET format = 1"))
    connection.execute(text("UPDATE requests SET wake_at = expires_at WHERE state = 'open'"))
    nested = text("UPDATE checkpoints SET enclosing_id = '' WHERE ns LIKE :task OR ns LIKE :worker")
    connection.execute(nested, {"task": "%:%", "worker": "%/%#%"})
    names = f"run_id thread_id key kind name state started_at settled_seq seconds {_TEXT} {_FLAGS}".split()
    insert = text(f"INSERT INTO steps ({', '.join(names)}) VALUES ({', '.join(f':{name}' for name in names)})")
    for run in connection.execute(text("SELECT * FROM runs")).mappings().all():
        blank = dict.fromkeys(names) | dict.fromkeys(_FLAGS.split(), 0) | {"is_current": 1}
        blank |= {"run_id": run["id"], "thread_id": run["thread_id"], "started_at": run["created_at"]}
        if steps := [blank | step for step in _steps_of(run)]:
            connection.execute(insert, steps)
        _keep_values_in_decisions(run["id"])
        _fill_words(run)
        if run["status"] not in ("completed", "cancelled"):
            _note_where_left(run)


def _rows(table: str, run_id: str, columns: str = "*") -> Any:
    sql = text(f"SELECT {columns} FROM {table} WHERE run_id = :id")
    return op.get_bind().execute(sql, {"id": run_id}).mappings().all()


def _steps_of(run: Any) -> list[Step]:
    """In 0.1.0, only the form of a key said which node made a step, and which other step it ran inside."""
    asked = _rows("requests", run["id"])
    steps = [*_calls(run, asked), *_replies(run["id"]), *_values(run["id"]), *_questions(asked)]
    # A call that failed once and answered later has only the answer.
    answered = {step["key"] for step in steps if step["kind"] == "model" and step["state"] == "done"}
    steps = [step for step in steps if step["key"] not in answered or step["state"] == "done"]
    spaces = op.get_bind().execute(
        text("SELECT DISTINCT ns FROM checkpoints WHERE thread_id = :thread_id AND run_id = :id"), dict(run)
    )
    paths = [step["key"] for step in steps] + [ns.removeprefix(f"{run['id']}/") for (ns,) in spaces if "#" in ns]
    children = {path[: found.end() - 1] for path in paths for found in re.finditer(r"#\d+/", path)}
    steps += [{"key": key, "kind": "child", "name": "", "state": "started"} for key in sorted(children)]
    around = {step["key"]: step for step in steps if step["kind"] in ("child", "task")}
    for step in steps:
        if step["kind"] in ("tool", "model", "child") and (found := _OF_A_NODE.fullmatch(step["key"])):
            step["place"] = found[1]
        # A worker whose result was sent back goes on under its task's key and a number.
        heads = [step["key"][: found.start()] for found in re.finditer("/", step["key"])]
        enclosing = [head if head in around else head.rpartition(".")[0] for head in heads]
        for key in (key for key in enclosing if key in around):
            step["parent"] = key
            around[key]["is_owed"] = max(around[key].get("is_owed", 0), int(step["kind"] == "tool" and step["is_owed"]))
        step["settled_seq"] = None if step["state"] in _OPEN else step.get("seq", 0)
    return steps


def _calls(run: Any, asked: Any) -> Iterator[Step]:
    reasons = {row["key"]: row["reason"] for row in asked if row["kind"] == "approval"}
    same = "key kind worker effect state signature note owner attempt tries seq started_at seconds"
    for row in _rows("calls", run["id"]):
        step = {name: row[name] for name in same.split()} | {"name": row["tool"], "has_ended": row["ended"]}
        step |= {"input": row["args"], "output": row["result"]}
        if row["kind"] == "task":
            yield step | {"detail": json.dumps({"history": json.loads(row["history"] or "[]")})}
            continue
        is_known = row["key"] in reasons or (row["attempt"] and not run["fork"])
        is_gated = reasons.get(row["key"], "").startswith(f"{row['tool']} needs approval") if is_known else None
        is_owed = row["state"] == "held" or (row["effect"] != "read" and row["state"] != "failed")
        step |= {"digest": row["proposed"], "action": row["digest"], "is_owed": int(is_owed)}
        step |= {"detail": json.dumps({"is_gated": is_gated})}
        if row["state"] == "ready" and row["tries"] == 0 and row["result"] not in (None, "null"):
            # It failed, and a resume was to try it again in the same row.
            yield step | {"state": "failed", "is_current": 0, "is_owed": 0}
            step |= {"number": 1, "is_owed": 0}
        yield step


def _replies(run_id: str) -> Iterator[Step]:
    for row in _rows("replies", run_id):
        reply = f"{json.dumps(row['model'])},{json.dumps(row['message'])},{row['parsed'] or 'null'},{row['usage']}"
        yield {name: row[name] for name in ("key", "worker", "seq", "started_at", "seconds")} | {
            "kind": "model",
            "name": "" if row["purpose"] == "call" else row["purpose"],
            "state": "done",
            "digest": row["digest"] or None,
            "input": json.dumps([row["purpose"], row["setup"], *json.loads(row["prompt"])]),
            "output": f"[{reply}]",
        }


def _values(run_id: str) -> Iterator[Step]:
    """The values that a run worked out once become steps. Each has a place before its name; the others stay."""
    for row in _rows("run_values", run_id):
        name, step = row["name"], {"seq": row["seq"], "kind": "model", "name": "", "state": "failed"}
        if name.endswith(":meter") or not (name == "awaited" or re.match(r"(.*/|.*#\d+|):", name, re.DOTALL)):
            continue
        gone = text("DELETE FROM run_values WHERE run_id = :id AND name = :name")
        op.get_bind().execute(gone, {"id": run_id, "name": name})
        data = bytes(row["data"]).decode()
        if found := _SIDE_CALL.fullmatch(name):
            yield step | {"key": found[2], "output": _model_failure("The model gave no usable reply.", "empty")}
        elif found := re.fullmatch(r"(.*#\d+):failed", name, re.DOTALL):
            yield step | {"key": found[1], "output": _model_failure(*json.loads(data))}
        elif name != "awaited":
            kind = "version" if name.startswith(":version:") else name.rpartition(":")[2]
            yield step | {"key": name, "kind": "value", "name": kind, "state": "done", "output": data}


def _model_failure(message: str, kind: str) -> str:
    classes = [["waypost.errors", "ModelFailed"]]
    return json.dumps({"classes": classes, "text": message, "args": [message], "fields": {"kind": kind}})


def _questions(asked: Any) -> Iterator[Step]:
    """A node's question had no place, only LangGraph's id for the pause, which is kept as its signature."""
    found: dict[str, Step] = {}
    for row in sorted(asked, key=lambda row: row["seq"]):
        step = {"kind": "question", "name": "interrupt", "state": "started", "worker": row["worker"], "seq": row["seq"]}
        if parts := _INTERRUPT.fullmatch(row["key"]):
            own = found.setdefault(
                parts[1], step | {"key": parts[1], "place": "", "signature": parts[2], "digest": parts[3]}
            )
            if parts[4]:
                own["detail"] = str(max(int(own.get("detail") or 0), int(parts[4]) + 1))
        elif row["about"] == "interrupt" and row["kind"] == "question":
            value = orjson.dumps([orjson.loads(row["args"])], option=orjson.OPT_SORT_KEYS)
            digest = hashlib.blake2b(value, digest_size=6).hexdigest()
            found[row["key"]] = step | {"key": row["key"], "place": row["key"].rpartition("?")[0], "digest": digest}
    yield from found.values()


def _note_where_left(run: Any) -> None:
    """Store the run's last checkpoint, and the event at which it last went on or waited. See `tools/unrecorded.py`."""
    connection, which = op.get_bind(), {"id": run["id"], "thread": run["thread_id"]}
    last = connection.scalar(text("SELECT MAX(id) FROM checkpoints WHERE thread_id = :thread AND run_id = :id"), which)
    moved = "SELECT MAX(seq) FROM events WHERE run_id = :id AND type IN ('running', 'waiting', 'paused')"
    data = json.dumps([last or "", connection.scalar(text(moved), which) or 0]).encode()
    connection.execute(text("INSERT INTO run_values VALUES (:id, 'left_at', 0, :data)"), which | {"data": data})


def _fill_words(run: Any) -> None:
    for row in _rows("requests", run["id"]):
        names = ["id", "run_id", "user_id", "workflow", "tool", "reason", *["args"] * (row["about"] != "answer")]
        words = unicodedata.normalize("NFKC", " ".join([run["title"], *(row[name] or "" for name in names)])[:20_000])
        changed = text("UPDATE requests SET words = :words WHERE id = :id")
        op.get_bind().execute(changed, {"id": row["id"], "words": words.casefold()})


def _keep_values_in_decisions(run_id: str) -> None:
    """An event used to show its request's value, which a later decision could change."""
    connection, which = op.get_bind(), {"id": run_id}
    decided = {row["id"]: row for row in _rows("requests", run_id, "id, value, decided_at")}
    sql = text("SELECT seq, at, data FROM events WHERE run_id = :id AND type = 'decision'")
    for seq, at, data in connection.execute(sql, which).all() if decided else ():
        request = decided[json.loads(data)["request"]]
        value = (request["decided_at"] == at and request["value"]) or "null"
        changed = text("UPDATE events SET data = :data WHERE run_id = :id AND seq = :seq")
        connection.execute(changed, which | {"seq": seq, "data": f'{data[:-1]},"value":{value}}}'})
