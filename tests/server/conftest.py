import pytest

from tests.server.support import serving


@pytest.fixture
async def server(db):
    async with serving(db) as running:
        yield running
