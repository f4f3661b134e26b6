"""One attempt at a run: from an owner's claim until it lets go."""

import asyncio
import json
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.store.base import BaseStore

from waypost.engine.branches import Branches
from waypost.engine.control_flow import Failed, Stopped
from waypost.engine.limits import Meter, WorkerMeter
from waypost.engine.services import Services
from waypost.errors import Incompatible
from waypost.models.contract import Prompt
from waypost.plain import digest, loads
from waypost.records import Limits
from waypost.storage.database import Row, Tx
from waypost.storage.journal import Journal
from waypost.storage.runs import RunTx, app_of
from waypost.storage.states import Codec

T = TypeVar("T")

FLUSH_SECONDS = 0.1
NO_USER = "(no user)"
"""Whose memory is the store of the runs that name no user."""


class Replayed(Protocol):
    """An earlier run that today's code is being compared with. Its methods raise at the first difference."""

    def compare(self, key: str, prompt: Prompt) -> None:
        """Today's code is about to send this prompt."""

    def compare_gate(self, key: str, tool: str, is_gated: bool) -> None:
        """Today's code would hold this call for approval, or would not."""

    def missing(self, key: str, what: str) -> Exception:
        """What to raise when today's code wants something that the record lacks."""


class Attempt:
    """The run's fixed facts, and the state that its nodes share. `values` are its run values when it was claimed."""

    def __init__(
        self,
        services: Services,
        row: Row,
        limits: Limits,
        values: Mapping[str, bytes],
        replayed: Replayed | None = None,
    ) -> None:
        self.services = services
        self.loop = asyncio.get_running_loop()
        self.run_id: str = row["id"]
        self.row = row
        self.app = app_of(row)
        self.user: str | None = row["user_id"] or None
        self.roles: tuple[str, ...] = tuple(loads(row["roles"]))
        self.context: dict[str, Any] = loads(row["context"])
        self.thread: str = json.loads(row["thread"])
        self.position: int = row["position"]
        self.first_seq: int = row["events"]
        self.is_from_first_release: bool = row["format"] == 1
        """Release 0.1.0 began it, and kept less about its steps."""
        self.values = values
        self.replayed = replayed
        self.is_fork: bool = row["fork"] is not None
        self.is_copy = self.is_fork or replayed is not None
        """Its record was copied from another run's."""
        self.interjections: dict[str, str] = json.loads(row["fork"])["says"] if self.is_fork else {}
        """What the user says in a fork, by the number of turns before it."""
        self.has_past: bool = row["fence"] > 1 or self.is_copy
        """Whether code can come to a step that is on the record already."""
        self.passes = 0
        """How often code of this attempt has begun to run again."""
        self.journal = Journal(services.store, row)
        self.journal.on_pause = lambda: self.stop("paused")
        self.journal.on_root_spent = lambda: self.stop("queued")
        self.meter = Meter(self.journal, services, limits, row["allowance"])
        self.worker_meters: dict[str, WorkerMeter] = {}
        self.branches = Branches()
        self.writes: dict[str, asyncio.Task[Any]] = {}
        """Writes under way, by key. Cancelling a node does not cancel them."""
        self.gated_names: set[str] = set()
        """The LangChain tools that need approval by name, which no thread outside the run may call meanwhile."""
        self.read_names: set[str] = set()
        """Those that are reads by name."""
        self.uses_cache = False
        """A graph in it has a cache, which may answer for a node."""
        self.stop_as: str | None = None
        self.traced = False
        self.trace_config: Callable[[], RunnableConfig] = RunnableConfig
        self._locals: dict[tuple[Callable[[], Any], Hashable], Any] = {}
        self._flush_is_due = False

    @property
    def store(self) -> BaseStore:
        """The LangGraph store of the run's code: its user's memory."""
        from waypost.memory.store import MemoryStore

        return MemoryStore(self.services.memory, self.user or NO_USER, self.row)

    def local(self, kind: Callable[[], T], key: Hashable = None) -> T:
        """This attempt's one object of a kind for a key, made on first use. Each module keeps its own kinds."""
        if (kind, key) not in self._locals:
            self._locals[kind, key] = kind()
        found: T = self._locals[kind, key]
        return found

    def idempotency_key(self, key: str, arguments: str | None) -> str:
        """The key that a tool passes to its service, so that the service can tell a repeat.

        The arguments count too, since after a restore from a backup a model may make another call as the same step.
        """
        return digest(self.run_id, key) if self.is_from_first_release else digest(self.run_id, key, arguments)

    def run_again(self) -> None:
        """Note that code is about to run again in this attempt, and so must look for its steps on the record."""
        self.has_past = True
        self.passes += 1

    def before_new(self, key: str, what: str) -> None:
        """The run is about to do something that is not on its record. A replay ends here, and so does a pause."""
        if self.replayed:
            raise self.replayed.missing(key, what)
        self.check()

    async def read(self, work: Callable[[Tx], T]) -> T:
        """Read the record, with all that an earlier pass of this attempt added to it."""
        if self.passes and self.journal.is_dirty:
            await self.journal.flush()
        return await self.services.store.db.read(work)

    async def commit(self, work: Callable[[RunTx], T], point: str) -> T:
        """Commit `work`. If it finds that the code has changed, the run stops, and no node can catch that."""
        try:
            return await self.journal.commit(work, point)
        except Incompatible as error:
            raise Failed(error) from None

    def keep_output(self, codec: Codec, output: Any, *, is_state: bool) -> None:
        """Stage what `Run.output` gives. A graph's state holds `Run.messages` too."""
        data = codec.encode(output, self.journal.message_refs, is_state=is_state)
        self.journal.stage(lambda run: run.put_value("output", data))

    def on_loop(self, work: Callable[[], object]) -> None:
        """Call something on the run's loop, from any thread. A sync node can outlive that loop."""
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(work)

    def flush_soon(self) -> None:
        """Commit what is staged before long, so that others see it while a slow node works."""
        if not self._flush_is_due:
            self._flush_is_due = True
            self.on_loop(lambda: self.loop.call_later(FLUSH_SECONDS, self._flush, self.journal.commits))

    def _flush(self, commits: int) -> None:
        self._flush_is_due = False
        if self.journal.is_dirty and self in under_way:
            # The run committed meanwhile, so what is staged now is newer and can wait.
            if self.journal.commits > commits:
                self.flush_soon()
            else:
                self.services.spawn(self.journal.flush())

    def stop(self, status: str) -> None:
        """Begin nothing new. The run takes this status once what is under way has ended."""
        self.stop_as = self.stop_as or status
        self.branches.wake()

    def check(self) -> None:
        if self.stop_as:
            raise Stopped

    async def sleep(self, seconds: float) -> None:
        """Sleep, unless the run is stopped first."""
        until = self.loop.time() + seconds
        while not self.stop_as and (left := until - self.loop.time()) > 0:
            await self.branches.change(left)
        self.check()


under_way: set[Attempt] = set()
"""Those of every runner in this process."""
