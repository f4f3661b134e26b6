"""Runs of 0.1.0 that hold equal questions, a caught failure of a model, and recalled memories.

Their database was made once, by running this file with a checkout of that release first on PYTHONPATH.
"""

import lzma
import os
import tempfile
from pathlib import Path

import pytest
from langgraph.types import interrupt

from tests.frozen.shapes import flow, noting
from waypost import Agent, ModelFailed, Runner, call_model, tool
from waypost.testing import ScriptedModel, call

FROZEN = Path(__file__).with_name("0.1.0") / "answers_and_values.xz"


@tool(approval=True)
def pay() -> str:
    """Pay."""
    return "paid"


def programs(reply):
    def catching(_):
        try:
            said = call_model(ScriptedModel([reply]), "Hello")
        except ModelFailed as error:
            said = error.kind
        return [said, pay()]

    quoting = ScriptedModel([call("pay"), lambda prompt: prompt[0].text], by_turn=True)
    return (
        flow(noting(lambda _: [interrupt("Next?") for _ in range(6)]), name="asking"),
        flow(noting(catching), name="catching"),
        Agent("recalling", model=quoting, tools=[pay], memory=True),
    )


@pytest.fixture
def runner(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYPOST_MEMORY__EMBEDDER", "none")
    (db := tmp_path / "old.db").write_bytes(lzma.decompress(FROZEN.read_bytes()))
    with Runner(*programs("The model is back."), db=db) as opened:
        yield opened


def test_equal_questions_keep_the_order_of_their_answers(runner):
    (run,) = runner.runs(workflow="asking")
    for number in (3, 4, 5):
        run = runner.answer(run.pending[0].id, number)
    assert run.result()["notes"] == [[0, 1, 2, 3, 4, 5]]


def test_a_failure_that_a_node_caught_is_given_again(runner):
    (request,) = runner.pending(user="catching")
    assert runner.approve(request.id).result()["notes"] == [["auth", "paid"]]


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_what_a_run_recalled_stays_in_its_prompt_unless_it_is_erased(runner, is_forgotten):
    if is_forgotten:
        runner.memory.forget("recalling")
    (request,) = runner.pending(user="recalling")
    assert ("Likes tea" in runner.approve(request.id).result()) != is_forgotten


def freeze():
    def refuse(prompt):
        raise ModelFailed("The key is wrong.", "auth")

    os.environ["WAYPOST_MEMORY__EMBEDDER"] = "none"
    with tempfile.TemporaryDirectory() as folder:
        with Runner(*programs(refuse), db=(db := Path(folder, "old.db"))) as runner:
            runner.memory.add("recalling", "Likes tea")
            run, *_ = [runner.run(name, "tea", user=name) for name in ("asking", "catching", "recalling")]
            for number in range(3):
                run = runner.answer(run.pending[0].id, number)
        FROZEN.write_bytes(lzma.compress(db.read_bytes()))


if __name__ == "__main__":
    freeze()
