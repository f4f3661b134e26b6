"""LangGraph's `BaseStore` on one user's long-term memory."""

import asyncio
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    get_text_at_path,
)

from waypost.errors import InvalidInput
from waypost.memory import inputs
from waypost.memory.long_term import Memory
from waypost.plain import TYPED_JSON, digest, dumps, plain
from waypost.storage import memories
from waypost.storage.database import Row, Tx
from waypost.storage.memories import MemoryItem

MEMORIES = ("memories",)
"""The namespace of the facts and episodes that agents recall. Each value has a "text"."""

MAX_VALUE_BYTES = 1_000_000
MAX_TTL_MINUTES = 10**8
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}


class MemoryStore(BaseStore):
    """Every namespace lies inside the user's memory, so none can name another user's.

    `run` is the row of the run that uses it. What the user deletes after that run began limits what it may put.
    """

    supports_ttl = True

    def __init__(self, memory: Memory, user: str | None, run: Row | None = None) -> None:
        self._memory = memory
        self._user = user
        self._run = run

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        # On a loop of its own: waiting for the runner's would hang when an async node makes this call.
        with ThreadPoolExecutor(1, "waypost-store") as thread:
            return thread.submit(asyncio.run, self.abatch(ops)).result()

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        user = inputs.check_user(self._user)
        await self._memory._delete_expired(user)
        results: list[Result] = []
        for op in ops:
            match op:
                case GetOp():
                    results.append(await self._get(user, op))
                case SearchOp():
                    results.append(await self._search(user, op))
                case ListNamespacesOp():
                    results.append(await self._namespaces(user, op))
                case PutOp():
                    await self._put(user, op)
                    results.append(None)
        return results

    async def _get(self, user: str, op: GetOp) -> Item | None:
        key = inputs.check_name("key", op.key)
        item = await self._memory.db.read(lambda tx: memories.stored(tx, user, _inner(op.namespace), key))
        if item is None:
            return None
        await self._memory._used(user, [item.id] if op.refresh_ttl else [])
        return Item(**_fields(item))

    async def _put(self, user: str, op: PutOp) -> None:
        key, namespace = inputs.check_name("key", op.key), _inner(op.namespace)
        if op.value is None:

            def named(tx: Tx) -> list[str]:
                return [item.id] if (item := memories.stored(tx, user, namespace, key)) else []

            await self._memory._remove(user, named)
            return
        if op.ttl is not None and not 0 < op.ttl <= MAX_TTL_MINUTES:
            raise InvalidInput(f"The ttl of {key!r} must be above 0 and at most {MAX_TTL_MINUTES:,} minutes, or None.")
        value = _as_json(key, op.value)
        if not isinstance(value, dict) or len(dumps(value).encode()) > MAX_VALUE_BYTES:
            raise InvalidInput(f"The value for {key!r} must be a dict of up to 1 MB as JSON. Store less in it.")
        text = inputs.clean("\n".join(_indexed(value, op.index, namespace))[: inputs.MAX_TEXT]).strip()
        draft = replace(
            inputs.draft("-", key=key, source="store"),
            text=text,
            digest=digest(namespace, key, value, text, size=12),
            kind="item" if namespace else "fact",
            namespace=namespace,
            value=value,
            ttl=op.ttl and op.ttl * 60,
        )
        # The store shows a memory that has no key under its id, so a put with that id as the key replaces it.
        if namespace is None:
            draft = replace(draft, replaces=key)
        await self._memory._save(user, [draft], self._run)

    async def _search(self, user: str, op: SearchOp) -> list[SearchItem]:
        prefix = tuple(op.namespace_prefix)

        def keep(item: MemoryItem) -> bool:
            inside = (item.namespace or MEMORIES)[: len(prefix)] == prefix
            return inside and _matches(_value(item), plain(op.filter or {}))

        end = op.offset + op.limit
        found = await self._memory.search(user, op.query, end, where=keep) if op.query and end > 0 else []
        # As in LangGraph's own stores, a query orders the items and does not filter them.
        if len(found) < end:
            ranked = {item.id for item in found}
            rest = [item for item in await self._memory.list(user) if item.id not in ranked and keep(item)]
            found += sorted(rest, key=lambda item: item.updated_at, reverse=True)
        page = found[op.offset : end]
        if op.refresh_ttl and (listed := [item.id for item in page if item.score is None]):
            await self._memory._used(user, await self._memory.db.read(lambda tx: memories.expiring(tx, user, listed)))
        return [SearchItem(**_fields(item), score=item.score) for item in page]

    async def _namespaces(self, user: str, op: ListNamespacesOp) -> list[tuple[str, ...]]:
        spaces = {item.namespace or MEMORIES for item in await self._memory.list(user)}
        fitting = (space for space in spaces if all(_fits(space, each) for each in op.match_conditions or ()))
        return sorted({space[: op.max_depth] for space in fitting})[op.offset : op.offset + op.limit]


