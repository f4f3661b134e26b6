"""A workflow's drawing and its JSON Schemas, as LangGraph's clients read them."""

from collections.abc import Callable
from typing import Any

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.pregel import Pregel
from pydantic import PydanticUserError, TypeAdapter

from waypost.graphs.definition import Definition
from waypost.graphs.workflow import Workflow


def drawing(definition: Definition, depth: int) -> dict[str, Any]:
    """With subgraphs opened to this depth, where True means all."""
    diagram = definition.compiled.get_graph(xray=depth) if depth else definition.diagram()
    return {
        "nodes": [{"id": id, "name": node.name, "data": {"name": node.name}} for id, node in diagram.nodes.items()],
        "edges": [
            {"source": edge.source, "target": edge.target, "conditional": edge.conditional}
            | ({} if edge.data is None else {"data": str(edge.data)})
            for edge in diagram.edges
        ],
    }


def schemas(definition: Definition) -> dict[str, Any]:
    """An agent or a team shows its clients only messages."""
    chat = StateGraph(MessagesState).add_node("agent", lambda _: None).add_edge(START, "agent")
    return _of_graph(definition.name, definition.compiled if isinstance(definition, Workflow) else chat.compile())


def subgraphs(definition: Definition, namespace: str | None, recurse: bool) -> dict[str, Any]:
    found = definition.compiled.get_subgraphs(namespace=namespace, recurse=recurse)
    return {name: _of_graph(name, graph) for name, graph in found if isinstance(graph, Pregel)}


def _of_graph(name: str, graph: Pregel[Any, Any, Any, Any]) -> dict[str, Any]:
    state = getattr(getattr(graph, "builder", None), "state_schema", None)
    context = _or_none(graph.get_context_jsonschema)
    return {
        "graph_id": name,
        "input_schema": _or_none(graph.get_input_jsonschema),
        "output_schema": _or_none(graph.get_output_jsonschema),
        "state_schema": state and _or_none(lambda: TypeAdapter(state).json_schema()),
        "config_schema": context,
        "context_schema": context,
    }


def _or_none(make: Callable[[], Any]) -> Any:
    """A schema may name a type that JSON Schema cannot describe."""
    try:
        return make()
    except PydanticUserError:
        return None
