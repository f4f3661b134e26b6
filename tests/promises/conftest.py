import pytest

from tests.promises.world import World, processes
from waypost import Runner


@pytest.fixture
def world(tmp_path):
    yield World(tmp_path)
    for child in processes.active_children():  # A test that fails may leave one frozen.
        child.kill()


@pytest.fixture
def runner(db, monkeypatch):
    monkeypatch.setenv("WAYPOST_GATEWAY__BACKOFF", "0")
    with Runner(db=db) as opened:
        yield opened
