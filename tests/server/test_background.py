"""The queue, the sweep, chores and webhooks."""

import asyncio
import base64
import hashlib
import hmac
import json
from pathlib import Path

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from starlette.requests import Request
from starlette.responses import Response

from tests.server import shop
from tests.server.shop import effects
from tests.server.support import listening, serving, until
from waypost import Agent, AsyncRunner, InvalidInput, Workflow, tool
from waypost.runs import chores, decisions
from waypost.server import create_app
from waypost.settings import load_settings
from waypost.storage import requests
from waypost.testing import ScriptedModel

HELLO = {"workflow": "support", "input": "hello"}


async def status_of(server, run_id):
    """Without `wait`, which would offer the run to the queue by itself."""
    return (await server.runner.get(run_id)).status


async def becomes(server, run_id, status):
    async def check():
        return await status_of(server, run_id) == status

    await until(check)


async def test_runs_wait_for_a_place_and_a_full_queue_answers_429(db):
    async with serving(db, concurrency=2, queue=3) as server:
        replies = await asyncio.gather(
            *(server.post("admin", "/api/runs", HELLO | {"input": "hold go"}) for _ in range(12))
        )
        assert {reply.status_code for reply in replies} == {202, 429}
        assert all("retry-after" in reply.headers for reply in replies if reply.status_code == 429)
        while (await server.post("admin", "/api/runs", HELLO | {"input": "hold go"})).status_code == 202:
            pass
        runs = await server.runner.runs()

        async def are_two_running():
            return len(await server.runner.runs("running")) >= 2

        await until(are_two_running)
        await asyncio.sleep(0.3)
        assert sorted(run.status for run in await server.runner.runs()) == ["queued"] * 3 + ["running"] * 2

        Path("go").touch()
        for run in runs:
            await becomes(server, run.id, "completed")
        assert (await server.run("admin", "hello")).status == "completed"


async def test_one_users_backlog_neither_fills_the_queue_nor_holds_up_another(db):
    async with serving(db, concurrency=1, queue_per_user=3) as server:
        await becomes(server, await server.start("admin", "hold go"), "running")
        anns = [await server.start("ann", "hello") for _ in range(3)]
        assert (await server.post("ann", "/api/runs", HELLO)).status_code == 429
        bobs = await server.start("bob", "hello")
        Path("go").touch()
        await becomes(server, anns[-1], "completed")
        ended = sorted(await server.runner.runs("completed"), key=lambda run: run.updated_at)
        assert [run.id for run in ended[1:]] == [anns[0], bobs, *anns[1:]]


async def test_a_request_expires_with_nobody_looking(server):
    run_id = await server.start("ann", "sale")

    async def has_completed():  # Reading the run itself would expire the request.
        return "completed" in [event.type for event in await server.runner.events(run_id)]

    await until(has_completed)
    (request,) = await server.runner.requests(run_id)
    assert (await server.post("maria", f"/api/requests/{request.id}/approve")).status_code == 410
    assert effects() == []


async def test_a_decision_from_another_process_is_taken_up(server, db):
    run = await server.run("ann", "refund")
    async with AsyncRunner(db=db) as other:
        await other.approve(run.pending[0].id, wait=False)
    await becomes(server, run.id, "completed")
    assert effects() == ["refund 1042 100"]


async def test_a_run_of_other_code_is_tried_once_and_says_why(db, caplog):
    async with AsyncRunner(shop.support, db=db) as old:
        run = await old.run("support", "refund", user="ann")
        await old.approve(run.pending[0].id, wait=False)
    async with serving(db, [shop.support.replace(tools=[shop.get_order])], sweep=0.02) as server:

        async def error():
            return (await server.get("ann", f"/api/runs/{run.id}"))["error"]

        assert "no such tool" in await until(error)
        await asyncio.sleep(0.3)
        assert caplog.text.count("leaves run") == 1


async def test_waiting_for_a_run_that_was_left_for_other_code_does_not_try_it_again(db):
    def flow(name):
        pay = tool(lambda: "paid", name=name, approval=True)
        return Workflow("flow", StateGraph(MessagesState).add_node("n", lambda _: pay() and None).add_edge(START, "n"))

    async with AsyncRunner(flow("pay"), db=db) as old:
        run = await old.run("flow", "Go.", user="ann")
        await old.approve(run.pending[0].id, wait=False)
    async with serving(db, [flow("send")], sweep=0.02) as server:

        async def error():
            return (await server.runner.get(run.id)).error

        await until(error)
        before = await server.runner.events(run.id)
        assert (await server.get("ann", f"/api/runs/{run.id}", wait=0.5))["status"] == "queued"
        assert await server.runner.events(run.id) == before


