"""Hybrid search over a scope: keeps its corpus at hand, embeds the query and applies the reranker."""

import asyncio
import inspect
import logging
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from waypost.errors import describe
from waypost.memory.vectors import Progress, Vectors

if TYPE_CHECKING:
    from waypost.memory.corpus import Corpus

T = TypeVar("T")
Reranker = Callable[[str, list[str]], Iterable[float] | Awaitable[Iterable[float]]]
"""Takes the query and some texts, and gives each text a score: the higher, the better."""
Describe = Callable[[T], tuple[str, str, float | None, str | None]]
"""An item's id, its text, its time, and the thread that it is a turn of."""

MAX_HELD_ENTRIES = 30_000
RERANKED = 30
THREADS = 4

log = logging.getLogger("waypost.memory")


@dataclass(frozen=True)
class Held(Generic[T]):
    """A scope's items at one version, and the corpus that has them in the same order."""

    version: Hashable
    items: Sequence[T]
    corpus: "Corpus"


class Retrieval:
    """Tied to no event loop, so that any thread's loop can use it."""

    def __init__(self, vectors: Vectors, min_similarity: float, reranker: Reranker | None) -> None:
        self.vectors = vectors
        self._min_similarity = min_similarity
        self._reranker = reranker
        self._held: OrderedDict[str, Held[Any]] = OrderedDict()
        self._held_lock = threading.Lock()
        # Many runs may need one scope at once. The first builds it, and the others find it built.
        self._building = [threading.Lock() for _ in range(64)]
        self._pool = ThreadPoolExecutor(THREADS, "waypost-memory")

    async def off_loop(self, work: Callable[[], T]) -> T:
        """In a pool of its own, so that a model's download starves nothing else of threads."""
        return await asyncio.get_running_loop().run_in_executor(self._pool, copy_context().run, work)

    def held(self, scope: str) -> Held[Any] | None:
        with self._held_lock:
            if scope in self._held:
                self._held.move_to_end(scope)
            return self._held.get(scope)

    def release(self, scope: str) -> None:
        with self._held_lock:
            self._held.pop(scope, None)

    def is_ready(self, held: Held[Any], version: Hashable) -> bool:
        """Whether it is up to date, and lacks no vector that could be had now."""
        return held.version == version and (held.corpus.has_all_vectors or not self.vectors.available)

    def build(
        self,
        scope: str,
        version: Hashable,
        items: Sequence[T],
        describe: Describe[T],
        progress: Progress | None = None,
    ) -> Held[T]:
        """Bring the scope's corpus and its vectors up to this version. This blocks."""
        from waypost.memory.corpus import Corpus, Entry

        with self._building[hash(scope) % len(self._building)]:
            earlier = self.held(scope)
            if earlier is not None and self.is_ready(earlier, version):
                return earlier
            entries = [Entry(*describe(item)) for item in items]
            texts = {entry.id: entry.text for entry in entries}
            known = earlier.corpus.vectors if earlier else {}
            vectors = self.vectors.complete(scope, texts, known, progress)
            if texts:
                self.vectors.delete(scope, known.keys() - texts.keys())
            elif version:  # Emptied, perhaps from another host, which cannot reach this one's files.
                self.vectors.erase(scope, strict=False)
            held = Held(version, items, Corpus(entries, vectors, earlier.corpus if earlier else None))
            self._hold(scope, held)
            return held

    async def find(
        self, held: Held[T], query: str, k: int, keep: Callable[[T], bool] | None = None, strict: bool = False
    ) -> list[tuple[T, float]]:
        """The best `k` relevant items of those to `keep`, with their scores."""
        if not held.items or not query.strip():
            return []
        wanted = k if self._reranker is None else max(k, RERANKED)
        found = await self.off_loop(lambda: self._rank(held, query, wanted, keep, strict))
        if found and self._reranker is not None:
            found = await self._rerank(self._reranker, query, held.corpus, found)
        return [(held.items[position], score) for position, score in found[:k]]

    async def close(self) -> None:
        pool, self._pool = self._pool, ThreadPoolExecutor(THREADS, "waypost-memory")
        await asyncio.to_thread(pool.shutdown)
        await asyncio.to_thread(self.vectors.close)
        with self._held_lock:
            self._held.clear()

    def _hold(self, scope: str, held: Held[Any]) -> None:
        with self._held_lock:
            self._held[scope] = held
            size = sum(len(each.items) + 1 for each in self._held.values())
            while size > MAX_HELD_ENTRIES + len(held.items) and next(iter(self._held)) != scope:
                size -= len(self._held.popitem(last=False)[1].items) + 1

    def _rank(
        self, held: Held[T], text: str, k: int, keep: Callable[[T], bool] | None, strict: bool
    ) -> list[tuple[int, float]]:
        from waypost.memory.corpus import Query, latin_share

        mixed = latin_share(text) < 1 or not held.corpus.all_latin
        query = Query(text, self.vectors.query(text), mixed and self.vectors.reads_chinese())
        allowed = None if keep is None else [keep(item) for item in held.items]
        return held.corpus.rank(query, k, min_similarity=self._min_similarity, allowed=allowed, strict=strict)

    async def _rerank(
        self, reranker: Reranker, query: str, corpus: "Corpus", found: list[tuple[int, float]]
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
