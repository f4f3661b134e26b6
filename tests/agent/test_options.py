"""Examples, guards on content blocks, and a goal check that fails, with a scripted model."""

import pytest

from waypost import Agent, Guard, InvalidInput
from waypost.testing import ScriptedModel, call

PICTURE = {"type": "image", "url": "https://example.com/ann@example.com.png"}


@pytest.mark.parametrize("examples", [[("你好", "Hello")], [("user", "你好"), ("assistant", "Hello")]])
def test_examples_come_before_the_conversation_and_are_no_part_of_it(runner, examples):
    model = ScriptedModel(["Thanks"])
    run = runner.run(Agent("a", model=model, examples=examples), "谢谢")
    said = [(each.type, each.text) for each in model.prompts[0] if each.type != "system"]
    assert said == [("human", "你好"), ("ai", "Hello"), ("human", "谢谢")]
    assert [each.text for each in run.messages] == ["谢谢", "Thanks"]


def test_an_example_that_is_no_message_is_refused():
    with pytest.raises(InvalidInput, match="An example of a"):
        Agent("a", model=ScriptedModel(), examples=[3])


def test_a_guard_reads_the_text_blocks_of_a_message(runner):
    model = ScriptedModel(["Seen."])
    message = {"role": "user", "content": [{"type": "text", "text": "I am ann@example.com"}, PICTURE]}
    runner.run(Agent("a", model=model, guards=[Guard.masking()]), [message])
    text, picture = model.prompts[0][-1].content
    assert "ann@" not in text["text"] and picture == PICTURE


def test_a_reply_to_a_question_passes_the_guards_too(runner, world):
    model = ScriptedModel([call("ask_user", question="Which order?"), "Sorry."])
    agent = Agent("a", model=model, tools=[world.look], guards=[Guard(lambda text: "password" not in text)])
    runner.answer(runner.run(agent, "Go.").pending[0].id, "my password is x")
    assert "refused by a guard" in model.prompts[1][-1].text and "password" not in str(model.prompts)


def test_a_goal_check_that_the_model_cannot_fill_in_does_not_stop_the_run(runner, world):
    lines = [call("update_plan", steps=["look", "say"]), call("look", order="1"), "done"]
    run = runner.run(Agent("a", model=ScriptedModel(lines, checks=lambda _: "Hm."), tools=[world.look]), "Go.")
    checks = [event.payload.on_track for event in runner.events(run.id) if event.type == "check"]
    assert run.output == "done" and set(checks) == {None}
