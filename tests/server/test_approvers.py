"""Requests that name their approvers, over HTTP: inboxes, votes, edits, and who really acted."""

import json

import pytest
from langchain.agents import create_agent
from langgraph.graph import START, StateGraph

from tests.console.visiting import visit
from tests.server import shop
from tests.server.shop import effects
from tests.server.support import serving, until
from waypost import Agent, Approval, Forbidden, Guard, Workflow
from waypost.runs.audit import audit_of
from waypost.server import Caller, credentials, streams
from waypost.storage import listings
from waypost.testing import Clock, ScriptedModel

STAFF = {"fred": ["finance"], "fiona": ["finance"], "mo": ["manager"], "helen": ["hr"], "carol": ["cfo"]}
writer = Agent(
    "writer",
    model=ScriptedModel(["A draft."], by_turn=True),
    review=["answer"],
    approvers=Approval(by=["manager", "finance"], editable="answer"),
    guards=[Guard.masking()],
)
foreign = Workflow(
    "foreign",
    create_agent(ScriptedModel(shop.script), [shop.pay.function, shop.send_mail.function]),
    tools={"pay": {"approval": shop.approvers}, "send_mail": {"approval": True}},
)


def fanning(name, each, inputs, then=lambda: None):
    def node(state):
        said = [str(run.output) for run in each.map(inputs)]
        return {"said": said, "then": then()}

    return Workflow(name, StateGraph(dict).add_node(node).add_edge(START, "node"))


batch = fanning("batch", shop.support, ["pay finance"])
batches = fanning("batches", batch, [{}], lambda: shop.send_mail("done"))


@pytest.fixture
async def server(db):
    async with serving(db, [*shop.workflows, writer, foreign, batch, batches]) as server:
        for name, groups in STAFF.items():
            made = await credentials.create(server.runner.services.store.db, name, "approver", groups=groups)
            server.tokens[name] = made[1]
        yield server


async def who_has(server, request_id, everyone=("ann", "maria", *STAFF)):
    return [who for who in everyone if request_id in [each["id"] for each in await server.get(who, "/api/requests")]]


@pytest.mark.parametrize("few", [0, listings.FEW], ids=["a long inbox", "a short one"])
async def test_each_inbox_holds_what_its_owner_can_decide(server, monkeypatch, few):
    monkeypatch.setattr(listings, "FEW", few)
    (request,) = (await server.run("ann", "pay finance manager user")).pending
    path = f"/api/requests/{request.id}"
    assert await who_has(server, request.id) == ["ann", "fred", "fiona", "mo"]
    for who, left in (("fred", ["ann", "mo"]), ("ann", ["mo"])):
        assert (await server.post(who, f"{path}/approve")).status_code == 200
        assert await who_has(server, request.id) == left
    shown = await server.get("fred", path)
    assert ([vote["by"] for vote in shown["votes"]], shown["open_seats"]) == (["fred", "ann"], ["manager"])
    assert shown["approval"]["by"] == ["finance", "manager", "user"]
    assert [(await server.post(who, f"{path}/approve")).status_code for who in ("fred", "fiona")] == [403, 403]
    assert effects() == []

    await server.post("mo", f"{path}/approve")
    await server.runner.wait(request.run_id, 30)
    assert effects() == ["pay 600"]
    for who, is_listed in (("fred", True), ("fiona", True), ("ann", True), ("helen", False)):
        page = await server.http.get("/console?show=decided", headers=(await server.console(who))[0])
        assert (request.id in page.text) == is_listed, who


@pytest.mark.parametrize("said", [["mixed finance"], ["mixed finance", "mail again"]], ids=["one run", "a later run"])
async def test_a_request_for_anyone_opens_nothing_that_was_for_another_group(server, said):
    for text in said:
        for request in (run := await server.run("ann", text, thread="t", if_busy="interrupt")).pending:
            if request.approval:
                await server.post("fred", f"/api/requests/{request.id}/approve")
    (mail,) = (await server.runner.wait(run.id, 30)).pending
    helen, fred = await visit(server, "helen"), await visit(server, "fred")
    for part in ("", "/events", "/stream", "/tool-calls", "/undo"):
        codes = [(await server.send(who, "GET", f"/api/runs/{run.id}{part}")).status_code for who in ("helen", "fred")]
        assert codes == [404, 200], part
    assert "7654.25" in str(await server.get("fred", f"/api/runs/{run.id}"))
    assert ("View run" in await fred.get(), "7654.25" in await fred.get()) == (True, len(said) == 1)
    card = await helen.get()
    assert [words in card for words in (mail.id, "mixed finance", "7654.25", "View run")] == [True, True, False, False]
    assert (await server.post("helen", f"/api/requests/{mail.id}/approve")).status_code == 200
    await server.runner.wait(run.id, 30)
    assert "Sent." in await helen.get(f"/requests/{mail.id}")


