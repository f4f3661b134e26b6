"""A run's audit trail: who asked, what the model proposed, who decided, and what ran."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from waypost import payloads
from waypost.plain import as_text
from waypost.records import Event, Request, Run
from waypost.runs.reader import Reader

COLUMNS = (
    "at", "run_id", "workflow", "version", "user", "worker", "action", "actor",
    "tool", "call", "request", "args", "outcome", "detail", "groups", "root",
)  # fmt: skip

_FORMULA = tuple("=+-@＝＋－＠")


async def audit(runner: Reader, run_id: str) -> list[dict[str, Any]]:
    """One row of plain data for each act, in order, then those of the run's items. Each has all of `COLUMNS`."""
    return await audit_of(runner, await runner.get(run_id))


async def audit_of(runner: Reader, run: Run, workflow: str | None = None) -> list[dict[str, Any]]:
    """With a `workflow`, only the rows of its runs and their items. Its runs may be the items of another's."""
    rows = []
    if is_wanted := workflow in (None, run.workflow):
        events = await runner.events(run.id)
        requests = {request.id: request for request in await runner.requests(run.id)}
        about = {"run_id": run.id, "workflow": run.workflow, "version": run.version, "user": run.user, "root": run.root}
        for event, act in _acts(run, events, requests):
            rows.append(dict.fromkeys(COLUMNS) | about | {"at": event.at.isoformat(), "worker": event.worker} | act)
    for item in reversed(await runner.runs(root=run.id)) if run.progress else ():
        rows += await audit_of(runner, item, None if is_wanted else workflow)
    return rows


def as_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    """The rows as CSV, in which no cell is a formula to a spreadsheet."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(COLUMNS)
    writer.writerows([_cell(row[name]) for name in COLUMNS] for row in rows)
    return text.getvalue()


def _cell(value: Any) -> str:
    text = "" if value is None else as_text(value)
    is_risky = text.lstrip().startswith(_FORMULA) or text.startswith(("\t", "\r", "\n"))
    return f"'{text}" if is_risky else text


def _acts(run: Run, events: list[Event], requests: Mapping[str, Request]) -> Iterator[tuple[Event, dict[str, Any]]]:
    models: dict[str | None, str] = {}
    for event in events:
        match said := event.payload:
            case payloads.Created():
                actor = None if run.root else said.by or run.user
                yield event, {"action": "asked", "actor": actor, "detail": _input_of(run, events)}
            case payloads.Forked():
                whence = f"From run {said.parent}, after turn {said.at}."
                yield event, {"action": "forked", "actor": said.by, "detail": whence}
            case payloads.Model(purpose="turn" | "call" | "direct"):
                models[event.worker] = said.model
            case payloads.Message(role="ai") if event.worker in models or run.parent:
                proposal = {"action": "proposed", "actor": models.get(event.worker)}
                for each in said.calls:
                    yield event, proposal | {"tool": each["name"], "args": each["args"]}
                if not said.calls:
                    yield event, proposal | {"outcome": "answer", "detail": said.text}
            case payloads.OfRequest():
                yield event, _on_request(said, requests[said.request])
            case payloads.OfCall() if act := _on_call(said):
                yield event, act | {"tool": said.tool, "call": said.key}
            case payloads.Woke(state="signalled"):
                yield event, {"action": "signalled", "actor": said.by, "detail": said.value}
            case payloads.Paused():
                yield event, {"action": "paused", "actor": said.by}
            case payloads.Queued(is_resumed=True):
                yield event, {"action": "resumed", "actor": said.by}
            case payloads.Undo():
                yield event, {"action": "undo", "actor": said.by, "detail": f"By run {said.run}."}
            case payloads.Completed():
                yield event, {"action": "ended", "outcome": said.type}
            case payloads.Failed():
                yield event, {"action": "ended", "outcome": said.type, "detail": said.error}
            case payloads.Cancelled():
                yield event, {"action": "ended", "outcome": said.type, "actor": said.by}


def _on_call(said: payloads.OfCall) -> dict[str, Any] | None:
    match said:
        case payloads.ToolStarted() | payloads.TaskStarted():
            return {"action": "started", "args": said.args}
        case payloads.Verified():
            return {"action": "verified", "outcome": said.found}
        case payloads.ToolError() | payloads.TaskError():
            return {"action": "finished", "outcome": "error", "detail": said.error}
        case payloads.Finished():
            return {"action": "finished", "outcome": said.state, "detail": said.result}
        case payloads.ToolUndone():
            return {"action": "undone"}
    return None


def _on_request(said: payloads.OfRequest, request: Request) -> dict[str, Any]:
    call = request.key if request.about == "call" else None
    act = {"request": request.id, "tool": request.tool, "call": call, "args": request.args}
    match said:
        case payloads.Asked():
            seats = list(request.approval.by) if request.approval and request.approval.by else None
            return act | {"action": "requested", "outcome": said.kind, "detail": said.reason, "groups": seats}
        case payloads.Voted():
            vote = {"action": "voted", "actor": said.by, "groups": said.groups, "detail": said.value}
            return act | vote | (_edit(said.args) if said.is_edit else {})
        case payloads.Decided():
            decided = {"action": "decided", "actor": said.by, "outcome": said.state, "detail": said.value}
            is_edit = said.state in ("approved", "edited") and said.value is not None
            return act | decided | (_edit(said.value) if is_edit else {})
        case payloads.Refused():
            tried = {"actor": said.by, "groups": said.groups, "outcome": said.verb, "detail": said.reason}
            return act | {"action": "refused"} | tried
        case payloads.Escalated():
            return act | {"action": "escalated", "groups": [said.to]}
        case payloads.Notified():
            return act | {"action": "notified", "groups": [said.group]}
    return act | {"action": "reminded"}


def _edit(args: Any) -> dict[str, Any]:
    return {"args": args, "detail": "The arguments were edited."}


def _input_of(run: Run, events: list[Event]) -> Any:
    """All that the run was given: as text if that was one message of text, and otherwise as data."""
    before_model = takewhile(lambda event: not isinstance(event.payload, payloads.Model), events)
    opening = [event.payload for event in before_model if not event.worker]
    if any(isinstance(each, payloads.Guard) for each in opening):
        # What a guard has taken out stays out. A message that it changed comes again under the same id.
        said = {each.id: each for each in opening if isinstance(each, payloads.Message)}
        return "\n".join(message.text for message in said.values() if message.role == "human")
    match run.input:
        case {"messages": [{"type": "human", "content": str(text)}], **more} if not more:
            return text
    return run.title if run.input is None else run.input
