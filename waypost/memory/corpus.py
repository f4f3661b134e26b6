"""Ranks one user's memories, or one knowledge base's passages, against a query."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime

import numpy as np
from numpy.typing import NDArray

from waypost.memory import dates
from waypost.memory.embedder import Vector
from waypost.memory.keywords import BM25, Scores, fold, fuse, telling_terms, terms

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Weights:
    """How much each signal counts. benchmarks/recall.py measures them."""

    vectors: float = 0.9
    # A turn often only answers the one before it, or is explained by the one after.
    context: tuple[tuple[int, float], ...] = ((-1, 0.25), (1, 0.15), (-2, 0.15), (2, 0.1))
    window: float = 0.6
    monologue: float = 0.3
    """What is left of `context` and `window` where the speaker does not change, as in a run of notes."""
    sitting: float = 0.6
    speaker: float = 0.35
    date: float = 0.7
    recency: float = 0.03


WEIGHTS = Weights()
# A longer silence ends a sitting: the next turn no longer follows from the last.
SITTING_GAP = 6 * 3600
HALF_LIFE = 30 * 86400
# People tell of a day in the days after it.
TELLING_DAYS = 5
NEAR_COPY = 0.6
POOL = 100

_SPEAKER = re.compile(r"\s*([^\W\d][\w .'’-]{0,29}?)\s*(?::\s|：)")
_LATIN_WORD = re.compile("[A-Za-z\u00c0-\u024f]+")
_OTHER_LETTER = re.compile(r"[^\W\d_A-Za-z\u00c0-\u024f]")


@dataclass(frozen=True, slots=True)
class Entry:
    """A text to be found. `thread` is set for the turns of a conversation, which are given in order."""

    id: str
    text: str
    at: float | None = None
    thread: str | None = None


@dataclass(frozen=True, slots=True)
class Query:
    text: str
    vector: Vector | None
    reads_all_scripts: bool


@dataclass(frozen=True, slots=True)
class _Reading:
    """What is read from an entry's text, once."""

    terms: list[str]
    speaker: str
    latin: float
    asks: bool

    @classmethod
    def of(cls, entry: Entry) -> "_Reading":
        text = fold(entry.text)
        label = _SPEAKER.match(text) if entry.thread is not None else None
        return cls(
            terms=terms(text),
            speaker=label[1] if label else "",
            latin=latin_share(text[label.end() :] if label else text),
            asks="?" in text[-60:],
        )


def latin_share(text: str) -> float:
    """How much of the text an English embedder can read, from 0 to 1."""
    if text.isascii():
        return 1.0
    words, others = len(_LATIN_WORD.findall(text)), len(_OTHER_LETTER.findall(text))
    return words / (words + others / 2) if others else 1.0


