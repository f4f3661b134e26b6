"""Runs on the screen: as a table, as one run's timeline and tree, and a model call in full."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from waypost.cli import output, text
from waypost.cli.lines import line_of, plan_text
from waypost.cli.output import STYLES, Screen
from waypost.drawing.timeline import Items, Reading
from waypost.records import Event, ModelCall, Run, ToolCall

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage


def write_runs(runs: Sequence[Run], as_json: bool, if_none: str) -> None:
    def row(run: Run) -> tuple[str, ...]:
        user = text.line(run.user or "-", 24)
        return run.id, run.status, run.workflow, user, text.when(run.created_at), _notes(run) + run.title

    if as_json:
        output.write_json([output.run_data(run) for run in runs])
    else:
        head = ("RUN", "STATUS", "WORKFLOW", "USER", "STARTED", "INPUT")
        output.write_table(head, map(row, runs), if_none, clip=True)


def summary(screen: Screen, run: Run, trace: str | None) -> None:
    screen.say((f"Run {run.id}  ", "bold"), (run.status, f"bold {STYLES[run.status]}"))
    facts = {
        "workflow": run.workflow + (f", version {run.version}" if run.version else ""),
        "user": run.user,
        "roles": ", ".join(run.roles),
        "thread": run.thread != run.id and run.thread,
        "fork of": run.parent,
        "item of": run.root,
        "undoes": run.undoes,
        "input": run.title,
        "context": run.context and text.brief(run.context, 300),
        "started": text.when(run.created_at),
        "wakes": run.wakes_at and text.when(run.wakes_at),
        "items": run.progress and f"{Items(run.progress)}. To list them: waypost runs --root {run.id}",
        "used": f"{text.used(run.usage)}, {run.usage.seconds:.1f} s",
        "error": run.error,
    }
    for name, value in facts.items():
        if value:
            screen.hang(_label(name), Text(text.line(value)))
    if trace:
        screen.say(_label("trace"), text.line(trace))
    if run.plan:
        screen.hang(_label("plan"), Text(plan_text([vars(step) for step in run.plan])))


def tree(screen: Screen, run: Run, calls: Sequence[ToolCall]) -> None:
    """A team's tasks. The key of whatever a task does begins with the task's own."""
    tasks = {call.key: call for call in calls if call.kind == "task"}

    def owner(key: str) -> str:
        while key := key.rpartition("/")[0]:
            if key in tasks:
                break
        return key

    below: dict[str, list[ToolCall]] = {}
    for task in tasks.values():
        below.setdefault(owner(task.key), []).append(task)
    made = Counter(owner(call.key) for call in calls if call.kind == "tool")
    asking = {owner(request.key) for request in run.pending} | {request.key for request in run.pending}

    def draw(key: str, stem: str) -> None:
        for task in below.get(key, ()):
            is_last = task is below[key][-1]
            state = task.state
            if state == "started":
                state = "waiting" if task.key in asking else run.status
            tools = f", {text.count(made[task.key], 'call')}" if made[task.key] else ""
            head = Text.assemble(
                (stem + ("└─ " if is_last else "├─ "), "dim"),
                (text.line(task.tool), "bold"),
                (f" ({state}{tools})  ", STYLES.get(state, "")),
            )
            screen.hang(head, Text(text.line(task.args.get("task", ""), 200)), clip=True)
            draw(task.key, stem + ("   " if is_last else "│  "))

    if tasks:
        screen.say()
        screen.say((text.line(run.workflow), "bold"))
        draw("", "")


def timeline(screen: Screen, events: Sequence[Event], full: bool) -> None:
    day = None
    screen.say()
    for entry in Reading(events).entries:
        at, line = entry.at.astimezone(), line_of(entry, None if full else 300)
        if day not in (None, at.date()):
            screen.say((f"{at:%Y-%m-%d}", "dim"))
        day = at.date()
        head = Text.assemble((f"{at:%H:%M:%S} ", "dim"), line.head())
        screen.hang(head, Text(line.body, "dim" if line.style == "dim" else ""))


def model_call(screen: Screen, number: int, call: ModelCall) -> None:
    screen.say((f"Model call {number}", "bold"))
    facts = {
        "model": text.line(call.model),
        "purpose": call.purpose,
        "worker": call.worker and text.line(call.worker),
        "params": text.literal(call.params),
        "used": f"{call.usage.input_tokens:,} in, {call.usage.output_tokens:,} out, {call.seconds:.1f} s",
    }
    for name, value in facts.items():
        if value:
            screen.hang(_label(name), Text(value))
    for tool in call.tools:
        screen.hang(_label("offered"), Text(text.literal(tool), "dim"))
    screen.say()
    for message in call.messages:
        screen.hang(_label(message.type), Text(_content(message)))
    screen.say()
    screen.hang(_label("reply"), Text(_content(call.reply)))


def _notes(run: Run) -> str:
    wakes = f"[wakes {text.when(run.wakes_at)}] " if run.wakes_at and run.status == "sleeping" else ""
    return wakes + (f"[{Items(run.progress)}] " if run.progress else "")


def _content(message: "BaseMessage") -> str:
    content = message.content
    said = text.prose(content) if isinstance(content, str) else text.literal(content, 2)
    calls = [*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())]
    return "\n".join(filter(None, [said, *(text.call(each["name"] or "", each["args"]) for each in calls)]))


def _label(name: str) -> Text:
    return Text(f"{name:>9}  ", "dim")
