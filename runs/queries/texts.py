"""The task and the reply of an attempt, from its grading or else from its trace."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import Any, NamedTuple

from django.db.models import QuerySet
from django.db.models.fields.json import KT

from runs.evidence.task_text import TaskText, prompts_in
from runs.models import Attempt, Run
from runs.protocol.conversation import conversation_in
from runs.protocol.events import Grading
from runs.queries.results import BATCH, TRACE_BATCH, batches

# A list or a report shows no more of a text than this.
SHOWN_CHARACTERS = 400
# A spreadsheet takes little more in one cell.
MOST_CELL_CHARACTERS = 32_000
INPUT_BATCH = 250


class Exchange(NamedTuple):
    """What an attempt's trace says was asked, and the model's last reply."""

    task: str | None
    reply: str | None


def exchanges_of(run: Run, seqs: Iterable[int], length: int = SHOWN_CHARACTERS) -> dict[int, Exchange]:
    """By `seq`, for those that have a trace. They stand in for a `grading` that a program did not report."""
    found, rest = {}, iter(seqs)
    while batch := list(islice(rest, TRACE_BATCH)):
        for seq, trace in run.attempts.filter(seq__in=batch).values_list("seq", "trace__content"):
            if trace:
                task = next(iter(prompts_in(trace.get("input"), trace.get("messages"))), None)
                replies = [turn.text for turn in conversation_in(trace) if turn.is_reply and not turn.subagent]
                found[seq] = Exchange(task and task[:length], replies[-1][:length] if replies else None)
    return found


def with_texts(run: Run, attempts: list[Attempt]) -> list[Attempt]:
    """Gives each of a list's attempts its `task` and, where its grading has no task, its `reply`."""
    tasks = {each.seq: (each.grading or {}).get("task") for each in attempts}
    exchanges = exchanges_of(run, (each.seq for each in attempts if each.has_trace and not tasks[each.seq]))
    for each in attempts:
        task = tasks[each.seq]
        exchange = exchanges.get(each.seq, Exchange(task and task[:SHOWN_CHARACTERS], None))
        each.task = exchange.task
        each.reply = exchange.reply
    return attempts


def with_exchanges(run: Run, rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Results in which the trace's texts fill the grading's `task` and, if nothing was graded, its `answer`."""
    while batch := list(islice(rows, TRACE_BATCH)):
        lacking = [row["seq"] for row in batch if not (row["grading"] or {}).get("task")]
        exchanges = exchanges_of(run, lacking, MOST_CELL_CHARACTERS)
        for row in batch:
            if exchange := exchanges.get(row["seq"]):
                grading = Grading.model_construct(**row["grading"] or {})
                answer = exchange.reply if grading.is_only_a_hash else grading.answer
                row["grading"] = vars(grading) | {"task": exchange.task, "answer": answer}
            yield row


def task_texts(attempts: QuerySet[Attempt], *, traces: bool = True) -> Iterator[TaskText]:
    """The tasks of these attempts, in order of arrival. A group's attempts come together, and are given once."""
    traced: tuple[str, ...] = ()
    size = BATCH
    if traces and attempts.filter(has_trace=True).exists():
        traced = ("trace__content__input", "trace__content__messages")
        size = TRACE_BATCH if attempts.filter(trace__content__has_key="messages").exists() else INPUT_BATCH
    rows = attempts.annotate(text=KT("grading__task"), expected=KT("grading__expected"))
    found = (
        row[1:] for batch in batches(rows, "seq", "task_id", "text", "expected", *traced, size=size) for row in batch
    )
    for (task_id, task, expected, *trace), _ in groupby(found):
        yield TaskText(task_id, task, expected, prompts_in(*trace) if any(trace) else ())
