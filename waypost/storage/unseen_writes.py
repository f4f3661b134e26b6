"""Finds the writes that a thread's conversation does not show. A model might propose one again in other words.

An edit leaves out all that came after its checkpoint. A run that was stopped, or that failed, leaves out the graph
step that it was in.
"""

from waypost import payloads
from waypost.plain import loads
from waypost.storage import steps
from waypost.storage.database import Row, Tx
from waypost.storage.runs import RunTx, stored_events
from waypost.storage.steps import Entry

LeftOut = dict[str, int]
"""By a run's id, the number of its last event that the conversation shows."""
_CHECKPOINT = "SELECT id, run_id, step FROM checkpoints WHERE thread_id = :thread AND ns = ''"


def left_out_by(run: Row | RunTx) -> LeftOut:
    """What a run's edit, regenerate or rollback took out of the conversation."""
    left_out: LeftOut = (loads(run["fork"]) or {}).get("left_out", {})
    return left_out


def going_back(tx: Tx, thread_id: str, checkpoint_id: str, ancestors: list[str]) -> LeftOut:
    """What a branch from this checkpoint leaves out. The checkpoint may have been copied from another thread."""
    base = tx.one(f"{_CHECKPOINT} AND id = :id", thread=thread_id, id=checkpoint_id)
    left_out: LeftOut = {}
    for run in tx.all("SELECT id, fork FROM runs WHERE id IN :ids ORDER BY created_at", ids=ancestors or [""]):
        is_base = base is not None and run["id"] == base["run_id"]
        left_out = left_out_by(run) if is_base else left_out | {run["id"]: 0}
    return (_after(tx, base) if base else {}) | left_out


def after_stops(run: RunTx) -> LeftOut:
    """What was left out by the runs that did not complete, since the last that did."""
    if run["position"] == 1:
        return {}
    tx, thread = run.tx, run["thread_id"]
    before = "FROM runs WHERE thread_id = :thread AND position < :position"
    completed = f"SELECT position {before} AND status = 'completed' ORDER BY position DESC LIMIT 1"
    stopped = f"SELECT id, fork {before} AND position > COALESCE(({completed}), 0) ORDER BY position"
    left_out: LeftOut = {}
    for row in tx.all(stopped, thread=thread, position=run["position"]):
        left_out |= left_out_by(row) | _last_step_of(tx, thread, row["id"])
    return left_out


def is_unseen(tx: Tx, call: Entry) -> bool:
    """Whether an earlier run's write may have happened, and that run never told its graph so."""
    if call.state == "done" and not call.is_only_in_state:
        is_stopped = tx.one("SELECT 1 FROM runs WHERE id = :id AND status <> 'completed'", id=call.run_id)
        left_out = _last_step_of(tx, call.thread_id, call.run_id) if is_stopped else {}
        return call.seq > left_out.get(call.run_id, call.seq)
    return steps.is_in_doubt(tx, call)


def latest(tx: Tx, left_out: LeftOut, tool: str) -> Entry | None:
    """The last call to this tool, among what is left out, that happened or may have."""
    calls = (
        call
        for run_id, shown_until in reversed(left_out.items())
        for call in reversed(steps.writes_by(tx, run_id, tool))
        if call.seq > shown_until and not call.is_only_in_state
    )
    return next(
        (call for call in calls if call.state == "done" or call.has_broken or steps.is_in_doubt(tx, call)), None
    )


def _last_step_of(tx: Tx, thread_id: str, run_id: str) -> LeftOut:
    last = tx.one(f"{_CHECKPOINT} AND run_id = :id ORDER BY step DESC LIMIT 1", thread=thread_id, id=run_id)
    return _after(tx, last) if last else {run_id: 0}


def _after(tx: Tx, checkpoint: Row) -> LeftOut:
    """What a checkpoint's run did after it.

    Only a client's run has an event for each checkpoint. In any other, this is its last, and the next step's first
    node marks the place. A subgraph's node may pass for that one, which leaves out more, and so errs towards asking.
    """
    run_id = checkpoint["run_id"]
    for seq, stored in reversed(stored_events(tx, run_id, payloads.Checkpoint).items()):
        if stored.id == checkpoint["id"]:
            return {run_id: seq}
    if tx.one("SELECT 1 FROM runs WHERE id = :id AND status = 'completed'", id=run_id):
        return {}
    later = [seq for seq, node in stored_events(tx, run_id, payloads.Node).items() if node.step > checkpoint["step"]]
    return {run_id: min(later)} if later else {}
