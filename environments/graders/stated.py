"""Which numbers a reply gives as its answer. The last one alone would pass "41 or 42", and √2 for 2."""

import re

from environments.graders.markup import without_markup
from environments.graders.quantities import Quantity, quantities_in
from environments.graders.reading import last_boxed

_CONTEXT = 40
_ASIDE = re.compile(r"(\d%?(?: [A-Za-z]{1,20})?)(?: \((?!or\b|maybe\b)[^()]{0,200}\)|, not \S{1,20})\W{0,4}$")
_OR = re.compile(
    r"[^\n.=]{0,12}\b(?:or|maybe|possibly|perhaps|(?:could|might|may)(?: also)? be)\b"
    r"(?: about| approximately| \w ?=)?[\s\\(]*",
    re.IGNORECASE,
)
_LIST = re.compile(r"(?:\\\))? ?(?:[,;]|,? ?and|to)? ?(?:\\\()?")
_LINE_START = re.compile(r"(?:^|\n)[-•]? *$")
_NEXT_LINE = re.compile(r" ?\n[-•]? *")
_CHANGE = re.compile(r"(?i)\b(?:from|round\w*|simplif\w+|convert\w*) $")
_NOT_ALONE_AFTER = re.compile(
    r"(?:[\^√±≠≤≥]|\\(?:pm|neq?|[lg]eq?)|\w\{|(?:sqrt|log|ln|sin|cos|tan)\(?|[\w)π]/|\d:$"
    r"|(?:[\d)]|\b[a-z]) ?[-+/×÷]|(?:\bnot|n['’]t|\b(?:less|more|greater|fewer) than)) ?$"
)
_NOT_ALONE_BEFORE = re.compile(r"[\^²³]| ?(?:[π√]|\\pi\b|\\sqrt)")
# "B12" and "x > 12", but not "USD12", "\to12", "-> 12", "<b>12" or "<12>".
_NAME = re.compile(r"(?<![\\A-Za-z])(?:(?!USD|EUR|GBP|JPY)[A-Z]+|[a-z])$")
_BOUND = re.compile(r"(?:(?:^|[\s(]|(?<![</\w])(?:\d+|[a-z]))[<>]=?|\\[lg]t) ?$")


def stated_in(reply: str, count: int, decimal_mark: str, *, strict: bool = False) -> tuple[str, list[Quantity]]:
    """The last `count` numbers with those that are offered beside them, and the stretch of text that holds them."""
    text = without_markup(last_boxed(reply) or reply)
    if count == 1:
        text = _ASIDE.sub(r"\1", text)
    found = quantities_in(text, decimal_mark)
    first = max(len(found) - count, 0)
    while first and _are_alternatives(text, found[first - 1], found[first]):
        first -= 1
    if not found or _is_part_of_more(text, found[first].start, found[-1].end):
        return "", []
    if strict and _is_name_or_bound(text, found[first].start, found[-1].end):
        return "", []
    return text[found[first].start : found[-1].end], found[first:]


def _are_alternatives(text: str, one: Quantity, other: Quantity) -> bool:
    between = text[one.end : other.start]
    if _OR.fullmatch(between):
        return True
    if _NEXT_LINE.fullmatch(between):
        return bool(_LINE_START.search(_before(text, one.start)))
    # None of these is a list: "30 equals 42", "In 2020, 42 people", "from 40 to 42".
    is_alike = one.unit == other.unit or {"": not one.unit, ",": not other.unit}.get(between.strip(), True)
    return bool(_LIST.fullmatch(between)) and is_alike and not _CHANGE.search(_before(text, one.start))


def _is_part_of_more(text: str, start: int, end: int) -> bool:
    """Of a formula that was not worked out, a range, a bound or a denial."""
    return bool(_NOT_ALONE_AFTER.search(_before(text, start)) or _NOT_ALONE_BEFORE.match(text, end))


def _is_name_or_bound(text: str, start: int, end: int) -> bool:
    before = _before(text, start)
    return bool((text[start].isdigit() and _NAME.search(before)) or (_BOUND.search(before) and text[end:][:1] != ">"))


def _before(text: str, start: int) -> str:
    return text[max(start - _CONTEXT, 0) : start]
