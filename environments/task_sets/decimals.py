"""Spreadsheets in much of the world save 3.5 as 3,5. Answers are kept with a point."""

import re

from environments.task_sets.table import Unreadable, quoted

_WITH_COMMA = re.compile(r"[-+−]?(?:\d+|[1-9]\d{0,2}(?:[. \u202f]\d{3})+)(?:,\d+)?(?:[eE][-+]?\d+)?(?: ?[%€])?")
_WITH_POINT = re.compile(r"[-+−]?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?(?:[eE][-+]?\d+)?(?: ?[%€])?")


def uses_decimal_commas(answers: list[tuple[str, str]], delimiter: str) -> bool:
    """`answers` holds each answer with its place. Refuses a file that leaves it open."""
    commas = [(answer, place) for answer, place in answers if "," in answer and _WITH_COMMA.fullmatch(answer)]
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
    doubt = (
        "while other answers have a decimal point" if for_point else "where the comma may mark decimals or thousands"
    )
    raise Unreadable(
        f"{place} has the answer {quoted(answer)}, {doubt}. Say which is the decimal mark.", "decimal_mark"
    )


def with_point(answer: str) -> str:
    if not _WITH_COMMA.fullmatch(answer):
        return answer
    return re.sub(r"[. \u202f](?=\d)", "", answer).replace(",", ".")
