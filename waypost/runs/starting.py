"""Creates runs. A repeated key gives the same run, and a thread has one unfinished run at a time."""

import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from waypost import payloads
from waypost.engine.services import Services
from waypost.errors import Busy, InvalidInput
from waypost.plain import MAX_NAME, as_text, check_name, digest, dumps, loads, plain, shorten
from waypost.records import ENDED, UNFINISHED, Usage
from waypost.runs import lifecycle
from waypost.storage import branches, items, requests, rewinds, waits
from waypost.storage.branches import Start
from waypost.storage.database import Row, Tx, insert_into
from waypost.storage.runs import RunTx, app_name, app_of, read_value, searchable
from waypost.storage.views import thread_column

if TYPE_CHECKING:
    from waypost.graphs.definition import Definition
    from waypost.storage.states import Codec

IF_BUSY = ("reject", "queue", "interrupt")


@dataclass(frozen=True)
class NewRun:
    """A run that has passed every check that needs no database."""

    workflow: str
    user: str
    thread: str
    roles: list[str]
    context: dict[str, Any]
    title: str
    input: bytes
    version: str | None
    settings: dict[str, Any] | None
    id: str
    start_key: str | None = None
    start_digest: str | None = None
    stream_modes: tuple[str, ...] = ()
    if_busy: str = "reject"
    by: str | None = None
    values: Mapping[str, bytes] = field(default_factory=dict)
    start: Start | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    codec: "Codec | None" = None


def new_id() -> str:
    return secrets.token_hex(8)


def check_size(services: Services, what: str, size: int) -> None:
    if size > (limit := services.settings.max_input_bytes):
        raise InvalidInput(
            f"{what} takes {size:,} bytes, and the limit is {limit:,}. Shorten it, pass a reference to it "
            "instead, or raise the setting max_input_bytes."
        )


def prepare(
    services: Services,
    definition: "Definition",
    input: Any,
    *,
    user: str | None = None,
    roles: Iterable[str] = (),
    thread: str | None = None,
    context: Mapping[str, Any] | None = None,
    key: str | None = None,
    version: str | None = None,
    stream_mode: str | Iterable[str] = (),
    configurable: Mapping[str, Any] | None = None,
    if_busy: str = "reject",
    at: datetime | None = None,
    by: str | None = None,
    values: Mapping[str, bytes] | None = None,
    start: Start | None = None,
    pin: bool = True,
) -> NewRun:
    """Check what a run is given. Without `pin`, the definition is taken as it is, at whatever version."""
    roles = [roles] if isinstance(roles, str) else list(roles or ())
    for what, value in (("user", user), ("by", by), *(("roles", role) for role in roles)):
        if value is not None or what == "roles":
            check_name(what, value)
    for what, value in (("thread", thread), ("key", key)):
        if value is not None and not (isinstance(value, str) and len(value) <= 100 * MAX_NAME):
            raise InvalidInput(f"{what}= must be text of at most {100 * MAX_NAME:,} characters.")
    if not isinstance(context := {} if context is None else context, Mapping):
        raise InvalidInput(f"context= must be a dict, not a {type(context).__name__}. Clients belong in Runner(deps=).")
    if not isinstance(configurable, Mapping | None):
        raise InvalidInput(f"configurable= must be a dict, not a {type(configurable).__name__}.")
    if if_busy not in IF_BUSY:
        raise InvalidInput(f'if_busy={if_busy!r} is not known. Use "reject", "queue" or "interrupt".')
    if at is not None and not (isinstance(at, datetime) and at.utcoffset() is not None):
        raise InvalidInput(f"at={at!r} is not a time with a zone. Give a datetime with a tzinfo.")
    modes = (stream_mode,) if isinstance(stream_mode, str) else tuple(stream_mode or ())
    if unknown := [mode for mode in modes if mode not in definition.stream_modes]:
        raise InvalidInput(
            f'{definition.name} has no stream_mode {unknown[0]!r}. A Workflow takes "updates" and "custom"; '
            "events and tokens need none."
        )
    context = plain(context)
    check_size(services, "The context", len(dumps(context).encode()))
    values = dict(values or {}) | ({"configurable": dumps(plain(configurable)).encode()} if configurable else {})
    check_size(services, "The configurable", len(values.get("configurable", b"")))
    check_size(services, "The input", len(input) if isinstance(input, str) else 0)

    definition.check_tool_names(services)
    version, settings = definition.pin(user, version) if pin else (None, None)
    definition = definition.at(settings)
    accepted = definition.accept_update(input) if start and start.kind != "input" else definition.accept(input)
    stored = definition.codec.encode(accepted)
    check_size(services, "The input", len(stored))
    definition.check(services, user, context, services.settings.gateway.daily_budget is not None)
    run_id, start_key, start_digest = new_id(), None, None
    if key is not None:
        start_key = digest(user, thread_column(key))
        start_digest = digest(definition.name, _gist(accepted), thread and thread_column(thread), context)
        # If a restored backup has lost the run, starting it again gives the same idempotency keys.
        run_id = digest(start_key, start_digest, size=8)
    return NewRun(
        workflow=definition.name,
        user=user or "",
        thread=run_id if thread is None else thread,
        roles=roles,
        context=context,
        title=searchable(shorten(" ".join(_title(accepted)[:1000].split()), 200)),
        input=stored,
        version=version,
        settings=settings,
        id=run_id,
        start_key=start_key,
        start_digest=start_digest,
        stream_modes=modes,
        if_busy=if_busy,
        by=by,
        values=values,
        start=start,
        columns={"app": app_name(definition.name, definition.pinned_version), "starts_at": at and at.timestamp()},
        codec=definition.codec,
    )


