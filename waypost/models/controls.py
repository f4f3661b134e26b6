"""Rate limits, limits on concurrent calls, circuit breakers and a cache, for models and tools alike."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from waypost.errors import InvalidInput, WaypostError
from waypost.settings.gateway import BreakerPolicy, valid_rate
from waypost.storage.database import TEST_CLOCK

if TYPE_CHECKING:
    from limits import RateLimitItem
    from limits.aio.strategies import RateLimiter

T = TypeVar("T")
Change = Literal["opened", "closed"] | None

_FREE = nullcontext()
_ENTRY_BYTES = 300


class Throttled(WaypostError):
    """A call's turn would come too late. `retry_after` is the seconds until it might, if that is known."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Breaker(NamedTuple):
    """One breaker's state. `recent` has a letter for each call: "." if it was fine, "f" if it failed, "s" if slow.

    `until` is 0 while the breaker is closed. Otherwise it is the Unix time of the next probe, which is one trial call.
    """

    recent: str = ""
    until: float = 0.0
    probing: bool = False


class _Entry(NamedTuple):
    value: bytes
    expires: float
    user: str | None


@lru_cache(maxsize=256)
def _parse(rate: str) -> "list[RateLimitItem]":
    from limits import parse_many

    try:
        return parse_many(valid_rate(rate))
    except ValueError as error:
        raise InvalidInput(f"{error}.") from None


