"""The console's sessions, forms and escaping, over HTTP."""

import json
import re

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy

from tests.console import desk
from tests.console.visiting import link, visit
from tests.server.shop import effects
from tests.server.support import serving, until
from waypost import Workflow
from waypost.server.console.text import for_console
from waypost.testing import Clock, ScriptedModel, call


async def test_a_form_from_elsewhere_does_nothing(server):
    (request,) = (await server.run("ann", "refund")).pending
    (cookie, key), (_, others) = await server.console("maria"), await server.console("bob")
    path = f"/console/requests/{request.id}/approve"
    for data, headers in [
        ({}, {}),
        ({"form_key": others}, {}),
        ({"form_key": "钥匙"}, {}),
        ({"form_key": key}, {"sec-fetch-site": "same-site"}),
        ({"form_key": key}, {"origin": "http://other.example.test"}),
    ]:
        assert (await server.http.post(path, data=data, headers=cookie | headers)).status_code == 403
    assert (await server.http.post(f"/api/requests/{request.id}/approve", headers=cookie)).status_code == 401
    signing_in = {"data": {"token": server.tokens["bob"]}, "headers": {"sec-fetch-site": "cross-site"}}
    assert (await server.http.post("/console/login", **signing_in)).status_code == 403
    assert (await server.runner.request(request.id)).state == "open"
    ours = cookie | {"origin": server.url}
    assert (await server.http.post(path, data={"form_key": key}, headers=ours)).status_code == 303


async def test_a_session_is_private_to_the_console_and_ends_at_sign_out(server):
    for then, to in (("/runs", "/console/runs"), ("/../..//other.example.test", "/console")):
        reply = await server.http.post("/console/login", data={"token": f" {server.tokens['ann']}\n", "then": then})
        assert reply.headers["location"] == to
    assert {"HttpOnly", "Path=/console", "SameSite=lax"} <= set(reply.headers["set-cookie"].split("; "))
    cookie, key = await server.console("ann")
    as_admin = {"cookie": re.sub(r"=\w+\.", "=admin.", cookie["cookie"])}
    assert (await server.http.get("/console", headers=as_admin)).status_code == 303
    await server.http.post("/console/logout", data={"form_key": key}, headers=cookie)
    assert (await server.http.get("/console", headers=cookie)).status_code == 303


async def test_text_from_users_models_and_tools_stays_text(server):
    markup = "\"'></textarea><blink>x</blink>"
    run = await server.run("admin", f"mail {markup}", user=markup)
    await server.runner.memory.add(markup, markup)
    (call,) = await server.runner.model_calls(run.id)
    cookie, _ = await server.console("admin")

    async def check(path, **params):
        page = await server.http.get(f"/console{path}", params=params, headers=cookie)
        assert "&lt;blink&gt;" in page.text, path
        assert "<blink>" not in page.text, path
        assert "default-src 'none'" in page.headers["content-security-policy"]

    await check("")
    await check(f"/runs/{run.id}/prompt", key=call.key)
    await server.runner.reject(run.pending[0].id, by=markup, reason=markup)
    for path in (f"/runs/{run.id}", f"/chat/{run.id}", f"/requests/{run.pending[0].id}", "/runs/<blink>"):
        await check(path)
    await check("/several", id=run.pending[0].id)
    await check("", q=markup, workflow=markup, tool=markup, show="decided")
    for path in ("/runs", "/memories", "/memories/forget", "/usage"):
        await check(path, user=markup)
    await check("/login", then=markup)


async def test_a_wrong_edit_keeps_the_request_open_and_what_was_typed(server):
    (request,) = (await server.run("ann", "refund")).pending
    cookie, key = await server.console("maria")
    path = f"/console/requests/{request.id}/edit"
    page = await server.http.post(path, data={"form_key": key, "f1": "1,000", "f3": "手写的备注"}, headers=cookie)
    assert page.status_code == 422
    assert all(part in page.text for part in ("no commas", 'value="1,000"', "手写的备注"))

    await server.runner.reject(request.id, by="omar")
    late = await server.http.post(path, data={"form_key": key, "f1": "5"}, headers=cookie)
    assert late.status_code == 409
    assert "Already rejected by <bdi>omar" in late.text
    assert effects() == []


