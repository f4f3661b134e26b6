"""What goes into the gateway and what comes out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from langchain_core.messages import AIMessage, BaseMessage
from pydantic import BaseModel

from waypost import payloads
from waypost.records import Usage

PURPOSE = "waypost_purpose"


@dataclass(frozen=True)
class Prompt:
    """One question to a model.

    `purpose` is "turn" (an agent's own step), "check" (is the goal being met?), "call" (from a workflow's
    node), or work for the light model: "summary", "extract" and "route". It reaches the model's run as the
    metadata key `waypost_purpose`.

    `tools` are in OpenAI's format. The same tuple comes back turn after turn, so work on it can be cached.
    `must_call` names a tool that the model should be made to call, where the server can do that.
    With `output`, the reply must be an instance of it. `is_typed` says that an answer is JSON, which the asker checks.
    `escalate` counts the invalid replies in a row that this prompt answers: a reason to try a stronger tier.
    """

    messages: Sequence[BaseMessage]
    purpose: str = "turn"
    tools: tuple[dict[str, Any], ...] = ()
    must_call: str | None = None
    output: type[BaseModel] | None = None
    escalate: int = 0
    is_typed: bool = False


@dataclass(frozen=True)
class Reply:
    """A usable reply: some text, some calls, or both.

    A call whose arguments are broken or cut off is in `message.invalid_tool_calls` with its `error`, never in
    `message.tool_calls`. `params` is plain data and holds no credentials. `usage` covers every try.
    """

    message: AIMessage
    model: str
    params: Mapping[str, Any]
    usage: Usage
    parsed: BaseModel | None = None


class Caller(Protocol):
    """The run on whose behalf a model is asked."""

    @property
    def user(self) -> str | None: ...

    @property
    def on_token(self) -> Callable[[str], None] | None:
        """Takes the answer's text as it arrives. None when nobody listens, and then nothing is streamed."""

    def emit(self, payload: payloads.Payload) -> None:
        """Add an event to the run's record."""

    def charge(self, usage: Usage) -> None:
        """Count one try against the run, as soon as it ends, whether or not it was usable."""
