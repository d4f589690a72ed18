"""The events that jobs report. docs/events.md is the reference."""

import math
from contextlib import suppress
from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    BeforeValidator,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from heldout.media import MAX_MEDIA_BYTES
from heldout.protocol import TRACE_FIELDS
from runs.protocol.media import SHA256
from runs.protocol.text import MAX_GRADING_CHARACTERS, MAX_REWARD
from runs.protocol.vocabulary import Outcome, Phase

MAX_NAME_BYTES = 256
MAX_MESSAGE_CHARACTERS = 4096
MAX_VALUES = 1000
# In seconds since 1970.
EARLIEST_TIME, LATEST_TIME = 10**9, 10**10
MAX_REWARD_PARTS = 64
NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
REWARD_NOT_FINITE = "The reward was not a finite number, so it is stored as null."
TRACE_DROPPED = "The event was larger than 1 MiB, so its trace was dropped."


class EventError(ValueError):
    """The event cannot be accepted; the message names the cause."""

    def __init__(self, message: str, line: bytes | None = None) -> None:
        super().__init__(message)
        # For an error that takes its event's place in a batch. None if the event itself is lost.
        self.line = line


def _digits(value: object) -> object:
    return str(value) if type(value) is int else value


def _short(name: str) -> str:
    if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise ValueError(f"must be 1 to {MAX_NAME_BYTES} bytes long")
    return name


def _number(value: object) -> float:
    # Strict JSON encoders cannot write a bare NaN, so its name in quotes is taken too.
    if isinstance(value, str) and value in NOT_FINITE:
        return NOT_FINITE[value]
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("must be a number")
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def _summable(reward: float) -> float:
    if math.isfinite(reward) and abs(reward) > MAX_REWARD:
        raise ValueError(f"must be between -{MAX_REWARD} and {MAX_REWARD}")
    return reward


def _clipped(message: str) -> str:
    return message if len(message) <= MAX_MESSAGE_CHARACTERS else message[: MAX_MESSAGE_CHARACTERS - 6] + " [cut]"


Name = Annotated[str, BeforeValidator(_digits), AfterValidator(_short)]
Number = Annotated[float, BeforeValidator(_number)]
Step = Annotated[StrictInt, Field(ge=0, lt=2**63)]
GradingText = Annotated[str, BeforeValidator(_digits), Field(max_length=MAX_GRADING_CHARACTERS)]


class Grading(BaseModel):
    """What a grader needs to judge an attempt again. It is kept whatever the trace setting."""

    task: GradingText | None = None
    expected: GradingText | None = None
    # None when the grader could read no answer in the reply.
    answer: GradingText | None = None
    reason: GradingText | None = None
    truncated: StrictBool | None = None
    reply_sha256: Annotated[str, Field(max_length=64)] | None = None

    @property
    def is_only_a_hash(self) -> bool:
        """Then a null `answer` does not mean that none could be read."""
        return all(value is None for value in (self.task, self.expected, self.answer, self.reason, self.truncated))


class Usage(BaseModel):
    """What an attempt spent. Tokens are summed over its calls to the model. It is kept whatever the trace setting."""

    turns: Step | None = None
    tool_calls: Step | None = None
    prompt_tokens: Step | None = None
    completion_tokens: Step | None = None


def _usage_if_any(value: object, validate: ValidatorFunctionWrapHandler) -> Usage | None:
    """Unknown fields are ignored, and a program may have used this name for something else."""
    try:
        usage = validate(value)
    except ValidationError:
        return None
    return None if usage == Usage() else usage


def _usable_parts(value: object) -> dict[str, float] | None:
    """A part with no finite score is unknown, and must not cost the attempt its result."""
    parts: dict[str, float] = {}
    for name, score in value.items() if isinstance(value, dict) else ():
        with suppress(ValueError):
            if abs(number := _number(score)) <= MAX_REWARD and len(parts) < MAX_REWARD_PARTS:
                parts[_short(name)] = number + 0.0
    return parts or None


RewardParts = Annotated[dict[str, float] | None, BeforeValidator(_usable_parts)]


def _name_if_any(value: object) -> object:
    """A program may have used this field for something else, such as its variables."""
    return None if value == "" or isinstance(value, dict | list) else value


class TaskEvent(BaseModel):
    phase: Phase
    task_id: Name
    attempt: Annotated[StrictInt, Field(ge=1, lt=2**31)] = 1
    step: Step | None = None
    harness: Name | None = None
    environment: Annotated[Name | None, BeforeValidator(_name_if_any)] = None
    group: Name | None = None
    source: Name | None = None
    message: Annotated[str, AfterValidator(_clipped)] | None = None
    input: Any = None
    output: Any = None
    verifier: Any = None
    messages: Any = None
    tools: Any = None

    def identity(self) -> tuple[object, ...]:
        return identity_of(self)

    def trace(self) -> dict[str, Any]:
        return {name: value for name in TRACE_FIELDS if (value := getattr(self, name)) is not None}


IDENTITY = ("phase", "task_id", "attempt", "step", "harness", "group", "source", "environment")
_identity = attrgetter(*IDENTITY)


def identity_of(attempt: object) -> tuple[object, ...]:
    """Of an event or a result. Stored ids depend on it, so an environment is part of it only where one is named."""
    identity = _identity(attempt)
    return identity[:-1] if identity[-1] is None else identity


class TaskStarted(TaskEvent):
    kind: Literal["task_started"]


class TaskCompleted(TaskEvent):
    kind: Literal["task_completed"]
    outcome: Outcome
    reward: Annotated[Number, AfterValidator(_summable)] | None = None
    duration_ms: Annotated[Number, Field(ge=0, allow_inf_nan=False)] | None = None
    grading: Grading | None = None
    usage: Annotated[Usage | None, WrapValidator(_usage_if_any)] = None
    reward_parts: RewardParts = None

    @property
    def finite_reward(self) -> float | None:
        return self.reward + 0.0 if self.reward is not None and math.isfinite(self.reward) else None


def _time_if_any(value: object) -> object:
    """Unknown fields are ignored, and a program may have used this name for a duration."""
    return value if isinstance(value, int | float) and EARLIEST_TIME <= value <= LATEST_TIME else None


class Metric(BaseModel):
    kind: Literal["metric"]
    values: Annotated[dict[Name, Number], Field(min_length=1, max_length=MAX_VALUES)]
    step: Step | None = None
    phase: Phase | None = None
    source: Name | None = None
    event_id: Name | None = None
    wall_time: Annotated[float | None, BeforeValidator(_time_if_any)] = None


class MediaEvent(BaseModel):
    """An image or a sound, or one chunk of it."""

    kind: Literal["media"]
    sha256: Annotated[str, Field(pattern=f"^{SHA256}$")]
    size: Annotated[StrictInt, Field(gt=0, le=MAX_MEDIA_BYTES)]
    offset: Annotated[StrictInt, Field(ge=0, lt=MAX_MEDIA_BYTES)] = 0
    data: Base64Bytes


Event = TaskStarted | TaskCompleted | Metric
