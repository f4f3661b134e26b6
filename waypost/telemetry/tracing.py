"""LangSmith traces: one for each attempt at a run, with spans for what LangChain does not see itself."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from langchain_core.callbacks import AsyncCallbackManager, BaseCallbackManager
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import tracing_v2_callback_var
from langchain_core.tracers.langchain import LangChainTracer
from langchain_core.tracers.schemas import Run
from langgraph.errors import GraphDrained, GraphInterrupt, ParentCommand
from langsmith import get_tracing_context, tracing_context, uuid7
from langsmith.utils import tracing_is_enabled

from waypost import payloads
from waypost.settings.telemetry import TelemetrySettings
from waypost.telemetry.client import MaskedClient, masked_client, offer_as_default
from waypost.telemetry.outbox import Outbox
from waypost.telemetry.pseudonyms import pseudonym
from waypost.telemetry.variables import is_tracing_on, langsmith_variable

LOOKUP_SECONDS = 2.0
RECENT_MESSAGES = 6

logger = logging.getLogger("waypost")

# LangSmith's marker for an exception that is a pause. LangGraph does not set it on its own yet.
for _pause in (GraphInterrupt, GraphDrained):
    _pause.ls_run_status = "interrupted"  # type: ignore[union-attr]


@dataclass(frozen=True)
class AttemptInfo:
    """What a trace says about its run. `thread` is the user's name for it, and `thread_id` Waypost's."""

    run_id: str
    workflow: str
    thread: str
    thread_id: str
    user: str | None
    version: str | None
    attempt: int


class _Tracer(LangChainTracer):
    """Keeps a long run's trace from growing with the square of its length, in the sender and in memory."""

    def on_chain_start(self, serialized: dict[str, Any], inputs: Any, **details: Any) -> Run:
        messages = inputs.get("messages") if isinstance(inputs, dict) else None
        if isinstance(messages, list) and (earlier := len(messages) - RECENT_MESSAGES) > 0:
            inputs = inputs | {"messages": messages[earlier:], "earlier_messages": earlier}
        return super().on_chain_start(serialized, inputs, **details)

    def on_chain_error(self, error: BaseException, **details: Any) -> Run:
        """A handover to the parent graph travels as an exception, but is the span's result."""
        if isinstance(error, ParentCommand):
            return self.on_chain_end({"output": error.args[0]}, **details)
        return super().on_chain_error(error, **details)

    def on_tool_error(self, error: BaseException, **details: Any) -> Run:
        if isinstance(error, ParentCommand):
            return self.on_tool_end(error.args[0], **details)
        return super().on_tool_error(error, **details)

    @staticmethod
    def _add_child_run(parent_run: Run, child_run: Run) -> None:
        """Each span is sent by itself, so its parent need not keep it."""


class Trace:
    """The tracing of one attempt. `links` has an entry for each trace that `config` began."""

    def __init__(self, tracer: _Tracer | None = None, metadata: Mapping[str, Any] | None = None) -> None:
        self.enabled = tracer is not None
        self.links: list[payloads.Trace] = []
        self._tracer = tracer
        self._metadata = metadata or {}

    def config(self) -> RunnableConfig:
        """What to add to the config of one invocation of the root graph."""
        if self._tracer is None:
            return {}
        trace_id = uuid7()
        self.links.append(payloads.Trace(trace_id=str(trace_id), project=self._tracer.project_name))
        return {
            "callbacks": [self._tracer],
            "run_id": trace_id,
            "run_name": self._metadata["workflow"],
            "metadata": dict(self._metadata),
        }


_current: ContextVar[Trace | None] = ContextVar("waypost_trace", default=None)


def mask_by_default() -> MaskedClient | None:
    """If tracing is on, the masked client, which also becomes LangSmith's default if the process has none."""
    if not is_tracing_on():
        return None
    try:
        client = masked_client()
    except Exception as error:
        logger.warning("Runs are not traced: check the LANGSMITH_* variables (%r).", error)
        return None
    offer_as_default(client)
    return client


