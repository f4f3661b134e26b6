"""What a client's new run means here: a run of Waypost's, or decisions that let the thread's run go on."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import uuid4

from waypost.errors import InvalidInput, WaypostError
from waypost.graphs.workflow import Workflow
from waypost.plain import dumps, loads, plain
from waypost.records import ENDED, Run
from waypost.server.errors import Conflict, Unsupported
from waypost.server.protocol import assistants, branching, javascript, options, resuming, tickets
from waypost.server.protocol.bodies import Command, Lifetime, NewRun, refuse
from waypost.server.protocol.client import Client, reachable
from waypost.server.protocol.states import GOING, state_of
from waypost.server.service import Service
from waypost.storage import threads
from waypost.storage.assistants import Assistant
from waypost.storage.branches import CONFIG_VALUE, Start
from waypost.storage.database import Tx
from waypost.storage.runs import SUBGRAPHS, find_run, read_value
from waypost.storage.threads import Thread

IF_BUSY = {"reject": "reject", "enqueue": "queue", "interrupt": "interrupt", "rollback": "interrupt"}
ASKED = "client"
"""Names the run value that holds what its client asked for."""


@dataclass(frozen=True)
class Launched:
    """A run, and the number of its last event before this client's part.

    One that `is_resolved` was ended on purpose, so its end is no error.
    """

    run: Run
    after: int = 0
    is_resolved: bool = False


@dataclass(frozen=True)
class RunSpec:
    """A client's request for a run, as the project's handler left it."""

    body: NewRun
    assistant: Assistant
    options: dict[str, Any]
    own_options: dict[str, Any]
    config: dict[str, Any]


async def launch(client: Client, name: str | None, body: NewRun) -> Launched:
    """Without a name, on a new thread."""
    body.check()
    spec, demanded = await checked_spec(client, name, body)
    if name and ((found := await client.find(name)) or body.if_not_exists != "create"):
        return await _launch(client, reachable(found, name, demanded), spec)
    lifetime = Lifetime(ttl=1) if name is None and body.on_completion == "delete" else None
    thread = await client.create_thread(name or str(uuid4()), spec.body.metadata or {}, "do_nothing", lifetime)
    try:
        return await _launch(client, thread, spec)
    except WaypostError:
        await client.service.db.write(lambda tx: threads.delete_if_empty(tx, thread.id), "thread")
        raise


async def checked_spec(client: Client, name: str | None, body: NewRun) -> tuple[RunSpec, Any]:
    """Check what is asked for. The second value is what the project's handler demands of the thread."""
    assistant = await assistants.for_run(client, body.assistant_id)
    kwargs: dict[str, Any] = {"config": {"configurable": {}}, "context": {}} | body.model_dump(exclude_none=True)
    sent = options.options_in(kwargs["config"], kwargs["context"])
    value = body.model_dump(include={"multitask_strategy", "if_not_exists", "after_seconds"})
    value |= {"assistant_id": assistant.id, "thread_id": name, "metadata": dict(body.metadata or {}), "kwargs": kwargs}
    demanded = await client.allow("threads", "create_run", value)
    kwargs = value["kwargs"]
    left = options.options_in(kwargs.get("config"), kwargs.get("context"))
    # Only what the caller sent is checked. What the project's handler put there is trusted.
    own = {key: each for key, each in left.items() if key in sent and sent[key] == each}
    changes = {"metadata": plain(value["metadata"]), "input": javascript.adapted(kwargs.get("input"))}
    handled = body.model_copy(update=changes | {"context": kwargs.get("context")})
    config = options.config_of(client, assistant, handled, plain(body.metadata or {}))
    return RunSpec(handled, assistant, options.for_run(client, assistant, own) | left, own, config), demanded


async def _launch(client: Client, thread: Thread, spec: RunSpec) -> Launched:
    service, body, run_id = client.service, spec.body, thread.run_id
    command = body.command or Command()
    if body.ends_pause:
        run = await resolve(client, thread)
        return Launched(run, (await service.read(lambda tx: find_run(tx, run.id)))["events"], is_resolved=True)
    if command.resume is not None:
        return await _resume(client, thread, spec)
    if command.goto or command.update:
        client.caller.need_admin("send a command's goto or update")
        return await _start(client, thread, spec, Start("go_on", goto=command.goto), command.update)
    if body.input is None:
        return await _go_on(client, thread, spec)
    # A parent that resumes runs its node again, which sends the input again. That must not do the work twice.
    call = body.parent_call if body.parent_resumes and run_id else None
    if call and (begun := await service.read(lambda tx: threads.run_with(tx, thread.id, "parent_call", call))):
        return Launched(await service.run(client.caller, begun))
    return await _start(client, thread, spec, Start(), body.input)


async def _resume(client: Client, thread: Thread, spec: RunSpec) -> Launched:
    if thread.run_id is None:
        raise Conflict("This thread has no run to resume. Send an input.")
    await _check_same(client.service, thread.run_id, spec)
    modes = _modes_to_keep(client.service, spec)
    return Launched(*await resuming.resume(client, thread, thread.run_id, spec.body, modes))


async def resolve(client: Client, thread: Thread) -> Run:
    """End a pause without deciding it: the run is cancelled, and its requests leave the inbox."""
    if thread.run_id is None or thread.status in GOING:
        raise Conflict("This thread does not wait for anything. To stop a run that is going, cancel it.")
    if thread.status in ENDED:
        return await client.service.run(client.caller, thread.run_id)
    return await client.service.control(client.caller, thread.run_id, "cancel")


