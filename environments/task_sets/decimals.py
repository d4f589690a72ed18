"""Spreadsheets in much of the world save 3.5 as 3,5. Answers are kept with a point."""

import re

from environments.task_sets.table import Unreadable, quoted

_BEFORE, _AFTER = r"[-+−]?(?:(?:€|R\$) ?)?", r"(?:[eE][-+]?\d+)?(?: ?[%€]| (?:°|[^\W\d])[^\s,.]{0,11})?"
_WITH_COMMA = re.compile(_BEFORE + r"(?:\d+|[1-9]\d{0,2}(?:[. \u202f]\d{3})+)(?:,\d+)?" + _AFTER)
_WITH_POINT = re.compile(_BEFORE + r"(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?" + _AFTER)


def uses_decimal_commas(answers: list[tuple[str, str]], delimiter: str) -> bool:
    """`answers` holds each answer with its place. Refuses a file that leaves it open."""
    # Where cells are divided by semicolons, 12.500 may be as much in doubt as 12,500.
    marks = set(",." if delimiter == ";" else ",")
    commas = [(answer, place) for answer, place in answers if marks & set(answer) and _WITH_COMMA.fullmatch(answer)]
    numbers_only = all(_WITH_COMMA.fullmatch(answer) or _WITH_POINT.fullmatch(answer) for answer, _ in answers)
    # Among words, and with commas between the cells, 3,5 is as likely to be a list.
    if not commas or not (delimiter == ";" or numbers_only):
        return False
    for_comma = next((each for each in commas if not _WITH_POINT.fullmatch(each[0])), None)
    for_point = any(_WITH_POINT.fullmatch(answer) and not _WITH_COMMA.fullmatch(answer) for answer, _ in answers)
    if for_comma and not for_point:
        return True
    if not for_comma and (for_point or delimiter != ";"):
        return False
    answer, place = for_comma or commas[0]
    mark = "comma" if "," in answer else "point"
    doubt = (
        "while other answers have a decimal point" if for_point else f"where the {mark} may mark decimals or thousands"
    )
    raise Unreadable(
        f"{place} has the answer {quoted(answer)}, {doubt}. Say which is the decimal mark.", "decimal_mark"
    )


def with_point(answer: str) -> str:
    if not _WITH_COMMA.fullmatch(answer):
        return answer
    return re.sub(r"(?<=\d)[. \u202f](?=\d)", "", answer).replace(",", ".")
