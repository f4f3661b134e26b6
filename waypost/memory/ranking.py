"""Ranks a corpus against a query, by keywords, meaning, context, speaker and date."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from waypost.memory import dates
from waypost.memory.corpus import Corpus, latin_share
from waypost.memory.keywords import fold, significant_terms, terms
from waypost.memory.postings import Array, Hits, Mask

T = TypeVar("T")


# How much each signal counts. benchmarks/recall.py measures the result.
VECTOR_WEIGHT = 0.9
WINDOW_WEIGHT = 0.6
SITTING_WEIGHT = 0.6
SPEAKER_WEIGHT = 0.35
DATE_WEIGHT = 0.7
RECENCY_WEIGHT = 0.03
# By distance in turns. A turn often only answers the one before it, or is explained by the one after.
NEIGHBOUR_WEIGHTS = {-1: 0.25, 1: 0.15, -2: 0.15, 2: 0.1}
# The turns around one count for less where the speaker does not change, as in a series of notes.
MONOLOGUE_FACTOR = 0.3
# People often mention an event some days after it, so a date also favours the turns of those days.
DAYS_AFTER = 5
# Two entries are near copies if they share more than this part of their terms.
NEAR_COPY = 0.6
# How many more than `k` are looked at, to take the place of near copies.
POOL = 100


@dataclass(frozen=True, slots=True)
class Query:
    """`nearest` has the cosines of its nearest neighbours, by id.

    `strict` is for a prompt: it leaves out what only shares a character, a speaker or a sitting with the query.
    """

    text: str
    nearest: Mapping[str, float]
    min_similarity: float
    reads_all_scripts: bool
    strict: bool


def rank(corpus: Corpus[T], query: Query, k: int, keep: Callable[[T], bool] | None) -> list[tuple[int, float]]:
    """The positions and scores of the best `k` entries that have to do with the query, of those to `keep`."""
    text = fold(query.text)
    named, by_named = _named_speakers(corpus, text)
    # A speaker's name occurs in most turns, so it is no use as a keyword. It favours that speaker's turns instead.
    asked = terms(text)
    of_names = set(terms(" ".join(named)))
    asked = [term for term in asked if term not in of_names] or asked
    hits = list(corpus.postings.hits(asked, corpus.current))
    keywords = corpus.lengths.scores(hits)
    meaning, similar = _by_meaning(corpus, query)
    score = keywords + VECTOR_WEIGHT * meaning
    if corpus.sittings.has_neighbours:
        score += _context(corpus, score, hits)
    score /= score.max() or 1
    if named:
        score += SPEAKER_WEIGHT * by_named * np.sqrt(score)
    on_date = _on_date(corpus, text)
    if corpus.is_dated:
        score += DATE_WEIGHT * on_date * np.sqrt(score + 0.01) + RECENCY_WEIGHT * corpus.recency

    if query.strict:
        significant = corpus.postings.hits(significant_terms(text) & set(asked), corpus.current)
        relevant = similar | (corpus.lengths.scores(significant) > 0)
        relevant |= corpus.sittings.shifted(relevant * corpus.asks, -1) > 0
        relevant |= (on_date == 1) & corpus.is_turn
    else:
        relevant = corpus.sittings.widened(similar | (keywords > 0)) | (on_date > 0) & corpus.is_turn | by_named
    best = _best_first(score, relevant & corpus.current, 2 * (k + POOL))
    kept = (position for position in best if keep is None or keep(corpus.entries[position].item))
    return _diverse(corpus, score, list(islice(kept, k + POOL)), k)


def _named_speakers(corpus: Corpus[Any], text: str) -> tuple[list[str], Mask]:
    """The speakers whom the text names, and their turns."""
    names, turns = [], np.zeros_like(corpus.current)
    for name, number in corpus.speakers.items():
        if name and name in text and re.search(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", text):
            own = (corpus.speaker == number) & corpus.current
            names += [name] if own.any() else []
            turns |= own
    return names, turns


def _by_meaning(corpus: Corpus[Any], query: Query) -> tuple[Array, Mask]:
    """How far each entry stands out by meaning, from 0 to 1, and whether that alone makes it relevant."""
    meaning, similar = np.zeros(len(corpus.entries)), np.zeros_like(corpus.current)
    found = {position: cos for id, cos in query.nearest.items() for position in corpus.positions.get(id, ())}
    if not found:
        return meaning, similar
    positions, cosine = np.array(list(found)), np.array(list(found.values()))
    # An English embedder is trusted only as far as both the query and the entry are in Latin script.
    trust = np.ones(len(found)) if query.reads_all_scripts else (corpus.latin[positions] * latin_share(query.text)) ** 2
    cosine *= trust >= 0.1
    # The cosine of an unrelated entry: the median of all, or in a large corpus that of the farthest neighbour.
    usual = np.sort(cosine)[max(len(found) - 1 - corpus.size // 2, 0)] if corpus.size > 10 else 0
    lift = np.maximum(cosine - usual, 0)
    meaning[positions] = trust * lift / (lift.max() or 1)
    similar[positions] = (cosine >= query.min_similarity) & (trust >= 0.5)
    return meaning, similar


def _context(corpus: Corpus[Any], own: Array, hits: list[Hits]) -> Array:
    """What each turn gains from those around it. A text that stands alone is its own context."""
    sittings = corpus.sittings
    # A question's words are often spread over a few turns, none of which has them all.
    near = WINDOW_WEIGHT * sittings.window_scores(hits)
    for step, weight in NEIGHBOUR_WEIGHTS.items():
        near += weight * sittings.shifted(own, step)
    # Less for a lone text, since a turn's neighbours seldom match as well as the turn does.
    near = np.where(sittings.alone, own * 0.7, near * np.where(sittings.in_dialogue, 1, MONOLOGUE_FACTOR))
    return near + SITTING_WEIGHT * sittings.sitting_scores(hits)


def _on_date(corpus: Corpus[Any], text: str) -> Array:
    """1 for what was said on the days that the query names, and less for the days just after."""
    near = np.zeros(len(corpus.entries))
    if corpus.is_dated:
        days = corpus.day[corpus.current]
        first, last = (date.fromordinal(int(day)).year for day in (days.min(), days.max()))
        today = date.today()  # noqa: DTZ011 (days are local here)
        for span in set(dates.spans(text[:1000], range(first, last + 1)[-50:], today)):
            early, late = span.first.toordinal() - corpus.day, corpus.day - span.last.toordinal()
            # A day early too, since the asker's time zone is not known.
            closeness = np.where(early > 0, 0.5 * (early == 1), np.clip(1 - late / (2 * DAYS_AFTER), 0, 1))
            near = np.maximum(near, closeness)
    return near


def _best_first(score: Array, relevant: Mask, expected: int) -> Iterator[int]:
    """The relevant positions by score. Beyond the `expected` best, they are sorted only if they are asked for."""
    positions = np.flatnonzero(relevant)
    scores = score[positions]
    is_top = scores >= (np.partition(scores, -expected)[-expected] if len(scores) > expected else -np.inf)
    for part in (is_top, ~is_top):
        yield from positions[part][np.argsort(-scores[part], kind="stable")].tolist()


def _diverse(corpus: Corpus[Any], score: Array, pool: list[int], k: int) -> list[tuple[int, float]]:
    """The best `k` in order. Each time an entry is chosen, the scores of its near copies are halved."""
    left = {position: float(score[position]) for position in pool[: 2 * POOL]}
    words = {position: set(corpus.terms[position]) for position in left}
    chosen: list[tuple[int, float]] = []
    while left and len(chosen) < k:
        best = max(left, key=left.__getitem__)
        chosen.append((best, left.pop(best)))
        for other in left:
            shared = len(words[best] & words[other])
            if shared > NEAR_COPY * (len(words[best]) + len(words[other]) - shared):
                left[other] /= 2
    rest = pool[2 * POOL :][: k - len(chosen)]
    return chosen + [(position, min(float(score[position]), chosen[-1][1])) for position in rest]
