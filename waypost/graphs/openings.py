"""What a user's graph is first invoked with in a run."""

from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables.config import RunnableConfig
from langgraph.channels.delta import DeltaChannel
from langgraph.types import Command, Send

from waypost.engine.scope import Scope
from waypost.errors import InvalidInput
from waypost.graphs import conversation, snapshots
from waypost.graphs.built import Built
from waypost.plain import digest, loads
from waypost.storage import branches
from waypost.storage.branches import CONFIG_VALUE, START_VALUE, Start
from waypost.storage.database import Tx
from waypost.storage.fenced import FencedCheckpointer


def start_of(scope: Scope) -> Start:
    """How the run was asked to start. A nested graph always starts with its input."""
    return Start.of(None if scope.place else scope.attempt.values.get(START_VALUE))


def config_of(scope: Scope) -> RunnableConfig:
    """The metadata, tags and `recursion_limit` that the run's client gave."""
    given: RunnableConfig | None = None if scope.place else loads(scope.attempt.values.get(CONFIG_VALUE))
    return given or {}


async def of_graph(scope: Scope, built: Built, saver: FencedCheckpointer, input: Any) -> Any:
    """Usually the input, after results for the calls that the thread's last run left open."""
    start = start_of(scope)
    if start.kind == "go_on":
        return Command(update=input, goto=_targets(built, start.goto)) if input or start.goto else None
    input = built.accept(input)
    if not (isinstance(input, dict) and isinstance(said := input.get("messages"), list)):
        return input
    db, thread, at, state = (
        scope.attempt.services.store.db,
        scope.attempt.journal.thread_id,
        saver.checkpoint_id,
        saver.state,
    )
    if at and isinstance(built.graph.channels.get("messages"), DeltaChannel):
        state = (await snapshots.read(built, db, thread, at, so_far=False)).values
    if start.keeps_history:
        taken = snapshots.message_ids(state)
        said = [_without_id(each) if snapshots.message_ids({"messages": [each]}) & taken else each for each in said]
    if not (closed := await conversation.closings(scope, state)):
        return input | {"messages": said}
    if at and not scope.attempt.is_from_first_release:
        closed = await conversation.closings(scope, state, await db.read(lambda tx: _unapproved(tx, thread, at)))
        # A call may have finished beside the one that the run stopped at. Told so, the model need not make it again.
        later = (await snapshots.read(built, db, thread, at, so_far=True)).values["messages"][len(state["messages"]) :]
        finished = {_call_answered_by(each): each for each in later}
        closed = [finished.get(_call_answered_by(each), each) for each in closed]
        if finished:  # Keep its other updates too, such as a file that it wrote to the state.
            saver.keep_finished({*built.graph.stream_channels_list} - {"messages"})
    # A client that runs a tool itself sends the result, and providers refuse two for one call.
    answered = {_call_answered_by(each) for each in said}
    return input | {"messages": [*(each for each in closed if _call_answered_by(each) not in answered), *said]}


def _unapproved(tx: Tx, thread_id: str, checkpoint_id: str) -> set[str]:
    """The calls whose approval was still open when the run of this checkpoint ended."""
    asked = [each for each in branches.requests_at(tx, thread_id, checkpoint_id) if each.kind == "approval"]
    decided = {digest(each.tool, each.args) for each in asked if each.state != "closed"}
    return {digest(each.tool, each.args) for each in asked} - decided


def _call_answered_by(message: Any) -> Any:
    return message.get("tool_call_id") if isinstance(message, dict) else getattr(message, "tool_call_id", None)


def _without_id(message: Any) -> Any:
    return message.model_copy(update={"id": None}) if isinstance(message, BaseMessage) else message | {"id": None}


def _targets(built: Built, goto: Any) -> list[str | Send]:
    """Check the nodes that a command goes to. LangGraph would skip an unknown one in silence."""
    targets: list[str | Send] = []
    for each in goto if isinstance(goto, list) else [goto] if goto else []:
        node = each.get("node") if isinstance(each, dict) else each
        if not (isinstance(node, str) and node in built.graph.nodes):
            raise InvalidInput(f"The graph has no node {node!r} to go to. Choose from: {', '.join(built.graph.nodes)}.")
        targets.append(Send(node, each.get("input")) if isinstance(each, dict) else node)
    return targets


def breakpoints(own: Any, added: list[str] | str) -> Any:
    """A client can add to a graph's breakpoints, and cannot take any away."""
    return "*" if "*" in (own, added) else [*own, *added]
