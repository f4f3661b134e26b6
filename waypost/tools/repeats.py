"""Whether a new write could do again what an earlier one did. If so, the gate asks a person, and gives the reason."""

from waypost.plain import shorten
from waypost.storage import branches, steps, unseen_writes
from waypost.storage.runs import RunTx
from waypost.storage.steps import Entry
from waypost.tools.admission import Call
from waypost.tools.definition import Tool

_MARK_IT = "If the tool is meant to be repeated, mark it tool(repeatable=True)."
_MARK_READ = 'If the tool only looks things up, give it effect="read".'


def is_checked(run: RunTx, tool: Tool) -> bool:
    """A LangChain tool may be repeated, as under LangGraph, unless the graph has lost sight of an earlier call."""
    has_past = bool(run["fork"]) or run["position"] > 1
    return tool.effect != "read" and (not tool.repeatable or (tool.is_foreign and has_past))


def warning(run: RunTx, call: Call, twins: list[Entry]) -> str | None:
    """Why this call could be a repeat. `twins` are the earlier calls with the same arguments."""
    reason = _repeat(run, call.tool, twins) or _reworded(run, call)
    return f"{reason} {_MARK_READ}" if reason and call.tool.is_foreign and not call.tool.approval else reason


def is_for_its_user(run: RunTx, tool: Tool) -> bool:
    """Whether a chat's own user confirms the repeat of a tool that has no gate. A new thread would call it unasked.

    That ends once someone else has acted in the thread, since the state that the user goes back to may hold a yes.
    """
    return tool.is_foreign and tool.repeatable and branches.is_only_its_users(run)


def _repeat(run: RunTx, tool: Tool, twins: list[Entry]) -> str | None:
    if tool.repeatable:
        twins = [twin for twin in twins if _is_forgotten(run, twin)]
    here = {twin.state for twin in twins if twin.run_id == run.id}
    if "done" in here:
        return f"{tool.name} already succeeded with these arguments in this run; this would do it again. {_MARK_IT}"
    if any(twin.state == "done" and twin.run_id in steps.ancestors(run) for twin in twins):
        return f"{tool.name} already succeeded with these arguments before this run branched; this would do it again."
    if tool.repeatable and any(twin.state == "done" for twin in twins):
        return f"{tool.name} already succeeded with these arguments in a run that was stopped; this would do it twice."
    if any(twin.state in ("started", "unknown", "abandoned") or twin.has_broken for twin in twins) or "ready" in here:
        return (
            f"An earlier call to {tool.name} with these arguments on this thread has an unknown outcome; "
            "this could do it twice." + ("" if tool.repeatable else f" {_MARK_IT}")
        )
    if "held" in here:
        return f"Another call to {tool.name} with these arguments is waiting; approving both does it twice. {_MARK_IT}"
    return None


def _is_forgotten(run: RunTx, twin: Entry) -> bool:
    """A graph may repeat a LangChain tool's call whose outcome it has seen, and no other."""
    if twin.run_id in steps.ancestors(run):
        return not twin.is_only_in_state
    return twin.run_id != run.id and unseen_writes.is_unseen(run.tx, twin)


def _reworded(run: RunTx, call: Call) -> str | None:
    """A model that cannot see an earlier write may make it again with other arguments, so only the tool counts."""
    # An agent's steps have no place. It is told the outcome of each call that a stopped run left open.
    left_out = (unseen_writes.after_stops(run) if call.step.place else {}) | unseen_writes.left_out_by(run)
    if earlier := unseen_writes.latest(run.tx, left_out, call.tool.name):
        return (
            f"{earlier.name} was already called with {shorten(earlier.input or '', 200)}, in a part of this thread "
            "that was edited away or stopped; this could do the same twice."
        )
    return None


def after_error(run: RunTx, call: Call) -> str | None:
    """Resumed code may give other arguments, such as a new id, to the LangChain write that it failed in."""
    earlier = steps.to_retry(run.tx, run.id, call.step) if call.tool.is_foreign and run["fence"] > 1 else []
    if broken := next((each for each in earlier if broke_earlier(run, each)), None):
        return (
            f"An earlier call to {broken.name} with {shorten(broken.input or '', 200)} raised "
            f"{broken.result.rstrip('.')}, and may have happened; this could do it twice."
        )
    return None


def broke_earlier(run: RunTx, entry: Entry) -> bool:
    """A LangChain tool's exception goes to its graph, which may try again at once. A later attempt knows no more."""
    return entry.has_broken and entry.details["broke_in"] != run["fence"]
