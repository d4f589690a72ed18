"""A grader that fits all of a set's answers, as the recipe builder's starting point."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import takewhile
from string import ascii_uppercase

from environments.graders.choice import choice_in
from environments.graders.numeric import expected_quantities
from environments.graders.spec import (
    CharacterErrorPart,
    ChoicePart,
    EditDistancePart,
    ExactPart,
    GraderSpec,
    JsonPart,
    MathPart,
    NumericPart,
    Part,
    PointPart,
    TestsPart,
    ToolCallPart,
    WordErrorPart,
)
from environments.graders.structured import expected_calls, structure_of
from environments.task_sets.names import TRANSCRIPT, words
from environments.task_sets.options import Options
from environments.task_sets.programs import are_tests
from environments.task_sets.stored import StoredTask
from environments.task_sets.table import most

LONGEST_FORMULA = 300
SENTENCE_WORDS = 5
_BOX = re.compile(r"[\[(]?\d+(?:\.\d+)?(?:[ ,;]+\d+(?:\.\d+)?){3}[\])]?")
_LETTER = re.compile(r"\(?([A-Z])\)?")
_KEY = re.compile(r"(?:option |choice )?\(?([a-z])(?:\)?\.?|[).:] .+)", re.IGNORECASE)
_LISTED = re.compile(r"(?:^|\s)\(?([A-Z])[).:] ")
_FORMULA = re.compile(r"\\(?!text\b)[a-z]{2}|\^[{(\w-]|sqrt\(|[√π∞]|^[a-z] ?= ?\S|^-?\d*[a-z](?: ?[-+*/] ?\d+[a-z]?)+$")
_TIME_OR_DATE = re.compile(r"\d{1,2}:\d\d(?::\d\d)?(?: ?[AaPp][Mm])?|\d{1,4}([-/.])\d\d?\1\d{1,4}")
# As numbers, 1.10.2 and 1.1.2 would be equal. Groups of three are thousands.
_VERSION = re.compile(r"(?!\d{1,3}(?:\.\d{3})+$)\d+(?:\.\d+){2,}")
_ASKS_FOR_A_NUMBER = re.compile(r"[\d$]|\b(?:how many|how much|find|compute|calculate)\b", re.IGNORECASE)
_ASKS_FOR_A_CODE = re.compile(r"\b(?:code|zip|pin|id|phone|binary|bits?|string|reversed?|zeros)\b", re.IGNORECASE)


def suggest_grader(
    tasks: list[StoredTask], mapping: Options, separator: str | None, media: Collection[str] = ()
) -> GraderSpec | None:
    answered = [task for task in tasks if task.answer]
    if not answered:
        return None
    part = _part(answered, mapping, separator)
    return GraderSpec(kind="composed", parts=[_beside_media(part, answered, mapping, media) if media else part])


def _beside_media(part: Part, tasks: list[StoredTask], mapping: Options, media: Collection[str]) -> Part:
    """A transcript is seldom right to the letter, and a box is there to be pointed at."""
    column = mapping.answer or ""
    if "image" in media and words(column) & {"bbox", "box"} and all(_BOX.fullmatch(task.answer) for task in tasks):
        boxes = [[float(each) for each in re.findall(r"[\d.]+", task.answer)] for task in tasks]
        return PointPart(box="corners" if all(box[0] <= box[2] and box[1] <= box[3] for box in boxes) else "size")
    is_text = isinstance(part, ExactPart | MathPart) and not part.separator
    if not (is_text and (column in TRANSCRIPT or most(task.answer.count(" ") >= SENTENCE_WORDS for task in tasks))):
        return part
    if "audio" not in media:
        return EditDistancePart(ignore_spaces=isinstance(part, MathPart))
    has_words = most(task.answer.isascii() or " " in task.answer for task in tasks)
    return WordErrorPart() if has_words else CharacterErrorPart(ignore_punctuation=True, ignore_spaces=True)


def _part(tasks: list[StoredTask], mapping: Options, separator: str | None) -> Part:
    if mapping.tests or all(are_tests(task.answer) for task in tasks):
        return TestsPart()
    calls = (expected_calls(task.answer) for task in tasks)
    if mapping.tools or (all(each is not None for each in calls) and any(task.answer != "[]" for task in tasks)):
        return ToolCallPart()
    # A plain list may be an interval or a vector, which other graders read in more forms.
    if all(structure_of(task.answer) is not None for task in tasks) and most("{" in task.answer for task in tasks):
        return JsonPart()
    if letters := _letters(tasks):
        return ChoicePart(letters=letters)
    answers = Counter(
        answer.strip() for task in tasks for answer in (task.answer.split(separator) if separator else [task.answer])
    )
    kinds: Counter[str] = Counter()
    for answer, count in answers.items():
        kinds[_kind(answer)] += count
    if kinds["words"] >= kinds.total() / 2 or _are_codes(tasks):
        return ExactPart(separator=separator)
    # The math grader reads plain numbers too, and the numeric grader alone converts units.
    if kinds["formula"] > kinds["quantity"]:
        return MathPart(separator=separator)
    return NumericPart(separator=separator, decimal_mark=mapping.decimal_mark or "point")


def _letters(tasks: list[StoredTask]) -> str:
    """Up to the last that any prompt offers, so that a reply cannot hedge with one that is never right."""
    found = list(filter(None, map(_key, tasks)))
    # Published sets have a few broken keys.
    if len(found) < 0.98 * len(tasks):
        return ""
    offers = set(map(_offered, tasks))
    count = max(len(list(takewhile(offered.__contains__, ascii_uppercase))) for offered in offers)
    last = max(found)
    # With no such choice on offer, T, F or N is a word's first letter.
    is_choice = last in ascii_uppercase[: max(count, 5)]
    return ascii_uppercase[: max(count, ascii_uppercase.index(last) + 1, 4)] if is_choice else ""


def _offered(task: StoredTask) -> frozenset[str]:
    return frozenset(_LISTED.findall(task.prompt.upper() if task.answer.lstrip("(")[:1].islower() else task.prompt))


def _key(task: StoredTask) -> str:
    """One such as b, "Option B" or "B. Paris" is a key only where the prompt offers that choice."""
    if letter := _LETTER.fullmatch(task.answer):
        return letter[1]
    key = found[1].upper() if (found := _KEY.fullmatch(task.answer)) else ""
    return key if key and {"A", "B", key} <= _offered(task) and choice_in(task.answer, ascii_uppercase) == key else ""


def _kind(answer: str) -> str:
    if answer.isdecimal():
        return "number"
    if len(answer) > LONGEST_FORMULA or _TIME_OR_DATE.fullmatch(answer) or _VERSION.fullmatch(answer):
        return "words"
    if _FORMULA.search(answer):
        return "formula"
    found = expected_quantities(answer, NumericPart())
    return "quantity" if any(each.unit for each in found) else "number" if found else "words"


def _are_codes(tasks: list[StoredTask]) -> bool:
    """7 does not answer 007, but contests write the number 25 as 025. Only the question tells which is meant."""
    padded = (task for task in tasks if re.fullmatch(r"0\d+", task.answer))
    return most(
        len(task.answer) > 4
        or _ASKS_FOR_A_CODE.search(task.prompt)
        or (task.prompt and not _ASKS_FOR_A_NUMBER.search(task.prompt))
        for task in padded
    )
