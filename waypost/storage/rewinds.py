"""Noticing that the database went back in time, by a restore or a failover, and so may have lost writes.

The one row of `rewinds` holds a mark. SQLite compares it with a counter in a file beside the database, and PostgreSQL
with the server's timeline. After a restore, the two no longer agree.
"""

import logging

from waypost.records import ENDED
from waypost.storage.database import Row, Tx

logger = logging.getLogger("waypost")


def last_noticed(tx: Tx) -> float:
    """When the database was last found to have gone back, which may be now. Call this before a run or a write."""
    row = tx.all("SELECT mark, noticed_at FROM rewinds")[0]
    mark, has_gone_back = tx.next_mark(row["mark"])
    if mark != row["mark"] and not tx.run(
        "UPDATE rewinds SET mark = :new WHERE mark = :old", new=mark, old=row["mark"]
    ):
        return last_noticed(tx)  # Another process noticed first.
    if has_gone_back and (unfinished := declare(tx)):
        logger.warning(
            "The database went back in time, so the next writes of its %d unfinished runs are in doubt. "
            "If it lost nothing, run `waypost restored --nothing-lost`.",
            unfinished,
        )
    return tx.now if has_gone_back else float(row["noticed_at"])


def declare(tx: Tx, *, has_lost: bool = True) -> int:
    """Put in doubt the next writes of every run so far, or take that back. Counts the unfinished runs."""
    mark, _ = tx.next_mark(tx.all("SELECT mark FROM rewinds")[0]["mark"])
    tx.run("UPDATE rewinds SET mark = :mark, noticed_at = :at", mark=mark, at=tx.now if has_lost else 0.0)
    return int(tx.all("SELECT COUNT(*) AS n FROM runs WHERE NOT (status IN :ended)", ended=ENDED)[0]["n"])


def dates_from(run: Row) -> float:
    """Since when a run may have been making writes. That is before its row, for an item, a fork or a late tick."""
    return float(run["dates_from"] or run["created_at"])