def context_of(run: Row) -> dict[str, Any]:
    return dict(loads(run["context"]))


def prepare_like(services: Services, definition: "Definition", input: Any, other: Row, **options: Any) -> NewRun:
    """A run for the same user as another, with its roles and its context."""
    user, roles = other["user_id"] or None, loads(other["roles"])
    new = prepare(services, definition, input, user=user, roles=roles, context=context_of(other), **options)
    return replace(new, columns=new.columns | {"app": app_of(other)})


def prepare_item(services: Services, definition: "Definition", root: Row, key: str, number: int, input: Any) -> NewRun:
    def id_under(root_id: str) -> str:
        return digest(root_id, key, number, size=8)

    try:
        new = prepare_like(services, definition, input, root)
    except InvalidInput as error:
        raise InvalidInput(
            f"Input {number} of {definition.name}.map cannot be used, so none was begun. {error}"
        ) from None
    columns = {"root": root["id"], "root_key": key, "item": number, "is_held": items.FOR_ITS_TURN}
    if root["fork"]:  # What the same item did before the fork is not done again unasked.
        earlier = {
            id_under(each): thread_id(new.user, id_under(each)) for each in json.loads(root["fork"])["ancestors"]
        }
        columns["fork"] = json.dumps({"ancestors": earlier, "says": {}})
    columns["dates_from"] = rewinds.dates_from(root)
    return replace(new, id=id_under(root["id"]), thread=id_under(root["id"]), columns=new.columns | columns)


def prepare_undo(original: Row, by: str | None) -> NewRun:
    """This needs none of the run's code, so that any process can ask for it."""
    from waypost.storage.states import Codec

    run_id = digest("undo", original["id"], size=8)
    return NewRun(
        workflow=original["workflow"],
        user=original["user_id"],
        thread=run_id,
        roles=loads(original["roles"]),
        context=context_of(original),
        title=shorten(f"Undo: {original['title']}", 200),
        input=Codec().encode({"undo": original["id"]}),
        version=original["version"],
        settings=None,
        id=run_id,
        start_key=run_id,
        start_digest=run_id,
        by=by,
        columns={"app": app_of(original), "undoes": original["id"]},
    )


def create_item(root: RunTx, new: NewRun) -> None:
    item = RunTx(root.tx, _insert_row(root.tx, new, 1), root.held)
    fill(item, new)


def _gist(accepted: Any) -> Any:
    """The input without the ids that its messages were given."""
    if said := _messages_in(accepted):
        said = [[m.type, m.content, getattr(m, "tool_calls", None)] if hasattr(m, "content") else m for m in said]
        accepted = accepted | {"messages": said}
    return plain(accepted)


def _title(accepted: Any) -> str:
    if (said := _messages_in(accepted)) and hasattr(said[-1], "text"):
        return str(said[-1].text)
    if isinstance(accepted, dict) and accepted.keys() == {"task"} and isinstance(accepted["task"], str):
        return accepted["task"]
    try:
        return "" if accepted is None else as_text(plain(accepted))
    except InvalidInput:
        return ""


def thread_id(user: str, thread: str) -> str:
    return digest(user, thread_column(thread), size=12)


def insert(tx: Tx, new: NewRun) -> Row:
    """The new run's row, locked; or that of the run which has its key."""
    if new.start_key:
        tx.lock(f"key:{new.start_key}")
        if same := tx.one("SELECT * FROM runs WHERE start_key = :key FOR UPDATE", key=new.start_key):
            if same["start_digest"] != new.start_digest:
                raise InvalidInput(f"That key already started run {same['id']}, with another input. Use a new key.")
            return same
    rewinds.last_noticed(tx)  # Now, so that a run which begins after a restore is not in doubt.
    thread = thread_id(new.user, new.thread)
    tx.lock(f"thread:{thread}")
    if new.if_busy == "interrupt":
        sql = "SELECT id FROM runs WHERE thread_id = :thread AND status IN :unfinished ORDER BY position"
        for row in tx.all(sql, thread=thread, unfinished=UNFINISHED):
            items.lock_from_below(tx, row["id"])
    sql = f"SELECT * FROM runs WHERE {lifecycle.ON_THE_THREAD} ORDER BY position DESC LIMIT 1 FOR UPDATE"
    last = tx.one(sql, thread=thread)
    is_busy = last is not None and last["status"] not in ENDED
    if last and is_busy and new.if_busy == "reject":
        raise _busy(tx, last)
    top = tx.one("SELECT MAX(position) AS position FROM runs WHERE thread_id = :id", id=thread) if last else None
    held = {"is_held": 1} if is_busy and new.if_busy == "queue" else {}
    columns = branches.inherited(last) | new.columns | held
    return _insert_row(tx, replace(new, columns=columns), top["position"] + 1 if top else 1)


