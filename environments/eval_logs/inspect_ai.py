"""Reads Inspect's logs, in its .eval and .json formats."""

import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from environments.eval_logs.samples import (
    Json,
    NotALog,
    Sample,
    Score,
    Source,
    chat_message,
    check_size,
    content_id,
    decoded,
    number,
    parsed,
    settings_in,
)
from heldout.media import inline_media
from runs.protocol.conversation import conversation_in

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

# A log that was never closed has only the second.
_HEADERS = ("header.json", "_journal/start.json")
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_INPUT_TOKENS = ("input_tokens", "input_tokens_cache_read", "input_tokens_cache_write")
MAX_PLANNED = 1_000_000
UNFINISHED = "The log has no result for this sample: the evaluation ended before it."


class _Dataset(BaseModel):
    sample_ids: list[int | str] | None = None


class _Config(BaseModel):
    epochs: int | None = None


class _Eval(BaseModel):
    task: str
    model: str
    dataset: _Dataset = _Dataset()
    config: _Config = _Config()
    model_generate_config: Json = {}


class _Header(BaseModel):
    eval: _Eval
    status: str = "started"
    plan: Json = {}


class _Score(BaseModel):
    value: Any = None
    answer: str | None = None
    explanation: str | None = None


class _Problem(BaseModel):
    message: str


class _Output(BaseModel):
    choices: list[Json] = []


class _Sample(BaseModel):
    id: int | str
    epoch: Annotated[int, Field(ge=1, lt=2**31)]
    input: str | list[Json]
    choices: list[str] | None = None
    target: str | list[str] = ""
    messages: list[Json] = []
    output: _Output = _Output()
    scores: dict[str, _Score] | None = None
    model_usage: dict[str, dict[str, float | None]] = {}
    total_time: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    error: _Problem | None = None
    invalidation: Json | None = None
    limit: Json | None = None
    # Long texts and images, by their hashes.
    attachments: dict[str, str] = {}


def is_eval(path: Path) -> bool:
    with suppress(zipfile.BadZipFile, NotImplementedError, ValueError), zipfile.ZipFile(path) as archive:
        return not set(archive.namelist()).isdisjoint(_HEADERS)
    return False