async def asked_of(service: Service, run_id: str) -> dict[str, Any]:
    def look(tx: Tx) -> dict[str, Any]:
        # Version 0.1.0 kept only the metadata.
        return loads(read_value(tx, run_id, ASKED)) or {"metadata": loads(read_value(tx, run_id, "metadata")) or {}}

    return await service.read(look)


async def _check_same(service: Service, run_id: str, spec: RunSpec) -> None:
    """A resume goes on with the same run. Clients repeat its options, and may not change them."""
    row = await service.read(lambda tx: find_run(tx, run_id))
    if row["workflow"] != spec.assistant.graph_id:
        raise Conflict(f"This thread's run is of the assistant {row['workflow']}. Send the resume to that one.")
    held = loads(row["context"]) | (await asked_of(service, run_id)).get("options", {})
    if changed := [key for key, value in spec.own_options.items() if held.get(key) != value]:
        raise Unsupported(f"A run keeps the options that it started with. Send the resume without {changed[0]!r}.")


async def _start(client: Client, thread: Thread, spec: RunSpec, start: Start, input: Any) -> Launched:
    service, body, assistant = client.service, spec.body, spec.assistant
    definition = service.workflow(assistant.graph_id)
    if body.interrupt_before or body.interrupt_after:
        refuse((not isinstance(definition, Workflow), "an agent's breakpoints", "Give its tools approval=True."))
        start = replace(start, break_before=body.interrupt_before or [], break_after=body.interrupt_after or [])
    if isinstance(definition, Workflow) and start.kind == "input":
        input = definition.without_unknown_keys(input)
    # To LangGraph a thread that waits is not busy: a new message takes the place of its pause.
    strategy = body.multitask_strategy or ("interrupt" if thread.status == "waiting" else "enqueue")
    opening = await branching.opening(client, thread, start, input, body.named_checkpoint, strategy == "rollback")
    run = await service.start(
        client.caller,
        assistant.graph_id,
        opening.input,
        earlier=opening.earlier,
        at=datetime.now(UTC) + timedelta(seconds=body.after_seconds) if body.after_seconds else None,
        wants_tokens=body.wants_tokens,
        **options_for(client, thread, spec, strategy, opening.start),
    )

    def note(tx: Tx) -> None:
        threads.add_metadata(tx, thread, {"graph_id": assistant.graph_id, "assistant_id": assistant.id})
        # A run that queues gets no ticket: a late resume for the run before it could decide its first pause.
        if thread.status in (None, *ENDED) or (thread.status not in GOING and strategy != "enqueue"):
            tickets.began(tx, client, thread, run.id)

    await service.db.write(note, "thread")
    service.runner.services.live.publish(thread.id)
    return Launched(run)


def options_for(client: Client, thread: Thread | None, spec: RunSpec, strategy: str, start: Start) -> dict[str, Any]:
    """What `Service.start` takes for this spec, besides its input."""
    body, assistant = spec.body, spec.assistant
    asked = body.model_dump(include={"metadata", "stream_mode", "stream_subgraphs"})
    asked |= {"assistant_id": assistant.id, "options": spec.options, "strategy": strategy}
    values = {ASKED: dumps(asked).encode(), CONFIG_VALUE: dumps(spec.config).encode()}
    named = {**assistant.fields["context"], **(body.context or {})}
    return {
        "user": client.user,
        "thread": thread.name if thread else None,
        "checked_context": options.context_of(client.service.workflow(assistant.graph_id), spec.options, named),
        "configurable": options.configurable_of(client, assistant, thread, spec.options),
        "start": None if start == Start() else start,
        "if_busy": IF_BUSY[strategy],
        "stream_mode": _modes_to_keep(client.service, spec),
        "values": values | ({"parent_call": body.parent_call} if body.parent_call else {}),
    }


def _modes_to_keep(service: Service, spec: RunSpec) -> list[str]:
    """A client may join later in any mode, and may branch from any step. Only subgraphs are kept on request."""
    modes = service.workflow(spec.assistant.graph_id).stream_modes
    return [mode for mode in modes if mode != SUBGRAPHS or spec.body.stream_subgraphs]


async def _go_on(client: Client, thread: Thread, spec: RunSpec) -> Launched:
    """With no input: pass a breakpoint, try a failed run again, or go on from a checkpoint, as a regenerate does."""
    service, body = client.service, spec.body
    state = await state_of(service, client.caller, thread.run_id) if thread.run_id else None
    if state and (body.named_checkpoint or "").partition("~")[0] in ("", state.snapshot and state.snapshot.id):
        run = state.run
        if run.status == "waiting" and {each.about for each in run.pending} == {"step"}:
            approval = Command(resume={"decisions": [{"type": "approve"}] * len(run.pending)})
            return await _resume(client, thread, replace(spec, body=body.model_copy(update={"command": approval})))
        if run.status in ("failed", "paused"):
            if body.wants_tokens:
                await service.expect_follower(run.id)
            modes = _modes_to_keep(service, spec)
            await service.runner.services.store.change(run.id, lambda held: held.keep_modes(modes), "metadata")
            return Launched(await service.control(client.caller, run.id, "resume"), state.seq)
        if run.status not in ENDED:
            raise InvalidInput("The run has no input. Send one, or a command with a resume.")
    return await _start(client, thread, spec, Start("go_on", passes_breakpoint=client.caller.is_admin), None)
