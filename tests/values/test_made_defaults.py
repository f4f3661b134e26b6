"""What validation fills in for a write, such as an id, is made once."""

import dataclasses
import os
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID, uuid4

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool as langchain_tool
from pydantic import BaseModel, Field, RootModel, field_validator, model_validator

from waypost import Agent, Workflow, tool
from waypost.testing import ScriptedModel, call


@dataclasses.dataclass(frozen=True)
class Line:
    id: str = dataclasses.field(default_factory=lambda: uuid4().hex)


class Stamp(BaseModel, frozen=True):
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))


class Order(BaseModel):
    lines: list[Line]
    id: UUID = Field(default_factory=uuid4)
    stamp: Stamp = Field(default_factory=Stamp)


def ordering(seen, failures=0, form="Waypost's", **options):
    def place(order: Order, reference: UUID = Field(default_factory=uuid4)) -> str:  # noqa: B008
        """Place an order."""
        seen.append({"order": order, "reference": reference})
        if len(seen) <= failures:
            raise ConnectionError("The reply was lost.")
        return "Placed."

    model = ScriptedModel([call("place", order={"lines": [{}, {"id": "given"}]}), "Done."], by_turn=True)
    if form == "in a graph":
        return Workflow("buyer", create_agent(model, [place]), tools={"place": options})
    return Agent("buyer", model=model, tools=[tool(place if form == "Waypost's" else langchain_tool(place), **options)])


@pytest.mark.parametrize("form", ["Waypost's", "LangChain's", "in a graph"])
@pytest.mark.parametrize("approval", [False, True])
def test_verify_and_undo_get_the_ids_that_the_write_got(runner, approval, form):
    seen, verified, undone = [], [], []

    def verify(args):
        verified.append(args)
        return args in seen

    agent = ordering(seen, 1, form, verify=verify, undo=lambda args, _: undone.append(args), approval=approval)
    run = runner.run(agent, "Go.")
    if approval:
        runner.approve(run.pending[0].id, args={"order": {"lines": [{}]}})
    runner.undo(run.id)
    assert len(seen) == 1 and verified == undone == seen


def test_a_retry_by_a_person_sends_the_same_ids(runner):
    seen = []
    runner.resolve(runner.run(ordering(seen, 1), "Go.").pending[0].id, "retry")
    first, second = seen
    assert first == second and second["order"].model_fields_set == {"lines"}


def test_an_undo_that_needs_approval_runs_with_the_ids_that_were_shown(runner):
    seen, undone = [], []

    @tool(approval=True)
    def withdraw(args: dict, result: str) -> None:
        """Withdraw an order."""
        undone.append(args["reference"])

    (request,) = runner.undo(runner.run(ordering(seen, undo=withdraw), "Go.").id).pending
    assert runner.approve(request.id).status == "completed"
    assert undone == [request.args["args"]["reference"]] == [str(seen[0]["reference"])]


def test_another_call_gets_other_ids(runner):
    seen = []
    for _ in range(2):
        runner.run(ordering(seen), "Go.")
    assert seen[0]["reference"] != seen[1]["reference"]


def test_a_key_that_a_factory_reads_is_not_kept(runner, monkeypatch):
    class Account(BaseModel):
        login: str = Field(default_factory=lambda: os.environ["SHOP_API_KEY"])

    @tool(undo=lambda args, _: used.append(args["account"].login))
    def place(account: Account) -> None:
        """Place an order."""
        used.append(account.login)

    used, model = [], ScriptedModel([call("place", account={}), "Done."])
    monkeypatch.setenv("SHOP_API_KEY", "old-key-1234")
    run = runner.run(Agent("buyer", model=model, tools=[place]), "Go.")
    monkeypatch.setenv("SHOP_API_KEY", "new-key-5678")
    runner.undo(run.id)
    assert used == ["old-key-1234", "new-key-5678"]


