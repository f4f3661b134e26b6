"""A run's events as lines that a person reads, and as steps with their time and cost."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from waypost.records import Event

_QUIET = ("created", "queued", "trace", "history", "waiting")
_TONES = {"done": "good", "approved": "good", "answered": "good", "happened": "good", "completed": "good"}
_TONES |= dict.fromkeys(("failed", "rejected", "expired", "tool_error", "task_error", "cancelled"), "bad")
_TONES |= dict.fromkeys(("retry", "fallback", "breaker", "budget_warning", "abandoned", "paused"), "warn")


@dataclass(frozen=True)
class Line:
    """`name` is a tool, a worker or a model. `prompt` is the key of a model call on record."""

    title: str
    name: str | None = None
    detail: Any = None
    tone: str = "plain"
    prompt: str | None = None


@dataclass(frozen=True)
class Spent:
    """One step. `share` is its time as a percentage of the slowest one's; a wait for people has none."""

    name: str
    kind: str
    worker: str | None
    seconds: float
    tokens: int | None = None
    cost: float | None = None
    share: float = 0.0


def lines(events: list[Event]) -> list[tuple[Event, Line]]:
    return [(event, line) for event in events if (line := _line(event))]


def _line(event: Event) -> Line | None:
    data, tool = event.data, event.data.get("tool")
    tone = _TONES.get(data.get("state") or event.type, "plain")
    match event.type:
        case "message" if data["role"] == "tool" or not data["text"].strip():
            return None
        case "message":
            return Line("Replied" if data["role"] == "ai" else "Received", detail=data["text"])
        case "running":
            return Line("Taken over from a dead owner", tone="warn") if data.get("took_over") else None
        case "model":
            purpose = "" if data["purpose"] == "turn" else f" ({data['purpose']})"
            return Line(f"Asked the model{purpose}", data["model"], prompt=data.get("key"))
        case "tool_started":
            return Line("Called", tool, data.get("args"))
        case "task_started":
            return Line("Began a task", detail=data.get("args"))
        case "task_finished":
            return Line(f"Task {data['state']}", detail=data.get("result"), tone=tone)
        case "check":
            found = {True: "on track", False: "off track"}.get(data["on_track"], "no verdict")
            return Line(f"Checked its goal: {found}", detail=data["reason"] or None)
        case "tool_finished":
            title = "Result of" if data["state"] == "done" else f"{data['state'].capitalize()}:"
            return Line(title, tool, data.get("result"), tone)
        case "request":
            return Line("Asked a person about" if tool else "Asked a person", tool, data["reason"], "warn")
        case "decision":
            by = f" by {data['by']}" if data.get("by") else ""
            edited = " with changes" if data["state"] == "approved" and data["value"] is not None else ""
            how = data["state"].replace("_", " ").capitalize()
            return Line(f"{how}{edited}{by}{':' if tool else ''}", tool, data["value"], tone)
        case "plan":
            return Line("Planned", detail="\n".join(f"{s['title']} ({s['state']})" for s in data["steps"]))
        case "node":
            return Line("Entered", data["node"])
        case "updates" | "custom":
            return Line("Returned" if event.type == "updates" else "Wrote", detail=data["value"])
        case "failed":
            return Line("Failed", detail=data["error"], tone=tone)
        case kind if kind in _QUIET:
            return None
    rest = {key: value for key, value in data.items() if value is not None and key not in ("tool", "key", "args")}
    detail = "\n".join(f"{key}: {value}" for key, value in rest.items()) or None
    return Line(event.type.replace("_", " ").capitalize(), tool, detail, tone)


def steps(events: list[Event]) -> list[Spent]:
    found = list(_steps(events))
    slowest = max((step.seconds for step in found if step.kind != "wait"), default=0) or 1
    return [step if step.kind == "wait" else replace(step, share=100 * step.seconds / slowest) for step in found]


def _steps(events: list[Event]) -> Iterator[Spent]:
    asked: dict[str, datetime] = {}
    for event in events:
        data = event.data
        if event.type == "model":
            tokens = data["input_tokens"] + data["output_tokens"]
            yield Spent(data["model"], "model", event.worker, data["seconds"], tokens, data["cost"])
        elif event.type == "tool_finished" and data.get("seconds") is not None:
            yield Spent(data["tool"], "tool", event.worker, data["seconds"])
        elif event.type == "request":
            asked[data["request"]] = event.at
        elif event.type == "decision" and data["request"] in asked:
            seconds = (event.at - asked[data["request"]]).total_seconds()
            yield Spent("Waiting for a person", "wait", event.worker, seconds)
