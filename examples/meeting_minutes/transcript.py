"""Reading a meeting tool's export as turns: who said what, when, and on which line of the file."""

import html
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import webvtt
from webvtt.errors import MalformedCaptionError, MalformedFileError

from examples.meeting_minutes.text import HAN, is_chinese, one_line, says, words
from waypost import InvalidInput

MAX_BYTES = 5_000_000
MAX_HEADING = 1_000
Language = Literal["en", "zh"]

_TIME = r"(?P<time>(?:\d{1,2}[:：])?\d{1,3}[:：]\d{2})(?:[.,]\d{1,3})?"
_NAME = r"(?P<name>[^:：]{1,60}?)"
_BRACKETED = re.compile(rf"{_NAME} ?[(（\[] ?{_TIME} ?[)）\]] ?[:：]? ?(?P<text>.*)")  # Tencent Meeting
_STAMPED = re.compile(rf"(?:{_NAME} )?{_TIME}(?P<text>)")  # Otter, Feishu Minutes
_PLAIN = re.compile(
    rf"(?:[-*•>] )?(?:[\[(（]?{_TIME}[\])）]? ?)?(?:\*\*)?{_NAME}(?:\*\*)? ?"
    r"(?!(?<=\d)[:：]\d\d(?!\d))[:：](?!//)(?:\*\*)? ?(?P<text>.*)"
)
_FOOTER = re.compile(r"Transcribed by \S+", re.IGNORECASE)
_BODY_BEGINS = re.compile("文字[记記][录錄] ?[:：]?")
_ATTENDEES = r"attendees|participants|present|参会人员?|参会者|与会人员?|出席人?员?"
_LABEL = re.compile(
    rf"{_ATTENDEES}|absent|apologies|date|time|title|subject|topic|meeting|location|agenda|duration|transcript"
    r"|summary|keywords|notes?|actions?|action items?|decisions?|risks?|todo|next steps|ps"
    r"|(step|option|item) \w"
    r"|(会议)?(日期|时间|地点|主题|名称|议程)|关键词|缺席|备注|注意|结论|决定|风险|待办|比如|例如|首先|其次|另外|最后"
    r"|第[一二三四五六七八九十][点个条步]?",
    re.IGNORECASE,
)
_PROSE = re.compile(r"[!?;\"“，。！？；]|[我你的是了这们在]|如下|\b(?:at|by|is|are|to|the|we|it|this|until|about)\b")
_VOICE = re.compile(r"<v(?:\.[^\s>]*)?\s+([^<>]*)>")


@dataclass(frozen=True)
class Turn:
    """One utterance. `number` counts from 1. `speaker` is empty if the export names nobody."""

    number: int
    speaker: str
    text: str
    time: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Transcript:
    """`heading` is what stands above the first turn, such as a title and a date."""

    turns: list[Turn]
    heading: list[str]
    attendees: list[str]
    language: Language


