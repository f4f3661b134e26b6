"""An agent for trying a deployment. Its model is scripted and its refund pays nobody, so it needs no key."""

from waypost import Agent, tool
from waypost.testing import ScriptedModel, call


@tool(approval=True)
def refund(order_id: str, amount: float) -> str:
    """Pay an amount back to the customer."""
    return f"A pretend refund of {amount:g} for order {order_id}."


def reply(prompt: list) -> object:
    if prompt[-1].type == "tool":
        return f"This is a scripted sample. The tool said: {prompt[-1].text}"
    return call("refund", order_id="1042", amount=25)


sample = Agent("sample", model=ScriptedModel(reply), tools=[refund])
