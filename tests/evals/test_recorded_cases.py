"""A case that is made from a run passes on the same code, through a file, whatever happened in the run."""

from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from tests.evals.shop import support
from waypost import Agent, AsyncRunner, InvalidInput, Limits, Workflow
from waypost.evals import aevaluate, append_case, case_from_run
from waypost.testing import ScriptedModel


async def problems_of(runner, run, **options):
    """The case goes to a file of each kind, and the folder is evaluated."""
    for suffix in ("yaml", "jsonl"):
        append_case(f"cases/a.{suffix}", await case_from_run(runner, run.id, name=suffix, **options))
    report = await aevaluate(list(runner.workflows.values()), "cases", allow_nodes=True)
    assert len(report.trials) == 2
    return [problem for trial in report.trials for problem in trial.problems]


async def test_a_rejection_and_its_reason(db):
    async with AsyncRunner(support([]), db=db) as runner:
        run = await runner.run("support", "Refund 1")
        run = await runner.reject(run.pending[0].id, reason="太多了")
        assert await problems_of(runner, run, answer="exact") == []


@pytest.mark.parametrize("verb", ["approve", "answer", "reject"])
async def test_a_stuck_run_that_was_decided(db, verb):
    async with AsyncRunner(support([], approval=False, limits=Limits(turns=2)), db=db) as runner:
        run = await runner.run("support", "Refund 1")
        run = await getattr(runner, verb)(run.pending[0].id, *(["Finish it"] if verb == "answer" else []))
        problems = await problems_of(runner, run)
    assert bool(problems) is (run.status != "completed"), (run.status, problems)


async def test_a_graphs_state_and_its_question(db):
    class Order(TypedDict, total=False):
        id: str
        amount: float
        reply: object

    graph = StateGraph(Order).add_node("ask", lambda _: {"reply": interrupt("Ship it?")}).add_edge(START, "ask")
    async with AsyncRunner(Workflow("flow", graph), db=db) as runner:
        run = await runner.run("flow", {"id": "007", "amount": 1.1})
        run = await runner.answer(run.pending[0].id, False)
        assert await problems_of(runner, run, answer="exact") == []


async def test_a_fork_has_the_turns_before_it_and_one_with_a_message_midway_is_refused(db):
    async with AsyncRunner(support([], approval=False), db=db) as runner:
        await runner.run("support", "Hello", thread="t")
        run = await runner.run("support", "Refund 1", thread="t")
        fork = await runner.fork(run.id, 0, input="Refund 2")
        assert [turn.input for turn in (await case_from_run(runner, fork.id)).turns] == ["Hello", "Refund 2"]
        assert await problems_of(runner, fork, answer="exact") == []
        with pytest.raises(InvalidInput, match="midway"):
            await case_from_run(runner, (await runner.fork(run.id, 1, input="Stop")).id)


async def test_a_new_thread_knows_only_what_was_learned(monkeypatch):
    monkeypatch.setenv("WAYPOST_MEMORY__EMBEDDER", "none")
    model = ScriptedModel(
        lambda prompt: " ".join(message.text for message in prompt),
        extractions=lambda _: '{"facts": [{"text": "Is allergic to peanuts"}]}',
    )
    turns = ["Peanuts make me ill", {"input": "Am I allergic?", "new_thread": True}]
    case = {"name": "learns", "turns": turns, "expect": {"contains": "allergic to peanuts"}}
    assert (await aevaluate(Agent("cook", model=model, memory=True), case)).trials[0].problems == []
