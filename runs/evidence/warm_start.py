"""The score after a warm start. It splits a run's gain in two, so that GRPO gets no credit for what it was given."""

from runs.evidence.comparison import Unavailable, WarmStartScore
from runs.evidence.managed import Regrade
from runs.evidence.pairing import pair
from runs.evidence.record import Record
from runs.evidence.sides import Side
from runs.evidence.verdict import gain_of
from runs.evidence.wording import counted, some_of
from runs.protocol.manifest import JobManifest, WarmStartRecord
from runs.protocol.vocabulary import Outcome, Phase

WARM_START_CHECK = "The warm start was scored like the baseline"


def check_warm_start(record: Record, job: JobManifest, baseline: Side, regrade: Regrade | None) -> str:
    warm = job.warm_start
    if warm is None:
        raise Unavailable("missing_evidence", "The recipe has a warm start, but the manifest has no score after it.")
    if not any(stage.kind == "supervised" and stage.run_id == warm.run_id and stage.task_ids for stage in job.stages):
        raise Unavailable("missing_evidence", "The manifest does not list the tasks that the warm start trained on.")
    _check_adapter(record, warm)
    if warm.conditions != getattr(job.phases.get(Phase.BASELINE), "conditions", None):
        raise Unavailable("different_settings", "The warm start was scored under other settings than the baseline.")
    if differing := _attempts(Side(warm.results)) ^ _attempts(baseline):
        tasks = some_of({task_id for task_id, *_ in differing})
        raise Unavailable("different_tasks", f"The warm start and the baseline differ in their attempts at {tasks}.")
    if misgraded := _misgraded(warm, baseline, regrade):
        raise Unavailable("evidence_mismatch", f"Grading the warm start again gives another result for {misgraded}.")
    return f"{counted(len(warm.results), 'attempt')} with {warm.adapter.path}, SHA-256 {warm.adapter.sha256[:16]}."


def warm_start_score(examples: int, baseline: Side, warm: Side, evaluation: Side, alpha: float) -> WarmStartScore:
    return WarmStartScore(
        examples=examples, supervised=gain_of(pair(baseline, warm), alpha), grpo=gain_of(pair(warm, evaluation), alpha)
    )


def _check_adapter(record: Record, warm: WarmStartRecord) -> None:
    stored = next((output for output in record.outputs if output.path == warm.adapter.path), None)
    if stored is None:
        raise Unavailable("missing_evidence", "The warm start's adapter is not among the run's outputs.")
    if stored.sha256 != warm.adapter.sha256:
        raise Unavailable("evidence_mismatch", f"The warm start that was scored is not the saved {stored.path}.")


def _attempts(side: Side) -> set[tuple[str, int, str | None, int]]:
    """With each task's count, so that a repeated attempt shows."""
    return {(task_id, len(tries), each.harness, each.number) for task_id, tries in side.tasks.items() for each in tries}


def _misgraded(warm: WarmStartRecord, baseline: Side, regrade: Regrade | None) -> str:
    wrong = set()
    for row in warm.results:
        if row.outcome in (None, Outcome.ERROR):
            continue
        expected = {each.expected for each in baseline.tasks[row.task_id]} - {None}
        if row.grading is None or expected - {row.grading.expected} or (regrade and regrade(row) != row.outcome):
            wrong.add(row.task_id)
    return some_of(wrong)
