"""`Agent`: five nodes over a conversation.

START → plan → execute → observe → reflect ─┬→ plan
                  ↑                         ├→ END
                  └──────── approve ←───────┘
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Self

from langchain_core.messages import BaseMessage, HumanMessage
from langgraph.graph import END, START, StateGraph
from langgraph.pregel import Pregel
from pydantic import BaseModel

from waypost.approvals import Approval
from waypost.engine.bridge import blocking
from waypost.engine.control_flow import Parked
from waypost.engine.scope import Scope, current, current_scope
from waypost.engine.services import Services
from waypost.errors import InvalidInput
from waypost.graphs import conversation, openings, options, turns
from waypost.graphs.definition import Definition
from waypost.graphs.versions import Versions, changes_for, fingerprint
from waypost.models.choice import Model
from waypost.nodes.approve import approve
from waypost.nodes.execute import execute
from waypost.nodes.guards import Guard
from waypost.nodes.observe import observe
from waypost.nodes.plan import plan
from waypost.nodes.reflect import reflect
from waypost.nodes.spec import Crew, Finished
from waypost.nodes.state import AgentInput, AgentOutput, AgentState
from waypost.patches.own_nodes import OwnNode, lean
from waypost.plain import digest, dumps
from waypost.records import Limits
from waypost.spelling import checks_options
from waypost.storage import steps
from waypost.storage.copies import VERSION
from waypost.storage.database import Tx
from waypost.storage.fenced import FencedCheckpointer
from waypost.storage.resting import waits_in
from waypost.tools.definition import Tool, ToolLike
from waypost.tools.toolbox import ToolSource

if TYPE_CHECKING:
    from waypost.memory.knowledge import Knowledge

Graph = StateGraph[Any, None, Any, Any]
NO_STEP_LIMIT = 2**31  # `Limits` bound an agent, not LangGraph's count of steps.


class _Picks(dict[str, asyncio.Future[Any]]):
    """The versions of a run's nested agents. Parallel tasks of one agent share one."""


