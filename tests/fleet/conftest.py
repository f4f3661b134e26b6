import asyncio
from contextlib import AsyncExitStack

import pytest

from configs import services
from waypost import AsyncRunner
from waypost.runs.worker import Worker
from waypost.settings import load_settings


@pytest.fixture
async def fleet(postgres_db, redis_url):
    """Opens runners on one database and one Redis, each as another process would."""
    async with AsyncExitStack() as stack:

        class Fleet:
            async def runner(self, *workflows, db=postgres_db, redis=redis_url, **settings):
                made = AsyncRunner(*workflows, settings=load_settings(db=db, redis=redis, **settings))
                return await stack.enter_async_context(made)

            async def worker(self, *workflows, **settings):
                worker = Worker(runner := await self.runner(*workflows, **settings))
                event = asyncio.Event()
                task = asyncio.create_task(worker.serve(event))

                async def stop():
                    event.set()
                    await task

                worker.runner, worker.stop = runner, stop
                stack.push_async_callback(stop)
                return worker

        yield Fleet()


@pytest.fixture
def own_redis(tmp_path):
    """A Redis that the test may stop, freeze or flush."""
    if not services.program("redis-server"):
        pytest.skip("needs redis-server")
    server = services.Redis(tmp_path / "redis")
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="module")
def own_postgres(tmp_path_factory):
    """A PostgreSQL that the tests may restart."""
    if not services.program("initdb"):
        pytest.skip("needs PostgreSQL's programs")
    server = services.Postgres(tmp_path_factory.mktemp("postgres"))
    server.start()
    yield server
    server.remove()
