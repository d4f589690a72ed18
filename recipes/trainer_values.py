"""The values that a launch gives to a recipe's open settings."""

from itertools import product
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, create_model

from recipes.definition import LABELS, Trainer, input_type, optional, settings_of
from teams.validation import Body

MAX_ARMS = 32
Choice = dict[str, int | float]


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


_OVERRIDES: dict[str, Any] = {
    name: (Values[input_type(field)] | None, optional(title=field.title))  # type: ignore[misc]
    for name, field in settings_of(Trainer).items()
    if name in LABELS
}
Overrides: Any = create_model(
    "Overrides",
    __base__=Body,
    __doc__="A number, or a list of numbers. Several values make a sweep, with an arm for each combination.",
    **_OVERRIDES,
)


def combinations(values: dict[str, list[int | float]]) -> list[Choice]:
    return [dict(zip(values, each, strict=True)) for each in product(*values.values())]


def in_words(choice: Choice) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in choice.items())
