"""Messages and other bulk, stored once for each thread under a digest of their bytes.

A long list of references is stored as blobs too, in chunks, which the runs of a thread share. Otherwise each run
would keep the whole list again, and a thread would grow with the square of its length.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ormsgpack

from waypost.plain import plain, shown
from waypost.storage import blob_rows, kinds, long_results, values
from waypost.storage.classes import Classes
from waypost.storage.database import Tx
from waypost.storage.long_results import LONG_TEXT

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

REMEMBERED = 2048
CHUNK = "l"
"""Starts the reference of a list of references. No digest starts so, and it sorts before the marks that are erased."""
SHORTEST_CHUNK, LONGEST_CHUNK = 8, 64
_CUT = b"\xc1"
"""Starts a message whose text is stored apart. MessagePack never uses this byte."""
_LOADED = Classes()


def pack(value: Any) -> bytes:
    """Bytes for plain data, which may hold bytes too. Anything else in it is made plain."""
    try:
        return ormsgpack.packb(value, default=plain)
    except ormsgpack.MsgpackEncodeError:  # A lone surrogate, a huge number, or a key that is not text.
        return values.encode(plain(value))[0]


def unpack(data: bytes) -> Any:
    """Plain data, for showing: whatever else a message holds is made plain."""
    try:
        return ormsgpack.unpackb(data)
    except ormsgpack.MsgpackDecodeError:
        return shown(values.decode(data, _LOADED, lenient=True))


def decode_message(data: bytes, classes: Classes = _LOADED, *, lenient: bool = True) -> "BaseMessage":
    message: BaseMessage = kinds.build_message(values.decode(data, classes, lenient=lenient))
    return message


class Found(Mapping[str, bytes]):
    """Blobs by their references. A message gets its long text back only when it is looked up."""

    def __init__(self, tx: Tx, thread_id: str, stored: dict[str, bytes]) -> None:
        self._stored = stored
        self._cut = {ref: unpack(data[1:]) for ref, data in stored.items() if data.startswith(_CUT)}
        self._texts = blob_rows.read(tx, thread_id, {text for _, text, _ in self._cut.values()})

    def __getitem__(self, ref: str) -> bytes:
        if ref not in self._cut:
            return self._stored[ref]
        before, text, after = self._cut[ref]
        return b"".join([before, long_results.text_of(self._texts[text]).encode(), after])

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def read(tx: Tx, thread_id: str, refs: Iterable[str]) -> Mapping[str, bytes]:
    """These blobs, and those that the chunks among them list."""
    found: dict[str, bytes] = {}
    wanted = set(refs)
    while wanted:
        found |= blob_rows.read(tx, thread_id, wanted)
        wanted = {ref for each in wanted if each.startswith(CHUNK) for ref in unpack(found[each])}.difference(found)
    return Found(tx, thread_id, found)


def unfold(refs: Iterable[str], found: Mapping[str, bytes]) -> list[str]:
    """The list that `MessageRefs.fold` was given. `found` is what `read` gave."""
    whole: list[str] = []
    for ref in refs:
        whole += unfold(unpack(found[ref]), found) if ref.startswith(CHUNK) else [ref]
    return whole


def write(tx: Tx, thread_id: str, blobs: Mapping[str, bytes]) -> None:
    if blobs:
        blob_rows.insert(tx, thread_id, {ref: _without_long_text(tx, thread_id, data) for ref, data in blobs.items()})


def _without_long_text(tx: Tx, thread_id: str, data: bytes) -> bytes:
    """A blob as it is stored: a tool's message refers to its long text."""
    with suppress(ormsgpack.MsgpackDecodeError):
        match ormsgpack.unpackb(data) if len(data) > LONG_TEXT else None:
            case {"type": "tool", "content": str(content)} if len(content) >= LONG_TEXT:
                before, _, after = data.partition(content.encode())
                return _CUT + pack([before, long_results.share(tx, thread_id, content), after])
    return data


