"""Running today's code against a run's record, in a scratch database, up to the first difference."""

import asyncio
import contextvars
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from langchain_core.messages import BaseMessage
from langsmith import tracing_context

from waypost.engine.attempt import Attempt, under_way
from waypost.engine.control_flow import Failed, Parked
from waypost.engine.fingerprints import without_clock
from waypost.engine.live import Live
from waypost.engine.scope import Scope
from waypost.engine.services import Services
from waypost.errors import Incompatible, describe
from waypost.graphs.definition import Definition
from waypost.memory.history import calls_of, quotes_memories
from waypost.models.contract import Prompt
from waypost.nodes.builtins import NOTE, READ
from waypost.nodes.spec import Finished
from waypost.plain import as_text, dumps, plain, shorten
from waypost.records import ModelCall
from waypost.runs import lifecycle
from waypost.runs.forks import refuse_own_nodes
from waypost.runs.registry import Registry
from waypost.storage import blobs, copies, items, replies, steps
from waypost.storage.database import Row, Tx, open_database
from waypost.storage.recalls import ERASED
from waypost.storage.runs import RunStore, RunTx, find_run, read_value, working_values
from waypost.storage.steps import Entry
from waypost.tools import schemas


@dataclass(frozen=True)
class Difference:
    """`turn` is the number of the turn at which today's code parts from the record; `key` is the exact place."""

    turn: int
    key: str
    what: str

    def __str__(self) -> str:
        return f"Turn {self.turn} ({self.key}): {self.what}" if self.key else f"After turn {self.turn}: {self.what}"


@dataclass(frozen=True)
class Replay:
    """The result of `runner.replay`.

    Attributes:
        model_calls: How many recorded calls today's code made in just the same way.
        difference: Where it first parts from the record, with the `turn` and `what` differs.
    """

    run_id: str
    model_calls: int
    difference: Difference | None

    @property
    def ok(self) -> bool:
        """Whether no difference was found."""
        return self.difference is None

    def __str__(self) -> str:
        return str(self.difference or f"No difference in {self.model_calls} model calls.")


class _Record:
    """Compares what today's code does with the record. `left` are the model calls that it has yet to make."""

    def __init__(self, tx: Tx, run: Row) -> None:
        entries = [each for each in steps.entries(tx, run["id"]) if each.is_current]
        # A step that has its own outcome is not entered again, so the model calls inside it are not expected.
        closed = [each.key for each in entries if each.is_retired or each.state == "failed" or _is_ended_call(each)]
        unvisited = steps.inside(tx, run["id"], closed)
        self._calls = {call.key: call for call in replies.rebuild(tx, run)}
        self.left = {key: call for key, call in self._calls.items() if key not in unvisited}
        self.matched: dict[str, ModelCall] = {}
        self.difference: Difference | None = None
        self._gated = {each.key: each.details.get("is_gated", False) for each in entries if each.kind == "tool"}
        self._is_whole = run["status"] == "completed"
        # Release 0.1.0 offered these only once a conversation was long.
        self._unchecked_tools = (NOTE, READ) if run["format"] == 1 else ()

    @property
    def turns(self) -> int:
        return sum(replies.is_turn(call.purpose) and call.worker is None for call in self.matched.values())

    def compare(self, key: str, prompt: Prompt) -> None:
        recorded = self._calls[key]
        was, now = (
            [spec for spec in specs if spec["function"]["name"] not in self._unchecked_tools]
            for specs in (recorded.tools, plain(prompt.tools))
        )
        if what := _tools_differ(was, now) or _messages_differ(recorded.messages, prompt.messages):
            raise self.differs(key, what, is_next_turn=recorded.worker is None and prompt.purpose != "check")
        self.matched[key] = self.left.pop(key, recorded)

    def missing(self, key: str, what: str) -> Exception:
        if not self._is_whole:  # The recorded run stopped here, or another of its workers did.
            return Failed("The record ends here.")
        return self.differs(key, f"Today's code makes {what} that the record does not have.")

    def compare_gate(self, key: str, tool: str, is_gated: bool) -> None:
        if self._gated.get(key) not in (None, is_gated):
            raise self.differs(key, f"This call to {tool} {'now needs' if is_gated else 'no longer needs'} approval.")

    def differs(self, key: str, what: str, *, is_next_turn: bool = False) -> Exception:
        self.difference = self.difference or Difference(self.turns + is_next_turn, key, what)
        return Failed(what)


async def replay(services: Services, registry: Registry, run_id: str, allow_nodes: bool) -> Replay:
    """The run, and then its items. To the run itself, a `map` is one step that gives their stored results."""
    matched = 0
    for each in (run_id, *await services.store.db.read(lambda tx: items.family(tx, run_id))):
        found = await _replay_alone(services, registry, each, allow_nodes)
        matched += found.model_calls
        if difference := found.difference:
            what = difference.what if each == run_id else f"In item {each}: {difference.what}"
            return Replay(run_id, matched, replace(difference, what=what))
    return Replay(run_id, matched, None)


