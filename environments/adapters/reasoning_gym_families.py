"""What is known of each family of Reasoning Gym. It is read from a file, so the web process may ask."""

from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from environments.check.findings import CheckReport

# Written by `python -m environments.check.survey`.
SURVEY = Path(__file__).parents[1] / "catalog" / "data" / "reasoning_gym.json"


class Family(BaseModel):
    # The settings that JSON can express, with their defaults.
    settings: dict[str, Any]
    # The library's curriculum, easiest first: for each level, the settings that it changes.
    levels: dict[str, dict[str, Any]]
    executes_replies: bool
    # At the default settings. None if the family could not give its tasks.
    check: CheckReport | None
    # Why it is kept out, if it is.
    unsound: str | None


Families = TypeAdapter(dict[str, Family])


@cache
def families() -> dict[str, Family]:
    return Families.validate_json(SURVEY.read_bytes())


def family_problem(name: str, settings: dict[str, Any]) -> str | None:
    """Why a recipe cannot use this family with these settings. The library judges their values, in qualification."""
    family = families().get(name)
    if family is None:
        hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, families(), n=1))
        return f"Reasoning Gym has no family named {name!r}.{hint}"
    if family.unsound:
        return f"Reasoning Gym's {name} is kept out, because it did not pass the environment check. {family.unsound}"
    for key, value in settings.items():
        if key not in family.settings:
            return f"{name} has no setting {key!r}. It has: {', '.join(family.settings) or 'none'}."
        default = family.settings[key]
        if default is not None and _kind(value) != _kind(default) and (type(value), type(default)) != (int, float):
            return f"{name}'s setting {key} must be {_kind(default)}; got {value!r:.80}."
    return None


def _kind(value: object) -> str:
    kinds = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}
    return kinds.get(type(value), "a table")
