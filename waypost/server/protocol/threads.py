"""The endpoints for threads and their states. A thread belongs to its user."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal
from uuid import uuid4

from fastapi import APIRouter, Query, Response
from pydantic import Field

from waypost.errors import NotFound
from waypost.plain import plain
from waypost.server.protocol import bodies, deleting, history, states, tickets, updating
from waypost.server.protocol.client import Client, ClientDep, contains, reply, selected
from waypost.server.protocol.launching import asked_of
from waypost.server.protocol.project_auth import passes
from waypost.server.shapes import Body
from waypost.storage import threads
from waypost.storage.database import Tx
from waypost.storage.threads import Thread

router = APIRouter(tags=["LangGraph"], lifespan=deleting.expiring)


class ThreadChanges(Body):
    metadata: dict[str, Any] | None = None
    ttl: bodies.Lifetime | None = None


class Update(Body):
    values: Any = None
    as_node: str | None = None


class SuperstepUpdate(Update):
    command: None = None


class Superstep(Body):
    updates: Annotated[list[SuperstepUpdate], Field(max_length=100)]


class NewThread(ThreadChanges):
    supersteps: Annotated[list[Superstep] | None, Field(max_length=100)] = None
    thread_id: Annotated[str | None, Field(min_length=1, max_length=1000, pattern="^[^/]+$")] = None
    if_exists: Literal["raise", "do_nothing"] | None = None


class ThreadCount(Body):
    metadata: dict[str, Any] | None = None
    values: dict[str, Any] | None = None
    status: Literal["idle", "busy", "interrupted", "error"] | None = None
    ids: list[str] | None = None


class ThreadSearch(ThreadCount, bodies.Page):
    sort_by: Literal["thread_id", "status", "created_at", "updated_at", "state_updated_at"] | None = None
    extract: Annotated[dict[str, str] | None, Field(max_length=10)] = None


class Pruning(Body):
    thread_ids: Annotated[list[str], Field(max_length=1000)]
    strategy: str = "delete"


class History(Body):
    limit: bodies.Limit = 10
    before: bodies.Checkpoint | bodies.Config | str | None = None
    checkpoint: bodies.Checkpoint | None = None
    metadata: dict[str, Any] | None = None
    select: list[str] | None = None


class StateAt(Body):
    checkpoint: bodies.Checkpoint
    subgraphs: bool | None = None
    select: list[str] | None = None


class StateUpdate(Update):
    checkpoint: bodies.Checkpoint | None = None
    checkpoint_id: str | None = None


async def _latest(client: Client, thread: Thread, subgraphs: bool = False) -> states.State | None:
    if thread.run_id is None:
        return None
    return await states.state_of(client.service, client.caller, thread.run_id, subgraphs=subgraphs)


async def _metadata_of(client: Client, run_id: str | None) -> dict[str, Any]:
    return ((await asked_of(client.service, run_id))["metadata"] or {}) | {"run_id": run_id} if run_id else {}


async def _shown(client: Client, thread: Thread, select: list[str] | None = None) -> dict[str, Any]:
    state = await _latest(client, thread)
    if state and (not select or "interrupts" in select):
        await tickets.was_read(client, thread, state.run.pending)
    return states.as_thread(thread, state)


async def _changed(client: Client, thread: Thread) -> Response:
    """The thread after a change. This reply does not count as having read its pause; see `tickets`."""
    thread = await client.find(thread.name) or thread
    return reply(states.as_thread(thread, await _latest(client, thread)))


async def _matching(client: Client, body: ThreadCount) -> list[Thread]:
    value = body.model_dump() | {"metadata": body.metadata or {}}
    demanded = await client.allow("threads", "search", value)
    found = [
        thread
        for thread in await client.service.read(lambda tx: threads.of_user(tx, client.user))
        if not thread.is_deleted
        and contains(thread.metadata, value["metadata"])
        and passes(thread.metadata, demanded)
        and body.status in (None, states.thread_status(thread.status))
        and (body.ids is None or thread.name in body.ids)
    ]
    return [each for each in found if not body.values or await _has_values(client, each, body.values)]


async def _has_values(client: Client, thread: Thread, values: dict[str, Any]) -> bool:
    with suppress(NotFound):  # It was deleted meanwhile.
        state = await _latest(client, thread)
        return state is not None and contains(state.values, values)
    return False


def _extracted(value: Any, path: str) -> Any:
    """What a path such as "values.messages[-1].content" leads to, or None."""
    for key, index in re.findall(r"([^.\[\]]+)|\[(-?\d{1,9})\]", path):
        try:
            value = value[key or int(index)]
        except (LookupError, TypeError):
            return None
    return value


@router.post("/threads")
async def create_thread(client: ClientDep, body: NewThread | None = None) -> Response:
    body = body or NewThread()
    name = body.thread_id or str(uuid4())
    thread = await client.create_thread(name, body.metadata or {}, body.if_exists or "raise", body.ttl)
    updates = [each for step in body.supersteps or () for each in step.updates] if thread.run_id is None else []
    for each in updates:
        await updating.update(client, await client.thread(thread.name, "update"), each.values, each.as_node, None)
    return await _changed(client, thread)


@router.post("/threads/search")
async def search_threads(body: ThreadSearch, client: ClientDep) -> Response:
    def rank(thread: Thread) -> Any:
        by = body.sort_by or "created_at"
        if by == "status":
            return states.thread_status(thread.status)
        return thread.name if by == "thread_id" else getattr(thread, by)

    page = body.cut(sorted(await _matching(client, body), key=rank, reverse=body.sort_order != "asc"))
    await client.service.record_reads(client.caller, "list", {each.run_id: client.user for each in page if each.run_id})
    found = []
    for thread in page:
        with suppress(NotFound):  # It was deleted meanwhile.
            shown = await _shown(client, thread, body.select)
            extracted = {name: _extracted(shown, path) for name, path in (body.extract or {}).items()}
            found.append(selected(shown, body.select) | ({"extracted": extracted} if extracted else {}))
    return reply(found)


@router.post("/threads/count")
async def count_threads(body: ThreadCount, client: ClientDep) -> int:
    return len(await _matching(client, body))


@router.post("/threads/prune")
async def prune_threads(body: Pruning, client: ClientDep) -> dict[str, int]:
    bodies.refuse((body.strategy != "delete", "that strategy", "A thread's record goes whole or not at all."))
    count = 0
    for name in body.thread_ids:
        with suppress(NotFound):
            await delete_thread(name, client)
            count += 1
    return {"pruned_count": count}


@router.get("/threads/{thread_id}")
async def get_thread(thread_id: str, client: ClientDep) -> Response:
    return reply(await _shown(client, await client.thread(thread_id)))


@router.patch("/threads/{thread_id}")
async def update_thread(thread_id: str, body: ThreadChanges, client: ClientDep) -> Response:
    value = {"metadata": body.metadata or {}} | body.model_dump(include={"ttl"}, exclude_none=True)
    thread = await client.thread(thread_id, "update", value)

    def change(tx: Tx) -> None:
        threads.add_metadata(tx, thread, plain(value["metadata"]))
        if body.ttl:
            threads.expire_in(tx, thread.id, body.ttl.seconds)

    await client.service.db.write(change, "thread")
    return await _changed(client, thread)


@router.delete("/threads/{thread_id}", status_code=204)
async def delete_thread(thread_id: str, client: ClientDep) -> None:
    await deleting.delete(client, await client.thread(thread_id, "delete"))


@router.post("/threads/{thread_id}/copy")
async def copy_thread(thread_id: str, client: ClientDep) -> Response:
    return await _changed(client, await updating.copy(client, await client.thread(thread_id)))


async def _state(
    client: Client, thread: Thread, mark: history.Mark | None, head: states.State | None
) -> dict[str, Any]:
    """The state at a mark, or with none the thread's newest."""
    snapshot = head.snapshot if head else None
    if mark is None or (snapshot and snapshot.id == mark.id):
        snapshot = replace(snapshot, parent_id=mark.parent_id) if snapshot and mark else snapshot
        return states.as_thread_state(thread, snapshot, await _metadata_of(client, thread.run_id), head)
    await client.service.record_reads(client.caller, "run", {mark.run_id: client.user} if mark.run_id else {})
    snapshot = await history.at(client.service, mark)
    return states.as_thread_state(thread, snapshot, await _metadata_of(client, mark.run_id), None)