@checks_options
class Agent(Definition):
    """A model with tools, which plans, acts, and waits for people where it must.

    Args:
        name: What runs, commands and the API call it.
        model: An `init_chat_model` string, a chat model, or `Models`.
        instructions: Text, in which `{name}` is filled from the run's context, or a function of the `ToolContext`.
        tools: Waypost's tools, plain functions, LangChain tools and `MCP` servers.
        description: What a supervisor is told about it.
        output: A Pydantic model that the answer must fit.
        planning: "auto" offers the model a plan, "always" requires one, "never" offers none.
        review: "plan", "answer" or both, for a person to sign off.
        approvers: The `Approval` that such a review needs.
        questions: Whether it may stop to ask the user. By default it may if it has tools.
        examples: Exchanges that come before every conversation, as messages or lists of messages.
        guards: Checks on its input and its answer.
        limits: Bounds on each run.
        memory: Whether it recalls and learns about the run's user, across threads.
        knowledge: Documents that it can search.
        versions: A TOML file of versions, which is read again whenever it changes.
    """

    kind = "agent"
    is_agent = True

    def __init__(
        self,
        name: str,
        *,
        model: Model,
        instructions: str | Callable[..., Any] = "",
        tools: Iterable[ToolLike | ToolSource] = (),
        description: str = "",
        output: type[BaseModel] | None = None,
        planning: Literal["auto", "always", "never"] = "auto",
        review: Iterable[str] = (),
        approvers: Approval | None = None,
        questions: bool | None = None,
        examples: Iterable[Any] = (),
        guards: Iterable[Guard] = (),
        limits: Limits = Limits(),  # noqa: B008 (it is frozen)
        memory: bool = False,
        knowledge: "Knowledge | None" = None,
        versions: str | PathLike[str] | None = None,
    ) -> None:
        super().__init__(name, description, limits)
        self.model, self.instructions, self.output = model, instructions, output
        self.has_memory = memory
        self.tools = options.as_tools(tools)
        self._given: dict[str, Any] = {
            "model": model, "instructions": instructions, "tools": self.tools, "description": description,
            "output": output, "planning": planning, "review": options.listed(review), "questions": questions,
            "examples": options.listed(examples), "guards": options.listed(guards), "limits": limits,
            "memory": memory, "knowledge": knowledge, "versions": versions, "approvers": approvers,
        }  # fmt: skip
        self.spec = options.as_spec(name, self._given, self._crew())
        self.names_a_model = self.spec.models.has_names
        self.versions = Versions(versions, self._given) if versions else None
        self._kept: dict[str, Self] = {}
        self._untraced = self._compile_untraced()

    def graph(self, *, then: str = END) -> Graph:
        """A new LangGraph `StateGraph` over `messages`. `then` names a node that you add, to run after the answer."""
        graph = self._new_graph()
        self._add(graph, "plan", plan)
        self._add_execute(graph)
        self._add(graph, "observe", observe)
        self._add(graph, "reflect", reflect, then, destinations=("plan", "approve", then))
        self._add(graph, "approve", approve)
        graph.add_edge(START, "plan")
        graph.add_edge("plan", "execute")
        graph.add_edge("observe", "reflect")
        graph.add_edge("approve", "execute")
        return graph

    def replace(self, **changes: Any) -> Self:
        """A copy with some arguments changed."""
        return type(self)(changes.pop("name", self.name), **(self._given | changes))

    def _compile_untraced(self) -> Pregel[Any, Any, Any, Any]:
        graph = Agent.graph(self)
        graph.edges.remove(("plan", "execute"))
        nodes = {name: node.runnable.afunc for name, node in graph.nodes.items()}  # type: ignore[union-attr]
        return lean(graph.compile(name=self.name), nodes | {"plan": partial(turns.take_turns, self.spec, nodes)})

    def _new_graph(self) -> Graph:
        return StateGraph(AgentState, input_schema=AgentInput, output_schema=AgentOutput)

    def _add_execute(self, graph: Graph) -> None:
        self._add(graph, "execute", execute)
        graph.add_edge("execute", "observe")

    def _add(self, graph: Graph, name: str, node: Callable[..., Any], *args: Any, **more: Any) -> None:
        more.setdefault("input_schema", graph.state_schema)

        async def at_its_version(state: Any) -> Any:
            return await node((await self._in(current_scope(f"The graph of {self.name}"))).spec, *args, state)

        work = at_its_version if self.versions else partial(node, self.spec, *args)

        def from_sync_graph(state: Any) -> Any:
            return blocking(
                current_scope(f"The graph of {self.name}").attempt, "graph.ainvoke(...)", lambda: in_any_graph(state)
            )

        async def in_any_graph(state: Any) -> Any:
            if name == "reflect" and (scope := current.get()) and scope.is_subgraph:
                self.note_use(scope)
            return await work(state)

        runnable = OwnNode(from_sync_graph, in_any_graph, name=name, trace=False)
        runnable.agent = self
        graph.add_node(name, runnable, **more)

    async def _in(self, scope: Scope) -> Self:
        """This agent at its version. Inside a team or a workflow, that is chosen when the run first comes to it."""
        attempt, versions = scope.attempt, self.versions
        if versions is None or scope.is_whole_run:
            return self

        name = f"{VERSION}:{scope.worker or ''}:{self.name}:{versions.path.name}"

        async def pick() -> Any:
            is_eval = attempt.services.intercept is not None
            return versions.pick(attempt.user, versions.file.live if is_eval else None)

        if name not in (picks := attempt.local(_Picks)):
            picks[name] = asyncio.ensure_future(Scope(attempt).once(name, pick, VERSION))
        return self.at((await asyncio.shield(picks[name]))[1])

    def as_it_ran(self, tx: Tx, run_id: str) -> Self:
        """This agent at the version that `_in` chose for it in a run."""
        if self.versions is None:
            return self
        ending, kept = f":{self.name}:{self.versions.path.name}", steps.values(tx, run_id, VERSION)
        return next((self.at(entry.result[1]) for entry in kept if entry.key.endswith(ending)), self)

    def _crew(self) -> Crew | None:
        return None

    @property
    def compiled(self) -> Pregel[Any, Any, Any, Any]:
        return self._compiled

    @cached_property
    def _compiled(self) -> Pregel[Any, Any, Any, Any]:
        return Agent.graph(self).compile(name=self.name)

    @property
    def has_own_nodes(self) -> bool:
        return False

    async def advance(self, scope: Scope, input: Any) -> Finished:
        if (versioned := await self._in(scope)) is not self:
            return await versioned.advance(scope, input)
        scope = scope.limited(self.name, self.limits) if scope.place else scope
        saver, _ = await self._open(scope, self.codec, buffered=True)
        if openings.start_of(scope).kind == "update":
            return await self._update(scope, saver, input["messages"])
        opening = (
            None if saver.begun else {"messages": await conversation.opening(scope, saver.state, input["messages"])}
        )
        scope.attempt.local(turns.Savers)[scope.place] = saver
        graph = copy(self._compiled if scope.attempt.traced else self._untraced)  # Its own `copy` validates it again.
        graph.checkpointer = saver
        with self._running(scope) as config:
            config["recursion_limit"] = NO_STEP_LIMIT
            async for _ in graph.astream(opening, config, stream_mode=[], durability="sync"):
                pass
        if pauses := saver.stopped():
            raise Parked(waits_in(pauses))
        output = saver.state["output"]
        if not scope.place:
            scope.attempt.keep_output(self.codec, output, is_state=False)
        return Finished(output, saver.state["messages"], lambda: output)

    async def _update(self, scope: Scope, saver: FencedCheckpointer, said: list[BaseMessage]) -> Finished:
        """Add messages to the thread, or replace those with the same ids."""
        if not saver.begun:
            messages = conversation.announced(scope, [*await conversation.closings(scope, saver.state), *said])
            await self._compiled.copy({"checkpointer": saver}).aupdate_state(saver.root, {"messages": messages}, START)
        return Finished(None, saver.state["messages"], lambda: None)

    def accept(self, input: Any) -> Any:
        return {"messages": conversation.accept(self.name, input, self.limits.prompt_tokens)}

    def accept_update(self, values: Any) -> Any:
        return {"messages": []} if values is None else self.accept(values)

    def briefed(self, task: str, history: list[BaseMessage]) -> Any:
        return {"messages": [*history, HumanMessage(task, id=digest(task, len(history)))]}

    def check(self, services: Services, user: str | None, context: Mapping[str, Any], needs_price: bool) -> None:
        if self.spec.memory and user is None:
            raise InvalidInput(f"{self.name} has memory=True, so its runs need a user. Give one with user= or --user.")
        self.spec.instructions.check(user, context)
        services.gateway.check(self.spec.models, needs_price=needs_price or self.limits.cost is not None)

    def pin(self, user: str | None, version: str | None) -> tuple[str | None, dict[str, Any] | None]:
        if self.versions:
            return self.versions.pick(user, version)
        if version not in (None, self._fingerprint):
            raise InvalidInput(f"{self.name} has no version {version!r}: it has no file of versions.")
        return self._fingerprint, None

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self.spec)

    def at(self, settings: dict[str, Any] | None) -> Self:
        if not settings:
            return self
        if (key := digest(settings)) not in self._kept:
            self._kept[key] = self.replace(**changes_for(settings, self._given), versions=None)
            self._offer_by_name()
        return self._kept[key]

    @property
    def makes_tools(self) -> bool:
        return bool(self.spec.sources)

    def tool_names(self) -> set[str] | None:
        return None if self.spec.sources else set(self.spec.toolbox.by_name)

    def with_model(self, model: Any) -> Self:
        return self.replace(model=model, versions=None)

    def typed(self, report: Any) -> Any:
        return self.output.model_validate_json(dumps(report)) if self.output else report

    def tool_at(self, worker: str | None, name: str) -> Tool | None:
        tools = {} if worker else self.spec.toolbox.by_name
        return tools[name] if self.spec.sources else tools.get(name)
