"""The part of `AsyncRunner` by which people decide requests."""

from collections.abc import Iterable, Mapping
from typing import Any

from waypost.errors import Incompatible, InvalidInput
from waypost.plain import as_text, check_name, dumps, plain
from waypost.records import UNFINISHED, Run
from waypost.runs import decisions, lifecycle, starting
from waypost.runs.decisions import Decision
from waypost.runs.dispatcher import Dispatcher
from waypost.storage import requests
from waypost.storage.database import Tx
from waypost.storage.runs import RunTx, find_run


class Decider(Dispatcher):
    async def approve(
        self,
        request_id: str,
        *,
        by: str | None = None,
        groups: Iterable[str] = (),
        args: Mapping[str, Any] | None = None,
        wait: bool = True,
    ) -> Run:
        """Go ahead. `args`, if given, take the place of all the proposed arguments.

        `groups` are those of `by`. If the request has an `Approval`, this is one vote, and it needs an open seat.
        """
        return await self._decide(request_id, Decision("approve", "approved", plain(args), by, _listed(groups)), wait)

    async def reject(
        self,
        request_id: str,
        *,
        by: str | None = None,
        groups: Iterable[str] = (),
        reason: str | None = None,
        wait: bool = True,
    ) -> Run:
        """Refuse a call, a plan or an answer, decline a question, or end a stuck run as failed."""
        return await self._decide(
            request_id, Decision("reject", "rejected", reason and as_text(plain(reason)), by, _listed(groups)), wait
        )

    async def answer(
        self, request_id: str, value: Any, *, by: str | None = None, groups: Iterable[str] = (), wait: bool = True
    ) -> Run:
        """Reply to a question, or let a stuck run go on with this guidance."""
        return await self._decide(request_id, Decision("answer", "answered", plain(value), by, _listed(groups)), wait)

    async def resolve(
        self,
        request_id: str,
        outcome: str,
        *,
        result: Any = None,
        by: str | None = None,
        groups: Iterable[str] = (),
        wait: bool = True,
    ) -> Run:
        """Settle an unknown outcome: "happened" (with its `result`), "retry" or "abandon"."""
        if outcome not in decisions.OUTCOMES or (result is not None and outcome != "happened"):
            raise InvalidInput(
                'An unknown outcome is resolved as "happened" (the only one with a result), "retry" or "abandon".'
            )
        return await self._decide(request_id, Decision("resolve", outcome, plain(result), by, _listed(groups)), wait)

    async def _decide(self, request_id: str, decision: Decision, wait: bool) -> Run:
        self._check_open()
        if decision.by is not None:
            check_name("by", decision.by)
        starting.check_size(self.services, "The decision", len(dumps(decision.value)))

        def look(tx: Tx) -> Any:
            request = requests.find(tx, request_id)
            run, goes_on = find_run(tx, request.run_id), wait and request.state == "open"
            if goes_on and decision.verb in ("approve", "answer"):
                self._registry.check_model(run)
            return request, run, self._code_for(tx, run, goes_on and run["status"] in (*UNFINISHED, "failed"))

        request, row, definition = await self._read(look)
        decisions.check(request, decision, definition)
        decided = await decisions.commit(
            self.services.store, request.run_id, lambda run: decisions.apply(run, request.id, decision, definition)
        )
        if not wait or row["status"] in ("completed", "cancelled"):
            return await self._leave(request.run_id)
        try:
            run = await self._go_on(request.run_id, definition is not None)
        except Incompatible as error:

            def settle(run: RunTx, why: str = str(error)) -> None:
                if decided.state in requests.APPROVED:
                    decisions.take_back(run, decided)
                if self.queue is None:
                    lifecycle.give_up(run, why)

            await self.services.store.change(request.run_id, settle, "release")
            if decision.state == "approved" or decision.verb == "answer":
                raise
            return await self.get(request.run_id)  # A no stands, though other calls keep the run from going on.
        for root_id in await self._read_roots([row]) - {run.id}:
            await self._go_on(root_id, definition is not None)
        return run


def _listed(groups: Iterable[str]) -> tuple[str, ...]:
    names = (groups,) if isinstance(groups, str) else tuple(groups or ())
    for name in names:
        check_name("groups", name)
    return names
