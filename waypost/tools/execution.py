"""Taking one call from proposal to outcome: gate, intent, attempt, outcome, and doubt."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from waypost import payloads
from waypost.engine.control_flow import Failed
from waypost.engine.scope import Scope
from waypost.errors import InvalidInput
from waypost.models.controls import Throttled
from waypost.plain import digest, shorten
from waypost.storage import steps
from waypost.storage.runs import RunTx
from waypost.storage.steps import Identity
from waypost.tools import gate, reads, rules, writes
from waypost.tools.admission import Admission, Begun, Call, Edited, Held, InDoubt, Outcome, Ready
from waypost.tools.definition import Tool
from waypost.tools.invoking import Invoker, invoke

SHORT_WAIT_SECONDS = 5.0
"""A breaker that stays open for longer than this puts the run to sleep."""


def known_by(tool_name: str, args: Any) -> str:
    """The digest of a call as it was proposed."""
    return digest(tool_name, args, size=8)


async def propose(scope: Scope, tool: Tool, args: dict[str, Any], step: Identity) -> Call:
    """Validate a call, or raise `InvalidInput`, and ask the tool whether it needs approval."""
    if tool.undo and tool.is_made_in_a_run:
        scope.attempt.services.of_runs.keep(scope.attempt.run_id, step.key, tool)
    proposed = await rules.judged(scope, tool, args, step)
    if replayed := scope.attempt.replayed:
        replayed.compare_gate(step.key, tool.name, proposed.gate is not None)
    enclosing = tuple(each.key for each in scope.steps if each.key != step.key)
    return Call(step, tool, proposed, enclosing)


async def hold(scope: Scope, call: Call) -> Held | None:
    """Open the call's request if it needs one, but do not begin it: earlier calls come first."""
    if call.proposed.gate is None:
        return None
    await scope.before_write(call.key, _said(call))
    _, found = await _admit(scope, call, may_begin=False, skip=False)
    return found if isinstance(found, Held) else None


async def stored_outcome(scope: Scope, key: str) -> Outcome | None:
    """For a call that today's code cannot make: how it ended, if that is recorded. An open one is `Incompatible`."""

    def look(run: RunTx) -> Outcome | None:
        entry = steps.find(run.tx, run.id, key)
        if entry and entry.is_open:
            gate.check_unchanged(run, entry, None)
        return gate.outcome_of(entry) if entry else None

    return await scope.attempt.commit(look, "intent") if scope.attempt.has_past else None


async def perform(scope: Scope, call: Call, *, skip: bool = False, invoker: Invoker = invoke) -> Outcome | Held:
    """Run a call if it may run. One that is on the record gives its stored outcome."""
    attempt = scope.attempt
    if call.tool.effect != "read" or call.proposed.gate:
        await scope.before_write(call.key, _said(call))
    if call.tool.effect == "read":
        return await _perform(scope, call, skip, invoker)
    if (task := attempt.writes.get(call.key)) is None:
        task = attempt.writes[call.key] = attempt.services.spawn(_perform(scope, call, skip, invoker))
        task.add_done_callback(lambda _: attempt.writes.pop(call.key))
    outcome: Outcome | Held = await asyncio.shield(task)
    return outcome


async def _perform(scope: Scope, call: Call, skip: bool, invoker: Invoker) -> Outcome | Held:
    attempt, tool = scope.attempt, call.tool
    # A call that will only be held must not use up the rate, or a breaker's one probe, so it is looked at first.
    has_limits = bool(tool.rate or tool.concurrency)
    cleared, tries = not (has_limits or tool.retry_for), 0
    while True:
        if not scope.is_in_write:
            attempt.check()
        wait = await reads.breaker_wait(scope, tool) if cleared and tool.effect != "read" else 0
        may_begin = cleared and not wait and attempt.replayed is None
        async with AsyncExitStack() as stack:
            if may_begin and has_limits:
                await _take_slot(scope, tool, stack)
            call, found = await _admit(scope, call, may_begin=may_begin, skip=skip)
            if isinstance(found, Begun) and (outcome := await _attempt(scope, call, found, invoker)):
                return outcome
        if isinstance(found, Outcome | Held):
            return found
        if not scope.is_in_write:
            attempt.before_new(call.key, f"a call to {_said(call)}")
        cleared &= not (tool.retry_for and isinstance(found, Begun))
        match found:
            case InDoubt(entry):
                await writes.investigate(scope, call, entry)
            case Ready() if wait:
                if held := await _wait_for_breaker(scope, call, wait):
                    return held
            case Ready():
                cleared = True
            case Begun() if tool.effect == "idempotent" and (tries := tries + 1) <= tool.retries:
                await attempt.sleep(attempt.services.settings.gateway.backoff_after(tries))


async def _admit(scope: Scope, call: Call, *, may_begin: bool, skip: bool) -> tuple[Call, Admission]:
    """Pass the gate. If a person has edited the call, the tool's checks and its rule see the edit first."""
    attempt = scope.attempt
    owner = attempt.services.owner.id if may_begin else None

    def admit(run: RunTx) -> Admission | Failed:
        begins_as = None if run["pause"] and not scope.is_in_write else owner
        return rules.hold_while_broken(run, call) or gate.admit(run, call, begins_as, skip=skip)

    while True:
        found = await attempt.commit(admit, "intent")
        if isinstance(found, Failed):
            raise found
        if not isinstance(found, Edited):
            return call, found
        try:
            call = replace(call, edit=await rules.judged(scope, call.tool, found.args, call.step))
        except InvalidInput as error:
            call = replace(call, edit=str(error))


async def _attempt(scope: Scope, call: Call, begun: Begun, invoker: Invoker) -> Outcome | None:
    if call.tool.effect == "read":
        return await writes.store(scope, call, begun, await reads.read(scope, call, begun, invoker))
    return await writes.write(scope, call, begun, invoker)


async def _take_slot(scope: Scope, tool: Tool, stack: AsyncExitStack) -> None:
    controls = scope.attempt.services.controls
    while True:
        try:
            # In short waits, so that a pause or the run's time limit is noticed.
            return await stack.enter_async_context(controls.slot(f"tool:{tool.name}", tool.rate, tool.concurrency, 2))
        except Throttled as error:
            await _wait_in_process(scope, error.retry_after or 0)


async def _wait_for_breaker(scope: Scope, call: Call, seconds: float) -> Held | None:
    name = call.tool.name
    scope.emit(payloads.Breaker(name=f"tool:{name}", state="waiting", seconds=round(seconds, 1)))
    if seconds > SHORT_WAIT_SECONDS:
        why = f"{name} keeps failing, so it is not called until its breaker closes."
        return await scope.attempt.commit(lambda run: gate.sleep(run, call, "breaker", seconds, why), "wait")
    await scope.attempt.journal.flush()
    await _wait_in_process(scope, seconds)
    return None


async def _wait_in_process(scope: Scope, seconds: float) -> None:
    """Nothing has begun, so a crash meanwhile leaves no doubt."""
    await scope.attempt.sleep(min(seconds, scope.seconds_left))
    if scope.seconds_left <= 0:
        await scope.within_limits()


def _said(call: Call) -> str:
    return f"{call.tool.name} with {shorten(str(call.proposed.given), 200)}"
