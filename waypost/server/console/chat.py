"""Chat: starting a run, the conversations so far, and going on with one."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from waypost.drawing.timeline import Entry, Reading
from waypost.errors import Busy, InvalidInput, WaypostError
from waypost.plain import digest, from_json, shown
from waypost.records import Run, declared_answer
from waypost.server.access import Caller
from waypost.server.console.cards import OnPage, Shown, cards_of, input_of
from waypost.server.console.forms import text_of
from waypost.server.console.paging import SIZE, page_of
from waypost.server.console.rendering import Form, go_to, page
from waypost.server.console.runs import status_of, watch
from waypost.server.errors import problem_of
from waypost.server.service import Served, Service, Who
from waypost.storage import listings
from waypost.storage.listings import Listed, Search

router = APIRouter(include_in_schema=False)

TURNS, MAX_TURNS = 20, 400
_STILL_WORKING = "Your last message is still being worked on. Send this once that ends, or stop it."


@dataclass(frozen=True)
class Turn:
    """One run of a conversation. It has no entries if the page shows this version already."""

    id: str
    version: str
    entries: Sequence[Entry] = ()


async def _start_page(
    request: Request, service: Service, caller: Caller, status: int, form: dict[str, str], error: str | None
) -> Response:
    earlier = await page_of(
        request,
        Search(order="newest"),
        lambda *where: service.read(lambda tx: listings.conversations(tx, caller.name, *where)),
    )
    return await page(
        request,
        "start.html",
        status,
        workflows=list(service.runner.workflows.values()),
        found=earlier,
        status_of=status_of,
        form=form,
        error=error,
        start_key=secrets.token_hex(8),
    )


@router.get("/console/chat")
async def new_chat(request: Request, service: Served, caller: Who) -> Response:
    return await _start_page(request, service, caller, 200, {}, None)


@router.post("/console/chat")
async def start(request: Request, service: Served, caller: Who, form: Form) -> Response:
    try:
        context = from_json(text_of(form, "context") or "{}", "The context")
        if not isinstance(context, dict):
            raise InvalidInput('The context must be a JSON object, such as {"shop": "north"}.')
        run = await service.start(
            caller,
            form.get("workflow", ""),
            from_json(form.get("text", ""), "The input") if form.get("is_json") else _message(form),
            user=text_of(form, "user") or None,
            context=context,
            key=digest(form) if form.get("key") else None,
            wants_tokens=True,
        )
    except WaypostError as error:
        problem = problem_of(error)
        return await _start_page(request, service, caller, problem.status, form, problem.detail)
    return go_to(request, f"/chat/{run.id}")


def _message(form: dict[str, str]) -> str:
    if not (text := text_of(form, "text")):
        raise InvalidInput("The message is blank. Write something first.")
    return text


def _chat_entries(run: Run, reading: Reading) -> list[Entry]:
    """The part of a run's timeline that belongs in a conversation."""
    # A message that a guard has masked comes again under the same id.
    latest = {each.ref: each for each in reading.entries if each.kind == "said"}
    told = [
        each
        for each in reading.entries
        if (each.kind == "said" and each.label != "note" and not each.worker and latest[each.ref] is each)
        or each.kind in ("call", "task", "request", "decision")
        or (each.kind in ("result", "report") and each.tone == "bad" and not each.is_minor)
        or each.label in ("vote", "undone")
        or (each.kind == "stop" and each.tone == "bad")
    ]
    # A graph of the user's own has no events for its messages, so they come from its input and its last state.
    labels = {each.label for each in told if each.kind == "said"}
    if "user" not in labels:
        told.insert(0, Entry(0, run.created_at, None, "said", "user", detail=input_of(run)))
    if "answer" not in labels and run.status == "completed":
        asked = max((place for place, each in enumerate(run.messages) if each.type == "human"), default=-1)
        replies = [each.text for each in run.messages[asked + 1 :] if each.type == "ai" and each.text.strip()]
        # A structured response comes by a tool call, so no reply holds it.
        is_said = run.messages and run.messages[-1].type == "ai"
        if not is_said and (result := declared_answer(run.output)) is not None:
            replies.append(shown(result))
        for reply in replies or [shown(run.output)]:
            told.append(Entry(0, run.updated_at, None, "said", "answer", detail=reply))
    return told


async def _turn(service: Service, caller: Caller, listed: Listed, on_page: Shown) -> Turn:
    version = digest(listed.id, listed.updated_at.isoformat(), size=6)
    if version in on_page.has:
        return Turn(listed.id, version)
    reading = Reading(await service.events(caller, listed.id))
    run = await service.run(caller, listed.id)
    waited_for = {each.id for each in run.pending}
    return Turn(run.id, version, [each for each in _chat_entries(run, reading) if each.ref not in waited_for])


async def _chat_page(
    request: Request,
    service: Service,
    caller: Caller,
    run_id: str,
    on_page: Shown,
    most: int = TURNS,
    draft: str = "",
    error: WaypostError | None = None,
) -> Response:
    """The thread that a run is on, up to its latest run."""
    run = await service.own_run(caller, run_id)
    found = await service.read(lambda tx: listings.turns(tx, run.id, most + 1, and_later=True))
    watched = await watch(service, caller, found[-1].id if found else run.id)
    if watched.status in ("waiting", "sleeping", "paused", "failed"):
        # Whoever lets the run go on, and from wherever, its reply streams to this page.
        await service.expect_follower(watched.run.id)
    problem = error and problem_of(error)
    return await page(
        request,
        "chat.html",
        problem.status if problem else 200,
        watched=watched,
        run=watched.run,
        turns=[await _turn(service, caller, each, on_page) for each in found[-most:]],
        more=min(most + TURNS, MAX_TURNS) if len(found) > most else None,
        most=most,
        cards=await cards_of(service, caller, watched.run.pending[:SIZE], Shown(has=on_page.has)),
        draft=draft,
        error=problem and problem.detail,
    )


@router.get("/console/chat/{run_id}")
async def chat(
    run_id: str,
    request: Request,
    service: Served,
    caller: Who,
    on_page: OnPage,
    turns: Annotated[int, Query(ge=1, le=MAX_TURNS)] = TURNS,
) -> Response:
    return await _chat_page(request, service, caller, run_id, on_page, turns)


@router.post("/console/chat/{run_id}")
async def say(run_id: str, request: Request, service: Served, caller: Who, form: Form) -> Response:
    last = await service.own_run(caller, run_id)
    try:
        if last.user is None:
            raise InvalidInput("This run has no user, so its thread cannot go on here. Start a new chat.")
        run = await service.start(
            caller,
            last.workflow,
            text := _message(form),
            user=last.user,
            thread=last.thread,
            # A double click is one run, and another message from another tab is not taken for it.
            key=digest(last.id, text),
            roles=last.roles if caller.is_admin else None,
            context=last.context if caller.is_admin else None,
            wants_tokens=True,
        )
    except WaypostError as error:
        why = Busy(_STILL_WORKING) if isinstance(error, Busy) else error
        return await _chat_page(request, service, caller, last.id, Shown(), draft=form.get("text", ""), error=why)
    return go_to(request, f"/chat/{run.id}")
