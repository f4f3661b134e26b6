"""`saga()` and `runner.undo`."""

import asyncio
import threading
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import partial

import pytest
from langchain_core.tools import tool as langchain_tool
from langgraph.types import interrupt

from tests.promises.world import once, until
from tests.time.support import DAY, booking, flow, got, graph_of, through_kills, with_kills
from waypost import Agent, Approval, Forbidden, InvalidInput, Runner, Team, call_model, saga, sleep, tool
from waypost.storage import reversals
from waypost.testing import ScriptedModel, call


def trip(world):
    book = booking(world)

    def work(_):
        book("visa")
        with suppress(ValueError), saga():
            book("flight"), book("hotel"), book("car")
            raise ValueError("no guide")
        return book("train")

    return flow(work)


TRIP = [
    "book visa",
    "book flight",
    "book hotel",
    "book car",
    "unbook car",
    "unbook hotel",
    "unbook flight",
    "book train",
]


def test_an_error_undoes_its_block_newest_first_and_a_later_undo_does_the_rest(runner, world):
    run = runner.run(trip(world), {})
    assert world.lines() == TRIP
    assert [each.action for each in runner.undo_plan(run.id)] == ["undo", "none", "none", "none", "undo"]
    undo = runner.undo(run.id, by="maria")
    assert runner.undo(run.id).id == undo.id and (undo.undoes, undo.output["left"]) == (run.id, [])
    assert world.lines() == [*TRIP, "unbook train", "unbook visa"]
    with pytest.raises(InvalidInput, match="by itself"):
        runner.undo(undo.id)


def travel_and_undo(runner):
    run = runner.run("flow", {}, key="once")
    run.result()
    runner.undo(run.id).result()


@with_kills
def test_no_kill_makes_an_undo_run_twice_or_out_of_order(db, world, commits):
    assert through_kills(trip, travel_and_undo, db, world, commits) > 2
    assert world.lines() == [*TRIP, "unbook train", "unbook visa"]


def test_a_pause_or_a_sleep_is_no_error(runner, world, clock):
    book = booking(world)

    def work(_):
        with saga():
            book("flight")
            sleep(DAY)
            book("hotel")
            if interrupt("Go?") != "yes":
                raise ValueError("called off")

    run = runner.run(flow(work), {})
    clock.advance(days=1)
    assert world.lines() == ["book flight", "book hotel"]
    run = runner.answer(runner.pending()[0].id, "no")
    assert "called off" in run.error and world.lines()[2:] == ["unbook hotel", "unbook flight"]


def test_a_block_that_was_undone_begins_afresh_when_its_run_is_resumed(runner, world):
    book, is_down = (
        tool(lambda what: world.log(f"book {what}"), name="book", undo=lambda a, r: world.log("unbook")),
        [1],
    )

    def work(_):
        with saga():
            book("flight")
            if is_down:
                raise ConnectionError("down")

    run = runner.run(flow(work), {})
    is_down.clear()
    assert runner.resume(run.id).status == "completed"
    assert world.lines() == ["book flight", "unbook", "book flight"]
    runner.undo(run.id)
    assert world.lines("unbook") == ["unbook"] * 2


def test_blocks_side_by_side_and_inside_each_other_undo_only_their_own(runner, world):
    book = booking(world)

    async def leg(name, fails):
        async with saga():
            await book.ainvoke({"what": name})
            if fails:
                raise ValueError(name)

    async def work(state):
        async with saga():
            await asyncio.gather(leg("a", False), leg("b", True), return_exceptions=True)
            assert world.lines("unbook") == ["unbook b"]
            raise KeyError("outer")

    assert "outer" in runner.run(graph_of(work), {}).error
    assert world.lines("unbook") == ["unbook b", "unbook a"]


def test_what_cannot_be_undone_goes_to_a_person_in_its_turn_and_is_not_claimed(runner, world):
    def refuse(args, result, ctx):
        world.log(f"refuse {args} {result} {ctx.user}")
        raise ConnectionError("the bank is away")

    @tool(undo=refuse)
    def pay(amount: int, currency: str = "EUR") -> str:
        return "receipt-1"

    book = booking(world)
    run = runner.run(flow(lambda _: [book("room"), pay(5), world.mail("li")]), {}, user="li")
    assert [(each.call.tool, each.action) for each in runner.undo_plan(run.id)] == [
        ("mail", "ask"), ("pay", "undo"), ("book", "undo"),
    ]  # fmt: skip
    (request,) = runner.undo(run.id).pending
    assert "mail was not undone. It has no undo." in request.reason
    (request,) = runner.approve(request.id).pending
    assert request.kind == "unknown_outcome" and world.lines("unbook") == []
    undo = runner.resolve(request.id, "abandon")
    assert world.lines("refuse") == ["refuse {'amount': 5, 'currency': 'EUR'} receipt-1 li"]
    assert {name: [each["tool"] for each in calls] for name, calls in undo.result().items()} == {
        "undone": ["book"], "left": ["mail", "pay"],
    }  # fmt: skip


