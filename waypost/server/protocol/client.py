"""Who makes a call of the protocol, and the threads, runs and assistants that they can reach."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, Header, Request
from starlette.responses import JSONResponse

from waypost.errors import InvalidInput, NotFound
from waypost.plain import plain, shorten
from waypost.records import Run
from waypost.runs.starting import thread_id
from waypost.server.access import Caller
from waypost.server.errors import Conflict
from waypost.server.inputs import UUID
from waypost.server.protocol.bodies import Lifetime
from waypost.server.protocol.project_auth import Filter, ProjectUser, passes
from waypost.server.service import Served, Service, Who
from waypost.storage import threads
from waypost.storage.database import Tx
from waypost.storage.threads import Thread


@dataclass(frozen=True)
class Client:
    """A caller, and the user whose threads they name. A project's `auth` can only narrow what they reach."""

    service: Service
    caller: Caller
    user: str
    project_user: ProjectUser | None
    header_names: frozenset[str]
    arrived: float = field(default_factory=time.monotonic)

    async def allow(self, resource: str, action: str, value: dict[str, Any]) -> Filter:
        """Ask the project's handler, if there is one. It may change `value`."""
        return await self.project_user.allow(resource, action, value) if self.project_user else {}

    async def find(self, name: str) -> Thread | None:
        """The user's thread of this name, whatever the project's handlers say, and even if it is deleted."""
        thread = await self.service.read(lambda tx: threads.find(tx, thread_id(self.user, name)))
        if thread and thread.run_id:
            await self.service.record_reads(self.caller, "run", {thread.run_id: self.user})
        return thread

    async def thread(self, name: str, action: str = "read", value: dict[str, Any] | None = None) -> Thread:
        """A thread that the caller may do this to."""
        value = {} if value is None else value
        value["thread_id"] = name
        demanded = await self.allow("threads", action, value)
        return reachable(await self.find(name), name, demanded)

    async def create_thread(
        self, name: str, metadata: Mapping[str, Any], if_exists: str = "raise", lifetime: Lifetime | None = None
    ) -> Thread:
        value: dict[str, Any] = {"thread_id": name, "metadata": dict(metadata), "if_exists": if_exists}
        value |= {"ttl": lifetime.model_dump()} if lifetime else {}
        demanded = await self.allow("threads", "create", value)
        id, kept = thread_id(self.user, name), plain(value["metadata"])
        # A user could take a name such as "nightly" before its owner does. Nobody can guess a UUID.
        wants_name = self.caller.is_admin or bool(UUID.fullmatch(name))

        def create(tx: Tx) -> bool:
            is_new = threads.create(tx, id, self.user, name, kept, wants_name)
            if is_new and lifetime:
                threads.expire_in(tx, id, lifetime.seconds)
            return is_new

        is_new = await self.service.db.write(create, "thread")
        thread = await self.find(name)
        if thread and thread.is_deleted:
            raise Conflict("That thread was deleted, and its record is kept for audit. Choose another id.")
        if not is_new and if_exists != "do_nothing":
            raise Conflict('That thread exists already. To use it, send if_exists="do_nothing".')
        return reachable(thread, name, {} if is_new else demanded)

    async def run(self, thread: str, run_id: str, action: str = "read", /, **value: Any) -> Run:
        """A run on a thread that the caller may do this to."""
        await self.thread(thread, action, {"run_id": run_id, **value})
        run = await self.service.run(self.caller, run_id.partition(".")[0])  # Drop the suffix of `channels.leg_id`.
        if (run.user, run.thread) != (self.user, thread):
            raise NotFound(f"There is no run {shorten(run_id, 60)!r} that you can reach.")
        return run

    async def cancel_unless_ended(self, run_id: str) -> None:
        with suppress(InvalidInput, NotFound):  # It completed, or was erased, meanwhile.
            await self.service.control(self.caller, run_id, "cancel")


def reachable(thread: Thread | None, name: str, demanded: Filter) -> Thread:
    if thread is None or thread.is_deleted or not passes(thread.metadata, demanded):
        raise NotFound(f"There is no thread {shorten(name, 60)!r} of yours. POST /threads makes one.")
    return thread


def _name_in(header: str) -> str:
    """Starlette reads a header as Latin-1, which is what browsers send. Other clients send UTF-8."""
    with suppress(UnicodeError):
        header = header.encode("latin-1").decode()
    return unquote(header)


async def _client(
    service: Served,
    caller: Who,
    request: Request,
    x_waypost_user: Annotated[
        str | None, Header(description="The user whom an admin acts for, percent-encoded.")
    ] = None,
) -> Client:
    user = caller.acting_for(x_waypost_user and _name_in(x_waypost_user))
    return Client(service, caller, user, getattr(request.state, "project_user", None), frozenset(request.headers))


ClientDep = Annotated[Client, Depends(_client)]
"""An endpoint's parameter of this type gets the `Client` of its HTTP request."""


def reply(data: Any, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse(plain(data), headers=headers)


def selected(found: dict[str, Any], select: list[str] | None) -> dict[str, Any]:
    return {key: found[key] for key in select or found if key in found}


def contains(held: Any, wanted: Any) -> bool:
    """Whether a value has all of what a search asks for, as PostgreSQL's `@>` has it."""
    match wanted:
        case Mapping():
            return isinstance(held, Mapping) and all(k in held and contains(held[k], v) for k, v in wanted.items())
        case list():
            return isinstance(held, list) and all(any(contains(item, each) for item in held) for each in wanted)
    return bool(held == wanted)
