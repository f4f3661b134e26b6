"""`runner.memory`: what is known of each user across threads, and search in knowledge bases."""

import builtins
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from waypost.errors import InvalidInput, NotFound
from waypost.memory import deletion, inputs
from waypost.memory.inputs import When, check_name, check_query, check_user
from waypost.memory.knowledge import Knowledge, Passage
from waypost.memory.progress import reporting
from waypost.memory.recall import Recall, compose
from waypost.memory.retrieval import Index, Reranker, Retrieval
from waypost.memory.sources import Documents, UserMemories, searched_text
from waypost.memory.vectors import Progress, Vectors
from waypost.plain import plain, storable
from waypost.settings.memory import MemorySettings
from waypost.storage import memories, memory_drafts, memory_marks
from waypost.storage.database import Database, Row, Tx
from waypost.storage.memories import MemoryItem
from waypost.storage.memory_drafts import Draft

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings

__all__ = ["Memory", "MemoryItem", "Recall"]

Items = list[MemoryItem]

MAX_BATCH = 100_000


class Memory:
    """`runner.memory`: what is remembered about each user.

    SQL holds the memories. Vectors and keywords are derived from it, and catch up at each search.
    """

    def __init__(
        self,
        db: Database,
        settings: MemorySettings,
        *,
        embeddings: "Embeddings | None" = None,
        reranker: Reranker | None = None,
    ) -> None:
        if embeddings is not None and not hasattr(embeddings, "embed_documents"):
            raise InvalidInput(
                f"embeddings= takes a LangChain Embeddings, not a {type(embeddings).__name__}. "
                "To name a local model, use the setting memory.embedder."
            )
        if reranker is not None and not callable(reranker):
            raise InvalidInput("reranker= is not callable. Give a function from (query, texts) to scores.")
        self.db = db
        self._settings = settings
        self._vectors = Vectors(db, settings, embeddings)
        self._retrieval = Retrieval(self._vectors, settings.min_similarity, reranker)

    async def add(
        self,
        user: str,
        text: str,
        *,
        kind: str = "fact",
        key: str | None = None,
        thread: str | None = None,
        at: When | None = None,
        pinned: bool = False,
        topic: str | None = None,
        entities: Sequence[str] = (),
        source: str = "api",
        replaces: str | None = None,
        conflicts_with: str | None = None,
    ) -> MemoryItem:
        """Store a fact, or one turn of a conversation (`kind="episode"`).

        A fact that is already known is not stored again. It replaces an older one that has its `key` or the
        id in `replaces`; if that one is newer than `at`, this one goes straight to the history.
        """
        draft = inputs.draft(
            text,
            kind=kind,
            key=key,
            thread=thread,
            at=at,
            pinned=pinned,
            topic=topic,
            entities=entities,
            source=source,
            replaces=replaces,
            conflicts_with=conflicts_with,
        )
        return (await self._add(check_user(user), [draft]))[0]

    async def add_many(self, /, user: str, items: Iterable[str | Mapping[str, Any]], **shared: Any) -> Items:
        """Store all or none. Each item is a text, or `add`'s arguments by name; `shared` applies to each."""
        check_user(user)

        def drafted() -> builtins.list[Draft]:
            drafts: builtins.list[Draft] = []
            for item in items:
                if len(drafts) == MAX_BATCH:
                    raise InvalidInput(f"add_many takes up to {MAX_BATCH:,} memories. Add them in parts.")
                fields = item if isinstance(item, Mapping) else {"text": item}
                drafts.append(inputs.draft(**{"text": None, **shared, **fields}))
            return drafts

        if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
            raise InvalidInput("add_many takes a list of memories. For one, use add.")
        return await self._add(user, await self._retrieval.off_loop(drafted))

    async def search(
        self,
        user: str,
        query: str,
        k: int = 5,
        *,
        kind: str | None = None,
        thread: str | None = None,
        topic: str | None = None,
        entity: str | None = None,
        since: When | None = None,
        until: When | None = None,
        where: Callable[[MemoryItem], bool] | None = None,
    ) -> Items:
        """Up to `k` current memories that have to do with the query and pass the filters, best first."""
        query = check_query(query, k)
        keep = _filter(kind, thread, topic, entity, since, until, where)
        found = await self._retrieval.find(await self._user_index(check_user(user)), query, k, keep)
        await self._used(user, [item.id for item, _ in found])
        return [replace(item, score=score) for item, score in found]

    async def recall(self, user: str, query: str, *, thread: str | None = None, room: int = 2**31) -> Recall:
        """The memories for a prompt, in `room` characters. Episodes of `thread` are left out: the prompt has them."""
        count = self._settings.recall_items
        query = check_query(query, count)
        index = await self._user_index(check_user(user))
        here = None if thread is None else storable(thread)

        def keep(item: MemoryItem) -> bool:
            return not item.pinned and not (item.kind == "episode" and here is not None and item.thread == here)

        found = [item for item, _ in await self._retrieval.find(index, query, count, keep, strict=True)]
        recall = compose(index.items, found, min(room, self._settings.recall_characters))
        await self._used(user, recall.ids)
        return recall

    async def list(self, user: str, *, kind: str | None = None, thread: str | None = None) -> Items:
        """The user's current memories, oldest first."""
        keep = _filter(kind, thread)
        items = await self._items(check_user(user))
        return [item for item in items if keep is None or keep(item)]

    async def current(self, user: str) -> Items:
        """The current memories that have a text, in no order. Unlike `list`, this reads only what has changed."""
        return (await self._user_index(check_user(user))).items

    async def history(self, user: str, id: str | None = None, *, key: str | None = None) -> Items:
        """Every version of the memory with this id or key, oldest first. With neither, all replaced ones."""
        check_user(user)
        if id is None and key is None:
            items = await self._items(user, history=True)
            return [item for item in items if item.replaced_by is not None]
        name = check_name("id", id) if key is None else check_name("key", key)

        def work(tx: Tx) -> Items:
            head = memories.latest(tx, user, name) or memories.stored(tx, user, None, name)
            if head is None:
                raise _not_found(user, name)
            return memories.lineage(tx, user, [head.id])

        await self._delete_expired(user)
        return await self.db.read(work)

    async def export(self, user: str) -> builtins.list[dict[str, Any]]:
        """All that is kept about the user, history included, as plain data for JSON."""
        items = await self._items(check_user(user), history=True)
        return await self._retrieval.off_loop(
            lambda: [{name: value for name, value in plain(item).items() if name != "score"} for item in items]
        )

    async def delete(self, user: str, id: str, *, scrub: bool = True) -> None:
        """Erase one memory, with the versions that it replaced and the summaries that mention it.

        Nothing is learned afterwards from a run that began before. `scrub` is as in `forget`.
        """
        check_name("id", id)

        def work(tx: Tx) -> Items:
            if not (gone := deletion.delete(tx, user, [id], asked_at=tx.now)):
                raise _not_found(user, id)
            return gone

        check_user(user)
        await self._erase(user, await self.db.write(work, "memory"), scrub)

    async def forget(self, user: str, *, scrub: bool = True) -> int:
        """Erase all of the user's memories, and return how many there were.

        Nothing is learned afterwards from a run that began before. `scrub=False` leaves it to the caller to
        clear the deleted rows out of the database's files.
        """
        count = await self.db.write(partial(memories.forget, user=check_user(user)), "forget")
        await self._erase(user, None, scrub)
        return count

    async def prune(self, *, older_than: timedelta | float, user: str | None = None) -> int:
        """Delete unpinned memories that were neither stated nor found for so long, and return how many."""
        age = inputs.seconds(older_than)

        def work(user: str, tx: Tx) -> Items:
            stale = memories.unused(tx, user, age)
            return memories.remove(tx, user, stale) if stale else []

        await self.db.write(memory_marks.drop_old, "memory")
        count = 0
        for each in await self._users(user):
            if gone := await self.db.write(partial(work, each), "memory"):
                await self._erase(each, gone, scrub=False)
                count += len(gone)
        if count:
            await self.db.scrub()
        return count

    async def rebuild(self, user: str | None = None, *, progress: Progress | bool | None = None) -> int:
        """Embed the memories afresh from SQL, and return how many. A search does so where needed."""
        count = 0
        users = await self._users(user)
        with reporting(progress, "Embedding memories") as report:
            for done, each in enumerate(users, 1):
                await self._erase(each, None, scrub=False)
                count += await self._embed(each, await self.list(each), strict=True)
                if report is not None:
                    report(done, len(users))
        return count

    async def users(self) -> builtins.list[str]:
        """Everyone who has a memory."""
        return await self.db.read(memories.users)

    async def index(self, knowledge: Knowledge, *, progress: Progress | bool | None = None) -> int:
        """Embed the passages that changed, drop those that are gone, and return how many there are now.

        `progress` is a function of (done, total), or whether to show a bar; by default a terminal gets one.
        """
        return (await self._knowledge_index(knowledge, progress)).corpus.size

    async def look_up(
        self, knowledge: Knowledge, query: str, k: int = 5, *, roles: Iterable[str] = ()
    ) -> builtins.list[Passage]:
        """Up to `k` passages that have to do with the query, best first, as the documents are now.

        A source that is limited to roles is searched only if `roles` has one of them.
        """
        query, own = check_query(query, k), inputs.check_roles(roles)

        def keep(passage: Passage) -> bool:
            return not passage.roles or not passage.roles.isdisjoint(own)

        found = await self._retrieval.find(await self._knowledge_index(knowledge, None), query, k, keep)
        return [passage for passage, _ in found]

    async def close(self) -> None:
        """Let go of Chroma and of the threads. The database is its opener's to close."""
        await self._retrieval.close()

    # The package's other modules call these too. They are private because users see every public method.

    async def _add(self, user: str, drafts: Sequence[Draft]) -> Items:
        named = {id for draft in drafts for id in (draft.replaces, draft.conflicts_with) if id is not None}
        for id in named:
            if await self.db.read(partial(memories.latest, user=user, id=id)) is None:
                raise _not_found(user, id)
        return await self._save(user, drafts)

    async def _save(self, user: str, drafts: Sequence[Draft], by_run: Row | None = None) -> Items:
        def work(tx: Tx) -> tuple[Items, builtins.list[str]]:
            allowed = drafts if by_run is None else deletion.allowed_for(tx, user, by_run, drafts)
            before = memory_marks.version(tx, user)
            saved = memory_drafts.save(tx, user, allowed) if allowed else []
            return saved, memories.replaced_since(tx, user, before)

        saved, replaced = await self.db.write(work, "memory")
        if replaced:  # The next search would delete their vectors too, but that would slow it down.
            await self._retrieval.off_loop(lambda: self._vectors.delete(UserMemories(self.db, user).scope, replaced))
        new = {draft.id for draft in drafts}
        await self._embed(user, [item for item in saved if item.id in new and item.replaced_by is None])
        return saved

    async def _embed(self, user: str, items: Items, strict: bool = False) -> int:
        source, texts = UserMemories(self.db, user), {item.id: searched_text(item) for item in items if item.text}
        return await self._retrieval.off_loop(lambda: self._retrieval.embed(source, texts, strict=strict))

    async def _delete_expired(self, user: str) -> None:
        """Delete the items whose `ttl` is over. Every read of a user's memories begins with this."""
        if await self.db.read(expired := partial(memories.expired, user=user)):
            await self._remove(user, expired)

    async def _remove(self, user: str, chosen: Callable[[Tx], Sequence[str]]) -> None:
        """Delete on a graph's behalf. Unlike a user's deletion, this does not limit what older runs may store."""

        def work(tx: Tx) -> Items:
            memory_marks.lock(tx, user)
            return deletion.remove_with_summaries(tx, user, ids) if (ids := chosen(tx)) else []

        gone = await self.db.write(work, "memory")
        # In other namespaces a graph may delete its working data at every step, so the files are not rewritten.
        if any(item.namespace is None for item in gone):
            await self._erase(user, gone, scrub=True)

    async def _erase(self, user: str, deleted: Items | None, scrub: bool) -> None:
        """Clear what deleted memories leave in this process and in the files. None stands for all of the user's."""
        scope = UserMemories(self.db, user).scope
        ids = None if deleted is None else [item.id for item in deleted]
        self._retrieval.release(scope)
        try:
            await self._retrieval.off_loop(lambda: self._vectors.erase(scope, ids, strict=ids is None))
        finally:
            if scrub:
                await self.db.scrub()

    async def _users(self, user: str | None) -> builtins.list[str]:
        return await self.users() if user is None else [check_user(user)]

    async def _used(self, user: str, ids: Sequence[str]) -> None:
        if ids:
            await self.db.write(lambda tx: memories.touch(tx, user, ids), "memory")

    async def _items(self, user: str, history: bool = False) -> Items:
        await self._delete_expired(user)
        return await self.db.read(partial(memories.items, user=user, history=history))

    async def _user_index(self, user: str) -> Index[MemoryItem]:
        await self._delete_expired(user)
        return await self._retrieval.off_loop(lambda: self._retrieval.update(UserMemories(self.db, user)))

    async def _knowledge_index(self, knowledge: Knowledge, progress: Progress | bool | None) -> Index[Passage]:
        if not isinstance(knowledge, Knowledge):
            raise InvalidInput(f"A {type(knowledge).__name__} is no knowledge base. Give Knowledge(path).")

        def work() -> Index[Passage]:
            with reporting(progress, "Indexing knowledge") as report:
                return self._retrieval.update(Documents(knowledge), report)

        return await self._retrieval.off_loop(work)


