"""Graphs as their libraries' users write them, with scripted models. Each has a tool `pay` that it calls once."""

import json
from typing import Any, TypedDict

from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelCallLimitMiddleware,
    TodoListMiddleware,
    ToolRetryMiddleware,
    wrap_model_call,
    wrap_tool_call,
)
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph

from waypost import Workflow
from waypost.testing import ScriptedModel, call


class Found(TypedDict, total=False):
    found: Any


def one_node(work, **options):
    graph = StateGraph(Found).add_node("work", lambda state: {"found": work()}).add_edge(START, "work")
    return Workflow("w", graph, **options)


def paying(effect):
    @tool
    def pay(to: str) -> str:
        """Pay somebody."""
        effect(to)
        return f"Paid {to}."

    return pay


def model(*lines):
    """It goes by its prompt, so it serves a new process too. A line is used once its tool's name has a result."""

    def reply(prompt):
        answered = {message.name for message in prompt if message.type == "tool"}
        return next(each for each in lines if isinstance(each, str) or each["name"] not in answered)

    return ScriptedModel(reply)


def named(name, **args):
    return call(name, **args) | {"id": f"call_{name}"}


def payer(pay, **options):
    return create_agent(model(named("pay", to="ann"), "Paid."), [pay], **options)


def with_middleware(pay):
    todos = named("write_todos", todos=[{"content": "Pay", "status": "in_progress"}])
    middleware = [TodoListMiddleware(), ToolRetryMiddleware(initial_delay=0), ModelCallLimitMiddleware(run_limit=9)]
    return create_agent(model(todos, named("pay", to="ann"), "Paid."), [pay], middleware=middleware)


def with_sync_middleware(pay):
    """As LangChain's docs write it, with no async twins."""

    @wrap_model_call
    def warm(request, handler):
        return handler(request.override(model_settings={"temperature": 1}))

    @wrap_tool_call
    def announce(request, handler):
        request.runtime.stream_writer(request.tool_call["name"])
        return handler(request)

    return payer(pay, middleware=[ToolRetryMiddleware(initial_delay=0), warm, announce, TodoListMiddleware()])


def deep_agent(pay):
    from deepagents import create_deep_agent

    clerk = {"name": "clerk", "description": "Pays.", "system_prompt": "Pay.", "tools": [pay]}
    clerk["model"] = model(named("write_file", file_path="/bill.txt", content="ann"), named("pay", to="ann"), "Paid.")
    lead = model(named("task", description="Pay ann.", subagent_type="clerk"), "Done.")
    return create_deep_agent(lead, subagents=[clerk])


def supervisor(pay):
    from langgraph_supervisor import create_supervisor

    lead = model(named("transfer_to_clerk"), "Done.")
    return create_supervisor([payer(pay, name="clerk")], model=lead, output_mode="full_history").compile()


def swarm(pay):
    from langgraph_swarm import create_handoff_tool, create_swarm

    desk = create_agent(model(named("transfer_to_clerk")), [create_handoff_tool(agent_name="clerk")], name="desk")
    return create_swarm([desk, payer(pay, name="clerk")], default_active_agent="desk").compile()


OUTSIDE = [with_middleware, with_sync_middleware, deep_agent, supervisor, swarm]


def gist(state):
    """A state without the ids and times that differ from one run to the next."""
    said = [
        (each.type, each.name, each.text, [(c["name"], c["args"]) for c in getattr(each, "tool_calls", ())])
        for each in state["messages"]
    ]
    files = {path: each["content"] for path, each in state.get("files", {}).items()}
    return json.dumps({**state, "messages": said, "files": files}, sort_keys=True, indent=1)
