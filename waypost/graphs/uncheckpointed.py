"""Lets a subgraph with `checkpointer=False` run under `durability="sync"`, which it inherits from a workflow.

LangGraph then waits for a checkpoint that it never began, and raises `AttributeError`. A class-level default
changes nothing for a graph that does checkpoint.
"""

from collections.abc import Generator

from langgraph.pregel._loop import PregelLoop


class _Saved:
    def result(self) -> None:
        return None

    def __await__(self) -> Generator[None]:
        yield from ()


def allow() -> None:
    PregelLoop._put_checkpoint_fut = _Saved()  # type: ignore[assignment]
