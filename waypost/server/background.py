"""What a server does besides answering: it drives runs, expires requests, and does chores."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from waypost.errors import InvalidInput, describe
from waypost.models.controls import Throttled
from waypost.records import ENDED, Event
from waypost.runs.runner import AsyncRunner
from waypost.runs.worker import reconcile, work
from waypost.server.scheduler import Scheduler
from waypost.server.scrubber import Scrubber
from waypost.server.webhooks import Webhook
from waypost.storage import listings
from waypost.storage.database import Row

logger = logging.getLogger("waypost")

CHORES_AT_ONCE = {"webhook": 16, "learn": 2}
RETRY_AFTER_SECONDS = 5


class Background:
    """Without Redis it has its own scheduler. With Redis it is a worker, unless `worker` is False."""

    def __init__(self, runner: AsyncRunner, worker: bool) -> None:
        self.stopping = asyncio.Event()
        self.scheduler: Scheduler | None = None
        self.scrubber = Scrubber(runner.services.store.db, self.stopping)
        self._runner = runner
        self._settings = settings = runner.settings.server
        self._is_worker = worker
        self._loops: list[asyncio.Task[None]] = []
        self._worker: asyncio.Task[None] | None = None
        self._chores: dict[str, dict[tuple[str, int], asyncio.Task[None]]] = {k: {} for k in CHORES_AT_ONCE}
        self._chores_due = asyncio.Event()
        self._admitting = 0
        self._webhook: Webhook | None = None
        store = runner.services.store
        if runner.queue is None:
            if not worker:
                raise InvalidInput("With no worker and no Redis, nothing would drive the runs. Set WAYPOST_REDIS.")
            self.scheduler = runner.queue = Scheduler(runner, settings.concurrency, settings.queue)
            runner.learns_at_once = False
        if settings.webhook_url and settings.webhook_secret:
            self._webhook = Webhook(store.db, settings.webhook_url, settings.webhook_secret.get_secret_value())
            runner.chores.handlers["webhook"] = self._webhook.deliver
            if "webhook" not in store.chores_on_stop:
                store.chores_on_stop.append("webhook")
        store.listeners.append(self._on_events)

    @property
    def is_healthy(self) -> bool:
        tasks = [*self._loops, *filter(None, [self._worker])]
        return bool(tasks) and not self.stopping.is_set() and not any(task.done() for task in tasks)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._loops = [
            asyncio.create_task(self._repeat(self._sweep, asyncio.Event())),
            asyncio.create_task(self._repeat(self._begin_chores, self._chores_due)),
        ]
        if self.scheduler is None and self._is_worker:
            self._worker = asyncio.create_task(work(self._runner, self.stopping))
        try:
            yield
        finally:
            self.stop()
            # A chore that is cut short stays owed, and the next server does it.
            tasks = [*self._loops, *(task for doing in self._chores.values() for task in doing.values())]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            try:
                await self.scrubber.finish()
                if self._worker:
                    await self._worker
            finally:
                await self._runner.close(self._settings.grace)
                if self._webhook:
                    await self._webhook.close()

    def stop(self) -> None:
        """Begin nothing new, and let go of those who wait for a run."""
        self.stopping.set()
        if self.scheduler:
            self.scheduler.stop()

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
        """Hold a place for a new run, or raise `Throttled`. A `user` is also held to their share."""
        read, share = self._runner.services.store.db.read, self._settings.queue_per_user
        if user is not None and await read(lambda tx: listings.count_queued(tx, user, share)) >= share:
            raise Throttled(f"You have {share:,} runs in the queue. Wait for some.", RETRY_AFTER_SECONDS)
        if self.scheduler:
            room = self.scheduler.room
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

    async def _repeat(self, step: Callable[[], Awaitable[None]], sooner: asyncio.Event) -> None:
        while not self.stopping.is_set():
            sooner.clear()
            try:
                await step()
            except Exception as error:
                logger.warning("The server's background work will be tried again: %s", describe(error))
            with suppress(TimeoutError):
                await asyncio.wait_for(sooner.wait(), self._settings.sweep)

    async def _sweep(self) -> None:
        if self.scheduler:
            await self.scheduler.sweep()
        elif not self._is_worker:  # A worker does this by itself.
            await reconcile(self._runner)

    async def _begin_chores(self) -> None:
        learns = any(definition.learns for definition in self._runner.workflows.values())
        wanted = {
            "webhook": self._webhook is not None,
            "learn": learns and self.scheduler is not None and self.scheduler.has_free_place,
        }
        for kind, most in CHORES_AT_ONCE.items():
            doing = self._chores[kind]
            if wanted[kind] and len(doing) < most:
                for chore in await self._runner.chores.due([kind], limit=most):
                    if (key := (chore["run_id"], chore["seq"])) not in doing and len(doing) < most:
                        doing[key] = asyncio.create_task(self._do(chore, key))

    async def _do(self, chore: Row, key: tuple[str, int]) -> None:
        try:
            await self._runner.chores.do(chore)
            self._chores_due.set()
        except Exception as error:
            logger.warning("A chore will be tried again: %s", describe(error))
        finally:
            del self._chores[chore["kind"]][key]

    def _on_events(self, run: Row, events: list[Event]) -> None:
        if run["status"] in ("waiting", *ENDED):
            self._chores_due.set()
