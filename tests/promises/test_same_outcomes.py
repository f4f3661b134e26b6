"""A node that runs again gets what its model gave it before: the reply, the error, or the part that it read."""

import asyncio
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import count, islice
from types import SimpleNamespace

import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel, ValidationError

from tests.promises.graphs import State, chain
from waypost import Agent, Workflow, call_model
from waypost.engine import fingerprints
from waypost.engine.fingerprints import likeness, of_text
from waypost.testing import ScriptedModel


def twice(runner, work):
    """What `work` came to each time, in a node that a question makes run again."""
    seen = []

    def node(state):
        seen.append(work())
        interrupt("Go on?")

    run = runner.run(chain(node), {"task": "t"})
    assert runner.answer(run.pending[0].id, "yes").status == "completed"
    return seen


def numbering():
    numbers = count(1)
    return ScriptedModel(lambda prompt: f"reply {next(numbers)}")


@pytest.mark.parametrize(
    "clock",
    [
        lambda: datetime.now(UTC).isoformat(),
        lambda: (datetime.now(UTC) + timedelta(hours=8)).strftime("%Y年%m月%d日 %H时%M分%S.%f"),
        lambda: datetime.now(UTC).strftime("%A, %B %d, %Y, %I:%M:%S.%f %p"),
        time.time_ns,
    ],
)
def test_a_prompt_that_differs_only_by_the_clock_is_the_same_call(runner, clock):
    model = numbering()
    assert twice(runner, lambda: model.invoke(f"It is {clock()}. Write.").text) == ["reply 1", "reply 1"]


def test_the_clock_is_read_around_a_long_conversation_that_is_full_of_times(runner):
    model, history = numbering(), [("user", "2020-01-01 10:00"), ("assistant", "2020-01-01 10:01")] * 150

    def work():
        return model.invoke([("system", f"It is {time.time_ns()}."), *history, ("user", f"At {time.time_ns()}.")]).text

    assert twice(runner, work) == ["reply 1", "reply 1"]


def test_a_write_that_a_timed_prompt_worded_is_made_once_and_the_run_goes_on(runner, world):
    model = numbering()
    twice(runner, lambda: world.mail(model.invoke(f"It is {time.time_ns()}. Write.").text))
    assert world.effects == ["mail reply 1"]


def test_a_call_through_the_gateway_may_hold_the_time(runner):
    model = numbering()
    assert twice(runner, lambda: call_model(model, f"It is {time.time_ns()}.")) == ["reply 1", "reply 1"]


def test_a_question_and_a_nested_agent_may_hold_the_time(runner):
    agent = Agent("writer", model=numbering())

    def node(state):
        written = agent.invoke(f"It is {time.time_ns()}.")
        return {"held": [written, interrupt(f"It is {time.time_ns()}. Go on?")]}

    run = runner.run(chain(node), {"task": "t"})
    assert runner.answer(run.pending[0].id, "yes").output["held"] == ["reply 1", "yes"]


def test_a_date_that_no_clock_showed_makes_another_call(runner):
    model, days = numbering(), (datetime.now(UTC) + timedelta(days) for days in (10, 20))
    assert twice(runner, lambda: model.invoke(f"Book it for {next(days):%Y-%m-%d}.").text) == ["reply 1", "reply 2"]


FRIDAY = datetime(2027, 1, 1, 10, 0, 30, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("old", "new", "hours_later", "is_clock"),
    [
        ("2027-01-01 10:00", "2027-01-02 13:00", 27, True),
        ("1/1/2027 6:00 PM", "2/1/2027 9:00 PM", 27, True),
        ("Friday, January 1", "Monday, January 4", 72, True),
        ("1 Jan 2027 11:00", "1 Jan 2027 1:00", 2, True),
        ("2027年1月1日 星期五", "2027年1月3日 星期天", 48, True),
        ("2027-01-11", "2027-01-21", 0, False),
        ("2027-02-01", "2027-03-01", 0, False),
        ("2027-01-01", "2028-01-01", 0, False),
        ("March 1", "April 1", 0, False),
        ("10:00", "22:00", 0, False),
        ("10:00 AM", "10:00 PM", 0, False),
        ("星期五", "星期天", 0, False),
    ],
)
def test_two_readings_are_one_clocks_only_if_it_showed_each_at_its_time(clock, old, new, hours_later, is_clock):
    stored = of_text(old).stored_clock(is_overlapping=False)
    clock.at += hours_later * 3600
    assert (likeness(of_text(new), stored, "day") is not None) is is_clock


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(at=FRIDAY, time=lambda: clock.at, gmtime=time.gmtime, localtime=time.gmtime)
    monkeypatch.setattr(fingerprints, "time", clock)
    return clock


