"""Stores a team's task sets and Python graders, and fetches datasets from the hub."""

import io
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import PurePosixPath
from typing import IO, Annotated, Any, TypeVar
from uuid import UUID

from django.core.files.storage import default_storage
from django.core.files.uploadedfile import UploadedFile
from django.db import transaction
from pydantic import Field, StringConstraints

from environments import media
from environments.episodes import Split
from environments.graders.uploads import MAX_GRADER_MIB, TOO_LARGE, BadUpload, reward_file, stored_name
from environments.hub import TIMEOUT_SECONDS, about_access, team_token
from environments.models import GraderFile, Package, TaskSet
from environments.packages.request import ARCHIVE_PATH
from environments.task_sets.dataset_files import chosen_files
from environments.task_sets.importing import Imported, import_tasks
from environments.task_sets.options import Options, Report
from environments.task_sets.readers.archives import Source, check_sizes
from environments.task_sets.stored import TASKS_FILE
from environments.task_sets.table import MAX_FILES, PREVIEW_ROWS, Unreadable
from heldout.files import TABLE_FILE
from runs.actions.media import keep_media
from runs.actions.storage import Readable, store, store_upload
from runs.evidence.excerpts import excerpt_uri
from runs.models import Upload
from runs.protocol.media import media_in
from runs.protocol.text import storable_text
from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role
from teams.refusals import Conflict, Refused, TooLarge
from teams.validation import Body, validated

StoredRow = TypeVar("StoredRow", TaskSet, GraderFile, Package)

MAX_NAME = 200
PREVIEWED_FILES = 20

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=300)]


def _store_once(
    member: Membership, model: type[StoredRow], path: str, source: Readable, action: str, fields: dict[str, Any]
) -> tuple[StoredRow, bool]:
    """Like `get_or_create`, by the content's hash, so that a request can be sent again."""
    require_role(member, Role.MEMBER)
    stored = store(f"teams/{member.team_id}/environments", path, source)
    defaults = {**stored.model_dump(), **fields, "created_by": member.user.username}
    with transaction.atomic():
        row, created = model.objects.get_or_create(team=member.team, sha256=stored.sha256, defaults=defaults)
        if created:
            record(member, action, row.name, sha256=row.sha256)
    if not created and default_storage.exists(row.key):
        default_storage.delete(stored.key)
    elif not created:
        row.key = stored.key
        row.save(update_fields=["key"])
    return row, created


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
    with _refusing(TooLarge, "files"):
        check_sizes([(file.name or "", file.size or 0) for file in files])
    return [TaskFile(upload=store_upload(member, file.name or "tasks", file).id) for file in files]


def preview_tasks(member: Membership, body: object) -> Report:
    """Reads the first rows and stores nothing."""
    request = validated(NewTaskSet, body)
    with media.own_folder():
        report = _read(request, uploads_for(member, request.files), PREVIEW_ROWS).report
        parts = media_in(report.sample)[:PREVIEWED_FILES]
        report.previews.update((part["sha256"], excerpt_uri(media.read(part))) for part in parts)
    return report


@media.own_folder()
def create_task_set(member: Membership, body: object) -> tuple[TaskSet, bool]:
    """The set, and whether it is new."""
    request = validated(NewTaskSet, body)
    uploads = uploads_for(member, request.files)
    imported = _read(request, uploads, None)
    report = imported.report
    if report.error:
        field = f"options.{report.option}" if report.option else "files"
        raise Refused(report.error, field, also=[Refused(each, "files") for each in report.bad_rows.examples[1:]])
    with transaction.atomic():
        task_set, created = _store_task_set(
            member,
            request.name or default_name(uploads),
            TASKS_FILE,
            io.BytesIO(imported.content),
            origin=", ".join(upload.path for upload in uploads),
            splits=report.splits,
            evaluation_only=report.evaluation_only,
            report=report.model_dump(mode="json", exclude={"sample"}),
        )
        keep_media(member.team_id, imported.media, media.read_file, owner=task_set.id)
    # The same tasks may have been kept with a grader that suits them less. Saved recipes have their own copy.
    if task_set.report.get("grader") != report.grader:
        task_set.report["grader"] = report.grader
        task_set.save(update_fields=["report"])
    return task_set, created


def save_task_set(member: Membership, name: str, path: str, source: Readable, **fields: Any) -> TaskSet:
    """For tasks that another adapter has read. `fields` are the model's, and include `splits`."""
    return _store_task_set(member, name, path, source, **fields)[0]


def uploads_for(member: Membership, files: Sequence[TaskFile]) -> list[Upload]:
    require_role(member, Role.MEMBER)
    found = member.team.uploads.in_bulk([file.upload for file in files])
    for index, file in enumerate(files):
        if file.upload not in found:
            raise Refused(f"{member.team.name} has no upload {file.upload}.", f"files.{index}.upload")
    uploads = [found[file.upload] for file in files]
    with _refusing(TooLarge, "files"):
        check_sizes([(upload.path, upload.size) for upload in uploads])
    return uploads


def default_name(uploads: Sequence[Upload]) -> str:
    """A dataset's files are named owner/name@commit/path."""
    path = next((each.path for each in uploads if TABLE_FILE.search(each.path)), uploads[0].path)
    dataset, is_dataset, _ = path.partition("@") if "/" in path else ("", "", "")
    return (dataset if is_dataset else path.rpartition("/")[2].removesuffix(".gz").rsplit(".", 1)[0] or path)[:MAX_NAME]


