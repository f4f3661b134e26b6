"""The endpoints for runs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Body, Depends, Header, Query, Request, Response
from pydantic import Field
from sse_starlette import EventSourceResponse
from sse_starlette.sse import AppStatus

from waypost.errors import InvalidInput, NotFound
from waypost.plain import dumps
from waypost.records import ENDED, Run
from waypost.server import shapes, streams
from waypost.server.protocol import bodies, states, updating
from waypost.server.protocol.client import Client, ClientDep, reply, selected
from waypost.server.protocol.launching import ASKED, Launched, asked_of, launch
from waypost.server.protocol.streaming import Place, Waiting, of_run, place_of, waited

router = APIRouter(tags=["LangGraph"])

T = TypeVar("T")
Action = Literal["interrupt", "rollback"]


class Cancelling(shapes.Body):
    thread_id: str | None = None
    run_ids: Annotated[list[str] | None, Field(max_length=1000)] = None
    status: Literal["pending", "running", "all"] | None = None


async def _shown(client: Client, run: Run) -> dict[str, Any]:
    asked = await asked_of(client.service, run.id)
    return {
        "run_id": run.id,
        "thread_id": run.thread,
        "assistant_id": asked.get("assistant_id", run.workflow),
        "created_at": run.created_at.isoformat(),
        "updated_at": run.updated_at.isoformat(),
        "status": states.run_status(run.status),
        "metadata": asked["metadata"],
        "multitask_strategy": asked.get("strategy", "reject"),
        "kwargs": {"input": run.input, "context": run.context, "stream_mode": asked.get("stream_mode")},
    }


def _locations(run: Run, then: str | None) -> dict[str, str]:
    """Clients put their base URL in front of these, and that holds any prefix already."""
    path = f"/threads/{quote(run.thread, safe='')}/runs/{run.id}"
    return {"Content-Location": path, "Location": path + (then or "")}


async def _is_hidden(client: Client, run: Run) -> bool:
    return bool((await asked_of(client.service, run.id)).get("is_hidden"))


async def _hide(client: Client, run_id: str) -> None:
    hidden = dumps(await asked_of(client.service, run_id) | {"is_hidden": True}).encode()
    await client.service.runner.services.store.change(run_id, lambda held: held.put_value(ASKED, hidden), "metadata")


async def _roll_back(client: Client, run: Run) -> None:
    await updating.roll_back(client, run)
    await _hide(client, run.id)


async def _cancel_on_disconnect(client: Client, run_id: str, parts: AsyncIterator[T]) -> AsyncIterator[T]:
    """Cancel the run if the client goes while it is working, which is how a chat UI's Stop button reaches it."""
    service = client.service

    async def cancel() -> None:
        if (await service.runner.get(run_id)).status in states.GOING:
            await client.cancel_unless_ended(run_id)

    try:
        async for part in parts:
            yield part
    except (asyncio.CancelledError, GeneratorExit):
        # A server that stops drops its clients too, and they come back.
        if not (AppStatus.should_exit or service.background.stopping.is_set()):
            service.runner.services.spawn(cancel())
        raise


def _stream(
    client: Client, launched: Launched, modes: list[str], subgraphs: bool, last: Place | None, cancels: bool
) -> Response:
    query = urlencode({"stream_mode": modes, "after": launched.after, "subgraphs": subgraphs}, doseq=True)
    frames = of_run(client, launched, modes, subgraphs, last)
    frames = _cancel_on_disconnect(client, launched.run.id, frames) if cancels else frames
    return streams.respond(frames, _locations(launched.run, f"/stream?{query}"))


def _wait(client: Client, launched: Launched, cancels: bool) -> Response:
    parts = waited(client, launched)
    parts = _cancel_on_disconnect(client, launched.run.id, parts) if cancels else parts
    return Waiting(parts, _locations(launched.run, "/join"))


async def _thread_in_path(request: Request) -> str | None:
    return request.path_params.get("thread_id")


MaybeThread = Annotated[str | None, Depends(_thread_in_path)]
_ON_THREAD = {"parameters": [{"name": "thread_id", "in": "path", "required": True, "schema": {"type": "string"}}]}


@router.post("/runs", name="create_run_without_thread")
@router.post("/threads/{thread_id}/runs", openapi_extra=_ON_THREAD)
async def create_run(thread: MaybeThread, body: bodies.NewRun, client: ClientDep) -> Response:
    run = (await launch(client, thread, body)).run
    return reply(await _shown(client, run), _locations(run, None))


@router.post("/runs/batch")
async def create_runs(body: Annotated[list[bodies.NewRun], Body(max_length=100)], client: ClientDep) -> Response:
    """Each on a new thread. If one is refused, those before it are cancelled."""
    for each in body:
        each.check()
    runs: list[Run] = []
    try:
        for each in body:
            runs.append((await launch(client, None, each)).run)
    except Exception:
        for run in runs:
            await client.cancel_unless_ended(run.id)
        raise
    return reply([await _shown(client, run) for run in runs])


