"""Changing a thread's state by hand, rolling it back, and copying it. Each is a run that runs no node."""

from typing import Any
from uuid import uuid4

from waypost.errors import InvalidInput, WaypostError, describe
from waypost.graphs import snapshots
from waypost.plain import dumps
from waypost.records import ENDED, Run
from waypost.runs import forks
from waypost.server.errors import Conflict
from waypost.server.inputs import user_input
from waypost.server.protocol import branching, history, launching
from waypost.server.protocol.bodies import END
from waypost.server.protocol.client import Client
from waypost.server.protocol.states import State, state_of
from waypost.storage import threads
from waypost.storage.branches import Start
from waypost.storage.runs import STEPS
from waypost.storage.threads import Thread

_ASKED = {launching.ASKED: dumps({"metadata": {}, "is_hidden": True}).encode()}


async def update(client: Client, thread: Thread, values: Any, as_node: str | None, named: str | None) -> State:
    """A pause ends undecided, since its request no longer shows what would happen. Going on asks again."""
    service, caller = client.service, client.caller
    if as_node == END and not values:
        return await state_of(service, caller, (await launching.resolve(client, thread)).id)
    if not isinstance(name := thread.metadata.get("graph_id"), str):
        raise InvalidInput("This thread has no graph yet. Run it once, or create it with a graph_id.")
    if thread.status not in (None, "waiting", *ENDED):
        raise Conflict("This thread's run is going, so its state was not changed. Wait for the run, or cancel it.")
    definition, workflow = service.workflow(name), history.workflow_of(service, name)
    if as_node or thread.status == "waiting" or workflow is None:  # An agent's guards would not see the message.
        caller.need_admin("change a state in a node's name, during a pause, or of an agent")
    opening = await branching.opening(client, thread, Start("update", as_node=as_node), values, named, rolls_back=False)
    checked = values if caller.is_admin else user_input(definition, values, opening.earlier)
    if workflow:
        at = opening.start.checkpoint
        at = await branching.newest_checkpoint(client, thread) if at is None else at
        try:
            built = await workflow.for_reading(lambda: history.configurable_of(service, thread.run_id))
            await snapshots.try_update(built, service.db, thread.id, at, checked, as_node)
        except WaypostError:
            raise
        except Exception as error:
            raise InvalidInput(f"The graph refuses that update, so nothing was changed: {describe(error)}") from error
    return await _apply(client, thread, opening, "interrupt" if thread.status == "waiting" else "reject")


async def roll_back(client: Client, run: Run) -> None:
    """Cancel a run, and put its thread's state back to before it. Its record stays, and so do its effects."""
    service, thread = client.service, await client.find(run.thread)
    unfinished = await service.read(lambda tx: threads.unfinished(tx, thread.id)) if thread else []
    if thread is None or run.id not in unfinished:
        raise Conflict(f"Run {run.id} has ended. Start the next run from the checkpoint before it.")
    if run.id != thread.run_id:  # It waits its turn, and has changed nothing.
        await service.control(client.caller, run.id, "cancel")
    elif unfinished != [run.id]:
        raise Conflict(f"Run {unfinished[-1]} is queued behind this one, so nothing was cancelled. Cancel it first.")
    else:
        opening = await branching.opening(client, thread, branching.ROLLBACK, None, None, rolls_back=True)
        await _apply(client, thread, opening, "interrupt")


async def _apply(client: Client, thread: Thread, opening: branching.Opening, if_busy: str) -> State:
    service, caller, name = client.service, client.caller, thread.metadata["graph_id"]
    run = await service.start(
        caller,
        name,
        opening.input,
        user=client.user,
        thread=thread.name,
        earlier=opening.earlier,
        start=opening.start,
        if_busy=if_busy,
        configurable=await history.configurable_of(service, thread.run_id),
        stream_mode=[STEPS] if history.workflow_of(service, name) else [],
        values=_ASKED,
    )
    await service.runner.wait(run.id)
    if (state := await state_of(service, caller, run.id)).error:
        raise InvalidInput(f"The state was not changed: {state.error['message']}")
    return state


async def copy(client: Client, thread: Thread) -> Thread:
    """The copy has the thread's states, and none of its requests."""
    made = await client.create_thread(str(uuid4()), thread.metadata)
    if thread.run_id:
        await forks.copy_thread(client.service.runner.services, thread.run_id, made.name, client.caller.name, _ASKED)
    return made
