"""A shop in a SQLite file. It does nothing to stop a second refund: that is left to Waypost."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_SCHEMA = """
CREATE TABLE orders (id TEXT PRIMARY KEY, customer TEXT, item TEXT, total REAL);
CREATE TABLE refunds (id INTEGER PRIMARY KEY, order_id TEXT, amount REAL, reference TEXT);
INSERT INTO orders VALUES ('1041', 'bo', 'Bamboo steamer', 18.5), ('1042', 'ann', 'Clay teapot', 49.9);
"""


@dataclass(frozen=True)
class Shop:
    """`after_paying` is called once a refund is committed, before its caller hears of it."""

    path: Path
    after_paying: Callable[[], None] = lambda: None

    def create(self) -> None:
        with closing(sqlite3.connect(self.path)) as db:
            db.executescript(_SCHEMA)

    def order(self, order_id: str) -> dict[str, Any] | None:
        return next(iter(self._run("SELECT * FROM orders WHERE id = ?", order_id)), None)

    def pay(self, order_id: str, amount: float, reference: str) -> dict[str, Any]:
        self._run("INSERT INTO refunds (order_id, amount, reference) VALUES (?, ?, ?)", order_id, amount, reference)
        self.after_paying()
        return self.refunds()[-1]

    def refunds(self) -> list[dict[str, Any]]:
        return self._run("SELECT * FROM refunds ORDER BY id")

    def _run(self, sql: str, *params: object) -> list[dict[str, Any]]:
        with closing(sqlite3.connect(self.path)) as db, db:
            db.row_factory = sqlite3.Row
            return [dict(row) for row in db.execute(sql, params)]
