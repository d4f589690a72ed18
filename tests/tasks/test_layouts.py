"""Whatever a file's layout, the model sees the whole question and the key is right, or the import stops and says why.

The rows are made up, and their right results are model-labelled.
"""

import json
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from environments.graders import Submission
from environments.graders.composed import open_grader
from environments.graders.spec import GraderSpec
from runs.protocol.vocabulary import Outcome
from tests.support.untidy import delimited, workbook
from tests.tasks.files import as_csv, json_lines, pairs_in, read, sums, tasks_in
from tests.tasks.test_reading import quick

CASES = {path.stem: {path.name: path.read_bytes()} for path in (Path(__file__).parent / "cases").iterdir()}
TREES = "\n\nA. amber\nB. birch\nC. cedar"
NAMES = ["amber", "birch", "cedar"]
STORY = "Kim has three figs and eats two of them."


def rows(*changes, **columns):
    """Eight rows, whose texts have their number in place of @. Each of `changes` replaces columns of one row."""
    made = [json.loads(json.dumps(columns).replace("@", str(number))) for number in range(8)]
    return json_lines(row | change for row, change in zip(made, [*changes, *[{}] * 8], strict=False))


def passing(content, replies, **options):
    """Those that the suggested grader passes, for the first task."""
    report = read(content, **options).report
    assert report.error is None
    grader, task = open_grader(GraderSpec.model_validate(report.grader)), report.sample_tasks[0].task()
    grades = {reply: grader.grade(Submission(reply, task.expected, False, task.opening, {})) for reply in replies}
    return [reply for reply, grade in grades.items() if grade.outcome is Outcome.PASSED]


FIRST_TASKS = {
    "choices_case": ("Which is the symbol of cobalt 0?\n\nA. CO\nB. Co\nC. Cb\nD. C", "B"),
    "body_and_question": ("Kim has 3 figs and eats 2.\n\nHow many figs are left on day 0?", "1"),
    "choices_answer_a": (f"Kim saw a tree 0.\n\nWhich tree?{TREES}", "A"),
    "option_b": (f"Which word is number 1 of list 0?{TREES}", "A"),
    "choices_list_of_objects": (f"Which is amber 0?{TREES}\nD. dune", "A"),
    "choices_already_lettered": (f"Which is amber 0?{TREES}\nD. dune", "A"),
    "list_of_one_as_text": ("What is 0+2?", "2"),
}


@pytest.mark.parametrize("name", FIRST_TASKS)
def test_a_case_gives_its_first_task(name):
    pairs = pairs_in(CASES[name])
    assert (pairs[0], len(pairs)) == (FIRST_TASKS[name], 8)


@pytest.mark.parametrize(
    "content",
    [
        rows(question="Tree @?", choices={"text": NAMES, "label": ["1", "2", "3"]}, answerKey="2"),
        rows(question={"stem": "Tree @?", "choices": [{"text": t, "label": t[0]} for t in NAMES]}, answerKey="B"),
        rows(question="Tree @?", options=dict(zip("ABC", NAMES, strict=True)), answer="birch", answer_idx="B"),
        rows(question="Tree @?", passage=None, options=["(A)amber", "(B)birch", "(C)cedar"], answer=None, label="B"),
        rows(question="Tree @?", options=["1. amber", "2. birch", "3. cedar"], answer="B. birch"),
        rows(problem="Tree @?", options="a ) amber , b ) birch , c ) cedar", correct="b"),
        rows(question="Tree @?", options="A: amber\nB: birch\nC: cedar", answer="(b)"),
        rows(question="Tree @?", choices="amber | birch | cedar", answer="Birch"),
        rows(question="Tree @?", choices="amber, birch, cedar", answer=["B"]),
        rows({}, {"label": "0"}, ctx="Tree @?", ctx_a="Tree", endings=NAMES, label="1", split_type="indomain"),
        rows({}, {"cop": 0}, question="Tree @?", opa="amber", opb="birch", opc="cedar", cop=1, exp=STORY),
        rows({}, {"label": 0}, goal="Tree @?", sol1="amber", sol2="birch", sol3="cedar", label=1),
        rows(question="Tree @?", **{f"Option {n}": t for n, t in enumerate(NAMES, 1)}, answer="Option 2"),
        rows(question="Tree @?", **{f"Wahl {t[0]}": t for t in NAMES}, answer="B"),
    ],
    ids=range(14),
)
def test_choices_reach_the_prompt_in_any_layout(content):
    assert pairs_in(content)[0] == (f"Tree 0?{TREES}", "B")


