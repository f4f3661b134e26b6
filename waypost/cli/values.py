"""Reading what a person gives: JSON, files, ages, and values for a request."""

import re
import sys
import unicodedata
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from waypost.errors import InvalidInput
from waypost.plain import from_json, text_or_boolean
from waypost.records import Request
from waypost.text_files import decode

_NARROW = str.maketrans("０１２３４５６７８９．。－", "0123456789..-")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def json_object(given: str | None, what: str) -> dict[str, Any] | None:
    if given is None:
        return None
    if not isinstance(value := from_json(given, what), dict):
        raise InvalidInput(f"""{what} takes a JSON object, such as '{{"name": "value"}}'.""")
    return value


def json_or_text(given: str) -> Any:
    """A mistyped object is refused, and `False` is a boolean. As text, either would count as true in a graph's `if`."""
    try:
        return from_json(given, "The value")
    except InvalidInput:
        if given.lstrip().startswith("{"):
            raise
        return text_or_boolean(given)


def text_or_file(said: str | None, file: str | None, limit: int) -> str | None:
    """The text of an argument or of --file, whichever was given. For either, "-" is standard input."""
    if file and said is not None:
        raise InvalidInput("There is both --file and an argument in its place. Give one.")
    if not file and said != "-":
        return said
    path = file or "-"
    name = "Standard input" if path == "-" else path
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).expanduser().open("rb") as source:
            data = source.read(limit + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise InvalidInput(
            f"{name} is over the limit of {limit:,} bytes. Shorten it, or raise the setting max_input_bytes."
        )
    return decode(data, name).rstrip("\n")


def age(given: str) -> float:
    """Seconds. A bare number is refused: taking days for seconds would delete what should be kept."""
    if given.strip() == "0":
        return 0.0
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", given.strip())):
        raise InvalidInput(f"{given!r} is not an age. Give a number and s, m, h, d or w, such as 30d.")
    return float(found[1]) * _UNITS[found[2]]


def moment(given: str | None, what: str) -> datetime | None:
    """A time, or a wait from now such as "2h". A time needs its zone, since a server is often in another one."""
    if given is None:
        return None
    with suppress(InvalidInput, OverflowError):
        return datetime.now(UTC) + timedelta(seconds=age(given.removeprefix("+")))
    try:
        found = datetime.fromisoformat(unicodedata.normalize("NFKC", given).strip())
    except ValueError:
        raise InvalidInput(
            f"{what} cannot read {given[:80]!r}. Give a time such as 2030-01-31T09:00+08:00, or a wait such as 2h."
        ) from None
    if found.tzinfo is None:
        here = found.replace(tzinfo=UTC).isoformat()
        with suppress(ValueError, OverflowError, OSError):  # The system knows no zone for the first and last years.
            here = found.astimezone().isoformat()
        raise InvalidInput(f"{what} {given} has no time zone. Add one, as in {here}.")
    return found


def answer_for(request: Request, given: str) -> Any:
    """An agent is answered in text. An `interrupt()` may want any value, so JSON is read as such."""
    return _fitting(request.schema or {}, given, None) if request.about == "interrupt" else given


def argument_names(request: Request) -> list[str]:
    proposed = request.args if isinstance(request.args, Mapping) else {}
    return list(dict.fromkeys([*proposed, *(request.schema or {}).get("properties", ())]))


def with_argument(request: Request, args: Mapping[str, Any], name: str, given: str) -> dict[str, Any]:
    """`args` with one changed. Text stays text, so an order "1042" does not become a number."""
    if name not in (names := argument_names(request)):
        raise InvalidInput(f"Request {request.id} has no argument {name!r}. It has: {', '.join(names) or 'none'}.")
    schema = (request.schema or {}).get("properties", {}).get(name)
    return {**args, name: _fitting(schema if isinstance(schema, Mapping) else {}, given, args.get(name))}


def _fitting(schema: Mapping[str, Any], given: str, before: Any) -> Any:
    declared = [each.get("type") for each in schema.get("anyOf", [schema]) if isinstance(each, Mapping)]
    types = {name for each in declared if each for name in ([each] if isinstance(each, str) else each)}
    if "null" in types and given == "null":
        return None
    if types and types <= {"number", "integer", "null"}:  # A Chinese keyboard may type full-width digits.
        given = given.translate(_NARROW)
    is_text = types - {"null"} == {"string"} or (isinstance(before, str) and (not types or "string" in types))
    return given if is_text else json_or_text(given)
