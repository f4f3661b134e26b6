"""Values in a case: keeping what was typed, and matching what was expected against what happened."""

import re
import unicodedata
from typing import Any

from waypost.plain import plain

_UNSPACED = "[\u3001-\u30ff\u3400-\u9fff]"
"""Chinese and Japanese put no spaces between words, so one beside such a character means nothing."""
_GROUPED = re.compile(r"(?<![\d.])(?<!\d,)\d{1,3}(?:,\d{3})+(?!\d)")


class Bare(str):
    """An unquoted YAML number or boolean, as it was typed, with what it parses to in `value`.

    `1.10` is the text "1.10" under `contains`, and the number 1.1 in a stand-in's result, so the reader keeps both.
    """

    value: bool | int | float

    @classmethod
    def of(cls, text: str, value: bool | int | float) -> "Bare":
        bare = cls(text)
        bare.value = value
        return bare


def as_data(value: Any, *, exact: bool = False) -> Any:
    """Plain data, with bare numbers as numbers. With `exact`, one that would lose its spelling is refused."""
    if isinstance(value, Bare):
        if exact and isinstance(value.value, float) and "e" not in value.lower() and str(value.value) != value:
            raise ValueError(f'{value} could be text or a number. Write "{value}" or {value.value}')
        return value.value
    if isinstance(value, dict):
        return {key: as_data(item, exact=exact) for key, item in value.items()}
    return [as_data(item, exact=exact) for item in value] if isinstance(value, list) else plain(value)


def fits(wanted: Any, actual: Any) -> bool:
    """Equal, except that a dict may have more keys than are wanted."""
    if isinstance(wanted, Bare) and not isinstance(actual, str):
        wanted = wanted.value
    if isinstance(wanted, dict):
        return isinstance(actual, dict) and all(
            key in actual and fits(item, actual[key]) for key, item in wanted.items()
        )
    if isinstance(wanted, list):
        return isinstance(actual, list) and len(wanted) == len(actual) and all(map(fits, wanted, actual))
    return bool(wanted == actual) and isinstance(wanted, bool) == isinstance(actual, bool)


def folded(text: str) -> str:
    """Text without differences of case, width, spacing or the shape of quotes."""
    text = unicodedata.normalize("NFKC", text).casefold()
    text = " ".join(text.translate(str.maketrans("‘’“”", "''\"\"")).split())
    return re.sub(f"(?<={_UNSPACED}) | (?={_UNSPACED})", "", text)


def holds(text: str, part: str) -> bool:
    """Whether `part` is in `text`. A number is not found inside another: 5 is not in 15, 5.99 or 5,000."""
    # A Chinese comma parts two numbers, and folding would make it look like the comma in 5,000.
    text, part = (folded(re.sub("(?<=[0-9])，(?=[0-9])", ", ", each)) for each in (text, part))
    text, part = (_GROUPED.sub(lambda number: number[0].replace(",", ""), each) for each in (text, part))
    before = r"(?<!\d)(?<!\d\.)" + (r"(?!(?<=\d,)\d{3}(?!\d))") if part[0].isdigit() else ""
    fraction = r"0*(?!\d)" if re.search(r"(?<![\d.])\d+\.\d+$", part) else r"(?!\d|\.\d*[1-9]|,\d{3}(?!\d))"
    return bool(re.search(before + re.escape(part) + (fraction if part[-1].isdigit() else ""), text))
