"""Waypost's own endpoints: runs, the inbox, decisions, usage, memory and tokens."""

from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from sse_starlette import EventSourceResponse

from waypost.plain import plain, shown
from waypost.records import Event, Status, ToolCall
from waypost.runs.audit import audit
from waypost.server import credentials, shapes, streams
from waypost.server.service import Served, Who
from waypost.server.shapes import RequestView, RunSummary, RunView
from waypost.storage import access_log, tokens
from waypost.storage.listings import Day
from waypost.storage.memories import MemoryItem

router = APIRouter(prefix="/api")

Limit = Annotated[int, Query(ge=1, le=500)]
Seq = Annotated[int, Query(ge=0, lt=2**31, description="The number of the last event that you have.")]
User = Annotated[str | None, Query(description="Another user than the token's, for those who may.")]


@router.get("/me", tags=["tokens"])
async def me(caller: Who) -> dict[str, Any]:
    """Who this token stands for."""
    return {"name": caller.name, "role": caller.role, "groups": caller.groups, "roles": caller.roles}


@router.get("/workflows", tags=["runs"])
async def list_workflows(service: Served) -> list[shapes.Workflow]:
    return [
        shapes.Workflow(name=name, kind=each.kind, description=each.description)
        for name, each in service.runner.workflows.items()
    ]


# Runs


@router.post("/runs", status_code=202, tags=["runs"])
async def start_run(
    body: shapes.NewRun, service: Served, caller: Who, request: Request, response: Response
) -> RunSummary:
    """Store a run and return at once. A full queue answers 429."""
    run = await service.start(caller, **dict(body))
    response.headers["Location"] = f"{request.scope.get('root_path', '')}/api/runs/{run.id}"
    return RunSummary.of(run)


@router.post("/runs/stream", response_class=EventSourceResponse, tags=["runs"])
async def start_and_stream_run(body: shapes.NewRun, service: Served, caller: Who, request: Request) -> Response:
    """Start a run, and stream its events and tokens. `Location` is where a dropped stream goes on."""
    run = await service.start(caller, **dict(body), wants_tokens=True)
    location = f"{request.scope.get('root_path', '')}/api/runs/{run.id}/stream"
    return streams.respond(streams.of_run(service, caller, run, 0, True), {"Location": location})


@router.get("/runs", tags=["runs"])
async def list_runs(
    service: Served,
    caller: Who,
    status: Status | None = None,
    user: User = None,
    workflow: str | None = None,
    thread: str | None = None,
    root: Annotated[str | None, Query(description="List the items of this run's `map`.")] = None,
    before: Annotated[str | None, Query(description="The id of the last run of the previous page.")] = None,
    limit: Limit = 50,
) -> list[RunSummary]:
    """Newest first."""
    found = await service.runs(
        caller, status=status, user=user, workflow=workflow, thread=thread, root=root, before=before, limit=limit
    )
    return [RunSummary.of(run, error=service.trouble(run)) for run in found]


@router.get("/runs/{run_id}", tags=["runs"])
async def get_run(
    run_id: str,
    service: Served,
    caller: Who,
    wait: Annotated[float, Query(ge=0, le=60, description="Seconds to wait for the run's next stop.")] = 0,
) -> RunView:
    run = await service.run(caller, run_id)
    if wait and run.status in ("queued", "running", "sleeping"):
        await service.background.unless_stopping(service.runner.wait(run.id), wait)
        run = await service.run(caller, run.id)
    return shapes.run_view(run, service.trouble(run))


@router.get("/runs/{run_id}/events", tags=["runs"])
async def list_events(run_id: str, service: Served, caller: Who, after: Seq = 0) -> list[Event]:
    return await service.events(caller, run_id, after)


@router.get("/runs/{run_id}/stream", response_class=EventSourceResponse, tags=["runs"])
async def stream_run(
    run_id: str,
    service: Served,
    caller: Who,
    after: Seq = 0,
    tokens: bool = True,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**31)] = None,
) -> Response:
    """Events and tokens until the run's next stop, then `end`. An event's id is its number."""
    run = await service.run(caller, run_id)
    return streams.respond(streams.of_run(service, caller, run, last_event_id or after, tokens))


@router.get("/runs/{run_id}/tool-calls", tags=["runs"])
async def list_tool_calls(run_id: str, service: Served, caller: Who) -> list[ToolCall]:
    calls = await service.runner.tool_calls((await service.run(caller, run_id)).id)
    await service.run(caller, run_id)  # The newest of them may have just closed the run to an approver.
    return calls


