"""Runs of 0.1.0 whose nodes call LangChain tools, which that release did not record.

Their database was made once, by running this file with a checkout of that release first on PYTHONPATH.
"""

import asyncio
import lzma
import multiprocessing
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.types import interrupt

from tests.forks import die, finish, spawn
from tests.frozen.shapes import flow, line_of, noting
from waypost import Runner, Workflow, call_model, saga
from waypost import tool as waypost_tool
from waypost.testing import ScriptedModel, call

FROZEN = Path(__file__).with_name("0.1.0") / "langchain_tools.xz"


def programs(effect, **options):
    @tool
    def pay(order: str) -> str:
        """Pay."""
        effect(order)
        return f"paid {order}"

    @tool
    def confirm(order: str) -> str:
        """Ask, and then pay."""
        return f"{interrupt('Pay?')}: {pay.invoke(order)}"

    def agent(name, tool_name):
        lines = [call(tool_name, order=name), lambda prompt: prompt[-1].text]
        return Workflow(name, create_agent(ScriptedModel(lines, by_turn=True), [pay, confirm]))

    writer = ScriptedModel(lambda _: "Thanks.")
    whole = line_of(noting(lambda _: [pay.invoke("whole"), call_model(writer, "Write.")]))
    return [
        agent("killed", "pay"),
        agent("asking", "confirm"),
        flow(noting(lambda _: [pay.invoke("first"), pay.invoke("second")]), name="second"),
        flow(
            noting(lambda _: interrupt("Go?")), noting(lambda _: [pay.invoke("later"), interrupt("Ok?")]), name="later"
        ),
        Workflow("whole", whole, **options),
    ]


@pytest.fixture
def old(tmp_path):
    (db := tmp_path / "old.db").write_bytes(lzma.decompress(FROZEN.read_bytes()))
    return db


@pytest.fixture
def paid():
    return []


@pytest.fixture
def runner(old, paid):
    with Runner(*programs(paid.append), db=old) as opened:
        yield opened


def run_of(runner, name):
    return runner.runs(workflow=name)[0]


def test_a_call_that_was_cut_off_is_not_made_again_unasked(runner, paid):
    (request,) = runner.resume(run_of(runner, "killed").id).pending
    assert (request.kind, request.about, request.args) == ("stuck", "unrecorded", {"order": "killed"})
    assert runner.answer(request.id, "It went through.").result()["messages"][-1].text == "It went through."
    assert paid == []


def test_a_call_that_a_person_allows_is_made_once_though_its_node_runs_again(runner, paid):
    run = runner.approve(runner.resume(run_of(runner, "second").id).pending[0].id)
    assert [each.args for each in run.pending] == [{"order": "second"}]
    assert runner.answer(run.pending[0].id, "by hand").result()["notes"] == [["paid first", "by hand"]]
    assert paid == ["first"]


def test_the_steps_inside_an_allowed_call_are_not_taken_for_the_next_calls(old, paid):
    charge = waypost_tool(lambda: paid.append("charge"), name="charge", description="Charge.", repeatable=True)
    pay = tool("pay", description="Pay.")(lambda order: charge.invoke({}))

    with Runner(flow(noting(lambda _: [pay.invoke("first"), pay.invoke("second")]), name="second"), db=old) as runner:
        run = runner.resume(run_of(runner, "second").id)
        for _ in ("first", "second"):
            run = runner.approve(run.pending[0].id)
    assert (run.status, paid) == ("completed", ["charge", "charge"])


def approve_and_die(db, request_id):
    Runner(*programs(lambda _: die()), db=db).approve(request_id)


def test_an_approval_does_not_outlast_a_kill_in_the_call(old, runner, paid):
    request = runner.resume(run_of(runner, "killed").id).pending[0]
    assert finish(spawn(approve_and_die, old, request.id)) == -signal.SIGKILL
    assert [each.about for each in runner.resume(request.run_id).pending] == ["unrecorded"]
    assert paid == []


