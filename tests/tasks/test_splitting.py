import json

import pytest

from tests.support.untidy import delimited, workbook
from tests.tasks.files import as_csv, read, sums, tasks_in

HEADER = ("question", "answer")
TRAIN, TEST = sums(range(40)), sums(range(40, 50))


def held_out(content, **options):
    return {(task["prompt"], task["answer"]) for task in tasks_in(content, **options) if task["split"] == "held_out"}


def test_content_decides_so_a_held_out_task_stays_held_out_in_a_longer_file():
    before = held_out(as_csv(sums(range(200))))
    assert 30 < len(before) < 70
    assert before == held_out(as_csv(sums(range(600))[::-1])) & set(sums(range(200)))
    assert before < held_out(as_csv(sums(range(200))), held_out_percent=50)


@pytest.mark.parametrize("count", [4, 5, 9, 30])
def test_a_small_set_has_something_in_every_split(count):
    for start in range(0, 300, count * 5):
        splits = read(as_csv(sums(range(start, start + count)))).report.splits
        assert min(splits.values()) >= 1
        assert sum(splits.values()) == count


@pytest.mark.parametrize(
    "content",
    [
        delimited([(*HEADER, "Split"), *((*row, "Train") for row in TRAIN), *((*row, "held-out") for row in TEST)]),
        {"train.csv": as_csv(TRAIN), "my_test.csv": as_csv(TEST)},
        {"train.csv": as_csv(TRAIN), "dev.csv": as_csv(TEST)},
        workbook({"Training": [HEADER, *TRAIN], "Test": [HEADER, *TEST]}),
        json.dumps(
            {
                name: [dict(zip(HEADER, row, strict=True)) for row in rows]
                for name, rows in {"train": TRAIN, "test": TEST}.items()
            }
        ),
    ],
    ids=["column", "files", "no test file", "sheets", "keys"],
)
def test_a_given_split_is_kept_unless_it_is_to_be_ignored(content):
    assert held_out(content) == set(TEST)
    assert min(read(content).report.splits.values()) >= 1
    assert held_out(content, split_by_content=True) == held_out(as_csv(TRAIN + TEST))


@pytest.mark.parametrize(
    "content",
    [
        *({name: as_csv(TRAIN)} for name in ("test.jsonl", "gsm8k_test.csv", "testmini.csv", "dev.csv", "TestSet.csv")),
        workbook({"Test": [HEADER, *TRAIN]}),
        json.dumps({"test": [dict(zip(HEADER, row, strict=True)) for row in TRAIN]}),
    ],
    ids=range(7),
)
def test_a_test_split_alone_is_all_held_out_unless_it_is_to_be_ignored(content):
    assert held_out(content) == set(TRAIN)
    assert "ignore the given split" in " ".join(read(content).report.notes)
    assert held_out(content, split_by_content=True) == held_out(as_csv(TRAIN))


@pytest.mark.parametrize("name", ["train.csv", "latest.csv", "testimony.csv", "lab/eval-sums@0123456789ab/all.csv"])
def test_other_names_leave_the_split_to_content(name):
    assert held_out({name: as_csv(TRAIN)}) == held_out(as_csv(TRAIN))


def test_a_merged_cell_gives_its_split_to_each_of_its_rows():
    rows = [(*HEADER, "Split"), (*TRAIN[0], "train"), *TRAIN[1:], (*TEST[0], "test"), *TEST[1:]]
    content = workbook({"Sums": rows}, merged=["C2:C41", "C42:C51"])
    assert (held_out(content), len(tasks_in(content))) == (set(TEST), 50)


def test_a_held_out_task_is_never_trained_on_however_it_is_spelt():
    leaks = [TEST[0], (TEST[1][0].upper().replace(" ", "  "), "0")]
    files = {"train.csv": as_csv(leaks + TRAIN), "test.csv": as_csv(TEST)}
    assert read(files).report.overlap.examples == [
        f"Row {row} of train.csv repeats row {row} of test.csv, which is held out." for row in (2, 3)
    ]
    assert [(task["prompt"], task["answer"]) for task in tasks_in(files)] == TRAIN + TEST


def test_tasks_that_differ_only_in_case_are_both_kept_and_share_a_split():
    tasks = tasks_in(as_csv(TRAIN + [(question.upper(), answer) for question, answer in TRAIN]))
    assert [task["split"] for task in tasks[:40]] == [task["split"] for task in tasks[40:]]


def test_repeats_are_reported_and_left_out():
    report = read(as_csv([*TEST, TEST[0], (TEST[1][0], "1")])).report
    assert (report.rows, report.tasks) == (12, 10)
    assert report.duplicates.examples == ["Row 12 repeats row 2."]
    assert report.conflicts.examples == ["Row 13 repeats row 3, with “1” in place of “82”."]


def test_officeqa_is_for_evaluation_only():
    header = ("uid", "question", "answer", "source_docs", "source_files", "difficulty")
    answers = ["2,602", "10%", "[1.2, 3.4]", "543 million", "March 1977"]
    rows = [(f"UID{n}", f"Figure {n}?", answer, "one\r\ntwo", "a.txt", "hard") for n, answer in enumerate(answers)]
    content = delimited([header, *rows])
    report = read(content, split_by_content=True).report
    assert (report.evaluation_only, report.splits["held_out"]) == (True, 5)
    assert report.grader["parts"][0]["kind"] == "numeric"
    assert [task["answer"] for task in tasks_in(content)] == answers
    assert tasks_in(content)[0]["columns"]["source_docs"] == "one\ntwo"
