"""Settings for long-term memory and knowledge."""

from waypost.settings.section import Section


class MemorySettings(Section):
    """The `[memory]` table."""
