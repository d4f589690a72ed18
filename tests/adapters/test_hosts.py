"""The operator's list of servers, and missing extras. No test here makes a connection."""

import socket
from importlib import metadata

import pytest

from environments.adapters.hosts import AddressRefused, allowed_address
from environments.adapters.registry import open_environment
from environments.episodes import EnvironmentFailure
from environments.host.client import HostedEnvironment
from recipes.definition import find_recipe
from tests.support.runs import make_worker

ORS = "/api/v1/recipes/ors-sums-135m/"


@pytest.fixture(autouse=True)
def allowed(monkeypatch):
    monkeypatch.setenv("HELDOUT_ENVIRONMENT_HOSTS", "Gym.example, tools.example:8000 secure.example:443,[::1]:9000")


@pytest.mark.parametrize(
    "url",
    [
        "http://gym.example",
        "https://GYM.example:7/a/b/",
        "http://tools.example:8000",
        "https://secure.example",
        "http://[::1]:9000",
    ],
)
def test_a_listed_host_is_allowed(url):
    assert allowed_address(url).geturl() == url.rstrip("/")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://other.example", "other.example:80 is not allowed"),
        ("http://tools.example:8001", "HELDOUT_ENVIRONMENT_HOSTS"),
        ("http://secure.example", "not allowed"),
        ("http://gym.example.other.example", "not allowed"),
        ("http://sub.gym.example", "not allowed"),
        ("http://gym.example@other.example", "no user name"),
        ("http://other.example\\@gym.example", "must look like"),
        ("http://other.example#gym.example", "must look like"),
        ("http://gym.exam\nple", "must look like"),
        ("http://gym.example:port", "must look like"),
        ("ftp://gym.example", "must look like"),
        ("gym.example:8000", "must look like"),
        (None, "must look like"),
    ],
)
def test_any_other_address_is_refused(url, message):
    with pytest.raises(AddressRefused, match=message):
        allowed_address(url)


@pytest.mark.parametrize("adapter", ["openenv", "open_reward_standard"])
def test_a_worker_does_not_connect_to_a_server_that_its_own_list_lacks(adapter):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        settings = {"url": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        with pytest.raises(EnvironmentFailure, match="not allowed"):
            HostedEnvironment(adapter, "sums", settings)
        with pytest.raises(AddressRefused):
            open_environment(adapter, "sums", settings, None)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_recipe_is_unavailable_until_its_server_is_allowed(api, owner, monkeypatch):
    make_worker()
    assert "127.0.0.1:8102 is not allowed" in api(owner).get(ORS).json()["unavailable_reason"]
    assert api(owner).post(f"{ORS}qualify/").status_code == 409
    monkeypatch.setenv("HELDOUT_ENVIRONMENT_HOSTS", "127.0.0.1:8102")
    assert "not qualified yet" in api(owner).get(ORS).json()["unavailable_reason"]


@pytest.mark.parametrize("recipe", ["2048-135m", "click-button-135m"])
def test_a_missing_extra_is_named(recipe, monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    source = find_recipe(recipe).environment
    monkeypatch.setattr(metadata, "version", absent)
    with pytest.raises(EnvironmentFailure, match=f"make install EXTRAS={source.adapter}"):
        open_environment(source.adapter, source.name, source.settings, None)
