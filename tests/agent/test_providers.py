"""Whole runs through real provider clients. The loopback server refuses an invalid history, as OpenAI does."""

import asyncio

import pytest
from langchain_openai import ChatOpenAI

from tests.models.loopback import Loopback, Raw, Say, calls, error
from waypost import Agent, Models, Runner, tool
from waypost.testing import call


def served(server, world, **options):
    return Agent("a", model=Models("openai:test", base_url=server.url), tools=[world.mail, world.refund], **options)


def test_each_bad_call_is_explained_and_only_the_good_one_runs(runner, world):
    bad = [("mail", '{"to": x}'), ("functions.mail", {"to": "x"}), ("mail", {"to": "x", "cc": "y"})]
    with Loopback([*map(calls, bad), calls(("mail", {"to": "x"})), "done"]) as server:
        run = runner.run(served(server, world), "Go.")
    not_json, unknown, invented, _ = (m["content"] for m in server.requests[-1]["messages"] if m["role"] == "tool")
    assert "JSON" in not_json and "Choose from: mail" in unknown and "cc: there is no such field" in invented
    assert (run.output, world.effects) == ("done", ["mail x"])
    assert "functions.mail" not in str(server.requests[-1]), "OpenAI allows no dot in a name"


def test_an_empty_reply_never_completes_a_run(runner, world):
    with Loopback(lambda request: "") as server:
        run = runner.run(served(server, world), "Go.")
    assert run.status == "failed" and 1 < len(server.requests) < 10


@pytest.mark.parametrize("streamed", [False, True])
def test_a_call_that_was_cut_off_does_not_run(runner, world, streamed):
    with Loopback([calls(("mail", '{"to": "everyone'), finish="length"), "sorry"]) as server:
        agent = served(server, world)
        run_id = list(runner.stream(agent, "Go."))[-1].run_id if streamed else runner.run(agent, "Go.").id
    assert (runner.get(run_id).output, world.effects) == ("sorry", [])
    assert bool(server.requests[0].get("stream")) == streamed


@pytest.mark.parametrize("call_id", ["", None, "same"])
def test_calls_without_ids_of_their_own_each_run_once(runner, world, call_id):
    def turn(*names):
        return calls(*(("mail", {"to": name}, call_id) for name in names))

    with Loopback([turn("a", "b"), turn("c"), "done"]) as server:
        run = runner.run(served(server, world), "Go.")
    answered = [m["tool_call_id"] for m in server.requests[-1]["messages"] if m["role"] == "tool"]
    assert (run.output, world.effects, len(set(answered))) == ("done", ["mail a", "mail b", "mail c"], 3)


def test_reasoning_goes_back_unchanged_after_a_pause_and_no_key_is_stored(db, tmp_path, world):
    thinking = {"type": "thinking", "thinking": "先退款。", "signature": "c2lnbmVk"}
    use = {"type": "tool_use", "id": "toolu_1", "name": "refund", "input": {"order": "1"}}

    def message(*content):
        usage = {"input_tokens": 1, "output_tokens": 1}
        return Raw(
            {
                "id": "msg",
                "type": "message",
                "role": "assistant",
                "model": "m",
                "content": content,
                "stop_reason": "end_turn",
                "usage": usage,
            }
        )

    with Loopback([message(thinking, use), message({"type": "text", "text": "done"})]) as server:

        def agent():
            model = Models("anthropic:claude-sonnet-4-6", base_url=server.url, api_key="hunter2-key")
            return Agent("a", model=model, tools=[world.refund])

        with Runner(db=db) as runner:
            run = runner.run(agent(), "Go.")
        with Runner(agent(), db=db) as runner:
            assert runner.approve(run.pending[0].id).output == "done"
    assert server.requests[1]["messages"][1]["content"] == [thinking, use]
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_provider_that_refuses_fails_the_run_resumably(runner, world):
    with Loopback(
        [calls(("mail", {"to": "x"})), error(401), error(429, headers={"retry-after": "3600"}), Say("done")]
    ) as server:
        run = runner.run(served(server, world), "Go.")
        assert (run.status, len(server.requests)) == ("failed", 2)
        assert runner.resume(run.id).status == "failed"
        assert (runner.resume(run.id).output, world.effects) == ("done", ["mail x"])


async def test_blocking_calls_work_inside_a_running_loop_with_a_pooled_client(db):
    asyncio.get_running_loop()
    with Loopback(["one", "two", "three"]) as server:
        agent = Agent("a", model=ChatOpenAI(model="test", base_url=server.url, api_key="x"))
        runner = Runner(db=db)
        outputs = [
            runner.run(agent, "Go.").output,
            runner.run(agent, "Go.").output,
            Runner(db=db).run(agent, "Go.").output,
        ]
    assert (outputs, len(server.requests)) == (["one", "two", "three"], 3)


def test_a_real_model_makes_a_call_waits_for_approval_and_answers(runner, local_model):
    paid = []

    @tool(approval=True)
    def refund(order_id: str) -> str:
        """Refund an order."""
        paid.append(order_id)
        return f"Order {order_id} is refunded."

    def example(number):
        asked = {
            "role": "assistant",
            "content": "",
            "tool_calls": [call("refund", order_id=number) | {"id": number}],
        }
        done = f"Order {number} is refunded."
        return [
            ("user", f"Refund order {number}."),
            asked,
            {"role": "tool", "content": done, "tool_call_id": number},
            ("assistant", done),
        ]

    model = Models("openai:smollm2", base_url=local_model, temperature=0)
    run = runner.run(
        Agent("a", model=model, tools=[refund], examples=[example("17"), example("308")]),
        "Refund order 1042.",
    )
    [request] = run.pending
    assert (request.kind, request.tool, paid) == ("approval", "refund", [])
    run = runner.approve(request.id, by="maria")
    assert run.result() and paid == [request.args["order_id"]] and run.usage.input_tokens > 100
