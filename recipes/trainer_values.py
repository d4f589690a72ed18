"""The range of each trainer setting that a recipe may open, and the values that a launch gives them."""

from itertools import product
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from recipes.definition import Openable, optional
from teams.validation import Body

MAX_ARMS = 32
LABELS: dict[Openable, str] = {
    "learning_rate": "Learning rate",
    "lora_rank": "LoRA rank",
    "lora_alpha": "LoRA alpha",
    "prompts_per_step": "Prompts per step",
    "samples_per_prompt": "Samples per prompt",
    "temperature": "Temperature",
    "kl_coefficient": "KL coefficient",
}

LearningRate = Annotated[float, Field(strict=True, gt=0, le=1)]
# The largest that vLLM serves.
LoraRank = Annotated[StrictInt, Field(ge=1, le=512)]
LoraAlpha = Annotated[StrictInt, Field(ge=1, le=4096)]
PromptsPerStep = Annotated[StrictInt, Field(ge=1, le=4096)]
SamplesPerPrompt = Annotated[StrictInt, Field(ge=2, le=1024)]
Temperature = Annotated[float, Field(strict=True, ge=0.01, le=5)]
KlCoefficient = Annotated[float, Field(strict=True, ge=0, le=10)]
Choice = dict[Openable, int | float]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _distinct(values: list[Any]) -> list[Any]:
    if len(set(values)) < len(values):
        raise ValueError("lists a value twice")
    return values


T = TypeVar("T")
Values = Annotated[
    list[T],
    Field(min_length=1, max_length=MAX_ARMS),
    AfterValidator(_distinct),
    BeforeValidator(_listed, json_schema_input_type=float | list[float]),
]


class Overrides(Body):
    """A number, or a list of numbers. Several values make a sweep, with an arm for each combination."""

    learning_rate: Values[LearningRate] | None = optional()
    lora_rank: Values[LoraRank] | None = optional()
    lora_alpha: Values[LoraAlpha] | None = optional()
    prompts_per_step: Values[PromptsPerStep] | None = optional()
    samples_per_prompt: Values[SamplesPerPrompt] | None = optional()
    temperature: Values[Temperature] | None = optional()
    kl_coefficient: Values[KlCoefficient] | None = optional()


def combinations(values: dict[Openable, list[int | float]]) -> list[Choice]:
    return [dict(zip(values, each, strict=True)) for each in product(*values.values())]


def in_words(choice: Choice) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in choice.items())
