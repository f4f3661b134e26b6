import pytest

from tests.models.loopback import Loopback


@pytest.fixture
def serve():
    """Starts loopback servers, and stops them after the test."""
    started = []

    def start(*replies, always=None):
        script = always if callable(always) else (lambda _: always) if always else replies
        started.append(Loopback(script))
        return started[-1]

    yield start
    for server in started:
        server.close()
