"""Converts between Waypost's tools and LangChain's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from langchain_core.tools import BaseTool, StructuredTool, ToolException

from waypost.errors import Abandoned, InvalidInput, ToolError
from waypost.models import media
from waypost.patches.tool_calls import OPTIONS, PASSES_THROUGH
from waypost.plain import as_text
from waypost.tools.definition import Tool
from waypost.tools.langchain_calls import LangChainFunction
from waypost.tools.langchain_schemas import CheckedFirst
from waypost.tools.toolbox import wire_name


def from_langchain(original: BaseTool) -> Tool:
    if made_from := vars(original).get(OPTIONS) or vars(original).get(PASSES_THROUGH):
        return cast(Tool, made_from)  # It came from `as_langchain()`, and keeps its gate.
    is_async = getattr(original, "coroutine", type(original)._arun is not BaseTool._arun)
    function = LangChainFunction(original).acall if is_async else LangChainFunction(original).call
    return Tool(original.name, original.description, function, CheckedFirst(original), original=original)


def _content(result: Any) -> str | list[Any]:
    text, attached = media.split(result)
    return [{"type": "text", "text": text}, *attached] if attached else as_text(result)


class _PassThrough(StructuredTool):
    """Hands on every argument. `StructuredTool` keeps those named `config` and `run_manager` for itself."""

    def _run(self, /, *given: Any, **args: Any) -> Any:
        return cast(Any, self.func)(*given, **args)

    async def _arun(self, /, *given: Any, **args: Any) -> Any:
        return await cast(Any, self.coroutine)(*given, **args)


def to_langchain(tool: Tool) -> BaseTool:
    if tool.original is not None:
        # The tool itself, so that it keeps all of its features. A workflow finds its options on it.
        made = tool.original.model_copy(update={"name": wire_name(tool.name), "description": tool.description})
        vars(made)[OPTIONS] = tool
        return made

    @contextmanager
    def told_to_the_model() -> Iterator[None]:
        try:
            yield
        except (ToolError, Abandoned, InvalidInput) as error:
            raise ToolException(str(error)) from None

    def call(**args: Any) -> Any:
        with told_to_the_model():
            return _content(tool.invoke(args))

    async def acall(**args: Any) -> Any:
        with told_to_the_model():
            return _content(await tool.ainvoke(args))

    made = _PassThrough(
        name=wire_name(tool.name),
        description=tool.description,
        args_schema=tool.parameters.schema,
        func=call,
        coroutine=acall,
        handle_tool_error=True,
    )
    vars(made)[PASSES_THROUGH] = tool
    return made
