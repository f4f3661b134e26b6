"""The order in which a follower gets tokens and stored events, however slowly it reads. The model is scripted."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from waypost import Agent, AsyncRunner, tool
from waypost.engine import scope
from waypost.runs import dispatcher
from waypost.testing import ScriptedModel, call

ANSWER = "it is raining"


def forecaster(may_look):
    @tool(effect="read")
    async def look() -> str:
        """Look outside."""
        await may_look.wait()
        return "Rain"

    return Agent("forecaster", model=ScriptedModel([call("look"), ANSWER]), tools=[look])


def stall_one_reading(runner, may_look):
    """The follower reads the record while the tool waits, and gets what it read only when the run has ended."""
    read = runner._read

    async def stalled(work):
        seen = await read(work)
        if any(event.type == "tool_started" for event in getattr(seen, "events", ())):
            may_look.set()
            await runner.driver.drives[seen.row["id"]].task
        return seen

    runner._read = stalled


def assert_the_answer_is_streamed_in_its_place(events):
    kinds = [event.type for event in events]
    first, words = kinds.index("token"), len(ANSWER.split())
    assert "".join(event.data["text"] for event in events[first : first + words]) == ANSWER
    assert "tool_finished" in kinds[:first]
    assert [event.data["text"] for event in events[first:] if event.type == "message"] == [ANSWER]


@pytest.mark.parametrize("skew", [0, -3600, 3600])
async def test_tokens_keep_their_place_for_a_slow_follower_whatever_the_workers_clock_says(db, monkeypatch, skew):
    monkeypatch.setattr(scope, "time", SimpleNamespace(time=lambda: time.time() + skew))
    may_look = asyncio.Event()
    async with AsyncRunner(db=db) as runner:
        stall_one_reading(runner, may_look)
        events = [event async for event in runner.stream(forecaster(may_look), "Go.")]
    assert_the_answer_is_streamed_in_its_place(events)


async def test_a_follower_hears_of_what_was_stored_while_it_read_without_polling(db, monkeypatch):
    monkeypatch.setattr(dispatcher, "POLL_SECONDS", 3600)
    may_look = asyncio.Event()
    async with AsyncRunner(db=db) as runner, asyncio.timeout(30):
        stall_one_reading(runner, may_look)
        events = [event async for event in runner.stream(forecaster(may_look), "Go.")]
    assert events[-1].type == "completed"


async def test_a_token_that_arrives_after_its_message_is_dropped(db):
    """As one does that travels through Redis while the follower polls."""
    may_look = asyncio.Event()
    may_look.set()
    async with AsyncRunner(db=db) as runner:
        live, on_their_way, events = runner.services.live, [], []
        publish, read = live.publish, runner._read
        live.publish = lambda run_id, token=None: on_their_way.append(token) if token else publish(run_id)

        async def reading(work):
            """Stop behind the answer, so that the follower reads once more."""
            seen = await read(work)
            kinds = [(event.type, event.data.get("text")) for event in getattr(seen, "events", ())]
            if ("message", ANSWER) in kinds:
                del seen.events[kinds.index(("message", ANSWER)) + 1 :]
                seen.under_way.append(seen.row)
            return seen

        runner._read = reading
        async for event in runner.stream(forecaster(may_look), "Go."):
            events.append(event)
            if event.type == "message" and event.data["text"] == ANSWER:
                for token in on_their_way:
                    publish(event.run_id, token)
    assert len(on_their_way) == 3 and "token" not in [event.type for event in events]
