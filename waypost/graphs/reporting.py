"""Keeping what a user's graph streams as events, so that any process can stream it, and again after a drop."""

from collections.abc import Collection
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.types import INTERRUPT

from waypost import payloads
from waypost.engine.scope import Scope
from waypost.graphs.built import Built
from waypost.nodes.drafts import without_drafts
from waypost.plain import shown
from waypost.storage.runs import STEPS, SUBGRAPHS
from waypost.telemetry.masking import mask_secrets


class Reporter:
    """`kept` is the run's stream modes. The graph's own values are not repeated here: they are in its checkpoints."""

    def __init__(self, scope: Scope, built: Built, kept: Collection[str]) -> None:
        self._scope, self._hidden = scope, built.hidden
        self.modes: Any = ["values", *("tasks" if mode == STEPS else mode for mode in kept if mode != SUBGRAPHS)]
        # An agent's state holds its prompt and its unreviewed answers.
        self.follows_subgraphs = SUBGRAPHS in kept and not built.agents

    def report(self, namespace: tuple[str, ...], mode: str, data: Any) -> None:
        refs = None
        if mode == "updates":
            data = {node: self._visible(update) for node, update in data.items() if not node.startswith("__")}
        elif mode == "values":
            data, refs = self._packed(self._visible(data))
        elif mode == "tasks":
            if data.get("interrupts"):
                return  # It has not ended, and begins again after the pause.
            mode, data = _task(data)
        if namespace or mode not in ("updates", "custom"):
            self._scope.emit(payloads.Stream(mode=mode, namespace=list(namespace), value=shown(data), refs=refs))
        else:
            self._scope.emit((payloads.Updates if mode == "updates" else payloads.Custom)(value=shown(data)))
        self._scope.attempt.flush_soon()

    def _visible(self, values: Any) -> Any:
        """A subgraph shares keys with its parent, and must not show those that the parent's output leaves out."""
        if isinstance(values, list):
            return [self._visible(each) for each in values]
        if not isinstance(values, dict):
            return values
        return without_drafts({key: value for key, value in values.items() if key not in (*self._hidden, INTERRUPT)})

    def _packed(self, values: Any) -> tuple[Any, list[str] | None]:
        """A conversation is stored once, however many steps show it."""
        said = values.get("messages") if isinstance(values, dict) else None
        if not (isinstance(said, list) and all(isinstance(each, BaseMessage) for each in said)):
            return values, None
        stored = self._scope.attempt.journal.message_refs
        return values | {"messages": None}, stored.fold(stored.refs(said))


def _task(data: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A task's event, without its input and result. Those are the state before it and its update."""
    named = {"id": data["id"], "name": data["name"]}
    if "triggers" in data:
        return "task", named | {"triggers": data["triggers"]}
    return "task_result", named | {"error": data["error"] and mask_secrets(str(data["error"]))}
