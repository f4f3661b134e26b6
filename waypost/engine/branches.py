"""Which workers are busy. A waiting worker watches its request until all are idle, and only then parks."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Branches:
    """A tree of workers' keys. A supervisor is busy while it has no workers out, or one of them is."""

    def __init__(self) -> None:
        self._workers: dict[str, set[str]] = defaultdict(set)
        self._idle: Counter[str] = Counter()
        self._changed = asyncio.Event()
        self._parking = False

    @contextmanager
    def open(self, branch: str, supervisor: str) -> Iterator[None]:
        self._workers[supervisor].add(branch)
        try:
            yield
        finally:
            self._workers[supervisor].discard(branch)
            self._workers.pop(branch, None)
            self.wake()

    @contextmanager
    def idle(self, branch: str) -> Iterator[None]:
        self._idle[branch] += 1
        self.wake()
        try:
            yield
        finally:
            self._idle[branch] -= 1

    def is_busy(self, branch: str) -> bool:
        workers = self._workers.get(branch)
        return any(map(self.is_busy, workers)) if workers else not self._idle[branch]

    def should_park(self) -> bool:
        """Whether every worker is idle. Once true it stays true, though a supervisor works a little to park itself."""
        self._parking = self._parking or not any(map(self.is_busy, self._workers.get("", ())))
        return self._parking

    def wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def change(self, timeout: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout)
