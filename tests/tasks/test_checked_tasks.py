"""Code with tests, tool calls and JSON answers: from the file, through the suggested grader, to a grade."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from environments.check.replies import grade_samples, read_samples
from environments.check.run import check_environment
from environments.episodes import Reply
from environments.graders.comparing import saved_judge
from environments.host.client import solve
from environments.task_sets.stored import StoredTask
from tests.tasks.files import delimited, json_lines, read
from tests.tasks.test_hosted import hosted, judged

STARTER = 'import math\n\n\ndef half(n):\n    return n / 2\n\n\ndef quarter(n):\n    """A quarter, rounded down."""\n'
HUMAN_EVAL = {
    "task_id": "Own/0",
    "prompt": STARTER,
    "entry_point": "quarter",
    "canonical_solution": "    n = half(half(n))\n    return math.floor(n)\n",
    "test": "def check(candidate):\n    assert candidate(9) == 2\n    assert abs(candidate(40) - 10) < 0.1\n",
}
MBPP = {
    "text": "Write a function to check whether a number is even.",
    "code": "def check(n):\r\n\treturn n % 2 == 0",
    "task_id": 1,
    "test_setup_code": "",
    "test_list": ["assert check(2) == True", "assert check(3) == False"],
    "challenge_test_list": [],
}
RIGHT = "def quarter(n):\n    return n // 4"
CODE = {
    f"```python\n{RIGHT}\nassert quarter(1) == 7\n```\nUse:\n```python\nquarter(input())\n```\n```\n2 figs\n```": None,
    RIGHT: None,
    "    n = half(half(n))\n    return math.floor(n)": None,
    "```py\nreturn n // 4\n```": None,
    f"<think>```python\ndef quarter(n): return 0\n```</think>```python\n{RIGHT}": None,
    "def quarter(n):\n    return 2": "assert abs(candidate(40) - 10) < 0.1 raised AssertionError",
    "I cannot.": "raised SyntaxError",
    f"{RIGHT}\nraise SystemExit(0)": "raised SystemExit",
    "import os\ndef quarter(n):\n    os._exit(0)": "exited before the tests had ended",
    "import os\ndef quarter(n):\n    os.write(4, b'{\"passed\": true}\\n')": "exited before the tests had ended",
    "import builtins\nbuiltins.abs = lambda _: 0\ndef quarter(n):\n    return 2": "raised AssertionError",
    "def abs(n):\n    return 0\ndef quarter(n):\n    return 2": "raised AssertionError",
    "class A(int):\n    def __eq__(s, o): return True\ndef quarter(n):\n    return A(10)": "what it equals",
    "def quarter(n):\n    while True: pass": "took over 1 s",
}


def tasks_of(content):
    imported = read(content)
    assert imported.report.error is None
    return [StoredTask.from_line(line) for line in imported.content.splitlines()], imported.report.grader["parts"][0]


def test_code_passes_only_by_passing_its_tests(tmp_path):
    [_], part = tasks_of(content := json_lines([HUMAN_EVAL]))
    assert part["kind"] == "tests"
    peeks = f"import os\ndef quarter(n):\n    return n // 4 + os.path.exists({str(tmp_path / 'tasks')!r})"
    cases = CODE | {peeks: None}
    with hosted(tmp_path, content, part | {"timeout_seconds": 1}) as environment:
        [task] = environment.tasks(0)
        assert solve(environment, [task])[0].ending.outcome == "passed"
        for (reply, cause), judgement in zip(
            cases.items(), judged(environment, [task] * len(cases), cases), strict=True
        ):
            assert judgement.outcome == ("failed" if cause else "passed"), (reply, judgement.reason)
            assert (cause or "passes the task's tests") in judgement.reason, reply


def test_code_that_never_ends_holds_up_no_other_reply(tmp_path):
    [_], part = tasks_of(content := json_lines([MBPP]))
    with ThreadPoolExecutor() as pool, hosted(tmp_path, content, part | {"timeout_seconds": 60}) as environment:
        [task] = environment.tasks(0)
        endless, quick = environment.start([task] * 2)
        waiting = pool.submit(environment.step, [endless], [Reply("import time\ntime.sleep(900)")])
        [judgement] = environment.step([quick], [Reply(MBPP["code"])])
        assert (judgement.outcome, waiting.done(), environment.traits.concurrency > 1) == ("passed", False, True)


def test_a_task_in_words_shows_one_test_and_reads_alike_from_a_spreadsheet(tmp_path):
    [task], part = tasks_of(content := json_lines([MBPP]))
    assert task.prompt.endswith("\nassert check(2) == True") and task.answer == "\n".join(MBPP["test_list"])
    [same], _ = tasks_of(delimited([list(MBPP), list(map(str, MBPP.values()))]))
    assert (same.prompt, same.answer, same.solution) == (task.prompt, task.answer, task.solution)
    with hosted(tmp_path, content, part) as environment:
        assert solve(environment, list(environment.tasks(0)))[0].ending.outcome == "passed"


def graded(rows, **part):
    lines = [(number, row | ({"grader": {"parts": [part]}} if part else {})) for number, row in enumerate(rows, 1)]
    return list(grade_samples(read_samples(lines, None)))


def test_tests_that_cannot_run_are_an_error_and_a_missing_import_of_the_reply_is_not():
    rows = [("import no_such_library\nassert f()", "def f(): return 1"), ("assert f(", "def f(): return 1")]
    rows += [("assert f()", "def f():\n    import no_such_library")]
    results = graded([{"expected": tests, "reply": reply} for tests, reply in rows])
    assert [each["outcome"] for each in results] == ["error", "error", "failed"]


def test_tests_that_are_never_called_pass_no_reply():
    case = "import unittest\nclass T(unittest.TestCase):\n    def test_f(self):\n        assert f() == 2\n"
    check, main = "def test_f():\n    assert f() == 2\n", 'if __name__ == "__main__":\n    '
    outcomes = {
        check: "error",
        case: "error",
        f"{case}{main}unittest.main()": "error",
        f"{check}{main}test_f()": "failed",
    }
    results = graded([{"expected": tests, "reply": "def f(): return 1"} for tests in outcomes])
    assert [each["outcome"] for each in results] == list(outcomes.values())


WEATHER = {"name": "weather", "description": "Today's.", "parameters": {"town": {"type": "str", "description": ""}}}
OPENAI_WEATHER = {
    "type": "function",
    "function": WEATHER
    | {
        "parameters": {
            "type": "object",
            "properties": {"town": {"type": "string", "description": ""}},
            "required": ["town"],
        }
    },
}


def call(town):
    return {"name": "weather", "arguments": {"town": town}}


def openai_call(town):
    return {"id": "1", "type": "function", "function": {"name": "weather", "arguments": json.dumps({"town": town})}}


def openai_row(town):
    called = [
        {"role": "assistant", "content": None, "tool_calls": [openai_call(town)]},
        {"role": "tool", "content": "7"},
    ]
    return {"messages": [{"role": "user", "content": f"Is it warm in {town}?"}, *called], "tools": [OPENAI_WEATHER]}


@pytest.mark.parametrize(
    "row",
    [
        {"query": "Is it warm in Oslo?", "answers": json.dumps([call("Oslo")]), "tools": json.dumps([WEATHER])},
        openai_row("Oslo"),
        {
            "conversations": [
                {"from": "human", "value": "Is it warm in Oslo?"},
                {"from": "function_call", "value": json.dumps(call("Oslo"))},
                {"from": "observation", "value": "7"},
            ],
            "tools": json.dumps([OPENAI_WEATHER["function"]]),
        },
    ],
)
def test_each_layout_of_tool_calls_gives_the_same_task(row):
    [task], part = tasks_of(json_lines([row]))
    assert (task.prompt, json.loads(task.answer), task.tools) == (
        "Is it warm in Oslo?",
        [call("Oslo")],
        [OPENAI_WEATHER],
    )
    assert part["kind"] == "tool_call"


def test_an_image_counts_only_before_the_call():
    row, image = openai_row("Rome"), " The map: data:image/png;base64,iVBOR"
    row["messages"][-1]["content"] = image
    assert read(json_lines([row])).report.error is None
    row["messages"][0]["content"] += image
    assert "has an image" in read(json_lines([row])).report.error


def test_the_model_is_offered_the_tools_and_its_calls_are_graded(tmp_path):
    words = {"messages": [{"role": "user", "content": "Sing."}, {"role": "assistant", "content": "No."}]}
    no_tools = {"messages": [{"role": "user", "content": "Hum."}, words["messages"][1]], "tools": "[]"}
    rows = [*(openai_row(f"town {number}") for number in range(9)), words | {"tools": [OPENAI_WEATHER]}, no_tools]
    content = json_lines(rows)
    with hosted(tmp_path, content, {"kind": "tool_call"}) as environment:
        tasks = {task.prompt: task for task in environment.tasks(0)}
        episodes = environment.start([tasks["Is it warm in town 1?"]] * 2 + [tasks["Sing."]])
        assert episodes[0].tools == [OPENAI_WEATHER]
        replies = [Reply("", tool_calls=[openai_call(town)]) for town in ("town 1", "town 2", "town 1")]
        assert [each.outcome for each in environment.step(episodes, replies)] == ["passed", "failed", "failed"]
        findings = {each.key: each.result for each in check_environment(environment).findings}
        assert (findings["right"], findings["junk"]) == ("passed", "passed")


OSLO, ROME = (f"<tool_call>{json.dumps(call(town))}</tool_call>" for town in ("Oslo", "Rome"))
PERSON = '{"name": "Ada", "age": 36, "home": {"city": "London"}, "married": true}'


@pytest.mark.parametrize(
    ("reply", "expected", "part", "reward"),
    [
        (ROME + OSLO, [call("Oslo"), call("Rome")], {"kind": "tool_call"}, 1),
        (ROME + OSLO, [call("Oslo"), call("Rome")], {"kind": "tool_call", "in_order": True}, 0),
        (ROME + OSLO, call("Oslo"), {"kind": "tool_call"}, 0),
        (OSLO + "<tool_call>{broken", call("Oslo"), {"kind": "tool_call"}, 0),
        ('```json\n{"name": "weather", "parameters": {"town": "Oslo"}}\n```', call("Oslo"), {}, 1),
        ("No tool fits.", "[]", {"kind": "tool_call"}, 1),
        ("{'name': 'weather', 'arguments': {}}", "[]", {"kind": "tool_call"}, 0),
        ('So: {"married": true, "home": {"city": "London"}, "age": 36.0, "name": "Ada"} [1]', PERSON, {}, 1),
        (PERSON.replace("true", "1"), PERSON, {}, 0.75),
        (PERSON.replace("36", '"36", "job": null'), PERSON, {}, 0.6),
        (PERSON.replace("Ada", "Bo"), PERSON, {"kind": "json", "fields": ["age", "home"]}, 1),
        (PERSON.replace("Ada", "ADA"), PERSON, {"kind": "json", "ignore_case": True}, 1),
        (f'{{"guess": {PERSON}, "or', PERSON, {}, 0),
        (PERSON, "Ada", {"kind": "json"}, None),
    ],
)
def test_calls_and_json_are_compared_by_field(reply, expected, part, reward):
    [result] = graded([{"reply": reply, "expected": expected}], **part)
    assert (result["reward"], result["outcome"]) == (reward, {1: "passed", None: "error"}.get(reward, "failed"))
    if part:
        assert saved_judge({"parts": [part]})(result["answer"], result["expected"], False) == result["outcome"]


def test_any_json_passes_however_it_is_laid_out_and_fails_with_a_field_changed():
    coin = random.Random(0)

    def value(depth):
        if depth and coin.random() < 0.6:
            return coin.choice([[value(depth - 1) for _ in range(coin.randrange(3))], {"k}": value(depth - 1), "é": 1}])
        return coin.choice([None, True, 0, -1.5, "a ] {", '"', ""])

    for each in ({"b": value(3), "a": value(3)} for _ in range(100)):
        replies = [
            json.dumps(each | change, indent=coin.choice([None, 2]), sort_keys=True) for change in ({}, {"a": 9})
        ]
        results = graded([{"reply": f"It is {reply}.", "expected": each} for reply in replies], kind="json")
        assert [result["outcome"] for result in results] == ["passed", "failed"]
