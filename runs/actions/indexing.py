"""Builds the filters that make searching a large run fast. `runs.queries.search` explains them."""

from collections.abc import Iterator
from itertools import chain
from typing import Any
from uuid import UUID

import numpy as np
from django.db import transaction
from django.db.models import Count, Func, IntegerField, Min, QuerySet

from runs.actions.locks import lock_run
from runs.models import Attempt, Run, SearchBlock
from runs.queries.results import trace_value
from runs.queries.search import BLOCK, LANE, LANES, SEARCHED_COLUMNS, SLOT_BYTES, fold, hashes_of

# For each stored byte of a lane. That sets about a third of the bits, and takes a third of the text's space.
SLOTS_A_BYTE = 2.5
MOST_SLOTS = 2**22
# Hashed at a time, so that the arrays stay in the processor's cache. Pieces overlap by more than a sequence.
PIECE = 16_384


def index_transcripts() -> None:
    blocks = SearchBlock.objects.filter(size__gt=0).values_list("run").annotate(Count("id"))
    built: dict[UUID, int] = dict(blocks)
    for run in Run.objects.filter(last_seq__gte=BLOCK).order_by("-created_at").only("last_seq"):
        if built.get(run.id, 0) < run.last_seq // BLOCK:
            _index_run(run)


def _index_run(run: Run) -> None:
    built, number = set(run.search_blocks.filter(size__gt=0).values_list("number", flat=True)), 0
    while number < run.last_seq // BLOCK:
        if number not in built:
            # An imported run's numbers may have gaps of any size.
            first = run.attempts.filter(seq__gt=number * BLOCK).aggregate(first=Min("seq"))["first"]
            if first is None:
                return
            if first > (number + 1) * BLOCK:
                number = (first - 1) // BLOCK
                continue
            _index_block(run, number)
        number += 1


def _index_block(run: Run, number: int) -> None:
    """The row is saved empty first. A batch that changes one of its attempts deletes it, and it is then not filled."""
    with transaction.atomic():
        if lock_run(run.id).deleted_at:
            return
        block, _ = SearchBlock.objects.get_or_create(run=run, number=number)
    attempts = run.attempts.filter(seq__gt=number * BLOCK, seq__lte=(number + 1) * BLOCK)
    slots = np.zeros(min(int(_stored_bytes(attempts) * SLOTS_A_BYTE / LANES) + 1, MOST_SLOTS), np.uint32)
    for lane, first in enumerate(range(number * BLOCK, (number + 1) * BLOCK, LANE)):
        rows = run.attempts.filter(seq__gt=first, seq__lte=first + LANE).values_list(
            *SEARCHED_COLUMNS, trace_value("content")
        )
        # As a set, because the attempts of a group share their prompt.
        text = fold(" ".join(set(_texts_in(list(rows)))))
        is_set = np.zeros(len(slots), np.bool_)
        for start in range(0, len(text), PIECE):
            is_set[hashes_of(text[start : start + PIECE + 8]) * len(slots) >> 32] = True
        slots |= is_set.astype(np.uint32) << lane
    SearchBlock.objects.filter(pk=block.pk).update(size=len(slots), slots=slots.astype(f">u{SLOT_BYTES}").tobytes())


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif value is not None:
        yield str(value)


def _stored_bytes(attempts: QuerySet[Attempt]) -> int:
    """After compression, which says more about the number of different sequences than the text's length does."""
    sizes = attempts.values_list(trace_value(_Size("content")), *map(_Size, SEARCHED_COLUMNS))
    return sum(filter(None, chain.from_iterable(sizes)))


class _Size(Func):
    function = "pg_column_size"
    output_field = IntegerField()