async def test_a_message_sent_twice_is_one_run_and_lists_are_paged(server, monkeypatch):
    monkeypatch.setattr("waypost.server.console.paging.SIZE", 1)
    first = await server.run("ann", "hello")
    cookie, key = await server.console("ann")
    for _ in range(2):
        await server.http.post(f"/console/chat/{first.id}", data={"form_key": key, "text": "again"}, headers=cookie)
    second, _ = await server.runner.runs()
    assert second.thread == first.thread
    page = (await server.http.get("/console/runs?workflow=support", headers=cookie)).text
    older = "/console/runs" + re.search(r'href="([^"]+)">Next', page)[1].replace("&amp;", "&")
    assert f"/runs/{first.id}" not in page
    assert f"/runs/{first.id}" in (await server.http.get(older, headers=cookie)).text


async def test_the_inbox_is_searched_filtered_and_sorted(server):
    asked = [("ann", "refund", "support"), ("bob", "mail 50% OFF", "support"), ("bob", "买台灯", "buyer")]
    refund, mail, order = [(await server.run(*each)).pending[0].id for each in asked]
    maria, bob = await visit(server, "maria"), await visit(server, "bob")
    for params, found in [
        ({}, [refund, mail, order]),
        ({"order": "newest"}, [order, mail, refund]),
        ({"order": "expiring"}, [refund, mail, order]),
        ({"user": "bob"}, [mail, order]),
        ({"workflow": "support", "tool": "send_mail"}, [mail]),
        ({"q": "杭州 台灯"}, [order]),
        ({"q": "% off"}, [mail]),
        ({"q": refund[:8]}, [refund]),
        ({"q": "b_b \0"}, []),
        ({"show": "decided"}, []),
    ]:
        assert await maria.listed(**params) == found, params
    assert "Nothing matches." in await maria.get(q="nowhere")
    assert await bob.listed(q="refund") == []
    await server.runner.reject(order), await server.runner.reject(mail)
    assert await maria.listed(show="decided", user="bob") == [mail, order]


async def test_a_search_does_not_give_away_an_answer_under_review(server):
    await server.runner.run(desk.agent("drafter", "A hasty draft", review=["answer"]), "Hello", user="ann")
    ann = await visit(server, "ann")
    await server.runner.reject((await server.runner.pending())[0].id, wait=False)
    assert [len(await ann.listed(q=word, show="decided")) for word in ("hello", "hasty")] == [1, 0]


async def test_pages_go_both_ways_and_an_emptied_last_page_says_that_others_wait(server, monkeypatch):
    monkeypatch.setattr("waypost.server.console.paging.SIZE", 2)
    ids = [(await server.run("ann", f"mail {number}")).pending[0].id for number in range(5)]
    maria, query, seen = await visit(server, "maria"), "?tool=send_mail", []
    for label in ("Next", "Next", "Previous", "Previous", "Previous"):
        seen.append((query, await maria.listed(query)))
        query = link(await maria.get(query), label)
    assert [found for _, found in seen] == [ids[:2], ids[2:4], ids[4:], ids[2:4], ids[:2]]
    assert query is None and all("tool=send_mail" in each for each, _ in seen)

    await server.runner.reject(ids[4])
    emptied = await maria.get(seen[2][0].replace("tool=send_mail", ""))
    assert "still waiting" in emptied and "Nothing is waiting" not in emptied


async def test_a_card_shows_why_and_then_what_became_of_the_call(server):
    await server.run("ann", "My lamp came broken", "clerk", thread="t")
    (request,) = (await server.run("ann", "yes", "clerk", thread="t")).pending
    maria = await visit(server, "maria")
    page = await maria.get()
    told = ["My lamp came broken", "Shall I refund the lamp?", ">yes<", "a full refund ❤️", "Walnut desk lamp"]
    assert sorted(told, key=page.index) == told
    # A page that has the card already is spared it.
    version = re.search(r'data-version="(\w+)"', page)[1]
    assert "lamp" not in await maria.get(seen=request.id, has=version)

    await server.runner.approve(request.id)
    page = await maria.get(seen=request.id, has=version)
    assert "Refunded 100." in page and "completed" in page and ">Done.<" not in page


