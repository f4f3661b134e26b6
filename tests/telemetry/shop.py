"""A scripted team that handles personal data. As a program it does one step: start or approve."""

import sys

from langchain_core.messages import AIMessage
from langsmith import traceable

from tests.telemetry.planted import CARD, EMAIL, PHONE, TEXT
from waypost import Agent, Models, Runner, Team, tool
from waypost.settings import load_settings
from waypost.telemetry.logs import configure_logging
from waypost.testing import ScriptedModel, call


@traceable
def query_crm(email):
    return {"notes": TEXT, "mobile": int(PHONE)}


@tool(effect="read")
def find_customer(email: str) -> dict:
    """Look up a customer."""
    return query_crm(email)


@tool(effect="read")
def check_credit(email: str) -> str:
    """Ask the credit bureau."""
    raise RuntimeError(f"The bureau refused {TEXT}")


@tool(approval=True)
def refund(card: str, amount: float) -> str:
    """Pay an amount back."""
    return f"Paid {amount} to {card}"


def model(*lines):
    """Each call uses 1,000 tokens in and 100 out, and costs 0.003 dollars."""
    usage = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}
    script = [
        AIMessage(line, usage_metadata=usage)
        if isinstance(line, str)
        else AIMessage("", tool_calls=line, usage_metadata=usage)
        for line in lines
    ]
    return Models(ScriptedModel(script, by_turn=True), prices={"scripted": {"input": 2, "output": 10}})


billing = Agent(
    "billing",
    description="Refunds",
    model=model(
        [call("find_customer", email=EMAIL), call("check_credit", email=EMAIL)],
        [call("refund", card=CARD, amount=5)],
        f"Refunded. {TEXT}",
    ),
    tools=[find_customer, check_credit, refund],
)
desk = Team("desk", model=model([call("billing", task=TEXT)], f"Done: {CARD}"), workers=[billing])

if __name__ == "__main__":
    configure_logging(load_settings().telemetry, "debug")
    with Runner(desk) as runner:
        if sys.argv[1] == "start":
            list(runner.stream(desk, TEXT, user=EMAIL, thread=PHONE))
        else:
            runner.approve(runner.pending()[0].id, by=EMAIL, wait=True)
        print(runner.runs()[0].status, flush=True)
