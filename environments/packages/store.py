"""The Python environments that one team has on this host, and the sandbox in which all of their code runs."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from uv import find_uv_bin

import heldout
from environments.episodes import EnvironmentFailure
from environments.packages.archive import FILES, LOCK, PYTHON_FILE, PYTHON_VERSION
from runs.runtimes import bubblewrap
from runs.runtimes.archives import unpack
from runs.runtimes.egress import Proxy, operators_proxy
from runs.runtimes.environment import CERTIFICATES, DEFAULTS, DOWNLOADS, INDEX, inherited
from runs.runtimes.folder import JobError
from runs.runtimes.job import Mount
from runs.runtimes.processes import RUN_VARIABLE

OWN_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
ROOT = Path(__file__).parents[2]
# Mounted apart from where they are installed, which may be among all of Heldout's libraries.
SOURCES = [
    Mount(folder, f"/heldout/{folder.name}")
    for folder in (ROOT / "environments", ROOT / "runs", Path(heldout.__file__).parent)
]
# Written last, so that a build which broke off does not count. Its time is that of the last use.
READY = "ready"
# In a cache.
STORE_FOLDER = "heldout-packages"
UNUSED_DAYS = 30
MAX_UNPACKED_MB = 20_000
QUOTED_CHARACTERS = 1500
NO_SANDBOX = "A package runs only in a sandbox. Install bubblewrap, and allow it to create user namespaces."


class StepFailed(EnvironmentFailure):
    """A program failed. The message ends with what it printed."""


def _default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / STORE_FOLDER


@dataclass(frozen=True)
class Store:
    """The defaults are a job's, whose cache is its team's."""

    folder: Path = field(default_factory=_default_folder)
    proxy: Proxy = field(default_factory=operators_proxy)

    def python(self, version: str) -> Path:
        """The folder of a Python of that version: this one's, or one from conda-forge."""
        if version == OWN_PYTHON:
            return Path(sys.base_prefix)
        with self._building(f"python-{version}") as (folder, is_ready):
            if is_ready:
                return folder
            if not (micromamba := shutil.which("micromamba")):
                raise EnvironmentFailure(
                    f"Python {version} comes from conda-forge. Put micromamba on the worker's PATH."
                )
            places = ["--root-prefix", str(self.folder / "downloads"), "--prefix", str(folder)]
            channel = ["--override-channels", "--channel", "conda-forge"]
            command = [micromamba, "create", "--yes", "--quiet", *places, *channel, f"python={version}"]
            _run(command, f"Python {version} could not be installed")
        return folder

    def unpacked(self, archive: Path, sha256: str) -> "Installed":
        """Builds the environment, unless it is here. uv refuses a download that differs from the lock's hash."""
        if not bubblewrap.is_available():
            raise EnvironmentFailure(NO_SANDBOX)
        with self._building(sha256) as (folder, is_ready):
            version = (folder / PYTHON_FILE).read_text() if is_ready else _unpack(archive, sha256, folder)
            python = self.python(version)
            if not is_ready:
                self._forget_unused()
                self._sync(folder, python / f"bin/python{version}")
        return Installed(folder, python, self.proxy)

    def remove(self, sha256: str) -> None:
        """Only for one that no host can be using."""
        (self.folder / sha256 / READY).unlink(missing_ok=True)
        shutil.rmtree(self.folder / sha256, ignore_errors=True)

    def run(self, command: Sequence[str | Path], failure: str, *, folder: Path, readable: Iterable[Path] = ()) -> str:
        """In a sandbox that can write to `folder` alone, and download through the proxy. Returns what it printed."""
        uv = Path(find_uv_bin())
        mounts = [*(Mount(path, str(path)) for path in (uv, *readable)), Mount(folder, str(folder), writable=True)]
        # On the same mount as what is installed, so that uv links files and does not copy them.
        scratch = folder / ".scratch"
        scratch.mkdir(exist_ok=True)
        variables = _variables(uv.parent) | _indexes() | {"HOME": str(scratch), "TMPDIR": str(scratch)}
        variables |= {"UV_PYTHON_DOWNLOADS": "never", "UV_SYSTEM_CERTS": "1", "UV_NO_PROGRESS": "1"}
        # The same source then gives the same wheel, and so the same package.
        variables["SOURCE_DATE_EPOCH"] = "1580601600"
        flags = bubblewrap.options(str(folder), above=mounts, variables=variables, init=True)
        with bubblewrap.ProxyPort(self.proxy) as port:
            confined = bubblewrap.command(flags, port.before(list(map(str, command))))
            return _run(confined, failure, env=inherited(RUN_VARIABLE), pass_fds=[port.fileno()])

    def _sync(self, folder: Path, python: Path) -> None:
        venv, failure = folder / "venv", "The package's Python environment could not be built"
        # The rest of the folder is out of the sandbox's reach, so that what is read from it here can be trusted.
        readable = [python.parents[1], folder]
        venv.mkdir()
        self.run(["uv", "venv", "--allow-existing", "--python", python, venv], failure, folder=venv, readable=readable)
        # A host cannot write bytecode, and would compile its libraries at every start.
        options = ["--no-config", "--no-build", "--compile-bytecode", "--python", str(venv)]
        self.run(["uv", "pip", "sync", *options, folder / LOCK], failure, folder=venv, readable=readable)
        shutil.rmtree(venv / ".scratch", ignore_errors=True)
        (folder / "cache").mkdir()
        (folder / FILES).mkdir(exist_ok=True)

    @contextmanager
    def _building(self, name: str) -> Iterator[tuple[Path, bool]]:
        """One process at a time gets the folder, and whether it is ready. If it is not, it does not exist."""
        folder = self.folder / name
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (is_ready := (folder / READY).exists()):
                shutil.rmtree(folder, ignore_errors=True)
            yield folder, is_ready
            (folder / READY).touch()

    def _forget_unused(self) -> None:
        for ready in self.folder.glob(f"*/{READY}"):
            with (self.folder / f"{ready.parent.name}.lock").open("w") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if time.time() - ready.stat().st_mtime > UNUSED_DAYS * 86400:
                        ready.unlink()
                        shutil.rmtree(ready.parent, ignore_errors=True)
                except (BlockingIOError, FileNotFoundError):
                    continue


