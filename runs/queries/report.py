from functools import partial

from runs.evidence.assessment import Assessment
from runs.evidence.record import Record
from runs.evidence.report import render_report, shown_tasks
from runs.models import Run
from runs.queries.results import results_of


def report_of(run: Run, record: Record, assessment: Assessment, signer: str) -> bytes:
    return render_report(record, assessment, partial(results_of, run, task_ids=shown_tasks(assessment)), signer)
