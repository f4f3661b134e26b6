"""The real LangSmith client, under plain LangGraph graphs, against a loopback receiver."""

import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import langsmith
import pytest
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers.context import tracing_v2_enabled
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphDrained
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from tests.telemetry.planted import EMAIL, MASKED, PHONE, TEXT, leaks
from tests.telemetry.receiver import PROJECT, PROJECT_ID, TENANT_ID, Receiver
from waypost.engine.control_flow import Failed, Parked, Stopped
from waypost.payloads import Trace
from waypost.settings.telemetry import TelemetrySettings
from waypost.telemetry import outbox, tracing
from waypost.telemetry.client import masked_client
from waypost.telemetry.outbox import flush
from waypost.telemetry.tracing import (
    AttemptInfo,
    send_feedback,
    span,
    trace_attempt,
    trace_url,
)

SETTINGS = TelemetrySettings()
INFO = AttemptInfo("0123456789abcdef", "support", "chat", "t1", "ann", "v2", 1)


def graph_of(node, checkpointer=None):
    return StateGraph(MessagesState).add_node("work", node).add_edge(START, "work").compile(checkpointer)


async def attempt(node, info=INFO, messages="hello", wait=30, **config):
    try:
        with trace_attempt(SETTINGS, info) as trace:
            config = trace.config() | config | {"configurable": {"thread_id": "t1"}}
            await graph_of(node, InMemorySaver()).ainvoke({"messages": messages}, config)
    finally:
        flush(wait)
    return trace


async def idle(state):
    return {}


async def test_without_the_variables_there_is_no_client_and_no_thread(monkeypatch):
    monkeypatch.setattr(tracing, "masked_client", pytest.fail)
    before = set(threading.enumerate())
    with trace_attempt(SETTINGS, INFO) as trace:
        async with span(trace.enabled, "tool", "refund", {}) as traced:
            traced.output = "paid"
    send_feedback(Trace(trace_id="x", project="y"), 1, None)
    assert (trace.enabled, trace.config(), trace.links) == (False, {}, [])
    assert trace_url(Trace(trace_id="x", project="y")) is None
    assert set(threading.enumerate()) <= before


async def test_whatever_runs_inside_a_span_is_its_child_and_is_sent_once_masked(receiver):
    @langsmith.traceable
    def lookup(text):
        return RunnableLambda(lambda value: value, name="format").invoke(text)

    async def node(state):
        async with span(True, "tool", "refund", {"to": TEXT}) as traced:
            await graph_of(idle).ainvoke({"messages": TEXT}, {"run_name": "nested"})
            traced.output = await asyncio.to_thread(lookup, TEXT)
        await RunnableLambda(idle, name="after").ainvoke({})

    await attempt(node)
    assert receiver.tree() == [
        "support",
        "support/work",
        "support/work/refund",
        "support/work/refund/nested",
        "support/work/refund/nested/work",
        "support/work/refund/lookup",
        "support/work/refund/lookup/format",
        "support/work/after",
    ]
    (refund,) = receiver.named("refund")
    assert (refund["run_type"], refund["inputs"], refund["outputs"]) == (
        "tool",
        {"to": MASKED},
        {"output": MASKED},
    )
    assert all(each["end_time"] and each["session_name"] == PROJECT for each in receiver.spans)
    assert receiver.sent.count(f'name="post.{refund["id"]}"') == 1
    assert not leaks(receiver.sent)


async def test_a_call_in_a_tools_own_thread_pool_is_masked_too(receiver):
    def node(state):
        with ThreadPoolExecutor() as pool:
            pool.submit(langsmith.traceable(name="stray")(lambda text: text), TEXT).result()
            pool.submit(RunnableLambda(lambda text: text, name="astray").invoke, TEXT).result()

    await attempt(node)
    assert [each["outputs"] for each in receiver.named("stray") + receiver.named("astray")] == [{"output": MASKED}] * 2
    assert not leaks(receiver.sent)


async def test_the_callers_own_tracer_gets_no_unmasked_copy(receiver):
    own = langsmith.Client(auto_batch_tracing=False)

    async def handler(_):
        await attempt(idle, messages=TEXT)

    with tracing_v2_enabled(client=own):
        await RunnableLambda(handler).ainvoke("request")
    assert receiver.tree() == ["support", "support/work"]
    assert "handler" in receiver.sent
    assert not leaks(receiver.sent)


async def test_with_tracing_off_the_callers_tracing_does_not_reach_into_a_run():
    with Receiver() as receiver, receiver.tracing(LANGSMITH_TRACING="false"):
        with langsmith.tracing_context(enabled=True, client=langsmith.Client(auto_batch_tracing=False)):
            trace = await attempt(idle, messages=TEXT)
        assert not trace.enabled
        assert receiver.requests == []


async def test_names_tags_metadata_and_errors_are_masked(receiver):
    async def node(state):
        async with span(True, "tool", f"mail {EMAIL}", {EMAIL: int(PHONE)}):
            raise ValueError(TEXT)

    with pytest.raises(ValueError, match=EMAIL):
        await attempt(node, tags=[PHONE], metadata={"note": TEXT})
    (mail,) = receiver.named("mail [email]")
    assert mail["inputs"] == {"[email]": "[phone]"}
    assert MASKED in mail["error"]
    assert receiver.roots[0]["tags"] == ["[phone]"]
    assert not leaks(receiver.sent)


