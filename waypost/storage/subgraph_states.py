"""Subgraphs with `checkpointer=True`, whose state outlasts their node. A branch must take them back with it."""

from waypost.storage.database import Tx


def is_lasting(ns: str) -> bool:
    """Whether a namespace is that of such a subgraph. Any other has a colon and its task's id in it."""
    return ":" not in ns


def changed_since(tx: Tx, thread_id: str, checkpoint_id: str) -> list[tuple[str, str | None, int]]:
    """The subgraphs that have gone on since this checkpoint of the outer graph.

    Each comes as its namespace, the checkpoint that it was at then, if any, and its newest step. As in LangGraph, the
    order of two checkpoints' ids says which came first.
    """
    sql = "SELECT ns, id, step FROM checkpoints WHERE thread_id = :thread AND ns <> '' AND enclosing_id IS NULL"
    then: dict[str, str] = {}
    newest: dict[str, tuple[str, int]] = {}
    for row in tx.all(f"{sql} ORDER BY step, id", thread=thread_id):
        newest[row["ns"]] = row["id"], row["step"]
        if row["id"] < checkpoint_id:
            then[row["ns"]] = row["id"]
    return [(ns, then.get(ns), step) for ns, (id, step) in newest.items() if is_lasting(ns) and id != then.get(ns)]
