"""The endpoints that follow a whole thread, and the commands that go with one of them."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response
from fastapi.exceptions import RequestValidationError
from pydantic import Field, ValidationError
from sse_starlette import EventSourceResponse, ServerSentEvent

from waypost.errors import AlreadyDecided, Expired, Forbidden, InvalidInput
from waypost.server import streams
from waypost.server.errors import Conflict, problem_of
from waypost.server.protocol import bodies, pauses
from waypost.server.protocol.channels import Channels, Subscription
from waypost.server.protocol.client import Client, ClientDep, reachable, reply
from waypost.server.protocol.feed import Wanted
from waypost.server.protocol.launching import asked_of, launch
from waypost.server.protocol.modes import Modes
from waypost.server.protocol.streaming import EVENTS_PER_RUN, of_thread, place_of, unsent
from waypost.server.shapes import Body
from waypost.storage import threads
from waypost.storage.database import Tx
from waypost.storage.runs import find_run

router = APIRouter(tags=["LangGraph"])

_KEPT = {"stream_mode": ["values", "messages-tuple"], "stream_subgraphs": True}
"""What a command's run keeps for streams, since a command does not say which its client will listen to."""


class Command(Body):
    id: int
    method: str
    params: dict[str, Any] = Field(default_factory=dict)


class Answer(Body):
    interrupt_id: str | None = None
    response: Any = None
    namespace: list[str] | None = None


class Answers(Answer):
    responses: list[Answer] | None = None
    update: Any = None
    goto: Any = None
    config: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    strict_resume: bool | None = None


async def _start(client: Client, name: str, params: dict[str, Any]) -> dict[str, Any]:
    """The hook takes a message that is sent during a run to replace that run, unless it says otherwise."""
    strategy = params.pop("multitaskStrategy", None) or "interrupt"
    body = bodies.NewRun.model_validate({"multitask_strategy": strategy, "if_not_exists": "create", **params, **_KEPT})
    return {"run_id": (await launch(client, name, body)).run.id}


async def _respond(client: Client, name: str, params: dict[str, Any]) -> dict[str, Any]:
    given, thread = Answers.model_validate(params), await client.thread(name)
    resume = {each.interrupt_id: each.response for each in given.responses or [given]}
    if not all(id and pauses.ID.fullmatch(id) for id in resume):
        raise Conflict("A response needs the interrupt_id of a pause that is open.")
    command = {"resume": resume, "update": given.update, "goto": given.goto}
    body = {"assistant_id": thread.metadata.get("graph_id", ""), "command": command, "config": given.config, **_KEPT}
    await launch(client, name, bodies.NewRun.model_validate(body))
    return {}


@router.post("/threads/{thread_id}/commands")
async def send_thread_command(thread_id: str, body: Command, client: ClientDep) -> Response:
    """A command that is refused is answered with the status 200 and an error, whose message clients show."""

    def refusal(code: str, message: str) -> Response:
        return reply({"type": "error", "id": body.id, "error": code, "message": message})

    if (handler := {"run.start": _start, "input.respond": _respond}.get(body.method)) is None:
        return refusal("unknown_command", "Waypost takes run.start and input.respond.")
    before = await client.find(thread_id)
    through = await client.service.read(lambda tx: _through(tx, before))
    try:
        result = await handler(client, thread_id, body.params)
    except ValidationError as error:
        return refusal("invalid_argument", problem_of(RequestValidationError(error.errors())).detail)
    except Forbidden as error:
        return refusal("permission_denied", str(error))
    except (AlreadyDecided, Expired, Conflict) as error:
        return refusal("no_such_interrupt" if handler is _respond else "invalid_argument", str(error))
    except InvalidInput as error:
        return refusal("invalid_argument", str(error))
    return reply({"type": "success", "id": body.id, "result": result, "meta": {"applied_through_seq": through}})


def _through(tx: Tx, thread: threads.Thread | None) -> int:
    """The number of the thread's last part before a command."""
    row = find_run(tx, thread.run_id) if thread and thread.run_id else None
    return row["position"] * EVENTS_PER_RUN + row["events"] if row else 0


@router.post("/threads/{thread_id}/stream/events", response_class=EventSourceResponse)
async def stream_thread_events(thread_id: str, body: Subscription, client: ClientDep) -> Response:
    """A client may ask before its first command has made the thread."""
    demanded = await client.allow("threads", "read", {"thread_id": thread_id})
    if thread := await client.find(thread_id):
        reachable(thread, thread_id, demanded)

    async def frames() -> AsyncIterator[ServerSentEvent]:
        channels = Channels(body)
        async with aclosing(of_thread(client, thread_id, demanded, body.wanted, body.since)) as parts:
            async for feed, part, order in parts:
                for event in channels.events(feed, part, order):
                    if order >= (body.since or 0):
                        yield streams.frame(event["method"], event)

    return streams.respond(frames())


@router.get("/threads/{thread_id}/stream", response_class=EventSourceResponse)
async def stream_thread(
    thread_id: str,
    client: ClientDep,
    stream_modes: Annotated[list[str] | None, Query()] = None,
    stream_mode: Annotated[list[str] | None, Query()] = None,
    last_event_id: Annotated[str | None, Header()] = None,
) -> Response:
    """What happens on the thread from now on, or from a `Last-Event-ID`, where "-" is its beginning."""
    demanded = await client.allow("threads", "read", {"thread_id": thread_id})
    thread = reachable(await client.find(thread_id), thread_id, demanded)
    kinds = bodies.listed(stream_modes or stream_mode) or ["run_modes"]
    bodies.refuse((set(kinds) - {"run_modes", "lifecycle"}, "that stream_mode", "Use run_modes or lifecycle."))
    now = await client.service.read(lambda tx: _through(tx, thread))
    last = place_of(last_event_id) or ((0, 0) if last_event_id == "-" else (now + 1, -1))

    async def frames() -> AsyncIterator[ServerSentEvent]:
        modes: dict[str, tuple[Modes, bool]] = {}
        async with aclosing(of_thread(client, thread_id, demanded, Wanted(True, True, True), last[0])) as parts:
            async for feed, part, order in parts:
                run, is_new = feed.run, order >= last[0]
                if run.id not in modes:
                    asked = await asked_of(client.service, run.id)
                    chosen = bodies.stream_modes(asked.get("stream_mode")) if "run_modes" in kinds else []
                    modes = {run.id: (Modes(run, chosen), asked.get("stream_subgraphs", False))}
                if part.kind == "began" and is_new:
                    yield streams.frame("metadata", {"run_id": run.id, "attempt": 1})
                if modes[run.id][1] or not part.namespace:
                    for each in unsent(modes[run.id][0], part, order, last):
                        yield each
                if part.kind == "stopped" and is_new:
                    yield streams.frame("metadata", {"run_id": run.id, "status": "run_done"})

    return streams.respond(frames())
