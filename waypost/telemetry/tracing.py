"""LangSmith traces of a run's attempts."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from langchain_core.runnables import RunnableConfig
from langsmith import tracing_context

from waypost.settings.telemetry import TelemetrySettings


@dataclass(frozen=True)
class AttemptInfo:
    run_id: str
    workflow: str
    thread: str
    thread_id: str
    user: str | None
    version: str | None
    attempt: int


@dataclass
class Trace:
    enabled: bool = False
    links: list[dict[str, Any]] = field(default_factory=list)

    def config(self) -> RunnableConfig:
        return {}


@dataclass
class Span:
    output: Any = None


@contextmanager
def trace_attempt(settings: TelemetrySettings, info: AttemptInfo) -> Iterator[Trace]:
    with tracing_context(enabled=False):
        yield Trace()


@asynccontextmanager
async def span(
    enabled: bool, kind: Literal["tool", "chain"], name: str, inputs: Mapping[str, Any]
) -> AsyncIterator[Span]:
    yield Span()


def flush(seconds: float = 3.0) -> None:
    """Nothing is sent yet."""
