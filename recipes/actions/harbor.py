"""Imports from Harbor: a job folder becomes an external run that has ended, and task folders become a task set."""

import hashlib
from collections import Counter
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from django.core.files.storage import default_storage
from django.db import transaction
from pydantic import Field, StrictBool

from environments.actions import save_task_set
from environments.adapters.harbor import ADAPTER
from environments.episodes import Split
from environments.harbor.jobs import WANTED, Job, NotAJob
from environments.harbor.task import REPORT_PATH, TASKS_PATH, CheckSettings
from environments.queries import VERSIONS, report_of
from recipes.actions.launch import launch, launch_once
from recipes.plans.custom import code_of
from recipes.plans.plan import Plan, spending_limit_of
from recipes.requests import CodeSource, Limits
from runs.actions.external import Finish, finish
from runs.actions.ingest import ingest
from runs.actions.outputs import masker_for
from runs.actions.storage import BLOCK_BYTES, Readable
from runs.models import Run
from runs.protocol.fields import Label
from runs.protocol.spec import WORKER_PYTHON, Code, RunSpec
from runs.protocol.text import canonical_json, digest_of, storable
from runs.protocol.vocabulary import Phase, RunKind, Runtime
from runs.queries.between import SANDBOX_CONFIG
from runs.queries.spending import may_use_process
from runs.runtimes.archives import unpack
from runs.runtimes.code import TOKEN_SECRET
from runs.runtimes.folder import JobError
from teams.access import require_role
from teams.models import Membership, Role, User
from teams.refusals import Refused
from teams.validation import Body, validated

MAX_JOB_MIB = 8 * 1024
_BATCH = 50

COMMAND = [WORKER_PYTHON, "-I", "-u", "-m", "environments.harbor.check"]
# The check saves nothing when it is stopped.
GRACE_SECONDS = 2


class JobImport(Body):
    name: Label | None = None
    phase: Phase = Phase.BASELINE


def import_job(member: Membership, source: Readable, options: object) -> tuple[Run, bool]:
    """Returns the run and whether it is new: the same archive, sent again, gives the run that it gave before."""
    require_role(member, Role.MEMBER)
    asked = validated(JobImport, options)
    with TemporaryDirectory() as scratch:
        archive, root = Path(scratch, "archive"), Path(scratch, "job")
        with archive.open("w+b") as file:
            file.writelines(iter(lambda: source.read(BLOCK_BYTES), b""))
            file.seek(0)
            key = "harbor:" + digest_of([hashlib.file_digest(file, "sha256").hexdigest(), asked.model_dump()])
        if earlier := member.team.runs.filter(idempotency_key=key).first():
            return earlier, False
        try:
            unpack(archive, root, MAX_JOB_MIB, "job", only=WANTED)
            return _import(member, Job(root, asked.phase), asked, key), True
        except (JobError, NotAJob) as error:
            raise Refused(f"This cannot be imported as a Harbor job. {error}", "job") from None


@transaction.atomic
def _import(member: Membership, job: Job, asked: JobImport, key: str) -> Run:
    run, masker = launch(member, _launch_body(job, asked), key), masker_for(member.team_id)
    if run.ingested_at is None:
        events = (masker.event(canonical_json(storable(event))) for event in job.events())
        for batch in iter(lambda: list(islice(events, _BATCH)), []):
            ingest(run.id, batch)
        finish(member, run, Finish(status="succeeded"), "")
    return run


def _launch_body(job: Job, asked: JobImport) -> dict[str, Any]:
    return {
        "external": True,
        "name": asked.name or f"Harbor job {job.name}"[:200],
        "tags": ["harbor"],
        "model_label": ", ".join(job.models)[:200].strip() or None,
        "environment_label": ", ".join(job.datasets)[:200].strip() or None,
        "config": {SANDBOX_CONFIG: job.limits(), VERSIONS: job.agents},
    }


class TasksImport(CheckSettings, Limits):
    source: CodeSource
    name: Label | None = None
    private: Annotated[StrictBool, Field(description=f"Give the secret {TOKEN_SECRET} to the git host.")] = False


def import_tasks(member: Membership, body: object, idempotency_key: str | None = None) -> Run:
    """A worker checks the tasks in a run of its own, and the sound ones become a task set."""
    require_role(member, Role.MEMBER)
    asked = validated(TasksImport, body)
    return launch_once(member, idempotency_key, asked.model_dump(mode="json"), lambda: _plan(member, asked))


def keep_checked_tasks(run: Run) -> None:
    """Call once, when the check has ended."""
    report = report_of(run)
    if report is None or not report.used:
        return
    asked, stored = TasksImport.model_validate(run.request), run.outputs.get(path=TASKS_PATH)
    commit = (run.provenance.get("code") or {}).get("commit")
    found = asked.model_dump(mode="json", include={"sandbox", "image", "limits"})
    found |= {"run": str(run.id), "left_out": len(report.left_out)}
    splits = Counter(str(task.split) for task in report.used)
    with default_storage.open(stored.key) as content:
        save_task_set(
            Membership(team=run.team, user=run.created_by or User(username="a former member"), role=Role.MEMBER),
            asked.name or "Harbor tasks",
            TASKS_PATH,
            content,
            adapter=ADAPTER.name,
            origin=_origin(run.specification.code) + (f" at {commit[:12]}" if commit else ""),
            splits=splits,
            report=found,
            evaluation_only=splits.keys() == {Split.HELD_OUT},
        )


def _plan(member: Membership, asked: TasksImport) -> Plan:
    trusted = may_use_process(member)
    code = code_of(member, asked.source, "source").model_copy(update={"confined": not trusted})
    spec = RunSpec(
        command=COMMAND,
        code=code,
        secrets=[TOKEN_SECRET] if asked.private else [],
        outputs=[REPORT_PATH, TASKS_PATH],
        grace_seconds=GRACE_SECONDS,
        rollout_runtime=Runtime(asked.sandbox),
        job=asked.model_dump(mode="json", include=set(CheckSettings.model_fields)) | {"may_build": trusted},
    )
    name = asked.name or _origin(code).rstrip("/").rpartition("/")[2].partition(".")[0][:200] or "Harbor tasks"
    run = Run(kind=RunKind.CUSTOM, name=f"Check {name}"[:200], tags=["harbor"], spec=spec.model_dump(mode="json"))
    run.request = asked.model_dump(mode="json", exclude_unset=True) | {"name": name}
    run.spending_limit, run.time_limit = spending_limit_of(member, asked), asked.time_limit
    return Plan(runs=[run])


def _origin(code: Code | None) -> str:
    return (code and (code.archive.path if code.archive else code.git_url)) or ""
