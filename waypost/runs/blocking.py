"""`Runner`: a blocking view of `AsyncRunner`. It works in a notebook too, since its loop has a thread of its own."""

import asyncio
import inspect
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from waypost.errors import InvalidInput
from waypost.memory.long_term import Memory
from waypost.runs.dispatcher import CTRL_C
from waypost.runs.runner import AsyncRunner

if TYPE_CHECKING:
    from waypost.graphs.definition import Definition

P = ParamSpec("P")
T = TypeVar("T")
_starting = threading.Lock()


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="waypost", daemon=True).start()
    return loop


def _loop() -> asyncio.AbstractEventLoop:
    """One for the process, because a provider's pooled client is tied to the loop that first used it."""
    with _starting:
        return _start_loop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_loop.cache_clear)


def block(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the shared loop. Ctrl-C cancels it, and waits while it stops; a second one does not wait."""
    loop = _loop()
    if asyncio._get_running_loop() is loop:
        work.close()
        raise InvalidInput("A blocking Runner cannot be used in an async tool or node. Use AsyncRunner there.")
    ended: Future[asyncio.Task[T]] = Future()
    tasks: list[asyncio.Task[T]] = []

    def begin() -> None:
        tasks.append(loop.create_task(work))
        tasks[0].add_done_callback(ended.set_result)

    loop.call_soon_threadsafe(begin)
    try:
        task = ended.result()
    except KeyboardInterrupt:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel(CTRL_C))
        ended.result()
        raise
    return task.result()


class _View:
    aio: Any


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @wraps(method)
    def call(self: _View, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return block(method(self.aio, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> Callable[Concatenate[Any, P], Iterator[T]]:
    @wraps(method)
    def call(self: _View, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        events = method(self.aio, *args, **kwargs)

        async def step() -> T | None:
            return await anext(events, None)

        try:
            while (event := block(step())) is not None:
                yield event
        finally:
            assert inspect.isasyncgen(events)
            asyncio.run_coroutine_threadsafe(events.aclose(), _loop())

    return call


def _close_when_idle(runner: AsyncRunner) -> None:
    async def close() -> None:
        while busy := set(runner.services.background):
            await asyncio.wait(busy)
        await runner.close()

    with suppress(RuntimeError):
        if not runner.is_closed:
            asyncio.run_coroutine_threadsafe(close(), _start_loop())


class BlockingMemory(_View):
    """`runner.memory`."""

    def __init__(self, memory: Memory) -> None:
        self.aio = memory

    add = _blocking(Memory.add)
    add_many = _blocking(Memory.add_many)
    search = _blocking(Memory.search)
    recall = _blocking(Memory.recall)
    list = _blocking(Memory.list)
    history = _blocking(Memory.history)
    export = _blocking(Memory.export)
    delete = _blocking(Memory.delete)
    forget = _blocking(Memory.forget)
    prune = _blocking(Memory.prune)
    rebuild = _blocking(Memory.rebuild)
    users = _blocking(Memory.users)
    index = _blocking(Memory.index)
    look_up = _blocking(Memory.look_up)


class Runner(_View):
    """Runs agents, teams and workflows, and blocks while it does. See `AsyncRunner` for each method."""

    aio: AsyncRunner
    memory: BlockingMemory

    def __init__(
        self,
        *workflows: "Definition",
        db: str | os.PathLike[str] | None = None,
        redis: str | None = None,
        lease: float | None = None,
        deps: Any = None,
        **more: Any,
    ) -> None:
        self.aio = AsyncRunner(*workflows, db=db, redis=redis, lease=lease, deps=deps, **more)
        self.memory = BlockingMemory(self.aio.memory)
        # A notebook makes runner after runner, and closes none. `memory` may outlive its runner.
        weakref.finalize(self.memory, _close_when_idle, self.aio).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(0) if kind is KeyboardInterrupt else self.close()

    @property
    def workflows(self) -> "Mapping[str, Definition]":
        return self.aio.workflows

    close = _blocking(AsyncRunner.close)
    run = _blocking(AsyncRunner.run)
    start = _blocking(AsyncRunner.start)
    get = _blocking(AsyncRunner.get)
    wait = _blocking(AsyncRunner.wait)
    runs = _blocking(AsyncRunner.runs)
    events = _blocking(AsyncRunner.events)
    pending = _blocking(AsyncRunner.pending)
    request = _blocking(AsyncRunner.request)
    requests = _blocking(AsyncRunner.requests)
    tool_calls = _blocking(AsyncRunner.tool_calls)
    model_calls = _blocking(AsyncRunner.model_calls)
    spending = _blocking(AsyncRunner.spending)
    trace_url = _blocking(AsyncRunner.trace_url)
    approve = _blocking(AsyncRunner.approve)
    reject = _blocking(AsyncRunner.reject)
    answer = _blocking(AsyncRunner.answer)
    resolve = _blocking(AsyncRunner.resolve)
    resume = _blocking(AsyncRunner.resume)
    pause = _blocking(AsyncRunner.pause)
    cancel = _blocking(AsyncRunner.cancel)
    recover = _blocking(AsyncRunner.recover)
    replay = _blocking(AsyncRunner.replay)
    fork = _blocking(AsyncRunner.fork)
    feedback = _blocking(AsyncRunner.feedback)
    prune = _blocking(AsyncRunner.prune)
    erase_user = _blocking(AsyncRunner.erase_user)
    stream = _iterating(AsyncRunner.stream)
    follow = _iterating(AsyncRunner.follow)
