"""The link to Redis. Redis holds nothing that SQL lacks, so while it is away, its users do without."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar
from urllib.parse import urlsplit

from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as Disconnected
from redis.exceptions import RedisError

from waypost.errors import InvalidInput, StorageError, describe
from waypost.plain import digest

T = TypeVar("T")

logger = logging.getLogger("waypost")

ANSWER_SECONDS = 3.0
PROBE_SECONDS = 0.5
CALLS_AT_ONCE = 16


class RedisDown(StorageError):
    """Redis cannot be used just now."""


class RedisLink:
    """After a failure every call is refused at once, until a probe in the background gets an answer."""

    def __init__(self, url: str, prefix: str) -> None:
        self.url = url.strip()
        self.prefix = prefix
        try:
            # The client would take a part of such a password for the host or the port, and messages would show it.
            parts = urlsplit(self.url)
            names = [pair.partition("=")[0] for pair in parts.query.split("&")]
            if parts.scheme != "unix" and "@" in "".join([parts.path, parts.fragment, *names]):
                raise ValueError
            pool = ConnectionPool.from_url(
                self.url,
                # One more try gets past a connection that a restart left stale.
                retry=Retry(NoBackoff(), 1, (Disconnected,)),
            )
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError):  # Their text may quote the password.
            raise InvalidInput(
                "The Redis URL cannot be read. Write redis://:password@host:6379/0, or rediss:// for TLS, "
                "and percent-encode any of @ / # ? in the password."
            ) from None
        given = pool.connection_kwargs
        self.name: str = given.get("path") or f"{given.get('host', 'localhost')}:{given.get('port', 6379)}"
        self.client = Redis.from_pool(pool)
        self._turns = asyncio.Semaphore(CALLS_AT_ONCE)
        self._cause: str | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    @property
    def is_up(self) -> bool:
        return self._cause is None

    def key(self, kind: str, name: str) -> str:
        """Names may be personal, and anyone who can list keys would read them."""
        return f"{self.prefix}:{kind}:{digest(name)}"

    async def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """The result of some commands, or `RedisDown`."""
        # A burst waits here, where it is not timed, so that it cannot pass for an outage.
        async with self._turns:
            if self._cause is None and not self._is_closed:
                try:
                    async with asyncio.timeout(ANSWER_SECONDS):
                        return await work()
                except (RedisError, OSError) as error:
                    self.lost(error)
        raise RedisDown(f"Cannot use Redis at {self.name}: {self._cause or 'its runner is closed'}.")

    def lost(self, error: BaseException) -> None:
        if self._cause is None and not self._is_closed:
            is_silent = isinstance(error, TimeoutError)
            self._cause = f"no answer in {ANSWER_SECONDS:g} s" if is_silent else describe(error).rstrip(".")
            logger.warning("Going on without Redis at %s: %s.", self.name, self._cause)
            self.spawn(self._probe())

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run work that `close` cancels."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        self._is_closed = True
        await end(*self._tasks)
        await self.client.aclose()

    async def _probe(self) -> None:
        while self._cause is not None:
            await asyncio.sleep(PROBE_SECONDS)
            try:
                async with asyncio.timeout(ANSWER_SECONDS):
                    # A write, since a full or read-only server still answers PING.
                    await self.client.set(f"{self.prefix}:probe", 1, ex=10)
            except (RedisError, OSError):
                continue
            self._cause = None
            logger.info("Redis at %s answers again.", self.name)


async def end(*tasks: asyncio.Task[Any]) -> None:
    """Cancel tasks until they end: a clean-up can wait for ever on a silent server."""
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=0.5)
