"""Clearing deleted rows out of the database's files for many callers, without holding up the runs for long."""

import asyncio
import time
from contextlib import suppress

from waypost.storage.database import Database

REST = 9
"""A scrub keeps writers waiting, so the next one waits this many times as long as it took."""


class Scrubber:
    """Runs one scrub at a time. It serves every caller who asked before it began."""

    def __init__(self, db: Database, stopping: asyncio.Event) -> None:
        self._db = db
        self._stopping = stopping
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[None] | None = None
        self._rests_until = 0.0

    async def scrub(self) -> None:
        """Return when all that was deleted before this call is gone from the files."""
        self._next = self._next or asyncio.create_task(self._scrub())
        await asyncio.shield(self._next)

    async def finish(self) -> None:
        """Wait for the scrubs that were asked for, whose callers may have left."""
        async with self._turn:
            pass

    async def _scrub(self) -> None:
        async with self._turn:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), self._rests_until - time.monotonic())
            self._next, began = None, time.monotonic()
            try:
                await self._db.scrub()
            finally:
                self._rests_until = (now := time.monotonic()) + REST * (now - began)
