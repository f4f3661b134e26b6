"""From a run's committed events to logs, metrics and OpenTelemetry spans."""

from collections.abc import Callable
from typing import Any

from waypost.records import Event
from waypost.settings.telemetry import TelemetrySettings


def observe(settings: TelemetrySettings) -> Callable[[Any, list[Event]], None]:
    return lambda run, events: None
