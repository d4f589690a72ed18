"""Looks up runs, their files and webhooks for a request. Another team's are not found."""

from decimal import Decimal
from uuid import UUID

from django.db.models import OuterRef, QuerySet, Subquery
from django.shortcuts import get_object_or_404

from runs.models import Attempt, Output, Run
from runs.models.webhook import Delivery, Webhook
from teams.models import Membership


def bare_runs_of(member: Membership) -> QuerySet[Run]:
    """Without their evidence and tallies."""
    return Run.objects.filter(team=member.team_id)


def runs_of(member: Membership) -> QuerySet[Run]:
    runs = bare_runs_of(member).select_related("worker", "created_by", "evidence")
    return runs.defer("evidence__manifest").prefetch_related("phase_tallies")


def get_run(member: Membership, run_id: UUID | str) -> Run:
    return get_object_or_404(runs_of(member), pk=run_id)


def get_output(run: Run, path: str) -> Output:
    return get_object_or_404(run.outputs, path=path)


def get_attempt(run: Run, seq: int) -> Attempt:
    return get_object_or_404(run.attempts.select_related("trace"), seq=seq)


def ancestors(run: Run, *, deleted: bool = False) -> list[Run]:
    """The runs that this one resumes, oldest first."""
    line: list[Run] = []
    while run.parent:
        run = run.parent
        line.insert(0, run)
    return [each for each in line if deleted or not each.deleted_at]


def line_cost(run: Run) -> Decimal | None:
    """What this run and all that it resumes have cost."""
    costs = [each.cost for each in (*ancestors(run, deleted=True), run) if each.cost is not None]
    return sum(costs, Decimal(0)) if run.cost is not None else None


def webhooks_of(member: Membership) -> QuerySet[Webhook]:
    """Each with `last_status`: that of its latest delivery, or None."""
    latest = Delivery.objects.filter(webhook=OuterRef("pk")).order_by("-created_at").values("status")[:1]
    return member.team.webhooks.annotate(last_status=Subquery(latest)).order_by("created_at")


def get_webhook(member: Membership, webhook_id: UUID) -> Webhook:
    return get_object_or_404(webhooks_of(member), pk=webhook_id)


def deliveries_of(webhook: Webhook) -> QuerySet[Delivery]:
    return webhook.deliveries.select_related("run").order_by("-created_at")
