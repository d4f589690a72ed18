"""The job that checks the task folders in its working directory, and keeps the sound ones as a set."""

import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import heldout
from environments.episodes import Split
from environments.harbor.folders import read_task, task_folders
from environments.harbor.network import is_allowed
from environments.harbor.swe_smith import bug_of, instances_in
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
from environments.harbor.trials import Trials, open_trials, proven
from environments.harnesses.sandbox import SandboxError, SandboxSpec
from environments.task_sets.splitting import assign_splits
from runs.protocol.text import storable_text


@dataclass
class _Candidate:
    name: str
    # Tasks are read again when they are stored, since a set need not fit in memory.
    read: Callable[[], HarborTask]
    entry: Entry | None = None
    reason: str | None = None
    keeps_processes: bool = False
    bug: str | None = None

    def task(self, settings: CheckJob) -> HarborTask:
        task = self.read()
        # Heldout can place a task's files itself, where Harbor would have to build an image for them.
        is_placed = not (task.needs or task.steps or task.build) and (
            not task.image or ("environment/Dockerfile" in task.folder and not settings.may_build)
        )
        found = {
            "folder": {} if settings.sandbox == "bubblewrap" or is_placed else task.folder,
            "networked": task.networked and is_allowed(),
            "may_build": settings.may_build,
            "keeps_processes": self.keeps_processes,
        }
        return task.model_copy(update=found)

    def check(self, trials: Trials, settings: CheckJob) -> None:
        try:
            task = proven(
                self.task(settings), SandboxSpec(settings.sandbox, settings.limits, image=settings.image), trials
            )
            self.keeps_processes, self.bug = task.keeps_processes, bug_of(task)
            self.entry = Entry(digest=task.content_digest, instruction=task.instruction)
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
    with open_trials(settings.sandbox, settings.secrets) as trials, ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda candidate: candidate.check(trials, settings), candidates))
    kept: dict[str, _Candidate] = {}
    entries = []
    for candidate in candidates:
        if not (entry := candidate.entry):
            continue
        if (first := kept.setdefault(entry.digest, candidate)) is candidate:
            entries.append(entry)
        else:
            candidate.entry, candidate.reason = None, f"It has the same instruction and files as {first.name}."
    _split(entries, {digest: each.bug or digest for digest, each in kept.items()}, settings)
    sandbox = settings.model_dump_json(include={"sandbox", "image", "secrets", "evaluation_only"})
    write_set(into / TASKS_PATH, entries, (candidate.task(settings) for candidate in kept.values()), sandbox)
    report = Report(tasks=[candidate.checked() for candidate in candidates])
    (into / REPORT_PATH).write_text(report.model_dump_json(indent=2), "utf-8")
    return report


def _candidates(root: Path, path: str | None) -> list[_Candidate]:
    start = root / (path or "")
    if not (start.exists() and start.resolve().is_relative_to(root.resolve())):
        raise Unsupported(f"There is no folder {path}.")
    names = {
        folder: folder.relative_to(root).as_posix() if folder != root else "task" for folder in task_folders(start)
    }
    readers: list[tuple[str, Callable[[], HarborTask]]] = [
        (name, partial(read_task, folder, root, storable_text(name))) for folder, name in names.items()
    ]
    found = readers or list(islice(instances_in(start, root), MAX_TASKS + 1))
    if not found:
        raise Unsupported("No folder has a task.toml and no file has SWE-smith instances, so there is no task here.")
    if len(found) > MAX_TASKS:
        raise Unsupported(f"There are more than the {MAX_TASKS:,} tasks that a set holds. Choose some with a path.")
    return [_Candidate(storable_text(name), read) for name, read in found]


def _split(entries: list[Entry], problems: dict[str, str], settings: CheckSettings) -> None:
    """`problems` has what each entry poses, by its digest. Those that pose the same go where the first id goes."""
    first: dict[str, str] = {}
    for entry in sorted(entries, key=lambda entry: entry.task.id):
        first.setdefault(problems[entry.digest], entry.task.id)
    given = Split.HELD_OUT if settings.evaluation_only else None
    splits = assign_splits(dict.fromkeys(first.values(), given), settings.held_out_percent)
    for entry in entries:
        entry.split = splits[first[problems[entry.digest]]]


def main() -> None:
    settings = CheckJob.model_validate_json(Path(os.environ["HELDOUT_SPEC"]).read_bytes())
    # Moved aside, so that none of the user's files, or links, can stand where an output goes.
    work = Path.cwd()
    brought, root = list(work.iterdir()), Path(tempfile.mkdtemp(dir=work))
    for path in brought:
        path.rename(root / path.name)
    try:
        report = check_folders(root, settings, work, int(os.environ["HELDOUT_THREADS"]))
    except (Unsupported, SandboxError) as error:
        heldout.fail(str(error))
        sys.exit(1)
    print(f"{len(report.used):,} of {len(report.tasks):,} tasks can be used.")


if __name__ == "__main__":
    main()