class MessageRefs:
    """Gives messages their references, encoding each object once, and holds the bytes not yet written."""

    def __init__(self) -> None:
        self.unwritten: dict[str, bytes] = {}
        # The message is held too, so that its id() cannot pass to another object.
        self._known: dict[int, tuple[str, BaseMessage]] = {}
        self._lists: dict[int, tuple[list[BaseMessage], list[str]]] = {}
        self._listed: set[int] = set()
        self._marked: dict[int, tuple[str, BaseMessage]] = {}
        self._used: dict[str, values.Used] = {}
        self._chunks: set[str] = set()
        self._folded: dict[str, tuple[list[str], list[str]]] = {}
        """By a list's first reference: the part of the list that is in chunks, and those chunks."""
        self._longest = REMEMBERED

    def mark(self, message: "BaseMessage", prefix: str) -> None:
        """Start this message's reference with `prefix`, so that it can be found without being read."""
        self._marked[id(message)] = (prefix, message)

    def put(self, data: bytes, prefix: str = "") -> str:
        ref = blob_rows.ref_of(data, prefix)
        self.unwritten[ref] = data
        return ref

    def ref(self, message: "BaseMessage") -> str:
        known = self._known.get(id(message))
        if known is None:
            prefix = self._marked[id(message)][0] if id(message) in self._marked else ""
            data, used = values.encode(message, is_message=True)
            known = self._known[id(message)] = (self.put(data, prefix), message)
            if used:
                self._used[known[0]] = used
        return known[0]

    def refs(self, messages: "Sequence[BaseMessage]") -> list[str]:
        """The messages' references. A list is mostly an earlier one with more at its end, so only that is encoded."""
        if not messages:
            return []
        messages = list(messages)
        seen, refs = self._lists.pop(id(messages[0]), ([], []))
        if messages[: len(seen)] != seen:
            seen, refs = [], []
        refs = refs + [self.ref(message) for message in messages[len(seen) :]]
        self._listed.update(map(id, messages[len(seen) :]))
        self._longest = max(self._longest, 2 * len(messages))
        if len(self._known) > self._longest:  # Most are out of use: a long run must not hold them all.
            self._known = {id(m): self._known[id(m)] for m in messages if id(m) in self._known}
            self._lists.clear()
            self._folded.clear()
            self._listed = set(map(id, messages))
        self._lists[id(messages[0])] = (messages, refs)
        return refs

    def fold(self, refs: list[str]) -> list[str]:
        """A short list that stands for `refs`: one reference for all its chunks, then those after the last chunk.

        A chunk ends where a digest ends in 0, not after a fixed count. So a list that loses or changes a message
        keeps its other chunks. The list of the chunks is folded in turn.
        """
        if len(refs) <= SHORTEST_CHUNK:
            return refs
        done, chunks = self._folded.get(refs[0], ([], []))
        start, chunks = (len(done), chunks[:]) if refs[: len(done)] == done else (0, [])
        for end in range(start + 1, len(refs) + 1):
            if end - start >= (SHORTEST_CHUNK if refs[end - 1].endswith("0") else LONGEST_CHUNK):
                chunks.append(self._chunk(refs[start:end]))
                start = end
        self._folded[refs[0]] = (refs[:start], chunks)
        head = self.fold(chunks)
        return ([self._chunk(head)] if len(head) > 1 else head) + refs[start:]

    def _chunk(self, refs: list[str]) -> str:
        if (ref := blob_rows.ref_of(data := pack(refs), CHUNK)) not in self._chunks:
            self._chunks.add(ref)
            self.unwritten[ref] = data
        return ref

    def note_stored(self, found: Iterable[str]) -> None:
        """These blobs were read from the thread, so the chunks among them need not be written again."""
        self._chunks.update(ref for ref in found if ref.startswith(CHUNK))

    def classes_in(self, refs: Iterable[str]) -> values.Used:
        """The classes that these messages hold, in an artifact for example. Loaded messages are not counted."""
        return {each for ref in self._used.keys() & refs for each in self._used[ref]} if self._used else set()

    def load(self, ref: str, data: bytes, classes: Classes = _LOADED, *, lenient: bool = True) -> "BaseMessage":
        message = decode_message(data, classes, lenient=lenient)
        self._known[id(message)] = (ref, message)
        return message

    def forget(self, message: "BaseMessage") -> None:
        """Drop a message from the cache, since it may be changed in place."""
        self._known.pop(id(message), None)
        if id(message) in self._listed:
            self._lists.clear()
            self._listed.clear()


def refs_in(state: bytes) -> list[str]:
    """What an encoded state refers to, for `read`."""
    return [ref for refs in unpack(state)[0].values() for ref in refs]
