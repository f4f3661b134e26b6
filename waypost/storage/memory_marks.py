"""Numbers that are kept beside a user's memories: their version, the last deletion, and the runs learned from.

A mark outlives the user's erasure, so it holds only digests and a number.
"""

from waypost.plain import digest
from waypost.storage import items
from waypost.storage.database import Row, Tx

MARK_SECONDS = 90 * 86400


def lock(tx: Tx, user: str) -> None:
    tx.lock(_owner(user))


def version(tx: Tx, user: str) -> int:
    """A number that grows with every change to the user's memories."""
    return int(_get(tx, user, "version") or 0)


def advance(tx: Tx, user: str, steps: int) -> int:
    """Take the user's lock and `steps` new version numbers, and return the first."""
    lock(tx, user)
    before = version(tx, user)
    _set(tx, user, "version", before + steps)
    return before + 1


def note_shrinking(tx: Tx, user: str, version: int) -> None:
    """Rows were deleted at this version. A search that catches up cannot see that from the rows that are left."""
    _set(tx, user, "shrunk", version)


def shrunk_since(tx: Tx, user: str, version: int) -> bool:
    """Whether any row was deleted after that version."""
    return (_get(tx, user, "shrunk") or 0) > version


def note_forgetting(tx: Tx, user: str, by_run: str | None) -> None:
    version = advance(tx, user, 1)
    tx.run("DELETE FROM memory_marks WHERE owner = :owner AND name <> 'version'", owner=_owner(user))
    note_shrinking(tx, user, version)
    _set(tx, user, "forgotten", tx.now)
    _note_eraser(tx, user, by_run)


def forgotten_since(tx: Tx, user: str, when: float) -> bool:
    return (_get(tx, user, "forgotten") or 0) >= when


def note_deletion(tx: Tx, user: str, asked_at: float, by_run: str | None) -> None:
    """Note when the user asked for a deletion, so that older runs do not bring the memory back."""
    _set(tx, user, "deleted", max(asked_at, last_deletion(tx, user)))
    _note_eraser(tx, user, by_run)


def last_deletion(tx: Tx, user: str) -> float:
    """When the user last asked to have a memory deleted, or 0."""
    return _get(tx, user, "deleted") or 0


def note_deletion_from(tx: Tx, user: str, namespace: tuple[str, ...], asked_at: float) -> None:
    _set(tx, user, f"deleted:{digest(namespace)}", max(asked_at, last_deletion_from(tx, user, namespace)))


def last_deletion_from(tx: Tx, user: str, namespace: tuple[str, ...]) -> float:
    """When the user last asked to have an item of this namespace deleted, or 0."""
    return _get(tx, user, f"deleted:{digest(namespace)}") or 0


def work_began_at(tx: Tx, run: Row) -> float:
    """When a run began. An item of a `map` gets its input from its parent, so it counts as being that old."""
    outermost = [run, *items.above(tx, run)][-1]
    return float(outermost["created_at"])


def was_erased_by(tx: Tx, user: str, run_id: str) -> bool:
    return _get(tx, user, digest("erased", run_id)) is not None


def may_learn(tx: Tx, user: str, run_id: str, started_at: float) -> bool:
    """Whether the run is still to be learned from, and began after the user was last forgotten."""
    return _get(tx, user, digest(run_id)) is None and not forgotten_since(tx, user, started_at)


def claim_learning(tx: Tx, user: str, run_id: str, started_at: float) -> bool:
    """Whether this transaction may learn from the run. If so, no later one may."""
    lock(tx, user)
    if allowed := may_learn(tx, user, run_id, started_at):
        _set(tx, user, digest(run_id), tx.now)
    return allowed


def drop_old(tx: Tx) -> None:
    """Delete the old marks about single runs. Those about deletions stay, since an older run may wait for years."""
    tx.run(
        "DELETE FROM memory_marks WHERE name NOT IN :kept AND name NOT LIKE 'deleted%' AND value < :cutoff",
        kept=["version", "shrunk", "forgotten"],
        cutoff=tx.now - MARK_SECONDS,
    )


def _note_eraser(tx: Tx, user: str, run_id: str | None) -> None:
    if run_id is not None:
        _set(tx, user, digest("erased", run_id), tx.now)


def _owner(user: str) -> str:
    return digest("memory", user)


def _get(tx: Tx, user: str, name: str) -> float | None:
    row = tx.one("SELECT value FROM memory_marks WHERE owner = :owner AND name = :name", owner=_owner(user), name=name)
    return None if row is None else float(row["value"])


def _set(tx: Tx, user: str, name: str, value: float) -> None:
    tx.run(
        "INSERT INTO memory_marks (owner, name, value) VALUES (:owner, :name, :value) "
        "ON CONFLICT (owner, name) DO UPDATE SET value = excluded.value",
        owner=_owner(user),
        name=name,
        value=float(value),
    )
