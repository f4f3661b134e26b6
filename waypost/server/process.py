"""Listening on a port: for the server, which stops at a checkpoint on SIGTERM, and for a worker's probes."""

import asyncio
import ipaddress
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from fastapi import FastAPI

from waypost.errors import InvalidInput
from waypost.runs.runner import AsyncRunner
from waypost.runs.worker import Worker
from waypost.server.app import build
from waypost.server.health import worker_app

MIN_TOKEN = 16
DRAIN_SECONDS = 5
BACKLOG = 4096


class _Server(uvicorn.Server):
    stopping: asyncio.Event
    on_ready: Callable[[], None]

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            self.on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # First, because uvicorn waits for open replies before it tells the app.
        self.stopping.set()
        logging.getLogger("uvicorn.error").addFilter(_is_unexpected_in_a_stop)
        await super().shutdown(sockets)


def _is_unexpected_in_a_stop(record: logging.LogRecord) -> bool:
    """A server that stops leaves a waiting client's reply unfinished on purpose, so that the client asks again."""
    return record.msg != "ASGI callable returned without completing response."


class _Probes(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The worker handles signals, and its probes must answer while it hands its runs over."""
        yield


async def serve(
    runner: AsyncRunner, host: str, port: int, token: str, worker: bool, on_ready: Callable[[str], None]
) -> None:
    """Serve until SIGTERM or Ctrl-C. `on_ready` gets the address."""
    if not (token.isascii() and token.isprintable() and token.strip()):
        raise InvalidInput("WAYPOST_TOKEN cannot go in an HTTP header. Use ASCII letters, digits and signs.")
    app = build(runner, token, worker)
    with _listen(host, port, token) as listener:
        name, port = listener.getsockname()[:2]
        server = _Server(_config(app))
        server.stopping = app.state.service.background.stopping
        server.on_ready = lambda: on_ready(f"http://{f'[{name}]' if ':' in name else name}:{port}")
        # uvicorn raises the signal again after a clean stop, for the handler that it found.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        await server.serve([listener])


@asynccontextmanager
async def serve_probes(runner: AsyncRunner, worker: Worker, host: str, port: int) -> AsyncIterator[int]:
    """Serve a worker's health and metrics on its own event loop, and give the port."""
    with _listen(host, port) as listener:
        server = _Probes(_config(worker_app(runner, worker)))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await serving


def _config(app: FastAPI) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,  # Paths and queries name users and threads.
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )


def _listen(host: str, port: int, token: str | None = None) -> socket.socket:
    """A listening socket. A short `token` is refused if other machines can reach the socket."""
    try:
        # IPv4 first, where a name has both.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda a: a[0])
        if token is not None and len(token) < MIN_TOKEN and not ipaddress.ip_address(address[0]).is_loopback:
            raise InvalidInput(
                f"WAYPOST_TOKEN is too short for a server that other machines can reach. Give at least "
                f"{MIN_TOKEN} random characters, or unset it to have one made."
            )
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        raise InvalidInput(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another with --host or --port."
        ) from None
    # Its connections inherit this. Without it, a reply's body waits for the client to acknowledge the head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
