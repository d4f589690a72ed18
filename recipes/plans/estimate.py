"""Time and cost, from the speeds that a recipe's qualification measured."""

from recipes.compile import JobRequest, Settings, default_mode, planned_attempts
from recipes.definition import Recipe
from recipes.plans.plan import Estimate
from recipes.qualification_report import QualificationReport
from recipes.queries.availability import Availability
from runs.protocol.billing import cost_of
from runs.protocol.vocabulary import Phase


def speeds_of(availability: Availability) -> QualificationReport | None:
    record = availability.qualification
    return QualificationReport.model_validate(record.report) if record and record.passed else None


def phase_seconds(job: JobRequest, speeds: QualificationReport) -> dict[Phase, float]:
    scoring = job.settings.tasks * speeds.seconds_per_task
    # An arm takes over its sweep's baseline, and the winner its arm's training.
    seconds = {Phase.BASELINE: speeds.setup_seconds + (0 if job.settings.sweep == "arm" else scoring)}
    if job.trains:
        steps = planned_attempts(job)[Phase.TRAINING] / job.recipe.trainer.attempts_per_step
        warm_start = scoring if job.recipe.warm_start else 0
        seconds |= {Phase.TRAINING: warm_start + steps * speeds.seconds_per_step, Phase.EVALUATION: scoring}
    return seconds


def estimate_of(jobs: list[JobRequest], availability: Availability) -> Estimate | None:
    speeds = speeds_of(availability)
    if speeds is None:
        return None
    seconds = sum(sum(phase_seconds(job, speeds).values()) for job in jobs)
    price = availability.price_for(jobs[0].recipe)
    return Estimate(seconds, cost_of(seconds, price), price, speeds.hardware)


def default_estimate(recipe: Recipe, availability: Availability) -> Estimate | None:
    settings = Settings(**recipe.defaults.model_dump())
    return estimate_of([JobRequest(recipe=recipe, mode=default_mode(recipe), settings=settings)], availability)