async def test_a_number_split_over_streamed_tokens_is_not_sent(receiver):
    @langsmith.traceable(run_type="llm")
    def pieces():
        yield from ["call 138", "7654", "9876"]

    async def node(state):
        model = GenericFakeChatModel(messages=iter(["5555 5555 5555 4444"]))
        assert len([chunk async for chunk in model.astream("card?")]) > 3
        list(pieces())

    await attempt(node)
    assert "[card]" in json.dumps(receiver.named("GenericFakeChatModel")[0]["outputs"])
    assert receiver.named("pieces")[0]["outputs"] == {"output": "call [phone]"}
    assert not re.findall(r'"5555\b|[" ]4444"|"7654"|call 138', receiver.sent)


@pytest.mark.parametrize("halt", [lambda: interrupt("ok?"), Parked(["r1"]), Stopped(), GraphDrained()])
async def test_a_pause_is_not_an_error(receiver, halt):
    @langsmith.traceable
    def step():
        if callable(halt):
            halt()
        raise halt

    async def node(state):
        async with span(True, "chain", "gate", {}):
            step()

    await asyncio.gather(attempt(node), return_exceptions=True)
    assert [each.get("error") for each in receiver.spans] == [None] * 4
    assert {each["status"] for each in receiver.spans[1:]} == {"interrupted"}


async def test_a_handover_to_the_parent_graph_is_neither_an_error_nor_a_pause(receiver):
    await attempt(graph_of(lambda state: Command(graph=Command.PARENT, update={"messages": "over to you"})))
    assert len(receiver.spans) == 4
    assert [(each.get("error"), each.get("status")) for each in receiver.spans] == [(None, None)] * 4


@pytest.mark.parametrize("error", [Failed("no money"), type("Stopped", (Exception,), {})("no money")])
async def test_a_failure_is_an_error(receiver, error):
    async def node(state):
        raise error

    with pytest.raises(type(error)):
        await attempt(node)
    assert "no money" in receiver.named("work")[0]["error"]


async def test_personal_user_ids_and_thread_names_can_be_grouped_but_not_read(receiver):
    for user in (EMAIL, EMAIL, "eve@example.test", "4155552671", "ann"):
        await attempt(idle, replace(INFO, run_id="4111111111111111", user=user, thread=PHONE))
    about = [root["extra"]["metadata"] for root in receiver.roots]
    users = [each["user"] for each in about]
    assert users[0] == users[1] and len(set(users)) == 4 and users[4] == "ann"
    assert len({each["thread"] for each in about}) == 1
    assert {each["waypost_run"] for each in about} == {"4111111111111111"}
    assert not leaks(receiver.sent) and "4155552671" not in receiver.sent


async def test_a_node_shows_only_the_recent_messages(receiver):
    await attempt(idle, messages=[f"message {n}" for n in range(50)])
    inputs = receiver.named("work")[0]["inputs"]
    assert (inputs["earlier_messages"], inputs["messages"][-1]["content"]) == (44, "message 49")


async def test_a_value_that_is_not_json_does_not_fail_the_call(receiver):
    circle = []
    circle.append(circle)

    async def node(state):
        for value in (circle, object(), TEXT.encode(), "\ud800", 10**30, float("nan")):
            async with span(True, "tool", "odd", {}) as traced:
                traced.output = value

    await attempt(node)
    assert receiver.roots[0]["end_time"] and "error" not in receiver.roots[0]
    assert len(receiver.named("odd")) == 6


async def test_langsmiths_own_switch_for_hiding_inputs_still_works(receiver):
    with receiver.tracing(LANGSMITH_HIDE_INPUTS="true"):
        await attempt(idle)
    assert [each["inputs"] for each in receiver.spans] == [{}, {}]


async def test_variables_that_contradict_each_other_cost_the_trace_and_not_the_run(receiver, caplog):
    with receiver.tracing(LANGSMITH_RUNS_ENDPOINTS=json.dumps({receiver.url: "key"})):
        trace = await attempt(idle)
    assert not trace.enabled and receiver.requests == []
    assert "check the LANGSMITH_* variables" in caplog.text


async def test_a_link_gives_the_traces_page_and_takes_masked_feedback(receiver):
    (link,) = (await attempt(idle)).links
    assert link == Trace(trace_id=receiver.roots[0]["id"], project=PROJECT)
    assert f"/o/{TENANT_ID}/projects/p/{PROJECT_ID}/r/{link.trace_id}" in trace_url(link)
    send_feedback(link, 0.5, TEXT)
    flush(30)
    (feedback,) = map(json.loads, receiver.posted("/feedback"))
    assert (feedback["run_id"], feedback["score"], feedback["comment"]) == (link.trace_id, 0.5, MASKED)


async def test_while_the_endpoint_hangs_runs_go_on_and_the_backlog_is_bounded(monkeypatch, caplog):
    monkeypatch.setattr(outbox, "MAX_BYTES", 20_000)
    monkeypatch.setattr(tracing, "LOOKUP_SECONDS", 0.05)
    with Receiver("hang") as receiver, receiver.tracing():
        traces = [await attempt(idle, wait=0.05) for _ in range(30)]
        assert trace_url(traces[0].links[0]) is None
        assert caplog.text.count("are being dropped") == 1
        # Let the backlog go while the port is still this test's.
        receiver.recover()
        masked_client().flush()