@router.post("/runs/stream", name="stream_new_run_without_thread", response_class=EventSourceResponse)
@router.post("/threads/{thread_id}/runs/stream", openapi_extra=_ON_THREAD, response_class=EventSourceResponse)
async def stream_new_run(thread: MaybeThread, body: bodies.NewRun, client: ClientDep) -> Response:
    launched = await launch(client, thread, body)
    return _stream(
        client,
        launched,
        bodies.stream_modes(body.stream_mode),
        bool(body.stream_subgraphs),
        None,
        body.on_disconnect == "cancel",
    )


@router.post("/runs/wait", name="wait_for_new_run_without_thread")
@router.post("/threads/{thread_id}/runs/wait", openapi_extra=_ON_THREAD)
async def wait_for_new_run(thread: MaybeThread, body: bodies.NewRun, client: ClientDep) -> Response:
    return _wait(client, await launch(client, thread, body), body.on_disconnect == "cancel")


@router.post("/runs/cancel", status_code=204)
async def cancel_runs(body: Cancelling, client: ClientDep, action: Action = "interrupt") -> None:
    """The named runs of a thread, or all of the user's that have this status."""
    if body.thread_id and body.run_ids and not body.status:
        runs = [await client.run(body.thread_id, id, "update", action=action) for id in body.run_ids]
    elif body.status and not (body.thread_id or body.run_ids):
        runs = []
        for status in [each for each in states.GOING if body.status in ("all", states.run_status(each))]:
            for run in await client.service.runner.runs(status, client.user):
                with suppress(NotFound):
                    runs.append(await client.run(run.thread, run.id, "update", action=action))
    else:
        raise InvalidInput("Give a thread_id with run_ids, or else a status.")
    for run in sorted(runs, key=lambda run: run.created_at, reverse=True):  # Or the next would begin meanwhile.
        if action == "interrupt":
            await client.cancel_unless_ended(run.id)
        elif run.status not in ENDED:
            await _roll_back(client, run)


@router.get("/threads/{thread_id}/runs")
async def list_thread_runs(
    thread_id: str,
    client: ClientDep,
    status: str | None = None,
    limit: Annotated[bodies.Limit, Query()] = 10,
    offset: Annotated[bodies.Offset, Query()] = 0,
    select: Annotated[list[str] | None, Query()] = None,
) -> Response:
    await client.thread(thread_id, "search", {"metadata": {}})
    runs = await client.service.runs(client.caller, user=client.user, before=None, thread=thread_id)
    found = [
        run for run in runs if status in (None, states.run_status(run.status)) and not await _is_hidden(client, run)
    ]
    return reply([selected(await _shown(client, run), bodies.listed(select)) for run in found[offset : offset + limit]])


@router.get("/threads/{thread_id}/runs/{run_id}")
async def get_thread_run(thread_id: str, run_id: str, client: ClientDep) -> Response:
    run = await client.run(thread_id, run_id)
    if await _is_hidden(client, run):
        raise NotFound(f"Run {run.id} was deleted. `waypost show {run.id}` still has its record.")
    return reply(await _shown(client, run))


@router.delete("/threads/{thread_id}/runs/{run_id}", status_code=204)
async def delete_thread_run(thread_id: str, run_id: str, client: ClientDep) -> None:
    """It is cancelled, and hidden from clients. Its record stays, since its thread's state stands on it."""
    run = await client.run(thread_id, run_id, "delete")
    if run.status not in ENDED:
        await client.cancel_unless_ended(run.id)
    await _hide(client, run.id)


async def _to_join(client: Client, thread: str, run_id: str, cancels: bool) -> Run:
    if cancels:
        await client.run(thread, run_id, "update", action="interrupt")
    return await client.run(thread, run_id)


@router.get("/threads/{thread_id}/runs/{run_id}/join")
async def join_thread_run(
    thread_id: str, run_id: str, client: ClientDep, cancel_on_disconnect: bool = False
) -> Response:
    run = await _to_join(client, thread_id, run_id, cancel_on_disconnect)
    return _wait(client, Launched(run), cancel_on_disconnect)


@router.get("/threads/{thread_id}/runs/{run_id}/stream", response_class=EventSourceResponse)
async def stream_thread_run(
    thread_id: str,
    run_id: str,
    client: ClientDep,
    stream_mode: Annotated[list[str] | None, Query()] = None,
    after: Annotated[bodies.Offset, Query()] = 0,
    subgraphs: bool | None = None,
    cancel_on_disconnect: bool = False,
    last_event_id: Annotated[str | None, Header()] = None,
) -> Response:
    launched = Launched(await _to_join(client, thread_id, run_id, cancel_on_disconnect), after)
    asked = await asked_of(client.service, launched.run.id)
    modes = bodies.stream_modes(bodies.listed(stream_mode) or asked.get("stream_mode"))
    subgraphs = bool(asked.get("stream_subgraphs")) if subgraphs is None else subgraphs
    return _stream(client, launched, modes, subgraphs, place_of(last_event_id), cancel_on_disconnect)


@router.post("/threads/{thread_id}/runs/{run_id}/cancel", status_code=204)
async def cancel_thread_run(thread_id: str, run_id: str, client: ClientDep, action: Action = "interrupt") -> None:
    run = await client.run(thread_id, run_id, "update", action=action)
    if action == "rollback":
        await _roll_back(client, run)
    else:
        await client.service.control(client.caller, run.id, "cancel")
