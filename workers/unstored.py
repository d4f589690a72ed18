"""Files that a job made and that were not stored. They stay on the worker for a time, and are stored on request."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from django.conf import settings
from django.db.models import Q
from django.urls.converters import UUIDConverter
from django.utils import timezone

from heldout.files import matches
from runs.actions.outputs import Origin, add_late_output, masker_for
from runs.actions.unstored import UnstoredFile, finish_request
from runs.models import Run, UnstoredFiles, Worker
from runs.runtimes.files import open_inside, walk
from runs.runtimes.folder import UNDELIVERED, RunFolder, try_lock
from runs.runtimes.masking import Masker
from teams.refusals import Refused
from workers.made_files import keep_only, written_at


def root_folder() -> Path:
    """Not by worker, so that a worker that comes back under another name still finds them."""
    path: Path = settings.DATA_DIR / "unstored"
    return path


def describe(folder: RunFolder, reasons: dict[Path, str], masker: Masker, quota: int) -> dict[Path, UnstoredFile]:
    """Those worth keeping. Past the quota, sparse files are not: storing one would fill it in."""
    files = {}
    for file in reasons:
        with suppress(OSError):
            files[file] = file.lstat()
    fits = sum(status.st_size for status in files.values()) <= quota
    return {
        file: UnstoredFile(_name(folder, file, masker), status.st_size, reasons[file])
        for file, status in files.items()
        if fits or status.st_blocks * 512 >= status.st_size / 100
    }


def keep(folder: RunFolder, files: set[Path] | None) -> None:
    """Takes the folder out of the worker's jobs, and frees all in it but `files`, if it is known which they are."""
    root_folder().mkdir(mode=0o700, exist_ok=True)
    kept = RunFolder(folder.root.rename(root_folder() / folder.root.name))
    if files is not None:
        keep_only(kept.root, {kept.root / file.relative_to(folder.root) for file in files})


def poll(worker: Worker, jobs: Path, root: Path | None = None) -> None:
    """Stores what has been asked for. A folder goes when its time is up, or its row or its run has been deleted."""
    _remove_undelivered_of_deleted_runs()
    root = root or root_folder()
    folders = [RunFolder(path) for path in root.iterdir() if _is_run_id(path.name.lstrip("."))]
    ids = [folder.root.name for folder in folders if not folder.root.name.startswith(".")]
    asked = ~Q(requested=[])
    wanted = (Q(run_id__in=ids) & (asked | Q(kept_until__gt=timezone.now()))) | (Q(run__worker=worker) & asked)
    rows = UnstoredFiles.objects.filter(wanted, run__in=Run.objects.all())
    requests = {str(run_id): patterns for run_id, patterns in rows.values_list("run_id", "requested")}
    for folder in folders:
        patterns = requests.pop(folder.root.name, None)
        # Its supervisor may still hold it, or another worker of this host.
        if patterns != [] and (lock := try_lock(folder.root)) is not None:
            try:
                _store(folder, patterns) if patterns else folder.remove()
            finally:
                os.close(lock)
    for run_id, patterns in requests.items():
        if patterns and not (jobs / run_id).exists() and not (root / run_id).exists():
            finish_request(UUID(run_id), patterns, None, f"Worker {worker.name} no longer has the files.")


def _remove_undelivered_of_deleted_runs() -> None:
    """What was set aside when an owner released a run otherwise stays until the operator removes it."""
    # With a dot, its removal was interrupted.
    paths = {path.name.lstrip("."): path for path in (settings.DATA_DIR / UNDELIVERED).glob("*")}
    ids = [name for name in paths if _is_run_id(name)]
    for run_id in Run.with_deleted.filter(pk__in=ids, deleted_at__isnull=False).values_list("id", flat=True):
        RunFolder(paths[str(run_id)]).remove()


def _store(folder: RunFolder, patterns: list[str]) -> None:
    run = Run.objects.get(pk=folder.root.name)
    masker, left, problem = masker_for(run.team_id), [], None
    reasons = {file["path"]: file["reason"] for file in run.unstored.files}
    for root in _places(folder):
        for path, status in [each for each in walk(root) if stat.S_ISREG(each[1].st_mode)]:
            name = _name(folder, root / path, masker)
            if any(matches(pattern, name) for pattern in patterns):
                try:
                    _store_one(run.id, name, root, path, status)
                    continue
                except Refused as refusal:
                    problem = f"{name} was not stored. {refusal.message}"
            left.append(UnstoredFile(name, status.st_size, reasons.get(name, "")))
    finish_request(run.id, patterns, left, problem)


def _store_one(run_id: UUID, name: str, root: Path, path: str, status: os.stat_result) -> None:
    (root / path).chmod(stat.S_IMODE(status.st_mode) | stat.S_IRUSR)
    if (file := open_inside(root, path)) is None:
        raise Refused("The worker cannot read it.")
    with file:
        origin = Origin(status.st_size, written_at(status), location=root / path)
        add_late_output(run_id, name, file, origin)
    (root / path).unlink()


def _places(folder: RunFolder) -> dict[Path, str]:
    return {folder.work: "", folder.home: "_home/", folder.temporary: "_tmp/", folder.log.path: "_log/"}


def _name(folder: RunFolder, file: Path, masker: Masker) -> str:
    """As an output. Bytes that are not UTF-8 are spelled out."""
    root = folder.root / file.parts[len(folder.root.parts)]
    name = os.fsencode(file.relative_to(root))
    return _places(folder)[root] + masker.text(name).decode(errors="backslashreplace")


def _is_run_id(name: str) -> bool:
    return bool(re.fullmatch(UUIDConverter.regex, name))
