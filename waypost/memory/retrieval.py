"""Hybrid search in a source: keeps its corpus and its vectors up to date, asks Chroma, and applies the reranker."""

import asyncio
import inspect
import logging
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from weakref import WeakValueDictionary

from waypost.errors import describe
from waypost.memory.sources import Source
from waypost.memory.vectors import Progress, Vectors

if TYPE_CHECKING:
    from waypost.memory.corpus import Corpus
    from waypost.memory.embedder import Vector

T = TypeVar("T")
Reranker = Callable[[str, list[str]], Iterable[float] | Awaitable[Iterable[float]]]
"""Takes the query and some texts, and gives each text a score: the higher, the better."""

MAX_CACHED_ENTRIES = 100_000
_EMPTY_CORPUS = 50
"""The memory that an empty corpus takes, as a number of entries."""
NEIGHBOURS = 1000
"""With fewer, recall in a large memory falls a little short of comparing the query with every vector."""
SMALL_CORPUS = 500
"""Up to this size a corpus keeps its vectors in memory: comparing them all costs less than asking Chroma."""
RERANKED = 30
THREADS = 4

log = logging.getLogger("waypost.memory")


@dataclass(frozen=True)
class Index(Generic[T]):
    """A source's corpus at one version, and whether Chroma then had a vector for each entry."""

    source: Source[T]
    version: object
    corpus: "Corpus[T]"
    has_vectors: bool
    cached_vectors: Mapping[str, "Vector"] = field(default_factory=dict)
    """A small corpus's vectors, by id."""

    @property
    def items(self) -> list[T]:
        return [entry.item for entry in self.corpus]


