"""From a run's committed events to logs, metrics and OpenTelemetry spans."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from waypost.errors import InvalidInput
from waypost.payloads import Emitted
from waypost.settings.telemetry import TelemetrySettings
from waypost.telemetry.logs import log_events
from waypost.telemetry.variables import is_tracing_on

Listener = Callable[[Any, list[Emitted]], None]


def observe(settings: TelemetrySettings) -> Listener:
    """A listener for each commit: it takes the run, indexable by column, and that commit's events."""
    spans = _spans() if settings.otel else None
    if is_tracing_on() and "langsmith" in sys.modules:
        from waypost.telemetry.tracing import mask_by_default

        mask_by_default()  # Now, before a traced handler around the first run gives LangSmith a default of its own.

    def listen(run: Any, events: list[Emitted]) -> None:
        log_events(settings, run, events)
        if settings.metrics:
            _counter()(run, events)
        if spans:
            spans(run, events)

    return listen


@cache
def _counter() -> Listener:
    from waypost.telemetry.metrics import count

    return count


def _spans() -> Listener:
    try:
        from waypost.telemetry.otel import Spans
    except ImportError:
        raise InvalidInput(
            "The setting telemetry.otel needs OpenTelemetry. Install it: pip install 'waypost[otel]'."
        ) from None
    return Spans()