def test_a_rejected_call_fails_the_run(runner, paid):
    run = runner.reject(runner.resume(run_of(runner, "killed").id).pending[0].id, by="li")
    assert (run.status, run.error, paid) == ("failed", "li did not allow the call to pay.", [])


def test_a_tool_that_waited_for_an_answer_goes_on_with_it(runner, paid):
    run = runner.answer(run_of(runner, "asking").pending[0].id, "yes")
    assert (run.result()["messages"][-1].text, paid) == ("yes: paid asking", ["asking"])


def test_a_tool_that_waited_for_an_answer_goes_on_with_it_though_it_now_has_an_undo(old, paid):
    asking = next(each for each in programs(paid.append) if each.name == "asking")
    with Runner(Workflow("asking", asking.compiled, tools={"confirm": {"undo": print}}), db=old) as runner:
        assert (runner.answer(run_of(runner, "asking").pending[0].id, "yes").status, paid) == ("completed", ["asking"])


@pytest.mark.parametrize("options", [{}, {"undo": print}], ids=["with no undo", "with one"])
def test_an_undo_tells_a_person_of_a_write_in_a_node_that_was_left_waiting(old, paid, options):
    pay = tool("pay", description="Pay.")(lambda order: paid.append(order))
    graph = line_of(noting(lambda _: [pay.invoke("new"), interrupt("Go?")]), noting(lambda _: None))
    with Runner(Workflow("later", graph, tools={"pay": options}), db=old) as runner:
        run = runner.answer(run_of(runner, "later").pending[0].id, "go")
        (request,) = runner.undo(run.id).pending
        assert (request.about, request.tool, request.args, paid) == ("undo", "pay", {"order": "new"}, ["new"])
        assert len(runner.approve(request.id).output["left"]) == 1


def test_a_saga_in_a_node_that_was_left_waiting_undoes_the_writes_inside_such_a_tool(old, paid):
    charge = waypost_tool(lambda: paid.append("charge"), name="charge", undo=lambda args, _: paid.append("refund"))
    pay = tool("pay", description="Pay.")(lambda order: charge.invoke({}))

    def node(_):
        interrupt("Go?")
        with suppress(ValueError), saga():
            raise ValueError(pay.invoke("new"))

    with Runner(flow(noting(node), noting(lambda _: None), name="later"), db=old) as runner:
        (request,) = runner.answer(run_of(runner, "later").pending[0].id, "go").pending
        assert (request.tool, runner.approve(request.id).status, paid) == ("pay", "completed", ["charge", "refund"])


def answer_and_die(db, request_id):
    Runner(*programs(lambda _: die()), db=db).answer(request_id, "yes")


def test_a_node_that_was_left_waiting_asks_once_it_has_been_cut_off(old, runner, paid):
    request = run_of(runner, "asking").pending[0]
    assert finish(spawn(answer_and_die, old, request.id)) == -signal.SIGKILL
    (request,) = runner.resume(request.run_id).pending
    assert (request.about, request.args) == ("unrecorded", {"order": "asking"})
    assert runner.answer(request.id, "It went through.").result()["messages"][-1].text == "It went through."
    assert paid == []


def test_a_node_that_was_left_waiting_makes_no_call_after_it_caught_a_pause(old, paid):
    pay = tool("pay", description="Pay.")(lambda order: paid.append(order))

    def careless(_):
        interrupt("Go?")
        with suppress(Exception):
            interrupt("Really?")
        pay.invoke("later")

    with Runner(flow(noting(careless), noting(lambda _: None), name="later"), db=old) as runner:
        run = runner.answer(run_of(runner, "later").pending[0].id, "go")
        assert (run.status, paid) == ("waiting", [])
        assert (runner.answer(run.pending[0].id, "yes").status, paid) == ("completed", ["later"])


