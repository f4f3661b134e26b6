"""P2: a write never runs twice unless someone says so, and an unknown outcome is called that."""

import asyncio
import threading
from decimal import Decimal

import pytest
from langchain_core.tools import ToolException

from tests.promises.world import assert_valid, until
from waypost import Agent, AlreadyDecided, InvalidInput, Runner, ToolContext, ToolError, Verdict, tool
from waypost.testing import ScriptedModel, call

PAY = call("pay", amount=5)


def breaking(world, times=99, **options):
    @tool(**options)
    def pay(amount: float, ctx: ToolContext):
        world.log(f"charge {ctx.idempotency_key}")
        if len(world.effects) <= times:
            raise ConnectionError("reset by peer")
        return "paid"

    return world.agent(PAY, "done", tools=[pay])


def test_a_write_that_raises_has_an_unknown_outcome_that_only_resolve_settles(runner, world):
    run = runner.run(breaking(world), "Go.")
    [request] = run.pending
    assert request.kind == "unknown_outcome" and "reset by peer" in request.reason
    for refused in (
        runner.approve,
        runner.reject,
        lambda id: runner.answer(id, "yes"),
        lambda id: runner.resolve(id, "ok"),
    ):
        with pytest.raises(InvalidInput, match="resolve"):
            refused(request.id)
    assert runner.resume(run.id).pending == [request]
    run = runner.resolve(request.id, "happened", result={"receipt": 7})
    assert '{"receipt":7}' in run.messages[-2].text
    assert len(world.effects) == 1


def test_a_retry_is_one_more_attempt_and_no_more(runner, world):
    first = runner.run(breaking(world, times=2), "Go.").pending[0]
    second = runner.resolve(first.id, "retry").pending[0]
    with pytest.raises(AlreadyDecided):
        runner.resolve(first.id, "retry")
    assert len(world.effects) == 2 and second.id != first.id
    assert runner.resolve(second.id, "retry").output == "done"


def test_after_abandon_the_model_is_told_and_a_repeat_on_the_thread_needs_approval(runner, world):
    agent = breaking(world)
    agent = agent.replace(model=world.model("clerk", PAY, "done", PAY, "done"))
    run = runner.resolve(runner.run(agent, "Go.", thread="t").pending[0].id, "abandon")
    assert "may have happened" in run.messages[-2].text
    [request] = runner.run(agent, "Again.", thread="t").pending
    assert request.kind == "approval" and "unknown outcome" in request.reason
    assert len(world.effects) == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_a_write_that_lands_late_settles_its_own_request(runner, world, is_async):
    go = threading.Event()

    def pay(amount: float):
        go.wait(60)
        world.log("charge late")
        return "paid late"

    async def apay(amount: float):
        return await asyncio.to_thread(pay, amount)

    slow = tool(apay if is_async else pay, name="pay", timeout=0.05, verify=lambda args, ctx: False)
    run = runner.run(world.agent(PAY, "done", tools=[slow]), "Go.")
    assert "may still be running" in run.pending[0].reason
    go.set()
    until(lambda: runner.get(run.id).status == "completed")
    assert runner.get(run.id).messages[-2].text == "paid late"
    assert (world.effects, runner.pending()) == (["charge late"], [])


def test_a_late_result_is_stored_after_its_runner_closed(db, world):
    go = threading.Event()

    @tool(timeout=0.05)
    def pay(amount: float):
        go.wait(60)
        return "paid late"

    agent = world.agent(PAY, "done", tools=[pay])
    with Runner(db=db) as runner:
        run = runner.run(agent, "Go.")
    go.set()
    with Runner(agent, db=db) as runner:
        until(lambda: not runner.pending())
        assert runner.wait(run.id).messages[-2].text == "paid late"


def test_an_idempotent_call_is_tried_again_with_its_key_then_counts_as_a_write(runner, world):
    assert runner.run(breaking(world, times=2, effect="idempotent"), "Go.").output == "done"
    assert len(world.effects) == 3 and len(set(world.effects)) == 1
    run = runner.run(breaking(world, effect="idempotent"), "Go.")
    assert run.pending[0].kind == "unknown_outcome"
    assert len(world.effects) == 6 and len(set(world.effects)) == 2


@pytest.mark.parametrize(
    ("found", "attempts", "status"),
    [(Verdict.happened("r"), 1, "completed"), (True, 1, "completed"), (False, 2, "completed"), (None, 1, "waiting"),
     ("not found", 1, "waiting"), ([], 1, "waiting"), (OSError("down"), 1, "waiting")],
)  # fmt: skip
def test_what_verify_finds_decides(runner, world, found, attempts, status):
    def verify(args, ctx):
        assert args == {"amount": 5} and f"charge {ctx.idempotency_key}" in world.effects
        if isinstance(found, Exception):
            raise found
        return found

    run = runner.run(breaking(world, times=1, verify=verify), "Go.")
    assert (run.status, len(world.effects)) == (status, attempts)


def test_a_write_that_never_happens_is_tried_a_bounded_number_of_times(runner, world):
    run = runner.run(breaking(world, verify=lambda args, ctx: False), "Go.")
    assert len(world.effects) == 3 and run.messages[-2].status == "error"


@pytest.mark.parametrize("error", [ToolError, ToolException])
def test_a_refusal_goes_to_the_model_and_skips_later_writes(runner, world, error):
    def pay(amount: float):
        raise error("余额不足")

    run = runner.run(world.agent([PAY, call("mail", to="x")], "sorry", tools=[pay, world.mail]), "Go.")
    assert (run.output, world.effects) == ("sorry", [])
    assert (run.messages[2].text, run.messages[2].status) == ("Error: 余额不足", "error")


