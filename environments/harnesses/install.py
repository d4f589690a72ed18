"""Installs a harness's package, beside a Node or Python of its own. None of the harness's code runs here."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from environments.harnesses.definition import Harness, HarnessError, Package, read_definition, shipped_harnesses
from environments.harnesses.store import (
    RECEIPT,
    Installed,
    Receipt,
    definitions_folder,
    installation_of,
    installed,
    program_folder,
)
from runs.runtimes.environment import harness_folder
from runs.runtimes.folder import write_whole

QUOTED_CHARACTERS = 3000


def add_definition(path: Path) -> Harness:
    harness = read_definition(path)
    if harness.name in shipped_harnesses():
        raise HarnessError(f"{harness.name} is a shipped harness. Give the file another name.")
    definitions_folder().mkdir(parents=True, exist_ok=True)
    write_whole(definitions_folder() / f"{harness.name}.toml", path.read_text("utf-8-sig"))
    return harness


def install(harness: Harness) -> Installed:
    """Does nothing if it is installed already."""
    folder, package = program_folder(harness.package), harness.package
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not installation_of(harness):
            shutil.rmtree(folder, ignore_errors=True)
            receipt = _with_npm(package, folder) if package.manager == "npm" else _with_pip(package, folder)
            write_whole(folder / RECEIPT, receipt.model_dump_json())
    return installed(harness.name)


def _with_npm(package: Package, folder: Path) -> Receipt:
    version = _runtime("nodejs", package.runtime, folder)
    options = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--save-exact"]
    _run(folder, folder / "bin/npm", "install", "--prefix", folder, *options, f"{package.name}@{package.version}")
    locked = json.loads((folder / "package-lock.json").read_bytes())["packages"]
    packages = {path.removeprefix("node_modules/"): entry.get("version", "") for path, entry in locked.items() if path}
    return Receipt(runtime=f"Node {version}", packages=packages)


def _with_pip(package: Package, folder: Path) -> Receipt:
    version = _runtime("python", package.runtime, folder)
    pip, python = [sys.executable, "-m", "uv", "--system-certs", "pip"], ["--python", folder / "bin/python"]
    # A sandbox cannot write bytecode, and compiling at every start takes most of a minute.
    _run(folder, *pip, "install", *python, "--compile-bytecode", f"{package.name}=={package.version}")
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
