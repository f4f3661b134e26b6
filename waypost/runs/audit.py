"""A run's audit trail: who asked, what the model proposed, who decided, and what ran."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from waypost.plain import as_text
from waypost.records import Event, Run
from waypost.runs.reader import Reader

COLUMNS = (
    "at", "run_id", "workflow", "version", "user", "worker", "action", "actor",
    "tool", "call", "request", "args", "outcome", "detail",
)  # fmt: skip

_FORMULA = tuple("=+-@＝＋－＠")


async def audit(runner: Reader, run_id: str) -> list[dict[str, Any]]:
    """One row of plain data for each act, in order. Every row has all of `COLUMNS`.

    `action` is asked, forked, proposed, requested, decided, started, verified, finished or ended.
    """
    run = await runner.get(run_id)
    events = await runner.events(run.id)
    requests = {request.id: request for request in await runner.requests(run.id)}
    about = {"run_id": run.id, "workflow": run.workflow, "version": run.version, "user": run.user}
    rows = []
    for event, act in _acts(run, events):
        if request := requests.get(act.get("request", "")):
            edited = act.get("outcome") == "approved" and act["detail"] is not None
            act |= {"tool": request.tool, "call": request.key if request.about == "call" else None}
            act |= {"args": act["detail"], "detail": "The arguments were edited."} if edited else {"args": request.args}
        rows.append(dict.fromkeys(COLUMNS) | about | {"at": event.at.isoformat(), "worker": event.worker} | act)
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


def _acts(run: Run, events: list[Event]) -> Iterator[tuple[Event, dict[str, Any]]]:
    # Whatever their role, messages before the first model call came with the input, unless this is a fork.
    opening = takewhile(lambda event: event.type != "model", events)
    said = [e.data["text"] for e in opening if e.type == "message" and e.data["role"] == "human" and not e.worker]
    models: dict[str | None, str] = {}
    for event in events:
        data = event.data
        call = {"tool": data.get("tool"), "call": data.get("key")}
        match event.type:
            case "created":
                yield event, {"action": "asked", "actor": run.user, "detail": "\n".join(said) or run.title}
            case "forked":
                yield (
                    event,
                    {"action": "forked", "detail": f"From run {data['parent']}, after turn {data['at']}."},
                )
            case "model" if data["purpose"] in ("turn", "call", "direct"):
                models[event.worker] = data["model"]
            case "message" if data["role"] == "ai" and (event.worker in models or run.parent):
                proposal = {"action": "proposed", "actor": models.get(event.worker)}
                for each in data["calls"]:
                    yield event, proposal | {"tool": each["name"], "args": each["args"]}
                if not data["calls"]:
                    yield event, proposal | {"outcome": "answer", "detail": data["text"]}
            case "request":
                asked = {"request": data["request"], "outcome": data["kind"], "detail": data["reason"]}
                yield event, {"action": "requested"} | asked
            case "decision":
                decided = {"request": data["request"], "outcome": data["state"], "detail": data["value"]}
                yield event, {"action": "decided", "actor": data["by"]} | decided
            case "tool_started" | "task_started":
                yield event, {"action": "started", "args": data.get("args")} | call
            case "verified":
                yield event, {"action": "verified", "outcome": data["found"]} | call
            case "tool_error" | "task_error":
                yield event, {"action": "finished", "outcome": "error", "detail": data["error"]} | call
            case "tool_finished" | "task_finished":
                yield (
                    event,
                    {"action": "finished", "outcome": data["state"], "detail": data.get("result")} | call,
                )
            case "completed" | "failed" | "cancelled":
                ended = {"actor": data.get("by"), "outcome": event.type, "detail": data.get("error")}
                yield event, {"action": "ended"} | ended
