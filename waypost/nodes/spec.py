"""What the nodes know of an agent, and one node's view of the run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from waypost import payloads
from waypost.approvals import Approval
from waypost.engine.scope import Scope, current_scope
from waypost.memory.history import note
from waypost.memory.window import Tally
from waypost.models.choice import Models
from waypost.nodes.guards import Guard, guarding
from waypost.nodes.instructions import Instructions
from waypost.nodes.state import AgentState, Progress
from waypost.plain import digest
from waypost.records import Limits
from waypost.storage import steps
from waypost.storage.runs import RunTx
from waypost.tools import named_options
from waypost.tools.toolbox import Toolbox, ToolSource


@dataclass(frozen=True)
class Finished:
    """What an agent or a workflow came to. `report` is that as a supervisor reads it: plain data."""

    output: Any
    messages: list[BaseMessage]
    report: Callable[[], Any]


class Worker(Protocol):
    name: str
    description: str

    def briefed(self, task: str, history: list[BaseMessage]) -> Any:
        """The input that gives it a task."""

    async def advance(self, scope: Scope, input: Any) -> Finished: ...

    def typed(self, report: Any) -> Any: ...


@dataclass(frozen=True)
class Crew:
    """A team's workers, by the names that the model calls them, and the rules for their tasks."""

    workers: Mapping[str, Worker]
    parallel: int
    retries: int
    revisions: int
    optional: frozenset[str]
    check: Callable[..., Any] | None


@dataclass(frozen=True, eq=False)
class Spec:
    """An agent's definition, validated."""

    name: str
    models: Models
    instructions: Instructions
    toolbox: Toolbox
    sources: tuple[ToolSource, ...]
    output: type[BaseModel] | None
    planning: Literal["auto", "always", "never"]
    review: frozenset[str]
    questions: bool
    examples: tuple[BaseMessage, ...]
    limits: Limits
    memory: bool
    guards: tuple[Guard, ...]
    crew: Crew | None = None
    approvers: Approval | None = None
    cache: dict[Any, Any] = field(default_factory=dict)

    @property
    def screens_answer(self) -> bool:
        """Whether a guard or a person checks the answer. If so, the user sees none of the model's words before that."""
        return "answer" in self.review or bool(guarding(self.guards, "answer"))


class _Toolboxes(dict[tuple[Spec, int], Toolbox]):
    """Each agent's toolbox, with the options that its workflow or the settings give to tools by name."""


class Step:
    """One execution of one node. It works on a copy of the progress, and gathers the messages it adds."""

    def __init__(self, agent: Spec, state: AgentState, phase: str) -> None:
        self.agent = agent
        self.scope = scope_of(agent)
        self.attempt = self.scope.attempt
        self.attempt.check()
        self.messages: list[BaseMessage] = list(state.get("messages", ()))
        self.progress: Progress = state.get("progress", {}).copy()  # type: ignore[assignment]
        self.added: list[BaseMessage] = []
        self.attempt.journal.phase = phase

    async def is_at_limit(self) -> bool:
        """Whether a limit keeps it from taking its next turn."""
        return await self.scope.is_at_limit(f"{self.scope.place}{self.progress['turn'] + 1}")

    @property
    def prompt_budget(self) -> int:
        """The user's limit, or less if the model needs it."""
        return min(self.agent.limits.prompt_tokens, self.progress["budget"] or self.agent.limits.prompt_tokens)

    @property
    def result_room(self) -> int:
        """The most tokens that one turn's results may take."""
        return max(self.prompt_budget // 4, 200)

    @property
    def tally(self) -> Tally:
        return self.attempt.local(Tally, self.scope.place).update(self.messages)

    async def toolbox(self) -> Toolbox:
        """The agent's tools and its sources', as far as the run's roles allow them."""
        agent, attempt = self.agent, self.attempt
        key = (agent, id(self.scope.rules.tools))
        if (toolbox := attempt.local(_Toolboxes).get(key)) is None:
            toolbox = agent.toolbox
            tools = list(toolbox.by_name.values())
            for source in agent.sources:
                tools += await source.tools(attempt)
            with_options = (named_options.applied(self.scope, tool) for tool in tools)
            allowed = [tool for tool in with_options if tool.allows(attempt.roles)]
            if agent.sources or allowed != tools:
                toolbox = Toolbox(agent.name, allowed, toolbox.reserved)
            attempt.local(_Toolboxes)[key] = toolbox
        return toolbox

    def key(self, name: str) -> str:
        return f"{self.scope.place}{self.progress['turn']}:{name}"

    def add(self, message: BaseMessage, *, shown: bool = True) -> None:
        self.added.append(message)
        if shown:
            self.show(message)

    def show(self, message: BaseMessage) -> None:
        """Put a message in the run's conversation."""
        journal = self.attempt.journal
        journal.emit(payloads.Message(), self.scope.worker, journal.message_refs.ref(message))

    def report(self, payload: payloads.Payload, known_by: Any) -> None:
        """Emit an event of this turn once, though a kill or a pause may make the node begin again."""
        worker, type = self.scope.worker, payload.type
        mark = self.scope.fixed(self.key(f"{type}:{digest(known_by, vars(payload), size=4)}"), "value", type)

        def emit(run: RunTx) -> None:
            if steps.find(run.tx, run.id, mark.key) is None:
                steps.keep(run, mark, None)
                run.emit(payload, worker)

        self.attempt.journal.stage(emit)

    def note(self, name: str, text: str) -> BaseMessage:
        return note(f"{self.attempt.run_id}:{self.key(name)}", text)

    def tell(self, name: str, text: str) -> None:
        self.add(self.note(name, text))

    def update(self) -> dict[str, Any]:
        return {"progress": self.progress, "messages": self.added} if self.added else {"progress": self.progress}


def scope_of(agent: Spec) -> Scope:
    scope = current_scope(f"The graph of {agent.name}")
    if scope.is_node:
        scope = scope._replace(worker=scope.below(agent.name)) if scope.is_subgraph else scope
        scope = scope.limited(agent.name, agent.limits)
    return scope._replace(is_quiet=True) if agent.screens_answer else scope
