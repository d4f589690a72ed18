import pytest

from tests.support.servers import EnvironmentServer


@pytest.fixture(scope="module")
def server_process(request):
    with EnvironmentServer(request.module.APP) as process:
        yield process


@pytest.fixture
def server(server_process, monkeypatch):
    """The module's `APP`, allowed, and running again if a test has killed it."""
    monkeypatch.setenv("HELDOUT_ENVIRONMENT_HOSTS", server_process.start().host)
    return server_process
