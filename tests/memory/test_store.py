from datetime import date
from decimal import Decimal
from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.store.memory import InMemoryStore

from tests.memory.parts import texts
from waypost.errors import InvalidInput
from waypost.memory.store import MemoryStore

pytestmark = pytest.mark.soak_on_postgres


def exercise(store):
    store.put(("docs", "a"), "1", {"n": 1, "tags": ["x"], "meta": {"lang": "en"}})
    store.put(("docs", "a"), "2", {"n": 1, "tags": ["x"], "meta": {"lang": "en"}})
    store.put(("docs", "ab"), "1", {"n": 2, "meta": {"lang": "zh"}}, index=False)
    store.put(("docs", "a"), "2", {"n": 3})
    store.put(("other",), "empty", {})
    store.put(("other",), "gone", {"n": 9})
    store.delete(("other",), "gone")
    store.delete(("other",), "never")

    def found(prefix, **options):
        return sorted((item.namespace, item.key) for item in store.search(prefix, **options))

    return [
        [
            store.get(("docs", "a"), "2").value,
            store.get(("other",), "empty").value,
            store.get(("other",), "gone"),
        ],
        [found(()), found(("docs", "a")), len(found(("docs",), limit=2, offset=2))],
        [found(("docs",), filter=each) for each in ({"n": {"$gte": 2}}, {"meta": {"lang": "zh"}}, {"tags": ["x"]})],
        [store.list_namespaces(**each) for each in ({}, {"max_depth": 1}, {"suffix": ("a",)}, {"prefix": ("*", "ab")})],
    ]


async def test_the_store_answers_as_langgraphs_own_does_even_when_called_on_the_loop(plain_memory):
    assert exercise(MemoryStore(plain_memory, "ann")) == exercise(InMemoryStore())


async def test_a_graphs_sync_node_reads_and_writes_the_users_memory(plain_memory):
    class State(TypedDict):
        drink: str

    def node(state: State, runtime: Runtime):
        (best,) = runtime.store.search(("memories",), query="tea", limit=1)
        runtime.store.put(("memories",), "home", {"text": "Lives in Rome"})
        return {"drink": best.value["text"]}

    await plain_memory.add_many("ann", ["Likes tea", {"text": "Lives in Oslo", "key": "home"}])
    graph = StateGraph(State).add_node(node).add_edge(START, "node")

    assert await graph.compile(store=MemoryStore(plain_memory, "ann")).ainvoke({}) == {"drink": "Likes tea"}
    assert texts(await plain_memory.history("ann", key="home")) == ["Lives in Oslo", "Lives in Rome"]


async def test_a_store_reaches_one_user_and_is_erased_with_them(plain_memory):
    ann, bob = MemoryStore(plain_memory, "ann"), MemoryStore(plain_memory, "bob")
    await ann.aput(("ann", "notes"), "k", {"secret": "tea"})

    await bob.adelete(("ann", "notes"), "k")
    assert [await bob.aget(("ann", "notes"), "k"), await bob.asearch(()), await bob.alist_namespaces()] == [
        None,
        [],
        [],
    ]
    assert texts(await plain_memory.search("ann", "tea")) == ["secret: tea"]
    await plain_memory.forget("ann")
    assert await ann.asearch(()) == []


@pytest.mark.parametrize("read", ["recall", "search", "current", "list", "export"])
async def test_an_expired_item_is_gone_for_every_reader_with_no_sweep(plain_memory, read):
    async def shown():
        query = ["code"] if read in ("recall", "search") else []
        return str(await getattr(plain_memory, read)("ann", *query))

    await MemoryStore(plain_memory, "ann").aput(("codes",), "door", {"text": "The code is zebra"}, ttl=60)
    assert "zebra" in await shown()
    await plain_memory.db.write(lambda tx: tx.run("UPDATE memories SET used_at = used_at - 7200"))
    assert "zebra" not in await shown()


async def test_a_store_with_no_user_refuses_everything(plain_memory):
    store = MemoryStore(plain_memory, None)

    with pytest.raises(InvalidInput, match="user="):
        store.get(("a",), "k")
    with pytest.raises(InvalidInput, match="user="):
        await store.aput(("a",), "k", {})


@pytest.mark.parametrize("value", [date(2026, 5, 8), Decimal("1.10"), {1}, b"a", float("nan"), {1: "a", "1": "b"}])
async def test_a_value_that_json_cannot_hold_is_refused_and_the_old_one_stays(plain_memory, value):
    store = MemoryStore(plain_memory, "ann")
    await store.aput(("trips",), "rome", {"days": (1, 2), "rooms": {7: "Ann"}})

    with pytest.raises(InvalidInput, match="The value for 'rome' is not JSON"):
        await store.aput(("trips",), "rome", {"legs": [{"on": value}]})

    # This is what LangGraph's PostgresStore gives back.
    assert (await store.aget(("trips",), "rome")).value == {"days": [1, 2], "rooms": {"7": "Ann"}}
