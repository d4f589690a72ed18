"""Judges a saved answer again. Nothing is executed, and the time is bounded, whatever the specification says."""

from collections.abc import Callable

from pydantic import ValidationError

from environments.graders.comparing import agrees
from environments.graders.grade import GraderFailed
from environments.graders.reading import MAX_ANSWER_CHARACTERS
from environments.graders.spec import FormatPart, GraderSpec, TextPart
from environments.graders.text import GRADERS
from runs.protocol.vocabulary import Outcome

# From the answer, the expected answer, and whether the reply was cut off.
Judge = Callable[[str | None, str, bool], Outcome]


def saved_judge(settings: object) -> Judge | None:
    """None unless text comparisons alone decide what passes."""
    if isinstance(settings, dict) and (fixed := GRADERS.get(str(settings.get("kind")))):
        return lambda answer, expected, truncated: fixed.judge(answer, expected, truncated)[0]
    try:
        spec = GraderSpec.model_validate(settings)
    except ValidationError:
        return None
    # A reply of the wrong form was saved with no answer.
    deciding = [part for part in spec.deciding if not isinstance(part, FormatPart)]
    parts = [part for part in deciding if isinstance(part, TextPart)]
    if spec.kind != "composed" or parts != deciding:
        return None

    def judge(answer: str | None, expected: str, truncated: bool) -> Outcome:
        if truncated or answer is None:
            return Outcome.FAILED
        try:
            passed = all(agrees(answer[-MAX_ANSWER_CHARACTERS:], expected, part) for part in parts)
        except GraderFailed:
            return Outcome.ERROR
        return Outcome.PASSED if passed else Outcome.FAILED

    return judge
