"""The task and the reply of an attempt, from its grading or else from its trace."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, pairwise
from typing import Any, NamedTuple

from django.db.models import QuerySet
from django.db.models.fields.json import KT

from runs.evidence.task_text import TaskText, prompts_in, shared_start
from runs.models import Attempt, Run
from runs.protocol.conversation import TraceMessage, as_text, conversation_in, with_short_marks
from runs.protocol.events import Grading
from runs.queries.results import BATCH, TRACE_BATCH, batches, trace_value

# A list or a report shows no more of a text than this.
SHOWN_CHARACTERS = 400
# A spreadsheet takes little more in one cell.
MOST_CELL_CHARACTERS = 32_000
INPUT_BATCH = 250
# Of an opening that tasks share, a list keeps at most this much before the place where they differ.
LEAD_CHARACTERS = 32
LISTED_CHARACTERS = 160
NEIGHBOURS = 128
_SENTENCE_START = re.compile(r".*(?:[.:?!]\s+|[\n。：？！]\s*)", re.DOTALL)
_WORD_START = re.compile(r"\S*\s+")


class Exchange(NamedTuple):
    """What an attempt's trace says was asked, and the model's last reply."""

    task: str | None
    reply: str | None


def traces_of(run: Run, seqs: Iterable[int]) -> Iterator[tuple[int, dict[str, Any]]]:
    """With its `seq`, for those that have one."""
    rest = iter(seqs)
    while batch := list(islice(rest, TRACE_BATCH)):
        rows = run.attempts.filter(seq__in=batch).values_list("seq", trace_value("content"))
        yield from ((seq, trace) for seq, trace in rows if trace)


def exchanges_of(run: Run, seqs: Iterable[int], length: int | None = SHOWN_CHARACTERS) -> dict[int, Exchange]:
    """By `seq`, for those that have a trace. They stand in for a `grading` that a program did not report."""
    return {seq: _exchange(trace, length) for seq, trace in traces_of(run, seqs)}


def _exchange(trace: dict[str, Any], length: int | None) -> Exchange:
    task = next(iter(prompts_in(trace.get("input"), trace.get("messages"))), None)
    replies = [turn.text for turn in conversation_in(trace) if turn.is_reply and not turn.subagent]
    return Exchange(task and task[:length], replies[-1][:length] if replies else None)


def said_in(turn: TraceMessage) -> str:
    calls = (f"{call.name} {as_text(call.arguments)}" for call in turn.calls)
    return "\n".join(filter(None, (turn.reasoning, turn.text, *calls)))


def excerpt(text: str, phrase: re.Pattern[str]) -> str | None:
    """From a little before the first match."""
    if not (found := phrase.search(text)):
        return None
    start = max(found.start() - LEAD_CHARACTERS // 2, 0)
    if start and (cut_word := _WORD_START.match(text, start - 1, found.start())):
        start = cut_word.end()
    return "…" * bool(start) + text[start : found.end() + SHOWN_CHARACTERS // 2]


def excerpts_of(run: Run, attempts: list[Attempt], phrase: re.Pattern[str]) -> dict[int, str]:
    """By `seq`, for those whose transcript has the phrase. A reply is preferred to the prompt that it may quote."""
    found = {}
    for seq, trace in traces_of(run, (each.seq for each in attempts if each.has_trace)):
        turns = sorted(conversation_in(trace), key=lambda turn: not turn.is_reply)
        if text := next(filter(None, (excerpt(said_in(turn), phrase) for turn in turns)), None):
            found[seq] = text
    return found


def with_transcript(row: dict[str, Any]) -> dict[str, Any]:
    """A result with its `trace` as one text."""
    turns = conversation_in(row["trace"] or {})
    return row | {"transcript": "\n\n".join(f"{turn.role}: {said_in(turn)}" for turn in turns) or None}


def with_texts(run: Run, attempts: list[Attempt]) -> list[Attempt]:
    """Gives each attempt its `task`, its `distinct_task` and, where its grading has no task, its `reply`."""
    tasks = _tasks_of(run, attempts)
    others = {each.task for each in tasks.values()} - {None}
    if len(others) == 1:
        # One task has nothing to differ from, so a neighbour stands in.
        near = run.attempts.filter(seq__range=(attempts[0].seq - NEIGHBOURS, attempts[0].seq + NEIGHBOURS))
        others |= {each.task for each in _tasks_of(run, list(near.exclude(task_id=attempts[0].task_id)[:1])).values()}
    openings = _shared_openings(sorted(filter(None, others)))
    for each in attempts:
        task, reply = tasks[each.seq]
        each.task, each.reply = task and task[:SHOWN_CHARACTERS], reply and reply[:SHOWN_CHARACTERS]
        each.distinct_task = f"…{task[cut:][:SHOWN_CHARACTERS]}" if task and (cut := openings[task]) else each.task
    return attempts


def _tasks_of(run: Run, attempts: list[Attempt]) -> dict[int, Exchange]:
    graded = {each.seq: Exchange((each.grading or {}).get("task"), None) for each in attempts}
    lacking = (each.seq for each in attempts if each.has_trace and not graded[each.seq].task)
    found = graded | exchanges_of(run, lacking, None)
    return {seq: each._replace(task=each.task and with_short_marks(each.task)) for seq, each in found.items()}


def _shared_openings(tasks: list[str]) -> dict[str, int]:
    """For each of these sorted texts, how much of its start to leave out.

    That is what it shares with a fifth of them, unless a list would then still show two of them alike.
    """
    shared = [len(shared_start(list(pair))) for pair in pairwise(tasks)]
    others, cuts = max(len(tasks) // 5, 1), {}
    by_many = [min(shared[first : first + others]) for first in range(len(tasks) - others)]
    for at, task in enumerate(tasks):
        common = max(by_many[max(at - others, 0) : at + 1], default=0)
        nearest = max(shared[max(at - 1, 0) : at + 1], default=0)
        length = nearest if nearest > common + LISTED_CHARACTERS else common
        # Back to the start of the sentence, or if that is far, of a word. A text may be all of another's opening.
        end = min(length, len(task.rstrip()) - 1)
        start = max(end - LEAD_CHARACTERS, 0)
        lead = task[start : max(end, 0)]
        edge = _SENTENCE_START.match(lead) or _WORD_START.match(lead)
        cuts[task] = start + (edge.end() if edge else 0) if length > LEAD_CHARACTERS else 0
    return cuts


def with_exchanges(run: Run, rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Results in which the trace's texts fill the grading's `task` and, if nothing was graded, its `answer`."""
    while batch := list(islice(rows, TRACE_BATCH)):
        lacking = [row["seq"] for row in batch if not (row["grading"] or {}).get("task")]
        exchanges = exchanges_of(run, lacking, MOST_CELL_CHARACTERS)
        for row in batch:
            if exchange := exchanges.get(row["seq"]):
                grading = Grading.model_construct(**row["grading"] or {})
                answer = (
                    exchange.reply if grading.model_copy(update={"truncated": None}).is_only_a_hash else grading.answer
                )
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
