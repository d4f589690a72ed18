"""The evidence check. Pages, exports and the offline verifier all get their comparison from `assess`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from runs.evidence.comparison import Check, Comparison, SideRow, Trust, Unavailable, WarningCode
from runs.evidence.explanation import Training
from runs.evidence.looks import Level, level_of
from runs.evidence.managed import (
    WARM_START_CHECK,
    Audit,
    Regrade,
    Regrader,
    Skipped,
    check_warm_start,
    warm_start_score,
)
from runs.evidence.mix import Mix
from runs.evidence.pairing import Pairing, pair, require_same_settings, require_shared_tasks
from runs.evidence.record import Record, ResultLine
from runs.evidence.selection import SELECTION_CHECK, SelectionAudit
from runs.evidence.sides import Side
from runs.evidence.statistics import ALPHA
from runs.evidence.teachers import TEACHERS_CHECK, check_teachers, named_teachers, teacher_rows
from runs.evidence.verdict import transfer_of
from runs.evidence.wording import WARNINGS, counted, put_in_words, some_of, unavailable
from runs.protocol.fields import MAX_DOLLARS
from runs.protocol.manifest import GRADING_RULES, JobManifest, ResultRow
from runs.protocol.vocabulary import Phase, RunKind, Status

# One phase's attempts, in order of arrival.
Rows = Callable[[Phase], Iterable[ResultLine]]
# "late" is for results that lack some which were sent after they were sealed.
Harm = Literal["missing", "changed", "late"]
# The sealed files that are no longer as they were, by their path in the bundle.
Damage = Mapping[str, Harm]

FILES_CHECK = "Sealed files are unchanged"
HASHES_CHECK = "Hashes match the manifest"
GRADES_CHECK = "Saved answers, graded again, agree"


@dataclass(frozen=True)
class Assessment:
    comparison: Comparison
    # These are None when the rows were not read, or could not be paired.
    baseline: Side | None = None
    training: Training | None = None
    pairing: Pairing | None = None
    # The held-out attempts after a warm start, once they have passed the check.
    warm_start: Side | None = None


def assess(
    record: Record, rows: Rows, regrader: Regrader, damage: Damage | None = None, omitted: Collection[str] = ()
) -> Assessment:
    """Reads every row once. Memory grows with the held-out attempts, and not with training."""
    assessment = damaged(damage) if damage else _assess(record, rows, regrader, omitted)
    if record.job and record.job.grading_rules != GRADING_RULES:
        assessment.comparison.regraded_by = GRADING_RULES
    return assessment


def _assess(record: Record, rows: Rows, regrader: Regrader, omitted: Collection[str]) -> Assessment:
    checks, run = _Checks(), record.run
    managed = run.kind == RunKind.MANAGED
    checks.make(FILES_CHECK, lambda: files_checked(omitted))
    if managed and record.job is None and run.status == Status.SUCCEEDED:
        checks.make(HASHES_CHECK, _no_manifest)
    if checks.failure:
        return Assessment(unavailable(checks.failure, None, checks.made))
    if run.status != Status.SUCCEEDED:
        cause = Unavailable("not_finished", f"This run's status is {run.status}.")
        return Assessment(unavailable(cause, None if managed else "self_reported", checks.made))
    # A managed job's manifest accounts for every result.
    if not managed:
        checks.make("No held-out result was rejected or lost", lambda: _none_lost(record))
    if checks.failure:
        return Assessment(unavailable(checks.failure, "self_reported", checks.made))
    job = record.job if managed else None
    regrade = regrader(job) if job else None
    audit = Audit(record, job, regrade) if job else None
    reading = _Reading(record, rows, audit)
    reading.check(checks)
    if job:
        _check_teaching(checks, record, job, reading.baseline, regrade)
    trust: Trust | None = "self_reported" if not managed else None if checks.failure else "verified"
    absence = _validation_only(job) or reading.absence()
    failure = (checks.failure or absence) if managed else (absence or checks.failure)
    if failure:
        return Assessment(unavailable(failure, trust, checks.made), reading.baseline, reading.training)
    mix = Mix(pair(reading.baseline, reading.evaluation), job.members("guards") if job else (), managed=managed)
    level = level_of(reading.evaluation, record.declared_step, record.earlier)
    comparison = judge(mix, level, reading.training.reward_rose())
    comparison.trust, comparison.checks = trust, checks.made
    comparison.validation = reading.choice.summary() if reading.choice else None
    if audit:
        audit.allow_for_limit(comparison, mix.whole)
        comparison.sampling = audit.sampling()
    note_models(comparison, (job, Phase.BASELINE), (job, Phase.EVALUATION))
    warm_start = _credit(comparison, job, mix.overall) if job else None
    trained = _trained(job, reading.training)
    comparison.transfer = transfer_of(mix.overall, comparison.alpha or ALPHA, trained, warm_start)
    if audit and (other_grades := audit.other_grades()):
        comparison.warnings.append(other_grades)
    return Assessment(comparison, reading.baseline, reading.training, mix.whole, warm_start)


def _check_teaching(
    checks: "_Checks", record: Record, job: JobManifest, baseline: Side, regrade: Regrade | None
) -> None:
    if job.warm_start or (job.mode == "train_and_compare" and job.recipe.get("warm_start")):
        same_rules = regrade if job.grading_rules == GRADING_RULES else None
        checks.make(WARM_START_CHECK, lambda: check_warm_start(record, job, baseline, same_rules))
    if job.teachers or named_teachers(job):
        checks.make(TEACHERS_CHECK, lambda: check_teachers(job))


def files_checked(omitted: Collection[str]) -> str:
    """`omitted` are the signed files that were pruned, or left out of an export."""
    if not omitted:
        return "Results, traces, log and outputs have the hashes that were signed."
    absent = some_of(list(omitted))
    return f"Those that are present have the hashes that were signed. Absent, and so not checked: {absent}."


def _trained(job: JobManifest | None, training: Training) -> set[str] | None:
    """A resumed run has not all the training attempts, and a warm start has none, so the recipe counts too."""
    plan = job.recipe.get("harnesses") if job and job.mode == "train_and_compare" else None
    planned = plan.get("training") if isinstance(plan, dict) else None
    names = [*training.harnesses, *(planned if isinstance(planned, list) else [])]
    return {name for name in names if isinstance(name, str)} or None


def note_models(comparison: Comparison, *sides: tuple[JobManifest | None, Phase]) -> None:
    """The judges and endpoints behind the two sides, each of which is a phase of a run."""
    judges, rows = set(), []
    codes: dict[WarningCode, bool] = defaultdict(bool)
    scores = {Phase.BASELINE: comparison.baseline_score, Phase.EVALUATION: comparison.evaluation_score}
    for (job, phase), (side, score) in zip(sides, scores.items(), strict=True):
        if job is None:
            continue
        training, held_out = ({pair[index] for pair in job.judges()} for index in (0, 1))
        judges |= held_out
        codes["trained_against_judge"] |= job.mode == "train_and_compare" and bool(training & held_out)
        if serving := getattr(job.phases.get(phase), "serving", None):
            each = 1000 * min(serving.cost / serving.attempts, MAX_DOLLARS)
            rows.append(SideRow(**dict(serving), phase=side, score=score, cost_per_thousand=each))
            codes["endpoint_unchecked"] |= serving.served is not None
            codes["endpoint_temperature"] |= serving.own_temperature
    comparison.judges, comparison.sides = sorted(judges) or None, rows or None
    comparison.warning_codes += [code for code, applies in codes.items() if applies]


def _credit(comparison: Comparison, job: JobManifest, pairing: Pairing) -> Side | None:
    """Notes the training that was not this run's GRPO. Returns the attempts after a warm start."""
    if job.candidate:
        comparison.warning_codes.append("training_data_unchecked")
    warm, comparison.teachers = None, teacher_rows(job)
    if job.warm_start:
        warm = Side(job.warm_start.results).only(pairing.baseline.tasks)
        sides = (pairing.baseline, warm, pairing.evaluation)
        comparison.warm_start = warm_start_score(job.warm_start.examples, *sides, comparison.alpha or ALPHA)
    put_in_words(comparison)
    return warm