def read_eval(path: Path) -> Iterator[Sample]:
    try:
        with zipfile.ZipFile(path) as archive:

            def read(name: str) -> Any:
                check_size(size := archive.getinfo(name).file_size, name)
                with archive.open(name) as member:
                    return decoded(member.read(size + 1), name)

            # A sample that was written again has two entries, and the last counts.
            names = dict.fromkeys(archive.namelist())
            header = parsed(_Header, read(next(name for name in _HEADERS if name in names)))
            samples = (name for name in names if name.startswith("samples/") and name.endswith(".json"))
            yield from _samples(header, (parsed(_Sample, read(name), name) for name in samples))
    except (zipfile.BadZipFile, ZstdError, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise NotALog(f"It is damaged: {error}.") from None


def read_json(log: Json) -> Iterator[Sample]:
    listed = log["samples"] if isinstance(log.get("samples"), list) else []
    samples = (parsed(_Sample, sample, f"Sample {count}") for count, sample in enumerate(listed, 1))
    return _samples(parsed(_Header, log), samples)


def _samples(header: _Header, samples: Iterable[_Sample]) -> Iterator[Sample]:
    about = header.eval
    settings = settings_in(about.model_generate_config, header.plan.get("config"))
    source = Source("Inspect", about.task, about.model, settings)
    task_ids, seen = {}, set()
    for each in samples:
        yield (sample := _sample(source, each))
        task_ids[sample.row] = sample.task_id
        seen.add((sample.row, sample.attempt))
    if not seen:
        raise NotALog("It holds no samples. Inspect leaves them out with --no-log-samples.")
    if header.status == "success":
        return
    rows, epochs = about.dataset.sample_ids or [], about.config.epochs or 1
    if len(rows) * epochs > MAX_PLANNED:
        raise NotALog(f"It is unfinished, and planned more than {MAX_PLANNED:,} samples.")
    for row in map(str, rows):
        for epoch in (epoch for epoch in range(1, epochs + 1) if (row, epoch) not in seen):
            yield Sample(source, task_ids.get(row, f"sample {row}"), row, error=UNFINISHED, attempt=epoch)


def _sample(source: Source, sample: _Sample) -> Sample:
    given = [{"role": "user", "content": sample.input}] if isinstance(sample.input, str) else sample.input
    given = [_message(each, sample.attachments) for each in given]
    messages = [_message(each, sample.attachments, with_media=True) for each in sample.messages]
    asked = [each for each in given if each.get("role") != "system"]
    targets = [sample.target] if isinstance(sample.target, str) else sample.target
    # Choices may be shuffled, which changes the target's letter.
    letters = {chr(ord("A") + place): choice for place, choice in enumerate((sample.choices or [])[:26])}
    task_id = content_id(asked, sorted(sample.choices or []), sorted(letters.get(each, each) for each in targets))
    replies = [each for each in messages if each.get("role") == "assistant"]
    usage: Json = {"turns": len(replies), "tool_calls": sum(len(each.get("tool_calls", [])) for each in replies)}
    if tokens := sample.model_usage.get(source.model or ""):
        usage["prompt_tokens"] = _count(*map(tokens.get, _INPUT_TOKENS))
        usage["completion_tokens"] = _count(tokens.get("output_tokens"))
    stops = [choice.get("stop_reason") for choice in sample.output.choices]
    invalid = None if sample.invalidation is None else "The sample was marked as invalid."
    return Sample(
        source,
        # A number is only a place in the dataset. A name may be all that sets one agent task apart from another.
        f"{sample.id[:40]}@{task_id}" if isinstance(sample.id, str) else task_id,
        str(sample.id),
        dict(_scores(sample.scores or {})),
        error=(sample.error.message or "The sample failed.") if sample.error else invalid,
        attempt=sample.epoch,
        question=conversation_in({"input": asked})[-1].text if asked else None,
        expected=", ".join(targets) or None,
        truncated=stops[0] in ("max_tokens", "model_length") if stops else None,
        fields={
            "messages": messages or given,
            "usage": usage if replies else None,
            "duration_ms": sample.total_time and sample.total_time * 1000,
            "message": sample.limit and f"It reached its {sample.limit.get('type')} limit.",
        },
    )


def _count(*counts: float | None) -> int | None:
    known = [count for count in map(number, counts) if count is not None]
    return int(sum(known)) if known else None


def _message(message: Json, attachments: dict[str, str], with_media: bool = False) -> Json:
    kept = _resolved(chat_message(message), attachments)
    if isinstance(parts := kept.get("content"), list) and all(isinstance(part, dict) for part in parts):
        if thoughts := [str(part.get("reasoning")) for part in parts if part.get("type") == "reasoning"]:
            kept["reasoning_content"] = "\n\n".join(thoughts)
        kept["content"] = [_part(part, with_media) for part in parts if part.get("type") != "reasoning"]
    if isinstance(error := message.get("error"), dict):
        kept["error"] = error.get("message")
    return kept


def _part(part: Json, with_media: bool) -> Json:
    """A task's id and text have only the hash of a file. The transcript has the image or the sound."""
    if with_media and inline_media(part):
        return part
    if part.get("type") in ("image", "audio", "video", "document"):
        return {"type": "text", "text": f"[{part['type']} {content_id(part.get(part['type']))}]"}
    return {"type": "text", "text": part.get("text")} if part.get("type") == "text" else part


def _resolved(value: Any, attachments: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {name: _resolved(each, attachments) for name, each in value.items()}
    if isinstance(value, list):
        return [_resolved(each, attachments) for each in value]
    if isinstance(value, str) and value.startswith(("attachment://", "tc://")):
        return attachments.get(value.partition("://")[2], value)
    return value


def _scores(scores: dict[str, _Score]) -> Iterator[tuple[str, Score]]:
    for scorer, score in scores.items():
        parts = score.value if isinstance(score.value, dict) else {None: score.value}
        for key, value in parts.items():
            name = scorer if key is None else f"{scorer}.{key}"
            yield name, Score(_value(value), score.answer, score.answer is not None, score.explanation)


def _value(value: Any) -> float | None:
    """As Inspect's default, but that counts a value which it cannot read as 0."""
    if not isinstance(value, str):
        return number(value)
    with suppress(ValueError):
        return number(float(value))
    return _GRADES.get(value, _WORDS.get(value.lower()))
