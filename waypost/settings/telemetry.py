"""Settings for traces, logs and metrics."""

from waypost.settings.section import Section


class TelemetrySettings(Section):
    """The `[telemetry]` table."""
