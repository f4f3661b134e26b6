"""The shop's SQLite file. A change and its idempotency key commit together, or not at all."""

import json
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from waypost import InvalidInput, ToolError

Record = dict[str, Any]
Kind = Literal["users", "orders", "products"]

SAMPLE = Path(__file__).with_name("shop.json")
_KINDS: tuple[Kind, ...] = ("users", "orders", "products")
_FILLED_IN_LATER = (
    "cancel_reason", "exchange_items", "exchange_new_items", "exchange_payment_method_id",
    "exchange_price_difference", "return_items", "return_payment_method_id",
)  # fmt: skip
_SCHEMA = """
CREATE TABLE records (kind TEXT, id TEXT, body TEXT NOT NULL, PRIMARY KEY (kind, id));
CREATE TABLE changes (key TEXT PRIMARY KEY, tool TEXT NOT NULL, result TEXT NOT NULL);
CREATE TABLE handoffs (key TEXT PRIMARY KEY, summary TEXT NOT NULL);
"""


class Books:
    """The shop's records, within one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection

    def get(self, kind: Kind, id: str) -> Record:
        sql = "SELECT body FROM records WHERE kind = ? AND id = ?"
        if (row := self.connection.execute(sql, (kind, id)).fetchone()) is None:
            raise ToolError(f"There is no {kind[:-1]} {id!r}. Check the id.")
        record: Record = json.loads(row[0])
        return record

    def all(self, kind: Kind) -> list[Record]:
        rows = self.connection.execute("SELECT body FROM records WHERE kind = ? ORDER BY rowid", (kind,))
        return [json.loads(body) for (body,) in rows]

    def put(self, kind: Kind, record: Record) -> Record:
        sql = "UPDATE records SET body = ? WHERE kind = ? AND id = ?"
        self.connection.execute(sql, (json.dumps(record), kind, record[f"{kind[:-1]}_id"]))
        return record


class Shop:
    """The shop at `path`. If there is none, its first use fills it from the JSON file `seed`."""

    def __init__(self, path: str | Path, seed: str | Path = SAMPLE) -> None:
        self.path, self.seed = Path(path).absolute(), Path(seed).absolute()

    @contextmanager
    def books(self, *, write: bool = False) -> Iterator[Books]:
        if not self.path.exists():
            self._fill()
        with closing(sqlite3.connect(self.path, timeout=20)) as connection, connection:
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield Books(connection)

    def change(self, key: str, tool: str, work: Callable[[Books], Record]) -> Record:
        """All of `work` and the key, or nothing."""
        with self.books(write=True) as books:
            result = work(books)
            books.connection.execute("INSERT INTO changes VALUES (?, ?, ?)", (key, tool, json.dumps(result)))
        return result

    def result_of(self, key: str) -> Record | None:
        """What the change with this key returned. The write lock waits for one that is under way."""
        with self.books(write=True) as books:
            row = books.connection.execute("SELECT result FROM changes WHERE key = ?", (key,)).fetchone()
        return json.loads(row[0]) if row else None

    def contents(self) -> dict[tuple[str, str], str]:
        """Every record, for comparing two shops."""
        with self.books() as books:
            return {(kind, id): body for kind, id, body in books.connection.execute("SELECT * FROM records")}

    def copy(self, path: Path) -> "Shop":
        with self.books() as books:
            path.write_bytes(books.connection.serialize())
        return Shop(path, self.seed)

    def _fill(self) -> None:
        try:
            data = json.loads(self.seed.read_bytes())
            for order in data["orders"].values():
                order |= {name: order.get(name) for name in _FILLED_IN_LATER}
            rows = [(kind, id, json.dumps(record)) for kind in _KINDS for id, record in data[kind].items()]
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InvalidInput(
                f"{self.seed} cannot fill a shop ({error!r}). Give a JSON file shaped like {SAMPLE.name}."
            ) from None
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.path.parent) as folder:
            draft = Path(folder, "shop.db")
            with closing(sqlite3.connect(draft)) as connection, connection:
                connection.executescript(_SCHEMA)
                connection.executemany("INSERT INTO records VALUES (?, ?, ?)", rows)
            # A link appears whole, and never replaces a shop that another process made meanwhile.
            with suppress(FileExistsError):
                self.path.hardlink_to(draft)
