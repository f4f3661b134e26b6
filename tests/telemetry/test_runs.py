"""Whole runs, with scripted models, traced by the real LangSmith client to a loopback receiver."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import langsmith
import pytest
from langchain_core.messages import AIMessage
from langchain_core.tracers.langchain import wait_for_all_tracers
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from langsmith.run_trees import get_cached_client

from tests.telemetry import shop
from tests.telemetry.planted import CARD, EMAIL, MASKED, PHONE, TEXT, leaks
from tests.telemetry.receiver import API_KEY, Receiver
from waypost import Agent, AsyncRunner, Runner, Workflow, tool
from waypost.telemetry import client, metrics
from waypost.telemetry.outbox import flush
from waypost.testing import ScriptedModel, call


def launch(verb, folder, variables):
    usual = {k: v for k, v in os.environ.items() if not k.startswith(("WAYPOST_", "LANG", "OTEL_"))}
    own = {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "WAYPOST_DB": str(folder / "shop.db"),
        "PYTHONUTF8": "1",
    }
    return subprocess.Popen(
        [sys.executable, "-m", "tests.telemetry.shop", verb],
        cwd=folder,
        env=usual | own | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


@pytest.fixture(scope="module")
def refunded(tmp_path_factory):
    """A team's run, streamed up to an approval in one process and approved in another. Neither flushes."""
    folder = tmp_path_factory.mktemp("shop")
    with Receiver() as receiver:
        first, second = (launch(verb, folder, receiver.variables).communicate() for verb in ("start", "approve"))
    assert (first[0], second[0]) == ("waiting\n", "completed\n"), first[1] + second[1]
    return SimpleNamespace(receiver=receiver, log=first[1] + second[1])


def test_the_span_tree_is_right_across_a_pause_and_a_new_process(refunded):
    receiver = refunded.receiver
    first, second = receiver.roots

    def calls(root):
        spans = [each for each in receiver.spans if each["trace_id"] == root["id"]]
        return [receiver.path(each) for each in spans if each["run_type"] in ("llm", "tool")]

    assert calls(first) == [
        "desk/plan/ScriptedModel",
        "desk/delegate/billing/plan/ScriptedModel",
        "desk/delegate/billing/execute/find_customer",
        "desk/delegate/billing/execute/check_credit",
        "desk/delegate/billing/plan/ScriptedModel",
    ]
    assert calls(second) == [
        "desk/delegate/billing/execute/refund",
        "desk/delegate/billing/plan/ScriptedModel",
        "desk/plan/ScriptedModel",
    ]
    assert "desk/delegate/billing/execute/find_customer/query_crm" in receiver.tree()
    assert all(each.get("end_time") for each in receiver.spans)
    assert [each["name"] for each in receiver.spans if each.get("error")] == ["check_credit"]
    assert [each["name"] for each in receiver.spans if each.get("status") == "interrupted"] == [
        "delegate",
        "approve",
    ]


def test_a_decision_is_in_the_trace_once_under_its_worker(refunded):
    (decision,) = refunded.receiver.named("approved: refund")
    assert refunded.receiver.path(decision) == "desk/delegate/billing/approve/approved: refund"
    assert decision["inputs"]["args"] == {"card": "[card]", "amount": 5}
    assert decision["outputs"]["output"]["by"].startswith(("[email]", "anon-"))


async def test_each_decision_has_one_span_however_many_attempts_follow(receiver, db):
    script = [call("ask_user", question="Which card?"), call("refund", card=CARD, amount=5), "No refund."]
    agent = Agent("support", model=ScriptedModel(script), tools=[shop.refund], review=["answer"])
    async with AsyncRunner(agent, db=db) as runner:
        run = await runner.run(agent, "Refund me")
        run = await runner.answer(run.pending[0].id, CARD, by="ann")
        run = await runner.reject(run.pending[0].id, reason="Too much", by="maria")
        await runner.approve(run.pending[0].id, by="maria")
    flush(30)
    assert [(each["name"], each["outputs"]["output"]) for each in receiver.spans if ": " in each["name"]] == [
        ("answered: question", {"by": "ann", "value": "[card]"}),
        ("rejected: refund", {"by": "maria", "value": "Too much"}),
        ("approved: answer", {"by": "maria", "value": None}),
    ]


