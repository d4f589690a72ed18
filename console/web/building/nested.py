"""The builder's fields are named by their paths in a recipe's choices, as `trainer__lora_rank` is."""

from typing import Any

from console.web.plans.launch_form import Body

SEPARATOR = "__"


def value_at(body: Body, name: str) -> Any:
    found: Any = body
    for key in name.split(SEPARATOR):
        found = found.get(key) if isinstance(found, dict) else None
    return found


def nested(values: Body) -> Body:
    body: Body = {}
    for name, value in values.items():
        *tables, key = name.split(SEPARATOR)
        place = body
        for table in tables:
            place = place.setdefault(table, {})
        place[key] = value
    return body


def field_of(path: str, names: set[str]) -> str | None:
    """The field that holds what a refusal names, or else the nearest that holds the table around it."""
    keys = path.split(".")
    candidates = (SEPARATOR.join(keys[:length]) for length in range(len(keys), 0, -1))
    return next((name for name in candidates if name in names), None)
