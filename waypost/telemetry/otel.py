"""OpenTelemetry spans, made from runs' events: names, times, tokens and outcomes, and no content."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, get_args

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

from waypost.records import Event, Status
from waypost.telemetry.masking import mask, mask_data
from waypost.telemetry.outbox import Outbox

MAX_OPEN = 10_000
_STATUSES = get_args(Status)
_NOTED = ("request", "decision", "retry", "fallback", "breaker", "tool_error", "cache_hit", "task_finished")


class _Sender(SpanProcessor):
    """The SDK's own batching would hold the exit for as long as a collector hangs."""

    def __init__(self) -> None:
        self._exporter = OTLPSpanExporter()
        self._outbox = Outbox("OpenTelemetry spans", self._export)

    def on_end(self, span: ReadableSpan) -> None:
        self._outbox.put(span, 2000)

    def _export(self, spans: Sequence[ReadableSpan]) -> None:
        self._exporter.export(spans)


@lru_cache(maxsize=1)
def _own_provider(variables: object) -> TracerProvider:
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "waypost"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(_Sender())
    return provider


class Spans:
    """A span for each attempt at a run, with a child for each model call and tool call."""

    def __init__(self) -> None:
        provider = trace.get_tracer_provider()
        if isinstance(provider, trace.ProxyTracerProvider):  # The host has none of its own.
            provider = _own_provider(tuple(each for each in os.environ.items() if each[0].startswith("OTEL_")))
        self._tracer = provider.get_tracer("waypost")
        self._open: dict[str, trace.Span] = {}

    def __call__(self, run: Any, events: list[Event]) -> None:
        for event in events:
            data = event.data
            if event.type in _STATUSES:
                self._move(run, event)
            elif event.type == "model":
                details = {
                    "gen_ai.request.model": data["model"],
                    "gen_ai.usage.input_tokens": data["input_tokens"],
                    "gen_ai.usage.output_tokens": data["output_tokens"],
                    "waypost.cost": data["cost"],
                    "waypost.purpose": data.get("purpose"),
                }
                self._call(event, "chat", data["model"], details)
            elif event.type == "tool_finished":
                details = {"gen_ai.tool.name": data["tool"], "waypost.state": data["state"]}
                self._call(event, "execute_tool", data["tool"], details)
            elif event.type in _NOTED and (attempt := self._open.get(event.run_id)):
                attempt.add_event(event.type, _attributes(dict(data)), _nanoseconds(event))

    def _move(self, run: Any, event: Event) -> None:
        at = _nanoseconds(event)
        if attempt := self._open.pop(event.run_id, None):
            attempt.set_attribute("waypost.status", event.type)
            if event.type == "failed":
                attempt.set_attribute("error.type", event.data.get("kind") or "error")
                attempt.set_status(trace.StatusCode.ERROR, mask(event.data.get("error") or ""))
            attempt.end(at)
        if event.type != "running":
            return
        # A run that another process cancels or takes over never ends here.
        if len(self._open) >= MAX_OPEN:
            self._open.pop(next(iter(self._open))).end(at)
        details = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": run["workflow"],
            "gen_ai.conversation.id": run["thread_id"],
            "waypost.run_id": event.run_id,
            "waypost.version": run["version"],
        }
        name = mask(f"invoke_agent {run['workflow']}")
        self._open[event.run_id] = self._tracer.start_span(name, attributes=_attributes(details), start_time=at)

    def _call(self, event: Event, operation: str, name: str, details: dict[str, Any]) -> None:
        attempt, end = self._open.get(event.run_id), _nanoseconds(event)
        details |= {"gen_ai.operation.name": operation, "waypost.run_id": event.run_id}
        span = self._tracer.start_span(
            mask(f"{operation} {name}"),
            trace.set_span_in_context(attempt) if attempt else Context(),
            trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            _attributes(details | {"waypost.worker": event.worker}),
            start_time=end - int((event.data.get("seconds") or 0) * 1e9),
        )
        if event.data.get("state") == "failed":
            span.set_status(trace.StatusCode.ERROR)
        span.end(end)


def _attributes(details: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mask_data(details).items() if isinstance(value, str | int | float)}


def _nanoseconds(event: Event) -> int:
    return int(event.at.timestamp() * 1e6) * 1000
