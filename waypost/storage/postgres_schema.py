"""Preparing a PostgreSQL database: Waypost's tables, and two that only this back end needs."""

import secrets
from typing import Any

import psycopg
from psycopg.rows import tuple_row

from waypost.errors import InvalidInput
from waypost.plain import digest
from waypost.storage import migrations
from waypost.storage.database import Tx

OLDEST_SERVER = 13
RECEIPT_SECONDS = 86400
SCHEMA_BY_ROLE = "Remove `options` from the URL. Behind a pooler, choose a schema with ALTER ROLE ... SET search_path."


def check_server(tx: Tx, name: str, options: str) -> str:
    """Refuse a server that cannot hold runs, or that lost the URL's `options`. Returns the tables' schema."""
    row = tx.one(
        "SELECT current_schema() AS schema, current_setting('server_encoding') AS encoding, "
        "current_setting('search_path') AS search_path, "
        "CAST(current_setting('server_version_num') AS integer) / 10000 AS version"
    )
    assert row is not None
    if row["version"] < OLDEST_SERVER:
        raise InvalidInput(f"Database {name} is PostgreSQL {row['version']}. Use {OLDEST_SERVER} or later.")
    if row["encoding"] not in ("UTF8", "SQL_ASCII"):
        raise InvalidInput(
            f"Database {name} is encoded as {row['encoding']}, which cannot hold all text. "
            "Use one made with `createdb --encoding UTF8 --template template0`."
        )
    if "search_path" in options and row["search_path"] not in options.replace("\\", ""):
        raise InvalidInput(f"Database {name} ignores the search_path in its URL. {SCHEMA_BY_ROLE}")
    if row["schema"] is None:
        raise InvalidInput(
            f"Database {name} has no schema on its search_path that this role may use. Create or grant one."
        )
    return str(row["schema"])


def tables(tx: Tx) -> set[str]:
    return {row["tablename"] for row in tx.all("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")}


def is_stale(tx: Tx, name: str, may_upgrade: bool = True) -> bool:
    found = tables(tx)
    return migrations.is_stale(tx, found, name, may_upgrade) or "waypost_identity" not in found


def upgrade(tx: Tx, connection: "psycopg.Connection[Any]", name: str) -> None:
    """Bring the schema up to date in this transaction. Of several processes, the first does the work."""
    tx.lock("schema")
    if not is_stale(tx, name):
        return
    _migrate(connection)
    if "waypost_identity" not in tables(tx):
        tx.run("CREATE TABLE waypost_identity (id text PRIMARY KEY)")
        tx.run("INSERT INTO waypost_identity VALUES (:id)", id=secrets.token_hex(16))
        tx.run(
            "CREATE TABLE waypost_receipts (writer text PRIMARY KEY, number bigint NOT NULL, "
            "at double precision NOT NULL) WITH (fillfactor = 20)"
        )


def identity(tx: Tx) -> tuple[str, str]:
    """The database's random seed, and its identity: the same by every address, but not for a renamed copy."""
    row = tx.one("SELECT id, current_database() AS name, current_schema() AS schema FROM waypost_identity")
    assert row is not None
    return row["id"], digest(row["id"], row["name"], row["schema"], size=8)


def drop_old_receipts(tx: Tx) -> None:
    tx.run(
        "DELETE FROM waypost_receipts WHERE writer IN "
        "(SELECT writer FROM waypost_receipts WHERE at < :cutoff FOR UPDATE SKIP LOCKED)",
        cutoff=tx.now - RECEIPT_SECONDS,
    )


def _migrate(connection: "psycopg.Connection[Any]") -> None:
    import sqlalchemy
    from sqlalchemy.dialects.postgresql.base import PGTypeCompiler

    class BytewiseText(PGTypeCompiler):
        """Text sorts as it does in SQLite and Python, whatever the database's collation."""

        def visit_text(self, type_: Any, **options: Any) -> str:
            return 'TEXT COLLATE "C"'

    class Lent:
        """The connection, for a borrower that may not end its transaction."""

        def __getattr__(self, name: str) -> Any:
            return getattr(connection, name)

        def cursor(self) -> Any:
            return connection.cursor(row_factory=tuple_row)

        def commit(self) -> None: ...

        rollback = close = commit

    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=Lent, poolclass=sqlalchemy.NullPool, use_native_hstore=False
    )
    engine.dialect.type_compiler_instance = BytewiseText(engine.dialect)
    try:
        with engine.begin() as borrowed:
            migrations.upgrade(borrowed)
    except sqlalchemy.exc.DBAPIError as error:
        raise error.orig or error from None
