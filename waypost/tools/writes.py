"""Making a write, and finding out what became of one. A write is never cancelled: its result is the truth."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

from waypost import payloads
from waypost.engine.control_flow import Parked
from waypost.engine.scope import Scope
from waypost.errors import InvalidInput, NotFound, StorageError, describe
from waypost.plain import dumps, plain, shorten
from waypost.storage import calls, requests, steps
from waypost.storage.journal import LeaseLost
from waypost.storage.runs import RunTx
from waypost.storage.steps import Entry
from waypost.telemetry.masking import mask_secrets
from waypost.tools import gate, made_defaults
from waypost.tools.admission import Begun, Call, Outcome
from waypost.tools.context import ToolContext, Verdict
from waypost.tools.invoking import Ending, Invoker, consult
from waypost.tools.reads import breaker_record

STILL_RUNNING = "The call may still be running; if it ends, its own result settles this."
HAS_ENDED = "It is no longer running here."


async def write(scope: Scope, call: Call, begun: Begun, invoker: Invoker) -> Outcome | None:
    """Make one attempt and store how it ended. None means that this left its outcome in doubt."""
    attempt, tool = scope.attempt, call.tool
    services = attempt.services
    task = asyncio.create_task(invoker(scope, call, begun, None))
    services.calls[task] = (attempt.run_id, call.key)
    await asyncio.wait([task], timeout=tool.timeout)
    if task.done():
        try:
            outcome = await store(scope, call, begun, task.result())
        finally:
            del services.calls[task]
        await breaker_record(scope, tool, task.result())
        return outcome

    async def report_late() -> None:
        try:
            await _report_unfenced(scope, call, begun, await task)
        finally:
            del services.calls[task]

    services.overdue.add(services.spawn(report_late()))
    late = Ending("broke", f"It timed out after {tool.timeout:g} s.", tool.timeout or 0)
    await breaker_record(scope, tool, late)

    def note_time_out(run: RunTx) -> None:
        if (entry := steps.get(run, call.key)).state == "started":
            steps.update(run, entry, output=dumps(late.value))

    attempt.journal.stage(note_time_out)
    return None


async def store(scope: Scope, call: Call, begun: Begun, ending: Ending) -> Outcome | None:
    journal = scope.attempt.journal
    try:
        outcome = await journal.commit(lambda run: _report(run, call, begun, ending), "outcome")
    except LeaseLost:
        await _report_unfenced(scope, call, begun, ending)
        raise
    except StorageError:
        journal.stage(lambda run: _report(run, call, begun, ending))  # If any later commit works, it is kept.
        raise
    if ending.how == "halted" and not isinstance(ending.value, Parked):
        raise ending.value
    return outcome


async def _report_unfenced(scope: Scope, call: Call, begun: Begun, ending: Ending) -> None:
    """The one thing that anyone who began a call may do, owner or not."""
    store = scope.attempt.services.store
    with suppress(NotFound):  # The run was erased.
        await store.change(scope.attempt.run_id, lambda run: _report(run, call, begun, ending, late=True), "late")


def _report(run: RunTx, call: Call, begun: Begun, ending: Ending, late: bool = False) -> Outcome | None:
    tool, entry = call.tool, steps.get(run, call.key)
    is_latest = entry.attempt == begun.entry.attempt and entry.state in (*steps.UNSETTLED, "abandoned")
    how: dict[str, Any] = {"note": ending.note, "seconds": ending.seconds, "detail": ending.detail}
    how |= {"late": True} if late else {}
    if entry.state == "done":
        return gate.outcome_of(entry)
    if ending.how == "returned":
        return replace(gate.outcome_of(calls.finish(run, entry, "done", ending.value, **how)), live=ending.live)
    if not is_latest:
        return None
    if ending.how == "halted":
        if entry.state == "started":  # Its function runs again from its start, and finds its steps on the record.
            waits = {"waits": ending.value.wait_ids if isinstance(ending.value, Parked) and not late else None}
            steps.update(
                run, entry, state="ready", tries=entry.tries - 1, detail=dumps(entry.details | waits | ending.detail)
            )
        return None
    # A refusal speaks only for its own attempt. An idempotent call is tried again while in doubt, unless a person's
    # "retry" has cleared the earlier attempts.
    is_in_doubt = tool.effect == "idempotent" and entry.tries > 1 and entry.details.get("cleared") != entry.attempt - 1
    is_clear = ending.how == "refused" and not is_in_doubt
    if is_clear or (tool.effect == "read" and not (ending.is_passing and gate.is_retrying(run, tool, entry))):
        return replace(gate.outcome_of(calls.finish(run, entry, "failed", ending.value, **how)), live=ending.live)
    cause = f"It raised {ending.value.rstrip('.')}."
    if entry.state == "started":
        steps.update(run, entry, has_ended=1, output=dumps(cause))
    elif (request := requests.standing(run, call.key, "unknown_outcome")) and request.state == "open":
        requests.amend(run, request, f"The outcome of {tool.name} is unknown. {cause} {HAS_ENDED}")
    run.emit(payloads.ToolError(**entry.named, error=ending.value), entry.worker)
    return None


async def investigate(scope: Scope, call: Call, entry: Entry) -> None:
    """Settle a write that began and has no outcome: by `verify` if it can, else by asking a person."""
    attempt, tool = scope.attempt, call.tool
    services = attempt.services
    # Before asking: "it did not happen" proves nothing about a call that ended only afterwards.
    ended = (attempt.run_id, call.key) not in services.calls.values() and (
        bool(entry.has_ended) or entry.owner == services.owner.id or services.owner.is_gone(entry.owner)
    )
    verdict = await _verify(scope, call, entry) if tool.verify else None

    def settle(run: RunTx) -> None:
        now = steps.get(run, call.key)
        if now.state != "started":  # Its own result came first.
            return
        cause = now.result or "The process stopped while it ran."
        if verdict:
            run.emit(payloads.Verified(**now.named, found=verdict.state), now.worker)
        if verdict and verdict.state == "happened":
            calls.finish(run, now, "done", verdict.result, verified=True)
        elif verdict and verdict.state == "did_not_happen" and ended:
            if now.tries > tool.retries:
                calls.finish(run, now, "failed", f"{cause} A check found that it did not happen.")
            else:
                steps.update(run, now, state="ready")
        else:
            state = HAS_ENDED if ended or now.has_ended else STILL_RUNNING
            why = f"The outcome of {tool.name} is unknown. {cause}{_finding(verdict)} {state}"
            calls.doubt(run, now, why, tool.parameters.schema)

    await attempt.journal.commit(settle, "verdict")


def _finding(verdict: Verdict | None) -> str:
    if verdict is None:
        return ""
    if verdict.state == "did_not_happen":
        return " verify found no trace of it so far."
    return f" verify could not tell ({verdict.result})." if verdict.result else " verify could not tell."


async def _verify(scope: Scope, call: Call, entry: Entry) -> Verdict:
    tool = call.tool
    assert tool.verify is not None
    try:
        values = made_defaults.restored(entry, tool.parameters.check(entry.args)).values
        context = ToolContext.of(scope.attempt, call.step)
        found = await consult(scope.attempt.services, tool.verify, max(tool.timeout or 0, 30), values, context)
    except Exception as error:
        return Verdict.unknown(mask_secrets(shorten(plain(describe(error)), 300)))
    if isinstance(found, bool):
        found = Verdict.happened() if found else Verdict.did_not_happen()
    if not isinstance(found, Verdict):
        # Guessing from "not found" or an empty list could pay twice, or report a payment never made.
        return Verdict.unknown(None if found is None else f"it returned a {type(found).__name__}, not a Verdict")
    try:
        return Verdict(found.state, plain(found.result))
    except InvalidInput as error:
        return Verdict(found.state, str(error))
