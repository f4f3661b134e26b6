"""LangGraph's checkpointer on Waypost's tables. A message is stored once, however many checkpoints hold it."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.types import INTERRUPT

from waypost.storage import blobs
from waypost.storage.blobs import MessageRefs
from waypost.storage.database import Database, Row, Tx
from waypost.storage.resting import Resting, waits_in
from waypost.storage.states import Codec

Write = Callable[[Tx], object]
Stored = tuple[Row, list[Row], Mapping[str, bytes], Resting]

_PUT = (
    "INSERT INTO checkpoints (thread_id, ns, id, parent_id, run_id, step, enclosing_id, data) "
    "VALUES (:thread, :ns, :id, :parent, :run_id, :step, :within, :data) "
    "ON CONFLICT (thread_id, ns, id) DO UPDATE SET data = excluded.data"
)
_PUT_WRITE = (
    "INSERT INTO checkpoint_writes (thread_id, ns, checkpoint_id, task_id, task_path, channel, run_id, idx, "
    "waits, data) VALUES (:thread, :ns, :id, :task, :path, :channel, :run_id, :idx, :waits, :data) "
    "ON CONFLICT (thread_id, ns, checkpoint_id, task_id, idx) "
    "DO UPDATE SET channel = excluded.channel, data = excluded.data WHERE excluded.idx < 0"
)


class Checkpointer(BaseCheckpointSaver[int]):
    """Reads and encodes checkpoints. Only its fenced subclass, which a run has, writes them."""

    _run_id: str | None = None

    def __init__(self, db: Database, codec: Codec | None = None) -> None:
        self._db = db
        self._codec = codec or Codec()
        super().__init__(serde=self._codec.serde)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        thread, ns = self._address(config)
        wanted = config["configurable"].get("checkpoint_id")

        def fetch(tx: Tx) -> Stored | None:
            where = "FROM checkpoints WHERE thread_id = :thread AND ns = :ns"
            # Checkpoint ids follow the clock, and the next owner's clock may be behind.
            chosen = ":id" if wanted else f"(SELECT id {where} ORDER BY step DESC, id DESC LIMIT 1)"
            row = tx.one(f"SELECT * {where} AND id = {chosen}", thread=thread, ns=ns, id=wanted)
            return _with_parts(tx, row, self._resting(tx, row, config)) if row else None

        stored = await self._db.read(fetch)
        return stored and self._as_tuple(stored)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """When a graph goes on from an earlier checkpoint, LangGraph asks where each subgraph stood before it."""
        assert config is not None and not filter
        thread, ns = self._address(config)
        sql = (
            f"SELECT * FROM checkpoints WHERE thread_id = :thread AND ns = :ns {'AND id < :before' if before else ''} "
            "ORDER BY step DESC, id DESC LIMIT :limit"
        )

        def fetch(tx: Tx) -> Sequence[Stored]:
            until = before and before["configurable"]["checkpoint_id"]
            rows = tx.all(sql, thread=thread, ns=ns, before=until, limit=limit or 2**31)
            return [_with_parts(tx, row, Resting()) for row in rows]

        for stored in await self._db.read(fetch):
            yield self._as_tuple(stored)

    def _address(self, config: RunnableConfig) -> tuple[str, str]:
        """The thread and namespace as they are stored."""
        given = config["configurable"]
        return str(given["thread_id"]), given.get("checkpoint_ns") or ""

    def _config(self, thread: str, ns: str, checkpoint_id: str) -> RunnableConfig:
        return {"configurable": {"thread_id": thread, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}}

    def _within(self, ns: str, metadata: CheckpointMetadata) -> str | None:
        """The checkpoint that the enclosing graph is at, or None for the thread's own graph.

        Once the enclosing graph has a newer checkpoint, this graph's are no longer needed.
        """
        return None

    def _resting(self, tx: Tx, checkpoint: Row, config: RunnableConfig) -> Resting:
        """The branches that need not be read."""
        return Resting()

    def _message_refs(self) -> MessageRefs:
        return MessageRefs()

    def _putting(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, message_refs: MessageRefs
    ) -> Write:
        thread, ns = self._address(config)
        rest = {key: value for key, value in checkpoint.items() if key != "channel_values"}
        row = {
            "thread": thread,
            "ns": ns,
            "id": checkpoint["id"],
            "parent": config["configurable"].get("checkpoint_id"),
            "run_id": self._run_id,
            "step": metadata.get("step", 0),
            "within": self._within(ns, metadata),
            "data": self._codec.encode(checkpoint["channel_values"], message_refs, checkpoint=rest, metadata=metadata),
        }
        return lambda tx: tx.run(_PUT, **row)

    def _putting_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str, *, are_kept: bool
    ) -> Write:
        """Writes that `are_kept` share their tools' long results with the record and the checkpoints."""
        thread, ns = self._address(config)
        # The run's own cache would go stale, since a reducer may yet give a message its id.
        refs = MessageRefs() if are_kept else None
        task = {"thread": thread, "ns": ns, "id": config["configurable"]["checkpoint_id"], "task": task_id}
        rows = [
            task
            | {"path": task_path, "run_id": self._run_id, "channel": channel}
            | {"idx": WRITES_IDX_MAP.get(channel, index), "data": self._codec.encode_write(value, refs)}
            | {"waits": " ".join(waits_in(value)) or None if channel == INTERRUPT else None}
            for index, (channel, value) in enumerate(writes)
        ]

        def put(tx: Tx) -> None:
            blobs.write(tx, thread, refs.unwritten if refs else {})
            tx.many(_PUT_WRITE, rows)

        return put

    def _as_tuple(self, stored: Stored) -> CheckpointTuple:
        row, writes, found, resting = stored
        values, extra = self._codec.decode_with_extra(bytes(row["data"]), found, self._message_refs(), resting.left_out)
        return CheckpointTuple(
            config=self._config(row["thread_id"], row["ns"], row["id"]),
            checkpoint=extra["checkpoint"] | {"channel_values": values},
            metadata=extra["metadata"],
            parent_config=row["parent_id"] and self._config(row["thread_id"], row["ns"], row["parent_id"]),
            pending_writes=[
                (w["task_id"], w["channel"], self._codec.decode_write(bytes(w["data"]), found)) for w in writes
            ],
        )


