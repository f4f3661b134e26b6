"""No edit, broken rule or expiry lets a call pass with fewer approvers than it needs. The models are scripted."""

import re
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool as langchain_tool
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import AfterValidator, BaseModel, Field

from waypost import Approval, Expired, Forbidden, InvalidInput, ToolError, Workflow, tool
from waypost.testing import Clock, ScriptedModel, call

LI = {"by": "li", "groups": ["finance"]}


def one_node(node, **options):
    return Workflow("w", StateGraph(dict).add_node("node", node).add_edge(START, "node"), **options)


def payer(world):
    def pay(amount: int) -> str:
        """Pay."""
        world.log(f"charge {amount}")
        return "paid"

    return pay


def test_a_graphs_rule_is_asked_about_an_edit_of_a_call_that_needed_no_seats(runner, world):
    model = ScriptedModel([call("pay", amount=100), "Done."], by_turn=True)
    graph = create_agent(model, [payer(world)], middleware=[HumanInTheLoopMiddleware({"pay": True})])

    def rule(asked):
        return Approval(by="finance") if asked["args"]["amount"] >= 500 else None

    flow = Workflow("w", graph, approvers=rule)
    run = runner.approve(runner.run(flow, "Go.").pending[0].id, by="hr", args={"amount": 90_000})
    assert (run.pending[0].open_seats, world.effects) == (["finance"], [])
    runner.approve(run.pending[0].id, by="li", groups=["finance"])
    runner.approve(runner.run(flow, "Go.").pending[0].id, args={"amount": 50})
    assert world.effects == ["charge 90000", "charge 50"]


def test_a_user_cannot_confirm_an_edit_that_needs_an_approver(runner, world):
    pay = tool(payer(world), approval=lambda args: args["amount"] >= 500 or Approval(by="user", editable="amount"))
    run = runner.run(world.agent(call("pay", amount=100), "Done.", tools=[pay]), "Go.", user="ann")
    run = runner.approve(run.pending[0].id, by="ann", args={"amount": 90_000})
    assert (run.status, world.effects) == ("waiting", [])
    assert (runner.approve(run.pending[0].id, by="li").status, world.effects) == ("completed", ["charge 90000"])


@pytest.mark.parametrize("is_agent", [True, False])
def test_nobody_approves_a_call_until_its_broken_rule_is_mended(runner, world, is_agent):
    owners = {}
    pay = tool(payer(world), approval=lambda args: Approval(by=owners["pay"]))
    agent = world.agent(call("pay", amount=600), "Done.", tools=[pay])
    run = runner.run(agent if is_agent else one_node(lambda _: {"paid": pay(600)}), "Go." if is_agent else {})
    run = runner.approve(run.pending[0].id, by="helen", groups=["hr"])
    (stuck,) = run.pending
    assert (stuck.kind, stuck.about, stuck.args, "KeyError" in stuck.reason) == ("stuck", "rule", None, True)
    assert (runner.reject(stuck.id, by="helen").status, runner.resume(run.id).status) == ("failed", "waiting")

    owners["pay"] = "finance"
    (request,) = runner.approve(runner.pending()[0].id, by="helen", groups=["hr"]).pending
    assert (request.open_seats, request.votes, world.effects) == (["finance"], (), [])
    owners.clear()  # Its approvers are on the record now.
    assert (runner.approve(request.id, **LI).status, world.effects) == ("completed", ["charge 600"])


def test_an_edit_at_which_the_rule_raises_does_not_pass_with_the_earlier_approvers(runner, world):
    owners = {False: "finance"}
    pay = tool(payer(world), approval=lambda args: Approval(by=owners[args["amount"] > 1000], editable="amount"))
    run = runner.run(world.agent(call("pay", amount=600), "Done.", tools=[pay]), "Go.")
    run = runner.approve(run.pending[0].id, args={"amount": 90_000}, **LI)
    run = runner.approve(run.pending[0].id, **LI)
    assert ([each.about for each in run.pending], world.effects) == (["rule"], [])
    owners[True] = "cfo"
    (request,) = runner.approve(run.pending[0].id, **LI).pending
    assert (request.args, request.open_seats, world.effects) == ({"amount": 90_000}, ["cfo"], [])


@pytest.mark.parametrize("said", ["finance", ["finance", "cfo"], {"by": "finance"}, [Approval(by="cfo")], Approval])
def test_a_rule_that_returns_a_name_does_not_leave_the_call_to_anyone(runner, world, said):
    pay = tool(payer(world), approval=lambda args: said)
    run = runner.run(one_node(lambda _: {"paid": pay(600)}), {})
    (stuck,) = runner.approve(run.pending[0].id, by="helen", groups=["hr"]).pending
    assert (stuck.about, "Approval(by=" in stuck.reason, world.effects) == ("rule", True, [])


