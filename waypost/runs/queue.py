"""The fleet's queue: pydocket on Redis Streams, with a stream for each workflow.

A job only says that a run is worth a look. The claim in SQL decides who drives it, so a job may be lost
or come twice.
"""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from waypost.storage.database import Row
from waypost.storage.redis import RedisDown, RedisLink, end
from waypost.storage.runs import app_of

if TYPE_CHECKING:
    from docket import Docket

Take = Callable[[str, int], Awaitable[None]]
"""Takes a run's id, and its number of events when it became due."""

JOBS_AT_ONCE = 100


class RedisQueue:
    def __init__(self, link: RedisLink) -> None:
        self.link = link
        self._dockets: dict[str, Docket] = {}
        self._takers: dict[str, Take] = {}
        self._opening = asyncio.Lock()

    async def put(self, run: Row) -> None:
        await self.put_all([run])

    async def put_all(self, runs: Sequence[Row]) -> None:
        """Add a job for each run that has none. If Redis is away, a worker's sweep adds it later."""
        by_workflow: dict[str, list[Row]] = defaultdict(list)
        for run in runs:
            by_workflow[app_of(run)].append(run)
        with suppress(RedisDown):
            for workflow, rows in by_workflow.items():
                docket = await self._docket(workflow)
                for start in range(0, len(rows), JOBS_AT_ONCE):
                    await self.link.call(partial(_add, docket, rows[start : start + JOBS_AT_ONCE]))

    async def serve(self, workflow: str, take: Take, lease: float) -> None:
        """Hand a workflow's jobs to `take`, one at a time, until cancelled."""
        docket = await self._docket(workflow)
        self._takers[workflow] = take
        from docket import Worker

        async with Worker(
            docket,
            name=secrets.token_hex(6),
            concurrency=1,
            redelivery_timeout=timedelta(seconds=max(lease, 1)),
            reconnection_delay=timedelta(seconds=1),
            minimum_check_interval=timedelta(seconds=0.5),
            scheduling_resolution=timedelta(seconds=1),
            schedule_automatic_tasks=False,
        ) as worker:
            await worker.run_forever()

    async def workers(self, workflow: str) -> int:
        """How many workers have this workflow."""
        return len(await self.link.call((await self._docket(workflow)).workers))

    async def close(self) -> None:
        dockets, self._dockets = self._dockets.values(), {}
        if closing := [asyncio.create_task(docket.__aexit__(None, None, None)) for docket in dockets]:
            await asyncio.wait(closing, timeout=1)
            await end(*closing)

    async def _docket(self, workflow: str) -> "Docket":
        async def drive(run_id: str, events: int) -> None:
            await self._takers[workflow](run_id, events)

        async with self._opening:
            if workflow not in self._dockets:
                # In a thread, because the import takes long enough to stall the runs under way.
                library = await asyncio.to_thread(import_module, "docket")
                # It logs tracebacks every second of an outage, which the link reports once.
                if not (its_log := logging.getLogger("docket")).level:
                    its_log.setLevel(logging.CRITICAL)
                name = self.link.key("queue", workflow)
                docket = library.Docket(name, self.link.url, execution_ttl=timedelta(0))
                docket.register(drive)
                self._dockets[workflow] = await docket.__aenter__()
        return self._dockets[workflow]


async def _add(docket: "Docket", runs: Sequence[Row]) -> None:
    # A job with the key of one that is running is dropped, so a quick approval needs a key of its own.
    jobs = [docket.call("drive", key=f"{run['id']}:{run['events']}")(run["id"], run["events"]) for run in runs]
    for job in await docket.add_many(jobs):
        if job.schedule_exception:
            raise job.schedule_exception
