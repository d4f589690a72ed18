"""docker-compose.yml on an engine of the tests' own, with base images that are made here and come from no registry."""

import contextlib
import ctypes
import json
import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

from scripts.install_programs import DEBOOTSTRAP, install
from tests.support.commands import run_command
from tests.support.docker_engine import NO_NETWORKING, running_engine
from tests.support.installations import PINNED, copy_checkout, output_of
from tests.support.live_api import LiveApi

STAND_INS = {"python": "python:3.11-slim-bookworm", "postgres": "postgres:16", "redis": "redis:7.2"}
BUILT = ("web", "secrets", "worker")
DOCKERD = ("dockerd", "--storage-driver=overlay2")
CLONE_NEWNET = 0x40000000


class Composed:
    """A copy of the checkout, and the engine whose files are in `root`."""

    def __init__(self, root, folder):
        install([DEBOOTSTRAP])
        self.root, self.folder, self.project = root, folder, copy_checkout(folder / "project")
        self.env = {"PATH": os.environ["PATH"], "DOCKER_HOST": f"unix://{root}/socket", "DOCKER_CONFIG": str(folder)}
        # The engine's own builder. Compose refuses conda-forge's Buildx, which does not know its version.
        self.env["DOCKER_BUILDKIT"] = "0"

    def build(self):
        """On the host's network, to reach its packages, by an engine that leaves that network as it is."""
        with running_engine(self.root, *DOCKERD, *NO_NETWORKING) as engine:
            self._build_stand_ins(engine)
            services = {name: {"build": {"network": "host"}} for name in BUILT}
            (self.project / "docker-compose.override.yml").write_text(json.dumps({"services": services}))
            # In turn, since this builder shares only the layers that it has finished.
            for name in BUILT:
                self._show("docker-compose", "build", name)

    @contextlib.contextmanager
    def running(self):
        """The engine has its usual bridges and firewall rules in a network of its own, which the caller joins."""
        with own_network(), running_engine(self.root, *DOCKERD) as self.engine:
            try:
                yield self
            finally:
                print(self("logs", "--tail=40"))
                self("down", "--volumes")

    def __call__(self, *args, **options):
        done = run_command("docker-compose", *args, env=self.env, cwd=self.project, timeout=1800, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def up(self, *args):
        self("up", "--detach", "--wait", "--no-build", *args)

    def inside(self, service, *command, **options):
        return self("exec", "-T", service, *command, **options)

    def container(self, service):
        return self.engine.containers.get(f"heldout-{service}-1")

    def api(self):
        token = json.loads(self.inside("web", "cat", "data/connection.json"))["token"]
        return LiveApi("http://127.0.0.1:8000", token)

    def _build_stand_ins(self, engine):
        if not engine.images.list("debootstrap"):
            engine.api.import_image_from_file(self._debian(), repository="debootstrap", tag="latest")
        context = shutil.copytree(Path(__file__).with_name("stand_ins"), self.folder / "stand_ins")
        (host := context / "host").mkdir()
        shutil.copy(ssl.get_default_verify_paths().cafile, host / "authorities.pem")
        download = ("download", "--no-index", "--no-deps", *PINNED, "--dest", host, "torch")
        if run_command(sys.executable, "-m", "pip", *download, env=os.environ).returncode == 0:
            self.env["TORCH_BACKEND"] = ""
        for target, tag in STAND_INS.items():
            engine.images.build(path=str(context), target=target, tag=tag, network_mode="host", rm=True, timeout=None)

    def _debian(self):
        tree, archive = self.folder / "debian", self.folder / "debian.tar"
        # What debootstrap mounts goes with its namespace, however it ends.
        self._show("unshare", "--mount", DEBOOTSTRAP.name, "--variant=minbase", "bookworm", tree)
        output_of("tar", "--create", "--exclude=*.deb", "--file", archive, "--directory", tree, ".")
        shutil.rmtree(tree)
        return str(archive)

    def _show(self, *command):
        subprocess.run(command, env=self.env, cwd=self.project, stdin=subprocess.DEVNULL, check=True)


@contextlib.contextmanager
def own_network():
    """This thread, and all that it starts, are in a new network namespace, from which nothing leads out."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as usual:
        assert libc.unshare(CLONE_NEWNET) == 0
        try:
            output_of("ip", "link", "set", "lo", "up")
            yield
        finally:
            assert libc.setns(usual.fileno(), CLONE_NEWNET) == 0
