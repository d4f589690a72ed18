"""Other tools' results become an external run that has ended: Harbor jobs, and evaluation logs."""

import hashlib
import tarfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from django.db import transaction
from pydantic import Field

from environments.eval_logs import logs as eval_logs
from environments.eval_logs.inspect_ai import is_eval
from environments.eval_logs.samples import NotALog
from environments.harbor.jobs import WANTED, Job, NotAJob
from environments.queries import VERSIONS
from heldout.capture.log import MEBIBYTE
from recipes.actions.conclude import conclude_for_answer
from recipes.actions.launch import launch
from runs.actions.external import Finish, finish
from runs.actions.ingest import ingest
from runs.actions.outputs import masker_for
from runs.actions.storage import BLOCK_BYTES, Readable
from runs.models import Run
from runs.protocol.fields import Label
from runs.protocol.text import canonical_json, digest_of, storable, storable_text
from runs.protocol.vocabulary import Phase
from runs.queries.between import SANDBOX_CONFIG, SCORE_CONFIG
from runs.runtimes.archives import unpack
from runs.runtimes.folder import JobError
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Refused, TooLarge
from teams.validation import Body, validated

MAX_JOB_MIB = eval_logs.MAX_MIB
_BATCH = 50


class JobImport(Body):
    name: Label | None = None
    phase: Phase = Phase.BASELINE


class LogsImport(JobImport):
    score: Annotated[list[Label], Field(max_length=100)] = []
    model: Label | None = None


class ScoreNeeded(Refused):
    def __init__(self, question: eval_logs.WhichScore) -> None:
        super().__init__(str(question), "score")
        self.finding, self.choices, self.is_unknown = question.finding, question.choices, question.is_unknown


def import_job(member: Membership, source: Readable, options: object) -> tuple[Run, bool]:
    """Returns the run and whether it is new: the same archive, sent again, gives the run that it gave before."""
    require_role(member, Role.MEMBER)
    asked = validated(JobImport, options)
    with TemporaryDirectory() as scratch:
        archive, root = Path(scratch, "archive"), Path(scratch, "job")
        key = "harbor:" + digest_of([_receive(source, archive), asked.model_dump()])
        if earlier := member.team.runs.filter(idempotency_key=key).first():
            return earlier, False
        try:
            unpack(archive, root, MAX_JOB_MIB, "job", only=WANTED)
            job = Job(root, asked.phase)
            body = _labels(asked.name or f"Harbor job {job.name}", ["harbor"], job.models, job.datasets)
            config = {SANDBOX_CONFIG: job.limits(), VERSIONS: job.agents}
            return _import(member, body | {"config": config}, job.events(), key), True
        except (JobError, NotAJob) as error:
            raise Refused(f"This cannot be imported as a Harbor job. {error}", "job") from None


def import_logs(
    member: Membership, files: Sequence[tuple[Phase | None, str, Readable]], options: object
) -> tuple[Run, bool]:
    """As `import_job`, for logs and archives of them. Each comes with its name, and perhaps a phase of its own."""
    require_role(member, Role.MEMBER)
    asked = validated(LogsImport, options)
    with TemporaryDirectory() as scratch:
        root = Path(scratch, "logs")
        paths = [root / (phase or "") / _file_name(name) for phase, name, _ in files]
        if len(set(paths)) < len(paths):
            raise Refused("Two of the files have one name. Send their folders as a zip.", "files")
        sent = {str(path.relative_to(root)): _receive(file[2], path) for path, file in zip(paths, files, strict=True)}
        key = "logs:" + digest_of([sent, asked.model_dump()])
        if earlier := member.team.runs.filter(idempotency_key=key).first():
            return earlier, False
        try:
            _unpack_logs(paths, root, Path(scratch, "archive"))
            # Messages name a file by its path in the one archive.
            top = paths[0] if list(root.iterdir()) == paths and len(paths) == 1 and paths[0].is_dir() else root
            logs = eval_logs.Logs(top, Path(scratch, "samples"), asked.phase, asked.score)
        except eval_logs.WhichScore as question:
            raise ScoreNeeded(question) from None
        except (JobError, NotALog) as error:
            raise Refused(str(error), "files") from None
        models, tools = [asked.model] if asked.model else logs.models, sorted(logs.tools)
        tasks = logs.tasks if len(logs.tasks) <= 3 else [f"{len(logs.tasks)} tasks"]
        name = asked.name or " ".join(filter(None, [", ".join(tools), ", ".join(tasks), " and ".join(models)]))
        config = {name: values[0] if len(values) == 1 else values for name, values in logs.settings.items()}
        body = _labels(name, [tool.lower() for tool in tools], models, logs.tasks)
        return _import(member, body | {"config": config | {SCORE_CONFIG: logs.scored_by}}, logs.events(), key), True


def _file_name(name: str) -> str:
    name = storable_text(name).rpartition("/")[2].lstrip(".")
    return name.encode()[-200:].decode(errors="ignore") or "log"


def _unpack_logs(paths: Iterable[Path], root: Path, archive: Path) -> None:
    """Each archive becomes a folder in its place."""
    for path in paths:
        if not is_eval(path) and (tarfile.is_tarfile(path) or zipfile.is_zipfile(path)):
            used = sum(each.stat().st_size for each in root.rglob("*") if each != path) // MEBIBYTE
            if used >= MAX_JOB_MIB:
                raise TooLarge(f"Unpacked, the files are larger than {MAX_JOB_MIB:,} MiB.", "files")
            unpack(path.replace(archive), path, MAX_JOB_MIB - used, "log", only=eval_logs.WANTED)


def _receive(source: Readable, path: Path) -> str:
    """Saves it, and returns its SHA-256."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w+b") as file:
        file.writelines(iter(lambda: source.read(BLOCK_BYTES), b""))
        file.seek(0)
        return hashlib.file_digest(file, "sha256").hexdigest()


def _labels(name: str, tags: list[str], models: list[str], datasets: list[str]) -> dict[str, Any]:
    return {
        "name": name[:200],
        "tags": tags,
        "model_label": ", ".join(models)[:200].strip() or None,
        "environment_label": ", ".join(datasets)[:200].strip() or None,
    }


def _import(member: Membership, body: dict[str, Any], events: Iterator[dict[str, Any]], key: str) -> Run:
    with transaction.atomic():
        run, masker = launch(member, {"external": True, **body}, key), masker_for(member.team_id)
        if run.ingested_at is None:
            lines = (masker.event(canonical_json(storable(event))) for event in events)
            for batch in iter(lambda: list(islice(lines, _BATCH)), []):
                ingest(run.id, batch)
            finish(member, run, Finish(status="succeeded"), "")
    conclude_for_answer(run.id)
    return run