def load(path: Path) -> str:
    """A transcript file's text."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InvalidInput(f"{path} is over {MAX_BYTES:,} bytes. Give one meeting's transcript, as text.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text. Export or save it as UTF-8 (.txt or .vtt).") from None
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def parse(text: str) -> Transcript:
    """Any of the known exports. The shape is told from the text, not from the file's name."""
    if "\0" in text:
        raise InvalidInput("The transcript is not UTF-8 text: it has NUL bytes. Export or save it as UTF-8.")
    lines = [one_line(line) for line in re.split(r"\r*\n|\r", text)]
    first = next((line for line in lines if line), "")
    heading: list[str] = []
    if first.startswith("WEBVTT"):
        turns = _from_webvtt(lines)
    elif re.match(r'\{ ?("|$)|\[ ?(\{|$)', first) or '"meeting_transcripts"' in text:
        turns = _from_json(text)
    elif cue := next((n for n, line in enumerate(lines, 1) if re.match(rf"{_TIME} ?-->", line)), None):
        raise InvalidInput(
            f"Line {cue} is a subtitle's timing, but the file does not begin with WEBVTT. Export it as .vtt."
        )
    else:
        turns, heading = _from_lines(lines)
    if not any(turn.text for turn in turns):
        raise InvalidInput(
            "The transcript has no speech in a known shape. Give an export of Zoom, Teams, Otter, "
            "Tencent Meeting or Feishu Minutes, or lines like `Ann Lee: Let's start.`"
        )
    listed = _listed(heading)
    spelling: dict[str, str] = {}
    for turn in turns:
        if turn.speaker.casefold() not in spelling:
            spelling[turn.speaker.casefold()] = attendee(turn.speaker, listed) or turn.speaker
    turns = [
        replace(turn, number=number, speaker=spelling[turn.speaker.casefold()]) for number, turn in enumerate(turns, 1)
    ]
    attendees = [name for name in dict.fromkeys([*spelling.values(), *listed]) if name]
    language: Language = "zh" if is_chinese(" ".join(turn.text for turn in turns)) else "en"
    heading = [line for line in heading if not _listed([line])]
    return Transcript(turns, heading, attendees, language)


def attendee(name: str, attendees: Sequence[str]) -> str | None:
    """The one attendee whom a full name, or a part of one, can mean."""
    exact = [each for each in attendees if words(each) == words(name)]
    partly = [each for each in attendees if len(name) > 1 and says(each, name)]
    found = exact or partly
    return found[0] if len(found) == 1 else None


def _listed(heading: list[str]) -> list[str]:
    found = (re.fullmatch(rf"(?:{_ATTENDEES}) ?[:：](.*)", line, re.IGNORECASE) for line in heading)
    names = (name.strip(" .。") for each in found if each for name in re.split("[,;，；、]| and ", each[1]))
    return [name for name in names if name]


def _from_json(text: str) -> list[Turn]:
    try:
        data = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The transcript is not valid JSON: {error}. Export it again.") from None
    match data:
        case {"meeting_transcripts": list(rows)} | list(rows):
            pass
        case _:
            raise InvalidInput("The JSON has no list `meeting_transcripts`. Give QMSum's shape, or text.")
    turns = []
    for number, row in enumerate(rows, 1):
        match row:
            case {"speaker": str(speaker), "content": str(content)}:
                turns.append(Turn(0, one_line(speaker), one_line(content)))
            case _:
                raise InvalidInput(f"Utterance {number} needs `speaker` and `content`, both text. Add them.")
    return turns


def _from_webvtt(lines: list[str]) -> list[Turn]:
    try:
        cues = webvtt.from_string("\n".join(lines).lstrip()).captions
    except (MalformedCaptionError, MalformedFileError) as error:
        raise InvalidInput(f"The transcript is not valid WebVTT: {error}. Export it again.") from None
    said: list[tuple[Turn, re.Match[str] | None]] = []
    for cue, line in zip(cues, _cue_lines(lines), strict=True):
        before, *voiced = _VOICE.split(cue.raw_text)
        for voice, raw in zip(["", *voiced[::2]], [before, *voiced[1::2]], strict=True):
            if text := one_line(html.unescape(re.sub(r"</?[A-Za-z\d][^<>]*>", "", raw))):
                turn = Turn(0, one_line(html.unescape(voice)), text, _clock(cue.start.partition(".")[0]), line)
                said.append((turn, None if voice else _PLAIN.fullmatch(text)))
    seen = Counter(named["name"] for _, named in said if named)
    return [
        replace(turn, speaker=named["name"], text=named["text"]) if named and _is_speaker(named["name"], seen) else turn
        for turn, named in said
    ]


