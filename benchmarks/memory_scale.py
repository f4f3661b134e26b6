"""Whether a search slows down as other users' memories pile up: 100 memories each, for 100 and 1,000 users.

python benchmarks/memory_scale.py [--users 100 1000]

The embedder is a stand-in that hashes words into 384 dimensions. A real one adds the same time to both sides,
which would only flatter the ratio. SQLite and embedded Chroma are real.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
import zlib
from statistics import median

from langchain_core.embeddings import Embeddings

from waypost.memory.long_term import Memory
from waypost.settings.memory import MemorySettings
from waypost.storage.database import open_database

EACH = 100
SAMPLED = 100
MAX_RATIO = 2


class HashedWords(Embeddings):
    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text: str) -> list[float]:
        vector = [0.0] * 384
        for word in text.split():
            vector[zlib.crc32(word.encode()) % 384] += 1
        return vector


def sentence(rng: random.Random) -> str:
    return " ".join(f"word{rng.randrange(3000)}" for _ in range(15))


async def fill(path: str, users: int) -> Memory:
    memory = Memory(open_database(path), MemorySettings(), embeddings=HashedWords())
    rng = random.Random(0)
    for user in range(users):
        await memory.add_many(f"user-{user}", [sentence(rng) for _ in range(EACH)])
    await memory.close()
    return memory


async def timed(memory: Memory, user: str, query: str) -> float:
    start = time.perf_counter()
    found = await memory.search(user, query, 10)
    seconds = time.perf_counter() - start
    assert found
    return seconds


async def measure(folder: str, sizes: list[int]) -> bool:
    memories = [await fill(f"{folder}/{side}.db", users) for side, users in enumerate(sizes)]
    rng = random.Random(1)
    samples = [rng.sample(range(users), min(SAMPLED, *sizes)) for users in sizes]
    print(f"| Median search | {sizes[0] * EACH:,} memories | {sizes[1] * EACH:,} memories | Ratio |")
    print("|---|---|---|---|")
    ratios: list[float] = []
    for name in ("A user's first in a process", "Later ones"):
        # The two sides take turns, so that a busy machine slows both alike.
        rounds = [
            [await timed(memory, f"user-{user}", sentence(rng)) for memory, user in zip(memories, pair, strict=True)]
            for pair in zip(*samples, strict=True)
        ]
        small, large = map(median, zip(*rounds, strict=True))
        ratios.append(large / small)
        print(f"| {name} | {small * 1000:.1f} ms | {large * 1000:.1f} ms | {large / small:.2f} |")
    for memory in memories:
        await memory.close()
        memory.db.close()
    return max(ratios) <= MAX_RATIO


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, nargs=2, default=[100, 1000])
    with tempfile.TemporaryDirectory() as folder:
        if not asyncio.run(measure(folder, parser.parse_args().users)):
            sys.exit(f"A search took more than {MAX_RATIO} times as long.")


if __name__ == "__main__":
    main()
