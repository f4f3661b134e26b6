"""What a step's input is known by when code runs again: a digest, and the readings of the clock in it.

Prompts often hold the date or the time of day. Two inputs that differ only in such readings are the same step.
"""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any, Literal
from uuid import UUID

from langchain_core.messages import BaseMessage

from waypost.errors import InvalidInput
from waypost.plain import digest, dumps, loads, plain, shown

Unit = Literal["day", "minute", "second"]

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_CHINESE_WEEKDAYS = ("一", "二", "三", "四", "五", "六", "日天")
_MONTH = "|".join(_MONTHS)
_READING = re.compile(
    r"(?P<time>(?<!\d)\d{1,2}[:时点]\d\d(?:[:分]\d\d(?:\.\d+)?)?(?: ?[AP]M\b)?)"
    r"|(?P<epoch>(?<![\d.])[12]\d{9}(?:\d{3}){0,3}(?:\.\d+)?(?!\d))"
    r"|(?P<date>(?<!\d)\d{4}[-/年]\d\d?[-/月]\d\d?|(?<!\d)\d\d?[/.]\d\d?[/.]\d{4}"
    rf"|\b(?:{_MONTH})[a-z]* +\d\d?(?:,? \d{{4}})?\b|\b\d\d? (?:{_MONTH})[a-z]*(?: \d{{4}})?)"
    r"|(?P<weekday>\b(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?\b|(?:星期|周)[一二三四五六日天])"
)
_AS_EXACT_AS = {
    "day": re.compile(r"."),
    "minute": re.compile(r"\d{10}|[:时点]\d"),
    "second": re.compile(r"\d{10}|[:时点]\d\d[:分](?!00$|00 ?[AP]M)\d"),
}
_ZONES = range(-12 * 3600, 14 * 3600 + 1, 900)
_SLACK_SECONDS = 180
MAX_READINGS = 200


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """`masked` is the digest of the input with its `readings` left out.

    Of several recorded steps that fit, one with the same `signature` is taken first.
    """

    digest: str
    masked: str = ""
    readings: Sequence[str] = ()
    signature: str | None = None

    def stored_clock(self, *, is_overlapping: bool) -> str | None:
        """The readings, as they are stored with the step.

        `is_overlapping` says that another step with the same `masked` was under way. Their order then does not tell
        them apart.
        """
        if not 0 < len(self.readings) <= MAX_READINGS:
            return None
        return dumps([self.masked, self.readings, is_overlapping, time.time()])


def of_text(text: str, exact: str | None = None) -> Fingerprint:
    readings = [found[0] for found in _READING.finditer(text)]
    return Fingerprint(exact or digest(text, size=8), digest(without_clock(text), size=8) if readings else "", readings)


def without_clock(text: str) -> str:
    return _READING.sub("\0", text)


def of_value(value: Any) -> Fingerprint:
    """For any value. Messages count without their ids, and what has no plain form counts by `identity_of`."""
    return of_text(dumps(_gist(value)))


def of_parts(parts: Sequence[Fingerprint]) -> Fingerprint:
    readings = [reading for part in parts if part.readings for reading in part.readings]
    masked = digest([part.masked or part.digest for part in parts], size=8) if readings else ""
    return Fingerprint(digest([part.digest for part in parts], size=8), masked, readings)


class Prompts:
    """Fingerprints of prompts. A conversation's messages are read once, however many prompts hold them.

    Code puts the time before a conversation or after it. Between the first reply and the last, and in a tool's result,
    times come from the graph's state and stay as they were. They are not read, since each step stores its readings.
    """

    def __init__(self) -> None:
        self._exact = _Cache(lambda text: Fingerprint(digest(text, size=8)))
        self._with_clock = _Cache(of_text)

    def of(self, messages: Sequence[BaseMessage], *more: Any) -> Fingerprint:
        parts = self._exact.of(messages)
        places = range(len(messages))
        ends = (takewhile(lambda place: messages[place].type != "ai", each) for each in (places, reversed(places)))
        timed = sorted({place for place in chain(*ends) if messages[place].type != "tool"})
        for place, part in zip(timed, self._with_clock.of([messages[place] for place in timed]), strict=True):
            parts[place] = part
        return of_parts([*parts, Fingerprint(digest(more))])


