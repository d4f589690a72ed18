"""From files to tasks. The command, the preview and the upload all go through here."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice

from environments.episodes import Split
from environments.task_sets.answers import OR, separator_for
from environments.task_sets.mapping import columns_in, completed, guessed
from environments.task_sets.names import OFFICEQA
from environments.task_sets.omissions import check_omissions
from environments.task_sets.options import Options, Report
from environments.task_sets.readers.archives import Attachments, Source, unpacked
from environments.task_sets.readers.formats import SourceRow, rows_of
from environments.task_sets.rows import RowReader
from environments.task_sets.splitting import (
    LEAST_TO_TRAIN,
    Candidate,
    assign_splits,
    check_conflicts,
    distinct,
    split_keys,
)
from environments.task_sets.spreadsheets import doubtful_rows, uses_decimal_commas, with_point
from environments.task_sets.stored import StoredTask
from environments.task_sets.suggestion import suggest_grader
from environments.task_sets.table import (
    MAX_ROWS,
    MAX_TASK_CHARACTERS,
    MAX_UNPACKED_MIB,
    MEBIBYTE,
    BadRow,
    Unreadable,
    most,
    quoted,
)
from runs.protocol.media import media_in

LONG_ANSWER_WORDS = 25
SAMPLE_TASKS = 10
SAMPLE_CHARACTERS = 200_000
FEW_HELD_OUT = 100
# A preview follows each keystroke, so it decodes about this many pixels.
PREVIEW_WORK = 50_000_000
MAY_MEAN_MISSING = {"na", "n/a", "nan", "null", "tbd", "?"}


@dataclass(frozen=True)
class Imported:
    report: Report
    # The file to store. It is of no use when the report has an error.
    content: bytes = b""
    # The hashes of the images and audio to store with it, which are in `media.folder()`.
    media: frozenset[str] = frozenset()


def import_tasks(sources: Sequence[Source], options: Options, most_rows: int | None = None) -> Imported:
    """An error is not raised. It goes in the report, with all that was found until then."""
    report = Report(mapping=options)
    try:
        with ExitStack() as archives:
            tables, files = unpacked(sources, archives)
            rows = list(islice(rows_of(tables, options, report, most_rows), MAX_ROWS + 1))
            if len(rows) > MAX_ROWS:
                raise _too_large()
            reader, delimiter = _reader(rows, files, report), rows[0].delimiter
            candidates, remedy = _candidates(rows, reader, report, len(tables) > 1, is_preview=most_rows is not None)
        separator = _settle_answers(candidates, delimiter, report)
        tasks = _with_splits(candidates, report)
        hashes = _note_media(tasks, files, report)
        content = _finish(tasks, separator, report)
        if report.bad_rows.count and not (options.skip_bad_rows and report.tasks):
            raise _for_bad_rows(report, remedy)
        check_conflicts(candidates, report)
    except Unreadable as error:
        report.error, report.option, report.sha256 = str(error), error.option, None
        return Imported(report)
    return Imported(report, content, hashes)


def _reader(rows: list[SourceRow], files: Attachments, report: Report) -> RowReader:
    options, readable = report.mapping, [row.cells for row in rows if not isinstance(row.cells, BadRow)]
    if not readable:
        raise Unreadable(f"{rows[0].place} {rows[0].cells}." if rows else "There are no rows of tasks.")
    columns = report.columns = columns_in(readable)
    report.mapping = guessed(options, columns, readable, files)
    if set(columns) >= OFFICEQA:
        report.mapping = report.mapping.model_copy(update={"evaluation_only": True})
        report.notes.append("These are OfficeQA's columns. It is a benchmark, so every task is held out.")
    report.mapping = completed(report.mapping, options, columns, readable)
    check_omissions(report.mapping, options, columns, readable, report.notes)
    reader = RowReader(report.mapping, columns, readable, files)
    if reader.unseen and reader.unseen.left_out:
        report.notes.append(f"The model is not given what is in {', '.join(reader.unseen.left_out)}.")
    if reader.prefill:
        report.notes.append(
            f"The conversations end with the start of the assistant's reply, such as {quoted(reader.prefill)}. "
            "The model will not continue those words: they were left out, and it starts its own reply."
        )
    return reader


def _candidates(
    rows: list[SourceRow], reader: RowReader, report: Report, several_files: bool, is_preview: bool
) -> tuple[list[Candidate], str | None]:
    """Also returns the option that would fix the first bad row. Empties `rows` to save memory."""
    candidates, remedies, size = [], [], 0
    doubts = doubtful_rows(rows, reader.mapping)
    rows.reverse()
    while rows:
        if is_preview and reader.media.work > PREVIEW_WORK:
            report.complete = False
            break
        row = rows.pop()
        report.rows += 1
        try:
            if row.place in doubts:
                raise doubts[row.place]
            task, length = _task(row, reader, several_files)
        except BadRow as cause:
            report.bad_rows.add(f"{row.place} {cause}.")
            remedies.append(cause.option)
        else:
            size += length
            candidates.append(Candidate.of(task, row.place))
        if size > MAX_UNPACKED_MIB * MEBIBYTE:
            raise _too_large()
    return candidates, next(iter(remedies), None)


def _task(row: SourceRow, reader: RowReader, several_files: bool) -> tuple[StoredTask, int]:
    if isinstance(row.cells, BadRow):
        raise row.cells
    task, mapping = reader.task(row.cells, row.folder), reader.mapping
    if (length := len(str(task))) > MAX_TASK_CHARACTERS:
        raise BadRow(f"has {length:,} characters, and the limit is {MAX_TASK_CHARACTERS:,}")
    # A test file that was cut from a larger set may still have that set's split column.
    if mapping.evaluation_only or (several_files and row.split is Split.HELD_OUT and not mapping.split_by_content):
        task.split = Split.HELD_OUT
    elif not mapping.split_by_content:
        task.split = task.split or row.split
    return task, length


def _settle_answers(candidates: list[Candidate], delimiter: str | None, report: Report) -> str | None:
    """Returns the separator of accepted answers, if any task has several."""
    if report.mapping.tests or report.mapping.tools:
        return None
    _settle_decimals(candidates, delimiter, report)
    if doubtful := next((each for each in candidates if each.task.answer.casefold() in MAY_MEAN_MISSING), None):
        report.notes.append(f"{doubtful.place} has the answer {quoted(doubtful.task.answer)}, which was kept as text.")
    if whole := next((each for each in candidates if each.task.answer.startswith(('["', "['", '{"'))), None):
        report.notes.append(f"{whole.place} has the answer {quoted(whole.task.answer)}. A reply must give all of it.")
    answers = (each.task.answer * (not each.media) for each in candidates)
    if most(answer.count(" ") > LONG_ANSWER_WORDS * (1 + answer.count(OR)) for answer in answers):
        report.notes.append(
            "The answers are long texts, which hardly any reply will match. Grade with a Python function."
        )
    if separator := separator_for([each.task.answer for each in candidates]):
        report.notes.append(f"Tasks have several accepted answers, with {separator} between them. Any one passes.")
        for task in (each.task for each in candidates):
            task.answer = task.answer.replace(OR, f" {separator} ")
    return separator


def _settle_decimals(candidates: list[Candidate], delimiter: str | None, report: Report) -> None:
    mark, answers = report.mapping.decimal_mark, [(each.task.answer, each.place) for each in candidates]
    if mark == "comma" or (mark is None and delimiter is not None and uses_decimal_commas(answers, delimiter)):
        report.mapping = report.mapping.model_copy(update={"decimal_mark": "comma"})
        # A workbook's cell stays as its author saw it. Its number cells have points, which mark no thousands.
        if delimiter == "":
            report.notes.append("The answers have decimal commas. A reply may give 3,5 or 3.5.")
            return
        report.notes.append("The answers have decimal commas, which became points: 3,5 is 3.5. A reply may use either.")
        for task in (each.task for each in candidates):
            written, task.answer = task.answer, OR.join(map(with_point, task.answer.split(OR)))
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
    keyed = list(zip(split_keys(kept, report), kept, strict=True))
    splits = assign_splits({key: each.task.split for key, each in keyed}, report.mapping.held_out_percent)
    for key, each in keyed:
        each.task.split = splits[key]
    return [each.task for each in kept]


def _note_media(tasks: list[StoredTask], files: Attachments, report: Report) -> frozenset[str]:
    parts = [media_in(task.messages) for task in tasks]
    kinds = {part["sha256"]: part["type"] for each in parts for part in each}
    report.media = dict(Counter(kinds.values()))
    if files.count and tasks and not kinds and not report.mapping.text_only:
        raise Unreadable("No column names the files that came with the table. Say which one does.", "media")
    if kinds and (without := parts.count([])):
        report.notes.append(f"Tasks with no image or sound, which are asked as text alone: {without:,}.")
    if kinds and not any(task.prompt for task in tasks):
        report.notes.append("The tasks have no words. Give an instruction here, or a system prompt in the recipe.")
    return frozenset(kinds)


def _finish(tasks: list[StoredTask], separator: str | None, report: Report) -> bytes:
    counts = Counter(task.split for task in tasks)
    report.tasks, report.splits = len(tasks), {split.value: counts[split] for split in Split}
    report.evaluation_only = not counts[Split.TRAINING]
    if report.evaluation_only and 0 < len(tasks) < LEAST_TO_TRAIN:
        report.notes.append(f"Training needs at least {LEAST_TO_TRAIN} tasks, so these can only be evaluated on.")
    elif tasks and report.complete and counts[Split.HELD_OUT] < FEW_HELD_OUT:
        report.notes.append(f"With {counts[Split.HELD_OUT]} held out, only a large change can get a verdict.")
    if grader := suggest_grader(tasks, report.mapping, separator, report.media):
        report.grader = grader.model_dump(mode="json")
    elif tasks:
        report.notes.append("The tasks have no expected answers, so a judge or a Python function must grade them.")
    report.sample = [task.as_json() for task in tasks[:SAMPLE_TASKS] if len(task.line()) < SAMPLE_CHARACTERS]
    content = b"".join(task.line() for task in tasks)
    report.sha256 = hashlib.sha256(content).hexdigest() if report.complete else None
    return content


def _too_large() -> Unreadable:
    return Unreadable(f"A task set has at most {MAX_ROWS:,} rows and {MAX_UNPACKED_MIB} MiB of tasks.")


def _for_bad_rows(report: Report, remedy: str | None) -> Unreadable:
    first, more = report.bad_rows.examples[0], report.bad_rows.count - 1
    others = f" {more:,} more cannot be read either." if more else ""
    if remedy:
        skip = "Skip bad rows, or, if" if report.tasks else "If"
        return Unreadable(f"{first}{others} {skip} the questions need nothing else, import the text only.", remedy)
    if not report.tasks:
        return Unreadable(f"{first}{others} Check which column is which.")
    return Unreadable(f"{first}{others} Correct the file, or skip bad rows.", "skip_bad_rows")
