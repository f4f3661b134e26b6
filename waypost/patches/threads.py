"""A job that a run's code gives to a thread pool stays in that run, and a bare thread knows who started it.

Without the run's context, a tool that the job calls would be off the record, and its trace would not be masked.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import cache, partial, wraps
from threading import Thread
from typing import Any
from weakref import ref

from waypost.engine import bridge
from waypost.engine.bare_threads import Starter, started_by
from waypost.engine.scope import Scope, current, in_tool
from waypost.telemetry.tracing import keeps_masking

_Pool: Any = ThreadPoolExecutor
_Thread: Any = Thread
_submit, _start = _Pool.submit, _Thread.start


class _AwaitedJob(partial[Any]):
    """A job that async code awaits, so that its event loop keeps running meanwhile."""


def install(loop: Any) -> None:
    _install(loop.__class__)


@cache
def _install(loop_class: Any) -> None:
    _run_in_executor = loop_class.run_in_executor

    @wraps(_run_in_executor)
    def run_in_executor(loop: Any, executor: Any, func: Callable[..., Any], *args: Any) -> Any:
        if isinstance(executor, ThreadPoolExecutor | None) and (current.get() or in_tool.get()):
            func = _AwaitedJob(copy_context().run, func)
        return _run_in_executor(loop, executor, func, *args)

    loop_class.run_in_executor = run_in_executor
    _Pool.submit, _Thread.start = _submit_job, _start_thread


@wraps(_submit)
def _submit_job(pool: Any, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (current.get() or in_tool.get() or started_by.get()):
        return _submit(pool, job, *args, **kwargs)
    if not isinstance(job, _AwaitedJob):
        job = partial(copy_context().run, bridge.handed_over(job))
    # In an empty context, since a thread that the pool starts for this job is the pool's, and not the node's.
    return Context().run(_submit, pool, job, *args, **kwargs)


@wraps(_start)
def _start_thread(thread: Any) -> None:
    scope, starter = current.get(), started_by.get()
    if scope or in_tool.get():
        thread.run = keeps_masking(thread.run)
        starter = _as_starter(scope) if scope else None
    if starter:
        context = Context()
        context.run(started_by.set, starter)
        thread.run = partial(context.run, bridge.handed_over(thread.run))
    _start(thread)


def _as_starter(scope: Scope) -> Starter | None:
    return Starter(ref(scope.task), scope.attempt.gated_names, scope.attempt.read_names) if scope.task else None
