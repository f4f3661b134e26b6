"""One execution of a user's node or tool, and the steps that it makes.

Such code runs again from its start after a kill, a wait or a retry. Each step that it comes to is matched with the
record by its content, so order and threads do not matter. This is also where two rules are kept: no new write begins
while an earlier one is unaccounted for, and the code cannot end while one of its steps waits, even if it caught that.
"""

import asyncio
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, TypeVar

from waypost.engine import failures, strands
from waypost.engine.attempt import Attempt
from waypost.engine.control_flow import OPEN_CALL_ADVICE, Failed, Parked, Stopped, Unrepeatable, as_halt, joined
from waypost.engine.failures import Blame
from waypost.engine.fingerprints import Fingerprint
from waypost.engine.matching import Unreached
from waypost.errors import Incompatible, InvalidInput
from waypost.plain import digest, shorten
from waypost.storage import requests, steps, waits
from waypost.storage.database import Row, Tx
from waypost.storage.journal import is_loop_blocked
from waypost.storage.runs import RunTx
from waypost.storage.steps import Entry, Identity, Kind

T = TypeVar("T")

QUIET_SECONDS = 0.02
"""A pause waits for this much quiet, so that the calls which were made together reach the inbox together."""
PATIENCE_SECONDS = 0.3
CONCURRENT_PATIENCE_SECONDS = 10.0
"""How long code may be silent before a step that it has not come to counts as left out. Its coroutines or threads
may be busy with work of their own, so code that has several is given longer."""
STRAND_PATIENCE_SECONDS = 2.0
"""How long a thread leaves a recorded step to the strand that made it, before it takes that step for its own."""


@dataclass(eq=False)
class Step:
    """A step that code has come to. `recorded` is its entry as it stood when that code began."""

    id: Identity
    task: "Task | None" = None
    recorded: Entry | None = None
    is_concurrent: bool = False
    """It was made by a coroutine or a thread other than the code's own."""
    handling: BaseException | None = None
    definition: Any = None
    """The agent or workflow that it invokes or maps."""
    is_write: bool = False
    running: int = 0
    waiting: int = 0

    @property
    def key(self) -> str:
        return self.id.key


@dataclass
class Turn:
    """In a user's graph, a turn is one of LangGraph's steps in which models were called."""

    is_counted: bool = False


@dataclass
class Record:
    """What earlier executions of the code left: its steps, and the requests of those that are questions."""

    entries: list[Entry] = field(default_factory=list)
    requests: dict[str, Row] = field(default_factory=dict)


class AdoptedSteps(dict[str, str]):
    """The places that steps were found to belong to, where release 0.1.0 recorded none."""


