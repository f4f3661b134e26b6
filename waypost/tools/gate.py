"""Whether a call may begin. Each function here is one transaction, so what it decides is stored as it does."""

from dataclasses import dataclass, replace
from typing import Any

from waypost.errors import Incompatible, InvalidInput
from waypost.plain import digest, dumps, loads
from waypost.records import Request, Usage
from waypost.storage import ledger, requests
from waypost.storage.database import Row
from waypost.storage.journal import add_usage
from waypost.storage.ledger import Intent
from waypost.storage.requests import Ask
from waypost.storage.runs import RunTx
from waypost.tools import schemas
from waypost.tools.definition import Tool
from waypost.tools.schemas import Checked

READ_RESTARTS = 10
_MARK_IT = "If the tool is meant to be repeated, mark it tool(repeatable=True)."


@dataclass(frozen=True)
class Call:
    """A proposed call whose arguments fit. `gate` is why it needs approval, if the tool says that it does."""

    key: str
    worker: str | None
    tool: Tool
    args: dict[str, Any]
    checked: Checked
    gate: str | None = None


@dataclass(frozen=True)
class Outcome:
    """How a call ended: a final state of the ledger, or "skipped" or "invalid" for one that never entered it."""

    state: str
    result: Any = None
    note: str | None = None


@dataclass(frozen=True)
class Held:
    """The call waits for this request."""

    request_id: str


@dataclass(frozen=True)
class Ready:
    """Nothing stands in the call's way, but it was not to begin yet."""


@dataclass(frozen=True)
class Begun:
    """The intent is stored: the call must now be made, with these arguments and `answers` to its questions."""

    attempt: int
    checked: Checked
    answers: tuple[Any, ...] = ()


@dataclass(frozen=True)
class InDoubt:
    """A write began earlier, and no outcome was stored."""

    row: Row


def admit(run: RunTx, call: Call, owner: str | None, *, skip: bool = False) -> Outcome | Held | Ready | Begun | InDoubt:
    """Move a call on as far as it may go. Without an `owner` it does not begin.

    `skip` says that an earlier write of its turn did not happen, so that it runs only if a person approves it.
    """
    owner = None if run["pause"] else owner
    row = ledger.find(run.tx, run.id, call.key)
    if row is None:
        return _admit_new(run, call, owner, skip)
    check_unchanged(run, row, call.tool, call.args)
    match row["state"]:
        case "held":
            return _admit_held(run, call, row, owner)
        case "unknown":
            return Held(doubt(run, call.tool, row, loads(row["result"])).id)
        case "started" if not _is_safe_to_repeat(call.tool, row):
            return InDoubt(row)
        case "started" if row["effect"] == "read" and row["tries"] >= READ_RESTARTS:
            return _end(run, row, "failed", f"The process stopped during this call {READ_RESTARTS} times.")
        case "started" | "ready":
            asked = _questions(run, call.key)
            if asked and asked[-1].state == "open":
                return Held(asked[-1].id)
            if asked and asked[-1].state == "rejected" and asked[-1].schema is not None:
                return _end(
                    run, row, "failed", f"A person declined a question that needs an answer: {asked[-1].reason}"
                )
            begun = _begin(run, call, row, owner, loads(row["args"]))
            answers = tuple(each.value if each.state == "answered" else None for each in asked)
            return replace(begun, answers=answers) if isinstance(begun, Begun) else begun
    return outcome_of(row)


def outcome_of(row: Row) -> Outcome:
    return Outcome(row["state"], ledger.result_of(row), row["note"])


def check_unchanged(run: RunTx, row: Row, tool: Tool | None, args: Any = None) -> None:
    """A stored call goes on only with the tool that it was made for."""
    advice = "Go on with the earlier code, or reject the call or cancel the run."
    if tool is None:
        raise Incompatible(
            f"Run {run.id} has an open call to {row['tool']}, and no such tool takes its arguments now. {advice}"
        )
    if args is not None and row["proposed"] != digest(tool.name, args, size=8):
        raise Incompatible(
            f"Run {run.id} called {row['tool']} with {row['args']} at {row['key']}, and now calls {tool.name} with "
            f"{dumps(args)} there. A node that runs again must make the same calls in the same order."
        )
    if row["signature"] != tool.signature and row["state"] in ledger.OPEN:
        asked = run.tx.one(
            "SELECT schema FROM requests WHERE run_id = :id AND key = :key LIMIT 1", id=run.id, key=row["key"]
        )
        how = f" ({schemas.difference(loads(asked['schema']), tool.parameters.schema)})" if asked else ""
        raise Incompatible(
            f"The parameters of {tool.name} changed{how} while run {run.id} had an open call to it. {advice}"
        )


def doubt(run: RunTx, tool: Tool, row: Row, why: str) -> Request:
    """Say that nobody knows whether a write happened."""
    if row["state"] != "unknown":
        ledger.update(run, row["key"], state="unknown", result=dumps(why))
    args, schema = loads(row["args"]), tool.parameters.schema
    return requests.ask(run, Ask(row["key"], "unknown_outcome", "call", why, row["worker"], tool.name, args, schema))


