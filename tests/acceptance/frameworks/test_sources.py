"""Where a package can come from. The Hub is a stand-in: an index in its format, on this machine."""

import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from environments.episodes import EnvironmentFailure
from environments.packages import request
from environments.packages.locking import lock
from environments.packages.store import Store
from runs.runtimes import bubblewrap
from runs.runtimes.egress import Proxy
from tests.acceptance.frameworks import kit
from tests.packages.test_store import WHEEL, package_file

PYPROJECT = """
[build-system]
requires = ["flit_core"]
build-backend = "flit_core.buildapi"
[project]
name = "greeting"
version = "2"
description = ""
"""


@pytest.fixture
def served(tmp_path, monkeypatch):
    (folder := tmp_path / "served").mkdir()
    # A sandbox would otherwise look for this server on its own loopback.
    monkeypatch.setitem(bubblewrap.PROXY_VARIABLES, "NO_PROXY", "")
    monkeypatch.setitem(bubblewrap.PROXY_VARIABLES, "no_proxy", "")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        yield folder, f"http://{host}", Store(tmp_path / "store", Proxy([*kit.MIRRORS, host], []))
        server.shutdown()


def greeting_in(store, archive, locked):
    return store.unpacked(archive, locked.sha256).run(["-c", "import greeting; print(greeting.TEXT)"], "").strip()


def test_a_hub_package_is_kept_whole_and_never_taken_from_another_index(served, tmp_path, monkeypatch):
    folder, url, store = served
    monkeypatch.setattr(request, "HUB_INDEX", url + "/{owner}/simple/")
    package_file(tmp_path / "source")
    (listing := folder / "ada/simple/greeting").mkdir(parents=True)
    wheel = (tmp_path / "source" / WHEEL).rename(listing / WHEEL.rpartition("/")[2])
    archive = tmp_path / "package.tar"
    with pytest.raises(EnvironmentFailure, match="six was not found"):
        lock(["ada/six"], archive, store)
    locked = lock(["ada/greeting@1"], archive, store)
    wheel.unlink()
    assert greeting_in(store, archive, locked) == "hello"


def test_a_folder_of_a_repository_gives_the_same_package_each_time(served, tmp_path):
    folder, _, store = served
    (project := folder / "environments/greeting").mkdir(parents=True)
    (project / "pyproject.toml").write_text(PYPROJECT)
    (project / "greeting.py").write_text("TEXT = 'from git'")
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add it"], ["update-server-info"]):
        subprocess.run([*git, *words], check=True)
    archive, requirement = tmp_path / "package.tar", f"git+{served[1]}/.git#subdirectory=environments/greeting"
    first, second = lock([], archive, store, folder=project), lock([requirement], archive, store)
    assert first.sha256 == second.sha256 and greeting_in(store, archive, second) == "from git"
