"""Calls that a resume, a fork or an undo comes to again. The models are scripted."""

import asyncio
import json
import uuid

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import ToolException
from langchain_core.tools import tool as langchain_tool
from langgraph.func import entrypoint
from langgraph.types import RetryPolicy, interrupt
from pydantic import ValidationError

from waypost import Approval, Forbidden, Runner, ToolError, Workflow, call_model, receive, tool
from waypost.testing import ScriptedModel, call


def flow(act, **options):
    model = ScriptedModel(lambda prompt: "Pay.")

    def main(to):
        call_model(model, "What now?")
        return act(to)

    return Workflow("pay", entrypoint(**options)(main))


def payment(paid, refusals, approval):
    @tool(approval=approval)
    def pay(to: str) -> None:
        """Pay."""
        if refusals:
            raise ToolError(refusals.pop())
        paid.append(to)

    return pay


def payment_that_times_out_once(paid):
    @langchain_tool
    def pay(to: str, reference: str = "") -> None:
        """Pay."""
        paid.append(to)
        if len(paid) == 1:
            raise TimeoutError("no reply")

    return pay


def test_a_fork_does_not_use_the_approval_of_a_call_that_failed(runner):
    paid = []
    run = runner.approve(runner.run(flow(payment(paid, ["Closed."], True)), "ann").pending[0].id)
    fork = runner.fork(run.id, at=1, allow_nodes=True)
    assert (run.status, [request.kind for request in fork.pending], paid) == ("failed", ["approval"], [])
    assert (runner.resume(run.id).status, paid) == ("completed", ["ann"])


def test_a_gate_that_a_deploy_adds_holds_the_second_try(runner, db):
    paid = []
    run = runner.run(flow(payment(paid, ["Closed."], False)), "ann")
    with Runner(flow(payment(paid, [], Approval(by="finance"))), db=db) as deployed:
        (request,) = deployed.resume(run.id).pending
        with pytest.raises(Forbidden):
            deployed.approve(request.id, by="bob")
        assert paid == []
        assert deployed.approve(request.id, by="fay", groups=["finance"]).status == "completed"
    assert paid == ["ann"]


def test_a_fork_asks_before_it_repeats_a_langchain_write_that_raised(runner):
    pay = payment_that_times_out_once(paid := [])
    run = runner.run(flow(lambda to: pay.invoke({"to": to})), "ann")
    (request,) = runner.fork(run.id, at=1, allow_nodes=True).pending
    assert "could do it twice" in request.reason and paid == ["ann"]


def test_a_resume_asks_before_it_repeats_that_write_with_a_new_id(runner):
    pay = payment_that_times_out_once(paid := [])
    run = runner.run(flow(lambda to: pay.invoke({"to": to, "reference": uuid.uuid4().hex})), "ann")
    (request,) = runner.resume(run.id).pending
    assert "TimeoutError: no reply" in request.reason and paid == ["ann"]


def test_a_retry_policy_repeats_that_write_as_under_langgraph(runner):
    pay = payment_that_times_out_once(paid := [])
    policy = RetryPolicy(initial_interval=0, jitter=False, retry_on=TimeoutError)

    def act(to):
        interrupt("Go on?")
        return pay.invoke({"to": to, "reference": uuid.uuid4().hex})

    run = runner.answer(runner.run(flow(act, retry_policy=policy), "ann").pending[0].id, "yes")
    assert (run.status, paid) == ("completed", ["ann", "ann"])


class NamesItsOptions(BaseChatModel):
    @property
    def _llm_type(self):
        return "scripted"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=AIMessage(json.dumps(options)))])


@pytest.mark.parametrize(
    ("option", "values"),
    [("response_format", [{"name": "topic"}, {"name": "risk"}]), ("temperature", [0.0, 0.9]), ("seed", [0, 1])],
)
def test_parallel_calls_with_one_prompt_and_other_options_keep_their_own_replies(runner, option, values):
    orders = [values, values[::-1]]

    async def main(mail):
        replies = await asyncio.gather(
            *(NamesItsOptions().bind(**{option: each}).ainvoke(mail) for each in orders.pop())
        )
        interrupt("Go on?")
        return [json.loads(reply.text)[option] for reply in replies]

    run = runner.run(Workflow("triage", entrypoint()(main)), "Hello.")
    assert runner.answer(run.pending[0].id, "yes").output == values


