import asyncio

import httpx
import pytest

from waypost import AsyncRunner, InvalidInput, StorageError
from waypost.runs.worker import Worker
from waypost.server.process import serve_probes


async def test_a_workers_probes_follow_the_worker_and_its_database(monkeypatch):
    async def statuses():
        return [(await http.get(path)).status_code for path in ("/health/live", "/health/ready", "/metrics")]

    async def down(*args):
        raise StorageError("The database is away.")

    async with AsyncRunner() as runner:
        worker, stop = Worker(runner), asyncio.Event()
        async with (
            serve_probes(runner, worker, "127.0.0.1", 0) as port,
            httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
        ):
            serving = asyncio.create_task(worker.serve(stop))
            assert await statuses() == [200, 200, 200]
            assert "waypost_worker_backlog 0" in (await http.get("/metrics")).text
            stop.set()
            await serving
            assert await statuses() == [200, 503, 200]
            with monkeypatch.context() as patch:
                patch.setattr(runner.services.store.db, "read", down)
                assert await statuses() == [200, 503, 503]
            with pytest.raises(InvalidInput, match="Cannot listen"):
                await serve_probes(runner, worker, "127.0.0.1", port).__aenter__()
