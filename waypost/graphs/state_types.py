"""The classes that a graph's state may hold. Only these are rebuilt from what is stored."""

import dataclasses
from collections.abc import Iterable, Iterator
from enum import Enum
from types import FunctionType
from typing import Any

from langgraph._internal._serde import _collect_from_type
from langgraph.pregel import Pregel
from pydantic import BaseModel


def classes_in(graphs: Iterable[Pregel[Any, Any, Any, Any]], more: Iterable[type]) -> list[type]:
    """Those that the graphs' schemas or `more` name, at any depth."""
    named: list[Any] = list(more)
    for graph in graphs:
        named += getattr(getattr(graph, "builder", None), "schemas", ())
        named += [getattr(channel, "ValueType", None) for channel in graph.channels.values()]
        if "structured_response" in graph.channels and (model := graph.nodes.get("model")):
            named += _response_formats(getattr(model.bound, "afunc", None), set())
    seen: set[Any] = set()
    for each in named:
        _collect_from_type(each, set(), seen, set())
    found = (each for each in seen if isinstance(each, type))
    return [*more, *(cls for cls in found if issubclass(cls, BaseModel | Enum) or dataclasses.is_dataclass(cls))]


def _response_formats(function: Any, visited: set[int]) -> Iterator[Any]:
    """`create_agent` keeps its `response_format` nowhere but in the closure of its model node."""
    if not isinstance(function, FunctionType) or id(function) in visited:
        return
    visited.add(id(function))
    for cell in function.__closure__ or ():
        try:
            value = cell.cell_contents
        except ValueError:  # A variable that was never set.
            continue
        if type(value).__module__ == "langchain.agents.structured_output":
            yield getattr(value, "schema", None)
        yield from _response_formats(value, visited)
