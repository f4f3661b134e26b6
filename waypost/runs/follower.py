"""Puts a run's tokens, which come live, in their places among its events, which are read from SQL."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator

from waypost import payloads
from waypost.engine.live import LiveToken, News
from waypost.records import Event


class Follower:
    """A token goes behind the event whose number it carries. Its time cannot place it, since hosts' clocks differ."""

    def __init__(self, news: News, after: int | None) -> None:
        self.last_event = after
        """The number of the last event that was given. None for one who only waits, and reads no events."""
        self._news = news
        self._tokens: deque[LiveToken] = deque()
        self._has_unread_events = False
        self._whole_messages: set[str] = set()

    def begin_reading(self) -> None:
        """The reading that follows covers all the news so far, and none that comes while it is under way."""
        self._take_queued()
        self._has_unread_events = False

    def in_order(self, events: Iterable[Event] = ()) -> Iterator[Event]:
        """The events and the tokens among them. A token behind an event that is still unread is held back."""
        self._take_queued()
        yield from self._due_tokens()
        for event in events:
            self.last_event = event.seq
            if event.type == payloads.Message.type:
                self._whole_messages.add(event.data["id"])
            yield event
            yield from self._due_tokens()

    async def hears_tokens(self, seconds: float) -> bool:
        """Wait for news. False means that it is time to read events again."""
        if self._has_unread_events or self._tokens:
            return False
        try:
            async with asyncio.timeout(seconds):
                self._take(await self._news.get())
        except TimeoutError:
            return False
        return bool(self._tokens)

    def _take_queued(self) -> None:
        while not self._news.empty():
            self._take(self._news.get_nowait())

    def _take(self, token: LiveToken | None) -> None:
        if token is None:
            self._has_unread_events = True
        else:
            self._tokens.append(token)

    def _due_tokens(self) -> Iterator[Event]:
        while self._tokens and self._tokens[0].after <= (self.last_event or 0):
            token = self._tokens.popleft().event
            # Through Redis, a token can arrive after a poll has found the whole message.
            if token.type != payloads.Token.type or token.data["id"] not in self._whole_messages:
                yield token
