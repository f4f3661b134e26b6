"""`Team`: an agent whose tools include its workers. `execute` sends each task to a `delegate` node."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from langchain_core.runnables.graph import Graph as Diagram
from langgraph.graph import StateGraph

from waypost.engine.services import Services
from waypost.errors import InvalidInput
from waypost.graphs.agent import Agent, Graph
from waypost.graphs.definition import Definition
from waypost.graphs.options import listed
from waypost.models.choice import Model
from waypost.nodes.builtins import ANSWER, BUILTINS
from waypost.nodes.delegate import Assignment, delegate, worker_gone
from waypost.nodes.execute import execute_or_delegate
from waypost.nodes.spec import Crew
from waypost.nodes.state import AgentInput, AgentOutput, TeamState
from waypost.tools.definition import Tool
from waypost.tools.toolbox import wire_name


class Team(Agent):
    """A supervisor over agents, teams or workflows. It takes every argument of `Agent` too.

    Args:
        workers: Those to whom it gives tasks. Its model sees each as a tool.
        parallel: How many tasks run at once.
        retries: How often a failed task is tried again before a person is asked.
        revisions: How often one result may be sent back, by the supervisor or by `check`.
        check: `check(worker, task, result)` returns None if the result will do, else what is wrong with it.
        optional: The names of the workers whose tasks a person may give up without failing the run.
    """

    kind = "team"

    def __init__(
        self,
        name: str,
        *,
        model: Model,
        workers: Iterable[Definition],
        parallel: int = 8,
        retries: int = 2,
        revisions: int = 2,
        check: Callable[..., Any] | None = None,
        optional: Iterable[str] = (),
        **options: Any,
    ) -> None:
        self.workers: tuple[Definition, ...] = listed(workers)
        if not self.workers or not all(isinstance(worker, Definition) for worker in self.workers):
            raise InvalidInput(f"Team {name} needs workers, each an Agent, a Team or a Workflow.")
        names = [worker.name for worker in self.workers]
        if twice := next((each for each in names if names.count(each) > 1 or each in (*BUILTINS, ANSWER)), None):
            raise InvalidInput(f"Team {name} has two workers or tools named {twice}. Rename one.")
        if unknown := sorted(set(listed(optional)) - set(names)):
            raise InvalidInput(
                f"Team {name} has no worker {unknown[0]!r} to make optional. It has: {', '.join(names)}."
            )
        if (
            not all(type(count) is int for count in (parallel, retries, revisions))
            or min(parallel - 1, retries, revisions) < 0
        ):
            raise InvalidInput(
                f"Team {name} needs whole numbers: parallel of 1 or more, retries and revisions of 0 or more."
            )
        called = {wire_name(worker.name, names): worker for worker in self.workers}
        self._rules = Crew(called, parallel, retries, revisions, frozenset(listed(optional)), check)
        super().__init__(name, model=model, **options)
        self._given |= {
            "workers": self.workers,
            "parallel": parallel,
            "retries": retries,
            "revisions": revisions,
        }
        self._given |= {"check": check, "optional": self._rules.optional}

    def _crew(self) -> Crew:
        return self._rules

    def _new_graph(self) -> Graph:
        return StateGraph(TeamState, input_schema=AgentInput, output_schema=AgentOutput)

    def _add_execute(self, graph: Graph) -> None:
        self._add(graph, "execute", execute_or_delegate, destinations=("delegate", "observe"))
        self._add(graph, "delegate", delegate, input_schema=Assignment)
        graph.add_edge("delegate", "observe")

    def check(self, services: Services, user: str | None, context: Mapping[str, Any], needs_price: bool) -> None:
        super().check(services, user, context, needs_price)
        for worker in self.workers:
            worker.check(services, user, context, needs_price or self.limits.cost is not None)

    def diagram(self) -> Diagram:
        drawn = super().diagram()
        for number, worker in enumerate(self.workers):
            node = drawn.add_node(None, f"worker_{number}")
            drawn.nodes[node.id] = node._replace(name=worker.name)
            drawn.add_edge(drawn.nodes["delegate"], node, conditional=True)
        return drawn

    def tool_at(self, worker: str | None, name: str) -> Tool | None:
        if not worker:
            return super().tool_at(None, name)
        first, _, rest = worker.partition("/")
        if (found := next((each for each in self.workers if each.name == first), None)) is None:
            raise worker_gone(self.name, first)
        return found.tool_at(rest, name)

    def tool_names(self) -> set[str] | None:
        names = [super().tool_names(), *(worker.tool_names() for worker in self.workers)]
        return None if None in names else {name for each in names for name in each or ()}

    def parts(self) -> Iterator[Definition]:
        yield self
        for worker in self.workers:
            yield from worker.parts()
