from collections.abc import Iterator

from django.db.models import QuerySet
from django.db.models.fields.json import KT

from runs.evidence.task_text import Asked, prompts_in
from runs.models import Attempt
from runs.queries.batches import BATCH, TRACE_BATCH, batches


def asked_in(attempts: QuerySet[Attempt], *, traces: bool = True) -> Iterator[Asked]:
    """The tasks of these attempts, in order of arrival."""
    rows = attempts.annotate(task=KT("grading__task"), expected=KT("grading__expected"))
    traced = ("trace__content__input", "trace__content__messages") if traces else ()
    size = TRACE_BATCH if traces and attempts.filter(has_trace=True).exists() else BATCH
    for found in batches(rows, "seq", "task_id", "task", "expected", *traced, size=size):
        for _, task_id, task, expected, *trace in found:
            yield Asked(task_id, task, expected, prompts_in(*trace) if any(trace) else ())
