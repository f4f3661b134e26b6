"""Deleting a thread: when a client asks, with its assistant, or when its `ttl` is over."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import APIRouter, FastAPI

from waypost.errors import Forbidden, NotFound, describe
from waypost.memory.store import delete_expired
from waypost.server.protocol import crons
from waypost.server.protocol.assistants import to_change
from waypost.server.protocol.client import Client, ClientDep
from waypost.server.service import Service
from waypost.storage import assistants, memories, threads
from waypost.storage.database import Tx
from waypost.storage.threads import Thread

logger = logging.getLogger("waypost")
router = APIRouter(tags=["LangGraph"])

IN_USE_SECONDS = 60
"""An expired thread stays while it has an unfinished run or a cron, and this much longer, for its result to be read."""


async def delete(client: Client, thread: Thread) -> None:
    service = client.service
    for cron in await crons.on_thread(service, thread):
        client.caller.need_admin("delete a thread that has a cron")
        await service.runner.unschedule(cron.name)
    await service.db.write(lambda tx: threads.mark_deleted(tx, thread), "thread")
    for run_id in reversed(await service.read(lambda tx: threads.unfinished(tx, thread.id))):
        await client.cancel_unless_ended(run_id)
    await service.db.write(lambda tx: threads.delete_if_ended(tx, thread), "thread")


@router.delete("/assistants/{assistant_id}", status_code=204)
async def delete_assistant(assistant_id: str, client: ClientDep, delete_threads: bool = False) -> None:
    """`delete_threads` reaches those of the caller's own threads that they may delete, and no other user's."""
    owner = (await to_change(client, assistant_id, "delete", {})).owner
    for thread in await client.service.read(lambda tx: threads.of_user(tx, client.user)) if delete_threads else ():
        if thread.metadata.get("assistant_id") == assistant_id:
            with suppress(NotFound, Forbidden):
                await delete(client, await client.thread(thread.name, "delete"))
    await client.service.db.write(lambda tx: assistants.delete(tx, owner, assistant_id), "assistant")


@asynccontextmanager
async def expiring(app: FastAPI) -> AsyncIterator[None]:
    """While the server runs, delete the threads and the store's items whose `ttl` is over."""
    service: Service = app.state.service

    async def sweep() -> None:
        while True:
            await asyncio.sleep(service.settings.sweep)
            try:
                for thread in await service.read(threads.expired):
                    await _expire(service, thread)
                for user in await service.read(memories.users_with_expired):
                    await delete_expired(service.runner.memory, user)
            except Exception as error:
                logger.warning("Expired threads or items were not deleted: %s It will be tried again.", describe(error))

    task = asyncio.create_task(sweep())
    try:
        yield
    finally:
        task.cancel()


async def _expire(service: Service, thread: Thread) -> None:
    has_cron = bool(await crons.on_thread(service, thread))

    def delete_or_postpone(tx: Tx) -> None:
        is_in_use = has_cron or (thread.run_id and thread.state_updated_at > tx.now - IN_USE_SECONDS)
        if is_in_use or not threads.delete_if_ended(tx, thread):
            threads.expire_in(tx, thread.id, IN_USE_SECONDS)

    await service.db.write(delete_or_postpone, "thread")
