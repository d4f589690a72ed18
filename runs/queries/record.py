"""What a bundle will say of a run whose ingestion has ended."""

import json
from typing import Any

from django.core.files.storage import default_storage
from django.db.models import Count, Max, Min, Q
from django.utils import timezone

from heldout.protocol import without_arguments
from runs.evidence.bundle.layout import output_files
from runs.evidence.record import OutputEntry, Record, RunFacts
from runs.models import Run
from runs.protocol.manifest import MANIFEST_PATH, JobManifest, Stage
from runs.protocol.spec import money_text
from runs.protocol.text import storable
from runs.protocol.vocabulary import MAIN_PHASES, Phase, RunKind
from runs.queries.access import ancestors
from runs.queries.sealed import public_name

# A variable's value may be a credential, and a storage key means nothing elsewhere.
_PRIVATE: dict[str, Any] = {
    "env": True,
    "resume": True,
    "code": {"archive": {"key"}},
    "inputs": {"__all__": {"files": {"__all__": {"key"}}}},
}


def record_of(run: Run) -> Record:
    outputs = {output.path: output for output in run.outputs.all()}
    counts = dict(run.attempts.values_list("phase").annotate(Count("id")))
    job = _job_manifest(run) if run.kind == RunKind.MANAGED else None
    facts = {name: getattr(run, name) for name in RunFacts.model_fields} | {"id": str(run.id), "name": public_name(run)}
    return Record(
        sealed_at=timezone.now(),
        run=RunFacts.model_validate(facts),
        attempts={phase: counts.get(phase, 0) for phase in Phase if phase in MAIN_PHASES or phase in counts},
        results_lost=run.results_lost + run.batch_refused,
        checkpoints_mixed=run.phase_tallies.filter(Q(mixed=True) | Q(after_seq__gt=0)).exists(),
        outputs=[
            OutputEntry(path=path, file=file, size=outputs[path].size, sha256=outputs[path].sha256)
            for path, file in output_files(list(outputs)).items()
        ],
        stages=_stages(run, job),
        job=job,
    )


def provenance_of(run: Run, record: Record) -> dict[str, Any]:
    spec = run.specification if run.spec else None
    if spec and run.kind == RunKind.CUSTOM:
        # An argument may be a credential too.
        setup = spec.setup_command and without_arguments(spec.setup_command)
        spec = spec.model_copy(update={"command": without_arguments(spec.command), "setup_command": setup})
    return {
        "specification": spec and spec.model_dump(mode="json", exclude=_PRIVATE) | {"env": sorted(spec.env)},
        "worker": run.provenance,
        "job": record.job and record.job.provenance,
        "resumes": [str(ancestor.id) for ancestor in ancestors(run)],
        "cost": None if run.cost is None else money_text(run.cost),
    }


def _job_manifest(run: Run) -> JobManifest | None:
    output = run.outputs.filter(path=MANIFEST_PATH).first()
    if output is None:
        return None
    try:
        with default_storage.open(output.key) as stored:
            return JobManifest.model_validate(storable(json.load(stored)))
    except (FileNotFoundError, ValueError, RecursionError):
        return None


def _stages(run: Run, job: JobManifest | None) -> list[Stage]:
    """The job's own account, and every task that an ancestor trained on, even after its last checkpoint."""
    stages = list(job.stages) if job else []
    for ancestor in ancestors(run):
        training = ancestor.attempts.filter(phase=Phase.TRAINING)
        stated = {task for stage in stages if stage.run_id == str(ancestor.id) for task in stage.task_ids}
        if unstated := set(training.values_list("task_id", flat=True).distinct()) - stated:
            steps = training.aggregate(first_step=Min("step", default=0), last_step=Max("step", default=0))
            kind = "resumed" if ancestor.parent_id else "grpo"
            stages.append(
                Stage.model_validate({"kind": kind, "run_id": str(ancestor.id), "task_ids": sorted(unstated)} | steps)
            )
    return stages
