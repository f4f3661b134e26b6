"""A thread's earlier states, which clients list, show and branch from.

A graph's are its checkpoints: one for each step of a client's run, and the last of any other run.
An agent shows only messages, and has two for each run: one after the input, and one at the end.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from langgraph.types import StateSnapshot

from waypost import payloads
from waypost.errors import NotFound
from waypost.graphs import snapshots
from waypost.graphs.workflow import Workflow
from waypost.nodes.drafts import without_drafts
from waypost.plain import loads, shown
from waypost.records import Run
from waypost.runs.starting import thread_id
from waypost.server.service import Service
from waypost.storage import blobs, branches, threads
from waypost.storage.database import Tx
from waypost.storage.runs import read_value
from waypost.storage.threads import Thread

ORIGIN = "00000000-1"
"""The id of the empty state before a thread's first run."""


@dataclass(frozen=True)
class Mark:
    """The address of a state. `position` is its run's place on the thread. A branch begins from `checkpoint`."""

    id: str
    parent_id: str | None
    run_id: str
    position: int
    step: int
    checkpoint: str | None
    is_last: bool
    """Whether its run has no later one."""


@dataclass(frozen=True)
class Snapshot:
    """A thread's state at one moment. `said` has the ids of its messages, even those that `values` leaves out."""

    id: str
    parent_id: str | None
    step: int
    source: str
    created_at: str
    values: Any
    said: frozenset[str]
    tasks: list[dict[str, Any]] = field(default_factory=list)


def workflow_of(service: Service, name: str) -> Workflow | None:
    return found if isinstance(found := service.runner.workflows.get(name), Workflow) else None


async def marks(service: Service, thread: Thread) -> list[Mark]:
    """Newest first."""
    is_graph = workflow_of(service, thread.metadata.get("graph_id", "")) is not None
    return await service.read(
        lambda tx: (_of_graph if is_graph else _of_agent)(tx, thread)[::-1] if thread.run_id else []
    )


def _checkpoints(tx: Tx, thread: Thread) -> list[dict[str, Any]]:
    """A copied thread's first run stands for all the runs that it was copied from."""
    first = threads.runs_from(tx, thread.id, 0)[0]
    stand_in = {"run_id": first["id"], "position": first["position"]}
    names = ("id", "parent_id", "step", "run_id", "position")
    rows = threads.checkpoints(tx, thread.id)
    return [{name: row[name] for name in names} | ({} if row["position"] else stand_in) for row in rows]


def _of_graph(tx: Tx, thread: Thread) -> list[Mark]:
    rows = _checkpoints(tx, thread)
    ids = {row["id"] for row in rows}
    found: list[Mark] = []
    for row, later in zip(rows, [*rows[1:], None], strict=False):
        # A run that keeps only its last checkpoint has dropped that one's parent.
        parent = row["parent_id"] if row["parent_id"] in ids or row["parent_id"] is None else _last_id(found)
        is_last = later is None or later["run_id"] != row["run_id"]
        found.append(Mark(row["id"], parent, row["run_id"], row["position"], row["step"], row["id"], is_last))
    return found


def _of_agent(tx: Tx, thread: Thread) -> list[Mark]:
    follows, rows = branches.follows(tx, thread.id), _checkpoints(tx, thread)
    ends = {row["position"]: row for row in rows}
    found: list[Mark] = []
    for position, row in sorted(ends.items()):
        parent = f"{follows[position]:08d}-1" if position in follows else _last_id(found)
        run_id, asked = row["run_id"], f"{position:08d}-0"
        found += [
            Mark(asked, parent, run_id, position, 2 * position - 1, None, is_last=False),
            Mark(f"{position:08d}-1", asked, run_id, position, 2 * position, row["id"], is_last=True),
        ]
    return found


def _last_id(found: list[Mark]) -> str:
    return found[-1].id if found else ORIGIN


def find(found: list[Mark], checkpoint_id: str) -> Mark:
    """The mark with this id. A waiting state's id has a suffix from `states.pin_of`, which is ignored."""
    id = checkpoint_id.partition("~")[0]
    origin = Mark(ORIGIN, None, "", 0, -2, branches.EMPTY, is_last=True)
    if (mark := next((each for each in (*found, origin) if each.id == id), None)) is None:
        raise NotFound("This thread has no such checkpoint. Its history lists them.")
    return mark