class Retrieval:
    """Searches sources, and caches an index of each. It is tied to no event loop, so any thread's loop can use it."""

    def __init__(self, vectors: Vectors, min_similarity: float, reranker: Reranker | None) -> None:
        self.vectors = vectors
        self._min_similarity = min_similarity
        self._reranker = reranker
        self._cache: OrderedDict[str, Index[Any]] = OrderedDict()
        self._scope_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(THREADS, "waypost-memory")

    async def off_loop(self, work: Callable[[], T]) -> T:
        """Run blocking work in a thread pool of its own, so that a model's download cannot use up the shared one."""
        return await asyncio.get_running_loop().run_in_executor(self._pool, copy_context().run, work)

    def release(self, scope: str) -> None:
        with self._lock:
            self._cache.pop(scope, None)

    def update(self, source: Source[T], progress: Progress | None = None) -> Index[T]:
        """The source as it is now. This blocks, and works only on what changed."""
        from waypost.memory.corpus import Corpus

        with self._scope_lock(source.scope):
            with self._lock:
                last = self._cache.get(source.scope) or Index(source, None, Corpus(), False)
            version, corpus, has_vectors = last.version, last.corpus, last.has_vectors
            if changes := source.changes(corpus, version):
                version, corpus = changes.version, corpus.changed(changes.removed, changes.added)
                if version and not corpus.size:  # Emptied, perhaps from another host, which cannot reach these files.
                    self.vectors.erase(source.scope)
                elif has_vectors:
                    touched = {*changes.removed, *(entry.id for entry in changes.added)}
                    has_vectors = self._reconcile(source, corpus, touched, progress)
            if corpus.size and not has_vectors:
                has_vectors = self._reconcile(source, corpus, None, progress)
            ids = corpus.positions if corpus.size <= SMALL_CORPUS else {}
            cached = {id: last.cached_vectors[id] for id in ids if id in last.cached_vectors}
            cached |= self.vectors.get(source.scope, [id for id in ids if id not in cached])
            self._remember(index := Index(source, version, corpus, has_vectors, cached))
            return index

    async def find(
        self, index: Index[T], query: str, k: int, keep: Callable[[T], bool] | None = None, strict: bool = False
    ) -> list[tuple[T, float]]:
        """The best `k` relevant items of those to `keep`, with their scores."""
        if not index.corpus.size or not query.strip():
            return []
        wanted = k if self._reranker is None else max(k, RERANKED)
        found = await self.off_loop(lambda: self._rank(index, query, wanted, keep, strict))
        if found and self._reranker is not None:
            found = await self._rerank(self._reranker, query, index.corpus, found)
        return [(index.corpus.entries[position].item, score) for position, score in found[:k]]

    def embed(
        self, source: Source[T], texts: dict[str, str], progress: Progress | None = None, strict: bool = False
    ) -> int:
        """Store vectors for the source's texts, by id, and return how many. This blocks."""
        stored = self.vectors.add(source.scope, texts, progress, strict)
        # An erasure may have passed between reading the texts and storing their vectors.
        if gone := source.withdrawn(stored):
            self.vectors.erase(source.scope, gone)
        return len(stored)

    async def close(self) -> None:
        pool, self._pool = self._pool, ThreadPoolExecutor(THREADS, "waypost-memory")
        await asyncio.to_thread(pool.shutdown)
        await asyncio.to_thread(self.vectors.close)
        with self._lock:
            self._cache.clear()

    def _scope_lock(self, scope: str) -> threading.Lock:
        """Many runs may need one scope at once. The first brings it up to date, and the others find that done."""
        with self._lock:
            return self._scope_locks.setdefault(scope, threading.Lock())

    def _remember(self, index: Index[Any]) -> None:
        """Cache an index, and drop the oldest past the limit. The largest is exempt, so a big knowledge base fits."""
        with self._lock:
            earlier = self._cache.pop(index.source.scope, None)
            self._cache[index.source.scope] = index
            if earlier is None or earlier.corpus is not index.corpus:
                sizes = [len(each.corpus.entries) + _EMPTY_CORPUS for each in self._cache.values()]
                while sum(sizes) - max(sizes) > MAX_CACHED_ENTRIES:
                    self._cache.popitem(last=False)
                    del sizes[0]

    def _reconcile(
        self, source: Source[T], corpus: "Corpus[T]", ids: Collection[str] | None, progress: Progress | None
    ) -> bool:
        """Make Chroma agree with the corpus about these ids, or with None about all, and say whether that worked."""
        if (stored := self.vectors.stored(source.scope, ids)) is None:
            return False
        self.vectors.delete(source.scope, source.obsolete({id for id in stored if id not in corpus.positions}))
        missing = [
            id for id in (corpus.positions if ids is None else ids) if id in corpus.positions and id not in stored
        ]
        return self.embed(source, {id: corpus.entries_of(id)[0].text for id in missing}, progress) == len(missing)

    def _rank(
        self, index: Index[T], text: str, k: int, keep: Callable[[T], bool] | None, strict: bool
    ) -> list[tuple[int, float]]:
        from waypost.memory.corpus import latin_share
        from waypost.memory.ranking import Query, rank

        mixed = latin_share(text) < 1 or not index.corpus.all_latin
        nearest = self._nearest(index, text, k, keep)
        query = Query(text, nearest, self._min_similarity, mixed and self.vectors.reads_chinese(), strict)
        return rank(index.corpus, query, k, keep)

    def _nearest(self, index: Index[T], text: str, k: int, keep: Callable[[T], bool] | None) -> dict[str, float]:
        """The cosines of the query's neighbours. Chroma is asked for more while the filter leaves fewer than `k`."""
        source, corpus = index.source, index.corpus
        if (vector := self.vectors.query(text)) is None:
            return {}
        if len(index.cached_vectors) == len(corpus.positions):
            return {id: float(each @ vector) for id, each in index.cached_vectors.items()}
        count = NEIGHBOURS
        while (nearest := self.vectors.nearest(source.scope, vector, count)) is not None:
            strays = {id for id in nearest if id not in corpus.positions}
            if len(nearest) < min(count, len(corpus.positions)) or source.obsolete(strays):
                # Chroma has lost vectors, or another process has other documents under this name.
                with self._scope_lock(source.scope):
                    self._reconcile(source, corpus, None, None)
                    nearest = self.vectors.nearest(source.scope, vector, count) or {}
            kept = (e for id in nearest for e in corpus.entries_of(id) if keep is None or keep(e.item))
            if len(nearest) < count or min(nearest.values()) < self._min_similarity or len(list(kept)) >= k:
                return nearest
            count *= 4
        return {}

    async def _rerank(
        self, reranker: Reranker, query: str, corpus: "Corpus[Any]", found: list[tuple[int, float]]
    ) -> list[tuple[int, float]]:
        texts = [corpus.entries[position].text for position, _ in found]
        try:
            answer = await self.off_loop(lambda: reranker(query, texts))
            lazy = await answer if inspect.isawaitable(answer) else answer
            scores = await self.off_loop(lambda: [float(score) for score in lazy])
            scored = [(position, score) for (position, _), score in zip(found, scores, strict=True)]
        except Exception as error:
            log.warning("The reranker failed (%s), so the results keep their first order.", describe(error))
            return found
        return sorted(scored, key=lambda pair: -pair[1])
