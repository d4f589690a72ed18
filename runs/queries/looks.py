"""Which of a team's runs were scored on the same held-out tasks."""

from typing import Any

from django.db.models import Count, Q, QuerySet, Sum

from runs.evidence.comparison import Earlier, EarlierRun
from runs.models import Look, LookKey, Run
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import UNFINISHED, Phase, RunKind, Status
from runs.queries.access import ancestors
from runs.queries.comparison import comparison_of
from teams.models import Team

LISTED_RUNS = 50


def earlier_looks(run: Run) -> Earlier:
    """The looks that other runs have taken by now at this one's tasks."""
    if not hasattr(run, "look"):
        return Earlier()
    others = _sharing_tasks(run.look).filter(count__gt=0).exclude(run__in=[run, *_interrupted(run)])
    latest = others.order_by("-run__created_at").values_list(
        "run_id", "run__created_at", "count", "run__evidence__verdict", "run__deleted_at"
    )
    listed = [
        EarlierRun(id=str(run_id), launched_at=at, looks=count, verdict=verdict, deleted=bool(deleted_at))
        for run_id, at, count, verdict, deleted_at in latest[:LISTED_RUNS]
    ]
    return Earlier(**others.aggregate(runs=Count("run"), looks=Sum("count", default=0)), latest=listed[::-1])


def other_scorings(run: Run) -> int | None:
    """The team's other runs on these held-out tasks. Later ones count too: this may be the best of them."""
    if not (hasattr(run, "evidence") and hasattr(run, "look")):
        return None
    return _sharing_tasks(run.look).exclude(run=run).count()


def named_earlier_runs(run: Run) -> list[tuple[dict[str, Any], str | None]]:
    """Those that its comparison lists, each with its name if the team still has it. A bundle holds no names."""
    listed = (comparison_of(run)["earlier"] or {}).get("latest", [])
    ids = [] if run.kind == RunKind.IMPORTED else [each["id"] for each in listed]
    names = {str(key): name for key, name in run.team.runs.filter(pk__in=ids).values_list("id", "name")}
    return [(each, names.get(each["id"])) for each in listed]


def looks_before(team: Team, planned: list[Run]) -> int:
    """The looks that will have been taken before the last of a launch's, those of runs under way included."""
    compared = [run for run in planned if _will_look(run.spec, run.plan)]
    if not compared:
        return 0
    environment = environment_of(compared[0].spec)
    newest = Look.objects.filter(run__team=team, environment=environment).order_by("run__created_at").last()
    taken = _sharing_tasks(newest).aggregate(looks=Sum("count", default=0))["looks"] if newest else 0
    under_way = team.runs.filter(kind=RunKind.MANAGED, status__in=UNFINISHED).exclude(look__count__gt=0)
    to_come = sum(
        _will_look(spec, plan) and environment_of(spec) == environment
        for spec, plan in under_way.values_list("spec", "plan")
    )
    return taken + to_come + len(compared) - 1


def environment_of(spec: dict[str, Any] | None) -> str | None:
    """For a recipe's run on its held-out tasks. A qualification and the arms of a sweep are scored on others."""
    job = (spec or {}).get("job", {})
    if "recipe" not in job or job.get("qualification") or job["settings"].get("sweep") in ("baseline", "arm"):
        return None
    return digest_of(job["recipe"]["environment"])


def _will_look(spec: dict[str, Any] | None, plan: dict[str, int]) -> bool:
    return bool(plan.get(Phase.EVALUATION) and environment_of(spec))


def _sharing_tasks(look: Look) -> QuerySet[Look]:
    """Ids may be the row numbers of unrelated sets, so they count only where one of the runs reported no text."""
    shared = LookKey.objects.filter(key__in=look.keys.values("key"))
    if look.has_text:
        shared = shared.filter(Q(is_id=False) | Q(look__has_text=False))
    others = Look.objects.filter(run__team=look.run.team_id, pk__in=shared.values("look"))
    return others.exclude(run__kind=RunKind.IMPORTED)


def _interrupted(run: Run) -> list[Run]:
    """The runs that this one carries on to the final step that they declared, and whose first number it takes.

    One that got there had its own chance, unless it was a recipe's, whose weights are then only scored again.
    """

    def scored_at_the_end(each: Run) -> bool:
        evaluated = each.attempts.filter(phase=Phase.EVALUATION)
        return (evaluated if run.kind == RunKind.MANAGED else evaluated.filter(step=run.final_step)).exists()

    if run.final_step is None or not scored_at_the_end(run):
        return []
    cut_short = (each for each in ancestors(run) if each.status != Status.SUCCEEDED)
    return [each for each in cut_short if run.kind == RunKind.MANAGED or not scored_at_the_end(each)]