def side_by_side(runner, clock, first, again, seconds_later):
    """The replies to the prompts `again`, in a node that had come only to those in `first` when it was stopped."""
    model, rounds = ScriptedModel(lambda prompt: prompt[-1].text), [first, again]

    async def ask(prompt):
        return (await model.ainvoke(prompt)).text

    async def node(state):
        replies = await asyncio.gather(*map(ask, rounds.pop(0)))
        interrupt("Go on?")
        return {"held": replies}

    run = runner.run(chain(node), {"task": "t"})
    clock.at += seconds_later
    return runner.answer(run.pending[0].id, "yes").output["held"]


@pytest.mark.parametrize(
    ("slow", "quick", "seconds_later"),
    [("Friday", "Saturday", 20), ("2027-01-02", "2027-01-01", 1200), ("18:15:00", "18:00:00", 900)],
)
def test_a_coroutine_does_not_take_the_reply_about_anothers_day_or_hour(runner, clock, slow, quick, seconds_later):
    assert side_by_side(runner, clock, [quick], [slow, quick], seconds_later) == [slow, quick]


@pytest.mark.parametrize(("old", "new"), [("2027-01-01", "2027-01-02"), ("18:00:29", "19:00:29")])
def test_a_coroutine_may_be_given_the_time(runner, clock, old, new):
    assert side_by_side(runner, clock, [old], [new], 25 * 3600) == [old]


@pytest.mark.parametrize(
    ("old", "new", "status"), [("2027-01-01", "2027-01-02", "waiting"), ("18:00", "18:20", "completed")]
)
def test_an_answer_outlives_the_time_of_day_but_does_not_pass_to_another_date(runner, clock, old, new, status):
    said = [old, new]
    run = runner.run(chain(lambda state: {"held": [interrupt(f"{said.pop(0)}: close the shop?")]}), {"task": "t"})
    clock.at += 1200
    assert runner.answer(run.pending[0].id, "yes").status == status


class Order(BaseModel):
    amount: int


def invalid():
    with pytest.raises(ValidationError) as raised:
        Order(amount="many")
    return raised.value


def local():
    class Quota(LookupError):
        def __init__(self, left):
            super().__init__(f"{left} left")
            self.left = left

    return Quota(3)


def described(error):
    if isinstance(error, ValidationError):
        return error.title, [(each["type"], each["loc"], each["msg"]) for each in error.errors()]
    inner = [described(each) for each in getattr(error, "exceptions", ())]
    return type(error).__name__, isinstance(error, LookupError), str(error), getattr(error, "left", None), inner


@pytest.mark.parametrize("error", [invalid, local, lambda: ExceptionGroup("both", [KeyError("k"), local()])])
def test_a_caught_error_comes_again_as_it_was(runner, error):
    model = ScriptedModel([raised := error(), "it was asked again"])

    def work():
        try:
            return model.invoke("Write.").text
        except Exception as caught:
            return described(caught)

    assert twice(runner, work) == [described(raised)] * 2


def test_a_stream_that_was_left_gives_again_what_was_read(runner):
    model = GenericFakeChatModel(messages=iter(["one two three", "it was asked again"]))

    def work():
        with closing(model.stream("Count.")) as chunks:
            return "".join(chunk.text for chunk in islice(chunks, 3))

    assert twice(runner, work) == ["one two", "one two"]


def test_a_stream_that_failed_fails_again(runner):
    model = ScriptedModel([ConnectionError("reset"), "it was asked again"])

    def work():
        try:
            return list(model.stream("Count."))
        except ConnectionError as error:
            return str(error)

    assert twice(runner, work) == ["reset", "reset"]


def test_a_subgraph_whose_events_are_streamed_repeats_no_write(runner, world):
    def mail(state):
        world.mail("ann")
        interrupt("Go on?")

    inner = StateGraph(State).add_node(mail).add_edge(START, "mail").compile()

    async def outer(state):
        return {"log": [event["name"] async for event in inner.astream_events(state) if event["name"] == "mail"][:1]}

    run = runner.run(Workflow("flow", StateGraph(State).add_node(outer).add_edge(START, "outer")), {"task": "t"})
    assert runner.answer(run.pending[0].id, "yes").output["log"] == ["mail"] and world.effects == ["mail ann"]
