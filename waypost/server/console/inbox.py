"""The inbox, and deciding requests: one at a time, or several that were listed first."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response

from waypost.errors import InvalidInput, WaypostError
from waypost.plain import digest, plain, text_or_boolean
from waypost.records import Request as Asked
from waypost.server.access import Caller
from waypost.server.console.cards import OnPage, cards_of
from waypost.server.console.forms import Filled, Mistakes, text_of
from waypost.server.console.paging import page_of
from waypost.server.console.rendering import Form, go_to, page
from waypost.server.errors import problem_of
from waypost.server.service import Served, Service, Who
from waypost.storage.listings import Order, Search
from waypost.tools.arguments import Misfit

router = APIRouter(include_in_schema=False)

MAX_AT_ONCE = 100

Action = Literal["approve", "edit", "reject", "answer", "resolve"]


@dataclass(frozen=True)
class FailedDecision:
    """A decision that was not taken. `at` has the errors that belong to a field, by its id."""

    action: str
    form: dict[str, str]
    error: str
    at: dict[str, str] = field(default_factory=dict)


@router.get("/console")
async def inbox(
    request: Request,
    service: Served,
    caller: Who,
    shown: OnPage,
    q: str = "",
    user: str = "",
    workflow: str = "",
    tool: str = "",
    show: Literal["waiting", "decided"] = "waiting",
    order: Order | None = None,
) -> Response:
    user, is_settled = user.strip(), show == "decided"
    order = order or ("newest" if is_settled else "oldest")
    search = Search(q.strip(), workflow, tool.strip(), settled=is_settled, to_decide=not is_settled, order=order)
    found = await page_of(request, search, lambda *where: service.inbox(caller, user or None, *where))
    return await page(
        request,
        "inbox.html",
        found=found,
        cards=await cards_of(service, caller, found.rows, shown),
        search=search,
        user=user,
        is_filtered=any((search.text, user, workflow, search.tool)),
        workflows=list(service.runner.workflows),
    )


async def _request_page(
    request: Request, service: Service, caller: Caller, request_id: str, status: int, tried: FailedDecision | None
) -> Response:
    cards = await cards_of(service, caller, [await service.request(caller, request_id)])
    return await page(request, "request.html", status, cards=cards, tried=tried)


@router.get("/console/requests/{request_id}")
async def one_request(request_id: str, request: Request, service: Served, caller: Who) -> Response:
    return await _request_page(request, service, caller, request_id, 200, None)


@router.post("/console/requests/{request_id}/{action}")
async def decide(
    request_id: str, action: Action, request: Request, service: Served, caller: Who, form: Form
) -> Response:
    asked = await service.request_to_decide(caller, request_id, action)
    try:
        await _decide(service, caller, asked, action, form)
    except WaypostError as error:
        problem = problem_of(error)
        tried = FailedDecision(action, form, problem.detail, dict(error.at) if isinstance(error, Mistakes) else {})
        return await _request_page(request, service, caller, asked.id, problem.status, tried)
    # Not back to the inbox, where the second half of a double click could land on the next request.
    return go_to(request, f"/requests/{asked.id}")


async def _decide(service: Service, caller: Caller, asked: Asked, action: Action, form: dict[str, str]) -> None:
    filled, given = None, dict[str, Any]()
    match action:
        case "edit":
            args = plain((filled := Filled(asked, form)).value)
            given["args"] = None if digest(args) == digest(asked.args) else args
        case "reject":
            given["reason"] = text_of(form, "reason") or None
        case "answer" if asked.kind in ("stuck", "approval"):
            if not (guidance := text_of(form, "guidance")):
                raise Mistakes({"guidance": "This cannot be left blank."})
            given["value"] = guidance
        case "answer":
            given["value"] = (filled := Filled(asked, form)).value
        case "resolve":
            outcome = given["outcome"] = form.get("outcome", "")
            if outcome == "happened" and (result := text_of(form, "result")):
                given["result"] = text_or_boolean(result)
    try:
        await service.decide(caller, asked.id, "approve" if action == "edit" else action, **given)
    except InvalidInput as error:
        at = filled.place(error.__context__.problems) if filled and isinstance(error.__context__, Misfit) else {}
        if not at or "" in at:
            raise
        raise Mistakes(at) from error


# Several at once


async def _selected(id: Annotated[list[str] | None, Query()] = None) -> list[str]:
    if not id or len(id) > MAX_AT_ONCE:
        raise InvalidInput(f"Select from 1 to {MAX_AT_ONCE} requests in the inbox, and then review them.")
    return list(dict.fromkeys(id))


Selected = Annotated[list[str], Depends(_selected)]


async def _several_page(
    request: Request, service: Service, caller: Caller, ids: list[str], failed: dict[str, FailedDecision]
) -> Response:
    cards = await cards_of(service, caller, [await service.request(caller, each) for each in ids])
    return await page(request, "several.html", 409 if failed else 200, cards=cards, failed=failed)


@router.get("/console/several")
async def review(request: Request, service: Served, caller: Who, ids: Selected) -> Response:
    return await _several_page(request, service, caller, ids, {})


@router.post("/console/several/{action}")
async def decide_several(
    action: Literal["approve", "reject"], request: Request, service: Served, caller: Who, ids: Selected, form: Form
) -> Response:
    """Each is decided on its own, so one that was settled meanwhile holds up no other."""
    failed: dict[str, FailedDecision] = {}
    found = [await service.request(caller, each) for each in ids]
    for asked in found:
        try:
            await _decide(service, caller, asked, action, form)
        except WaypostError as error:
            failed[asked.id] = FailedDecision(action, form, problem_of(error).detail)
    if all(caller.why_not_decide(each) and each.state == "open" for each in found):
        caller.need_to_decide(found[0])
    if failed:
        return await _several_page(request, service, caller, ids, failed)
    return go_to(request, "/several", id=ids)
