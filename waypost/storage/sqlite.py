"""The embedded back end: one file, one thread that writes and one that reads."""

import asyncio
import queue
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from waypost.errors import StorageError
from waypost.forking import PerProcess
from waypost.plain import dumps
from waypost.storage import migrations
from waypost.storage.database import TEST_CLOCK, Database, Row, Tx
from waypost.storage.lanes import Lane, Pending
from waypost.storage.sqlite_mark import Mark
from waypost.storage.sqlite_pool import Pool
from waypost.storage.sqlite_wal import WriteAheadLog

T = TypeVar("T")
Job = tuple[Callable[[Tx], Any], Pending[Any]]

BUSY_SECONDS = 60
MAX_BATCH = 64
_LIST = re.compile(r"\bIN :(\w+)")
_RESTORE = "Restore it from a backup, or set WAYPOST_DB to another file."
_ADVICE = {
    "SQLITE_FULL": "Free some disk space, then resume; what was committed is intact.",
    "SQLITE_IOERR": "Check that the disk has space and works, then resume; what was committed is intact.",
    "SQLITE_NOTADB": f"It is damaged, or not a database. {_RESTORE}",
    "SQLITE_CORRUPT": f"It is damaged. {_RESTORE}",
    "SQLITE_BUSY": f"Another program held it for {BUSY_SECONDS} s. Close that program, then try again.",
    "SQLITE_READONLY": "Make the file and its folder writable, or set WAYPOST_DB to another file.",
    "SQLITE_CANTOPEN": "Check the path and its permissions, or set WAYPOST_DB to another file.",
}


@lru_cache(maxsize=1024)
def _translate(sql: str) -> tuple[str, tuple[str, ...]]:
    # A write transaction has the whole file to itself, so rows need no lock.
    text = _LIST.sub(r"IN (SELECT value FROM json_each(:\1))", sql.replace(" FOR UPDATE", ""))
    return text, tuple(set(_LIST.findall(sql)))


class _Tx:
    def __init__(self, connection: sqlite3.Connection, mark: Mark) -> None:
        self._connection, self._mark = connection, mark
        self.now = time.time() + TEST_CLOCK.ahead
        self.is_marked = False

    def _execute(self, sql: str, params: dict[str, Any]) -> sqlite3.Cursor:
        text, lists = _translate(sql)
        for name in lists:
            params[name] = dumps(list(params[name]))
        return self._connection.execute(text, params)

    def run(self, sql: str, /, **params: Any) -> int:
        return self._execute(sql, params).rowcount

    def many(self, sql: str, rows: Iterable[Mapping[str, Any]], /) -> None:
        self._connection.executemany(sql, rows)

    def one(self, sql: str, /, **params: Any) -> Row | None:
        rows = self._execute(sql, params).fetchall()
        return rows[0] if rows else None

    def all(self, sql: str, /, **params: Any) -> list[Row]:
        return self._execute(sql, params).fetchall()

    def lock(self, name: str, /) -> None:
        """Writers already take turns."""

    def next_mark(self, stored: str, /) -> tuple[str, bool]:
        self.is_marked = True
        count, reached = int(stored or 0), self._mark.read()
        return str(max(count, reached) + 1), count < reached


class _Threads:
    """The thread that writes and the thread that reads."""

    def __init__(self, serve: "Callable[[queue.SimpleQueue[Job | None]], None]") -> None:
        self.reads = Lane(1, "waypost-sqlite-read")
        self.writes: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=serve, args=[self.writes], name="waypost-sqlite", daemon=True)
        self._writer.start()

    def close(self) -> None:
        self.writes.put(None)
        self._writer.join()
        self.reads.close()


