"""Lays out a trace for reading, in the same way for every harness and environment."""

from dataclasses import dataclass
from typing import Any

from runs.protocol.conversation import Call, Said, as_text, conversation_in

LONG_CHARACTERS = 1500
LONG_LINES = 20


@dataclass(frozen=True)
class Passage:
    text: str
    label: str = ""

    @property
    def is_long(self) -> bool:
        return len(self.text) > LONG_CHARACTERS or self.text.count("\n") > LONG_LINES


@dataclass(frozen=True)
class Turn:
    said: Said
    # Which of the model's turns this is, where it took several.
    number: int | None
    # The tool whose result this is.
    tool: str | None

    @property
    def passage(self) -> Passage | None:
        return Passage(self.said.text) if self.said.text or not self.said.calls else None

    @property
    def reasoning(self) -> Passage | None:
        return Passage(self.said.reasoning) if self.said.reasoning else None

    @property
    def calls(self) -> list[tuple[str, list[Passage]]]:
        return [(call.name, _arguments(call)) for call in self.said.calls]


def turns_of(trace: dict[str, Any]) -> list[Turn]:
    conversation = conversation_in(trace)
    several = sum(said.role == "assistant" for said in conversation) > 1
    turns, number = [], 0
    tools: dict[str | None, str] = {}
    for said in conversation:
        number += said.role == "assistant"
        # As they come, because some harnesses use the same id in every turn.
        tools.update((call.id, call.name) for call in said.calls if call.id)
        turns.append(Turn(said, number if several and said.role == "assistant" else None, tools.get(said.call_id)))
    return turns


def _arguments(call: Call) -> list[Passage]:
    """One by one, so that a script or a file's content reads as it was written and not as a JSON string."""
    if isinstance(call.arguments, dict):
        return [Passage(as_text(value), name) for name, value in call.arguments.items()]
    return [Passage(as_text(call.arguments), "unreadable")]
