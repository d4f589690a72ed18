"""Supervised training before GRPO: the recipe's part, and the lines of its dataset."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

# Where a stored dataset appears: `$HELDOUT_INPUTS/warm_start/dataset.jsonl`.
WARM_START_INPUT = "warm_start"
DATASET_NAME = "dataset.jsonl"
WARM_START_OUTPUTS = "warm_start/**"
MAX_EXAMPLES = 100_000


class WarmStart(BaseModel, extra="forbid", frozen=True):
    source: Annotated[
        Literal["solutions", "run"],
        Field(description="The environment's reference solutions, or the passed training attempts of `run`."),
    ] = "solutions"
    run: Annotated[str | None, Field(max_length=36)] = None
    # Of the dataset that was made from `run`. It is filled in when the recipe is saved.
    sha256: Annotated[str | None, Field(pattern=r"^[0-9a-f]{64}$")] = None
    examples: Annotated[int, Field(ge=1, le=MAX_EXAMPLES, description="The most conversations to train on.")] = 256
    epochs: Annotated[int, Field(ge=1, le=100)] = 1
    batch_size: Annotated[int, Field(ge=1, le=1024)] = 8
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 3e-4

    @model_validator(mode="after")
    def _names_its_source(self) -> Self:
        if (self.source == "run") != bool(self.run):
            raise ValueError("needs run when its source is run, and takes none otherwise")
        return self


class Example(BaseModel):
    """One conversation that passed, in the shape that TRL and OpenAI's API read."""

    task_id: str
    harness: str | None = None
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
