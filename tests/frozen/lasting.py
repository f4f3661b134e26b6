"""Runs that last: the waits that 0.2.0 added, each begun and left unfinished. All models are scripted."""

from datetime import timedelta

from tests.promises.graphs import chain
from waypost import Agent, Approval, ToolError, Workflow, receive, saga, sleep, tool
from waypost.testing import ScriptedModel, call

USER = "bo"


def workflows(world):
    @tool(approval=Approval(by=["manager", "finance"]))
    def pay(order: str) -> str:
        world.log(f"pay {order}")
        return "paid"

    @tool(undo=lambda args, result: world.log(f"unbook {args['room']}"))
    def book(room: str) -> str:
        world.log(f"book {room}")
        return "booked"

    def nap(state):
        book("before")
        sleep(timedelta(days=2))
        book("after")

    def listen(state):
        with saga():
            book("held")
            raise ToolError(f"{receive('early')} and {receive('late')}")

    def vote(state):
        pay("1")

    @tool(approval=True)
    def order() -> str:
        world.log("order item")
        return "ordered"

    item = Agent("item", model=ScriptedModel([call("order"), "item done"], by_turn=True), tools=[order])

    def spread(state):
        return {"held": [run.output for run in item.map(["a", "b"], concurrency=1)]}

    def tick(state):
        world.log("tick")

    return [Workflow(node.__name__, chain(node).compiled) for node in (nap, listen, vote, spread, tick)]


def begin(runner):
    runner.send("early", "早", user=USER)
    runs = {name: runner.run(name, {"task": "t"}, user=USER) for name in ("nap", "listen", "vote")}
    runner.approve(runs["vote"].pending[0].id, by="maria", groups=["manager"])
    spread = runner.wait(runner.run("spread", {"task": "t"}, user=USER).id)
    runner.approve(spread.pending[0].id, by="maria")
    runner.schedule("daily", "tick", "0 9 * * *", input={"task": "t"}, timezone="Asia/Shanghai", user=USER)
