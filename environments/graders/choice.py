"""Reads which lettered choice a reply picks. One that names several has picked none."""

import re

from environments.graders.reading import last_boxed

_ALONE = re.compile(r"\W{0,8}([A-Za-z])\W{0,8}")
_SMALL = re.compile(r"^\(?[a-z]\)|(?:(?<=[Aa]nswer is )|(?<=[Aa]nswer: ))\W{0,3}[a-z]\W{0,4}$")
_DENIED = re.compile(
    r"(?:\b[Nn]ot|n['’]t)(?: be)?(?: option| choice)?[ (*]{1,4}[A-Z]\b(?:\)? n?or \(?[A-Z]\b)?"
    r"|\b[A-Z][)*]{0,3} is(?: wrong| incorrect| not (?:correct|right|the)|n['’]t (?:correct|right|the))"
)
_STATED = re.compile(
    r"(?i:\b(?:answer|(?:correct|right|best) (?:choice|option))(?: is)?\W{1,8}(?:(?:option|choice) \W{0,4})?)"
    r"(?!I [a-z]|I['’]|A (?!because|since|or\b|and\b)[a-z])([A-Z])\b"
    r"(\W{0,4}(?:or|and|,|/)\W{0,4}(?!I [a-z])[A-Z]\b)?"
)
_HEDGE = re.compile(
    r"\b(?i:or|maybe|possibly|perhaps|(?:could|might|may)(?: also)? be)(?: option| choice)?[ (*]{1,4}"
    r"(?!I [a-z]|A [a-z])([A-Z])(?![\w'’-])"
)
_LABEL = re.compile(r"(?<!\S)[(*]{0,3}([A-Z])[).:]")
# "A" and "I" before a word are English.
_CAPITAL = re.compile(r"(?<![\w'’-])(?!I [a-z]|A (?!is\b|or\b|and\b)[a-z])([A-Z])(?![\w'’-])")
_PART_OF_A_NAME = re.compile(r"\b(?i:vitamin|hepatitis|type|group|class|plan|point|figure) [A-Z]\b")


def choice_in(text: str, letters: str) -> str | None:
    text = re.sub(r"\\(?:text|math)(?:bf|rm)?", "", last_boxed(text) or text).strip()
    text = _PART_OF_A_NAME.sub("…", _DENIED.sub("…", _SMALL.sub(lambda found: found[0].upper(), text)))
    if alone := _ALONE.fullmatch(text):
        named = {alone[1].upper()}
    elif stated := list(_STATED.finditer(text)):
        last = stated[-1]
        named = set() if last[2] else {last[1], *_HEDGE.findall(text[last.end() :].partition("\n")[0])}
    else:
        named = {*(_LABEL if _LABEL.match(text) else _CAPITAL).findall(text), *_HEDGE.findall(text)}
    named &= set(letters)
    return named.pop() if len(named) == 1 else None
