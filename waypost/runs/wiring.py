"""Choosing the parts behind a runner from its settings."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from waypost.engine.live import Live
from waypost.engine.services import Services
from waypost.engine.threads import Threads
from waypost.errors import InvalidInput
from waypost.memory.long_term import Memory
from waypost.models.controls import Controls
from waypost.records import ENDED
from waypost.runs import lifecycle
from waypost.settings import Settings
from waypost.storage import items
from waypost.storage.database import open_database
from waypost.storage.liveness import Owner
from waypost.storage.runs import RunStore
from waypost.telemetry.observer import observe
from waypost.telemetry.pseudonyms import with_pseudonym_key

if TYPE_CHECKING:
    from waypost.runs.dispatcher import Queue
    from waypost.storage.redis import RedisLink


def open_services(settings: Settings, deps: Any, embeddings: Any, reranker: Any) -> "tuple[Services, Queue | None]":
    db = open_database(settings.db, lease=settings.lease, connections=settings.worker.connections)
    try:
        settings = with_pseudonym_key(settings, db.secret)
        store = RunStore(db)
        store.after_move += [lifecycle.start_next_on_thread, items.after_move]
        store.listeners.append(observe(settings.telemetry))
        if settings.server.webhook_url:
            store.owe_after(("waiting", *ENDED), "webhook")
        memory = Memory(db, settings.memory, embeddings=embeddings, reranker=reranker)
        threads = Threads(settings.tool_threads)
        services = Services(settings, store, Owner(db.folder), Controls(), Live(), memory, threads, deps)
        return services, _share(services) if settings.redis else None
    except BaseException:
        db.close()
        raise


def open_link(settings: Settings, identity: str) -> "RedisLink":
    """Redis, under a prefix that belongs to the database with this identity alone."""
    if not (find_spec("redis") and find_spec("docket")):
        raise InvalidInput("A Redis URL is set, which needs its client. Run: pip install 'waypost[redis]'")
    from waypost.storage.redis import RedisLink

    return RedisLink(settings.redis or "", f"{settings.worker.namespace}:{identity}")


def _share(services: Services) -> "Queue":
    """Move limits and live news to Redis, and give its queue."""
    link = open_link(services.settings, services.store.db.identity)
    from waypost.engine.redis_live import RedisLive
    from waypost.models.redis_controls import RedisControls
    from waypost.runs.queue import RedisQueue

    services.controls = RedisControls(link, services.settings.lease)
    services.live = RedisLive(link)
    queue = RedisQueue(link)
    services.closing.push_async_callback(queue.close)
    return queue
