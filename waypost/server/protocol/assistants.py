"""Assistants. Each workflow is one, which answers to its name, and clients can store more with other options."""

import time
from collections.abc import Callable
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4, uuid5

from fastapi import APIRouter, Response
from pydantic import Field

from waypost.errors import Forbidden, InvalidInput, NotFound
from waypost.graphs.definition import Definition
from waypost.plain import plain, shorten
from waypost.projects.project import ProjectGraph
from waypost.records import moment
from waypost.server.errors import Conflict
from waypost.server.protocol import bodies, shapes
from waypost.server.protocol.client import Client, ClientDep, contains, reply, selected
from waypost.server.protocol.options import check_options, options_in
from waypost.server.protocol.project_auth import Filter, passes
from waypost.server.shapes import Body
from waypost.storage import assistants
from waypost.storage.assistants import SHARED, Assistant
from waypost.storage.database import Tx
from waypost.storage.runs import searchable

router = APIRouter(tags=["LangGraph"])

MAX_PER_OWNER = 1000
MAX_VERSIONS = 1000
_STARTED = time.time()
_GRAPH_IDS = UUID("6ba7b821-9dad-11d1-80b4-00c04fd430c8")
"""LangGraph's server derives the id of a graph's assistant from this and its name, and apps hold such ids."""


class Changes(Body):
    graph_id: str | None = None
    name: str | None = None
    description: str | None = None
    config: bodies.Config | None = None
    context: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None


class NewAssistant(Changes):
    graph_id: str
    assistant_id: Annotated[str | None, Field(pattern=r"^[\w.~-]{1,100}$")] = None
    if_exists: Literal["raise", "do_nothing"] | None = None


class AssistantCount(Body):
    metadata: dict[str, Any] | None = None
    graph_id: str | None = None
    name: str | None = None


class AssistantSearch(AssistantCount, bodies.Page):
    sort_by: Literal["assistant_id", "graph_id", "name", "created_at", "updated_at"] | None = None


class VersionSearch(bodies.Page):
    metadata: dict[str, Any] | None = None


class Version(Body):
    version: int


def _built_in(definition: Definition) -> Assistant:
    names = {"graph_id": definition.name, "name": definition.name, "description": definition.description}
    fields = names | {"config": {}, "context": {}, "metadata": {"created_by": "system"}}
    id = str(uuid5(_GRAPH_IDS, definition.name)) if isinstance(definition, ProjectGraph) else definition.name
    return Assistant(id, SHARED, fields, 1, _STARTED, _STARTED)


def _built_in_named(client: Client, id: str) -> Assistant | None:
    found = map(_built_in, client.service.runner.workflows.values())
    return next((each for each in found if id in (each.id, each.graph_id)), None)


def _shown(assistant: Assistant) -> dict[str, Any]:
    times = {name: moment(getattr(assistant, name)).isoformat() for name in ("created_at", "updated_at")}
    return {"assistant_id": assistant.id, **assistant.fields, "version": assistant.version, **times}


async def find(client: Client, id: str, demanded: Filter) -> Assistant:
    workflows = client.service.runner.workflows
    if own := _built_in_named(client, id):
        found = [own]
    else:
        found = await client.service.read(lambda tx: assistants.of_user(tx, client.user, searchable(id) or "/"))
    if not (found and passes(found[0].metadata, demanded)):
        raise NotFound(f"There is no assistant {shorten(id, 60)!r}. Each of these is one: {', '.join(workflows)}.")
    return found[0]


async def for_run(client: Client, id: str) -> Assistant:
    """Whoever may start a run may use a workflow's own assistant, as on LangGraph's server."""
    return _built_in_named(client, id) or await _read(client, id)


async def _read(client: Client, id: str) -> Assistant:
    return await find(client, id, await client.allow("assistants", "read", {"assistant_id": id, "metadata": {}}))


async def _definition(client: Client, id: str) -> Definition:
    return client.service.workflow((await _read(client, id)).graph_id)


async def to_change(client: Client, id: str, action: str, value: dict[str, Any]) -> Assistant:
    value["assistant_id"] = id
    assistant = await find(client, id, await client.allow("assistants", action, value))
    if _built_in_named(client, id):
        raise Forbidden(f"Assistant {id} is its workflow's own, and changes only with the code. Create another.")
    if assistant.owner == SHARED:
        client.caller.need_admin("change an assistant that everybody uses")
    return assistant


def _checked(client: Client, fields: dict[str, Any]) -> dict[str, Any]:
    client.service.workflow(fields["graph_id"])
    check_options(client, options_in(fields["config"], fields["context"]))
    return dict(plain({name: fields[name] for name in Changes.model_fields}))


async def _matching(client: Client, body: AssistantCount) -> list[Assistant]:
    value = body.model_dump() | {"metadata": body.metadata or {}}
    demanded = await client.allow("assistants", "search", value)
    stored = await client.service.read(lambda tx: assistants.of_user(tx, client.user))
    return [
        each
        for each in (*map(_built_in, client.service.runner.workflows.values()), *stored)
        if body.graph_id in (None, each.graph_id)
        and (body.name or "").casefold() in each.fields["name"].casefold()
        and contains(each.metadata, value["metadata"])
        and passes(each.metadata, demanded)
    ]


async def _write(client: Client, id: str, work: Callable[[Tx], Assistant]) -> Response:
    def locked(tx: Tx) -> Assistant:
        assistants.lock(tx, id)
        return work(tx)

    return reply(_shown(await client.service.db.write(locked, "assistant")))


