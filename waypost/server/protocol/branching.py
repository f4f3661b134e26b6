"""Where a client's run begins: an edit or a regenerate goes back to an earlier state, and is a fork from there."""

from dataclasses import dataclass, replace
from typing import Any

from waypost.errors import Forbidden, InvalidInput
from waypost.records import ENDED, Request
from waypost.server.errors import Unsupported
from waypost.server.protocol import history
from waypost.server.protocol.bodies import END
from waypost.server.protocol.client import Client
from waypost.server.protocol.history import Mark
from waypost.server.protocol.states import state_of
from waypost.storage import threads
from waypost.storage.branches import START_VALUE, Start
from waypost.storage.database import Tx
from waypost.storage.runs import find_run, read_value
from waypost.storage.threads import Thread

ROLLBACK = Start("update", as_node=END)
"""With no input, it changes no value and leaves no node due."""


@dataclass(frozen=True)
class Opening:
    """How a run begins, its input, and the ids of the messages that are there before it."""

    start: Start
    input: Any
    earlier: frozenset[str]


async def opening(
    client: Client, thread: Thread, start: Start, input: Any, named: str | None, rolls_back: bool
) -> Opening:
    """`named` is the checkpoint that the client asks for. One that `rolls_back` leaves out the unfinished run."""
    service, is_busy = client.service, thread.run_id is not None and thread.status not in ENDED
    rolls_back = rolls_back and is_busy
    marks = await history.marks(service, thread) if named or rolls_back or start.kind == "go_on" else []
    mark = history.find(marks, named) if named else None
    if rolls_back and mark is None:
        mark = next((each for each in marks if each.run_id != thread.run_id), history.find([], history.ORIGIN))
    elif start.kind == "go_on":
        mark = mark or next(iter(marks), history.find([], history.ORIGIN))
    elif marks and mark == marks[0]:
        mark = None
    if mark is None:
        said = (await state_of(service, client.caller, thread.run_id)).said if thread.run_id else frozenset()
        # The run that is going may yet add a message whose id its user has seen in a stream.
        return Opening(replace(start, keeps_history=is_busy and not client.caller.is_admin), input, said)
    if mark.checkpoint is None:  # An agent goes back by whole turns.
        if start.kind != "go_on":
            raise Unsupported(
                "An agent takes a new message only between its turns. Use the checkpoint before this one."
            )
        start, input = replace(start, kind="input"), (await service.runner.get(mark.run_id)).input
        mark = history.find(marks, mark.parent_id or history.ORIGIN)
    snapshot = await history.at(service, mark)
    if (
        start.kind == "go_on"
        and (start.goto or input)
        and not history.workflow_of(service, thread.metadata.get("graph_id", ""))
    ):
        raise Unsupported("A command's goto and update need a graph that has run on this thread. Send an input.")
    if start.kind == "go_on" and not (snapshot.tasks or start.goto or input):
        raise InvalidInput("The run has no input, and no node is due. Send an input, or a command with a resume.")
    is_midway = not mark.is_last or (start.kind != "input" and start != ROLLBACK)
    if is_midway and not client.caller.is_admin:
        await _check_passes_no_decision(client, marks, mark, snapshot.source)
    start = replace(start, checkpoint=mark.checkpoint, after=mark.position, is_midway=is_midway)
    return Opening(start, input, snapshot.said)


async def _check_passes_no_decision(client: Client, marks: list[Mark], mark: Mark, source: str) -> None:
    """Refuse to go on from the middle of a run that needed a decision, or a user could skip it or use it twice."""
    service, runner = client.service, client.service.runner
    if source == "input" or (
        mark.parent_id and (await history.at(service, history.find(marks, mark.parent_id))).source == "input"
    ):
        return  # No node has run yet.
    start = Start.of(await service.read(lambda tx: read_value(tx, mark.run_id, START_VALUE)))
    recorded = {call.tool for call in await runner.tool_calls(mark.run_id)}

    def guards_a_node(request: Request) -> bool:
        """A tool needs no such care: its call is on the record, and asks before it runs again."""
        is_for_user = request.kind == "question" and request.workflow in client.caller.user_interrupts
        is_about_a_tool = request.tool is not None and (request.tool in recorded or request.state != "approved")
        return request.about in ("interrupt", "step") and not (is_for_user or is_about_a_tool)

    if start.kind == "update" or start.passes_breakpoint or any(map(guards_a_node, await runner.requests(mark.run_id))):
        raise Forbidden(
            "Only an admin may go on from the middle of a run that needed a person's decision. "
            "Send the message again, or edit it."
        )


async def newest_checkpoint(client: Client, thread: Thread) -> str | None:
    def look(tx: Tx) -> str | None:
        row = thread.run_id and threads.newest_checkpoint(tx, find_run(tx, thread.run_id))
        return row["id"] if row else None

    return await client.service.read(look)
