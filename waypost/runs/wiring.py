"""Choosing the parts behind a runner from its settings."""

from typing import TYPE_CHECKING, Any

from waypost.attempts.live import Live
from waypost.attempts.services import Services
from waypost.attempts.threads import Threads
from waypost.memory.long_term import Memory
from waypost.models.controls import LocalControls
from waypost.settings import Settings
from waypost.storage.database import open_database
from waypost.storage.owners import Owner
from waypost.storage.runs import RunStore
from waypost.telemetry.observer import observe

if TYPE_CHECKING:
    from waypost.runs.runner import Queue


def open_services(
    settings: Settings, deps: Any, embeddings: Any, reranker: Any
) -> "tuple[Services, Queue | None]":
    db = open_database(settings.db, lease=settings.lease, connections=settings.worker.connections)
    try:
        store = RunStore(db)
        store.listeners.append(observe(settings.telemetry))
        memory = Memory(db, settings.memory, embeddings=embeddings, reranker=reranker)
        threads = Threads(settings.tool_threads)
        return Services(
            settings, store, Owner(db.folder), LocalControls(), Live(), memory, threads, deps
        ), None
    except BaseException:
        db.close()
        raise