async def test_learning_waits_while_runs_fill_every_place(db):
    learned = []
    model = ScriptedModel(shop.script, extractions=lambda prompt: learned.append(1) or "{}")
    agent = Agent("support", model=model, tools=shop.TOOLS, memory=True)
    async with serving(db, [agent], concurrency=1, sweep=0.02) as server:
        first, second = await server.start("ann", "hold one"), await server.start("ann", "hold two")
        Path("one").touch()
        await becomes(server, first, "completed")
        await becomes(server, second, "running")
        await asyncio.sleep(0.3)
        assert learned == []
        Path("two").touch()
        await until(lambda: len(learned) == 2)


async def test_no_webhook_says_waiting_without_a_request(db):
    got = []

    async def receiver(scope, receive, send):
        got.append(json.loads(await Request(scope, receive).body()))
        await Response(status_code=204)(scope, receive, send)

    graph = StateGraph(MessagesState).add_node("all", lambda _: shop.support.map(["refund"]) and {})
    batch = Workflow("batch", graph.add_edge(START, "all"))
    async with listening(receiver) as url, serving(db, [batch], webhook_url=url, webhook_secret="s") as server:
        root = await server.runner.start("batch", "Go.", user="ann")
        await becomes(server, root.id, "waiting")

        async def is_all_sent():
            return got and not await server.runner.services.store.db.read(lambda tx: tx.all("SELECT 1 FROM chores"))

        await until(is_all_sent)
    assert [(each["workflow"], len(each["requests"])) for each in got] == [("support", 1)]


async def test_a_webhook_tells_of_a_request_that_is_open_again(db):
    got = []

    async def receiver(scope, receive, send):
        got.append(json.loads(await Request(scope, receive).body()))
        await Response(status_code=204)(scope, receive, send)

    def approve_and_take_back(change):
        decisions.take_back(change, requests.settle(change, request, "approved", None, "maria"))

    async with listening(receiver) as url, serving(db, webhook_url=url, webhook_secret="s") as server:
        (request,) = (await server.run("ann", "mail my own words")).pending
        store = server.runner.services.store
        await store.change(request.run_id, approve_and_take_back, "decision")

        async def is_all_sent():
            return not await store.db.read(lambda tx: tx.all("SELECT 1 FROM chores"))

        await until(is_all_sent)
    assert [[each["id"] for each in body["requests"]] for body in got] == [[request.id]] * 2


async def test_a_webhook_is_signed_and_sent_again_until_it_is_taken(db, monkeypatch, caplog):
    monkeypatch.setattr(chores, "FIRST_WAIT_SECONDS", 0.01)
    got, answers = [], iter([500, 307])

    async def receiver(scope, receive, send):
        request = Request(scope, receive)
        got.append((request.url.path, request.headers, await request.body()))
        await Response(status_code=next(answers, 204), headers={"location": "/elsewhere"})(scope, receive, send)

    async with (
        listening(receiver) as url,
        serving(db, webhook_url=f"{url}/private-path", webhook_secret="s3cret") as server,
    ):
        run = await server.run("ann", "mail my own words")
        await until(lambda: len(got) == 3)
        await server.post("maria", f"/api/requests/{run.pending[0].id}/approve")
        await until(lambda: len(got) == 4)

    for path, headers, body in got:
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        expected = base64.b64encode(hmac.new(b"s3cret", signed, hashlib.sha256).digest()).decode()
        assert (path, headers["webhook-signature"]) == ("/private-path", f"v1,{expected}")
        assert b"own words" not in body
    assert len({(headers["webhook-id"], body) for _, headers, body in got[:3]}) == 1
    waiting, done = json.loads(got[0][2]), json.loads(got[3][2])
    assert waiting["requests"] == [{"id": run.pending[0].id, "kind": "approval", "tool": "send_mail"}]
    assert (waiting["type"], done["type"], done["requests"]) == ("run.waiting", "run.completed", [])
    assert waiting["id"] != done["id"]
    assert "answered 500" in caplog.text
    assert "private-path" not in caplog.text


async def test_settings_that_cannot_work_are_refused(db):
    with pytest.raises(InvalidInput, match="webhook_secret"):
        load_settings(server={"webhook_url": "https://hooks.example.test/"})
    async with AsyncRunner(db=db) as runner:
        with pytest.raises(InvalidInput, match="through Redis"):
            create_app(runner, worker=False)
