"""Habits of spreadsheets: decimal commas, accountants' negatives and rows of totals."""

import math
import re

from environments.task_sets.options import Options
from environments.task_sets.readers.formats import SourceRow
from environments.task_sets.table import BadRow, Unreadable, quoted, text_in

_BEFORE, _AFTER = r"[-+−]?(?:(?:€|R\$) ?)?", r"(?:[eE][-+]?\d+)?(?: ?[%€]| (?:°|[^\W\d])[^\s,.]{0,11})?"
_WITH_COMMA = re.compile(_BEFORE + r"(?:\d+|[1-9]\d{0,2}(?:[. \u202f]\d{3})+)(?:,\d+)?" + _AFTER)
_WITH_POINT = re.compile(_BEFORE + r"(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?" + _AFTER)
_NUMBER = re.compile(r"-?\d[\d,]{0,30}(?:\.\d+)?")
_MAYBE_NEGATIVE = re.compile(r"\([$€£]?\d+(?:,\d{3})*(?:\.\d+)?\)|\d[\d.,]*-")
_TOTAL = re.compile(
    r"\W*(?:(?:grand|sub|overall)[ -]?)?(?:totals?|sum|average|mean|count|summe|gesamt|totale|totaal|somme|suma|合计)"
    r"(?: (?:questions|tasks|rows|points|marks|score))?\W*",
    re.IGNORECASE,
)
_LABEL = re.compile(r"[^\d?]{1,20}")


def doubtful_rows(rows: list[SourceRow], mapping: Options) -> dict[str, BadRow]:
    """Rows of totals and answers that may be negative, by their place in the file."""
    doubts, total, count = {}, 0.0, 0
    for row in rows:
        if row.delimiter is None or isinstance(row.cells, BadRow) or mapping.choices:
            continue
        prompt = " ".join(filter(None, (text_in(row.cells, name) for name in mapping.prompt or [])))
        answer = text_in(row.cells, mapping.answer)
        if _NUMBER.fullmatch(answer):
            value = float(answer.replace(",", ""))
            is_sum = row is rows[-1] and count > 2 and value and math.isclose(value, total)
            if _TOTAL.fullmatch(prompt) or (is_sum and _LABEL.fullmatch(prompt)):
                doubts[row.place] = BadRow(f"looks like a total and not a task: {quoted(prompt)}")
            total, count = total + value, count + 1
        elif _MAYBE_NEGATIVE.fullmatch(answer) and answer not in prompt:
            doubts[row.place] = BadRow(
                f"has the answer {answer}. Write it as a plain number, with any minus sign first"
            )
    return doubts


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
    # A workbook, which has no delimiter, gives its number cells a point in every language.
    if for_comma and not (for_point and delimiter):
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
