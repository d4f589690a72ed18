"""The choice of a checkpoint by its validation score. The job follows this rule, and the evidence check repeats it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from math import fsum
from operator import attrgetter
from statistics import fmean

from pydantic import ValidationError

from runs.evidence.comparison import Unavailable, Validation, ValidationPoint
from runs.evidence.record import Record
from runs.evidence.sides import Side, split_key
from runs.evidence.statistics import score_interval
from runs.evidence.wording import choice_text, counted, some_of
from runs.protocol.manifest import JobManifest, ResultRow, ValidationPlan
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Phase

SELECTION_CHECK = "The checkpoint was chosen on validation tasks"


def validation_point(step: int, scores: list[float], errors: int, by_reward: bool) -> ValidationPoint:
    """`scores` has the mean of each task that has a result."""
    score, interval = fmean(scores) if scores else None, score_interval(scores, by_reward)
    return ValidationPoint(step=step, score=score, interval=interval, tasks=len(scores), errors=errors)


class Selection:
    def __init__(self, plan: ValidationPlan, steps: int) -> None:
        self.plan, self._steps = plan, steps
        self.points: list[ValidationPoint] = []
        # The step of the best checkpoint so far. Of equals, the first.
        self.best: int | None = None
        self._best_rank = (0.0, 0.0)
        self._without_gain = 0
        self._by_reward = False

    @property
    def next_step(self) -> int | None:
        """The step to validate next. None when training is to end: after its last step, or for lack of a gain."""
        last = self.points[-1].step if self.points else 0
        if last >= self._steps or self._without_gain == self.plan.patience:
            return None
        return min(last + self.plan.every, self._steps)

    @property
    def chosen(self) -> int:
        return self.best if self.plan.keep == "best" and self.best is not None else self.points[-1].step

    def add(self, step: int, side: Side) -> ValidationPoint:
        self._by_reward |= side.has_scored
        values = [[each.value(self._by_reward) for each in attempts] for attempts in side.tasks.values()]
        known = [found for own in values if (found := [value for value in own if value is not None])]
        attempts, judged = sum(map(len, values)), [value for own in known for value in own]
        self.points.append(validation_point(step, list(map(fmean, known)), attempts - len(judged), self._by_reward))
        # A checkpoint with no result says nothing, and so does not use up any patience.
        if judged:
            # An error counts as the worst result here, so that no checkpoint wins by what is missing.
            worst = fsum(judged) + (attempts - len(judged)) * min(0, *judged)
            self._rank(step, (worst / attempts, fsum(each.reward or 0 for each in side.attempts()) / attempts))
        return self.points[-1]

    def _rank(self, step: int, rank: tuple[float, float]) -> None:
        self._without_gain += 1
        if self.best is None or rank > self._best_rank:
            self.best, self._best_rank, self._without_gain = step, rank, 0

    def summary(self) -> Validation:
        return Validation(
            measure="reward" if self._by_reward else "pass_rate",
            keep=self.plan.keep,
            patience=self.plan.patience,
            chosen_step=self.chosen,
            stopped_early=self.points[-1].step < self._steps,
            points=self.points,
        )


def plan_of(job: JobManifest) -> ValidationPlan | None:
    """A qualification has a plan of its own. The manifest may be a stranger's."""
    stated = job.settings.get("validation") or job.recipe.get("validation")
    try:
        return ValidationPlan.model_validate(stated) if stated and job.mode == "train_and_compare" else None
    except ValidationError:
        return None


class SelectionAudit:
    """Reads the validation rows one checkpoint at a time, and then watches the training rows for their tasks."""

    def __init__(
        self, record: Record, job: JobManifest, rows: Iterable[ResultRow], is_held_out: Callable[[ResultRow], bool]
    ) -> None:
        self._record, self._job, self._is_held_out = record, job, is_held_out
        plan, steps = plan_of(job), job.settings.get("steps")
        self.selection = Selection(plan, steps) if plan and isinstance(steps, int) else None
        self._planned = set(job.selection.task_ids if job.selection else ())
        self._texts: set[str] = set()
        self._held_out: set[str] = set()
        self._trained: set[str] = set()
        self._off_plan = ""
        self._attempts: int | None = None
        for step, own in groupby(rows, attrgetter("step")):
            self._add(step, Side(map(self._noted, own)))

    @property
    def applies(self) -> bool:
        return bool(self.selection or self._job.selection or self._off_plan)

    def summary(self) -> Validation | None:
        return self.selection.summary() if self.selection else None

    def watch_training(self, rows: Iterable[ResultRow]) -> Iterator[ResultRow]:
        for row in rows:
            if row.task_id in self._planned or (self._texts and _text_of(row) in self._texts):
                self._trained.add(row.task_id)
            yield row

    def check(self, evaluation: Side) -> str:
        job, selection = self._job, self.selection
        if self._off_plan:
            raise Unavailable("evidence_mismatch", f"Validation did not follow its plan at {self._off_plan}.")
        if selection is None or job.selection is None or selection.next_step is not None or not selection.points:
            raise Unavailable("missing_evidence", "Some of the validation that the recipe plans is not recorded.")
        # An arm of a sweep is scored on validation tasks throughout, and gets no verdict.
        if self._held_out and not job.is_part_of_sweep:
            raise Unavailable("held_out_leak", f"The checkpoint was chosen on held-out {some_of(self._held_out)}.")
        staged = {task for stage in (*self._record.stages, *job.stages) for task in stage.task_ids}
        if trained := self._trained | (staged & self._planned):
            raise Unavailable("evidence_mismatch", f"Training and validation both have {some_of(trained)}.")
        chosen, loaded = selection.chosen, getattr(job.phases.get(Phase.EVALUATION), "adapter_sha256", None)
        if evaluation.steps != {chosen} or loaded is None or job.selection.weights.get(chosen) != loaded:
            raise Unavailable("evidence_mismatch", f"Validation chose step {chosen:,}, but another was evaluated.")
        tasks = counted(len(self._planned), "validation task")
        return f"{choice_text(selection.summary())} None of the {tasks} was trained on or is held out."

    def _noted(self, row: ResultRow) -> ResultRow:
        if text := _text_of(row):
            self._texts.add(text)
        if self._is_held_out(row):
            self._held_out.add(row.task_id)
        return row

    def _add(self, step: int | None, side: Side) -> None:
        attempts = sum(bool(each.outcome) for each in side.attempts())
        self._attempts = self._attempts or attempts
        same_tasks = attempts == self._attempts and {split_key(key)[1] for key in side.tasks} == self._planned
        if self.selection and step is not None and step == self.selection.next_step and same_tasks:
            self.selection.add(step, side)
        elif not self._off_plan:
            self._off_plan = f"step {step}"


def _text_of(row: ResultRow) -> str | None:
    return digest_of(row.grading.task) if row.grading and row.grading.task is not None else None
