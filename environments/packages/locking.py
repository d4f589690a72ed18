"""Makes a package of requirements. Resolving and building run their authors' code, so both happen in a sandbox."""

import hashlib
import io
import json
import os
import re
import shutil
import tarfile
import tempfile
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomlkit
from packaging.utils import parse_wheel_filename

from environments.adapters.base import Adapter
from environments.adapters.registry import built_in_adapters
from environments.episodes import EnvironmentFailure
from environments.packages.archive import FILES, LOCK, PYTHON_FILE, WHEELS
from environments.packages.request import on_the_hub
from environments.packages.store import NO_SANDBOX, OWN_PYTHON, StepFailed, Store
from runs.runtimes import bubblewrap

# Tried in turn, after this Python.
PYTHONS = ("3.12", "3.13", "3.14", "3.11")
# What the host process imports. It runs with any version that the libraries want.
HOST_REQUIREMENTS = ("psutil", "pydantic>=1.10")

Entry = dict[str, Any]


@dataclass(frozen=True)
class Locked:
    sha256: str
    python: str
    # The version of each, by name.
    distributions: dict[str, str]
    # The distributions that came from a folder.
    own: list[str]


def adapters_for(distributions: Sequence[str] | dict[str, str]) -> list[Adapter]:
    return [adapter for adapter in built_in_adapters() if adapter.package in distributions]


def lock(
    requirements: Sequence[str],
    archive: Path,
    store: Store,
    *,
    folder: Path | None = None,
    python: str | None = None,
    indexes: Sequence[str] = (),
) -> Locked:
    """Writes the package's file. `folder` is installed if it is a Python project, and otherwise kept as it is."""
    if not bubblewrap.is_available():
        raise EnvironmentFailure(NO_SANDBOX)
    with tempfile.TemporaryDirectory(dir=archive.parent, ignore_cleanup_errors=True) as name:
        work = _Work(Path(name).resolve(), store, [])
        hub = {text: found for text in requirements if (found := on_the_hub(text))}
        wanted = [work.only_from(*hub[text], python) if text in hub else text for text in requirements]
        wanted += HOST_REQUIREMENTS
        urls = [*indexes, *(index for _, index in hub.values())]
        work = replace(work, options=[word for url in urls for word in ("--index", url)])
        files: dict[str, Path] = {}
        if folder and is_project(folder):
            wanted.append(shutil.copytree(folder, work.folder / "project", symlinks=True).as_uri())
        elif folder:
            files = _files_in(folder.resolve())
            wanted += _listed_requirements(files.get(f"{FILES}/requirements.txt"))
        version, entries = work.resolve(wanted, python)
        # Which adapters it is for is known only now, since a library may be a dependency of what was asked for.
        adapters = adapters_for([entry["name"] for entry in entries])
        more = [requirement for adapter in adapters for requirement in adapter.requirements]
        needed = python or next((adapter.python for adapter in adapters if adapter.python), version)
        if more or needed != version:
            version, entries = work.resolve([*wanted, *more], needed)
        own = [entry["name"] for entry in entries if "directory" in entry]
        wheels: dict[str, bytes] = {}
        entries = [entry if _is_pinned(entry) else work.build(entry, version, wheels) for entry in entries]
    text = tomlkit.dumps({"lock-version": "1.0", "created-by": "heldout", "packages": entries})
    _write(archive, {LOCK: text.encode(), PYTHON_FILE: version.encode(), **wheels, **files})
    return _locked(archive, version, entries, own)


def repack(folder: Path, archive: Path) -> Locked:
    """From a package's own file, unpacked. It has the same hash again."""
    files = {name.removeprefix(f"{FILES}/"): path for name, path in _files_in(folder.resolve()).items()}
    _write(archive, {**files})
    try:
        return _locked(archive, files[PYTHON_FILE].read_text(), tomllib.loads(files[LOCK].read_text())["packages"], [])
    except (ValueError, KeyError, TypeError):
        raise EnvironmentFailure(f"The package's {LOCK} is damaged.") from None


def _locked(archive: Path, python: str, entries: list[Entry], own: list[str]) -> Locked:
    with archive.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return Locked(sha256, python, {str(entry["name"]): str(entry["version"]) for entry in entries}, own)


def _is_pinned(entry: Entry) -> bool:
    """Not every index gives hashes."""
    return bool(entry.get("wheels")) and all(wheel.get("hashes") for wheel in entry["wheels"])


