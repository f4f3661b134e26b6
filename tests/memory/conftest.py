import pytest

from tests.memory.parts import WordEmbeddings
from waypost.memory.long_term import Memory
from waypost.settings.memory import MemorySettings
from waypost.storage.database import open_database


@pytest.fixture
async def open_memory(db):
    """Opens a Memory on the test's database, as another runner would."""
    opened = []

    def opener(embeddings=None, reranker=None, **settings):
        settings = MemorySettings(embedder_threads=1, **settings)
        opened.append(Memory(open_database(db), settings, embeddings=embeddings, reranker=reranker))
        return opened[-1]

    yield opener
    for memory in opened:
        await memory.close()
        memory.db.close()


@pytest.fixture
def memory(open_memory):
    """With the default embedder and embedded Chroma."""
    return open_memory()


@pytest.fixture
def plain_memory(open_memory):
    """Keywords alone, for tests that are not about search."""
    return open_memory(embedder="none")


@pytest.fixture
def words():
    return WordEmbeddings()
