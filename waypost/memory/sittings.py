"""Groups the turns of conversations, so that a turn can be scored by the keywords of those around it."""

from collections.abc import Sequence

import numpy as np

from waypost.memory.postings import Array, Hits, Lengths, Mask, Positions, summed

# A longer silence ends a sitting: the next turn no longer follows from the last.
SITTING_GAP = 6 * 3600
_STEPS = (-2, -1, 1, 2)


class Sittings:
    """A sitting is a thread's turns with no long gap. A text that is no turn is a sitting of its own.

    The arguments have a value for each entry. `threads` and `speakers` are numbers, and thread 0 means no turn.
    """

    def __init__(self, threads: Positions, at: Array, speakers: Positions, lengths: Array, current: Mask) -> None:
        size = len(threads)
        turns = np.flatnonzero(current & (threads > 0))
        turns = turns[np.lexsort((at[turns], threads[turns]))]
        begins = np.ones(len(turns), dtype=bool)
        begins[1:] = (np.diff(threads[turns]) != 0) | (np.diff(at[turns]) > SITTING_GAP)
        ordinal = np.cumsum(begins) - 1
        self.has_neighbours = not begins.all()
        self.number = np.arange(size)
        """For each entry, the position of the first turn of its sitting."""
        self.number[turns] = turns[begins][ordinal]

        # Where there is no such neighbour, -1.
        self._beside = {step: np.full(size, -1) for step in _STEPS}
        for step in (1, 2):
            together = ordinal[:-step] == ordinal[step:]
            earlier, later = turns[:-step][together], turns[step:][together]
            self._beside[step][earlier], self._beside[-step][later] = later, earlier
        before, after = self._beside[-1], self._beside[1]
        self.alone = (before < 0) & (after < 0)
        self.in_dialogue = (before >= 0) & (speakers[before] != speakers) | (after >= 0) & (speakers[after] != speakers)

        count = int(current.sum())
        self._windows = Lengths(lengths + sum(self.shifted(lengths, step) for step in _STEPS), count, b=0.3)
        totals = np.bincount(self.number, lengths, size).astype(float)
        self._sittings = Lengths(totals, count - len(turns) + int(begins.sum()), b=0.75)

    def shifted(self, values: Array, step: int) -> Array:
        """For each turn, the value of the one `step` turns later, or 0."""
        return np.asarray(np.append(values, 0.0)[self._beside[step]])

    def window_scores(self, hits: Sequence[Hits]) -> Array:
        """BM25 of each turn together with the two on each side."""

        def spread(positions: Positions, counts: Array) -> Hits:
            around = np.concatenate([positions, *(beside[positions] for beside in self._beside.values())])
            return summed(around[around >= 0], np.tile(counts, len(_STEPS) + 1)[around >= 0])

        return self._windows.scores(spread(*each) for each in hits)

    def sitting_scores(self, hits: Sequence[Hits]) -> Array:
        """BM25 of each entry's whole sitting."""
        return self._sittings.scores(summed(self.number[positions], counts) for positions, counts in hits)[self.number]

    def widened(self, chosen: Mask) -> Mask:
        """The chosen entries, and all that share a sitting with one."""
        sittings = np.zeros(len(chosen), dtype=bool)
        sittings[self.number[chosen]] = True
        return sittings[self.number]
