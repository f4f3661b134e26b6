"""The records that users hold: runs, requests, events, calls, usage and limits."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from functools import cached_property
from operator import add, attrgetter, sub
from typing import TYPE_CHECKING, Any, Literal, cast

from waypost import payloads
from waypost.approvals import Approval, Vote
from waypost.errors import InvalidInput, NotCompleted
from waypost.spelling import checks_options

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

Status = Literal["queued", "running", "waiting", "sleeping", "paused", "completed", "failed", "cancelled"]
RequestKind = Literal["approval", "question", "stuck", "unknown_outcome"]
StepState = Literal["pending", "running", "done", "failed"]
Effect = Literal["read", "idempotent", "write"]

ENDED = ("completed", "failed", "cancelled")
UNFINISHED = ("queued", "running", "waiting", "sleeping", "paused")


def moment(seconds: float) -> datetime:
    """A stored time as an aware datetime."""
    return datetime.fromtimestamp(seconds, UTC)


@checks_options
@dataclass(frozen=True)
class Limits:
    """Bounds on one run, its workers included. A run that meets one asks a person whether to go on.

    Attributes:
        turns: Model turns.
        seconds: Working time, without waits for people, timers and signals.
        tokens: Input and output tokens together.
        cost: US dollars.
        prompt_tokens: The size of one of an agent's prompts, which is compacted to fit.
    """

    turns: int = 25
    seconds: float = 900
    tokens: int = 1_000_000
    cost: float | None = None
    prompt_tokens: int = 32_000

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if value is None and each.name == "cost":
                continue
            if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
                raise InvalidInput(f"Limits({each.name}={value!r}) is not a limit. Give a number above 0.")


@dataclass(frozen=True, slots=True)
class Usage:
    """What a run or a call used. `cost` is in US dollars, and counts only models whose price is known."""

    model_calls: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: float = 0.0
    turns: int = 0
    seconds: float = 0.0

    @property
    def tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def values(self) -> list[Any]:
        """The fields in order: `Usage(*usage.values()) == usage`."""
        return list(_usage_fields(self))

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add, _usage_fields(self), _usage_fields(other)))

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*map(sub, _usage_fields(self), _usage_fields(other)))


_usage_fields = attrgetter(*Usage.__slots__)


@dataclass(frozen=True)
class Step:
    """One step of a plan."""

    title: str
    state: StepState = "pending"


@dataclass(frozen=True)
class Request:
    """Something that a run needs from a person.

    Attributes:
        worker: The path of the team's worker that asks, such as "research/finder".
        args: What is to be approved, or what was asked.
        reason: What the person reads.
        about: What an approval or a question concerns: "call", "plan", "answer", "question", "interrupt" or "step". For
            a stuck run it is "limit", "loop", "retries", "task", "undo", "rule" or "unrecorded".
        state: "open", or how it was settled.
        value: What came with the decision: edited arguments, an answer, a reason or a result.
        schema: The JSON Schema that edited `args`, or an answer, must fit.
        approval: Who must decide, if not any approver.
        votes: Those who have approved so far.
    """

    id: str
    run_id: str
    kind: RequestKind
    worker: str | None
    tool: str | None
    args: Any
    reason: str
    expires_at: datetime | None
    workflow: str
    user: str | None
    about: str
    created_at: datetime
    state: str = "open"
    value: Any = None
    decided_by: str | None = None
    decided_at: datetime | None = None
    schema: Mapping[str, Any] | None = field(default=None, repr=False)
    key: str = field(default="", repr=False)
    approval: Approval | None = None
    votes: tuple[Vote, ...] = ()

    @property
    def open_seats(self) -> list[str]:
        """The groups from which an approval is still wanted."""
        return self.approval.open_seats(self.votes, self.user) if self.approval and self.state == "open" else []

    def is_for_its_user(self, user_interrupts: Collection[str]) -> bool:
        """Whether it is a question that the run's own user may answer.

        A graph's own `interrupt("Send the money?")` may really be an approval, so it is the user's only in the
        workflows that `user_interrupts` names.
        """
        is_question = self.about == "question" or self.workflow in user_interrupts
        return self.user is not None and self.kind == "question" and is_question

    def vote(self, by: str, groups: Iterable[str], at: datetime) -> Vote:
        """The vote that this person would cast at that time."""
        groups, escalate = tuple(groups), self.approval and self.approval.escalate
        is_due = escalate and escalate[1] in groups and (at - self.created_at).total_seconds() >= escalate[0]
        return Vote(by, groups, at, bool(is_due) and by != self.user)

    def may_decide(self, by: str, groups: Iterable[str] = (), at: datetime | None = None) -> bool:
        """Whether this person's approval would fill a seat. Without an `approval`, anyone's does."""
        if self.approval is None:
            return True
        after = self.approval.seats_left([*self.votes, self.vote(by, groups, at or datetime.now(UTC))], self.user)
        return all(vote.by != by for vote in self.votes) and after < self.approval.seats_left(self.votes, self.user)

    def _repr_html_(self) -> str:
        from waypost.drawing import request_html

        return request_html(self)


@dataclass(frozen=True)
class Event:
    """One thing that happened in a run. `seq` counts from 1; a streamed token is not stored and has 0."""

    run_id: str
    seq: int
    at: datetime
    type: str
    worker: str | None
    data: Mapping[str, Any]

    @property
    def payload(self) -> payloads.Payload:
        """Its `data`, typed. A type that only a later release knows has no fields."""
        return payloads.TYPES.get(self.type, payloads.Payload)(**self.data)


@dataclass(frozen=True)
class ToolCall:
    """A call to a tool, or with `kind="task"` a task given to a worker, as it stands now.

    `state` is held, ready, started, done, failed, rejected, expired, unknown, abandoned or undone.
    """

    key: str
    kind: str
    worker: str | None
    tool: str
    effect: Effect
    args: Any
    state: str
    result: Any
    attempt: int
    started_at: datetime
    seconds: float | None


@dataclass(frozen=True)
class Reversal:
    """A write of the run `run_id`, and what undoing that run would do about it.

    `action` is "undo", "ask" (a person must deal with it, for `reason`) or "none" (it has been undone).
    """

    run_id: str
    call: ToolCall
    action: Literal["undo", "ask", "none"]
    reason: str
    undo: str | None = field(default=None, repr=False)

    @property
    def place(self) -> tuple[str, str]:
        return self.run_id, self.call.key


@dataclass(frozen=True)
class Schedule:
    """A stored schedule. `next_at` is None once it is past `until`. `error` says why its last tick started no run."""

    name: str
    workflow: str
    cron: str
    timezone: str
    input: Any
    user: str | None
    next_at: datetime | None
    until: datetime | None
    last_run: str | None
    error: str | None
    created_at: datetime
    updated_at: datetime
    options: dict[str, Any] = field(repr=False)
    """What each run is started with, such as its `context` and `thread`."""


@dataclass(frozen=True)
class ModelCall:
    """One model call, exactly as it was made."""

    key: str
    worker: str | None
    purpose: str
    model: str
    params: Mapping[str, Any]
    messages: "list[BaseMessage]"
    tools: list[dict[str, Any]]
    reply: "BaseMessage"
    usage: Usage
    started_at: datetime
    seconds: float


@dataclass(frozen=True)
class Content:
    """The bulky part of a run. Its messages are decoded apart, since most callers want only the output."""

    messages: "Callable[[], list[BaseMessage]]"
    output: Any
    input: Any


class _Requests:
    """A field whose list is built when it is first read, since a wide fan-out has thousands of requests."""

    def __set__(self, run: "Run", requests: list[Request] | Callable[[], Iterable[Request]]) -> None:
        vars(run)["pending"] = requests

    def __get__(self, run: "Run | None", owner: type) -> list[Request]:
        stored: dict[str, Any] = vars(run) if run else {"pending": tuple}
        if run and callable(build := stored["pending"]):
            stored["pending"] = list(build())
        return cast(list[Request], stored["pending"])


@dataclass(frozen=True)
class Run:
    """A run as it stood when it was read.

    Attributes:
        workflow: The name of the agent, team or workflow that it runs.
        phase: The node that it is at.
        plan: An agent's plan, if it has made one.
        pending: Its open requests. If it has over 100, they are those that are open when you first look.
        error: Why it failed, or why today's code cannot go on with it.
        title: The start of its input, for lists.
        parent: The run that it was forked from.
        root: The run whose `map` it is an item of.
        wakes_at: When its next timer is due.
        progress: How many of its own items have each status.
        undoes: The run whose writes it reverses.
    """

    id: str
    workflow: str
    thread: str
    user: str | None
    status: Status
    phase: str | None
    plan: list[Step]
    error: str | None
    usage: Usage
    created_at: datetime
    updated_at: datetime
    title: str
    roles: tuple[str, ...]
    context: Mapping[str, Any] = field(repr=False)
    version: str | None
    parent: str | None
    _read: Callable[[], Content] = field(repr=False, compare=False)
    pending: _Requests = _Requests()
    root: str | None = None
    wakes_at: datetime | None = None
    progress: Mapping[str, int] = field(default_factory=dict)
    paused_by: str | None = None
    undoes: str | None = None

    @cached_property
    def _content(self) -> Content:
        return self._read()

    @cached_property
    def messages(self) -> "list[BaseMessage]":
        """Its thread's conversation up to this point."""
        return self._content.messages()

    @property
    def input(self) -> Any:
        """What it was started with, as plain data."""
        return self._content.input

    @property
    def output(self) -> Any:
        """The answer's text, an instance of `output=`, or a workflow's final state. None until completed."""
        return self._content.output if self.status == "completed" else None

    def _repr_html_(self) -> str:
        from waypost.drawing import run_html

        return run_html(self)

    def result(self) -> Any:
        """The output, or `NotCompleted`."""
        if self.status == "completed":
            return self.output
        why = self.error or "; ".join(f"{each.kind} {each.id}: {each.reason}" for each in self.pending)
        detail = f" ({why})" if why else ""
        raise NotCompleted(f"Run {self.id} is {self.status}{detail}. See `waypost show {self.id}`.")


def declared_answer(state: Any) -> Any:
    """The answer that a graph's final state holds apart from its messages, if any."""
    names = ("structured_response", "output") if isinstance(state, dict) else ()
    return next((state[name] for name in names if state.get(name) is not None), None)
