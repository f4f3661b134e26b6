"""Long-term memory. Both tables are stored in key order, so a user's rows lie together."""

from alembic import op
from sqlalchemy import Column, Double, Integer, PrimaryKeyConstraint, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "memories",
        # `digest` is the same for two statements of one thing. `about` is JSON: thread, topic and entities.
        *(Column(name, Text, nullable=False) for name in ("user_id", "id", "kind", "text", "source", "digest")),
        Column("about", Text, nullable=False),
        # `namespace` and `value` are JSON, for what LangGraph's store puts.
        *(Column(name, Text) for name in ("key", "namespace", "value", "replaced_by", "conflicts_with")),
        *(Column(name, Integer, nullable=False) for name in ("seq", "pinned")),
        *(Column(name, Double, nullable=False) for name in ("created_at", "updated_at", "used_at")),
        PrimaryKeyConstraint("user_id", "id"),
        sqlite_with_rowid=False,
    )

    # These rows outlive an erasure, so `owner` is a digest of the user's id.
    op.create_table(
        "memory_marks",
        *(Column(name, Text, nullable=False) for name in ("owner", "name")),
        Column("value", Double, nullable=False),
        PrimaryKeyConstraint("owner", "name"),
        sqlite_with_rowid=False,
    )
