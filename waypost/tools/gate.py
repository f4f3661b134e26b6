"""Decides whether a call may begin. Each function runs in one transaction, so a decision is stored as it is made."""

from typing import Any

from waypost import payloads
from waypost.approvals import USER, Approval
from waypost.engine.control_flow import OPEN_CALL_ADVICE
from waypost.errors import Incompatible
from waypost.plain import digest, dumps, loads
from waypost.records import Request
from waypost.storage import calls, requests, rewinds, steps, votes, waits
from waypost.storage.journal import count_tool_call
from waypost.storage.requests import Ask
from waypost.storage.runs import RunTx, searchable
from waypost.storage.steps import Entry, Identity
from waypost.tools import made_defaults, repeats, schemas
from waypost.tools.admission import Admission, Arguments, Begun, Call, Edited, Gate, Held, InDoubt, Outcome, Ready
from waypost.tools.definition import Tool
from waypost.tools.schemas import Checked

READ_RESTARTS = 10
RETRY_SECONDS = (10.0, 900.0)
"""The shortest and the longest sleep of a call with `retry_for`."""
CUT = "It stopped partway, at an inner call that had to wait. A retry runs it from its start, and goes on from there."
REWOUND = "The database went back in time, so this call may have been made already."


def admit(run: RunTx, call: Call, owner: str | None, *, skip: bool = False) -> Admission:
    """Move a call on as far as it may go. Without an `owner` it does not begin.

    `skip` says that an earlier write of its turn did not happen, so that it runs only if a person approves it.
    """
    entry = steps.find(run.tx, run.id, call.key)
    if entry is None:
        return _admit_new(run, call, owner, skip)
    check_unchanged(run, entry, call.tool, call.step)
    match entry.state:
        case "held":
            return _admit_held(run, call, entry, owner)
        case "unknown":
            return Held([calls.doubt(run, entry, entry.result, call.tool.parameters.schema).id])
        case "started":
            return _admit_again(run, call, entry, owner)
        case "ready" if (ids := entry.details.get("waits")) and not requests.any_settled(run.tx, ids):
            return Held(ids)
        case "ready":
            return _begin(run, call, entry, owner)
        case "failed" if entry.may_retry and _lacks_approval(call, entry):
            return _admit_held(run, call, _hold_retry(run, call, entry), owner)
        case "failed" if entry.may_retry:
            return _begin(run, call, entry, owner)
        case "expired" if entry.may_retry:
            return _admit_held(run, call, _hold_again(run, call, entry), owner)
    return outcome_of(entry)


def outcome_of(entry: Entry) -> Outcome:
    return Outcome(entry.state, entry.result, entry.note, entry.details)


def check_unchanged(run: RunTx, entry: Entry, tool: Tool | None, step: Identity | None = None) -> None:
    """A stored call goes on only with the tool that it was made for."""
    advice = OPEN_CALL_ADVICE
    if tool is None:
        raise Incompatible(
            f"Run {run.id} has an open call to {entry.name}, and no such tool takes its arguments now. {advice}"
        )
    if step and entry.digest != step.digest:
        raise Incompatible(
            f"Run {run.id} called {entry.name} with {entry.input} at {entry.key}, and now makes another call to "
            f"{tool.name} there. {advice}"
        )
    if entry.signature != tool.signature and entry.is_open:
        asked = requests.with_keys(run.tx, run.id, [entry.key])
        schema = asked and loads(asked[0]["schema"])
        how = f" ({schemas.difference(schema, tool.parameters.schema)})" if schema else ""
        raise Incompatible(
            f"The parameters of {tool.name} changed{how} while run {run.id} had an open call to it. {advice}"
        )


def is_retrying(run: RunTx, tool: Tool, entry: Entry) -> bool:
    """Whether a call with `retry_for` has time left."""
    return bool(tool.retry_for) and run.tx.now < entry.started_at + (tool.retry_for or 0)


def sleep(run: RunTx, call: Call, name: str, seconds: float, why: str) -> Held | None:
    """Wait on a timer of the call's. None means that it has fired, and the next use arms it again."""
    timer = waits.arm(run, waits.wait(f"{call.key}:{name}", "timer", why, call.step.worker, seconds))
    if timer.state == "armed":
        return Held([timer.id])
    requests.spend(run, timer)
    return None


def _admit_new(run: RunTx, call: Call, owner: str | None, skip: bool) -> Admission:
    tool, gate = call.tool, call.proposed.gate
    is_checked = repeats.is_checked(run, tool)
    twins = _twins(run, call) if is_checked or tool.approval else []
    here = {twin.state for twin in twins if twin.run_id == run.id}
    if "rejected" in here:
        entry = _enter(run, call, "held")
        return _end(run, entry, "rejected", "This same call was already rejected in this run. Do not try it again.")
    if skip and not gate and tool.effect != "read":
        return Outcome("skipped")
    repeat = repeats.warning(run, call, twins) if is_checked else None
    broke = repeats.after_error(run, call)
    if reason := " ".join(filter(None, [gate.reason if gate else None, repeat, broke])):
        is_users = not (gate or broke) and repeats.is_for_its_user(run, tool)
        entry = _enter(run, call, "held", gate, is_users=is_users, note=searchable(reason))
        return _admit_held(run, call, entry, owner)
    if owner is None:
        return Ready()
    if tool.effect == "write" and _may_have_lost_writes(run):
        return _begin(run, call, _enter(run, call, "ready"), owner)
    return _begun(run, _enter(run, call, "started", owner=owner, attempt=1, tries=1), call.proposed.checked)


