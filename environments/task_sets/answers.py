"""The expected answer in a cell: the end of a worked solution, or each of several that are accepted."""

import re
from fractions import Fraction
from typing import Any

from environments.graders.numeric import expected_quantities
from environments.graders.spec import NumericPart
from environments.graders.stated import last_boxed
from environments.task_sets import names
from environments.task_sets.options import AnswerList
from environments.task_sets.table import BadRow, Unreadable, most, quoted, structure_in, text_of

BOXED = "\\boxed"
MARKS = ("The answer is:", "####", BOXED, "Final answer:", "Final Answer:")
# Stands between accepted answers until all rows are read and a separator can be chosen. No cleaned text has it.
OR = "\0"
SEPARATORS = ("|", "||", "|||", "‖", "\x1e")

_ANSWER_KEYS = ("value", "text", "answer", "aliases")
# What question-answering datasets keep beside an answer. An object with any other key is itself the answer.
_BESIDE = re.compile(r"(?:answer_|normalized_|matched_).*|start|end|type")
_WITH_BARS = re.compile(r"[\w .,'’/%-]{1,80}(?:\|[\w .,'’/%-]{1,80})+")


def mark_in(answers: list[str]) -> str:
    """The mark that most of these have before their final answers, if they are worked solutions."""
    counts = {mark: sum(mark in answer for answer in answers) for mark in MARKS}
    mark = max(counts, key=counts.__getitem__)
    return mark if counts[mark] > len(answers) / 2 else ""


def after(mark: str, solution: str) -> str:
    if mark == BOXED:
        answer = last_boxed(solution)
    else:
        answer = solution.rpartition(mark)[2].strip() if mark in solution else ""
        answer = (BOXED in answer and last_boxed(answer)) or answer
    if not answer:
        raise BadRow(f"has no answer {'in' if mark == BOXED else 'after'} {mark}")
    return answer


def listed_in(value: Any) -> list[str] | None:
    """The items of a cell that is a list, or an object of answers. None for any other cell."""
    found = structure_in(value)
    if isinstance(found, dict):
        keys = [key for key in _ANSWER_KEYS if key in found]
        others = (key for key in found if key not in keys and not _BESIDE.fullmatch(str(key)))
        if not keys or (next(others, None) and "aliases" not in keys):
            return None
        return [item for key in keys for item in _items(found[key]) if item]
    if not isinstance(found, list) or any(isinstance(item, list) for item in found):
        return None
    # As text, [0, 1] is an interval or a vector.
    if isinstance(value, str) and not any(isinstance(item, str | dict) for item in found):
        return None
    lists = [listed_in(item) if isinstance(item, dict) else [text_of(item)] for item in found]
    return None if None in lists else [item for each in lists for item in each or () if item]


def accepted_in(value: Any, divide: bool) -> list[str]:
    """With `divide`, text such as "UK; Britain" is a list too."""
    if (items := listed_in(value)) is not None:
        return items
    text = text_of(value)
    return [item.strip() for item in (text.split("|" if "|" in text else ";") if divide else [text]) if item.strip()]


def list_meaning(column: str, examples: list[tuple[Any, str]]) -> AnswerList | None:
    """Whether any item of a list passes, from each answer cell and its prompt. None where there are no lists."""
    is_plural, is_named = "answers" in names.words(column), bool(names.words(column) & names.ACCEPTED)
    lists = [(items, value, prompt) for value, prompt in examples if (items := listed_in(value))]
    is_text = not lists
    if is_text:
        texts = [(text_of(value), prompt) for value, prompt in examples]
        divided = [each for each in texts if is_plural or is_named or _WITH_BARS.fullmatch(each[0])]
        lists = [(items, text, prompt) for text, prompt in divided if len(set(items := accepted_in(text, True))) > 1]
        if not lists or not (is_plural or is_named or len(lists) > max(len(texts) / 5, 2)):
            return None
    several = [each for each in lists if len(set(each[0])) > 1]
    if is_named or not several:
        return "any"
    if most(isinstance(value, list) and not any(isinstance(x, str | dict) for x in value) for _, value, _ in several):
        if not is_plural:
            return "whole"
    elif not (is_text and not is_plural) and not most(_are_parts(items, prompt) for items, _, prompt in several):
        return "any"
    question = "Say whether a reply may give any one item, or must give the whole list"
    raise Unreadable(
        f"The column {column} holds lists such as {quoted(text_of(several[0][1]))}. {question}.", "answer_list"
    )


def separator_for(answers: list[str]) -> str | None:
    """A separator that no answer contains. None where no task has several answers."""
    if not any(OR in answer for answer in answers):
        return None
    return next((mark for mark in SEPARATORS if not any(mark in answer for answer in answers)), SEPARATORS[-1])


def _items(value: Any) -> list[str]:
    return [text_of(item) for item in (value if isinstance(value, list) else [value])]


def _are_parts(items: list[str], prompt: str) -> bool:
    """Whether the items make up one answer, like an equation's roots. Aliases overlap, or have the same value."""
    values = [_value(item) for item in items]
    if all(values):
        return len(set(values)) > 1
    folded = sorted({item.casefold() for item in items}, key=len)
    overlap = any(folded[0] in other for other in folded[1:])
    return not overlap and all(item in prompt.casefold() for item in folded)


def _value(item: str) -> tuple[Fraction | None, ...]:
    found = expected_quantities(item, NumericPart()) if len(item) < 40 else []
    return tuple(each.number / 100 if each.number and each.unit == "%" else each.number for each in found)
