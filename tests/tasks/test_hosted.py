"""Task sets and the graders that run code, as a job meets them: in the environment host's sandbox."""

import hashlib

import pytest

from environments.episodes import EnvironmentFailure, Reply
from environments.host.client import HostedEnvironment, solve
from environments.splits import Split, scored_tasks, training_tasks
from tests.tasks.files import as_csv, json_lines, read, sums

FUNCTIONS = b"""
import os, socket

def reward(prompts, completions, answer, Difficulty, log_metric, **kwargs):
    reply = completions[0][0]["content"]
    print('{"value": 1}')
    log_metric("length", len(reply))
    if reply == "hang":
        while True:
            pass
    if reply == "exit":
        os._exit(3)
    if reply.startswith("/"):
        seen = os.path.exists(reply), "TEAM_SECRET" in os.environ, [name for _, name in socket.if_nameindex()]
        return [float(seen == (False, False, ["lo"]))]
    assert prompts == [[{"role": "user", "content": "Q?"}]] and kwargs["tests"] == [[1, 2]]
    scores = {"right": [float(answer == [4])], "half": Difficulty, "nan": [float("nan")], "none": [None], "bare": 1}
    return scores[reply]

async def length(completions):
    return [len(each) + 0.0 for each in completions]
"""
SHA256 = hashlib.sha256(FUNCTIONS).hexdigest()
ONE_TASK = json_lines([{"question": "Q?", "answer": 4, "difficulty": 0.5, "tests": [1, 2]}])


def hosted(folder, content, *parts, functions=FUNCTIONS, **grader):
    imported = read(content)
    for path, data in {"tasks/tasks.jsonl": imported.content, f"grader/{SHA256}.py": functions}.items():
        (folder / path).parent.mkdir()
        (folder / path).write_bytes(data)
    settings = {"sha256": imported.report.sha256}
    return HostedEnvironment("task_set", "own", settings, {"parts": list(parts), **grader}, inputs=folder)


def judged(environment, tasks, replies):
    return environment.step(environment.start(tasks), [Reply(reply) for reply in replies])


def test_a_set_trains_apart_from_its_held_out_tasks_and_knows_its_solutions(tmp_path):
    content = as_csv([(question, f"Twice.\n#### {answer}") for question, answer in sums(range(40))])
    splits = read(content).report.splits
    with hosted(tmp_path, content, {"kind": "numeric"}) as environment:
        held_out = scored_tasks(environment, Split.HELD_OUT, splits["held_out"])
        trained = training_tasks(environment, 1, 80)
        assert len({task.id for task in trained} - {task.id for task in held_out}) == len(set(trained))
        assert len(set(trained)) == splits["training"] + splits["validation"]
        assert trained != training_tasks(environment, 2, 80)
        [episode] = solve(environment, trained[:1])
        assert (episode.judgement.outcome, episode.replies[0].text) == ("passed", f"Twice.\n#### {trained[0].expected}")


def test_other_tasks_than_the_recipe_names_are_refused(tmp_path):
    settings, grader = {"sha256": "0" * 64}, {"parts": [{"kind": "exact"}]}
    with (
        pytest.raises(EnvironmentFailure, match="not those that the recipe names"),
        HostedEnvironment("task_set", "own", settings, grader, inputs=tmp_path) as environment,
    ):
        next(environment.tasks(0))


def test_an_uploaded_function_is_confined_and_its_failures_are_errors(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TEAM_SECRET", "hush")
    outside = str(tmp_path_factory.mktemp("outside"))
    function = {"kind": "python", "sha256": SHA256, "function": "reward", "timeout_seconds": 3}
    length = function | {"function": "length", "plain_text": True, "role": "shaping", "weight": -0.0625}
    expected = {
        "right": ("passed", 1 - 5 / 16, "reward 1, length 5"),
        "half": ("failed", 0.25, "reward 0.5"),
        "crash": ("error", None, "reward failed: KeyError: 'crash' (line 18)"),
        "hang": ("error", None, "reward took longer than 3 s"),
        "exit": ("error", None, "ended its process, with code 3"),
        "nan": ("error", None, "finite number"),
        "none": ("error", None, "returned None"),
        "bare": ("error", None, "one score for each completion"),
        outside: ("passed", 1 - len(outside) / 16, "reward 1"),
    }
    with hosted(tmp_path, ONE_TASK, function, length) as environment:
        found = judged(environment, list(environment.tasks(0)) * len(expected), expected)
    for judgement, (outcome, reward, reason) in zip(found, expected.values(), strict=True):
        assert (judgement.outcome, judgement.reward) == (outcome, reward), judgement.reason
        assert reason in judgement.reason


def test_a_changed_function_is_not_run(tmp_path):
    function = {"kind": "python", "sha256": SHA256, "function": "reward"}
    with hosted(tmp_path, ONE_TASK, function, functions=FUNCTIONS + b"\n") as environment:
        [judgement] = judged(environment, list(environment.tasks(0)), ["right"])
    assert judgement.outcome == "error"
    assert "not the one that the recipe names" in judgement.reason


def test_mathematical_equivalence(tmp_path):
    cases = [
        ("x^2+1", "The answer is x^2 + 1.", "passed"),
        ("1", "The answer is x^2 + 1.", "failed"),
        ("2", "It is 1 or 2", "failed"),
        ("2", "The answer is not 2", "failed"),
        ("\\frac{1}{2}", "So the answer is $\\boxed{0.5}$.", "passed"),
        ("(x+1)^2", "x^2 + 2x + 1", "passed"),
        ("2*x**2 + sin(x)", "$\\sin x + 2x^2$", "passed"),
        ("2\\sqrt{2}", "sqrt(8)", "passed"),
        ("12", "The answer is 12.", "passed"),
        ("1", "x^2 + 1", "failed"),
        ("\\frac{1}{2}", "\\frac{1}{3}", "failed"),
        ("2", "I like turtles.", "failed"),
    ]
    content = as_csv([(f"Q{number:02}?", expected) for number, (expected, _, _) in enumerate(cases)])
    with hosted(tmp_path, content, {"kind": "math"}) as environment:
        tasks = sorted(environment.tasks(0), key=lambda task: task.prompt)
        found = judged(environment, tasks, [reply for _, reply, _ in cases])
    assert [judgement.outcome for judgement in found] == [outcome for _, _, outcome in cases], found


def test_a_grader_judges_reasoning_gyms_questions():
    grader = {"parts": [{"kind": "numeric"}], "answer": {"place": "boxed"}}
    with HostedEnvironment("reasoning_gym", "chain_sum", {}, grader) as environment:
        task = next(environment.tasks(0))
        found = judged(environment, [task] * 2, [f"\\boxed{{{task.expected}}}", task.expected])
    assert [judgement.outcome for judgement in found] == ["passed", "failed"]
