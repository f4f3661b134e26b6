"""An app of graphs that `create_agent` made, for the command line's tests."""

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

from waypost import Workflow
from waypost.testing import ScriptedModel, call


class Ticket(BaseModel):
    title: str


def mail(to: str) -> str:
    """Send a mail."""
    return "sent"


def mailer(*decisions):
    model = ScriptedModel([call("mail", to="ann"), "Sent."], by_turn=True)
    asking = HumanInTheLoopMiddleware({"mail": {"allowed_decisions": list(decisions)}})
    return Workflow("_or_".join(decisions), create_agent(model, [mail], middleware=[asking]))


filing = ScriptedModel([call("Ticket", title="Broken")], by_turn=True)
workflows = [
    Workflow("chat", create_agent(ScriptedModel(lambda prompt: f"You said: {prompt[-1].text}"))),
    Workflow("typed", create_agent(filing, response_format=ToolStrategy(Ticket))),
    Workflow("silent", StateGraph(MessagesState).add_node("pass", lambda _: {}).add_edge(START, "pass")),
    mailer("approve", "reject"),
    mailer("edit", "respond"),
]