@pytest.mark.parametrize(
    "columns",
    [
        {"Correct Answer": "birch", "Incorrect Answer 1": "amber", "Incorrect Answer 2": "cedar"},
        {"correct_answer": "birch", "distractor1": "amber", "distractor2": "cedar"},
        {"correct_answer": "birch", "incorrect_answers": ["amber", "cedar"]},
        {"mc1_targets": {"choices": ["birch", "amber", "cedar"], "labels": [1, 0, 0]}},
        {"target_scores": {"birch": 1, "amber": 0, "cedar": 0}},
        {"choices": [{"text": text, "is_correct": text == "birch"} for text in NAMES]},
    ],
)
def test_the_right_choice_is_mixed_in_by_content(columns):
    records = [{"question": f"Tree {number}?", **columns} for number in range(150)]
    pairs = pairs_in(json_lines(records))
    assert all(f"\n{key}. birch" in prompt and prompt.count("\n") == 4 for prompt, key in pairs)
    assert all(35 < count < 65 for count in Counter(key for _, key in pairs).values())
    assert pairs_in(json_lines(records[::-1])) == pairs[::-1]


@quick
@given(st.lists(st.text("abAB1", min_size=2, max_size=3), min_size=2, max_size=5, unique=True), st.integers(0, 4))
def test_a_key_given_as_text_is_that_very_choice(texts, place):
    texts = [f"x{text}" for text in texts]
    place %= len(texts)
    assert pairs_in(json_lines([{"question": "A?", "choices": texts, "answer": texts[place]}]))[0][1] == "ABCDE"[place]


def test_an_image_in_one_row_costs_only_that_row():
    content = rows({"extra": {"file": "a.png"}}, question="A@?", extra={"file": None}, answer=1)
    assert len(tasks_in(content, skip_bad_rows=True)) == 7


def test_the_last_rows_decide_as_much_as_the_first():
    records = [{"question": f"Tree {number}?", "choices": NAMES, "answer": 1} for number in range(700)]
    late = {"passage": STORY, "question": "Which?", "choices": NAMES, "answer": 3}
    pairs = pairs_in(json_lines([*records, late]))
    assert (pairs[0][1], pairs[-1]) == ("A", (f"{STORY}\n\nWhich?{TREES}", "C"))


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        ({"question": "Left @?", "title": "Figs", "passage": STORY}, f"{STORY}\n\nLeft 0?"),
        ({"question": "Left @?", "title": "Longest Substring Without Repeating Characters @"}, "Left 0?"),
        ({"question": "Left @?", "subject": "history of the modern world", "id": "q-@"}, "Left 0?"),
        ({"question": "Left @?", "title": "Left @?", "keywords": NAMES, "input_ids": [7, 9]}, "Left 0?"),
        ({"question": "Make @ of 2, 3 and 5.", "nums": [2, 3, 5]}, "Make 0 of 2, 3 and 5."),
        ({"question": 'Is `<img src="@.png">` valid?'}, 'Is `<img src="0.png">` valid?'),
        ({"article": STORY, "prompt": "Left @?"}, f"{STORY}\n\nLeft 0?"),
        ({"context": STORY, "prompt": f"{STORY} Left @?"}, f"{STORY} Left 0?"),
        ({"question": "Left @?", "contexts": [STORY, "So."]}, f"{STORY}\n\nSo.\n\nLeft 0?"),
        ({"instruction": "Count.", "question": "Left @?"}, "Count.\n\nLeft 0?"),
        ({"question": "Left @?", "explanation": STORY, "notes": STORY, "extra_info": {"x": STORY}}, "Left 0?"),
    ],
)
def test_a_passage_joins_its_question_and_an_explanation_does_not(columns, prompt):
    assert pairs_in(rows(**columns, answer="1"))[0] == (prompt, "1")


