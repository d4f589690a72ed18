"""The only ways from a request to a run or its files. Another team's are not found."""

from uuid import UUID

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from runs.models import Attempt, Output, Run
from teams.models import Membership, User

# As text, because every open page of a run asks each second, and building the query costs more than running it.
_GLIMPSE = """
    SELECT id, status, created_at, concluded_at, plan, task_target, parent_id, final_step,
        events_accepted, events_rejected, last_seq, not_finite, log_size
    FROM runs_run WHERE id = %s AND team_id IN (SELECT team_id FROM teams_membership WHERE user_id = %s)
"""


def runs_of(member: Membership) -> QuerySet[Run]:
    runs = Run.objects.filter(team=member.team).select_related("worker", "created_by", "evidence")
    return runs.defer("evidence__manifest", "evidence__task_sample").prefetch_related("phase_tallies")


def get_run(member: Membership, run_id: UUID | str) -> Run:
    return get_object_or_404(runs_of(member), pk=run_id)


def glimpse_run(user: User, run_id: UUID) -> Run | None:
    """A run of any of the user's teams, with only the columns that say how far it has come."""
    return next(iter(Run.objects.raw(_GLIMPSE, [run_id, user.pk])), None)


def get_bare_run(member: Membership, run_id: UUID | str) -> Run:
    """With only its id and kind."""
    return get_object_or_404(Run.objects.only("kind"), pk=run_id, team=member.team_id)


def get_output(run: Run, path: str) -> Output:
    return get_object_or_404(run.outputs, path=path)


def get_attempt(run: Run, seq: int) -> Attempt:
    return get_object_or_404(run.attempts.select_related("trace"), seq=seq)
