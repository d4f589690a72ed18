"""What teams use of the quotas that the operator has set, and which runs those hold back."""

from collections.abc import Iterable
from dataclasses import dataclass

from django.db.models import Count, Expression, IntegerField, Q, QuerySet, Sum
from django.db.models.fields.json import KT
from django.db.models.functions import Cast, Coalesce

from runs.models import Run
from runs.protocol.vocabulary import Status
from teams.models import Membership, Quota, Team
from teams.refusals import Conflict, Refused


@dataclass(frozen=True)
class Use:
    runs: int
    gpus: int


def teams_with_quotas(member: Membership) -> QuerySet[Team]:
    """Owners of the operator's team see every team, and everybody else their own."""
    teams = Team.objects.order_by("name")
    return teams if member.team.is_operator and member.is_owner else teams.filter(pk=member.team_id)


def quota_of(team: Team) -> Quota:
    return Quota.objects.filter(team=team).first() or Quota(team=team)


def gpus_of(run: Run) -> int:
    spec = run.spec or {}
    return int(spec.get("gpus", 0) * spec.get("nodes", 1))


def gpu_count() -> Expression:
    """`gpus_of`, in a query."""
    return Cast(KT("spec__gpus"), IntegerField()) * Coalesce(Cast(KT("spec__nodes"), IntegerField()), 1)


def use_of(team: Team) -> Use:
    """A run counts from its claim until its last process is known to be gone."""
    held = team.runs.filter(released_at=None, worker__isnull=False)
    return Use(**held.aggregate(runs=Count("id"), gpus=Sum(gpu_count(), default=0)))


def lock_quotas() -> None:
    """Held until the transaction ends, so that two workers cannot both take the last of a quota."""
    list(Quota.objects.select_for_update().order_by("pk"))


def quota_problems(team: Team, runs: Iterable[Run]) -> list[Refused]:
    """For runs that could never start, whatever else has ended."""
    never = (_never_fits(quota_of(team), gpus) for gpus in {gpus_of(run) for run in runs})
    return [Conflict(sentence) for sentence in never if sentence]


def quota_wait(run: Run) -> str | None:
    """Why its team's quota keeps a queued run from starting now."""
    quota = Quota.objects.filter(team=run.team_id).first()
    if quota is None or run.worker_id:
        return None
    use, gpus = use_of(quota.team), gpus_of(run)
    if never := _never_fits(quota, gpus):
        return f"Waiting for a larger quota. {never}"
    if quota.runs is not None and use.runs >= quota.runs:
        return f"Waiting for the team's quota, which allows {_count(quota.runs, 'run')} at once."
    if quota.gpus is None or not gpus:
        return None
    free = quota.gpus - use.gpus
    if gpus > free:
        return f"Waiting for the team's quota: it needs {_count(gpus, 'GPU')}, with {use.gpus} of {quota.gpus} in use."
    # Or a stream of smaller runs could overtake a large one for ever.
    queued = quota.team.runs.filter(status=Status.QUEUED, worker=None, held_for=None).alias(gpus=gpu_count())
    larger = queued.filter(
        Q(waits_for=None) | Q(waits_for__concluded_at__isnull=False), gpus__range=(free + 1, quota.gpus)
    )
    if (larger.filter(created_at__lt=run.created_at) if run.created_at else larger).exists():
        return "Waiting for its turn: the rest of the team's quota is kept for an earlier run that needs more GPUs."
    return None


def _never_fits(quota: Quota, gpus: int) -> str | None:
    if quota.runs == 0:
        return "The operator's quota for this team allows no runs."
    if quota.gpus is not None and gpus > quota.gpus:
        return f"This needs {_count(gpus, 'GPU')}, and the operator's quota for this team is {quota.gpus} at once."
    return None


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