WORDS = [{"question": "Translate the word.", "wort": f"w{number}", "answer": f"a{number}"} for number in range(8)]
ASKED = {
    "a short row": (CASES["choices_first_row_short"], "Line 1 needs two or more", {"skip_bad_rows": True}, 7),
    "no header": (CASES["empty_header"], "question, column_2, topic", {"answer": "column_2"}, 8),
    "images": (CASES["image_paths"], "has an image", {"text_only": True}, 8),
    "tools": (rows(tools=[{"name": "f"}], question="A@?", answer="yes"), "has tools", {"text_only": True}, 8),
    "a total": (CASES["total_row"], "Row 10 looks like a total", {"skip_bad_rows": True}, 8),
    "a sum": (as_csv([*sums(range(5)), ("Razem", "20")]), "Row 7 looks like a total", {"skip_bad_rows": True}, 5),
    "in brackets": ("question,answer\nA?,1\nB?,(7)\nC?,7-\n", "has the answer (7)", {"skip_bad_rows": True}, 1),
    "a topic": ("question,topic\nA?,maths\n", "named like an answer", {"answer": ""}, 1),
    "last header": ("question,topic,\nA?,maths,1\nB?,art,2\n", "column_3", {"answer": "column_3"}, 2),
    "one image": (rows({"file": "a.JPG"}, question="A@?", answer=1), "Line 1 has an image", {"text_only": True}, 8),
    "a passage": (
        rows(setup=STORY, question="Left @?", answer=1),
        "column setup",
        {"prompt": ["setup", "question"]},
        8,
    ),
    "a title": (
        rows(title="How many figs on day @?", text=STORY + "@", answer=1),
        "column title",
        {"prompt": ["title", "text"]},
        8,
    ),
    "a sentence as title": (
        rows(title="Count the figs of day @", question="See above @.", answer=1),
        "column title",
        {"prompt": ["title"]},
        8,
    ),
    "numbers": (
        rows(question="Make 23@.", nums=[2, 3], answer="2+3"),
        "column nums",
        {"prompt": ["question", "nums"]},
        8,
    ),
    "words in a cell": (
        delimited([("question", "words", "answer"), ("Sort.", "['elm', 'ash']", "ash elm")]),
        "column words",
        {"prompt": ["question", "words"]},
        1,
    ),
    "countdown": (rows(target="1@", nums=["@", 10]), "named like a prompt", {"prompt": ["nums", "target"]}, 8),
    **{
        f"one prompt with {image}": (
            rows({}, {"question": f"What is {image} of?"}, question="A@?", answer=1),
            "Line 2 has an image",
            {"text_only": True},
            8,
        )
        for image in ("![](a.png)", "<image 1>", '<img alt="" src="a">', "https://example.com/a.jpg")
    },
    "one choice with an image": (
        rows({"choices": ["![](a.png)", "b"]}, question="A@?", choices=NAMES, answer="B"),
        "in the column choices",
        {"text_only": True},
        8,
    ),
    "code": (rows(code="f=abs", input="-@", output="@"), "column code", {"prompt": ["input"]}, 8),
    "repeats": (json_lines(WORDS), "7 of 8 rows repeat a prompt", {"prompt": ["question", "wort"]}, 8),
    "repeats alone": (as_csv([("A?", n) for n in range(3)]), "2 of 3 rows", {"skip_conflicts": True}, 1),
    "unnamed list": (rows(question="A@?", picks=NAMES, answer="birch"), "picks", {"choices": ["picks"]}, 8),
    "unnamed columns": (rows(question="A@?", x="a", yy="b", answer="B"), "x, yy", {"choices": ["x", "yy"]}, 8),
    "letters as text": (rows(question="A@?", choices=["B", "A"], answer="A"), "its text", {"answer_form": "text"}, 8),
    "two alike": (
        rows({"choices": ["amber", "birch", "birch"]}, question="A@?", choices=NAMES, answer="birch"),
        "does not name one choice",
        {"skip_bad_rows": True},
        7,
    ),
    "roots": (rows(question="Roots @?", answer=["2", "3"]), "any one item", {"answer_list": "whole"}, 8),
    "sorting": (rows(question="Sort @: elm ash", answer=["ash", "elm"]), "any one item", {"answer_list": "whole"}, 8),
    "bars": (rows(question="A@?", answer="UK|Britain"), "any one item", {"answer_list": "any"}, 8),
    "some unmarked": (
        rows({"answer": "Three."}, question="A@?", answer="1 + 2\n#### 3"),
        "has no answer after ####",
        {"skip_bad_rows": True},
        7,
    ),
}


@pytest.mark.parametrize("name", ASKED)
def test_what_is_in_doubt_stops_the_import_until_the_user_says(name):
    content, words, options, count = ASKED[name]
    imported = read(content)
    assert (words in imported.report.error, imported.report.option in options, imported.content) == (True, True, b"")
    assert len(tasks_in(content, **options)) == count


def test_the_other_rows_of_the_cases_are_right_too():
    assert all("\nD. dune" in prompt for prompt, _ in pairs_in(CASES["choices_first_row_short"], skip_bad_rows=True))
    assert [answer for _, answer in pairs_in(CASES["option_b"])][:3] == ["A", "B", "C"]
    assert [answer for _, answer in pairs_in(CASES["empty_header"], answer="column_2")][:3] == ["6", "7", "8"]
    assert all(f"\n{key}. birch" in text and "\nD. " in text for text, key in pairs_in(CASES["correct_and_incorrect"]))


