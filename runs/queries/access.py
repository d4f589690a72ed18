"""The only ways from a request to a run or its files. Another team's are not found."""

from uuid import UUID

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from runs.models import Attempt, Output, Run
from teams.models import Membership


def bare_runs_of(member: Membership) -> QuerySet[Run]:
    """Without their evidence and tallies, which `runs.queries.lists` adds to one page of them."""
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
