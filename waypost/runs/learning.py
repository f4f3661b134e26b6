"""Learning from a completed run into its user's memory. It is a chore: resumable, and never fails the run."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

from langchain_core.messages import BaseMessage, HumanMessage
from langsmith import tracing_context

from waypost import payloads
from waypost.engine.limits import Meter
from waypost.engine.services import Services
from waypost.graphs.agent import Agent
from waypost.graphs.definition import INVOKED, Definition
from waypost.memory.history import is_note
from waypost.memory.learning import FinishedRun, learn
from waypost.models.contract import Prompt, Reply
from waypost.nodes import guards
from waypost.nodes.goal import HEARD
from waypost.plain import as_text, digest, loads, plain
from waypost.records import Usage
from waypost.runs.registry import Registry
from waypost.storage import blobs, memory_marks, replies, spending, steps, views
from waypost.storage.database import Row, Tx
from waypost.storage.journal import Journal, add_usage
from waypost.storage.runs import RunTx, find_run, read_value
from waypost.tools.context import ToolContext


@dataclass
class _Caller:
    user: str | None
    on_token: None = None
    usage: Usage = field(default_factory=Usage)
    events: list[payloads.Payload] = field(default_factory=list)

    def emit(self, payload: payloads.Payload) -> None:
        self.events.append(payload)

    def charge(self, usage: Usage) -> None:
        self.usage += usage


class _AtLimit(BaseException):
    """The run's limits allow no further model call. Nothing that handles a model's failure may catch this."""


async def learn_from(services: Services, registry: Registry, run_id: str) -> None:
    def look(tx: Tx) -> tuple[Row, Definition, list[Agent], FinishedRun, float]:
        row = find_run(tx, run_id)
        definition = registry.for_run(tx, row)
        invoked = (registry.invoked_by(row, entry.result) for entry in steps.values(tx, run_id, INVOKED))
        parts = dict.fromkeys(part for each in (definition, *filter(None, invoked)) for part in each.parts())
        agents = [each.as_it_ran(tx, run_id) for each in parts if isinstance(each, Agent) and each.learns]
        return row, definition, agents, _as_finished(tx, row, definition, agents), spending.today(tx, row["user_id"])

    row, definition, agents, finished, spent_today = await services.store.db.read(look)
    journal = Journal(services.store, row)  # It only counts here: the run has no owner.
    journal.spent_today = spent_today
    meter = Meter(journal, services, definition.limits, row["allowance"])
    if (agent := next((each for each in agents if each.spec.memory), None)) is None:
        return

    async def ask(prompt: Prompt) -> Reply:
        if limit := meter.limit_met(turns=False) or (meter.over_budget() and "the daily budget"):
            await services.store.change(run_id, lambda run: run.emit(payloads.NotLearned(limit=limit)), "learn")
            raise _AtLimit
        caller, began = _Caller(finished.user), time.monotonic()

        def record(run: RunTx) -> None:
            add_usage(run, caller.usage)
            if caller.usage.cost:
                spending.add(run.tx, finished.user, caller.usage.cost)
            for payload in caller.events:
                run.emit(payload)

        try:
            reply = await services.gateway.ask(agent.spec.models, prompt, caller)
            # Only its figures: the prompt and the reply quote memories, which must not outlive `forget`.
            caller.emit(replies.event_of(reply.usage, prompt.purpose, reply.model, time.monotonic() - began))
            return reply
        finally:
            journal.charge(caller.usage)
            await services.store.change(run_id, record, "learn")

    with tracing_context(enabled=False), suppress(_AtLimit):  # A trace would keep the memories too.
        for each in agents[1:] if isinstance(definition, Agent) else agents:  # The outermost has read them.
            finished = await _screened(services, row, each, finished)
        room = min(agent.limits.prompt_tokens, services.gateway.prompt_budget(agent.spec.models) or 2**31)
        await learn(services.memory, replace(finished, room=room), ask)


async def _screened(services: Services, row: Row, agent: Agent, finished: FinishedRun) -> FinishedRun:
    """Put the run's words through an inner agent's input guards, which saw only what reached that agent."""
    context = ToolContext(finished.user, tuple(loads(row["roles"])), loads(row["context"]), services.deps, row["id"])
    said, answer = finished.said, finished.answer
    for guard in guards.guarding(agent.spec.guards, "input"):
        checked = [(await guards.check(services, guard, text, context), at) for text, at in said.items()]
        said = {text: at for text, at in checked if text is not None}
        try:
            answer = (answer and await guards.check(services, guard, answer, context)) or ""
        except Exception:  # The guard was written for users' messages, not for answers.
            answer = ""
    return replace(finished, said=said, answer=answer)


def _as_finished(tx: Tx, row: Row, definition: Definition, agents: list[Agent]) -> FinishedRun:
    sql = "SELECT message FROM events WHERE run_id = :id AND worker IS NULL AND message IS NOT NULL ORDER BY seq"
    refs = [each["message"] for each in tx.all(sql, id=row["id"])]
    found = blobs.read(tx, row["thread_id"], refs)
    # By id, so that a message which a guard masked counts only as masked.
    shown = {m.id: m for ref in refs for m in [blobs.decode_message(found[ref])]}
    given = list(shown.values()) if isinstance(definition, Agent) else _heard(tx, row, definition)
    began = memory_marks.work_began_at(tx, row)
    said = {m.text: began for m in given if m.type == "human" and not is_note(m)}
    if _was_refused(tx, row["id"]):
        said = {}
    for request in views.requests_of(tx, row["id"]):
        reply = shown.get(f"{row['id']}:{request.key}")
        # What another person answered in the user's place is not the user's word.
        is_own = request.about == "question" and request.decided_by in (None, row["user_id"])
        if is_own and request.decided_at and reply and getattr(reply, "status", "") == "success":
            said[reply.text] = request.decided_at.timestamp()
    keepers = (part for each in agents if each.spec.memory for part in each.parts() if isinstance(part, Agent))
    wanted = {tool.name: tuple(tool.remember) for part in keepers for tool in part.spec.toolbox.by_name.values()}
    fields = [
        (call.tool, kept)
        for call in views.tool_calls(tx, row["id"])
        if call.state == "done" and call.kind == "tool" and isinstance(call.result, dict)
        if (kept := {name: call.result[name] for name in wanted.get(call.tool, ()) if name in call.result})
    ]
    answer = as_text(next((m.text for m in reversed(shown.values()) if m.type == "ai"), ""))
    words = {str(text): at for text, at in said.items()}
    return FinishedRun(row["id"], row["user_id"], json.loads(row["thread"]), words, answer, fields, began)


def _heard(tx: Tx, row: Row, workflow: Definition) -> list[BaseMessage]:
    """The input's messages that reached an agent, as they reached it. What a node wrote is not the user's word."""
    given = workflow.codec.decode(read_value(tx, row["id"], "input") or b"")
    said = given.get("messages") if isinstance(given, dict) else getattr(given, "messages", None)
    ids = {each.id for each in said if isinstance(each, HumanMessage)} if isinstance(said, list) else set()
    # A node that invokes an agent passes on the user's text, not the message.
    texts = [str(each.text) for each in said if isinstance(each, HumanMessage)] if isinstance(said, list) else []
    texts += [each for each in (given.values() if isinstance(given, dict) else [given]) if isinstance(each, str)]
    words = {digest(plain(text)) for text in texts}
    goals = (entry.result for entry in steps.values(tx, row["id"], HEARD))
    return [HumanMessage(text) for id, text, *original in goals if id in ids or words.intersection(original)]


def _was_refused(tx: Tx, run_id: str) -> bool:
    rows = tx.all("SELECT data FROM events WHERE run_id = :id AND type = 'guard' AND worker IS NULL", id=run_id)
    acts = (payloads.Guard(**loads(row["data"])) for row in rows)
    return any((act.on, act.action) == ("input", "refused") for act in acts)