def _insert_row(tx: Tx, new: NewRun, position: int) -> Row:
    columns = {
        "id": new.id, "workflow": new.workflow, "user_id": new.user, "thread": thread_column(new.thread),
        "thread_id": thread_id(new.user, new.thread), "position": position, "status": "queued",
        "title": new.title, "roles": dumps(new.roles), "context": dumps(new.context),
        "usage": dumps(Usage().values()), "start_key": new.start_key, "start_digest": new.start_digest,
        "version": new.version, "created_at": tx.now, "updated_at": tx.now,
    } | new.columns  # fmt: skip
    return tx.all(insert_into("runs", *columns) + " RETURNING *", **columns)[0]


def fill(run: RunTx, new: NewRun) -> str:
    """Store what goes with a row that `insert` has just made. Returns the run's id."""
    if run["events"] == 0:
        begin(run, _after_unread(new, _clear_thread(run, new)))
    return run.id


def begin(run: RunTx, new: NewRun) -> None:
    for name, data in {"input": new.input, **new.values}.items():
        run.put_value(name, data)
    run.keep_modes(new.stream_modes)
    if new.start:
        branches.mark(run, new.start)
    if new.settings:
        run.put_value("version", dumps(new.settings).encode())
    run.emit(payloads.Created(user=new.user or None, workflow=new.workflow, version=new.version, by=new.by or None))
    if run["starts_at"] and (seconds := run["starts_at"] - run.tx.now) > 0:
        waits.arm(run, waits.wait("start", "timer", "It starts later.", None, seconds))
        run.move(payloads.Sleeping())


def _clear_thread(run: RunTx, new: NewRun) -> list[RunTx]:
    """Cancel the runs that a new one interrupts, and return them. A failed one before it can no longer be resumed."""
    if run["position"] == 1 or run["is_held"]:
        return []
    earlier = f"SELECT id, status FROM runs WHERE {lifecycle.ON_THE_THREAD} AND position < :position"
    where = {"thread": run["thread_id"], "position": run["position"]}
    last = run.tx.one(f"{earlier} ORDER BY position DESC LIMIT 1", **where)
    if last and last["status"] == "failed":
        lifecycle.close(run.other(last["id"]))
    if last is None or last["status"] in ENDED:
        return []
    rows = run.tx.all(f"{earlier} AND status IN :unfinished ORDER BY position", unfinished=UNFINISHED, **where)
    for each in (interrupted := [run.other(row["id"]) for row in rows]):
        lifecycle.cancel(each, new.by or new.user or None)
    return interrupted


def _after_unread(new: NewRun, interrupted: list[RunTx]) -> NewRun:
    """The messages of interrupted runs that had stored no state yet come before the new run's own.

    Otherwise a second message that came a moment sooner would drop the first. A LangGraph client may send its
    history again, so its input is left as it is.
    """
    if new.codec is None or branches.CONFIG_VALUE in new.values or not interrupted:
        return new
    said: list[Any] = []
    for run in interrupted:
        is_alike = app_of(run) == new.columns["app"] and not (run["starts_at"] or run["fork"])
        sql = "SELECT 1 FROM checkpoints WHERE thread_id = :thread AND ns = '' AND run_id = :id LIMIT 1"
        if is_alike and run.tx.one(sql, thread=run["thread_id"], id=run.id) is None:
            said = _joined(said, _messages_in(new.codec.decode(read_value(run.tx, run.id, "input") or b"")))
    if not (said and _messages_in(input := new.codec.decode(new.input))):
        return new
    return replace(new, input=new.codec.encode(input | {"messages": _joined(said, input["messages"])}))


def _joined(earlier: list[Any], later: list[Any]) -> list[Any]:
    """A caller may send the history again. A model that read an order twice could carry it out twice."""

    def identity(message: Any) -> str:
        return digest(plain([message.id, message.content] if hasattr(message, "content") else message))

    placed, after = list(enumerate(later)), -1
    sent_again = {identity(message): place for place, message in reversed(placed)}
    for message in earlier:
        if (known_by := identity(message)) in sent_again:
            after = sent_again[known_by]
        else:
            placed.append((after, message))  # It stays after the message that it followed.
    return [message for _, message in sorted(placed, key=lambda each: each[0])]


def _messages_in(input: Any) -> list[Any]:
    return said if isinstance(input, dict) and isinstance(said := input.get("messages"), list) else []


def _busy(tx: Tx, last: Row) -> Busy:
    cancel = f"`waypost cancel {last['id']}`"
    for request in requests.open_of(tx, last["id"]):
        if not requests.is_overdue(request, tx.now):
            return Busy(
                f"This thread's run {last['id']} waits on request {request.id} ({request.kind}). "
                f"Decide that first, {cancel}, or pass if_busy=."
            )
    return Busy(
        f"This thread's run {last['id']} is {last['status']}. "
        f"Wait for it, `waypost resume {last['id']}`, {cancel}, or pass if_busy=."
    )