async def test_a_workers_card_shows_its_task_and_a_plan_has_a_field_for_each_step(server):
    await server.run("ann", "Sort it out", "lead")
    run = await server.run("ann", "Do it", "planner")
    maria = await visit(server, "maria")
    assert re.search(r"Sort it out.*lead to support.*refund it.*name=\"f0.1\" value=\"Pay\"", await maria.get(), re.S)
    steps = {"f0:list": "", "f0.1:item": "", "f0.3:item": "", "f0.3": "道歉"}
    await maria.post(f"/requests/{run.pending[0].id}/edit", **steps)
    assert [step.title for step in (await server.runner.wait(run.id)).plan] == ["Pay", "道歉"]


async def test_one_of_several_that_was_settled_meanwhile_holds_up_no_other(server):
    first, second = [(await server.run("ann", f"mail {number}")).pending[0].id for number in (1, 2)]
    await server.runner.reject(first, by="omar")
    reply = await (await visit(server, "maria")).post(f"/several/approve?id={first}&id={second}")
    assert reply.status_code == 409 and "Already rejected by <bdi>omar" in reply.text
    assert await until(effects) == ["mail 2"]


async def test_runs_are_found_by_text_or_id_and_say_why_they_failed(server):
    hello, failed = await server.run("ann", "你好 there"), await server.run("ann", "fail")
    await server.run("bob", "你好 too")
    ann = await visit(server, "ann")
    for words, found in (("你好", hello), (failed.id[:8], failed), ("MODEL broke", failed)):
        assert await ann.listed("/runs", q=words) == [found.id]
    assert "the model broke" in await ann.get("/runs")


async def test_a_chat_keeps_a_workflows_earlier_turns_and_a_rejection(server):
    ann, long = await visit(server, "ann"), "长" * 300
    first = await server.run("ann", long, "parrot")
    await ann.post(f"/chat/{first.id}", text="second")
    await server.runner.wait((await server.runner.runs())[0].id)
    bubbles = re.findall(r'class="bubble text" dir="auto">([^<]+)<', await ann.get(f"/chat/{first.id}"))
    assert bubbles == [long, f"Echo: {long}", "second", "Echo: second"]

    refused = await server.run("ann", "refund")
    busy = await ann.post(f"/chat/{refused.id}", text="Is it paid?")
    assert busy.status_code == 409 and "still being worked on" in busy.text and "Is it paid?" in busy.text
    await server.runner.reject(refused.pending[0].id, by="omar", reason="Past the 30 days")
    assert re.search(r"Rejected.*by omar.*Past the 30 days", await ann.get(f"/chat/{refused.id}"), re.S)
    assert len(await ann.listed("/chat")) == 2 and long[:100] in await ann.get("/chat")


@pytest.mark.parametrize("remarks", [[], ["One moment."]])
async def test_a_chat_ends_with_a_graphs_structured_response(db, remarks):
    model = ScriptedModel([desk.saying("".join(remarks), call("Address", city="杭州"))])
    finder = Workflow("finder", create_agent(model, response_format=ToolStrategy(desk.Address)))
    async with serving(db, [finder]) as server:
        run = await server.run("ann", "Where?", "finder")
        page = await (await visit(server, "ann")).get(f"/chat/{run.id}")
    *said, answer = re.findall(r'class="(?:bubble text|text code)" dir="auto">([^<]+)<', page)
    assert (said, json.loads(answer)) == (["Where?", *remarks], {"city": "杭州", "floor": None})


async def test_a_person_answers_in_a_tools_place_where_the_middleware_allows_it(db):
    def ask(question: str) -> str:
        """Ask a person."""
        return "Nobody was asked."

    gate = HumanInTheLoopMiddleware({"ask": {"allowed_decisions": ["respond"]}})
    model = ScriptedModel([call("ask", question="Which colour?"), "Done."], by_turn=True)
    async with serving(db, [Workflow("asker", create_agent(model, [ask], middleware=[gate]))]) as server:
        run, maria = await server.run("ann", "Paint it", "asker"), await visit(server, "maria")
        path = f"/requests/{run.pending[0].id}"
        page = await maria.get(path)
        assert re.findall(rf'action="/console{path}/(\w+)"', page) == ["answer"]
        (field,) = re.findall(r'<textarea name="(\w+)"', page)
        assert "cannot be left blank" in (await maria.post(f"{path}/answer", **{field: " "})).text
        await maria.post(f"{path}/answer", **{field: "蓝色"})
        assert [each.text for each in (await server.runner.wait(run.id)).messages[2:]] == ["蓝色", "Done."]


