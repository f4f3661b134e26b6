"""Tools that were written for LangGraph."""

import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.tools import tool as langchain_tool
from langgraph.config import get_stream_writer
from langgraph.runtime import get_runtime
from langgraph.types import interrupt

from waypost import Agent, InvalidInput, Runner, Workflow, tool
from waypost.testing import ScriptedModel, call


def in_agent(used, *lines):
    return Agent("a", model=ScriptedModel([*lines, "Done."], by_turn=True), tools=[used])


def in_workflow(used, *lines):
    return Workflow("a", create_agent(ScriptedModel([*lines, "Done."], by_turn=True), [used.as_langchain()]))


either = pytest.mark.parametrize("holder", [in_agent, in_workflow])


@either
@pytest.mark.parametrize("effect", ["read", "idempotent"])
def test_a_tool_that_is_safe_to_repeat_can_ask(db, holder, effect):
    @tool(effect=effect, retries=0)
    def book() -> list:
        return [interrupt("哪天？"), interrupt("How many?", response_schema=int), interrupt("A wish?")]

    with Runner(db=db) as first:
        run = first.run(holder(book, call("book")), "Go.")
        assert [(each.kind, each.reason) for each in first.resume(run.id).pending] == [("question", "哪天？")]
    with Runner(holder(book, call("book")), db=db) as runner:
        (second,) = runner.answer(run.pending[0].id, "周五").pending
        with pytest.raises(InvalidInput, match="integer"):
            runner.answer(second.id, "many")
        run = runner.reject(runner.answer(second.id, 2).pending[0].id)
        assert (run.status, run.messages[2].text) == ("completed", '["周五",2,null]')
        assert runner.replay(run.id, allow_nodes=True).ok


@either
def test_a_write_that_asks_is_not_run_again(runner, world, holder):
    @tool
    def pay() -> None:
        world.log("charge")
        interrupt("Was that right?")

    (request,) = runner.run(holder(pay, call("pay")), "Go.").pending
    assert (request.kind, world.effects) == ("unknown_outcome", ["charge"]) and "approval=True" in request.reason


@either
def test_a_tool_has_the_runs_context_and_a_graph_that_it_runs_starts_afresh(runner, holder):
    helper = create_agent(ScriptedModel(lambda prompt: f"{len(prompt)} message"), checkpointer=None)

    @tool(effect="read")
    def consult(about: str) -> str:
        get_stream_writer()("asking")
        return f"{get_runtime().context['shop']}: {helper.invoke({'messages': about})['messages'][-1].text}"

    lines = [call("consult", about="a"), call("consult", about="b")]
    run = runner.run(holder(consult, lines), "Go.", context={"shop": "north"})
    assert [each.text for each in run.messages[2:4]] == ["north: 1 message"] * 2


def test_a_tool_that_only_a_tool_node_can_call_is_refused_at_once():
    @langchain_tool
    def peek(runtime: ToolRuntime) -> str:
        """Peek."""

    with pytest.raises(InvalidInput, match=r"takes runtime.*ToolContext"):
        in_agent(peek)
