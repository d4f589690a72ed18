"""Supervised training before GRPO: the recipe's part, and the lines of its dataset."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

# A stored dataset appears at `$HELDOUT_INPUTS/warm_start/dataset.jsonl`, and a run's own in the outputs' `warm_start`.
WARM_START_FOLDER = "warm_start"
DATASET_NAME = "dataset.jsonl"
WARM_START_OUTPUTS = [f"{WARM_START_FOLDER}/{pattern}" for pattern in ("adapter/**", "checkpoints/**", "*.json*")]
MAX_EXAMPLES = 100_000
_MESSAGE_FIELDS = ("role", "content", "tool_calls", "tool_call_id", "name")


class WarmStart(BaseModel, extra="forbid", frozen=True):
    source: Annotated[
        Literal["solutions", "run"],
        Field(description="The environment's reference solutions, or the passed training attempts of `run`."),
    ] = "solutions"
    run: Annotated[str | None, Field(max_length=36)] = None
    # Of the dataset that was made from `run`. It is filled in when the recipe is saved.
    sha256: Annotated[str | None, Field(pattern=r"^[0-9a-f]{64}$")] = None
    examples: Annotated[int, Field(ge=1, le=MAX_EXAMPLES, title="Most examples")] = 256
    epochs: Annotated[int, Field(ge=1, le=100, title="Epochs")] = 1
    batch_size: Annotated[int, Field(ge=1, le=1024, title="Batch size")] = 8
    learning_rate: Annotated[float, Field(gt=0, le=1, title="Warm start's learning rate")] = 3e-4

    @model_validator(mode="after")
    def _names_its_source(self) -> Self:
        if (self.source == "run") != bool(self.run):
            raise ValueError("needs run when its source is run, and takes none otherwise")
        return self


class Example(BaseModel):
    """One conversation that passed, in the shape that TRL and OpenAI's API read."""

    task_id: str
    # The task's text, which gives its id in any environment that has it.
    task: str | None = None
    harness: str | None = None
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None

    def line(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode() + b"\n"


def to_imitate(messages: Sequence[Mapping[str, Any]], replies: int | None = None) -> list[dict[str, Any]]:
    """The conversation up to its last reply. Assistant messages before the last `replies` came with the task."""
    kept = [{name: message[name] for name in _MESSAGE_FIELDS if name in message} for message in messages]
    turns = [index for index, message in enumerate(kept) if message["role"] == "assistant"]
    for index in turns[:-replies] if replies else []:
        # OpenAI's mark for a message that is not to be learnt.
        kept[index]["weight"] = 0
    return kept[: turns[-1] + 1] if turns else []


def is_taught(message: Mapping[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0