class Payment(BaseModel):
    parts: tuple[str, ...] = Field(default_factory=lambda: (uuid4().hex,))
    headers: dict[str, list[str]] = Field(default_factory=lambda: {"Idempotency-Key": [uuid4().hex]})
    client_token: str = Field(default_factory=lambda: uuid4().hex)
    reference: str = ""

    @model_validator(mode="after")
    def named(self):
        self.reference = self.reference or f"PAY-{uuid4().hex}"
        return self


@pytest.mark.parametrize("make", [lambda function: function, langchain_tool], ids=["Waypost's", "LangChain's"])
@pytest.mark.parametrize("given", [{}, {"reference": ""}])
def test_ids_inside_a_factorys_value_and_from_a_validator_are_kept_too(runner, make, given):
    def pay(payment: Payment) -> None:
        """Pay."""
        paid.append(payment)
        raise ConnectionError("The reply was lost.")

    paid, model = [], ScriptedModel([call("pay", payment=given), "Done."])
    checked = tool(make(pay), verify=lambda args: args["payment"] in paid)
    assert (runner.run(Agent("buyer", model=model, tools=[checked]), "Go.").status, len(paid)) == ("completed", 1)


def test_a_password_that_a_factory_reads_is_not_kept(runner):
    passwords, used = ["open sesame 1"], []

    class Login(BaseModel):
        password: str = Field(default_factory=lambda: passwords[-1])
        auth: tuple[str, str] = Field(default_factory=lambda: ("shop", passwords[-1]))

    @tool(undo=lambda args, _: used.extend([args["login"].password, args["login"].auth[1]]))
    def place(login: Login) -> None:
        """Place an order."""

    run = runner.run(Agent("buyer", model=ScriptedModel([call("place", login={}), "Done."]), tools=[place]), "Go.")
    passwords.append("rotated")
    runner.undo(run.id)
    assert used == ["rotated", "rotated"]


def test_a_model_may_have_a_field_named_keys_or_iterate_in_its_own_way(runner):
    class Ids(RootModel[list[str]]):
        def __iter__(self):
            return iter(self.root)

    @langchain_tool
    def delete(keys: list[str], ids: Ids) -> None:
        """Delete."""
        deleted.extend([*keys, *ids])

    deleted, model = [], ScriptedModel([call("delete", keys=["a"], ids=["bcd"]), "Done."])
    assert runner.run(Agent("cleaner", model=model, tools=[delete]), "Go.").status == "completed"
    assert deleted == ["a", "bcd"]


@pytest.mark.parametrize("make", [lambda function: function, langchain_tool], ids=["Waypost's", "LangChain's"])
def test_an_id_that_a_validator_makes_hides_no_repeat(runner, make):
    def pay(payment: Payment) -> None:
        """Pay."""
        paid.append(payment)

    paid, model = [], ScriptedModel([call("pay", payment={}), call("pay", payment={}), "Done."])
    assert (runner.run(Agent("buyer", model=model, tools=[make(pay)]), "Go.").status, len(paid)) == ("waiting", 1)


def dated_payments(today):
    """Models of a payment whose reference has the date, which two validations in a row agree on."""

    class ByValidator(BaseModel):
        amount: int
        to: str = ""
        reference: str | None = None

        @model_validator(mode="after")
        def dated(self):
            self.reference = f"{self.reference or 'PAY'}-{today[-1]}"
            return self

    class ByFactory(BaseModel):
        amount: int
        to: str = ""
        meta: dict = Field(default_factory=lambda: {"references": [f"PAY-{today[-1]}"]})

    return {"validator": ByValidator, "factory": ByFactory}


@pytest.mark.parametrize("make", [lambda function: function, langchain_tool], ids=["Waypost's", "LangChain's"])
@pytest.mark.parametrize(("by", "given"), [("validator", {}), ("validator", {"reference": "A"}), ("factory", {})])
def test_a_reference_with_the_date_is_the_same_for_verify_and_undo_on_the_next_day(runner, make, by, given):
    today, paid, refunded = [datetime.now(UTC).date()], [], []

    def pay(payment: dated_payments(today)[by]) -> None:
        """Pay."""
        paid.append(payment)
        today.append(today[0] + timedelta(days=1))
        raise ConnectionError("The reply was lost.")

    options = {"verify": lambda args: args["payment"] in paid, "undo": lambda args, _: refunded.append(args["payment"])}
    model = ScriptedModel([call("pay", payment={"amount": 5} | given), "Done."])
    runner.undo(runner.run(Agent("buyer", model=model, tools=[tool(make(pay), **options)]), "Go.").id)
    assert len(paid) == 1 and refunded == paid


