"""Telling those who follow a run that there is news. Only tokens travel here; events are read from SQL."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from waypost.records import Event


class LiveToken(NamedTuple):
    """A token or a token reset, and the number of the last event that its run had stored before it."""

    after: int
    event: Event


News = asyncio.Queue[LiveToken | None]
BACKLOG = 10_000


class Live:
    """Within one process. Followers in other processes poll."""

    def __init__(self) -> None:
        self._followers: dict[str, dict[News, bool]] = defaultdict(dict)
        self._early: dict[str, News] = {}

    @asynccontextmanager
    async def follow(self, run_id: str, *, tokens: bool, stands_in: bool = False) -> AsyncIterator[News]:
        """A queue that gets None whenever events were stored, and with `tokens` each token.

        One that `stands_in` follows for someone who is on their way, and hands them the tokens so far.
        """
        news: News = asyncio.Queue()
        early = self._early.pop(run_id, None) if tokens and not stands_in else None
        while early and not early.empty():
            news.put_nowait(early.get_nowait())
        self._followers[run_id][news] = tokens
        if stands_in:
            self._early[run_id] = news
        try:
            yield news
        finally:
            if self._early.get(run_id) is news:
                del self._early[run_id]
            del self._followers[run_id][news]
            if not self._followers[run_id]:
                del self._followers[run_id]

    async def wants_tokens(self, run_id: str) -> bool:
        return any(self._followers.get(run_id, {}).values())

    def publish(self, run_id: str, token: LiveToken | None = None) -> None:
        for news, tokens in self._followers.get(run_id, {}).items():
            # A follower that stalls loses tokens, never events.
            if (tokens or token is None) and news.qsize() < BACKLOG:
                news.put_nowait(token)

    async def close(self) -> None:
        """Release what is held."""
