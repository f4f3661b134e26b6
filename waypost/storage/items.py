"""The items of a `map`. Each is a run, whose `root` is the run that made it and whose `root_key` is the map's step.

A map lets `concurrency` items be due or running at once. The others stay queued and held, so no worker claims them.
"""

from collections import defaultdict

from waypost import payloads
from waypost.plain import loads
from waypost.records import ENDED, UNFINISHED, Usage
from waypost.storage import requests, steps
from waypost.storage.database import Row, Tx
from waypost.storage.runs import RunTx, find_run

FOR_ITS_TURN, FOR_MONEY = 1, 2
"""Why a queued run is held, in `runs.is_held`."""
_OF = "FROM runs WHERE root IS NOT NULL AND root = :root"
_HAS_ITEMS = "EXISTS (SELECT 1 FROM runs AS i WHERE i.root IS NOT NULL AND i.root = runs.id)"
_ACTIVE = "status IN ('queued', 'running') AND is_held = 0"


def of(tx: Tx, root_id: str, key: str | None = None, statuses: tuple[str, ...] | None = None) -> list[Row]:
    where = ("" if key is None else " AND root_key = :key") + ("" if statuses is None else " AND status IN :statuses")
    return tx.all(f"SELECT * {_OF}{where} ORDER BY root_key, item", root=root_id, key=key, statuses=statuses)


def family(tx: Tx, run_id: str, keys: set[str] | None = None) -> list[str]:
    """A run's items and theirs; with `keys`, only those of these steps."""
    own = tx.all(f"SELECT id, root_key, {_HAS_ITEMS} AS has_items {_OF} ORDER BY root_key, item", root=run_id)
    own = [row for row in own if keys is None or row["root_key"] in keys]
    return [each for row in own for each in (row["id"], *(family(tx, row["id"]) if row["has_items"] else ()))]


def above(tx: Tx, run: Row) -> list[Row]:
    """The runs that this one is an item of, nearest first."""
    parent = run["root"] and tx.one("SELECT * FROM runs WHERE id = :id", id=run["root"])
    return [parent, *above(tx, parent)] if parent else []


def lock_from_below(tx: Tx, run_id: str) -> Row:
    """Lock a run's items, deepest first, and then the run. Returns its row.

    An item that changes its status locks itself and then its root, so whoever changes both must lock them in that
    order. A held item is the exception: its root is locked first, and then releases it.
    """
    if (run := find_run(tx, run_id))["root"] and run["is_held"]:
        find_run(tx, run["root"], lock=True)
    for completed in with_items(tx, run["id"], ("completed",)):  # Its failed items can still be resumed.
        lock_from_below(tx, completed)
    sql = f"SELECT id, {_HAS_ITEMS} AS has_items {_OF} AND status IN :statuses AND is_held = 0"
    where, locked = {"root": run["id"], "statuses": (*UNFINISHED, "failed")}, set[str]()
    # An item that ends meanwhile releases a held one, which must then be locked too.
    while rows := [row for row in tx.all(sql, **where) if row["id"] not in locked]:
        for row in rows:
            if row["has_items"]:
                lock_from_below(tx, row["id"])
        ids = [row["id"] for row in rows]
        tx.all("SELECT id FROM runs WHERE id IN :ids ORDER BY id FOR UPDATE", ids=ids)
        locked.update(ids)
    return find_run(tx, run_id, lock=True)


def progress(tx: Tx, root_ids: list[str]) -> dict[str, dict[str, int]]:
    found: dict[str, dict[str, int]] = defaultdict(dict)
    sql = "SELECT root, status, COUNT(*) AS n FROM runs WHERE root IS NOT NULL AND root IN :ids GROUP BY root, status"
    for row in tx.all(sql, ids=root_ids):
        found[row["root"]][row["status"]] = row["n"]
    return found


def under_way(tx: Tx, root_id: str) -> list[Row]:
    """The items that are due or running, at any depth."""
    own = tx.all(f"SELECT * {_OF} AND {_ACTIVE}", root=root_id)
    return own + [each for id in with_items(tx, root_id, ("sleeping", "waiting")) for each in under_way(tx, id)]


def with_items(tx: Tx, root_id: str, statuses: tuple[str, ...], key: str | None = None) -> list[str]:
    """The items that have made items of their own."""
    sql = f"SELECT id, root_key {_OF} AND status IN :statuses AND {_HAS_ITEMS}"
    return [row["id"] for row in tx.all(sql, root=root_id, statuses=statuses) if key in (None, row["root_key"])]


def waiting(tx: Tx, root_id: str) -> list[str]:
    """The items that wait for a person, at any depth."""
    rows = tx.all(f"SELECT id, {_HAS_ITEMS} AS has_items {_OF} AND status = 'waiting'", root=root_id)
    return [each for row in rows for each in (row["id"], *(waiting(tx, row["id"]) if row["has_items"] else ()))]


