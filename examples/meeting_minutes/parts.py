"""Cleaning the turns, and splitting them into parts that a model can take in whole."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from examples.meeting_minutes.transcript import Turn
from waypost.models.tokens import count_text

# "Uh-huh" and "嗯" stay: they can be a yes. So does "[inaudible]", which says that words are missing.
_NOISE = re.compile(
    r"\{(?:vocalsound|nonvocalsound|disfmarker|gap|pause|comment)\}"
    r"|[\[(（【](?i:laughs|laughter|coughs|music|silence|noise|笑|笑声|咳嗽)[\])）】]"
    r"|(?<![\w'-])(?<!\d )(?:[Uu]m+|[Uu]h+|[Ee]rm)(?![\w'-])(?: ?,)?|呃+[，,]?"
)
_BREAKS = [r"[.!?] |[。！？]", r"[,;] |[，；、]", " ", ""]


@dataclass(frozen=True)
class Part:
    """Turns that follow each other. `number` counts from 1."""

    number: int
    turns: list[Turn]

    @property
    def text(self) -> str:
        return "\n".join(_line(turn) for turn in self.turns if turn.text)


def clean(turn: Turn) -> Turn:
    """A turn without fillers and noise marks. One that held nothing else keeps its number, with no text."""
    text = " ".join(_NOISE.sub("", turn.text).split())
    text = re.sub(r" (?=[,.?!](?: |$)|'(?:s|re|ll|ve|d|m|t)\b)", "", text).lstrip(", ")
    return replace(turn, text=text if text.strip(",.?!，。？！ ") else "")


def split(turns: list[Turn], tokens: int) -> list[Part]:
    """Parts of at most `tokens`, and of about one size, so that the meeting's end is no scrap."""
    pieces = [(piece, _size(piece)) for turn in turns for piece in _pieces(turn, tokens)]
    total = sum(size for _, size in pieces)
    target = total / max(math.ceil(total / tokens), 1)
    parts, used = [Part(1, [])], 0
    for piece, size in pieces:
        if size and used and (used >= target or used + size > tokens):
            parts.append(Part(len(parts) + 1, []))
            used = 0
        parts[-1].turns.append(piece)
        used += size
    return parts


def _pieces(turn: Turn, tokens: int) -> Iterator[Turn]:
    """A turn whole, or if it alone overfills a part, cut between its sentences."""
    if _size(turn) <= tokens:
        yield turn
        return
    from langchain_text_splitters import RecursiveCharacterTextSplitter

    splitter = RecursiveCharacterTextSplitter(
        _BREAKS,
        keep_separator="end",
        is_separator_regex=True,
        chunk_size=max(tokens - _size(replace(turn, text=".")), 1),
        chunk_overlap=0,
        length_function=count_text,
    )
    yield from (replace(turn, text=text) for text in splitter.split_text(turn.text))


def _line(turn: Turn) -> str:
    return f"[{turn.number}] {turn.speaker or '?'}: {turn.text}"


def _size(turn: Turn) -> int:
    return count_text(_line(turn)) + 1 if turn.text else 0
