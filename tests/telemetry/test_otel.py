"""The real OTLP exporter against a loopback receiver."""

import sys

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.telemetry.events import RUN_ID, event, model, row, tool
from tests.telemetry.planted import EMAIL, MASKED, TEXT, leaks
from tests.telemetry.receiver import Receiver
from waypost.errors import InvalidInput
from waypost.settings.telemetry import TelemetrySettings
from waypost.telemetry.observer import observe
from waypost.telemetry.tracing import flush


def test_an_attempt_is_a_span_with_its_calls_as_children(monkeypatch):
    with Receiver() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        listen = observe(TelemetrySettings(otel=True, metrics=False))
        listen(row(user_id=EMAIL), [event("running"), model(), event("retry", tool="refund", error=TEXT)])
        listen(row(user_id=EMAIL), [tool(), event("failed", kind="auth", error=TEXT)])
        flush(30)
    batches = [ExportTraceServiceRequest.FromString(body) for body in receiver.posted("/v1/traces")]
    chat, refund, attempt = [span for each in batches for span in each.resource_spans[0].scope_spans[0].spans]
    assert [chat.name, refund.name, attempt.name] == [
        "chat openai:gpt-4.1",
        "execute_tool refund",
        "invoke_agent support",
    ]
    assert chat.parent_span_id == refund.parent_span_id == attempt.span_id
    details = {each.key: each.value for each in chat.attributes}
    assert details["gen_ai.usage.input_tokens"].int_value == 100
    assert details["waypost.run_id"].string_value == RUN_ID
    assert chat.end_time_unix_nano - chat.start_time_unix_nano == 300_000_000
    assert (attempt.status.message, attempt.events[0].name) == (MASKED, "retry")
    assert not leaks(receiver.sent)


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "waypost.telemetry.otel", None)
    with pytest.raises(InvalidInput, match=r"waypost\[otel\]"):
        observe(TelemetrySettings(otel=True))