def _cue_lines(lines: list[str]) -> list[int]:
    """Where each cue's timing is. The library skips what it cannot read, and that would lose speech."""
    found: list[int] = []
    is_inside = False
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=True), 1):
        if "-->" in line:
            is_readable = webvtt.vtt.WebVTTCueBlock.is_valid([line])
            found.append(number)
        else:
            is_readable = is_inside or "-->" in following or line.startswith(("WEBVTT", "NOTE", "STYLE", "REGION"))
        if line and not is_readable:
            raise InvalidInput(
                f"Line {number} of the WebVTT belongs to no cue: {line[:60]!r}. "
                "Put it under a timing like 00:01:02.000 --> 00:01:05.000, or remove it."
            )
        is_inside = bool(line)
    return found


def _from_lines(lines: list[str]) -> tuple[list[Turn], list[str]]:
    body = next((index + 1 for index, line in enumerate(lines) if _BODY_BEGINS.fullmatch(line)), 0)
    starts = max((_starts(lines, body, shape) for shape in (_BRACKETED, _STAMPED, _PLAIN)), key=len)
    if not starts:
        return [], []
    speakers = {found["name"] for found in starts.values()}
    for index in range(min(starts), len(lines)):  # A line that was typed into an export, with no time.
        if index - 1 not in starts and (typed := _PLAIN.fullmatch(lines[index])) and typed["name"] in speakers:
            starts.setdefault(index, typed)
    order = sorted(starts)
    turns = []
    for index, end in zip(order, [*order[1:], len(lines)], strict=True):
        found = starts[index]
        rest = [line for line in lines[index + 1 : end] if not _FOOTER.fullmatch(line)]
        text = one_line(" ".join([found["text"], *rest]))
        turns.append(Turn(0, found["name"] or "", text, found["time"] and _clock(found["time"]), index + 1))
    heading = [line for line in lines[: order[0]] if line and not _BODY_BEGINS.fullmatch(line)]
    if sum(map(len, heading)) > MAX_HEADING:  # Too long for a title: it is speech, with no name.
        return [Turn(0, "", " ".join(heading), None, 1), *turns], []
    return turns, heading


def _starts(lines: list[str], body: int, shape: re.Pattern[str]) -> dict[int, re.Match[str]]:
    """The lines that begin a turn, if the transcript has this shape."""
    found = {i: match for i in range(body, len(lines)) if (match := shape.fullmatch(lines[i]))}
    seen = Counter(match["name"] for match in found.values())
    starts: dict[int, re.Match[str]] = {}
    candidates, latest = list(found.items()), ""
    for position, (index, match) in enumerate(candidates):
        name = match["name"]
        if name and not _is_speaker(name, seen, shape is _BRACKETED):
            continue
        if shape is _STAMPED:
            # "Friday 10:30" is speech or a title if it stands right under a speaker, or out of time's order.
            time = _clock(match["time"])
            ahead = candidates[position + 1 : position + 3]
            coming = (_clock(each["time"]) for at, each in ahead if at - 1 not in found or not starts)
            is_in_order = latest <= time <= next((each for each in coming if each >= latest), time)
            if not (name and seen[name] > 1) and (index - 1 in starts or not is_in_order):
                continue
            latest = time
        starts[index] = match
    return starts


def _is_speaker(name: str, seen: Counter[str], is_certain: bool = False) -> bool:
    """Whether the words before a colon or a time are a name, and not a label or the start of a sentence."""
    if _LABEL.fullmatch(name.strip("#* ")) or not re.search(r"[^\W\d_]|\d{3}.?\d{4}", name):
        return False
    bare = re.sub(r" ?[(（].*[)）]$", "", name)
    if is_certain or (seen[name] > 1 and not re.search("[!?，。！？]", bare)):
        return True
    parts = bare.split()
    if not parts or name[0] == "#" or _PROSE.search(bare) or re.search(r"\d[-/年]\d+[-/月]\d", bare):
        return False
    if re.search(f"[{HAN}]", bare):
        return len(bare) <= 20
    return len(parts) <= 2 if bare.islower() else len(parts) <= 6 and not parts[-1].islower()


def _clock(time: str) -> str:
    *_, hours, minutes, seconds = 0, *map(int, re.split("[:：]", time))
    return f"{hours + minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