@pytest.mark.parametrize("has_undo", [False, True])
def test_a_node_that_was_left_waiting_makes_a_new_call_once(old, paid, has_undo):
    pay = tool("pay", description="Pay.")(lambda order: paid.append(order))
    graph = line_of(noting(lambda _: [interrupt("Go?"), pay.invoke("new"), interrupt("Ok?")]), noting(lambda _: None))
    options = {"pay": {"undo": lambda args, _: paid.remove(args["order"])}} if has_undo else {}
    with Runner(Workflow("later", graph, tools=options), db=old) as runner:
        run = run_of(runner, "later")
        for answer in ("go", "ok"):
            run = runner.answer(run.pending[0].id, answer)
        assert (run.status, paid) == ("completed", ["new"])
        if has_undo:
            assert (runner.undo(run.id).status, paid) == ("completed", [])


def test_an_allowed_call_to_a_tool_with_an_undo_can_be_undone(old, paid):
    pay = tool("pay", description="Pay.")(lambda order: paid.append(order))
    graph = line_of(noting(lambda _: [pay.invoke("first"), pay.invoke("second")]))
    options = {"pay": {"undo": lambda args, _: paid.remove(args["order"])}}
    with Runner(Workflow("second", graph, tools=options), db=old) as runner:
        run = runner.resume(run_of(runner, "second").id)
        for order in ("first", "second"):
            assert [each.args for each in run.pending] == [{"order": order}]
            run = runner.approve(run.pending[0].id)
        assert (run.status, paid) == ("completed", ["first", "second"])
        assert (runner.undo(run.id).status, paid) == ("completed", [])


def test_an_allowed_call_ends_before_the_run_waits_about_the_one_beside_it(old, paid):
    asked = []

    @tool
    async def pay(order: str) -> str:
        """Pay."""
        if order == "first":
            await asyncio.wait(asked[-1:])
            await asyncio.sleep(0.2)  # Time for a run that does not wait for this call to end without it.
        paid.append(order)
        return "paid"

    async def both(_):
        asked.extend(asyncio.ensure_future(pay.ainvoke(order)) for order in ("first", "second"))
        return {"notes": await asyncio.gather(*asked[-2:])}

    with Runner(flow(both, name="second"), db=old) as runner:
        run = runner.resume(run_of(runner, "second").id)
        for order in ("first", "second"):
            run = runner.approve(next(each.id for each in run.pending if each.args == {"order": order}))
        assert (run.status, paid) == ("completed", ["first", "second"])


def test_nodes_that_begin_after_the_upgrade_are_on_the_record(runner, paid):
    run = run_of(runner, "later")
    for answer in ("go", "ok"):
        run = runner.answer(run.pending[0].id, answer)
    assert run.result()["notes"] == ["go", ["paid later", "ok"]]
    assert runner.replay(run.id, allow_nodes=True).ok
    assert paid == ["later"]


def test_a_replay_stops_before_the_call_and_a_fork_asks(runner, paid):
    run = run_of(runner, "whole")
    assert "recorded no call to pay" in runner.replay(run.id, allow_nodes=True).difference.what
    fork = runner.fork(run.id, at=0, allow_nodes=True)
    assert paid == []
    assert runner.approve(fork.pending[0].id).result()["notes"] == [["paid whole", "Thanks."]]
    assert paid == ["whole"]


def test_a_replay_makes_a_read_again(old, paid):
    with Runner(*programs(paid.append, tools={"pay": {"effect": "read"}}), db=old) as runner:
        assert runner.replay(run_of(runner, "whole").id, allow_nodes=True).ok
    assert paid == ["whole"]


def freeze():
    def leave(db):
        with Runner(*programs(lambda order: order in ("killed", "second") and die()), db=db) as runner:
            for name in ("asking", "later", "whole", "killed", "second"):
                if not runner.runs(workflow=name):
                    runner.run(name, "Go.", user=name)

    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "old.db")
        for _ in ("killed", "second"):
            (child := multiprocessing.get_context("fork").Process(target=leave, args=[db])).start()
            assert finish(child) == -signal.SIGKILL
        leave(db)  # It starts nothing, and folds the log into the file.
        FROZEN.write_bytes(lzma.compress(db.read_bytes()))


if __name__ == "__main__":
    freeze()
