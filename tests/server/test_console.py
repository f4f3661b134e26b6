"""The console's sessions, forms and escaping, over HTTP."""

import re
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from tests.server.shop import effects
from waypost import InvalidInput, Request
from waypost.server.console import forms, text

SCHEMA = {
    "properties": {
        "amount": {"type": "number"},
        "note": {"type": "string"},
        "urgent": {"type": "boolean", "default": False},
        "to": {"anyOf": [{"$ref": "#/$defs/To"}, {"type": "null"}]},
        "items": {"type": "array"},
    },
    "required": ["amount"],
    "$defs": {"To": {"enum": ["card", "credit"]}},
}
ASKED = Request(
    "r", "run", "approval", None, "refund", {"amount": 100}, "", None, "w", "ann", "call", datetime.now(UTC),
    schema=SCHEMA,
)  # fmt: skip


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
    for path in ("/runs", "/memories", "/usage"):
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
    monkeypatch.setattr("waypost.server.console.pages.PAGE", 1)
    first = await server.run("ann", "hello")
    cookie, key = await server.console("ann")
    for _ in range(2):
        await server.http.post(f"/console/chat/{first.id}", data={"form_key": key, "text": "again"}, headers=cookie)
    second, _ = await server.runner.runs()
    assert second.thread == first.thread
    page = (await server.http.get("/console/runs?workflow=support", headers=cookie)).text
    older = re.search(r'href="([^"]+)">Older', page)[1].replace("&amp;", "&")
    assert f"/runs/{first.id}" not in page
    assert f"/runs/{first.id}" in (await server.http.get(older, headers=cookie)).text


@pytest.mark.parametrize("unseen", "\u202e\u200b\u2066\u00a0\r\x00\u3164\ufe0f\U000e0041")
def test_an_invisible_character_shows_as_its_code(unseen):
    assert text.exact(f"a{unseen}<") == f'a<mark class="unseen">U+{ord(unseen):04X}</mark>&lt;'
    assert unseen not in text.exact([f"a{unseen}"])
    assert text.exact("退款，\u3000café ¥5\n") == "退款，\u3000café ¥5\n"


@pytest.mark.parametrize("note", ["007", " a ", "\nb\n", "c\r\nd", "e\u202e", "", None, "多行\n文字"])
def test_a_field_that_was_not_touched_comes_back_exactly(note):
    request = replace(ASKED, args={"amount": 100.0, "note": note, "items": [1, "二"], "extra": 2**60})
    sent = {field.id: field.text.replace("\n", "\r\n") for field in forms.fields_of(request)}
    assert repr(forms.value_of(request, sent)) == repr(request.args)


def test_fields_take_their_types_from_the_schema():
    assert [field.kind for field in forms.fields_of(ASKED)] == ["number", "line", "choice", "choice", "json"]
    sent = {"f0": " １２．５ ", "f1": "42", "f2": "true", "f3": '"credit"', "f4": "[1]"}
    assert forms.value_of(ASKED, sent) == {
        "amount": 12.5,
        "note": "42",
        "urgent": True,
        "to": "credit",
        "items": [1],
    }
    for wrong in ("1,5", "nan", "1e999", "10²", "1_0", "$5"):
        with pytest.raises(InvalidInput, match="amount must be a number"):
            forms.value_of(ASKED, {"f0": wrong})
