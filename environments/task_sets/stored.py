"""A task set as it is kept: one line of canonical JSON for each task. The same tasks give the same bytes."""

import json
from dataclasses import dataclass, field
from typing import Any

from environments.episodes import Message, Split, Task, Tool
from runs.protocol.media import Part, described, media_in
from runs.protocol.text import canonical_json

TASKS_INPUT = "tasks"
TASKS_FILE = "tasks.jsonl"


def further_input(sha256: str) -> str:
    """Where a job finds the set of any environment but its first."""
    return f"{TASKS_INPUT}-{sha256[:16]}"


@dataclass(slots=True)
class StoredTask:
    prompt: str
    answer: str = ""
    # The opening, where it is more than `prompt` as one user message.
    messages: list[Message] | None = None
    # A whole reply that is right, for a warm start.
    solution: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    split: Split | None = None
    # Those that the model is offered. The answer is then the calls that it should make.
    tools: list[Tool] | None = None

    @classmethod
    def from_line(cls, line: bytes) -> "StoredTask":
        fields = json.loads(line)
        return cls(**fields | {"split": Split(fields["split"])})

    def as_json(self) -> dict[str, Any]:
        always = {"prompt": self.prompt, "answer": self.answer, "split": self.split}
        extras = {"messages": self.messages, "solution": self.solution, "columns": self.columns, "tools": self.tools}
        return always | {name: value for name, value in extras.items() if value}

    def named_columns(self) -> list[tuple[str, Any]]:
        """For templates, where a column named "items" would hide the method."""
        return list(self.columns.items())

    @property
    def media(self) -> list[Part]:
        return media_in(self.messages)

    def described_messages(self) -> list[tuple[str, str]]:
        """For templates: each role with its text, unless the prompt and the media say it all."""
        several = self.messages if self.messages and len(self.messages) > 1 else []
        return [(message["role"], described(message["content"])) for message in several]

    def line(self) -> bytes:
        return canonical_json(self.as_json()) + b"\n"

    def task(self) -> Task:
        data = {"columns": self.columns, "solution": self.solution} | ({"tools": self.tools} if self.tools else {})
        return Task(self.prompt, self.answer, data, self.messages, split=self.split)
