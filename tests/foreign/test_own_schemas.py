"""A LangChain tool's rule gets what its own schema gives the tool, aliases and validators included."""

from datetime import date
from typing import Annotated
from uuid import uuid4

import pytest
from langchain.agents import create_agent
from langchain_core.tools import InjectedToolArg
from langchain_core.tools import tool as langchain_tool
from langgraph.prebuilt import InjectedState
from pydantic import BaseModel, Field, field_validator, model_validator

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


class Line(BaseModel):
    cents: int
    id: str = Field(default_factory=lambda: uuid4().hex)

    @model_validator(mode="after")
    def converted(self):
        self.cents *= 100
        return self


class Booking(BaseModel):
    line: Line
    copies: list[str]
    minutes: int | None = None
    until: str | None = None

    @model_validator(mode="before")
    @classmethod
    def copied(cls, given):
        given["copies"] = [*given["copies"], "audit"]
        return given

    @model_validator(mode="after")
    def completed(self):
        if (self.minutes is None) == (self.until is None):
            raise ValueError("give minutes or until")
        self.until = self.until or uuid4().hex
        return self


@pytest.mark.parametrize("place", PLACES)
def test_a_tool_gets_the_ids_that_its_undo_gets_and_nothing_is_converted_twice(runner, place):
    booked, undone = [], []
    book = langchain_tool("book", description="Book.", args_schema=Booking)(lambda **args: booked.append(args))
    args, options = {"line": {"cents": 5}, "copies": [], "minutes": 30}, {"undo": lambda args, _: undone.append(args)}
    model = ScriptedModel([call("book", **args), "Done."])
    workflow = {
        "node": one_node(lambda: book.invoke(dict(args)), tools={"book": options}),
        "create_agent": Workflow("w", create_agent(model, [book]), tools={"book": options}),
        "Agent": Agent("w", model=model, tools=[tool(book, **options)]),
    }[place]
    runner.undo(start(runner, workflow, place).id)
    assert [(each["line"].cents, each["copies"]) for each in booked] == [(500, ["audit"])] and undone == booked


def test_a_validator_that_reads_an_injected_argument_leaves_the_rule_checked_types_and_the_tool_its_own_key(runner):
    class Payment(BaseModel):
        account: int
        key: str = ""
        user: Annotated[str, InjectedToolArg]

        @model_validator(mode="after")
        def keyed(self):
            self.key = f"{self.user}:{uuid4().hex}"
            return self

    keys = []
    pay = langchain_tool("pay", description="Pay.", args_schema=Payment)(lambda key, **_: keys.append(key[:4]))
    options = {"approval": lambda args: args["account"] == 666, "effect": "idempotent"}
    run = runner.run(one_node(lambda: pay.invoke({"account": "666", "user": "ann"}), tools={"pay": options}), {})
    assert (run.status, keys) == ("waiting", [])
    assert (runner.approve(run.pending[0].id).status, keys) == ("completed", ["ann:"])


def test_a_validator_that_compares_an_injected_argument_gives_the_tool_its_own_value(runner):
    class Payment(BaseModel):
        fee: int = 0
        due: date | None = None
        user: Annotated[str, InjectedToolArg]

        @model_validator(mode="after")
        def charged(self):
            self.fee = 1 if self.user == "ann" else 9
            self.due = date(2030, 1, self.fee)
            return self

    @langchain_tool(args_schema=Payment)
    def pay(fee, due, user):
        """Pay."""
        fees.append(fee)
        dues.append(due)

    fees, dues = [], []
    runner.run(one_node(lambda: pay.invoke({"user": "ann"}), tools={"pay": {"effect": "idempotent"}}), {})
    assert fees == [1] and dues == [date(2030, 1, 1)]
