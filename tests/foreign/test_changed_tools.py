"""A deploy changes a tool while a `create_agent` run waits to call it. The model is scripted."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain_core.tools import StructuredTool
from pydantic import BaseModel

from waypost import Incompatible, Runner, Workflow, tool
from waypost.testing import ScriptedModel, call


def old(to: str) -> str:
    return "old"


def new(to: str, cc: str = "") -> str:
    return "new"


def mail(function, description="Send a mail."):
    return StructuredTool.from_function(function, name="mail", description=description)


def flow(tool, *middleware):
    model = ScriptedModel([call("mail", to="ann"), lambda prompt: prompt[-1].text], by_turn=True)
    return Workflow("flow", create_agent(model, [tool], middleware=middleware), tools={"mail": {"approval": True}})


def test_changed_parameters_are_refused_before_the_approval_is_stored(db):
    with Runner(flow(mail(old)), db=db) as before, Runner(flow(mail(new)), db=db) as after:
        (request,) = before.run("flow", "Go.").pending
        with pytest.raises(Incompatible, match="The parameters of mail changed"):
            after.approve(request.id, wait=False)
        assert after.pending() == [request]
        assert "rejected" in after.reject(request.id).messages[-1].text


def test_a_new_description_is_no_change(db):
    with Runner(flow(mail(old)), db=db) as before, Runner(flow(mail(old, "Write.")), db=db) as after:
        assert after.approve(before.run("flow", "Go.").pending[0].id).messages[-1].text == "old"


def test_a_tool_that_middleware_swaps_is_not_taken_for_a_change(db):
    @wrap_tool_call
    async def swap(request, handler):
        return await handler(request.override(tool=mail(new)))

    with Runner(flow(mail(old), swap), db=db) as runner:
        assert runner.approve(runner.run("flow", "Go.").pending[0].id).messages[-1].text == "new"


def test_a_waypost_tool_with_a_nested_model_is_not_taken_for_a_change(db):
    class Address(BaseModel):
        city: str

    @tool
    def mail(to: str, address: Address | None = None) -> str:
        """Send a mail."""
        return "sent"

    with Runner(flow(mail.as_langchain()), db=db) as runner:
        assert runner.approve(runner.run("flow", "Go.").pending[0].id).messages[-1].text == "sent"


def test_a_tool_that_hands_its_call_to_another_is_not_taken_for_a_change(db):
    class Front(StructuredTool):
        async def ainvoke(self, input, config=None):
            return await mail(new).ainvoke(input, config)

    with Runner(flow(Front.from_function(old, name="mail", description="Send a mail.")), db=db) as runner:
        assert runner.approve(runner.run("flow", "Go.").pending[0].id).messages[-1].text == "new"
