"""A tool's parameters: their JSON Schema, and the check that every call passes first."""

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import UnionType
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from waypost.errors import InvalidInput
from waypost.plain import dumps, plain, shorten
from waypost.storage.classes import fields_of, input_name
from waypost.tools import arguments, identity
from waypost.tools.arguments import Misfit, Problem

_PYTHON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "list": "array"}
_NESTED = ("items", "additionalProperties", "prefixItems", "anyOf", "oneOf")
_BY_NAME = ("properties", "$defs", "definitions")

Path = tuple[str, ...]
"""The way to a part of parsed arguments."""


@dataclass(frozen=True)
class Checked:
    """Arguments that fit. `canonical` is equal for two calls exactly when their `values` are.

    `values` go to predicates, to `verify` and, unless it parses them itself from `raw`, to the function.
    """

    values: dict[str, Any]
    canonical: Any
    raw: dict[str, Any] | None = None
    read: dict[str, Any] = field(default_factory=dict)
    """The arguments as JSON, with what was sent as text decoded: what `raw` should be made of."""
    parsed: BaseModel | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    """The name in `values` of each field of `parsed`."""
    may_vary: bool = False
    """Its schema has a factory or a validator, so another validation could give other values."""
    made: Mapping[Path, Any] = field(default_factory=dict)
    """The ids and times in `parsed` that validation made, as far as they have been looked for."""
    may_be_dated: bool = False
    """A validator made something that may come from the clock, so the same arguments could get another `canonical`."""


class Parameters(Protocol):
    schema: dict[str, Any]

    def check(self, args: Mapping[str, Any]) -> Checked:
        """Raise `InvalidInput`, in words that a model or a person can act on, if the arguments do not fit."""


class ModelParameters:
    """Parameters that a Pydantic model describes. `names` maps its fields to the function's parameters."""

    def __init__(self, model: type[BaseModel], names: Mapping[str, str] | None = None) -> None:
        self._model = model
        self._names = names or {name: name for name in model.model_fields}
        self._described = model.model_json_schema(schema_generator=_Described)
        self.schema = without(self._described, "title")
        self.schema.pop("description", None)

    def parse(self, args: Any, *, strict_fields: bool = True) -> BaseModel:
        return self._validate(arguments.for_pydantic(args, self._marked), strict_fields)

    def _validate(self, args: Any, strict_fields: bool) -> BaseModel:
        # As JSON, which is what a model sends: a strict field then takes a date written as text.
        try:
            return self._model.model_validate_json(dumps(args), extra=self._extra if strict_fields else None)
        except ValidationError as error:
            raise Misfit([_pydantic_problem(each) for each in error.errors()]) from None
        except Exception as error:  # A validator of the user's that raised something else.
            raise InvalidInput(f"{type(error).__name__}: {error}") from None

    def check(self, args: Mapping[str, Any], *, strict_fields: bool = True) -> Checked:
        read = arguments.for_pydantic(dict(args), self._marked)
        parsed = self._validate(read, strict_fields)
        values = {name: getattr(parsed, own) for own, name in self._names.items()}
        values |= parsed.model_extra or {}
        canonical = identity.of_record(parsed)
        return Checked(values, canonical, read=read, parsed=parsed, names=self._names, may_vary=self._may_vary)

    @cached_property
    def _may_vary(self) -> bool:
        core = str(self._model.__pydantic_core_schema__)
        return any(word in core for word in ("default_factory", "'function-", "post_init", "'custom_init': True"))

    @cached_property
    def _marked(self) -> dict[str, Any]:
        if "decimal" not in str(self._model.__pydantic_core_schema__):
            return self._described
        return self._model.model_json_schema(schema_generator=arguments.MarksDecimals)

    @property
    def _extra(self) -> Any:
        return None if self._model.model_config.get("extra") == "allow" else "forbid"


class SchemaParameters:
    """Parameters that a JSON Schema describes. An object that lists its fields takes no others."""

    def __init__(self, schema: Mapping[str, Any], owner: str) -> None:
        self.schema = {"type": "object", "properties": {}} | _rewrite(plain(schema), _standard)
        self._validator = _validator(_rewrite(self.schema if schema else {}, _closed), owner)

    def check(self, args: Mapping[str, Any]) -> Checked:
        args = arguments.for_schema(dict(args), self.schema)
        _raise_problems(self._validator, args)
        return Checked(dict(args), identity.of_json(args, self.schema), read=dict(args))


