"""Limits how many runs of one user the workers drive at once. They are counted in SQL, so a crash cannot skew it.

A run counts while its `lease_until` is recent. A worker also sets that on a queued run that it is about to claim.
"""

from waypost.storage.database import Row, Tx
from waypost.storage.runs import APP

KEPT_SECONDS = 5.0
"""How long a run counts after its lease ends, so that a dead worker's run goes on before the user's next begins."""

_HOLDS = "status IN ('queued', 'running') AND lease_until > :recent"


def reserve(tx: Tx, run_id: str, cap: int) -> bool:
    """Count a run against its user's quota. False if the user has `cap` others already."""
    run = tx.one("SELECT user_id, status FROM runs WHERE id = :id", id=run_id)
    if run is None or not run["user_id"] or run["status"] != "queued":
        return run is not None
    tx.lock(f"share:{run['user_id']}")
    others = tx.all(
        f"SELECT id FROM runs WHERE user_id = :user AND id <> :id AND {_HOLDS} LIMIT :cap",
        user=run["user_id"],
        id=run_id,
        recent=tx.now - KEPT_SECONDS,
        cap=cap,
    )
    if len(others) < cap:
        sql = "UPDATE runs SET lease_until = :now WHERE id = :id AND status = 'queued'"
        tx.run(sql, id=run_id, now=tx.now)
    return len(others) < cap


def within(tx: Tx, cap: int, workflows: list[str], limit: int, like: str | None = None) -> list[Row]:
    """The oldest queued runs that fit in their users' quotas. With `like`, only those of that run's user."""
    whose = "AND user_id = (SELECT user_id FROM runs WHERE id = :like AND user_id <> '')" if like else ""
    return tx.all(
        "SELECT id, workflow, app, line.user_id, status, events FROM "
        "(SELECT id, workflow, app, user_id, status, events, created_at, "
        "ROW_NUMBER() OVER (PARTITION BY user_id ORDER BY created_at) AS place FROM runs "
        f"WHERE status = 'queued' AND is_held = 0 AND {APP} IN :names AND COALESCE(lease_until, 0) <= :recent {whose}) "
        f"AS line LEFT JOIN (SELECT user_id, COUNT(*) AS held FROM runs WHERE {_HOLDS} {whose} "
        "GROUP BY user_id) AS busy ON busy.user_id = line.user_id "
        "WHERE line.user_id = '' OR place + COALESCE(held, 0) <= :cap ORDER BY created_at LIMIT :limit",
        names=workflows,
        recent=tx.now - KEPT_SECONDS,
        like=like,
        cap=cap,
        limit=limit,
    )
