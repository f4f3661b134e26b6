"""Vectors for texts: from Chroma where it has them, else from the embedder.

Both may fail, and neither holds the truth. So a failure is logged, and search goes on with what is left.
Every method blocks.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from waypost.errors import StorageError, describe
from waypost.memory.chroma import BATCH, Chroma
from waypost.settings.memory import MemorySettings
from waypost.storage.database import Database

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings

    from waypost.memory.embedder import Embedder, Vector

Progress = Callable[[int, int], None]
"""Takes how many texts are done, and how many there are."""

REST_SECONDS = 30
EMBED_BATCH = 64

log = logging.getLogger("waypost.memory")


class _Part:
    """Something that is left alone for a while after it fails, so that an outage slows few calls."""

    def __init__(self, warning: str) -> None:
        self._warning = warning
        self._rests_until = 0.0

    @property
    def up(self) -> bool:
        return time.monotonic() >= self._rests_until

    @contextmanager
    def tried(self, strict: bool = False) -> Iterator[None]:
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
        self._model = _Part(
            "The embedder failed (%s), so memory is searched by keywords alone for now. "
            "Check the connection to the model hub, or the setting memory.embedder."
        )
        self._index = _Part(
            "Chroma failed (%s), so vectors are neither stored nor removed for now. "
            "Check the disk or the setting memory.chroma_url, then try again."
        )

    @cached_property
    def _embedder(self) -> "Embedder":
        from waypost.memory.embedder import Embedder

        return Embedder(self._settings, self._embeddings)

    @property
    def available(self) -> bool:
        return self.enabled and self._model.up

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

    def complete(
        self,
        scope: str,
        texts: Mapping[str, str],
        held: Mapping[str, "Vector"],
        progress: Progress | None = None,
    ) -> dict[str, "Vector"]:
        """Vectors for all of a scope's texts, by id, of which the caller already has those `held`."""
        if not texts:
            return {}
        found = {id: held[id] for id in texts if id in held}
        missing = [id for id in texts if id not in found]
        if (model := self._fingerprint()) is None:
            return found
        if self._index.up:
            with self._index.tried():
                if not found or len(missing) > BATCH:
                    found |= self._chroma.get(scope, model, texts)
                elif missing:
                    found |= self._chroma.pick(scope, model, missing)
        return found | self.add(scope, {id: texts[id] for id in missing if id not in found}, progress)

    def add(
        self, scope: str, texts: Mapping[str, str], progress: Progress | None = None, strict: bool = False
    ) -> dict[str, "Vector"]:
        """Embed and store, a batch at a time, so that an interrupted job keeps what it did."""
        made: dict[str, Vector] = {}
        if not texts or (model := self._fingerprint(strict)) is None:
            return made
        # Texts of like length are padded least.
        ids = sorted(texts, key=lambda id: len(texts[id]))
        for start in range(0, len(ids), EMBED_BATCH):
            if progress is not None:
                progress(start, len(ids))
            batch = ids[start : start + EMBED_BATCH]
            vectors = {}
            with self._model.tried(strict):
                vectors = dict(zip(batch, self._embedder.documents([texts[id] for id in batch]), strict=True))
            if not vectors:
                return made
            made |= vectors
            if strict or self._index.up:
                with self._index.tried(strict):
                    self._chroma.put(scope, model, vectors)
        if progress is not None:
            progress(len(ids), len(ids))
        return made

    def delete(self, scope: str, ids: Collection[str]) -> None:
        """If this fails, the vectors go when the scope is next read whole."""
        if ids and self._index.up:
            with self._index.tried():
                self._chroma.delete(scope, ids)

    def drop(self, scope: str) -> None:
        """Remove a whole scope, or raise."""
        with self._index.tried(strict=True):
            self._chroma.drop(scope)

    def erase(self, scope: str, *, strict: bool) -> None:
        """Remove a whole scope from the files too. If `strict`, also finish an erasure that was cut short."""
        if strict or self._index.up:
            with self._index.tried(strict):
                if self._chroma.drop(scope) or strict:
                    self._chroma.scrub()

    def close(self) -> None:
        self._chroma.close()

    def _fingerprint(self, strict: bool = False) -> list[float] | None:
        if self.enabled and (strict or self._model.up):
            with self._model.tried(strict):
                return self._embedder.fingerprint
        return None