def _twins(run: RunTx, call: Call) -> list[Entry]:
    proposed = call.proposed
    actions = {call.action(proposed)}
    if proposed.checked.may_be_dated and not call.undoes:
        actions |= steps.actions_with_input(run, call.tool.name, proposed.given)
    return steps.twins(run, actions)


def _enter(
    run: RunTx, call: Call, state: str, gate: Gate | None = None, is_users: bool = False, **columns: Any
) -> Entry:
    tool = call.tool
    if (is_write := tool.effect != "read") and call.enclosing:
        steps.flag(run, call.enclosing, "is_owed", True)
    details: dict[str, Any] = {
        "approval": gate and gate.approval and gate.approval.stored(),
        "undo": tool.undo_name,
        "is_own_undo": (tool.undo and tool.is_made_in_a_run) or None,
        "undoes": call.undoes,
        "is_for_its_user": is_users or None,
    }
    details |= {"is_gated": True} if call.proposed.gate else {}
    kept = {name: value for name, value in details.items() if value is not None}
    return steps.enter(
        run,
        call.step._replace(signature=tool.signature),
        state,
        input=dumps(call.proposed.given),
        effect=tool.effect,
        action=call.action(call.proposed),
        is_owed=int(is_write or state == "held"),
        detail=dumps(kept) if kept else None,
        **columns,
    )


def _lacks_approval(call: Call, entry: Entry) -> bool:
    """Whether a call must be approved before it is tried again.

    That is so if its tool has gained a gate since it failed, or if it is an edit that did not fit and so was never
    approved.
    """
    return bool(entry.details.get("is_unfit") or (call.proposed.gate and not entry.details.get("is_gated")))


def _hold_retry(run: RunTx, call: Call, entry: Entry) -> Entry:
    """Ask afresh about the call as it is proposed, since those are the arguments that its rule has seen."""
    gate, details = call.proposed.gate, entry.details | {"is_unfit": False}
    if earlier := requests.standing(run, call.key, "approval"):
        requests.spend(run, earlier)
    if gate:
        details |= {"is_gated": True, "approval": gate.approval and gate.approval.stored()}
    asked = gate or earlier
    reason = searchable(" ".join(filter(None, [asked.reason if asked else None, repeats.after_error(run, call)])))
    proposed: dict[str, Any] = {"input": dumps(call.proposed.given), "action": call.action(call.proposed)}
    return steps.follow(run, entry, "held", **proposed, note=reason, detail=dumps(details), is_owed=1, tries=0)


def _hold_again(run: RunTx, call: Call, entry: Entry) -> Entry:
    """The expiry failed the run, which was resumed. Today's rule may name other approvers, but cannot drop them."""
    expired = requests.standing(run, call.key, "approval")
    assert expired is not None
    requests.spend(run, expired)
    gate, details = call.proposed.gate, entry.details
    if gate and gate.approval and gate.approval.by and digest(entry.args) == digest(call.proposed.given):
        details |= {"approval": gate.approval.stored()}
    return steps.follow(run, entry, "held", note=expired.reason, detail=dumps(details), is_owed=1)


def _admit_held(run: RunTx, call: Call, entry: Entry, owner: str | None) -> Admission:
    request = requests.ask(run, _ask(call, entry))
    if request.state in requests.APPROVED and request.value is not None and digest(request.value) != digest(entry.args):
        if call.edit is None or (isinstance(call.edit, Arguments) and digest(call.edit.given) != digest(request.value)):
            return Edited(request.value)
        entry, request = _take_edit(run, call, entry, request)
    if not entry.is_open:
        return outcome_of(entry)
    if request.state == "open":
        return Held([request.id])
    if request.state == "approved":
        return _begin(run, call, entry, owner)
    return outcome_of(calls.refuse(run, entry, request.state, request.value))


def _ask(call: Call, entry: Entry) -> Ask:
    """The request about a held call. It goes by the rule as it was then, so a later change of rule opens no gate."""
    tool, schema = call.tool, call.tool.parameters.schema
    reason, approval = entry.note or "", calls.approval_of(entry)
    if entry.details.get("is_for_its_user") and not entry.number:
        approval = Approval(by=USER)
    return Ask(
        call.key, "approval", "call", reason, entry.worker, tool.name, entry.args, schema, tool.expires, approval
    )


