"""What a replay reports when the code has changed, and what a fork keeps. All models are scripted."""

import pytest
from pydantic import BaseModel

from tests.time.support import flow, over
from waypost import Agent, InvalidInput, Runner, call_model, tool
from waypost.testing import ScriptedModel, call


def look(order: str) -> str:
    """Look an order up."""
    return "shipped"


def clerk(*tools, **options):
    return Agent("clerk", model=ScriptedModel([call("look", order="7"), "Shipped."]), tools=tools, **options)


@pytest.mark.parametrize(
    ("tools", "what"),
    [
        ([tool(look, description="Find an order.")], "The description of look changed"),
        ([look, tool(look, name="other")], "The tool other is newly offered."),
    ],
)
def test_a_replay_names_the_tool_that_changed(runner, db, tools, what):
    run = runner.run(clerk(look), "Where is 7?")
    with Runner(clerk(*tools), db=db) as today:
        assert today.replay(run.id).difference.what.startswith(what)


@pytest.mark.parametrize(
    ("work", "what"),
    [
        (lambda model: call_model(model, "Hi").upper(), "The output differs"),
        (lambda model: [call_model(model, "Hi"), call_model(model, "More")], "that the record does not have"),
        (lambda model: "hello", "does not make this recorded model call"),
    ],
)
def test_a_replay_finds_what_a_node_does_differently(runner, db, work, what):
    model = ScriptedModel(["hello"])
    run = runner.run(flow(lambda _: call_model(model, "Hi")), {})
    with Runner(flow(lambda _: work(model)), db=db) as today:
        assert what in today.replay(run.id, allow_nodes=True).difference.what


def test_a_fork_that_cannot_be_made_says_why(runner):
    run = runner.run(clerk(look), "Where is 7?")
    with pytest.raises(InvalidInput, match="ends with turn 2"):
        runner.fork(run.id, at=2, input="And 8?")
    with pytest.raises(InvalidInput, match="as text"):
        runner.fork(run.id, at=1, input={"order": 8})


def test_the_items_of_a_fork_do_not_repeat_a_write_unasked(runner, world):
    run = runner.run(over(flow(world.mail, "item")), {"given": ["li"]})
    (request,) = runner.fork(run.id, allow_nodes=True).pending
    assert "before this run branched" in request.reason and world.lines() == ["mail li"]


def test_an_output_whose_model_has_changed_is_read_as_plain_data(runner, db):
    class Before(BaseModel):
        city: str

    class After(BaseModel):
        town: str

    run = runner.run(Agent("a", model=ScriptedModel(['{"city": "Oslo"}']), output=Before), "Where?")
    with Runner(Agent("a", model=ScriptedModel([]), output=After), db=db) as today:
        assert today.get(run.id).output == {"city": "Oslo"}