def test_a_parallel_call_that_is_new_leaves_the_reply_of_its_sibling_to_that(runner):
    seeds = [[1, 2], [2]]

    async def ask(mail, seed):
        return json.loads((await NamesItsOptions().bind(seed=seed).ainvoke(mail)).text)["seed"]

    async def main(mail):
        replies = await asyncio.gather(*(ask(mail, seed) for seed in seeds.pop()))
        interrupt("Go on?")
        return replies

    run = runner.run(Workflow("triage", entrypoint()(main)), "Hello.")
    assert runner.answer(run.pending[0].id, "yes").output == [1, 2]


def test_a_call_in_an_async_chain_keeps_its_reply_though_its_options_have_changed(runner):
    seeds = [2, 1]

    async def main(mail):
        reply = await (RunnableLambda(str) | NamesItsOptions().bind(seed=seeds.pop())).ainvoke(mail)
        interrupt("Go on?")
        return json.loads(reply.text)["seed"]

    run = runner.run(Workflow("triage", entrypoint()(main)), "Hello.")
    assert runner.answer(run.pending[0].id, "yes").output == 1


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("is_nested", [False, True])
def test_an_undo_asks_about_a_langchain_write_that_got_bad_input_only_if_it_began(runner, is_nested, is_async):
    def count(cents: int) -> None:
        pay.invoke({"cents": "many"})

    async def acount(cents: int) -> None:
        await pay.ainvoke({"cents": "many"})

    pay = langchain_tool("pay", description="Pay.")(acount if is_async else count)

    async def main(cents):
        with pytest.raises(ValidationError):
            await pay.ainvoke({"cents": cents})

    run = runner.run(Workflow("pay", entrypoint()(main)), 5 if is_nested else "many")
    assert run.status == "completed"
    assert [each.args for each in runner.undo(run.id).pending] == [{"cents": 5}] * is_nested


@pytest.mark.parametrize("cents", [5, "many"])
@pytest.mark.parametrize("caller", ["model", "code"])
def test_a_langchain_write_that_told_its_caller_of_an_error_is_not_undone_unasked(runner, cents, caller):
    @langchain_tool
    def pay(cents: int) -> None:
        """Pay."""
        raise ToolException("Declined.")

    pay.handle_tool_error = pay.handle_validation_error = True
    refunds, graph = [], create_agent(ScriptedModel([call("pay", cents=cents), "It failed."]), [pay])
    graph = graph if caller == "model" else entrypoint()(lambda _: pay.invoke({"cents": cents}))
    run = runner.run(Workflow("pay", graph, tools={"pay": {"undo": lambda args, _: refunds.append(args)}}), "Pay.")
    run = runner.undo(run.id)
    assert refunds == []
    assert "It reported an error" in run.pending[0].reason
    assert (runner.approve(run.pending[0].id).status, refunds) == ("completed", [])


def test_an_undo_asks_about_a_langchain_write_that_raised(runner):
    pay = payment_that_times_out_once([])
    run = runner.run(flow(lambda to: pay.invoke({"to": to})), "ann")
    (request,) = runner.undo(run.id).pending
    assert "Nobody knows whether it happened" in request.reason


def test_a_tool_that_also_ran_a_graph_is_undone_by_its_own_undo(runner):
    done, draft = [], entrypoint()(lambda to: to)

    @langchain_tool
    def book(to: str) -> None:
        """Book."""
        done.append(f"book {draft.invoke(to)}")

    options = {"book": {"undo": lambda args, result: done.append("cancel")}}
    run = runner.run(Workflow("trip", entrypoint()(lambda to: book.invoke({"to": to})), tools=options), "ann")
    assert (runner.undo(run.id).status, done) == ("completed", ["book ann", "cancel"])


def test_a_langchain_write_cannot_wait_for_a_signal(runner):
    @langchain_tool
    def mail(to: str) -> str:
        """Mail, and wait for the reply."""
        return receive("reply")

    run = runner.run(flow(lambda to: mail.invoke({"to": to})), "ann")
    assert run.status == "failed" and "receive() cannot be called in a write" in run.error
