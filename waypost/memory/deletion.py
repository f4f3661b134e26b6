"""Deletes memories with the summaries that mention them, and keeps older runs from storing them again."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

from waypost.memory.keywords import fold, significant_terms, terms
from waypost.plain import digest
from waypost.storage import memories, memory_marks
from waypost.storage.database import Row, Tx
from waypost.storage.memories import MemoryItem
from waypost.storage.memory_drafts import Draft

log = logging.getLogger("waypost.memory")


def delete(tx: Tx, user: str, ids: Collection[str], asked_at: float, by_run: str | None = None) -> list[MemoryItem]:
    """Delete at the user's wish, which also keeps older runs from bringing the memories back."""
    if gone := remove_with_summaries(tx, user, ids):
        memory_marks.note_deletion(tx, user, asked_at, by_run)
        for namespace in {item.namespace for item in gone if item.namespace}:
            memory_marks.note_deletion_from(tx, user, namespace, asked_at)
    return gone


def allowed_for(tx: Tx, user: str, run: Row, drafts: Sequence[Draft]) -> list[Draft]:
    """What a run may put in its store, given what the user has deleted since it began.

    Anything that an older run puts might be the deleted memory in other words. So it adds nothing to the facts, or to
    a namespace that the user deleted from. Other namespaces may hold the graph's working data, which must not be
    lost, so their items are stored but kept out of search and recall.
    """
    memory_marks.lock(tx, user)
    began = memory_marks.work_began_at(tx, run)
    is_forgotten = memory_marks.forgotten_since(tx, user, began)
    if not is_forgotten and memory_marks.last_deletion(tx, user) < began:
        return list(drafts)
    allowed = []
    for draft in drafts:
        if is_forgotten or not draft.namespace or memory_marks.last_deletion_from(tx, user, draft.namespace) >= began:
            log.warning("Run %s began before its user deleted memories, so an item was not stored.", run["id"])
        else:
            allowed.append(replace(draft, text="", digest=digest(draft.digest, "not indexed", size=12)))
    return allowed


def remove_with_summaries(tx: Tx, user: str, ids: Collection[str]) -> list[MemoryItem]:
    """Remove memories. With a fact go the summary of the run that it came from, and any with most of its keywords."""
    gone = memories.remove(tx, user, ids)
    if not (facts := [item for item in gone if item.kind == "fact"]):
        return gone
    sources = {fact.source for fact in facts}
    subjects = [significant_terms(fold(fact.text)) for fact in facts]

    def mentions_them(summary: MemoryItem) -> bool:
        words = set(terms(summary.text))
        return summary.source in sources or any(2 * len(subject & words) > len(subject) for subject in subjects)

    mentioning = [summary.id for summary in memories.summaries(tx, user) if mentions_them(summary)]
    return gone + memories.remove(tx, user, mentioning) if mentioning else gone
