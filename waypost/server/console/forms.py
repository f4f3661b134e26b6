"""A form made from a JSON Schema, and the value that comes back from it."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

from waypost.drawing.text import unseen
from waypost.errors import InvalidInput
from waypost.plain import exact_float, from_json, text_or_boolean
from waypost.records import Request
from waypost.server.console.text import as_json, readable

Kind = Literal["line", "text", "number", "choice", "group", "list", "json"]
Path = tuple[str | int, ...]
Sent = Mapping[str, str]

MAX_DEPTH, MAX_PARTS = 6, 300
"""A value that is deeper or larger is edited as JSON."""

_TYPES = ((str, "string"), (bool, "boolean"), (int, "number"), (float, "number"), (dict, "object"), (list, "array"))
_ABSENT: Any = object()
_NUMBER = re.compile(r"[+-]?([0-9]{1,100}\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


class Mistakes(InvalidInput):
    """A form that cannot be taken. `at` has what is wrong with each field, by its id."""

    def __init__(self, at: Mapping[str, str]) -> None:
        super().__init__("Nothing was decided. Correct what is marked, and send it again.")
        self.at = at


@dataclass(frozen=True)
class Field:
    """One value in a form. `value` is what was proposed, and `sent` the form as it came back, if it did.

    A list sends `ID:list`, and `ID.N:item` for each of its items in order. N is the place that the item was
    proposed in, or for a new item any higher number. `within` has the definitions that the field is inside.
    """

    id: str
    name: str
    schema: Any
    value: Any
    required: bool
    root: Mapping[str, Any] = field(repr=False)
    sent: Sent = field(repr=False)
    within: tuple[Any, ...] = ()

    @cached_property
    def shape(self) -> Mapping[str, Any]:
        """The schema, seen through "this or null" and through a reference to a definition."""
        shape = self.schema if isinstance(self.schema, Mapping) else {}
        if len(options := [each for each in shape.get("anyOf", ()) if each != {"type": "null"}]) == 1:
            shape = {**options[0], **shape} if isinstance(options[0], Mapping) else shape
        if isinstance(types := shape.get("type"), list) and len(rest := [t for t in types if t != "null"]) == 1:
            shape = {**shape, "type": rest[0]}
        defined = self.root.get("$defs", {}).get(str(shape.get("$ref")).removeprefix("#/$defs/"))
        return {**defined, **shape} if isinstance(defined, Mapping) else shape

    @property
    def is_given(self) -> bool:
        return self.value is not _ABSENT

    @property
    def hint(self) -> str:
        return str(self.shape.get("description") or "")

    @property
    def default(self) -> str | None:
        return None if self.shape.get("default") in (None, "") else readable(self.shape["default"])

    @property
    def choices(self) -> tuple[Any, ...]:
        is_yes_or_no = self.shape.get("type") == "boolean" or isinstance(self.value, bool)
        return tuple(self.shape.get("enum") or ((True, False) if is_yes_or_no else ()))

    @cached_property
    def kind(self) -> Kind:
        value, declared = self.value, self.shape.get("type")
        if self.choices and (self._is_empty or as_json(value) in map(as_json, self.choices)):
            return "choice"
        if not self._is_empty:
            declared = _type_of(value)
        if declared == "string" and self._is_empty:
            return "line"
        if declared == "string" and not unseen(value):
            return "text" if "\n" in value or len(value) > 60 else "line"
        if declared in ("number", "integer"):
            return "number"
        # An empty field of a type that holds itself would never end.
        is_endless = self._is_empty and self.shape.get("$ref") in filter(None, self.within)
        if is_endless or len(self.within) >= MAX_DEPTH or _size(value) > MAX_PARTS:
            return "json"
        if declared == "object" and (self.shape.get("properties") or (value and not self._is_empty)):
            return "group"
        return "list" if declared == "array" and "prefixItems" not in self.shape else "json"

    @property
    def text(self) -> str:
        """How the form shows what was proposed. A choice's text is its JSON."""
        return "" if self._is_empty else self.value if self.kind in ("line", "text") else as_json(self.value)

    @property
    def typed(self) -> str:
        return self.sent.get(self.id, self.text).replace("\r\n", "\n")

    @cached_property
    def parts(self) -> list["Field"]:
        """The fields of a group, or the items of a list."""
        if self.kind == "group":
            return _members(self, f"{self.id}.")
        given = [] if self._is_empty else self.value
        numbers: Sequence[int] = range(len(given))
        if f"{self.id}:list" in self.sent:
            item = re.compile(rf"{re.escape(self.id)}\.(0|[1-9][0-9]{{0,5}}):item")
            numbers = [int(found[1]) for name in self.sent if (found := item.fullmatch(name))][: 2 * MAX_PARTS]
        return [self._item(str(n), given[n] if n < len(given) else _ABSENT) for n in numbers]

    @property
    def new_item(self) -> "Field":
        """What the page's script copies to add to a list, with a number in the place of `new`."""
        return self._item("new", _ABSENT)

    @property
    def _is_empty(self) -> bool:
        return self.value is _ABSENT or self.value is None

    def _item(self, number: str, value: Any) -> "Field":
        schema = self.shape.get("items")
        if not schema and value is _ABSENT:
            schema = _like(self.value[-1]) if not self._is_empty and self.value else None
        return self._part(f"{self.id}.{number}", self.name, schema, value, True)

    def _part(self, id: str, name: str, schema: Any, value: Any, required: bool) -> "Field":
        within = (*self.within, self.shape.get("$ref"))
        return replace(self, id=id, name=name, schema=schema, value=value, required=required, within=within)


