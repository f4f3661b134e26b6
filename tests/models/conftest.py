import pytest

from tests.models.loopback import Loopback


@pytest.fixture
def serve():
    """Starts loopback servers, and stops them after the test."""
    started = []

    def start(*replies, always=None):
        started.append(Loopback((lambda _: always) if always else replies))
        return started[-1]

    yield start
    for server in started:
        server.close()