async def _note_reading(client: Client, thread: Thread, head: states.State | None, *shown: dict[str, Any]) -> None:
    """Note that the caller saw the pause. Call it last, so that a slow request is not counted as reading time."""
    if head and any(state["interrupts"] for state in shown):
        await tickets.was_read(client, thread, head.run.pending)


@router.get("/threads/{thread_id}/state")
async def get_thread_state(thread_id: str, client: ClientDep, subgraphs: bool = False) -> Response:
    return await _read_state(client, thread_id, None, subgraphs)


async def _read_state(client: Client, name: str, checkpoint_id: str | None, subgraphs: bool) -> Response:
    thread = await client.thread(name)
    head = await _latest(client, thread, subgraphs)
    mark = history.find(await history.marks(client.service, thread), checkpoint_id) if checkpoint_id else None
    state = await _state(client, thread, mark, head)
    await _note_reading(client, thread, head, state)
    return reply(state)


@router.post("/threads/{thread_id}/state")
async def update_thread_state(thread_id: str, body: StateUpdate, client: ClientDep) -> Response:
    thread = await client.thread(thread_id, "update", {"metadata": {}})
    at = body.checkpoint or bodies.Checkpoint()
    instead = "A decision holds only for what was shown. Update the outer graph's state, which ends the pause."
    bodies.refuse((at.checkpoint_ns, "an update of a subgraph's state", instead))
    named = body.checkpoint_id or at.checkpoint_id
    state = await updating.update(client, thread, body.values, body.as_node, named)
    checkpoint = states.checkpoint(thread_id, state.checkpoint_id)
    return reply({"checkpoint": checkpoint, "configurable": checkpoint, "checkpoint_id": state.checkpoint_id})


