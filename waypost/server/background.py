"""A server's background work: its worker wakes and drives runs, and does chores such as webhooks."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager

from waypost.errors import InvalidInput
from waypost.models.controls import Throttled
from waypost.records import ENDED
from waypost.runs.runner import AsyncRunner
from waypost.runs.worker import Worker
from waypost.server.scrubber import Scrubber
from waypost.server.webhooks import Webhook
from waypost.storage import listings

RETRY_AFTER_SECONDS = 5


class Background:
    """The server's worker, and the limits on its queue.

    Without Redis, the worker is also the queue. With Redis it is one of many, or drives nothing if `worker` is False.
    """

    def __init__(self, runner: AsyncRunner, worker: bool) -> None:
        self.stopping = asyncio.Event()
        """Once it is set, nothing new begins, and those who wait for a run are let go."""
        self.scrubber = Scrubber(runner.services.store.db, self.stopping)
        self._runner = runner
        self._settings = settings = runner.settings.server
        self._admitting = 0
        self._webhook: Webhook | None = None
        store = runner.services.store
        if runner.queue is not None:
            self.worker = Worker(runner, None if worker else 0)
        elif worker:
            self.worker = runner.queue = Worker(
                runner, settings.concurrency, grace=settings.grace, sweep=settings.sweep
            )
        else:
            raise InvalidInput("A server with no worker hands its runs over through Redis. Set WAYPOST_REDIS.")
        if settings.webhook_url and settings.webhook_secret:
            self._webhook = Webhook(store.db, settings.webhook_url, settings.webhook_secret.get_secret_value())
            runner.chores.handlers["webhook"] = self._webhook.deliver
            store.owe_after(("waiting", *ENDED), "webhook")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        serving = asyncio.create_task(self.worker.serve(self.stopping))
        try:
            yield
        finally:
            self.stopping.set()
            try:
                await self.scrubber.finish()
                await serving
            finally:
                await self._runner.close(self._settings.grace)
                if self._webhook:
                    await self._webhook.close()

    async def unless_stopping(self, work: Awaitable[object], seconds: float) -> None:
        """Await `work`, but give it up after so long, or when the server stops."""
        task, stopped = asyncio.ensure_future(work), asyncio.ensure_future(self.stopping.wait())
        try:
            await asyncio.wait([task, stopped], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
        finally:
            task.cancel()
            stopped.cancel()

    @asynccontextmanager
    async def admitting(self, user: str | None) -> AsyncIterator[None]:
        """Hold a place for a new run, or raise `Throttled`. A `user` is also held to `queue_per_user`."""
        read, share = self._runner.services.store.db.read, self._settings.queue_per_user
        if user is not None and await read(lambda tx: listings.count_queued(tx, user, share)) >= share:
            raise Throttled(f"You have {share:,} runs in the queue. Wait for some.", RETRY_AFTER_SECONDS)
        if self._runner.queue is self.worker:
            room = self._settings.concurrency + self._settings.queue - self.worker.load
        else:
            size = max(self._settings.queue, 1)  # On Redis every run passes through the queue.
            room = size - await read(lambda tx: listings.count_queued(tx, None, size))
        if room <= self._admitting:
            raise Throttled("The queue is full, so the run was not started. Try again.", RETRY_AFTER_SECONDS)
        self._admitting += 1
        try:
            yield
        finally:
            self._admitting -= 1