class SQLite(Database):
    """Writes that wait together share one commit, so many runs cost few flushes to disk."""

    def __init__(self, path: Path, *, may_upgrade: bool) -> None:
        self.path = path
        self.name = str(path)
        # Beside the real file, so that every path to one database finds the same locks.
        self.folder = Path(f"{path.resolve()}-files")
        self._mark = Mark(self.folder)
        # No connection stays open yet, since a host may fork next in C, which runs none of Python's hooks.
        with self._explained(), closing(Pool(self._connect)) as opening:
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._prepare(opening, may_upgrade)
        self._pool = Pool(self._connect)
        self._wal = WriteAheadLog(path, self._pool, self._connect)
        self._threads = PerProcess(lambda: _Threads(self._serve))
        self._closed = False

    def submit(self, work: Callable[[Tx], T], point: str) -> Pending[T]:
        if self._closed:
            raise StorageError(f"Database {self.name} is closed. Use a new Runner.")
        pending: Pending[T] = Pending()
        self._threads.get().writes.put((work, pending))
        return pending

    async def read(self, work: Callable[[Tx], T]) -> T:
        if self._closed:
            return await asyncio.to_thread(self.read_now, work)
        return await self._threads.get().reads.put(partial(self.read_now, work), is_read=True)

    def read_now(self, work: Callable[[Tx], T]) -> T:
        with self._explained(), self._pool.connection() as connection:
            connection.execute("BEGIN")
            return work(_Tx(connection, self._mark))

    async def scrub(self) -> None:
        await asyncio.to_thread(self._rewrite)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if threads := self._threads.peek():
            threads.close()
        self._pool.close()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self.path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, cached_statements=256
        )
        connection.row_factory = sqlite3.Row
        # An intent must outlive a power cut, not only a killed process.
        connection.execute("PRAGMA synchronous = FULL")
        WriteAheadLog.take_over(connection)
        return connection

    def _prepare(self, pool: Pool, may_upgrade: bool) -> None:
        # Switching to WAL does not wait for other processes as a transaction would.
        with FileLock(self.folder / "schema.lock"):
            if not self.path.exists():
                self.path.touch(mode=0o600)
            with pool.connection() as connection:
                tables = {row["name"] for row in connection.execute("SELECT name FROM sqlite_master")}
                stale = migrations.is_stale(_Tx(connection, self._mark), tables, self.name, may_upgrade)
                connection.execute("PRAGMA journal_mode = WAL")
                if stale:
                    _migrate(connection)

    def _rewrite(self) -> None:
        with self._explained(), self._pool.connection() as connection:
            connection.execute("VACUUM")
            deadline = time.monotonic() + BUSY_SECONDS
            while connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()["busy"]:
                if time.monotonic() > deadline:
                    raise StorageError(
                        f"The rows are deleted, but a reader keeps old pages of {self.name} on disk. "
                        "Close the programs that have it open, then erase again."
                    )
                time.sleep(0.05)

    def _serve(self, jobs: "queue.SimpleQueue[Job | None]") -> None:
        while (job := jobs.get()) is not None:
            batch = [job]
            while len(batch) < MAX_BATCH and not jobs.empty():
                if (job := jobs.get()) is None:
                    jobs.put(None)
                    break
                batch.append(job)
            outcomes = self._commit(batch)
            self._wal.copy_if_long()
            for (_, pending), outcome in zip(batch, outcomes, strict=True):
                pending.end(*outcome)

    def _commit(self, batch: list[Job]) -> list[tuple[Any, Exception | None]]:
        try:
            with self._explained(), self._pool.connection() as connection:
                connection.execute("BEGIN IMMEDIATE")
                tx = _Tx(connection, self._mark)
                results: list[tuple[Any, Exception | None]] = [
                    _apart(tx, work) if len(batch) > 1 else (work(tx), None) for work, _ in batch
                ]
                count = int(tx.all("SELECT mark FROM rewinds")[0]["mark"] or 0) if tx.is_marked else 0
                connection.execute("COMMIT")
                if count:
                    with suppress(OSError):  # The commit stands, and the next one raises the mark.
                        self._mark.raise_to(count)
                return results
        except Exception as error:
            return [(None, error)] * len(batch)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
            if code not in _ADVICE:
                raise
            raise StorageError(f"Cannot use database {self.name}: {error}. {_ADVICE[code]}") from None
        except OSError as error:
            raise StorageError(
                f"Cannot use database {self.name}: {error.strerror}. "
                "Check the folder's space and permissions, or set WAYPOST_DB to another file."
            ) from None


def _migrate(connection: sqlite3.Connection) -> None:
    import sqlalchemy

    engine = sqlalchemy.create_engine("sqlite://", creator=lambda: connection, poolclass=sqlalchemy.StaticPool)
    try:
        with engine.begin() as migrating:
            migrating.exec_driver_sql("BEGIN IMMEDIATE")
            migrations.upgrade(migrating)
    except sqlalchemy.exc.DBAPIError as error:
        raise error.orig or error from None


def _apart(tx: _Tx, work: Callable[[Tx], Any]) -> tuple[Any, Exception | None]:
    """Run one job of a batch, so that its refusal undoes no other."""
    tx.run("SAVEPOINT job")
    outcome: tuple[Any, Exception | None]
    try:
        outcome = work(tx), None
    except sqlite3.OperationalError:
        raise  # The file's fault, not the job's: SQLite may have undone the whole batch.
    except Exception as error:
        tx.run("ROLLBACK TO job")
        outcome = None, error
    tx.run("RELEASE job")
    return outcome
