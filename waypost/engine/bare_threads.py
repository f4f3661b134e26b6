"""A thread that a node starts by itself is outside the run, since it may go on to serve other users' runs.

A write from there could be repeated, so it is refused.
"""

from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass
from weakref import ReferenceType

from waypost.engine.control_flow import Failed
from waypost.engine.tasks import Task
from waypost.errors import Forbidden


@dataclass(frozen=True)
class Starter:
    """The code that started a thread, and the LangChain tools that its run gates, or counts as reads, by name."""

    task: ReferenceType[Task]
    gated: Collection[str]
    reads: Collection[str]


started_by: ContextVar[Starter | None] = ContextVar("waypost_started_by", default=None)


def refuse_call(name: str, *, is_foreign: bool = False) -> None:
    """Fail the run whose node started this thread. After that node's end, an ungated LangChain tool may run."""
    if (starter := started_by.get()) is None or (name in starter.reads and name not in starter.gated):
        return
    refusal = Forbidden(
        f"{name} was not run: it was called from a thread that a node started, which is outside the run, so it could "
        "run twice. Use a ThreadPoolExecutor or asyncio.to_thread, and start a thread that serves many runs outside "
        f'any node. If it only reads, say so: [tools.{name}] effect = "read".'
    )
    # A write's own function does not run again, so what its threads do is part of that one write.
    if (task := starter.task()) and not (task.has_ended or task.is_write):
        task.halt = Failed(refusal)
    elif is_foreign and name not in starter.gated:
        return
    raise refusal
