"""Runs and threads in the shapes that LangGraph's clients read."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from waypost.nodes.drafts import without_drafts
from waypost.plain import digest, shown
from waypost.records import ENDED, Run, moment
from waypost.server.access import Caller
from waypost.server.protocol import history
from waypost.server.protocol.history import Snapshot
from waypost.server.protocol.pauses import pauses_of
from waypost.server.service import Service
from waypost.storage import threads
from waypost.storage.database import Row, Tx
from waypost.storage.runs import STEPS, find_run, kept_modes
from waypost.storage.threads import Thread

INTERRUPT = "__interrupt__"
GOING = ("queued", "running", "sleeping")
STOPS = ("waiting", "paused", *ENDED)
"""The statuses at which a client's stream ends, and the types of their events."""
_RUN_STATUS = dict.fromkeys(GOING, "pending") | {"running": "running", "completed": "success", "failed": "error"}
_THREAD_STATUS = dict.fromkeys(GOING, "busy") | {"waiting": "interrupted", "paused": "interrupted", "failed": "error"}


@dataclass(frozen=True)
class State:
    """A run as it stood at its event number `seq`, or a little later.

    `is_unkept` is true of a graph's run that no client started. Such a run keeps only its newest checkpoint.
    """

    run: Run
    seq: int
    snapshot: Snapshot | None
    is_unkept: bool

    @property
    def values(self) -> Any:
        return self.snapshot.values if self.snapshot else {}

    @property
    def said(self) -> frozenset[str]:
        return self.snapshot.said if self.snapshot else frozenset()

    @property
    def checkpoint_id(self) -> str | None:
        """One checkpoint can have several pauses in turn, so the id of a state that waits names those too."""
        return self.snapshot.id + pin_of([pause["id"] for pause in self.interrupts]) if self.snapshot else None

    @property
    def interrupts(self) -> list[dict[str, Any]]:
        return [pause.shown() for pause in pauses_of(self.run.pending)]

    @property
    def error(self) -> dict[str, str] | None:
        """A run that stopped with neither an answer nor a request must not look like a success."""
        run = self.run
        if run.status not in ("failed", "cancelled", "paused"):
            return None
        return {"error": f"Run{run.status.title()}", "message": run.error or f"Run {run.id} is {run.status}."}

    @property
    def result(self) -> Any:
        """What `wait` and `join` give."""
        if self.error:
            return {"__error__": self.error}
        if self.run.status != "waiting":
            return self.values
        return (self.values if isinstance(self.values, dict) else {}) | {INTERRUPT: self.interrupts}


def run_status(status: str) -> str:
    return _RUN_STATUS.get(status, "interrupted")


def thread_status(status: str | None) -> str:
    """`status` is that of the run which the thread stands at."""
    return _THREAD_STATUS.get(status or "", "idle")


def pin_of(pause_ids: list[str]) -> str:
    """The suffix that ties a checkpoint's id to these pauses."""
    return f"~{digest(pause_ids, size=6)}" if pause_ids else ""


async def state_of(service: Service, caller: Caller, run_id: str, *, subgraphs: bool = False) -> State:
    def look(tx: Tx) -> tuple[Row, Row | None, list[str]]:
        row = find_run(tx, run_id)
        return row, threads.newest_checkpoint(tx, row), kept_modes(tx, run_id)

    # The run is read first, so the state that is shown beside a pause is never older than the pause.
    seq = (await service.read(lambda tx: find_run(tx, run_id)))["events"]
    run = caller.view_of_run(await service.runner.get(run_id))
    row, newest, modes = await service.read(look)
    if history.workflow_of(service, run.workflow) is None and (run.messages or run.output is None):
        position = newest and (newest["position"] or row["position"])
        return State(run, seq, history.of_agent(run, position, is_last=True) if position else None, is_unkept=False)
    read = partial(history.of_graph, service, run, so_far=True, subgraphs=subgraphs)
    snapshot = await read(newest["id"]) if newest else None
    while newest and snapshot is None and (later := (await service.read(look))[1]) and later["id"] != newest["id"]:
        snapshot = await read((newest := later)["id"])  # It was replaced.
    if run.status == "completed" and run.output is not None:
        # An entrypoint's output is not its state, and a graph whose code is gone has nothing else to show.
        held = snapshot or history.of_agent(run, row["position"], is_last=True)
        snapshot = replace(held, values=shown(without_drafts(run.output)))
    return State(run, seq, snapshot, STEPS not in modes)


def checkpoint(thread: str, checkpoint_id: str | None) -> dict[str, Any]:
    return {"thread_id": thread, "checkpoint_ns": "", "checkpoint_id": checkpoint_id}


def as_thread_state(
    thread: Thread, snapshot: Snapshot | None, of_run: dict[str, Any], head: State | None
) -> dict[str, Any]:
    """LangGraph's `ThreadState`. `of_run` is its run's metadata. `head` is given only for the thread's newest state."""
    tasks, interrupts = snapshot.tasks if snapshot else [], head.interrupts if head else []
    if head and head.run.status == "cancelled":
        tasks = []
    elif head and head.run.status != "completed" and not any(task["is_due"] for task in tasks):
        tasks = [{"id": head.run.id, "name": head.run.phase or "__start__", "result": None, "is_due": True}]
    due = [task for task in tasks if task["is_due"]]
    blamed = next((task for task in due if task.get("has_paused")), due[0] if due else None)
    own = of_run | {"graph_id": thread.metadata.get("graph_id"), "thread_id": thread.name}
    id, parent_id = (snapshot.id, snapshot.parent_id) if snapshot else (None, None)
    id = head.checkpoint_id if head else id
    return {
        "values": snapshot.values if snapshot else {},
        "next": [task["name"] for task in due],
        "tasks": [
            {key: task.get(key) for key in ("id", "name", "path", "result", "checkpoint", "state")}
            | {"error": head.run.error if head and task is blamed else None}
            | {"interrupts": interrupts if task is blamed else []}
            for task in tasks
        ],
        "interrupts": interrupts,
        "checkpoint": checkpoint(thread.name, id),
        "parent_checkpoint": parent_id and checkpoint(thread.name, parent_id),
        "checkpoint_id": id,
        "parent_checkpoint_id": parent_id,
        "metadata": own | {"step": snapshot.step, "source": snapshot.source} if snapshot else {},
        "created_at": snapshot and snapshot.created_at,
    }


def as_thread(thread: Thread, state: State | None) -> dict[str, Any]:
    return {
        "thread_id": thread.name,
        "created_at": moment(thread.created_at).isoformat(),
        "updated_at": moment(thread.updated_at).isoformat(),
        "state_updated_at": moment(thread.state_updated_at).isoformat(),
        "metadata": thread.metadata,
        "config": {},
        "status": thread_status(state.run.status if state else thread.status),
        "values": state.values if state else {},
        "interrupts": {state.run.id: state.interrupts} if state and state.interrupts else {},
    }
