"""Finding a tool that a workflow's nodes call, without running them."""

from langchain_core.tools import BaseTool

from waypost.engine import references
from waypost.tools.definition import Tool
from waypost.tools.foreign import as_tool


def in_code_of(workflow: object, name: str) -> Tool | None:
    """The tool of this name that the code refers to, before any options by name. None if it has none, or several."""
    named = [each for each in references.within(workflow, (Tool, BaseTool), stop_at=BaseTool) if each.name == name]
    # A foreign `Tool` only holds options, or stands for a LangChain tool.
    found = [each for each in named if isinstance(each, Tool) and not each.is_foreign]
    found = found or [as_tool(each) for each in named if isinstance(each, BaseTool)]
    return found[0] if len({id(each.parameters) for each in found}) == 1 else None
