"""A Docker engine of the tests' own, with no network and one image, which is made from BusyBox."""

import contextlib
import io
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import docker
import pytest

from tests.support.waiting import wait_until

IMAGE = "heldout-tests:latest"
NO_NETWORKING = ("--iptables=false", "--bridge=none", "--ip-forward=false", "--ip-masq=false")


@pytest.fixture(scope="session")
def engine():
    """A client, whose `host` is the value for DOCKER_HOST and whose `daemon` is the engine's process."""
    if os.geteuid() != 0:
        pytest.skip("Only root can start a Docker engine.")
    if not (shutil.which("dockerd") and shutil.which("busybox")):
        pytest.fail("These tests need dockerd and a static busybox on PATH; `make test` installs them.")
    with (
        tempfile.TemporaryDirectory(prefix="heldout-docker-", dir="/tmp", ignore_cleanup_errors=True) as name,
        running_engine(Path(name), "dockerd", *NO_NETWORKING, "--storage-driver=vfs") as client,
    ):
        client.api.import_image_from_data(_busybox(), repository=IMAGE.partition(":")[0], tag="latest")
        yield client


@contextlib.contextmanager
def running_engine(root, *command):
    """Starts `command`, a dockerd, with all that it keeps under `root`."""
    daemon = _start(root, command)
    try:
        with contextlib.closing(wait_until(lambda: _connect(root, daemon), what="the Docker engine")) as client:
            yield client
    finally:
        daemon.terminate()
        daemon.wait()
        # It leaves this mounted if a container used the host's network, and then `root` could not be removed.
        subprocess.run(["umount", root / "run/netns/default"], capture_output=True)


def _start(root, command):
    (root / "daemon.json").write_text("{}")
    options = {
        "host": f"unix://{root}/socket",
        "data-root": root / "data",
        "exec-root": root / "run",
        "pidfile": root / "pid",
        "config-file": root / "daemon.json",
        "containerd-namespace": root.name.replace("_", "0"),
    }
    with (root / "log").open("wb") as log:
        words = [*command, *(f"--{name}={value}" for name, value in options.items())]
        return subprocess.Popen(words, stdout=log, stderr=log)


def _connect(root, daemon):
    assert daemon.poll() is None, (root / "log").read_text()
    try:
        client = docker.DockerClient(host := f"unix://{root}/socket", timeout=120)
    except docker.errors.DockerException:
        return None
    client.host, client.daemon = host, daemon
    return client


def _busybox():
    names = subprocess.run(["busybox", "--list"], capture_output=True, text=True, check=True).stdout.split()
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        tar.add("/usr/bin", "bin", recursive=False)
        tar.add(Path(shutil.which("busybox")).resolve(), "bin/busybox")
        for name in set(names) - {"busybox"}:
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    return data.getvalue()