def _filter(
    kind: str | None = None,
    thread: str | None = None,
    topic: str | None = None,
    entity: str | None = None,
    since: When | None = None,
    until: When | None = None,
    where: Callable[[MemoryItem], bool] | None = None,
) -> Callable[[MemoryItem], bool] | None:
    if where is not None and not callable(where):
        raise InvalidInput("where= is not a function. Give a test of an item, like lambda item: item.pinned.")
    tests = [] if where is None else [where]
    if kind is not None:
        inputs.check_kind(kind, (*inputs.KINDS, "item"))
        tests.append(lambda item: item.kind == kind)
    if thread is not None:
        tests.append(lambda item: item.thread == storable(str(thread)))
    if topic is not None:
        subject = check_name("topic", topic).casefold()
        tests.append(lambda item: (item.topic or "").casefold() == subject)
    if entity is not None:
        name = check_name("entity", entity).casefold()
        tests.append(lambda item: name in map(str.casefold, item.entities))
    if since is not None:
        start = inputs.epoch(since, "since")
        tests.append(lambda item: item.updated_at.timestamp() >= start)
    if until is not None:
        end = inputs.epoch(until, "until")
        tests.append(lambda item: item.updated_at.timestamp() < end)
    return (lambda item: all(test(item) for test in tests)) if tests else None


def _not_found(user: str, name: str) -> NotFound:
    return NotFound(f"User {user!r} has no memory {name!r}. See `memory.list` for the ids.")
