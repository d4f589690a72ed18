import pytest

from tests.client.conftest import offline
from tests.evidence.conftest import verify
from tests.training.conftest import empty_hub, guessing, one_thread, real_model_folder, tiny_hub

__all__ = ["empty_hub", "guessing", "offline", "one_thread", "real_model_folder", "tiny_hub", "verify"]


@pytest.fixture
def client(api, member):
    return api(member)
