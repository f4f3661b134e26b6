"""An item or an undo gets the code of its own run, whatever else of that name a process has loaded."""

import asyncio
import logging
import sys
from importlib import import_module
from types import ModuleType

import pytest
from langgraph.types import interrupt

from tests.time.support import flow, got
from waypost import Agent, AsyncRunner, Incompatible, Runner, Workflow, saga, tool
from waypost.testing import ScriptedModel, call

BILLING = """
from tests.time.support import flow
from waypost import Workflow, tool

def refund(args, result):
    log.append(f"refund in {unit}")

@tool(undo=refund)
def pay(what: str) -> str:
    return "paid"

item = Workflow("item", flow(lambda given: log.append(f"item in {unit}") if is_up else 1 / 0).compiled)

class Steps:
    def run(self, given):
        pay("it")
        return [self.one(each) for each in [{}]]

    def one(self, each):
        return item.map([each])[0].id
"""


def billing(name, unit, log, is_up=True):
    module = ModuleType(name)
    vars(module).update(unit=unit, log=log, is_up=is_up)
    exec(BILLING, vars(module))
    return module


def over(module, name="billing", **options):
    return flow(lambda given: module.Steps().run(given), name, **options)


@pytest.mark.parametrize("other", [{"version": "2"}, {"name": "another"}], ids=["a later version", "another workflow"])
def test_a_failed_item_and_an_undo_find_their_code_after_its_module_was_copied(db, other, monkeypatch):
    log = []
    with Runner(over(billing("billing", "euros", log, is_up=False), version="1"), db=db) as runner:
        run = runner.run("billing", {})
    old, new = billing("billing_v1", "euros", log), billing("billing", "cents", log)
    monkeypatch.setitem(sys.modules, "billing_v1", old)
    old.__file__ = "/lib/site-packages/billing_v1.py"  # An app may be installed, as a library is.
    with Runner(over(old, version="1"), over(new, **other), db=db) as runner:
        runner.undo(runner.resume(run.output["got"][0]).root).result()
    assert log == ["item in euros", "refund in euros"]


def test_code_that_a_version_does_not_refer_to_is_never_taken_from_another(db):
    log, logger = [], logging.Logger("billing")
    first = flow(lambda _: billing("billing", "euros", log, False).Steps().run(logger), "billing", version="1")
    with Runner(first, db=db) as runner:
        run = runner.run("billing", {})
    with Runner(first, over(new := billing("billing", "cents", log), version="2"), db=db) as runner:
        logger.leads_anywhere = [new.item, new.pay]
        with pytest.raises(Incompatible, match="top of a module"):
            runner.resume(run.output["got"][0])
        assert "not in today's code" in runner.undo(run.id).pending[0].reason and log == []


def clerk_of(user):
    return Agent("clerk", model=ScriptedModel(lambda prompt: prompt[0].text[:20]), instructions=f"For {user}.")


@pytest.mark.parametrize("made_in", ["node", "factory"])
def test_items_never_get_the_agent_that_another_run_made_under_that_name(db, made_in):
    def graph_with(clerk):
        def work(user):
            return [run.output for run in (clerk or clerk_of(user)).map(["One.", "Two."], concurrency=1)]

        return flow(work).compiled

    def factory(config):
        return graph_with(clerk_of(config["configurable"]["thread_id"]))

    async def both():
        async with AsyncRunner(Workflow("w", factory if made_in == "factory" else graph_with(None)), db=db) as runner:
            return await asyncio.gather(*(runner.run("w", {"given": each}, thread=each) for each in ("ann", "bo")))

    assert [got(run) for run in asyncio.run(both())] == [["For ann."] * 2, ["For bo."] * 2]


def test_in_a_new_process_an_item_waits_for_its_own_agent_and_takes_no_other_of_its_name(db):
    ask = tool(lambda: None, name="ask", approval=True)
    general = Agent("clerk", model=ScriptedModel([call("ask"), lambda p: p[0].text[:8]], by_turn=True), tools=[ask])
    w = flow(lambda user: general.replace(instructions=f"For {user}.").map(["Go."])[0].output)
    with Runner(w, db=db) as runner:
        run = runner.run(w, {"given": "ann"})
    with Runner(w, db=db) as runner:
        runner.run(w, {"given": "bo"})
        runner.approve(run.pending[0].id)
        assert got(runner.wait(run.id)) == "For ann."


def test_a_replay_tells_apart_two_maps_over_agents_of_one_name(db):
    w = flow(lambda users: [clerk_of(user).map(["Go."])[0].output for user in users])
    with Runner(w, db=db) as runner:
        assert runner.replay(runner.run(w, {"given": ["ann", "bo"]}).id, allow_nodes=True).ok


