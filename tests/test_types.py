"""What a type checker sees of the public names. `make lint` checks this file; its lines also run."""

from typing import assert_type

from waypost import Agent, AsyncRunner, Event, MemoryItem, Request, Run, Runner, Tool, tool
from waypost.testing import ScriptedModel, call


def test_the_blocking_runner_keeps_the_types_of_the_async_one(db: str) -> None:
    @tool(approval=True)
    def refund(order_id: str) -> str:
        return order_id

    agent = Agent("a", model=ScriptedModel([call("refund", order_id="1"), "done"]), tools=[assert_type(refund, Tool)])
    with Runner(agent, db=db) as runner:
        assert_type(runner.aio, AsyncRunner)
        run = assert_type(runner.run(agent, "Go.", user="ann"), Run)
        [request] = assert_type(runner.pending(user="ann"), list[Request])
        assert assert_type(runner.approve(request.id, by="maria"), Run).output == "done"
        assert assert_type(next(runner.follow(run.id)), Event).type == "created"
        assert assert_type(runner.memory.list("ann"), list[MemoryItem]) == []
