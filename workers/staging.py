"""Copies stored files, such as a run's code, inputs and earlier outputs, into a folder on the worker."""

import hashlib
import threading
from pathlib import Path

from django.core.files.storage import default_storage

from heldout.capture.log import MEBIBYTE
from runs.protocol.spec import RunSpec, StoredFile
from runs.runtimes.archives import path_inside
from runs.runtimes.folder import JobError, RunFolder


def stage(spec: RunSpec, folder: RunFolder, cancelled: threading.Event) -> None:
    if spec.code and spec.code.archive:
        _fetch(spec.code.archive, folder.archive, cancelled)
    places = [(folder.inputs / item.name, item.files) for item in spec.inputs if not item.folder]
    for root, files in places + ([] if spec.resume is None else [(folder.resume, spec.resume)]):
        fetch_files(files, root, cancelled)


def fetch_files(files: list[StoredFile], root: Path, cancelled: threading.Event) -> None:
    root.mkdir(exist_ok=True)
    for file in files:
        _fetch(file, path_inside(root, file.path, "An input"), cancelled)


def _fetch(file: StoredFile, target: Path, cancelled: threading.Event) -> None:
    digest = hashlib.sha256()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with default_storage.open(file.key) as source, target.open("wb") as copy:
            while not cancelled.is_set() and (block := source.read(MEBIBYTE)):
                digest.update(block)
                copy.write(block)
    except OSError as error:
        raise JobError(f"{file.path} could not be copied from storage: {error.strerror or error}.") from None
    if digest.hexdigest() != file.sha256:
        raise JobError(f"The stored copy of {file.path} does not match its hash, so the job was not started.")
