"""Which of a run's writes an undo would reverse, and marking those that it has."""

from waypost import payloads
from waypost.errors import InvalidInput
from waypost.records import Reversal
from waypost.storage import items, steps, views
from waypost.storage.database import Row, Tx
from waypost.storage.liveness import Owner
from waypost.storage.runs import RunTx, find_run
from waypost.storage.steps import UNSETTLED, Entry


def whole(tx: Tx, run_id: str) -> Row:
    """A run that can be undone. An item cannot, since its parent has used its result, and neither can an undo."""
    run = find_run(tx, run_id)
    if larger := run["undoes"] or run["root"]:
        raise InvalidInput(f"Run {run_id} is part of run {larger}, and cannot be undone by itself.")
    return run


def plan(tx: Tx, run_id: str, keys: list[str] | None = None) -> list[Reversal]:
    """The writes that happened or may have, newest first, with those of workers and items.

    With `keys`, only those made in these steps.
    """
    inside = None if keys is None else steps.inside(tx, run_id, keys)
    run = find_run(tx, run_id)
    family = [run_id, *items.family(tx, run_id, inside), *_kept_items(tx, run, inside)]
    made = [each for id in family for each in steps.newest(tx, id, ["tool"])]
    # Another saga's undo of a write may be under way, or be done and not yet marked.
    undos = {tuple(each.details["undoes"]): each for each in made if "undoes" in each.details}
    # A call that ran a graph did what the steps of that did, unless it has an undo of its own.
    bare = (each for each in made if each.effect == "write" and "undo" not in each.details)
    graphs = {(each.run_id, each.key) for each in bare if steps.has_run_graph(tx, each)}
    writes = [
        each
        for each in made
        if each.effect != "read"
        and (each.state in ("done", "undone") or _is_in_doubt(each))
        and "undoes" not in each.details
        if (each.run_id, each.key) not in graphs and (inside is None or each.run_id != run_id or each.key in inside)
    ]
    writes.sort(key=lambda each: (each.run_id == run_id and each.settled_seq) or 0)
    writes.sort(key=lambda each: each.started_at)
    return [
        _inherited(tx, run, each) or _reversal(each, None if keys is not None else undos.get((each.run_id, each.key)))
        for each in reversed(writes)
    ]


def is_writing(tx: Tx, run_id: str, me: Owner) -> bool:
    """Whether a process may still report the result of a write that the run or its items began."""
    calls = (each for id in (run_id, *items.family(tx, run_id)) for each in steps.still_open(tx, id))
    return any(
        each.effect != "read" and each.state in UNSETTLED and not (each.has_ended or me.is_gone(each.owner))
        for each in calls
    )


def mark(run: RunTx, place: tuple[str, str]) -> None:
    """Say that a call has been undone. Code that comes to it again still gets its result."""
    original = run.other(place[0])
    entry = steps.entries(run.tx, original.id, [place[1]])[-1]
    if entry.state == "done":
        undone = steps.follow(original, entry, "undone", is_current=False, output=entry.output, seconds=entry.seconds)
        original.emit(payloads.ToolUndone(**undone.named), entry.worker)


def _kept_items(tx: Tx, run: Row, keys: set[str] | None) -> list[str]:
    """A map that a fork only copied names the items of the run that made them."""
    maps = steps.newest(tx, run["id"], ["map"]) if run["parent"] else []
    kept = [each for each in maps if each.started_at < run["created_at"] and (keys is None or each.key in keys)]
    return [id for each in kept for item, _, _ in each.result or () for id in (item, *items.family(tx, item))]


def _inherited(tx: Tx, run: Row, call: Entry) -> Reversal | None:
    """The plan for a write that a fork only copied. Only the run that made it may undo it, or it is undone twice."""
    if not run["parent"] or call.started_at >= run["created_at"] or call.state == "undone":
        return None
    for earlier in steps.ancestors(run):
        for made in steps.entries(tx, earlier, [call.key]):
            if made.state == "undone" and made.started_at == call.started_at:
                return _reversal(made._replace(run_id=call.run_id), None)
    why = f"It was made before this run was forked from run {run['parent']}, whose undo reverses it."
    return Reversal(call.run_id, views.as_tool_call(call), "ask", why)


def _reversal(call: Entry, undo: Entry | None) -> Reversal:
    name, shown = call.details.get("undo"), views.as_tool_call(call)
    if call.state == "undone" or (undo and undo.state == "done"):
        return Reversal(call.run_id, shown, "none", "It has been undone.", name)
    if _is_in_doubt(call):
        return Reversal(call.run_id, shown, "ask", "Nobody knows whether it happened.", name)
    if undo and _is_in_doubt(undo):
        return Reversal(call.run_id, shown, "ask", "Nobody knows whether an earlier undo of it happened.", name)
    if call.details.get("is_unrecorded"):
        return Reversal(call.run_id, shown, "ask", "It was made in a node that release 0.1.0 began.")
    if name and call.details.get("status") == "error":
        return Reversal(call.run_id, shown, "ask", "It reported an error, so there may be nothing to undo.", name)
    return Reversal(call.run_id, shown, "undo" if name else "ask", "" if name else "It has no undo.", name)


def _is_in_doubt(call: Entry) -> bool:
    return call.state in (*UNSETTLED, "abandoned") or call.has_broken
