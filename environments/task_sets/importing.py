"""From files to tasks. The command, the preview and the upload all go through here."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from environments.episodes import Split
from environments.task_sets.decimals import uses_decimal_commas, with_point
from environments.task_sets.limits import MAX_ROWS, MAX_TASK_CHARACTERS, MAX_UNPACKED_MIB, MEBIBYTE
from environments.task_sets.mapping import columns_in, completed, guessed
from environments.task_sets.names import OFFICEQA
from environments.task_sets.options import Options
from environments.task_sets.repeats import Candidate, distinct
from environments.task_sets.report import Report
from environments.task_sets.rows import task_of
from environments.task_sets.sources import Source, SourceRow, rows_of
from environments.task_sets.splitting import LEAST_TO_TRAIN, assign_splits
from environments.task_sets.stored import StoredTask
from environments.task_sets.suggestion import suggest_grader
from environments.task_sets.table import BadRow, Unreadable, quoted

MAPPING_ROWS = 500
SAMPLE_TASKS = 10
SAMPLE_CHARACTERS = 200_000
FEW_HELD_OUT = 100
MAY_MEAN_MISSING = {"na", "n/a", "nan", "null", "tbd", "?"}


@dataclass(frozen=True)
class Imported:
    report: Report
    # The file to store. It is of no use when the report has an error.
    content: bytes = b""


def import_tasks(sources: Sequence[Source], options: Options, most_rows: int | None = None) -> Imported:
    """What is wrong goes in the report, beside all that was found until then."""
    report = Report(mapping=options)
    try:
        candidates = _candidates(rows_of(sources, options, report, most_rows), report)
        content = _finish(_with_splits(candidates, report), report)
        if report.bad_rows.count and not (options.skip_bad_rows and report.tasks):
            raise _for_bad_rows(report)
    except Unreadable as error:
        report.error, report.option, report.sha256 = str(error), error.option, None
        return Imported(report)
    return Imported(report, content)


def _candidates(rows: Iterable[SourceRow], report: Report) -> list[Candidate]:
    rows = iter(rows)
    first = list(islice(rows, MAPPING_ROWS))
    _settle_mapping(first, report)
    candidates, size = [], 0
    for row in chain(first, rows):
        report.rows += 1
        try:
            task, length = _task(row, report.mapping)
        except BadRow as cause:
            report.bad_rows.add(f"{row.place} {cause}.")
        else:
            size += length
            candidates.append(Candidate.of(task, row.place))
        if report.rows > MAX_ROWS or size > MAX_UNPACKED_MIB * MEBIBYTE:
            raise Unreadable(f"A task set has at most {MAX_ROWS:,} rows and {MAX_UNPACKED_MIB} MiB of tasks.")
    _settle_decimals(candidates, first[0].delimiter, report)
    if doubtful := next((each for each in candidates if each.task.answer.casefold() in MAY_MEAN_MISSING), None):
        report.notes.append(f"{doubtful.place} has the answer {quoted(doubtful.task.answer)}, which was kept as text.")
    if several := next((each for each in candidates if each.task.answer.startswith(('["', "['", '{"'))), None):
        advice = "A reply must give all of it. To accept any one item, grade with a Python function."
        report.notes.append(f"{several.place} has the answer {quoted(several.task.answer)}. {advice}")
    return candidates


def _settle_mapping(first: list[SourceRow], report: Report) -> None:
    options, sample = report.mapping, [row.cells for row in first if not isinstance(row.cells, BadRow)]
    if not sample:
        raise Unreadable(f"{first[0].place} {first[0].cells}." if first else "There are no rows of tasks.")
    report.columns = columns_in(sample)
    report.mapping = guessed(options, sample)
    if set(report.columns) >= OFFICEQA:
        report.mapping = report.mapping.model_copy(update={"evaluation_only": True})
        report.notes.append("These are OfficeQA's columns. It is a benchmark, so every task is held out.")
    report.mapping = completed(report.mapping, options, sample)


def _task(row: SourceRow, mapping: Options) -> tuple[StoredTask, int]:
    if isinstance(row.cells, BadRow):
        raise row.cells
    task = task_of(row.cells, mapping)
    if (length := len(str(task))) > MAX_TASK_CHARACTERS:
        raise BadRow(f"has {length:,} characters, and the limit is {MAX_TASK_CHARACTERS:,}")
    if mapping.evaluation_only:
        task.split = Split.HELD_OUT
    elif not mapping.split_by_content:
        task.split = task.split or row.split
    return task, length


def _settle_decimals(candidates: list[Candidate], delimiter: str | None, report: Report) -> None:
    mark, answers = report.mapping.decimal_mark, [(each.task.answer, each.place) for each in candidates]
    if mark == "comma" or (mark is None and delimiter and uses_decimal_commas(answers, delimiter)):
        report.notes.append("The answers have decimal commas, which became points: 3,5 is 3.5.")
        for task in (each.task for each in candidates):
            written, task.answer = task.answer, with_point(task.answer)
            if task.columns.get(report.mapping.answer or "") == written:
                task.columns[report.mapping.answer or ""] = task.answer


def _with_splits(candidates: list[Candidate], report: Report) -> list[StoredTask]:
    given = {each.task.split for each in candidates}
    if Split.HELD_OUT not in given and Split.VALIDATION in given:
        report.notes.append("There is no test split, so the validation split is held out.")
        for task in (each.task for each in candidates if each.task.split is Split.VALIDATION):
            task.split = Split.HELD_OUT
    elif Split.HELD_OUT not in given:
        report.notes.append(
            f"Each task's content decided its split, with about {report.mapping.held_out_percent}% held out."
        )
    if given <= {Split.HELD_OUT, Split.VALIDATION} and given and not report.mapping.evaluation_only:
        report.notes.append("No task is marked for training. To train on some of these, ignore the given split.")
    kept = distinct(candidates, report)
    splits = assign_splits({each.family: each.task.split for each in kept}, report.mapping.held_out_percent)
    for each in kept:
        each.task.split = splits[each.family]
    return [each.task for each in kept]


def _finish(tasks: list[StoredTask], report: Report) -> bytes:
    counts = Counter(task.split for task in tasks)
    report.tasks, report.splits = len(tasks), {split.value: counts[split] for split in Split}
    report.evaluation_only = not counts[Split.TRAINING]
    if report.evaluation_only and len(tasks) < LEAST_TO_TRAIN:
        report.notes.append(f"Training needs at least {LEAST_TO_TRAIN} tasks, so these can only be evaluated on.")
    elif report.complete and counts[Split.HELD_OUT] < FEW_HELD_OUT:
        report.notes.append(f"With {counts[Split.HELD_OUT]} held out, only a large change can get a verdict.")
    if grader := suggest_grader([task.answer for task in tasks]):
        report.grader = grader.model_dump(mode="json")
    elif tasks:
        report.notes.append("The tasks have no expected answers, so a Python function must grade them.")
    report.sample = [task.as_json() for task in tasks[:SAMPLE_TASKS] if len(task.line()) < SAMPLE_CHARACTERS]
    content = b"".join(task.line() for task in tasks)
    report.sha256 = hashlib.sha256(content).hexdigest() if report.complete else None
    return content


def _for_bad_rows(report: Report) -> Unreadable:
    first, more = report.bad_rows.examples[0], report.bad_rows.count - 1
    others = f" {more:,} more cannot be read either." if more else ""
    if not report.tasks:
        return Unreadable(f"{first}{others} Check which column is which.")
    return Unreadable(f"{first}{others} Correct the file, or skip bad rows.", "skip_bad_rows")