def _members(group: Field, prefix: str) -> list[Field]:
    given = group.value if isinstance(group.value, dict) else {}
    shapes, required = group.shape.get("properties") or {}, group.shape.get("required") or ()
    return [
        group._part(f"{prefix}{number}", name, shapes.get(name), given.get(name, _ABSENT), name in required)
        for number, name in enumerate({**shapes, **given})
    ]


def _like(value: Any) -> dict[str, Any]:
    """A schema for another item like this one, in a list that has no schema for its items."""
    if isinstance(value, dict):
        return {"type": "object", "properties": {name: _like(part) for name, part in value.items()}}
    return {"type": _type_of(value)}


def _type_of(value: Any) -> str | None:
    return next((name for kind, name in _TYPES if isinstance(value, kind)), None)


def _size(value: Any) -> int:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(_size, parts))


def editable(request: Request, sent: Sent | None = None) -> list[Field]:
    """The arguments that an approver may change. The others are left out of the form, and so stay as they are."""
    approval = request.approval
    return [each for each in fields_of(request, sent) if approval is None or each.name in approval.editable]


def is_one_answer(request: Request) -> bool:
    """Whether a question takes one value, rather than named fields."""
    return request.kind == "question" and not (request.schema or {}).get("properties")


def is_open_ended(request: Request) -> bool:
    """A graph's own question that does not say what it takes: text, yes or no, or anything else."""
    return request.kind == "question" and request.about != "question" and not request.schema


def fields_of(request: Request, sent: Sent | None = None) -> list[Field]:
    """The fields of an approval's arguments, or of a question's answer."""
    schema = request.schema or {}
    if is_one_answer(request):
        return [Field("f0", "Answer", schema or {"type": "string"}, _ABSENT, True, schema, sent or {})]
    given = request.args if request.kind != "question" else {}
    return _members(Field("", "", schema, given, True, schema, sent or {}), "f")


class Filled:
    """The `value` of a form that was sent. Making one raises `Mistakes` if a field cannot be read."""

    def __init__(self, request: Request, sent: Sent) -> None:
        self._ids: dict[Path, str] = {}
        self._mistakes: dict[str, str] = {}
        fields = fields_of(request, sent)
        if is_one_answer(request):
            self.value = self._needed(fields[0], self._read(fields[0], ()))
        else:
            self.value = self._group(fields, (), is_wanted=True)
        if is_open_ended(request) and not self._mistakes:
            self.value = self._open_ended(self.value, is_json=bool(sent.get("is_json")))
        if self._mistakes:
            raise Mistakes(self._mistakes)

    def place(self, problems: Sequence[tuple[Path, str]]) -> dict[str, str]:
        """Each of a validator's problems at the field nearest to its path, by that field's id."""
        placed: dict[str, str] = {}
        for path, message in problems:
            nearest = (self._ids[path[:end]] for end in range(len(path), -1, -1) if path[:end] in self._ids)
            placed.setdefault(next(nearest, ""), message)
        return placed

    def _open_ended(self, text: str, *, is_json: bool) -> Any:
        if not is_json:
            return text_or_boolean(text)
        try:
            return from_json(text, "This")
        except InvalidInput as error:
            self._mistakes["f0"] = str(error)

    def _read(self, field: Field, path: Path) -> Any:
        self._ids[path] = field.id
        is_wanted = field.required and field.value is not None
        if field.kind == "group":
            found = self._group(field.parts, path, is_wanted=is_wanted)
            return found if found or is_wanted or isinstance(field.value, dict) else field.value
        if field.kind == "list":
            items = [self._needed(part, self._read(part, (*path, place))) for place, part in enumerate(field.parts)]
            return items if items or is_wanted or isinstance(field.value, list) else field.value
        typed = field.typed
        # What was not touched stays exactly as it was, whatever a round trip through text would do to it.
        if typed == field.text:
            return field.value
        if field.kind in ("line", "text"):
            return _ABSENT if field.required and not typed.strip() else typed
        try:
            return (
                _ABSENT if not typed.strip() else _number(typed) if field.kind == "number" else from_json(typed, "This")
            )
        except InvalidInput as error:
            self._mistakes[field.id] = str(error)

    def _group(self, fields: list[Field], path: Path, *, is_wanted: bool) -> dict[str, Any]:
        """An optional group that is left empty is left out, with the fields that it would need."""
        read = [(each, self._read(each, (*path, each.name))) for each in fields]
        if is_wanted or any(value not in (_ABSENT, [], {}) for _, value in read):
            return {each.name: value for each, value in read if self._needed(each, value) is not _ABSENT}
        return {each.name: value for each, value in read if each.is_given and value is not _ABSENT}

    def _needed(self, field: Field, value: Any) -> Any:
        if value is _ABSENT and field.required:
            self._mistakes[field.id] = "This cannot be left blank."
        return value


def _number(typed: str) -> int | float:
    # A Chinese keyboard types full-width digits. A comma could mean thousands or decimals, so it is refused.
    text = "".join(unicodedata.normalize("NFKC", c) if "！" <= c <= "～" else c for c in typed.strip())
    if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        raise InvalidInput("This must be a number such as 1200.50, with no commas or units.")
    return int(text) if text.lstrip("+-").isdigit() else _decimal(text)


def _decimal(text: str) -> float:
    # By way of Decimal, because the digits that are kept must be JSON, which has no "+5" or ".5".
    return exact_float(str(Decimal(text)))


def text_of(sent: Sent, name: str) -> str:
    """What was typed in a plain field."""
    return sent.get(name, "").replace("\r\n", "\n").strip()