@contextmanager
def _refusing(kind: type[Refused], field: str) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise kind(str(error), error.option or field) from None


def _read(request: TaskFiles, uploads: list[Upload], most_rows: int | None) -> Imported:
    with ExitStack() as stack:
        files = zip(uploads, request.files, strict=True)
        sources = [Source(each.path, stack.enter_context(_open(each)), file.split) for each, file in files]
        return import_tasks(sources, request.options, most_rows)


def _open(upload: Upload) -> IO[bytes]:
    try:
        return default_storage.open(upload.key)
    except FileNotFoundError:
        raise Conflict(f"The storage no longer has {upload.path}. Upload it again.", "files") from None


def _store_task_set(member: Membership, name: str, path: str, source: Readable, **fields: Any) -> tuple[TaskSet, bool]:
    fields |= {"name": name[:MAX_NAME], "tasks": sum(fields["splits"].values())}
    return _store_once(member, TaskSet, path, source, "task_set.create", fields)


class HubDataset(Body):
    dataset: Name = Field(description="Such as openai/gsm8k.")
    config: Name | None = Field(None, description="A configuration, or the path of one data file.")
    test_split: Name | None = Field(None, description="The split to hold out, where several could be.")
    revision: Name | None = Field(None, description="A branch, tag or commit.")


def fetch_dataset(member: Membership, body: object) -> list[TaskFile]:
    """Copies a dataset's data files from the hub into the team's uploads. None of its code is run."""
    require_role(member, Role.MEMBER)
    request, token = validated(HubDataset, body), team_token(member.team)
    name = re.sub(r"^(?:https://(?:huggingface|hf)\.co/|hf://)datasets/", "", request.dataset).strip("/")
    # Imported here, because it would add a third of a second to every start.
    from huggingface_hub import HfApi

    with _hub_errors(name, request.revision, token):
        found = HfApi(token=token or False).dataset_info(
            name, revision=request.revision, files_metadata=True, timeout=TIMEOUT_SECONDS
        )
    sizes = {file.rfilename: file.size or 0 for file in found.siblings or []}
    with _refusing(Refused, "dataset"):
        card = found.card_data and found.card_data.get("configs")
        files = chosen_files(list(sizes), card, request.config, request.test_split)
    fetched, commit = [], found.sha or ""
    for path, split in files.items():
        with _refusing(TooLarge, "dataset"):
            check_sizes([(each, sizes[each]) for each in files])
        with tempfile.TemporaryFile() as copy:
            with _hub_errors(name, request.revision, token):
                _download(name, commit, path, token, copy)
            sizes[path] = copy.tell()
            copy.seek(0)
            upload = store_upload(member, f"{name}@{commit[:12]}/{path}", copy)
        fetched.append(TaskFile(upload=upload.id, split=split))
    return fetched


def _download(name: str, commit: str, path: str, token: str | None, copy: IO[bytes]) -> None:
    """Not through the hub's cache, which every team would share."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    url, headers = hf_hub_url(name, path, repo_type="dataset", revision=commit), build_hf_headers(token=token or False)
    with get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as response:
        hf_raise_for_status(response)
        for block in response.iter_bytes():
            copy.write(block)
            with _refusing(TooLarge, "dataset"):
                check_sizes([(path, copy.tell())])


@contextmanager
def _hub_errors(name: str, revision: str | None, token: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Refused:
        raise
    except errors.HFValidationError:
        raise Refused(f"{name!r} is not a dataset's name. Write it like openai/gsm8k.", "dataset") from None
    except errors.GatedRepoError:
        raise Refused(f"{name} is gated. Accept its terms on the hub. {about_access(token)}", "dataset") from None
    except errors.RepositoryNotFoundError:
        raise Refused(f"The hub has no dataset {name}, or it is private. {about_access(token)}", "dataset") from None
    except errors.RevisionNotFoundError:
        raise Refused(f"{name} has no branch, tag or commit {revision!r}.", "revision") from None
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            raise Refused(f"The hub refused to give {name}. {about_access(token)}", "dataset") from None
        cause = f"HTTP {status}" if status else type(error).__name__
        raise Conflict(f"The hub did not give {name} ({cause}). Try again, or upload its files.", "dataset") from None


def store_package(member: Membership, name: str, source: Readable, **fields: Any) -> Package:
    return _store_once(member, Package, ARCHIVE_PATH, source, "package.create", fields | {"name": name[:MAX_NAME]})[0]


def store_grader_file(
    member: Membership, name: str, source: Readable, others: Mapping[str, Readable] | None = None
) -> GraderFile:
    """One grader, from a file and the `others` that come with it. They are parsed here, and never run."""
    files, room = {}, MAX_GRADER_MIB * 2**20
    for given, readable in {name: source, **(others or {})}.items():
        content = readable.read(room + 1)
        if (room := room - len(content)) < 0:
            raise TooLarge(TOO_LARGE, "file")
        files[storable_text(PurePosixPath(given).name)[:200] or "grader.py"] = content
    try:
        file = reward_file(files)
    except BadUpload as problem:
        raise Refused(storable_text(str(problem)), "file") from None
    path = stored_name(file.content)
    fields = {"name": storable_text(file.name)[:200], "functions": file.functions}
    stored = _store_once(member, GraderFile, path, io.BytesIO(file.content), "grader_file.create", fields)[0]
    # An earlier version of the console may have found fewer functions in the same file.
    stored.functions = list(dict.fromkeys([*stored.functions, *file.functions]))
    stored.save(update_fields=["functions"])
    return stored
