import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, NamedTuple, get_args

from django.db.models import QuerySet
from django.db.models.fields.json import KT

from runs.evidence.pairing import Change, Kind, Pair, Pairing, changed_pairs, changes_of, illustrated, pair
from runs.evidence.record import ResultLine
from runs.evidence.sides import Side
from runs.evidence.task_text import Asked, prompts_in
from runs.models import Attempt, Document, Run
from runs.protocol.conversation import conversation_in
from runs.protocol.events import Grading
from runs.protocol.vocabulary import Phase
from runs.queries.comparison import comparison_of
from runs.queries.results import BATCH, TRACE_BATCH, batches, results_of

# MERGED changes.py: The tasks that a run fixed, and those that regressed.
PAIRS_IN_A_DOCUMENT = 1000
_COUNTS = f"{Document.CURRENT}changes.json"


@dataclass(frozen=True)
class Scoring:
    """One phase of one run, as a side of a comparison."""

    run: Run
    phase: Phase

    def side(self) -> Side:
        return Side(results_of(self.run, self.phase), last_look=self.phase == Phase.EVALUATION)

    def results(self, pairs: list[Pair]) -> Iterator[ResultLine]:
        return results_of(self.run, self.phase, [each.task_id for each in pairs])


@dataclass(frozen=True)
class Changes:
    before: Scoring
    after: Scoring
    pairing: Pairing

    def counts(self) -> dict[Kind, int]:
        return {kind: len(changed_pairs(self.pairing, kind)) for kind in get_args(Kind)}

    def page(self, kind: Kind, start: int, size: int) -> list[Change]:
        pairs = changed_pairs(self.pairing, kind)[start : start + size]
        return changes_of(self.pairing, pairs, self.before.results(pairs), self.after.results(pairs))


@dataclass(frozen=True)
class KeptChanges:
    """The same for one run's own comparison, from what its latest check kept, so that no view pairs every task."""

    before: Scoring
    after: Scoring
    totals: dict[Kind, int]

    def counts(self) -> dict[Kind, int]:
        return self.totals

    def page(self, kind: Kind, start: int, size: int) -> list[Change]:
        run = self.after.run
        pairs, comparison = _kept_pairs(run, kind, start, size), run.evidence.comparison
        last_look = (row for row in self.after.results(pairs) if row.step == comparison["step"])
        return illustrated(pairs, self.before.results(pairs), last_look, comparison["measure"] == "reward")


def changes_in(run: Run) -> Changes | KeptChanges | None:
    """None while the run's comparison has no figures."""
    if not comparison_of(run)["pairs"]:
        return None
    before, after = Scoring(run, Phase.BASELINE), Scoring(run, Phase.EVALUATION)
    if counts := run.documents.filter(path=_COUNTS).first():
        return KeptChanges(before, after, json.loads(bytes(counts.content)))
    # Sealed before changes were kept. Its next whole check keeps them.
    return Changes(before, after, pair(before.side(), after.side()))


def change_documents(pairing: Pairing | None) -> dict[str, bytes]:
    """What `KeptChanges` reads, by path."""
    if pairing is None:
        return {}
    documents, counts = {}, {}
    for kind in get_args(Kind):
        pairs = changed_pairs(pairing, kind)
        counts[kind] = len(pairs)
        for start in range(0, len(pairs), PAIRS_IN_A_DOCUMENT):
            documents[_path(kind, start)] = json.dumps(pairs[start : start + PAIRS_IN_A_DOCUMENT]).encode()
    return documents | {_COUNTS: json.dumps(counts).encode()}


def _kept_pairs(run: Run, kind: Kind, start: int, size: int) -> list[Pair]:
    skipped = start % PAIRS_IN_A_DOCUMENT
    paths = [_path(kind, first) for first in range(start - skipped, start + size, PAIRS_IN_A_DOCUMENT)]
    kept = dict(run.documents.filter(path__in=paths).values_list("path", "content"))
    pairs = [each for path in paths if path in kept for each in json.loads(bytes(kept[path]))]
    return [Pair(*each) for each in pairs[skipped : skipped + size]]


def _path(kind: Kind, start: int) -> str:
    return f"{Document.CURRENT}{kind}-from-{start}.json"


# MERGED asked.py:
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
                replies = [said.text for said in conversation_in(trace) if said.is_reply and not said.subagent]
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


def asked_in(attempts: QuerySet[Attempt], *, traces: bool = True) -> Iterator[Asked]:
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
        yield Asked(task_id, task, expected, prompts_in(*trace) if any(trace) else ())
