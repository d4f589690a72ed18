"""OfficeQA's published scoring rule, with its oddities, so that scores can be set beside published ones.

An acceptance test compares it with the benchmark's own scorer.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_CHARACTERS = 250
OPENING, CLOSING = "<FINAL_ANSWER>", "</FINAL_ANSWER>"

_TAG = re.compile(f"{OPENING}|{CLOSING}", re.IGNORECASE)
_CURRENCY = "[$£€¥₹¢₩₽]"
_IN_PARENTHESES = re.compile(rf"\( ?({_CURRENCY})? ?((?:\d{{1,3}}(?:,\d{{3}})+|\d+)(?:\.\d+)?) ?\)")
_GROUPED = re.compile(r"(?<![\d.])\d{1,3}(?:,\d{3})+(?:\.\d+)?(?!\d)")
_NUMBER = re.compile(r"(-?\d+\.?\d*)%?")
_ITEM = re.compile(r"(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?)%?")
_BRACKETED = re.compile(r"\[([^\[\]]+)\]")
# The largest that is named near a number is taken as its scale. It is compared, and never multiplied out.
_SCALES = [re.compile(rf"\b(?:{words})\b") for words in ("trillions?", "billions?|b", "millions?|m", "thousands?|k")]
_NEAR = 20
_UNITS = (r"\b(?:trillion|billion|million|thousand|hundred)s?\b|\bpercent(?:age)?\b", r"\b%\b")


class Figure(NamedTuple):
    value: float
    scale: int | None = None

    def matches(self, given: "Figure", tolerance: float) -> bool:
        if None not in (self.scale, given.scale) and self.scale != given.scale:
            return False
        return abs(self.value - given.value) / abs(self.value) <= tolerance if self.value else not given.value


def final_answer(reply: str) -> str:
    """What the last pair of tags holds, or else the whole reply."""
    answer, start = reply, None
    for tag in _TAG.finditer(reply):
        if len(tag[0]) == len(OPENING):
            start = start or tag.end()
        elif start:
            answer, start = reply[start : tag.start()], None
    return answer.strip()


def is_right(expected: str, answer: str, tolerance: float) -> bool:
    if len(answer.splitlines()) != 1 or len(answer) > MAX_CHARACTERS or "unable to determine" in answer.lower():
        return False
    wanted, given = _figures(expected), _figures(answer)
    if not wanted:
        return not given and _bare(expected) == _bare(answer)
    if re.search("<[^>]*>", answer):
        return False
    # A year is taken for context, unless the reference has one, or is one number with words.
    if not (any(_is_year(each.value) for each in wanted) or (len(wanted) == 1 and _words(expected))):
        given = [each for each in given if not _is_year(each.value)]
    if _is_list(expected, wanted):
        readings = [given, *_lists(_list_in(answer) or _tidy(answer), len(wanted))]
        return any(_in_order(wanted, reading, tolerance) for reading in readings)
    found = all(any(each.matches(other, tolerance) for other in given) for each in wanted)
    return found and len(given) == len(wanted) and _words_agree(expected, answer)


def _tidy(text: str) -> str:
    return " ".join(text.replace("−", "-").split())


def _is_year(value: float) -> bool:
    return 1900 <= value <= 2100 and value.is_integer()


def _signed(text: str) -> str:
    """Accountants put a negative amount in parentheses. A year there is no amount."""

    def negated(found: re.Match[str]) -> str:
        return f"-{found[2]}" if found[1] or not _is_year(float(found[2].replace(",", ""))) else found[0]

    return re.sub(_CURRENCY, "", _IN_PARENTHESES.sub(negated, _tidy(text)))


def _figures(text: str) -> list[Figure]:
    text = _GROUPED.sub(lambda found: found[0].replace(",", ""), _signed(text))
    figures = []
    for number in _NUMBER.finditer(text):
        near = text[max(number.start() - _NEAR, 0) : number.end() + _NEAR].lower()
        scale = next((place for place, words in enumerate(_SCALES) if words.search(near)), None)
        figures.append(Figure(float(number[1]), scale))
    return figures


def _words(text: str) -> str:
    """Without numbers, units and punctuation. One letter counts as none."""
    text = _NUMBER.sub("", _tidy(text).lower()).replace(",", "")
    for units in _UNITS:
        text = re.sub(units, "", text)
    words = " ".join(re.findall(r"\w+", text))
    return words if len(words) > 1 else ""


def _words_agree(expected: str, answer: str) -> bool:
    wanted, given = _words(expected), _words(answer)
    return not wanted or bool(given and (wanted in given or given in wanted))


def _bare(text: str) -> str:
    """Without quotes, and without an abbreviation in parentheses."""
    return " ".join(re.sub(r"\([^)]*\)", "", text.strip().lower().strip('"').strip("'")).split())


def _list_in(text: str) -> str | None:
    """What its only pair of brackets holds, if no digit is outside them."""
    pieces = _BRACKETED.split(_tidy(text))
    return pieces[1] if len(pieces) == 3 and not re.search(r"\d", pieces[0] + pieces[2]) else None


def _is_list(expected: str, wanted: list[Figure]) -> bool:
    items, plain = _list_in(expected), [Figure(each.value) for each in wanted]
    return items is not None and len(wanted) > 1 and plain in _lists(items, len(wanted))


def _lists(text: str, length: int) -> Iterator[list[Figure]]:
    """Every way to read it as that many numbers. A comma may part two of them, or group one's digits."""
    ends = [len(text)] if length == 1 else [comma.start() for comma in re.finditer(",", text)]
    for end in ends:
        if not re.search(r"\s,|,\s", item := text[:end].strip()) and (number := _ITEM.fullmatch(_signed(item))):
            first = Figure(float(number[1].replace(",", "")))
            yield from ([first, *rest] for rest in _lists(text[end + 1 :], length - 1)) if length > 1 else [[first]]


def _in_order(wanted: list[Figure], given: list[Figure], tolerance: float) -> bool:
    return len(wanted) == len(given) and all(map(Figure.matches, wanted, given, [tolerance] * len(wanted)))
