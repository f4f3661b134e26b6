"""A runner that shares nothing with the user's own: no inbox, memories, queue, cache or metrics."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from waypost.graphs.definition import Definition
from waypost.models.controls import Controls
from waypost.runs.runner import AsyncRunner
from waypost.settings import Settings, load_settings
from waypost.settings.server import ServerSettings

T = TypeVar("T")


class _Uncached(Controls):
    """A cache would make repeats agree, and would carry one case's stand-in result into another."""

    async def cache_get(self, key: str) -> bytes | None:
        return None

    async def cache_put(self, key: str, value: bytes, ttl: float, user: str | None = None) -> None:
        return None


@asynccontextmanager
async def scratch_runner(
    *workflows: Definition, settings: Settings | None = None, **parts: Any
) -> AsyncIterator[AsyncRunner]:
    """`parts` are the runner's `deps`, `embeddings` and `reranker`."""
    base = load_settings(settings)
    with tempfile.TemporaryDirectory(prefix="waypost-eval-") as folder:
        own = {
            "db": str(Path(folder, "eval.db")),
            "redis": None,
            "server": ServerSettings(),  # With no webhook, and nobody to notify.
            # Every trial of a case is one user's, and a spent budget would fail the later ones.
            "gateway": base.gateway.model_copy(update={"daily_budget": None}),
            "memory": base.memory.model_copy(update={"chroma_url": None}),
            "telemetry": base.telemetry.model_copy(update={"metrics": False}),
        }
        async with AsyncRunner(*workflows, settings=base.model_copy(update=own), **parts) as runner:
            await runner.services.controls.close()
            runner.services.controls = _Uncached()
            runner.learns_at_once = False
            yield runner


async def in_parallel(jobs: Iterable[Callable[[], Awaitable[T]]], at_once: int) -> list[T]:
    """The jobs' results in order. The first error stops the rest, and is raised as it is."""
    waiting, results = iter(enumerate(jobs)), {}

    async def work() -> None:
        for number, job in waiting:
            results[number] = await job()

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(at_once):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[number] for number in sorted(results)]
