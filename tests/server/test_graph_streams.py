"""A user's own graph, streamed through the server, beside the same graph streamed by LangGraph."""

import asyncio
import operator
from typing import Annotated, TypedDict

import httpx
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.pregel.remote import RemoteGraph

from tests.models.loopback import Loopback, calls
from tests.server.support import serving
from waypost import Workflow

pytestmark = pytest.mark.soak_on_postgres

THREAD = {"configurable": {"thread_id": "t"}}
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


class Shown(TypedDict):
    log: Annotated[list[str], operator.add]


class Whole(Shown):
    secret: str


def fetch(state):
    get_stream_writer()({"进度": 0.5})
    return {"log": ["fetched"], "secret": "hidden"}


async def store(state):
    get_stream_writer()("storing")
    return {"log": ["stored"]}


PIPELINE = StateGraph(Whole, output_schema=Shown).add_sequence([fetch, store]).add_edge(START, "fetch").compile()


async def test_updates_and_custom_chunks_are_langgraphs_own_and_survive_a_drop(db):
    modes = ["updates", "custom"]
    local = [each async for each in PIPELINE.astream({"log": []}, stream_mode=modes, output_keys=["log"])]
    async with serving(db, [Workflow("pipeline", PIPELINE)]) as server:
        remote = RemoteGraph("pipeline", client=server.sdk("admin"))
        assert [each[:2] async for each in remote.astream({"log": []}, THREAD, stream_mode=modes)] == local
        assert len(local) == 4 and "hidden" not in str(local)

        (run,) = await server.runner.runs()
        path = f"/threads/t/runs/{run.id}/stream?{httpx.QueryParams({'stream_mode': modes})}"
        whole = await server.frames("admin", "GET", path)
        assert [frame[1:] for frame in whole[1:]] == local
        for number, (id, _, _) in enumerate(whole):
            assert await server.frames("admin", "GET", path, last=id) == whole[number + 1 :]


async def test_what_a_node_writes_arrives_while_it_still_runs(db):
    heard = asyncio.Event()

    async def slow(state):
        get_stream_writer()("halfway")
        await heard.wait()

    async with serving(db, [Workflow("slow", StateGraph(Shown).add_node(slow).add_edge(START, "slow"))]) as server:
        async with asyncio.timeout(30):
            async for part in server.sdk("admin").runs.stream(None, "slow", input={"log": []}, stream_mode="custom"):
                if part.data == "halfway":
                    assert [run.phase for run in await server.runner.runs("running")] == ["slow"]
                    heard.set()
        assert heard.is_set()


async def test_a_prebuilt_agents_tokens_come_once_and_in_order(db):
    def look() -> str:
        """Look."""
        return "Rain"

    answer = "It is raining, so take an umbrella."
    with Loopback([calls(("look", {})), answer]) as provider:
        model = ChatOpenAI(model="test", base_url=provider.url, api_key="none", streaming=True)
        async with serving(db, [Workflow("prebuilt", create_agent(model, [look]))]) as server:
            remote = RemoteGraph("prebuilt", client=server.sdk("ann"))
            said = [each async for each in remote.astream(HELLO, THREAD, stream_mode="messages")]
    assert [about["langgraph_node"] for _, about in said[:3]] == ["model", "tools", "model"]
    assert [message["content"] for message, _ in said[:2]] == ["", "Rain"]
    tokens = [message for message, _ in said[2:]]
    assert len(tokens) > 2 and len({each["id"] for each in tokens}) == 1
    assert "".join(each["content"] for each in tokens) == answer


@pytest.mark.parametrize("reply", [("ai", "Hi"), [{"role": "assistant", "content": "Hi"}]])
async def test_a_nodes_message_comes_once_in_whatever_form_it_is_returned(db, reply):
    graph = StateGraph(MessagesState).add_node("greet", lambda _: {"messages": reply}).add_edge(START, "greet")
    async with serving(db, [Workflow("greeter", graph)]) as server:
        remote = RemoteGraph("greeter", client=server.sdk("ann"))
        assert [each["content"] async for each, _ in remote.astream(HELLO, THREAD, stream_mode="messages")] == ["Hi"]


async def test_a_client_that_comes_a_moment_after_its_run_gets_every_token(server, monkeypatch):
    monkeypatch.setattr("waypost.server.service.FOLLOW_SECONDS", 600)
    client = server.sdk("ann")
    run = await client.runs.create("t", "support", input=HELLO, stream_mode="messages-tuple", if_not_exists="create")
    await server.runner.wait(run["run_id"])
    parts = [part async for part in client.runs.join_stream("t", run["run_id"], stream_mode="messages-tuple")]
    assert [part.data[0]["content"] for part in parts if part.event == "messages"] == ["You", " said:", " Hello", ""]


@pytest.mark.parametrize("way", ["sdk", "api"])
async def test_a_run_that_ends_before_the_server_has_answered_still_streams_its_tokens(server, monkeypatch, way):
    monkeypatch.setattr("waypost.server.service.FOLLOW_SECONDS", 600)
    start = server.runner.start

    async def start_slowly(*args, **options):
        return await server.runner.wait((await start(*args, **options)).id)

    monkeypatch.setattr(server.runner, "start", start_slowly)
    if way == "sdk":
        stream = server.sdk("ann").runs.stream(None, "support", input=HELLO, stream_mode="messages-tuple")
        assert [part.data[0]["content"] async for part in stream if part.event == "messages"][:2] == ["You", " said:"]
    else:
        reply = await server.post("ann", "/api/runs/stream", {"workflow": "support", "input": "Hello"})
        assert reply.text.count("event: token") == 3


async def test_a_subgraphs_long_conversation_is_streamed_whole_and_not_listed_again_at_each_step(db):
    inner = StateGraph(MessagesState).add_node("greet", lambda _: {"messages": [("ai", "Hi")]}).add_edge(START, "greet")
    graph = StateGraph(MessagesState).add_node("inner", inner.compile()).add_edge(START, "inner")
    said = [str(number) for number in range(500)]
    async with serving(db, [Workflow("outer", graph)]) as server:
        stream = server.sdk("admin").runs.stream(None, "outer", input={"messages": said}, stream_subgraphs=True)
        inside = [part.data async for part in stream if part.event.startswith("values|inner")]
        assert [each["content"] for each in inside[-1]["messages"]] == [*said, "Hi"]
        events = await server.runner.events((await server.runner.runs())[0].id)
        assert 0 < max(len(each.payload.refs or ()) for each in events if each.type == "stream") <= 65
