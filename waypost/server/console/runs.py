"""The list of runs, a run's page, and what controls a run."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, get_args

from fastapi import APIRouter, Header, Query, Request, Response
from markupsafe import Markup

from waypost.drawing import graph_svg
from waypost.drawing.timeline import Items, Reading
from waypost.errors import InvalidInput, NotFound
from waypost.plain import digest, from_json, shown, text_or_boolean
from waypost.records import ENDED, Run, Status
from waypost.server import streams
from waypost.server.access import Caller
from waypost.server.console.cards import OnPage, cards_of
from waypost.server.console.forms import text_of
from waypost.server.console.paging import SIZE, page_of
from waypost.server.console.rendering import Form, go_to, page
from waypost.server.service import Control, Served, Service, Who
from waypost.storage import access_log, listings
from waypost.storage.listings import Listed, Search

if TYPE_CHECKING:
    from langchain_core.runnables.graph import Graph

router = APIRouter(include_in_schema=False)

FIRST_ITEMS = 8
_ITEMS_FIRST = ("waiting", "failed", "paused", "running", "sleeping", "queued", "cancelled", "completed")


@dataclass(frozen=True)
class Watched:
    """What a run's page and its chat both show. Its stream goes on from the event numbered `seq`."""

    run: Run
    reading: Reading
    seq: int
    status: str
    trouble: str | None
    controls: list[Control]


async def watch(service: Service, caller: Caller, run_id: str) -> Watched:
    """The events are read first, so that the stream can miss none."""
    events = await service.events(caller, run_id)
    run = await service.run(caller, run_id)
    listed = await service.read(lambda tx: listings.some_runs(tx, [run.id]))
    status = status_of(listed[run.id]) if listed and listed[run.id].status == run.status else run.status
    fitting: dict[Control, bool] = {
        "pause": status in ("queued", "running", "sleeping"),
        "resume": status in ("paused", "failed"),
        "cancel": status not in ENDED,
    }
    controls = [verb for verb, fits in fitting.items() if fits and caller.may_control(run, verb)]
    return Watched(run, Reading(events), events[-1].seq if events else 0, status, service.trouble(run), controls)


def status_of(run: Listed) -> str:
    return "pausing" if run.is_pausing and run.status == "running" else run.status


@router.get("/console/runs")
async def runs(
    request: Request,
    service: Served,
    caller: Who,
    q: str = "",
    status: str = "",
    workflow: str = "",
    user: str = "",
    root: str = "",
) -> Response:
    whose = caller.listing(user.strip() or None)
    search = Search(q.strip(), workflow, status=status, root=root, order="oldest" if root else "newest")
    found = await page_of(request, search, lambda *where: service.read(lambda tx: listings.runs(tx, whose, *where)))
    await service.record_reads(caller, "list", {run.id: run.user for run in found.rows})
    return await page(
        request,
        "runs.html",
        found=found,
        search=search,
        user=user.strip(),
        statuses=get_args(Status),
        workflows=list(service.runner.workflows),
        status_of=status_of,
    )


def _current_nodes(diagram: "Graph", watched: Watched) -> list[str | None]:
    """The workers that have a task, or else the node that the run is at."""
    if watched.run.status in ENDED:
        return []
    # A team's workers are its last nodes, so a worker wins over a node of the same name.
    ids = {node.name: id for id, node in diagram.nodes.items()}
    tasks = [each.worker for each in watched.reading.busy.values() if each.kind == "task"]
    if workers := [ids[name] for name in tasks if name in ids]:
        return [*workers]
    nodes = [each.name for each in watched.reading.entries if each.label == "node" and not each.worker]
    # While an agent works inside a node, the run's phase is that agent's.
    return [watched.run.phase] if watched.run.phase in diagram.nodes else nodes[-1:]