async def test_no_error_sends_a_person_to_the_command_line(server):
    admin, run = await visit(server, "admin"), await server.run("ann", "refund")
    await server.runner.cancel(run.id)
    replies = [await admin.get(path) for path in ("/nowhere", "/usage?days=x", "/runs/f00", "/several")]
    replies += [(await admin.post(path)).text for path in (f"/runs/{run.id}/resume", f"/runs/{run.id}/pause")]
    for page in replies:
        assert "Go to the inbox" in page and "`waypost" not in page and "openapi" not in page
    said = "It <failed>. Run `waypost doctor` now. Wait, or `waypost cancel f00`."
    assert for_console(said, "/c") == 'It &lt;failed&gt;. Wait, or <a href="/c/runs/f00">cancel the run</a>.'


@pytest.mark.parametrize("workflow", ["hurried", "seller"])
async def test_the_user_asks_again_for_an_approval_that_expired(server, workflow):
    (expired,) = (await server.run("ann", "Start the sale.", workflow)).pending
    ann, maria, path = await visit(server, "ann"), await visit(server, "maria"), f"/requests/{expired.id}"
    with Clock(server.runner) as clock:
        await clock.aadvance(hours=2)
        await server.runner.wait(expired.run_id, 30)
        assert "Its user or an admin can ask again." in await maria.get(path)
        action, text = re.search(
            r'data-leaves action="/console(.*?)".*?"text" value="(.*?)">', await ann.get(path), re.S
        ).groups()
        for _ in range(2):  # A double click asks once.
            await ann.post(action, text=text)
        (again,) = await until(server.runner.pending)
        await maria.post(f"/requests/{again.id}/approve")
        assert ((await server.runner.wait(again.run_id, 30)).status, effects()) == ("completed", ["sale"])


async def test_the_inbox_finds_text_in_any_case_and_width(server):
    (request,) = (await server.run("ann", "mail Ärger mit 订单１０４２ 100%")).pending
    maria = await visit(server, "maria")
    for words, is_found in (("ärger 订单1042", True), ("ＡＮＮ", True), ("100%", True), ("10％2", False)):
        assert await maria.listed(q=words) == [request.id] * is_found, words


async def test_the_inbox_and_its_count_leave_out_what_a_person_cannot_decide(server):
    asked = {
        (who, said): (await server.run(who, said)).pending[0].id
        for who in ("ann", "maria")
        for said in ("refund", "ask")
    }
    for who, left_out in (
        ("ann", [("ann", "refund"), ("maria", "refund"), ("maria", "ask")]),
        ("maria", [("maria", "refund")]),
    ):
        visitor, theirs = await visit(server, who), [id for which, id in asked.items() if which not in left_out]
        assert await visitor.listed() == theirs
        assert f'<span class="count">{len(theirs)}</span>' in (page := await visitor.get())
        assert "needs approval" not in page
    assert len(await server.get("ann", "/api/requests")) == 2


async def test_a_stuck_run_is_guided_on_but_not_with_blank_words(server):
    run, maria = await server.run("ann", "refund", "hasty"), await visit(server, "maria")
    path = f"/requests/{run.pending[0].id}/answer"
    assert "cannot be left blank" in (await maria.post(path, guidance=" ")).text
    assert (await maria.post(path, guidance="Just say hello")).status_code == 303
    assert (await server.runner.request(run.pending[0].id)).value == "Just say hello"


async def test_a_result_that_is_typed_as_false_is_a_boolean(server):
    (request,), maria = (await server.run("ann", "ship")).pending, await visit(server, "maria")
    await maria.post(f"/requests/{request.id}/resolve", outcome="happened", result="False")
    assert (await server.runner.request(request.id)).value is False