async def test_learning_is_not_traced(receiver, db, monkeypatch):
    monkeypatch.setenv("WAYPOST_MEMORY__EMBEDDER", "none")
    model = ScriptedModel(["Noted."], extractions=["{}"])
    agent = Agent("cook", model=model, memory=True)
    async with AsyncRunner(agent, db=db) as runner:
        runner.learns_at_once = False
        run = await runner.run(agent, "I am allergic to peanuts, so remember that.", user="ann")
        (chore,) = await runner.chores.due(["learn"], run.id)
        await runner.chores.do(chore)
    flush(30)
    model.assert_done()
    assert [receiver.path(each) for each in receiver.named("ScriptedModel")] == ["cook/plan/ScriptedModel"]


async def test_a_replay_is_not_traced(db):
    agent = Agent("support", model=ScriptedModel(["Hello."]))
    async with AsyncRunner(agent, db=db) as runner:
        run = await runner.run(agent, TEXT)
        with Receiver() as receiver, receiver.tracing():
            assert (await runner.replay(run.id)).ok
            wait_for_all_tracers()
    assert not leaks(receiver.sent) and not receiver.spans


async def test_the_hosts_own_client_stays_the_default(receiver, db):
    langsmith.configure(client=(own := langsmith.Client(auto_batch_tracing=False)))

    @tool(effect="read")
    def look() -> None:
        with ThreadPoolExecutor() as pool:
            pool.submit(langsmith.traceable(name="pooled")(lambda text: text), TEXT).result()
        thread = Thread(target=langsmith.traceable(name="threaded")(lambda text: text), args=[TEXT])
        thread.start()
        thread.join()

    agent = Agent("support", model=ScriptedModel([call("look"), "Hello."]), tools=[look])
    async with AsyncRunner(agent, db=db) as runner:
        await runner.run(agent, TEXT)
    flush(30)
    assert get_cached_client() is own and receiver.named("pooled") and receiver.named("threaded")
    assert MASKED in receiver.sent and not leaks(receiver.sent)


async def test_a_host_with_no_client_gets_the_masking_one_with_its_runner(receiver, db):
    langsmith.configure(client=None)
    async with AsyncRunner(db=db):
        assert get_cached_client() is client.masked_client()


def test_every_span_says_its_run_thread_user_and_version(refunded):
    about = [each["extra"]["metadata"] for each in refunded.receiver.spans]
    for key in ("waypost_run", "thread_id", "thread", "user", "version"):
        (value,) = {each[key] for each in about}
        assert value
    assert [root["extra"]["metadata"]["attempt"] for root in refunded.receiver.roots] == [1, 2]


def test_a_traced_reply_whose_server_counts_no_tokens_is_charged_all_the_same(receiver, db, monkeypatch):
    monkeypatch.setenv("WAYPOST_GATEWAY__PRICES", '{"scripted": {"input": 1, "output": 1}}')
    model = ScriptedModel([AIMessage("Hi.", usage_metadata={"input_tokens": 0, "output_tokens": 0, "total_tokens": 0})])
    with Runner(db=db) as runner:
        assert runner.run(Agent("a", model=model), "Hello.").usage.cost > 0


