"""Harbor task folders are checked on a worker, and become a task set."""

from collections import Counter
from typing import Annotated

from django.core.files.storage import default_storage
from pydantic import Field, StrictBool

from environments.actions import save_task_set
from environments.adapters.harbor import ADAPTER
from environments.episodes import Split
from environments.harbor.task import REPORT_PATH, TASKS_PATH, CheckSettings
from environments.harnesses.offer import sandbox_fields, sandbox_labels
from environments.queries import report_of
from recipes.actions.launch import launch_once
from recipes.plans.custom import code_of
from recipes.plans.plan import Plan, spending_limit_of
from recipes.requests import CodeSource, Limits
from runs.models import Run
from runs.protocol.fields import Label
from runs.protocol.spec import WORKER_PYTHON, Code, RunSpec
from runs.protocol.vocabulary import RunKind
from runs.queries.spending import may_use_process
from runs.runtimes.code import TOKEN_SECRET
from teams.access import require_role
from teams.models import Membership, Role, User
from teams.validation import validated

COMMAND = [WORKER_PYTHON, "-I", "-u", "-m", "environments.harbor.check"]
# The check saves nothing when it is stopped.
GRACE_SECONDS = 2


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
    found = asked.model_dump(mode="json", include={"sandbox", "image", "secrets", "limits"})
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
        secrets=[*asked.secrets, *([TOKEN_SECRET] if asked.private else [])],
        outputs=[REPORT_PATH, TASKS_PATH],
        grace_seconds=GRACE_SECONDS,
        requires=sandbox_labels(asked.sandbox),
        **sandbox_fields(asked.sandbox),
        job=asked.model_dump(mode="json", include=set(CheckSettings.model_fields)) | {"may_build": trusted},
    )
    name = asked.name or _origin(code).rstrip("/").rpartition("/")[2].partition(".")[0][:200] or "Harbor tasks"
    run = Run(kind=RunKind.CUSTOM, name=f"Check {name}"[:200], tags=["harbor"], spec=spec.model_dump(mode="json"))
    run.request = asked.model_dump(mode="json", exclude_unset=True) | {"name": name}
    run.spending_limit, run.time_limit = spending_limit_of(member, asked), asked.time_limit
    return Plan(runs=[run])


def _origin(code: Code | None) -> str:
    return (code and (code.archive.path if code.archive else code.git_url)) or ""
