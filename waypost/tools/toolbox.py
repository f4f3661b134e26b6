"""An agent's tools, under names that every provider accepts."""

import difflib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from waypost.errors import InvalidInput
from waypost.plain import digest, shorten

if TYPE_CHECKING:
    from waypost.engine.attempt import Attempt
    from waypost.tools.definition import Tool
    from waypost.tools.ranking import ToolIndex

_ACCEPTED = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class ToolSource(ABC):
    """Tools that are known only once a run needs them, such as an MCP server's."""

    @abstractmethod
    async def tools(self, attempt: "Attempt") -> "Sequence[Tool]":
        """The tools for this run's user. Keep connections in `attempt.services.resources`."""


def wire_name(name: str, taken: Iterable[str] = ()) -> str:
    """The name by which models know a tool. Providers accept only up to 64 ASCII letters, digits, "_" and "-"."""
    if _ACCEPTED.fullmatch(name):
        return name
    simple = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
    if name.isascii() and _ACCEPTED.fullmatch(simple) and simple not in taken:
        return simple
    stem = simple.strip("_-").lstrip("0123456789-")[:54] or "tool"
    return f"{stem}_{digest(name, size=4)}"


def spec(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """A tool as models are told of it, in OpenAI's format."""
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


class Toolbox:
    """`reserved` are the names of the agent's workers, and of the built-in tools that it cannot do without."""

    def __init__(self, owner: str, tools: "Iterable[Tool]", reserved: Iterable[str] = ()) -> None:
        self.by_name: dict[str, Tool] = {}
        self.reserved = tuple(reserved)
        taken = set(reserved)
        for tool in tools:
            if tool.name in taken:
                whose = "two tools" if tool.name in self.by_name else "a tool and a worker or built-in tool"
                raise InvalidInput(f"{owner} has {whose} named {tool.name}. Rename one with tool(fn, name=...).")
            taken.add(tool.name)
            self.by_name[tool.name] = tool
        self.by_wire_name: dict[str, Tool] = {}
        self.specs: dict[str, dict[str, Any]] = {}
        for tool in self.by_name.values():
            taken.add(name := wire_name(tool.name, taken))
            self.by_wire_name[name] = tool
            description = tool.description if tool.name.isascii() else f"{tool.name}: {tool.description}"
            self.specs[name] = spec(name, description, tool.parameters.schema)

    def find(self, name: str) -> "Tool | None":
        return self.by_wire_name.get(name) or self.by_name.get(name)

    def accepted(self, called: str) -> str:
        """A called name in a form that providers accept. One that the model invented never becomes a real tool's."""
        known = (name for name, tool in self.by_wire_name.items() if tool.name == called)
        return next(known, None) or wire_name(called, [*self.by_wire_name, *self.reserved])

    @cached_property
    def index(self) -> "ToolIndex":
        from waypost.tools.ranking import ToolIndex

        return ToolIndex(list(self.specs.values()))


def unknown_tool(name: str, offered: list[str]) -> str:
    close = difflib.get_close_matches(name, offered, n=1)
    choices = f"Choose from: {', '.join(offered)}." if offered else "You have no tools; answer in words."
    return f"There is no tool named {shorten(name, 80)!r}. {f'Did you mean {close[0]}? ' if close else ''}{choices}"
