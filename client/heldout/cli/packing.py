"""Packs a folder as a zip. Git itself lists the files, so every ignore rule means what it means to git."""

from __future__ import annotations

import argparse
import os
import shutil
import stat
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from heldout.cli.base import (
    say,
)
from heldout.errors import HeldoutError
from heldout.files import holds_credentials, matches
from heldout.transport import data_dir

MAX_MIB = 2048
MAX_FILES = 200_000
ADVICE = "add it to .gitignore, and pass data with --input"
NAMED = 10


def add_include(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--include", metavar="PATTERN", action="append", help="upload it, though it looks like a key")


def pack(folder: Path, archive: Path, include: Sequence[str] = ()) -> int:
    """The same files always give the same bytes, so the hash identifies the code. Returns how many there are."""
    paths = _without_credentials(folder.resolve(), _code_files(folder.resolve()), include)
    with zipfile.ZipFile(archive, "w") as zipped:
        for path in paths:
            _add(zipped, folder.resolve(), path)
    return len(paths)


def _code_files(folder: Path) -> list[Path]:
    listed = sorted(set(_list_files(folder)))
    # A virtual environment does not work on another machine, and a data folder holds a console's keys.
    unwanted = {path.parent for path in listed if path.name == "pyvenv.cfg"} - {folder} | {data_dir().resolve()}
    unwanted |= {parent for parent in {path.parent for path in listed} if _is_data_folder(parent)}
    inside = sorted(each for each in unwanted if each.is_relative_to(folder))
    left_out = [each for each in inside if any(path.is_relative_to(each) for path in listed)]
    say(*(f"{each} is not code, so it is left out." for each in left_out))
    paths = [path for path in listed if not any(path.is_relative_to(each) for each in left_out)]
    sizes = {path: path.lstat().st_size for path in paths}
    if len(paths) > MAX_FILES:
        raise HeldoutError(f"The folder holds {len(paths):,} files, and code is limited to {MAX_FILES:,}.")
    if sum(sizes.values()) > MAX_MIB * 2**20:
        largest = max(sizes, key=sizes.__getitem__).relative_to(folder)
        raise HeldoutError(f"Code is limited to {MAX_MIB:,} MiB, and the largest file is {largest}: {ADVICE}.")
    return paths


def _without_credentials(folder: Path, paths: list[Path], include: Sequence[str]) -> list[Path]:
    """Every member of the team can run the uploaded code, and so read it."""
    names = {path: path.relative_to(folder).as_posix() for path in paths}
    asked = [Path(pattern).as_posix() for pattern in include]
    private = {
        path: name
        for path, name in names.items()
        if holds_credentials(path, name) and not any(matches(pattern, name) for pattern in asked)
    }
    if private:
        more = f" and {len(private) - NAMED:,} more" if len(private) > NAMED else ""
        say(
            f"Left out, as likely to hold credentials: {', '.join(list(private.values())[:NAMED])}{more}.",
            "Give a job its keys with --secret. To upload such a file all the same, name it with --include.",
        )
    return [path for path in paths if path not in private]


def _is_data_folder(folder: Path) -> bool:
    """As `heldout up --data-dir` makes it. This process may know the console only by its address."""
    return (folder / "addresses.json").exists() and (folder / "connection.json").exists()


def _list_files(folder: Path) -> Iterator[Path]:
    for path in _by_git(folder) if shutil.which("git") else _without_git(folder):
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir() and path != folder and (path / ".git").exists():
            yield from _list_files(path)


def _by_git(folder: Path) -> list[Path]:
    in_repository = any((each / ".git").exists() for each in (folder, *folder.parents))
    # Run from a folder that its repository ignores, the user still means that folder's files.
    if in_repository and (names := _git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")):
        return names
    with tempfile.TemporaryDirectory() as empty:
        _git(folder, "init", "--quiet", "--bare", empty)
        return _git(folder, f"--git-dir={empty}", "--work-tree=.", "ls-files", "-z", "--others", "--exclude-standard")


def _git(folder: Path, *arguments: str) -> list[Path]:
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise HeldoutError(f"Git cannot list {folder}: {' '.join(done.stderr.decode(errors='replace').split())}")
    return [folder / os.fsdecode(name) for name in done.stdout.split(b"\0") if name]


def _without_git(folder: Path) -> list[Path]:
    paths = list(folder.rglob("*"))
    if any(path.name in (".git", ".gitignore") for path in paths) or any(
        (up / ".git").exists() for up in folder.parents
    ):
        raise HeldoutError("Honouring .gitignore needs git: install it, or pass an archive with --code.")
    return paths


def _add(zipped: zipfile.ZipFile, folder: Path, path: Path) -> None:
    name = path.relative_to(folder).as_posix()
    if name != name.encode(errors="replace").decode():
        raise HeldoutError(f"The name of {name} is not UTF-8: rename the file, or add it to .gitignore.")
    entry = zipfile.ZipInfo(name)
    entry.compress_type = zipfile.ZIP_DEFLATED
    if path.is_symlink():
        entry.external_attr = (stat.S_IFLNK | 0o777) << 16
        zipped.writestr(entry, _inner_target(folder, path))
        return
    status = path.stat()
    entry.external_attr = (stat.S_IFREG | (0o755 if status.st_mode & stat.S_IXUSR else 0o644)) << 16
    entry.file_size = status.st_size
    with path.open("rb") as source, zipped.open(entry, "w") as target:
        shutil.copyfileobj(source, target)


def _inner_target(folder: Path, link: Path) -> bytes:
    target = Path(os.path.realpath(link))
    if not target.is_relative_to(folder):
        raise HeldoutError(f"{link.relative_to(folder)} is a link to {target}, outside the folder: {ADVICE}.")
    return os.fsencode(os.path.relpath(target, link.parent))
