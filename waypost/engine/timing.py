"""Waiting for time and for signals. The time is the database's, and a run that waits holds no process."""

import asyncio
from collections.abc import Awaitable
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from waypost.engine.bridge import blocking
from waypost.engine.control_flow import Parked
from waypost.engine.fingerprints import Fingerprint
from waypost.engine.scope import Scope, current, in_tool, node_scope
from waypost.engine.strands import strand
from waypost.engine.tasks import Step
from waypost.errors import InvalidInput
from waypost.plain import check_name, digest
from waypost.records import Request, moment
from waypost.storage import requests, steps, waits
from waypost.storage.requests import WaitKind
from waypost.storage.runs import RunTx

RACE_SECONDS = 0.3
"""A wait that its code cancelled before gives the code this long to cancel it again."""


def anow() -> Awaitable[datetime]:
    """`now` for async code."""
    scope = _scope("now")
    step = scope.reach("value", "now", Fingerprint("now"))

    def read_clock(run: RunTx) -> float:
        if entry := steps.find(run.tx, run.id, step.key):
            return float(entry.result)
        steps.keep(run, step.id, run.tx.now)
        return run.tx.now

    async def recorded() -> datetime:
        if step.recorded:
            return moment(step.recorded.result)
        scope.attempt.before_new(step.key, "a reading of the clock")
        return moment(await scope.attempt.commit(read_clock, "value"))

    return _run(step, recorded())


def now() -> datetime:
    """The time, in UTC. Code that runs again gets the same time from the same call."""
    return blocking(_scope("now").attempt, "anow()", anow)


def asleep(until: float | timedelta | datetime) -> Awaitable[None]:
    """`sleep` for async code."""
    scope, limit = _scope("sleep"), _limit("sleep", until)
    assert scope.task is not None
    # A length is often computed from the clock or at random, and so differs when the code runs again. Such a sleep is
    # matched by its order. Parallel sleeps of a whole number of seconds are matched by their length.
    is_exact = strand() != scope.task.own_strand and isinstance(limit, float) and limit.is_integer()
    step = scope.reach("wait", "sleep", Fingerprint(digest(str(limit), size=8)), or_next=not is_exact)
    return _wait(scope, step, "timer", limit, "")


def sleep(until: float | timedelta | datetime) -> None:
    """Wait for so many seconds, for a `timedelta`, or until an aware `datetime`."""
    blocking(_scope("sleep").attempt, "asleep(...)", lambda: asleep(until))


def areceive(topic: str, *, timeout: float | timedelta | datetime | None = None) -> Awaitable[Any]:
    """`receive` for async code."""
    check_name("topic", topic)
    scope, limit = _scope("receive"), None if timeout is None else _limit("receive", timeout)
    return _wait(scope, scope.reach("wait", "receive", Fingerprint(digest(topic, size=8))), "signal", limit, topic)


def receive(topic: str, *, timeout: float | timedelta | datetime | None = None) -> Any:
    """Wait for a signal that `runner.send` stores for the run's user. Returns its value, or None at the time-out."""
    return blocking(_scope("receive").attempt, "areceive(...)", lambda: areceive(topic, timeout=timeout))


def _wait(scope: Scope, step: Step, kind: WaitKind, limit: float | datetime | None, topic: str) -> Awaitable[Any]:
    attempt = scope.attempt
    armed: Request | None = None

    def look(run: RunTx, may_arm_again: bool) -> None:
        nonlocal armed  # A commit that is cancelled returns nothing.
        seconds = max(limit.timestamp() - run.tx.now, 0) if isinstance(limit, datetime) else limit
        if step.recorded and (earlier := requests.latest(run, step.key, kind)) and earlier["spent"]:
            if not may_arm_again:
                return
            seconds = earlier["expires_at"] and max(earlier["expires_at"] - run.tx.now, 0)
        reason = f"It waits for a signal on {topic}." if topic else "It sleeps."
        steps.begin(run, step.id)
        armed = waits.arm(run, waits.wait(step.key, kind, reason, scope.worker, seconds, topic))

    def deliver(run: RunTx, value: Any) -> None:
        if (entry := steps.get(run, step.key)).is_open:
            steps.settle(run, entry, "done", value)

    async def settled() -> Any:
        if step.recorded and not step.recorded.is_open:
            return step.recorded.result
        if step.recorded is None:
            attempt.before_new(step.key, f"a call to {step.id.name}")
        may_arm_again = False
        while armed is None or armed.state == "armed":
            if may_arm_again:
                await (scope.inside(step).wait([armed.id]) if armed else attempt.sleep(RACE_SECONDS))
            await attempt.commit(partial(look, may_arm_again=may_arm_again), "wait")
            may_arm_again = True
        attempt.journal.stage(partial(deliver, value=armed.value))  # Only now is the code sure to get the value.
        return armed.value

    async def unless_cancelled() -> Any:
        try:
            return await _run(step, settled())
        except asyncio.CancelledError:
            # It lost a race in the user's code, so it must not take a signal that nobody would read.
            if not (attempt.stop_as or (step.task and step.task.halt)):
                attempt.journal.stage(partial(waits.withdraw, keys=[step.key]))
            elif armed and step.task:  # A parallel step's pause ended the code. This wait may wake the run too.
                step.task.note(step, Parked([armed.id]))
            raise

    return unless_cancelled()


def _run(step: Step, work: Awaitable[Any]) -> Awaitable[Any]:
    assert step.task is not None
    return step.task.run(step, work)


def _scope(what: str) -> Scope:
    scope = (current.get() is None and in_tool.get()) or node_scope(f"{what}()")[0]
    if scope.task is None or scope.task.is_write:
        raise InvalidInput(
            f"{what}() cannot be called in a write, a guard or a rule, which must not run again from its start. "
            'Call it in a node, or in a tool with effect="read".'
        )
    return scope


def _limit(what: str, given: object) -> float | datetime:
    if isinstance(given, datetime):
        if given.utcoffset() is None:
            raise InvalidInput(
                f"{what}() was given a time with no zone: {given}. Give it a tzinfo, or start from now()."
            )
        return given
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or seconds != seconds:
        raise InvalidInput(f"{what}() takes seconds, a timedelta or a datetime, not {given!r}.")
    if not 0 <= seconds <= waits.MAX_SECONDS:
        how = f"{seconds} seconds" if abs(seconds) < 1e15 else "that long"
        raise InvalidInput(f"{what}() cannot wait for {how}. Give 0 or more, up to 100 years.")
    return float(seconds)
