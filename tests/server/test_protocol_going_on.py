"""Going on with, ending and looking back at a thread through LangGraph's SDK, and what a user's message may hold."""

import asyncio
from pathlib import Path

import pytest
from langgraph.graph import START, MessagesState, StateGraph

from tests.server.chats import APPROVE, paused, resume, says, texts
from tests.server.shop import effects
from tests.server.support import serving, until
from waypost import Workflow
from waypost.server.protocol.project_auth import passes

pytestmark = pytest.mark.soak_on_postgres


async def test_a_run_with_no_input_tries_a_failed_one_again(db):
    def answer(state):
        return {"messages": [("ai", Path("reply").read_text())]}

    async with serving(
        db, [Workflow("flaky", StateGraph(MessagesState).add_node(answer).add_edge(START, "answer"))]
    ) as server:
        client = server.sdk("ann")
        thread = (await client.threads.create())["thread_id"]
        assert "__error__" in await client.runs.wait(thread, "flaky", input=says("Hi"), raise_error=False)
        Path("reply").write_text("Hello.")
        parts = [part async for part in client.runs.stream(thread, "flaky", stream_mode=["values", "messages-tuple"])]
        assert texts([part.data for part in parts if part.event == "values"][-1]) == ["Hi", "Hello."]
        assert len(await client.runs.list(thread)) == 1


async def test_a_resume_changes_neither_the_assistant_nor_the_options(server):
    client, thread, _ = await paused(server, "refund")
    assert (await resume(server, thread, APPROVE, assistant="hasty")).status_code == 409
    assert (await resume(server, thread, APPROVE, context={"shop": "south"})).status_code == 422
    assert (await resume(server, (await client.threads.create())["thread_id"], APPROVE)).status_code == 409
    assert effects() == []


@pytest.mark.parametrize(("outcome", "shipped"), [("retry", 2), ("abandon", 1)])
async def test_a_resume_settles_an_unknown_outcome(server, outcome, shipped):
    _, thread, _ = await paused(server, "ship")
    assert (await resume(server, thread, {"outcome": outcome})).is_success
    assert effects() == ["ship 7"] * shipped


async def test_runs_are_cancelled_by_status_and_only_the_callers_own(server):
    runs = {
        who: await server.sdk(who).runs.create(None, "support", input=says(f"hold {who}")) for who in ("ann", "bob")
    }
    await until(lambda: Path("ann.waiting").exists() and Path("bob.waiting").exists())
    await server.sdk("ann").runs.cancel_many(status="running")
    assert [(await server.runner.get(each["run_id"])).status for each in runs.values()] == ["cancelled", "running"]


async def test_a_batch_with_a_refused_run_leaves_none_going(server):
    batch = [{"assistant_id": name, "input": says("hold on")} for name in ("support", "nobody")]
    assert (await server.post("ann", "/runs/batch", batch)).status_code == 404
    assert [run.status for run in await server.runner.runs()] == ["cancelled"]


async def test_pruning_reaches_only_the_callers_threads(server):
    for who in ("ann", "bob"):
        await server.run(who, "hello", thread="t")
    assert await server.sdk("ann").threads.prune(["t", "none"]) == {"pruned_count": 1}
    assert [run.user for run in await server.runner.runs()] == ["bob"]


async def test_history_is_paged(server):
    client = server.sdk("ann")
    for text in ("one", "two"):
        await server.run("ann", text, thread="t")
    whole = await client.threads.get_history("t")
    assert await client.threads.get_history("t", limit=2) == whole[:2]
    for before in (whole[1]["checkpoint"], whole[1]["checkpoint_id"], {"configurable": whole[1]["checkpoint"]}):
        assert await client.threads.get_history("t", before=before) == whole[2:]
    assert await client.threads.get_history("t", checkpoint=whole[1]["checkpoint"]) == whole[1:2]


async def test_a_threads_stream_follows_it_through_a_pause_and_into_the_next_run(server):
    client, thread, _ = await paused(server, "mail hello")
    heard = []

    async def listen():
        async for part in await client.threads.join_stream(thread, last_event_id="-"):
            heard.append(part)

    def stops():
        return sum(part.event == "metadata" and part.data.get("status") == "run_done" for part in heard)

    listening = asyncio.create_task(listen())
    await until(lambda: stops() == 1)
    await resume(server, thread, APPROVE)
    await until(lambda: stops() == 2)
    await client.runs.wait(thread, "support", input=says("thanks"))
    await until(lambda: stops() == 3)
    listening.cancel()
    assert texts([part.data for part in heard if part.event == "values"][-1])[-1] == "You said: thanks"


async def test_a_user_may_send_text_and_inline_media(server):
    blocks = [
        {"type": "text", "text": "look"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "file", "base64": "AAAA", "mime_type": "application/pdf", "filename": "发票.pdf"},
    ]
    run = await server.run("ann", [["user", "hello"], {"role": "user", "content": blocks}])
    assert [message.content for message in run.messages[:2]] == ["hello", blocks]


@pytest.mark.parametrize(
    ("demanded", "holds"),
    [
        ({"readers": {"$contains": "ann"}}, True),
        ({"readers": {"$contains": ["ann", "cy"]}}, False),
        ({"owner": {"$contains": "b"}}, False),
        ({"$or": [{"owner": "ann"}, {"readers": {"$contains": "ann"}}]}, True),
        ({"$and": [{"owner": "ann"}, {"readers": {"$contains": "ann"}}]}, False),
    ],
)
def test_a_projects_filter_is_read_as_langgraph_reads_it(demanded, holds):
    assert passes({"owner": "bob", "readers": ["ann", "bob"]}, demanded) is holds
