"""The nodes of a stopped step that have nothing to do yet: those that still wait, and those that have finished."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

from langgraph.types import Interrupt

from waypost.storage import requests
from waypost.storage.database import Row, Tx

WAITS = "waypost_requests"
"""In the value of a pause: the ids of its waits."""
WIDE = 20
"""With more resting branches than this, a fan-out runs only the others, and shows their writes when it ends."""
_SEND = re.compile(r"~__pregel_push, (\d+), 0+")


@dataclass(frozen=True)
class Resting:
    waiting: Mapping[str, list[str]] = field(default_factory=dict)
    """The waits of each node that would only stop at the same place, by its id."""
    left_out: Collection[int] = ()
    """The positions of the `Send` branches that are hidden from LangGraph. The step cannot end while any is."""
    others: Collection[str] = ()
    """The ids of the nodes that LangGraph is shown."""

    @property
    def waits(self) -> list[str]:
        return [id for ids in self.waiting.values() for id in ids]


def waits_in(pauses: Iterable[Interrupt]) -> list[str]:
    """The waits behind the pauses that LangGraph has gathered."""
    return [id for pause in pauses if isinstance(pause.value, dict) for id in pause.value.get(WAITS, ())]


def after(tx: Tx, checkpoint: Row) -> Resting:
    rows = tx.all(
        "SELECT task_id, task_path, idx, waits FROM checkpoint_writes "
        "WHERE thread_id = :thread AND ns = :ns AND checkpoint_id = :id AND idx <= 0",
        thread=checkpoint["thread_id"],
        ns=checkpoint["ns"],
        id=checkpoint["id"],
    )
    parked = {row["task_id"]: waits.split() for row in rows if (waits := row["waits"])}
    settled = requests.settled_among(tx, list(chain.from_iterable(parked.values()))) if parked else set()
    waiting = {task: ids for task, ids in parked.items() if settled.isdisjoint(ids)}
    left_out, others = set(), []
    for row in rows:
        is_at_rest = (task := row["task_id"]) in waiting or (row["idx"] == 0 and task not in parked)
        if is_at_rest and (found := _SEND.fullmatch(row["task_path"])):
            left_out.add(int(found[1]))
        else:
            others.append(task)
    return Resting(waiting, left_out, others) if waiting and len(left_out) > WIDE else Resting(waiting)