async def test_a_copy_of_a_thread_opens_nothing_that_was_for_another_group(server):
    run = await server.run("ann", "pay finance", thread="t")
    await server.runner.approve(run.pending[0].id, by="fred", groups=["finance"])
    copy = await server.sdk("ann").threads.copy("t")
    later = await server.run("ann", "mail again", thread=copy["thread_id"])
    assert "Paid." in str(await server.get("fred", f"/api/runs/{later.id}"))
    assert (await server.send("helen", "GET", f"/api/runs/{later.id}")).status_code == 404
    await server.runner.prune(older_than=0)
    assert (await server.runner.get(run.id)).status == "completed"


async def test_items_at_any_depth_close_their_root_to_other_groups_and_are_in_its_audit(server):
    run = await server.run("admin", {}, "batches", user="ann")
    (request,) = await until(server.runner.pending)
    await server.post("fred", f"/api/requests/{request.id}/approve")
    await until(server.runner.pending)
    rows = await server.get("admin", f"/api/runs/{run.id}/audit")
    assert [(row["run_id"], row["actor"]) for row in rows if row["action"] == "voted"] == [(request.run_id, "fred")]
    top, middle, item = (row for row in rows if row["action"] == "asked")
    assert [row["actor"] for row in (top, middle, item)] == ["admin", None, None]
    assert [row["root"] for row in (top, middle, item)] == [None, run.id, middle["run_id"]]
    of_batch = await audit_of(server.runner, await server.runner.get(run.id), "batch")
    assert {row["workflow"] for row in of_batch} == {"batch", "support"}
    codes = [(await server.send(who, "GET", f"/api/runs/{run.id}")).status_code for who in ("helen", "fred")]
    assert codes == [404, 200]


async def streamed_to_helen_after_approval(server, run):
    """From the approval on. At an earlier request, her stream would end if the run had made the next by then."""
    after = (await server.runner.events(run.id))[-1].seq
    await server.runner.approve(run.pending[0].id, wait=False)
    stream = streams.of_run(server.app.state.service, Caller("helen", "approver", ["hr"]), run, after, True)
    return str([each.data async for each in stream])


@pytest.mark.parametrize("said", ["later finance", "later"], ids=["for another group", "with a broken rule"])
async def test_what_a_graph_streams_does_not_show_an_approver_a_proposed_call(server, said):
    run = await server.runner.start("foreign", said, user="ann", stream_mode=["updates"])
    run = await server.runner.wait(run.id, 30)
    frames = await streamed_to_helen_after_approval(server, run)
    assert ("Sent." in frames, "7654.25" in frames) == (True, False)
    assert "7654.25" in str(await server.get("ann", f"/api/runs/{run.id}/events"))


async def test_an_approvers_stream_ends_before_a_request_for_another_group(server):
    run = await server.run("ann", "later finance")
    frames = await streamed_to_helen_after_approval(server, run)
    assert ("Sent." in frames, "7654.25" in frames) == (True, False)
    assert (await server.runner.wait(run.id, 30)).pending[0].args["amount"] == 7654.25


async def test_an_approver_does_not_read_a_call_whose_rule_has_raised(server):
    run = await server.run("ann", "mixed")
    for path in (f"runs/{run.id}", f"runs/{run.id}/events", f"runs/{run.id}/tool-calls", "requests"):
        assert "7654.25" not in str(await server.get("helen", f"/api/{path}")), path
    assert "its approval rule failed" in await (await visit(server, "helen")).get()


async def test_a_request_reaches_the_group_that_it_escalates_to_only_in_time(server):
    (request,) = (await server.run("ann", "hurry finance")).pending
    path = f"/api/requests/{request.id}/approve"
    assert (await who_has(server, request.id, ["carol"]), (await server.post("carol", path)).status_code) == ([], 403)
    with Clock(server.runner) as clock:
        await clock.aadvance(hours=2)
        assert await who_has(server, request.id) == ["fred", "fiona", "carol"]
        assert (await server.post("carol", path)).status_code == 200
        await server.runner.wait(request.run_id, 30)
    assert effects() == ["pay 600"]


async def test_an_edit_is_held_to_what_is_editable_and_a_click_on_the_old_request_does_nothing(server):
    (first,) = (await server.run("ann", "pay finance manager")).pending
    path = f"/api/requests/{first.id}/approve"
    refused = await server.post("fred", path, {"args": {"seats": "finance", "amount": 90_000}})
    assert (refused.status_code, "only amount" in refused.text) == (403, True)
    await server.post("fred", path, {"args": first.args | {"amount": 900}})
    assert (await server.post("mo", path)).status_code == 409
    (second,) = (await server.runner.wait(first.run_id, 30)).pending
    assert (second.args["amount"], await who_has(server, second.id), effects()) == (900, ["mo"], [])


