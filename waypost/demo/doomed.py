"""The process that pays and is killed: `python -m waypost.demo.doomed FOLDER [MODEL]`.

It drives each run whose id it reads, and writes a line when that run stops.
"""

import asyncio
import os
import signal
import sys
from pathlib import Path

from waypost.demo.agent import open_runner
from waypost.demo.shop import Shop


async def serve(folder: Path, model: str | None = None) -> None:
    shop = Shop(folder / "shop.db", after_paying=lambda: os.kill(os.getpid(), signal.SIGKILL))
    while run_id := sys.stdin.readline().strip():
        async with open_runner(folder, shop, model) as runner:
            await runner.resume(run_id)
        print("stopped", flush=True)


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), *sys.argv[2:]))
