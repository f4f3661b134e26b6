"""The one interface to SQL, which SQLite and PostgreSQL both serve.

A query is written once, as text with `:name` parameters, and runs on the driver itself. Two forms are
translated for each back end: `IN :names` takes a list, and `FOR UPDATE` locks the rows it reads.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

from waypost.errors import InvalidInput
from waypost.storage import crashpoints

T = TypeVar("T")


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


class Database(ABC):
    """Runs functions of a transaction, off the event loop.

    A function may be run again after a passing fault, so it changes nothing outside its transaction.
    If it raises, nothing that it did is kept.
    """

    name: str
    """What to call it in a message. It holds no password."""

    folder: Path
    """Where this host keeps the files that go with the database, such as owners' locks."""

    @abstractmethod
    def submit(self, work: Callable[[Tx], T]) -> "asyncio.Future[T]":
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

    async def write(self, work: Callable[[Tx], T], point: str = "write") -> T:
        """Commit `work` durably. `point` names the commit for crash tests."""
        crashpoints.reach("before", point)
        result = await self.submit(work)
        crashpoints.reach("after", point)
        return result


def open_database(address: str) -> Database:
    """Open a file path or a `postgresql://` URL, and bring its schema up to date. This blocks."""
    scheme, is_url, _ = address.partition("://")
    if is_url or address in ("", ":memory:"):
        raise InvalidInput(
            f"Cannot keep runs in {scheme + is_url!r}. Give a file path or a postgresql:// URL as the database."
        )
    from waypost.storage.sqlite import SQLite

    return SQLite(Path(address).expanduser().absolute())
