"""The console's files and its smaller pages: schedules, memories and usage. `ROUTERS` has all of its pages."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from starlette.responses import FileResponse

from waypost.errors import NotFound
from waypost.server.console import chat, inbox, runs
from waypost.server.console.rendering import STATIC, Form, go_to, page
from waypost.server.service import Served, Who

router = APIRouter(include_in_schema=False)
ROUTERS = (router, inbox.router, runs.router, chat.router)

MEMORIES = 50
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in STATIC.iterdir() if path.suffix in _TYPES}


@router.get("/")
async def home(request: Request) -> Response:
    return go_to(request, "")


@router.get("/console/static/{name}")
async def static(name: str) -> Response:
    if name not in _FILES:
        raise NotFound("There is no such file.")
    return FileResponse(_FILES[name], media_type=_TYPES[_FILES[name].suffix])


@router.get("/console/schedules")
async def schedules(request: Request, service: Served, caller: Who) -> Response:
    caller.need_auditor("list schedules")
    return await page(request, "schedules.html", schedules=await service.runner.schedules())


@router.post("/console/schedules/delete")
async def unschedule(request: Request, service: Served, caller: Who, form: Form) -> Response:
    caller.need_admin("delete a schedule")
    await service.runner.unschedule(form.get("name", ""))
    return go_to(request, "/schedules")


@router.get("/console/memories")
async def memories(
    request: Request,
    service: Served,
    caller: Who,
    user: str = "",
    query: str = "",
    start: Annotated[int, Query(ge=0, le=10**6)] = 0,
) -> Response:
    user, query = user.strip() or caller.name, query.strip()
    items = (await service.memories(caller, user, query, start + MEMORIES + 1))[start:]
    return await page(
        request,
        "memories.html",
        items=items[:MEMORIES],
        user=user,
        query=query,
        previous=max(start - MEMORIES, 0) if start else None,
        next=start + MEMORIES if len(items) > MEMORIES else None,
    )


@router.get("/console/memories/forget")
async def confirm_forgetting(request: Request, service: Served, caller: Who, user: str = "") -> Response:
    user = await service.memory_owner(caller, user or None, "memory")
    return await page(request, "forget.html", user=user, number=len(await service.runner.memory.list(user)))


@router.post("/console/memories/forget")
async def forget(request: Request, service: Served, caller: Who, form: Form) -> Response:
    user = caller.acting_for(form.get("user") or None)
    await service.forget(caller, user)
    return go_to(request, "/memories", user="" if user == caller.name else user)


@router.post("/console/memories/{memory_id}/delete")
async def delete_memory(memory_id: str, request: Request, service: Served, caller: Who, form: Form) -> Response:
    user = caller.acting_for(form.get("user") or None)
    await service.delete_memory(caller, user, memory_id)
    return go_to(request, "/memories", user="" if user == caller.name else user)


@router.get("/console/usage")
async def usage(
    request: Request,
    service: Served,
    caller: Who,
    user: str = "",
    days: Annotated[int, Query(ge=2, le=366)] = 30,
) -> Response:
    found = await service.usage(caller, user.strip() or None, days)
    return await page(request, "usage.html", days=found, user=user.strip())
