import pytest

from tests.support.chat_server import ChatServer
from workers import endpoints


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(endpoints, "FIRST_WAIT", 0.001)
    with ChatServer() as started:
        monkeypatch.setenv("HELDOUT_ENDPOINT_HOSTS", started.host)
        yield started
