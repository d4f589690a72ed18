"""Reads a team's task sets, Python graders and Harbor checks, and exports a run's trajectories."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any
from uuid import UUID

from django.core.files.storage import default_storage
from django.db.models import QuerySet
from django.http import Http404
from django.shortcuts import get_object_or_404
from zipstream import ZIP_DEFLATED, ZipStream

from environments.episodes import Split
from environments.graders.composed import GRADER_INPUT
from environments.graders.spec import GraderSpec, PythonPart
from environments.harbor.atif import trajectory_of
from environments.harbor.task import REPORT_PATH, TASKS_PATH, Report
from environments.harnesses.definition import HarnessPlan
from environments.models import GraderFile, Package, TaskSet
from environments.task_sets.stored import TASKS_FILE, TASKS_INPUT, StoredTask
from runs.models import Attempt, Run
from runs.protocol.conversation import SPOKEN
from runs.protocol.manifest import ResultRow
from runs.protocol.spec import Input
from runs.protocol.vocabulary import Status
from runs.queries.access import get_run
from runs.queries.results import RESULT_COLUMNS, TRACE_BATCH, in_order
from teams.models import Membership, Team
from teams.refusals import Conflict, Refused

# Where a run states each harness's version: in a managed job's provenance, or in a self-reported run's `config`.
VERSIONS = "harnesses"


def grader_files_of(team: Team) -> QuerySet[GraderFile]:
    return GraderFile.objects.filter(team=team).order_by("-created_at")


def get_grader_file(team: Team, file_id: UUID) -> GraderFile:
    return get_object_or_404(grader_files_of(team), pk=file_id)


def files_used_by(team: Team, grader: GraderSpec) -> list[GraderFile]:
    """Refuses a grader that names a file or a function that the team does not have."""
    files = {file.sha256: file for file in grader_files_of(team).filter(sha256__in=grader.files)}
    for index, part in enumerate(grader.parts):
        if not isinstance(part, PythonPart):
            continue
        if (file := files.get(part.sha256)) is None:
            message = f"{team.name} has no Python grader with the hash {part.sha256[:12]}. Upload it first."
            raise Refused(message, f"grader.parts.{index}.sha256")
        if part.function not in file.functions:
            message = f"{file.name} has no reward function {part.function}. It has {', '.join(file.functions)}."
            raise Refused(message, f"grader.parts.{index}.function")
    return [files[sha256] for sha256 in grader.files]


def grader_inputs(team: Team, grader: GraderSpec) -> list[Input]:
    """Empty unless the grader runs uploaded code."""
    files = [file.as_stored_file() for file in files_used_by(team, grader)]
    return [Input(name=GRADER_INPUT, files=files, origin="Python graders")] if files else []


def task_sets_of(team: Team) -> QuerySet[TaskSet]:
    return TaskSet.objects.filter(team=team).order_by("-created_at")


def get_task_set(team: Team, task_set_id: UUID) -> TaskSet:
    return get_object_or_404(task_sets_of(team), pk=task_set_id)


def find_task_set(team: Team, reference: str) -> TaskSet | None:
    """By id, hash or name. Of several with one name, the newest."""
    sets = task_sets_of(team)
    try:
        by_id = sets.filter(pk=UUID(reference)).first()
    except ValueError:
        by_id = None
    return by_id or sets.filter(sha256=reference).first() or sets.filter(name=reference).first()


def source_of(task_set: TaskSet) -> dict[str, Any]:
    """The fields of a recipe's `environment`."""
    return {
        "adapter": task_set.adapter,
        "name": task_set.name,
        "label": f"Own tasks: {task_set.name}",
        "settings": {"sha256": task_set.sha256},
        "distinct_tasks": task_set.tasks,
        "held_out_tasks": task_set.splits.get("held_out") or None,
        "validation_tasks": task_set.splits.get("validation", 0),
        "qualification_tasks": task_set.splits.get("qualification", 0),
        "evaluation_only": task_set.evaluation_only,
        "media": task_set.media,
    }


def input_of(task_set: TaskSet) -> Input:
    return Input(name=TASKS_INPUT, files=[task_set.as_stored_file()], origin=f"Task set {task_set.name}")


def suggested_grader(task_set: TaskSet) -> GraderSpec | None:
    """One that fits the look of the expected answers. None when the tasks have none."""
    suggestion = task_set.report.get("grader")
    return GraderSpec.model_validate(suggestion) if suggestion else None


def get_check(member: Membership, run_id: UUID) -> Run:
    run = get_run(member, run_id)
    if not run.checks_tasks:
        raise Http404
    return run


