"""A LangChain tool's rule gets what its own schema gives the tool, aliases and validators included."""

from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool as langchain_tool
from langgraph.prebuilt import InjectedState
from pydantic import BaseModel, Field, field_validator

from tests.foreign.graphs import one_node
from waypost import Agent, InvalidInput, Workflow, tool
from waypost.testing import ScriptedModel, call

PLACES = ["node", "create_agent", "Agent"]


class Transfer(BaseModel):
    to: str
    cents: int = Field(0, alias="Cents")

    @field_validator("to")
    @classmethod
    def normalised(cls, to):
        if not to.strip():
            raise ValueError("name somebody")
        return to.strip().lower()


class TransferWithState(Transfer):
    state: Annotated[dict, InjectedState]


def wiring(place, args, approval, paid, schema=Transfer):
    @langchain_tool(args_schema=schema)
    def wire(to, cents, state=None):
        """Wire money."""
        paid.append((to, cents))

    model, options = ScriptedModel([call("wire", **dict(args)), "Done."], by_turn=True), {"approval": approval}
    if place == "Agent":
        return Agent("w", model=model, tools=[tool(wire, **options)])
    if place == "node":
        return one_node(lambda: wire.invoke(args), tools={"wire": options})
    return Workflow("w", create_agent(model, [wire]), tools={"wire": options})


def start(runner, workflow, place):
    return runner.run(workflow, {} if place == "node" else "Go.")


@pytest.mark.parametrize(
    ("place", "schema"), [*((each, Transfer) for each in PLACES), *((each, TransferWithState) for each in PLACES[1:])]
)
def test_a_rule_sees_what_a_validator_makes_of_an_argument(runner, place, schema):
    paid = []
    run = start(runner, wiring(place, {"to": "CEO "}, lambda args: args["to"] == "ceo", paid, schema), place)
    assert (run.status, paid) == ("waiting", [])
    assert (runner.approve(run.pending[0].id).status, paid) == ("completed", [("ceo", 0)])


@pytest.mark.parametrize(
    ("place", "args"),
    [*((each, {"to": "ann", "Cents": 900}) for each in PLACES[:2]), ("node", Transfer(to="ann", Cents=900))],
)
def test_a_rule_sees_an_argument_that_is_given_by_its_alias(runner, place, args):
    paid = []
    run = start(runner, wiring(place, args, lambda args: args["cents"] > 500, paid), place)
    assert (run.status, paid) == ("waiting", [])
    assert (runner.approve(run.pending[0].id).status, paid) == ("completed", [("ann", 900)])


def test_an_instance_that_validating_again_would_change_is_refused(runner):
    class InYuan(Transfer):
        @field_validator("cents")
        @classmethod
        def converted(cls, cents):
            return cents // 100

    paid = []
    run = runner.run(wiring("node", InYuan(to="ann", Cents=90_000), lambda args: args["cents"] > 500, paid, InYuan), {})
    assert ("would reach the tool changed" in run.error, paid) == (True, [])


@pytest.mark.parametrize("place", PLACES)
def test_an_edit_that_a_validator_refuses_leaves_its_request_open(runner, place):
    paid = []
    (request,) = start(runner, wiring(place, {"to": "ann"}, True, paid), place).pending
    with pytest.raises(InvalidInput, match=r"stays open.*name somebody"):
        runner.approve(request.id, args={"to": " "})
    assert (runner.approve(request.id, args={"to": "Bo"}).status, paid) == ("completed", [("bo", 0)])


def test_an_edit_cannot_set_an_injected_argument(runner):
    (request,) = runner.run(wiring("create_agent", {"to": "ann"}, True, [], TransferWithState), "Go.").pending
    with pytest.raises(InvalidInput, match="stays open"):
        runner.approve(request.id, args={"to": "ann", "state": {}})
