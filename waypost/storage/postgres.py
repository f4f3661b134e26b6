"""The back end for many machines: transactions queue for a few connections, and outlast a restart."""

import asyncio
import logging
import os
import random
import re
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row

from waypost.errors import InvalidInput, StorageError
from waypost.forking import PerProcess
from waypost.plain import digest
from waypost.storage import postgres_schema
from waypost.storage.database import TEST_CLOCK, Database, Tx
from waypost.storage.lanes import Lane, Pending
from waypost.storage.postgres_sql import ADAPTERS, PostgresTx

T = TypeVar("T")
Connection = psycopg.Connection[dict[str, Any]]

logger = logging.getLogger("waypost")

RETRY_SECONDS = 300.0
CLOSING_SECONDS = 5.0
LOCK_WAIT_MS = 1000

_NOW = "date_part('epoch', now())"
# A host that vanishes sends no reset, so without these a connection to it would hang for hours.
_DEFAULTS = {
    "application_name": "waypost", "connect_timeout": 10, "tcp_user_timeout": 20_000,
    "keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3,
}  # fmt: skip
_CONTENDED = ("40001", "40P01", "55P03")
# A table changed under a prepared statement, or a failover left this connection on a standby.
_OUTDATED = ("0A000", "25006")
_NOT_YET = re.compile("starting up|shutting down|in recovery|not yet accepting|too many|connection slots|no more conn")
# PgBouncer's words. An error at connection comes with no code.
_OPTIONS_REFUSED = "unsupported startup parameter"
_ADVICE = {
    _OPTIONS_REFUSED: postgres_schema.SCHEMA_BY_ROLE,
    "42501": "Grant this role CREATE on the schema and all rights on Waypost's tables.",
    "53100": "Free some disk space on the server, then resume; what was committed is intact.",
    "25006": "Set WAYPOST_DB to the primary server, not a standby.",
    "55P03": "Another program holds a lock: find it in pg_stat_activity, then resume.",
    "54000": "A name is too long for an index. Shorten it.",
}


class _Writer(threading.local):
    """One thread's writes, numbered. Each commit stores its number as a receipt.

    When the answer to COMMIT is lost, the receipt says whether it went through. `pg_xact_status` cannot:
    after a crash, the id of a lost transaction is given out again.
    """

    def __init__(self) -> None:
        self.id, self.number = secrets.token_hex(8), 0


class _Lane(Lane):
    """Threads that share a pool of connections."""

    def __init__(self, size: int) -> None:
        super().__init__(size, "waypost-postgres")
        self.connections: deque[Connection] = deque()
        self.writer = _Writer()

    def close(self) -> None:
        super().close()
        while self.connections:
            self.connections.pop().close()


