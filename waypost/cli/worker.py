"""`waypost worker`: drive queued runs until told to stop."""

import logging
import signal
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Annotated

import typer

from waypost.cli.common import Setup, until_stopped

if TYPE_CHECKING:
    from waypost.runs.runner import AsyncRunner

logger = logging.getLogger("waypost")


def worker(
    setup: Setup,
    concurrency: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Runs at once. Default: worker.concurrency, 50.")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="Serve health and metrics on this port."),
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address for --port.")] = "127.0.0.1",
) -> None:
    """Drive queued runs. SIGTERM or Ctrl-C hands them over at a checkpoint."""
    import asyncio

    async def serve(runner: "AsyncRunner") -> None:
        from waypost.runs.worker import Worker

        serving, stop = Worker(runner, concurrency), asyncio.Event()

        def on_signal() -> None:
            logger.info("Handing over %d runs. A second signal exits at once.", len(serving.active))
            for each in (signal.SIGINT, signal.SIGTERM):
                signal.signal(each, signal.SIG_DFL)
            stop.set()

        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(on_signal))
        async with AsyncExitStack() as stack:
            if port is not None:
                from waypost.server.process import serve_probes

                bound = await stack.enter_async_context(serve_probes(runner, serving, host, port))
                logger.info("Health and metrics are at http://%s:%d.", host, bound)
            logger.info(
                "Worker ready for %s, %d runs at once, %s %s.",
                ", ".join(runner.workflows),
                serving.concurrency,
                "through Redis, on" if runner.queue else "polling",
                runner.services.store.db.name,
            )
            await serving.serve(stop)

    runner = setup.runner(need_code=True, log_level="info")
    until_stopped(runner, serve)
