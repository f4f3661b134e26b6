"""`map`, and pinned versions."""

import asyncio
import threading
import time
from datetime import timedelta

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from tests.promises.world import World, is_stopping, spawn, until
from tests.time.support import DAY, State, booking, flow, got, graph_of, over, through_kills, with_kills
from waypost import Agent, Incompatible, InvalidInput, Limits, Runner, Workflow, asleep, receive, sleep, tool
from waypost.graphs.definition import Definition
from waypost.runs.runner import AsyncRunner
from waypost.runs.worker import Worker, work
from waypost.testing import ScriptedModel


def test_results_come_in_order_with_no_more_at_once_than_asked_and_lists_show_the_root_alone(runner):
    inside, most = [], []

    def square(n):
        inside.append(n), most.append(len(inside))
        until(lambda: max(most) > 1), time.sleep(0.05), inside.remove(n)
        return n * n

    run = runner.run(over(flow(square), concurrency=3), {"given": [*range(7), 6]}, user="li")
    assert got(run) == [0, 1, 4, 9, 16, 25, 36, 36] and 1 < max(most) <= 3
    assert run.progress == {"completed": 8} and [each.id for each in runner.runs()] == [run.id]
    assert {(each.root, each.user) for each in runner.runs(root=run.id)} == {(run.id, "li")}
    assert got(runner.run(over(flow(square)), {"given": []})) == []


def test_a_failed_waiting_or_sleeping_item_holds_up_no_other(runner, clock):
    acts = {"fail": lambda: 1 / 0, "ask": lambda: interrupt("Well?"), "nap": lambda: sleep(DAY), "ok": lambda: "ok"}
    run = runner.run(over(flow(lambda name: acts[name]()), concurrency=1), {"given": [*acts, "ok"]})
    assert (run.status, run.progress) == ("waiting", {"failed": 1, "waiting": 1, "sleeping": 1, "completed": 2})
    runner.answer(run.pending[0].id, "yes")
    assert runner.get(run.id).status == "sleeping"
    clock.advance(days=1)
    assert got(runner.get(run.id)) == ["failed", "yes", None, "ok", "ok"]


@pytest.mark.parametrize("is_paused", [False, True])
def test_items_that_wake_together_or_are_resumed_still_take_turns(runner, clock, is_paused):
    inside, most = [], []

    def work(n):
        inside.append(n), most.append(len(inside)), time.sleep(0.03), inside.remove(n)
        return sleep(due) or n

    due = clock.now() + timedelta(days=1)
    run = runner.run(over(flow(work), concurrency=2), {"given": [*range(6)]})
    if is_paused:
        runner.pause(run.id), runner.resume(run.id)
    clock.advance(days=2)
    assert got(runner.get(run.id)) == [*range(6)] and max(most) <= 2


def test_each_item_has_its_own_turns_and_maps_nest(runner):
    reader = Agent("reader", model=ScriptedModel(lambda prompt: prompt[-1].text.upper()))
    inner = flow(lambda words: [run.output for run in reader.map(words)], "inner", limits=Limits(turns=1))
    assert got(runner.run(over(inner), {"given": [["a", "b"], ["c"]]})) == [["A", "B"], ["C"]]


def test_cancel_and_erasure_cover_the_items(runner, world):
    run = runner.run(over(flow(lambda n: receive("go") and world.mail(n))), {"given": ["a", "b"]}, user="li")
    assert runner.cancel(run.id).progress == {"cancelled": 2}
    runner.send("go", True, user="li")
    assert runner.recover() == [] and world.effects == [] and runner.erase_user("li") == 3


def test_the_items_of_a_map_that_lost_a_race_do_not_outlive_their_parent(runner, world, clock):
    item = flow(lambda name: sleep(5 * DAY) or world.mail(name), "item")

    async def work(_):
        racing = [asyncio.ensure_future(each) for each in (item.amap([{"given": "li"}]), asleep(DAY))]
        done, _ = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
        racing[0].cancel()
        return {"got": [each.result() for each in done]}

    run = runner.run(graph_of(work), {})
    clock.advance(days=9)
    assert (got(run := runner.get(run.id)), run.progress, world.effects) == ([None], {"cancelled": 1}, [])


def test_a_place_that_came_free_during_a_pause_goes_to_the_next_item(runner, world):
    go_on = threading.Event()
    slow = tool(lambda name: world.log(f"slow {name}") or go_on.wait(60), name="slow")
    run = runner.start(over(flow(lambda n: slow(n)), concurrency=1), {"given": ["a", "b"]})
    until(lambda: world.lines() and runner.get(run.id).status == "sleeping")
    runner.pause(run.id)
    runner.cancel(runner.runs("running", root=run.id)[0].id)
    go_on.set()
    runner.resume(run.id, wait=False)
    runner.wait(run.id, timeout=20)
    assert world.lines() == ["slow a", "slow b"]


