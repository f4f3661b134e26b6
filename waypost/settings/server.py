"""Settings for the server and the console."""

from waypost.settings.section import Section


class ServerSettings(Section):
    """The `[server]` table."""