def report_of(check: Run) -> Report | None:
    """None unless the check has succeeded, and its report is still stored."""
    output = check.outputs.filter(path=REPORT_PATH).first()
    if check.status != Status.SUCCEEDED or check.ingested_at is None or output is None:
        return None
    try:
        with default_storage.open(output.key) as stored:
            return Report.model_validate_json(stored.read())
    except FileNotFoundError:
        return None


def task_set_of(check: Run) -> TaskSet | None:
    """Found by hash, since importing the same tasks again makes no new set."""
    return task_sets_of(check.team).filter(sha256__in=check.outputs.filter(path=TASKS_PATH).values("sha256")).first()


def sandbox_problems(task_set: TaskSet | None, plan: HarnessPlan | None) -> list[Refused]:
    """In another sandbox a test may lack a program and write 0, which would look like a wrong answer."""
    if task_set is None or plan is None:
        return []
    checked = task_set.report
    for name in ("sandbox", "image"):
        if checked.get(name) not in (None, getattr(plan, name)):
            sentence = f"{task_set.name} was checked in {checked[name]}. Choose that, or import the tasks again."
            return [Refused(sentence, f"harnesses.{name}")]
    return []


@dataclass(frozen=True)
class TaskPage:
    tasks: list[StoredTask]
    # Where in the file the next page starts. None on the last.
    next_cursor: int | None


def open_stored(row: TaskSet | GraderFile | Package) -> IO[bytes]:
    try:
        return default_storage.open(row.key)
    except FileNotFoundError:
        raise Conflict(f"The storage no longer has {row.name}. Upload it again.") from None


def task_page(task_set: TaskSet, query: Mapping[str, Any], size: int) -> TaskPage:
    """`query` may have `split`, `q` and `cursor`."""
    split, words, cursor = (query.get(name, "") for name in ("split", "q", "cursor"))
    if task_set.path != TASKS_FILE:
        raise Conflict(f"{task_set.name} does not hold questions and answers.")
    if split and split not in list(Split):
        raise Refused(f"split must be one of {', '.join(Split)}.", "split")
    # Keys are sorted, so the split ends each line.
    ending, needle = f'{split}"}}\n'.encode(), json.dumps(words.strip(), ensure_ascii=False)[1:-1].casefold()
    tasks: list[StoredTask] = []
    with open_stored(task_set) as file:
        position = _seek(file, cursor)
        for line in iter(file.readline, b""):
            if line.endswith(ending) and (not needle or needle in line.decode().casefold()):
                task = StoredTask.from_line(line)
                if words.strip().casefold() in f"{task.task().text}\n{task.answer}".casefold():
                    if len(tasks) == size:
                        return TaskPage(tasks, position)
                    tasks.append(task)
            position += len(line)
    return TaskPage(tasks, None)


def _seek(file: IO[bytes], cursor: str) -> int:
    if not cursor:
        return 0
    if cursor.isdecimal() and len(cursor) < 12 and int(cursor):
        file.seek(int(cursor) - 1)
        if file.read(1) == b"\n":
            return int(cursor)
    raise Refused("This cursor is not from this list. Start again from the first page.", "cursor")


def trajectories(run: Run, attempts: QuerySet[Attempt]) -> Iterator[tuple[str, bytes]]:
    """The name and content of a file for each attempt that has a transcript."""
    traced = attempts.filter(has_trace=True, trace__content__has_any_keys=SPOKEN)
    if "traces" in run.pruned:
        raise Conflict("The traces were pruned by retention, so there is no trajectory.")
    if not traced.exists():
        raise Conflict("No transcript is stored for the attempts asked for, so there is no trajectory.")
    return (_file(run, row) for row in in_order(traced, *RESULT_COLUMNS, "trace__content", batch=TRACE_BATCH))


def zipped(files: Iterator[tuple[str, bytes]]) -> Iterator[bytes]:
    archive = ZipStream(compress_type=ZIP_DEFLATED)
    for name, content in files:
        archive.add(content, name)
        yield from archive.all_files()
    yield from archive.footer()


def _file(run: Run, values: dict[str, Any]) -> tuple[str, bytes]:
    row, seq = ResultRow.model_validate(values), values["seq"]
    agent = {"name": row.harness or "heldout", "version": _version(run, row.harness), "model_name": run.model_label}
    trajectory = trajectory_of(row, values["trace__content"], f"{run.id}/{seq}", agent)
    return f"{row.phase}-{seq}.json", json.dumps(trajectory, indent=2, ensure_ascii=False).encode()


def _version(run: Run, harness: str | None) -> str:
    manifest = run.evidence.manifest if hasattr(run, "evidence") else None
    found: Any = (manifest["provenance"] if manifest else run.config).get(VERSIONS)
    for key in (harness, "version"):
        found = found.get(key) if isinstance(found, dict) else found
    return found if isinstance(found, str) else "unknown"
