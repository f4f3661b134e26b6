"""A second message on a thread whose run is unfinished."""

import asyncio
import threading

import pytest
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage

from tests.foreign.graphs import paying
from waypost import Agent, AlreadyDecided, AsyncRunner, Busy, InvalidInput, Workflow, tool
from waypost.engine import attempt, model_steps
from waypost.testing import ScriptedModel, call

pytestmark = pytest.mark.soak_on_postgres


def reply(prompt):
    if prompt[-1].text == "Pay.":
        return call("pay", to="ann")
    return " ".join(message.text for message in prompt if message.type == "human")


@pytest.fixture(params=["agent", "create_agent"])
def chat(request):
    def build(effect, approval=True):
        pay, model = paying(effect), ScriptedModel(reply)
        if request.param == "agent":
            return Agent("w", model=model, tools=[tool(pay, approval=approval)])
        return Workflow("w", create_agent(model, [pay]), tools={"pay": {"approval": approval}})

    return build


def test_by_default_it_is_refused(runner, chat):
    runner.run(flow := chat(id), "Pay.", thread="t")
    with pytest.raises(Busy):
        runner.run(flow, "Two.", thread="t")
    with pytest.raises(InvalidInput, match="queue"):
        runner.run(flow, "Two.", thread="t", if_busy="enqueue")


def test_queued_messages_wait_for_the_approval_and_go_in_order(runner, chat):
    made = []
    first = runner.run(flow := chat(made.append), "Pay.", thread="t")
    later = [runner.start(flow, text, thread="t", if_busy="queue") for text in ("Two.", "Three.")]
    assert [runner.get(each.id).status for each in later] == ["queued", "queued"]
    runner.approve(first.pending[0].id)
    assert (runner.wait(later[1].id).messages[-1].text, made) == ("Pay. Two. Three.", ["ann"])


def test_a_cancelled_message_leaves_the_queue(runner, chat):
    first = runner.run(flow := chat(id), "Pay.", thread="t")
    second, third = (runner.start(flow, text, thread="t", if_busy="queue") for text in ("Two.", "Three."))
    runner.cancel(second.id)
    assert runner.get(third.id).status == "queued"
    runner.approve(first.pending[0].id)
    assert runner.wait(third.id).messages[-1].text == "Pay. Three."


def test_an_interruption_withdraws_the_approval_and_closes_the_call(runner, chat):
    made = []
    first = runner.run(flow := chat(made.append), "Pay.", thread="t")
    second = runner.run(flow, "Stop.", thread="t", if_busy="interrupt")
    assert (runner.get(first.id).status, second.messages[-1].text) == ("cancelled", "Pay. Stop.")
    assert [each.type for each in second.messages] == ["human", "ai", "tool", "human", "ai"]
    with pytest.raises(AlreadyDecided):
        runner.approve(first.pending[0].id)
    assert made == []


@pytest.mark.parametrize("kind", ["agent", "create_agent"])
async def test_a_message_stays_on_the_thread_though_the_next_interrupts_it_at_once(db, kind, monkeypatch):
    monkeypatch.setattr(attempt, "FLUSH_SECONDS", 600)
    monkeypatch.setattr(model_steps, "SLOW_SECONDS", 600)
    is_thinking = asyncio.Event()

    class Slow(ScriptedModel):
        async def _agenerate(self, messages, *args, **kwargs):
            if messages[-1].text == "One.":
                is_thinking.set()
                await asyncio.Event().wait()
            return await super()._agenerate(messages, *args, **kwargs)

    flow = Agent("chat", model=Slow(reply)) if kind == "agent" else Workflow("chat", create_agent(Slow(reply)))
    async with AsyncRunner(flow, db=db) as runner:
        await runner.start(flow, "One.", thread="t")
        await is_thinking.wait()
        second = await runner.run(flow, "Two.", thread="t", if_busy="interrupt")
    assert second.messages[-1].text == "One. Two."


def test_an_unread_message_that_comes_again_with_the_history_is_read_once(runner, chat):
    flow = chat(id)
    history = [HumanMessage(text, id=text) for text in ("Two.", "Three.", "Four.")]
    runner.run(flow, "Pay.", thread="t")
    runner.start(flow, history[:1], thread="t", if_busy="queue")
    runner.start(flow, history[:2], thread="t", if_busy="queue")
    last = runner.run(flow, history[1:], thread="t", if_busy="interrupt")
    assert last.messages[-1].text == "Pay. Two. Three. Four."


def test_an_unread_message_stays_after_the_history_that_came_with_it(runner, chat):
    flow = chat(id)
    two, three, four = (HumanMessage(text, id=text) for text in ("Two.", "Three.", "Four."))
    runner.run(flow, "Pay.", thread="t")
    runner.start(flow, [two, three], thread="t", if_busy="queue")
    last = runner.run(flow, [two, four], thread="t", if_busy="interrupt")
    assert last.messages[-1].text == "Pay. Two. Three. Four."


def test_an_interruption_does_not_say_that_a_write_under_way_was_not_made(runner, chat):
    has_begun, may_end = threading.Event(), threading.Event()
    flow = chat(lambda to: (has_begun.set(), may_end.wait(30)), approval=False)
    first = threading.Thread(target=runner.run, args=[flow, "Pay."], kwargs={"thread": "t"})
    first.start()
    assert has_begun.wait(30)
    second = runner.start(flow, "Stop.", thread="t", if_busy="interrupt")
    may_end.set()
    told = runner.wait(second.id).messages[2].text
    first.join()
    assert told == "Paid ann." or "may have" in told
