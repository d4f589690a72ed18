import pytest

from environments.graders import Submission
from environments.graders.comparing import saved_judge
from environments.graders.composed import open_grader
from environments.graders.spec import GraderSpec

TEN = "one two three four five six seven eight nine ten"
BOX = "[10, 20, 30, 40]"
CASES = [
    ({"kind": "edit_distance"}, "kitten", "sitting", "failed", 4 / 7),
    ({"kind": "edit_distance"}, "a  +\nb", "a + b", "passed", 1),
    ({"kind": "edit_distance", "ignore_spaces": True}, "x^{2}+1", "x ^ { 2 } + 1", "passed", 1),
    ({"kind": "edit_distance"}, "X", "x", "failed", 0),
    ({"kind": "cer"}, "cafe\u0301", "café", "passed", 1),
    ({"kind": "cer", "max_error": 0.25}, "abcde", "abcd", "passed", 0.75),
    ({"kind": "cer"}, "ab" * 9, "ab", "failed", 0),
    ({"kind": "wer"}, "Hello, World!", "hello world", "passed", 1),
    ({"kind": "wer"}, "...", "hello world", "failed", 0),
    ({"kind": "wer", "max_error": 0.3}, "one too three five six seven eight nine ten ten", TEN, "passed", 0.7),
    ({"kind": "wer", "max_error": 0.3}, "one two three four five six", TEN, "failed", 0.6),
    ({"kind": "wer"}, "hello", "?", "error", None),
    *(
        ({"kind": "point"}, reply, BOX, "passed", 1)
        for reply in (
            "(15, 25)",
            "Step 1: I click(30,40).",
            '{"point_2d": [15.5, 25]}',
            '{"y": 25, "x": 15}',
            '<point x="15" y="25">OK</point>',
            "15px, 25px",
            "Not x=1, y=1 but (15, 25)",
        )
    ),
    *(
        ({"kind": "point"}, reply, BOX, "failed", 0)
        for reply in ("(25, 15)", "(-15, 25)", "(15, 25) or (99, 99)", "[15, 25, 16, 26]", "15", "(31, 25)")
    ),
    ({"kind": "point", "box": "size"}, "(39, 59)", BOX, "passed", 1),
    ({"kind": "point", "scale": 1000}, "(150, 250)", "0.1 0.2 0.3 0.4", "passed", 1),
    ({"kind": "point"}, "(15, 25)", "[30, 40, 5, 5]", "error", None),
    ({"kind": "point"}, "(15, 25)", "[15, 25]", "error", None),
]


@pytest.mark.parametrize(("part", "reply", "expected", "outcome", "reward"), CASES)
def test_a_reply_gets_its_grade_and_the_verifier_agrees(part, reply, expected, outcome, reward):
    spec = GraderSpec(parts=[part])
    grader = open_grader(spec)
    grade = grader.grade(Submission(reply, expected))
    assert (grade.outcome, grade.reward) == (outcome, reward and pytest.approx(reward))
    assert saved_judge(spec.model_dump())(grade.answer, expected, False) == outcome
    if outcome != "error":
        assert grader.grade(Submission(grader.right_reply(expected), expected)).reward == 1
