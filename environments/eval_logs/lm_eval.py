"""Reads the samples that lm-evaluation-harness writes with --log_samples."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from environments.eval_logs.samples import (
    Json,
    NotALog,
    Sample,
    Score,
    Source,
    beside,
    chat_message,
    content_id,
    decoded,
    lines,
    number,
    parsed,
    settings_in,
)
from runs.protocol.text import storable, storable_text

_NAME = re.compile(r"samples_(?P<task>.+)_(?P<date>\d{4}-\d\d-\d\dT[\d.-]+)\.jsonl")
NO_ANSWER = "[invalid]"


class _Results(BaseModel):
    model_name: str | None = None
    configs: dict[str, Json] = {}
    higher_is_better: dict[str, Json] = {}


class _Key(BaseModel):
    doc_id: int
    filter: str = "none"
    metrics: list[str]


class _Row(_Key):
    doc: Any
    target: Any = None
    arguments: Annotated[dict[str, Json], Field(min_length=1)]
    resps: list[list[Any]]
    filtered_resps: list[Any]


def read_samples(path: Path) -> Iterator[Sample]:
    named = _NAME.fullmatch(path.name)
    about = beside(_Results, path.with_name(f"results_{named['date']}.json")) if named else _Results()
    task = storable_text(named["task"]) if named else ""
    config, direction = about.configs.get(task, {}), about.higher_is_better.get(task, {})
    source = Source("lm-eval", task, about.model_name, settings_in(config, config.get("generation_kwargs")))
    # A document has one line for each filter, far apart.
    places: dict[int, dict[str, tuple[str, int]]] = defaultdict(dict)
    for where, offset, line in lines(path):
        key = parsed(_Key, decoded(line, where), where)
        if places[key.doc_id].setdefault(key.filter, (where, offset))[1] != offset:
            raise NotALog(f"{where} repeats document {key.doc_id}. Import each run's file by itself.")
    with path.open("rb") as file:
        for filters in places.values():
            scores = {}
            for where, offset in filters.values():
                file.seek(offset)
                row = parsed(_Row, values := decoded(file.readline(), where), where)
                for metric in (each for each in row.metrics if direction.get(each) is not False):
                    name = metric if row.filter == "none" else f"{metric},{row.filter}"
                    scores[name] = _score(number(values.get(metric)), row)
            yield _sample(source, row, scores)


def _score(value: float | None, row: _Row) -> Score:
    answer = row.filtered_resps[0] if len(row.filtered_resps) == 1 else None
    return Score(value, None if answer == NO_ANSWER else answer, True) if isinstance(answer, str) else Score(value)


def _sample(source: Source, row: _Row, scores: dict[str, Score]) -> Sample:
    requests = list(row.arguments.values())
    messages = _prompt(requests[0].get("arg_0"))
    if all(isinstance(reply, str) for replies in row.resps for reply in replies):
        # With `repeats`, the filter makes one answer of several replies, and only that is scored.
        messages += [{"role": "assistant", "content": reply} for replies in row.resps for reply in replies]
    else:
        likelihoods = [each[0] if isinstance(each, list) and each else each for each in row.filtered_resps]
        shown = (f"{request.get('arg_1')!r}: {value}" for request, value in zip(requests, likelihoods, strict=False))
        messages.append({"role": "log-likelihoods", "content": "\n".join(shown)})
    asked = [
        each["content"] for each in messages if each.get("role") == "user" and isinstance(each.get("content"), str)
    ]
    return Sample(
        source,
        content_id(row.doc),
        str(row.doc_id),
        scores,
        question=asked[-1] if asked else None,
        expected=None if row.target is None else str(row.target),
        fields={"messages": messages},
    )


def _prompt(prompt: Any) -> list[Json]:
    """For a chat API, it is a list that holds the messages as JSON text."""
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str) and prompt[0].startswith("[{"):
        messages = storable(decoded(prompt[0].encode(), "A prompt"))
        if all(isinstance(each, dict) for each in messages):
            return list(map(chat_message, messages))
    return [{"role": "user", "content": prompt}]
