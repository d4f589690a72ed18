"""Copies stored files, such as a run's code, inputs and earlier outputs, into a folder. It needs no database."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from environments.media import MEDIA_INPUT
from environments.task_sets.stored import TASKS_FILE
from runs.protocol.media import media_in
from runs.protocol.spec import RunSpec, StoredFile
from runs.runtimes.archives import path_inside
from runs.runtimes.folder import JobError, RunFolder

# Hands the blocks of the stored file with this key to a function.
Reader = Callable[[str, Callable[[Iterator[bytes]], None]], None]
# An image or a sound is asked for by the key of the task set that names it, this mark and its hash. A set may have a
# million, which would not fit in every run's spec.
NAMED_BY = "#"


def stored_files(spec: RunSpec) -> list[StoredFile]:
    archive = [spec.code.archive] if spec.code and spec.code.archive else []
    return [*archive, *(file for item in spec.inputs for file in item.files), *(spec.resume or [])]


def may_read(spec: RunSpec, key: str) -> bool:
    naming, _, sha256 = key.partition(NAMED_BY)
    return any(file.key == naming for file in (_naming_media(spec) if sha256 else stored_files(spec)))


def _naming_media(spec: RunSpec) -> dict[StoredFile, str]:
    """A recipe's task sets, each with its input."""
    files = {file: item.name for item in spec.inputs if spec.job for file in item.files}
    return {file: name for file, name in files.items() if file.path == TASKS_FILE}


def _media_files(spec: RunSpec, folder: RunFolder) -> list[StoredFile]:
    keys: dict[str, str] = {}
    for file, name in _naming_media(spec).items():
        with path_inside(folder.inputs / name, file.path, "An input").open("rb") as lines:
            for line in (line for line in lines if b'"sha256"' in line):
                keys.update((part["sha256"], file.key) for part in media_in(json.loads(line).get("messages")))
    return [StoredFile(path=sha256, key=key + NAMED_BY + sha256, sha256=sha256, size=0) for sha256, key in keys.items()]


def stage(spec: RunSpec, folder: RunFolder, cancelled: threading.Event, read: Reader) -> None:
    if spec.code and spec.code.archive:
        _fetch(spec.code.archive, folder.archive, cancelled, read)
    places = [(folder.inputs / item.name, item.files) for item in spec.inputs if not item.folder]
    for root, files in places + ([] if spec.resume is None else [(folder.resume, spec.resume)]):
        fetch_files(files, root, cancelled, read)
    if named := _media_files(spec, folder):
        fetch_files(named, folder.inputs / MEDIA_INPUT, cancelled, read)


def fetch_files(files: list[StoredFile], root: Path, cancelled: threading.Event, read: Reader) -> None:
    root.mkdir(exist_ok=True)
    for file in files:
        _fetch(file, path_inside(root, file.path, "An input"), cancelled, read)


def _fetch(file: StoredFile, target: Path, cancelled: threading.Event, read: Reader) -> None:
    digest = hashlib.sha256()

    def copy(blocks: Iterator[bytes]) -> None:
        with target.open("wb") as written:
            while not cancelled.is_set() and (block := next(blocks, b"")):
                digest.update(block)
                written.write(block)

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        read(file.key, copy)
    except OSError as error:
        raise JobError(f"{file.path} could not be copied from storage: {error.strerror or error}.") from None
    if digest.hexdigest() != file.sha256:
        raise JobError(f"The stored copy of {file.path} does not match its hash, so the job was not started.")