class _Described(GenerateJsonSchema):
    """Takes the text in `Annotated[int, "In cents"]` as a field's description, as LangChain's tools do."""

    def model_schema(self, schema: Any) -> Any:
        return _described(super().model_schema(schema), schema["cls"])

    def dataclass_schema(self, schema: Any) -> Any:
        return _described(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> Any:
        return _described(super().typed_dict_schema(schema), schema.get("cls", dict))


def _described(schema: dict[str, Any], cls: type) -> dict[str, Any]:
    for name, annotation in fields_of(cls).items():
        part = schema.get("properties", {}).get(input_name(cls, name))
        if part is not None and (text := _description_in(annotation)):
            part.setdefault("description", text)
    return schema


def _description_in(annotation: Any) -> str | None:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        texts = (getattr(each, "documentation", each) for each in parts[1:])  # Text, or a `Doc`.
        return next((each for each in texts if isinstance(each, str)), None) or _description_in(parts[0])
    if origin in (typing.Union, UnionType, typing.Required, typing.NotRequired):
        return " ".join(filter(None, map(_description_in, parts))) or None
    return None


def check_against(schema: Mapping[str, Any], value: Any) -> None:
    """Check a person's value against the schema that was stored with the request."""
    _raise_problems(_validator(_rewrite(schema, _closed), "the request"), value)


def from_function(function: Callable[..., Any], owner: str, injected: type) -> tuple[ModelParameters, list[str]]:
    """A function's parameters, and the names of those annotated `injected`, which models do not see."""
    fields: dict[str, Any] = {}
    names: dict[str, str] = {}
    signature = signature_of(function, owner)
    hidden = hidden_in(signature, injected)
    for name, parameter in signature.parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InvalidInput(
                f"Tool {owner} takes {parameter}, which a model cannot fill. Name each parameter, "
                "or take **kwargs and pass a JSON Schema as tool(schema=)."
            )
        if name not in hidden:
            # Fields get neutral names, since a parameter may be called `json`, `copy` or `_id`.
            names[own := f"f{len(names)}"] = name
            annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
            default = ... if parameter.default is parameter.empty else parameter.default
            if isinstance(default, FieldInfo):
                fields[own] = typing.Annotated[annotation, default, Field(alias=name)]
            else:
                fields[own] = (typing.Annotated[annotation, Field(alias=name)], default)
    try:
        model = create_model("Arguments", __config__=ConfigDict(allow_inf_nan=False), **fields)
        return ModelParameters(model, names), hidden
    except PydanticUserError as error:
        raise InvalidInput(
            f"Tool {owner} has a parameter that a model cannot fill ({error.message.splitlines()[0]}). "
            "Use plain types or Pydantic models, and reach clients through ToolContext.deps."
        ) from None


def signature_of(function: Callable[..., Any], owner: str) -> inspect.Signature:
    # What a partial has bound is the author's, perhaps a key: a model must neither see it nor replace it.
    whole, bound = inspect.signature(function), function.keywords if isinstance(function, partial) else {}
    signature = whole.replace(parameters=[each for name, each in whole.parameters.items() if name not in bound])
    scope = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
    try:
        hints = typing.get_type_hints(
            type("_", (), {"__annotations__": {n: p.annotation for n, p in signature.parameters.items()}}),
            scope,
            include_extras=True,
        )
    except NameError as error:
        raise InvalidInput(
            f"Tool {owner} has an annotation that cannot be resolved ({error}). Define the type at module level."
        ) from None
    return signature.replace(parameters=[p.replace(annotation=hints[n]) for n, p in signature.parameters.items()])


def hidden_in(signature: inspect.Signature, injected: type) -> list[str]:
    def is_injected(annotation: Any) -> bool:
        return annotation is injected or injected in typing.get_args(annotation)

    return [name for name, parameter in signature.parameters.items() if is_injected(parameter.annotation)]


def without(schema: Mapping[str, Any], *keywords: str) -> dict[str, Any]:
    return dict(_rewrite(schema, lambda part: {k: v for k, v in part.items() if k not in keywords}))


def difference(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """How a tool's parameters changed, in words."""
    old, new = (without(schema, "description") for schema in (before, after))
    was, now = old.get("properties", {}), new.get("properties", {})
    required = set(old.get("required", ())) ^ set(new.get("required", ()))
    changes = [f"{name} was removed" for name in was if name not in now]
    changes += [f"{name} was added" for name in now if name not in was]
    changes += [f"{name} changed" for name in was if name in now and (was[name] != now[name] or name in required)]
    return ", ".join(changes) or "a nested type changed"


def _rewrite(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Apply `change` to a schema and to each schema inside it. A field's name is never taken for a keyword."""
    if isinstance(schema, list):
        return [_rewrite(part, change) for part in schema]
    if not isinstance(schema, Mapping):
        return schema
    result = change(dict(schema))
    for key, value in result.items():
        if key in _NESTED:
            result[key] = _rewrite(value, change)
        elif key in _BY_NAME and isinstance(value, Mapping):
            result[key] = {name: _rewrite(part, change) for name, part in value.items()}
    return result


def _standard(part: dict[str, Any]) -> dict[str, Any]:
    """Schemas written by hand often use Python's names for types."""
    if part.get("type") == "any":
        del part["type"]
    elif isinstance(part.get("type"), str):
        part["type"] = _PYTHON_TYPES.get(part["type"], part["type"])
    return part


def _closed(part: dict[str, Any]) -> dict[str, Any]:
    is_whole = "type" in part and not part.keys() & {"allOf", "anyOf", "oneOf", "$ref", "if"}
    if is_whole and part.get("properties"):
        part.setdefault("additionalProperties", False)
    return part


def _validator(schema: dict[str, Any], owner: str) -> Any:
    from jsonschema import SchemaError

    from waypost.tools.patterns import validator_for

    try:
        return validator_for(schema)
    except SchemaError as error:
        where = ".".join(map(str, error.absolute_path))
        raise InvalidInput(f"The schema of {owner} is not JSON Schema at {where}: {error.message}.") from None


def _raise_problems(validator: Any, value: Any) -> None:
    from referencing.exceptions import Unresolvable

    try:
        problems = [(tuple(error.absolute_path), error.message) for error in validator.iter_errors(value)]
    except Unresolvable as error:
        problems = [((), f"the schema refers to {error.ref}, which it does not hold")]
    if problems:
        raise Misfit(problems)


def _pydantic_problem(error: Any) -> Problem:
    if error["type"] == "extra_forbidden":
        return error["loc"], "there is no such field"
    got = "" if error["type"] == "missing" else f" (got {shorten(repr(error['input']), 60)})"
    return error["loc"], error["msg"] + got
