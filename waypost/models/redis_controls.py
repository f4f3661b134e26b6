"""Limits, breakers and a cache that all processes share. While Redis is down, each process limits itself."""

import asyncio
import math
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from waypost.errors import StorageError
from waypost.models.controls import Breaker, Controls, take_turn
from waypost.plain import digest, dumps, loads
from waypost.storage.redis import RedisDown, RedisLink

if TYPE_CHECKING:
    from limits.aio.strategies import RateLimiter

T = TypeVar("T")

BREAKER_SECONDS = 86400
LONGEST_POLL_SECONDS = 0.1

_NOW = "local time = redis.call('TIME'); local now = time[1] * 1000 + time[2] / 1000"
# Each call has a ticket in a line, by arrival, and the first `concurrency` of them may run. This adds or renews one,
# drops those that were not renewed in time, and returns its position.
_TICKET = f"""{_NOW}
local line, ends, ticket, life, holds = KEYS[1], KEYS[2], ARGV[1], tonumber(ARGV[2]), ARGV[3] == '1'
for _, lapsed in ipairs(redis.call('ZRANGEBYSCORE', ends, 0, now)) do
    redis.call('ZREM', line, lapsed)
    redis.call('ZREM', ends, lapsed)
end
redis.call('ZADD', line, 'LT', holds and 0 or now, ticket)
redis.call('ZADD', ends, now + life, ticket)
redis.call('PEXPIRE', line, life)
redis.call('PEXPIRE', ends, life)
return redis.call('ZRANK', line, ticket)
"""
_SWAP = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2], 'EX', ARGV[3])
return 1
"""
_PUT = f"""{_NOW}
local life = tonumber(ARGV[2])
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
redis.call('ZREMRANGEBYSCORE', KEYS[2], 0, now)
redis.call('ZADD', KEYS[2], now + life, KEYS[1])
if redis.call('PTTL', KEYS[2]) < life then redis.call('PEXPIRE', KEYS[2], ARGV[2]) end
"""
_FORGET = """
local some = redis.call('ZPOPMIN', KEYS[1], 500)
for i = 1, #some, 2 do redis.call('DEL', some[i]) end
return #some
"""


class RedisControls(Controls):
    """A call of a process that has died stops counting against `concurrency` after `lease` seconds."""

    def __init__(self, link: RedisLink, lease: float) -> None:
        super().__init__()
        self._link = link
        self._lease = lease
        self._ticket, self._swap, self._put, self._forget = map(
            link.client.register_script, (_TICKET, _SWAP, _PUT, _FORGET)
        )

    @cached_property
    def _shared_limiter(self) -> "RateLimiter":
        from limits.aio.storage import RedisStorage
        from limits.aio.strategies import MovingWindowRateLimiter

        pool: Any = self._link.client.connection_pool
        prefix = f"{self._link.prefix}:rate"
        return MovingWindowRateLimiter(
            RedisStorage("async+redis://", implementation="redispy", key_prefix=prefix, connection_pool=pool)
        )

    async def _take(self, key: str, rate: str) -> float:
        try:
            return await self._link.call(lambda: take_turn(self._shared_limiter, digest(key), rate))
        except RedisDown:
            return await super()._take(key, rate)

    @asynccontextmanager
    async def _hold(self, key: str, concurrency: int) -> AsyncIterator[None]:
        link, ticket = self._link, secrets.token_hex(8)
        keys = [link.key(kind, f"{concurrency}:{key}") for kind in ("line", "ends")]

        async def rank(*, holds: bool) -> int:
            args: list[Any] = [ticket, math.ceil(self._lease * 1000), int(holds)]
            try:
                return int(await link.call(lambda: self._ticket(keys, args)))
            except RedisDown:
                return 0

        async def renew() -> None:
            while True:
                await asyncio.sleep(min(self._lease / 3, 1.0))
                await rank(holds=True)  # This also restores the ticket if Redis was flushed.

        async def leave() -> None:
            both = link.client.pipeline()
            for name in keys:
                both.zrem(name, ticket)
            with suppress(RedisDown):
                await link.call(both.execute)

        # The local limit comes first: it stands in for Redis, and keeps all but a few waiters from polling.
        async with super()._hold(key, concurrency):
            renewal = None
            try:
                pause = 0.005
                while await rank(holds=False) >= concurrency:
                    pause = min(pause * 2, LONGEST_POLL_SECONDS)
                    await asyncio.sleep(pause)
                renewal = link.spawn(renew())
                yield
            finally:
                if renewal:
                    renewal.cancel()
                await asyncio.shield(link.spawn(leave()))

    async def _update_breaker(self, key: str, step: Callable[[Breaker], tuple[Breaker, T]]) -> tuple[Breaker, T]:
        link, name = self._link, self._link.key("breaker", key)
        try:
            while True:
                stored = await link.call(lambda: link.client.get(name))
                before = Breaker(*loads(stored)) if stored else Breaker()
                after, result = step(before)
                args: list[Any] = [stored or "", dumps(list(after)), BREAKER_SECONDS]
                if after == before or await link.call(partial(self._swap, [name], args)):
                    return after, result
        except RedisDown:
            return await super()._update_breaker(key, step)

    async def cache_get(self, key: str) -> bytes | None:
        try:
            value = await self._link.call(lambda: self._link.client.get(self._link.key("cache", key)))
        except RedisDown:
            return None
        return value if isinstance(value, bytes) else None

    async def cache_put(self, key: str, value: bytes, ttl: float, user: str | None = None) -> None:
        keys = [self._link.key("cache", key), self._link.key("cached", user or "")]
        with suppress(RedisDown):
            await self._link.call(lambda: self._put(keys, [value, math.ceil(min(ttl, 1e9) * 1000)]))

    async def cache_forget(self, user: str | None) -> None:
        try:
            while await self._link.call(lambda: self._forget([self._link.key("cached", user or "")])):
                pass
        except RedisDown as error:
            raise StorageError(
                f"{error} It may still hold this user's cached replies. Erase again when it is back."
            ) from None

    async def close(self) -> None:
        await self._link.close()
