"""Reading SWE-smith's files, and grading a log of pytest's. The instances run in the acceptance tests."""

import json
import subprocess
from contextlib import nullcontext

import pyarrow
import pyarrow.parquet
import pytest

from environments.harbor import check
from environments.harbor.swe_smith import instances_in, task_of
from environments.harbor.task import CheckJob, Unsupported

ROW = {
    "instance_id": "tests__sums.0123abcd.func_basic__add",
    "image_name": "swesmith-sums",
    "problem_statement": "add() ignores its second argument — it gives 5 for 5 + 2.",
    "patch": "--- a/sums.py\n+++ b/sums.py\n@@ -1 +1 @@\n-a + b\n+a\n",
    "FAIL_TO_PASS": ["test_add.py::test_it"],
    "PASS_TO_PASS": ["test_sub.py::test_it[1-2]"],
}


def test_each_kind_of_file_gives_the_same_task(tmp_path):
    as_text = ROW | {name: json.dumps(ROW[name]) for name in ("FAIL_TO_PASS", "PASS_TO_PASS")}
    (tmp_path / "a.jsonl").write_text(f"\ufeff{json.dumps(ROW, ensure_ascii=False)}\r\n\r\n", "utf-8")
    (tmp_path / "b.json").write_text(json.dumps([as_text]), "utf-16")
    (tmp_path / "dataset_info.json").write_text("{}")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ROW]), tmp_path / "c.parquet")
    assert [read() for _, read in instances_in(tmp_path, tmp_path)] == [task_of(ROW)] * 3
    (tmp_path / "d.jsonl").write_text('{"instance_id": ')
    with pytest.raises(Unsupported, match=r"d\.jsonl cannot be read"):
        list(instances_in(tmp_path, tmp_path))


@pytest.mark.parametrize("field", ["problem_statement", "image_name", "FAIL_TO_PASS"])
def test_an_instance_that_lacks_a_part_gets_a_reason(field):
    with pytest.raises(Unsupported, match=field):
        task_of(ROW | {field: type(ROW[field])()})


def test_two_bugs_with_one_description_are_two_tasks():
    assert task_of(ROW).content_digest != task_of(ROW | {"patch": ROW["patch"].replace("+a\n", "+b\n")}).content_digest


def test_two_descriptions_of_one_bug_are_in_one_split(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "open_trials", lambda *_: nullcontext())
    monkeypatch.setattr(check, "proven", lambda task, *_: task)
    rows = [
        ROW | {"instance_id": str(bug), "patch": f"{ROW['patch']}+{bug}\n", "problem_statement": said}
        for bug in range(20)
        for said in ("It is wrong.", "It fails.")
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    used = check.check_folders(tmp_path, CheckJob(sandbox="docker"), tmp_path).used
    assert (len(used), len({(task.name, task.split) for task in used})) == (40, 20)
    assert {"held_out", "training"} <= {task.split for task in used}


@pytest.mark.parametrize(
    ("log", "reward"),
    [
        ("test_add.py::test_it PASSED [ 50%]\ntest_sub.py::test_it[1-2] XFAIL (why) [100%]", "1"),
        ("[gw0] [ 50%] PASSED test_add.py::test_it \n[gw1] [100%] PASSED test_sub.py::test_it[1-2] ", "1"),
        ("test_add.py::test_it PASSED\ntest_sub.py::test_it[1-2] SKIPPED", "0"),
        ("test_add.py::test_it PASSED\ntest_add.py::test_it ERROR\ntest_sub.py::test_it[1-2] PASSED", "0"),
        ("test_add.py::test_it PASSED", "0"),
    ],
)
def test_every_named_test_must_pass(tmp_path, log, reward):
    files = task_of(ROW).steps[0].tests.files
    (tmp_path / "wanted").write_bytes(files["wanted.txt"].content)
    program = files["grade.awk"].content.decode().replace("/logs/verifier/", "")
    subprocess.run(["awk", program, "wanted", "-"], input=log, text=True, cwd=tmp_path, check=True)
    assert (tmp_path / "reward.txt").read_text().strip() == reward
