"""Small graphs for the tests of workflows."""

import operator
from typing import Annotated, Any, TypedDict

from langgraph.graph import START, StateGraph

from waypost import Workflow


class State(TypedDict, total=False):
    task: str
    log: Annotated[list, operator.add]
    held: Any


def chain(*nodes, state=State, **options):
    return Workflow("flow", StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0].__name__), **options)
