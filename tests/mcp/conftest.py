import pytest

from tests.mcp.support import Shop
from waypost import AsyncRunner


@pytest.fixture
def shop(tmp_path):
    """A server on stdio, unless the test calls `serve_http`."""
    (tmp_path / "shop").mkdir()
    made = Shop(tmp_path / "shop")
    yield made
    made.stop_http()
    for process in made.alive():
        process.kill()


@pytest.fixture(scope="session")
def _web_server(tmp_path_factory):
    made = Shop(tmp_path_factory.mktemp("web"))
    made.serve_http()
    yield made
    made.stop_http()


@pytest.fixture
def web(_web_server):
    """A server on HTTP for the tests that leave it running."""
    for name in ("payments", "tokens", "go"):
        (_web_server.folder / name).unlink(missing_ok=True)
    return _web_server


@pytest.fixture
async def runner(db):
    async with AsyncRunner(db=db) as made:
        yield made
