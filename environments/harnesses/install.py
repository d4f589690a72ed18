"""The harnesses on this host: their definitions, their installation, and the results of their checks."""

import fcntl
import json
import logging
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from environments.harnesses.definition import (
    Harness,
    HarnessError,
    Package,
    SandboxKind,
    read_definition,
    shipped_harnesses,
)
from runs.protocol.text import digest_of
from runs.runtimes.environment import HARBOR_VERSION, harbor_folder, harness_folder
from runs.runtimes.folder import write_whole

# Written last, so that an install which broke off does not count.
RECEIPT = "receipt.json"
# Harbor sets them no upper bound, and cannot import Daytona 2.
CLOUD_LIBRARIES = ("e2b==2.68.0", "daytona==0.245.0", "modal==1.7.1", "dockerfile-parse==2.0.1")
logger = logging.getLogger(__name__)

QUOTED_CHARACTERS = 3000


class Receipt(BaseModel):
    # As in "Node 24.9.0".
    runtime: str
    # The version of each package that was installed, by its name.
    packages: dict[str, str]


class Check(BaseModel):
    """Whether a harness solved a task, through the proxy and against a scripted policy."""

    passed: bool
    detail: str
    checked_at: datetime
    # Estimated from the length of its first request.
    prompt_tokens: int | None = None
    # Of the installation that was checked.
    digest: str


@dataclass(frozen=True)
class Installed:
    harness: Harness
    folder: Path
    receipt: Receipt

    @property
    def digest(self) -> str:
        return digest_of([self.harness.digest, self.receipt.model_dump()])

    def check_in(self, sandbox: SandboxKind) -> Check | None:
        """None if there has been none since the definition or the program last changed."""
        with suppress(OSError, ValueError):
            check = Check.model_validate_json(self._check_path(sandbox).read_bytes())
            return check if check.digest == self.digest else None
        return None

    def record(self, sandbox: SandboxKind, check: Check) -> None:
        self._check_path(sandbox).parent.mkdir(exist_ok=True)
        write_whole(self._check_path(sandbox), check.model_dump_json())

    def _check_path(self, sandbox: SandboxKind) -> Path:
        return harness_folder() / "checks" / f"{self.harness.name}.{sandbox}.json"


def definitions_folder() -> Path:
    return harness_folder() / "definitions"


def program_folder(package: Package) -> Path:
    """Harnesses that differ only in their options share one."""
    return (harness_folder() / "programs").resolve() / package.folder_name


def known_harnesses() -> dict[str, Harness]:
    known = dict(shipped_harnesses())
    for path in sorted(definitions_folder().glob("*.toml")):
        try:
            known.setdefault(path.stem, read_definition(path))
        except HarnessError as error:
            logger.warning("%s", error)
    return known


def harness_named(name: str) -> Harness:
    known = known_harnesses()
    if name not in known:
        raise HarnessError(f"There is no harness {name!r}. The harnesses are {', '.join(known)}.")
    return known[name]


def installation_of(harness: Harness) -> Installed | None:
    receipt = _receipt(folder := program_folder(harness.package))
    return Installed(harness, folder, receipt) if receipt else None


def _receipt(folder: Path) -> Receipt | None:
    try:
        return Receipt.model_validate_json((folder / RECEIPT).read_bytes())
    except (OSError, ValueError):
        return None


def installed(name: str) -> Installed:
    if found := installation_of(harness_named(name)):
        return found
    raise HarnessError(f"The harness {name} is not installed here. Run `heldout harness install {name}`.")


def add_definition(path: Path) -> Harness:
    harness = read_definition(path)
    if harness.name in shipped_harnesses():
        raise HarnessError(f"{harness.name} is a shipped harness. Give the file another name.")
    definitions_folder().mkdir(parents=True, exist_ok=True)
    write_whole(definitions_folder() / f"{harness.name}.toml", path.read_text("utf-8-sig"))
    return harness


def install(harness: Harness) -> Installed:
    """Installs the package beside a Node or Python of its own, unless it is there. None of its code is run."""
    _install(harness.package, program_folder(harness.package))
    return installed(harness.name)


def install_harbor() -> None:
    """Harbor's library, which runs tasks in Docker and in the cloud. It needs a newer Python than Heldout does."""
    package = Package(manager="pip", name="harbor", version=HARBOR_VERSION, runtime="3.12")
    # The modules of ours that run there need psutil.
    _install(package, harbor_folder(), *CLOUD_LIBRARIES, "psutil")


def harbor_receipt() -> Receipt | None:
    return _receipt(harbor_folder())


def _install(package: Package, folder: Path, *others: str) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _receipt(folder):
            shutil.rmtree(folder, ignore_errors=True)
            receipt = _with_npm(package, folder) if package.manager == "npm" else _with_pip(package, folder, *others)
            write_whole(folder / RECEIPT, receipt.model_dump_json())


def _with_npm(package: Package, folder: Path) -> Receipt:
    version = _runtime("nodejs", package.runtime, folder)
    options = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--save-exact"]
    _run(folder, folder / "bin/npm", "install", "--prefix", folder, *options, f"{package.name}@{package.version}")
    locked = json.loads((folder / "package-lock.json").read_bytes())["packages"]
    packages = {path.removeprefix("node_modules/"): entry.get("version", "") for path, entry in locked.items() if path}
    return Receipt(runtime=f"Node {version}", packages=packages)


def _with_pip(package: Package, folder: Path, *others: str) -> Receipt:
    version = _runtime("python", package.runtime, folder)
    pip, python = [sys.executable, "-m", "uv", "--system-certs", "pip"], ["--python", folder / "bin/python"]
    # A sandbox cannot write bytecode, and compiling at every start takes most of a minute.
    _run(folder, *pip, "install", *python, "--compile-bytecode", f"{package.name}=={package.version}", *others)
    listed = json.loads(_run(folder, *pip, "list", *python, "--format=json"))
    return Receipt(runtime=f"Python {version}", packages={entry["name"]: entry["version"] for entry in listed})


def _runtime(name: str, version: str, folder: Path) -> str:
    """Makes `folder` an environment that holds it, and returns its exact version."""
    if not (micromamba := shutil.which("micromamba")):
        raise HarnessError("A harness's own Node or Python comes from conda-forge. Put micromamba on PATH.")
    places = ["--root-prefix", harness_folder() / "downloads", "--prefix", folder]
    channel = ["--override-channels", "--channel", "conda-forge"]
    _run(folder, micromamba, "create", "--yes", "--quiet", *places, *channel, f"{name}={version}")
    [record] = (folder / "conda-meta").glob(f"{name}-[0-9]*.json")
    return str(json.loads(record.read_bytes())["version"])


def _run(folder: Path, *command: object) -> str:
    words = [str(word) for word in command]
    environment = os.environ | {"PATH": f"{folder}/bin{os.pathsep}{os.environ.get('PATH', os.defpath)}"}
    # In Docker the harness runs as another user, who must be able to read it.
    done = subprocess.run(
        words, cwd=folder.parent, env=environment, capture_output=True, text=True, errors="replace", umask=0o022
    )
    if done.returncode:
        raise HarnessError(f"The install failed:\n{(done.stdout + done.stderr).strip()[-QUOTED_CHARACTERS:]}")
    return done.stdout
