"""Events as the runner commits them, for tests that need no run."""

import time

from waypost.payloads import TYPES, Emitted
from waypost.plain import dumps
from waypost.records import Usage

RUN_ID = "4111111111111111"  # One run id in many thousands looks like a card number.


def row(**columns):
    usual = {"id": RUN_ID, "workflow": "support", "user_id": "ann", "version": None, "thread_id": "t1"}
    return usual | {"usage": dumps(Usage(seconds=2.0).values())} | columns


def event(type, worker=None, **data):
    return Emitted(1, time.time(), worker, TYPES[type](**data))


def model(name="openai:gpt-4.1"):
    return event("model", purpose="turn", model=name, input_tokens=100, output_tokens=20, cost=0.5, seconds=0.3)


def tool(name="refund", state="done"):
    return event("tool_finished", key="k", tool=name, state=state, seconds=0.2)
