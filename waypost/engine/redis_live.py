"""News of a run from any process to any other, by Redis's publish and subscribe."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from redis.asyncio.client import PubSub
from redis.exceptions import RedisError

from waypost.engine.live import BACKLOG, Live, LiveToken, News
from waypost.plain import dumps, loads, plain
from waypost.records import Event, moment
from waypost.storage.redis import ANSWER_SECONDS, PROBE_SECONDS, RedisDown, RedisLink

SUBSCRIBE_SECONDS = 1.0


class RedisLive(Live):
    """If a message is lost, followers miss only tokens: they also poll SQL for events."""

    def __init__(self, link: RedisLink) -> None:
        super().__init__()
        self._link = link
        self._me = secrets.token_hex(6)
        self._outbox: list[tuple[str, str]] = []
        self._sender: asyncio.Task[None] | None = None
        self._listener: asyncio.Task[None] | None = None
        self._wanted: dict[str, int] = {}
        self._confirmed: dict[str, asyncio.Event] = {}
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def follow(self, run_id: str, *, tokens: bool, stands_in: bool = False) -> AsyncIterator[News]:
        channels = [self._channel(run_id, is_token) for is_token in {False, tokens}]
        self._listener = self._listener or self._link.spawn(self._listen())
        async with super().follow(run_id, tokens=tokens, stands_in=stands_in) as news:
            for channel in channels:
                self._wanted[channel] = self._wanted.get(channel, 0) + 1
                self._confirmed.setdefault(channel, asyncio.Event())
            self._changed.set()
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(SUBSCRIBE_SECONDS):
                        for channel in channels if self._link.is_up else ():
                            await self._confirmed[channel].wait()
                yield news
            finally:
                for channel in channels:
                    self._wanted[channel] -= 1
                self._changed.set()

    async def wants_tokens(self, run_id: str) -> bool:
        if await super().wants_tokens(run_id):
            return True
        try:
            counts = await self._link.call(lambda: self._link.client.pubsub_numsub(self._channel(run_id, True)))
        except RedisDown:
            return False
        return bool(counts[0][1])

    def publish(self, run_id: str, token: LiveToken | None = None) -> None:
        super().publish(run_id, token)
        if self._link.is_up and len(self._outbox) < BACKLOG:
            body = token and _encoded(token)
            self._outbox.append((self._channel(run_id, token is not None), dumps([self._me, run_id, body])))
            if self._sender is None or self._sender.done():
                self._sender = self._link.spawn(self._send())

    async def close(self) -> None:
        if self._sender is not None:
            await asyncio.wait([self._sender])

    def _channel(self, run_id: str, is_token: bool) -> str:
        return self._link.key("tokens" if is_token else "news", str(plain(run_id)))

    async def _send(self) -> None:
        """Publish what is waiting. There is one sender, so that tokens keep their order."""
        while self._outbox:
            batch, self._outbox = self._outbox, []
            pipeline = self._link.client.pipeline(transaction=False)
            for channel, message in batch:
                pipeline.publish(channel, message)
            with suppress(RedisDown):
                await self._link.call(pipeline.execute)

    async def _listen(self) -> None:
        while True:
            try:
                async with self._link.client.pubsub() as pubsub, asyncio.TaskGroup() as both:
                    async with asyncio.timeout(ANSWER_SECONDS):
                        await pubsub.subscribe(self._link.prefix)  # A connection with no channel is not read.
                    both.create_task(self._subscribe(pubsub))
                    both.create_task(self._receive(pubsub))
            except* (RedisError, OSError) as failed:
                self._link.lost(failed.exceptions[0])
            self._drop_unwanted()
            await asyncio.sleep(PROBE_SECONDS)

    async def _subscribe(self, pubsub: PubSub) -> None:
        subscribed: set[str] = set()
        while True:
            self._changed.clear()
            self._drop_unwanted()
            before, subscribed = subscribed, set(self._wanted)
            if subscribed - before:
                await pubsub.subscribe(*(subscribed - before))
            if before - subscribed:
                await pubsub.unsubscribe(*(before - subscribed))
            await self._changed.wait()

    def _drop_unwanted(self) -> None:
        for channel in [channel for channel, followers in self._wanted.items() if not followers]:
            del self._wanted[channel], self._confirmed[channel]

    async def _receive(self, pubsub: PubSub) -> None:
        while True:
            if (message := await pubsub.get_message(timeout=60)) is None:
                await pubsub.ping()  # A dead connection shows only when it is written to.
            elif message["type"] == "subscribe":
                if confirmed := self._confirmed.get(message["channel"].decode()):
                    confirmed.set()
            elif message["type"] == "message":
                sender, run_id, body = loads(message["data"])
                if sender != self._me:
                    super().publish(run_id, body and _decoded(run_id, body))


def _encoded(token: LiveToken) -> list[Any]:
    after, event = token
    return [after, event.at.timestamp(), event.type, event.worker, plain(event.data)]


def _decoded(run_id: str, body: list[Any]) -> LiveToken:
    after, at, type, worker, data = body
    return LiveToken(after, Event(run_id, 0, moment(at), type, worker, data))
