"""Search by meaning: the embedder makes vectors, and Chroma stores and searches them.

Both may fail, and all that they hold can be made again. So a failure is logged, and search goes on by keywords.
Every method blocks.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from waypost.errors import StorageError, describe
from waypost.memory.chroma import BATCH, Chroma
from waypost.settings.memory import MemorySettings
from waypost.storage.database import Database

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings

    from waypost.memory.embedder import Embedder, Vector

T = TypeVar("T")
Progress = Callable[[int, int], None]
"""Takes how many texts are done, and how many there are."""

REST_SECONDS = 30
EMBED_BATCH = 64

log = logging.getLogger("waypost.memory")


class _Dependency:
    """The embedder or Chroma. It is left alone for a while after it fails, so that an outage slows few calls."""

    def __init__(self, warning: str) -> None:
        self._warning = warning
        self._rests_until = 0.0

    @property
    def up(self) -> bool:
        return time.monotonic() >= self._rests_until

    @contextmanager
    def tried(self, strict: bool = False) -> Iterator[None]:
        """Log and swallow a failure of the block. If `strict`, raise it instead."""
        try:
            yield
        except Exception as error:
            if strict:
                raise StorageError(self._warning % describe(error)) from error
            self._rests_until = time.monotonic() + REST_SECONDS
            log.warning(self._warning, describe(error))


class Vectors:
    def __init__(self, db: Database, settings: MemorySettings, embeddings: "Embeddings | None") -> None:
        self.enabled = embeddings is not None or settings.embedder != "none"
        self._settings, self._embeddings = settings, embeddings
        self._chroma = Chroma(db.folder, settings)
        self._model = _Dependency(
            "The embedder failed (%s), so memory is searched by keywords alone for now. "
            "Check the connection to the model hub, or the setting memory.embedder."
        )
        self._index = _Dependency(
            "Chroma failed (%s), so for now search goes by keywords alone, and no vector is stored or removed. "
            "Check the disk or the setting memory.chroma_url, then try again."
        )

    @cached_property
    def _embedder(self) -> "Embedder":
        from waypost.memory.embedder import Embedder

        return Embedder(self._settings, self._embeddings)

    @property
    def available(self) -> bool:
        return self.enabled and self._model.up and self._index.up

    def query(self, text: str) -> "Vector | None":
        if self.available:
            with self._model.tried():
                return self._embedder.query(text)
        return None

    def reads_chinese(self) -> bool:
        if self.available:
            with self._model.tried():
                return self._embedder.reads_chinese
        return False

    def nearest(self, scope: str, vector: "Vector", count: int) -> dict[str, float] | None:
        """The cosines of up to `count` neighbours by id, nearest first."""
        return self._read(lambda model: self._chroma.nearest(scope, model, vector, count))

    def stored(self, scope: str, among: Collection[str] | None = None) -> set[str] | None:
        """The ids that have a vector: all of the scope's, or those `among` some."""
        return self._read(lambda model: self._chroma.stored(scope, model, among))

    def get(self, scope: str, ids: Collection[str]) -> dict[str, "Vector"]:
        """The vectors of these ids, as far as they can be had now."""
        return (self._read(lambda model: self._chroma.get(scope, model, ids)) or {}) if ids else {}

    def add(
        self, scope: str, texts: Mapping[str, str], progress: Progress | None = None, strict: bool = False
    ) -> set[str]:
        """Embed and store, and return the ids that were stored. An interrupted job keeps the batches that it did."""
        stored: set[str] = set()
        if not texts or (model := self._fingerprint(strict)) is None:
            return stored
        # A batch is padded to its longest text, so texts of similar length go together.
        ids = sorted(texts, key=lambda id: len(texts[id]))
        unsaved: dict[str, Vector] = {}
        for start in range(0, len(ids), EMBED_BATCH):
            if progress is not None:
                progress(start, len(ids))
            batch = ids[start : start + EMBED_BATCH]
            with self._model.tried(strict):
                unsaved.update(zip(batch, self._embedder.documents([texts[id] for id in batch]), strict=True))
            if unsaved and (len(unsaved) >= BATCH or ids[-1] in unsaved or batch[-1] not in unsaved):
                with self._index.tried(strict):
                    self._chroma.put(scope, model, unsaved)
                    stored.update(unsaved)
                    unsaved.clear()
            if not strict and not self.available:
                return stored
        if progress is not None:
            progress(len(ids), len(ids))
        return stored

    def delete(self, scope: str, ids: Collection[str]) -> None:
        """Take vectors out of the search. If this fails, they go when a search comes upon them."""
        if ids and self._index.up:
            with self._index.tried():
                self._chroma.delete(scope, ids)

    def erase(self, scope: str, ids: Collection[str] | None = None, *, strict: bool = False) -> None:
        """Remove these vectors, or all, from the files too. If `strict`, a failure is raised."""
        with self._index.tried(strict):
            self._chroma.erase(scope, ids)

    def close(self) -> None:
        self._chroma.close()

    def _read(self, ask: Callable[[list[float]], T]) -> T | None:
        """What Chroma says of the current model's vectors, or None while it or the embedder is failing."""
        if (model := self._fingerprint()) is not None:
            with self._index.tried():
                return ask(model)
        return None

    def _fingerprint(self, strict: bool = False) -> list[float] | None:
        if self.available or (self.enabled and strict):
            with self._model.tried(strict):
                return self._embedder.fingerprint
        return None
