"""Settings for model calls, rate limits, breakers and money."""

from waypost.settings.section import Section


class GatewaySettings(Section):
    """The `[gateway]` table."""
