"""A grader that fits the look of a set's answers, as the recipe builder's starting point."""

import re

from environments.graders.numeric import expected_quantities
from environments.graders.spec import ChoicePart, ExactPart, GraderSpec, MathPart, NumericPart, Part

SAMPLE = 1000


def suggest_grader(answers: list[str]) -> GraderSpec | None:
    sample = [answer for answer in answers[:: len(answers) // SAMPLE + 1] if answer]
    return GraderSpec(kind="composed", parts=[_part(sample)]) if sample else None


def _part(answers: list[str]) -> Part:
    if all(re.fullmatch("[A-Z]", answer) for answer in answers):
        return ChoicePart(letters="".join(map(chr, range(ord("A"), ord(max(*answers, "D")) + 1))))
    if sum(bool(re.search(r"\\[a-z]{2}|\^[{\d]", answer)) for answer in answers) > len(answers) / 20:
        return MathPart()
    # 007 is a code, which 7 does not answer.
    if any(re.match(r"0\d", answer) for answer in answers):
        return ExactPart()
    numbers = sum(bool(expected_quantities(answer, NumericPart())) for answer in answers)
    return NumericPart() if numbers > len(answers) / 2 else ExactPart()
