"""Stores how a tool call or a worker's task ended, and asks the right people if nobody knows."""

from typing import Any, Unpack

from waypost import payloads
from waypost.approvals import USER, Approval
from waypost.plain import digest, dumps
from waypost.records import Request
from waypost.storage import requests, steps
from waypost.storage.database import Tx
from waypost.storage.requests import Ask
from waypost.storage.runs import RunTx, searchable
from waypost.storage.steps import Entry


def finish(
    run: RunTx,
    call: Entry,
    state: str,
    result: Any,
    *,
    note: str | None = None,
    detail: Any = None,
    seconds: float | None = None,
    **how: Unpack[payloads.Provenance],
) -> Entry:
    """Store a call's outcome. If the call has one already, this is a late result, which only people see."""
    notes = " ".join(filter(None, [call.note, note])) or None
    columns: dict[str, Any] = {"note": notes and searchable(notes), "seconds": seconds}
    columns |= {} if not detail else {"detail": dumps(call.details | detail)}
    columns |= {"is_owed": 0} if state in ("failed", "rejected", "expired") and call.kind == "tool" else {}
    if call.is_open:
        ended = steps.settle(run, call, state, result, **columns)
    else:
        ended = steps.follow(run, call, state, is_current=False, output=dumps(result), **columns)
    finished = payloads.TaskFinished if call.kind == "task" else payloads.ToolFinished
    run.emit(finished(**ended.named, state=state, seconds=seconds, **how), call.worker)
    if call.state == "unknown":
        request = requests.standing(run, call.key, "unknown_outcome")
        if request and request.state == "open":
            requests.settle(run, request, "happened" if state == "done" else "did_not_happen", result)
            requests.spend(run, request)
    return ended


def refuse(run: RunTx, call: Entry, state: str, reason: str | None = None) -> Entry:
    """End a held call as "rejected" or "expired"."""
    why = f"A person rejected this call.{f' Their reason: {reason}' if reason else ''}"
    late = "Nobody approved this call in time. Its approval can be asked for again."
    return finish(run, steps.update(run, call, note=None), state, late if state == "expired" else why)


def doubt(run: RunTx, call: Entry, why: str, schema: Any = None) -> Request:
    """Mark a write's outcome as unknown, and open a request about it for those who had to approve the write."""
    if call.state != "unknown":
        steps.update(run, call, state="unknown", output=dumps(why))
    needed = approval_of(call) or _graphs_approval(run.tx, call)
    if needed is None and "undoes" in call.details:
        needed = undo_approval(run.tx, call.details["undoes"])
    approval = needed and Approval(needed.by or None, escalate=needed.escalate, remind=needed.remind)
    asked = Ask(call.key, "unknown_outcome", "call", why, call.worker, call.name, call.args, schema, approval=approval)
    return requests.ask(run, asked)


def doubt_unsettled(run: RunTx) -> list[Request]:
    """The run will not come back to its writes that have no outcome, so each goes to a person."""
    unsettled = [each for each in steps.still_open(run.tx, run.id) if each.state in steps.UNSETTLED]
    why = (
        "The outcome of {} is unknown. Its run ended while it ran; if it is still running, its own result settles this."
    )
    return [
        doubt(run, call, call.result if call.state == "unknown" else why.format(call.name))
        for call in unsettled
        if call.effect != "read" and not steps.has_run_graph(run.tx, call)
    ]


def approval_of(call: Entry) -> Approval | None:
    stored = call.details.get("approval")
    return None if stored is None else Approval(**stored)


def undo_approval(tx: Tx, place: tuple[str, str]) -> Approval | None:
    """Who decides when a write's undo goes wrong: the groups that approved the write, but not the run's own user."""
    call = next(reversed(steps.entries(tx, place[0], [place[1]])), None)
    return (_groups_of(approval_of(call)) or _graphs_approval(tx, call)) if call else None


def stuck_approval(tx: Tx, run_id: str, worker: str | None) -> Approval | None:
    """Who decides about a stuck agent. Its request quotes the last result, so the groups that approved that call do."""
    ended = sorted(steps.newest(tx, run_id, ["tool"]), key=lambda each: each.settled_seq or 0)
    last = {each.worker: each for each in ended if not worker or f"{each.worker}/".startswith(f"{worker}/")}
    return next(filter(None, (_groups_of(approval_of(each)) for each in last.values())), None)


def _graphs_approval(tx: Tx, call: Entry) -> Approval | None:
    """The groups whom a graph's own `interrupt()` asked about a call. Only the tool and the arguments tie the two."""
    sql = f"{requests.SELECT} WHERE run_id = :id AND about = 'interrupt' AND tool = :tool ORDER BY seq"
    asked = [requests.as_request(row) for row in tx.all(sql, id=call.run_id, tool=call.name)]
    same = [each for each in asked if digest(each.args) == digest(call.args)]
    return next(filter(None, (_groups_of(each.approval) for each in reversed(same or asked))), None)


def _groups_of(needed: Approval | None) -> Approval | None:
    if needed is None or not (groups := [seat for seat in needed.by if seat != USER]):
        return None
    return Approval(groups, escalate=needed.escalate, remind=needed.remind)


def approved(run: RunTx) -> list[Entry]:
    """The calls that a person has approved, or has asked to be tried again, and that have not been made."""

    def is_approved(call: Entry) -> bool:
        request = requests.standing(run, call.key, "approval") if call.state == "held" else None
        is_cleared = call.state == "ready" and call.effect != "read" and "waits" not in call.details
        return request.state in requests.APPROVED if request else is_cleared

    return [call for call in steps.still_open(run.tx, run.id) if is_approved(call)]
