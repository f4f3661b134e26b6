"""Telling those who follow a run that there is news. Only tokens travel here; events are read from SQL."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from waypost.records import Event

News = asyncio.Queue[Event | None]
BACKLOG = 10_000


class Live:
    """Within one process. Followers in other processes poll."""

    def __init__(self) -> None:
        self._followers: dict[str, dict[News, bool]] = defaultdict(dict)

    @asynccontextmanager
    async def follow(self, run_id: str, *, tokens: bool) -> AsyncIterator[News]:
        """A queue that gets None whenever events were stored, and with `tokens` each token."""
        news: News = asyncio.Queue()
        self._followers[run_id][news] = tokens
        try:
            yield news
        finally:
            del self._followers[run_id][news]
            if not self._followers[run_id]:
                del self._followers[run_id]

    async def wants_tokens(self, run_id: str) -> bool:
        return any(self._followers.get(run_id, {}).values())

    def publish(self, run_id: str, token: Event | None = None) -> None:
        for news, tokens in self._followers.get(run_id, {}).items():
            # A follower that stalls loses tokens, never events.
            if (tokens or token is None) and news.qsize() < BACKLOG:
                news.put_nowait(token)

    async def close(self) -> None:
        """Release what is held."""
