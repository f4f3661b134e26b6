"""A LangChain tool's arguments, read as the tool will read them.

The schema that LangChain shows to models has lost the tool's aliases and validators. A rule, a `verify` and an undo
must get what the tool gets, so their values come from the tool's own schema. If a validator there raises, as one that
reads an injected argument does, they come from the schema that is shown.
"""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn
from weakref import ref

from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_function
from pydantic import BaseModel, Field, ValidationError, create_model

from waypost.errors import InvalidInput
from waypost.plain import plain
from waypost.tools.schemas import Checked, ModelParameters, Parameters, SchemaParameters


class _NotKnown:
    """Stands for an injected argument, which only the tool gets. A validator that reads it raises."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError("it is injected")

    __bool__ = __str__ = __format__ = _refuse


class _FromTool:
    def __init__(self, original: BaseTool) -> None:
        self._described = _as_model(original.tool_call_schema)
        self._whole = _as_model(original.args_schema) or self._described

    @cached_property
    def _parser(self) -> ModelParameters | None:
        if not (self._described and self._whole and _has_more_than_fields(self._whole)):
            return None
        own, hidden = self._described.model_fields.keys(), (Any, Field(default_factory=_NotKnown, exclude=True))
        injected: dict[str, Any] = dict.fromkeys(self._whole.model_fields.keys() - own, hidden)
        with suppress(Exception):  # A tool that only code calls may take objects that no schema describes.
            model = create_model(self._whole.__name__, __base__=self._whole, **injected) if injected else self._whole
            return ModelParameters(model, {name: name for name in own})
        return None

    def _refined(self, shown: Checked, args: Mapping[str, Any]) -> Checked:
        """`shown`, with the values of the tool's own schema if that can tell them here and now."""
        with suppress(InvalidInput):
            if self._parser:
                return replace(self._parser.check(args, strict_fields=False), canonical=shown.canonical)
        return shown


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
                self._whole.model_validate(deepcopy(raw))
            except ValidationError as error:  # Injected arguments are missing, and are not ours to check.
                if problems := [each["msg"] for each in error.errors() if each["type"] != "missing"]:
                    raise InvalidInput("; ".join(problems)) from None
        return replace(self._refined(checked, raw), raw=raw)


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
        self._original = ref(original)  # What is known of a tool is dropped with it.
        self._shown: ModelParameters | None = None
        with suppress(Exception):  # A tool that only code calls may have parameters that no schema describes.
            self.schema = plain(convert_to_openai_function(original)["parameters"])
            self._shown = ModelParameters(self._described) if self._described else None

    def of_edits(self, proposed: Mapping[str, Any]) -> CheckedFirst | None:
        """What checks an edit of these arguments. None if they hold what only the tool can read."""
        original = self._original()
        return CheckedFirst(original) if original and self._shown and self.check(proposed).parsed else None

    def check(self, args: Mapping[str, Any]) -> Checked:
        shown = Checked(self._defaults | dict(args), dict(args))
        with suppress(InvalidInput):
            shown = self._shown.check(args, strict_fields=False) if self._shown else shown
        return self._refined(shown, args)


def _as_model(schema: Any) -> type[BaseModel] | None:
    return schema if isinstance(schema, type) and issubclass(schema, BaseModel) else None


def _has_more_than_fields(model: type[BaseModel]) -> bool:
    """Whether the schema that is shown has lost anything. That of a plain function has not."""
    own = model.__pydantic_decorators__
    validators = (own.field_validators, own.model_validators, own.validators, own.root_validators)
    aliases = (field.validation_alias for field in model.model_fields.values())
    settings = model.model_config.keys() - {"arbitrary_types_allowed"}
    return any((*validators, *aliases, settings, model.__pydantic_post_init__, model.__pydantic_custom_init__))
