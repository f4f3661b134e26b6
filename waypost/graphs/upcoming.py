"""The nodes that a stored graph would run next. LangGraph drops a step whose node is gone, and goes on as if done."""

from collections.abc import Mapping
from typing import Any

from langgraph.checkpoint.serde.types import TASKS
from langgraph.pregel import Pregel

from waypost.storage.database import Tx
from waypost.storage.states import outline

_TRIGGER = "branch:to:"


def upcoming(channels: Mapping[str, Any]) -> list[str]:
    triggered = [name.removeprefix(_TRIGGER) for name in channels if name.startswith(_TRIGGER)]
    for name, seen in channels.items():
        if name.startswith("join:") and isinstance(seen, set):
            starts, _, end = name.removeprefix("join:").rpartition(":")
            triggered += [end] * (seen == set(starts.split("+")))
    return sorted({*triggered, *(send.node for send in channels.get(TASKS) or ())})


def missing_node(tx: Tx, graph: Pregel[Any, Any, Any, Any], thread_id: str, run_id: str, prefix: str) -> str | None:
    """The path of an upcoming node that `graph` lacks, in it or in the subgraphs of its current step."""
    own = "FROM checkpoints WHERE thread_id = :thread AND run_id = :run"
    newest = f"SELECT id {own} AND ns = :ns ORDER BY step DESC, id DESC LIMIT 1"
    rows = tx.all(
        f"SELECT ns, data {own} AND id >= ({newest}) ORDER BY step, id", thread=thread_id, run=run_id, ns=prefix
    )
    for ns, data in {row["ns"]: row["data"] for row in rows if row["ns"].startswith(prefix)}.items():
        path = [part.partition(":")[0] for part in ns.removeprefix(prefix).split("|") if part]
        inner: Any = graph
        for name in path:
            # Which graph a node's own code invokes is known only by running it.
            inner = inner.nodes[name].bound if isinstance(inner, Pregel) and name in inner.nodes else None
        for node in upcoming(outline(bytes(data))) if isinstance(inner, Pregel) else ():
            if node not in inner.nodes:
                return "/".join([*path, node])
    return None