@pytest.mark.parametrize(("said", "asked"), [(600, ["call"]), (re.match("a", "a"), ["call"]), ("", []), (None, [])])
def test_a_rule_may_return_what_a_condition_gives(runner, world, said, asked):
    pay = tool(payer(world), approval=lambda args: said)
    assert [each.about for each in runner.run(one_node(lambda _: {"paid": pay(600)}), {}).pending] == asked


def test_a_graphs_rule_that_returns_a_name_does_not_leave_the_question_to_anyone(runner):
    run = runner.run(one_node(lambda _: {"ok": interrupt("Pay?")}, approvers=lambda asked: "finance"), {})
    assert (run.status, "Return Approval(by=" in run.error) == ("failed", True)


def test_resuming_a_run_that_an_expiry_failed_asks_again_with_every_seat_empty(runner, world):
    seats = ["manager", "finance"]
    pay = tool(payer(world), approval=lambda args: Approval(by=seats), expires=timedelta(days=1))
    mail = tool(lambda: world.log("mail"), name="mail", description="Mail.")
    run = runner.run(one_node(lambda _: {"done": [mail(), pay(600)]}), {})
    with Clock(runner) as clock:
        for _ in range(2):
            (request,) = runner.approve(run.pending[0].id, **LI).pending
            clock.advance(days=2)
            assert runner.get(run.id).status == "failed"
            with pytest.raises(Expired, match="resume its run"):
                runner.approve(request.id, by="mo", groups=["manager"])
            seats.append("cfo")
            run = runner.resume(run.id)
            assert (run.pending[0].approval.by, run.pending[0].votes) == (tuple(seats), ())
        for number, seat in enumerate(seats):
            assert world.effects == ["mail"]
            run = runner.approve(run.pending[0].id, by=f"person{number}", groups=[seat])
    assert (run.status, world.effects) == ("completed", ["mail", "charge 600"])


def test_an_edited_call_that_expired_is_asked_again_as_edited_and_a_rejected_one_is_not(runner, world):
    def rule(args):
        return Approval(by="cfo" if args["amount"] > 1000 else "finance", editable="amount")

    pay = tool(payer(world), approval=rule, expires=60)
    run = runner.run(one_node(lambda _: {"paid": pay(600)}), {})
    runner.approve(run.pending[0].id, args={"amount": 5000}, **LI)
    with Clock(runner) as clock:
        clock.advance(hours=1)
        (request,) = runner.resume(run.id).pending
        assert (request.args, request.open_seats) == ({"amount": 5000}, ["cfo"])
        with pytest.raises(Forbidden):
            runner.approve(request.id, **LI)
        runner.reject(request.id, by="carol", groups=["cfo"])
        assert (runner.resume(run.id).status, world.effects) == ("failed", [])


def paying_once(pay, args, approval):
    graph = StateGraph(dict).add_node("n", lambda _: {"paid": pay.invoke(args)}).add_edge(START, "n")
    return Workflow("w", graph, tools={"pay": {"approval": approval}})


@pytest.mark.parametrize("make", [tool, langchain_tool])
def test_a_rule_is_never_asked_about_another_object_than_the_tool_gets(runner, world, make):
    class Bill(BaseModel):
        yuan: Annotated[Decimal, AfterValidator(lambda fen: fen / 100)]

    @make
    def pay(bill: Bill) -> None:
        """Pay."""
        world.log(f"charge {bill.yuan}")

    run = runner.run(paying_once(pay, {"bill": Bill(yuan=90_000)}, lambda args: args["bill"].yuan >= 500), {})
    assert "would reach the tool changed" in run.error and world.effects == []


class Cheque(BaseModel):
    cents: int = Field(validation_alias="in", serialization_alias="out")


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        ({"scans": [b"%PDF"]}, "has no bytes. Pass text, such as base64 or a file's path."),
        ({"cheque": Cheque(**{"in": 5})}, "Pass a dict of what the tool reads."),
        ({"scans": 5, "cheque": {"in": 5}}, "scans: Input should be a valid array (got 5)."),
    ],
)
def test_a_node_is_told_what_to_pass_in_place_of_what_json_does_not_carry(runner, args, advice):
    @tool
    def pay(scans: tuple[bytes, ...] = (), cheque: Cheque | None = None) -> None:
        """Pay."""

    assert runner.run(paying_once(pay, args, False), {}).error.endswith(advice)


@pytest.mark.parametrize("make", [tool, langchain_tool])
def test_a_mistyped_edit_of_a_nodes_call_leaves_its_request_open(runner, world, make):
    @make
    def pay(amount: Decimal) -> None:
        """Pay."""
        world.log(f"charge {amount}")

    (request,) = runner.run(paying_once(pay, {"amount": Decimal(600)}, True), {}).pending
    with pytest.raises(InvalidInput, match="stays open: amount: Input should be a valid decimal"):
        runner.approve(request.id, args={"amount": "1,000.50"})
    runner.approve(request.id, args={"amount": "1000.50"})
    assert world.effects == ["charge 1000.50"]


