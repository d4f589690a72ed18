"""Replies as models write them. The fixtures are made up and model-labelled."""

import json
from fractions import Fraction
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from environments.graders import Submission
from environments.graders.comparing import saved_judge
from environments.graders.composed import open_grader
from environments.graders.spec import GraderSpec

FIXTURES = Path(__file__).parents[1] / "fixtures"
NUMERIC, MATH = ({"parts": [{"kind": kind}]} for kind in ("numeric", "math"))
quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def lines(name):
    return [json.loads(line) for line in (FIXTURES / name).read_text().splitlines()]


@cache
def opened(grader):
    return open_grader(GraderSpec.model_validate_json(grader))


def outcome(grader, reply, expected):
    """A grade is also made again from what the evidence keeps, where the verifier could."""
    grade = opened(json.dumps(grader)).grade(Submission(reply, expected))
    if judge := saved_judge(grader):
        assert judge(grade.answer, expected, False) == grade.outcome
    return grade.outcome


def test_every_labelled_reply_gets_its_outcome():
    cases = lines("grades.jsonl")
    assert [case for case in cases if outcome(case["grader"], case["reply"], case["expected"]) != case["outcome"]] == []


@pytest.mark.parametrize("case", lines("replies.jsonl"), ids=lambda case: case["expected"])
def test_right_replies_pass_and_wrong_ones_fail(case):
    grader, expected = case["grader"], case["expected"]
    assert [reply for reply in case["right"] if outcome(grader, reply, expected) != "passed"] == []
    assert [reply for reply in case["wrong"] if outcome(grader, reply, expected) != "failed"] == []


SPELLINGS = [
    str,
    "{:,}".format,
    lambda number: f"{number:,}".replace(",", " "),
    lambda number: f"{number:,}".replace(",", "{,}"),
    lambda number: f"{number:,}".replace(",", "\\,"),
    lambda number: str(number).translate(str.maketrans("-0123456789", "−０１２３４５６７８９")),
    lambda number: str(number).translate(str.maketrans("0123456789", "٠١٢٣٤٥٦٧٨٩")),
]
FRAMES = [
    "@",
    "\\boxed {@} in 3 steps",
    "答案是@。",
    "The answer is **@**, since 2 + 2 = 4.",
    "Step 7.\nAnswer:\n$$\n@\n$$",
]


@quick
@given(
    st.integers(-(10**12), 10**12),
    st.sampled_from(SPELLINGS),
    st.sampled_from(FRAMES),
    st.sampled_from([NUMERIC, MATH, {"kind": "last_number"}]),
)
def test_a_number_passes_for_itself_alone_however_it_is_written(number, spell, frame, grader):
    reply = frame.replace("@", spell(number))
    assert outcome(grader, reply, str(number)) == "passed"
    for other in {-number, number + 1, abs(number) % 1000, number // 1000} - {number}:
        assert outcome(grader, reply, str(other)) == "failed"


@quick
@given(
    st.integers(1, 9),
    st.integers(2, 9),
    st.sampled_from(["\\frac{}{}", "\\dfrac {} {}", "{}/{}"]),
    st.sampled_from(FRAMES),
)
def test_no_part_of_a_fraction_passes(top, bottom, form, frame):
    reply = frame.replace("@", form.format(top, bottom))
    assert outcome(NUMERIC, reply, f"{top}/{bottom}") == "passed"
    for part in {top, bottom, top * 10 + bottom} - {Fraction(top, bottom)}:
        assert outcome(NUMERIC, reply, str(part)) == "failed"


@pytest.mark.parametrize("expected", ["3.25", "1.234", "1234.5"])
def test_a_grader_for_decimal_commas_knows_a_reply_that_passes(expected):
    grader = {"parts": [{"kind": "numeric", "decimal_mark": "comma"}]}
    reply = opened(json.dumps(grader)).right_reply(expected)
    assert (reply, outcome(grader, reply, expected)) == (expected.replace(".", ","), "passed")