async def _items(service: Service, caller: Caller, run: Run) -> list[Listed]:
    """The first few of a run's items, beginning with those that need someone."""
    whose, found = caller.listing(None), list[Listed]()
    for status in sorted(run.progress, key=_ITEMS_FIRST.index):
        if (room := FIRST_ITEMS - len(found)) > 0:
            search = Search(status=status, root=run.id)
            found += await service.read(partial(listings.runs, user=whose, after=None, limit=room, search=search))
    await service.record_reads(caller, "list", {each.id: each.user for each in found})
    return found


@router.get("/console/runs/{run_id}")
async def one_run(run_id: str, request: Request, service: Served, caller: Who, on_page: OnPage) -> Response:
    watched = await watch(service, caller, run_id)
    run, graph = watched.run, None
    if not run.undoes and (definition := await service.runner.code_for(run.id)):
        diagram = definition.diagram()
        graph = Markup(graph_svg(diagram, *_current_nodes(diagram, watched)))
    return await page(
        request,
        "run.html",
        watched=watched,
        run=run,
        graph=graph,
        output=shown(run.output),
        cards=await cards_of(service, caller, run.pending[:SIZE], on_page),
        progress=Items(run.progress),
        items=await _items(service, caller, run),
        topics=await service.read(lambda tx: listings.awaited_topics(tx, run.id)) if caller.is_admin else {},
        status_of=status_of,
        readers=await service.read(lambda tx: access_log.listed(tx, run.id, None, 10)) if caller.reads_all else [],
    )


@router.get("/console/runs/{run_id}/prompt")
async def prompt(run_id: str, request: Request, service: Served, caller: Who, key: str) -> Response:
    run = await service.run(caller, run_id)
    if not (calls := await service.prompts(caller, run, key)):
        raise NotFound("This run has no such model call on record.")
    return await page(request, "prompt.html", run=run, call=calls[0], shown=shown)


@router.get("/console/runs/{run_id}/stream")
async def stream(
    run_id: str,
    service: Served,
    caller: Who,
    after: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**31)] = None,
) -> Response:
    run = await service.run(caller, run_id)
    return streams.respond(streams.of_run(service, caller, run, last_event_id or after, True, unnamed=True))


async def _undo_plan(service: Service, caller: Caller, run_id: str) -> dict[str, Any]:
    """`listed` names the writes in the plan, so that an undo applies only to what was shown."""
    run = await service.run(caller, run_id)
    caller.need_auditor("see what an undo would do")
    plan = await service.runner.undo_plan(run.id)
    return {"run": run, "plan": plan, "listed": digest([[*each.place, each.action] for each in plan])}


@router.get("/console/runs/{run_id}/undo")
async def confirm_undo(run_id: str, request: Request, service: Served, caller: Who) -> Response:
    return await page(request, "undo.html", has_changed=False, **await _undo_plan(service, caller, run_id))


@router.post("/console/runs/{run_id}/undo")
async def undo(run_id: str, request: Request, service: Served, caller: Who, form: Form) -> Response:
    now = await _undo_plan(service, caller, run_id)
    if form.get("listed", now["listed"]) != now["listed"]:
        return await page(request, "undo.html", 409, has_changed=True, **now)
    return go_to(request, f"/runs/{(await service.undo(caller, run_id)).id}")


@router.post("/console/runs/{run_id}/signal")
async def signal(run_id: str, request: Request, service: Served, caller: Who, form: Form) -> Response:
    run = await service.run(caller, run_id)
    if not (text := text_of(form, "value")):
        raise InvalidInput("The signal is blank. Write its value first.")
    value = from_json(text, "The signal") if form.get("is_json") else text_or_boolean(text)
    # With the wait's id as the key, a double click does not leave a second signal for the next wait.
    await service.send(caller, form.get("topic", ""), value, run.user, form.get("wait"))
    return go_to(request, f"/runs/{run.id}")


@router.post("/console/runs/{run_id}/{verb}")
async def control(run_id: str, verb: Control, request: Request, service: Served, caller: Who, form: Form) -> Response:
    run = await service.control(caller, run_id, verb)
    return go_to(request, f"/{'chat' if form.get('page') == 'chat' else 'runs'}/{run.id}")
