"""`heldout grade`, with no server."""

import hashlib
import json

import pytest

from environments.check.replies import grade_samples, read_lines, read_samples
from environments.host import process
from teams.refusals import Refused
from tests.support.commands import HELDOUT, run_command, shell_environment
from tests.tasks.files import json_lines
from tests.tasks.reward_files import FILES, written

MATH = {"parts": [{"kind": "math"}]}
LINE = '{"reply": "7", "expected": "7"}\n'


@pytest.fixture
def grade(tmp_path):
    def grade(rows, *options):
        (tmp_path / "replies.jsonl").write_text(json_lines(rows))
        env = shell_environment(tmp_path / "no")
        return run_command(HELDOUT, "grade", "replies.jsonl", *options, env=env, cwd=tmp_path)

    yield grade
    assert not (tmp_path / "no").exists()


def test_each_line_has_its_own_grader_or_the_files_and_keeps_its_place(grade, tmp_path):
    (tmp_path / "recipe.toml").write_text('id = "mine"\n[[grader.parts]]\nkind = "exact"\n')
    rows = [
        {"reply": "So \\boxed{2x+x}.", "expected": "3x", "grader": MATH, "truncated": True, "prompt": 4},
        {"reply": "It is 12.", "expected": 12, "grader": {"kind": "last_number"}},
        {"reply": "It is 12.", "expected": "12.0", "outcome": "passed"},
    ]
    done = grade(rows, "--grader", "recipe.toml", "--json")
    results = json.loads(done.stdout)["results"]
    assert (done.returncode, [each["outcome"] for each in results]) == (0, ["passed", "passed", "failed"])
    assert results[1] == {"outcome": "passed", "answer": "12", "reason": "The answer equals the expected one."}


def test_it_shows_the_disagreements_with_false_passes_first(grade):
    pairs = [("8\x1b[2J", "passed"), ("7", "passed"), ("7", "failed"), ("9", None)]
    shown = grade([{"reply": reply, "expected": "7", "outcome": known} for reply, known in pairs]).stdout
    assert [line for line in shown.splitlines() if line.startswith("Line")] == [
        "Line 3 passed, but is known to have failed.",
        "Line 1 failed, but is known to have passed.",
    ]
    assert "1 of 3 known outcomes: 1 wrongly passed, 1 wrongly failed" in shown and "\x1b" not in shown


def test_a_python_grader_is_found_by_its_file_or_its_hash(grade, tmp_path):
    sha256 = hashlib.sha256(FILES["only_completion_ids.py"].encode()).hexdigest()
    part = '[[parts]]\nkind = "python"\nfunction = "reward"\n'
    (written(tmp_path) / "grader.toml").write_text(f'{part}file = "helper.py"\n{part}sha256 = "{sha256}"\n')
    rows = [{"reply": " 12\n", "expected": "12", "completion_ids": [1, 2]}, {"reply": "12", "expected": "12"}]
    first, second = json.loads(grade(rows, "--grader", "grader.toml", "--json").stdout)["results"]
    assert (first["outcome"], second["outcome"]) == ("passed", "error")
    assert "no model's tokenizer" in second["reason"]


def test_bad_input_is_refused_with_its_place(grade, tmp_path):
    (tmp_path / "grader.toml").write_text('[[parts]]\nkind = "numeric"\ntolerance = 1\n')
    refused = grade([{"reply": "7", "expected": "7"}], "--grader", "grader.toml")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert refused.stderr.startswith("grader.toml: ") and "olerance" in refused.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"reply": "7",}', "Line 3 is not JSON"),
        ("[1]", "Line 3 is not a JSON object"),
        ('{"expected": "7"}', "Line 3 has no reply"),
        ('{"reply": 7, "expected": "7"}', "Line 3 has a reply that is not text"),
        ('{"reply": "7"}', "Line 3 has no expected answer"),
        ('{"reply": "7", "expected": "7", "outcome": true}', "Line 3 has the outcome true"),
        ('{"reply": "7", "expected": "7", "grader": "math"}', "Line 3 has a grader that is not valid"),
        ('{"reply": "7", "expected": "7", "grader": {"kind": "environment"}}', "judges only its own episodes"),
        ("[" * 100_000, "Line 3 is not JSON"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named(line, words):
    with pytest.raises(Refused, match=words):
        read_samples(read_lines(f"{LINE}\r\n{line}".encode("utf-8-sig")), None)


def test_without_a_sandbox_no_code_is_executed(monkeypatch):
    monkeypatch.setattr(process, "is_available", lambda: False)
    rows = [{"reply": "7", "expected": "7", "grader": MATH}, {"reply": "7", "expected": "7"}]
    math, plain = grade_samples(read_samples(list(enumerate(rows)), None))
    assert (math["outcome"], plain["outcome"], "Install bubblewrap" in math["reason"]) == ("error", "passed", True)
