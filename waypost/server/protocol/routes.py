"""The protocol's endpoints. Each workflow is an assistant, and a thread belongs to its user."""

from datetime import UTC, datetime
from importlib.metadata import version
from typing import Annotated, Any
from urllib.parse import quote, unquote, urlencode
from uuid import uuid4

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from sse_starlette import EventSourceResponse
from starlette.responses import JSONResponse

from waypost.errors import NotFound
from waypost.graphs.definition import Definition
from waypost.plain import plain
from waypost.records import Run
from waypost.runs import starting
from waypost.server import streams
from waypost.server.errors import Conflict
from waypost.server.protocol import bodies, states
from waypost.server.protocol.launching import Client, Launched, is_current, launch
from waypost.server.protocol.streaming import Position, Translation, Waiting, position_of
from waypost.server.service import Served, Who
from waypost.storage import threads
from waypost.storage.threads import Thread

router = APIRouter(tags=["LangGraph"])

_STARTED = datetime.now(UTC).isoformat()


async def _client(
    service: Served,
    caller: Who,
    x_waypost_user: Annotated[
        str | None, Header(description="The user whom an admin acts for, percent-encoded.")
    ] = None,
) -> Client:
    return Client(service, caller, caller.acting_for(x_waypost_user and unquote(x_waypost_user)))


As = Annotated[Client, Depends(_client)]


