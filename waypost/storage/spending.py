"""What each user has spent on models, by day in UTC."""

from waypost.records import moment
from waypost.storage.database import Tx


def _today(tx: Tx) -> str:
    return moment(tx.now).date().isoformat()


def add(tx: Tx, user: str, cost: float) -> float:
    """Add to today's spending, and return its total."""
    tx.run(
        "INSERT INTO spending (user_id, day, cost) VALUES (:user, :day, :cost) "
        "ON CONFLICT (user_id, day) DO UPDATE SET cost = spending.cost + excluded.cost",
        user=user,
        day=_today(tx),
        cost=cost,
    )
    return today(tx, user)


def today(tx: Tx, user: str) -> float:
    row = tx.one("SELECT cost FROM spending WHERE user_id = :user AND day = :day", user=user, day=_today(tx))
    return float(row["cost"]) if row else 0.0


def by_day(tx: Tx, user: str | None) -> dict[str, float]:
    """One user's spending, or with None everyone's."""
    where = "" if user is None else "WHERE user_id = :user"
    rows = tx.all(f"SELECT day, SUM(cost) AS cost FROM spending {where} GROUP BY day ORDER BY day", user=user)
    return {row["day"]: row["cost"] for row in rows}
