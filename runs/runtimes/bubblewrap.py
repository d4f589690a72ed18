"""Bubblewrap, and the runtime that runs a job in it. No other module knows its flags."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from heldout.capture.log import Log
from runs.runtimes import processes
from runs.runtimes.egress import Proxy, proxy_variables
from runs.runtimes.environment import (
    CERTIFICATES,
    PRIVATE_VARIABLE,
    device_of,
    host_variables,
    inherited,
    job_environment,
)
from runs.runtimes.interpreter import place_python
from runs.runtimes.job import Layout, Mount
from runs.runtimes.process import ProcessJob

PROXY_PORT = 3128
PROXY_VARIABLES = proxy_variables(PROXY_PORT) | dict.fromkeys(("NO_PROXY", "no_proxy"), "localhost,127.0.0.1")
ISOLATION = ("--unshare-all", "--die-with-parent", "--cap-drop", "ALL")
PROC = ("--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys")
# Root without capabilities cannot make a user namespace of its own, and any other user can.
NOT_ROOT = ("--unshare-user", "--uid", "65534", "--gid", "65534")
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys/devices/system")
SETTINGS = ("alternatives", "group", "hosts", "ld.so.cache", "localtime", "nsswitch.conf", "os-release", "passwd")
TRUST = ("/etc/ssl/certs", "/etc/ssl/openssl.cnf", "/etc/pki/tls/certs", "/etc/pki/ca-trust", "/etc/ca-certificates")
GPU_DRIVER = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")

# The sandbox has only a loopback of its own. This opens the proxy's port there and hands the socket out to us.
_OPEN_PROXY_PORT = f"""
import os, socket, sys
with socket.socket(fileno=int(sys.argv[1])) as keeper, socket.create_server(("127.0.0.1", {PROXY_PORT})) as listener:
    socket.send_fds(keeper, [b"."], [listener.fileno()])
