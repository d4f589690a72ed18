"""Plans a sweep. All its runs exist from the launch on, so the whole of its limit is reserved at once."""

from decimal import ROUND_DOWN, Decimal
from itertools import product
from math import prod
from uuid import UUID

from recipes.compile import JobRequest
from recipes.definition import Recipe, setting_text
from recipes.models import ManagedRun, Sweep
from recipes.plans.managed import asked_job, launch_problems, managed_run, note_estimate, wait_for_qualification
from recipes.plans.plan import Plan, described_run, estimate_of, spending_limit_of
from recipes.queries.availability import availability_on
from recipes.requests import MAX_ARMS, RecipeLaunch
from runs.models import Run
from runs.protocol.spec import PRECISION
from runs.protocol.vocabulary import RunKind
from teams.models import Membership
from teams.refusals import Refused, refuse_all

HELD_FOR = {
    "arm": "Waiting for the sweep's baseline.",
    "winner": "Waiting for the sweep's arms, of which the best is then scored on the held-out tasks.",
}


def plan_sweep(member: Membership, launch: RecipeLaunch) -> Plan:
    asked = asked_job(member.team, launch)
    recipe, availability = asked.recipe, availability_on(asked.recipe, launch.cluster, launch.nodes)
    problems = launch_problems(launch, asked, availability)
    validation = launch.settings.validation_tasks or min(asked.settings.tasks, _largest_validation_count(recipe))
    if obstacles := _obstacles(launch, recipe, validation):
        refuse_all([*obstacles, *problems])
    jobs = _jobs(asked, launch, validation)
    sweep = Sweep(team=member.team, name=launch.name or f"Sweep of {recipe.id}")
    plan = Plan(problems=problems, sweep=sweep, compared=asked)
    for job in jobs:
        run = described_run(RunKind.MANAGED, launch, sweep.name)
        run.name = f"{sweep.name[:100]}, {_part_name(job, launch)}"[:200]
        run.held_for, run.time_limit = HELD_FOR.get(job.settings.sweep or ""), launch.time_limit
        plan.runs.append(run)
        plan.managed.append(managed_run(run, job, availability))
    # So whoever launched it can find the sweep from the run that they were given.
    sweep.id = plan.runs[0].id
    for managed in plan.managed:
        managed.sweep = sweep
    if limit := spending_limit_of(member, launch):
        _share(limit, plan.runs)
    plan.estimate = estimate_of(jobs, availability)
    plan.notes.append(
        f"This sweep has {len(jobs) - 2} arms, a baseline and the winner's run, which share the spending limit. "
        f"The winner is chosen on {validation:,} validation tasks, and only it is scored on the held-out tasks."
    )
    note_estimate(plan)
    if availability.launchable and not availability.available:
        wait_for_qualification(plan, recipe, availability)
    return plan


def _largest_validation_count(recipe: Recipe) -> int:
    """Every environment needs some, and one that has fewer than were asked for gives all."""
    counts = [each.environment.most_for_validation for each in recipe.by_environment(guards=False).values()]
    return max(counts) if all(counts) else 0


def _obstacles(launch: RecipeLaunch, recipe: Recipe, validation: int) -> list[Refused]:
    problems = []
    if (arms := prod(map(len, launch.settings.values.values()))) > MAX_ARMS:
        sentence = f"These values make {arms:,} combinations, and a sweep has at most {MAX_ARMS} arms."
        problems.append(Refused(sentence, "settings.overrides"))
    if launch.controls.any:
        sentence = "A sweep takes no controls. Add them to a later launch with the winner's values."
        problems.append(Refused(sentence, "controls"))
    if not 0 < validation <= (most := _largest_validation_count(recipe)):
        sentence = f"{recipe.tasks_label} has {most:,} validation tasks, too few for this sweep."
        problems.append(Refused(sentence, "settings.validation_tasks"))
    if _has_seen_validation_tasks(recipe):
        sentence = "This recipe starts from an adapter that may have been trained on the validation tasks."
        problems.append(Refused(f"{sentence} Start from a sweep's winner, or from the base model.", "recipe"))
    return problems


def _has_seen_validation_tasks(recipe: Recipe) -> bool:
    def sources(of: Recipe) -> set[tuple[str, str]]:
        return {(each.environment.adapter, each.environment.name) for each in of.by_environment(guards=False).values()}

    adapter = recipe.model.adapter
    while adapter:
        earlier = ManagedRun.objects.get(run=UUID(adapter.run)).job
        if not earlier.keeps_validation_apart and sources(earlier.recipe) & sources(recipe):
            return True
        adapter = earlier.recipe.model.adapter
    return False


def _jobs(asked: JobRequest, launch: RecipeLaunch, validation: int) -> list[JobRequest]:
    """The winner's comes first: it is the run that answers the launch. It gets its values when it is chosen."""
    baseline = asked.with_settings(sweep="baseline", tasks=validation, overrides={})
    values = launch.settings.values
    choices = [dict(zip(values, each, strict=True)) for each in product(*values.values())]
    return [
        asked.with_settings(sweep="winner", overrides={}),
        baseline.model_copy(update={"mode": "evaluate"}),
        *(asked.with_settings(sweep="arm", tasks=validation, overrides=choice) for choice in choices),
    ]


def _part_name(job: JobRequest, launch: RecipeLaunch) -> str:
    values = launch.settings.values
    varied = (f"{name} {setting_text(own)}" for name, own in job.settings.overrides.items() if len(values[name]) > 1)
    return ", ".join(varied) or str(job.settings.sweep)


def _share(limit: Decimal, runs: list[Run]) -> None:
    """Divides the limit by the time that each run should need, or equally if that is not known."""
    needs = [
        Decimal(sum(run.estimate.values()) + run.specification.shortest_seconds) * run.specification.nodes
        for run in runs
    ]
    shares = [(limit * need / sum(needs)).quantize(PRECISION, ROUND_DOWN) for need in needs]
    shares[0] += limit - sum(shares)
    if not all(shares):
        raise Refused(f"This limit is too small to share among {len(runs)} runs.", "spending_limit")
    for run, share in zip(runs, shares, strict=True):
        run.spending_limit = share
