"""Making a read: it is safe to try again, to cache, and to answer from elsewhere."""

import asyncio
import time
from dataclasses import replace

from waypost import payloads
from waypost.engine.scope import Scope
from waypost.plain import digest, dumps, loads
from waypost.records import moment
from waypost.tools.admission import Begun, Call
from waypost.tools.definition import Tool
from waypost.tools.invoking import Ending, Invoker

STALE_SECONDS = 86_400


def _has_breaker(tool: Tool) -> bool:
    return tool.is_wrapped or not tool.is_foreign


async def breaker_wait(scope: Scope, tool: Tool) -> float:
    services = scope.attempt.services
    if not _has_breaker(tool):
        return 0
    return await services.controls.breaker_wait(f"tool:{tool.name}", services.settings.gateway.tool_breaker)


async def breaker_record(scope: Scope, tool: Tool, ending: Ending) -> None:
    if not _has_breaker(tool):
        return
    services = scope.attempt.services
    policy = services.settings.gateway.tool_breaker
    ok = ending.how != "broke"
    if change := await services.controls.breaker_record(f"tool:{tool.name}", policy, ok=ok, seconds=ending.seconds):
        scope.emit(payloads.Breaker(name=f"tool:{tool.name}", state=change))


async def read(scope: Scope, call: Call, begun: Begun, invoker: Invoker) -> Ending:
    attempt, tool = scope.attempt, call.tool
    controls = attempt.services.controls
    keep = max(tool.cache or 0, STALE_SECONDS if tool.fallback == "stale" else 0)
    kept = name = None
    if keep:
        # Two agents may each have a tool of one name.
        code = [getattr(tool.function, part, "") for part in ("__module__", "__qualname__")]
        configured = loads(attempt.values.get("configurable")) or {}
        configured.pop("thread_id", None)
        who = [attempt.user, attempt.roles, attempt.context, configured]
        name = f"read:{digest(tool.name, tool.signature, code, begun.checked.canonical, who)}"
        kept = loads(await controls.cache_get(name))
    if kept and tool.cache and time.time() - kept["at"] < tool.cache:
        scope.emit(payloads.CacheHit(tool=tool.name))
        return Ending("returned", kept["value"], 0.0)

    ending = await _with_retries(scope, call, begun, invoker)
    if ending.how == "returned" and name and ending.is_reusable:
        await controls.cache_put(name, dumps({"at": time.time(), "value": ending.value}).encode(), keep, attempt.user)
    if ending.how != "broke":
        return ending
    if tool.fallback == "stale" and kept:
        scope.emit(payloads.Fallback(tool=tool.name, to="stale"))
        when = moment(kept["at"]).astimezone()
        note = f"This result is stale, from {when:%Y-%m-%d %H:%M %Z}: the tool is failing now."
        return Ending("returned", kept["value"], ending.seconds, note)
    if callable(tool.fallback):
        scope.emit(payloads.Fallback(tool=tool.name, to="function"))
        other = await _once(scope, call, begun, invoker, tool.fallback)
        if other.how == "returned":
            return replace(other, note="This result is from a fallback: the tool is failing now.")
    return ending


async def _with_retries(scope: Scope, call: Call, begun: Begun, invoker: Invoker) -> Ending:
    tool, tries = call.tool, 0
    while not (wait := await breaker_wait(scope, tool)):
        ending = await _once(scope, call, replace(begun, is_retry=bool(tries)), invoker)
        await breaker_record(scope, tool, ending)
        tries += 1
        if not ending.is_passing or tries > tool.retries or scope.seconds_left <= 0:
            return ending
        scope.emit(payloads.Retry(tool=tool.name, error=ending.value))
        await scope.attempt.sleep(scope.attempt.services.settings.gateway.backoff_after(tries))
    return Ending(
        "broke", f"{tool.name} keeps failing, so it is not being called for {wait:.0f} s.", 0.0, is_passing=True
    )


async def _once(scope: Scope, call: Call, begun: Begun, invoker: Invoker, function: object = None) -> Ending:
    tool = call.tool
    # Not wait_for: that would wait for a tool that ignores its cancellation.
    task = asyncio.create_task(invoker(scope, call, begun, function))
    try:
        await asyncio.wait([task], timeout=tool.timeout)
        if task.done():
            return task.result()
        return Ending("broke", f"It timed out after {tool.timeout:g} s.", tool.timeout or 0, is_passing=True)
    finally:
        task.cancel()
