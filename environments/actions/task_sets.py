import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any
from uuid import UUID

from django.core.files.storage import default_storage
from django.core.files.uploadedfile import UploadedFile
from pydantic import Field, StringConstraints

from environments.actions.stored_files import keep
from environments.episodes import Split
from environments.models import TaskSet
from environments.task_sets.importing import Imported, import_tasks
from environments.task_sets.limits import MAX_FILES, PREVIEW_ROWS
from environments.task_sets.options import Options
from environments.task_sets.report import Report
from environments.task_sets.sources import Source, check_sizes
from environments.task_sets.stored import TASKS_FILE
from environments.task_sets.table import Unreadable
from runs.actions.storage import Readable
from runs.actions.uploads import store_upload
from runs.models import Upload
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Conflict, Refused, TooLarge
from teams.validation import Body, validated

MAX_NAME = 200


class TaskFile(Body):
    upload: UUID = Field(description="From `POST uploads/` or `POST task-sets/dataset/`.")
    split: Split | None = Field(None, description="For all of its rows. Of several files, the names may give it.")


class TaskFiles(Body):
    files: Annotated[list[TaskFile], Field(min_length=1, max_length=MAX_FILES)]
    options: Options = Options()


class NewTaskSet(TaskFiles):
    name: Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_NAME)] | None = None


def upload_task_files(member: Membership, files: Sequence[UploadedFile]) -> list[TaskFile]:
    if not files:
        raise Refused("Choose a file.", "files")
    with refusing(TooLarge, "files"):
        check_sizes([file.size or 0 for file in files])
    return [TaskFile(upload=store_upload(member, file.name or "tasks", file).id) for file in files]


def preview_tasks(member: Membership, body: object) -> Report:
    """Reads the first rows and stores nothing."""
    request = validated(NewTaskSet, body)
    return _read(request, uploads_for(member, request.files), PREVIEW_ROWS).report


def create_task_set(member: Membership, body: object) -> tuple[TaskSet, bool]:
    """The set, and whether it is new."""
    request = validated(NewTaskSet, body)
    uploads = uploads_for(member, request.files)
    imported = _read(request, uploads, None)
    report = imported.report
    if report.error:
        field = f"options.{report.option}" if report.option else "files"
        raise Refused(report.error, field, also=[Refused(each, "files") for each in report.bad_rows.examples[1:]])
    task_set, created = _keep(
        member,
        request.name or default_name(uploads),
        TASKS_FILE,
        io.BytesIO(imported.content),
        origin=", ".join(upload.path for upload in uploads),
        splits=report.splits,
        evaluation_only=report.evaluation_only,
        report=report.model_dump(mode="json", exclude={"sample"}),
    )
    # The same tasks may have been kept with a grader that suits them less. Saved recipes have their own copy.
    if task_set.report.get("grader") != report.grader:
        task_set.report["grader"] = report.grader
        task_set.save(update_fields=["report"])
    return task_set, created


def save_task_set(member: Membership, name: str, path: str, source: Readable, **fields: Any) -> TaskSet:
    """For tasks that another adapter has read. `fields` are the model's, and include `splits`."""
    return _keep(member, name, path, source, **fields)[0]


def uploads_for(member: Membership, files: Sequence[TaskFile]) -> list[Upload]:
    require_role(member, Role.MEMBER)
    found = member.team.uploads.in_bulk([file.upload for file in files])
    for index, file in enumerate(files):
        if file.upload not in found:
            raise Refused(f"{member.team.name} has no upload {file.upload}.", f"files.{index}.upload")
    uploads = [found[file.upload] for file in files]
    with refusing(TooLarge, "files"):
        check_sizes([upload.size for upload in uploads])
    return uploads


def default_name(uploads: Sequence[Upload]) -> str:
    """A dataset's files are named owner/name@commit/path."""
    path = uploads[0].path
    dataset, is_dataset, _ = path.partition("@") if "/" in path else ("", "", "")
    return (dataset if is_dataset else path.rpartition("/")[2].removesuffix(".gz").rsplit(".", 1)[0] or path)[:MAX_NAME]


@contextmanager
def refusing(kind: type[Refused], field: str) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise kind(str(error), error.option or field) from None


def _read(request: TaskFiles, uploads: list[Upload], most_rows: int | None) -> Imported:
    sources = [Source(each.path, _content(each), file.split) for each, file in zip(uploads, request.files, strict=True)]
    return import_tasks(sources, request.options, most_rows)


def _content(upload: Upload) -> bytes:
    try:
        with default_storage.open(upload.key) as file:
            return file.read()
    except FileNotFoundError:
        raise Conflict(f"The storage no longer has {upload.path}. Upload it again.", "files") from None


def _keep(member: Membership, name: str, path: str, source: Readable, **fields: Any) -> tuple[TaskSet, bool]:
    fields |= {"name": name[:MAX_NAME], "tasks": sum(fields["splits"].values())}
    return keep(member, TaskSet, path, source, "task_set.create", fields)
