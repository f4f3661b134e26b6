"""Shows how far a long indexing job is."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from waypost.memory.vectors import Progress


@contextmanager
def reporting(progress: Progress | bool | None, label: str) -> Iterator[Progress | None]:
    """The caller's function, or a bar on standard error: always for True, and on a terminal for None."""
    if callable(progress):
        yield progress
        return
    if not (sys.stderr.isatty() if progress is None else progress):
        yield None
        return
    with ExitStack() as stack:
        bar: Any = None

        def show(done: int, total: int) -> None:
            nonlocal bar
            if bar is None:  # Only now is it known that there is work to show.
                from rich.console import Console
                from rich.progress import Progress as Bar

                bar = stack.enter_context(Bar(console=Console(stderr=True), redirect_stdout=False))
                bar.add_task(label)
            bar.update(bar.task_ids[0], completed=done, total=total)

        yield show
