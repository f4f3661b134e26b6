"""Settings for workers and the queue."""

from waypost.settings.section import Section


class WorkerSettings(Section):
    """The `[worker]` table."""