@router.post("/assistants")
async def create_assistant(body: NewAssistant, client: ClientDep) -> Response:
    id = body.assistant_id or str(uuid4())
    blank: dict[str, Any] = {"config": {}, "context": {}, "metadata": {}, "description": None}
    value = {"assistant_id": id, "name": "Untitled", **blank, **body.model_dump(exclude_none=True, exclude_unset=True)}
    demanded = await client.allow("assistants", "create", value)
    fields = _checked(client, value)
    owner = SHARED if client.caller.is_admin and client.user == client.caller.name else client.user

    def create(tx: Tx) -> Assistant:
        held = assistants.of_user(tx, client.user)
        if same := _built_in_named(client, id) or next((each for each in held if each.id == id), None):
            if body.if_exists == "do_nothing" and passes(same.metadata, demanded):
                return same
            raise Conflict('That assistant exists already. To use it, send if_exists="do_nothing".')
        if sum(each.owner == owner for each in held) >= MAX_PER_OWNER:
            raise InvalidInput(f"You have {MAX_PER_OWNER:,} assistants, which is the limit. Delete some.")
        return assistants.add_version(tx, owner, id, fields)

    return await _write(client, id, create)


@router.post("/assistants/search")
async def search_assistants(body: AssistantSearch, client: ClientDep) -> Response:
    found = [_shown(each) for each in await _matching(client, body)]
    found.sort(key=lambda each: each["assistant_id"])
    found.sort(key=lambda each: each[body.sort_by or "created_at"], reverse=body.sort_order != "asc")
    end = body.offset + body.limit
    more = {"X-Pagination-Next": str(end)} if end < len(found) else None
    return reply([selected(each, body.select) for each in body.cut(found)], more)


@router.post("/assistants/count")
async def count_assistants(body: AssistantCount, client: ClientDep) -> int:
    return len(await _matching(client, body))


@router.get("/assistants/{assistant_id}")
async def get_assistant(assistant_id: str, client: ClientDep) -> Response:
    return reply(_shown(await _read(client, assistant_id)))


@router.patch("/assistants/{assistant_id}")
async def update_assistant(assistant_id: str, body: Changes, client: ClientDep) -> Response:
    value = {"metadata": {}, **body.model_dump(exclude_none=True, exclude_unset=True)}
    owner = (await to_change(client, assistant_id, "update", value)).owner

    def update(tx: Tx) -> Assistant:
        held = _current(tx, owner, assistant_id)
        if len(assistants.versions(tx, owner, assistant_id)) >= MAX_VERSIONS:
            raise InvalidInput(f"This assistant has {MAX_VERSIONS:,} versions, which is the limit. Create another.")
        fields = {**held.fields, **value, "metadata": {**held.metadata, **value["metadata"]}}
        return assistants.add_version(tx, owner, assistant_id, _checked(client, fields))

    return await _write(client, assistant_id, update)


def _current(tx: Tx, owner: str, id: str) -> Assistant:
    if not (found := [each for each in assistants.of_user(tx, owner, id) if each.owner == owner]):
        raise NotFound(f"Assistant {id} was deleted meanwhile. Create it again.")
    return found[0]


@router.post("/assistants/{assistant_id}/versions")
async def list_assistant_versions(assistant_id: str, body: VersionSearch, client: ClientDep) -> Response:
    held = await _read(client, assistant_id)
    found = await client.service.read(lambda tx: assistants.versions(tx, held.owner, held.id)) or [held]
    return reply(body.cut([_shown(each) for each in found if contains(each.metadata, body.metadata or {})]))


@router.post("/assistants/{assistant_id}/latest")
async def set_assistant_version(assistant_id: str, body: Version, client: ClientDep) -> Response:
    owner = (await to_change(client, assistant_id, "update", {"version": body.version, "metadata": {}})).owner

    def choose(tx: Tx) -> Assistant:
        if body.version not in [each.version for each in assistants.versions(tx, owner, assistant_id)]:
            raise NotFound(f"Assistant {assistant_id} has no version {body.version}. Its versions list them.")
        assistants.make_current(tx, owner, assistant_id, body.version)
        return _current(tx, owner, assistant_id)

    return await _write(client, assistant_id, choose)


@router.get("/assistants/{assistant_id}/graph")
async def get_assistant_graph(assistant_id: str, client: ClientDep, xray: str = "false") -> Response:
    depth = int(xray) if xray.isdecimal() and len(xray) < 4 else xray.lower() == "true"
    return reply(shapes.drawing(await _definition(client, assistant_id), depth))


@router.get("/assistants/{assistant_id}/schemas")
async def get_assistant_schemas(assistant_id: str, client: ClientDep) -> Response:
    return reply(shapes.schemas(await _definition(client, assistant_id)))


@router.get("/assistants/{assistant_id}/subgraphs")
async def get_assistant_subgraphs(assistant_id: str, client: ClientDep, recurse: bool = False) -> Response:
    return reply(shapes.subgraphs(await _definition(client, assistant_id), None, recurse))


@router.get("/assistants/{assistant_id}/subgraphs/{namespace}")
async def get_assistant_subgraph(
    assistant_id: str, namespace: str, client: ClientDep, recurse: bool = False
) -> Response:
    return reply(shapes.subgraphs(await _definition(client, assistant_id), namespace, recurse))
