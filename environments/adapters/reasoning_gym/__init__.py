"""What is known of each family of Reasoning Gym. It is read from a file, so the web process may ask."""

from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from environments.adapters.base import Adapter
from environments.check.findings import Family

# Written by `python -m environments.adapters.reasoning_gym.survey`.
SURVEY = Path(__file__).parent / "survey.json"


Families = TypeAdapter(dict[str, Family])


@cache
def families() -> dict[str, Family]:
    return Families.validate_json(SURVEY.read_bytes())


class ReasoningGymAdapter(Adapter):
    def family(self, name: str) -> Family | None:
        return families().get(name)

    def problem(self, name: str, settings: dict[str, Any]) -> str | None:
        """The library judges the settings' values, in qualification."""
        family = families().get(name)
        if family is None:
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, families(), n=1))
            return f"Reasoning Gym has no family named {name!r}.{hint}"
        if family.unsound:
            why = f"it did not pass the environment check. {family.unsound}"
            return f"Reasoning Gym's {name} is kept out, because {why}"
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


ADAPTER = ReasoningGymAdapter(
    name="reasoning_gym",
    environment="environments.adapters.reasoning_gym.adapter:ReasoningGym",
    replies="answer",
)
