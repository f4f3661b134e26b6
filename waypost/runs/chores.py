"""Work that must follow an event, such as learning or a webhook. It is stored with the event, so no crash loses it."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

from waypost.engine.services import Services
from waypost.errors import NotFound, describe
from waypost.runs.registry import Registry
from waypost.storage.database import Row, Tx
from waypost.storage.runs import APP

logger = logging.getLogger("waypost")

Chore = Callable[[str, int], Awaitable[None]]
"""Takes the run's id and the number of the event that it follows. It may be called again, so it is idempotent."""

ATTEMPTS = 8
CLAIM_SECONDS = 600
FIRST_WAIT_SECONDS = 5.0
_ONE = "run_id = :run_id AND kind = :kind AND seq = :seq"


class Chores:
    def __init__(self, services: Services, registry: Registry) -> None:
        self.handlers: dict[str, Chore] = {}
        self._services = services
        self._registry = registry

    async def due(self, kinds: list[str] | None = None, run_id: str | None = None, limit: int = 100) -> list[Row]:
        """The chores that are due, or whose process has died. Only a runner with the run's code gets its learning."""
        me = self._services.owner
        one = "" if run_id is None else "AND run_id = :id"

        def read(tx: Tx) -> list[Row]:
            sql = (
                f"SELECT * FROM chores WHERE kind IN :kinds {one} AND (due_at <= :now OR owner IS NOT NULL) "
                f"AND (kind <> 'learn' OR (SELECT {APP} FROM runs WHERE id = run_id) IN :apps) "
                "ORDER BY due_at LIMIT :limit"
            )
            apps = list(self._registry.by_app)
            rows = tx.all(sql, kinds=kinds or list(self.handlers), apps=apps, id=run_id, now=tx.now, limit=limit)
            return [row for row in rows if row["due_at"] <= tx.now or me.is_gone(row["owner"])]

        return await self._services.store.db.read(read)

    async def do(self, chore: Row) -> None:
        """Do one of them, unless another process got to it first. A failure is logged and tried again later."""
        db, which = self._services.store.db, {name: chore[name] for name in ("run_id", "kind", "seq")}
        attempts = chore["attempts"] + 1

        def postpone(seconds: float, owner: str | None, seen: int, tx: Tx) -> int:
            sql = (
                "UPDATE chores SET due_at = :due, owner = :owner, attempts = :attempts "
                f"WHERE {_ONE} AND attempts = :seen"
            )
            return tx.run(sql, due=tx.now + seconds, owner=owner, attempts=attempts, seen=seen, **which)

        if not await db.write(partial(postpone, CLAIM_SECONDS, self._services.owner.id, attempts - 1), "chore"):
            return
        try:
            await self.handlers[chore["kind"]](chore["run_id"], chore["seq"])
        except NotFound:
            pass  # The run was erased.
        except Exception as error:
            later = "It will be tried again." if attempts < ATTEMPTS else "It is given up."
            logger.warning("After run %s, %s failed: %s %s", chore["run_id"], chore["kind"], describe(error), later)
            if attempts < ATTEMPTS:
                await db.write(partial(postpone, FIRST_WAIT_SECONDS * 3 ** (attempts - 1), None, attempts), "chore")
                return
        await db.write(lambda tx: tx.run(f"DELETE FROM chores WHERE {_ONE}", **which), "chore")
