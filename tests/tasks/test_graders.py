"""The graders that only compare text, and their composition."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from environments.graders import Submission
from environments.graders.comparing import saved_judge
from environments.graders.composed import open_grader
from environments.graders.spec import GraderSpec

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)
EXACT, NUMERIC, CHOICE, REGEX, FORMAT = ({"kind": kind} for kind in ("exact", "numeric", "choice", "regex", "format"))
UNIT = NUMERIC | {"require_unit": True}
TAGS = FORMAT | {"tags": ["think", "answer"]}
IN_TAG = {"place": "tag", "text": "answer"}


def graded(reply, expected, *parts, truncated=False, **fields):
    """Every grade is also made again from what the evidence keeps."""
    spec = GraderSpec(parts=parts, **fields)
    grade = open_grader(spec).grade(Submission(reply, expected, truncated))
    if grade.outcome != "error":
        assert saved_judge(spec.model_dump(mode="json"))(grade.answer, expected, truncated) == grade.outcome
    return grade


@pytest.mark.parametrize(
    ("part", "expected", "right", "wrong"),
    [
        (
            EXACT,
            "New York",
            ["new  york", "**New York**.", "<think>Paris</think> New York"],
            ["York", "New York City", ""],
        ),
        (EXACT, "007", ["007"], ["7", "0071"]),
        (EXACT | {"ignore_case": False}, "aB", ["aB"], ["ab"]),
        (EXACT | {"ignore_punctuation": True}, "Yes, -3.5", ["yes -3.5!"], ["yes 3.5", "yes -35"]),
        (EXACT | {"separator": "|"}, "UK | Britain", ["britain", "UK"], ["UK | Britain", "|"]),
        (NUMERIC, "292", ["292.0", "So 290 + 2 = **292**.", "$292", "2.92e2"], ["2920", "-292", "292 or 3", "292k"]),
        (NUMERIC, "-1,234.5", ["−1234.50", "-$1,234.5", "\\boxed{-1{,}234.5}"], ["1234.5", "1-1234.5"]),
        (
            NUMERIC,
            "12",
            [
                "USD12",
                "US$12",
                "3*4 -> 12",
                "=> 12",
                "<answer>12</answer>",
                "<h1>12",
                "<12>",
                "<<3*4=12>>12",
                "x\\to12",
            ],
            ["B12", "vitamin **B12**", "v12", "> 12", "x<12", "It is >= 12.", "15 > 12", "\\lt 12"],
        ),
        (NUMERIC, "(12)", ["-12", "–１２", "12-"], ["12"]),
        (NUMERIC, "0.5", ["1/2", ".5", "50%", "\\frac{1}{2}"], ["1/0", "5", "50"]),
        (NUMERIC, "1" + "0" * 30, ["1e30"], ["1" + "0" * 29 + "1", "9" * 20_000]),
        (NUMERIC | {"absolute_tolerance": 0.1}, "1.1", ["1.2", "1"], ["1.21"]),
        (NUMERIC | {"relative_tolerance": 0.01}, "-200", ["-202"], ["-203", "200"]),
        (NUMERIC, "$1.5 billion", ["1,500 million dollars", "1500000000", "1.5"], ["€1.5 billion", "1.5 million"]),
        (NUMERIC, "10%", ["10 percent", "10", "0.1"], ["0.1%", "10 km"]),
        (NUMERIC, "1.5 km", ["1500 m", "1.5 Kilometers", "1.5", "1.5 in all"], ["1.5 m", "1500", "1.5 kg"]),
        (UNIT, "36 km/h", ["10 m/s", "36km/h."], ["36", "36 km"]),
        (UNIT, "100 °C", ["212 °F"], ["100 °F"]),
        (
            NUMERIC,
            "42",
            ["In 2020, 42 people came.", "It rose from 40 to 42.", "42 (see step 3).", "\\boxed{42} in all 3 cases"],
            ["41 or 42", "41, 42", "between 40 and 42", "40-42", "40 to 42", "It is not 42", "negative 42", "1:42"],
        ),
        (NUMERIC, "2", ["Step 1: 2", "<b>2</b>"], ["\\sqrt{2}", "10^2", "2\\pi", "\\frac{\\pi}{2}", "2 + 2", "2½"]),
        (NUMERIC, "21", ["42/2 = 21", "20 + 1\n21", "20 plus 1 equals 21", "21, not 20."], ["42/2", "- 20\n- 21"]),
        (NUMERIC, "23", ["$23$"], ["2*3", "2**3", "\\boxed{22} or \\boxed{23}", "<think>Maybe 23"]),
        (NUMERIC, "3.5", ["3 1/2", "3\\frac{1}{2}", "3½", "7/2 or 3.5"], ["1 3.5"]),
        (NUMERIC, "1500000", ["$1.5M", "1.5 \\cdot 10^{6}", "1.5 * 10^6"], ["1.5 m"]),
        (NUMERIC, "5 kg", ["$5$ kg", "$5\\,\\text{ kg}$", "5 is the mass"], ["5 \\text{ g}", "5~g", "$5"]),
        (NUMERIC, "20 °C", ["20 degrees Celsius", "$68^\\circ F$"], ["20^{\\circ}\\text{F}"]),
        (NUMERIC, "10%", ["$10\\%$"], ["$10"]),
        (EXACT, "Paris", ["*Paris*", "'Paris'", "\\text{Paris}"], ["Paris or Rome"]),
        (
            CHOICE,
            "C",
            ["the answer is c", "c) Oslo", "Not B. C.", "C. It is not A or B.", "The answer is **C**, and A is wrong."],
            ["Not C", "C is wrong.", "Vitamin C", "The answer is (C) Oslo or (D) Rome", "\\boxed{A} or \\boxed{C}"],
        ),
        (NUMERIC, "3 March", ["3 march"], ["3 June"]),
        (NUMERIC, "[1.2, 3.4]", ["They are 1.20 and 3.4."], ["3.4, 1.2", "3.4"]),
        (NUMERIC, "March 1977", ["march 1977"], ["June 1977", "1977"]),
        (NUMERIC | {"decimal_mark": "comma"}, "1234,5", ["1.234,50"], ["1,2345"]),
        (
            CHOICE,
            "B",
            [
                "b",
                "(B)",
                "B. Vitamin C",
                "A is wrong. The answer is B.",
                "I think it is B",
                "\\boxed{B}",
                "Answer: **B**",
            ],
            ["A or B", "The answer is B or C", "A. red\nB. blue", "Because", "C"],
        ),
        (CHOICE, "A", ["A", "The answer is A because of this."], ["A cat did it.", "The answer is a secret."]),
        (REGEX, r"colou?r \d+", ["color 5"], ["my color 5", "Color 5"]),
        (REGEX | {"pattern": r".*ID-(\d+)"}, "12", ["ID-3, no, ID-12."], ["ID-123", "12"]),
        (REGEX | {"pattern": "sorry", "ignore_case": True}, "", ["So Sorry!"], ["No."]),
        (REGEX | {"pattern": "^(?:a+)+$"}, "", ["aaa"], ["a" * 5000 + "!"]),
        (
            TAGS,
            "",
            ["<think>\n</think>\n<answer>1</answer>"],
            ["<answer>1</answer>", "<think></think><answer>1</answer>!"],
        ),
        (FORMAT | {"valid_json": True}, "", ['{"a": 1}', "```json\n[1]\n```"], ["{a: 1}", "NaN", "[" * 50_000]),
        (FORMAT | {"max_characters": 3, "pattern": r"\d+"}, "", ["123"], ["1234", "1a"]),
    ],
)
def test_what_passes(part, expected, right, wrong):
    assert [reply for reply in right if graded(reply, expected, part).outcome != "passed"] == []
    assert [reply for reply in wrong if graded(reply, expected, part).outcome != "failed"] == []
    assert graded(right[0], expected, part, truncated=True).outcome == "failed"


@pytest.mark.parametrize(
    ("place", "reply"),
    [
        ({"place": "last_line"}, "Hmm.\n{x}\n"),
        ({"place": "boxed"}, "\\boxed{1}, no: \\boxed{{x}}."),
        (IN_TAG, "<answer>1</answer><answer> {x} </answer> Bye"),
        ({"place": "after", "text": "Answer:"}, "answer: 1\nANSWER: {x}\nBye"),
        ({"place": "after", "text": "Answer:"}, "**Answer:** {x}"),
        ({"place": "after", "text": "Answer:"}, "**Answer**: {x}"),
        ({"place": "after", "text": "Answer:"}, "**Answer: {x}**"),
        ({"place": "pattern", "text": r".*is (\S+)"}, "It is 1, or is {x} maybe"),
    ],
)
def test_the_answer_is_read_from_its_place(place, reply):
    assert graded(reply, "{x}", EXACT, answer=place).outcome == "passed"
    assert graded("", "{x}", EXACT, answer=place).answer is None


@pytest.mark.parametrize(
    ("role", "reply", "outcome", "reward"),
    [
        ("shaping", "<think></think><answer>4</answer>", "passed", 1.25),
        ("shaping", "<answer>4</answer>", "passed", 1),
        ("shaping", "<think></think><answer>5</answer>", "failed", 0.25),
        ("required", "<answer>4</answer>", "failed", 1),
        ("gate", "<answer>4</answer>", "failed", 0),
        ("gate", "<think></think><answer>5</answer>", "failed", 0.25),
    ],
)
def test_the_reward_is_shaped_and_a_pass_is_not(role, reply, outcome, reward):
    grade = graded(reply, "4", NUMERIC, TAGS | {"role": role, "weight": 0.25}, answer=IN_TAG)
    assert (grade.outcome, grade.reward) == (outcome, reward)


@pytest.mark.parametrize(
    "fields",
    [
        {"parts": [NUMERIC, TAGS], "answer": IN_TAG},
        {"parts": [NUMERIC, TAGS], "answer": {"place": "boxed"}},
        {"parts": [EXACT], "answer": {"place": "after", "text": "####"}},
        {"parts": [NUMERIC, FORMAT | {"valid_json": True, "pattern": r"\{.*"}], "example": '{"value": {answer}}'},
    ],
)
def test_a_grader_knows_a_reply_that_passes(fields):
    grader = open_grader(GraderSpec(**fields))
    assert grader.grade(Submission(grader.right_reply("4"), "4")).outcome == "passed"


def test_a_pattern_is_not_offered_as_its_own_answer():
    grader = open_grader(GraderSpec(parts=[REGEX]))
    assert [grader.right_reply(expected) for expected in ("colou?r", "color")] == ["", "color"]


def test_an_expected_answer_that_cannot_be_used_is_an_error():
    assert [(grade.outcome, grade.reward) for grade in (graded("A", "Paris", CHOICE), graded("a", "(", REGEX))] == [
        ("error", None)
    ] * 2


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([EXACT | {"role": "shaping"}], "needs a part that is required"),
        ([EXACT | {"weight": -1}], "negative weight"),
        ([REGEX | {"pattern": r"(a)\1"}], "no back-references"),
        ([REGEX | {"pattern": "[ab]{1000}" * 10}], "too large a pattern"),
    ],
)
def test_a_grader_that_cannot_work_is_refused(parts, message):
    with pytest.raises(ValidationError, match=message):
        GraderSpec(parts=parts)


@pytest.mark.parametrize(
    "stated",
    [
        None,
        {"kind": ["x"]},
        {"kind": "environment"},
        {"parts": [{"kind": "math"}]},
        {"parts": [{"kind": "python", "sha256": "0" * 64, "function": "system"}]},
        {"parts": [REGEX | {"pattern": "\ud800"}]},
        {"parts": [EXACT] * 17},
    ],
)
def test_the_verifier_runs_nothing_but_text_comparisons(stated):
    assert saved_judge(stated) is None


@pytest.mark.parametrize("piece", ["1,", "1,111", "1 ", "(", "answer ", "9**", "1 m^9", "A", "\\boxed{"])
def test_a_strangers_answer_cannot_hang_the_verifier(piece):
    for part in (EXACT | {"ignore_punctuation": True}, NUMERIC, CHOICE, REGEX | {"pattern": "(.*)*(.*)*x"}):
        assert saved_judge({"parts": [part]})(piece * 9000 + "!", "B" if part is CHOICE else "2 km", False) != "error"


PIECES = st.lists(st.sampled_from([*"12.,-/ %$eAB*\0\ud800\n", " km", " million", "000", "ſ", "İ"]), max_size=8).map(
    "".join
)


@quick
@given(PIECES, PIECES, st.sampled_from([EXACT, NUMERIC, UNIT, NUMERIC | {"decimal_mark": "comma"}]))
def test_any_expected_answer_passes_itself_and_any_reply_is_graded(reply, expected, part):
    expected = expected.replace("\0", "").replace("\ud800", "").strip()
    assert graded(reply, expected, part).outcome != "error"
    if expected and "/0" not in expected:
        assert graded(expected, expected, part).outcome == "passed"
