"""A run's validation curve, while it runs and afterwards."""

from math import ceil

from django.core.cache import cache
from django.db.models import Avg, Case, F, FloatField, Value, When
from django.db.models.functions import Coalesce
from pydantic import BaseModel

from runs.evidence.comparison import Measure, ValidationPoint
from runs.evidence.selection import validation_point
from runs.models import Run, StepTally
from runs.protocol.vocabulary import Outcome, Phase

MOST_POINTS = 200
CACHE_SECONDS = 24 * 3600


class ValidationCurve(BaseModel):
    measure: Measure
    # Of the checkpoint that met the held-out tasks. Null until a recipe's evidence has been checked.
    chosen_step: int | None
    # One for each step that was validated, and a sample of them where there are more than 200.
    points: list[ValidationPoint]


def validation_curve(run: Run) -> ValidationCurve:
    if sealed := hasattr(run, "evidence") and run.evidence.comparison.get("validation"):
        return ValidationCurve.model_validate(sealed)
    tallies = run.step_tallies.filter(phase=Phase.VALIDATION)
    # A checkpoint's score moves while its attempts arrive.
    steps = list(tallies.filter(in_progress=0).order_by("-step").values_list("step", flat=True))
    shown = tallies.filter(step__in=steps[:: ceil(len(steps) / MOST_POINTS) or 1]).order_by("step")
    by_reward = bool(steps) and tallies.filter(scored__gt=0).exists()
    keys = {f"validation:{run.id}:{each.step}:{each.attempts}:{by_reward}": each for each in shown}
    known = cache.get_many(keys)
    new = {key: _point(run, tally, by_reward) for key, tally in keys.items() if key not in known}
    cache.set_many(new, CACHE_SECONDS)
    points = sorted((known | new).values(), key=lambda point: point.step)
    return ValidationCurve(measure="reward" if by_reward else "pass_rate", chosen_step=None, points=points)


def _point(run: Run, tally: StepTally, by_reward: bool) -> ValidationPoint:
    """Attempts at one task are not independent, so the interval is over the tasks' means."""
    grade = Case(When(outcome=Outcome.PASSED, then=Value(1.0)), When(outcome=Outcome.FAILED, then=Value(0.0)))
    value = Coalesce(F("reward"), grade, output_field=FloatField()) if by_reward else grade
    attempts = run.attempts.filter(phase=Phase.VALIDATION, step=tally.step).exclude(outcome=Outcome.ERROR)
    means = attempts.values("environment", "task_id").annotate(mean=Avg(value)).values_list("mean", flat=True)
    return validation_point(tally.step, [mean for mean in means if mean is not None], tally.errors, by_reward)