def _take_edit(run: RunTx, call: Call, entry: Entry, request: Request) -> tuple[Entry, Request]:
    """The edited call is a new entry. If its rule names approvers, or did before, it has a request of its own."""
    edit, before = call.edit, steps.settle(run, entry, "edited")
    assert edit is not None
    if isinstance(edit, str):
        entry = steps.follow(run, before, "held", input=dumps(request.value), note=_changed(request.value))
        return calls.finish(run, entry, "failed", f"It was not run: {edit}", detail={"is_unfit": True}), request
    approval = edit.gate and edit.gate.approval
    details = before.details | {"approval": approval and approval.stored()}
    reason = searchable(edit.gate.reason) if edit.gate and approval else before.note
    columns: dict[str, Any] = {
        "input": dumps(edit.given),
        "action": call.action(edit),
        "note": reason,
        "detail": dumps(details),
    }
    entry = steps.follow(run, before, "held", **columns)
    if approval or request.state == "edited":
        request = votes.succeed(run, request, _ask(call, entry), is_gated=edit.gate is not None)
    return entry, request


def _admit_again(run: RunTx, call: Call, entry: Entry, owner: str | None) -> Admission:
    """The call began before, and has no outcome."""
    tool = call.tool
    # The effect counts as it was and as it is: relabelling a tool must not repeat a write.
    effects = {tool.effect, entry.effect}
    if tool.is_foreign and steps.has_run_graph(run.tx, entry) and not entry.has_ended:
        return _begin(run, call, entry, owner)
    if "write" in effects:
        return InDoubt(entry)
    is_read = effects == {"read"}
    has_failed = entry.has_ended if is_read else entry.tries > tool.retries
    if has_failed and (is_retrying(run, tool, entry) or requests.standing(run, f"{call.key}:retry", "timer")):
        elapsed = run.tx.now - entry.started_at
        seconds = min(max(elapsed / 2, RETRY_SECONDS[0]), RETRY_SECONDS[1], max((tool.retry_for or 0) - elapsed, 0))
        timer = requests.standing(run, f"{call.key}:retry", "timer")
        if owner is None and timer and timer.state != "armed":
            return Ready()
        held = sleep(run, call, "retry", seconds, f"{tool.name} is failing, and will be tried again. {entry.result}")
        return held or _begin(run, call, entry, owner, tries=0 if is_read else entry.tries)
    if not is_read and has_failed:
        return InDoubt(entry)
    if is_read and entry.tries >= READ_RESTARTS:
        return _end(run, entry, "failed", f"The process stopped during this call {READ_RESTARTS} times.")
    return _begin(run, call, entry, owner)


def _begin(run: RunTx, call: Call, entry: Entry, owner: str | None, tries: int | None = None) -> Admission:
    if owner is None:
        return Ready()
    arguments, note = call.proposed, None
    if digest(entry.args) != digest(arguments.given):
        if call.edit is None or (isinstance(call.edit, Arguments) and digest(call.edit.given) != digest(entry.args)):
            return Edited(entry.args)
        if isinstance(call.edit, str):
            return _end(run, entry, "failed", f"It was not run: {call.edit}") if entry.is_open else outcome_of(entry)
        arguments, note = call.edit, _changed(entry.args)
    now: dict[str, Any] = {"note": note, "output": None, "owner": owner, "attempt": entry.attempt + 1, "has_ended": 0}
    broke = entry.result if repeats.broke_earlier(run, entry) else None
    if not entry.is_open:
        fresh: dict[str, Any] = {"tries": 1, "started_at": run.tx.now, "is_owed": int(call.tool.effect != "read")}
        entry = steps.follow(run, entry, "started", **now, **fresh)
    else:
        first = {} if entry.attempt else {"started_at": run.tx.now}
        tries = entry.tries if tries is None else tries
        entry = steps.update(run, entry, state="started", tries=tries + 1, **now, **first)
    if doubt := _doubt(run, call, entry, broke):
        why, settled = doubt
        detail = dumps(entry.details | settled)
        return InDoubt(steps.update(run, entry, has_ended=1, output=dumps(why), detail=detail, tries=0))
    return _begun(run, entry, arguments.checked)


def _doubt(run: RunTx, call: Call, entry: Entry, broke: str | None) -> tuple[str, dict[str, bool]] | None:
    """Why a write that is about to begin may have happened already, and what to note so that it is asked once."""
    if broke:
        return f"It raised {broke.rstrip('.')}.", {}
    if call.tool.effect == "write" and entry.details.get("is_cut"):
        return CUT, {"is_cut": False}
    if call.tool.effect == "write" and not entry.details.get("is_checked") and _may_have_lost_writes(run):
        return REWOUND, {"is_checked": True}
    return None


def _may_have_lost_writes(run: RunTx) -> bool:
    return rewinds.dates_from(run) < rewinds.last_noticed(run.tx)


def _begun(run: RunTx, entry: Entry, checked: Checked) -> Begun:
    checked = made_defaults.restored(entry, checked)
    if entry.effect != "read" and (made := made_defaults.to_store(entry, checked)):
        entry = steps.update(run, entry, detail=dumps(entry.details | made))
    run.emit(payloads.ToolStarted(**entry.named, attempt=entry.attempt), entry.worker)
    count_tool_call(run)
    return Begun(entry, checked)


def _changed(args: Any) -> str:
    return searchable(f"A person changed the arguments to {dumps(args)} before approving.")


def _end(run: RunTx, entry: Entry, state: str, why: str) -> Outcome:
    return outcome_of(calls.finish(run, entry, state, why))
