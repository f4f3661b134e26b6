"""Usage against limits. A person who lets a stuck run go on grants a fresh allowance."""

import threading
import time
from collections.abc import Mapping
from dataclasses import replace

from waypost import payloads
from waypost.engine.control_flow import Failed
from waypost.engine.services import Services
from waypost.plain import dumps, loads
from waypost.records import Limits, Usage
from waypost.storage.journal import Journal


class Meter:
    """Measures the whole run, workers included, against its limits. `key` begins the keys of its requests."""

    key = "limit"
    name = "The run"
    worker: str | None = None

    def __init__(self, journal: Journal, services: Services, limits: Limits, stored: str | bytes | None) -> None:
        self.limits = limits
        grants, guidance, start, *total = loads(stored or "[0, null, []]")
        self.grants: int = grants
        self.guidance: str | None = guidance
        """What a person said with the last grant, for every agent under this meter."""
        self._start, self._total = Usage(*start), Usage(*total)
        self.turns_under_way = 0
        self._journal = journal
        self._money = services.settings.gateway
        self._charging = threading.Lock()  # A sync node's model calls are counted from that node's thread.

    @property
    def total(self) -> Usage:
        return replace(self._charged, seconds=self._seconds, cost=self._cost)

    @property
    def _charged(self) -> Usage:
        return self._journal.charged

    @property
    def _seconds(self) -> float:
        return self._journal.seconds

    @property
    def _cost(self) -> float:
        return self._charged.cost + self._journal.items_cost

    @property
    def cost_ceiling(self) -> float | None:
        """The total at which the cost limit is met."""
        return None if self.limits.cost is None else self._start.cost + self.limits.cost

    @property
    def seconds_left(self) -> float:
        return self.limits.seconds - (self._seconds - self._start.seconds)

    @property
    def needs_price(self) -> bool:
        return self.limits.cost is not None or self._money.daily_budget is not None

    def limit_met(self, *, turns: bool = True) -> str | None:
        """The limit that allows no further turn, in words. `turns=False` is for a turn that is counted already."""
        limits, charged, start = self.limits, self._charged, self._start
        if turns and charged.turns - start.turns + self.turns_under_way >= limits.turns:
            return f"{limits.turns:,} turns"
        if self.seconds_left <= 0:
            return f"{limits.seconds:g} seconds"
        if charged.tokens - start.tokens >= limits.tokens:
            return f"{limits.tokens:,} tokens"
        return f"${limits.cost:g}" if limits.cost is not None and self._cost - start.cost >= limits.cost else None

    def grant(self, seen: int, guidance: str | None) -> None:
        """Start a fresh allowance. Every worker that waited on the one request calls this; the first counts."""
        if seen == self.grants:
            self.grants, self.guidance, self._start = seen + 1, guidance, self.total
            self._journal.before_commit(self._save)

    def charge(self, usage: Usage) -> None:
        with self._charging:
            self._journal.charge(usage)
        if not usage.cost:
            return
        for name, limit, now in (
            ("run", self.limits.cost, self._cost - self._start.cost),
            ("day", self._money.daily_budget, self._journal.spent_today),
        ):
            if limit is not None and now - usage.cost < limit * self._money.warn_at <= now:
                self._journal.emit(payloads.BudgetWarning(budget=name, spent=now, limit=limit))

    def over_budget(self) -> bool:
        return self._money.daily_budget is not None and self._journal.spent_today >= self._money.daily_budget

    def check_budget(self) -> None:
        """The daily budget is the operator's, so no approval lifts it."""
        if self.over_budget():
            raise Failed(
                f"This user has spent the daily budget of ${self._money.daily_budget:g}. "
                "Resume the run after midnight UTC, or raise gateway.daily_budget."
            )

    def _save(self) -> None:
        allowance = dumps([self.grants, self.guidance, self._start.values()])
        self._journal.stage(lambda run: run.set(allowance=allowance))


class WorkerMeter(Meter):
    """The limits of one worker on one task, its own workers included."""

    def __init__(
        self,
        journal: Journal,
        services: Services,
        limits: Limits,
        values: Mapping[str, bytes],
        key: str,
        name: str,
        worker: str | None,
        branch: str,
    ) -> None:
        self._stored_as = f"{key}:meter"
        super().__init__(journal, services, limits, values.get(self._stored_as))
        self.key, self.name, self.worker, self.branch = key, name, worker, branch
        self._began: float | None = None

    @property
    def _charged(self) -> Usage:
        return self._total

    @property
    def _seconds(self) -> float:
        return self._total.seconds + (0 if self._began is None else time.monotonic() - self._began)

    @property
    def _cost(self) -> float:
        return self._total.cost

    def start_clock(self) -> None:
        self._began = self._began or time.monotonic()

    def stop_clock(self) -> None:
        with self._charging:
            self._total, self._began = self.total, None

    def charge(self, usage: Usage) -> None:
        with self._charging:
            self._total += usage
        self._journal.before_commit(self._save)

    def _save(self) -> None:
        stored = dumps([self.grants, self.guidance, self._start.values(), *self.total.values()]).encode()
        self._journal.stage(lambda run: run.put_value(self._stored_as, stored))
