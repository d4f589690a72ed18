"""The plan of a launch, and the estimate of its time and cost.

An estimate comes from the recipe's finished runs on the same runtime, and until there is one from its qualification.
That overstates: its batches are small, and its steps are the first, when replies are at their longest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from math import ceil
from statistics import median

from django.db.models import Avg, F, Q, Sum

from recipes.compile import JobRequest, QualificationReport, Settings, default_mode, planned_attempts
from recipes.definition import Recipe
from recipes.models import ManagedRun, Sweep
from recipes.queries.availability import Availability
from recipes.requests import Launch, Limits
from runs.models import MetricPoint, Run
from runs.protocol.spec import cost_of
from runs.protocol.vocabulary import Phase, RunKind, Status
from runs.queries.comparison import comparison_of
from teams.models import Membership
from teams.refusals import Refused

SEARCHED_RUNS, USED_RUNS = 20, 5


@dataclass(frozen=True)
class Estimate:
    """Worker time and cost over all of a launch's runs."""

    seconds: float
    cost: Decimal
    price_per_hour: Decimal
    # The hardware on which the qualification measured the speeds.
    hardware: str
    # How many finished runs on that hardware it comes from. With none, it comes from the qualification.
    finished_runs: int


@dataclass
class Plan:
    """What a launch would create, with nothing saved."""

    # The run that was asked for comes first; its controls and its qualification follow.
    runs: list[Run] = field(default_factory=list)
    managed: list[ManagedRun] = field(default_factory=list)
    sweep: Sweep | None = None
    problems: list[Refused] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    estimate: Estimate | None = None
    # The held-out tasks that a custom run's comparison would have, or else the job that makes a comparison.
    compared_tasks: int | None = None
    compared: JobRequest | None = None


def spending_limit_of(member: Membership, launch: Limits) -> Decimal | None:
    return launch.spending_limit or member.team.default_spending_limit


def described_run(kind: RunKind, launch: Launch, default_name: str) -> Run:
    return Run(
        kind=kind,
        request=launch.model_dump(mode="json", exclude_unset=True),
        name=launch.name or default_name[:200],
        tags=list(dict.fromkeys(launch.tags)),
        notes=launch.notes,
    )


@dataclass(frozen=True)
class Pace:
    """In seconds. Setup is whatever does not grow with the tasks or the steps."""

    setup: float
    baseline_task: float
    evaluation_task: float
    # Of a step with the recipe's own number of attempts, on average over the steps that are asked for.
    step: float


def speeds_of(availability: Availability) -> QualificationReport | None:
    record = availability.qualification
    return QualificationReport.model_validate(record.report) if record and record.passed else None


def phase_seconds(job: JobRequest, availability: Availability) -> dict[Phase, float]:
    """Empty until the recipe has qualified."""
    speeds = speeds_of(availability)
    if speeds is None:
        return {}
    measured = Pace(speeds.setup_seconds, speeds.seconds_per_task, speeds.seconds_per_task, speeds.seconds_per_step)
    paces = _paces(_similar_runs(job, availability), job.settings.steps) or [measured]
    estimates = [_at_pace(job, pace) for pace in paces]
    return {phase: median(each[phase] for each in estimates) for phase in estimates[0]}


def estimate_of(jobs: Sequence[JobRequest], availability: Availability) -> Estimate | None:
    speeds = speeds_of(availability)
    if speeds is None:
        return None
    seconds = sum(sum(phase_seconds(job, availability).values()) for job in jobs)
    price, runs = availability.price_for(jobs[0].recipe), len(_similar_runs(jobs[0], availability))
    return Estimate(seconds, cost_of(seconds, price), price, speeds.hardware, runs)


def default_estimate(recipe: Recipe, availability: Availability) -> Estimate | None:
    settings = Settings(**recipe.defaults.model_dump())
    return estimate_of([JobRequest(recipe=recipe, mode=default_mode(recipe), settings=settings)], availability)


def _at_pace(job: JobRequest, pace: Pace) -> dict[Phase, float]:
    # An arm takes over its sweep's baseline, and the winner its arm's training.
    baseline = 0 if job.settings.sweep == "arm" else job.scored_tasks * pace.baseline_task
    seconds = {Phase.BASELINE: pace.setup + baseline}
    if job.trains:
        steps = planned_attempts(job)[Phase.TRAINING] / job.recipe.trainer.attempts_per_step
        scoring = job.scored_tasks * pace.evaluation_task
        training = (scoring if job.recipe.warm_start else 0) + steps * pace.step
        seconds |= {Phase.TRAINING: training + _validated_tasks(job) * pace.evaluation_task, Phase.EVALUATION: scoring}
    return seconds