def _validation_only(job: JobManifest | None) -> Unavailable | None:
    """The best of several scores looks better than it is, so none of them may pass for a verdict."""
    if job and job.is_part_of_sweep:
        return Unavailable("validation_only", "It is part of a sweep, and only the winner meets the held-out tasks.")
    return None


def damaged(damage: Damage) -> Assessment:
    if changed := [path for path, state in damage.items() if state == "changed"]:
        cause = Unavailable("evidence_mismatch", f"Changed since it was sealed: {some_of(changed)}.")
    elif "missing" not in damage.values():
        cause = Unavailable("missing_evidence", "Held-out results were sent after the run had ended and was sealed.")
    else:
        cause = Unavailable(
            "missing_evidence", f"Lost in whole or in part since it was sealed: {some_of(list(damage))}."
        )
    return Assessment(unavailable(cause, None, [Check(name=FILES_CHECK, result="failed", detail=cause.detail)]))


def judge(mix: Mix, level: Level, reward_rose: bool = False) -> Comparison:
    comparison, evaluation = mix.judge(level, reward_rose), mix.whole.evaluation
    comparison.look, comparison.earlier = level.look, level.earlier
    comparison.step, comparison.looks = evaluation.step, max(len(evaluation.steps), 1)
    put_in_words(comparison)
    return comparison