@router.get("/runs/{run_id}/model-calls", tags=["runs"])
async def list_model_calls(run_id: str, service: Served, caller: Who, key: str | None = None) -> list[Any]:
    """For admins, since a prompt holds the instructions and the user's memories."""
    run = await service.run(caller, run_id)
    return [shown(call) for call in await service.prompts(caller, run, key)]


@router.get("/runs/{run_id}/audit", tags=["runs"])
async def export_audit(run_id: str, service: Served, caller: Who) -> Any:
    """For auditors and admins: who asked, what was proposed, who decided, and what ran."""
    run = await service.run(caller, run_id)
    caller.need_auditor("export a run's audit trail")
    return plain(await audit(service.runner, run.id))


@router.post("/runs/{run_id}/pause", tags=["control"])
async def pause_run(run_id: str, service: Served, caller: Who) -> RunSummary:
    return RunSummary.of(await service.control(caller, run_id, "pause"))


@router.post("/runs/{run_id}/resume", tags=["control"])
async def resume_run(run_id: str, service: Served, caller: Who) -> RunSummary:
    return RunSummary.of(await service.control(caller, run_id, "resume"))


@router.post("/runs/{run_id}/cancel", tags=["control"])
async def cancel_run(run_id: str, service: Served, caller: Who) -> RunSummary:
    return RunSummary.of(await service.control(caller, run_id, "cancel"))


@router.get("/runs/{run_id}/undo", tags=["control"])
async def plan_undo(run_id: str, service: Served, caller: Who) -> list[shapes.ReversalView]:
    """What an undo would do about each of the run's writes, newest first. This changes nothing."""
    plan = await service.runner.undo_plan((await service.run(caller, run_id)).id)
    return [shapes.ReversalView(**vars(each)) for each in plan]


@router.post("/runs/{run_id}/undo", status_code=202, tags=["control"])
async def undo_run(run_id: str, service: Served, caller: Who) -> RunSummary:
    """For admins: cancel the run if it is unfinished, and reverse its writes. The reply is the run that does so."""
    return RunSummary.of(await service.undo(caller, run_id))


@router.post("/runs/{run_id}/feedback", status_code=204, tags=["control"])
async def rate_run(run_id: str, body: shapes.Feedback, service: Served, caller: Who) -> None:
    run = await service.own_run(caller, run_id)
    await service.runner.feedback(run.id, body.score, comment=body.comment, by=caller.name)


# Signals and schedules


@router.post("/signals", status_code=204, tags=["time"])
async def send_signal(body: shapes.Signal, service: Served, caller: Who) -> None:
    """For senders and admins: store a signal for one `receive`, however early."""
    await service.send(caller, **dict(body))


@router.get("/schedules", tags=["time"])
async def list_schedules(service: Served, caller: Who, user: str | None = None) -> list[shapes.ScheduleView]:
    caller.need_auditor("list schedules")
    return [shapes.ScheduleView(**vars(each)) for each in await service.runner.schedules(user)]


@router.put("/schedules/{name:path}", tags=["time"])
async def set_schedule(name: str, body: shapes.NewSchedule, service: Served, caller: Who) -> shapes.ScheduleView:
    """For admins: store a schedule, in place of any with this name."""
    caller.need_admin("set a schedule")
    service.workflow(body.workflow)
    return shapes.ScheduleView(**vars(await service.runner.schedule(name, **dict(body), by=caller.name)))


@router.delete("/schedules/{name:path}", status_code=204, tags=["time"])
async def delete_schedule(name: str, service: Served, caller: Who) -> None:
    caller.need_admin("delete a schedule")
    await service.runner.unschedule(name)


# Requests


@router.get("/requests", tags=["inbox"])
async def list_requests(
    service: Served,
    caller: Who,
    user: User = None,
    after: Annotated[str | None, Query(description="The id of the last request of the previous page.")] = None,
    limit: Limit = 50,
) -> list[RequestView]:
    """The inbox: open requests, oldest first. One that names groups is listed for those who have an open seat."""
    return [RequestView.of(request) for request in await service.inbox(caller, user, after, limit)]


