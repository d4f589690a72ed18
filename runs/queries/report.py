from collections.abc import Iterator

from runs.evidence.assessment import Assessment
from runs.evidence.record import Record, ResultLine
from runs.evidence.report import render_report, shown_tasks
from runs.models import Run
from runs.protocol.spec import as_typed
from runs.protocol.vocabulary import Phase, RunKind
from runs.queries.asked import with_exchanges
from runs.queries.results import result_values


def report_of(run: Run, record: Record, assessment: Assessment, signer: str) -> bytes:
    shown = run.attempts.filter(task_id__in=shown_tasks(assessment))

    def rows(phase: Phase) -> Iterator[ResultLine]:
        return map(ResultLine.model_validate, with_exchanges(run, result_values(shown.filter(phase=phase))))

    return render_report(record, assessment, rows, signer)


def public_name(run: Run) -> str:
    """For whoever is outside the team. A run that was given no name has its command line, which may hold a secret."""
    is_unnamed = run.kind == RunKind.CUSTOM and run.name == as_typed(run.specification.command)
    return f"Custom run {run.id.hex[:8]}" if is_unnamed else run.name