@pytest.mark.parametrize(("undo", "kind"), [(None, "stuck"), (lambda args, result: 1 / 0, "unknown_outcome")])
def test_trouble_with_an_undo_goes_to_the_groups_that_approved_the_write(runner, undo, kind):
    pay = tool(lambda amount: "ok", name="pay", undo=undo, approval=Approval(by=["user", "finance"]))
    run = runner.run(flow(pay), {"given": "5"}, user="ann")
    runner.approve(run.pending[0].id, by="ann"), runner.approve(run.pending[0].id, by="li", groups="finance")
    (request,) = runner.undo(run.id).pending
    assert (request.kind, request.open_seats) == (kind, ["finance"])
    go_on = runner.approve if kind == "stuck" else partial(runner.resolve, outcome="abandon")
    with pytest.raises(Forbidden):
        go_on(request.id, by="helen", groups="hr")
    assert go_on(request.id, by="li", groups="finance").status == "completed"


def test_an_undo_that_is_a_gated_tool_waits_for_its_approval(runner, world):
    @tool(approval=True)
    def take_back(args: dict, result: str) -> None:
        world.log("taken back")

    run = runner.run(flow(tool(lambda what: "ok", name="give", undo=take_back)), {"given": "x"})
    (request,) = runner.undo(run.id).pending
    assert (request.tool, world.lines()) == ("take_back", [])
    assert runner.approve(request.id).output["left"] == [] and world.lines() == ["taken back"]


def test_undoing_a_run_in_the_middle_of_a_write_cancels_it_and_undoes_that_write_too(runner, world):
    go_on = threading.Event()

    @tool(undo=lambda args, result: world.log(f"unpay {result}"))
    def pay(n: int) -> int:
        world.log(f"pay {n}")
        go_on.wait(60)
        return n

    run = runner.start(flow(lambda _: [pay(1), pay(2)]), {})
    until(world.lines)
    once(lambda: runner.get(run.id).status == "cancelled", go_on.set)
    assert runner.undo(run.id).output["left"] == []
    assert runner.get(run.id).status == "cancelled" and world.lines() == ["pay 1", "unpay 1"]


def test_the_writes_of_workers_are_undone_by_a_runner_that_never_saw_them(db, world):
    def team():
        script = ScriptedModel([call("book", what="room"), "Booked."], by_turn=True)
        clerk = Agent("clerk", description="Books.", model=script, tools=[booking(world)])
        return Team("desk", model=ScriptedModel([call("clerk", task="Book."), "Done."], by_turn=True), workers=[clerk])

    with Runner(team(), db=db) as first:
        run = first.run("desk", "Book a room.")
    with Runner(team(), db=db) as second:
        second.undo(run.id).result()
    assert world.lines() == ["book room", "unbook room"]


def test_an_error_after_a_map_undoes_its_items_writes_and_lists_them_only_a_few_times(runner, world, monkeypatch):
    item, plans, plan = flow(booking(world), "item"), [], reversals.plan
    monkeypatch.setattr(reversals, "plan", lambda *args: plans.append(1) or plan(*args))

    def work(_):
        with suppress(ValueError), saga():
            item.map([{"given": str(n)} for n in range(6)], concurrency=1)
            raise ValueError
        return "over"

    assert got(runner.run(flow(work), {})) == "over"
    assert world.lines("unbook") == [f"unbook {n}" for n in reversed(range(6))] and len(plans) <= 3


def test_a_fork_never_undoes_again_what_it_only_copied(runner, world):
    book, model = booking(world), ScriptedModel(lambda prompt: "Sorry.")

    def work(_):
        with suppress(ValueError), saga():
            book("flight")
            raise ValueError
        return [book("train"), call_model(model, "Apologise.")]

    run = runner.run(flow(work), {})
    fork = runner.fork(run.id, at=1, allow_nodes=True)
    assert fork.status == "completed" and [each.action for each in runner.undo_plan(fork.id)] == ["ask", "none"]
    assert runner.tool_calls(fork.id)[0].state == "undone" and runner.replay(fork.id, allow_nodes=True).ok
    runner.undo(run.id).result(), runner.undo(fork.id).result()
    assert world.lines() == ["book flight", "unbook flight", "book train", "unbook train"]


def test_a_fork_in_the_middle_of_a_block_that_was_undone_replays(runner, world):
    book, model = booking(world), ScriptedModel(lambda prompt: "Sorry.")

    def work(_):
        with suppress(ValueError), saga():
            book("flight"), call_model(model, "One."), call_model(model, "Two.")
            raise ValueError

    fork = runner.fork(runner.run(flow(work), {}).id, at=1, allow_nodes=True)
    assert fork.status == "completed" and runner.replay(fork.id, allow_nodes=True).ok
    assert world.lines() == ["book flight", "unbook flight"]


