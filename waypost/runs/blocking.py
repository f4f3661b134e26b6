"""`Runner`: a blocking view of `AsyncRunner`. It works in a notebook too, since its loop has a thread of its own."""

import asyncio
import inspect
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, Self, TypeVar

from waypost.errors import InvalidInput
from waypost.forking import PerProcess
from waypost.memory.long_term import Memory
from waypost.runs.dispatcher import CTRL_C
from waypost.runs.runner import AsyncRunner
from waypost.storage.database import database_file

if TYPE_CHECKING:
    from waypost.graphs.definition import Definition

P = ParamSpec("P")
T = TypeVar("T")


def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    # Sync code that waits for a run holds a thread of this pool, and what it waits for may need another.
    loop.set_default_executor(ThreadPoolExecutor(2**20, "waypost-pool"))
    started = threading.Event()
    loop.call_soon(_confine_to_greenlet, threading.get_native_id())
    loop.call_soon(started.set)
    threading.Thread(target=loop.run_forever, name="waypost", daemon=True).start()
    started.wait()
    return loop


def _confine_to_greenlet(starter: int) -> None:
    """Under gevent, the loop's thread is a greenlet in the system thread that started it.

    asyncio keeps the running loop by system thread, so all of the host's greenlets would seem to be inside ours:
    `block`, `asyncio.run` and Django's queries would refuse them. Give each greenlet its own running loop instead.
    """
    if threading.get_native_id() != starter:
        return
    import greenlet

    running: weakref.WeakKeyDictionary[object, asyncio.AbstractEventLoop | None] = weakref.WeakKeyDictionary()
    earlier = greenlet.gettrace()

    def on_switch(event: Any, greenlets: tuple[greenlet.greenlet, greenlet.greenlet]) -> None:
        origin, target = greenlets
        running[origin] = asyncio._get_running_loop()
        asyncio._set_running_loop(running.pop(target, None))
        if earlier:
            earlier(event, greenlets)

    greenlet.settrace(on_switch)


_loop = PerProcess(_start_loop)
"""One for the process, because a provider's pooled client is tied to the loop that first used it."""


def block(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the shared loop. Ctrl-C cancels it, and waits while it stops; a second one does not wait."""
    loop = _loop.get()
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


class _View(Protocol):
    @property
    def aio(self) -> Any: ...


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
            asyncio.run_coroutine_threadsafe(events.aclose(), _loop.get())

    return call


def _close_when_idle(runners: PerProcess[AsyncRunner]) -> None:
    async def close(runner: AsyncRunner) -> None:
        while busy := set(runner.services.background):
            await asyncio.wait(busy)
        await runner.close()

    # The collector may call this from anywhere, even while the loop is being started, so it must not wait for that.
    runner, loop = runners.peek(), _loop.peek()
    if runner and not runner.is_closed:
        with suppress(RuntimeError):
            if loop:
                asyncio.run_coroutine_threadsafe(close(runner), loop)
            else:
                threading.Thread(target=block, args=[close(runner)], daemon=True).start()


class _Opener:
    """Opens a `Runner`'s `AsyncRunner`, and in a forked child one like it, whose threads and connections are new."""

    def __init__(self, workflows: "tuple[Definition, ...]", options: dict[str, Any]) -> None:
        self._workflows, self._options = workflows, options
        self._latest: AsyncRunner | None = None

    def __call__(self) -> AsyncRunner:
        if self._latest is not None:
            if self._latest.is_closed:
                return self._latest
            self._workflows = tuple(dict.fromkeys([*self._workflows, *self._latest.workflows.values()]))
        self._latest = AsyncRunner(*self._workflows, **self._options)
        # A daemon changes its folder after it forks.
        settings = self._latest.settings
        self._options |= {"settings": settings, "db": None if "://" in settings.db else database_file(settings.db)}
        return self._latest


class BlockingMemory:
    """`runner.memory`."""

    def __init__(self, runners: PerProcess[AsyncRunner]) -> None:
        self._runners = runners

    @property
    def aio(self) -> Memory:
        return self._runners.get().memory

    add = _blocking(Memory.add)
    add_many = _blocking(Memory.add_many)
    search = _blocking(Memory.search)
    recall = _blocking(Memory.recall)
    list = _blocking(Memory.list)
    current = _blocking(Memory.current)
    history = _blocking(Memory.history)
    export = _blocking(Memory.export)
    delete = _blocking(Memory.delete)
    forget = _blocking(Memory.forget)
    prune = _blocking(Memory.prune)
    rebuild = _blocking(Memory.rebuild)
    users = _blocking(Memory.users)
    index = _blocking(Memory.index)
    look_up = _blocking(Memory.look_up)


class Runner:
    """Runs agents, teams and workflows, and blocks while it does.

    It has the arguments and the methods of `AsyncRunner`. It works in a notebook, can be shared by threads and
    greenlets, and can be made before a fork, as gunicorn's `--preload` and Celery do.
    """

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
        options = {"db": db, "redis": redis, "lease": lease, "deps": deps, **more}
        self._runners = PerProcess(_Opener(workflows, options))
        self._runners.get()  # Wrong settings are reported now, not at the first run.
        self.memory = BlockingMemory(self._runners)
        # A notebook makes runner after runner, and closes none. `memory` may outlive its runner.
        weakref.finalize(self.memory, _close_when_idle, self._runners).atexit = False

    @property
    def aio(self) -> AsyncRunner:
        """The `AsyncRunner` that does the work in this process."""
        return self._runners.get()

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
    send = _blocking(AsyncRunner.send)
    schedule = _blocking(AsyncRunner.schedule)
    schedules = _blocking(AsyncRunner.schedules)
    unschedule = _blocking(AsyncRunner.unschedule)
    restored = _blocking(AsyncRunner.restored)
    undo = _blocking(AsyncRunner.undo)
    undo_plan = _blocking(AsyncRunner.undo_plan)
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
