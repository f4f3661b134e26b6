"""Turns a run's events into timeline entries, which the console, the command line and notebooks all draw."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from waypost import payloads
from waypost.drawing.text import count, dollars, duration
from waypost.plain import as_text

if TYPE_CHECKING:
    from waypost.records import Event

Kind = Literal[
    "said", "model", "call", "result", "task", "report", "request", "decision", "plan", "wait", "stop", "other"
]
Tone = Literal["plain", "info", "good", "warn", "bad"]
Steps = Sequence[Mapping[str, Any]]

STEP_MARKS = {"pending": "○", "running": "▸", "done": "✓", "failed": "✗"}

_UNTOLD = (
    payloads.Queued, payloads.Sleeping, payloads.Trace, payloads.History, payloads.Token, payloads.TokenReset,
    payloads.Stream, payloads.Checkpoint,
)  # fmt: skip
_WARNINGS = (
    payloads.Retry, payloads.Fallback, payloads.Breaker, payloads.BudgetWarning, payloads.Guard, payloads.Withheld,
    payloads.Forked,
)  # fmt: skip
_FOUND = {"happened": "it happened", "did_not_happen": "it did not happen", "unknown": "nobody can tell"}
_SETTLED = {"did_not_happen": "settled", "abandon": "abandoned"}
_TONES: dict[str, Tone] = {
    "completed": "good", "approved": "good", "answered": "good", "edited": "info", "happened": "good",
    "failed": "bad", "cancelled": "bad", "rejected": "bad", "expired": "bad", "unknown_outcome": "bad",
}  # fmt: skip


@dataclass(frozen=True)
class Entry:
    """One line of a timeline. It reads as its `label`, its `name` with any `args`, its `notes`, then its `detail`.

    `kind` is for programs, and `label` for people. `name` is a tool, a model or a node.
    `ref` is the key of a call or the id of a request or a message. A live view leaves out what `is_minor`.
    """

    seq: int
    at: datetime
    worker: str | None
    kind: Kind
    label: str
    tone: Tone = "plain"
    name: str | None = None
    args: Any = None
    notes: tuple[str, ...] = ()
    detail: Any = None
    steps: Steps = ()
    ref: str | None = None
    seconds: float | None = None
    tokens: int | None = None
    cost: float | None = None
    until: datetime | None = None
    is_minor: bool = False


@dataclass(frozen=True)
class Items:
    """The items of a run's `map`, from their `counts` by status."""

    counts: Mapping[str, int]

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def ended(self) -> int:
        return sum(self.counts.get(status, 0) for status in ("completed", "failed", "cancelled"))

    @property
    def tenths(self) -> int:
        return 10 * self.ended // max(self.total, 1)

    def __str__(self) -> str:
        troubled = (
            f"{self.counts[each]:,} {each}" for each in ("waiting", "failed", "cancelled") if each in self.counts
        )
        return ", ".join([f"{self.ended:,} of {count(self.total, 'item')} ended", *troubled])


