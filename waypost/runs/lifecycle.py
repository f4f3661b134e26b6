"""A run's changes of status. Each function is one transaction.

queued ──claim──► running ──release──► waiting | sleeping ──a wait is settled──► queued
                     └──► completed | failed | paused | queued (handed over)
"""

from typing import TYPE_CHECKING

from waypost import payloads
from waypost.errors import Busy, Incompatible, InvalidInput
from waypost.plain import dumps, loads, searchable
from waypost.records import ENDED, UNFINISHED
from waypost.storage import calls, items, requests, steps, waits
from waypost.storage.database import Row, Tx
from waypost.storage.liveness import Owner
from waypost.storage.runs import APP, RunTx

if TYPE_CHECKING:
    from waypost.graphs.definition import Definition

ON_THE_THREAD = "thread_id = :thread AND NOT (status = 'cancelled' AND is_held <> 0)"
"""The condition for a thread's runs, without those that were cancelled before their turn came."""


def is_orphan(row: Row, now: float, me: Owner) -> bool:
    """Running, with no live owner."""
    return row["status"] == "running" and (row["lease_until"] <= now or me.is_gone(row["owner"]))


def is_due(row: Row, now: float, me: Owner) -> bool:
    return (row["status"] == "queued" and not row["is_held"]) or is_orphan(row, now, me)


def check_code(run: RunTx, definition: "Definition") -> None:
    """Raise `Incompatible` if a node that is due, or a call that is still open, was made for other code."""
    from waypost.tools.gate import check_unchanged

    definition.check_stored(run.tx, run["thread_id"], run.id)
    for call in steps.open_call_of_each_tool(run.tx, run.id):
        try:
            tool = definition.tool_of(call)
        except LookupError:
            continue  # The gate checks it when the run comes to it.
        check_unchanged(run, call, tool)


def successor(run: RunTx) -> str | None:
    """A later run on the same thread."""
    sql = f"SELECT id FROM runs WHERE {ON_THE_THREAD} AND position > :position LIMIT 1"
    newer = run.tx.one(sql, thread=run["thread_id"], position=run["position"])
    return newer["id"] if newer else None


def revive(run: RunTx, definition: "Definition | None", me: Owner, by: str | None) -> None:
    """Make a run ready to be claimed, if it has anywhere to go."""
    status = run["status"]
    if status == "cancelled":
        raise InvalidInput(f"Run {run.id} was cancelled, which is final. Start a new run on its thread, or fork it.")
    if status == "completed":
        return
    if status == "running" and run["owner"] != me.id and not is_orphan(run, run.tx.now, me):
        raise Busy(
            f"Run {run.id} has a live owner, whose lease has {run['lease_until'] - run.tx.now:.0f} s left. "
            f"Wait for it, or `waypost pause {run.id}`."
        )
    if status == "failed" and (newer := successor(run)):
        raise InvalidInput(f"Run {run.id} cannot be resumed: its thread has gone on with run {newer}. Fork it.")
    if definition:
        check_code(run, definition)
    waits.fire(run)
    if status in ("paused", "failed"):
        run.set(error=None)
        run.move(payloads.Queued(is_resumed=True, by=by))
        waits.look_again(run)
    run.set(pause=0, paused_by=None)
    _revive_items(run, me, by)
    # An item that ended during the pause gave its place to nobody. A map that has returned may have resumed ones.
    for each in steps.newest(run.tx, run.id, ["map"]) if status == "paused" else ():
        wait = requests.standing(run, each.key, "items")
        if not each.is_open or (wait and wait.state == "armed"):
            items.fill(run, each.key)


def _revive_items(root: RunTx, me: Owner, by: str | None) -> None:
    for row in items.of(root.tx, root.id, statuses=("paused", "running")):
        item = root.other(row["id"])
        if item["status"] == "paused":
            revive(item, None, me, by)
            item.is_newly_due = not item["is_held"]
        elif item["pause"]:
            item.set(pause=0, paused_by=None)
            _revive_items(item, me, by)


def claim(run: RunTx, me: Owner, lease: float, kind: str) -> bool:
    """Take the run if it is due. The new fence shuts out every earlier owner."""
    if run["status"] in ("waiting", "sleeping"):
        waits.fire(run)
    was = run["status"]
    if not (is_due(run, run.tx.now, me) or (was == "running" and run["owner"] == me.id)):
        return False
    if run["pause"]:
        stop(run, "paused")
    elif run["starts_at"] and run["starts_at"] > run.tx.now + 0.001:
        run.move(payloads.Sleeping())
    elif not (was == "queued" and items.hold_for_money(run)):
        run.set(owner=me.id, fence=run["fence"] + 1, lease_until=run.tx.now + lease, error=None)
        run.move(payloads.Running(attempt=run["fence"], took_over=was == "running", kind=kind))
        return True
    return False


def park(run: RunTx, wait_ids: list[str], stop_as: str | None) -> bool:
    """Let go of a run that waits. False if a wait was settled meanwhile, and the owner must go on."""
    assert wait_ids, "A run must never wait for nothing."
    if run["pause"] or stop_as == "paused":
        stop(run, "paused")
    elif not requests.any_settled(run.tx, wait_ids):
        run.move(items.parked(run))
    elif stop_as:
        run.move(payloads.Queued())
    else:
        return False
    return True