class _Checks:
    def __init__(self) -> None:
        self.made: list[Check] = []
        self.failure: Unavailable | None = None

    def make(self, name: str, check: Callable[[], str]) -> None:
        try:
            self.made.append(Check(name=name, result="passed", detail=check()))
        except Skipped as skipped:
            self.made.append(Check(name=name, result="skipped", detail=str(skipped)))
        except Unavailable as failure:
            self.made.append(Check(name=name, result="failed", detail=failure.detail))
            self.failure = self.failure or failure


class _Reading:
    """One pass over a run's rows. Training comes last, so that its task ids need not be kept."""

    def __init__(self, record: Record, rows: Rows, audit: Audit | None) -> None:
        self._record, self._audit = record, audit
        watch: Callable[[Iterable[ResultRow]], Iterator[ResultRow]] = audit.watch if audit else iter
        self.baseline = Side(watch(rows(Phase.BASELINE)))
        self.evaluation = Side(watch(rows(Phase.EVALUATION)), last_look=True)
        # Earlier evidence keeps the verdict that it had.
        if not audit and record.checkpoints_mixed is not None and self.baseline.tasks and self.evaluation.tasks:
            self.baseline.drop_restarts(self.evaluation.attempts_per_task())
        self.choice: SelectionAudit | None = None
        training = watch(rows(Phase.TRAINING))
        if audit and record.job:
            self.choice = SelectionAudit(record, record.job, watch(rows(Phase.VALIDATION)), self._is_held_out)
            training = self.choice.watch_training(training)
        self.training = Training(training, self._is_held_out)

    def check(self, checks: _Checks) -> None:
        audit, sides = self._audit, {Phase.BASELINE: self.baseline, Phase.EVALUATION: self.evaluation}
        if audit:
            checks.make(HASHES_CHECK, audit.hashes)
            checks.make("Every planned task is present", lambda: audit.completeness(sides))
        checks.make("Baseline and evaluation share their tasks", self._same_tasks)
        checks.make("No held-out task was trained on", self._no_leak)
        checks.make("Baseline and evaluation share their settings", self._same_settings)
        checks.make(GRADES_CHECK, audit.grades if audit else _self_reported)
        checks.make("The evaluated adapter is the saved one", audit.adapter if audit else _self_reported)
        if (choice := self.choice) and choice.applies:
            checks.make(SELECTION_CHECK, lambda: choice.check(self.evaluation))

    def absence(self) -> Unavailable | None:
        if not self.baseline.tasks:
            return Unavailable("no_baseline", "Report the untrained model's attempts with the phase baseline.")
        if self.evaluation.tasks:
            return None
        if self._audit:
            return Unavailable("no_evaluation", "This run scored the base model only. Train and compare for a verdict.")
        return Unavailable("no_evaluation", "Report the trained model's attempts with the phase evaluation.")

    def _is_held_out(self, row: ResultRow) -> bool:
        return self.evaluation.ever_had(row.task_id) or bool(self._audit and self._audit.asks_a_held_out_task(row))

    def _require_both_sides(self) -> None:
        if self.absence() or (self._audit and not self._audit.compares):
            raise Skipped("The run does not have both a baseline and an evaluation.")

    def _same_tasks(self) -> str:
        self._require_both_sides()
        if self._audit:
            self._audit.same_tasks()
        require_shared_tasks(self.baseline, self.evaluation)
        shared = sum(task_id in self.evaluation.tasks for task_id in self.baseline.tasks)
        return f"{counted(shared, 'task')} in both phases."

    def _same_settings(self) -> str:
        self._require_both_sides()
        require_same_settings(self.baseline, self.evaluation)
        if self._audit is None:
            return "The same harnesses and attempts per task. Prompt, decoding and grader are the program's own affair."
        self._audit.same_settings()
        return "The same prompt, decoding, grader, harnesses and attempts per task."

    def _no_leak(self) -> str:
        record = self._record
        if record.job and record.job.candidate:
            self._no_known_leak()
            raise Skipped(WARNINGS["training_data_unchecked"])
        staged = {
            task for stage in (*record.stages, *(record.job.stages if record.job else [])) for task in stage.task_ids
        }
        shown = {task for each in record.job.teachers.values() for task in each.task_ids} if record.job else set()
        if leaked := self.training.leaked | set(filter(self.evaluation.ever_had, staged | shown)):
            cause = f"Training and evaluation both have {some_of(leaked)}."
            hint = "" if self._audit else " If these ids are row numbers, give each split its own prefix."
            raise Unavailable("held_out_leak", cause + hint)
        self._no_known_leak()
        if not self.evaluation.tasks or not (self.training.attempts or staged):
            raise Skipped("The run does not report both training and evaluation attempts.")
        earlier = (
            ", or in the runs that this one resumes" if any(s.run_id != record.run.id for s in record.stages) else ""
        )
        taught = {task for stage in record.stages if stage.kind == "supervised" for task in stage.task_ids}
        warm = f", in the warm start's {counted(len(taught), 'task')}" if taught else ""
        warm += f", in the {counted(len(shown), 'task')} that a teacher was given" if shown else ""
        return f"None appears in {counted(self.training.attempts, 'training attempt')}{warm}{earlier}."

    def _no_known_leak(self) -> None:
        for leak in self._record.leaks:
            tasks = f"{counted(leak.tasks, 'held-out task')} (such as {some_of(leak.task_ids[:1])})"
            if leak.run_id == self._record.run.id:
                raise Unavailable("held_out_leak", f"Training has the text of {tasks} under other ids.")
            raise Unavailable("held_out_leak", f"These weights come from run {leak.run_id}, which trained on {tasks}.")


def _none_lost(record: Record) -> str:
    if record.results_lost is None:
        raise Skipped("This evidence was sealed without a count of them.")
    if record.results_lost:
        raise Unavailable(
            "missing_evidence",
            f"The console rejected or lost {counted(record.results_lost, 'event')} that could be held-out results, so "
            "what it has may not be the final model's. The run's rejected events give the causes. A program that "
            "evaluates more than once must give each evaluation its own step.",
        )
    if record.checkpoints_mixed:
        raise Unavailable(
            "different_settings",
            "The tasks were evaluated more than once, and no steps say which results are the final model's. "
            "Give each evaluation its own step, and the last one counts.",
        )
    return "No event that could have been one was rejected."


def _no_manifest() -> str:
    raise Unavailable("missing_evidence", "The job left no readable manifest.")


def _self_reported() -> str:
    raise Skipped("The run is self-reported, so Heldout has neither its grader nor a record of its weights.")
