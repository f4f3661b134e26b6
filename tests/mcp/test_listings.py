"""Legal but unusual lists of tools, from a server with no SDK. The model is scripted."""

import json
import sys
from pathlib import Path

import pytest

from tests.mcp.support import do, obedient
from waypost import AsyncRunner
from waypost.testing import ScriptedModel, call
from waypost.tools.mcp import MCP


def page(name, after=None, schema=None, **more):
    listed = {"name": name, "inputSchema": {"type": "object", **(schema or {})}, **more}
    return {"tools": [listed]} | ({} if after is None else {"nextCursor": after})


def agent_on(pages, **options):
    return obedient(
        MCP(command=[sys.executable, Path(__file__).with_name("raw_server.py"), json.dumps(pages)], **options)
    )


@pytest.mark.parametrize(
    "pages",
    [
        {"first": page("a", ""), "": page("b", "more"), "more": page("last")},
        {"first": page("a", "more"), "more": page("last", "")},
        {"first": page("a", "more"), "more": page("last", ""), "": page("a", "more")},
    ],
    ids=["it leads on", "it is refused", "it begins again"],
)
async def test_every_tool_is_found_whatever_an_empty_cursor_means(runner, pages):
    assert (await runner.run(agent_on(pages), do("last"))).output == "ran last"


async def test_a_page_that_is_refused_fails_the_run_and_hides_no_tool_in_silence(runner):
    run = await runner.run(agent_on({"first": page("a", "more")}), do("a"))
    assert (run.status, "Invalid params" in run.error) == ("failed", True)


async def test_patterns_in_javascripts_syntax_are_kept_and_enforced(runner):
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {
            "name": {"pattern": r"^\p{L}+$"},
            "year": {"pattern": r"^(?<year>\d{4})\-$"},
            "word": {"pattern": r"^(?P<python>\w+)$"},
            "child": {"$ref": "#"},
            "counts": {"patternProperties": {r"^\p{Lu}": {"type": "integer"}}, "additionalProperties": False},
        },
    }
    agent = agent_on({"first": page("save", schema=schema)})
    good = {"name": "张三", "year": "2026-", "word": "花生", "child": {"name": "Zoë"}, "counts": {"Été": 1}}
    assert (await runner.run(agent, do("save", **good))).output == "ran save"
    bad = [{"name": "R2"}, {"year": "26-"}, {"child": {"name": "R2"}}, {"counts": {"Été": "x"}}, {"counts": {"été": 1}}]
    for args in bad:
        assert "do not fit" in (await runner.run(agent, do("save", **args))).output


async def test_a_tool_whose_pattern_is_in_no_syntax_is_left_out_with_a_warning(runner, caplog):
    agent = agent_on({"first": page("save", schema={"properties": {"name": {"pattern": "(open"}}})})
    assert "There is no tool named 'save'" in (await runner.run(agent, do("save"))).output
    assert "properties.name.pattern" in caplog.text


@pytest.mark.parametrize(("options", "second"), [({}, "completed"), ({"trust_hints": False}, "waiting")])
async def test_the_read_only_hints_of_a_server_that_waypost_starts_are_believed(runner, options, second):
    agent = agent_on({"first": page("status", annotations={"readOnlyHint": True})}, **options)
    twice = agent.replace(model=ScriptedModel([call("status"), call("status"), "Done."]))
    assert (await runner.run(twice, "Look twice")).status == second


async def test_a_run_that_waits_on_a_repeat_finishes_once_the_hints_are_believed(db):
    pages = {"first": page("status", annotations={"readOnlyHint": True})}
    model = ScriptedModel([call("status"), call("status"), "Done."], by_turn=True)
    async with AsyncRunner(db=db) as runner:
        run = await runner.run(agent_on(pages, trust_hints=False).replace(model=model), "Look twice")
    async with AsyncRunner(agent_on(pages).replace(model=model), db=db) as runner:
        assert (await runner.approve(run.pending[0].id)).output == "Done."


async def test_links_and_resources_reach_the_model_and_structured_content_loses_its_secrets(runner):
    content = [
        {"type": "resource_link", "name": "Terms", "uri": "shop://terms"},
        {"type": "resource", "resource": {"uri": "shop://note", "text": "Keep dry."}},
        {"type": "resource", "resource": {"uri": "shop://a.pdf", "mimeType": "application/pdf", "blob": "JVBERg=="}},
    ]
    run = await runner.run(agent_on({"first": page("a"), "reply": {"result": {"content": content}}}), do("a"))
    assert run.output == "Terms: shop://terms\nKeep dry.\n[Attachment 1: a.pdf]"

    reply = {"result": {"content": [], "structuredContent": {"keys": ["k3y-12345678"]}}}
    run = await runner.run(agent_on({"first": page("a"), "reply": reply}, env={"KEY": "k3y-12345678"}), do("a"))
    assert json.loads(run.output) == {"keys": ["[secret]"]}


async def test_a_write_that_gets_a_protocol_error_has_an_unknown_outcome(runner):
    reply = {"error": {"code": -32603, "message": "Internal error"}}
    (request,) = (await runner.run(agent_on({"first": page("a"), "reply": reply}), do("a"))).pending
    assert request.kind == "unknown_outcome" and "Internal error" in request.reason
