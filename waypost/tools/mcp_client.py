"""Connections to MCP servers: one for each user, bounded in number, and never outliving this process.

This uses the MCP SDK itself. `langchain.mcp` turns a broken connection into a `ToolException`, which would
say that nothing happened.
"""

import asyncio
import io
import logging
import math
import os
import re
import selectors
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit
from weakref import WeakSet

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from waypost.engine.attempt import Attempt, under_way
from waypost.errors import InvalidInput, WaypostError, describe
from waypost.settings.mcp import McpSettings
from waypost.telemetry.masking import mask_secrets

logger = logging.getLogger("waypost")

MAX_PAGES, MAX_EVENT_BYTES = 100, 64_000_000
ROOM_SECONDS, PROBE_SECONDS, CLOSE_SECONDS, POLL_SECONDS = 300, 5, 10, 0.05
_SECRET_NAME = re.compile(r"(?i)(key|token|secret|pass(word|wd)?|pat|auth(orization)?|cookie|credentials?)$")

# A server that is busy or hung does not notice its stdin closing, and nothing of ours runs after a SIGKILL.
# So it runs under this keeper, which leads its process group and ends the group once either side has gone.
# On Windows the SDK's job object does the same.
_KEEPER = """
import contextlib, os, signal, subprocess, sys, time
try:
    server = subprocess.Popen(sys.argv[2:])
except OSError as error:
    sys.exit(str(error))
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.closerange(0, 2)
while server.poll() is None and os.getppid() == int(sys.argv[1]):
    time.sleep(0.1)
os.killpg(os.getpid(), signal.SIGTERM)
with contextlib.suppress(subprocess.TimeoutExpired):
    server.wait(2)
os.killpg(os.getpid(), signal.SIGKILL)
"""


class Unreachable(WaypostError):
    """The server cannot be used now. No call was sent to it."""