def current(tx: Tx, thread_id: str, run_id: str) -> list[Row]:
    """A run's newest checkpoint, and those of the subgraphs that its step has begun."""
    own = "FROM checkpoints WHERE thread_id = :thread AND run_id = :run"
    newest = f"SELECT id {own} AND ns = '' ORDER BY step DESC, id DESC LIMIT 1"
    rows = tx.all(f"SELECT * {own} AND id >= ({newest}) ORDER BY step, id", thread=thread_id, run=run_id)
    return list({row["ns"]: row for row in rows}.values())


def routing_writes(tx: Tx, checkpoint: Row, sends: str, edges: tuple[str, ...]) -> list[Row]:
    """What the finished nodes after a checkpoint wrote to say which come next."""
    where = "FROM checkpoint_writes WHERE thread_id = :thread AND ns = :ns AND checkpoint_id = :id"
    params = {"thread": checkpoint["thread_id"], "ns": checkpoint["ns"], "id": checkpoint["id"]}
    names = [row["channel"] for row in tx.all(f"SELECT DISTINCT channel {where} AND idx >= 0", **params)]
    some = [name for name in names if name == sends or name.startswith(edges)]
    return tx.all(f"SELECT DISTINCT channel, data {where} AND channel IN :some", some=some, **params) if some else []


def _with_parts(tx: Tx, row: Row, resting: Resting) -> Stored:
    some = "AND task_id IN :tasks" if resting.left_out else ""
    writes = tx.all(
        "SELECT task_id, channel, data FROM checkpoint_writes "
        f"WHERE thread_id = :thread AND ns = :ns AND checkpoint_id = :id {some} ORDER BY task_path, task_id, idx",
        tasks=resting.others,
        thread=row["thread_id"],
        ns=row["ns"],
        id=row["id"],
    )
    refs = [ref for each in (row, *writes) for ref in blobs.refs_in(bytes(each["data"]))]
    return row, writes, blobs.read(tx, row["thread_id"], refs), resting
