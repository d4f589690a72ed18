"""A package is made on a worker, in a run of its own."""

from typing import Annotated, Self

from django.core.files.storage import default_storage
from pydantic import Field, StrictBool, model_validator

from environments.actions import store_package
from environments.packages.request import ARCHIVE_PATH, REPORT_PATH, PackageReport, PackageSettings, name_in
from recipes.actions.launch import launch_once
from recipes.plans.custom import code_of
from recipes.plans.plan import Plan, spending_limit_of
from recipes.requests import CodeSource, Limits
from runs.models import Run
from runs.protocol.fields import Label
from runs.protocol.spec import WORKER_PYTHON, RunSpec
from runs.protocol.vocabulary import RunKind, Status
from runs.queries.spending import may_use_process
from runs.runtimes.code import TOKEN_SECRET
from teams.access import require_role
from teams.models import Membership, Role, User
from teams.validation import validated

COMMAND = [WORKER_PYTHON, "-I", "-u", "-m", "environments.packages.job"]
# An install saves nothing when it is stopped.
GRACE_SECONDS = 2


class PackageRequest(PackageSettings, Limits):
    source: Annotated[CodeSource | None, Field(description="A Python project, plain files or a package's file.")] = None
    name: Label | None = None
    private: Annotated[StrictBool, Field(description=f"Give the secret {TOKEN_SECRET} to the git host.")] = False

    @model_validator(mode="after")
    def _something_to_install(self) -> Self:
        if not self.source and (self.path or not self.requirements):
            raise ValueError("needs a source for its path" if self.path else "needs requirements, a source or both")
        return self


def install_package(member: Membership, body: object, idempotency_key: str | None = None) -> Run:
    require_role(member, Role.MEMBER)
    asked = validated(PackageRequest, body)
    return launch_once(member, idempotency_key, asked.model_dump(mode="json"), lambda: _plan(member, asked))


def keep_package(run: Run) -> None:
    """Call once, when the install has ended."""
    outputs = {output.path: output for output in run.outputs.all()}
    if run.status != Status.SUCCEEDED or not outputs.keys() >= {ARCHIVE_PATH, REPORT_PATH}:
        return
    with default_storage.open(outputs[REPORT_PATH].key) as stored:
        report = PackageReport.model_validate_json(stored.read())
    asked, commit = PackageRequest.model_validate(run.request), (run.provenance.get("code") or {}).get("commit")
    source = _source_of(run.specification) + (f" at {commit[:12]}" if commit else "")
    with default_storage.open(outputs[ARCHIVE_PATH].key) as content:
        store_package(
            Membership(team=run.team, user=run.created_by or User(username="a former member"), role=Role.MEMBER),
            asked.name or report.project or _name(asked, run.specification),
            content,
            origin=", ".join(filter(None, [source, asked.path, *asked.requirements])),
            **report.model_dump(exclude={"project"}),
        )


def _plan(member: Membership, asked: PackageRequest) -> Plan:
    code = asked.source and code_of(member, asked.source, "source")
    spec = RunSpec(
        command=COMMAND,
        code=code and code.model_copy(update={"confined": not may_use_process(member)}),
        secrets=[TOKEN_SECRET] if asked.private else [],
        outputs=[REPORT_PATH, ARCHIVE_PATH],
        grace_seconds=GRACE_SECONDS,
        job={"install": asked.model_dump(mode="json", include=set(PackageSettings.model_fields))},
    )
    name = f"Install {asked.name or _name(asked, spec)}"[:200]
    run = Run(kind=RunKind.CUSTOM, name=name, tags=["package"], spec=spec.model_dump(mode="json"))
    run.request = asked.model_dump(mode="json", exclude_unset=True)
    run.spending_limit, run.time_limit = spending_limit_of(member, asked), asked.time_limit
    return Plan(runs=[run])


def _source_of(spec: RunSpec) -> str:
    return (spec.code and (spec.code.archive.path if spec.code.archive else spec.code.git_url)) or ""


def _name(asked: PackageRequest, spec: RunSpec) -> str:
    if not asked.source:
        return name_in(asked.requirements[0])
    return (asked.path or _source_of(spec)).rstrip("/").rpartition("/")[2].partition(".")[0] or "package"