@router.get("/requests/{request_id}", tags=["inbox"])
async def get_request(request_id: str, service: Served, caller: Who) -> RequestView:
    return RequestView.of(await service.request(caller, request_id))


@router.post("/requests/{request_id}/approve", tags=["inbox"])
async def approve(request_id: str, service: Served, caller: Who, body: shapes.Approval | None = None) -> RunSummary:
    return RunSummary.of(await service.decide(caller, request_id, "approve", **dict(body or {})))


@router.post("/requests/{request_id}/reject", tags=["inbox"])
async def reject(request_id: str, service: Served, caller: Who, body: shapes.Rejection | None = None) -> RunSummary:
    return RunSummary.of(await service.decide(caller, request_id, "reject", **dict(body or {})))


@router.post("/requests/{request_id}/answer", tags=["inbox"])
async def answer(request_id: str, service: Served, caller: Who, body: shapes.Answer) -> RunSummary:
    return RunSummary.of(await service.decide(caller, request_id, "answer", **dict(body)))


@router.post("/requests/{request_id}/resolve", tags=["inbox"])
async def resolve(request_id: str, service: Served, caller: Who, body: shapes.Resolution) -> RunSummary:
    return RunSummary.of(await service.decide(caller, request_id, "resolve", **dict(body)))


# Users


@router.get("/usage", tags=["usage"])
async def usage(
    service: Served, caller: Who, user: User = None, days: Annotated[int, Query(ge=1, le=366)] = 30
) -> list[Day]:
    """Runs and US dollars by day in UTC. For an admin who names no user, everyone's."""
    return await service.usage(caller, user, days)


@router.get("/memories", tags=["memory"])
async def list_memories(
    service: Served, caller: Who, user: User = None, query: str | None = None, limit: Limit = 100
) -> list[MemoryItem]:
    """The best matches for `query`, or without one the newest."""
    return await service.memories(caller, user, query, limit)


@router.get("/memories/export", tags=["memory"])
async def export_memories(service: Served, caller: Who, user: User = None) -> list[dict[str, Any]]:
    return await service.runner.memory.export(await service.memory_owner(caller, user, "memory"))


@router.post("/memories", status_code=201, tags=["memory"])
async def add_memory(body: shapes.NewMemory, service: Served, caller: Who, user: User = None) -> MemoryItem:
    return await service.runner.memory.add(caller.acting_for(user), **dict(body))


@router.delete("/memories/{memory_id}", status_code=204, tags=["memory"])
async def delete_memory(memory_id: str, service: Served, caller: Who, user: User = None) -> None:
    await service.delete_memory(caller, user, memory_id)


@router.post("/memories/forget", tags=["memory"])
async def forget_memories(service: Served, caller: Who, user: User = None) -> shapes.Count:
    """Delete all of a user's memories. The reply comes once they are out of the database's files too."""
    return shapes.Count(deleted=await service.forget(caller, user))


@router.delete("/users", tags=["admin"])
async def erase_user(user: str, service: Served, caller: Who) -> shapes.Count:
    """Cancel and erase a user's runs, with their memories and tokens. The count is of runs."""
    caller.need_admin("erase a user")
    return shapes.Count(deleted=await service.runner.erase_user(user))


@router.get("/reads", tags=["admin"])
async def list_reads(
    service: Served, caller: Who, run_id: str | None = None, user: str | None = None, limit: Limit = 100
) -> list[access_log.Read]:
    """Who read another person's runs or memories, newest first."""
    caller.need_auditor("see who read what")
    return await service.read(lambda tx: access_log.listed(tx, run_id, user, limit))


@router.get("/tokens", tags=["tokens"])
async def list_tokens(service: Served, caller: Who) -> list[tokens.Token]:
    caller.need_auditor("list tokens")
    return await service.read(tokens.listed)


@router.post("/tokens", status_code=201, tags=["tokens"])
async def create_token(body: shapes.NewToken, service: Served, caller: Who) -> shapes.IssuedToken:
    """The secret is in this reply and nowhere else."""
    caller.need_admin("make tokens")
    token, secret = await credentials.create(service.db, **dict(body))
    return shapes.IssuedToken(token=token, secret=secret)


@router.delete("/tokens/{token_id}", status_code=204, tags=["tokens"])
async def revoke_token(token_id: str, service: Served, caller: Who) -> None:
    caller.need_admin("revoke tokens")
    await service.db.write(lambda tx: tokens.revoke(tx, token_id), "token")
