"""Calling the engine, which is async, from sync code."""

import asyncio
import contextvars
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from waypost.engine.attempt import Attempt
from waypost.engine.control_flow import Failed
from waypost.engine.scope import current
from waypost.errors import InvalidInput
from waypost.storage.journal import is_loop_blocked

T = TypeVar("T")

STALL_SECONDS = 2.0
"""How long an async node may block its loop for a thread that needs that loop, before the thread gives up."""
LONGEST_STALL_SECONDS = 60.0
"""The same, if the loop is blocked by other code, which may or may not be waiting for that thread."""
_STALLED = (
    "An async node waits for a thread without awaiting it, which stops the run's event loop, and that thread calls a "
    "tool, a model or a graph. Await it with asyncio.to_thread, ainvoke or abatch, or make the node a plain def."
)


class _Origin(threading.local):
    task: "asyncio.Task[Any] | None" = None
    """The coroutine that gave this thread its job, and may block its loop for the result."""


_origin = _Origin()


class Caller:
    """A thread that waits for the engine. Meanwhile it runs the sync code that the engine hands back to it."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # gevent replaces it.
        self._has_left = False

    def wait_for(self, work: Awaitable[T]) -> T:
        async def wait() -> T:
            if self._has_left and inspect.iscoroutine(work):
                work.close()
                raise asyncio.CancelledError
            return await work

        done: Future[T]
        if asyncio._get_running_loop() is self._attempt.loop or is_loop_blocked.get():
            # An async node made a blocking call, so the run's loop stands still until that returns.
            context, done = contextvars.copy_context(), Future()
            context.run(is_loop_blocked.set, True)
            _start_apart(partial(_settle, done, partial(context.run, asyncio.run, wait())))
        else:
            done = asyncio.run_coroutine_threadsafe(wait(), self._attempt.loop)
        done.add_done_callback(lambda _: self._jobs.put(None))
        while job := self._next_job(done):
            job()
        return done.result()

    def _next_job(self, done: "Future[Any]") -> Callable[[], None] | None:
        if (origin := _origin.task) is None:
            return self._jobs.get()
        is_running, since = threading.Event(), 0.0
        while True:
            if is_running.is_set() or not since:
                is_running, since = threading.Event(), time.monotonic()
                self._attempt.on_loop(is_running.set)
            with suppress(queue.Empty):
                return self._jobs.get(timeout=STALL_SECONDS)
            is_its_own = asyncio.current_task(self._attempt.loop) is origin
            if not is_running.is_set() and (is_its_own or time.monotonic() - since > LONGEST_STALL_SECONDS):
                self._give_up(done)

    def _give_up(self, done: "Future[Any]") -> NoReturn:
        """Stop waiting, and drop the work. A write that has begun is not dropped, and goes on when the loop does."""
        self._has_left, stalled = True, Failed(InvalidInput(_STALLED))
        done.cancel()
        if (scope := current.get()) and scope.task:
            scope.task.halt = stalled
        raise stalled

    async def call(self, function: Callable[[], T]) -> T:
        """Run a function in the waiting thread, where it finds that thread's connections and locals."""
        done: Future[T] = Future()
        job = partial(_settle, done, partial(contextvars.copy_context().run, function))
        (_start_apart if self._has_left else self._jobs.put)(job)
        return await asyncio.wrap_future(done)


def blocking(attempt: Attempt, instead: str, begin: Callable[[], Awaitable[T]]) -> T:
    """From a sync node, which runs in a thread, wait for work on the run's event loop."""
    if asyncio._get_running_loop() is not None or is_loop_blocked.get():
        raise InvalidInput(f"A blocking call in an async node would stall the run. Use `await {instead}`.")
    return Caller(attempt).wait_for(begin())


def handed_over(job: Callable[..., T]) -> Callable[..., T]:
    """Wrap a job that code hands to another thread, and may then block on."""
    task = asyncio.current_task() if asyncio._get_running_loop() else _origin.task

    def work(*args: Any, **kwargs: Any) -> T:
        _origin.task = task
        try:
            return job(*args, **kwargs)
        finally:
            _origin.task = None

    return work if task else job


def _start_apart(job: Callable[[], None]) -> None:
    contextvars.Context().run(threading.Thread(target=job, daemon=True).start)


def _settle(done: "Future[Any]", function: Callable[[], Any]) -> None:
    if done.set_running_or_notify_cancel():
        try:
            done.set_result(function())
        except BaseException as error:
            # An asyncio future cannot carry StopIteration.
            done.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)
