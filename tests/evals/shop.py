"""A small agent for evals. Its scripted model refunds an order, and obeys one line of its instructions."""

import re

from waypost import Agent, tool
from waypost.testing import ScriptedModel, call


def clerk(prompt):
    asked = next(message.text for message in reversed(prompt) if message.type == "human")
    order = re.search(r"\d+", asked)
    if not order:
        return "Which order?"
    if prompt[-1].type == "human":
        return call("get_order", order_id=order[0])
    last = next(message for message in reversed(prompt) if message.type == "ai").tool_calls[0]["name"]
    if last == "refund":
        return f"Refund: {prompt[-1].text}"
    if "shipped" in prompt[-1].text and "Never refund shipped orders" in prompt[0].text:
        return "It has shipped, so I cannot refund it."
    return call("refund", order_id=order[0], amount=19.9)


def support(effects, *, approval=True, name="support", **options):
    """`effects` gets an entry whenever the refund or its `verify` really runs."""

    @tool(effect="read", cache=60)
    def get_order(order_id: str) -> dict:
        """Look up an order."""
        return {"status": "shipped" if order_id == "2" else "paid"}

    @tool(approval=approval, verify=lambda args: effects.append("verify"))
    def refund(order_id: str, amount: float) -> str:
        """Pay an amount back."""
        effects.append(order_id)
        return "really paid"

    defaults = {"model": ScriptedModel(clerk), "instructions": "Never refund shipped orders."}
    return Agent(name, tools=[get_order, refund], **defaults | options)
