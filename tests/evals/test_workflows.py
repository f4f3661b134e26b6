"""Evals of what only workflows and groups of approvers have: LangChain's tools, seats, items and sleep."""

from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.graph import START, StateGraph

from tests.evals.shop import support
from waypost import Approval, AsyncRunner, Workflow, sleep
from waypost.errors import InvalidInput
from waypost.evals import aevaluate, case_from_run
from waypost.testing import ScriptedModel, call

CASE = {"name": "refund", "user": "ann", "input": "Refund 1"}
EDIT = {"order_id": "1", "amount": 5}


class Job(TypedDict):
    task: str


def workflow_of(node):
    return Workflow("job", StateGraph(Job).add_node("work", node).add_edge(START, "work"))


async def problems_of(workflow, **case):
    return (await aevaluate(workflow, CASE | case, allow_nodes=True)).trials[0].problems


@pytest.mark.parametrize(
    ("stand_in", "told"),
    [
        (None, "The call succeeded."),
        ({"result": "Paid."}, "Paid."),
        ({"result": {"id": 7}}, '{"id":7}'),
        ({"error": "No funds."}, "No funds."),
    ],
)
async def test_a_graphs_own_tool_is_stood_in_for_and_its_model_is_told(stand_in, told):
    paid = []

    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "Really paid."

    model = ScriptedModel([call("pay", amount=5), lambda prompt: prompt[-1].text], by_turn=True)
    workflow, tools = Workflow("payer", create_agent(model, [pay])), {"pay": stand_in} if stand_in else {}
    assert await problems_of(workflow, tools=tools, expect={"calls": "pay", "contains": told}) == []
    assert paid == []
    if not stand_in:
        case = CASE | {"expect": {"answer": "Really paid."}}
        assert (await aevaluate(workflow, case, allow_nodes=True, real_writes=True)).ok
        assert paid == [5]


@pytest.mark.parametrize(
    ("decision", "made"),
    [
        ("approve", {"state": "done"}),
        ("reject", {"state": "rejected"}),
        ({"do": "approve", "args": EDIT}, {"state": "done", "args": EDIT}),
    ],
)
async def test_one_decision_speaks_for_every_seat(decision, made):
    agent = support([], approval=Approval(by=["finance", "finance", "user"], editable="amount"))
    assert await problems_of(agent, decisions=decision, expect={"calls": {"tool": "refund", **made}}) == []


async def test_an_edit_that_the_approval_forbids_fails_its_case_alone():
    agent = support([], approval=Approval(by="finance"))
    problems = await problems_of(agent, decisions={"do": "approve", "args": EDIT}, expect={"calls": "refund"})
    assert any(each.startswith("script: An approver may change nothing") for each in problems)


async def test_a_case_from_a_run_keeps_an_edit_that_was_made_under_an_approval(tmp_path):
    agent = support([], approval=Approval(by=["manager", "finance"], editable="amount"))
    async with AsyncRunner(agent, db=tmp_path / "runs.db") as runner:
        run = await runner.run(agent, "Refund 1")
        run = await runner.approve(run.pending[0].id, by="mo", groups=["manager"], args=EDIT)
        await runner.approve(run.pending[0].id, by="li", groups=["finance"])
        case = await case_from_run(runner, run.id)
    assert [each.args for each in case.decisions] == [EDIT]
    assert (await aevaluate(agent, case)).ok


async def test_the_items_of_a_map_are_decided_stood_in_for_and_checked():
    effects = []
    agent = support(effects)
    batch = workflow_of(lambda job: {"task": " ".join(run.result() for run in agent.map(["Refund 1", "Refund 3"]))})
    expect = {"calls": ["refund", "refund"], "contains": "Refund: ok Refund: ok", "never": "get_order"}
    (problem,) = await problems_of(batch, decisions=["approve"] * 2, tools={"refund": {"result": "ok"}}, expect=expect)
    assert problem.startswith("never: It called get_order")
    assert effects == []


async def test_a_case_can_expect_its_run_to_sleep():
    assert await problems_of(workflow_of(lambda job: sleep(86_400)), expect={"status": "sleeping"}) == []


def payer(*middleware):
    def pay(amount: int) -> str:
        """Pay."""
        raise AssertionError("An eval does not run this.")

    model = ScriptedModel([[call("pay", amount=5), call("pay", amount=6)], "Done."], by_turn=True)
    return Workflow("payer", create_agent(model, [pay], middleware=middleware))


@pytest.mark.parametrize(
    ("decisions", "status", "made"),
    [
        ([], "waiting", [(5, "held"), (6, "held")]),
        (["approve"], "waiting", [(5, "held"), (6, "held")]),
        (["reject", "reject"], "completed", [(5, "rejected"), (6, "rejected")]),
        (["reject", "approve"], "completed", [(5, "rejected"), (6, "done")]),
        (["approve", {"do": "approve", "args": {"amount": 7}}], "completed", [(5, "done"), (7, "done")]),
    ],
)
async def test_a_call_that_a_graphs_middleware_holds_or_rejects_is_among_the_calls(decisions, status, made):
    case = CASE | {"decisions": decisions, "expect": {"status": status, "never": "pay"}}
    report = await aevaluate(payer(HumanInTheLoopMiddleware({"pay": True})), case, allow_nodes=True)
    (trial,) = report.trials
    assert sorted((each["args"]["amount"], each["state"]) for each in trial.calls) == made
    assert [problem.partition("(")[0] for problem in trial.problems] == ["never: It called pay"]


@pytest.mark.parametrize(
    "case", [{"expect": {"never": "payy"}}, {"tools": {"payy": {"result": 1}}, "expect": {"contains": "Done"}}]
)
async def test_a_mistyped_name_of_a_graphs_tool_is_refused(case):
    with pytest.raises(InvalidInput, match=r"Case refund .*'payy'.*Did you mean pay\?"):
        await problems_of(payer(), **case)
