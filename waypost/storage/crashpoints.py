"""Named points around each commit, where crash tests kill the process."""

from collections.abc import Callable

listener: Callable[[str], None] | None = None
"""Called with names such as "before:intent" and "after:outcome"."""


def reach(side: str, point: str) -> None:
    if listener is not None:
        listener(f"{side}:{point}")
