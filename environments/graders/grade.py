"""What every grader is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from runs.protocol.vocabulary import Outcome

CUT_OFF = "The reply was cut off at the token limit."
NO_ANSWER = "The reply holds no answer that the grader can read."


class GraderFailed(Exception):
    """The attempt could not be judged, so it is an error and not a wrong answer. The message is a sentence."""


@dataclass(frozen=True)
class Submission:
    reply: str
    expected: str
    truncated: bool = False
    # The messages before the reply, and the task's other columns. Only an uploaded function reads them.
    messages: Sequence[Mapping[str, Any]] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)
    # For such a function too: the reply's tokens, where there is a tokenizer, and the trainer's state, in training.
    token_ids: Sequence[int] | None = None
    trainer_state: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Grade:
    """The reward may be shaped, and the outcome never is. An error has no reward."""

    outcome: Outcome
    reward: float | None
    answer: str | None
    reason: str
    # No judge is to be asked: the reply was cut off, is empty or failed a gate.
    final: bool = field(default=False, compare=False, kw_only=True)
    # Where the grader has several parts: the score of each that was asked, by name and before weighting.
    parts: dict[str, float] = field(default_factory=dict, compare=False, kw_only=True)


def numbered(names: list[str]) -> list[str]:
    """Tells parts of one name apart."""
    return [
        name if names.count(name) == 1 else f"{name} {names[: at + 1].count(name)}" for at, name in enumerate(names)
    ]


class Grader(Protocol):
    @property
    def reads_columns(self) -> bool: ...

    def grade(self, submission: Submission) -> Grade: ...

    def grade_group(self, group: Sequence[Submission]) -> list[Grade]:
        """Attempts at one task. A Python function sees them together, and may compare them."""

    def right_reply(self, expected: str) -> str:
        """The expected answer, in the form that this grader asks for. Empty where it is only a pattern."""


def _is_system_text(message: Mapping[str, Any]) -> bool:
    return message["role"] == "system" and not isinstance(message["content"], list)


def with_system_prompt(messages: Sequence[Any], system_prompt: str | None) -> list[Any]:
    """The recipe's system prompt comes first, in one message with the task's own."""
    own = [message["content"] for message in messages[:1] if _is_system_text(message)]
    system = "\n\n".join(filter(None, [system_prompt, *own]))
    return [*([{"role": "system", "content": system}] if system else []), *messages[len(own) :]]
