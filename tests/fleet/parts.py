import asyncio
import inspect
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from waypost import Agent, ToolContext, tool
from waypost.testing import ScriptedModel, call


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not (await found if inspect.isawaitable(found := condition()) else found):
            await asyncio.sleep(0.02)


async def stopped(runner, run_id):
    """Unlike `wait`, this neither drives the run nor enqueues it."""

    async def has_stopped():
        return (await runner.get(run_id)).status not in ("queued", "running")

    await until(has_stopped)
    return await runner.get(run_id)


def talker(name="talker", text="all is well", **options):
    return Agent(name, model=ScriptedModel([text], by_turn=True, **options))


class Gate:
    """An agent whose one write stays under way until `opened` is set."""

    def __init__(self, name="payer", approval=False):
        self.inside, self.paid, self.most, self.opened = [], [], {}, asyncio.Event()

        @tool(approval=approval, timeout=100)
        async def pay(ctx: ToolContext) -> str:
            """Pay."""
            self.inside.append(ctx.user)
            self.most[ctx.user] = max(self.most.get(ctx.user, 0), self.inside.count(ctx.user))
            await self.opened.wait()
            self.inside.remove(ctx.user)
            self.paid.append(ctx.run_id)
            return "paid"

        self.agent = Agent(name, model=ScriptedModel([call("pay"), "done"], by_turn=True), tools=[pay])


class Cable:
    """A proxy to the tests' PostgreSQL that can break at the next COMMIT, before or after delivering it."""

    def __init__(self, url):
        address = urlsplit(url)
        self._target = (address.hostname, address.port or 5432)
        self._listener = socket.create_server(("127.0.0.1", 0))
        here = f"{address.netloc.rpartition('@')[0]}@127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = address._replace(netloc=here).geturl() + "&sslmode=disable"
        self.breaks = None
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._target)
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError), source:
            while data := source.recv(65536):
                if self.breaks and b"COMMIT\0" in data and data[:1] == b"Q":
                    when, self.breaks = self.breaks, None
                    source.shutdown(socket.SHUT_WR)
                    if when == "after":
                        sink.sendall(data)
                    break
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
