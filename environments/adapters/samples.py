"""The tasks of a library that has its own data set in memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from pydantic import Field

from environments.adapters.base import Adapter, Options
from environments.episodes import EnvironmentFailure, Player, Split, Task, script
from environments.splits import with_own_split
from runs.evidence.task_text import text_key
from runs.protocol.text import digest_of, storable

ANSWER_MARK = "{answer}"


class SampleOptions(Options):
    # What the environment or task is made with.
    args: dict[str, Any] = {}
    pass_at: float | None = None
    # A right reply, for the scripted player.
    reference: str | None = None
    evaluation_only: bool = False
    deterministic: bool = False
    # Whether episodes reach the internet. Opening the environment always can.
    network: bool = False
    timeout_seconds: float = Field(default=300, gt=0)


class SampleAdapter(Adapter):
    def source(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        only = bool(settings.get("evaluation_only"))
        label = f"{self.name}: {name}"
        return {"adapter": self.name, "name": name, "label": label, "settings": settings, "evaluation_only": only}


@dataclass(frozen=True)
class Sample:
    # The library's own object.
    own: Any
    question: str
    answer: str
    # JSON of whatever else decides the episode, without its position or id.
    rest: Any


class Samples:
    """A task is its question. Only where several of one set share one does it include what tells them apart."""

    def __init__(self, options: SampleOptions, training: Iterable[Sample], held_out: Iterable[Sample] = ()) -> None:
        self._options = options
        sides = list(training), list(held_out)
        if not any(sides):
            raise EnvironmentFailure("The environment has no tasks.")
        if options.evaluation_only and sides[1]:
            sides = [], sides[1]
        # An evaluation set may repeat a training question with its answer in another form, or with its own labels.
        shared = _shared_questions(sides[0]) | _shared_questions(sides[1])
        self._by_id: dict[str, Sample] = {}
        tasks: tuple[list[Task], list[Task]] = [], []
        for side, samples in zip(tasks, sides, strict=True):
            for sample in samples:
                is_shared = text_key(sample.question) in shared or not sample.question
                side.append(task := Task(sample.question, sample.answer, state=_secret(sample) if is_shared else ""))
                self._by_id.setdefault(task.id, sample)
        if options.evaluation_only:
            chosen = [replace(task, split=Split.HELD_OUT) for task in tasks[1] or tasks[0]]
        else:
            chosen = with_own_split(*tasks, lambda task: replace(task, state=""))
        # A library may shuffle with no seed.
        self._tasks = sorted({task.id: task for task in reversed(chosen)}.values(), key=lambda task: task.id)

    def tasks(self, seed: int) -> Iterator[Task]:
        return iter(Random(seed).sample(self._tasks, len(self._tasks)))

    def of(self, task: Task) -> Sample:
        if task.id not in self._by_id:
            raise EnvironmentFailure("The environment gave other tasks when it was opened again. Give it a seed.")
        return self._by_id[task.id]

    def solution(self, task: Task) -> Player | None:
        template = self._options.reference
        return script(template.replace(ANSWER_MARK, task.expected)) if template else None


def question_in(prompt: str | Sequence[dict[str, Any]] | None) -> str:
    """Without the system prompt, so that a new wording of it moves no task to another split."""
    if prompt is None or isinstance(prompt, str):
        return prompt or ""
    return "\n\n".join(_text(message.get("content")) for message in prompt if message["role"] != "system")


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return content or ""
    parts = ({key: value for key, value in part.items() if value is not None} for part in content)
    return "\n".join(part.get("text", "") if part["type"] == "text" else f"[{_digest(part)}]" for part in parts)


def _shared_questions(samples: Iterable[Sample]) -> set[int]:
    secrets: dict[int, set[str]] = defaultdict(set)
    for sample in samples:
        secrets[text_key(sample.question)].add(_secret(sample))
    return {question for question, found in secrets.items() if len(found) > 1}


def _secret(sample: Sample) -> str:
    return _digest(sample.answer or sample.rest)


def _digest(value: Any) -> str:
    return digest_of(storable(value))[:16]