class Server:
    """Where a server is, with one user's credentials, and how to keep those out of what is stored."""

    def __init__(self, name: str | None, settings: McpSettings) -> None:
        self.settings = settings
        self.url = settings.url.get_secret_value().strip() if settings.url else ""
        self.env = {key: value.get_secret_value() for key, value in settings.env.items()}
        self.headers = {key: value.get_secret_value().strip() for key, value in settings.headers.items()}
        self.place = (settings.command, settings.cwd, self.url)
        try:
            address = urlsplit(self.url)
        except ValueError:
            address = urlsplit("")
        self._name = name or (address.hostname if self.url else Path(settings.command[0]).name) or "?"
        if self.url and not (address.scheme in ("http", "https") and address.hostname):
            raise InvalidInput(f"The url of {self} is not an address. Begin it with http:// or https://.")
        for key, value in self.headers.items():
            if not ((key + value).isascii() and (key + value).isprintable()):
                raise InvalidInput(f"The header {key!r} for {self} is not one line of ASCII. Encode its value.")
        named = [*self.env.items(), *self.headers.items(), *parse_qsl(address.query)]
        words = [word for key, value in named if _SECRET_NAME.search(key) for word in (value, value.split(" ")[-1])]
        # A short or plain word would be hidden wherever it is written.
        secrets = (w for w in (*words, address.password or "") if len(w) >= (16 if w.isalpha() else 8))
        self._secrets = sorted(secrets, key=len, reverse=True)

    def __str__(self) -> str:
        return f"MCP server {self._name}"

    def hide(self, value: Any) -> Any:
        """Plain data from the server, without the credentials that it was given."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        for secret in self._secrets if isinstance(value, str) else ():
            value = value.replace(secret, "[secret]")
        return value


class Connection:
    """One session. A task of its own opens and closes it, as anyio's cancel scopes must stay in one task."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.attempts: WeakSet[Attempt] = WeakSet()
        self.used_at = time.monotonic()
        self.is_retired = False
        self._calls = 0
        self._is_suspect = False
        self._client: Client | None = None
        self._failure: BaseException = TimeoutError()
        self._said: deque[str] = deque(maxlen=5)
        self._ready, self._wake = asyncio.Event(), asyncio.Event()
        self._scope = anyio.move_on_after(server.settings.connect_timeout)
        self.task = asyncio.create_task(self._hold(), context=Context())

    @property
    def is_in_use(self) -> bool:
        """Whether a call or a run is using it. A run relies on the server's state between its calls too."""
        return bool(self._calls) or any(attempt in under_way for attempt in self.attempts)

    @property
    def has_opened(self) -> bool:
        return self._client is not None

    def retire(self) -> None:
        """Take no more calls, and close when those under way have ended."""
        self.is_retired = True
        self._wake.set()
        if not self.has_opened:
            self._scope.cancel()

    async def tools(self) -> dict[str, types.Tool]:
        """What the server offers now. An answer also shows that it is alive and knows this session."""
        await self._ready.wait()
        if self._client is None:
            raise Unreachable(self._explain(self._failure))
        try:
            with self._busy():
                return await _list(self._client)
        except Exception as error:
            # An HTTP session outlasts a fault of the network.
            if not (self.server.url and isinstance(error.__cause__, httpx2.TransportError)):
                self.retire()
            raise Unreachable(self._explain(error)) from None

    async def call(self, name: str, args: dict[str, Any], patience: float | None) -> types.CallToolResult:
        """Send a call once. An exception from here leaves open whether it took effect."""
        assert self._client is not None
        try:
            async with asyncio.timeout(patience):
                with self._busy():
                    # Not Client.call_tool, which sends a call again after some errors.
                    return await self._client.session.call_tool(name, args)
        except TimeoutError:
            if not self.server.url:
                self.retire()
            fate = "It may still be working on the call" if self.server.url else "It is being stopped"
            raise TimeoutError(f"{self.server} gave no answer in {patience:g} s. {fate}.") from None
        except Exception as error:
            if isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError):
                raise RuntimeError(f"{self.server} answered: {self._safe(error.message)}") from None
            fate = "It may still be working on the call." if self.server.url else "What it had in memory is lost."
            raise ConnectionError(
                f"{self.server} broke off during the call ({self._safe(describe(error))}). {fate}"
            ) from None

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        except asyncio.CancelledError:
            self._is_suspect = True
            raise
        finally:
            self._calls -= 1
            self.used_at = time.monotonic()
            self._wake.set()

    def _safe(self, text: str) -> str:
        return mask_secrets(self.server.hide(text.replace(self.server.url, "its url") if self.server.url else text))

    def _explain(self, error: BaseException) -> str:
        cause = "it did not answer in time" if isinstance(error, TimeoutError) else describe(error)
        said = f" Its last words: {' '.join(self._said)}" if self._said else ""
        check = "url and headers" if self.server.url else "command and env"
        return f"{self.server} cannot be used ({self._safe(cause)}). Check its {check}.{self._safe(said)}"

    async def _hold(self) -> None:
        try:
            with self._scope:
                # Only the older handshake opens a session, where an HTTP server keeps a user's state.
                # A server that refuses it may speak only the newer protocol, which has no sessions.
                for mode in ("legacy", "auto"):
                    await self._open(mode)
                    was_refused = type(self._failure) is MCPError
                    if self.has_opened or not was_refused:
                        break
        finally:
            self.is_retired = True
            self._ready.set()

    async def _open(self, mode: str) -> None:
        transport = self._http() if self.server.url else self._stdio()
        try:
            # A write whose result does not fit its own schema has happened all the same.
            async with Client(transport, mode=mode, cache=None, validate_tool_results=False) as client:
                self._scope.deadline, self._client = math.inf, client
                self._ready.set()
                await self._until_unwanted(client)
                self._scope.deadline = anyio.current_time() + CLOSE_SECONDS
        except Exception as error:
            self._failure = error
            while isinstance(self._failure, BaseExceptionGroup):
                self._failure = self._failure.exceptions[0]

    async def _until_unwanted(self, client: Client) -> None:
        while self._calls or not self.is_retired:
            self._wake.clear()
            if self._is_suspect and not self._calls:
                # A call was given up. If that is because the server hangs, it must make way for another.
                self._is_suspect, answers = False, False
                with suppress(Exception), anyio.fail_after(PROBE_SECONDS):
                    await _list(client)
                    answers = True
                self.is_retired |= not answers
                continue
            with anyio.move_on_after(self.server.settings.idle) as quiet:
                await self._wake.wait()
            self.is_retired |= quiet.cancelled_caught and not self.is_in_use

    @asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        async def note_status(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                self._said.clear()
                if response.is_error:
                    self._said.append(f"HTTP {response.status_code} {response.reason_phrase}")

        http = await asyncio.to_thread(  # Loading the certificates takes a while.
            httpx2.AsyncClient,
            headers=self.server.headers,
            timeout=None,
            event_hooks={"response": [note_status]},
        )
        transport = streamable_http_client(
            self.server.url,
            http_client=http,
            max_sse_event_size=MAX_EVENT_BYTES,
            keep_open_on_network_error=True,
        )
        async with http, transport as streams:
            yield streams

    @asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        settings = self.server.settings
        keeper = [] if os.name == "nt" else [sys.executable, "-I", "-S", "-c", _KEEPER, str(os.getpid())]
        program, *args = [*keeper, *settings.command]
        # Of our own variables, the SDK passes on only a few harmless ones, such as PATH and HOME.
        launch = StdioServerParameters(command=program, args=args, env=self.server.env, cwd=settings.cwd)
        reading, writing = os.pipe()
        listener = threading.Thread(target=self._listen, args=[reading], daemon=True)
        listener.start()
        try:
            with os.fdopen(writing, "w") as errors:
                async with stdio_client(launch, errors) as streams:
                    yield streams
        finally:
            await asyncio.to_thread(listener.join, 1)

    def _listen(self, descriptor: int) -> None:
        """Log the server's stderr with its credentials masked, and keep the last lines for error messages."""
        with io.TextIOWrapper(io.BufferedReader(_Pipe(descriptor)), "utf-8", "replace") as errors:
            for line in iter(partial(errors.readline, 10_000), ""):
                if said := self._safe(line.strip()):
                    self._said.append(said[:300])
                    logger.debug("%s: %r", self.server, said)


class _Pipe(io.FileIO):
    """Waits for data in a selector, where gevent lets other greenlets run. A bare read would stop them all."""

    def readinto(self, buffer: Any, /) -> int:
        if os.name != "nt":
            with selectors.DefaultSelector() as selector:
                selector.register(self, selectors.EVENT_READ)
                selector.select()
        return super().readinto(buffer)


async def _list(client: Client) -> dict[str, types.Tool]:
    """All pages of tools. An empty cursor is followed, but a server that then refuses it or starts over has ended."""
    listed: dict[str, types.Tool] = {}
    cursors: list[str | None] = [None]
    while len(cursors) <= MAX_PAGES:
        try:
            page = await client.list_tools(cursor=cursors[-1])
        except MCPError as error:
            if cursors[-1] == "" and not isinstance(error, ConnectionClosedError):
                return listed
            raise
        listed |= {each.name: each for each in page.tools}
        if page.next_cursor in cursors:
            return listed
        cursors.append(page.next_cursor)
    raise ValueError(f"its list of tools goes on for more than {MAX_PAGES} pages")


class Pool:
    """A runner's connections, including those that are still closing."""

    def __init__(self) -> None:
        self._keys: dict[Connection, tuple[object, ...]] = {}

    def find(self, server: Server, user: str | None) -> Connection | None:
        """The user's connection, opened if need be. None while there is no room for it."""
        key = ([] if server.settings.stateless else [user], server.env, server.headers)
        alike = [each for each in self._keys if each.server.place == server.place]
        if own := next((each for each in alike if self._keys[each] == key and not each.is_retired), None):
            return own
        if len(alike) < server.settings.max_connections:
            self._keys[own := Connection(server)] = key
            own.task.add_done_callback(lambda _: self._keys.pop(own))
            return own
        spare = [each for each in alike if not each.is_in_use]
        if spare and not any(each.is_retired for each in alike):
            min(spare, key=lambda each: each.used_at).retire()
        return None

    def forget(self, user: str) -> None:
        """End a user's sessions, and with them what the servers hold in memory for that user."""
        for connection, (owner, *_) in self._keys.items():
            if owner == [user]:
                connection.retire()

    async def close(self) -> None:
        for connection in self._keys:
            connection.retire()
        await asyncio.gather(*(connection.task for connection in self._keys))


class Link:
    """Gets connections to one server from the pool, for one attempt of a run."""

    def __init__(self, attempt: Attempt, server: Server) -> None:
        self.server = server
        self._attempt = attempt
        services = attempt.services
        if Pool not in services.resources:
            services.resources[Pool] = Pool()
            services.closing.push_async_callback(services.resources[Pool].close)
            services.on_erase.append(services.resources[Pool].forget)
        self._pool: Pool = services.resources[Pool]

    async def tools(self) -> dict[str, types.Tool]:
        """What the server offers this run's user, once there is room for a connection."""
        until = time.monotonic() + min(ROOM_SECONDS, self._attempt.meter.seconds_left)
        while self._connection() is None:
            if time.monotonic() > until:
                raise Unreachable(
                    f"All {self.server.settings.max_connections} connections to {self.server} stayed in use. "
                    "Resume the run later, or raise max_connections."
                )
            await self._attempt.sleep(POLL_SECONDS)
        return (await self.reach(self.server.settings.connect_timeout + CLOSE_SECONDS))[1]

    async def reach(self, seconds: float) -> tuple[Connection, dict[str, types.Tool]]:
        """A connection that has just answered, with its tools. One that has died is replaced."""
        tries = 0
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    if (connection := self._connection()) is None:
                        await asyncio.sleep(POLL_SECONDS)
                        continue
                    try:
                        return connection, await connection.tools()
                    except Unreachable as error:
                        if not connection.has_opened or (tries := tries + 1) > 2:
                            raise
                        logger.warning("Connecting again. %s", error)
        raise Unreachable(f"{self.server} did not answer in {seconds:g} s. Check that it is working.")

    def _connection(self) -> Connection | None:
        if connection := self._pool.find(self.server, self._attempt.user):
            connection.attempts.add(self._attempt)
        return connection
