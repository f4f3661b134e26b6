"""Breakpoints, typed questions, reviews and limits: what follows each thing that a person may say."""

import asyncio

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel, field_validator

from tests.promises.graphs import State, chain
from waypost import Agent, Limits, Workflow
from waypost.testing import ScriptedModel, call


class Even(BaseModel):
    amount: int

    @field_validator("amount")
    @classmethod
    def is_even(cls, amount):
        assert amount % 2 == 0, "must be even"
        return amount


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("where", [{"interrupt_after": ["draft"]}, {"interrupt_before": ["send"]}])
def test_a_refused_breakpoint_fails_the_run_and_a_resume_asks_again(runner, world, where, is_nested):
    def draft(state):
        world.charge("1")

    def send(state):
        world.mail("ann")

    graph = StateGraph(State).add_sequence([draft, send]).add_edge(START, "draft").compile(**where)
    graph = StateGraph(State).add_node("inner", graph).add_edge(START, "inner") if is_nested else graph
    run = runner.reject(runner.run(Workflow("flow", graph), {"task": "t"}).pending[0].id, by="maria")
    assert run.status == "failed" and "maria did not allow" in run.error
    run = runner.resume(run.id)
    assert (run.pending[0].args, world.effects) == ({"next": ["send"]}, ["charge 1"])
    assert runner.approve(run.pending[0].id).status == "completed" and world.effects == ["charge 1", "mail ann"]


def test_a_typed_question_is_asked_until_it_has_an_answer_that_fits(runner):
    def ask(state):
        return {"held": interrupt("How much?", response_schema=Even).amount}

    run = runner.reject(runner.run(chain(ask), {"task": "t"}).pending[0].id, by="maria")
    assert run.status == "failed" and "maria declined" in run.error
    run = runner.answer(runner.resume(run.id).pending[0].id, {"amount": 3})
    assert runner.answer(run.pending[0].id, {"amount": 4}).output["held"] == 4


def test_an_edited_answer_that_does_not_fit_goes_back_to_the_model(runner):
    model = ScriptedModel([call("final_answer", amount=2), call("final_answer", amount=4)])
    run = runner.run(Agent("a", model=model, output=Even, review="answer"), "Go.")
    run = runner.approve(run.pending[0].id, args={"answer": {"amount": 3}})
    assert "must be even" in model.prompts[1][-1].text
    assert runner.approve(run.pending[0].id).output == Even(amount=4)


def test_a_persons_guidance_reaches_an_agent_that_is_stuck(runner, world):
    model = ScriptedModel(lambda prompt: "done" if "Try order 2." in prompt[-1].text else call("look", order="1"))
    run = runner.run(Agent("a", model=model, tools=[world.look]), "Go.")
    assert (run.pending[0].kind, run.pending[0].about) == ("stuck", "loop")
    assert runner.answer(run.pending[0].id, "Try order 2.").output == "done"


def test_a_node_that_hangs_past_the_time_limit_goes_on_with_consent_and_repeats_nothing(runner, world, monkeypatch):
    monkeypatch.setattr("waypost.graphs.workflow.OVERTIME_SECONDS", 0)
    hangs = [True]

    async def send(state):
        await world.mail.ainvoke({"to": "ann"})
        if hangs and hangs.pop():
            await asyncio.Event().wait()

    run = runner.run(chain(send, limits=Limits(seconds=0.3)), {"task": "t"})
    assert (run.pending[0].kind, run.pending[0].about) == ("stuck", "limit")
    while run.pending:
        run = runner.approve(run.pending[0].id)
    assert run.status == "completed" and world.effects == ["mail ann"]
