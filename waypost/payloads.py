"""What each type of event says. Whatever writes or reads an event does so through one of these."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NotRequired, TypedDict, dataclass_transform


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Payload:
    """An event's `data`, typed. Only the fields that were given are stored.

    These are not dataclasses, since a run makes several at each turn and there are fifty to import.
    """

    type: ClassVar[str]
    private: ClassVar[tuple[str, ...]] = ()
    """Fields that hold a person's words or a graph's data. They are stored, but kept from logs, metrics and spans."""

    def __init_subclass__(cls, type: str | None = None) -> None:
        if type:
            cls.type = type
            TYPES[type] = cls

    def __init__(self, /, **fields: Any) -> None:
        self.__dict__ = fields

    def __eq__(self, other: object) -> bool:
        return other.__class__ is self.__class__ and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{self.__class__.__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


TYPES: dict[str, type[Payload]] = {}


class Emitted(NamedTuple):
    """An event as its own process hears of it at the commit, without its private fields."""

    seq: int
    at: float
    worker: str | None
    payload: Payload


# A run's life


class Created(Payload, type="created"):
    user: str | None
    workflow: str
    version: str | None
    by: str | None = None


class Forked(Payload, type="forked"):
    parent: str
    at: int
    model: str | None
    by: str | None = None


class Moved(Payload):
    """The run has a new status, which is the event's type."""


class Queued(Moved, type="queued"):
    is_resumed: bool = False
    by: str | None = None


class Running(Moved, type="running"):
    attempt: int
    took_over: bool
    kind: str | None = None


class Waiting(Moved, type="waiting"): ...


class Sleeping(Moved, type="sleeping"): ...


class Paused(Moved, type="paused"):
    by: str | None = None


class Completed(Moved, type="completed"): ...


class Failed(Moved, type="failed"):
    error: str
    kind: str


class Cancelled(Moved, type="cancelled"):
    by: str | None


class Undo(Payload, type="undo"):
    run: str
    by: str | None


class Trace(Payload, type="trace"):
    trace_id: str
    project: str | None


class Feedback(Payload, type="feedback"):
    score: float
    comment: str | None
    by: str | None


class NotLearned(Payload, type="not_learned"):
    limit: str


# The conversation


class Said(Payload):
    """The event's row refers to a stored message, from which these are filled in when it is read."""

    id: str | None = None
    role: str = ""
    text: str = ""
    calls: Sequence[Mapping[str, Any]] = ()


class Message(Said, type="message"): ...


class History(Said, type="history"): ...


class Token(Payload, type="token"):
    id: str
    text: str
    node: str | None = None
    namespace: str | None = None
    tags: Sequence[str] | None = None


class TokenReset(Payload, type="token_reset"): ...


class Plan(Payload, type="plan"):
    steps: Sequence[Mapping[str, Any]]


class Check(Payload, type="check"):
    on_track: bool | None
    reason: str
    final: bool


class Compacted(Payload, type="compacted"):
    cleared: int
    summarised: int


class Recalled(Payload, type="recalled"):
    ids: Sequence[str]


class ToolsOffered(Payload, type="tools_offered"):
    tools: Sequence[str]


class Guard(Payload, type="guard"):
    guard: str
    on: str
    action: str


class Withheld(Payload, type="withheld"):
    what: str
    ids: Sequence[str]


# Model calls, and what was chosen for a model or a tool


class Model(Payload, type="model"):
    """A call with a `key` is on the record."""

    key: str | None = None
    purpose: str
    model: str
    input_tokens: int
    output_tokens: int
    cost: float
    seconds: float


class Choice(Payload):
    """It concerns a `model`, or else a tool."""

    model: str | None = None
    tool: str | None = None


class Retry(Choice, type="retry"):
    """The next try comes after a `wait`, or `without` a parameter, or by another `route`."""

    kind: str | None = None
    error: str
    wait: float | None = None
    without: str | None = None
    route: str | None = None


class Fallback(Choice, type="fallback"):
    to: str
    kind: str | None = None
    error: str | None = None


class Breaker(Choice, type="breaker"):
    name: str | None = None
    state: str
    wait: float | None = None
    seconds: float | None = None


class Route(Choice, type="route"):
    purpose: str
    reason: str
    level: int | None = None
    confidence: float | None = None


class CacheHit(Choice, type="cache_hit"): ...


class BudgetWarning(Payload, type="budget_warning"):
    budget: str
    spent: float
    limit: float


# Tool calls, and the tasks of a team's workers


class CallRef(TypedDict):
    key: str
    tool: str
    entry: NotRequired[int]


class OfCall(Payload):
    """`key` and `entry` refer to the record, from which `args` or `result` is filled in when the event is read."""

    key: str
    tool: str
    entry: int = 0
    args: Any = None


class ToolStarted(OfCall, type="tool_started"):
    attempt: int


class TaskStarted(OfCall, type="task_started"): ...


class Provenance(TypedDict, total=False):
    late: bool
    verified: bool


class Finished(OfCall):
    """It is `late` if it came after a time-out or a change of owner, and `verified` if the tool's `verify` found it."""

    state: str
    seconds: float | None
    result: Any = None
    late: bool = False
    verified: bool = False


class ToolFinished(Finished, type="tool_finished"): ...


class TaskFinished(Finished, type="task_finished"): ...


class ToolError(OfCall, type="tool_error"):
    error: str


class TaskError(OfCall, type="task_error"):
    error: str


class TaskSentBack(OfCall, type="task_sent_back"):
    reason: str


class Verified(OfCall, type="verified"):
    found: str


class ToolUndone(OfCall, type="tool_undone"): ...


# Requests to people, and other waits


class OfRequest(Payload):
    request: str


class Asked(OfRequest, type="request"):
    """`reason` and `args` are filled in from the request when the event is read."""

    kind: str
    about: str
    tool: str | None
    reason: str = ""
    args: Any = None


class Voted(OfRequest, type="vote"):
    """An edit has the new `args`."""

    private = ("args", "value")
    kind: str
    tool: str | None
    by: str | None
    groups: Sequence[str]
    is_edit: bool = False
    args: Any = None
    value: Any = None


class Decided(OfRequest, type="decision"):
    private = ("value",)
    kind: str
    tool: str | None
    state: str
    by: str | None
    value: Any


class Refused(OfRequest, type="refused"):
    private = ("groups", "reason")
    by: str | None
    verb: str
    groups: Sequence[str]
    reason: str


class Reminder(OfRequest, type="reminder"):
    kind: str
    tool: str | None


class Escalated(OfRequest, type="escalated"):
    kind: str
    tool: str | None
    to: str


class Notified(OfRequest, type="notified"):
    """A group's address with this `number` was told of the `event` with that number."""

    event: int
    group: str
    number: int


class Wait(Payload, type="wait"):
    private = ("reason",)
    wait: str
    kind: str
    until: str | None
    reason: str


class Woke(Payload, type="woke"):
    private = ("value",)
    wait: str
    kind: str
    state: str
    by: str | None
    value: Any


# A workflow's graph


class Node(Payload, type="node"):
    node: str
    step: int


class Checkpoint(Payload, type="checkpoint"):
    id: str


class Streamed(Payload):
    private = ("value",)
    value: Any


class Updates(Streamed, type="updates"): ...


class Custom(Streamed, type="custom"): ...


class Stream(Streamed, type="stream"):
    """What a subgraph streamed, or a mode that only LangGraph's clients ask for. `refs` are its state's messages."""

    mode: str
    namespace: Sequence[str]
    refs: Sequence[str] | None = None
