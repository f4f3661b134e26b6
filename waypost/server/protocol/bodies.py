"""What LangGraph's clients send, and the refusal of what Waypost would otherwise ignore."""

from typing import Annotated, Any, Literal

from pydantic import Field

from waypost.plain import digest, plain, shorten
from waypost.server.errors import Unsupported
from waypost.server.shapes import Body

MODES = ("values", "updates", "messages", "messages-tuple", "custom")
Limit = Annotated[int, Field(ge=1, le=1000)]
Offset = Annotated[int, Field(ge=0, lt=2**31)]

_DEFAULT_RECURSION_LIMITS = (None, 25, 10_000, 10_007)
_ADDRESSES = ("thread_id", "checkpoint_id", "checkpoint_ns", "checkpoint_map")


def refuse(*cases: tuple[object, str, str]) -> None:
    """Each case is whether an option was used, its name, and what to do instead."""
    for used, name, instead in cases:
        if used:
            raise Unsupported(f"Waypost does not support {name}. {instead}")


def stream_modes(given: str | list[str] | None) -> list[str]:
    modes = [mode for mode in ([given] if isinstance(given, str) else given or ()) if mode] or ["values"]
    refuse(*((m not in MODES, f"stream_mode {shorten(m, 40)!r}", f"Use {', '.join(MODES)}.") for m in modes))
    return modes


class Checkpoint(Body):
    thread_id: str | None = None
    checkpoint_ns: str | None = None
    checkpoint_id: str | None = None
    checkpoint_map: dict[str, Any] | None = None


class Command(Body):
    resume: Any = None
    update: Any = None
    goto: Any = None
    graph: str | None = None


class Config(Body):
    configurable: dict[str, Any] = Field(default_factory=dict)
    recursion_limit: int | None = None
    tags: list[str] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)


class NewRun(Body):
    assistant_id: str
    input: Any = None
    command: Command | None = None
    context: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    config: Config | None = None
    checkpoint: Checkpoint | None = None
    checkpoint_id: str | None = None
    stream_mode: str | list[str] | None = None
    if_not_exists: Literal["create", "reject"] | None = None
    # Whatever these say, streams can be resumed, steps are durable, and a stray resume is refused.
    stream_subgraphs: bool | None = None
    stream_resumable: bool | None = None
    strict_resume: bool | None = None
    checkpoint_during: bool | None = None
    durability: str | None = None
    # Only their defaults are supported.
    multitask_strategy: str | None = None
    on_disconnect: str | None = None
    on_completion: str | None = None
    interrupt_before: Any = None
    interrupt_after: Any = None
    webhook: Any = None
    after_seconds: float | None = None
    feedback_keys: Any = None

    @property
    def named_checkpoint(self) -> str | None:
        configured = self.config.configurable.get("checkpoint_id") if self.config else None
        named = self.checkpoint_id or (self.checkpoint and self.checkpoint.checkpoint_id) or configured
        return str(named) if named else None

    @property
    def parent_call(self) -> bytes | None:
        """Names a nested `RemoteGraph`'s call. It is the same when the parent's node runs again."""
        task = self.config and self.config.metadata.get("langgraph_checkpoint_ns")
        return digest(plain([task, self.assistant_id, self.input])).encode() if task else None

    @property
    def wants_tokens(self) -> bool:
        return any(mode.startswith("messages") for mode in stream_modes(self.stream_mode))

    @property
    def parent_resumes(self) -> bool:
        return bool(self.config and self.config.configurable.get("__pregel_resuming"))

    def check(self) -> None:
        command, config = self.command or Command(), self.config or Config()
        stream_modes(self.stream_mode)
        own = [key for key in config.configurable if key not in _ADDRESSES and not key.startswith("__")]
        refuse(
            (
                command.update or command.goto or command.graph,
                "a command's update or goto",
                "Send only resume.",
            ),
            (command.resume is not None and self.input, "input with a resume", "Send one or the other."),
            (own, f"config.configurable ({shorten(', '.join(own), 60)})", "Send such values as context."),
            (
                config.recursion_limit not in _DEFAULT_RECURSION_LIMITS,
                "config.recursion_limit",
                "The workflow's Limits bound its runs.",
            ),
            (
                self.multitask_strategy not in (None, "reject"),
                "that multitask_strategy",
                "Wait for the thread's run, or cancel it.",
            ),
            (self.on_disconnect not in (None, "continue"), "that on_disconnect", "Cancel the run instead."),
            (
                self.on_completion not in (None, "keep"),
                "that on_completion",
                "`waypost prune` deletes old runs.",
            ),
            (
                self.interrupt_before or self.interrupt_after,
                "breakpoints set by a client",
                "Compile them into the graph, or give the tool approval=True.",
            ),
            (self.webhook, "a webhook chosen by a client", "Its address is the setting server.webhook_url."),
            (self.after_seconds, "after_seconds", "Send the run when it is due."),
            (self.feedback_keys, "feedback_keys", "Use /api/runs/{run_id}/feedback."),
        )


class NewThread(Body):
    thread_id: Annotated[str | None, Field(min_length=1, max_length=1000, pattern="^[^/]+$")] = None
    metadata: dict[str, Any] | None = None
    if_exists: Literal["raise", "do_nothing"] | None = None


class Search(Body):
    metadata: dict[str, Any] | None = None
    limit: Limit = 10
    offset: Offset = 0
    select: list[str] | None = None
    sort_order: Literal["asc", "desc"] | None = None


class ThreadSearch(Search):
    ids: list[str] | None = None
    status: Literal["idle", "busy", "interrupted", "error"] | None = None
    sort_by: Literal["created_at", "updated_at"] | None = None


class AssistantSearch(Search):
    graph_id: str | None = None
    name: str | None = None
    sort_by: Literal["assistant_id", "graph_id", "name"] | None = None


class History(Body):
    limit: Limit = 10
    before: Checkpoint | str | None = None
    checkpoint: Checkpoint | None = None


class StateAt(Body):
    checkpoint: Checkpoint
    subgraphs: bool = False
