"""The checkpointer of a run: every write goes through the owner's journal, and so past its fence."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    empty_checkpoint,
)
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.types import Interrupt

from waypost import payloads
from waypost.errors import InvalidInput
from waypost.storage import resting, subgraph_states
from waypost.storage.blobs import MessageRefs
from waypost.storage.checkpointer import Checkpointer, Stored, Write
from waypost.storage.database import Row, Tx
from waypost.storage.journal import Journal
from waypost.storage.runs import RunTx
from waypost.storage.states import Codec

T = TypeVar("T")

_NO_TASK = "00000000-0000-0000-0000-000000000000"
_TASK = "thread_id = :thread AND ns = :ns AND checkpoint_id = :id"


class FencedCheckpointer(Checkpointer):
    """Keeps a run's newest checkpoint in each namespace. `prefix` sets a worker's graph apart from the others, and
    `within` is the checkpoint that the user's graph around it is at. A nested graph's go once that has a newer one.

    A `buffered` one holds the newest in memory until the journal next commits. That suits Waypost's own nodes,
    which find their calls on the record when they run again. A user's graph commits every step, but for `may_wait`.
    A node's error is stored as text, through `mask`. `from_thread` is how a sync subgraph waits for the run's loop.
    """

    def __init__(
        self,
        journal: Journal,
        codec: Codec,
        *,
        prefix: str = "",
        within: str | None = None,
        buffered: bool,
        mask: Callable[[str], str],
        from_thread: Callable[[Awaitable[Any]], Any],
    ) -> None:
        super().__init__(journal.store.db, codec)
        self._journal = journal
        self._loop = asyncio.get_running_loop()
        self._run_id = journal.run_id
        self._prefix = prefix
        self._enclosing = within
        self._buffered = buffered
        self._mask = mask
        self._wait_from_thread = from_thread
        self._newest: dict[str, tuple[RunnableConfig, Checkpoint, CheckpointMetadata]] = {}
        self._last: tuple[RunnableConfig, Checkpoint, CheckpointMetadata] | None = None
        self._stored: dict[str, str] = {}
        self._bare_puts: dict[str, Callable[[RunTx], object]] = {}
        """By namespace, what was staged to store the newest checkpoint, as long as that has no writes."""
        self._held: dict[tuple[str, str], tuple[RunnableConfig, Sequence[tuple[str, Any]], str]] = {}
        self._last_writes: list[Callable[[], None]] = []
        """Stages the writes of a step's only node, which the checkpoint that follows them may make needless."""
        self._fetched: list[CheckpointTuple | None] = []
        self.root: RunnableConfig = {"configurable": {"thread_id": journal.thread_id, "checkpoint_ns": ""}}
        self.state: dict[str, Any] = {}
        """The channel values of the graph's newest checkpoint."""
        self.may_wait: set[str] = set()
        """The ids of the tasks whose writes, and of the checkpoints, that can go with the journal's next commit."""
        self.resting = resting.Resting()
        """As of the checkpoint that `latest` found."""
        self.checkpoint_id: str | None = None
        """That of the checkpoint which `latest` found."""
        self.base: str | None = None
        """For a branch, the checkpoint to begin from in place of the thread's newest."""
        self.keeps_steps = False
        """Whether the graph's earlier checkpoints stay too, each with an event, for clients to show and branch from."""

    @property
    def begun(self) -> bool:
        """Whether the checkpoint that `latest` found is this run's own."""
        return self._prefix in self._stored

    async def latest(self, *, known_empty: bool = False) -> CheckpointTuple | None:
        """Read the graph's newest checkpoint, and keep it for LangGraph, which asks next."""
        self._fetched.clear()
        self.resting = resting.Resting()
        saved = None if known_empty else await self.aget_tuple(self.root)
        if saved and self.base is not None and not self.begun:
            saved = await self._base_after(saved)
        self._fetched.append(saved)
        self.checkpoint_id = saved and saved.config["configurable"].get("checkpoint_id")
        self.state = saved.checkpoint["channel_values"] if saved else {}
        return saved

    def addressed(self, config: RunnableConfig) -> RunnableConfig:
        """The config that tells LangGraph to go back to the base, if this is a branch that has not begun."""
        at = {"checkpoint_id": self.base} if self.base and not self.begun else {}
        return {**config, "configurable": config["configurable"] | at}

    async def _base_after(self, newest: CheckpointTuple) -> CheckpointTuple:
        """The base with the newest one's step, so that steps go on growing and the branch becomes the newest.

        As a "loop" one it makes LangGraph store a checkpoint of this run's own before any node runs.
        """
        address: RunnableConfig = {"configurable": self.root["configurable"] | {"checkpoint_id": self.base}}
        found = await super().aget_tuple(address) if self.base else None
        if not self._buffered:
            await self._take_subgraphs_back()
        found = found or CheckpointTuple(self.root, empty_checkpoint(), {}, None, [])
        return found._replace(metadata={**found.metadata, "source": "loop", "step": newest.metadata["step"]})

    async def _take_subgraphs_back(self) -> None:
        """Give each lasting subgraph a newest checkpoint that holds what it had at the base."""
        thread, base = self._journal.thread_id, self.base or ""
        for ns, id, step in await self._db.read(lambda tx: subgraph_states.changed_since(tx, thread, base)):
            address: RunnableConfig = {"configurable": {"thread_id": thread, "checkpoint_ns": ns}}
            fresh = empty_checkpoint()
            then = await super().aget_tuple(self._config(thread, ns, id)) if id else None
            then = then or CheckpointTuple(address, fresh, {})
            copy: Checkpoint = {**then.checkpoint, "id": fresh["id"]}
            self._newest[ns] = (then.parent_config or address, copy, {**then.metadata, "step": step + 1})
        self._stage()

    def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        """A lasting subgraph has been taken back already, so LangGraph gets its newest checkpoint."""
        assert config is not None
        is_lasting = subgraph_states.is_lasting(self._address(config)[1])
        return super().alist(config, **options | ({"before": None} if is_lasting else {}))

    def keep_finished(self, channels: Collection[str]) -> None:
        """Let a new input keep what the finished nodes of a stopped step wrote to these. LangGraph would drop it."""
        if (saved := self._fetched[0]) and (writes := saved.pending_writes):
            writes += [(_NO_TASK, name, value) for task, name, value in writes if task != _NO_TASK and name in channels]

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if self._fetched and config["configurable"].get("checkpoint_id") in (None, self.checkpoint_id):
            return self._fetched.pop()
        if self._journal.is_dirty:
            await self._journal.flush()
        return await super().aget_tuple(config)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        thread, ns = self._address(config)
        self._newest[ns] = (config, checkpoint, metadata)
        if ns == self._prefix:
            self.state, self._last = checkpoint["channel_values"], self._newest[ns]
        if self._held:
            self._held = {task: held for task, held in self._held.items() if task[0] != ns}
        if self._buffered:
            self._journal.before_commit(self._stage)
        else:
            if ns != self._prefix or self.keeps_steps or metadata.get("counters_since_delta_snapshot"):
                self._stage_last_writes()
            self._stage()
            self._last_writes.clear()
            if checkpoint["id"] not in self.may_wait:
                await asyncio.sleep(0)  # From Python 3.12, LangGraph starts this before its step's hook has ended.
            await self._commit(checkpoint["id"], "checkpoint")
        return self._config(thread, ns, checkpoint["id"])

    @property
    def can_amend(self) -> bool:
        return self._last is not None and not self.keeps_steps

    def amend(self, values: dict[str, Any]) -> None:
        """Change these values in the checkpoint that LangGraph last gave, with the journal's next commit."""
        assert self._last is not None
        config, checkpoint, metadata = self._last
        self.state = self.state | values
        # LangGraph drops a value that has no version.
        versions = dict.fromkeys(values, 1) | checkpoint["channel_versions"]
        amended: Checkpoint = {**checkpoint, "channel_values": self.state, "channel_versions": versions}
        self._newest[self._prefix] = (config, amended, metadata)
        self._journal.before_commit(self._stage)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        task = (self._address(config)[1], task_id)
        writes = [write for write in writes if write[0] != RESUME]  # Answers come from the record.
        if all(channel in WRITES_IDX_MAP for channel, _ in writes):
            self._held[task] = (config, writes, task_path)
        elif not self._buffered:
            self._held.pop(task, None)
            for _, value in writes:
                for item in value if isinstance(value, list) else [value]:
                    if isinstance(item, BaseMessage):
                        self._journal.message_refs.forget(item)
            stage = partial(self._stage_writes, config, writes, task_id, task_path)
            if task_id in self.may_wait and task[0] == self._prefix and not self.resting.left_out:
                self.may_wait.remove(task_id)
                self._last_writes.append(stage)
            else:
                stage()
                await self._commit(task_id, "writes")

    def _stage_last_writes(self) -> None:
        while self._last_writes:
            self._last_writes.pop(0)()

    async def _commit(self, id: str, point: str) -> None:
        if id in self.may_wait:
            self.may_wait.remove(id)
        else:
            await self._journal.flush(point)

    # A subgraph that a sync node invokes calls these from that node's thread.

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._from_thread(self.aget_tuple(config))

    def list(self, *args: Any, **kwargs: Any) -> Iterator[CheckpointTuple]:
        async def listed() -> Iterator[CheckpointTuple]:
            return iter([each async for each in self.alist(*args, **kwargs)])

        return self._from_thread(listed())

    def put(self, *args: Any, **kwargs: Any) -> RunnableConfig:
        return self._from_thread(self.aput(*args, **kwargs))

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._from_thread(self.aput_writes(config, writes, task_id, task_path))

    def _from_thread(self, work: Coroutine[Any, Any, T]) -> T:
        if asyncio._get_running_loop() is self._loop:
            work.close()
            raise InvalidInput("A subgraph's invoke() in an async node would stall the run. Await its ainvoke().")
        result: T = self._wait_from_thread(work)
        return result

    def stopped(self) -> builtins.list[Interrupt]:
        """The graph has returned: stage its pauses and errors, and give the pauses."""
        with suppress(InvalidInput):  # The checkpoint was refused for the same reason, and that is the error.
            self._stage_last_writes()
        held, self._held = self._held, {}
        pauses: list[Interrupt] = []
        for (ns, task_id), (config, writes, path) in held.items():
            if not self._buffered and ns == self._prefix:
                self._stage_writes(config, writes, task_id, path)
            if ns == self._prefix:
                pauses += [pause for channel, value in writes if channel == INTERRUPT for pause in value]
        return pauses

    def _address(self, config: RunnableConfig) -> tuple[str, str]:
        return self._journal.thread_id, self._prefix + (config["configurable"].get("checkpoint_ns") or "")

    def _config(self, thread: str, ns: str, checkpoint_id: str) -> RunnableConfig:
        return super()._config(thread, ns.removeprefix(self._prefix), checkpoint_id)

    def _within(self, ns: str, metadata: CheckpointMetadata) -> str | None:
        is_a_tasks = not subgraph_states.is_lasting(ns.removeprefix(self._prefix))
        within = (
            [*metadata.get("parents", {}).values()][-1] if is_a_tasks and metadata.get("parents") else self._enclosing
        )
        if within:
            self._journal.enclosing_checkpoints.add(within)
        return within

    def _resting(self, tx: Tx, checkpoint: Row, config: RunnableConfig) -> resting.Resting:
        if config is not self.root or self._buffered or checkpoint["run_id"] != self._run_id:
            return resting.Resting()
        self.resting = resting.after(tx, checkpoint)
        return self.resting

    def _message_refs(self) -> MessageRefs:
        return self._journal.message_refs

    def _as_tuple(self, stored: Stored) -> CheckpointTuple:
        if stored[0]["run_id"] == self._run_id:
            self._stored.setdefault(stored[0]["ns"], stored[0]["id"])
            self._journal.enclosing_checkpoints.add(stored[0]["id"])  # An earlier attempt may have nested in it.
        return super()._as_tuple(stored)

    def _stage(self) -> None:
        newest, self._newest = self._newest, {}
        for ns, (config, checkpoint, metadata) in newest.items():
            put = self._putting(config, checkpoint, metadata, self._journal.message_refs)
            older, self._stored[ns] = self._stored.get(ns), checkpoint["id"]
            older = None if older == checkpoint["id"] else older
            if older and older in self._journal.enclosing_checkpoints:
                self._journal.enclosing_checkpoints.remove(older)
                self._journal.stage(lambda run, older=older: self._drop_nested(run.tx, older))  # type: ignore[misc]
            # A DeltaChannel is rebuilt from the writes of earlier checkpoints.
            is_kept = self.keeps_steps and subgraph_states.is_lasting(ns)
            if older and not is_kept and not metadata.get("counters_since_delta_snapshot"):
                self._stage_drop(ns, older)
            self._bare_puts[ns] = partial(_in_transaction, put)
            self._journal.stage(self._bare_puts[ns])
            if is_kept and ns == self._prefix:
                self._journal.emit(payloads.Checkpoint(id=checkpoint["id"]))

    def _stage_drop(self, ns: str, checkpoint_id: str) -> None:
        """Stage the removal of an older checkpoint. One that is replaced before any commit is never written."""
        if not (ns in self._bare_puts and self._journal.take_back(self._bare_puts[ns])):
            self._journal.stage(lambda run: self._drop(run.tx, ns, checkpoint_id))

    def _drop(self, tx: Tx, ns: str, checkpoint_id: str) -> None:
        params = {"thread": self._journal.thread_id, "ns": ns, "id": checkpoint_id}
        tx.run("DELETE FROM checkpoints WHERE thread_id = :thread AND ns = :ns AND id = :id", **params)
        if not self._buffered:
            tx.run(f"DELETE FROM checkpoint_writes WHERE {_TASK}", **params)

    def _drop_nested(self, tx: Tx, checkpoint_id: str) -> None:
        level = [checkpoint_id]
        while level:
            sql = (
                "DELETE FROM checkpoints WHERE run_id = :run AND enclosing_id IS NOT NULL AND enclosing_id IN :ids "
                "RETURNING ns, id"
            )
            gone = tx.all(sql, run=self._run_id, ids=level)
            level = [row["id"] for row in gone]
            if gone:
                sql = "DELETE FROM checkpoint_writes WHERE thread_id = :thread AND ns IN :names"
                tx.run(sql, thread=self._journal.thread_id, names=[row["ns"] for row in gone])

    def _stage_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> None:
        thread, ns = self._address(config)
        self._bare_puts.pop(ns, None)
        task = {"thread": thread, "ns": ns, "id": config["configurable"]["checkpoint_id"], "task": task_id}
        writes = [(channel, self._mask(repr(value)) if channel == ERROR else value) for channel, value in writes]
        put = self._putting_writes(config, writes, task_id, task_path, are_kept=self.keeps_steps)
        if task_id != _NO_TASK:
            # As in LangGraph's own loop, a task's writes replace its earlier ones, so no pause goes stale.
            sql = f"DELETE FROM checkpoint_writes WHERE {_TASK} AND task_id = :task"
            self._journal.stage(lambda run: run.tx.run(sql, **task))
        self._journal.stage(partial(_in_transaction, put))


def _in_transaction(write: Write, run: RunTx) -> None:
    write(run.tx)
