"""The schema's versions. Alembic loads only when there is something to migrate.

A migration is `versions/NNNN_name.py`, and its revision is `NNNN`. A released one never changes.
"""

import threading
from pathlib import Path
from typing import TYPE_CHECKING

from waypost.errors import Incompatible, InvalidInput, StorageError
from waypost.storage.database import Tx

if TYPE_CHECKING:
    from sqlalchemy import Connection

VERSION_TABLE = "waypost_version"
_HERE = Path(__file__).parent
REVISIONS = sorted(path.name[:4] for path in _HERE.glob("versions/[0-9]*.py"))
_alembic_is_global = threading.Lock()


class Outdated(StorageError):
    """The database is from an earlier release, and was opened by something that must leave it so."""


def is_stale(tx: Tx, tables: set[str], name: str, may_upgrade: bool) -> bool:
    """Whether the database needs `upgrade`. One that this release must not touch is refused."""
    if VERSION_TABLE not in tables:
        if taken := sorted(tables & {"runs", "requests", "calls", "events", "checkpoints"}):
            raise InvalidInput(
                f"Database {name} belongs to another program: it has a table named {taken[0]}. "
                "Set WAYPOST_DB to a database of Waypost's own."
            )
        return True
    row = tx.one(f"SELECT version_num FROM {VERSION_TABLE}")
    if row is not None and row["version_num"] not in REVISIONS:
        raise Incompatible(
            f"Database {name} is from a newer Waypost (format {row['version_num']}; this one reads up to "
            f"{REVISIONS[-1]}). Upgrade Waypost. The database was not changed."
        )
    if row is not None and row["version_num"] != REVISIONS[-1] and not may_upgrade:
        raise Outdated(
            f"Database {name} is from an earlier Waypost, and was not changed. Back it up and stop that release's "
            "processes: any other command upgrades it, after which they cannot use it."
        )
    return row is None or row["version_num"] != REVISIONS[-1]


def upgrade(connection: "Connection") -> None:
    """Apply the missing migrations inside the caller's transaction, which must keep other processes out."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_HERE).replace("%", "%%"))
    with _alembic_is_global:
        command.upgrade(config, "head")
