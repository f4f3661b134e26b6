"""Learning from a completed run. Its model calls count in the run's usage."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

from langsmith import tracing_context

from waypost.attempts.services import Services
from waypost.errors import InvalidInput
from waypost.graphs.agent import Agent
from waypost.memory.history import is_note
from waypost.memory.learning import Lesson, learn
from waypost.memory.window import FROM_A_PERSON
from waypost.models.contract import Prompt, Reply
from waypost.nodes.builtins import ASK
from waypost.plain import as_text, loads
from waypost.records import Usage
from waypost.runs.registry import Registry
from waypost.storage import blobs, spending, views
from waypost.storage.database import Tx
from waypost.storage.journal import add_usage
from waypost.storage.runs import RunTx, find_run


@dataclass
class _Caller:
    user: str | None
    on_token: None = None
    usage: Usage = field(default_factory=Usage)
    events: list[tuple[str, dict[str, Any]]] = field(default_factory=list)

    def emit(self, type: str, /, **data: Any) -> None:
        self.events.append((type, data))

    def charge(self, usage: Usage) -> None:
        self.usage += usage


async def learn_from(services: Services, registry: Registry, run_id: str) -> None:
    agent, lesson = await services.store.db.read(lambda tx: _lesson(tx, registry, run_id))
    if agent is None:
        return

    async def ask(prompt: Prompt) -> Reply:
        caller, began = _Caller(lesson.user), time.monotonic()

        def record(run: RunTx) -> None:
            add_usage(run, caller.usage)
            if caller.usage.cost:
                spending.add(run.tx, lesson.user, caller.usage.cost)
            for type, data in caller.events:
                run.emit(type, **data)

        try:
            reply = await services.gateway.ask(agent.spec.models, prompt, caller)
            # Only its figures: the prompt and the reply quote memories, which must not outlive `forget`.
            used = {name: getattr(reply.usage, name) for name in ("input_tokens", "output_tokens", "cost")}
            caller.emit("model", purpose=prompt.purpose, model=reply.model, seconds=time.monotonic() - began, **used)
            return reply
        finally:
            await services.store.change(run_id, record, "learn")

    with tracing_context(enabled=False):  # A trace would keep the memories too.
        await learn(services.memory, lesson, ask)


def _lesson(tx: Tx, registry: Registry, run_id: str) -> tuple[Agent | None, Lesson]:
    row = find_run(tx, run_id)
    if row["workflow"] not in registry.by_name:
        raise InvalidInput(f"This runner has no workflow {row['workflow']!r}.")
    definition = registry.for_run(tx, row)
    agents = [part for part in definition.parts() if isinstance(part, Agent)]
    found = tx.all(
        "SELECT events.worker, blobs.data FROM events JOIN blobs ON blobs.thread_id = :thread "
        "AND blobs.ref = events.message WHERE events.run_id = :id ORDER BY events.seq",
        thread=row["thread_id"],
        id=run_id,
    )
    # By id, so that a message which a guard masked counts only as masked.
    own = {m.id: m for each in found if each["worker"] is None for m in [blobs.decode_message(bytes(each["data"]))]}
    guarded = tx.all("SELECT data FROM events WHERE run_id = :id AND type = 'guard' AND worker IS NULL", id=run_id)
    is_refused = any((act["on"], act["action"]) == ("input", "refused") for act in (loads(e["data"]) for e in guarded))
    said = [
        str(message.text)
        for message in own.values()
        if (message.type == "human" and not is_note(message) and not is_refused)
        or (
            message.name == ASK
            and FROM_A_PERSON in message.response_metadata
            and getattr(message, "status", "") == "success"
        )
    ]
    wanted = {tool.name: tuple(tool.remember) for agent in agents for tool in agent.spec.toolbox.by_name.values()}
    fields = [
        (call.tool, kept)
        for call in views.tool_calls(tx, run_id)
        if call.state == "done" and call.kind == "tool" and isinstance(call.result, dict)
        if (kept := {name: call.result[name] for name in wanted.get(call.tool, ()) if name in call.result})
    ]
    answer = as_text(next((m.text for m in reversed(own.values()) if m.type == "ai"), ""))
    lesson = Lesson(run_id, row["user_id"], json.loads(row["thread"]), said, answer, fields, row["created_at"])
    return next((agent for agent in agents if agent.spec.memory), None), lesson
