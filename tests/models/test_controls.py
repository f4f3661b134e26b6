import asyncio
import time
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from waypost.errors import InvalidInput
from waypost.models import controls as module
from waypost.models.controls import Controls, Throttled
from waypost.settings.gateway import BreakerPolicy, GatewaySettings

POLICY = BreakerPolicy(window=4, min_calls=4, cooldown=30, slow_seconds=10)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=time.monotonic, time=lambda: clock.now)
    monkeypatch.setattr(module, "time", clock)
    return clock


async def test_a_call_waits_its_turn_under_a_rate_unless_that_is_too_long():
    controls, started = Controls(), time.time()
    for _ in range(3):
        async with controls.slot("a", rate="2/second; 3/hour", wait=30):
            pass
    assert time.time() - started >= 1
    with pytest.raises(Throttled) as caught:
        async with controls.slot("a", rate="2/second; 3/hour", wait=30):
            pass
    assert 3500 < caught.value.retry_after <= 3600


async def test_no_more_calls_run_at_once_than_allowed():
    controls, inside, most = Controls(), [], []

    async def call():
        async with controls.slot("a", concurrency=3):
            inside.append(1)
            await asyncio.sleep(0)
            most.append(len(inside))
            inside.pop()

    await asyncio.gather(*[call() for _ in range(20)])
    assert (len(most), max(most)) == (20, 3)
    assert not controls._semaphores
    async with controls.slot("a", concurrency=1, wait=0):
        with pytest.raises(Throttled):
            async with controls.slot("a", concurrency=1, wait=0.01):
                pass


async def test_a_time_out_inside_a_slot_is_the_callers_own():
    with pytest.raises(TimeoutError):
        async with Controls().slot("a", concurrency=1):
            raise TimeoutError


@pytest.mark.parametrize("rate", ["often", "0/minute", "10"])
async def test_a_rate_that_cannot_be_read_is_refused(rate):
    with pytest.raises(ValidationError, match="10/minute"):
        GatewaySettings(per_user={"rate": rate})
    with pytest.raises(InvalidInput, match="10/minute"):
        async with Controls().slot("a", rate=rate):
            pass


@pytest.mark.parametrize("outcomes", [[(True, 1), (True, 1), (False, 1), (False, 1)], [(True, 11)] * 4])
async def test_a_breaker_opens_on_failures_or_slow_calls_and_lets_one_probe_through(clock, outcomes):
    controls = Controls()

    async def record(ok, seconds=1):
        return await controls.breaker_record("a", POLICY, ok=ok, seconds=seconds)

    assert [await record(*each) for each in outcomes] == [None, None, None, "opened"]
    assert await record(True) is None
    assert (await controls.breaker_wait("a", POLICY), await controls.breaker_wait("b", POLICY)) == (30, 0)
    assert controls.open_breakers() == ["a"]
    for probe, change in [(False, "opened"), (None, None), (True, "closed")]:
        clock.now += 30
        assert [await controls.breaker_wait("a", POLICY) for _ in range(2)] == [0, 1]
        assert probe is None or await record(probe) == change
    assert (await record(False), controls.open_breakers()) == (None, [])


async def test_the_cache_is_bounded_in_time_and_size(clock):
    controls = Controls(cache_bytes=3000)
    for key in "abc":
        await controls.cache_put(key, key.encode() * 1000, 10)
        await controls.cache_get("a")
    await controls.cache_put("huge", bytes(5000), 10)
    assert [bool(await controls.cache_get(key)) for key in ("a", "b", "c", "huge")] == [
        True,
        False,
        True,
        False,
    ]
    clock.now += 10
    assert await controls.cache_get("a") is None