def has_any(tx: Tx, root_id: str, statuses: tuple[str, ...], key: str | None = None) -> bool:
    some = "" if key is None else "AND root_key = :key"
    return (
        tx.one(f"SELECT 1 {_OF} AND status IN :statuses {some} LIMIT 1", root=root_id, statuses=statuses, key=key)
        is not None
    )


def parked(run: RunTx) -> payloads.Waiting | payloads.Sleeping:
    """A parked run is "waiting" if it needs a person, or if no item can go on without one. Otherwise it sleeps."""
    sql = (
        "SELECT 1 WHERE EXISTS (SELECT 1 FROM requests WHERE run_id = :root AND state = 'open') "
        f"OR (EXISTS (SELECT 1 {_OF} AND status = 'waiting') AND NOT EXISTS (SELECT 1 {_OF} AND {_ACTIVE}))"
    )
    return payloads.Waiting() if run.tx.one(sql, root=run.id) else payloads.Sleeping()


def after_move(item: RunTx, before: str) -> None:
    """Follow up an item's change of status.

    One that stops makes room for the next, one that wakes must wait for room again, and the last to end wakes its root.
    """
    if item["root"] is None or (before, item["status"]) == ("queued", "running"):
        return
    root, key = item.other(item["root"]), item["root_key"]
    if item["status"] in ENDED and not has_any(item.tx, root.id, UNFINISHED, key):
        wake(root, key)
    elif root["status"] not in ("paused", "cancelled"):
        if item["status"] == "queued" and before != "running":
            _hold_if_full(item, root)
        fill(root, key)
    if root["status"] in ("waiting", "sleeping") and (status := parked(root)).type != root["status"]:
        root.move(status)


def _hold_if_full(item: RunTx, root: RunTx) -> None:
    """Hold an item if its map is full. One with unfinished items is never held, or a pause would not reach those."""
    if not item["is_held"] and _room(root, item["root_key"]) < 0 and not has_any(item.tx, item.id, UNFINISHED):
        item.set(is_held=FOR_ITS_TURN)


def _room(root: RunTx, key: str) -> int:
    counted = f"status IN ('queued', 'running') AND is_held IN (0, {FOR_MONEY}) AND root_key = :key"
    [taken] = root.tx.all(f"SELECT COUNT(*) AS n {_OF} AND {counted}", root=root.id, key=key)
    return int(steps.get(root, key).args["concurrency"] - taken["n"])


def fill(root: RunTx, key: str, *, has_money: bool = False) -> None:
    """Release held items, up to the map's `concurrency`. With `has_money`, also those that a cost limit held."""
    where, tx = {"root": root.id, "key": key}, root.tx
    if has_money:
        nested = f"i.root IN (SELECT id {_OF}) AND i.is_held = {FOR_MONEY}"
        for below in tx.all(f"SELECT DISTINCT i.root, i.root_key FROM runs AS i WHERE {nested}", **where):
            fill(root.other(below["root"]), below["root_key"], has_money=True)
        held = f"SELECT id {_OF} AND status = 'queued' AND is_held = {FOR_MONEY} AND root_key = :key"
        tx.run(f"UPDATE runs SET is_held = {FOR_ITS_TURN} WHERE id IN ({held})", **where)
    waiting = f"SELECT id {_OF} AND status = 'queued' AND is_held = {FOR_ITS_TURN} AND root_key = :key"
    for row in tx.all(f"{waiting} ORDER BY item LIMIT :free", free=max(_room(root, key), 0), **where):
        item = root.other(row["id"])
        item.release()
        item.finish()


def wake(root: RunTx, key: str) -> None:
    """Have the root look at its map again."""
    wait = requests.standing(root, key, "items")
    if wait and wait.state == "armed":
        requests.settle(root, wait, "fired")
        root.is_newly_due = True


def ask_for_code(item: RunTx) -> bool:
    """Wake an item's root, whose node builds the item's agent or workflow. False if the map or the root has ended."""
    root, key = item.other(item["root"]), item["root_key"]
    wake(root, key)
    return steps.get(root, key).is_open and root["status"] not in ENDED


def charge(item: RunTx, cost: float) -> bool:
    """Add an item's cost to the runs above it. Returns whether one of those has met its limit."""
    run, is_spent = item, False
    while run["root"]:
        run = run.other(run["root"])
        run.set(items_cost=run["items_cost"] + cost)
        is_spent |= _is_spent(run)
    return is_spent


def hold_for_money(item: RunTx) -> bool:
    """If a run above it has met its cost limit, hold the item and wake that run, which asks a person."""
    below = item
    while below["root"]:
        above = item.tx.one("SELECT * FROM runs WHERE id = :id", id=below["root"])
        if above is None:
            break
        if _is_spent(above):
            item.set(is_held=FOR_MONEY)
            wake(item.other(above["id"]), below["root_key"])
            return True
        below = above  # type: ignore[assignment]
    return False


def total_usage(run: Row) -> Usage:
    return Usage(*loads(run["usage"])) + Usage(cost=run["items_cost"])


def _is_spent(run: Row) -> bool:
    return run["cost_ceiling"] is not None and total_usage(run).cost >= run["cost_ceiling"]
