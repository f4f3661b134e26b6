"""An edit of a call in a project's graph is checked against its tool, and reaches it with every digit."""

from pathlib import Path

import pytest

from waypost import InvalidInput, Runner
from waypost.plain import loads
from waypost.projects.project import Project

AGENT = '''
from decimal import Decimal
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from waypost.testing import ScriptedModel, call

def pay(amount: Decimal, reference: int) -> str:
    """Pay."""
    return f"{amount} {reference}"

model = ScriptedModel([call("pay", amount="12", reference="7"), lambda prompt: prompt[-1].text], by_turn=True)
gated = create_agent(model, [pay])
asking = create_agent(model, [pay], middleware=[HumanInTheLoopMiddleware({"pay": True})])
'''


def runner_of(project, name):
    project({"agent.py": AGENT}, graphs={name: f"./agent.py:{name}"})
    Path("waypost.toml").write_text("[tools.pay]\napproval = true\n" if name == "gated" else "")
    return Runner(*Project().workflows)


@pytest.mark.parametrize("name", ["gated", "asking"])
def test_an_edit_that_the_tool_would_refuse_leaves_the_request_open(project, name):
    with runner_of(project, name) as runner:
        (request,) = runner.run(name, "Pay.").pending
        with pytest.raises(InvalidInput, match="stays open: reference: Input should be a valid integer"):
            runner.approve(request.id, args=request.args | {"reference": 2.5})
        run = runner.approve(request.id, args=request.args | {"amount": "13"})
        assert "13 7" in run.result()["messages"][-1].text


def test_an_edit_keeps_its_digits(project):
    with runner_of(project, "gated") as runner:
        edit = loads('{"amount": 12345678901234567.89, "reference": 9007199254740993.0}')
        run = runner.approve(runner.run("gated", "Pay.").pending[0].id, args=edit)
        assert run.result()["messages"][-1].text.startswith("12345678901234567.89 9007199254740993\n")
