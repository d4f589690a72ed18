"""Building a package's Python environment, and its sandbox. These packages need no index."""

import hashlib
import zipfile

import pytest

from environments.episodes import EnvironmentFailure
from environments.packages.locking import repack
from environments.packages.store import OWN_PYTHON, Store
from runs.runtimes.egress import Proxy

WHEEL = "wheels/greeting-1-py3-none-any.whl"
LOCK = """lock-version = "1.0"
created-by = "a test"
[[packages]]
name = "greeting"
version = "1"
archive = {{ path = "{}", hashes = {{ sha256 = "{}" }} }}
"""


def package_file(folder, sha256=None):
    (folder / "wheels").mkdir(parents=True)
    with zipfile.ZipFile(folder / WHEEL, "w") as wheel:
        wheel.writestr("greeting.py", "TEXT = 'hello'")
        wheel.writestr("greeting-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
        wheel.writestr("greeting-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.dist-info/RECORD", "")
    sha256 = sha256 or hashlib.sha256((folder / WHEEL).read_bytes()).hexdigest()
    (folder / "pylock.toml").write_text(LOCK.format(WHEEL, sha256))
    (folder / ".python-version").write_text(OWN_PYTHON)
    archive = folder.with_suffix(".tar")
    return archive, repack(folder, archive).sha256


def test_a_package_has_its_own_libraries_and_reaches_nothing_of_the_workers(tmp_path, receiver, monkeypatch):
    monkeypatch.setenv("HELDOUT_SECRET_KEY", "private")
    (private := tmp_path / "private").write_text("private")
    store, (archive, sha256) = Store(tmp_path / "store", Proxy([], [])), package_file(tmp_path / "source")
    store.unpacked(archive, sha256)
    archive.unlink()
    program = f"""
import importlib.util, os, urllib.request, greeting
def fails(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return True
print(greeting.TEXT, importlib.util.find_spec("django"), os.environ.get("HELDOUT_SECRET_KEY"))
print(fails(open, {str(private)!r}), fails(open, greeting.__file__, "w"))
print(fails(urllib.request.urlopen, {receiver.url!r}))
"""
    printed = store.unpacked(archive, sha256).run(["-c", program], "It failed")
    assert printed.split() == ["hello", "None", "None", "True", "True", "True"]


def test_what_differs_from_its_hash_is_not_installed(tmp_path):
    store, (archive, sha256) = Store(tmp_path / "store", Proxy([], [])), package_file(tmp_path / "source", "0" * 64)
    with pytest.raises(EnvironmentFailure, match="does not match its hash"):
        store.unpacked(archive, "1" * 64)
    # A build that failed is not taken for a finished one.
    for _ in range(2):
        with pytest.raises(EnvironmentFailure, match="Hash mismatch"):
            store.unpacked(archive, sha256)


def test_a_build_gets_the_operators_index_without_its_password(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", "own=https://operator:s3cret@s3cret@mirror.test:8443/feed@local/simple")
    monkeypatch.setenv("PIP_INDEX_URL", "https://s3cret@mirror.test/simple")
    printed = Store(tmp_path, Proxy([], [])).run(["env"], "It failed", folder=tmp_path)
    assert "s3cret" not in printed
    assert "UV_DEFAULT_INDEX=own=https://mirror.test:8443/feed@local/simple" in printed.split()
    assert "PIP_INDEX_URL=https://mirror.test/simple" in printed.split()