async def delete_expired(memory: Memory, user: str) -> None:
    """For a server's sweep, which also reaches the users whose memory nobody reads."""
    await memory._delete_expired(user)


def _inner(namespace: tuple[str, ...]) -> tuple[str, ...] | None:
    labels = tuple(inputs.check_name("namespace", label) for label in namespace)
    return None if labels == MEMORIES else labels


def _as_json(key: str, value: Mapping[str, Any]) -> Any:
    """As in LangGraph's PostgresStore, a date or an object is refused, since it would come back as something else."""
    try:
        return plain(TYPED_JSON.decode(json.dumps(dict(value) if isinstance(value, Mapping) else value)))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(
            f"The value for {key!r} is not JSON ({error}). "
            'Convert it first, as with isoformat() or model_dump(mode="json").'
        ) from None


def _value(item: MemoryItem) -> dict[str, Any]:
    if item.value is not None:
        return dict(item.value)
    return {"text": item.text, "kind": item.kind, "source": item.source, "pinned": item.pinned}


def _fields(item: MemoryItem) -> dict[str, Any]:
    return {
        "namespace": item.namespace or MEMORIES,
        "key": item.key or item.id,
        # A copy, since the caller may change it and the item is shared between searches.
        "value": plain(_value(item)),
        "created_at": item.created_at,
        "updated_at": item.updated_at,
    }


def _indexed(value: dict[str, Any], index: Any, namespace: tuple[str, ...] | None) -> Iterator[str]:
    if index:
        for path in index:
            yield from get_text_at_path(value, path)
    elif index is None:
        text = value.get("text")
        is_text = isinstance(text, str) and (namespace is None or len(value) == 1)
        yield from [str(text)] if is_text else _lines(value)


def _lines(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _lines(inner, key)
    elif isinstance(value, list):
        for inner in value:
            yield from _lines(inner, name)
    elif value is not None:
        yield f"{name}: {value}"


def _matches(value: Any, wanted: Any) -> bool:
    if not isinstance(wanted, Mapping):
        return bool(value == wanted)
    if not any(key.startswith("$") for key in wanted):
        return isinstance(value, dict) and all(_matches(value.get(key), inner) for key, inner in wanted.items())
    if unknown := wanted.keys() - _OPERATORS.keys():
        raise InvalidInput(f"A filter has no operator {min(unknown)}. Choose from {', '.join(_OPERATORS)}.")
    try:
        return all(_OPERATORS[name](value, operand) for name, operand in wanted.items())
    except TypeError:  # A missing field, or text against a number.
        return False


def _fits(namespace: tuple[str, ...], condition: MatchCondition) -> bool:
    size = len(condition.path)
    part = namespace[:size] if condition.match_type == "prefix" else namespace[len(namespace) - size :]
    return len(namespace) >= size and all(want in ("*", have) for want, have in zip(condition.path, part, strict=True))