class Corpus:
    """Never changed once built, so that threads can share it. `earlier` only saves work."""

    def __init__(
        self, entries: Sequence[Entry], vectors: Mapping[str, Vector], earlier: "Corpus | None" = None
    ) -> None:
        known = earlier._readings if earlier else {}
        self.entries = entries
        self._readings: dict[str, _Reading] = {e.id: known.get(e.id) or _Reading.of(e) for e in entries}
        self._read = read = [self._readings[entry.id] for entry in entries]
        self._words = BM25([each.terms for each in read], b=0.3)
        self._latin = np.array([each.latin for each in read])
        self.all_latin = all(each.latin == 1 for each in read)
        self._speakers = np.array([each.speaker for each in read], dtype=str)
        self._names = {each.speaker for each in read} - {""}
        self._asks = np.array([each.asks for each in read], dtype=float)

        blank = np.zeros_like(next(iter(vectors.values()), np.zeros(0)))
        self._matrix = np.array([vectors.get(entry.id, blank) for entry in entries], dtype=np.float32)
        self.vectors = {e.id: row for e, row in zip(entries, self._matrix, strict=True) if e.id in vectors}
        self.has_all_vectors = len(self.vectors) == len(self._readings)

        self._dated = any(entry.at is not None for entry in entries)
        at = np.array([entry.at or 0.0 for entry in entries])
        self._recency = 0.5 ** ((at.max(initial=0) - at) / HALF_LIFE)
        self._days = np.array([datetime.fromtimestamp(each).toordinal() for each in at])  # noqa: DTZ006
        self._lay_out_sittings()

    def _lay_out_sittings(self) -> None:
        """Group the turns that follow one another. A text that is no turn is a sitting of its own."""
        sittings: list[list[int]] = []
        open_on: dict[str, list[int]] = {}
        for position, entry in enumerate(self.entries):
            turns = open_on.get(entry.thread) if entry.thread is not None else None
            if turns is None or (entry.at or 0) - (self.entries[turns[-1]].at or 0) > SITTING_GAP:
                sittings.append(turns := [])
            if entry.thread is not None:
                open_on[entry.thread] = turns
            turns.append(position)
        self._sitting = np.zeros(len(self.entries), dtype=int)
        # Where there is no such neighbour, -1.
        self._beside = {step: np.full(len(self.entries), -1) for step in (-2, -1, 1, 2)}
        windows: list[list[int]] = [[] for _ in self.entries]
        for number, turns in enumerate(sittings):
            for place, position in enumerate(turns):
                self._sitting[position] = number
                windows[position] = turns[max(place - 2, 0) : place + 3]
                for step, beside in self._beside.items():
                    if 0 <= place + step < len(turns):
                        beside[position] = turns[place + step]
        self._talk = len(sittings) < len(self.entries)
        self._alone = (self._beside[-1] < 0) & (self._beside[1] < 0)
        self._in_dialogue = np.zeros(len(self.entries), dtype=bool)
        for beside in (self._beside[-1], self._beside[1]):
            self._in_dialogue |= (beside >= 0) & (self._speakers[beside] != self._speakers)
        self._is_turn = np.array([entry.thread is not None for entry in self.entries], dtype=bool)
        self._window_words = BM25([self._terms_of(turns) for turns in windows] if self._talk else [], b=0.3)
        self._sitting_words = BM25([self._terms_of(turns) for turns in sittings] if self._talk else [])

    def _terms_of(self, positions: Sequence[int]) -> list[str]:
        return [term for position in positions for term in self._read[position].terms]

    def rank(
        self,
        query: Query,
        k: int,
        *,
        min_similarity: float,
        allowed: Sequence[bool] | None = None,
        strict: bool = False,
        weights: Weights = WEIGHTS,
    ) -> list[tuple[int, float]]:
        """The positions and scores of the best `k` entries that have to do with the query.

        `strict` is for a prompt: it leaves out what only shares a character, a speaker or a sitting with it.
        """
        if not self.entries:
            return []
        text = fold(query.text)
        named = [name for name in self._names if _mentions(text, name)]
        # A speaker's name is in half of the turns, and in the other half's greetings: it says who, not what.
        asked = terms(text)
        of_names = set(terms(" ".join(named)))
        asked = [term for term in asked if term not in of_names] or asked
        keywords = self._words.scores(asked)
        cosine, trust = self._similarity(query)
        lift = np.maximum(cosine - np.median(cosine) * (len(cosine) > 10), 0)
        own = self._array(fuse((1, keywords))) + weights.vectors * trust * lift / (lift.max() or 1)
        on_date = self._on_date(text)

        score = own + self._context(own, asked, weights) if self._talk else own.copy()
        score /= score.max() or 1
        if named:
            score += weights.speaker * np.isin(self._speakers, named) * np.sqrt(score)
        score += weights.date * on_date * np.sqrt(score + 0.01) + weights.recency * self._recency * self._dated

        similar = (cosine >= min_similarity) & (trust >= 0.5)
        if strict:
            relevant = similar | (self._array(self._words.scores(telling_terms(text) & set(asked))) > 0)
            relevant |= self._shifted(relevant * self._asks, -1) > 0
            relevant |= (on_date == 1) & self._is_turn
        else:
            relevant = similar | (self._array(keywords) > 0)
            relevant = np.isin(self._sitting, self._sitting[relevant]) | (on_date > 0) & self._is_turn
            relevant |= np.isin(self._speakers, named)
        if allowed is not None:
            relevant &= np.array(allowed)
        return self._diverse(score, relevant, k)

    def _similarity(self, query: Query) -> tuple[Array, Array]:
        """Each entry's cosine to the query, and how far the embedder can be believed about that pair."""
        if query.vector is None or self._matrix.shape[1] != len(query.vector):
            return np.zeros(len(self.entries)), np.zeros(len(self.entries))
        cosine = (self._matrix @ query.vector).astype(float)
        if query.reads_all_scripts:
            return cosine, np.ones(len(cosine))
        trust = (self._latin * latin_share(query.text)) ** 2
        return cosine * (trust >= 0.1), trust

    def _context(self, own: Array, asked: list[str], weights: Weights) -> Array:
        """What each turn gains from those around it. A text that stands alone is its own context."""
        near = np.sum([weight * self._shifted(own, step) for step, weight in weights.context], axis=0)
        # A question's words are often spread over a few turns, none of which has them all.
        near += self._array(fuse((weights.window, self._window_words.scores(asked))))
        # Less for a lone text, since a turn's neighbours seldom match as well as the turn does.
        near = np.where(self._alone, own * 0.7, near * np.where(self._in_dialogue, 1, weights.monologue))
        sitting = self._array(fuse((weights.sitting, self._sitting_words.scores(asked))))[self._sitting]
        return np.asarray(near + sitting)

    def _shifted(self, values: Array, step: int) -> Array:
        beside = self._beside[step]
        return np.where(beside >= 0, values[beside], 0.0)

    def _on_date(self, text: str) -> Array:
        """1 for what was said on the days that the query names, and less for the days just after."""
        near = np.zeros(len(self.entries))
        if self._dated:
            first, last = (date.fromordinal(int(day)).year for day in (self._days.min(), self._days.max()))
            today = date.today()  # noqa: DTZ011 (days are local here)
            for span in set(dates.spans(text[:1000], range(first, last + 1)[-50:], today)):
                early, late = span.first.toordinal() - self._days, self._days - span.last.toordinal()
                # A day early too, since the asker's time zone is not known.
                closeness = np.where(early > 0, 0.5 * (early == 1), np.clip(1 - late / (2 * TELLING_DAYS), 0, 1))
                near = np.maximum(near, closeness)
        return near

    def _diverse(self, score: Array, relevant: Mask, k: int) -> list[tuple[int, float]]:
        """The best in order, where each near copy of one already chosen counts half as much again."""
        order = np.argsort(-score, kind="stable")
        pool = order[relevant[order]][: k + POOL].tolist()
        left = {position: float(score[position]) for position in pool[: 2 * POOL]}
        words = {position: set(self._read[position].terms) for position in left}
        chosen: list[tuple[int, float]] = []
        while left and len(chosen) < k:
            best = max(left, key=left.__getitem__)
            chosen.append((best, left.pop(best)))
            for other in left:
                if len(words[best] & words[other]) > NEAR_COPY * len(words[best] | words[other]):
                    left[other] /= 2
        rest = pool[2 * POOL :][: k - len(chosen)]
        return chosen + [(position, min(float(score[position]), chosen[-1][1])) for position in rest]

    def _array(self, scores: Scores) -> Array:
        array = np.zeros(len(self.entries))
        array[list(scores)] = list(scores.values())
        return array


def _mentions(text: str, name: str) -> bool:
    return name in text and bool(re.search(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", text))
