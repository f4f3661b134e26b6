"""Prepares arguments for validation: it decodes JSON that was sent as text, and prevents lossy conversions."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from waypost.errors import InvalidInput
from waypost.plain import MAX_DEPTH, LongFloat, dumps, loads, plain, shorten
from waypost.storage.classes import fields_of

_ANYTHING = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_JSON_TYPES = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object", type(None): "null"}
MAX_PROBLEMS = 5
Schema = Mapping[str, Any]
Problem = tuple[tuple[str | int, ...], str]
"""The path to a field, and what is wrong there."""


class Misfit(InvalidInput):
    """A value does not fit its schema. The message tells the first few of its `problems`."""

    def __init__(self, problems: list[Problem]) -> None:
        told = (f"{'.'.join(map(str, path))}: {what}" if path else what for path, what in problems[:MAX_PROBLEMS])
        more = len(problems) - MAX_PROBLEMS
        super().__init__("; ".join(shorten(each, 300) for each in told) + (f"; and {more} more" if more > 0 else ""))
        self.problems = problems

    def __reduce__(self) -> tuple[Any, ...]:
        return Misfit, (self.problems,)


class MarksDecimals(GenerateJsonSchema):
    """Makes the schema for `for_pydantic`. In the usual one, a `Decimal` looks like a `float | str`."""

    def decimal_schema(self, schema: Any) -> Any:
        return {"type": ["number", "string"], "decimal": True}


def for_schema(args: Any, schema: Schema) -> Any:
    """The arguments, with JSON that was sent as text decoded wherever the schema allows no string."""
    return _Reading(schema, is_for_pydantic=False).value(args, [schema], ())


def for_pydantic(args: Any, schema: Schema) -> Any:
    """The same, for Pydantic. That reads numbers from text itself, but would take `true` for 1 and round a decimal."""
    return _Reading(schema, is_for_pydantic=True).value(args, [schema], ())


@dataclasses.dataclass(frozen=True)
class _Reading:
    root: Schema
    is_for_pydantic: bool

    def value(self, value: Any, schemas: list[Any], path: tuple[Any, ...]) -> Any:
        """`schemas` are the alternatives for this place."""
        if type(value) in (int, float, type(None)) or len(path) > MAX_DEPTH:
            return value
        choices = [choice for schema in schemas for choice in self._choices(schema, ())]
        allowed = {name for choice in choices for name in _types(choice)}
        if isinstance(value, str) and "string" not in allowed:
            value = self._decoded(value, allowed)
        if isinstance(value, dict):
            objects = [each for each in choices if "object" in _types(each) and _has_tags(value, each)]
            return {key: self.value(item, _of_key(objects, key), (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            arrays = [each for each in choices if "array" in _types(each)]
            return [self.value(item, _of_item(arrays, at), (*path, at)) for at, item in enumerate(value)]
        return self._number(value, choices, allowed, path) if self.is_for_pydantic else value

    def _decoded(self, text: str, allowed: set[str]) -> Any:
        wanted = allowed & {"array", "object", "null"} if self.is_for_pydantic else allowed
        with suppress(ValueError, RecursionError, InvalidInput):  # Validation then says what is wrong with the text.
            if _json_type(value := plain(loads(text))) in wanted:
                return value
        return text

    def _number(self, value: Any, choices: list[Schema], allowed: set[str], path: tuple[Any, ...]) -> Any:
        if isinstance(value, bool) and "boolean" not in allowed:
            if "integer" in allowed or any(each.get("format") == "duration" for each in choices):
                raise Misfit([(path, f"Input should be a number, not {dumps(value)}")])
        elif isinstance(value, LongFloat):
            if "integer" in allowed and "number" not in allowed:
                exact = Decimal(value.text)
                return int(exact) if exact == int(exact) else value.text  # A fraction is then refused, not rounded.
            if any(each.get("decimal") for each in choices):
                return value.text
        return value

    def _choices(self, schema: Any, followed: tuple[str, ...]) -> Iterator[Schema]:
        """The alternatives that a schema offers, with its references and unions resolved."""
        if not isinstance(schema, Mapping):
            yield from [{}] * bool(schema)
            return
        rest = {key: part for key, part in schema.items() if key not in ("$ref", "anyOf", "oneOf", "allOf")}
        if isinstance(ref := schema.get("$ref"), str):
            target: Any = self.root if ref.startswith("#") and ref not in followed else {}
            for name in ref.split("/")[1:]:
                target = target.get(name, {}) if isinstance(target, Mapping) else {}
            parts, followed = [target], (*followed, ref)
        else:
            parts = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or []
        if not parts:
            yield schema
        for part in parts:
            yield from (rest | dict(choice) for choice in self._choices(part, followed))


def _json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "number")


def _types(schema: Schema) -> frozenset[str]:
    if "type" in schema:
        names = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
    elif "enum" in schema or "const" in schema:
        names = list(map(_json_type, schema.get("enum") or [schema.get("const")]))
    else:
        return _ANYTHING
    return frozenset([*names, "integer"] if "number" in names else names)


def _has_tags(value: dict[str, Any], schema: Schema) -> bool:
    """Whether an object can be this variant of a union, going by the fields that have one value."""
    fields = schema.get("properties", {}).items()
    return all(value[k] == v["const"] for k, v in fields if k in value and isinstance(v, Mapping) and "const" in v)


def _of_key(objects: list[Schema], key: str) -> list[Any]:
    found = []
    for each in objects:
        if key in each.get("properties", {}):
            found.append(each["properties"][key])
        elif "patternProperties" in each:
            found += each["patternProperties"].values()
        elif not each.get("properties") or each.get("additionalProperties"):
            found.append(each.get("additionalProperties", True))
    return found or [True]


def _of_item(arrays: list[Schema], index: int) -> list[Any]:
    found = [
        each["prefixItems"][index] if index < len(each.get("prefixItems", ())) else each.get("items", True)
        for each in arrays
    ]
    return found or [True]


def advice_for(given: Any, error: InvalidInput) -> str:
    """For a call from code that does not fit: what to pass instead, if the part at fault was not given as JSON."""
    for path, _ in error.problems if isinstance(error, Misfit) else ():
        value = given
        for key in path:
            with suppress(LookupError, TypeError):  # A path also names the members of a union.
                value = value[key] if isinstance(value, Mapping | list | tuple) else value  # type: ignore[index]
        if isinstance(value, bytes | bytearray):
            return " Arguments are sent as JSON, which has no bytes. Pass text, such as base64 or a file's path."
        if fields_of(value.__class__):
            return f" A {type(value).__name__} is sent as the JSON that it writes. Pass a dict of what the tool reads."
    return ""


def refuse_changed(given: Any, received: Any, path: str = "") -> None:
    """For a call from code: raise `InvalidInput` if an object would reach the tool as another of its class.

    Arguments travel as JSON. A secret is masked on the way, and a validator that converts would convert again.
    """
    if isinstance(given, Mapping) and isinstance(received, Mapping):
        for key in given.keys() & received.keys():
            refuse_changed(given[key], received[key], f"{path}.{key}" if path else str(key))
    elif isinstance(given, list | tuple) and isinstance(received, list | tuple):
        for index, pair in enumerate(zip(given, received, strict=False)):
            refuse_changed(*pair, f"{path}.{index}")
    elif hasattr(given, "get_secret_value"):
        raise InvalidInput(f"{path}: a secret cannot be an argument, since arguments are stored. Use ToolContext.deps")
    elif type(given) is type(received) and any(
        getattr(given, name, None) != getattr(received, name, None) for name in fields_of(given.__class__)
    ):
        raise InvalidInput(
            f"{path}: this {type(given).__name__} would reach the tool changed, since it is sent as JSON and "
            "validated again. Pass a dict of what its validators take"
        )
