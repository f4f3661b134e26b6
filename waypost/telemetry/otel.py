"""OpenTelemetry spans, made from runs' events: names, times, tokens and outcomes, and no content.

Names and attributes follow OpenTelemetry's semantic conventions for generative AI.
"""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

from waypost import payloads
from waypost.payloads import Emitted
from waypost.telemetry.masking import mask, mask_data
from waypost.telemetry.outbox import Outbox

MAX_OPEN = 10_000
_NOTED = (
    payloads.Asked, payloads.Decided, payloads.Retry, payloads.Fallback, payloads.Breaker, payloads.CacheHit,
    payloads.ToolError, payloads.TaskFinished,
)  # fmt: skip
# The providers that the conventions name differently from LangChain.
_PROVIDERS = {
    "amazon_bedrock": "aws.bedrock",
    "anthropic_bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    "azure_openai": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "bedrock_converse": "aws.bedrock",
    "google_anthropic_vertex": "gcp.vertex_ai",
    "google_genai": "gcp.gemini",
    "google_vertexai": "gcp.vertex_ai",
    "ibm": "ibm.watsonx.ai",
    "mistral": "mistral_ai",
    "mistralai": "mistral_ai",
    "xai": "x_ai",
}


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

    def __call__(self, run: Any, events: list[Emitted]) -> None:
        for event in events:
            match event.payload:
                case payloads.Moved() as moved:
                    self._move(run, event, moved)
                case payloads.Model() as call:
                    self._chat(run, event, call)
                case payloads.ToolFinished() as finished:
                    self._tool(run, event, finished)
                case other if isinstance(other, _NOTED) and (attempt := self._open.get(run["id"])):
                    attempt.add_event(other.type, _attributes(vars(other)), _nanoseconds(event))

    def _move(self, run: Any, event: Emitted, moved: payloads.Moved) -> None:
        at = _nanoseconds(event)
        if attempt := self._open.pop(run["id"], None):
            attempt.set_attribute("waypost.status", moved.type)
            if isinstance(moved, payloads.Failed):
                attempt.set_attribute("error.type", moved.kind)
                attempt.set_status(trace.StatusCode.ERROR, mask(moved.error))
            attempt.end(at)
        if not isinstance(moved, payloads.Running):
            return
        # A run that another process cancels or takes over never ends here.
        if len(self._open) >= MAX_OPEN:
            self._open.pop(next(iter(self._open))).end(at)
        kind = "workflow" if moved.kind in ("team", "workflow") else "agent"
        details = _about(run, f"invoke_{kind}") | {f"gen_ai.{kind}.name": run["workflow"]}
        details["waypost.version"] = run["version"]
        if kind == "agent":
            details["gen_ai.agent.version"] = run["version"]
        name = mask(f"invoke_{kind} {run['workflow']}")
        self._open[run["id"]] = self._tracer.start_span(name, attributes=_attributes(details), start_time=at)

    def _chat(self, run: Any, event: Emitted, call: payloads.Model) -> None:
        provider, _, model = call.model.partition(":") if ":" in call.model else ("unknown", "", call.model)
        details = _about(run, "chat") | {
            "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
            "gen_ai.request.model": model,
            "gen_ai.usage.input_tokens": call.input_tokens,
            "gen_ai.usage.output_tokens": call.output_tokens,
            "waypost.cost": call.cost,
            "waypost.purpose": call.purpose,
        }
        self._child(run, event, f"chat {model}", trace.SpanKind.CLIENT, details, call.seconds)

    def _tool(self, run: Any, event: Emitted, call: payloads.ToolFinished) -> None:
        details = _about(run, "execute_tool") | {
            "gen_ai.tool.name": call.tool,
            "gen_ai.tool.type": "function",
            "waypost.state": call.state,
        }
        if call.state == "failed":
            details["error.type"] = "tool_error"
        self._child(run, event, f"execute_tool {call.tool}", trace.SpanKind.INTERNAL, details, call.seconds or 0)

    def _child(
        self, run: Any, event: Emitted, name: str, kind: trace.SpanKind, details: dict[str, Any], seconds: float
    ) -> None:
        attempt, end = self._open.get(run["id"]), _nanoseconds(event)
        span = self._tracer.start_span(
            mask(name),
            trace.set_span_in_context(attempt) if attempt else Context(),
            kind,
            _attributes(details | {"waypost.worker": event.worker}),
            start_time=end - int(seconds * 1e9),
        )
        if "error.type" in details:
            span.set_status(trace.StatusCode.ERROR)
        span.end(end)


def _about(run: Any, operation: str) -> dict[str, Any]:
    return {"gen_ai.operation.name": operation, "gen_ai.conversation.id": run["thread_id"], "waypost.run_id": run["id"]}


def _attributes(details: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mask_data(details).items() if isinstance(value, str | int | float)}


def _nanoseconds(event: Emitted) -> int:
    return round(event.at * 1e6) * 1000
