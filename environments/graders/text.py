"""Graders with no settings. They never execute a reply, so the offline verifier may run them too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from environments.graders.grade import CUT_OFF, NO_ANSWER, Grade, Submission
from environments.graders.numeric import expected_quantities, same_numbers
from environments.graders.reading import answer_in
from environments.graders.spec import NumericPart
from environments.graders.stated_numbers import NumberReader
from runs.protocol.vocabulary import Outcome


@dataclass(frozen=True)
class TextGrader:
    """Reading an answer is apart from judging it, because evidence keeps the answer and may not keep the reply."""

    read: Callable[[str], str | None]
    agrees: Callable[[str, str], bool]
    reads_columns: bool = False

    def judge(self, answer: str | None, expected: str, truncated: bool) -> tuple[Outcome, str]:
        """The outcome, and the reason for it."""
        if truncated:
            return Outcome.FAILED, CUT_OFF
        if answer is None:
            return Outcome.FAILED, NO_ANSWER
        if self.agrees(answer, expected):
            return Outcome.PASSED, "The answer equals the expected one."
        return Outcome.FAILED, "The answer differs from the expected one."

    def grade(self, submission: Submission) -> Grade:
        answer = self.read(submission.reply)
        outcome, reason = self.judge(answer, submission.expected, submission.truncated)
        return Grade(outcome, float(outcome is Outcome.PASSED), answer, reason)

    def grade_group(self, group: Sequence[Submission]) -> list[Grade]:
        return list(map(self.grade, group))

    def right_reply(self, expected: str) -> str:
        return expected


def _last_number(reply: str) -> str | None:
    return NumberReader().read(answer_in(reply, None) or "")


def _same_number(answer: str, expected: str) -> bool:
    return len(expected_quantities(expected, NumericPart())) == 1 and same_numbers(answer, expected, NumericPart())


GRADERS: dict[str, TextGrader] = {"last_number": TextGrader(read=_last_number, agrees=_same_number)}