def test_a_refusal_after_a_persons_retry_settles_an_idempotent_call(runner, world):
    errors = [TimeoutError(), ToolError("declined"), ToolError("declined")]

    @tool(effect="idempotent", retries=1)
    def pay(amount: float):
        raise errors.pop(0)

    (request,) = runner.run(world.agent(PAY, "sorry", tools=[pay]), "Go.").pending
    run = runner.resolve(request.id, "retry")
    assert (run.output, run.messages[2].text, errors) == ("sorry", "Error: declined", [])


@pytest.mark.parametrize("same_turn", [False, True])
def test_a_write_that_already_succeeded_needs_approval_to_run_again(runner, world, same_turn):
    mail = call("mail", to="x")
    run = runner.run(world.agent(*([[mail, mail]] if same_turn else [mail, mail]), "done"), "Go.")
    assert world.effects == ["mail x"]
    assert "already succeeded" in run.pending[0].reason and "repeatable=True" in run.pending[0].reason
    runner.approve(run.pending[0].id)
    assert world.effects == ["mail x"] * 2


def test_a_repeatable_write_and_a_new_run_need_no_approval(runner, world):
    mail = call("mail", to="x")
    assert (
        runner.run(world.agent(mail, mail, "done", tools=[tool(world.mail, repeatable=True)]), "Go.").output == "done"
    )
    agent = world.agent(mail, "done", mail, "again")
    assert [runner.run(agent, "Go.", thread="t").output for _ in range(2)] == ["done", "again"]


def test_a_repeat_is_known_by_what_a_person_edited_it_to(runner, world):
    large = tool(world.refund, approval=lambda args: args["amount"] > 50)
    agent = world.agent(call("refund", order="1"), call("refund", order="1", amount=10), "done", tools=[large])
    run = runner.approve(runner.run(agent, "Go.").pending[0].id, args={"order": "1", "amount": 10})
    assert (run.status, world.effects) == ("waiting", ["refund 1 10"])


def test_cancel_during_a_write_leaves_a_thread_that_works(runner, world):
    began, go = threading.Event(), threading.Event()

    def pay(amount: float):
        began.set()
        go.wait(60)
        return "paid"

    agent = world.agent(
        [call("look", order="1"), PAY, call("mail", to="x")], "next", tools=[world.look, pay, world.mail]
    )
    run = runner.start(agent, "Go.", thread="t")
    assert began.wait(60)
    assert runner.cancel(run.id).status == "cancelled"
    after = runner.run(agent, "Hello?", thread="t")
    assert_valid(after.messages)
    looked, paid, mailed = (message.text for message in after.messages if message.type == "tool")
    assert ("total" in looked, "may have run" in paid, "not run" in mailed) == (True, True, True)
    go.set()
    until(lambda: runner.tool_calls(run.id)[1].state == "done")
    assert (runner.get(run.id).status, world.effects) == ("cancelled", [])


def test_prune_keeps_unsettled_writes_and_live_threads(runner, world):
    plain = world.agent("one", "two", name="plain")
    old = runner.run(plain, "Old.")
    unsettled = runner.cancel(runner.run(breaking(world), "Go.").id)
    live = world.agent("one", call("refund", order="1"), "two", name="live")
    runner.run(live, "First.", thread="t")
    waiting = runner.run(live, "Second.", thread="t")
    assert runner.prune(older_than=3600) == 0
    assert runner.prune(older_than=0) == 1
    assert old.id not in (left := {run.id for run in runner.runs()}) and unsettled.id in left
    assert runner.approve(waiting.pending[0].id).messages[0].text == "First."


def test_a_refused_retry_says_nothing_of_the_attempt_before_it(runner, world):
    @tool(effect="idempotent")
    def pay(amount: float):
        if world.effects:
            raise ToolError("too many requests")
        world.log("charge x")
        raise ConnectionError

    assert runner.run(world.agent(PAY, "done", tools=[pay]), "Go.").pending[0].kind == "unknown_outcome"


def test_an_attempt_does_not_see_what_the_last_one_did_to_its_arguments(runner, world):
    seen = []

    @tool(effect="idempotent", schema={"properties": {"to": {"type": "array"}}})
    def send(**args):
        seen.append(args["to"].pop())
        raise ConnectionError

    run = runner.run(world.agent(call("send", to=["a", "b"]), "done", tools=[send]), "Go.")
    assert (seen, run.pending[0].args) == (["b"] * 3, {"to": ["a", "b"]})


def test_a_repeat_is_known_however_its_amount_is_written(runner, world):
    def pay(amount: Decimal):
        world.log("charge x")

    run = runner.run(world.agent(call("pay", amount=10.5), call("pay", amount="10.50"), "done", tools=[pay]), "Go.")
    assert (run.status, world.effects) == ("waiting", ["charge x"])


@pytest.mark.parametrize(
    ("effect", "roles", "effects"), [("read", [], 0), ("idempotent", [], 0), ("write", ["staff"], 0), ("write", [], 1)]
)
def test_a_write_inside_a_tool_runs_only_where_that_tools_own_row_covers_it(runner, world, effect, roles, effects):
    inner = tool(world.mail, roles=roles)

    @tool(effect=effect)
    def outer() -> None:
        inner("x")
        raise ConnectionError("The line dropped.")

    runner.run(world.agent(call("outer"), "done", tools=[outer]), "Go.")
    assert len(world.effects) == effects


def test_a_result_that_only_looks_like_media_is_stored_as_data(runner):
    row = {"type": "image", "base64": "aGk=", "mime_type": 5}
    upload = tool(lambda: row, name="upload")
    run = runner.run(Agent("a", model=ScriptedModel([call("upload"), "Done."]), tools=[upload]), "Go.")
    assert run.status == "completed" and runner.tool_calls(run.id)[0].result == row