class Controls:
    """Keeps its state in this process. `RedisControls` shares it, and falls back on this while Redis is down.

    Keys are the caller's own, such as "model:openai:gpt-6.1-sol". The cache drops its least recently used values
    beyond `cache_bytes`.
    """

    def __init__(self, cache_bytes: int = 64_000_000) -> None:
        self._semaphores: WeakValueDictionary[tuple[str, int], asyncio.Semaphore] = WeakValueDictionary()
        self._breakers: dict[str, Breaker] = {}
        self._open: set[str] = set()
        self._cache: OrderedDict[str, _Entry] = OrderedDict()
        self._cache_bytes = cache_bytes
        self._used = 0

    # Limits

    def slot(
        self, key: str, rate: str | None = None, concurrency: int | None = None, wait: float = 60.0
    ) -> AbstractAsyncContextManager[None]:
        """Wait for a turn under both limits, or raise `Throttled` if it is more than `wait` seconds away."""
        return _FREE if rate is None and concurrency is None else self._slot(key, rate, concurrency, wait)

    @asynccontextmanager
    async def _slot(self, key: str, rate: str | None, concurrency: int | None, wait: float) -> AsyncIterator[None]:
        deadline = time.monotonic() + wait
        async with AsyncExitStack() as stack:
            if concurrency is not None:
                try:
                    async with asyncio.timeout(wait):
                        await stack.enter_async_context(self._hold(key, concurrency))
                except TimeoutError:
                    raise Throttled(
                        f"{key} stayed at its limit of {concurrency} calls at once for {wait:g} s. "
                        "Try later, or raise the limit."
                    ) from None
            # The rate limit comes last, so that calls which waited under the concurrency limit do not start in a burst.
            while rate is not None and (delay := await self._take(key, rate)):
                if time.monotonic() + delay > deadline:
                    raise Throttled(
                        f"{key} is at its limit of {rate}. Try in {delay:.0f} s, or raise the limit.", delay
                    )
                await asyncio.sleep(delay)
            yield

    def _hold(self, key: str, concurrency: int) -> AbstractAsyncContextManager[None]:
        """Count as one of `concurrency` calls, after waiting as long as that takes."""
        return self._semaphores.setdefault((key, concurrency), asyncio.Semaphore(concurrency))

    async def _take(self, key: str, rate: str) -> float:
        return await take_turn(self._limiter, key, rate)

    @cached_property
    def _limiter(self) -> "RateLimiter":
        from limits.aio.storage import MemoryStorage
        from limits.aio.strategies import MovingWindowRateLimiter

        return MovingWindowRateLimiter(MemoryStorage())

    # Breakers

    async def breaker_wait(self, key: str, policy: BreakerPolicy) -> float:
        """0 if a call may go now, else the seconds until one might."""

        def admit(state: Breaker) -> tuple[Breaker, float]:
            if not state.until:
                return state, 0.0
            now = _now()
            if now < state.until:
                # A probe may close the breaker at any moment, so those who wait should ask again soon.
                return state, min(state.until - now, 1.0) if state.probing else state.until - now
            # A probe that never reports, because it was cancelled or killed, is replaced in time.
            return Breaker("", now + policy.cooldown, probing=True), 0.0

        return await self._change(key, admit)

    async def breaker_record(self, key: str, policy: BreakerPolicy, *, ok: bool, seconds: float) -> Change:
        """Count one call's outcome, and say if that opened or closed the breaker."""
        mark = "f" if not ok else "s" if seconds >= policy.slow_seconds else "."

        def record(state: Breaker) -> tuple[Breaker, Change]:
            if state.until and not state.probing:
                return state, None  # A call that began before the breaker opened.
            if state.probing and mark == ".":
                return Breaker(), "closed"
            recent = (state.recent + mark)[-policy.window :]
            too_many = len(recent) >= min(policy.min_calls, policy.window) and (
                recent.count("f") / len(recent) >= policy.failure_rate
                or recent.count("s") / len(recent) >= policy.slow_rate
            )
            if state.probing or (too_many and mark != "."):
                return Breaker("", _now() + policy.cooldown), "opened"
            return Breaker(recent), None

        return await self._change(key, record)

    async def _change(self, key: str, step: Callable[[Breaker], tuple[Breaker, T]]) -> T:
        state, result = await self._update_breaker(key, step)
        (self._open.add if state.until else self._open.discard)(key)
        return result

    def open_breakers(self) -> list[str]:
        """The keys of the breakers that were open when this process last used them."""
        return sorted(self._open)

    async def _update_breaker(self, key: str, step: Callable[[Breaker], tuple[Breaker, T]]) -> tuple[Breaker, T]:
        """Apply `step` to a breaker's state atomically, and return what it gave. It may be called more than once."""
        outcome = step(self._breakers.get(key) or Breaker())
        self._breakers[key] = outcome[0]
        return outcome

    # The cache

    async def cache_get(self, key: str) -> bytes | None:
        """The value, unless it has expired or was dropped."""
        entry = self._cache.get(key)
        if entry is None or entry.expires <= time.time():
            self._drop(key)
            return None
        self._cache.move_to_end(key)
        return entry.value

    async def cache_put(self, key: str, value: bytes, ttl: float, user: str | None = None) -> None:
        """Keep a value for up to `ttl` seconds. `user` is only for `cache_forget`, so put it in the key as well."""
        self._drop(key)
        size = len(key) + len(value) + _ENTRY_BYTES
        if size > self._cache_bytes:
            return
        self._cache[key] = _Entry(value, time.time() + ttl, user)
        self._used += size
        while self._used > self._cache_bytes:
            self._drop(next(iter(self._cache)))

    async def cache_forget(self, user: str | None) -> None:
        """Drop every value that was kept for this user."""
        for key in [key for key, entry in self._cache.items() if entry.user == user]:
            self._drop(key)

    def _drop(self, key: str) -> None:
        if entry := self._cache.pop(key, None):
            self._used -= len(key) + len(entry.value) + _ENTRY_BYTES

    async def close(self) -> None:
        self._cache.clear()
        self._used = 0


async def take_turn(limiter: "RateLimiter", key: str, rate: str) -> float:
    """Count a call against a rate and return 0, or else return the seconds until there may be room for it."""
    items = _parse(rate)
    # Test all of the rate's windows before using any, so that waiting for one does not use up another.
    steps = (limiter.test, limiter.hit) if len(items) > 1 else (limiter.hit,)
    for step in steps:
        for item in items:
            if not await step(item, key):
                window = await limiter.get_window_stats(item, key)
                return max(window.reset_time - time.time(), 0.01)
    return 0.0


def _now() -> float:
    """A breaker's time. A run can sleep until its breaker closes, so this follows a test's clock too."""
    return time.time() + TEST_CLOCK.ahead
