"""The reading half of `AsyncRunner`."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from waypost import payloads
from waypost.engine.services import Services
from waypost.errors import Incompatible, InvalidInput, NotFound
from waypost.records import Content, Event, ModelCall, Request, Reversal, Run, Status, ToolCall
from waypost.runs.registry import Registry
from waypost.runs.starting import thread_id
from waypost.storage import replies, requests, reversals, spending, views, waits
from waypost.storage.database import Row, Tx
from waypost.storage.runs import find_run, searchable, stored_events

if TYPE_CHECKING:
    from waypost.graphs.definition import Definition

T = TypeVar("T")


class Reader:
    services: Services

    def __init__(self, workflows: "Iterable[Definition]") -> None:
        self._registry = Registry()
        for definition in workflows:
            self._registry.add(definition, may_replace=False)

    @property
    def workflows(self) -> "Mapping[str, Definition]":
        """This runner's agents, teams and workflows, by name."""
        return self._registry.by_name

    @property
    def apps(self) -> list[str]:
        """What it can drive runs of: the name of each workflow, and with it each pinned version."""
        return list(self._registry.by_app)

    async def get(self, run_id: str) -> Run:
        """A run as it stands, or `NotFound`."""
        return (await self._runs(lambda tx: self._as_runs(tx, [find_run(tx, run_id)], partial(self._content, tx))))[0]

    async def has_code_for(self, run_id: str) -> bool:
        """Whether this runner has the run's workflow at its pinned version; for an item, that of its root."""
        return self._registry.has(await self._row(run_id))

    async def code_for(self, run_id: str) -> "Definition | None":
        """The run's agent, team or workflow at the run's own version, if this runner has it."""
        with suppress(NotFound, Incompatible):
            return await self._read(lambda tx: self._registry.for_run(tx, find_run(tx, run_id)))
        return None

    async def get_all(self, run_ids: list[str]) -> list[Run]:
        """These runs, in this order."""

        def read(tx: Tx) -> list[Run]:
            rows = {row["id"]: row for row in tx.all("SELECT * FROM runs WHERE id IN :ids", ids=run_ids)}
            return self._as_runs(
                tx,
                [rows.get(each) or find_run(tx, each) for each in run_ids],
                self._content_later,
            )

        return await self._read(read)

    async def runs(
        self,
        status: str | None = None,
        user: str | None = None,
        thread: str | None = None,
        *,
        workflow: str | None = None,
        root: str | None = None,
        limit: int | None = None,
        before: str | None = None,
    ) -> list[Run]:
        """Runs, newest first. For the next page, give the last one's id as `before`.

        The items of a `map` are listed only when `root` names the run that made them.
        """
        if status is not None and status not in get_args(Status):
            raise InvalidInput(f"There is no status {status!r}. Choose from: {', '.join(get_args(Status))}.")
        filters = {"status": status, "user_id": user, "workflow": workflow, "root": root}
        if thread is not None:
            filters |= {
                "thread": views.thread_column(thread),
                "thread_id": user and thread_id(searchable(user), thread),
            }

        def read(tx: Tx) -> list[Run]:
            rows = views.list_runs(tx, filters, find_run(tx, before) if before else None, limit)
            return self._as_runs(tx, rows, self._content_later)

        return await self._runs(read)

    async def pending(self, user: str | None = None, *, limit: int | None = None) -> list[Request]:
        """The inbox: open requests across all runs, oldest first."""
        found, now = await self._read(lambda tx: (views.inbox(tx, user, limit), tx.now))
        if any(requests.is_overdue(request, now) for request in found):
            await self.wake()
            return await self.pending(user, limit=limit)
        return found

    async def request(self, request_id: str) -> Request:
        """One request, open or not."""
        return await self._read(lambda tx: requests.find(tx, request_id))

    async def requests(self, run_id: str) -> list[Request]:
        """All that a run asked of people, with their decisions."""
        return await self._read(lambda tx: views.requests_of(tx, find_run(tx, run_id)["id"]))

    async def events(self, run_id: str, *, after: int = 0) -> list[Event]:
        """What happened in a run, in order."""
        from waypost.drawing import Timeline

        return Timeline(await self._read(lambda tx: views.events(tx, find_run(tx, run_id), after)))

    async def tool_calls(self, run_id: str) -> list[ToolCall]:
        """A run's calls to tools and tasks for workers, each as it stands now."""
        return await self._read(lambda tx: views.tool_calls(tx, find_run(tx, run_id)["id"]))

    async def model_calls(self, run_id: str, key: str | None = None) -> list[ModelCall]:
        """A run's model calls exactly as they were made, or only the one with `key`."""
        return await self._read(lambda tx: replies.rebuild(tx, find_run(tx, run_id), key))

    async def undo_plan(self, run_id: str) -> list[Reversal]:
        """What `undo` would do about each of a run's writes, newest first. This changes nothing."""
        return await self._read(lambda tx: reversals.plan(tx, reversals.whole(tx, run_id)["id"]))

    async def wake(self) -> None:
        """Act on every timer, deadline, reminder and signal whose time has come. That may queue runs."""
        while run_ids := await self._read(waits.due):
            await asyncio.gather(*map(self._fire, run_ids))
            if len(run_ids) < waits.AT_ONCE // 10:
                break

    async def spending(self, user: str | None = None) -> dict[str, float]:
        """US dollars spent on models by day in UTC: one user's, or everyone's."""
        return await self._read(lambda tx: spending.by_day(tx, user and searchable(user)))

    async def trace_url(self, run_id: str) -> str | None:
        """The run's latest trace in LangSmith, if it has one."""
        if (link := await self._trace_link(run_id)) is None:
            return None
        from waypost.telemetry.tracing import trace_url

        return await asyncio.to_thread(trace_url, link)

    def _as_runs(self, tx: Tx, rows: list[Row], content: Callable[[Row], Callable[[], Content]]) -> list[Run]:
        return views.as_runs(self.services.store.db, tx, rows, content)

    async def _runs(self, read: Callable[[Tx], list[Run]]) -> list[Run]:
        """Read runs. If one waits only for requests that have run out of time, expire those first, and read again."""

        def look(tx: Tx) -> tuple[list[Run], bool]:
            found = read(tx)
            return found, any(run.status == "waiting" for run in found) and requests.any_overdue(tx)

        found, has_overdue = await self._read(look)
        if has_overdue and any(run.status == "waiting" and not run.pending for run in found):
            await self.wake()
            return await self._read(read)
        return found

    async def _trace_link(self, run_id: str) -> payloads.Trace | None:
        traces = await self._read(lambda tx: stored_events(tx, find_run(tx, run_id)["id"], payloads.Trace))
        return traces[max(traces)] if traces else None

    async def _read(self, work: Callable[[Tx], T]) -> T:
        return await self.services.store.db.read(work)

    async def _row(self, run_id: str) -> Row:
        return await self._read(lambda tx: find_run(tx, run_id))

    async def _fire(self, run_id: str) -> None:
        with suppress(NotFound):
            await self.services.store.change(run_id, waits.fire, "wake")

    def _content_later(self, row: Row) -> Callable[[], Content]:
        return lambda: self.services.store.db.read_now(lambda tx: self._content(tx, row))()

    def _content(self, tx: Tx, row: Row) -> Callable[[], Content]:
        definition = None
        with suppress(NotFound, Incompatible):
            definition = None if row["undoes"] else self._registry.base_of(row)

        def rebuild(data: bytes, found: Mapping[str, bytes]) -> tuple[Any, Any]:
            from waypost.storage.blobs import MessageRefs
            from waypost.storage.states import Codec

            codec = Codec(definition.codec.types if definition else (), lenient=True)
            return codec.decode_with_extra(data, found, MessageRefs())

        decode = views.fetch_content(tx, row, rebuild)

        def typed() -> Content:
            content = decode()
            if definition is None or row["status"] != "completed":
                return content
            try:
                return replace(content, output=definition.typed(content.output))
            except ValueError:  # The model has changed since: the answer is still there, as plain data.
                return content

        return typed
