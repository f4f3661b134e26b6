import pytest

from tests.promises.world import World
from waypost import Runner


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture
def runner(db, monkeypatch):
    monkeypatch.setenv("WAYPOST_GATEWAY__BACKOFF", "0")
    with Runner(db=db) as opened:
        yield opened
