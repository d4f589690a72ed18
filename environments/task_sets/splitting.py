"""Removes repeats and gives every task a split. A task's own content decides whether it is held out."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from environments.episodes import Split
from environments.splits import HELD_OUT_PERCENT, QUALIFICATION_PERCENT, VALIDATION_PERCENT
from environments.task_sets import names
from environments.task_sets.options import Report
from environments.task_sets.stored import StoredTask
from environments.task_sets.table import Row, Unreadable, quoted, text_in
from runs.protocol.media import mark_of, media_in
from runs.protocol.text import loosely

# One each to hold out, qualify on, validate on and train on.
LEAST_TO_TRAIN = 4
MAX_QUALIFICATION_TASKS = 64
MAX_VALIDATION_TASKS = 2000
_TICKED = re.compile(r"(?:is_|for_|in_)?(train|training|test|testing|h[eo]ld_?out)(?:_set)?")
_TICKS = dict.fromkeys(("x", "y", "yes", "true", "1", "✓", "✔"), True)
_TICKS |= dict.fromkeys(("", "n", "no", "false", "0"), False)

MANY_CONFLICTS = 0.05
# Of copies in several splits, the one in the earliest of these stays.
_PRECEDENCE = [Split.HELD_OUT, Split.VALIDATION, Split.QUALIFICATION, Split.TRAINING, None]


def split_column(columns: list[str], rows: list[Row]) -> str:
    """By its name, or because it holds nothing but the names of splits, or ticks under a heading such as "Test?"."""
    for column in sorted(columns, key=lambda column: column not in names.SPLIT):
        texts = (text for row in rows if (text := text_in(row, column)))
        if column in names.SPLIT or "split" in names.words(column):
            if any(map(names.split_named, texts)):
                return column
        elif column not in names.HEADINGS and all(names.is_split(text) or text.casefold() in _TICKS for text in texts):
            splits = set(splits_by_cell(column, rows).values())
            if len(splits) > 1 and None not in splits:
                return column
    return ""


def splits_by_cell(column: str, rows: list[Row]) -> dict[str, Split | None]:
    texts = {text_in(row, column) for row in rows}
    if (heading := _TICKED.fullmatch(column)) and all(text.casefold() in _TICKS for text in texts):
        is_training = heading[1].startswith("train")
        return {text: Split.TRAINING if _TICKS[text.casefold()] == is_training else Split.HELD_OUT for text in texts}
    splits = {text: names.split_named(text) for text in texts}
    # Where only the rows to keep from training are marked, the others are for it.
    if "" in splits and Split.TRAINING not in splits.values():
        splits[""] = Split.TRAINING
    return splits


def assign_splits(given: Mapping[str, Split | None], held_out_percent: int = HELD_OUT_PERCENT) -> dict[str, Split]:
    """`given` is by hash, in hexadecimal. Unless it holds some tasks out, content decides among the training tasks."""
    order = sorted(given, key=lambda key: (int(key, 16) % 100, key))
    splits = {key: given[key] or Split.TRAINING for key in order}
    if Split.HELD_OUT not in splits.values():
        if len(splits) < LEAST_TO_TRAIN:
            return dict.fromkeys(order, Split.HELD_OUT)
        count = sum(int(key, 16) % 100 < held_out_percent for key in order)
        splits |= dict.fromkeys(order[: min(max(count, 1), len(order) - LEAST_TO_TRAIN + 1)], Split.HELD_OUT)
    training = [key for key in order if splits[key] is Split.TRAINING]
    # From the far end, so that holding more out moves as few as possible of the others.
    for split, count in _to_set_aside(len(training)).items():
        if split not in splits.values():
            splits |= {training.pop(): split for _ in range(min(count, len(training) - 1))}
    return splits


def _to_set_aside(training: int) -> dict[Split, int]:
    """A small set gives a larger share, because 5% of it would be too few to show anything."""
    qualification = max(training * QUALIFICATION_PERCENT // 100, min(training // 8, 8), 1)
    validation = max(training * VALIDATION_PERCENT // 100, min(training // 4, 50), 1)
    return {
        Split.QUALIFICATION: min(qualification, MAX_QUALIFICATION_TASKS),
        Split.VALIDATION: min(validation, MAX_VALIDATION_TASKS),
    }


@dataclass(slots=True)
class Candidate:
    task: StoredTask
    place: str
    # Both are hashes of the prompt. `family` ignores case, spacing and typography, and a family shares one split.
    identity: str
    family: str
    # Its images and sounds, by content.
    media: frozenset[str]

    @classmethod
    def of(cls, task: StoredTask, place: str) -> "Candidate":
        text = task.task().text
        return cls(task, place, _hash(text), _hash(loosely(text)), frozenset(map(mark_of, media_in(task.messages))))


def split_keys(candidates: list[Candidate], report: Report) -> list[str]:
    """What decides each task's split. Questions about one picture or recording stay together.

    A file that many of the tasks share, such as a map or an example, is part of the template.
    """
    uses = Counter(mark for each in candidates for mark in each.media)
    own = [sorted(mark for mark in each.media if uses[mark] <= len(candidates) / LEAST_TO_TRAIN) for each in candidates]
    held = {mark for each, marks in zip(candidates, own, strict=True) if _is_held_out(each) for mark in marks}
    if seen := sum(not _is_held_out(each) and not held.isdisjoint(each.media) for each in candidates):
        report.notes.append(f"In the given split, {seen:,} other tasks ask about a held-out task's image or sound.")
    # The splits that were not given are taken from the training tasks.
    own = [
        marks if each.task.split in (Split.TRAINING, None) else [] for each, marks in zip(candidates, own, strict=True)
    ]
    # Tasks that are linked through their files take the least of those files.
    leader: dict[str, str] = {}

    def least(mark: str) -> str:
        while leader.setdefault(mark, mark) != mark:
            leader[mark] = leader[leader[mark]]
            mark = leader[mark]
        return mark

    for marks in filter(None, own):
        roots = set(map(least, marks))
        leader |= dict.fromkeys(roots, min(roots))
    keys = [_hash(least(marks[0])) if marks else each.family for each, marks in zip(candidates, own, strict=True)]
    # Pairs drawn from one pool of pictures link them all.
    if max(Counter(keys).values(), default=0) > max(len(keys) / LEAST_TO_TRAIN, 1) and any(own):
        report.notes.append("The tasks share images or sounds so widely that some are on both sides of the split.")
        return [each.family for each in candidates]
    return keys


def _is_held_out(candidate: Candidate) -> bool:
    return candidate.task.split is Split.HELD_OUT


def distinct(candidates: list[Candidate], report: Report) -> list[Candidate]:
    """Leaves out repeats, and whatever would let a run train on a held-out task."""
    leaders: dict[str, Candidate] = {}
    for candidate in sorted(candidates, key=lambda each: _PRECEDENCE.index(each.task.split)):
        leaders.setdefault(candidate.family, candidate)
    kept: dict[str, Candidate] = {}
    for candidate in candidates:
        leader, place = leaders[candidate.family], candidate.place
        if leader.task.split is not candidate.task.split:
            if leader.task.split is Split.HELD_OUT:
                report.overlap.add(f"{place} repeats {_lower(leader.place)}, which is held out.")
            else:
                report.duplicates.add(f"{place} repeats {_lower(leader.place)}.")
        elif (first := kept.setdefault(candidate.identity, candidate)) is not candidate:
            _report_repeat(candidate, first, report)
    return list(kept.values())


def check_conflicts(candidates: list[Candidate], report: Report) -> None:
    """A few prompts with two answers are slips. Many mean that what tells the questions apart is not in the prompt."""
    firsts: dict[str, Candidate] = {}
    pairs = ((firsts.setdefault(each.identity, each), each) for each in candidates)
    conflicts = [(first, repeat) for first, repeat in pairs if first.task.answer != repeat.task.answer]
    share = len(conflicts) / max(len(candidates), 1)
    if report.mapping.skip_conflicts or share < (MANY_CONFLICTS if len(conflicts) > 1 else 1 / 4):
        return
    first, repeat = conflicts[0]
    columns, answer = repeat.task.columns, (report.mapping.answer or "").partition(".")[0]
    differing = [name for name in columns if name != answer and columns[name] != first.task.columns.get(name)]
    hint = f" These two differ in {', '.join(differing[:10])}." * bool(differing)
    raise Unreadable(
        f"{len(conflicts):,} of {len(candidates):,} rows repeat a prompt with another answer, as "
        f"{_lower(repeat.place)} repeats {_lower(first.place)}.{hint} "
        "Add what tells them apart to the prompt, or skip conflicts.",
        "prompt" if differing else "skip_conflicts",
    )


def _report_repeat(repeat: Candidate, first: Candidate, report: Report) -> None:
    sentence = f"{repeat.place} repeats {_lower(first.place)}"
    if repeat.task.answer == first.task.answer:
        report.duplicates.add(f"{sentence}.")
    else:
        report.conflicts.add(f"{sentence}, with {quoted(repeat.task.answer)} in place of {quoted(first.task.answer)}.")


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _lower(place: str) -> str:
    return place[0].lower() + place[1:]