os.execvp(sys.argv[2], sys.argv[2:])
"""


def bwrap() -> str | None:
    """Without root, `make install` puts it beside this Python, which need not be on PATH."""
    return shutil.which("bwrap", path=host_variables()["PATH"])


def command(flags: Sequence[str], words: Sequence[str]) -> list[str]:
    return [bwrap() or "bwrap", *flags, "--", *words]


def options(
    workdir: str,
    *,
    root: Path | None = None,
    below: Sequence[Mount] = (),
    above: Iterable[Mount] = (),
    variables: Mapping[str, str] | None = None,
    private: Path | None = None,
    gpu_ids: Sequence[str] = (),
    network: bool = False,
    init: bool = False,
    anonymous: bool = False,
    nesting: Literal["outer", "inner"] | None = None,
) -> list[str]:
    """A sandbox with the host's programs, read-only, a /tmp of its own and no capability.

    `below` is mounted before the host's programs and `above` after them. With `init`, bubblewrap is the first process
    and collects the orphans. With `anonymous`, the command sees neither the host's name nor bubblewrap's variables.
    An `inner` sandbox can start inside an `outer` one, where the kernel allows it no /proc. With `root`, a
    folder, all else can be written too; `below` must then have every folder on the way to a mount.
    """
    flags = ["--bind", str(root), "/"] if root else []
    flags += [*ISOLATION, *(() if init else ["--as-pid-1"]), *(() if nesting == "inner" else PROC), "--dev", "/dev"]
    if nesting == "outer" and os.geteuid() == 0:
        flags += NOT_ROOT
    if anonymous:
        flags += ["--hostname", "sandbox", "--clearenv"]
    if all(mount.target != "/tmp" for mount in below):
        flags += ["--tmpfs", "/tmp"]
    flags += [*_binds(below), *_read_only_system(private, nesting == "inner")]
    if network:
        flags += ["--share-net", "--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
    if gpu_ids:
        flags += ["--ro-bind", "/sys", "/sys"]
        for path in (*GPU_DRIVER, *map(device_of, gpu_ids)):
            flags += ["--dev-bind-try", path, path]
    flags += _binds(above)
    for name, value in (variables or {}).items():
        flags += ["--setenv", name, value]
    return [*flags, "--chdir", workdir, *(() if root else ["--remount-ro", "/"])]


def is_available() -> bool:
    """Being installed is not enough: many hosts and containers forbid the namespaces."""
    try:
        trial = command(options("/"), ["/bin/sh", "-c", ":"])
        return subprocess.run(trial, capture_output=True, timeout=30).returncode == 0
    except (OSError, subprocess.SubprocessError):
        return False


class ProxyPort:
    """Serves the proxy inside one sandbox, at `PROXY_VARIABLES`, until it is closed. Pass `fileno()` to bubblewrap."""

    def __init__(self, proxy: Proxy) -> None:
        ours, self._theirs = socket.socketpair()
        self._listeners: list[socket.socket] = []
        threading.Thread(target=self._serve, args=[ours, proxy], daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def fileno(self) -> int:
        return self._theirs.fileno()

    def before(self, words: Sequence[str]) -> list[str]:
        """What to run in the sandbox in place of this command."""
        return [sys.executable, "-I", "-S", "-c", _OPEN_PROXY_PORT, str(self.fileno()), *words]

    def close(self) -> None:
        self._theirs.close()
        for listener in self._listeners:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)

    def _serve(self, channel: socket.socket, proxy: Proxy) -> None:
        with channel:
            self._listeners += [socket.socket(fileno=each) for each in socket.recv_fds(channel, 1, 1)[1]]
        for listener in self._listeners:
            with listener:
                proxy.serve(listener)


class BubblewrapJob(ProcessJob):
    def prepare(self, log: Log) -> dict[str, Any]:
        place_python(self.folder)
        return {}

    def start(self, stdout: int, stderr: int) -> None:
        port = ProxyPort(Proxy(self.assignment.open_hosts, self.assignment.closed_hosts))
        inside = port.before(self.namespace_command())
        # The job's variables go by file: on the command line anyone could read its secrets, and in bubblewrap's own
        # environment a variable such as LD_PRELOAD would act outside the sandbox.
        with tempfile.TemporaryFile(dir=self.folder.root) as file:
            file.write(b"".join(os.fsencode(option) + b"\0" for option in self._options()))
            file.seek(0)
            confined = command(["--args", str(file.fileno())], inside)
            marker = {processes.RUN_VARIABLE: str(self.assignment.run_id)}
            self.spawn(confined, marker, stdout, stderr, [file.fileno(), port.fileno()])

    def _options(self) -> list[str]:
        layout = Layout(self.assignment, self.folder)
        base = host_variables(layout.seen_as(self.folder.programs)) | PROXY_VARIABLES
        environment = job_environment(self.assignment, self.folder, self.secrets, base, layout.seen_as)
        # CUDA counts only the GPUs whose devices the sandbox has.
        indexes = ",".join(map(str, range(len(self.assignment.gpu_ids))))
        return options(
            layout.seen_as(self.folder.work),
            below=layout.mounts(),
            variables=environment | {"CUDA_VISIBLE_DEVICES": indexes},
            private=self.assignment.private,
            gpu_ids=self.assignment.gpu_ids,
        )


def system_paths() -> list[str]:
    settings = [f"/etc/{name}" for name in SETTINGS]
    certificates = [path for path in inherited(*CERTIFICATES).values() if Path(path).is_absolute()]
    paths = sorted({*SYSTEM, *settings, *TRUST, *certificates, sys.base_prefix, sys.prefix})
    return [path for path in paths if not any(Path(other) in Path(path).parents for other in paths)]


def _binds(mounts: Iterable[Mount]) -> list[str]:
    return [word for path, at, writable in mounts for word in ("--bind" if writable else "--ro-bind", str(path), at)]


def _read_only_system(private: Path | None, is_inner: bool) -> list[str]:
    """Without the console's data, which may lie under /usr or in this Python. A job's variables say where it is.

    So do a worker's own, for what it hosts outside any job.
    """
    paths, data = system_paths(), private or os.environ.get(PRIVATE_VARIABLE) or os.environ.get("HELDOUT_DATA_DIR")
    is_shown = data and Path(data).is_dir() and any(map(Path(data).is_relative_to, paths))
    if is_inner:
        # The outer sandbox has chosen these already. A file that the host has replaced since, as any `apt install`
        # does to ld.so.cache, can no longer be mounted by itself.
        paths = ["/etc", *(path for path in paths if not path.startswith("/etc/"))]
    hiding = ["--tmpfs", str(data)] if is_shown else []
    return [*(word for path in paths for word in ("--ro-bind-try", path, path)), *hiding]
