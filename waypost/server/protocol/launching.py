"""What a client's new run means here: a run of Waypost's, or decisions that let the thread's run go on."""

from dataclasses import dataclass
from uuid import uuid4

from waypost.errors import InvalidInput, NotFound
from waypost.plain import dumps, loads, plain, shorten
from waypost.records import Request, Run
from waypost.runs import decisions
from waypost.runs.starting import thread_id
from waypost.server.access import Caller
from waypost.server.errors import Conflict, Unsupported
from waypost.server.protocol import pauses
from waypost.server.protocol.bodies import NewRun, stream_modes
from waypost.server.protocol.states import state_of
from waypost.server.service import Service
from waypost.storage import requests, threads
from waypost.storage.database import Row, Tx
from waypost.storage.runs import RunTx, find_run, read_value
from waypost.storage.threads import Thread


@dataclass(frozen=True)
class Client:
    """A caller, and the user whose threads they name."""

    service: Service
    caller: Caller
    user: str

    async def find(self, name: str) -> Thread | None:
        thread = await self.service.read(lambda tx: threads.find(tx, thread_id(self.user, name)))
        if thread and thread.run_id:
            await self.service.note(self.caller, "run", {thread.run_id: self.user})
        return thread

    async def thread(self, name: str) -> Thread:
        if (thread := await self.find(name)) is None:
            raise NotFound(f"There is no thread {shorten(name, 60)!r} of yours. POST /threads makes one.")
        return thread

    async def run(self, thread: str, run_id: str) -> Run:
        run = await self.service.run(self.caller, run_id) if await self.find(thread) else None
        if run is None or (run.user, run.thread) != (self.user, thread):
            raise NotFound(f"There is no run {shorten(run_id, 60)!r} that this token can reach.")
        return run


@dataclass(frozen=True)
class Launched:
    """A run, and what the client has had of it: events up to number `after`, and the messages with these ids."""

    run: Run
    after: int = 0
    earlier: frozenset[str] = frozenset()


async def launch(client: Client, name: str | None, body: NewRun) -> Launched:
    """Without a name, on a new thread."""
    body.check()
    service = client.service
    service.workflow(body.assistant_id)
    thread = name and await (client.find(name) if body.if_not_exists == "create" else client.thread(name))
    run_id = thread.run_id if thread else None
    earlier = (await state_of(service, client.caller, run_id)).said if run_id else frozenset()
    if body.command and body.command.resume is not None:
        if run_id is None:
            raise Conflict("This thread has no run to resume. Send an input.")
        return Launched(*await _resume(client, run_id, body), earlier)
    if body.input is None:
        return Launched(*await _go_on(client, run_id, body), earlier)
    # A parent that resumes runs its node again, which sends the input again. That must not do the work twice.
    if name and body.parent_resumes and (call := body.parent_call):
        stored = thread_id(client.user, name)
        if begun := await service.read(lambda tx: threads.run_with(tx, stored, "parent_call", call)):
            return Launched(await client.run(name, begun))
    named = body.named_checkpoint
    if named and not await service.read(lambda tx: is_current(tx, run_id, named, ("message",))):
        raise Unsupported("Waypost goes on only from a thread's latest checkpoint. To branch, use `waypost fork`.")
    return Launched(await _start(client, name or str(uuid4()), body, earlier), 0, earlier)


async def _start(client: Client, name: str, body: NewRun, earlier: frozenset[str]) -> Run:
    service = client.service
    values = {"metadata": body.metadata and dumps(plain(body.metadata)).encode(), "parent_call": body.parent_call}
    run = await service.start(
        client.caller,
        body.assistant_id,
        body.input,
        user=client.user,
        thread=name,
        context=body.context,
        earlier=earlier,
        stream_mode=_modes_to_keep(service, body),
    )
    if body.wants_tokens:
        service.expect_follower(run.id)

    def keep(held: RunTx) -> None:
        for key, value in values.items():
            if value:
                held.put_value(key, value)

    if any(values.values()):
        await service.runner.services.store.change(run.id, keep, "metadata")
    return run


def _modes_to_keep(service: Service, body: NewRun) -> list[str]:
    """A graph's own messages are taken from its nodes' updates."""
    asked = {"updates" if mode.startswith("messages") else mode for mode in stream_modes(body.stream_mode)}
    return [mode for mode in service.workflow(body.assistant_id).stream_modes if mode in asked]


def is_current(tx: Tx, run_id: str | None, checkpoint_id: str, types: tuple[str, ...]) -> bool:
    """Whether the checkpoint is this run's, with no event of these types since."""
    of_run, _, seq = checkpoint_id.partition("-")
    if of_run != run_id or not (seq.isascii() and seq.isdigit() and len(seq) < 12):
        return False
    return bool(threads.last_event(tx, of_run, types) <= int(seq) <= find_run(tx, of_run)["events"])


async def _go_on(client: Client, run_id: str | None, body: NewRun) -> tuple[Run, int]:
    """No input goes on after a failure or a pause. Unlike in LangGraph, it passes no breakpoint."""
    row = await client.service.read(lambda tx: find_run(tx, run_id)) if run_id else None
    if row is None or row["status"] not in ("failed", "paused"):
        raise InvalidInput("The run has no input. Send one, or a command with a resume.")
    if body.wants_tokens:
        client.service.expect_follower(row["id"])
    if modes := _modes_to_keep(client.service, body):
        await client.service.runner.services.store.change(row["id"], lambda run: run.keep_modes(modes), "metadata")
    return await client.service.control(client.caller, row["id"], "resume"), row["events"]


async def _resume(client: Client, run_id: str, body: NewRun) -> tuple[Run, int]:
    service, caller, named = client.service, client.caller, body.named_checkpoint
    assert body.command is not None

    def look(tx: Tx) -> tuple[Row, list[Request], bool, bytes | None, float]:
        # In one snapshot with the open requests: a repeat that comes late sees the first one's decision.
        row = find_run(tx, run_id)
        is_pinned = (
            is_current(tx, run_id, named, ("request", "decision"))
            if named
            else not threads.has_decided(tx, row["thread_id"])
        )
        pending = [each for each in requests.open_of(tx, run_id) if not requests.is_overdue(each, tx.now)]
        return row, pending, is_pinned, read_value(tx, run_id, "version"), tx.now

    row, pending, is_pinned, version, now = await service.read(look)
    if row["workflow"] != body.assistant_id:
        raise Conflict(f"This thread's run is of the assistant {row['workflow']}. Send the resume to that one.")
    if body.context and any(loads(row["context"]).get(k) != v for k, v in plain(body.context).items()):
        raise Unsupported("A run keeps the context that it started with. Send the resume without one.")
    matched = pauses.match(pauses.pauses_of(pending), body.command.resume, is_pinned=is_pinned)
    for request in (request for pause, _ in matched for request in pause.requests):
        caller.need_to_decide(request)
    decided = [each for pause, value in matched for each in pause.decided(value, caller.name)]
    definition = service.workflow(row["workflow"]).at(loads(version))
    for request, decision in decided:
        decisions.check(request, decision, definition, now)

    def apply(run: RunTx) -> tuple[RunTx, int]:
        """All of them or none."""
        before = run["events"]
        run.keep_modes(_modes_to_keep(service, body))
        for request, decision in decided:
            decisions.apply(run, request.id, decision, definition)
        return run, before

    if body.wants_tokens:
        service.expect_follower(run_id)
    held, before = await service.runner.services.store.change(run_id, apply, "decision")
    run = await service.runner.get(run_id)
    if service.runner.queue and held["status"] in ("queued", "running"):
        await service.runner.queue.put(held)
    return run, before
