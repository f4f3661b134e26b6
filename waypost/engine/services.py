"""What a runner lends to all of its runs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from waypost.engine.live import Live
from waypost.engine.threads import Threads
from waypost.models.controls import Controls
from waypost.records import Run
from waypost.settings import Settings
from waypost.storage.database import Row
from waypost.storage.liveness import Owner
from waypost.storage.runs import RunStore, RunTx

if TYPE_CHECKING:
    from waypost.memory.long_term import Memory
    from waypost.models.gateway import Gateway

T = TypeVar("T")
Intercept = Callable[[Any, dict[str, Any], Any, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""Takes the `Tool`, its arguments, the `ToolContext`, and a function that runs the real one."""

logger = logging.getLogger("waypost")


class Items(Protocol):
    """What a `map` needs of the runner."""

    def prepare_items(
        self, definition: Any, root: Row, key: str, needs_price: bool, inputs: list[tuple[int, Any]]
    ) -> list[Callable[[RunTx], object]]:
        """Check numbered inputs. Each function returned creates an item's run, in a transaction of its root."""

    def finds_by_name(self, app: str, definition: Any) -> bool:
        """Whether any process with this app would come to this agent or workflow by its name."""

    def cancel_items(self, root: RunTx, key: str) -> None:
        """End for good the items of a map that could still go on."""

    async def get_all(self, run_ids: list[str]) -> list[Run]: ...


class CodeOfRuns(dict[tuple[str, str], Any]):
    """By a run's id: the agents that it has mapped or invoked, and its calls' tools if it made their undos.

    Only the latest are kept. Without its code, an item wakes its parent's node, and an undo goes to a person.
    """

    MOST = 2000

    def keep(self, run_id: str, name: str, code: Any) -> None:
        self.pop((run_id, name), None)
        self[run_id, name] = code
        while len(self) > self.MOST:
            self.pop(next(iter(self)), None)


@dataclass
class Services:
    """The runner's shared parts. An eval sets `intercept`, which is then called in place of every tool."""

    settings: Settings
    store: RunStore
    owner: Owner
    controls: Controls
    live: Live
    memory: "Memory"
    threads: Threads
    deps: Any = None
    intercept: Intercept | None = None
    node_threads: Threads = field(default_factory=lambda: Threads(2**20))
    resources: dict[Any, Any] = field(default_factory=dict)
    """Things that last as long as the runner, such as connections to MCP servers. `closing` closes them."""
    undoable: dict[tuple[str, str], Any] = field(default_factory=dict)
    """The tools with an undo that runs have called, by app and the undo's name."""
    apps: dict[str, Any] = field(default_factory=dict)
    """The agents, teams and workflows that the runner was given."""
    nested: dict[tuple[str, str], Any] = field(default_factory=dict)
    """The agents, teams and workflows that nodes have used, by their run's app and their name."""
    of_runs: CodeOfRuns = field(default_factory=CodeOfRuns)
    items: "Items" = field(init=False)
    closing: AsyncExitStack = field(default_factory=AsyncExitStack)
    on_erase: list[Callable[[str], object]] = field(default_factory=list)
    """Called with a user who is being erased, by resources that hold something of theirs."""
    calls: dict[asyncio.Future[Any], tuple[str, str]] = field(default_factory=dict)
    """The writes that are running in this process, with their run and key."""
    background: set[asyncio.Task[Any]] = field(default_factory=set)
    overdue: set[asyncio.Task[Any]] = field(default_factory=set)

    @cached_property
    def gateway(self) -> "Gateway":
        from waypost.models.gateway import Gateway

        return Gateway(self.settings.gateway, self.controls)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run work that must finish before the database closes, whether or not anyone awaits it."""
        task = asyncio.create_task(work)
        self.background.add(task)
        task.add_done_callback(self._reap)
        return task

    async def close(self) -> None:
        """Let writes end, then let go of everything.

        One that is past its time-out is not waited for, but the database and the owner's lock outlast it.
        """
        while busy := self.background - self.overdue:
            await asyncio.wait(busy)
        if self.background:
            self._closing_later = asyncio.create_task(self._close())
        else:
            await self._close()

    async def _close(self) -> None:
        while self.background:
            await asyncio.wait(self.background)
        async with AsyncExitStack() as stack:
            stack.callback(self.owner.release)
            stack.callback(self.threads.close)
            stack.callback(self.node_threads.close)
            stack.callback(self.store.db.close)
            for close in (self.controls.close, self.live.close, self.memory.close, self.closing.aclose):
                stack.push_async_callback(close)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self.background.discard(task)
        self.overdue.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.debug("Background work ended with %r", error)
