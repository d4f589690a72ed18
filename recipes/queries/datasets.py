"""A run's passed training attempts, as conversations for supervised training."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from django.db.models import QuerySet
from pydantic import BaseModel, Field, ValidationError

from environments import media
from recipes.definition import Example, to_imitate
from runs.models import Attempt, Run
from runs.protocol.media import SHA256, media_in
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Outcome, Phase
from runs.queries.access import ancestors
from runs.queries.media import read_media
from runs.queries.results import TRACE_BATCH, in_order
from teams.refusals import Conflict

_COLUMNS = ("seq", "task_id", "harness", "grading", "usage", "trace__content")


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(BaseModel):
    function: _Function


class _Part(BaseModel):
    text: str


class _File(BaseModel):
    type: Literal["image", "audio"]
    sha256: str = Field(pattern=f"^{SHA256}$")


class _Message(BaseModel):
    """A custom run may put any JSON in a trace, and only this much can be trained on."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part | _File] | None = None
    tool_calls: list[_Call] | None = None


def _passed_attempts(run: Run) -> QuerySet[Attempt]:
    return run.attempts.filter(phase=Phase.TRAINING, outcome=Outcome.PASSED, has_trace=True, trace__isnull=False)


def why_no_dataset(run: Run) -> str | None:
    lineage = [*ancestors(run), run]
    # The rest would be a smaller dataset, and could not be checked against the text of every held-out task.
    if pruned := [each for each in lineage if "traces" in each.pruned]:
        return f"The traces of {pruned[0].name} were pruned by retention, so the text of its attempts is gone."
    if any(_passed_attempts(each).exists() for each in lineage):
        return None
    if Attempt.objects.filter(run__in=lineage, phase=Phase.TRAINING, outcome=Outcome.PASSED).exists():
        return f"{run.name} kept no traces, so the text of its passed attempts is gone."
    return f"{run.name} has no training attempt that passed."


def examples_of(run: Run) -> Iterator[Example]:
    """Each distinct conversation once, those of the runs that it resumes first. No task that was scored is in it."""
    if reason := why_no_dataset(run):
        raise Conflict(reason)
    return _distinct([*ancestors(run), run])


def with_files(run: Run, examples: Iterable[Example]) -> Iterator[Example]:
    """In base64, as OpenAI's API takes them. An example whose file never arrived is left out."""
    for example in examples:
        files = {part["sha256"]: read_media(run.team_id, part["sha256"]) for part in media_in(example.messages)}
        if all(files.values()):
            yield example.with_messages(media.inline_messages(example.messages, lambda part: files[part["sha256"]]))  # noqa: B023


def _distinct(lineage: list[Run]) -> Iterator[Example]:
    scored = Attempt.objects.filter(run__in=lineage).exclude(phase=Phase.TRAINING)
    ids = set(scored.values_list("task_id", flat=True))
    # Of a custom run, which may give one task two ids, the text is in either place.
    texts = {
        digest_of(text)
        for task, asked in scored.values_list("grading__task", "trace__content__input").iterator()
        if (text := task or asked)
    }
    seen: set[str] = set()
    for run in lineage:
        for row in in_order(_passed_attempts(run), *_COLUMNS, batch=TRACE_BATCH):
            example = _example(row)
            text = (row["grading"] or {}).get("task") or row["trace__content"].get("input")
            if example is None or example.task_id in ids or digest_of(text) in texts:
                continue
            if (digest := digest_of([example.messages, example.tools])) not in seen:
                seen.add(digest)
                yield example


def _example(row: dict[str, Any]) -> Example | None:
    trace = row["trace__content"]
    messages = trace.get("messages") or [
        *_as_messages("user", trace.get("input")),
        *_as_messages("assistant", trace.get("output")),
    ]
    try:
        # A subagent has a conversation of its own.
        messages = [message for message in messages if "subagent" not in message]
        roles = [_Message.model_validate(message).role for message in messages]
        if "assistant" not in roles or "user" not in roles[: roles.index("assistant")]:
            return None
        return Example(
            task_id=row["task_id"],
            task=(row["grading"] or {}).get("task"),
            harness=row["harness"],
            messages=to_imitate(messages, (row["usage"] or {}).get("turns")),
            tools=trace.get("tools") or None,
        )
    except (ValidationError, TypeError):
        return None


def _as_messages(role: str, value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [{"role": role, "content": value}]
