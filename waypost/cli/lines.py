"""Events as lines for people: the same in live progress and in a run's timeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.text import Text

from waypost.cli import text
from waypost.cli.output import STYLES
from waypost.records import Event

LABEL_WIDTH = 9
MARKS = {"pending": "○", "running": "▸", "done": "✓", "failed": "✗"}

_VERDICTS = {"happened": "it happened", "did_not_happen": "it did not happen", "unknown": "nobody can tell"}
_SETTLED = {"did_not_happen": "settled", "retry": "retry", "abandon": "abandoned"}


@dataclass(frozen=True)
class Line:
    """`body` is safe to print. A line that `is_minor` is left out of live progress."""

    label: str
    body: str = ""
    style: str = "dim"
    is_minor: bool = False

    def head(self) -> Text:
        return Text.assemble((self.label.rjust(LABEL_WIDTH), f"bold {self.style}"), "  ")


def plan_text(steps: Sequence[Mapping[str, Any]]) -> str:
    return "\n".join(f"{MARKS[step['state']]} {text.line(step['title'])}" for step in steps)


class Narrator:
    """Turns a run's events, in order, into lines. Values are cut to `length` characters."""

    def __init__(self, length: int | None = 300) -> None:
        self.plans: dict[str | None, list[Mapping[str, Any]]] = {}
        self._length = length
        self._model_calls = 0

    def tell(self, event: Event) -> list[Line]:
        lines = self._plan(event) if event.type == "plan" else [self._line(event)]
        where = f"[{text.line(event.worker)}] " if event.worker else ""
        return [
            Line(each.label, where + each.body.replace("\n", f"\n{where}"), each.style, each.is_minor)
            for each in lines
            if each
        ]

    def _plan(self, event: Event) -> Sequence[Line | None]:
        before, steps = self.plans.get(event.worker, []), event.data["steps"]
        self.plans[event.worker] = steps
        if [step["title"] for step in before] != [step["title"] for step in steps]:
            return [Line("plan", plan_text(steps), "magenta")]
        changed = [step for was, step in zip(before, steps, strict=True) if was["state"] != step["state"]]
        return [Line("step", plan_text([step]), "magenta", step["state"] != "failed") for step in changed]

    def _line(self, event: Event) -> Line | None:
        data, kind = event.data, event.type
        tool = text.word(data.get("tool") or "")

        def cut(value: Any) -> str:
            return text.brief(value, self._length)

        match kind:
            case "message":
                return self._message(event)
            case "model":
                return Line("model", self._model(data), is_minor=True)
            case "tool_started":
                again = f" (attempt {data['attempt']})" if data["attempt"] > 1 else ""
                return Line("call", self._call(data) + again, "cyan")
            case "tool_finished" if data["state"] == "done":
                return Line("result", f"{tool}: {cut(data.get('result'))}", "green")
            case "tool_finished" | "task_finished" if data["state"] != "done":
                was_told = data["state"] in ("rejected", "expired")
                body = f"{tool}: {cut(data.get('result'))}"
                return Line("not run" if was_told else data["state"], body, "red", was_told)
            case "task_started":
                return Line("task", cut((data.get("args") or {}).get("task", "")), "blue")
            case "task_finished":
                return Line("done", cut(data.get("result")), "green")
            case "tool_error" | "task_error":
                return Line("error", f"{tool}: {cut(data['error'])}", "red")
            case "task_sent_back":
                return Line("sent back", cut(data["reason"]), "yellow")
            case "verified":
                return Line("verify", f"{tool}: {_VERDICTS[data['found']]}", "magenta")
            case "request":
                what = self._call(data) if data["kind"] == "approval" and data["tool"] else cut(data["reason"])
                label = data["kind"].removesuffix("_outcome")
                return Line(label, f"{what} (request {data['request']})", STYLES[data["kind"]])
            case "decision":
                return self._decision(data)
            case "check":
                verdict = {True: "on track", False: "off track", None: "not checked"}[data["on_track"]]
                body = ": ".join(filter(None, [verdict, cut(data["reason"])]))
                return Line("check", body, "magenta", data["on_track"] is not False)
            case "running" if data.get("took_over"):
                return Line("took over", "from a process that stopped while it drove this run", "yellow")
            case "running":
                return Line(kind, f"attempt {data['attempt']}", is_minor=True)
            case "failed":
                return Line(kind, text.line(data["error"]), "red", is_minor=True)
            case "node":
                return Line(kind, cut(data["node"]), "blue")
            case "retry" | "fallback" | "breaker" | "budget_warning" | "guard" | "forked":
                return Line(kind.removesuffix("_warning"), cut(_fields(data)), "yellow")
            case "queued" | "trace" | "history" | "token" | "token_reset":
                return None
        return Line(kind.removeprefix("tools_"), cut(_fields(data)), STYLES.get(kind, "dim"), is_minor=True)

    def _call(self, data: Mapping[str, Any]) -> str:
        whole = text.call(data["tool"], data.get("args"))
        return whole if self._length is None or len(whole) <= self._length else whole[: self._length] + "…"

    def _message(self, event: Event) -> Line | None:
        data = event.data
        said = text.prose(data["text"].strip()) if self._length is None else text.line(data["text"], self._length)
        if data["role"] == "human":
            is_note = str(data["id"]).startswith("note:")
            return Line("note" if is_note else "user", said, "blue", True) if is_note or not event.worker else None
        if data["role"] != "ai":
            return None
        if not data["calls"]:
            return None if event.worker else Line("answer", text.prose(data["text"].strip()), "green", True)
        if answers := [each["args"] for each in data["calls"] if each["name"] == "final_answer"]:
            return Line("answer", text.brief(answers[0], self._length), "green", True)
        return Line("says", said, "blue") if said else None

    def _model(self, data: Mapping[str, Any]) -> str:
        self._model_calls += "key" in data
        parts = [
            f"{f'#{self._model_calls} ' if 'key' in data else ''}{text.line(str(data['model']))}",
            *([] if data["purpose"] == "turn" else [data["purpose"]]),
            f"{data.get('input_tokens', 0):,} in, {data.get('output_tokens', 0):,} out",
            *([text.dollars(data["cost"])] if data.get("cost") else []),
            f"{data['seconds']:.1f} s",
        ]
        return ", ".join(parts)

    def _decision(self, data: Mapping[str, Any]) -> Line:
        state, value = data["state"], data["value"]
        body = text.word(data["tool"]) if data["tool"] else f"request {data['request']}"
        body += f", by {text.line(data['by'])}" if data["by"] else ""
        if value is not None:
            body += ", changed to " if state == "approved" else ": "
            body += text.line(text.literal(value), self._length)
        return Line(_SETTLED.get(state, state), body, STYLES.get(state, "yellow"))


def _fields(data: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={text.brief(value)}" for name, value in data.items() if value is not None)
