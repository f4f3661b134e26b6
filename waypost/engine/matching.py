"""Finding the recorded step that code has come to again, by its content."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain

from waypost.engine.fingerprints import Fingerprint, Unit, likeness
from waypost.storage.steps import Entry, Kind


class Unreached:
    """The recorded steps of a node or a tool that it has not come to yet, by key. `owed` are the writes among them.

    `is_copy` says that the record was copied from another run's.
    """

    def __init__(self, *, is_copy: bool) -> None:
        self.entries: dict[str, Entry] = {}
        self.owed: dict[str, Entry] = {}
        self._is_copy = is_copy
        self._by_content: dict[tuple[str, str | None], list[Entry]] = defaultdict(list)

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in sorted(entries, key=lambda entry: entry.seq):
            self.entries[entry.key] = entry
            self._by_content[entry.kind, entry.digest].append(entry)
            self.owed |= {entry.key: entry} if entry.is_owed else {}
        # Equal steps were reached in the order of their keys. Release 0.1.0 gave its questions random keys, so
        # questions stay in the order in which they were asked.
        for (kind, _), same in self._by_content.items():
            if kind != "question":
                same.sort(key=lambda entry: (len(entry.key), entry.key))

    def remove(self, key: str) -> None:
        if entry := self.entries.pop(key, None):
            self._by_content[entry.kind, entry.digest].remove(entry)
            self.owed.pop(key, None)

    def candidates(
        self, kind: Kind, name: str, input: Fingerprint, is_unordered: bool, or_next: bool, strand: str | None
    ) -> Iterator[Entry]:
        """The recorded steps that this one may be, the likeliest first."""
        if not self.entries:
            return
        # Release 0.1.0 stored no name for a model's call, and no digest for a nested agent's.
        same = (self._by_content[kind, input.digest], self._by_content[kind, None])
        equal: Iterator[Entry] = (each for each in chain(*same) if each.name in (name, ""))
        if input.signature:
            equal = iter(_closest(list(equal), input, strand))
        if first := next(equal, None) or self._similar(kind, name, input, is_unordered, strand):
            yield first
            yield from equal
        if or_next:
            yield from (each for each in self.entries.values() if (each.kind, each.name) == (kind, name))

    def _similar(
        self, kind: Kind, name: str, input: Fingerprint, is_unordered: bool, strand: str | None
    ) -> Entry | None:
        others = [each for each in self.entries.values() if each.kind == kind]
        if kind == "graph" and (entry := next((each for each in others if each.digest == input.digest), None)):
            return None if is_unordered else entry  # A graph is named by its nodes, which a deploy may change.
        timed = [each for each in others if each.clock and each.name == name and input.masked]
        timed = _closest(timed, input, strand) if input.signature else timed
        # Another strand may be working on its own day or hour, and a person's answer is for the day that was shown.
        unit: Unit = "minute" if kind == "question" else "day"
        scored = [
            (likeness(input, each.clock or "", unit if each.strand == strand else "second"), each) for each in timed
        ]
        if (best := max((score[0] for score, _ in scored if score), default=None)) is not None:
            tied = [(score[1], each) for score, each in scored if score and score[0] == best]
            return tied[0][1] if len(tied) == 1 or not any(overlapped for overlapped, _ in tied) else None
        # A fork keeps its turns though their prompts have changed, and a replay says how they have.
        alike = (each for each in others if each.signature == input.signature)
        return next(alike, None) if kind == "model" and self._is_copy and not is_unordered else None


def _closest(entries: list[Entry], input: Fingerprint, strand: str | None) -> list[Entry]:
    """Those with the input's signature. Failing that, this strand's own, since another's may yet be claimed."""
    same = [each for each in entries if each.signature == input.signature]
    return same or [each for each in entries if each.strand == strand or each.signature is None]