def stop(run: RunTx, status: str) -> None:
    if run["root"] and status == "paused":  # Its root may have been resumed while it was stopping.
        status = "queued"
    if run["pause"] or status == "paused":
        run.move(payloads.Paused(by=run["paused_by"] if run["pause"] else None))
    else:
        run.move(payloads.Queued())


def leave(run: RunTx, error: str) -> None:
    """This code cannot go on with the run, so it is left for a worker that has the code that can."""
    run.set(error=searchable(error))
    stop(run, "queued")


def give_up(run: RunTx, error: str) -> None:
    """Nobody else will take up a run that was left. It waits on, if a person can still change its course."""
    if run["status"] == "queued" and requests.open_of(run.tx, run.id):
        run.set(error=None)
        run.move(payloads.Waiting())
    elif run["status"] == "queued":
        fail(run, error, "Incompatible")


def complete(run: RunTx, learns: bool) -> None:
    if dropped := next(iter(calls.approved(run)), None):
        raise Incompatible(
            f"Run {run.id} has an open call to {dropped.name}, which was approved and which its code no longer makes. "
            "Go on with the earlier code, or cancel the run."
        )
    close(run)
    run.set(phase=None)
    run.move(payloads.Completed())
    if learns:
        run.owe("learn")


def fail(run: RunTx, error: str, kind: str) -> None:
    """Requests leave the inbox, and a resume asks them afresh. An unknown outcome still needs its answer."""
    requests.close_open(run)
    _end_plan(run, "failed")
    run.set(error=searchable(error))
    run.move(payloads.Failed(error=error, kind=kind))


def close(run: RunTx, by: str | None = None) -> None:
    """The run will never go on, nor will its open maps. Only its writes with no outcome are still asked about."""
    requests.close_open(run)
    for wait in waits.withdraw(run):
        if str(wait.kind) == "items":
            cancel_items(run, by, wait.key)
    calls.doubt_unsettled(run)


def pause(run: RunTx, me: Owner, by: str | None) -> None:
    if run["status"] in ENDED:
        raise InvalidInput(f"Run {run.id} is {run['status']}, so there is nothing to pause.")
    # A user may lift her own pause. So another's takes its place, and hers never takes the place of another's.
    if not ((run["pause"] or run["status"] == "paused") and by == run["user_id"]):
        run.set(paused_by=by)
    if run["status"] == "running" and not is_orphan(run, run.tx.now, me):
        run.set(pause=1)
    elif run["status"] != "paused":
        run.set(fence=run["fence"] + 1)
        run.move(payloads.Paused(by=by))
    for row in items.of(run.tx, run.id, statuses=UNFINISHED):
        if not row["is_held"]:
            pause(run.other(row["id"]), me, by)


def cancel(run: RunTx, by: str | None) -> None:
    if run["status"] == "completed":
        raise InvalidInput(f"Run {run.id} is completed, so there is nothing to cancel.")
    if run["status"] != "cancelled":
        close(run, by)
        _end_plan(run, "pending")
        run.set(fence=run["fence"] + 1)
        run.move(payloads.Cancelled(by=by))
    cancel_items(run, by)


def cancel_items(run: RunTx, by: str | None, key: str | None = None) -> None:
    """With `key`, only those of that map."""
    for row in items.of(run.tx, run.id, key, (*UNFINISHED, "failed")):
        cancel(run.other(row["id"]), by)
    for id in items.with_items(run.tx, run.id, ("completed",), key):
        cancel_items(run.other(id), by)


def start_next_on_thread(run: RunTx, before: str) -> None:
    """A run has moved. If it has ended, the one that was queued behind it may begin."""
    if run["status"] in ENDED and before not in ENDED and not run["is_held"] and run["root"] is None:
        # Locked, so that one which is being cancelled at this moment is passed over.
        later = f"SELECT id, is_held FROM runs WHERE {ON_THE_THREAD} AND position > :position"
        sql = f"{later} ORDER BY position LIMIT 1 FOR UPDATE"
        if (row := run.tx.one(sql, thread=run["thread_id"], position=run["position"])) and row["is_held"]:
            close(run)
            run.other(row["id"]).release()


def due(tx: Tx, me: Owner, apps: list[str], limit: int) -> list[Row]:
    """The runs that should be running and have no live owner, oldest first."""
    mine = f"AND {APP} IN :names"
    select = "SELECT id, workflow, app, root, user_id, status, owner, lease_until, events FROM runs WHERE"
    running = tx.all(f"{select} status = 'running' {mine}", names=apps)
    gone = {owner: me.is_gone(owner) for owner in {row["owner"] for row in running}}
    orphans = [row for row in running if row["lease_until"] <= tx.now or gone[row["owner"]]]
    queued = f"{select} status = 'queued' AND is_held = 0 {mine} ORDER BY created_at LIMIT :limit"
    return (orphans + tx.all(queued, names=apps, limit=limit))[:limit]


def _end_plan(run: RunTx, state: str) -> None:
    if plan := loads(run["plan"]):
        run.set(plan=dumps([step | {"state": state} if step["state"] == "running" else step for step in plan]))
