"""A team's spending, and what would block a launch. A preview lists those problems, and a launch refuses on them."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal

from django.conf import settings
from django.db.models import F, Q, QuerySet, Subquery, Sum
from django.db.models.functions import Greatest
from django.utils import timezone

from runs.models import Charge, Run
from runs.protocol.spec import money_text
from runs.protocol.vocabulary import RunKind, Runtime
from runs.queries.clusters import find_cluster, placement_problems
from runs.queries.quotas import Use, quota_of, quota_problems, use_of
from runs.queries.workers import lacks, limit_problem, online_workers
from teams.models import Membership, Quota, Team
from teams.queries import secret_names
from teams.refusals import Conflict, Forbidden, Refused


@dataclass(frozen=True)
class Spending:
    month: date
    budget: Decimal | None
    # The operator's, where the budget is the team's own.
    quota: Decimal | None
    spent: Decimal
    # What the runs that may still have a process could yet spend.
    reserved: Decimal

    @property
    def cap(self) -> Decimal | None:
        return min((each for each in (self.budget, self.quota) if each is not None), default=None)

    @property
    def cap_name(self) -> str:
        is_quota = self.quota is not None and self.quota == self.cap
        return "the operator's monthly quota" if is_quota else "the team's monthly budget"

    @property
    def committed(self) -> Decimal:
        return self.spent + self.reserved

    @property
    def available(self) -> Decimal | None:
        return None if self.cap is None else max(self.cap - self.committed, Decimal(0))


@dataclass(frozen=True)
class Standing:
    """A team's quota, beside what it uses."""

    team: Team
    quota: Quota
    spending: Spending
    use: Use


def this_month() -> date:
    return timezone.now().date().replace(day=1)


def charges_of(team: Team) -> QuerySet[Charge]:
    return Charge.objects.filter(Q(run__team=team) | Q(team=team)).select_related("run", "worker").order_by("-id")


def reserving_runs(team: Team) -> QuerySet[Run]:
    return Run.objects.filter(team=team, released_at=None, spending_limit__isnull=False)


def spending_of(team: Team) -> Spending:
    month = this_month()
    charges = charges_of(team).filter(month=month).order_by().values("month").annotate(total=Sum("amount"))
    unspent = Sum(Greatest(F("spending_limit") - F("cost"), Decimal(0)))
    reservations = reserving_runs(team).values("team").annotate(total=unspent)
    # One statement, so that money which moves from reserved to spent meanwhile is counted exactly once.
    totals = Team.objects.annotate(
        spent=Subquery(charges.values("total")), reserved=Subquery(reservations.values("total"))
    )
    spent, reserved, quota = totals.values_list("spent", "reserved", "quota__monthly_spending").get(pk=team.pk)
    return Spending(month, team.monthly_budget, quota, spent or Decimal(0), reserved or Decimal(0))


def standing_of(team: Team) -> Standing:
    return Standing(team, quota_of(team), spending_of(team), use_of(team))


def may_use_process(member: Membership, cluster: str | None = None) -> bool:
    """Whether the member's code may run with the worker's own rights, which reach every team's data."""
    if (found := find_cluster(cluster)) and found.definition.isolates_jobs:
        return True
    opened = settings.ALLOW_PROCESS_RUNTIME
    return opened == "1" or (member.team.is_operator and (member.is_owner or opened == "operator"))


def blockers(member: Membership, runs: list[Run]) -> list[Refused]:
    executed = [run for run in runs if run.kind != RunKind.EXTERNAL]
    problems = [problem for run in executed for problem in _access_problems(member, run)]
    # A qualification that the others wait for has a limit of its own. They share the one that was asked for.
    awaited = {run.waits_for_id for run in executed}
    if sharing := [run for run in executed if run.id not in awaited]:
        problems += _limit_problems(sharing)
    problems += budget_problems(member.team, _reserved(executed)) + quota_problems(member.team, executed)
    return list({problem.message: problem for problem in problems}.values())


def budget_problems(team: Team, amount: Decimal) -> list[Refused]:
    spending = spending_of(team)
    if spending.cap is None or spending.available is None or amount <= spending.available:
        return []
    sentence = (
        f"This reserves ${money_text(amount)}, but ${money_text(spending.available)} of {spending.cap_name} of "
        f"${money_text(spending.cap)} is left: ${money_text(spending.spent)} is spent and "
        f"${money_text(spending.reserved)} is reserved by other runs."
    )
    return [Conflict(sentence, "spending_limit")]


def _reserved(runs: list[Run]) -> Decimal:
    return sum((run.spending_limit or Decimal(0) for run in runs), Decimal(0))


def _access_problems(member: Membership, run: Run) -> list[Refused]:
    spec = run.specification
    problems = placement_problems(spec)
    if run.is_users_command and spec.runtime == Runtime.PROCESS and not may_use_process(member, spec.cluster):
        sentence = "A plain process can read whatever the worker can, so it is for owners of the operator's team only."
        problems.append(Forbidden(f"{sentence} Choose bubblewrap or docker.", "runtime"))
    known = secret_names(member.team)
    problems += [
        Refused(f"The team has no secret named {name}.", "secrets") for name in spec.secrets if name not in known
    ]
    return problems


def _limit_problems(runs: list[Run]) -> list[Refused]:
    """The runs of one launch differ only in their shares, so the smallest decides."""
    run = min(runs, key=lambda each: each.spending_limit or 0)
    if run.spending_limit is None:
        return [Refused("Set a spending limit: this team has no default one.", "spending_limit")]
    spec = run.specification
    if run.time_limit is not None and run.time_limit < (least := spec.shortest_seconds):
        sentence = f"{run.time_limit} seconds are too few for a grace period of {spec.grace_seconds} seconds."
        return [Refused(f"{sentence} Allow at least {least}, or shorten the grace period.", "time_limit")]
    able = [worker for worker in online_workers(spec.cluster) if not lacks(spec, worker)]
    problems = [limit_problem(run, worker, _reserved(runs)) for worker in able]
    # One worker that can keep the limits is enough; with none that fits, the run waits and says so.
    return [problem for problem in problems[:1] if problem] if all(problems) else []