async def _replay_alone(services: Services, registry: Registry, run_id: str, allow_nodes: bool) -> Replay:
    def look(tx: Tx) -> tuple[Row, Definition, _Record, copies.Tables, Any]:
        row = find_run(tx, run_id)
        definition = registry.for_run(tx, row)
        stored = read_value(tx, run_id, "output") if row["status"] == "completed" else None
        output = stored and definition.codec.decode(stored, blobs.read(tx, row["thread_id"], blobs.refs_in(stored)))
        record = _Record(tx, row)
        try:
            if row["status"] not in ("completed", "cancelled"):
                definition.check_stored(tx, row["thread_id"], run_id)
        except Incompatible as error:
            record.differs("", str(error))
        return row, definition, record, copies.snapshot(tx, row), output

    row, definition, record, tables, output = await services.store.db.read(look)
    refuse_own_nodes(definition, "a replay", allow_nodes)
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="waypost-replay-"))
        db = await asyncio.to_thread(open_database, str(Path(folder, "replay.db")))
        stack.callback(db.close)
        await db.write(lambda tx: copies.insert(tx, tables))
        memory = type(services.memory)(db, services.settings.memory.model_copy(update={"chroma_url": None}))
        stack.push_async_callback(memory.close)
        scratch = replace(services, store=RunStore(db), live=Live(), memory=memory)
        scratch.items = services.items

        def claim(run: RunTx) -> tuple[Row, dict[str, bytes]]:
            lifecycle.claim(run, services.owner, services.settings.lease, "replay")
            return run, working_values(run.tx, run_id)

        claimed, values = await scratch.store.change(run_id, claim, "claim")
        attempt = Attempt(scratch, claimed, definition.limits, values, record)
        try:
            # In a new context, so that it is no part of a run or a trace that asked for it.
            finished = await asyncio.create_task(_advance(attempt, definition), context=contextvars.Context())
            if attempt.uses_cache:
                record.left.clear()
            if not record.left and row["status"] == "completed" and _gist(finished.output) != _gist(output):
                record.differs(
                    "",
                    f"The output differs: {_diff(as_text(_gist(output)), as_text(_gist(finished.output)))}",
                )
        except Exception as error:
            cause = error.error if isinstance(error, Failed) else error
            why = f"fails: {cause if isinstance(cause, str) else describe(cause)}"
            why = "waits for a person." if isinstance(error, Parked) else why
            if row["status"] == "completed" or record.left:
                record.differs("", f"Today's code {why}")
        if attempt.writes:
            await asyncio.wait(attempt.writes.values())
    if record.left:
        record.differs(
            next(iter(record.left)), "Today's code does not make this recorded model call.", is_next_turn=True
        )
    return Replay(run_id, len(record.matched), record.difference)


async def _advance(attempt: Attempt, definition: Definition) -> Finished:
    with tracing_context(enabled=False):  # Nothing would mask a replay's trace.
        under_way.add(attempt)
        try:
            return await definition.advance(Scope(attempt), definition.codec.decode(attempt.values["input"]))
        finally:
            under_way.discard(attempt)


def _is_ended_call(entry: Entry) -> bool:
    return entry.kind == "tool" and not entry.is_open


def _tools_differ(recorded: list[Any], today: list[Any]) -> str | None:
    was, now = ({spec["function"]["name"]: spec["function"] for spec in specs} for specs in (recorded, today))
    for name in (*was, *now):
        if name not in was or name not in now:
            return f"The tool {name} is {'no longer' if name in was else 'newly'} offered."
        if was[name]["parameters"] != now[name]["parameters"]:
            how = schemas.difference(was[name]["parameters"], now[name]["parameters"])
            return f"The parameters of {name} changed: {how}."
        if was[name]["description"] != now[name]["description"]:
            return f"The description of {name} changed: {_diff(was[name]['description'], now[name]['description'])}"
    return None


def _messages_differ(recorded: Sequence[BaseMessage], today: Sequence[BaseMessage]) -> str | None:
    if any(message.content == ERASED for message in recorded):
        recorded = [recorded[0], *(message for message in recorded[1:] if message.content != ERASED)]
        today = [today[0], *(message for message in today[1:] if not quotes_memories(message))]
    if recorded and recorded[0].content == ERASED:  # The instructions went with the memories, and cannot be compared.
        today = [recorded[0], *today[today[0].type == "system" :]]
    for number, (was, now) in enumerate(zip(recorded, today, strict=False), 1):
        if without_clock(before := _said(was)) != without_clock(after := _said(now)):
            which = (
                "The instructions differ"
                if "system" in (was.type, now.type)
                else f"Message {number} of the prompt differs"
            )
            return f"{which}: {_diff(before, after)}"
    if len(recorded) != len(today):
        return f"The prompt has {len(today)} messages, and had {len(recorded)}."
    return None


def _said(message: BaseMessage) -> str:
    calls = [f"{call['name']}({dumps(plain(call['args']))})" for call in calls_of(message)]
    return " ".join([f"{message.type}:", as_text(plain(message.content)), *calls])


def _gist(output: Any) -> Any:
    """A graph's state without its messages' ids, which differ each time."""
    if isinstance(output, dict):
        return {str(key): _gist(value) for key, value in output.items()}
    if isinstance(output, list | tuple):
        return [_gist(value) for value in output]
    return _said(output) if isinstance(output, BaseMessage) else plain(output)


def _diff(before: str, after: str) -> str:
    start = next(
        (i for i, (a, b) in enumerate(zip(before, after, strict=False)) if a != b),
        min(len(before), len(after)),
    )
    start = max(start - 30, 0)
    return f"{shorten(before[start:], 120)!r} is now {shorten(after[start:], 120)!r}."
