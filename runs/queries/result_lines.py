"""Attempts as lines of canonical JSON: the bytes of `table_blocks(result_values(...))`, in a fraction of the time."""

from collections.abc import Iterator
from typing import Any

import msgspec
from django.db.models import QuerySet

from runs.models import Attempt
from runs.queries.batches import batches
from runs.queries.results import JSON_AS_TEXT


class _Line(msgspec.Struct, omit_defaults=True, gc=False):
    """In the order of their names, as they are written."""

    attempt: int
    duration_ms: Any
    grading: Any
    group: str | None
    harness: str | None
    message: str | None
    note: str | None
    outcome: str | None
    phase: str
    reward: Any
    seq: int
    source: str | None
    step: int | None
    task_id: str
    # Rows that were sealed before this column existed must keep their bytes.
    usage: Any = None


def _number(value: float | str) -> msgspec.Raw:
    """As Python writes it. msgspec has other spellings, such as 1e-7 for 1e-07."""
    return msgspec.Raw(repr(float(value)))


_COLUMNS = [f"{name}_text" if f"{name}_text" in JSON_AS_TEXT else name for name in _Line.__struct_fields__]
_decode = msgspec.json.Decoder(float_hook=_number).decode
_encode = msgspec.json.Encoder(order="deterministic").encode_lines


def result_blocks(attempts: QuerySet[Attempt]) -> Iterator[bytes]:
    for found in batches(attempts.annotate(**JSON_AS_TEXT), *_COLUMNS):
        yield _encode(list(map(_line, found)))


def _line(row: tuple[Any, ...]) -> _Line:
    line = _Line(*row)
    line.grading = line.grading and _decode(line.grading)
    line.usage = line.usage and _decode(line.usage)
    if line.reward is not None:
        line.reward = _number(line.reward)
    if line.duration_ms is not None:
        line.duration_ms = _number(line.duration_ms)
    return line
