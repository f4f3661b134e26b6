"""Usage against limits. A person who lets a stuck run go on grants a fresh allowance."""

from waypost.attempts.halts import Failed
from waypost.attempts.services import Services
from waypost.plain import dumps, loads
from waypost.records import Limits, Usage
from waypost.storage.journal import Journal


def limit_met(limits: Limits, used: Usage, turns_under_way: int = 0) -> str | None:
    """The limit that allows no further turn, in words."""
    if used.turns + turns_under_way >= limits.turns:
        return f"{limits.turns:,} turns"
    if used.seconds >= limits.seconds:
        return f"{limits.seconds:g} seconds"
    if used.tokens >= limits.tokens:
        return f"{limits.tokens:,} tokens"
    if limits.cost is not None and used.cost >= limits.cost:
        return f"${limits.cost:g}"
    return None


class Meter:
    """The limits of the whole run, workers included."""

    def __init__(self, journal: Journal, services: Services, limits: Limits, allowance: str | None) -> None:
        self.limits = limits
        grants, start = loads(allowance or "[0, []]")
        self.grants: int = grants
        self.turns_under_way = 0
        self._start = Usage(*start)
        self._journal = journal
        self._money = services.settings.gateway
        self._record = services.record

    @property
    def used(self) -> Usage:
        return self._journal.usage - self._start

    @property
    def seconds_left(self) -> float:
        return self.limits.seconds - self.used.seconds

    def spent(self, *, turns: bool = True) -> str | None:
        """The limit that has been met, if any. `turns=False` is for a turn that is counted already."""
        if self._record:
            return self._record.limit_met(self.grants, self._journal.usage.turns) if turns else None
        return limit_met(self.limits, self.used, self.turns_under_way if turns else -self.limits.turns)

    def grant(self, seen: int) -> None:
        """Start a fresh allowance. Every worker that waited on the one request calls this; the first counts."""
        if seen == self.grants:
            self.grants, self._start = seen + 1, self._journal.usage
            allowance = dumps([self.grants, self._start.values()])
            self._journal.stage(lambda run: run.set(allowance=allowance))

    def over_budget(self) -> bool:
        return self._money.daily_budget is not None and self._journal.spent_today >= self._money.daily_budget

    def check_budget(self) -> None:
        """The daily budget is the operator's, so no approval lifts it."""
        if self.over_budget():
            raise Failed(
                f"This user has spent the daily budget of ${self._money.daily_budget:g}. "
                "Resume the run after midnight UTC, or raise gateway.daily_budget."
            )

    def charge(self, usage: Usage) -> None:
        self._journal.charge(usage)
        if not usage.cost:
            return
        for name, limit, now in (
            ("run", self.limits.cost, self.used.cost),
            ("day", self._money.daily_budget, self._journal.spent_today),
        ):
            if limit is not None and now - usage.cost < limit * self._money.warn_at <= now:
                self._journal.emit("budget_warning", budget=name, spent=now, limit=limit)
