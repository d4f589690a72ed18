"""A Docker engine in a network from which nothing leads out, and stand-ins for the images that tasks start from.

The stand-ins are made of this machine's Debian packages, Harbor's Python and wheels from the package index. So a
task's `apt-get install`, `pip install` and `uvx` succeed with no network, for what is listed here.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from runs.runtimes.environment import harbor_folder
from tests.acceptance.deployment.composed import DOCKERD, own_network
from tests.support.commands import ROOT
from tests.support.docker_engine import running_engine

FOLDER = ROOT / ".tools" / "harbor-tests"
BASE = "ubuntu:24.04"
PACKAGES = (
    "base-files bash coreutils curl apt dpkg python3 dash grep sed findutils tar gzip mawk git diffutils libc-bin"
)
# The solution of the cookbook's mcp-tools asks for any mcp, and imports a name that version 2 has dropped.
WHEELS = ["pytest==8.4.1", "pytest-json-ctrf==0.3.5", "flask", "fastmcp", "anthropic", "mcp<2"]
_UNNEEDED = re.compile(r"/usr/share/(doc|man|locale|info)/|/(__pycache__|test)/")
_SETTINGS = {
    "etc/passwd": "root:x:0:0::/root:/bin/bash\n_apt:x:42:65534::/:/bin/false\ndev:x:1000:1000::/home/dev:/bin/bash\n",
    "etc/group": "root:x:0:\ndev:x:1000:\n",
    "etc/nsswitch.conf": "hosts: files dns\n",
    "etc/pip.conf": "[global]\nno-index = true\nfind-links = /wheels\n[install]\ncompile = false\n",
    "etc/uv/uv.toml": 'no-index = true\nfind-links = ["/wheels"]\npython-downloads = "never"\n',
    "usr/local/bin/pip": '#!/bin/sh\nexec python -m pip "$@"\n',
    "usr/local/bin/awk": '#!/bin/sh\nexec mawk "$@"\n',
}


@contextlib.contextmanager
def closed_engine():
    """The caller's thread, and all that it starts, joins the engine's network. Images are kept for the next run."""
    if not (FOLDER / "wheels").exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--python-version=3.12", "--only-binary=:all:"]
        subprocess.run([*pip, "--dest", FOLDER / "downloading", *WHEELS], check=True)
        (FOLDER / "downloading").rename(FOLDER / "wheels")
    (plugins := FOLDER / "config/cli-plugins").mkdir(parents=True, exist_ok=True)
    if not (plugins / "docker-compose").exists():
        (plugins / "docker-compose").symlink_to(shutil.which("docker-compose"))
    (root := Path(os.environ.get("HELDOUT_TEST_ENGINE", FOLDER), "harbor")).mkdir(parents=True, exist_ok=True)
    with own_network(), running_engine(root, *DOCKERD) as engine:
        if not engine.images.list(BASE):
            _make_images(engine, root)
        # The engine's own builder. Compose refuses conda-forge's Buildx, which does not know its version.
        engine.variables = {"DOCKER_HOST": engine.host, "DOCKER_CONFIG": str(plugins.parent), "DOCKER_BUILDKIT": "0"}
        yield engine


def build(engine, tag, dockerfile, files=None):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for path, text in {"Dockerfile": dockerfile, **(files or {})}.items():
            _add_text(tar, path, text)
    data.seek(0)
    engine.images.build(fileobj=data, custom_context=True, tag=tag, rm=True, network_mode="none")


def _make_images(engine, root):
    archive, programs = root / "base.tar", Path(sys.executable).parent
    with tarfile.open(archive, "w") as tar:
        for path in sorted({"/bin", "/sbin", "/lib", "/lib64", *_debian_files(), "/var/lib/dpkg/status"}):
            tar.add(path, recursive=False)
        tar.add(harbor_folder(), "usr/local", filter=_only_python)
        tar.add(FOLDER / "wheels", "wheels")
        for name in ("uv", "uvx"):
            tar.add(programs / name, f"usr/local/bin/{name}")
        for path, text in _SETTINGS.items():
            _add_text(tar, path, text)
    path = "ENV PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
    engine.api.import_image_from_file(str(archive), repository="python", tag="3.12-slim", changes=[path])
    archive.unlink()
    uv = "FROM python:3.12-slim AS base\nFROM scratch\nCOPY --from=base /usr/local/bin/uv /usr/local/bin/uvx /"
    build(engine, "ghcr.io/astral-sh/uv:latest", uv)
    engine.api.tag("python:3.12-slim", *BASE.split(":"))


def _debian_files():
    def query(*words):
        return subprocess.run(["dpkg-query", *words], capture_output=True, text=True).stdout

    listed = query("--show", "--showformat=${Package} ${Pre-Depends},${Depends}\n")
    needs = {line.split()[0]: re.findall(r"[ ,] ?([a-z][\w.+-]+)", line) for line in listed.splitlines()}
    found, waiting = set(), PACKAGES.split()
    while waiting:
        if (name := waiting.pop()) in needs and name not in found:
            found.add(name)
            waiting += needs[name]
    paths = [Path(line) for line in query("--listfiles", *found).splitlines() if line.startswith("/")]
    real = [path.parent.resolve() / path.name for path in paths if not _UNNEEDED.search(str(path)) and path.exists()]
    return [str(path) for path in real if path.name]


def _only_python(member):
    is_harbors = re.search(r"site-packages/(?!pip\b)|^usr/local/(include|share|conda-meta|bin/(?!python))", member.name)
    return None if is_harbors else member


def _add_text(tar, path, text):
    member = tarfile.TarInfo(path)
    member.size, member.mode = len(text.encode()), 0o755
    tar.addfile(member, io.BytesIO(text.encode()))
