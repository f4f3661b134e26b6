"""The runner as callers may use it. The API, the LangGraph protocol and the console all go through here."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from fastapi import Depends
from starlette.requests import Request as HttpRequest

from waypost import payloads
from waypost.errors import Forbidden, InvalidInput, NotFound
from waypost.plain import check_name, plain, shorten
from waypost.records import Event, ModelCall, Request, Run
from waypost.runs import decisions, notifications
from waypost.runs.runner import AsyncRunner
from waypost.runs.starting import thread_id
from waypost.server.access import Caller
from waypost.server.background import Background
from waypost.server.credentials import Credentials
from waypost.server.inputs import user_input
from waypost.settings.oidc import OidcSettings
from waypost.storage import access_log, listings, threads
from waypost.storage.database import Tx
from waypost.storage.listings import Day
from waypost.storage.memories import MemoryItem
from waypost.storage.runs import searchable

if TYPE_CHECKING:
    from waypost.graphs.definition import Definition
    from waypost.server.oidc import Provider

T = TypeVar("T")
Control = Literal["pause", "resume", "cancel"]

PERIOD_SECONDS = 300
FOLLOW_SECONDS = 5


class Service:
    """Checks the caller's rights. What they may not read raises the same `NotFound` as what does not exist."""

    def __init__(self, runner: AsyncRunner, admin_secret: str | None, worker: bool) -> None:
        self.runner = runner
        self.settings = runner.settings.server
        self.db = runner.services.store.db
        self.credentials = Credentials(self.db, admin_secret, self.settings.session_hours * 3600)
        self.provider = _provider(self.settings.oidc) if self.settings.oidc else None
        for channel in notifications.channels(self.settings):
            channel.open()  # A wrong address stops the server now, rather than failing at the first request.
        self.background = Background(runner, worker)
        self._period = 0
        self._kept: dict[Any, Any] = {}

    async def read(self, work: Callable[[Tx], T]) -> T:
        return await self.db.read(work)

    def workflow(self, name: str) -> "Definition":
        if name not in self.runner.workflows:
            names = ", ".join(self.runner.workflows)
            raise NotFound(f"There is no workflow {shorten(name, 60)!r}. Choose from: {names}.")
        return self.runner.workflows[name]

    # Runs

    async def start(
        self,
        caller: Caller,
        workflow: str,
        input: Any,
        *,
        user: str | None = None,
        thread: str | None = None,
        key: str | None = None,
        roles: Sequence[str] | None = None,
        context: Mapping[str, Any] | None = None,
        version: str | None = None,
        earlier: Collection[str] | None = None,
        checked_context: Mapping[str, Any] | None = None,
        wants_tokens: bool = False,
        **options: Any,
    ) -> Run:
        """Start a run, with only what the caller's role allows.

        `earlier` is as in `user_input`. `checked_context` and the runner's other `options` are not checked here.
        """
        user = caller.acting_for(user)
        for name, value in (("roles", roles), ("context", context or None), ("version", version)):
            if value is not None:
                caller.need_admin(f"choose a run's {name}")
        definition, input = self.workflow(workflow), plain(input)
        if thread is not None and not caller.is_admin:
            # Another workflow would take the thread's state and history unscreened, and could show its drafts.
            found = await self.read(lambda tx: threads.find(tx, thread_id(user, thread)))
            if found and found.run_id and found.metadata["graph_id"] != workflow:
                caller.need_admin(f"move a thread from {found.metadata['graph_id']} to another workflow")
        # A caller's roles and context are their own, and do not pass to those whom an admin acts for.
        is_own = user == caller.name
        async with self.background.admitting(None if caller.is_admin else user):
            run = await self.runner.start(
                workflow,
                input if caller.is_admin else user_input(definition, input, earlier),
                user=user,
                thread=thread,
                key=key,
                roles=(caller.roles if is_own else ()) if roles is None else roles,
                context={**(caller.context if is_own else {}), **(context or checked_context or {})},
                version=version,
                by=None if is_own else caller.name,
                before_storing=self.expect_follower if wants_tokens else None,
                **options,
            )
        return caller.view_of_run(run)

    async def expect_follower(self, run_id: str) -> None:
        """Follow a run until its client connects, since a model streams only if the run has a follower.

        Await this before the commit that lets the run begin or go on, or its first reply may come whole.
        """
        is_following = asyncio.Event()

        async def stand_in() -> None:
            async with self.runner.services.live.follow(run_id, tokens=True, stands_in=True):
                is_following.set()
                await self.background.unless_stopping(asyncio.Event().wait(), FOLLOW_SECONDS)

        self.runner.services.spawn(stand_in()).add_done_callback(lambda _: is_following.set())
        await is_following.wait()

    async def run(self, caller: Caller, run_id: str, what: str = "run") -> Run:
        """A run that the caller may read."""
        run = await self._visible(caller, run_id)
        await self.record_reads(caller, what, {run.id: run.user})
        return caller.view_of_run(run)

    async def events(self, caller: Caller, run_id: str, after: int = 0) -> list[Event]:
        run = await self.run(caller, run_id)
        events = await self.runner.events(run.id, after=after)
        await self.check_again(caller, run, events)
        return [caller.view_of_event(run, event) for event in events]

    async def check_again(self, caller: Caller, run: Run, events: Sequence[Event]) -> None:
        """Raise `NotFound` if the run or its items have since made a request that the caller may not read."""
        if caller.is_guest(run) and any(isinstance(event.payload, payloads.Asked | payloads.Woke) for event in events):
            await self._visible(caller, run.id)

    async def own_run(self, caller: Caller, run_id: str) -> Run:
        """A run that the caller may change."""
        run = await self.run(caller, run_id)
        if run.user != caller.name:
            caller.need_admin("change another user's run")
        return run

    async def runs(self, caller: Caller, *, user: str | None, before: str | None, **filters: Any) -> list[Run]:
        user = caller.listing(user)
        if before:
            await self._visible(caller, before)
        found = await self.runner.runs(user=user, before=before, **filters)
        await self.record_reads(caller, "list", {run.id: run.user for run in found})
        return [caller.view_of_run(run) for run in found]

    async def control(self, caller: Caller, run_id: str, verb: Control) -> Run:
        run = await self.own_run(caller, run_id)
        if not caller.may_control(run, verb):
            why = " It has not failed, and you did not pause it." if verb == "resume" and not run.undoes else ""
            raise Forbidden(f"Only an admin may {verb} run {run.id}.{why}")
        options = {"wait": False} if verb == "resume" else {}
        return caller.view_of_run(await getattr(self.runner, verb)(run.id, by=caller.name, **options))

    async def undo(self, caller: Caller, run_id: str) -> Run:
        """Returns the run that carries it out. Only an admin may, or a user could refund her own payment."""
        run = await self.run(caller, run_id)
        caller.need_admin("undo a run")
        return await self.runner.undo(run.id, by=caller.name, wait=False)

    async def send(self, caller: Caller, topic: str, value: Any, user: str | None, key: str | None) -> None:
        """A run believes a signal such as "the invoice is paid", so not even its own user may send one."""
        if caller.role not in ("sender", "admin"):
            raise Forbidden(f"Only a sender or an admin may send a signal, and your role is {caller.role}.")
        await self.runner.send(topic, value, user=user, key=key, by=caller.name)

    async def prompts(self, caller: Caller, run: Run, key: str | None) -> list[ModelCall]:
        caller.need_admin("read prompts, which hold the instructions and the user's memories")
        await self.record_reads(caller, "prompt", {run.id: run.user})
        return await self.runner.model_calls(run.id, key and searchable(key))

    def trouble(self, run: Run) -> str | None:
        """Why a run failed, or why this server cannot take it up."""
        setback = self.background.worker.setbacks.get(run.id) if run.status in ("queued", "running") else None
        return setback.reason if setback else run.error

    async def _visible(self, caller: Caller, run_id: str) -> Run:
        missing = NotFound(f"There is no run {shorten(run_id, 60)!r} that you can reach.")
        try:
            run = await self.runner.get(run_id)
        except NotFound:
            raise missing from None
        if not await self._may_read(caller, run):
            raise missing
        return run

    async def _may_read(self, caller: Caller, run: Run) -> bool:
        around = await self.read(lambda tx: listings.requests_around(tx, run.id)) if caller.is_guest(run) else []
        return caller.may_read_run(run, around)

    # Requests

    async def inbox(
        self,
        caller: Caller,
        user: str | None,
        after: str | None,
        limit: int,
        search: listings.Search = listings.EVERYTHING,
    ) -> list[Request]:
        whose = caller.inbox(user)
        found = await self.read(lambda tx: listings.inbox(tx, whose, after, limit, search, caller.decider))
        await self.record_reads(caller, "inbox", {request.run_id: request.user for request in found})
        return [caller.view_of_request(request) for request in found]

    async def requests(self, caller: Caller, ids: list[str], what: str = "request") -> list[Request]:
        """Those of these requests that the caller may see."""
        found = await self.read(lambda tx: listings.some_requests(tx, caller.inbox(None), ids))
        found = [request for request in found if caller.may_read(request)]
        await self.record_reads(caller, what, {request.run_id: request.user for request in found})
        return [caller.view_of_request(request) for request in found]

    async def request(self, caller: Caller, request_id: str) -> Request:
        if found := await self.requests(caller, [request_id]):
            return found[0]
        raise NotFound(f"There is no request {shorten(request_id, 60)!r} that you can reach.")

    async def request_to_decide(self, caller: Caller, request_id: str, verb: str) -> Request:
        """An approver from another group may not read the request, but is told who decides it."""
        for request in await self.read(lambda tx: listings.some_requests(tx, caller.inbox(None), [request_id])):
            await self.need_to_decide(caller, request, verb)
        return await self.request(caller, request_id)

    async def need_to_decide(self, caller: Caller, request: Request, verb: str) -> None:
        """Raise `Forbidden` unless the caller may decide the request. A refusal goes on the audit trail."""
        try:
            caller.need_to_decide(request)
        except Forbidden as error:
            store = self.runner.services.store
            await decisions.note_refusal(store, request, verb, caller.name, caller.seat_groups, error)
            raise

    async def decide(self, caller: Caller, request_id: str, verb: str, **given: Any) -> Run:
        """`verb` names the runner's method: approve, reject, answer or resolve."""
        await self.request_to_decide(caller, request_id, verb if given.get("args") is None else "edit")
        decide = getattr(self.runner, verb)
        run: Run = await decide(request_id, by=caller.name, groups=caller.seat_groups, wait=False, **given)
        return caller.view_of_run(run if await self._may_read(caller, run) else replace(run, plan=[], error=None))

    # Users

    async def memory_owner(self, caller: Caller, user: str | None, what: str) -> str:
        """The user whose memories the caller is about to read."""
        user = caller.acting_for(user)
        await self._record_user_read(caller, what, user)
        return user

    async def _record_user_read(self, caller: Caller, what: str, user: str) -> None:
        if user != caller.name:
            check_name("user", user)
            await self.db.write(lambda tx: access_log.note_user(tx, caller.name, what, _period(), user), "read")

    async def memories(self, caller: Caller, user: str | None, query: str | None, limit: int) -> list[MemoryItem]:
        user, memory = await self.memory_owner(caller, user, "memory"), self.runner.memory
        return await memory.search(user, query, limit) if query else (await memory.list(user))[::-1][:limit]

    async def delete_memory(self, caller: Caller, user: str | None, memory_id: str) -> None:
        await self.runner.memory.delete(caller.acting_for(user), memory_id, scrub=False)
        await self.background.scrubber.scrub()

    async def forget(self, caller: Caller, user: str | None) -> int:
        user = caller.acting_for(user)
        try:
            return await self.runner.memory.forget(user, scrub=False)
        finally:  # The rows are deleted even if Chroma is down.
            await self.background.scrubber.scrub()

    async def usage(self, caller: Caller, user: str | None, days: int) -> list[Day]:
        if (whose := caller.listing(user)) is not None:
            await self._record_user_read(caller, "usage", whose)
        today = datetime.now(UTC).date()
        kept: dict[date, Day] = self._cache().setdefault("days", {}) if whose is None else {}
        wanted = [today - timedelta(back) for back in reversed(range(days))]
        fresh = await self.read(lambda tx: {day: listings.day(tx, whose, day) for day in wanted if day not in kept})
        found = kept | fresh
        kept |= {day: counted for day, counted in fresh.items() if day != today}
        return [found[day] for day in wanted]

    async def record_reads(self, caller: Caller, what: str, owners: Mapping[str, str | None]) -> None:
        """Record that the caller reads those of these runs that are others', before anything is shown."""
        noted = self._cache().setdefault((caller.name, what), set())
        if new := [run_id for run_id, user in owners.items() if user != caller.name and run_id not in noted]:
            write = partial(access_log.note_runs, reader=caller.name, what=what, period=_period(), run_ids=new)
            await self.db.write(write, "read")
            noted.update(new)

    def _cache(self) -> dict[Any, Any]:
        """The reads already recorded, and the totals of days that are over. It is emptied after each period."""
        if self._period != _period():
            self._period, self._kept = _period(), {}
        return self._kept


def _provider(settings: OidcSettings) -> "Provider":
    try:
        from waypost.server.oidc import Provider
    except ModuleNotFoundError:
        raise InvalidInput("[server.oidc] is set, which needs Authlib. Run: pip install 'waypost[oidc]'") from None
    return Provider(settings)


def _period() -> int:
    return int(time.time() // PERIOD_SECONDS)


async def _service(request: HttpRequest) -> Service:
    service: Service = request.app.state.service
    return service


async def _caller(request: HttpRequest) -> Caller:
    caller: Caller = request.state.caller
    return caller


Served = Annotated[Service, Depends(_service)]
Who = Annotated[Caller, Depends(_caller)]
"""An endpoint's parameter of this type gets the caller whom the guard identified."""
