"""Copies stored files, such as a run's code, inputs and earlier outputs, into a folder on the worker."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from django.core.files.storage import default_storage

from heldout.capture.log import MEBIBYTE
from runs.protocol.spec import RunSpec, StoredFile
from runs.runtimes.archives import path_inside
from runs.runtimes.folder import JobError, RunFolder

# Hands the blocks of the stored file with this key to a function.
Reader = Callable[[str, Callable[[Iterator[bytes]], None]], None]


def read_stored(key: str, consume: Callable[[Iterator[bytes]], None]) -> None:
    with default_storage.open(key) as source:
        consume(iter(partial(source.read, MEBIBYTE), b""))


def stored_files(spec: RunSpec) -> list[StoredFile]:
    archive = [spec.code.archive] if spec.code and spec.code.archive else []
    return [*archive, *(file for item in spec.inputs for file in item.files), *(spec.resume or [])]


def stage(spec: RunSpec, folder: RunFolder, cancelled: threading.Event, read: Reader = read_stored) -> None:
    if spec.code and spec.code.archive:
        _fetch(spec.code.archive, folder.archive, cancelled, read)
    places = [(folder.inputs / item.name, item.files) for item in spec.inputs if not item.folder]
    for root, files in places + ([] if spec.resume is None else [(folder.resume, spec.resume)]):
        fetch_files(files, root, cancelled, read)


def fetch_files(files: list[StoredFile], root: Path, cancelled: threading.Event, read: Reader = read_stored) -> None:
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
