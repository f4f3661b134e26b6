import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from tests.memory.parts import WordEmbeddings, texts
from waypost.errors import StorageError

WRITER = """
import asyncio, os, sys
from tests.memory.parts import WordEmbeddings
from waypost.memory.long_term import Memory, MemorySettings
from waypost.storage.database import open_database

async def main(db, me, other):
    memory = Memory(open_database(db), MemorySettings(), embeddings=WordEmbeddings())
    await memory.add("ann", f"{me} car")
    print("ready", flush=True)
    input()
    for n in range(8):
        await memory.add("ann", f"{me} note {n}")
        await memory.add("ann", f"{me} city {n}", key="home")
        await memory.search("ann", "note")
    assert f"{other} car" in [item.text for item in await memory.search("ann", "automobile", 50)]
    os._exit(0)

asyncio.run(main(*sys.argv[1:]))
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def server(tmp_path):
    """A real Chroma server: its URL and its process."""
    port = free_port()
    command = [Path(sys.executable).with_name("chroma"), "run", "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen([*command, "--path", tmp_path / "server"], stdout=subprocess.DEVNULL)
    url = f"http://127.0.0.1:{port}"
    try:
        while True:
            assert process.poll() is None
            try:
                httpx.get(f"{url}/api/v2/heartbeat")
                break
            except httpx.TransportError:
                time.sleep(0.1)
        yield url, process
    finally:
        process.kill()
        process.wait()


async def test_two_processes_write_at_once_and_each_finds_what_the_other_wrote(db, open_memory, words):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, db, *names], cwd=Path(__file__).parents[2], **pipes)
        for names in (("notebook", "script"), ("script", "notebook"))
    ]
    for writer in writers:
        assert writer.stdout.readline() == "ready\n", writer.stderr.read()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [("", 0), ("", 0)]

    memory = open_memory(words)
    assert len(await memory.search("ann", "note", 100)) >= 16
    assert len(await memory.history("ann", key="home")) == 16
    assert words.seen == [], "every vector was in Chroma"


@pytest.mark.parametrize("mishap", ["wiped", "overwritten", "crashed in a write"])
async def test_the_index_is_rebuilt_from_sql(open_memory, words, mishap):
    first = open_memory(words)
    await first.add("ann", "drives a car")
    await first.close()
    folder = first.db.folder
    if mishap == "wiped":
        shutil.rmtree(folder / "chroma")
    elif mishap == "overwritten":
        (folder / "chroma/chroma.sqlite3").write_bytes(b"rubbish" * 1000)
    else:
        (folder / "chroma.stamp").write_text("busy")
    words.seen.clear()

    for _ in range(2):
        assert texts(await open_memory(words).search("ann", "automobile")) == ["drives a car"]
    assert words.seen == ["drives a car"]


@pytest.mark.parametrize("other", [{"size": 64}, {"salt": "another model of the same size"}])
async def test_a_new_embedder_never_meets_the_old_vectors(open_memory, words, other):
    await open_memory(words).add("ann", "drives a car")

    assert texts(await open_memory(WordEmbeddings(**other)).search("ann", "automobile")) == ["drives a car"]


async def test_rebuild_embeds_every_current_memory_or_says_why_not(open_memory, words):
    memory = open_memory(words)
    await memory.add_many("ann", ["Oslo", "Rome"], key="home")
    await memory.add("bob", "Paris")
    words.seen.clear()

    assert await memory.rebuild() == 2
    assert words.seen == ["Rome", "Paris"]
    words.broken = True
    with pytest.raises(StorageError, match="no route to the model"):
        await memory.rebuild()


async def test_a_server_holds_only_vectors_keeps_users_apart_and_may_go_down(open_memory, words, server, caplog):
    import chromadb

    url, process = server
    one, two = open_memory(words, chroma_url=url), open_memory(words, chroma_url=url)
    for user in ("ann", "ann_", "a.b'"):
        await one.add(user, f"{user} car")
    words.seen.clear()

    assert texts(await two.search("ann", "automobile")) == ["ann car"]
    assert words.seen == [] and not caplog.text and not (one.db.folder / "chroma").exists()
    await two.forget("ann")
    assert await one.search("ann", "automobile") == []
    assert texts(await one.search("ann_", "automobile")) == ["ann_ car"]
    with chromadb.HttpClient(url, settings=chromadb.Settings(anonymized_telemetry=False)) as client:
        rows = [collection.get() for collection in client.list_collections()]
    assert [(row["documents"], row["metadatas"]) for row in rows] == [([None], [None])] * 2

    process.kill()
    process.wait()
    await one.add("bob", "bob car")
    assert texts(await one.search("bob", "automobile")) == ["bob car"]
    assert "Chroma failed" in caplog.text
    with pytest.raises(StorageError, match="try again"):
        await one.forget("bob")
    assert await one.list("bob") == []
