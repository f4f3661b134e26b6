"""A LangChain tool's arguments, read as the tool will read them.

The schema that LangChain shows to models has lost the tool's aliases and validators. A rule, a `verify` and an undo
must get what the tool gets, so their values come from the tool's own schema.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_function
from pydantic import BaseModel, ValidationError, create_model

from waypost.errors import InvalidInput
from waypost.plain import plain
from waypost.tools.schemas import Checked, ModelParameters, Parameters, SchemaParameters


class _FromTool:
    def __init__(self, original: BaseTool) -> None:
        self._described = _as_model(original.tool_call_schema)
        self._whole = _as_model(original.args_schema) or self._described

    @cached_property
    def _parser(self) -> ModelParameters | None:
        if not (self._described and self._whole):
            return None
        own = self._described.model_fields.keys()
        injected: dict[str, Any] = dict.fromkeys(self._whole.model_fields.keys() - own, (Any, None))
        with suppress(Exception):  # A tool that only code calls may take objects that no schema describes.
            model = create_model(self._whole.__name__, __base__=self._whole, **injected) if injected else self._whole
            return ModelParameters(model, {name: name for name in own})
        return None

    def parsed(self, args: Mapping[str, Any]) -> Checked | None:
        """None if the arguments do not fit, or if only the tool can tell, since it is given more than these."""
        with suppress(InvalidInput):
            return self._parser.check(args, strict_fields=False) if self._parser else None
        return None


class CheckedFirst(_FromTool):
    """Checks the arguments, but passes them on unparsed. LangChain parses them, and would convert them twice."""

    def __init__(self, original: BaseTool) -> None:
        super().__init__(original)
        self._shown: Parameters
        if original.args_schema is not None and self._described:
            self._shown = ModelParameters(self._described)
        else:
            self._shown = SchemaParameters(convert_to_openai_function(original)["parameters"], original.name)
        self.schema = self._shown.schema

    def check(self, args: Mapping[str, Any]) -> Checked:
        checked = self._shown.check(args)
        raw = dict(checked.read or args)
        if self._whole:
            try:
                self._whole.model_validate(raw)
            except ValidationError as error:  # Injected arguments are missing, and are not ours to check.
                if problems := [each["msg"] for each in error.errors() if each["type"] != "missing"]:
                    raise InvalidInput("; ".join(problems)) from None
        return replace(self.parsed(raw) or checked, canonical=checked.canonical, raw=raw)


class LeftToTheTool(_FromTool):
    """The tool checks its arguments itself. They are parsed here only for a rule, which may then raise."""

    def __init__(self, original: BaseTool) -> None:
        super().__init__(original)
        self._defaults = {
            name: part["default"]
            for name, part in original.args.items()
            if isinstance(part, dict) and "default" in part
        }
        self.schema: dict[str, Any] = {"type": "object", "properties": {}}
        self.of_edits: CheckedFirst | None = None
        with suppress(Exception):  # A tool that only code calls may have parameters that no schema describes.
            self.schema = plain(convert_to_openai_function(original)["parameters"])
            self.of_edits = CheckedFirst(original) if self._described else None

    def check(self, args: Mapping[str, Any]) -> Checked:
        return self.parsed(args) or Checked(self._defaults | dict(args), dict(args))


def _as_model(schema: Any) -> type[BaseModel] | None:
    return schema if isinstance(schema, type) and issubclass(schema, BaseModel) else None