def test_a_fork_lists_the_writes_of_the_items_that_it_kept(runner, world):
    item, model = flow(booking(world), "item"), ScriptedModel(["Done."])
    run = runner.run(flow(lambda _: item.map([{"given": "hotel"}]) and call_model(model, "Well?")), {})
    fork = runner.fork(run.id, 1, allow_nodes=True)
    assert [(each.call.tool, each.action) for each in runner.undo_plan(fork.id)] == [("book", "ask")]
    runner.undo(run.id)
    assert [each.action for each in runner.undo_plan(fork.id)] == ["none"]
    assert runner.undo(fork.id).status == "completed" and world.lines().count("unbook hotel") == 1


def test_a_failed_item_of_an_undone_block_cannot_go_on(runner, world):
    book, is_down = booking(world), [True]

    def reserve(what):
        book(what)
        if is_down:
            raise ValueError("It is down.")
        book(f"taxi to {what}")

    item = flow(reserve, "reserve")

    def work(_):
        [outside] = item.map([{"given": "museum"}])
        with suppress(ValueError), saga():
            [inside] = item.map([{"given": "hotel"}])
            raise ValueError(inside.error)
        return [outside.id, inside.id]

    outside, inside = got(runner.run(flow(work), {}))
    is_down.clear()
    with pytest.raises(InvalidInput, match="cancelled"):
        runner.resume(inside)
    runner.resume(outside).result()
    assert world.lines() == ["book museum", "book hotel", "unbook hotel", "book taxi to museum"]


def test_a_rejection_ends_an_undo_and_a_resume_asks_again(runner, world):
    async def give_back(args, result):
        world.log(f"returned {args['what']}")

    borrow = tool(lambda what: "ok", name="borrow", undo=give_back)
    run = runner.run(flow(lambda _: [borrow("book"), world.mail("li")]), {})
    undo = runner.reject(runner.undo(run.id).pending[0].id, by="maria")
    assert undo.status == "failed" and "maria ended the undo" in undo.error and world.lines("returned") == []
    (request,) = runner.resume(undo.id).pending
    assert runner.approve(request.id).status == "completed" and world.lines("returned") == ["returned book"]


def test_a_write_in_doubt_is_undone_once_a_person_says_that_it_happened(runner, world):
    pay = tool(lambda amount: 1 / 0, name="pay", undo=lambda args, result: world.log(f"refunded {result}"))
    run = runner.run(flow(pay), {"given": 5})
    (asked,) = runner.undo(run.id).pending
    assert "Nobody knows whether it happened" in asked.reason and "Resolve that first" in asked.reason
    assert "by hand" not in asked.reason, "It would then be reversed twice."
    runner.resolve(run.pending[0].id, "happened", result="receipt-1")
    assert runner.approve(asked.id).output["left"] == [] and world.lines() == ["refunded receipt-1"]


def test_an_undo_that_does_not_take_the_result_goes_to_a_person(runner, world):
    @tool
    def take_back(args: dict, result: int) -> None:
        world.log("taken back")

    run = runner.run(flow(tool(lambda what: "ok", name="give", undo=take_back)), {"given": "x"})
    (request,) = runner.undo(run.id).pending
    assert "does not take its arguments and result" in request.reason
    assert len(runner.approve(request.id).output["left"]) == 1 and world.lines() == []


def test_an_undo_whose_own_outcome_is_unknown_is_not_made_again_unasked(runner, world):
    def work(_):
        with saga():
            pay(5)
            raise ValueError("no stock")

    pay = tool(lambda amount: "ok", name="pay", undo=lambda args, result: world.log("refunded") or 1 / 0)
    run = runner.run(flow(work), {})
    (request,) = runner.undo(run.id).pending
    assert "whether an earlier undo of it happened" in request.reason and world.lines() == ["refunded"]


@pytest.mark.parametrize("make_tool", [langchain_tool, tool])
def test_an_undo_given_by_name_gets_validated_arguments_in_a_process_that_made_no_call(db, make_tool):
    undone = []

    @make_tool
    def ship(day: date, fee: Decimal = Decimal("1.50")) -> str:
        """Ship."""
        return "shipped"

    def unship(args, result):
        undone.append(args)

    def shipping():
        return flow(lambda _: ship.invoke({"day": "2030-01-31"}), tools={"ship": {"undo": unship}})

    with Runner(shipping(), db=db) as first:
        run = first.run("flow", {})
    with Runner(shipping(), db=db) as second:
        assert second.undo(run.id).status == "completed"
    assert undone == [{"day": date(2030, 1, 31), "fee": Decimal("1.50")}]
