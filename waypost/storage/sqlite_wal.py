"""Copies SQLite's write-ahead log into the database, at a moment when nobody can write.

Before 3.51.3, SQLite's own automatic copy can lose commits if another connection starts the log afresh just as the
copy begins: sqlite.org/wal.html#walresetbug. Starting the log afresh takes the write lock, so the copy here holds it.
"""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from waypost.storage.sqlite_pool import Pool

MAX_BYTES = 4_000_000
"""About the size at which SQLite would make the copy itself."""


class WriteAheadLog:
    def __init__(self, database: Path, pool: Pool, connect: Callable[[], sqlite3.Connection]) -> None:
        self._path, self._pool, self._connect = f"{database.resolve()}-wal", pool, connect

    @staticmethod
    def take_over(connection: sqlite3.Connection) -> None:
        """Stop the automatic copy, and have the first commit after a copy cut the file back to its limit."""
        connection.execute("PRAGMA wal_autocheckpoint = 0")
        connection.execute(f"PRAGMA journal_size_limit = {MAX_BYTES}")

    def copy_if_long(self) -> None:
        """A copy that fails loses nothing, and is tried again after the next commit."""
        with suppress(OSError, sqlite3.Error):
            if os.stat(self._path).st_size > MAX_BYTES:
                # Not two of the pool's: a fork between the two loans would wait for the first, and the second for it.
                with self._pool.connection() as holder, closing(self._connect()) as copier:
                    holder.execute("BEGIN IMMEDIATE")
                    copier.execute("PRAGMA wal_checkpoint(PASSIVE)")