@pytest.mark.parametrize("given", ["to the tool", "by name"])
def test_an_undo_never_takes_the_function_that_was_made_for_another_call(db, given):
    refunded = []

    def refund_to(account):
        return lambda args, result: refunded.append(account)

    pay = tool(lambda account: None, name="pay", undo=refund_to("the house"))

    def work(accounts):
        for account in accounts:
            if given == "by name":
                flow(pay, "inner", tools={"pay": {"undo": refund_to(account)}}).invoke({"given": account})
            else:
                tool(pay, undo=refund_to(account))(account)

    with Runner(w := flow(work), db=db) as runner:
        first, second = (runner.run(w, {"given": accounts}) for accounts in (["ann", "al"], ["bo"]))
        assert (runner.undo(first.id).status, refunded) == ("completed", ["al", "ann"])
    with Runner(w, db=db) as runner:
        runner.run(w, {"given": ["cy"]})
        assert (runner.undo(second.id).status, refunded) == ("waiting", ["al", "ann"])


def refund(args: dict, result: str) -> None:
    """Refund."""


def test_an_undo_never_takes_the_options_that_were_given_for_another_user(db):
    def work(user):
        tool(lambda: user, name="pay", undo=tool(refund, approval=user == "ann"))()

    with Runner(w := flow(work), db=db) as runner:
        anns, bos = (runner.run(w, {"given": user}) for user in ("ann", "bo"))
        assert [each.kind for each in runner.undo(anns.id).pending] == ["approval"]
        assert runner.undo(bos.id).status == "completed"


def test_an_undo_never_takes_the_keyword_default_that_was_made_for_another_user(db):
    refunded = []

    def work(user):
        def give_back(args, result, ctx, *, to=user, log=refunded):
            log.append(to)

        tool(lambda: None, name="pay", undo=give_back)()

    with Runner(w := flow(work), db=db) as runner:
        anns, _ = (runner.run(w, {"given": user}) for user in ("ann", "bo"))
        assert (runner.undo(anns.id).status, refunded) == ("completed", ["ann"])


@pytest.mark.parametrize("use", [lambda clerk: clerk.invoke("Go."), lambda clerk: clerk.map(["Go."])])
def test_after_a_restart_a_saga_finds_the_undo_that_its_node_has_made_again(db, use):
    refunded = []

    def work(user):
        pay = tool(lambda: None, name="pay", undo=lambda args, result: refunded.append(user))
        with saga():
            use(Agent("clerk", model=ScriptedModel([call("pay"), "Paid."], by_turn=True), tools=[pay]))
            raise ValueError(interrupt("Is it right?"))

    with Runner(w := flow(work), db=db) as runner:
        run = runner.run(w, {"given": "ann"})
    with Runner(w, db=db) as runner:
        assert (runner.answer(run.pending[0].id, "No.").status, refunded) == ("failed", ["ann"])


def test_after_a_restart_an_item_goes_on_whose_parent_is_an_item_that_a_node_made(db):
    ask, model = tool(lambda: None, name="ask", approval=True), ScriptedModel([call("ask"), "Done."], by_turn=True)

    def inner(_):
        return Agent("clerk", model=model, tools=[ask]).map(["Go."])[0].output

    with Runner(w := flow(lambda _: got(flow(inner, "inner").map([{}])[0])), db=db) as runner:
        run = runner.run(w, {})
    with Runner(w, db=db) as runner:
        assert runner.approve(run.pending[0].id).output == got(runner.wait(run.id)) == "Done."


def test_a_module_that_a_node_is_the_first_to_import_belongs_to_no_run(db, tmp_path, monkeypatch):
    (tmp_path / "late_billing.py").write_text(f"log, unit, is_up = [], 'euros', False\n{BILLING}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "late_billing", raising=False)
    with Runner(w := flow(lambda _: import_module("late_billing").Steps().run(None)), db=db) as runner:
        run = runner.run(w, {})
    (module := sys.modules.pop("late_billing")).is_up = True
    with Runner(w, db=db) as runner:
        assert (runner.resume(run.output["got"][0]).status, module.log) == ("completed", ["item in euros"])


def test_a_cached_read_is_not_given_to_a_run_that_is_configured_otherwise(db):
    def factory(config):
        balance = tool(lambda: config["configurable"]["tenant"], name="balance", effect="read", cache=60)
        return flow(lambda _: balance()).compiled

    with Runner(w := Workflow("w", factory), db=db) as runner:
        assert [got(runner.run(w, {}, configurable={"tenant": each})) for each in "ab"] == ["a", "b"]
