"""Tries a grader on many replies. Text is compared here, and code and judges go to a worker."""

from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID

from django.db import transaction
from django.db.models import Count, Q
from django.shortcuts import get_object_or_404
from pydantic import Field

from environments.check.replies import Line, checked_grader, grade_samples, read_samples, runs_code
from environments.graders.spec import GraderSpec
from environments.queries import grader_inputs
from recipes.building.build import chosen_model
from recipes.building.choices import ModelChoice
from recipes.definition import FrozenModel, Model
from recipes.models import GraderCheck
from recipes.queries.endpoints import TRIAL_LIMIT, pinned_judges
from recipes.runtime import SANDBOX_LABEL, TRAINING_LABEL
from runs.actions.launch import wake_workers
from runs.models import Worker
from runs.protocol.fields import DollarsOrZero
from runs.protocol.spec import StoredFile
from runs.protocol.text import MAX_DEPTH, storable
from runs.queries.workers import online_workers
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Conflict, Refused, TooLarge
from teams.validation import Body, validated

MAX_REPLIES = 10_000
MAX_GRADERS = 200
FOR_MORE = "For more, use `heldout grade`."
NO_WORKER = (
    "This grader executes code or has a judge, which needs an online worker with the `train` extra and bubblewrap."
)


class CheckRequest(Body):
    replies: Annotated[
        list[dict[str, Any]],
        Field(description="Each has `reply` and `expected`, and may have its own `grader` and a known `outcome`."),
    ]
    grader: Annotated[GraderSpec | None, Field(description="By default, the one that suits the answers.")] = None
    model: Annotated[ModelChoice | None, Field(description="Its tokenizer gives `completion_ids`.")] = None
    spending_limit: Annotated[DollarsOrZero, Field(description="For its judges' tokens.")] = TRIAL_LIMIT


class Job(FrozenModel):
    """What a worker needs to run the check."""

    lines: list[Line]
    grader: GraderSpec | None
    files: list[StoredFile]
    model: Model | None
    spending_limit: Decimal = TRIAL_LIMIT


def check_grader(member: Membership, body: object, line_numbers: list[int] | None = None) -> GraderCheck:
    """Replaces the member's last check. `line_numbers` are the replies' lines in their file."""
    require_role(member, Role.MEMBER)
    try:
        request = validated(CheckRequest, storable(body))
    except RecursionError:
        raise Refused(f"The replies are nested more than {MAX_DEPTH} levels deep.", "replies") from None
    if len(request.replies) > MAX_REPLIES:
        raise TooLarge(f"A grader is tried on up to {MAX_REPLIES:,} replies at a time. {FOR_MORE}", "replies")
    grader = request.grader and checked_grader(request.grader.model_dump())
    lines = list(zip(line_numbers or range(1, len(request.replies) + 1), request.replies, strict=True))
    samples = read_samples(lines, grader)
    graders = {id(sample.grader): sample.grader for sample in samples}.values()
    if len(graders) > MAX_GRADERS:
        raise TooLarge(f"The replies may have up to {MAX_GRADERS} different graders. {FOR_MORE}", "replies")
    if not (runs_code(samples) or any(each.judges for each in graders)):
        return _replace(member, results=storable(list(grade_samples(samples))))
    files = {file.path: file for each in graders for item in grader_inputs(member.team, each) for file in item.files}
    model = chosen_model(member.team, request.model).model if files and request.model else None
    pinned = {id(each): pinned_judges(member.team, each).model_dump(mode="json") for each in graders}
    for sample, (_, row) in zip(samples, lines, strict=True):
        if row.get("grader") is not None:
            row["grader"] = pinned[id(sample.grader)]
    shared: Any = pinned.get(id(grader))
    job = Job(
        lines=lines,
        grader=shared and GraderSpec(**shared),
        files=list(files.values()),
        model=model,
        spending_limit=request.spending_limit,
    )
    check = _replace(member, worker=_worker(), job=job.model_dump(mode="json"))
    wake_workers()
    return check


def get_grader_check(member: Membership, check_id: UUID) -> GraderCheck:
    check = get_object_or_404(GraderCheck.objects.defer("job"), member=member, pk=check_id)
    if check.status == "working" and not online_workers().filter(pk=str(check.worker_id)).exists():
        check.problem = "Its worker has gone offline."
    return check


@transaction.atomic
def _replace(member: Membership, **fields: Any) -> GraderCheck:
    # Two tabs at once would otherwise both find no earlier check.
    Membership.objects.select_for_update(no_key=True).get(pk=member.pk)
    GraderCheck.objects.filter(member=member).delete()
    return GraderCheck.objects.create(member=member, **fields)


def _worker() -> Worker:
    able = online_workers().filter(draining=False, labels__has_keys=[TRAINING_LABEL, SANDBOX_LABEL])
    waiting = Count("grader_checks", filter=Q(grader_checks__job__isnull=False))
    if (worker := able.annotate(waiting=waiting).order_by("waiting").first()) is None:
        raise Conflict(NO_WORKER)
    return worker
