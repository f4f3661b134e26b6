"""LangGraph's store. It is the one that the user's runs get, so it lies inside that user's memory."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from langgraph.store.base import GetOp, ListNamespacesOp, MatchCondition, Op, PutOp, SearchOp
from pydantic import Field

from waypost.memory.store import MemoryStore
from waypost.server.protocol import bodies
from waypost.server.protocol.client import Client, ClientDep, reply
from waypost.server.shapes import Body

router = APIRouter(tags=["LangGraph"])

Namespace = Annotated[list[str], Field(max_length=100)]


class Address(Body):
    namespace: Annotated[Namespace, Field(min_length=1)]
    key: str


class NewItem(Address):
    value: dict[str, Any]
    index: list[str] | Literal[False] | None = None
    ttl: float | None = None


class ItemSearch(Body):
    namespace_prefix: Namespace | None = None
    filter: dict[str, Any] | None = None
    query: str | None = None
    limit: bodies.Limit = 10
    offset: bodies.Offset = 0
    refresh_ttl: bool | None = None


class NamespaceSearch(Body):
    prefix: Namespace | None = None
    suffix: Namespace | None = None
    max_depth: bodies.Limit | None = None
    limit: bodies.Limit = 100
    offset: bodies.Offset = 0


async def _allowed(client: Client, action: str, namespace: list[str] | None, **rest: Any) -> dict[str, Any]:
    """The call as the project's handler left it. Such handlers usually put the user's name in the namespace."""
    value = {"namespace": tuple(namespace or ()), **rest}
    await client.allow("store", action, value)
    return value | {"namespace": tuple(value["namespace"] or ())}


async def _do(client: Client, op: Op) -> Any:
    user = await client.service.memory_owner(client.caller, client.user, "memory")
    (result,) = await MemoryStore(client.service.runner.memory, user).abatch([op])
    return result


@router.put("/store/items", status_code=204)
async def put_store_item(body: NewItem, client: ClientDep) -> None:
    call = await _allowed(client, "put", body.namespace, **body.model_dump(exclude={"namespace"}))
    await _do(client, PutOp(call["namespace"], call["key"], call["value"], call["index"], call["ttl"]))


@router.get("/store/items")
async def get_store_item(namespace: str, key: str, client: ClientDep, refresh_ttl: bool = True) -> Response:
    call = await _allowed(client, "get", namespace.split("."), key=key)
    item = await _do(client, GetOp(call["namespace"], call["key"], refresh_ttl))
    return reply(item and item.dict())


@router.delete("/store/items", status_code=204)
async def delete_store_item(body: Address, client: ClientDep) -> None:
    call = await _allowed(client, "delete", body.namespace, key=body.key)
    await _do(client, PutOp(call["namespace"], call["key"], None))


@router.post("/store/items/search")
async def search_store_items(body: ItemSearch, client: ClientDep) -> Response:
    given = body.model_dump(exclude={"namespace_prefix"}) | {"refresh_ttl": body.refresh_ttl is not False}
    call = await _allowed(client, "search", body.namespace_prefix, **given)
    found = await _do(client, SearchOp(call["namespace"], **{name: call[name] for name in given}))
    return reply({"items": [item.dict() for item in found]})


@router.post("/store/namespaces")
async def list_store_namespaces(body: NamespaceSearch, client: ClientDep) -> Response:
    call = await _allowed(client, "list_namespaces", body.prefix, **body.model_dump(exclude={"prefix"}))
    ends = (MatchCondition("prefix", call["namespace"]), MatchCondition("suffix", tuple(call["suffix"] or ())))
    op = ListNamespacesOp(ends, call["max_depth"], call["limit"], call["offset"])
    return reply({"namespaces": await _do(client, op)})
