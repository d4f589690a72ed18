"""Right actions for some kinds of page, worked out from the same text that the model reads."""

import re
from collections.abc import Callable


def winning_actions(name: str, opening: str) -> list[str]:
    """Empty when no way to pass is known."""
    return SOLVERS[name](opening) if name in SOLVERS else []


def _numbers(opening: str, description: str) -> list[str]:
    return re.findall(rf"^\[(\d+)\] {description}", opening, re.MULTILINE)


def _named(opening: str) -> list[str]:
    """What the instruction has in quotes."""
    return re.findall(r'"([^"]*)"', opening.partition("\n")[0])


def _click_named(tag: str) -> Callable[[str], list[str]]:
    return lambda opening: [f"click {ref}" for ref in _numbers(opening, f'{tag} "{re.escape(_named(opening)[0])}"')[:1]]


def _submit(opening: str) -> str:
    return f"click {_numbers(opening, 'button')[-1]}"


def _fill(opening: str) -> list[str]:
    fields = zip(_numbers(opening, "input"), _named(opening), strict=True)
    return [*(f"type {ref} {text}" for ref, text in fields), _submit(opening)]


def _tick(opening: str) -> list[str]:
    wanted = opening.removeprefix("Select ").partition(" and click Submit.")[0].split(", ")
    boxes = [_numbers(opening, rf'input \w+ unchecked\n\[\d+\] label "{re.escape(name)}"') for name in wanted]
    return [*(f"click {refs[0]}" for refs in boxes if refs), _submit(opening)]


def _choose(opening: str) -> list[str]:
    wanted = opening.removeprefix("Select ").partition(" from the list")[0]
    return [f"select {_numbers(opening, 'select')[0]} {wanted}", _submit(opening)]


SOLVERS: dict[str, Callable[[str], list[str]]] = {
    "choose-list": _choose,
    "click-button": _click_named("button"),
    "click-checkboxes": _tick,
    "click-option": _tick,
    "enter-text": _fill,
    "login-user": _fill,
}
