"""Settings for one MCP server."""

from waypost.settings.section import Section


class McpSettings(Section):
    """The `[mcp]` table."""
