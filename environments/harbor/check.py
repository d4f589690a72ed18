"""The job that checks the task folders in its working directory, and keeps the sound ones as a set."""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import heldout
from environments.episodes import Split
from environments.harbor.folders import read_task, task_folders
from environments.harbor.task import (
    MAX_TASKS,
    REPORT_PATH,
    TASKS_PATH,
    Checked,
    CheckJob,
    CheckSettings,
    Entry,
    HarborTask,
    Report,
    Unsupported,
    write_set,
)
from environments.harbor.trial import flaw_of
from environments.harnesses.sandbox import SandboxSpec
from environments.task_sets.splitting import assign_splits
from runs.protocol.text import storable_text

NO_BUILDING = (
    "Its image must be built, which happens outside a sandbox and so is for owners of the operator's team only. "
    "Push the image to a registry, and name it as docker_image in task.toml."
)


@dataclass
class _Candidate:
    folder: Path
    root: Path
    entry: Entry | None = None
    reason: str | None = None

    @property
    def name(self) -> str:
        return storable_text(self.folder.relative_to(self.root).as_posix() if self.folder != self.root else "task")

    def read(self) -> HarborTask:
        return read_task(self.folder, self.root, self.name)

    def check(self, spec: SandboxSpec, may_build: bool) -> None:
        try:
            task = self.read()
            if spec.kind == "docker" and task.build and not (task.image or may_build):
                raise Unsupported(NO_BUILDING)
            self.reason = flaw_of(task, spec)
            self.entry = None if self.reason else Entry(digest=task.content_digest, instruction=task.instruction)
        except Unsupported as error:
            self.reason = storable_text(str(error))
        except (OSError, ValueError, RecursionError) as error:
            # Such as a path that is too long, or is both a file and a folder. One task must not cost the others.
            cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
            self.reason = storable_text(f"Its files or variables could not be put in a sandbox: {cause}.")
        print(f"{self.name}: {self.reason.splitlines()[0] if self.reason else 'sound'}\n", end="")

    def checked(self) -> Checked:
        if self.entry is None:
            return Checked(name=self.name, reason=storable_text(self.reason or ""))
        return Checked(name=self.name, task_id=self.entry.task.id, split=self.entry.split)


def check_folders(root: Path, settings: CheckJob, into: Path, threads: int = 1) -> Report:
    """Writes the set and the report. Raises Unsupported if there is nothing to check."""
    candidates = _candidates(root, settings.path)
    spec = SandboxSpec(settings.sandbox, settings.limits, image=settings.image)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda candidate: candidate.check(spec, settings.may_build), candidates))
    kept: dict[str, _Candidate] = {}
    entries = []
    for candidate in candidates:
        if not (entry := candidate.entry):
            continue
        if (first := kept.setdefault(entry.digest, candidate)) is candidate:
            entries.append(entry)
        else:
            candidate.entry, candidate.reason = None, f"It has the same instruction and files as {first.name}."
    _split(entries, settings)
    sandbox = settings.model_dump_json(include={"sandbox", "image", "evaluation_only"})
    write_set(into / TASKS_PATH, entries, (candidate.read() for candidate in kept.values()), sandbox)
    report = Report(tasks=[candidate.checked() for candidate in candidates])
    (into / REPORT_PATH).write_text(report.model_dump_json(indent=2), "utf-8")
    return report


def _candidates(root: Path, path: str | None) -> list[_Candidate]:
    start = root / (path or "")
    if not (start.is_dir() and start.resolve().is_relative_to(root.resolve())):
        raise Unsupported(f"There is no folder {path}.")
    folders = list(task_folders(start))
    if not folders:
        raise Unsupported("No folder has a task.toml, so there is no Harbor task here.")
    if len(folders) > MAX_TASKS:
        raise Unsupported(f"There are {len(folders):,} tasks, and a set holds {MAX_TASKS:,}. Choose some with a path.")
    return [_Candidate(folder, root) for folder in folders]


def _split(entries: list[Entry], settings: CheckSettings) -> None:
    given = Split.HELD_OUT if settings.evaluation_only else None
    splits = assign_splits({entry.task.id: given for entry in entries}, settings.held_out_percent)
    for entry in entries:
        entry.split = splits[entry.task.id]


def main() -> None:
    settings = CheckJob.model_validate_json(Path(os.environ["HELDOUT_SPEC"]).read_bytes())
    # Moved aside, so that none of the user's files, or links, can stand where an output goes.
    work = Path.cwd()
    brought, root = list(work.iterdir()), Path(tempfile.mkdtemp(dir=work))
    for path in brought:
        path.rename(root / path.name)
    try:
        report = check_folders(root, settings, work, int(os.environ["HELDOUT_THREADS"]))
    except Unsupported as error:
        heldout.fail(str(error))
        sys.exit(1)
    print(f"{len(report.used):,} of {len(report.tasks):,} tasks can be used.")


if __name__ == "__main__":
    main()