def _validated_tasks(job: JobRequest) -> int:
    """Over the whole run, if it does not stop early."""
    if job.validation is None or job.settings.sweep == "winner":
        return 0
    return ceil(job.settings.steps / job.validation.every) * sum(job.validation_counts().values())


def _similar_runs(job: JobRequest, availability: Availability) -> list[tuple[Run, JobRequest]]:
    """The newest of those that did all their own work and come closest to the job."""
    finished = ManagedRun.objects.filter(
        recipe_id=job.recipe.id,
        recipe_digest=job.recipe.digest,
        runtime_digest=availability.runtime_digest or "",
        is_qualification=False,
        sweep=None,
        run__parent=None,
        run__status=Status.SUCCEEDED,
        run__ingested_at__isnull=False,
    )
    newest = finished.select_related("run").prefetch_related("run__phase_tallies").order_by("-run__finished_at")
    found = [(each.run, each.job) for each in newest[:SEARCHED_RUNS]]
    found = [(run, earlier) for run, earlier in found if _is_comparable(run, earlier, job)]
    best = max((_likeness(earlier, job) for _, earlier in found), default=None)
    return [(run, earlier) for run, earlier in found if _likeness(earlier, job) == best][:USED_RUNS]


def _is_comparable(run: Run, earlier: JobRequest, job: JobRequest) -> bool:
    """A run that is smaller than a qualification, when a larger one is asked for, says even less than that does."""
    theirs, ours, least = earlier.settings, job.settings, job.recipe.qualification
    enough_tasks = theirs.tasks >= min(ours.tasks, least.tasks)
    enough_steps = not job.trains or theirs.steps >= min(ours.steps, least.steps)
    alike = earlier.candidate is None and earlier.tuned_recipe.prompt == job.tuned_recipe.prompt
    stopped_early = earlier.validation and (comparison_of(run)["validation"] or {}).get("stopped_early")
    return (
        alike
        and not stopped_early
        and enough_tasks
        and enough_steps
        and _spans(run).keys() >= planned_attempts(job).keys()
    )


def _likeness(earlier: JobRequest, job: JobRequest) -> tuple[float, bool, bool]:
    """First how much of the job's size it covers. With random rewards no update is skipped, so steps take longer."""
    theirs, ours = earlier.settings, job.settings
    covered = min(theirs.tasks / ours.tasks, 1) + (min(theirs.steps / ours.steps, 1) if job.trains else 0)
    return covered, theirs.random_rewards == ours.random_rewards, theirs.overrides == ours.overrides


def _spans(run: Run) -> dict[str, float]:
    """From each phase's first event to its last."""
    timed = [(tally.phase, tally.first_at, tally.last_at) for tally in run.phase_tallies.all()]
    return {phase: (last - first).total_seconds() for phase, first, last in timed if first and last}


def _paces(runs: list[tuple[Run, JobRequest]], steps: int) -> list[Pace]:
    """Steps get quicker as replies get shorter. So the first `steps` count, and any more go as the last half did."""
    points = MetricPoint.objects.filter(series__run__in=[run for run, _ in runs], series__name="step_seconds")
    sums = points.values("series__run").annotate(
        whole=Sum("value"),
        early=Sum("value", filter=Q(step__lte=steps), default=0),
        late=Avg("value", filter=Q(step__gt=F("series__run__final_step") / 2), default=0),
    )
    by_run = {row["series__run"]: row for row in sums}
    paces = []
    for run, job in runs:
        spans = _spans(run)
        assert run.started_at and run.finished_at
        training = by_run.get(run.id, {"whole": 0, "early": 0, "late": 0})
        asked = training["early"] + max(steps - job.settings.steps, 0) * training["late"]
        batch = job.tuned_recipe.trainer.attempts_per_step / job.recipe.trainer.attempts_per_step
        before, after = spans[Phase.BASELINE], spans.get(Phase.EVALUATION, 0)
        scoring = before + after * ((2 if job.recipe.warm_start else 1) + _validated_tasks(job) / job.scored_tasks)
        setup = max((run.finished_at - run.started_at).total_seconds() - scoring - training["whole"], 0)
        paces.append(Pace(setup, before / job.scored_tasks, after / job.scored_tasks, asked / steps / batch))
    return paces