@contextmanager
def trace_attempt(settings: TelemetrySettings, info: AttemptInfo) -> Iterator[Trace]:
    """Inside, whatever is traced goes through the masked client, or nowhere."""
    client = mask_by_default()
    if client is None and not tracing_is_enabled() and tracing_v2_callback_var.get() is None:
        yield Trace()
        return
    trace = Trace()
    project = langsmith_variable("PROJECT") or langsmith_variable("SESSION") or "default"
    if client is not None and get_tracing_context()["enabled"] is not False:
        metadata = {
            # LangSmith shows the traces that share `thread_id` as one conversation.
            "thread_id": info.thread_id,
            "waypost_run": info.run_id,
            "workflow": info.workflow,
            "thread": pseudonym(settings, info.thread),
            "user": info.user and pseudonym(settings, info.user),
            "version": info.version,
            "attempt": info.attempt,
        }
        trace = Trace(_Tracer(client=client, project_name=project), metadata)
    with ExitStack() as undo:
        # The caller's own tracer, which does not mask, would be inherited through any of these.
        undo.enter_context(tracing_context(enabled=trace.enabled, client=client, project_name=project, parent=False))
        undo.callback(tracing_v2_callback_var.reset, tracing_v2_callback_var.set(None))
        undo.callback(var_child_runnable_config.reset, var_child_runnable_config.set(None))
        undo.callback(_current.reset, _current.set(trace))
        yield trace


def keeps_masking(work: Callable[[], None]) -> Callable[[], None]:
    """For a thread that a traced run starts: what it traces goes through the masked client, in traces of its own."""
    if not ((trace := _current.get()) and trace.enabled):
        return work
    return tracing_context(client=masked_client())(work)


class Span:
    """A child of the current LangChain run. Only the tracer hears of it, not the graph's other callbacks."""

    output: Any = None

    def __init__(self, enabled: bool, kind: str, name: str, inputs: Mapping[str, Any]) -> None:
        self._trace = _current.get() if enabled else None
        self._kind, self._name, self._inputs = kind, name, inputs

    async def __aenter__(self) -> "Span":
        if self._trace is None or (tracer := self._trace._tracer) is None:
            return self
        config = var_child_runnable_config.get() or {}
        callbacks = config.get("callbacks") or [tracer]
        if isinstance(callbacks, BaseCallbackManager):
            children = callbacks.copy()
        else:
            children = AsyncCallbackManager(list(callbacks), list(callbacks))
        self._run = tracer.on_chain_start(
            {},
            dict(self._inputs),
            run_id=uuid7(),
            parent_run_id=children.parent_run_id,
            metadata={**self._trace._metadata, **config.get("metadata", {})},
            run_type=self._kind,
            name=self._name,
        )
        children.parent_run_id = self._run.id
        self._undo = ExitStack()
        context: dict[str, Any] = get_tracing_context() | {"parent": self._run}
        self._undo.enter_context(tracing_context(**context))
        token = var_child_runnable_config.set({**config, "callbacks": children})
        self._undo.callback(var_child_runnable_config.reset, token)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._trace is None or (tracer := self._trace._tracer) is None:
            return
        self._undo.close()
        if error is not None:
            tracer.on_chain_error(error, run_id=self._run.id)
        elif isinstance(self.output, bytes | bytearray):  # As base64 they would get past masking.
            tracer.on_chain_end({"output": f"[{len(self.output):,} bytes]"}, run_id=self._run.id)
        else:
            tracer.on_chain_end({"output": self.output}, run_id=self._run.id)


def span(enabled: bool, kind: Literal["tool", "chain"], name: str, inputs: Mapping[str, Any]) -> Span:
    """`async with span(...) as s:`, then set `s.output`. LangChain calls inside become its children."""
    return Span(enabled, kind, name, inputs)


def trace_url(link: payloads.Trace) -> str | None:
    """The trace's page, or None if LangSmith is not set up here or does not answer in time."""
    if not (is_tracing_on() or langsmith_variable("API_KEY")):
        return None
    found: list[str] = []

    def look_up() -> None:
        with suppress(Exception):
            if page := masked_client().read_project(project_name=link.project).url:
                found.append(f"{page}/r/{link.trace_id}?poll=true")

    thread = threading.Thread(target=look_up, name="waypost-telemetry", daemon=True)
    thread.start()
    thread.join(LOOKUP_SECONDS)
    return found[0] if found else None


def send_feedback(link: payloads.Trace, score: float, comment: str | None) -> None:
    """Attach a score to a trace, in the background. Nothing happens unless tracing is on."""
    if client := mask_by_default():
        _feedback.put((client, link, score, comment))


def _send_feedback(batch: list[tuple[MaskedClient, payloads.Trace, float, str | None]]) -> None:
    for client, link, score, comment in batch:
        try:
            # The project exists only once its first trace has arrived.
            client.flush(LOOKUP_SECONDS)
            client.create_feedback(
                link.trace_id,
                "user_score",
                trace_id=link.trace_id,
                session_id=client.read_project(project_name=link.project).id,
                score=score,
                comment=comment,
                stop_after_attempt=3,
            )
        except Exception as error:
            logger.warning("Feedback could not be sent to LangSmith (%r). It is stored with the run.", error)


_feedback = Outbox("Scores for LangSmith", _send_feedback)
