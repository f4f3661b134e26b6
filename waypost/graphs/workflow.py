"""`Workflow`: a user's own LangGraph graph, with leases, the inbox, events and limits."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import Any, cast

from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.runnables.config import merge_configs
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.errors import GraphRecursionError
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command

from waypost.approvals import USER, Approval
from waypost.engine import failures
from waypost.engine.control_flow import Failed
from waypost.engine.graph_runs import GraphRun, changed_graph, node_at, pass_breakpoint
from waypost.engine.scope import Rules, Scope
from waypost.engine.services import Services
from waypost.errors import InvalidInput
from waypost.graphs import factories, openings
from waypost.graphs.auth_user import with_auth_user
from waypost.graphs.built import Built
from waypost.graphs.definition import Definition, configurable_of
from waypost.graphs.reporting import Reporter
from waypost.models.text import answer_text
from waypost.nodes.drafts import without_drafts
from waypost.nodes.spec import Finished
from waypost.patches.due_nodes import dropped_from_stored
from waypost.patches.nodes import GRAPH
from waypost.patches.shared_commits import is_plain_tool_node
from waypost.plain import check_name, digest, loads, plain
from waypost.records import Limits, declared_answer
from waypost.spelling import checks_options
from waypost.storage import requests
from waypost.storage.database import Tx
from waypost.storage.fenced import FencedCheckpointer
from waypost.storage.runs import STEPS, SUBGRAPHS, RunTx, kept_modes
from waypost.storage.states import Codec
from waypost.storage.steps import Entry
from waypost.tools import foreign, named_options
from waypost.tools.definition import Tool

STEPS_PER_TURN = 40
OVERTIME_SECONDS = 2.0
LIMITS = Limits(turns=250, seconds=3600, tokens=5_000_000)
"""A graph's turns are those of all the agents in it, so its limits are wider than one agent's."""

AnyGraph = StateGraph[Any, Any, Any, Any] | Pregel[Any, Any, Any, Any]


@checks_options
class Workflow(Definition):
    """Your own LangGraph graph, with its tool calls, model calls and questions on the record.

    Text or messages as input go to the graph's `messages`, or without those to its `task`.

    Args:
        name: What runs, commands and the API call it.
        graph: Any graph, compiled or not, or a factory of one. Waypost's checkpointer takes the place of its own.
        description: What a supervisor is told about it.
        limits: Bounds on each run: by default 250 turns, 3,600 seconds and 5,000,000 tokens.
        tools: Options of `tool()`, by the name of a tool that the graph calls.
        approvers: The `Approval` that its questions and breakpoints need, or a function from what is asked to one.
        types: The classes in its state that were defined in a function, and that its schema does not name.
        version: A run goes on only with the version that began it.
    """

    kind = "workflow"
    stream_modes = ("updates", "custom", STEPS, SUBGRAPHS)

    def __init__(
        self,
        name: str,
        graph: AnyGraph | Callable[..., Any],
        *,
        description: str = "",
        limits: Limits = LIMITS,
        tools: Mapping[str, Mapping[str, Any]] | None = None,
        approvers: Approval | Callable[[Any], Approval | None] | None = None,
        types: Iterable[type] = (),
        version: str | None = None,
    ) -> None:
        super().__init__(name, description, limits)
        if version is not None:
            check_name("version", version)
        if not (approvers is None or isinstance(approvers, Approval) or callable(approvers)):
            raise InvalidInput(f"The approvers of {name} must be an Approval, or a function that returns one.")
        self.pinned_version, self._approvers, self._types = version, approvers, list(types)
        self.tool_options = named_options.checked(name, tools)
        self._stand_ins = named_options.stand_ins(self.tool_options)  # After a restart, an undo is found through these.
        self._factory = graph if callable(graph) and not isinstance(graph, StateGraph | Pregel) else None
        self.codec = Codec(self._types)
        self._last_built: Built | None = None
        if self._factory is None:
            self._built = Built(name, graph, self._types)
            self.codec = self._built.codec
            named_options.refuse_unknown(f"The tools= of {name}", self.tool_options, self.tool_names())

    @cached_property
    def _built(self) -> Built:
        """For a factory, a graph that it made for a run, or else makes of an empty config. It is only described."""
        with ThreadPoolExecutor(1) as thread:
            return self._last_built or thread.submit(asyncio.run, self._make({})).result()

    async def _make(self, configurable: Mapping[str, Any]) -> Built:
        assert self._factory is not None
        config: Any = {"configurable": with_auth_user(configurable)}
        async with factories.made_by(self._factory, self.name, config, None, InMemoryStore()) as made:
            return Built(self.name, made, self._types)

    async def for_reading(self, configurable: Callable[[], Awaitable[Mapping[str, Any]]]) -> Built:
        """A graph whose channels can read this workflow's checkpoints. A factory is called only if it has made none."""
        if self._factory is None:
            return self._built
        self._last_built = self._last_built or await self._make(await configurable())
        return self._last_built

    @property
    def compiled(self) -> Pregel[Any, Any, Any, Any]:
        return self._built.graph

    def graph(self) -> Pregel[Any, Any, Any, Any]:
        """The compiled LangGraph graph."""
        return self.compiled

    @property
    def has_own_nodes(self) -> bool:
        return self._factory is not None or super().has_own_nodes

    @property
    def makes_tools(self) -> bool:
        return self._factory is not None

    def parts(self) -> Iterator[Definition]:
        yield self
        for agent in () if self._factory else self._built.agents:
            yield from agent.parts()

    def tool_names(self) -> set[str] | None:
        if self._factory:
            return None
        names = [self._built.tool_names, *(agent.tool_names() for agent in self._built.agents)]
        return None if None in names else {name for each in names for name in each or ()} or None

    def accept(self, input: Any) -> Any:
        if input is None or isinstance(input, Command):
            raise InvalidInput(f"{self.name} needs an input. To go on with a run, use resume, approve or answer.")
        return input if self._factory else self._built.accept(input)

    def without_unknown_keys(self, input: Any) -> Any:
        """The input without keys that the state lacks, which LangGraph ignores and chat UIs do send.

        If no key is known, the input stays as it is, and `accept` refuses it.
        """
        inputs = None if self._factory else self._built.inputs
        if not (inputs and isinstance(input, dict)):
            return input
        return {key: value for key, value in input.items() if key in inputs} or input

    def accept_update(self, values: Any) -> Any:
        return values

    def briefed(self, task: str, history: list[BaseMessage]) -> Any:
        if self._built.inputs and "messages" in self._built.inputs:
            return {"messages": [*history, HumanMessage(task, id=digest(task, len(history)))]}
        return self.accept(task)

    def check(self, services: Services, user: str | None, context: Mapping[str, Any], needs_price: bool) -> None:
        """A graph's models are known only when its nodes call them."""

    def pin(self, user: str | None, version: str | None) -> tuple[str | None, None]:
        if version not in (None, self.pinned_version):
            raise InvalidInput(f"{self.name} has no version {version!r} in this runner.")
        return self.pinned_version, None

    def check_stored(self, tx: Tx, thread_id: str, run_id: str) -> None:
        if self._factory is None and (node := dropped_from_stored(tx, self.compiled, thread_id, run_id)):
            raise changed_graph(run_id, self.name, node)

    def tool_of(self, call: Entry) -> Tool | None:
        """Only the graph's own `ToolNode` says, without running, which tool a call is for."""
        node = None if self._factory or call.parent else self.compiled.nodes.get(node_at(call.place or ""))
        if not is_plain_tool_node(node):
            raise LookupError(call.name)
        return foreign.recorded_as(cast(Any, node).bound.tools_by_name[call.name])

    async def advance(self, scope: Scope, input: Any) -> Finished:
        scope = scope.limited(self.name, self.limits) if scope.place else scope
        async with self._for_run(scope) as built:
            scope = self._under_rules(scope, built)
            saver, _ = await self._open(scope, built.codec, buffered=False)
            if (start := openings.start_of(scope)).kind == "update":
                return await self._update(scope, built, saver, input, start.as_node)
            is_let_pass = start.passes_breakpoint and scope.rules.approvers is None
            has_passed = await self._ask_what_stood(scope, built) if saver.begun else is_let_pass
            while True:
                graph = GraphRun(scope, resting=saver.resting, has_passed_breakpoint=has_passed)
                command = None if saver.begun else await openings.of_graph(scope, built, saver, input)
                if finished := await self._invoke(graph, built, saver, command):
                    return finished
                if graph.waits:
                    await scope.wait(graph.waits, are_new=True)
                scope.attempt.run_again()
                await saver.latest()
                has_passed = False

    async def _update(
        self, scope: Scope, built: Built, saver: FencedCheckpointer, values: Any, as_node: str | None
    ) -> Finished:
        graph = built.graph.copy({"checkpointer": saver})
        with self._running(scope) as config:
            if not saver.begun:
                await graph.aupdate_state(saver.addressed(config), values, as_node)
            state = (await graph.aget_state(config)).values
        state = (
            {key: value for key, value in state.items() if key not in built.hidden}
            if isinstance(state, dict)
            else state
        )
        scope.attempt.keep_output(built.codec, without_drafts(state), is_state=True)
        return _finished(state)

    @asynccontextmanager
    async def _for_run(self, scope: Scope) -> AsyncIterator[Built]:
        if self._factory is None:
            yield self._built
            return
        config: Any = {"configurable": configurable_of(scope.attempt)}
        async with factories.made_by(
            self._factory, self.name, config, scope.attempt.context, scope.attempt.store
        ) as made:
            built = Built(self.name, made, self._types)
            self.codec, self._last_built = built.codec, built
            named_options.refuse_unknown(f"The tools= of {self.name}", self.tool_options, built.tool_names or None)
            self.check_tool_names(scope.attempt.services, built.tool_names)
            yield built
            if scope.attempt.journal.is_dirty:  # The last node's end is committed before the factory's clean-up runs.
                await scope.attempt.journal.flush("checkpoint")

    def _under_rules(self, scope: Scope, built: Built) -> Scope:
        """A workflow's options by name reach the workflows inside it, and win over theirs."""
        around, attempt = scope.rules, scope.attempt
        tools = {
            name: {**self.tool_options.get(name, {}), **around.tools.get(name, {})}
            for name in {*self.tool_options, *around.tools}
        }
        named = {*tools, *attempt.services.settings.tools}
        options = {name: named_options.of(name, tools, attempt.services.settings) for name in named}
        attempt.gated_names |= {name for name in named if options[name].get("approval")}
        attempt.read_names |= {name for name in named if options[name].get("effect") == "read"}
        asks_user = attempt.user is not None and self.name in attempt.services.settings.server.user_approvals
        approvers = self._approvers or around.approvers or (_calls_for_the_user if asks_user else None)
        return scope._replace(rules=Rules(self.name, built.codec, tools, approvers))

    async def _invoke(self, run: GraphRun, built: Built, saver: FencedCheckpointer, command: Any) -> Finished | None:
        """One invocation of the graph. None means that it stopped before its end."""
        scope, attempt = run.scope, run.scope.attempt
        kept = [] if scope.place else loads(attempt.values.get("stream_mode")) or []
        if attempt.passes and not scope.place:  # A client that has answered since may have asked for more.
            kept = await attempt.services.store.db.read(partial(kept_modes, run_id=attempt.run_id))
        graph = built.graph.copy({"checkpointer": saver, "store": built.graph.store or scope.attempt.store})
        reporter, start = Reporter(scope, built, kept), openings.start_of(scope)
        state: Any = None
        try:
            with self._running(scope) as config:
                if asked := openings.config_of(scope):
                    config = merge_configs(asked, config)
                config["recursion_limit"] = self._step_limit(scope, built)
                config["configurable"][GRAPH] = run
                # Limits are looked at between nodes and before each model call. Only time cuts a node short.
                async with asyncio.timeout(max(scope.seconds_left, 0) + OVERTIME_SECONDS) as overtime:
                    stream: Any = graph.astream(
                        command,
                        saver.addressed(config),
                        context=built.context(attempt.context, config["configurable"]),
                        stream_mode=reporter.modes,
                        subgraphs=reporter.follows_subgraphs,
                        interrupt_before=openings.breakpoints(graph.interrupt_before_nodes, start.break_before),
                        interrupt_after=openings.breakpoints(graph.interrupt_after_nodes, start.break_after),
                        output_keys=graph.output_channels,
                        durability="sync",
                    )
                    async for chunk in stream:
                        namespace, (mode, data) = chunk[0] if reporter.follows_subgraphs else (), chunk[-2:]
                        if isinstance(data, dict) and data.keys() == {INTERRUPT}:
                            continue
                        if mode == "values" and not namespace:
                            state = data
                        else:
                            reporter.report(namespace, mode, data)
        except TimeoutError:
            if not overtime.expired():
                raise
            await scope.within_limits(turns=False)
            if attempt.replayed:
                raise Failed("It runs out of time where the recorded run did not.") from None
            return None
        except GraphRecursionError as error:
            attempt.journal.stage(failures.blame_of(error).allow_retry)
            await self._ask_for_steps(scope, built)
            return None
        finally:
            saver.stopped()
        if isinstance(state, dict):
            state.pop(INTERRUPT, None)
        elif state is None and not (run.waits or isinstance(graph.output_channels, str)):
            # LangGraph streams a state that nothing has changed only after a resume.
            values = (await graph.aget_state(saver.root)).values
            state = {name: value for name, value in values.items() if name in graph.output_channels}
        if not (scope.place or run.resting.left_out):
            attempt.keep_output(built.codec, without_drafts(state), is_state=True)
        return None if run.waits else _finished(state)

    async def _ask_what_stood(self, scope: Scope, built: Built) -> bool:
        """Wait for open requests about the graph as a whole. Returns whether one let it pass a breakpoint."""

        def look(run: RunTx) -> tuple[Any, Any]:
            return requests.standing(run, steps_key, "stuck"), requests.standing(run, old_key, "approval")

        # Release 0.1.0 asked about all breakpoints under one key.
        steps_key, old_key = f"{scope.place}steps", f"{scope.place}step"
        if not await scope.attempt.read(lambda tx: requests.with_keys(tx, scope.attempt.run_id, [steps_key, old_key])):
            return False
        for_steps, at_breakpoint = await scope.attempt.commit(look, "request")
        if for_steps:
            await self._ask_for_steps(scope, built)
        if at_breakpoint and not scope.attempt.replayed:
            await pass_breakpoint(scope, old_key, at_breakpoint.args["next"])
            scope.attempt.journal.stage(partial(requests.spend, request=at_breakpoint))
        return at_breakpoint is not None

    def _step_limit(self, scope: Scope, built: Built) -> int:
        """A client's `recursion_limit` wins over the graph's own, and neither can raise the run's limit."""
        limit, given = self.limits.turns * STEPS_PER_TURN, merge_configs(built.graph.config, openings.config_of(scope))
        return min(limit, given.get("recursion_limit") or limit)

    async def _ask_for_steps(self, scope: Scope, built: Built) -> None:
        key, steps = f"{scope.place}steps", self._step_limit(scope, built)
        await scope.unstick(key, "limit", f"{self.name} reached its limit of {steps:,} steps.")

        def spend(run: RunTx) -> None:
            if request := requests.standing(run, key, "stuck"):
                requests.spend(run, request)

        scope.attempt.journal.stage(spend)


def _calls_for_the_user(asked: Any) -> Approval | None:
    match asked:
        case {"name": str(), "args": dict(args), **rest} if not rest:
            return Approval(by=USER, editable=list(args))
    return None


def _finished(state: Any) -> Finished:
    said = state.get("messages") if isinstance(state, dict) else None
    messages = said if isinstance(said, list) and all(isinstance(each, BaseMessage) for each in said) else []

    def report() -> Any:
        if (answer := declared_answer(state)) is not None:
            return plain(answer)
        return answer_text(messages[-1]) if messages and messages[-1].type == "ai" else plain(without_drafts(state))

    return Finished(state, messages, report)
