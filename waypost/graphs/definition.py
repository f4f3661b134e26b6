"""What agents, teams and workflows have in common: all that a runner needs of one."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar, Self
from weakref import WeakSet, WeakValueDictionary

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langchain_core.runnables.graph import Graph as Diagram
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import START
from langgraph.pregel import Pregel

from waypost.engine import fan_out, nesting, references
from waypost.engine.attempt import Attempt
from waypost.engine.bridge import Caller, blocking
from waypost.engine.scope import Scope, current, current_scope, is_in_a_run
from waypost.engine.services import Services, logger
from waypost.errors import InvalidInput
from waypost.graphs.auth_user import with_auth_user
from waypost.nodes.spec import Finished
from waypost.patches import chat_models, loops, threads, tool_calls
from waypost.patches.own_nodes import OwnNode
from waypost.plain import loads
from waypost.records import Limits, Run
from waypost.storage.branches import CONFIG_VALUE, START_VALUE, Start
from waypost.storage.database import Tx
from waypost.storage.fenced import FencedCheckpointer
from waypost.storage.runs import STEPS
from waypost.storage.states import Codec
from waypost.storage.steps import Entry
from waypost.telemetry.masking import mask_secrets
from waypost.tools import named_options, unrecorded
from waypost.tools.definition import Tool

INVOKED = "invoked"
"""The kind of value that names an agent with a memory which a node has invoked."""
MAX_NAME = 100
_NEEDED_TO_RUN = ("waypost.models.gateway", "waypost.telemetry.metrics", "waypost.memory.store")
"""Loaded with the first agent or workflow, so that its first run does not wait for them."""


class _Opened(set[str]):
    """The places at which this attempt has begun a graph."""


class Definition(ABC):
    """Something that a runner can run, and a team can have as a worker."""

    kind: ClassVar[str]
    """What people and logs call it, whatever a subclass is named."""
    codec = Codec()
    stream_modes: tuple[str, ...] = ()
    """LangGraph's stream modes that a run may ask to have as events."""
    pinned_version: str | None = None
    """If set, a run that this begins goes on only with this version."""
    has_memory = False
    names_a_model = False
    """Whether one of its models is given by name, so that `check` must import a provider to make its client."""
    is_agent = False
    """Whether it is an agent or a team, and so has no nodes that could invoke another."""
    loaded: ClassVar["WeakValueDictionary[str, Definition]"] = WeakValueDictionary()
    """The newest of each name. The record names no code, so this is how one that a node uses is found again."""

    def __init__(self, name: str, description: str, limits: Limits) -> None:
        if not (isinstance(name, str) and name.strip() and name.isprintable()) or len(name) > MAX_NAME or "/" in name:
            raise InvalidInput(f"{name!r} cannot be a name. Give up to {MAX_NAME} printable characters, without '/'.")
        if not isinstance(limits, Limits):
            raise InvalidInput(f"The limits of {name} must be a Limits, such as Limits(turns=50).")
        self.name = name
        self.description = description
        self.limits = limits
        self.is_made_in_a_run = is_in_a_run()
        self._offer_by_name()
        references.note_maker()
        loops.install()
        chat_models.install()
        tool_calls.install(unrecorded.record)
        for needed in _NEEDED_TO_RUN:
            import_module(needed)

    def _offer_by_name(self) -> None:
        if not self.is_made_in_a_run:
            Definition.loaded[self.name] = self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    @abstractmethod
    def compiled(self) -> Pregel[Any, Any, Any, Any]:
        """The LangGraph graph that runs."""

    @abstractmethod
    def accept(self, input: Any) -> Any:
        """A run's input as the graph takes it, or `InvalidInput`."""

    def accept_update(self, values: Any) -> Any:
        """A change to a thread's state as the graph takes it, or `InvalidInput`."""
        return self.accept(values)

    @abstractmethod
    def briefed(self, task: str, history: list[BaseMessage]) -> Any:
        """The input with which a supervisor gives it a task."""

    @abstractmethod
    async def advance(self, scope: Scope, input: Any) -> Finished:
        """Go on from the last checkpoint, or from `input` if there is none, until the end or a halt."""

    @abstractmethod
    def check(self, services: Services, user: str | None, context: Mapping[str, Any], needs_price: bool) -> None:
        """Raise `InvalidInput` for what would surely fail later, such as a missing key."""

    @abstractmethod
    def pin(self, user: str | None, version: str | None) -> tuple[str | None, dict[str, Any] | None]:
        """The version for a new run, and the settings that the run must keep for it."""

    def at(self, settings: dict[str, Any] | None) -> Self:
        """This definition with the settings that a run kept."""
        return self

    def with_model(self, model: Any) -> Self:
        raise InvalidInput(f"{self.name} is a workflow, whose nodes choose their own models. Change them in its code.")

    @property
    def has_own_nodes(self) -> bool:
        """Whether it has nodes of the user's. Nothing keeps such code from having an effect twice."""
        return not all(name == START or isinstance(node.bound, OwnNode) for name, node in self.compiled.nodes.items())

    def typed(self, report: Any) -> Any:
        """A stored output as the user gets it."""
        return report

    def tool_of(self, call: Entry) -> Tool | None:
        """Today's tool for a stored call, as `tool_at` gives it."""
        return self.tool_at(call.worker, call.name)

    def tool_at(self, worker: str | None, name: str) -> Tool | None:
        """A worker's tool, or None if it has none of that name. `LookupError` if only running would tell."""
        raise LookupError(name)

    @property
    def makes_tools(self) -> bool:
        """Whether it has tools that exist only during a run, as a factory's and an MCP server's do."""
        return False

    def check_tool_names(self, services: Services, made: set[str] | None = None) -> None:
        """Look once at the names in the settings' `[tools]`. `made` are the tools of the graph that a factory made."""
        checked = services.resources.setdefault("named", WeakSet())
        if not services.settings.tools or self in checked or (made is None and self.makes_tools):
            return
        known = made or self.tool_names()
        # The settings are for all of a runner's workflows, so a name may be meant for another one's tool.
        others = [part for app in list(services.apps.values()) for part in app.parts() if part is not self]
        for problem in named_options.unknown("The settings' [tools]", services.settings.tools, known or ()):
            if known is not None and not any(part.makes_tools for part in others):
                raise InvalidInput(problem)
            logger.warning("%s Its options apply only if a tool of that name is made later.", problem)
        checked.add(self)

    def tool_names(self) -> set[str] | None:
        """The names of its tools, or None if only running would tell."""
        return None

    def check_stored(self, tx: Tx, thread_id: str, run_id: str) -> None:  # noqa: B027
        """Raise `Incompatible` if a run's checkpoints were made for another graph. An agent's graph is fixed."""

    def parts(self) -> "Iterator[Definition]":
        """This, and every agent, team or workflow that it is made of."""
        yield self

    def code_named(self, kind: type[Any], name: str, newest: Any, apps: "Mapping[str, Definition]") -> Any:
        """The `Definition` with this name, or the `Tool` with this undo, that this one's code refers to.

        If the code does not tell, it is the `newest` of that name, unless that could be another version's.
        """
        found = {
            id(getattr(each, "undo", each)): each
            for each in self._referred_to
            if isinstance(each, kind) and getattr(each, "undo_name", each.name) == name and not each.is_made_in_a_run
        }
        if len(found) == 1:
            return found.popitem()[1]
        return None if any(each.name == self.name and each is not self for each in apps.values()) else newest

    @cached_property
    def _referred_to(self) -> list[Any]:
        """What this one's code refers to, without other definitions of its name, which are copies or other versions."""
        found: list[Any] = [self]
        for owner in (each for each in found if isinstance(each, Definition)):
            inner = references.within(owner, (Definition, Tool), stop_at=Definition)
            found += [each for each in inner if each not in found and (type(each) is Tool or each.name != owner.name)]
        return found

    @cached_property
    def learns(self) -> bool:
        """Whether its runs add to their user's memory."""
        return any(part.has_memory for part in self.parts())

    def diagram(self) -> Diagram:
        """The nodes and edges, for drawing."""
        drawn = self.compiled.get_graph()
        drawn.nodes = {name: node._replace(metadata=None) for name, node in drawn.nodes.items()}
        return drawn

    def mermaid(self) -> str:
        """The graph as a Mermaid diagram."""
        return self.diagram().draw_mermaid()

    def _repr_html_(self) -> str:
        from waypost.drawing import graph_html

        return graph_html(self.name, self.diagram())

    def ainvoke(self, input: Any) -> Awaitable[Any]:
        """Run this inside an async node of a workflow, with all of its promises, and return its output."""

        async def output(scope: Scope) -> Any:
            self.note_use(scope)
            return self.typed((await self.advance(scope, self.accept(input))).output)

        return nesting.run_child(self, input, output)

    def invoke(self, input: Any) -> Any:
        """Run this inside a sync node of a workflow."""
        return blocking(current_scope(self.name).attempt, f"{self.name}.ainvoke(...)", lambda: self.ainvoke(input))

    def amap(self, inputs: Iterable[Any], *, concurrency: int = 8) -> Awaitable[list[Run]]:
        """`map` for an async node."""
        attempt = current_scope(f"{self.name}.map").attempt
        attempt.services.nested[attempt.app, self.name] = self
        return fan_out.run_items(self, inputs, concurrency)

    def map(self, inputs: Iterable[Any], *, concurrency: int = 8) -> list[Run]:
        """From a node: make a run of each input, for any worker to take. Returns them in order once all have ended."""
        attempt = current_scope(f"{self.name}.map").attempt
        return blocking(attempt, f"{self.name}.amap(...)", lambda: self.amap(inputs, concurrency=concurrency))

    def note_use(self, scope: Scope) -> None:
        """Record that a node invoked this. Learning comes after the run, and could not tell that from the graph."""
        attempt = scope.attempt
        if self.learns:
            attempt.services.nested[attempt.app, self.name] = self
            if self.is_made_in_a_run:
                attempt.services.of_runs.keep(attempt.run_id, self.name, self)
            scope.keep(f"{self.name}:{INVOKED}", self.name)

    async def _open(
        self, scope: Scope, codec: Codec, *, buffered: bool
    ) -> tuple[FencedCheckpointer, CheckpointTuple | None]:
        """The graph's checkpointer and its newest checkpoint. A worker's are its own; the run's are its thread's."""
        attempt, opened = scope.attempt, scope.attempt.local(_Opened)
        if scope.place in opened:
            attempt.run_again()
        opened.add(scope.place)
        within = (scope.within or "") if scope.place else None
        saver = FencedCheckpointer(
            attempt.journal,
            codec,
            prefix=scope.namespace,
            within=within,
            buffered=buffered,
            mask=mask_secrets,
            from_thread=lambda work: Caller(attempt).wait_for(work),
        )
        if not scope.place:
            saver.base = Start.of(attempt.values.get(START_VALUE)).checkpoint
            saver.keeps_steps = STEPS in (loads(attempt.values.get("stream_mode")) or ())
        is_new = not attempt.has_past and (bool(scope.place) or attempt.position == 1)
        return saver, await saver.latest(known_empty=is_new)

    @contextmanager
    def _running(self, scope: Scope) -> Iterator[RunnableConfig]:
        """The config for one invocation of the graph, while `scope` is current."""
        attempt = scope.attempt
        attempt.check()
        threads.install(attempt.loop)
        own: RunnableConfig = {"configurable": configurable_of(attempt) | {"checkpoint_ns": ""}, "run_name": self.name}
        token = current.set(scope)
        try:
            yield merge_configs(own, attempt.trace_config()) if attempt.traced and not scope.place else own
        finally:
            current.reset(token)


def configurable_of(attempt: Attempt) -> dict[str, Any]:
    """As on LangGraph's server, a graph finds its context here too. Two users may name their threads alike."""
    given = with_auth_user(loads(attempt.values.get("configurable")) or {})
    thread = {"thread_id": (attempt.user is None and attempt.thread) or attempt.journal.thread_id}
    # LangGraph copies it to the metadata. Only a client's run has one, as only a run on LangGraph's server does.
    run = {"run_id": attempt.run_id} if CONFIG_VALUE in attempt.values else {}
    values = attempt.context | thread | given | run
    return {name: value for name, value in values.items() if not name.startswith(("__", "checkpoint_"))}