@dataclass(frozen=True)
class Installed:
    folder: Path
    base_python: Path
    proxy: Proxy

    @property
    def python(self) -> Path:
        return self.folder / "venv/bin/python"

    def run(self, arguments: Sequence[str], failure: str) -> str:
        """Its Python, which can download through the proxy. Returns what it printed."""
        with bubblewrap.ProxyPort(self.proxy) as port:
            command = self.confined(port.before([str(self.python), "-P", *arguments]))
            return _run(command, failure, env=inherited(RUN_VARIABLE), pass_fds=[port.fileno()])

    def confined(
        self,
        command: Sequence[str],
        *,
        readable: Iterable[str | Path] = (),
        writable: Iterable[Path] = (),
        variables: Mapping[str, str] | None = None,
        nests: bool = False,
    ) -> list[str]:
        """The command in a sandbox with no network, which can write to its own /tmp and to the package's cache."""
        venv, cache, files = self.folder / "venv", self.folder / "cache", self.folder / FILES
        shown = [Mount(path, str(path)) for path in (self.base_python, venv, *map(Path, readable)) if path.exists()]
        mounts = [
            *SOURCES,
            *shown,
            Mount(files, "/package"),
            *(Mount(path, str(path), writable=True) for path in (cache, *writable)),
        ]
        places = {"HOME": "/tmp", "TMPDIR": "/tmp", "XDG_CACHE_HOME": str(cache), "HF_HOME": f"{cache}/huggingface"}
        chosen = _variables(venv / "bin") | inherited(*DOWNLOADS) | places | dict(variables or {})
        chosen |= {"PYTHONHASHSEED": "0", "PYTHONPATH": "/heldout:/package", "HELDOUT_PACKAGE": "/package"}
        flags = bubblewrap.options(
            "/tmp", above=mounts, variables=chosen, init=True, nesting="outer" if nests else None
        )
        return bubblewrap.command(flags, command)


def _variables(programs: Path) -> dict[str, str]:
    places = {"PATH": os.pathsep.join((str(programs), "/usr/local/bin", os.defpath)), "LANG": "C.UTF-8", "TZ": "UTC"}
    # Idle threads of numerical libraries would take the trainer's cores.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    return DEFAULTS | inherited(*CERTIFICATES) | places | threads | bubblewrap.PROXY_VARIABLES


def _indexes() -> dict[str, str]:
    """Without a user name or password, since a package's own code runs wherever uv and pip do."""
    return {name: re.sub(r"(?<=//)[^/]*@", "", url) for name, url in inherited(*INDEX).items()}


def _unpack(archive: Path, sha256: str, folder: Path) -> str:
    """Returns the version of Python that it needs."""
    try:
        with archive.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                raise EnvironmentFailure(f"The file of the package {sha256[:12]} does not match its hash.")
        unpack(archive, folder, MAX_UNPACKED_MB, "package", re.compile(rf"{LOCK}|{PYTHON_FILE}|(wheels|files)/.+"))
        version = (folder / PYTHON_FILE).read_text(errors="replace")
    except FileNotFoundError:
        raise EnvironmentFailure(f"The package {sha256[:12]} is not among the inputs. Install it again.") from None
    except JobError as error:
        raise EnvironmentFailure(str(error)) from None
    if not re.fullmatch(PYTHON_VERSION, version):
        raise EnvironmentFailure(f"The package {sha256[:12]} names no version of Python from 3.11 on.")
    return version


def _run(command: Sequence[str], failure: str, env: dict[str, str] | None = None, pass_fds: Sequence[int] = ()) -> str:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=env, pass_fds=pass_fds
    )
    if done.returncode:
        raise StepFailed(f"{failure}:\n{(done.stdout + done.stderr).strip()[-QUOTED_CHARACTERS:]}")
    return done.stdout
