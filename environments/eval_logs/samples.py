"""What the readers of evaluation logs share: one sample in common terms, and the reading of JSON."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from heldout.capture.log import MEBIBYTE
from runs.protocol.text import MAX_REWARD, digest_of, storable

Json = dict[str, Any]
M = TypeVar("M", bound=BaseModel)
# Of one JSON document, which is held in memory whole.
MAX_JSON_MIB = 200
# Only these are kept of a tool's settings, since the others may hold keys.
_SETTINGS = ("temperature", "top_p", "top_k", "max_tokens", "max_gen_toks", "reasoning_effort", "num_fewshot")


class NotALog(ValueError):
    """The message says what is wrong with the file."""


@dataclass(frozen=True)
class Source:
    """What a sample's file says of the evaluation. The tools call a whole dataset a task."""

    tool: str
    task: str | None
    model: str | None
    settings: Json
    # The score that the tool itself leads with, if it has one.
    main_score: str | None = None


@dataclass(frozen=True)
class Score:
    # None if the sample was not scored.
    value: float | None
    answer: str | None = None
    # Whether the scorer says which answer it read, so that no answer means that it could read none.
    reads_answer: bool = False
    reason: str | None = None


@dataclass
class Sample:
    source: Source
    # From the content, since a row's number changes when a dataset is shuffled or edited.
    task_id: str
    # The tool's own id, which tells apart rows that have the same content.
    row: str
    scores: dict[str, Score] = field(default_factory=dict)
    error: str | None = None
    attempt: int | None = None
    question: str | None = None
    expected: str | None = None
    truncated: bool | None = None
    # More of its event, such as `messages` and `usage`.
    fields: Json = field(default_factory=dict)


def content_id(*content: Any) -> str:
    # A tool such as jq writes 1.0 as 1.
    return digest_of(json.loads(json.dumps(content), parse_float=_whole_if_possible))[:20]


def _whole_if_possible(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def settings_in(*tables: Any) -> Json:
    return {
        name: each[name]
        for each in tables
        if isinstance(each, dict)
        for name in _SETTINGS
        if each.get(name) is not None
    }


def number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) <= MAX_REWARD else None


def chat_message(message: Json) -> Json:
    """In the shape of OpenAI's chat API, without the ids and metadata that the tools add."""
    kept = {name: message.get(name) for name in ("role", "content", "tool_call_id", "reasoning_content")}
    if isinstance(calls := message.get("tool_calls"), list):
        kept["tool_calls"] = list(map(_call, calls))
    return {name: value for name, value in kept.items() if value is not None}


def _call(call: Any) -> Any:
    if isinstance(call, str):
        with suppress(ValueError):
            call = json.loads(call)
    if not isinstance(call, dict) or isinstance(call.get("function"), dict):
        return call
    function = {"name": call.get("function") or call.get("name"), "arguments": call.get("arguments")}
    return {"id": call.get("id"), "type": "function", "function": function}


def check_size(size: int, where: str = "It") -> None:
    if size > MAX_JSON_MIB * MEBIBYTE:
        raise NotALog(f"{where} is larger than {MAX_JSON_MIB} MiB, the limit for one JSON document.")


def decoded(content: bytes, where: str = "It") -> Any:
    check_size(len(content), where)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise NotALog(f"{where} is not JSON, or is cut short: {error}.") from None


def parsed(model: type[M], value: Any, where: str = "It") -> M:
    """Fields that the model does not name are ignored."""
    try:
        named = {name: value[name] for name in value.keys() & model.model_fields} if isinstance(value, dict) else value
        return model.model_validate(storable(named))
    except RecursionError:
        raise NotALog(f"{where} is nested too deeply.") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise NotALog(
            f"{where} has no usable {'.'.join(map(str, first['loc'])) or 'object'}: {first['msg']}."
        ) from None


def lines(path: Path) -> Iterator[tuple[str, int, bytes]]:
    """Each line that is not blank, with its name for messages and its offset."""
    with path.open("rb") as file:
        for count, line in enumerate(iter(partial(file.readline, MAX_JSON_MIB * MEBIBYTE + 1), b""), 1):
            if line.strip():
                yield f"Line {count}", file.tell() - len(line), line


def rows(model: type[M], path: Path) -> Iterator[M]:
    return (parsed(model, decoded(line, where), where) for where, _, line in lines(path))


def beside(model: type[M], path: Path) -> M:
    """A file that describes the samples beside it. They can be read without it."""
    if not path.is_file():
        return model()
    check_size(path.stat().st_size, path.name)
    return parsed(model, decoded(path.read_bytes(), path.name), path.name)