class _Cache:
    """Fingerprints by message. It holds each message, so that its `id()` is not given to another."""

    def __init__(self, of_text: Callable[[str], Fingerprint]) -> None:
        self._of_text = of_text
        self._known: dict[int, tuple[BaseMessage, Any, Fingerprint]] = {}

    def of(self, messages: Sequence[BaseMessage]) -> list[Fingerprint]:
        if len(known := self._known) > 2 * len(messages):
            known = self._known = {id(each): known[id(each)] for each in messages if id(each) in known}
        return [
            seen[2] if (seen := known.get(id(each))) and seen[1] is each.content else self._read(each)
            for each in messages
        ]

    def _read(self, message: BaseMessage) -> Fingerprint:
        found = self._of_text(dumps(_gist(message)))
        self._known[id(message)] = (message, message.content, found)
        return found


def likeness(now: Fingerprint, stored_clock: str, unit: Unit) -> tuple[int, bool] | None:
    """If only the clock sets two inputs apart: how many readings are equal, and whether the earlier overlapped.

    Each reading that differs must be what the clock showed at its time. Some zone's clock fits almost any two days
    in a row, so unless one of them is as exact as `unit`, only this machine's zone and UTC count.
    """
    masked, readings, is_overlapping, then = loads(stored_clock)
    if masked != now.masked or len(readings) != len(now.readings):
        return None
    changed = [pair for pair in zip(readings, now.readings, strict=True) if pair[0] != pair[1]]
    at = time.time()
    is_any_zone = any(_AS_EXACT_AS[unit].search(reading) for reading in chain(*changed))
    zones = _ZONES if is_any_zone else {0, time.localtime(at).tm_gmtoff}
    if any(all(_is_clock(old, then, new, at, zone) for old, new in changed) for zone in zones):
        return len(readings) - len(changed), is_overlapping
    return None


def _is_clock(old: str, then: float, new: str, at: float, zone: int) -> bool:
    """Whether one clock in this zone could have shown `old` at about the time `then`, and `new` at about `at`."""
    return any(_shows(old, then, zone, hours) and _shows(new, at, zone, hours) for hours in (12, 24))


def _shows(reading: str, at: float, zone: int, hours: int) -> bool:
    """`hours` is 12 or 24, by the clock's dial."""
    found = _READING.fullmatch(reading)
    numbers = [int(each) for each in re.findall(r"\d+", reading)]
    days = [time.gmtime(at + zone - late) for late in (0, _SLACK_SECONDS)]
    match found and found.lastgroup:
        case "epoch":
            return abs(int(reading[:10]) - at) < 3600
        case "date":
            return any(_is_date_of(day, reading, numbers) for day in days)
        case "time":
            hour, minute = numbers[:2]
            if reading.endswith("M"):
                hour, hours = hour % 12 + 12 * reading.endswith("PM"), 24
            behind = (at + zone - hour * 3600 - minute * 60) % (hours * 3600)
            return behind < _SLACK_SECONDS and (hours == 24 or 1 <= hour <= 12)
    return any(reading[:3] == _WEEKDAYS[day.tm_wday] or reading[-1] in _CHINESE_WEEKDAYS[day.tm_wday] for day in days)


def _is_date_of(day: time.struct_time, reading: str, numbers: list[int]) -> bool:
    """The day and the month may be in either order, and beside a month's name the year may be missing."""
    if len(numbers) == 3:
        return sorted(numbers) == sorted(day[:3])
    return _MONTHS[day.tm_mon - 1] in reading and numbers in ([day.tm_mday], [day.tm_mday, day.tm_year])


def _gist(value: Any) -> Any:
    if isinstance(value, BaseMessage):
        calls = [[call["name"], _gist(call["args"])] for call in getattr(value, "tool_calls", ())]
        return [value.type, value.name, shown(value.content), calls]
    if isinstance(value, Mapping):
        return sorted(([str(shown(key)), _gist(item)] for key, item in value.items()), key=lambda pair: pair[0])
    if isinstance(value, list | tuple):
        return [_gist(item) for item in value]
    fields = getattr(type(value), "model_fields", None) or getattr(type(value), "__dataclass_fields__", None)
    if fields:
        return _gist({name: getattr(value, name, None) for name in fields})
    try:
        return plain(value)
    except InvalidInput:
        return [type(value).__name__, identity_of(value)]


def identity_of(value: Any) -> Any:
    """An object's `id` or `pk`, or else its public texts. Its numbers may be counters, which change as it is used."""
    own = getattr(value, "__dict__", {})
    keys = [own[name] for name in ("id", "pk") if isinstance(own.get(name), int | str | UUID)]
    texts = {name: each for name, each in own.items() if isinstance(each, str) and not name.startswith("_")}
    return str(keys[0]) if keys else _gist(texts)
