"""A thread's own stream and its commands, and what a subgraph's stream may show."""

from typing import TypedDict

import pytest
from langgraph.graph import START, MessagesState, StateGraph

from tests.server.chats import APPROVE, paused, says
from tests.server.shop import effects
from tests.server.support import serving
from waypost import Agent, Workflow
from waypost.testing import ScriptedModel

pytestmark = pytest.mark.soak_on_postgres

EVERYTHING = ["values", "updates", "custom", "messages-tuple", "tasks", "checkpoints", "debug", "events"]


async def command(server, who, thread, method, **params):
    return (await server.post(who, f"/threads/{thread}/commands", {"id": 1, "method": method, "params": params})).json()


async def test_a_response_decides_only_the_pause_that_it_names_and_only_for_one_who_may(server):
    _, thread, (pause,) = await paused(server, "twice", "ann")
    answer = {"interrupt_id": pause["id"], "response": APPROVE}
    assert (await command(server, "ann", thread, "input.respond", **answer))["error"] == "permission_denied"
    assert (await command(server, "bob", thread, "input.respond", **answer))["error"] == "NotFound"

    _, thread, (pause,) = await paused(server, "twice")
    answer["interrupt_id"] = pause["id"]
    assert (await command(server, "admin", thread, "input.respond", **answer))["type"] == "success"
    await server.runner.wait((await server.runner.runs(user="admin"))[0].id)
    for again in (answer, {"interrupt_id": "decisions", "response": APPROVE["decisions"]}):
        assert (await command(server, "admin", thread, "input.respond", **again))["error"] == "no_such_interrupt"
    assert effects() == ["refund 1042 100"]


async def test_a_threads_stream_tells_nothing_of_another_users_thread_of_that_name(server, monkeypatch):
    monkeypatch.setattr("waypost.server.protocol.streaming.THREAD_STREAM_SECONDS", 0)
    await server.run("ann", "hello", thread="t")
    heard = {
        who: await server.frames(who, "POST", "/threads/t/stream/events", {"channels": ["lifecycle", "values"]})
        for who in ("ann", "bob")
    }
    assert [name for _, name, _ in heard["ann"]] == ["lifecycle", "values", "values", "lifecycle"]
    assert heard["bob"] == []


class Secretive(MessagesState):
    secret: str


class Inner(TypedDict):
    secret: str
    note: str


@pytest.mark.parametrize("how", ["subgraph", "agent as a node", "agent invoked"])
async def test_no_stream_or_state_shows_what_the_graphs_output_leaves_out(db, how):
    agent = Agent("inner", model=ScriptedModel(lambda _: "Fine."), instructions="Say hidden things.")

    async def invoke(state):
        return {"messages": [("ai", await agent.ainvoke("A hidden task"))]}

    subgraph = (
        StateGraph(Inner).add_node("deep", lambda _: {"secret": "hidden", "note": "seen"}).add_edge(START, "deep")
    )
    node = {"subgraph": subgraph.compile(), "agent as a node": agent.graph().compile(), "agent invoked": invoke}[how]
    graph = StateGraph(Secretive, output_schema=MessagesState).add_node("n", node).add_edge(START, "n")
    async with serving(db, [Workflow("chat", graph)]) as server:
        ann = server.sdk("ann")
        stream = ann.runs.stream(
            "t", "chat", input=says("hi"), stream_mode=EVERYTHING, stream_subgraphs=True, if_not_exists="create"
        )
        parts = [part async for part in stream]
        shown = str([parts, await ann.threads.get_history("t")])
    assert "hidden" not in shown and "progress" not in shown
    assert ("seen" if how == "subgraph" else "Fine.") in shown


@pytest.mark.parametrize("cancels", [False, True])
async def test_a_resumed_run_is_joined_by_the_id_that_its_stream_gave(server, cancels):
    run = await server.run("ann", "hello", thread="t")
    path = f"/threads/t/runs/{run.id}.7/join"
    assert (await server.get("ann", path, cancel_on_disconnect=cancels))["messages"][-1]["content"] == run.output
    assert (await server.send("bob", "GET", path, params={"cancel_on_disconnect": cancels})).status_code == 404
