"""LangGraph's crons, as schedules. Only an admin sets one, since it goes on spending after its token is revoked."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from uuid import uuid4

from fastapi import APIRouter, Response
from pydantic import Field

from waypost.errors import NotFound
from waypost.plain import dumps, loads, plain, shorten
from waypost.records import Schedule
from waypost.server.protocol import bodies, launching
from waypost.server.protocol.client import Client, ClientDep, contains, reply, selected
from waypost.server.protocol.project_auth import passes
from waypost.server.service import Service
from waypost.server.shapes import Body, Moment
from waypost.storage.branches import Start
from waypost.storage.threads import Thread

router = APIRouter(tags=["LangGraph"])

_CRON = "cron"
"""Names the value that holds a cron as its client sent it. Its schedule's name is this, a colon, and its id."""
_NEVER = datetime(2000, 1, 1, tzinfo=UTC)


class Timing(Body):
    schedule: str | None = None
    timezone: str | None = None
    end_time: Moment | None = None
    enabled: bool | None = None
    on_run_completed: Literal["delete", "keep"] | None = None


class NewCron(Timing, bodies.RunOptions):
    assistant_id: str
    schedule: str


class CronChanges(Timing, bodies.RunOptions):
    pass


class CronCount(Body):
    assistant_id: str | None = None
    thread_id: str | None = None
    enabled: bool | None = None
    metadata: dict[str, Any] | None = None


class CronSearch(CronCount, bodies.Page):
    sort_by: Annotated[
        str | None, Field(pattern=r"^(cron_id|assistant_id|thread_id|next_run_date|end_time|\w+ed_at)$")
    ] = None


def _sent(schedule: Schedule) -> dict[str, Any]:
    return dict(loads(schedule.options["values"][_CRON]))


def _shown(schedule: Schedule) -> dict[str, Any]:
    sent = _sent(schedule)
    times = {"created_at": schedule.created_at, "updated_at": schedule.updated_at, "next_run_date": schedule.next_at}
    return {
        "cron_id": schedule.name.partition(":")[2],
        "thread_id": schedule.options.get("thread"),
        "user_id": schedule.user,
        "payload": {key: value for key, value in sent.items() if key not in Timing.model_fields},
        "metadata": sent.get("metadata") or {},
        "enabled": sent.get("enabled") is not False,
        **{key: sent.get(key) for key in ("assistant_id", "schedule", "timezone", "end_time")},
        **{key: time and time.isoformat() for key, time in times.items()},
    }


async def _of_user(service: Service, user: str) -> list[Schedule]:
    return [each for each in await service.runner.schedules(user) if _CRON in each.options["values"]]


async def on_thread(service: Service, thread: Thread) -> list[Schedule]:
    return [each for each in await _of_user(service, thread.user) if each.options.get("thread") == thread.name]


async def _find(client: Client, id: str, action: str) -> Schedule:
    demanded = await client.allow("crons", action, {"cron_id": id})
    for each in await _of_user(client.service, client.user):
        if each.name == f"{_CRON}:{id}" and passes(_shown(each)["metadata"], demanded):
            return each
    raise NotFound(f"There is no cron {shorten(id, 60)!r} of yours. POST /runs/crons/search lists them.")


async def _save(client: Client, id: str, name: str | None, body: NewCron) -> Response:
    client.caller.need_admin("set a cron")
    bodies.refuse((body.on_run_completed == "delete", "that on_run_completed", "`waypost prune` deletes old runs."))
    run = bodies.NewRun.model_validate(body.model_dump(exclude=set(Timing.model_fields), exclude_unset=True))
    run.check()
    bodies.refuse((run.interrupt_before or run.interrupt_after, "a cron's breakpoints", "Compile them into the graph."))
    spec, _ = await launching.checked_spec(client, name, run)
    thread = await client.thread(name) if name else None
    bodies.refuse((run.multitask_strategy == "rollback", "rollback in a cron", "Use interrupt."))
    options = launching.options_for(client, thread, spec, run.multitask_strategy or "enqueue", Start())
    options["values"][_CRON] = dumps(plain(body.model_dump(exclude_unset=True))).encode()
    schedule = await client.service.runner.schedule(
        f"{_CRON}:{id}",
        spec.assistant.graph_id,
        body.schedule,
        input=spec.body.input,
        timezone=body.timezone or "UTC",
        until=_NEVER if body.enabled is False else body.end_time,
        context=options.pop("checked_context"),
        by=client.caller.name,
        **options,
    )
    return reply(_shown(schedule))


async def _matching(client: Client, body: CronCount) -> list[dict[str, Any]]:
    demanded = await client.allow("crons", "search", body.model_dump())
    wanted = body.model_dump(include=set(CronCount.model_fields), exclude_none=True)
    found = map(_shown, await _of_user(client.service, client.user))
    return [each for each in found if contains(each, wanted) and passes(each["metadata"], demanded)]


@router.post("/runs/crons")
async def create_cron(body: NewCron, client: ClientDep) -> Response:
    return await _save(client, str(uuid4()), None, body)


@router.post("/threads/{thread_id}/runs/crons")
async def create_thread_cron(thread_id: str, body: NewCron, client: ClientDep) -> Response:
    return await _save(client, str(uuid4()), thread_id, body)


@router.post("/runs/crons/search")
async def search_crons(body: CronSearch, client: ClientDep) -> Response:
    found = await _matching(client, body)
    found.sort(key=lambda each: each.get(body.sort_by or "created_at") or "", reverse=body.sort_order != "asc")
    return reply([selected(each, body.select) for each in body.cut(found)])


@router.post("/runs/crons/count")
async def count_crons(body: CronCount, client: ClientDep) -> int:
    return len(await _matching(client, body))


@router.get("/runs/crons/{cron_id}")
async def get_cron(cron_id: str, client: ClientDep) -> Response:
    return reply(_shown(await _find(client, cron_id, "read")))


@router.patch("/runs/crons/{cron_id}")
async def update_cron(cron_id: str, body: CronChanges, client: ClientDep) -> Response:
    held = await _find(client, cron_id, "update")
    changed = _sent(held) | body.model_dump(exclude_unset=True)
    changed["metadata"] = _shown(held)["metadata"] | (body.metadata or {})
    return await _save(client, cron_id, held.options.get("thread"), NewCron.model_validate(changed))


@router.delete("/runs/crons/{cron_id}", status_code=204)
async def delete_cron(cron_id: str, client: ClientDep) -> None:
    held = await _find(client, cron_id, "delete")
    client.caller.need_admin("delete a cron")
    await client.service.runner.unschedule(held.name)
