"""Evaluations that have no step. They may be samples of one model, or the scores of several checkpoints."""

from collections import defaultdict
from collections.abc import Collection
from operator import attrgetter
from typing import Any

from django.db.models import Avg, Case, Count, F, FloatField, Max, Min, Q, QuerySet, Sum, When

from heldout.protocol import TENSORBOARD_SOURCE
from runs.actions.ingest.tallies import COUNTER_OF
from runs.evidence.statistics import sign_flip_bound
from runs.models import Attempt, PhaseTally, Run
from runs.protocol.events import Event, TaskCompleted, TaskEvent
from runs.protocol.vocabulary import Outcome, Phase, RunKind

# For a bound on the p-value. Samples of one model fall below it about twice in a thousand runs.
PASSES_DIFFER = 0.02
_SCORE = Case(
    When(outcome=Outcome.PASSED, then=1.0),
    When(outcome=Outcome.FAILED, then=0.0),
    When(outcome=Outcome.SCORED, then=F("reward")),
    output_field=FloatField(),
)


class EvaluationOrder:
    """Follows a batch's events in their order. The caller holds the run's lock, and saves its `trained_after`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # Evaluation events with no step, by the training that they came after.
        self._unstepped: dict[int, list[TaskEvent]] = defaultdict(list)
        self._disputed_steps: set[int | None] = set()

    def note(self, event: Event, *, is_new: bool) -> None:
        if is_new and _shows_training(event):
            self._run.trained_after = self._run.last_seq
        elif is_new and event.kind != "metric" and event.phase == Phase.EVALUATION and event.step is None:
            self._unstepped[self._run.trained_after].append(event)

    def note_rejected(self, event: TaskEvent) -> None:
        if isinstance(event, TaskCompleted) and event.phase == Phase.EVALUATION:
            self._disputed_steps.add(event.step)

    def save(self) -> None:
        """Call once the batch's attempts and tallies are stored. A recipe's manifest accounts for its results."""
        if self._run.kind == RunKind.MANAGED:
            return
        if self._unstepped:
            _keep_the_last(self._run, *self._unstepped.popitem())
        if self._disputed_steps:
            _mark_mixed(self._run, self._disputed_steps)


def _shows_training(event: Event) -> bool:
    # TensorBoard's files are written late, so their place among the other events says nothing.
    if event.kind == "metric" and event.phase is None and event.source != TENSORBOARD_SOURCE:
        return any(name == "loss" or name.startswith("train") for name in event.values)
    return event.phase == Phase.TRAINING


def _keep_the_last(run: Run, trained_after: int, since: Collection[TaskEvent]) -> None:
    """Starts the evaluation's figures afresh if a process scores a task again, and there was training in between.

    `since` are the batch's evaluation events that came after that training.
    """
    tally = run.phase_tallies.get(phase=Phase.EVALUATION)
    if trained_after <= tally.after_seq:
        return
    before = _unstepped(run).filter(seq__gt=tally.after_seq, seq__lte=trained_after).exclude(outcome=None)
    same = ("task_id", "environment", "harness", "source")
    scored = before.filter(task_id__in={event.task_id for event in since}).values_list(*same)
    if set(map(attrgetter(*same), since)).isdisjoint(scored):
        return
    rewarded = Q(reward__isnull=False) & ~Q(outcome=Outcome.ERROR)
    last = _unstepped(run).filter(seq__gt=trained_after)
    counts = last.aggregate(
        **{counter: Count("seq", filter=Q(outcome=outcome)) for outcome, counter in COUNTER_OF.items()},
        in_progress=Count("seq", filter=Q(outcome=None)),
        rewarded=Count("seq", filter=rewarded),
        reward_sum=Sum("reward", filter=rewarded, default=0.0),
    )
    earlier = tally.earlier_attempts + tally.attempts - sum(counts[counter] for counter in COUNTER_OF.values())
    PhaseTally.objects.filter(pk=tally.pk).update(**counts, earlier_attempts=earlier, after_seq=trained_after)


def _mark_mixed(run: Run, steps: Collection[int | None]) -> None:
    """Withdraws the evaluation's figures, if they are of one of these steps."""
    for tally in run.phase_tallies.filter(phase=Phase.EVALUATION):
        if tally.step in steps:
            PhaseTally.objects.filter(pk=tally.pk).update(mixed=True)


def check_unstepped(run: Run) -> None:
    """Withdraws the figures of a run that has ended, if its attempts with no step may not be the final model's."""
    tally = run.phase_tallies.filter(phase=Phase.EVALUATION, step=None, mixed=False).first()
    if tally and (_came_early(run) or (not tally.after_seq and _passes_differ(run))):
        _mark_mixed(run, {None})


def _came_early(run: Run) -> bool:
    """Attempts with no step count as the last, but here training went on, and a step was evaluated after them."""
    last = _unstepped(run).aggregate(seq=Max("seq", default=0))["seq"]
    return last <= run.trained_after and run.attempts.filter(phase=Phase.EVALUATION, seq__gt=last).exists()


def _passes_differ(run: Run) -> bool:
    """Whether repeated passes over the tasks look like different checkpoints.

    They do if the last scores unlike the others, or if they outnumber the baseline's and nothing shows that training
    was over.
    """
    tasks = _by_task(_unstepped(run))
    repeated = tasks.filter(repeats__gt=1).aggregate(
        tasks=Count("repeats"),
        passes=Min("repeats"),
        start=Min("first"),
        first_ends=Max("first"),
        last_begins=Min("last"),
    )
    if 2 * repeated["tasks"] <= tasks.count() or repeated["first_ends"] > repeated["last_begins"]:
        return False
    is_last = Q(seq__gte=repeated["last_begins"])
    changes = tasks.annotate(change=Avg(_SCORE, filter=is_last) - Avg(_SCORE, filter=~is_last))
    differences = [row["change"] for row in changes.iterator() if row["change"]]
    baseline = _by_task(run.attempts.filter(phase=Phase.BASELINE)).aggregate(most=Max("repeats"))["most"]
    outnumber = baseline and repeated["passes"] > baseline and not 0 < run.trained_after < repeated["start"]
    return bool(outnumber) or sign_flip_bound(differences) < PASSES_DIFFER


def _unstepped(run: Run) -> QuerySet[Attempt]:
    return run.attempts.filter(phase=Phase.EVALUATION, step=None)


def _by_task(attempts: QuerySet[Attempt]) -> QuerySet[Any, Any]:
    tasks = attempts.values("task_id", "environment", "harness")
    return tasks.annotate(repeats=Count("seq"), first=Min("seq"), last=Max("seq"))