def question(run: RunTx, call: Call, row: Row, asked: Any, schema: Any) -> None:
    """A read called `interrupt()`. It runs again from its start once that is answered."""
    key = f"{call.key}?{len(_questions(run, call.key))}"
    ledger.update(run, call.key, state="ready", tries=row["tries"] - 1)
    requests.ask(run, replace(requests.interruption(key, call.worker, asked, schema), tool=call.tool.name))


def _questions(run: RunTx, key: str) -> list[Request]:
    found: list[Request] = []
    while request := requests.standing(run, f"{key}?{len(found)}", "question"):
        found.append(request)
    return found


def _is_safe_to_repeat(tool: Tool, row: Row) -> bool:
    # The effect counts as it was and as it is: relabelling a tool must not repeat a write.
    effects = {tool.effect, row["effect"]}
    return effects == {"read"} or ("write" not in effects and row["tries"] <= tool.retries)


def _admit_new(run: RunTx, call: Call, owner: str | None, skip: bool) -> Outcome | Held | Ready | Begun:
    tool = call.tool
    what = digest(tool.name, call.checked.canonical, size=8)
    proposed = digest(tool.name, call.args, size=8)
    intent = Intent(call.key, "tool", call.worker, tool.name, tool.effect, call.args, proposed, what, tool.signature)
    is_free = not tool.approval and (tool.effect == "read" or tool.repeatable)
    twins = [] if is_free else ledger.twins(run, what)
    here = {twin["state"] for twin in twins if twin["run_id"] == run.id}
    if here & {"rejected", "expired"}:
        ledger.enter(run, intent, "rejected")
        row = ledger.get(run, call.key)
        return _end(run, row, "rejected", "This same call was already rejected in this run. Do not try it again.")
    if skip and not call.gate and tool.effect != "read":
        return Outcome("skipped")
    if twins:
        here |= {"done" for twin in twins if twin["state"] == "done" and twin["run_id"] in ledger.ancestors(run)}
    reasons = [call.gate, None if tool.effect == "read" or tool.repeatable else _repeat(tool, twins, here)]
    if reason := " ".join(filter(None, reasons)):
        ledger.enter(run, intent, "held", note=reason)
        return _admit_held(run, call, ledger.get(run, call.key), owner)
    if owner is None:
        return Ready()
    ledger.enter(run, intent, "started", owner=owner)
    return _begun(run, call, 1, call.checked)


def _repeat(tool: Tool, twins: list[Row], here: set[str]) -> str | None:
    if "done" in here:
        return f"{tool.name} already succeeded with these arguments in this run; this would do it again. {_MARK_IT}"
    if any(twin["state"] in ("started", "unknown", "abandoned") for twin in twins) or "ready" in here:
        return (
            f"An earlier call to {tool.name} with these arguments on this thread has an unknown outcome; "
            f"this could do it twice. {_MARK_IT}"
        )
    if "held" in here:
        return f"Another call to {tool.name} with these arguments is waiting; approving both does it twice. {_MARK_IT}"
    return None


def _admit_held(run: RunTx, call: Call, row: Row, owner: str | None) -> Outcome | Held | Ready | Begun:
    tool = call.tool
    schema = tool.parameters.schema
    asked = Ask(call.key, "approval", "call", row["note"], call.worker, tool.name, call.args, schema, tool.expires)
    request = requests.ask(run, asked)
    if request.state == "open":
        return Held(request.id)
    if request.state == "approved":
        return _begin(run, call, row, owner, call.args if request.value is None else request.value)
    return outcome_of(ledger.refuse(run, call.key, request.state, request.value))


def _begin(run: RunTx, call: Call, row: Row, owner: str | None, args: dict[str, Any]) -> Outcome | Ready | Begun:
    if owner is None:
        return Ready()
    checked, note = call.checked, None
    if args != call.args:
        note = f"A person changed the arguments to {dumps(args)} before approving."
        try:
            checked = call.tool.parameters.check(args)
        except InvalidInput as error:
            ledger.update(run, call.key, note=note)
            return _end(run, ledger.get(run, call.key), "failed", f"It was not run: {error}")
    attempt = row["attempt"] + 1
    ledger.update(
        run,
        call.key,
        state="started",
        args=dumps(args),
        digest=digest(call.tool.name, checked.canonical, size=8),
        note=note,
        result=None,
        owner=owner,
        attempt=attempt,
        tries=row["tries"] + 1,
        ended=0,
        started_at=run.tx.now,
    )
    return _begun(run, call, attempt, checked)


def _begun(run: RunTx, call: Call, attempt: int, checked: Checked) -> Begun:
    run.emit("tool_started", call.worker, key=call.key, tool=call.tool.name, attempt=attempt)
    add_usage(run, Usage(tool_calls=1))
    return Begun(attempt, checked)


def _end(run: RunTx, row: Row, state: str, why: str) -> Outcome:
    ledger.finish(run, row, state, why)
    return Outcome(state, why, row["note"])
