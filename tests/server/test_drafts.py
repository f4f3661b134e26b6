"""An answer under review reaches its reviewers, and by no route its user."""

import httpx
import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph

from tests.server.support import serving
from waypost import Agent, Guard, Team, Workflow
from waypost.testing import ScriptedModel, call

MODES = ["values", "updates", "messages-tuple", "custom"]
FORMS = {
    "agent": lambda agent: agent,
    "its graph": lambda agent: Workflow("desk", agent.graph()),
    "its graph, extended": lambda agent: Workflow("desk", agent.graph(then="log").add_node("log", lambda _: None)),
    "a subgraph": lambda agent: Workflow(
        "desk", StateGraph(MessagesState).add_node("inner", agent.graph().compile()).add_edge(START, "inner")
    ),
}


async def showing(text, server, who, request):
    """The addresses at which the caller finds the text."""
    run, thread = request.run_id, f"/threads/t/runs/{request.run_id}"
    api = [f"/api/runs/{run}{part}" for part in ("", "/events", "/stream", "/tool-calls")]
    api += ["/api/runs", "/api/requests", f"/api/requests/{request.id}", "/threads/t", "/threads/t/state"]
    api += [f"{thread}/join", f"{thread}/stream?{httpx.QueryParams({'stream_mode': MODES})}"]
    pages = ["", f"/requests/{request.id}", f"/runs/{run}", f"/runs/{run}/stream", f"/chat/{run}"]
    cookie, _ = await server.console(who)
    replies = [await server.send(who, "GET", path) for path in api]
    replies += [await server.http.get(f"/console{path}", headers=cookie) for path in pages]
    assert who != "ann" or all(reply.status_code == 200 for reply in replies)
    return [reply.url.path for reply in replies if text in reply.text]


@pytest.mark.parametrize("form", FORMS)
async def test_a_user_gets_an_answer_only_once_it_is_approved(db, form):
    agent = Agent("desk", model=ScriptedModel(["A hasty draft", "A fair reply"]), review=["answer"])
    async with serving(db, [FORMS[form](agent)]) as server:
        given = {"messages": [{"role": "user", "content": "Hello"}]}
        body = {"assistant_id": "desk", "input": given, "stream_mode": MODES, "if_not_exists": "create"}
        assert "hasty" not in str(await server.frames("ann", "POST", "/threads/t/runs/stream", body))
        (first,) = await server.runner.pending()
        assert await showing("hasty", server, "ann", first) == []
        assert {"/api/requests", "/console"} <= set(await showing("hasty", server, "maria", first))

        (second,) = (await server.runner.reject(first.id)).pending
        await server.runner.approve(second.id)
        assert await showing("hasty", server, "ann", first) == []
        assert {f"/api/runs/{first.run_id}", "/threads/t"} <= set(await showing("A fair reply", server, "ann", first))


async def test_a_node_that_follows_the_answer_gets_no_draft(server):
    def look() -> str:
        """Look it up."""
        return "Found."

    seen = []
    draft = AIMessage("A hasty remark", tool_calls=[{"name": "look", "args": {}, "id": "1"}])
    guard = Guard(lambda text: text.replace("hasty", "fair"), on="answer")
    agent = Agent("a", model=ScriptedModel([draft, "A hasty reply"]), tools=[look], guards=[guard])
    graph = agent.graph(then="mail").add_node("mail", lambda state: seen.extend(state["messages"]))
    run = await server.runner.run(Workflow("w", graph), "Hello")
    assert [each.text for each in seen] == [each.text for each in run.messages]
    assert [each.text for each in seen] == ["Hello", "", "Found.", "A fair reply"]


async def test_a_draft_is_not_quoted_by_a_goal_check_a_guards_model_or_a_workers_report(server):
    judge = ScriptedModel(lambda prompt: f"It says: {prompt[-1].text}")

    async def guard(text):
        return "hasty" not in "".join([chunk.text async for chunk in judge.astream(text)])

    checks = ['{"on_track": false, "reason": "A hasty draft will not do."}', '{"on_track": true}']
    model = ScriptedModel([call("update_plan", steps=["Reply"]), "A hasty draft", "As hasty"], checks=checks)
    agent = Agent("a", model=model, planning="always", guards=[Guard(guard, on="answer")])
    worker = Workflow("w", agent.graph(then="log").add_node("log", lambda _: {"messages": "Logged", "output": None}))
    team = Team("t", model=ScriptedModel([call("w", task="Reply."), "Done."]), workers=[worker])
    events = [event async for event in server.runner.stream(team, "Go.")]
    assert {"check", "guard", "task_finished", "completed"} <= {event.type for event in events}
    assert [event.type for event in events if "hasty" in str(event.data)] == []