async def test_a_user_confirms_her_own_call_through_a_langgraph_client(server):
    client = server.sdk("ann")
    thread = (await client.threads.create())["thread_id"]
    await client.runs.wait(thread, "support", input={"messages": [{"role": "user", "content": "pay user"}]})
    (request,) = await server.runner.pending()
    assert await who_has(server, request.id) == ["ann"]
    await client.runs.wait(thread, "support", command={"resume": {"decisions": [{"type": "approve"}]}})
    assert effects() == ["pay 600"]


async def test_a_resume_through_a_langgraph_client_is_one_vote_with_the_callers_groups(server):
    db, run = server.runner.services.store.db, await server.run("ann", "pay finance manager")
    _, server.tokens["boss"] = await credentials.create(db, "boss", "admin", groups=["manager"])
    client = server.sdk("boss", headers={"x-waypost-user": "ann"})
    await client.runs.wait(run.thread, "support", command={"resume": {"decisions": [{"type": "approve"}]}})
    assert ((await server.runner.request(run.pending[0].id)).open_seats, effects()) == (["finance"], [])


async def test_an_answer_that_one_of_two_reviewers_has_edited_stays_hidden_from_its_user(server):
    run = await server.run("ann", "Write.", "writer")
    await server.post("mo", f"/api/requests/{run.pending[0].id}/approve", {"args": {"answer": "Another draft."}})
    (second,) = (await server.runner.wait(run.id, 30)).pending
    paths = [f"runs/{run.id}", f"runs/{run.id}/events", f"requests/{run.pending[0].id}", f"requests/{second.id}"]
    for path in paths:
        assert "draft" not in str(await server.get("ann", f"/api/{path}")), path
        assert "Another draft" in str(await server.get("fred", f"/api/{path}")), path
    await server.post("fred", f"/api/requests/{second.id}/approve")
    assert (await server.runner.wait(run.id, 30)).output == "Another draft."


async def test_the_audit_has_the_whole_input_and_the_admin_who_spoke_for_a_user(server):
    async def asked(input, workflow):
        run = await server.run("admin", input, workflow, user="ann")
        return (await server.get("admin", f"/api/runs/{run.id}/audit"))[0]

    long = "很长的话 " * 100 + "the end"
    first = await asked(long, "support")
    assert (first["user"], first["actor"], first["detail"], bool(first["version"])) == ("ann", "admin", long, True)
    assert (await asked({"task": long, "reply": "no"}, "transfer"))["detail"] == {"task": long, "reply": "no"}
    assert (await asked("I am bob@example.test", "writer"))["detail"] == "I am [email]"


async def test_the_audit_has_each_refused_attempt_to_decide_once(server):
    run = await server.run("ann", "pay finance manager")
    (request,) = run.pending
    path = f"/requests/{request.id}"
    for _ in range(2):
        await server.post("helen", f"/api{path}/approve")
        await server.post("fred", f"/api{path}/approve", {"args": request.args | {"seats": "hr"}})
    headers, key = await server.console("carol")
    await server.http.post(f"/console{path}/reject", headers=headers, data={"form_key": key})
    resume = {"assistant_id": "support", "command": {"resume": {"decisions": [{"type": "approve"}]}}}
    await server.post("ann", f"/threads/{run.thread}/runs", resume)
    with pytest.raises(Forbidden):
        await server.runner.reject(request.id, by="zoe")

    rows = [row for row in await server.get("admin", f"/api/runs/{run.id}/audit") if row["action"] == "refused"]
    assert [(row["actor"], row["groups"], row["outcome"]) for row in rows] == [
        ("helen", ["hr"], "approve"),
        ("fred", ["finance"], "edit"),
        ("carol", ["cfo"], "reject"),
        ("ann", [], "approve"),
        ("zoe", [], "reject"),
    ]
    assert {row["request"] for row in rows} == {request.id} and "this changes seats" in rows[1]["detail"]
    assert '"hr"' not in json.dumps(await server.get("ann", f"/api/runs/{run.id}/events"))
    assert (await server.runner.get(run.id)).pending == [request]


async def test_a_user_lifts_her_own_pause_and_never_an_admins(server):
    run = await server.run("ann", "refund")

    async def do(*steps):
        return [(await server.post(who, f"/api/runs/{run.id}/{verb}")).status_code for who, verb in steps][-1]

    assert await do(("ann", "pause"), ("ann", "resume")) == 200
    assert await do(("ann", "pause"), ("admin", "pause"), ("ann", "resume")) == 403
    assert await do(("ann", "pause"), ("ann", "resume")) == 403
    assert await do(("admin", "resume")) == 200
    rows = await server.get("admin", f"/api/runs/{run.id}/audit")
    assert [row["actor"] for row in rows if row["action"] == "resumed"] == ["ann", "admin"]
