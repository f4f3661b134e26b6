"""The server's tokens, sessions, threads and record of reads, and the indexes behind its listings."""

from typing import Any

from alembic import op
from sqlalchemy import Column, Double, Integer, PrimaryKeyConstraint, Text, text

revision = "0003"
down_revision = "0002"


def _need(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names.split()]


def _index(name: str, table: str, columns: str, where: str | None = None, unique: bool = False) -> None:
    clause = text(where) if where else None
    op.create_index(name, table, columns.split(), unique=unique, sqlite_where=clause, postgresql_where=clause)


def upgrade() -> None:
    op.create_table(
        "tokens",
        # `roles` and `context` are JSON, and go to the runs that the token starts.
        *_need(Text, "id digest name role roles context"),
        *_need(Double, "created_at"),
        Column("expires_at", Double),
        PrimaryKeyConstraint("id"),
    )
    _index("tokens_by_digest", "tokens", "digest", unique=True)

    op.create_table(
        "sessions",
        *_need(Text, "digest token_id"),
        *_need(Double, "expires_at"),
        PrimaryKeyConstraint("digest"),
    )

    # Only the threads that a LangGraph client made before their first run.
    op.create_table(
        "threads",
        *_need(Text, "thread_id user_id thread metadata"),
        *_need(Double, "created_at"),
        PrimaryKeyConstraint("thread_id"),
    )
    _index("threads_by_user", "threads", "user_id created_at")

    op.create_table(
        "reads",
        # `run_id` is "" for what belongs to no run. Repeats within one `period` are one row.
        *_need(Text, "run_id user_id reader what"),
        *_need(Integer, "period"),
        *_need(Double, "at"),
        PrimaryKeyConstraint("run_id", "user_id", "reader", "what", "period"),
    )
    _index("reads_by_user", "reads", "user_id at")
    _index("reads_by_time", "reads", "at")

    _index("runs_by_workflow", "runs", "workflow created_at")
    _index("runs_by_user_status", "runs", "user_id status created_at")
    _index("requests_open_by_user", "requests", "user_id created_at", "state = 'open'")
    _index("requests_expiring", "requests", "expires_at", "state = 'open' AND expires_at IS NOT NULL")
    _index("spending_by_day", "spending", "day")