class Reading:
    """Takes a run's events in order, gives their entries, and knows what is under way.

    `plans` has each worker's plan, and the run's own under None. `busy` has the calls and tasks that have not ended,
    and `waits` the timers, signals and items that the run waits for.
    """

    def __init__(self, events: "Iterable[Event]" = ()) -> None:
        self.plans: dict[str | None, Steps] = {}
        self.busy: dict[str, Entry] = {}
        self.waits: dict[str, Entry] = {}
        self._asked: dict[str, datetime] = {}
        self._model_calls = 0
        self.entries = [entry for event in events for entry in self.add(event)]

    def add(self, event: "Event") -> list[Entry]:
        entries = list(self._read(event))
        match said := event.payload:
            case payloads.ToolStarted() | payloads.TaskStarted():
                self.busy[said.key] = entries[0]
            case payloads.Finished() | payloads.ToolError():
                self.busy.pop(said.key, None)
            case payloads.Wait():
                self.waits[said.wait] = entries[0]
        return entries

    def _read(self, event: "Event") -> Iterator[Entry]:
        type, entry = event.type, partial(Entry, event.seq, event.at, event.worker, name=event.data.get("tool"))
        match said := event.payload:
            case payloads.Message():
                yield from _said(entry, said, is_workers=bool(event.worker))
            case payloads.Model():
                yield self._model(entry, said)
            case payloads.Plan():
                yield from self._plan(entry, event.worker, said.steps)
            case payloads.OfCall():
                yield _of_call(partial(entry, ref=said.key), said)
            case payloads.OfRequest() if not isinstance(said, payloads.Notified):
                yield self._of_request(partial(entry, ref=said.request), said, event.at)
            case payloads.Wait():
                until = datetime.fromisoformat(said.until) if said.until else None
                yield entry("wait", "waits", "info", detail=said.reason, ref=said.wait, until=until)
            case payloads.Woke():
                began = self.waits.pop(said.wait, None)
                if said.state != "closed":
                    waited = None if began is None else (event.at - began.at).total_seconds()
                    yield replace(_waking(entry, said), seconds=waited)
            case payloads.Undo():
                yield entry("other", type, "warn", notes=_by(said.by), ref=said.run)
            case payloads.Check():
                verdict = {True: "on track", False: "off track", None: "not checked"}[said.on_track]
                is_off = said.on_track is False
                found = entry("other", "check", notes=(verdict,), detail=said.reason or None)
                yield replace(found, tone="warn" if is_off else "plain", is_minor=not is_off)
            case payloads.Running(took_over=True):
                yield entry("other", "took over", "warn", detail="from a process that stopped while it drove this run")
            case payloads.Running():
                yield entry("other", type, notes=(f"attempt {said.attempt}",), is_minor=True)
            case payloads.Completed():
                yield entry("stop", type, "good", is_minor=True)
            case payloads.Failed():
                yield entry("stop", type, "bad", detail=said.error, is_minor=True)
            case payloads.Cancelled() | payloads.Paused():
                yield entry("stop", type, _TONES.get(type, "warn"), notes=_by(said.by), is_minor=True)
            case payloads.Node():
                yield entry("other", type, "info", name=said.node)
            case payloads.Updates() | payloads.Custom():
                yield entry("other", "returned" if type == "updates" else "wrote", detail=said.value, is_minor=True)
            case _ if not isinstance(said, _UNTOLD):
                label = type.removeprefix("tools_").removesuffix("_warning").replace("_", " ")
                told = {name: value for name, value in event.data.items() if value is not None and name != "tool"}
                rest = ", ".join(f"{name}={as_text(value)}" for name, value in told.items()) or None
                is_warning = isinstance(said, _WARNINGS)
                yield entry("other", label, "warn" if is_warning else "plain", detail=rest, is_minor=not is_warning)

    def _of_request(self, entry: "partial[Entry]", said: payloads.OfRequest, at: datetime) -> Entry:
        match said:
            case payloads.Asked():
                self._asked[said.request] = at
                asks = partial(entry, "request", said.kind.removesuffix("_outcome"), _TONES.get(said.kind, "warn"))
                is_of_call = said.kind == "approval" and said.tool
                return asks(args=said.args) if is_of_call else asks(name=None, detail=said.reason)
            case payloads.Decided():
                asked = self._asked.pop(said.request, None)
                return replace(_decision(entry, said), seconds=None if asked is None else (at - asked).total_seconds())
            case payloads.Voted():
                notes = (f"by {said.by or 'someone'}", *(["with changes"] if said.is_edit else []))
                return entry("other", "vote", "good", notes=notes, detail=said.value)
            case payloads.Refused():
                return entry(
                    "other", said.type, "warn", notes=(f"{said.verb} by {said.by or 'someone'}",), is_minor=True
                )
            case payloads.Escalated():
                return entry("other", said.type, "warn", notes=(f"to {said.to}",))
        return entry("other", said.type, is_minor=True)

    def _model(self, entry: "partial[Entry]", call: payloads.Model) -> Entry:
        """A call that is on the record gets the number that `waypost show --call` takes."""
        self._model_calls += call.key is not None
        notes = (
            *([] if call.purpose == "turn" else [call.purpose]),
            f"{call.input_tokens:,} in, {call.output_tokens:,} out",
            *([dollars(call.cost)] if call.cost else []),
            duration(call.seconds),
        )
        name = call.model if call.key is None else f"#{self._model_calls} {call.model}"
        found = entry("model", "model", name=name, notes=notes, ref=call.key, is_minor=True)
        return replace(found, seconds=call.seconds, tokens=call.input_tokens + call.output_tokens, cost=call.cost)

    def _plan(self, entry: "partial[Entry]", worker: str | None, steps: Steps) -> Iterator[Entry]:
        before, self.plans[worker] = self.plans.get(worker, ()), steps
        if [step["title"] for step in before] != [step["title"] for step in steps]:
            yield entry("plan", "plan", "info", steps=steps)
            return
        for was, step in zip(before, steps, strict=True):
            if was["state"] != step["state"]:
                has_failed = step["state"] == "failed"
                yield entry("plan", "step", "bad" if has_failed else "plain", steps=[step], is_minor=not has_failed)


