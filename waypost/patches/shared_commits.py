"""Which of a workflow's writes and checkpoints need no commit of their own. A turn of `create_agent` then takes two.

A node's end is committed before more of the user's code runs, since the node may have had effects of its own.
A `ToolNode` with no middleware has none: all that it does is on the record.
"""

from typing import Any

from langgraph.checkpoint.serde.types import TASKS
from langgraph.constants import START
from langgraph.prebuilt import ToolNode

from waypost.engine.attempt import Attempt
from waypost.storage.fenced import FencedCheckpointer


def after_input(loop: Any) -> None:
    """A run has its input stored, so the checkpoint of that can go with the next."""
    if isinstance(saver := loop.checkpointer, FencedCheckpointer) and loop.checkpoint_metadata["source"] == "input":
        saver.may_wait.add(loop.checkpoint["id"])


def before_step(loop: Any, attempt: Attempt) -> None:
    """The writes of a step's only node go with the checkpoint, which follows them at once."""
    if isinstance(saver := loop.checkpointer, FencedCheckpointer):
        loop.waypost_commits = attempt.journal.commits
        if len(loop.tasks) == 1:
            saver.may_wait.update(loop.tasks)


def after_step(loop: Any, attempt: Attempt) -> None:
    """A checkpoint before tools goes with their first intent, and one after them with whatever is committed next."""
    saver = loop.checkpointer
    if not isinstance(saver, FencedCheckpointer) or saver.keeps_steps or attempt.is_from_first_release:
        return
    due = {node for channel in loop.updated_channels or () for node in loop.trigger_to_nodes.get(channel, ())}
    due |= {send.node for send in loop.channels[TASKS].get()} if loop.channels[TASKS].is_available() else set()
    # If the tools committed nothing, the checkpoint before them is still waiting.
    ran = {task.name for task in loop.tasks.values()} if attempt.journal.commits > loop.waypost_commits else set()
    # The run's input is stored already, and its end is committed next.
    is_first_or_last = not (loop.is_nested or loop.waypost.scope.place) and (not due or _only_took_input(loop))
    if is_first_or_last or _are_all_recorded(loop, due) or _are_all_recorded(loop, ran):
        saver.may_wait.add(loop.checkpoint["id"])


def is_model_node(node: Any) -> bool:
    """Whether this is the model node of `create_agent`, which does nothing with a reply but return it."""
    return getattr(getattr(node, "afunc", None), "__module__", None) == "langchain.agents.factory"


def _only_took_input(loop: Any) -> bool:
    """Whether no code of the user's but a reducer has run yet, which is so if no edge from the start is conditional."""
    return loop.waypost.upcoming == [START] and len(loop.nodes[START].flat_writers) == 1


def _are_all_recorded(loop: Any, names: set[str]) -> bool:
    return bool(names) and all(is_plain_tool_node(loop.nodes.get(name)) for name in names)


def is_plain_tool_node(node: Any) -> bool:
    """Whether this is LangGraph's own `ToolNode` with no middleware, which does nothing but call its tools."""
    tools = node and node.bound
    return type(tools) is ToolNode and tools._wrap_tool_call is None and tools._awrap_tool_call is None