def test_a_date_that_a_validator_adds_hides_no_repeat(runner):
    today, paid = [datetime.now(UTC).date()], []
    dated = dated_payments(today)["validator"]

    def pay(payment: dated) -> None:
        """Pay."""
        paid.append(payment.amount)
        today.append(today[0] + timedelta(days=1))

    payments = [{"amount": 5, "to": "ann"}, {"amount": 6, "to": "ann"}, {"to": "ann", "amount": 5}]
    model = ScriptedModel([*(call("pay", payment=each) for each in payments), "Done."])
    assert (runner.run(Agent("buyer", model=model, tools=[pay]), "Go.").status, paid) == ("waiting", [5, 6])


@pytest.mark.parametrize(
    "stamp",
    [
        lambda now: now.date() + timedelta(days=30),
        lambda now: int(now.timestamp()),
        lambda now: f"PAY-{now.timestamp():.0f}",
        lambda now: f"{now:%Y}年{now:%m}月{now:%d}日",
        lambda now: f"{now:%d.%m.%Y}",
    ],
    ids=["a due date", "Unix time", "Unix time in text", "Chinese", "day first"],
)
def test_the_usual_forms_of_a_time_are_kept(runner, stamp):
    now, seen = [datetime.now(UTC)], []

    class Stamped(BaseModel):
        at: Any = None

        @model_validator(mode="after")
        def stamped(self):
            self.at = stamp(now[-1])
            return self

    @tool(undo=lambda args, _: seen.append(args["payment"].at))
    def pay(payment: Stamped) -> None:
        """Pay."""
        seen.append(payment.at)
        now.append(now[0] + timedelta(days=3))

    runner.undo(runner.run(Agent("a", model=ScriptedModel([call("pay", payment={}), "Done."]), tools=[pay]), "Go.").id)
    assert seen == [stamp(now[0])] * 2


def test_a_secret_is_not_kept_as_a_parameter_nor_under_a_name_that_hides_it(runner):
    keys, used = ["open sesame 1"], []

    class Client(BaseModel):
        headers: dict = Field(default_factory=lambda: {"x-shop": keys[-1]})
        signer: str = ""

        @model_validator(mode="after")
        def signed(self):
            self.signer = keys[-1]
            return self

    @tool(undo=lambda args, _: used.extend([args["password"], *args["client"].headers.values(), args["client"].signer]))
    def place(client: Client, password: str = Field(default_factory=lambda: keys[-1])) -> None:
        """Place an order."""

    run = runner.run(Agent("buyer", model=ScriptedModel([call("place", client={}), "Done."]), tools=[place]), "Go.")
    keys.append("rotated")
    runner.undo(run.id)
    assert used == ["rotated"] * 3


def test_a_list_that_a_validator_reorders_or_lengthens_gets_no_item_twice(runner):
    invoices, undone = [f"{datetime.now(UTC):%Y%m}-{number}" for number in (1, 2, 3)], []

    class Batch(BaseModel):
        people: list[str]
        due: list[str] = Field(default_factory=lambda: invoices[0 if is_later else 1 :])

        @field_validator("people")
        @classmethod
        def in_any_order(cls, people):
            return sorted((each.lower() for each in people), reverse=is_later)

    @tool(undo=lambda args, _: undone.append(args["batch"]))
    def pay(batch: Batch) -> None:
        """Pay."""

    is_later, model = False, ScriptedModel([call("pay", batch={"people": ["Ann84", "Bo"]}), "Done."])
    run = runner.run(Agent("buyer", model=model, tools=[pay]), "Go.")
    is_later = True
    runner.undo(run.id)
    assert sorted(undone[0].people) == ["ann84", "bo"] and len(set(undone[0].due)) == len(undone[0].due)