class Task:
    """`place` is the same each time this code runs. `name` is what an error calls it, such as "the node pay"."""

    def __init__(
        self, attempt: Attempt, place: str, name: str, turn: Turn, *, tool: str | None = None, is_write: bool = False
    ) -> None:
        self.attempt, self.place, self.name, self.turn = attempt, place, name, turn
        self.tool = tool
        """The tool whose function this is, if it is not a node."""
        self.is_write = is_write
        """That tool is a write, so no pause or limit may cut it short."""
        self.has_reported_error = False
        """That tool returned the text of an error which it had handled."""
        self.own_strand: object = None
        self.send: Callable[[Sequence[Any]], None] | None = None
        """Adds to its node's state update, as deepagents' file tools do, beside what they return."""
        self.is_library_code = False
        """It is the model node of LangChain's `create_agent`."""
        self.halt: Exception | None = None
        """A wait or a stop that reached the code. It is raised again when the code ends."""
        self.has_ended = False
        self.requests: dict[str, Row] = {}
        self.reached: list[Step] = []
        self.open_graphs = 0
        self.about_to_begin: list[Callable[[], bool]] = []
        self._lock = threading.Condition()
        self._strand_names = strands.Names()
        self._keys: set[str] = set()
        self._unreached = Unreached(is_copy=attempt.is_copy)
        self._numbers: dict[str, int] = {}
        self._in_flight: set[Step] = set()
        self._masks: dict[Step, str] = {}
        self._failures: list[tuple[BaseException, int]] = []
        self._last_active = time.monotonic()

    # The record

    def read(self, tx: Tx) -> Record:
        found = steps.at_places(tx, self.attempt.run_id, [self.place])
        return Record(found, question_rows(tx, self.attempt.run_id, found))

    def take(self, record: Record) -> None:
        self.requests |= record.requests
        for entry in record.entries:
            self._keys.add(entry.key)
            if entry.kind in ("graph", "subtask"):
                self._numbers[entry.kind] = max(self._numbers.get(entry.kind, 0), int(entry.detail or 0) + 1)
        self._unreached.add(entry for entry in record.entries if not entry.is_retired)

    async def load(self) -> None:
        self.take(await self.attempt.read(self.read))

    def reach(self, what: Identity, input: Fingerprint, *, or_next: bool) -> Step:
        """The step that the code has come to: one on the record, or else a new one. Any thread may call this."""
        kind, name = what.kind, what.name
        with self._lock:
            is_concurrent = strands.strand() != self.own_strand
            # Each middleware of `create_agent` runs as a coroutine of its own, but one after another.
            is_unordered = is_concurrent and not (self.is_library_code and not self._in_flight)
            candidates = partial(self._unreached.candidates, kind, name, input, is_unordered, or_next)
            entry, strand = self._choose(candidates, strands.users_calls() if is_concurrent else [])
            self.check(may_ask=kind == "question")
            self._last_active = time.monotonic()
            if entry:
                self.pass_over([entry.key])
            key = entry.key if entry else self._new_key(kind, name, input)
            is_overlapping = bool(input.masked) and input.masked in self._masks.values()
            clock = input.stored_clock(is_overlapping=is_overlapping)
            identity = what._replace(
                key=key, place=self.place, digest=input.digest, clock=clock, strand=strand, signature=input.signature
            )
            step = Step(identity, self, entry, is_concurrent, sys.exception())
            self._masks |= {step: input.masked} if input.masked and kind != "question" else {}
            self.reached.append(step)
            if entry and entry.place != self.place:
                self.attempt.local(AdoptedSteps)[entry.key] = self.place
                self.attempt.journal.stage(partial(steps.adopt, entry=entry, place=self.place))
            return step

    def pass_over(self, keys: Sequence[str]) -> None:
        """Note that these recorded steps are accounted for, so that no new write waits for them."""
        with self._lock:
            for key in keys:
                self._unreached.remove(key)
            self._lock.notify_all()

    def number(self, step: Step) -> int:
        """The number by which LangGraph knows a subgraph or a `@task`. Its own count would depend on their order."""
        if step.recorded:
            return int(step.recorded.detail or 0)
        with self._lock:
            number = self._numbers.get(step.id.kind, 0)
            self._numbers[step.id.kind] = number + 1
            return number

    def check(self, *, may_ask: bool = False) -> None:
        """Raise if this code has ended, or has caught a wait or a stop. It may then make no further step."""
        if self.halt and not (may_ask and isinstance(self.halt, Parked) and not self.has_ended):
            raise self.halt.with_traceback(None)
        if self.has_ended:
            raise InvalidInput(f"A call came from {self.name} after it had ended. Wait there for all that it starts.")

    def _choose(
        self, candidates: Callable[[str | None], Iterable[Entry]], calls: list[FrameType]
    ) -> tuple[Entry | None, str | None]:
        """Choose among equal recorded steps, such as two readings of the clock: each strand gets its own.

        Returns the step's entry and the strand's name.
        """
        name = self._strand_names.of(calls)
        if own := next((each for each in candidates(name) if each.strand == name), None):
            return own, name
        # Threads come in any order. If no other claims the step, this strand made it, and a deploy changed its name.
        patience = 0 if asyncio._get_running_loop() else STRAND_PATIENCE_SECONDS
        self._lock.wait_for(lambda: not any(candidates(name)), patience)
        if (entry := next(iter(candidates(name)), None)) and calls and patience:
            self._strand_names.rename(calls, name := entry.strand)
        return entry, name

    def _new_key(self, kind: Kind, name: str, input: Fingerprint) -> str:
        key = stem = f"{self.place}#{digest(kind, name, input.digest, size=4)}"
        count = self._numbers.get(stem, 0)
        while key in self._keys:
            count += 1
            key = f"{stem}.{count}"
        self._numbers[stem] = count
        self._keys.add(key)
        return key

    # Steps under way

    async def run(self, step: Step, work: Awaitable[T]) -> T:
        """Do a step's work, and note how it ended."""
        self.enter(step)
        error: BaseException | None = None
        try:
            return await work
        except BaseException as raised:
            # A timer or a receive that is cancelled meanwhile has lost a race, and holds nothing up.
            error = None if step.id.kind == "wait" else raised
            await self.let_others_stop(step, raised)
            error = raised
            if as_halt(raised) and (own := asyncio.current_task()):
                # The halt is raised again when the code ends, so asyncio need not log it if nobody reads this task.
                own.add_done_callback(lambda task: task.cancelled() or task.exception())
            raise
        finally:
            self.note(step, error)
            self.leave(step)

    async def let_others_stop(self, step: Step, error: BaseException) -> None:
        """Hold a pause back while the code's other steps go on, since after it they could begin nothing."""
        if isinstance(as_halt(error), Parked) and (step.is_concurrent or len(self._in_flight) > 1):
            with idle([step]):
                await self._until(lambda: self._is_quiet(QUIET_SECONDS))

    async def wait_for_steps(self, step: Step, keys: Sequence[str]) -> None:
        """Let these steps end before `step` goes on. If one of them waits, so does this."""
        with idle([step]):
            await self._until(lambda: self._is_quiet(QUIET_SECONDS) or len(self._in_flight) == 1)
            await self._until(lambda: not any(each.key in keys for each in list(self._in_flight)))
        self.check()

    def enter(self, step: Step) -> None:
        with self._lock:
            step.running += 1
            self._in_flight.add(step)

    def leave(self, step: Step) -> None:
        with self._lock:
            step.running -= 1
            if not step.running:
                self._in_flight.remove(step)
            self._last_active = time.monotonic()

    def note(self, step: Step, error: BaseException | None) -> None:
        """Note that a step has ended, and the error, if any, that the code gets from it."""
        with self._lock:
            self._masks.pop(step, None)
            if halt := as_halt(error):
                self.halt = joined(self.halt, halt)
            elif isinstance(error, Exception):
                failures.blame(error, Blame(frozenset([step.key])))
                self._failures.append((error, len(self.reached)))

    @property
    def has_unaccounted_writes(self) -> bool:
        return bool(self._unreached.owed)

    @property
    def has_unreached_steps(self) -> bool:
        return bool(self._unreached.entries)

    def expects(self, kind: Kind, name: str) -> bool:
        """Whether the record has such a step that the code has not come to yet."""
        return any((each.kind, each.name) == (kind, name) for each in list(self._unreached.entries.values()))

    def has_unused_answer(self, step: Step) -> bool:
        """Whether this step's strand had another question next on the record, which a person has decided."""
        own = (each for each in list(self._unreached.entries.values()) if each.strand == step.id.strand)
        entry = next((each for each in own if each.kind == "question"), None)
        row = entry and (self.requests.get(entry.key) or self.requests.get(question_keys(entry.key, 1)[0]))
        return bool(row and row["state"] in ("answered", "approved"))

    @property
    def has_run_graph(self) -> bool:
        return any(step.id.kind in ("graph", "child") for step in self.reached)

    @property
    def is_writing(self) -> bool:
        """Whether cancelling it could leave a write without its outcome, or an approved one unmade."""
        return bool(self._unreached.owed) or any(step.is_write for step in list(self._in_flight))

    async def account_for_writes(self, step: Step, new: str) -> None:
        """Hold the new write that `step` makes, until the code has come to every write that it made before."""
        patience = CONCURRENT_PATIENCE_SECONDS if step.is_concurrent else PATIENCE_SECONDS
        await self._until(lambda: not self._unreached.owed or self.halt is not None or self._is_quiet(patience))
        self.check()
        if missing := next(iter(self._unreached.owed.values()), None):
            made = f"called {missing.name} with {shorten(missing.input or '', 200)}"
            made = made if missing.kind == "tool" else "ran a graph or a task that wrote"
            error = Unrepeatable if missing.seq > self.attempt.first_seq else Incompatible
            raise Failed(
                error(
                    f"In run {self.attempt.run_id}, {self.name} {made} before, "
                    f"and now leaves that out and calls {new}. "
                    "Code that runs again must make the same calls: take ids and times from the graph's state or "
                    "from now(). If it has changed, go on with the earlier code, or cancel the run."
                )
            )

    # The end

    async def finish(self, error: BaseException | None) -> None:
        """The code has returned or raised. Let its steps end, and raise a wait or a stop that it caught."""
        try:
            if isinstance(error, Exception | None):
                await self._join(is_whole=error is None)
        finally:
            self.has_ended = True
        if halt := as_halt(error):
            self.halt = joined(self.halt, halt)
        if not isinstance(error, Exception | None):
            self.halt = self.halt or Stopped()
        elif self.halt:
            raise self.halt from None
        elif error:
            failures.blame(error, self._blame(error))
        elif any(entry.is_open for entry in self._unreached.entries.values()):
            await self.attempt.commit(self._close_unreached, "request")

    async def _join(self, *, is_whole: bool) -> None:
        def is_done() -> bool:
            if self._in_flight or any(is_coming() for is_coming in self.about_to_begin):
                return False
            if self.open_graphs:
                return self._is_quiet(1.0)
            is_expected = is_whole and not self.halt and any(entry.is_open for entry in self._unreached.owed.values())
            return not is_expected or self._is_quiet(PATIENCE_SECONDS)

        await self._until(is_done)

    def _blame(self, error: BaseException) -> Blame:
        """The failed steps that ended the code, and so may be tried again. One that it went on from may not."""
        direct = {id(each) for each in failures.causes(error, and_context=False)}
        handled = {id(each) for each in failures.causes(error, and_context=True)}
        found = Blame()
        for failure, position in self._failures:
            later = self.reached[position:]
            is_unused = not later or (id(failure) in handled and not any(step.is_write for step in later))
            if id(failure) in direct or is_unused:
                handlers = frozenset(step.key for step in later if step.handling is failure)
                found |= failures.blame_of(failure) | Blame(handlers=handlers)
        return found

    def _close_unreached(self, run: RunTx) -> None:
        """The code has changed, and ended without some recorded steps.

        Its questions and waits are withdrawn. A call cannot always be, and then stops the run.
        """
        left = steps.inside(run.tx, run.id, [key for key, entry in self._unreached.entries.items() if entry.is_open])
        for call in steps.still_open(run.tx, run.id):
            is_asked = call.state == "held" and requests.standing(run, call.key, "approval")
            if call.key in left and (is_asked or (call.effect != "read" and call.tries)):
                raise Incompatible(
                    f"Run {run.id} has an open call to {call.name}, which {self.name} no longer makes. "
                    f"{OPEN_CALL_ADVICE}"
                )
        waits.withdraw(run, [*question_rows(run.tx, run.id, steps.entries(run.tx, run.id, list(left))), *left])

    def _is_quiet(self, seconds: float) -> bool:
        is_busy = any(not step.waiting for step in list(self._in_flight))
        return not is_busy and time.monotonic() - self._last_active >= seconds

    async def _until(self, is_met: Callable[[], bool]) -> None:
        """Poll for a condition, since the code's threads and coroutines tell nobody when they have nothing left to do.

        While the run's loop is blocked they cannot go on, so then it returns at once.
        """
        pause = 0.002
        while not (is_met() or is_loop_blocked.get()):
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.1)


@contextmanager
def idle(nested: Sequence[Step]) -> Iterator[None]:
    """Mark these nested steps as only waiting, for the length of the block."""
    for step in nested:
        step.waiting += 1
    try:
        yield
    finally:
        for step in nested:
            step.waiting -= 1


def question_keys(key: str, count: int | None) -> list[str]:
    """The keys of a question's requests. One that asks about `count` calls has a request for each."""
    return [key] if count is None else [f"{key}:{number}" for number in range(count)]


def question_rows(tx: Tx, run_id: str, entries: list[Entry]) -> dict[str, Row]:
    keys = [
        key
        for entry in entries
        if entry.kind == "question"
        for key in question_keys(entry.key, int(entry.detail) if entry.detail else None)
    ]
    return {row["key"]: row for row in requests.with_keys(tx, run_id, keys)} if keys else {}
