"""The replies that last: a run's stream, a thread's stream, and the wait for a run's result."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress

from sse_starlette import ServerSentEvent
from starlette.responses import StreamingResponse
from starlette.types import Send

from waypost.errors import InvalidInput, NotFound
from waypost.plain import dumps
from waypost.records import ENDED
from waypost.runs.starting import thread_id
from waypost.server.protocol import tickets
from waypost.server.protocol.client import Client, reachable
from waypost.server.protocol.feed import POLL_SECONDS, STOPPED_RANK, Feed, Part, Wanted
from waypost.server.protocol.launching import Launched
from waypost.server.protocol.modes import Modes, wanted_by
from waypost.server.protocol.project_auth import Filter
from waypost.server.protocol.states import GOING, STOPS, state_of
from waypost.server.streams import frame
from waypost.storage import threads
from waypost.storage.database import Row, Tx
from waypost.storage.runs import find_run

Place = tuple[int, int]
"""A frame's id: the number of the event behind it, and its rank among that event's frames."""

HEARTBEAT_SECONDS = 15
THREAD_STREAM_SECONDS = 600
"""After so long a thread's stream ends at its next quiet moment. Its client comes back, and is identified again."""
EVENTS_PER_RUN = 10**8
_FRAMES_PER_PART = 10
_AFTER_ALL = (STOPPED_RANK + 1) * _FRAMES_PER_PART


def place_of(last_event_id: str | None) -> Place | None:
    if last_event_id in (None, "", "-", "-1"):
        return None
    if found := re.fullmatch(r"([0-9]{1,16})-([0-9]{1,9})", last_event_id or ""):
        return int(found[1]), int(found[2])
    raise InvalidInput("Last-Event-ID is not an id from this stream. Send the last one that you got, or none.")


def unsent(modes: Modes, part: Part, order: int, last: Place) -> list[ServerSentEvent]:
    """The part's frames that come after the place `last`."""
    frames = []
    for number, name, data in modes.frames(part):
        place = None if part.rank is None else (order, part.rank * _FRAMES_PER_PART + number)
        if place is None or place > last:
            frames.append(frame(name, data, place and f"{place[0]}-{place[1]}"))
    return frames


async def of_run(
    client: Client, launched: Launched, asked: list[str], subgraphs: bool, last: Place | None
) -> AsyncIterator[ServerSentEvent]:
    """Up to the run's next stop. A client that comes back is taken through the leg again, and gets what is new."""
    run, after = launched.run, launched.after
    if last is None:
        last = (after, _AFTER_ALL)
        yield frame("metadata", {"run_id": run.id, "attempt": 1}, f"{after}-{_AFTER_ALL}")
    modes = Modes(run, asked, launched.is_resolved)
    try:
        async with aclosing(Feed(client, run, after, wanted_by(asked, subgraphs)).parts()) as parts:
            async for part in parts:
                # A client that has had only `metadata` gets the run's last frames, even if they are not new.
                is_news = part.kind == "stopped" and last[1] == _AFTER_ALL
                for each in (frames := unsent(modes, part, part.seq, (0, 0) if is_news else last)):
                    yield each
                if part.kind == "stopped" and frames:
                    await tickets.was_sent(client, run.thread, part.data.run.pending)
    except NotFound as error:
        yield frame("error", {"error": "NotFound", "message": str(error)})


async def of_thread(
    client: Client, name: str, demanded: Filter, wanted: Wanted, since: int | None
) -> AsyncGenerator[tuple[Feed, Part, int]]:
    """The parts of a thread's runs, each with a number that grows along the thread. The thread may not exist yet.

    It begins with the leg that holds the number `since`, or else with the latest.
    """
    service, id, ends_at = client.service, thread_id(client.user, name), time.monotonic() + THREAD_STREAM_SECONDS
    feed, position = None, 0

    def look(tx: Tx) -> tuple[Row | None, int]:
        """The run that has something new to tell, and the number of the event after which that begins."""
        if (thread := threads.find(tx, id)) is None or thread.run_id is None:
            return None, 0
        reachable(thread, name, demanded)
        rows = threads.runs_from(tx, id, position or (since or 0) // EVENTS_PER_RUN)
        if feed is None:
            first = rows[0] if since is not None and rows else find_run(tx, thread.run_id)
            until = first["events"] if since is None else since - first["position"] * EVENTS_PER_RUN
            return first, threads.leg_start(tx, first["id"], STOPS, until)
        if rows[0]["events"] > feed.seq:
            return rows[0], feed.seq
        return (rows[1], 0) if rows[0]["status"] in ENDED and rows[1:] else (None, 0)

    with suppress(NotFound):
        while not (service.background.stopping.is_set() or service.runner.is_closed):
            async with service.runner.services.live.follow(id, tokens=False) as news:
                row, after = await service.read(look)
                if row is None:
                    if time.monotonic() > ends_at:
                        return
                    with suppress(TimeoutError):
                        await asyncio.wait_for(news.get(), POLL_SECONDS)
                    continue
            if feed is None or feed.run.id != row["id"]:
                feed, position = (
                    Feed(client, await service.run(client.caller, row["id"]), after, wanted),
                    row["position"],
                )
            async with aclosing(feed.parts()) as parts:
                async for part in parts:
                    yield feed, part, position * EVENTS_PER_RUN + part.seq


async def waited(client: Client, launched: Launched) -> AsyncIterator[str]:
    """Blank lines while the run works, and then its result."""
    service, background, run_id = client.service, client.service.background, launched.run.id
    try:
        while not background.stopping.is_set():
            await background.unless_stopping(service.runner.wait(run_id), HEARTBEAT_SECONDS)
            if (state := await state_of(service, client.caller, run_id)).run.status not in GOING:
                yield dumps(state.values if launched.is_resolved else state.result)
                await tickets.was_sent(client, state.run.thread, state.run.pending)
                return
            yield "\n"
    except NotFound as error:
        yield dumps({"__error__": {"error": "NotFound", "message": str(error)}})
        return
    raise ConnectionAbortedError


class Waiting(StreamingResponse):
    """The head goes at once and the result later. A client whose connection drops asks `Location` again."""

    def __init__(self, body: AsyncIterator[str], headers: dict[str, str]) -> None:
        super().__init__(body, media_type="application/json", headers=headers)

    async def stream_response(self, send: Send) -> None:
        """When the server stops, the reply is left unfinished, or it would be taken for the result."""
        with suppress(ConnectionAbortedError):
            await super().stream_response(send)
