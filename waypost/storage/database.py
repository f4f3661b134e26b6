"""The one interface to SQL, which SQLite and PostgreSQL both serve.

A query is written once, as text with `:name` parameters, and runs on the driver itself. Two forms are
translated for each back end: `IN :names` takes a list, and `FOR UPDATE` locks the rows it reads.
"""

import asyncio
import math
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

from filelock import FileLock

from waypost.errors import InvalidInput
from waypost.plain import digest
from waypost.storage import crashpoints
from waypost.storage.lanes import Pending

T = TypeVar("T")

_SERVER_ADDRESS = re.compile(r"(^|[\s;])(host|dbname|password)\s*=|:[^/\\]*@", re.IGNORECASE)


@dataclass
class _Skew:
    ahead: float = 0.0


TEST_CLOCK = _Skew()
"""The seconds that `waypost.testing.Clock` adds to every database's time."""


class Row(Protocol):
    """A result row, read by column name."""

    def __getitem__(self, column: str, /) -> Any: ...


class Tx(Protocol):
    """One transaction."""

    now: float
    """The database's clock when the transaction began, in seconds since the epoch."""

    def run(self, sql: str, /, **params: Any) -> int:
        """Run a statement, and return how many rows it changed."""

    def many(self, sql: str, rows: Iterable[Mapping[str, Any]], /) -> None: ...

    def one(self, sql: str, /, **params: Any) -> Row | None: ...

    def all(self, sql: str, /, **params: Any) -> list[Row]: ...

    def lock(self, name: str, /) -> None:
        """Keep out other writers that lock the same name, until this transaction ends."""

    def next_mark(self, stored: str, /) -> tuple[str, bool]:
        """For `rewinds`: the mark to store next, and whether the `stored` one shows that the database was restored."""


@cache
def assignments(*columns: str) -> str:
    """What follows `SET`, to give each column the parameter of its name."""
    return ", ".join(f"{name} = :{name}" for name in columns)


@cache
def insert_into(table: str, *columns: str) -> str:
    """An INSERT that gives each column the parameter of its name."""
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join(f':{name}' for name in columns)})"


class Database(ABC):
    """Runs functions of a transaction, off the event loop.

    A function may be run again after a temporary fault, so it changes nothing outside its transaction.
    If it raises, nothing that it did is kept.
    """

    name: str
    """What to call it in a message. It holds no password."""

    folder: Path
    """Where this host keeps the files that go with the database, such as owners' locks."""

    recovered_at = -math.inf
    """When it last answered again after an outage, by `time.monotonic`."""

    @cached_property
    def identity(self) -> str:
        """A name that all processes of this database agree on, and that no other database has."""
        return digest(self._seed, str(self.folder), size=8)

    @cached_property
    def secret(self) -> str:
        """A key that all processes of this database agree on. Unlike `identity`, it is never shown."""
        return digest(self._seed, "secret", size=16)

    @cached_property
    def _seed(self) -> str:
        mark = self.folder / "identity"
        with FileLock(self.folder / "identity.lock"):
            if not mark.exists() or not mark.read_text():
                mark.write_text(secrets.token_hex(16))
            return mark.read_text()

    @abstractmethod
    def submit(self, work: Callable[[Tx], T], point: str) -> Pending[T]:
        """Begin a write. It goes on even if nobody awaits it."""

    @abstractmethod
    async def read(self, work: Callable[[Tx], T]) -> T:
        """Read from one snapshot."""

    @abstractmethod
    def read_now(self, work: Callable[[Tx], T]) -> T:
        """Read on the calling thread. This works after `close` too."""

    @abstractmethod
    async def scrub(self) -> None:
        """Remove what deleted rows left behind in the database's files."""

    @abstractmethod
    def close(self) -> None:
        """Finish the writes under way, then let go of the connections."""

    async def write(self, work: Callable[[Tx], T], point: str = "write", *, is_firm: bool = False) -> T:
        """Commit `work` durably. `point` names the commit for crash tests.

        With `is_firm`, the caller always learns how the commit ended: a cancellation is delivered only afterwards.
        """
        crashpoints.reach("before", point)
        committed = self.submit(work, point)
        committed.is_firm = is_firm
        try:
            await committed
        except asyncio.CancelledError as cause:
            if not is_firm or (me := asyncio.current_task()) is None:
                raise
            me.uncancel()
            me.cancel(*cause.args[:1])
        result = committed.result()
        crashpoints.reach("after", point)
        return result


def open_database(address: str, *, lease: float = 15.0, connections: int = 8, may_upgrade: bool = True) -> Database:
    """Open a file path or a `postgresql://` URL, and bring its schema up to date. This blocks."""
    scheme, is_url, rest = address.strip().partition("://")
    if is_url and scheme.lower().partition("+")[0] in ("postgresql", "postgres"):
        try:
            from waypost.storage.postgres import Postgres
        except ImportError:
            raise InvalidInput(
                "A postgresql:// database needs its driver. Run: pip install 'waypost[postgres]'"
            ) from None
        return Postgres(f"postgresql://{rest}", lease=lease, connections=connections, may_upgrade=may_upgrade)
    if is_url or address in ("", ":memory:"):
        raise InvalidInput(f"Cannot keep runs in {scheme + is_url!r}. Give a file path or a postgresql:// URL.")
    from waypost.storage.sqlite import SQLite

    return SQLite(database_file(address), may_upgrade=may_upgrade)


def database_file(address: str) -> Path:
    """Taken for a file, a server's address would give each host a database of its own, named with the password."""
    if _SERVER_ADDRESS.search(address):
        raise InvalidInput(
            "The database's address looks like a server's, but is no URL. "
            "Write postgresql://user:password@host:5432/name."
        )
    return Path(address).expanduser().absolute()