class Postgres(Database):
    """Holds up to `connections` connections, and one more so that leases never wait behind other work."""

    def __init__(self, url: str, *, lease: float, connections: int, may_upgrade: bool) -> None:
        self._params = _parse(url)
        given = self._params.get
        self.name = f"postgresql://{given('host', '')}:{given('port', 5432)}/{given('dbname', '')}"
        # The server ends the transaction of a frozen process, which frees its locks. A wait for a lock must end
        # sooner than that, or the same process's next transaction would get the lock and hold it as long again.
        idle_seconds = min(max(lease / 2, 2), 3600)
        self._bounds = (
            f"SET LOCAL idle_in_transaction_session_timeout = {round(idle_seconds * 1000)}; "
            f"SET LOCAL lock_timeout = {LOCK_WAIT_MS}"
        )
        self._lane = PerProcess(lambda: _Lane(connections))
        self._lease_lane = PerProcess(lambda: _Lane(1))
        self._closed_at: float | None = None
        self._schema = ""
        self._is_open = self._is_down = False
        try:
            self._open(may_upgrade)
        except BaseException:
            self.close()
            raise

    def submit(self, work: Callable[[Tx], T], point: str) -> Pending[T]:
        if self._closed_at is not None:
            raise StorageError(f"Database {self.name} is closed. Use a new Runner.")
        lane = (self._lease_lane if point == "lease" else self._lane).get()
        return lane.put(partial(self._write, lane, work), is_read=False)

    async def read(self, work: Callable[[Tx], T]) -> T:
        if self._closed_at is not None:
            return await asyncio.to_thread(self.read_now, work)
        return await self._lane.get().put(partial(self.read_now, work), is_read=True)

    def read_now(self, work: Callable[[Tx], T]) -> T:
        def transact(connection: Connection) -> T:
            tx = self._begin(connection, f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT {_NOW}")
            assert tx is not None
            result = work(tx)
            connection.commit()
            return result

        return self._with_retries(self._lane.get(), transact)

    async def scrub(self) -> None:
        """Free the space of deleted rows. The server's write-ahead log and backups are its operator's."""

        def vacuum(connection: Connection) -> None:
            tables = sql.SQL(", ").join(map(sql.Identifier, postgres_schema.tables(self._tx(connection, 0))))
            connection.execute(sql.SQL("VACUUM (SKIP_LOCKED) {}").format(tables))

        await asyncio.to_thread(self._with_retries, self._lane.get(), vacuum)

    def close(self) -> None:
        if self._closed_at is not None:
            return
        self._closed_at = time.monotonic()
        self._lane.get().close()
        self._lease_lane.get().close()

    def _open(self, may_upgrade: bool) -> None:
        def prepare(connection: Connection) -> tuple[str, str]:
            tx = self._begin(connection, f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT {_NOW}")
            assert tx is not None
            self._schema = postgres_schema.check_server(tx, self.name, self._params.get("options", ""))
            tx = self._tx(connection, tx.now - TEST_CLOCK.ahead)
            if postgres_schema.is_stale(tx, self.name, may_upgrade):
                postgres_schema.upgrade(tx, connection, self.name)
            postgres_schema.drop_old_receipts(tx)
            identity = postgres_schema.identity(tx)
            connection.commit()
            return identity

        self._seed, self.identity = self._with_retries(self._lane.get(), prepare)
        self._is_open = True
        # Not under the temporary folder, whose cleaners would make a live owner look dead.
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self.folder = Path(state, "waypost", digest(socket.gethostname(), self.identity, size=8))
        try:
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise StorageError(
                f"Cannot make {self.folder}: {error.strerror}. Set XDG_STATE_HOME to a writable folder."
            ) from None
        # Taken now, while the server has one to give.
        self._lease_lane.get().connections.append(self._lane.get().connections.pop())

    def _write(self, lane: _Lane, work: Callable[[Tx], T]) -> T:
        writer = lane.writer
        writer.number += 1
        # This waits for an earlier try that is still ending, and gives no row if that one committed.
        begin = (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; {self._bounds}; "
            f"INSERT INTO waypost_receipts AS r VALUES ('{writer.id}', {writer.number}, {_NOW}) "
            "ON CONFLICT (writer) DO UPDATE SET number = excluded.number, at = excluded.at "
            "WHERE r.number < excluded.number RETURNING at"
        )
        results: list[T] = []

        def transact(connection: Connection) -> T:
            if tx := self._begin(connection, begin):
                results[:] = [work(tx)]
                if connection.info.transaction_status == psycopg.pq.TransactionStatus.INERROR:
                    raise psycopg.InternalError("a failed statement was ignored, so nothing was committed")
            connection.commit()
            return results[0]

        return self._with_retries(lane, transact)

    def _begin(self, connection: Connection, statements: str) -> PostgresTx | None:
        """One round trip, whose last statement gives the time."""
        row = connection.execute(statements, prepare=False).set_result(-1).fetchone()
        return None if row is None else self._tx(connection, *row.values())

    def _tx(self, connection: Connection, now: float) -> PostgresTx:
        return PostgresTx(psycopg.RawCursor(connection), now, self._schema)

    def _with_retries(self, lane: _Lane, transact: Callable[[Connection], T]) -> T:
        """Try until it works, or fails for a reason that waiting will not mend."""
        began, pause = time.monotonic(), 0.01
        while True:
            try:
                with self._connection(lane.connections) as connection:
                    result = transact(connection)
            except psycopg.Error as error:
                deadline = began + RETRY_SECONDS
                if self._closed_at is not None:
                    deadline = min(deadline, self._closed_at + CLOSING_SECONDS)
                if not self._is_temporary(error, pause) or time.monotonic() > deadline:
                    raise self._explained(error) from None
                if error.sqlstate not in _CONTENDED and pause > 0.2 and not self._is_down:
                    self._is_down = True
                    logger.warning("Waiting for database %s: %s", self.name, self._cause(error))
                time.sleep(random.uniform(pause / 2, pause))
                pause = min(pause * 2, 0.5)
            else:
                if self._is_down:
                    self._is_down, self.recovered_at = False, time.monotonic()
                    logger.info("Database %s answers again.", self.name)
                return result

    def _is_temporary(self, error: psycopg.Error, pause: float) -> bool:
        code = error.sqlstate
        if code in _CONTENDED:
            return True
        if not self._is_open:  # A wrong address or password is reported at once.
            return bool(_NOT_YET.search(str(error)))
        if code is None:
            return isinstance(error, psycopg.OperationalError)
        # 0A000 is also any feature that the server lacks, so it gets only the quick tries.
        return code.startswith(("08", "57P", "25P03", "25006", "53300")) or (code == "0A000" and pause < 0.5)

    def _connect(self) -> Connection:
        """A pooler may give each transaction another session, so nothing is kept in one but prepared statements.

        Those are used only on a direct connection. A pooler shows itself by greeting with a pid that it made up.
        """
        connection = psycopg.connect(autocommit=True, row_factory=dict_row, context=ADAPTERS, **self._params)
        session = connection.execute("SELECT pg_backend_pid() AS pid").fetchall()[0]
        if session["pid"] != connection.info.backend_pid:
            connection.prepare_threshold = None
        return connection

    @contextmanager
    def _connection(self, pool: deque[Connection]) -> Iterator[Connection]:
        try:
            connection = pool.pop()
        except IndexError:
            connection = self._connect()
        try:
            yield connection
        except BaseException as error:
            with suppress(psycopg.Error):
                connection.rollback()
            if getattr(error, "sqlstate", None) in _OUTDATED:
                connection.close()
            raise
        finally:
            is_idle = connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
            if is_idle and self._closed_at is None:
                pool.append(connection)
            else:
                connection.close()

    def _cause(self, error: psycopg.Error) -> str:
        """The error's first line, without the password. The other lines may quote a row."""
        cause = " ".join((error.diag.message_primary or str(error)).partition("\n")[0].split()).rstrip(".")
        password = self._params.get("password")
        return re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", "***", cause) if password else cause

    def _explained(self, error: psycopg.Error) -> StorageError:
        is_unreachable = isinstance(error, psycopg.OperationalError)
        code = _OPTIONS_REFUSED if _OPTIONS_REFUSED in str(error) else error.sqlstate
        advice = _ADVICE.get(code or "") or (
            "Check that the server is up, and the host, role, password and database name in WAYPOST_DB."
            if is_unreachable
            else "What was committed before is intact."
        )
        return StorageError(f"Cannot use database {self.name}: {self._cause(error)}. {advice}")


def _parse(url: str) -> dict[str, Any]:
    """The URL's parameters. libpq's own error is not shown, because it quotes the password."""
    params: dict[str, Any] | None = None
    with suppress(psycopg.Error, ValueError):
        params = conninfo_to_dict(url)
    if (
        params is None
        or "@" in params.get("host", "") + params.get("dbname", "")
        or not re.fullmatch(r"[\d,]*", params.get("port", ""))
    ):
        raise InvalidInput(
            "The database's URL cannot be read. Write postgresql://user:password@host:5432/name, and "
            "percent-encode any of @ / % ? in the password."
        )
    return _DEFAULTS | params | {"client_encoding": "UTF8"}