def test_an_edit_that_did_not_fit_is_not_run_by_a_resume_on_its_editors_word(runner, world):
    vendors = {"A-17"}

    def is_known(account):
        assert account in vendors, "no such vendor"
        return account

    @tool(approval=Approval(by=["finance", "manager"], editable="account"))
    def pay(account: Annotated[str, AfterValidator(is_known)]) -> str:
        world.log(f"charge {account}")
        return "paid"

    run = runner.run(one_node(lambda _: {"paid": pay("A-17")}), {})
    with pytest.raises(InvalidInput, match=r"stays open.*no such vendor"):
        runner.approve(run.pending[0].id, args={"account": "B-99"}, **LI)
    vendors.add("B-99")
    runner.approve(run.pending[0].id, args={"account": "B-99"}, wait=False, **LI)
    vendors.remove("B-99")
    assert runner.wait(run.id).status == "failed"
    vendors.add("B-99")
    run = runner.resume(run.id)
    assert world.effects == []
    (request,) = run.pending
    assert (request.args, request.open_seats) == ({"account": "A-17"}, ["finance", "manager"])
    runner.approve(request.id, **LI)
    runner.approve(request.id, by="mo", groups=["manager"])
    assert world.effects == ["charge A-17"]


def test_leave_to_repeat_a_call_does_not_fill_the_seats_that_its_retry_needs(runner, world):
    rule = {"pay": False}

    @tool(approval=lambda args: rule["pay"])
    def pay(amount: int) -> str:
        if world.effects and not rule["pay"]:
            raise ToolError("declined")
        world.log(f"charge {amount}")
        return "paid"

    run = runner.run(one_node(lambda _: {"paid": [pay(600), pay(600)]}), {})
    assert runner.approve(run.pending[0].id, by="helen").status == "failed"
    rule["pay"] = Approval(by="finance")
    run = runner.resume(run.id)
    assert ([each.open_seats for each in run.pending], world.effects) == ([["finance"]], ["charge 600"])


@pytest.mark.parametrize("where", ["middleware", "tool"])
def test_doubt_about_a_call_that_a_graph_asked_about_goes_to_the_same_seats(runner, world, where):
    def pay(amount: int) -> str:
        """Pay."""
        if where == "tool":
            interrupt(f"Pay {amount}?")
        world.log(f"charge {amount}")
        raise ConnectionError("the bank hung up")

    model = ScriptedModel([call("pay", amount=600), "Done."], by_turn=True)
    graph = create_agent(model, [pay], middleware=[HumanInTheLoopMiddleware({"pay": where == "middleware"})])
    (request,) = runner.run(Workflow("w", graph, approvers=Approval(by="finance")), "Go.").pending
    run = runner.answer(request.id, True, **LI) if where == "tool" else runner.approve(request.id, **LI)
    (doubt,) = runner.resume(run.id).pending
    with pytest.raises(Forbidden):
        runner.resolve(doubt.id, "retry", by="helen", groups=["hr"])
    assert (doubt.open_seats, world.effects) == (["finance"], ["charge 600"])


@pytest.mark.parametrize(("last", "seats"), [("pay", ["finance"]), ("look", [])])
def test_a_stuck_run_that_quotes_a_groups_call_is_for_that_group(runner, world, last, seats):
    def refuse(amount: int) -> str:
        raise ToolError(f"The account is frozen, so {amount} was not paid.")

    tools = [tool(refuse, name="pay", approval=Approval(by="finance")), tool(refuse, name="look", effect="read")]
    calls = [call(last if amount else "pay", amount=amount) for amount in range(9)]
    run = runner.run(world.agent(*calls, tools=tools), "Go.")
    while (request := run.pending[0]).kind != "stuck":
        run = runner.approve(request.id, **LI)
    assert ("frozen" in request.reason, request.open_seats) == (True, seats)
    assert runner.reject(request.id, **LI).status == "failed"


def test_an_empty_reply_in_a_tools_place_does_not_count_as_an_approval(runner, world):
    model = ScriptedModel([call("pay", amount=600), "Done."], by_turn=True)
    asking = HumanInTheLoopMiddleware({"pay": {"allowed_decisions": ["approve", "respond"]}})
    graph = create_agent(model, [payer(world)], middleware=[asking])
    (request,) = runner.run(Workflow("w", graph, approvers=Approval(by=["finance", "manager"])), "Go.").pending
    with pytest.raises(InvalidInput, match="empty"):
        runner.answer(request.id, None, **LI)
    assert (runner.approve(request.id, by="mo", groups=["manager"]).status, world.effects) == ("waiting", [])


def test_times_may_be_timedeltas_and_a_misplaced_group_gets_a_hint(world):
    hour = timedelta(hours=1)
    assert Approval(escalate=(hour, "cfo"), remind=hour) == Approval(escalate=(3600, "cfo"), remind=3600)
    with pytest.raises(InvalidInput, match=r"no option groups.*go in by"):
        Approval(groups=["finance"])
    with pytest.raises(InvalidInput, match=r"Approval\(by='legal'\)"):
        tool(payer(world), approval="legal")
