"""What Waypost reads from a user's compiled graph: its inputs, the classes in its state, its agents and its tools."""

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage
from langgraph.graph import StateGraph, add_messages
from langgraph.pregel import Pregel
from pydantic import BaseModel

from waypost.errors import InvalidInput
from waypost.graphs.state_types import classes_in
from waypost.memory.history import as_messages
from waypost.patches.own_nodes import OwnNode
from waypost.storage.states import Codec


class Built:
    """`owner` is the workflow's name, and `types` are more classes that its state may hold."""

    def __init__(self, owner: str, graph: Any, types: Iterable[type]) -> None:
        compiled = graph.compile() if isinstance(graph, StateGraph) else graph
        if not isinstance(compiled, Pregel):
            raise InvalidInput(f"Workflow {owner} needs a LangGraph graph, not a {type(graph).__name__}.")
        self._owner = owner
        self.graph: Pregel[Any, Any, Any, Any] = compiled.copy({"checkpointer": None})
        graphs = [compiled, *(inner for _, inner in compiled.get_subgraphs(recurse=True) if isinstance(inner, Pregel))]
        self.codec = Codec(classes_in(graphs, list(types)))
        nodes = [node.bound for each in graphs for node in each.nodes.values()]
        self.agents = list(dict.fromkeys(node.agent for node in nodes if isinstance(node, OwnNode)))
        self.tool_names = {name for node in nodes for name in getattr(node, "tools_by_name", ())}
        outputs = compiled.output_channels
        self.hidden = frozenset(() if isinstance(outputs, str) else compiled.channels.keys() - set(outputs))
        """The keys of its state that its output leaves out."""
        builder = getattr(compiled, "builder", None)
        self.inputs: Mapping[str, Any] | None = builder and builder.schemas[builder.input_schema]

    @cached_property
    def readable(self) -> Pregel[Any, Any, Any, Any]:
        """The graph without its nodes' checks of their input, so that a state which they refused can be shown."""
        return self.graph.copy(
            {"nodes": {name: each.copy({"mapper": None}) for name, each in self.graph.nodes.items()}}
        )

    def accept(self, input: Any) -> Any:
        """Text or messages go to the state's `messages`, or without those to its `task`."""
        inputs, name = self.inputs, self._owner
        if inputs is None or "__root__" in inputs:
            return input
        if isinstance(input, str | list | tuple | BaseMessage):
            if "messages" not in inputs and not ("task" in inputs and isinstance(input, str)):
                raise InvalidInput(
                    f"{name} has no `messages` or `task` to put text in. Give a dict of: {', '.join(inputs)}."
                )
            input = {"messages" if "messages" in inputs else "task": input}
        if isinstance(input, Mapping):
            if unknown := [key for key in input if key not in inputs]:
                raise InvalidInput(f"{name} has no input {unknown[0]!r}. It takes: {', '.join(inputs)}.")
            if getattr(inputs.get("messages"), "operator", None) is add_messages and "messages" in input:
                return {**input, "messages": as_messages(input["messages"], f"The input of {name}")}
            if isinstance(input.get("messages"), str):
                return {**input, "messages": [HumanMessage(input["messages"])]}
        return input

    def context(self, given: Mapping[str, Any], configurable: Mapping[str, Any]) -> Any:
        """As on LangGraph's server, a context is built from its defaults, and takes its fields from `configurable`."""
        schema: Any = self.graph.context_schema
        if schema is None:
            return dict(given) or None
        fields = getattr(schema, "model_fields", None) or getattr(schema, "__dataclass_fields__", None)
        names = fields or getattr(schema, "__annotations__", {})
        values = {name: value for name, value in configurable.items() if name in names} | dict(given)
        if dataclasses.is_dataclass(schema):  # A dataclass refuses unknown fields.
            values = {name: value for name, value in values.items() if name in names}
        if values or not (dataclasses.is_dataclass(schema) or issubclass(schema, BaseModel)):
            return values
        with suppress(TypeError, ValueError):  # It has a field with no default, which its nodes may not read.
            return schema()
        return None