@dataclass(frozen=True)
class _Work:
    folder: Path
    store: Store
    # Further ones for resolving.
    options: list[str]

    def resolve(self, requirements: list[str], python: str | None) -> tuple[str, list[Entry]]:
        """With the first Python for which there is a solution."""
        versions, failures = [python] if python else list(dict.fromkeys([OWN_PYTHON, *PYTHONS])), []
        for version in versions:
            try:
                return version, self._resolve(requirements, version)
            except StepFailed as failure:
                failures.append(failure)
                if "python" not in str(failure).partition("\n")[2].lower():
                    break
        raise failures[-1] if len(failures) < len(versions) else failures[0]

    def only_from(self, requirement: str, index: str, python: str | None) -> str:
        """By its address. By its name, a stranger's package on the usual index could stand in for it."""
        _, [entry] = replace(self, options=["--no-deps", "--default-index", index]).resolve([requirement], python)
        return f"{entry['name']} @ {self._source(entry)}"

    def build(self, entry: Entry, version: str, wheels: dict[str, bytes]) -> Entry:
        """Adds its wheel to `wheels`, so that no worker builds it again, or needs its repository."""
        name, out = entry["name"], Path(tempfile.mkdtemp(dir=self.folder))
        print(f"Building {name}.", flush=True)
        pip = ["uv", "tool", "run", "--no-config", "--python", self._python(version), "pip", "wheel", "--no-deps"]
        self._run([*pip, "--wheel-dir", out, self._source(entry)], f"{name} could not be built", version)
        # A link would have this process read a file that the sandbox cannot.
        built = [path for path in out.glob("*.whl") if path.resolve() == path and path.is_file()]
        if len(built) != 1:
            raise EnvironmentFailure(f"Building {name} gave no wheel.")
        path = f"{WHEELS}/{built[0].name}"
        wheels[path] = built[0].read_bytes()
        archive = {"path": path, "hashes": {"sha256": hashlib.sha256(wheels[path]).hexdigest()}}
        return {"name": name, "version": str(parse_wheel_filename(built[0].name)[1]), "archive": archive}

    def _resolve(self, requirements: list[str], version: str) -> list[Entry]:
        print(f"Resolving for Python {version}.", flush=True)
        with tempfile.NamedTemporaryFile("w", dir=self.folder, suffix=".in") as listed:
            listed.write("\n".join(requirements))
            listed.flush()
            options = ["--no-config", "--no-sources", "--format", LOCK, "--python", self._python(version)]
            command = ["uv", "pip", "compile", *options, *self.options, listed.name]
            printed = self._run(command, f"The requirements could not be resolved for Python {version}", version)
        return list(tomllib.loads(printed)["packages"])

    def _source(self, entry: Entry) -> str:
        """As pip takes it."""
        if directory := entry.get("directory"):
            return str(self.folder / directory["path"])
        if vcs := entry.get("vcs"):
            url, parts = f"{vcs['type']}+{vcs['url']}@{vcs['commit-id']}", {"subdirectory": vcs.get("subdirectory")}
        else:
            file = entry["wheels"][0] if entry.get("wheels") else entry.get("sdist") or entry["archive"]
            url = file.get("url") or (self.folder / file["path"]).as_uri()
            parts = {"sha256": file.get("hashes", {}).get("sha256"), "subdirectory": file.get("subdirectory")}
        return f"{url}#{'&'.join(f'{key}={value}' for key, value in parts.items() if value)}".rstrip("#")

    def _python(self, version: str) -> Path:
        return self.store.python(version) / f"bin/python{version}"

    def _run(self, command: Sequence[Any], failure: str, version: str) -> str:
        return self.store.run(command, failure, folder=self.folder, readable=[self.store.python(version)])


def is_project(folder: Path) -> bool:
    """A `pyproject.toml` may hold nothing but the settings of tools."""
    pyproject = folder / "pyproject.toml"
    tables = re.compile(rb"^\s*\[(project|build-system)\]", re.MULTILINE)
    return (folder / "setup.py").is_file() or (pyproject.is_file() and bool(tables.search(pyproject.read_bytes())))


def _files_in(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name not in (".git", ".venv", "__pycache__")]
        # A link must not bring in a file of the worker's.
        paths = (Path(parent, name) for name in names)
        inside = (path for path in paths if path.is_file() and path.resolve().is_relative_to(folder))
        files |= {f"{FILES}/{path.relative_to(folder)}": path for path in inside}
    return files


def _listed_requirements(file: Path | None) -> list[str]:
    """Without its options, such as `-e ../..`, which speak of the author's own checkout."""
    content = file.read_bytes() if file else b""
    lines = content.decode(json.detect_encoding(content), "replace").replace("\\\n", " ").splitlines()
    return [line for line in map(str.strip, lines) if line[:1].isalnum()]


def _write(archive: Path, files: dict[str, bytes | Path]) -> None:
    """With no time or owner, so that the same contents have the same hash."""
    with tarfile.open(archive, "w") as tar:
        for name, content in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content) if isinstance(content, bytes) else content.stat().st_size
            member.mode = 0o755 if isinstance(content, Path) and os.access(content, os.X_OK) else 0o644
            with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
                tar.addfile(member, file)
