"""Saves new memories: one may repeat a current memory, replace it or conflict with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from waypost.plain import dumps
from waypost.records import moment
from waypost.storage import memory_marks
from waypost.storage.database import Tx, insert_into
from waypost.storage.memories import CURRENT, MemoryItem, as_item, end_conflicts, latest


@dataclass(frozen=True, slots=True)
class Draft:
    """A memory to store. Drafts with one `digest` say the same thing; `at=None` is now."""

    id: str
    text: str
    digest: str
    kind: str
    source: str
    at: float | None
    key: str | None
    thread: str | None
    topic: str | None
    entities: tuple[str, ...]
    pinned: bool
    replaces: str | None = None
    conflicts_with: str | None = None
    namespace: tuple[str, ...] | None = None
    value: Any = None
    ttl: float | None = None


def save(tx: Tx, user: str, drafts: Sequence[Draft]) -> list[MemoryItem]:
    """Store the drafts in order. Returns for each its new memory, or the existing one that it repeats."""
    first = memory_marks.advance(tx, user, len(drafts))
    batch = _Batch(tx, user, first, [draft for draft in drafts if draft.kind != "episode"])
    return [batch.save(draft, first + offset) for offset, draft in enumerate(drafts)]


class _Batch:
    """Saves drafts one by one. The current memories that they may repeat or replace are read once, for all."""

    def __init__(self, tx: Tx, user: str, version: int, drafts: Sequence[Draft]) -> None:
        self._tx, self._user, self._version = tx, user, version
        self._by_key: dict[tuple[tuple[str, ...] | None, str], MemoryItem] = {}
        self._by_digest: dict[str, dict[str, MemoryItem]] = {}
        self._digests: dict[str, str] = {}
        if drafts:
            for row in tx.all(
                f"{CURRENT} AND kind <> 'episode' AND (digest IN :digests OR key IN :keys)",
                user=user,
                digests=[draft.digest for draft in drafts],
                keys=[draft.key or "" for draft in drafts],
            ):
                self._track(as_item(row), row["digest"])

    def save(self, draft: Draft, seq: int) -> MemoryItem:
        at = self._tx.now if draft.at is None else draft.at
        if draft.kind == "episode":
            return self._insert(draft, seq, at)
        named = latest(self._tx, self._user, draft.replaces) if draft.replaces else None
        if named is not None and draft.key is None:
            draft = replace(draft, key=named.key)
        keyed = self._by_key.get((draft.namespace, draft.key)) if draft.key else None
        # "Oslo" under the keys home and birthplace is two facts.
        twins = self._by_digest.get(draft.digest, {}).values()
        twin = keyed if keyed in twins else next((t for t in twins if None in (t.key, draft.key)), None)
        rivals = {each.id: each for each in (keyed, named) if each and not (twin and each.id == twin.id)}

        if draft.at is not None:
            for rival in rivals.values():
                if rival.updated_at > moment(at):
                    return self._insert(draft, seq, at, replaced_by=rival.id)
        item = self._insert(draft, seq, at) if twin is None else self._repeat(twin, draft, at)
        for rival in rivals.values():
            self._retire(rival, item)
        self._track(item, draft.digest)
        return item

    def _track(self, item: MemoryItem, digest: str) -> None:
        self._digests[item.id] = digest
        self._by_digest.setdefault(digest, {})[item.id] = item
        if item.key is not None:
            self._by_key[item.namespace, item.key] = item

    def _insert(self, draft: Draft, seq: int, at: float, replaced_by: str | None = None) -> MemoryItem:
        disputed = latest(self._tx, self._user, draft.conflicts_with) if draft.conflicts_with else None
        earlier = self._by_key.get((draft.namespace, draft.key or "")) if draft.namespace else None
        row = {
            "user_id": self._user,
            "id": draft.id,
            "kind": draft.kind,
            "text": draft.text,
            "source": draft.source,
            "digest": draft.digest,
            "about": dumps([draft.thread, draft.topic, draft.entities]),
            "key": draft.key,
            "namespace": None if draft.namespace is None else dumps(draft.namespace),
            "value": None if draft.value is None else dumps(draft.value),
            "replaced_by": replaced_by,
            "conflicts_with": disputed.id if disputed else None,
            "seq": seq,
            "pinned": int(draft.pinned),
            "created_at": earlier.created_at.timestamp() if earlier else at,
            "updated_at": at,
            "used_at": at,
            "changed": self._version,
            "ttl": draft.ttl,
        }
        self._tx.run(insert_into("memories", *row), **row)
        return as_item(row)

    def _repeat(self, twin: MemoryItem, draft: Draft, at: float) -> MemoryItem:
        item = replace(
            twin,
            key=twin.key or draft.key,
            pinned=twin.pinned or draft.pinned,
            updated_at=max(twin.updated_at, moment(at)),
            used_at=max(twin.used_at, moment(at)),
        )
        self._tx.run(
            "UPDATE memories SET key = :key, pinned = :pinned, updated_at = :updated, used_at = :used, "
            "ttl = :ttl, changed = :version WHERE user_id = :user AND id = :id",
            version=self._version,
            key=item.key,
            ttl=draft.ttl,
            pinned=int(item.pinned),
            updated=item.updated_at.timestamp(),
            used=item.used_at.timestamp(),
            user=self._user,
            id=item.id,
        )
        return item

    def _retire(self, old: MemoryItem, new: MemoryItem) -> None:
        self._by_digest.get(self._digests.get(old.id, ""), {}).pop(old.id, None)
        self._by_key.pop((old.namespace, old.key or ""), None)
        which = "WHERE user_id = :user AND id = :id"
        if old.namespace is not None:
            # A graph may write one key at every step, and LangGraph's store keeps no history.
            self._tx.run(f"DELETE FROM memories {which}", user=self._user, id=old.id)
            memory_marks.note_shrinking(self._tx, self._user, self._version)
            return
        self._tx.run(
            f"UPDATE memories SET replaced_by = :new, changed = :version {which}",
            new=new.id,
            version=self._version,
            user=self._user,
            id=old.id,
        )
        end_conflicts(self._tx, self._user, [old.id], self._version)
