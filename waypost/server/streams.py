"""A run's events and tokens as server-sent events."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from sse_starlette import EventSourceResponse, ServerSentEvent

from waypost.errors import NotFound
from waypost.plain import dumps, plain
from waypost.records import Event, Run
from waypost.runs.runner import AsyncRunner
from waypost.server.access import Caller
from waypost.server.service import Service

SEND_SECONDS = 60
"""A client that reads nothing for so long is dropped. It can come back with `Last-Event-ID`."""


def frame(name: str, data: Any, id: str | None = None) -> ServerSentEvent:
    return ServerSentEvent(dumps(data), event=name, id=id)


def respond(frames: AsyncIterator[ServerSentEvent], headers: dict[str, str] | None = None) -> EventSourceResponse:
    """The response ends its stream by itself when the server is told to stop."""
    return EventSourceResponse(frames, headers=headers, send_timeout=SEND_SECONDS)


def following(runner: AsyncRunner, run_id: str, after: int, tokens: bool) -> "aclosing[Any]":
    events: Any = runner.follow(run_id, after=after, tokens=tokens)
    return aclosing(events)


async def of_run(
    service: Service, caller: Caller, run: Run, after: int, tokens: bool, *, unnamed: bool = False
) -> AsyncIterator[ServerSentEvent]:
    """Until the run's next stop. Only then comes `end`, so a client can tell that from a dropped stream.

    `unnamed` suits a browser, which has no way to listen for events of every name.
    """
    event: Event
    runner, run_id = service.runner, run.id
    try:
        async with following(runner, run_id, after, tokens) as events:
            async for event in events:
                await service.check_again(caller, run, [event])
                data = plain(caller.view_of_event(run, event))
                yield frame("message" if unnamed else event.type, data, str(event.seq) if event.seq else None)
        if not runner.is_closed:
            yield frame("end", {"run_id": run_id, "status": (await runner.get(run_id)).status})
    except NotFound:  # A run that the caller may no longer read is reported as erased.
        yield frame("end", {"run_id": run_id, "status": "erased"})