@pytest.mark.parametrize("resumes_early", [False, True])
def test_a_pause_covers_the_items_and_a_resume_finds_even_one_that_was_still_stopping(runner, world, resumes_early):
    go_on = threading.Event()
    slow = tool(lambda name: world.log(f"slow {name}") or go_on.wait(60), name="slow")
    run = runner.start(over(flow(lambda n: [slow(n), world.mail(n)][1]), concurrency=1), {"given": ["a", "b"]})
    until(lambda: world.lines() and runner.get(run.id).status == "sleeping")
    runner.pause(run.id)
    until(is_stopping)
    if not resumes_early:
        go_on.set()
        until(lambda: runner.get(run.id).progress == {"paused": 1, "queued": 1})
        assert runner.recover() == [] and world.effects == []
    runner.resume(run.id, wait=False)
    go_on.set()
    assert got(runner.wait(run.id, timeout=30)) == ["sent", "sent"]


def test_the_roots_money_limit_covers_its_items(db, monkeypatch):
    monkeypatch.setenv("WAYPOST_GATEWAY__PRICES", '{"scripted": {"input": 0, "output": 1000000}}')
    reader = Agent("reader", model=ScriptedModel(lambda prompt: "ok"))
    batch = flow(lambda n: len(reader.map(["x"] * n, concurrency=1)), limits=Limits(cost=0.5))
    with Runner(batch, db=db) as runner:
        run = runner.run("flow", {"given": 2})
        assert (run.status, run.pending[0].about, run.progress["completed"]) == ("waiting", "limit", 1)
        while run.pending:
            run = runner.approve(run.pending[0].id)
        assert got(run) == 2 and run.usage.cost >= 2


@pytest.mark.soak_on_postgres
@pytest.mark.parametrize(
    ("inputs", "concurrency", "words"),
    [("abc", 8, "a list of inputs"), (["a"], 0, "1 or more"), (["a", ""], 8, "Input 1"), (iter(str, 0), 8, "100,000")],
)
def test_a_bad_map_begins_no_item(runner, inputs, concurrency, words):
    reader = Agent("reader", model=ScriptedModel(lambda prompt: "ok"))
    run = runner.run(flow(lambda _: reader.map(inputs, concurrency=concurrency)), {})
    assert words in run.error and run.progress == {}


def bookings(world):
    return over(flow(booking(world)), concurrency=2)


def book_all(runner):
    assert got(runner.run("all-flow", {"given": list("abcd")}, key="once")) == ["ok"] * 4


@with_kills
def test_no_kill_loses_or_doubles_an_item(db, world, commits):
    assert through_kills(bookings, book_all, db, world, commits) > 2
    assert sorted(world.lines()) == [f"book {each}" for each in "abcd"]


def version(name, world):
    return flow(lambda topic: receive(topic) and world.mail(f"{topic} by {name}"), version=name)


def test_a_run_keeps_its_version_and_new_runs_take_the_last_given(db, world):
    with Runner(version("1", world), db=db) as runner:
        old = runner.run("flow", {"given": "a"})
        runner.send("a", True)
    with Runner(version("2", world), db=db) as runner:
        assert runner.recover() == []
        with pytest.raises(Incompatible, match="version 1"):
            runner.resume(old.id)
        with pytest.raises(InvalidInput, match="version"):
            runner.run("flow", {"given": "b"}, version="1")
    with Runner(version("1", world), version("2", world), db=db) as runner:
        assert runner.run("flow", {"given": "b"}).version == "2"
        assert runner.resume(old.id).status == "completed" and world.effects == ["mail a by 1"]


def serve(name, db, folder):
    asyncio.run(work(AsyncRunner(version(name, World(folder)), db=db), asyncio.Event()))


def test_in_a_rolling_deploy_each_run_goes_to_a_worker_with_its_version(db, world):
    runs = {}
    for name in "12":
        with Runner(version(name, world), db=db) as runner:
            runs[name] = runner.run("flow", {"given": f"t{name}"})
    spawn(serve, "2", db, world.folder)
    with Runner(db=db) as runner:
        runner.send("t1", True), runner.send("t2", True)
        until(lambda: runner.get(runs["2"].id).status == "completed")
        assert runner.get(runs["1"].id).status == "queued"
        spawn(serve, "1", db, world.folder)
        until(lambda: runner.get(runs["1"].id).status == "completed")
    assert world.effects == ["mail t2 by 2", "mail t1 by 1"]


@pytest.mark.parametrize("old", ["1", None])
def test_a_runner_with_two_versions_gives_each_item_the_code_of_its_own(db, old):
    def version(name):
        item = flow(lambda _: receive("go") and f"made by {name}", "item")
        return flow(lambda _: got(item.map([{}])[0]), version=name)

    with Runner(version(old), db=db) as runner:
        run = runner.run("flow", {})
        runner.send("go", True)
    with Runner(version(old), new := version("2"), db=db) as runner:
        assert got(runner.wait(run.id, timeout=30)) == f"made by {old}"
        assert runner.run("flow", {}).version == new.pinned_version


