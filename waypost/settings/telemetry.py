"""Settings for traces, logs and metrics."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from waypost.settings.section import Section

_Level = Annotated[
    Literal["debug", "info", "warning", "error"], BeforeValidator(lambda name: str(name).lower())
]


class TelemetrySettings(Section):
    """The `[telemetry]` table. LangSmith and the OpenTelemetry exporter read their own usual variables."""

    log_level: _Level = "info"
    log_format: Literal["auto", "json", "console"] = "auto"
    """"auto" is "console" on a terminal, and "json" elsewhere."""
    metrics: bool = True
    otel: bool = False