@pytest.mark.parametrize(
    ("content", "right", "wrong"),
    [
        (CASES["accepted_list"], ["UK", "United Kingdom"], ["France"]),
        (CASES["answers_object"], ["Old Town", "in Old Town"], ["1", "Town"]),
        (CASES["list_of_one_as_text"], ["2", "It is 2."], ["3"]),
        (CASES["zero_padded"], ["25", "\\boxed{25}", "025"], ["250"]),
        (rows(question="What is the zip code of town @?", answer="0213"), ["0213"], ["213"]),
        (rows(question="A@?", answer={"value": "UK", "aliases": ["Britain"], "type": "x"}), ["UK", "Britain"], ["x"]),
        (rows(question="A@?", answers=[{"text": "a|b", "answer_start": 3}, {"text": "c"}]), ["a|b", "c"], ["a", "3"]),
        (rows(question="A@?", answer="UK", answer_aliases=["Britain"]), ["UK", "Britain"], ["France"]),
        (rows(question="A@?", answer=["1/2", "0.5"]), ["0.50", "1/2"], ["2"]),
        (rows(question="A@?", answer=[2, 3]), ["2, 3"], ["2"]),
        (rows(question="A@?", answer="[0, 1]"), ["[0, 1]"], ["0"]),
        ("Question,Accepted answers\nA?,UK; Britain\n", ["UK", "Britain"], ["France"]),
        (rows(question="A@? (A) x (B) y", target="(B)"), ["B", "The answer is (B)."], ["A"]),
        (rows(question="A@?", choices=[*NAMES, "dune", "elm"], answer="A"), ["A"], ["A or E"]),
        (rows(question="A@?", answer="14:30"), ["14:30"], ["14 30"]),
        (workbook({"S": [("question", "answer"), ("A?", "2,5"), ("B?", 3)]}), ["2,5", "2.5"], ["25", "2, 5"]),
        (rows(question="Is @ so?", answer=True), ["Yes", "Yes, it is.", "Answer: true"], ["No", "Yes or no"]),
        (rows(question="A@? a) x b) y", answer="b"), ["B", "b) y"], ["a"]),
        (rows(question="A@?\nA. x\nB. y", answer="B. y"), ["B", "Answer: B. y"], ["A"]),
        (rows(question="A@?\nA. x\nB. y", answer="Option B"), ["B", "Option B"], ["A"]),
        (rows(question="Who wrote @?", answer="A. Smith"), ["A. Smith"], ["A. Jones"]),
        (rows(question="Which version is @?", answer="1.10.2"), ["1.10.2"], ["1.1.2"]),
    ],
    ids=range(22),
)
def test_the_suggested_grader_passes_the_right_replies_alone(content, right, wrong):
    assert passing(content, right + wrong) == right


def test_one_formula_among_numbers_needs_the_math_grader():
    content = as_csv([*sums(range(1500)), ("Diagonal?", "\\sqrt{2}")])
    assert read(content).report.grader["parts"][0]["kind"] == "math"


@pytest.mark.parametrize(
    ("column", "solution"),
    [
        ("answer", "3 * 4 = <<3*4=12>>12\n#### 12"),
        ("solution", "So there are $\\boxed{12}$ eggs."),
        ("response", "3 * 4 = 12\nThe answer is: 12"),
    ],
)
def test_a_worked_solution_gives_its_final_answer(column, solution):
    task = tasks_in(rows(problem="Eggs @?", **{column: solution}))[0]
    assert (task["answer"], task["solution"]) == ("12", solution)


def test_the_start_of_a_reply_is_no_solution():
    assert "will not continue those words" in " ".join(read(CASES["prefilled_assistant"]).report.notes)
    assert not any("solution" in task for task in tasks_in(CASES["prefilled_assistant"]))
    whole = [{"role": "user", "content": "Eggs @?"}, {"role": "assistant", "content": "There are 12."}]
    assert tasks_in(rows(messages=whole, answer=12))[0]["solution"] == "There are 12."


def marked(column, test, other):
    cells = [(*pair, other if number % 4 else test) for number, pair in enumerate(sums(range(20)))]
    return delimited([("question", "answer", column), *cells])


@pytest.mark.parametrize(
    "content",
    [
        CASES["only_test_rows_marked"],
        marked("Used for", "Test", "Training"),
        marked("Held out?", "x", ""),
        marked("is_train", "FALSE", "TRUE"),
    ],
    ids=range(4),
)
def test_the_marked_rows_are_held_out_and_no_others(content):
    assert [task["split"] == "held_out" for task in tasks_in(content)] == [number % 4 == 0 for number in range(20)]


def test_a_test_file_is_held_out_whatever_its_split_column_says():
    files = {"train.csv": as_csv(sums(range(50, 70))), "test.csv": marked("split", "train", "train")}
    assert read(files).report.splits["held_out"] == 20