async def test_a_worker_drives_no_more_items_than_it_has_places(db):
    inside, most, stop = set(), [], asyncio.Event()
    batch = over(flow(lambda n: [inside.add(n), most.append(len(inside)), time.sleep(0.05), inside.remove(n)]))
    async with AsyncRunner(batch, db=db) as runner:
        serving = asyncio.create_task(Worker(runner, 2).serve(stop))
        await asyncio.sleep(0)
        run = await runner.start(batch, {"given": [*range(6)]})
        assert (await runner.wait(run.id, timeout=60)).status == "completed"
        stop.set()
        await serving
    assert max(most) <= 2


def test_recover_drives_the_items_of_a_run_that_waits_for_a_person(runner, world, clock):
    item = flow(lambda name: sleep(DAY) or world.mail(name))
    graph = StateGraph(State).add_node("ask", lambda _: interrupt("Well?") and {}).add_edge(START, "ask")
    graph.add_node("all", lambda _: item.map([{"given": name} for name in "abc"], concurrency=1) and {})
    run = runner.run(Workflow("both", graph.add_edge(START, "all")), {})
    until(lambda: runner.get(run.id).progress == {"sleeping": 3})
    clock.advance(days=2)
    assert (runner.get(run.id).status, sorted(world.effects)) == ("waiting", ["mail a", "mail b", "mail c"])


@pytest.mark.parametrize("is_undone", [False, True])
def test_an_item_that_is_resumed_after_its_root_has_ended_goes_on_unless_that_is_undone(
    runner, world, clock, is_undone
):
    mended = []
    run = runner.run(over(over(flow(lambda name: sleep(mended[0]) or world.mail(name)))), {"given": [["li"]]})
    mended.append(DAY)
    [middle] = runner.runs(root=run.id)
    item = runner.resume(runner.runs("failed", root=middle.id)[0].id)
    if is_undone:
        runner.undo(run.id)
    clock.advance(days=2)
    assert (runner.get(item.id).status, world.effects) == (
        ("cancelled", []) if is_undone else ("completed", ["mail li"])
    )


def test_resuming_an_item_that_only_its_ended_root_could_make_is_refused(db):
    root = flow(lambda _: flow(lambda _: 1 / 0, "inner").map([{}])[0].id)
    with Runner(root, db=db) as runner:
        item = got(runner.run(root, {}))
    Definition.loaded.pop("inner", None)  # As in a new process.
    with Runner(root, db=db) as runner, pytest.raises(Incompatible, match="top of a module"):
        runner.resume(item)


def test_a_resumed_item_gets_the_place_that_came_free_while_its_parent_was_paused(runner):
    is_down = [True]
    item = flow(lambda given: 1 / 0 if is_down else given, "item")

    def work(_):
        item.map([{"given": 1}, {"given": 2}], concurrency=1)
        sleep(DAY)

    parent = runner.run(flow(work), {})
    first, second = (each.id for each in runner.runs(root=parent.id))
    is_down.clear()
    runner.resume(first, wait=False), runner.resume(second, wait=False)
    runner.pause(parent.id), runner.cancel(first), runner.resume(parent.id)
    runner.recover()
    assert runner.get(second).status == "completed"


def test_the_roots_money_limit_covers_the_items_of_its_items(db, monkeypatch):
    monkeypatch.setenv("WAYPOST_GATEWAY__PRICES", '{"scripted": {"input": 0, "output": 1000000}}')
    reader = Agent("reader", model=ScriptedModel(lambda prompt: "ok"))
    part = flow(lambda _: len(reader.map(["x"] * 2, concurrency=1)), "part")
    batch = flow(lambda _: got(part.map([{}])[0]), limits=Limits(cost=0.5))
    with Runner(batch, db=db) as runner:
        run = runner.run("flow", {})
        assert (run.status, run.pending[0].about) == ("waiting", "limit")
        while run.pending:
            run = runner.approve(run.pending[0].id)
        assert got(run) == 2


def test_a_replay_finds_a_difference_in_an_item(db):
    def batch(factor):
        return over(flow(lambda n: n * (factor if n == 2 else 1)))

    with Runner(same := batch(1), db=db) as runner:
        run = runner.run(same, {"given": [1, 2, 3]})
        assert runner.replay(run.id, allow_nodes=True).ok
    with Runner(batch(100), db=db) as runner:
        (item,) = (each for each in runner.runs(root=run.id) if got(each) == 2)
        assert runner.replay(run.id, allow_nodes=True).difference.what.startswith(f"In item {item.id}: The output")