def _reply(data: Any, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse(plain(data), headers=headers)


def _selected(found: list[dict[str, Any]], select: list[str] | None) -> JSONResponse:
    return _reply([{key: each[key] for key in select or each if key in each} for each in found])


@router.get("/info")
async def info() -> Response:
    flags = {"assistants": True, "crons": False, "strict_resume": True}
    return _reply({"server": "waypost", "version": version("waypost"), "flags": flags})


# Assistants


def _assistant(definition: Definition) -> dict[str, Any]:
    names = dict.fromkeys(("assistant_id", "graph_id", "name"), definition.name)
    fixed = {"config": {}, "context": {}, "metadata": {}, "created_at": _STARTED, "updated_at": _STARTED}
    return {**names, **fixed, "description": definition.description, "version": 1}


@router.post("/assistants/search")
async def search_assistants(body: bodies.AssistantSearch, service: Served) -> Response:
    found = [
        _assistant(definition)
        for name, definition in sorted(service.runner.workflows.items(), reverse=body.sort_order == "desc")
        if body.graph_id in (None, name) and (body.name or "").lower() in name.lower() and not body.metadata
    ]
    return _selected(found[body.offset : body.offset + body.limit], body.select)


@router.get("/assistants/{assistant_id}")
async def get_assistant(assistant_id: str, service: Served) -> Response:
    return _reply(_assistant(service.workflow(assistant_id)))


@router.get("/assistants/{assistant_id}/graph")
async def get_assistant_graph(assistant_id: str, service: Served, xray: str = "false") -> Response:
    bodies.refuse((xray.lower() not in ("false", "0"), "xray", "Ask for the top level."))
    diagram = service.workflow(assistant_id).diagram()
    edges = [{"source": edge.source, "target": edge.target, "conditional": edge.conditional} for edge in diagram.edges]
    return _reply({"nodes": [{"id": name, "name": name} for name in diagram.nodes], "edges": edges})


# Threads


async def _latest(client: Client, thread: Thread) -> states.State | None:
    return await states.state_of(client.service, client.caller, thread.run_id) if thread.run_id else None


@router.post("/threads")
async def create_thread(client: As, body: bodies.NewThread | None = None) -> Response:
    body = body or bodies.NewThread()
    name, metadata = body.thread_id or str(uuid4()), plain(body.metadata or {})
    stored = starting.thread_id(client.user, name)
    is_new = await client.service.db.write(lambda tx: threads.create(tx, stored, client.user, name, metadata), "thread")
    if not is_new and body.if_exists != "do_nothing":
        raise Conflict('That thread exists already. To use it, send if_exists="do_nothing".')
    return await get_thread(name, client)


@router.post("/threads/search")
async def search_threads(body: bodies.ThreadSearch, client: As) -> Response:
    found = [
        thread
        for thread in await client.service.read(lambda tx: threads.of_user(tx, client.user))
        if all(thread.metadata.get(key) == value for key, value in (body.metadata or {}).items())
        and body.status in (None, states.THREAD_STATUS.get(thread.status or "", "idle"))
        and (body.ids is None or thread.name in body.ids)
    ]
    found.sort(key=lambda each: getattr(each, body.sort_by or "created_at"), reverse=body.sort_order != "asc")
    page = found[body.offset : body.offset + body.limit]
    await client.service.note(client.caller, "list", {each.run_id: client.user for each in page if each.run_id})
    return _selected([states.as_thread(each, await _latest(client, each)) for each in page], body.select)


@router.get("/threads/{thread_id}")
async def get_thread(thread_id: str, client: As) -> Response:
    thread = await client.thread(thread_id)
    return _reply(states.as_thread(thread, await _latest(client, thread)))


async def _history(client: Client, name: str, limit: int, at: str | None, skip: int) -> list[dict[str, Any]]:
    """A state for each run, newest first, from `skip` places behind the checkpoint `at`."""
    await client.thread(name)
    runs = [run.id for run in await client.service.runner.runs(user=client.user, thread=name)]
    if at is not None:
        if (run_id := at.partition("-")[0]) not in runs:
            raise NotFound("This thread has no such checkpoint. Its history lists them.")
        runs = runs[runs.index(run_id) + skip :]
    await client.service.note(client.caller, "run", dict.fromkeys(runs[:limit], client.user))
    found = [await states.state_of(client.service, client.caller, run_id) for run_id in runs[: limit + 1]]
    return [
        states.as_thread_state(name, state, parent)
        for state, parent in zip(found[:limit], [*found[1:], None], strict=False)
    ]


@router.get("/threads/{thread_id}/state")
async def get_thread_state(thread_id: str, client: As) -> Response:
    found = await _history(client, thread_id, 1, None, 0)
    return _reply(found[0] if found else states.as_thread_state(thread_id, None))


@router.post("/threads/{thread_id}/state/checkpoint")
async def get_thread_state_at(thread_id: str, body: bodies.StateAt, client: As) -> Response:
    if not (at := body.checkpoint.checkpoint_id):
        return await get_thread_state(thread_id, client)
    (found,) = await _history(client, thread_id, 1, at, 0)
    if not await client.service.read(lambda tx: is_current(tx, at.partition("-")[0], at, ("message", "node"))):
        raise NotFound("Only the latest checkpoint of each run is kept. The thread's history lists them.")
    return _reply(found)


@router.post("/threads/{thread_id}/history")
async def get_thread_history(thread_id: str, body: bodies.History, client: As) -> Response:
    before = body.before.checkpoint_id if isinstance(body.before, bodies.Checkpoint) else body.before
    at = before or (body.checkpoint.checkpoint_id if body.checkpoint else None)
    return _reply(await _history(client, thread_id, body.limit, at, 1 if before else 0))


# Runs


def _locations(request: Request, run: Run, then: str | None) -> dict[str, str]:
    path = f"{request.scope.get('root_path', '')}/threads/{quote(run.thread, safe='')}/runs/{run.id}"
    return {"Content-Location": path, "Location": path + (then or "")}


def _stream(request: Request, client: Client, launched: Launched, modes: list[str], last: Position | None) -> Response:
    query = urlencode({"stream_mode": modes, "after": launched.after}, doseq=True)
    frames = Translation(client, launched.run, modes, launched.earlier).frames(launched.after, last)
    return streams.respond(frames, _locations(request, launched.run, f"/stream?{query}"))


async def _thread_in_path(request: Request) -> str | None:
    return request.path_params.get("thread_id")


MaybeThread = Annotated[str | None, Depends(_thread_in_path)]
_ON_THREAD = {"parameters": [{"name": "thread_id", "in": "path", "required": True, "schema": {"type": "string"}}]}


@router.post("/runs", name="create_run_without_thread")
@router.post("/threads/{thread_id}/runs", openapi_extra=_ON_THREAD)
async def create_run(thread: MaybeThread, body: bodies.NewRun, client: As, request: Request) -> Response:
    run = (await launch(client, thread, body)).run
    return _reply(await states.as_run(client.service, run), _locations(request, run, None))


@router.post("/runs/stream", name="stream_new_run_without_thread", response_class=EventSourceResponse)
@router.post("/threads/{thread_id}/runs/stream", openapi_extra=_ON_THREAD, response_class=EventSourceResponse)
async def stream_new_run(thread: MaybeThread, body: bodies.NewRun, client: As, request: Request) -> Response:
    return _stream(request, client, await launch(client, thread, body), bodies.stream_modes(body.stream_mode), None)


@router.post("/runs/wait", name="wait_for_new_run_without_thread")
@router.post("/threads/{thread_id}/runs/wait", openapi_extra=_ON_THREAD)
async def wait_for_new_run(thread: MaybeThread, body: bodies.NewRun, client: As, request: Request) -> Response:
    run = (await launch(client, thread, body)).run
    return Waiting(client, run.id, _locations(request, run, "/join"))


@router.get("/threads/{thread_id}/runs")
async def list_thread_runs(
    thread_id: str,
    client: As,
    status: str | None = None,
    limit: Annotated[bodies.Limit, Query()] = 10,
    offset: Annotated[bodies.Offset, Query()] = 0,
) -> Response:
    await client.thread(thread_id)
    runs = await client.service.runs(client.caller, user=client.user, before=None, thread=thread_id)
    found = [run for run in runs if status in (None, states.RUN_STATUS.get(run.status, "interrupted"))]
    return _reply([await states.as_run(client.service, run) for run in found[offset : offset + limit]])


@router.get("/threads/{thread_id}/runs/{run_id}")
async def get_thread_run(thread_id: str, run_id: str, client: As) -> Response:
    return _reply(await states.as_run(client.service, await client.run(thread_id, run_id)))


@router.get("/threads/{thread_id}/runs/{run_id}/join")
async def join_thread_run(thread_id: str, run_id: str, client: As, request: Request) -> Response:
    run = await client.run(thread_id, run_id)
    return Waiting(client, run.id, _locations(request, run, "/join"))


@router.get("/threads/{thread_id}/runs/{run_id}/stream", response_class=EventSourceResponse)
async def stream_thread_run(
    thread_id: str,
    run_id: str,
    client: As,
    request: Request,
    stream_mode: Annotated[list[str] | None, Query()] = None,
    after: Annotated[bodies.Offset, Query()] = 0,
    cancel_on_disconnect: bool = False,
    last_event_id: Annotated[str | None, Header()] = None,
) -> Response:
    run = await client.run(thread_id, run_id)
    bodies.refuse((cancel_on_disconnect, "cancel_on_disconnect", "Cancel the run instead."))
    return _stream(request, client, Launched(run, after), bodies.stream_modes(stream_mode), position_of(last_event_id))


@router.post("/threads/{thread_id}/runs/{run_id}/cancel", status_code=204)
async def cancel_thread_run(thread_id: str, run_id: str, client: As, action: str = "interrupt") -> None:
    run = await client.run(thread_id, run_id)
    bodies.refuse((action != "interrupt", "that action", "What a run did cannot be rolled back."))
    await client.service.control(client.caller, run.id, "cancel")
