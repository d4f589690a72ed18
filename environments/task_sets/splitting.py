"""Gives every task a split. Which tasks are held out depends on each one's content, and not on the others."""

import re
from collections.abc import Mapping

from environments.episodes import Split
from environments.splits import HELD_OUT_PERCENT, QUALIFICATION_PERCENT, VALIDATION_PERCENT
from environments.task_sets import names
from environments.task_sets.cells import Row, text_in

# One each to hold out, qualify on, validate on and train on.
LEAST_TO_TRAIN = 4
MOST_FOR_QUALIFICATION = 64
MOST_FOR_VALIDATION = 2000
_TICKED = re.compile(r"(?:is_|for_|in_)?(train|training|test|testing|h[eo]ld_?out)(?:_set)?")
_TICKS = dict.fromkeys(("x", "y", "yes", "true", "1", "✓", "✔"), True)
_TICKS |= dict.fromkeys(("", "n", "no", "false", "0"), False)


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
        Split.QUALIFICATION: min(qualification, MOST_FOR_QUALIFICATION),
        Split.VALIDATION: min(validation, MOST_FOR_VALIDATION),
    }
