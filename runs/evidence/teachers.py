"""Holds a manifest's account of its teachers to its recipe, its stages and its warm start."""

from runs.evidence.comparison import TeacherRow, Unavailable
from runs.protocol.manifest import JobManifest

TEACHERS_CHECK = "The teachers and their tasks are on record"


def named_teachers(job: JobManifest) -> dict[str, str]:
    """By the recipe's table. The recipe may be a stranger's, and hold anything."""
    tables = {name: job.recipe.get(name) for name in ("warm_start", "distillation") if job.mode == "train_and_compare"}
    return {name: str(each["teacher"]) for name, each in tables.items() if isinstance(each, dict) and "teacher" in each}


def check_teachers(job: JobManifest) -> str:
    named = named_teachers(job)
    if named.keys() - job.teachers.keys():
        raise Unavailable("missing_evidence", "The recipe has a teacher, but the manifest has no record of it.")
    if named != {stage: record.model for stage, record in job.teachers.items()}:
        raise Unavailable("evidence_mismatch", "The teacher that is on record is not the recipe's.")
    if record := job.teachers.get("warm_start"):
        run_id, examples = (job.warm_start.run_id, job.warm_start.examples) if job.warm_start else (None, None)
        taught = {
            task
            for stage in job.stages
            if stage.run_id == run_id and stage.kind == "supervised"
            for task in stage.task_ids
        }
        counts = record.rollouts
        if not (counts and examples == counts.kept <= counts.passed <= counts.tried - counts.errors):
            raise Unavailable("evidence_mismatch", "The teacher's counts do not fit the warm start's examples.")
        if taught - set(record.task_ids):
            raise Unavailable("evidence_mismatch", "The warm start learnt tasks that its teacher did not try.")
    return "The manifest names the recipe's teachers, and the leak check covers every task that they were given."


def teacher_rows(job: JobManifest) -> list[TeacherRow] | None:
    rows = [TeacherRow(**dict(each), stage=stage, tasks=len(each.task_ids)) for stage, each in job.teachers.items()]
    return sorted(rows, key=lambda row: row.stage == "distillation") or None