def test_model_calls_show_tokens_and_cost(refunded):
    usage = [each["extra"]["metadata"]["usage_metadata"] for each in refunded.receiver.named("ScriptedModel")]
    assert usage == [{"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100, "total_cost": 0.003}] * 5


def test_planted_data_is_nowhere_in_what_was_sent_or_logged(refunded):
    assert refunded.receiver.named("query_crm")[0]["outputs"] == {"notes": MASKED, "mobile": "[phone]"}
    for text in (refunded.receiver.sent, refunded.log):
        assert not leaks(text) and API_KEY not in text


def test_the_log_has_three_streams_with_the_runs_id(refunded):
    lines = [json.loads(line) for line in refunded.log.splitlines()]
    about = refunded.receiver.roots[0]["extra"]["metadata"]
    assert {line["logger"] for line in lines} == {"waypost.model", "waypost.tool", "waypost.run"}
    assert {line["run_id"] for line in lines} == {about["waypost_run"]}
    assert {line["user"] for line in lines if "user" in line} == {about["user"]}


async def test_without_masking_the_planted_data_would_be_found(receiver, db, monkeypatch):
    monkeypatch.setattr(client, "mask_data", lambda value: value)
    async with AsyncRunner(shop.desk, db=db) as runner:
        await runner.run(shop.desk, TEXT)
    flush(30)
    assert len(leaks(receiver.sent)) == 6


async def test_a_streamed_answer_reaches_its_user_whole_and_the_trace_masked(receiver, db):
    agent = Agent("support", model=ScriptedModel([f"{CARD} it is"]))
    async with AsyncRunner(agent, db=db) as runner:
        tokens = [event.data["text"] async for event in runner.stream(agent, "Which card?") if event.type == "token"]
    flush(30)
    assert len(tokens) > 4 and "".join(tokens) == f"{CARD} it is"
    assert "[card] it is" in receiver.sent
    assert not re.search(r'"4111\b| 1111', receiver.sent)


async def test_a_workflows_failure_is_masked_in_its_trace_and_its_traceback(receiver, db, caplog):
    def ask(state):
        raise ValueError(interrupt(f"Call {PHONE}?"))

    flow = Workflow("flow", StateGraph(MessagesState).add_node(ask).add_edge(START, "ask"))
    async with AsyncRunner(flow, db=db) as runner:
        run = await runner.run(flow, TEXT)
        run = await runner.answer(run.pending[0].id, TEXT, by=EMAIL)
    flush(30)
    assert run.status == "failed"
    paused, failed = receiver.named("ask")
    assert paused["status"] == "interrupted" and MASKED in failed["error"]
    assert f"ValueError: {MASKED}" in caplog.text
    assert not leaks(receiver.sent + caplog.text)


async def test_a_run_has_a_link_and_its_feedback_goes_to_its_trace(receiver, db):
    agent = Agent("support", model=ScriptedModel(["Hello."]))
    async with AsyncRunner(agent, db=db) as runner:
        run = await runner.run(agent, "Hi")
        await runner.feedback(run.id, 1, comment=TEXT)
        url = await runner.trace_url(run.id)
    flush(30)
    (root,) = receiver.roots
    (feedback,) = map(json.loads, receiver.posted("/feedback"))
    assert root["id"] in url and (feedback["run_id"], feedback["comment"]) == (root["id"], MASKED)


async def test_the_metrics_agree_with_the_runs_usage(db):
    def read():
        model = {"workflow": "desk", "model": "scripted"}
        return [
            metrics.REGISTRY.get_sample_value(f"waypost_{name}", labels) or 0
            for name, labels in [
                ("tokens_total", model | {"type": "input"}),
                ("cost_dollars_total", model),
                ("model_seconds_count", {"model": "scripted"}),
                ("tool_calls_total", {"tool": "refund", "state": "done"}),
                ("decisions_total", {"kind": "approval", "state": "approved"}),
                ("run_seconds_count", {"workflow": "desk"}),
            ]
        ]

    before = read()
    async with AsyncRunner(shop.desk, db=db) as runner:
        run = await runner.run(shop.desk, TEXT, user=EMAIL)
        used = (await runner.approve(run.pending[0].id)).usage
    rises = [now - then for now, then in zip(read(), before, strict=True)]
    assert rises == pytest.approx([used.input_tokens, used.cost, used.model_calls, 1, 1, 1])
    assert used.input_tokens == 5000


@pytest.mark.soak
def test_an_endpoint_that_hangs_or_is_down_neither_fails_a_run_nor_holds_the_exit(tmp_path):
    """Sending to an endpoint that hangs takes minutes to give up."""
    with ExitStack() as stack:
        hanging, down = (stack.enter_context(Receiver(mode)) for mode in ("hang", "down"))
        programs = []
        for traces, spans in ((hanging, down), (down, hanging)):
            (folder := tmp_path / traces.mode).mkdir()
            otel = {"WAYPOST_TELEMETRY__OTEL": "true", "OTEL_EXPORTER_OTLP_ENDPOINT": spans.url}
            programs.append(stack.enter_context(launch("start", folder, traces.variables | otel)))
            stack.callback(programs[-1].kill)
        for program in programs:
            assert program.stdout.readline() == "waiting\n"
            assert program.wait(timeout=30) == 0
        assert all(each.posted("/runs/multipart") and each.posted("/v1/traces") for each in (hanging, down))


async def test_the_log_has_a_stand_in_for_whoever_decides_too(db, caplog):
    caplog.set_level("INFO", "waypost")
    async with AsyncRunner(shop.desk, db=db) as runner:
        run = await runner.run(shop.desk, "Refund me")
        await runner.approve(run.pending[0].id, by="4155552674")
    assert "by=anon-" in caplog.text and "4155552674" not in caplog.text