@router.get("/threads/{thread_id}/state/{checkpoint_id}")
async def get_thread_state_by_id(
    thread_id: str, checkpoint_id: str, client: ClientDep, subgraphs: bool = False
) -> Response:
    return await _read_state(client, thread_id, checkpoint_id, subgraphs)


@router.post("/threads/{thread_id}/state/checkpoint")
async def get_thread_state_at(thread_id: str, body: StateAt, client: ClientDep) -> Response:
    if not body.checkpoint.checkpoint_ns:
        return await _read_state(client, thread_id, body.checkpoint.checkpoint_id, bool(body.subgraphs))
    if not (found := await _of_subgraph(client, await client.thread(thread_id), body.checkpoint)):
        raise NotFound("A subgraph keeps only its newest state, until its node ends. The thread's tasks have those.")
    return reply(found[0])


async def _of_subgraph(client: Client, thread: Thread, at: bodies.Checkpoint) -> list[dict[str, Any]]:
    """The state at this address, if there is one."""
    head = await _latest(client, thread, subgraphs=True)
    wanted = at.model_dump(include={"checkpoint_ns", "checkpoint_id"}, exclude_none=True)
    tasks = list((await _state(client, thread, None, head))["tasks"])
    while tasks:
        if state := (task := tasks.pop())["state"]:
            below = [each | {"interrupts": task["interrupts"] * each["has_paused"]} for each in state["tasks"]]
            if contains(state["checkpoint"], wanted):
                return [state | {"tasks": below, "interrupts": task["interrupts"]}]
            tasks += below
    return []


@router.post("/threads/{thread_id}/history")
async def get_thread_history(thread_id: str, body: History, client: ClientDep) -> Response:
    match body.before:
        case bodies.Config(configurable=given):
            before = given.get("checkpoint_id") and str(given["checkpoint_id"])
        case bodies.Checkpoint(checkpoint_id=before) | before:
            pass
    thread, at = await client.thread(thread_id), body.checkpoint or bodies.Checkpoint()
    if at.checkpoint_ns:
        return reply([] if before else await _of_subgraph(client, thread, at))
    head, marks = await _latest(client, thread), await history.marks(client.service, thread)
    if before:
        step = history.find(marks, before).step
        marks = [mark for mark in marks if mark.step < step]
    elif at.checkpoint_id and marks:
        marks = [history.find(marks, at.checkpoint_id)]
    found = []
    for mark in marks:
        if contains((state := await _state(client, thread, mark, head))["metadata"], body.metadata or {}):
            found.append(state)
        if len(found) == body.limit:
            break
    await _note_reading(client, thread, head, *found)
    return reply(found)


@router.get("/threads/{thread_id}/history")
async def list_thread_history(
    thread_id: str, client: ClientDep, limit: Annotated[bodies.Limit, Query()] = 10, before: str | None = None
) -> Response:
    return await get_thread_history(thread_id, History(limit=limit, before=before), client)
