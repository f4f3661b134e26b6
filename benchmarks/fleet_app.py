"""The agents that benchmarks/fleet.py gives its workers. Every model here is scripted."""

import asyncio
import os

from langchain_core.messages import BaseMessage

from waypost import Agent, tool
from waypost.testing import Reply, ScriptedModel, call

MODEL_SECONDS = 0.15
WRITE_SECONDS = 0.05
SLOW_SECONDS = 1.0
RESULT_BYTES = 500


def log(line: str) -> None:
    """The effect log: a file that Waypost knows nothing of."""
    with open(os.environ["EFFECT_LOG"], "a") as file:
        file.write(f"{line}\n")


async def _happen(line: str) -> str:
    # With time on both sides, so that a fault can fall before the effect or after it.
    await asyncio.sleep(WRITE_SECONDS)
    log(line)
    await asyncio.sleep(WRITE_SECONDS)
    return "ok"


@tool(effect="read")
async def look(order: str) -> str:
    """Look up an order."""
    return os.urandom(RESULT_BYTES // 2).hex()


@tool
async def mail(order: str) -> str:
    """Write to the customer."""
    return await _happen(f"mail {order}")


@tool(approval=True)
async def refund(order: str) -> str:
    """Pay the customer back."""
    return await _happen(f"refund {order}")


@tool
async def note(order: str) -> str:
    """Add a note to an order."""
    return os.urandom(RESULT_BYTES // 2).hex()


def _progress(prompt: list[BaseMessage]) -> tuple[str, int]:
    asked = next(message.text for message in prompt if message.type == "human")
    return asked, sum(message.type == "ai" for message in prompt)


def _clerk(prompt: list[BaseMessage]) -> Reply:
    order, turn = _progress(prompt)
    return call(("look", "mail", "refund")[turn], order=order) if turn < 3 else "done"


def _repeater(prompt: list[BaseMessage]) -> Reply:
    """Its input is a tool's name and how many times to call it."""
    asked, turn = _progress(prompt)
    name, times = asked.split()
    return call(name, order=str(turn)) if turn < int(times) else "done"


workflows = [
    Agent("clerk", model=ScriptedModel(_clerk, delay=MODEL_SECONDS), tools=[look, mail, refund]),
    Agent("slow", model=ScriptedModel(lambda prompt: "done", delay=SLOW_SECONDS)),
    Agent("repeater", model=ScriptedModel(_repeater), tools=[look, note]),
]
