"""A form made from a JSON Schema, and the value that comes back from it."""

import json
import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from waypost.errors import InvalidInput
from waypost.records import Request
from waypost.server.console.text import as_json, has_unseen, readable

Kind = Literal["line", "text", "number", "choice", "json"]

_ABSENT: Any = object()
_NUMBER = re.compile(r"[+-]?([0-9]{1,100}\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class Field:
    """`value` is what was proposed, and `text` how the form shows it. A choice's text is its JSON."""

    id: str
    name: str
    kind: Kind
    value: Any
    text: str
    required: bool
    hint: str
    default: str | None
    choices: tuple[Any, ...]

    @property
    def is_given(self) -> bool:
        return self.value is not _ABSENT

    def read(self, form: Mapping[str, str]) -> Any:
        typed = form.get(self.id, self.text).replace("\r\n", "\n")
        # What was not touched stays exactly as it was, whatever a round trip through text would do to it.
        if typed == self.text and (self.is_given or not typed):
            return self.value
        if self.kind in ("line", "text"):
            return typed
        if not typed.strip():
            return _ABSENT
        return _number(self.name, typed) if self.kind == "number" else read_json(self.name, typed)


def read_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{name} is not valid JSON ({error}). Text needs straight double quotes.") from None


def _number(name: str, typed: str) -> int | float:
    # A Chinese keyboard types full-width digits. A comma could mean thousands or decimals, so it is refused.
    text = "".join(unicodedata.normalize("NFKC", c) if "！" <= c <= "～" else c for c in typed.strip())
    if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        raise InvalidInput(f"{name} must be a number such as 1200.50, with no commas or units.")
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def fields_of(request: Request) -> list[Field]:
    """The fields of an approval's arguments, or of a question's answer."""
    schema = request.schema or {}
    if request.kind == "question" and not schema.get("properties"):
        return [_field("f0", "Answer", schema or {"type": "string"}, schema, _ABSENT, True)]
    given = request.args if request.kind != "question" and isinstance(request.args, dict) else {}
    shapes, required = schema.get("properties") or {}, schema.get("required") or ()
    return [
        _field(f"f{number}", name, shapes.get(name), schema, given.get(name, _ABSENT), name in required)
        for number, name in enumerate({**shapes, **given})
    ]


def value_of(request: Request, form: Mapping[str, str]) -> Any:
    values = {field.name: value for field in fields_of(request) if (value := field.read(form)) is not _ABSENT}
    if request.kind == "question" and not (request.schema or {}).get("properties"):
        if not values:
            raise InvalidInput("The answer is empty. Write one, or decline.")
        return values["Answer"]
    return values


def _field(id: str, name: str, shape: Any, root: Mapping[str, Any], value: Any, required: bool) -> Field:
    shape = _simplest(shape, root)
    choices = tuple(shape.get("enum") or ((True, False) if shape.get("type") == "boolean" else ()))
    kind = _kind(shape, choices, value)
    return Field(
        id=id,
        name=name,
        kind=kind,
        value=value,
        text="" if value is _ABSENT else value if kind in ("line", "text") else as_json(value),
        required=required,
        hint=str(shape.get("description") or ""),
        default=readable(shape["default"]) if shape.get("default") not in (None, "") else None,
        choices=choices,
    )


def _simplest(shape: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Look through "this or null", and through a reference to a definition."""
    if not isinstance(shape, Mapping):
        return {}
    if len(options := [each for each in shape.get("anyOf", ()) if each != {"type": "null"}]) == 1:
        shape = {**options[0], **shape} if isinstance(options[0], Mapping) else shape
    defined = root.get("$defs", {}).get(str(shape.get("$ref")).removeprefix("#/$defs/"))
    return {**defined, **shape} if isinstance(defined, Mapping) else shape


def _kind(shape: Mapping[str, Any], choices: tuple[Any, ...], value: Any) -> Kind:
    is_absent, declared = value is _ABSENT, shape.get("type")
    if choices and (is_absent or as_json(value) in map(as_json, choices)):
        return "choice"
    if isinstance(value, str) and not has_unseen(value):
        return "text" if "\n" in value or len(value) > 60 else "line"
    if type(value) in (int, float) or (is_absent and declared in ("number", "integer")):
        return "number"
    return "line" if is_absent and declared == "string" else "json"
