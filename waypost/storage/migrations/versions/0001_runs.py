"""Runs, requests, the ledger, events and checkpoints.

Times are seconds since the epoch on the database's clock. `user_id` is "" for a run with no user.
"""

from typing import Any

from alembic import op
from sqlalchemy import Column, Double, Integer, LargeBinary, PrimaryKeyConstraint, Text, text

revision = "0001"
down_revision = None


def _need(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names.split()]


def _maybe(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names.split()]


def _zero(names: str) -> list[Column[Any]]:
    return [Column(name, Integer, nullable=False, server_default="0") for name in names.split()]


def _index(name: str, table: str, columns: str, where: str | None = None, unique: bool = False) -> None:
    clause = text(where) if where else None
    op.create_index(name, table, columns.split(), unique=unique, sqlite_where=clause, postgresql_where=clause)


def upgrade() -> None:
    op.create_table(
        "runs",
        # `thread` is the user's name for it, as JSON; `thread_id` is a digest of user and name.
        *_need(Text, "id workflow user_id thread thread_id status title roles context usage"),
        *_maybe(Text, "start_key start_digest phase plan error allowance version parent fork owner"),
        # `position` is the run's place on its thread; `fence` grows with each new owner.
        *_zero("position fence pause events"),
        *_need(Double, "created_at updated_at"),
        *_maybe(Double, "lease_until"),
        PrimaryKeyConstraint("id"),
    )
    _index("runs_by_thread", "runs", "thread_id position", unique=True)
    _index("runs_by_key", "runs", "start_key", "start_key IS NOT NULL", unique=True)
    _index("runs_by_time", "runs", "created_at")
    _index("runs_by_status", "runs", "status created_at")
    _index("runs_by_user", "runs", "user_id created_at")
    _index("runs_by_owner", "runs", "owner", "owner IS NOT NULL")

    # Apart from `runs`, whose row is written again at every commit.
    op.create_table(
        "run_values",
        *_need(Text, "run_id name"),
        *_zero("seq"),
        *_need(LargeBinary, "data"),
        PrimaryKeyConstraint("run_id", "name"),
    )

    op.create_table(
        "requests",
        *_need(Text, "id run_id key kind about workflow user_id reason state"),
        *_maybe(Text, "worker tool args schema value decided_by"),
        # A `spent` decision has been acted on; asking again makes a new request.
        *_zero("attempt spent seq"),
        *_need(Double, "created_at"),
        *_maybe(Double, "expires_at decided_at"),
        PrimaryKeyConstraint("id"),
    )
    _index("requests_by_key", "requests", "run_id key")
    _index("requests_open", "requests", "created_at", "state = 'open'")

    op.create_table(
        "calls",
        # `proposed` names the call as it was first made; `digest` names what it does, after any edit.
        *_need(Text, "run_id key thread_id kind tool effect args proposed digest state"),
        *_maybe(Text, "worker signature result note owner history"),
        # `ended` is proof that the latest attempt is no longer running.
        *_zero("attempt tries ended seq"),
        *_need(Double, "started_at"),
        *_maybe(Double, "seconds"),
        PrimaryKeyConstraint("run_id", "key"),
    )
    _index("calls_by_digest", "calls", "thread_id digest")

    op.create_table(
        "replies",
        *_need(Text, "run_id key purpose model setup prompt digest message usage"),
        *_maybe(Text, "worker parsed"),
        *_zero("seq"),
        *_need(Double, "started_at seconds"),
        PrimaryKeyConstraint("run_id", "key"),
    )

    op.create_table(
        "events",
        *_need(Text, "run_id type data"),
        *_maybe(Text, "worker message"),
        *_zero("seq"),
        *_need(Double, "at"),
        PrimaryKeyConstraint("run_id", "seq"),
        sqlite_with_rowid=False,
    )

    op.create_table(
        "blobs",
        *_need(Text, "thread_id ref"),
        *_need(LargeBinary, "data"),
        PrimaryKeyConstraint("thread_id", "ref"),
    )

    op.create_table(
        "checkpoints",
        *_need(Text, "thread_id ns id"),
        *_maybe(Text, "parent_id run_id"),
        *_zero("step"),
        *_need(LargeBinary, "data"),
        PrimaryKeyConstraint("thread_id", "ns", "id"),
    )

    op.create_table(
        "checkpoint_writes",
        *_need(Text, "thread_id ns checkpoint_id task_id task_path channel"),
        *_maybe(Text, "run_id"),
        *_zero("idx"),
        *_need(LargeBinary, "data"),
        PrimaryKeyConstraint("thread_id", "ns", "checkpoint_id", "task_id", "idx"),
    )

    op.create_table(
        "spending",
        *_need(Text, "user_id day"),
        *_need(Double, "cost"),
        PrimaryKeyConstraint("user_id", "day"),
        sqlite_with_rowid=False,
    )

    # Work that is owed after a run stops, such as learning from it or calling a webhook.
    op.create_table(
        "chores",
        *_need(Text, "run_id kind"),
        *_maybe(Text, "owner"),
        *_zero("seq attempts"),
        *_need(Double, "due_at"),
        PrimaryKeyConstraint("run_id", "kind", "seq"),
        sqlite_with_rowid=False,
    )
