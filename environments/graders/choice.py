"""Reads which lettered choice a reply picks. One that names several has picked none."""

import re

from environments.graders.reading import last_boxed

_ALONE = re.compile(r"\W{0,8}([A-Za-z])\W{0,8}")
_STATED = re.compile(
    r"(?i:\b(?:answer|(?:correct|right|best) (?:choice|option))(?: is)?\W{1,8}(?:(?:option|choice) \W{0,4})?)"
    r"(?!I [a-z]|I['’]|A (?!because|since|or\b|and\b)[a-z])([A-Z])\b"
    r"(\W{0,4}(?:or|and|,|/)\W{0,4}(?!I [a-z])[A-Z]\b)?"
)
_LABEL = re.compile(r"(?<!\S)[(*]{0,3}([A-Z])[).:]")
# "A" and "I" before a word are English.
_CAPITAL = re.compile(r"(?<![\w'’-])(?!I [a-z]|A (?!is\b|or\b|and\b)[a-z])([A-Z])(?![\w'’-])")


def choice_in(text: str, letters: str) -> str | None:
    text = (last_boxed(text) or text).replace("\\text", "").strip()
    if alone := _ALONE.fullmatch(text):
        named = {alone[1].upper()}
    elif stated := _STATED.findall(text):
        letter, another = stated[-1]
        named = set() if another else {letter}
    else:
        named = set((_LABEL if _LABEL.match(text) else _CAPITAL).findall(text))
    named &= set(letters)
    return named.pop() if len(named) == 1 else None