def _said(entry: "partial[Entry]", message: payloads.Message, *, is_workers: bool) -> Iterator[Entry]:
    """A worker's first message and its answer are left out: they are its task and its report."""
    text, said = message.text.strip(), partial(entry, "said", ref=message.id)
    if message.role == "human":
        if str(message.id).startswith("note:"):
            yield said("note", detail=text, is_minor=True)
        elif not is_workers:
            yield said("user", "info", detail=text, is_minor=True)
    elif message.role != "ai":
        return
    elif answers := [call["args"] for call in message.calls if call["name"] == "final_answer"]:
        yield said("answer", "good", detail=answers[0], is_minor=True)
    elif message.calls and text:
        yield said("says", "info", detail=text)
    elif not (message.calls or is_workers):
        yield said("answer", "good", detail=text, is_minor=True)


def _of_call(entry: "partial[Entry]", call: payloads.OfCall) -> Entry:
    match call:
        case payloads.ToolStarted():
            again = (f"attempt {call.attempt}",) if call.attempt > 1 else ()
            return entry("call", "call", "info", args=call.args, notes=again)
        case payloads.TaskStarted():
            return entry("task", "task", "info", name=None, detail=(call.args or {}).get("task", ""))
        case payloads.Finished():
            return _ending(entry, call)
        case payloads.ToolError():
            return entry("result", "error", "bad", detail=call.error)
        case payloads.TaskError():
            return entry("other", "error", "bad", detail=call.error)
        case payloads.TaskSentBack():
            return entry("other", "sent back", "warn", name=None, detail=call.reason)
        case payloads.Verified():
            return entry("other", "verify", "info", detail=_FOUND[call.found])
    return entry("result", "undone", "warn")


def _ending(entry: "partial[Entry]", call: payloads.Finished) -> Entry:
    state, is_task = call.state, isinstance(call, payloads.TaskFinished)
    ended = partial(entry, "report" if is_task else "result", detail=_without_bytes(call.result))
    if state == "done" and is_task:
        return ended("done", "good", name=None)
    if state in ("rejected", "expired"):  # The entry of the decision says so already.
        return ended("not run", "bad", is_minor=True)
    seconds = None if is_task else call.seconds
    return ended("result", "good", seconds=seconds) if state == "done" else ended(state, "bad", seconds=seconds)


def _without_bytes(value: Any) -> Any:
    """A result with the size of each image or file in the place of its content."""
    match value:
        case {"base64": str(content)} if len(content) > 100:
            return {**value, "base64": f"({len(content) * 3 // 4:,} bytes)"}
        case dict():
            return {name: _without_bytes(part) for name, part in value.items()}
        case list():
            return [_without_bytes(part) for part in value]
    return value


def _waking(entry: "partial[Entry]", wait: payloads.Woke) -> Entry:
    woke = partial(entry, "wait", ref=wait.wait)
    if wait.state == "signalled":
        return woke("signal", "good", notes=(f"from {wait.by}",) if wait.by else (), detail=wait.value)
    return woke("timed out", "warn") if wait.kind == "signal" else woke("woke", is_minor=True)


def _decision(entry: "partial[Entry]", decided: payloads.Decided) -> Entry:
    state, value = decided.state, decided.value
    edit = ("changed to",) if state in ("approved", "edited") and value is not None else ()
    label, tone = _SETTLED.get(state, state), _TONES.get(state, "warn")
    return entry("decision", label, tone, notes=_by(decided.by) + edit, detail=value)


def _by(who: str | None) -> tuple[str, ...]:
    return (f"by {who}",) if who else ()