async def at(service: Service, mark: Mark) -> Snapshot:
    if mark.id == ORIGIN:
        return Snapshot(ORIGIN, None, mark.step, "input", "", {}, frozenset())
    run = await service.runner.get(mark.run_id)
    if workflow_of(service, run.workflow):
        snapshot = await of_graph(service, run, mark.id) or of_agent(run, mark.position, is_last=True)
    else:
        snapshot = of_agent(run, mark.position, is_last=mark.is_last)
    return replace(snapshot, parent_id=mark.parent_id)


def of_agent(run: Run, position: int, *, is_last: bool) -> Snapshot:
    messages = run.messages
    if not is_last:
        messages = messages[: 1 + max((n for n, each in enumerate(messages) if each.type == "human"), default=-1)]
    is_structured = is_last and not isinstance(run.output, str | None)
    values = shown({"messages": messages} | ({"structured_response": run.output} if is_structured else {}))
    id, asked = f"{position:08d}-{int(is_last)}", f"{position:08d}-0"
    when = (run.updated_at if is_last else run.created_at).isoformat()
    return Snapshot(
        id,
        asked if is_last else None,
        2 * position - (not is_last),
        "loop",
        when,
        values,
        snapshots.message_ids({"messages": messages}),
    )


async def of_graph(
    service: Service, run: Run, checkpoint_id: str, *, so_far: bool = False, subgraphs: bool = False
) -> Snapshot | None:
    """None if the checkpoint is gone, or the run's code is."""
    workflow = await service.runner.code_for(run.id) or workflow_of(service, run.workflow)
    if not isinstance(workflow, Workflow):
        return None
    built = await workflow.for_reading(lambda: configurable_of(service, run.id))
    stored = thread_id(run.user or "", run.thread)
    # An agent's state holds its prompt and its unreviewed answers.
    opens = subgraphs and not built.agents
    state = await snapshots.read(built, service.db, stored, checkpoint_id, so_far=so_far, subgraphs=opens)
    if state.metadata is None:
        return None

    def visible(values: Any) -> Any:
        is_dict = isinstance(values, dict)
        return shown(without_drafts({k: v for k, v in values.items() if k not in built.hidden} if is_dict else values))

    def address(config: Any) -> dict[str, Any]:
        given = config["configurable"]
        return {"thread_id": run.thread} | {
            key: given[key] for key in ("checkpoint_ns", "checkpoint_id") if key in given
        }

    def inner(below: Any) -> dict[str, Any]:
        """A task's subgraph: its state if that was asked for, and otherwise its address."""
        if not isinstance(below, StateSnapshot):
            return {"state": None, "checkpoint": address(below) if below and not built.agents else None}
        state = below.metadata and {
            "values": visible(below.values),
            "next": list(below.next),
            "tasks": [
                {"id": task.id, "name": task.name, "has_paused": bool(task.interrupts)} | inner(task.state)
                for task in below.tasks
            ],
            "checkpoint": address(below.config),
            "metadata": {key: below.metadata.get(key) for key in ("step", "source")},
            "created_at": below.created_at,
        }
        return {"state": state or None, "checkpoint": None}

    tasks = [
        {"id": task.id, "name": task.name, "path": shown(task.path), "result": visible(task.result)}
        | inner(task.state)
        | {"is_due": task.name in state.next, "has_paused": bool(task.interrupts)}
        for task in state.tasks
    ]
    return Snapshot(
        id=checkpoint_id,
        parent_id=state.parent_config["configurable"]["checkpoint_id"] if state.parent_config else None,
        step=state.metadata["step"],
        source=state.metadata["source"],
        created_at=state.created_at or "",
        values={} if state.values is None else visible(state.values),
        said=snapshots.message_ids(state.values),
        tasks=tasks,
    )


async def configurable_of(service: Service, run_id: str | None) -> dict[str, Any]:
    return (run_id and loads(await service.read(lambda tx: read_value(tx, run_id, "configurable")))) or {}


async def before(service: Service, run: Run, seq: int) -> Snapshot | None:
    """The run's own state before its event number `seq`, if it has one."""
    if workflow_of(service, run.workflow) is None:
        return None
    row = await service.read(lambda tx: threads.last_event(tx, run.id, ("checkpoint",), seq))
    return await of_graph(service, run, loads(row["data"])["id"]) if row else None


async def unpacked(service: Service, run: Run, streamed: payloads.Stream) -> Any:
    """A subgraph's values from their event, which refers to their messages."""
    if (refs := streamed.refs) is None:
        return streamed.value
    found = await service.read(lambda tx: blobs.read(tx, thread_id(run.user or "", run.thread), refs))
    messages = [blobs.decode_message(found[ref]) for ref in blobs.unfold(refs, found)]
    return streamed.value | shown(without_drafts({"messages": messages}))
