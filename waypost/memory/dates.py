"""Finds the days that a question asks about, in English or Chinese. Days are those of the host's time zone."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta

_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:3]: number for number, name in enumerate(_NAMES.split(), 1)}
_MONTH = "|".join([*_NAMES.split(), "sept", *_MONTHS])
_DAY = r"(?P<day>[0-3]?\d)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>(?:19|20)\d\d)"
_HAN = "[0-9一二三四五六七八九十]{1,3}"
# The most exact form comes first. What it matches is removed from the query before the next form is tried.
_FORMS = [
    re.compile(form)
    for form in (
        rf"(?<!\d){_YEAR}[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)(?!\d)",
        rf"(?:{_YEAR}\s*年\s*)?(?P<month>{_HAN})\s*月份?(?:\s*(?P<day>{_HAN})\s*[日号])?",
        rf"\b{_DAY}(?: of)? (?P<month>{_MONTH})\b\.?(?:,? ?{_YEAR})?",
        rf"\b(?P<month>{_MONTH})\.? (?:the )?{_DAY}\b(?:,? ?{_YEAR})?",
        rf"\b(?P<month>{_MONTH})\.?,? (?:of )?{_YEAR}\b",
        # Alone, May and March are as often verbs, and April and June names.
        rf"\b(?:in|during|last|this|since|early|late|mid|end of|start of)[ -](?P<month>{_MONTH})\b",
        rf"(?<![\w-]){_YEAR}(?![\w-])",
        rf"{_YEAR}\s*年",
    )
]
# The first and last day that each phrase covers, in days ago. "Today" is left out: it seldom asks about the past.
_RELATIVE = {
    re.compile(r"(?<!day before )\byesterday\b|昨[天晚]"): (1, 1),
    re.compile(r"\bday before yesterday\b|(?<![目以之从当])前天"): (2, 2),
    re.compile(r"\blast week\b|上个?(?:周|星期)"): (13, 1),
    re.compile(r"\blast month\b|上个月"): (61, 1),
}


@dataclass(frozen=True, slots=True)
class Span:
    """From the first day to the last, both included."""

    first: date
    last: date


def local_day(when: datetime) -> str:
    """A date as a model is shown it. In UTC, a morning in Beijing would be the day before."""
    return when.astimezone().date().isoformat()


def spans(query: str, years: range, today: date) -> list[Span]:
    """The spans that `query`, in lower case, names. One with no year is taken in each of `years`."""
    found = [
        Span(today - timedelta(start), today - timedelta(end))
        for form, (start, end) in _RELATIVE.items()
        if form.search(query)
    ]
    for form in _FORMS:
        for match in form.finditer(query):
            found += _spans(match.groupdict(), years)
        query = form.sub(" ", query)
    return found


def _spans(parts: dict[str, str | None], years: range) -> Iterator[Span]:
    named, month, day = parts.get("year"), parts.get("month"), parts.get("day")
    for year in [int(named)] if named else years:
        with suppress(ValueError):  # No such day.
            if month is None:
                yield Span(date(year, 1, 1), date(year, 12, 31))
            elif day is None:
                first = date(year, _number(month), 1)
                yield Span(first, (first + timedelta(31)).replace(day=1) - timedelta(1))
            else:
                only = date(year, _number(month), _number(day))
                yield Span(only, only)


def _number(text: str) -> int:
    if text.isdigit():
        return int(text)
    if text[:3] in _MONTHS:
        return _MONTHS[text[:3]]
    tens, ten, ones = text.rpartition("十")
    digits = " 一二三四五六七八九"
    return (10 * digits.index(tens or "一") if ten else 0) + digits.index(ones)
