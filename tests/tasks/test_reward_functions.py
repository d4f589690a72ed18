"""A Python grader gives the score that its own trainer would."""

import io
import socket
import zipfile
from contextlib import ExitStack
from dataclasses import replace

import pytest

from environments.episodes import Reply
from environments.graders.uploads import BadUpload, reward_file
from environments.host import client
from environments.host.client import HostedEnvironment, replay
from tests.tasks.files import json_lines, read
from tests.tasks.reward_files import FILES, staged, written

TASK = {"prompt": "What is 12+0?", "answer": 12}
STATE = {"global_step": 5, "max_steps": 10}


@pytest.fixture
def host(tmp_path):
    def host(*parts, rows=(TASK,), **options):
        imported = read(json_lines(rows))
        (tmp_path / "tasks").mkdir(exist_ok=True)
        (tmp_path / "tasks/tasks.jsonl").write_bytes(imported.content)
        settings, grader = {"sha256": imported.report.sha256}, {"parts": list(parts)}
        return hosts.enter_context(HostedEnvironment("task_set", "own", settings, grader, inputs=tmp_path, **options))

    with ExitStack() as hosts:
        yield host


@pytest.fixture
def part(tmp_path):
    def part(source, others=None, **settings):
        folder = written(tmp_path / f"source{len(list(tmp_path.iterdir()))}", {"main.py": source, **(others or {})})
        return staged(tmp_path, folder / "main.py", **settings)

    return part


def trained_on(hosted, *texts, task=None):
    """One group. A reply that ends in an ellipsis was cut off."""
    replies = [Reply(text, text.endswith("…"), [], list(text.encode()), STATE, 7) for text in texts]
    episodes = hosted.start([task or next(hosted.tasks(0))] * len(texts))
    hosted.step(episodes, replies)
    return episodes


def rewards(episodes):
    return [episode.ending.reward for episode in episodes]


@pytest.mark.parametrize("answer", [12, "12"])
def test_each_file_scores_as_if_its_trainer_had_called_it(host, tmp_path, answer):
    folder, texts, is_text = written(tmp_path / "files"), ("12", "130", "1400"), answer == "12"
    scores = {
        "factory.py": [1, 1, 1],
        "group_length.py": [0.5, 0, -0.5],
        "helper.py": [is_text, 0, 0],
        "integer_answer.py": [not is_text, 0, 0],
        "only_completion_ids.py": [1, 1, 1],
        "uses_completion_ids.py": [is_text + 1 / 3, 1 / 4, 1 / 5],
        "uses_trainer_state.py": [1.5 * is_text, 0, 0],
        "verl_style.py": [is_text, 0, 0],
    }
    assert {*scores, "my_helpers.py"} == set(FILES)
    hosted = host(*(staged(tmp_path, folder / name) for name in scores), rows=[TASK | {"answer": answer}])
    for place, episode in enumerate(trained_on(hosted, *texts)):
        given = episode.ending.reason.partition("Scores: ")[2].partition(". ")[0].removesuffix(".").split(", ")
        wanted = [float(each[place]) for each in scores.values()]
        assert [float(each.split()[1]) for each in given] == pytest.approx(wanted, abs=1e-5)
        assert list(episode.ending.parts.values()) == pytest.approx(wanted)
        assert ("As text it is `expected`" in episode.ending.reason) == (place == 0 and not is_text)


def test_a_group_is_scored_without_what_fails_or_is_gated_and_replays_alike(host, part):
    by_size = """
def reward(completions, **kwargs):
    numbers = [int(each[0]["content"].rstrip("…")) for each in completions]
    return [sum(numbers) / len(numbers) - number for number in numbers]
"""
    short = part("def short(completions): return [len(each[0]['content']) < 5 for each in completions]")
    hosted = host(part(by_size, role="shaping"), short | {"role": "gate", "weight": 0})
    episodes = trained_on(hosted, "1", "one", "5", "99999", "18…", "0…")
    assert rewards(episodes) == [5, None, 1, 0, -12, 0]
    assert [each.ending.outcome for each in episodes] == ["passed", "error", "passed", "failed", "failed", "failed"]
    assert "ValueError: invalid literal" in episodes[1].ending.reason
    hosted.close()
    assert rewards(replay(hosted, [episodes[4], episodes[0]])) == [-12, 5]


def test_a_function_that_fails_only_on_a_group_gives_errors_and_not_lone_scores(host, part):
    hosted = host(part("def reward(completions): return [1 / (2 - len(completions)) for _ in completions]"))
    assert [each.ending.outcome for each in trained_on(hosted, "a", "b")] == ["error", "error"]


def test_functions_written_for_one_attempt_at_a_time_keep_their_scores(host, part):
    source = """
def one_score(completions, expected):
    return [float(next(iter(completions))[0]["content"] == expected[0])]

def by_the_first(completions, expected):
    return [float(completions[0][0]["content"] == right) for right in expected]

def unpacking(completions, expected):
    [completion] = completions
    return [float(completion[0]["content"] == expected[0])]
"""
    first = part(source)
    hosted = host(*(first | {"function": name} for name in ("one_score", "by_the_first", "unpacking")))
    assert rewards(trained_on(hosted, "12", "13", "12")) == [3, 0, 3]


def test_outside_training_a_reply_is_alone_and_the_state_rests(host, part):
    source = """
def reward(prompts, completions, completion_ids, trainer_state, question, hint, **kwargs):
    assert prompts == [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": question[0]}]]
    assert (trainer_state.global_step, trainer_state.max_steps, hint) == (0, 1, [None])
    return [len(ids) for ids in completion_ids]
"""
    rows = [{"question": "A?", "answer": 1}, {"question": "B?", "answer": 2, "hint": "Two."}]
    hosted = host(part(source, with_system_prompt=True), rows=rows, system_prompt="Be brief.")
    task = next(task for task in hosted.tasks(0) if task.prompt == "A?")
    assert "no model's tokenizer" in hosted.step(hosted.start([task]), [Reply("abc")])[0].reason
    hosted.tokenize = lambda text: list(text.encode())
    assert [each.reward for each in hosted.step(hosted.start([task] * 2), [Reply("abc"), Reply("a")])] == [3, 1]


def test_verls_layout_and_its_forms_of_function(host, part):
    source = """
from .scoring.boxed import same

def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0.5):
    assert (data_source, extra_info["index"]) == ("sums", 3)
    return {"score": same(solution_str, ground_truth) + bonus, "acc": True}

def compute_score_by_position(predict_str, ground_truth):
    return same(predict_str, ground_truth)

def compute_score_batched(data_sources, solution_strs, ground_truths, extra_infos):
    return [len(solution_strs) * 10 for _ in solution_strs]
"""
    first = part(source, {"scoring/boxed.py": "def same(text, truth): return text in truth['target']"})
    names = ("compute_score", "compute_score_by_position", "compute_score_batched")
    row = {"data_source": "sums", "prompt": [{"role": "user", "content": "12+0?"}], "answer": "12"}
    row |= {"reward_model": {"ground_truth": {"target": ["12", "twelve"]}}, "extra_info": {"index": 3}}
    hosted = host(*(first | {"function": name} for name in names), rows=[row])
    assert rewards(trained_on(hosted, "twelve", "ten")) == [22.5, 20.5]


def test_a_grader_has_no_network_even_where_its_host_has(host, part, monkeypatch):
    declare = client.traits_of
    monkeypatch.setattr(client, "traits_of", lambda *given: replace(declare(*given), needs_network=True))
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"""
import socket

def reward(completions):
    return [float(socket.socket().connect_ex({server.getsockname()}) != 0)]
"""
        assert rewards(trained_on(host(part(source)), "12")) == [1]


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, source in files.items():
            archive.writestr(name, source)
    return content.getvalue()


@pytest.mark.parametrize(
    ("source", "functions"),
    [
        ("from trl.rewards import accuracy_reward, get_soft_overlong_punishment", ["accuracy_reward"]),
        ("import trl.rewards\nlong = trl.rewards.get_soft_overlong_punishment(9, 3)\nBEST_SCORE = abs(1)", ["long"]),
        ("import functools\ndef _f(completions, n): ...\nthree = functools.partial(_f, n=3)", ["three"]),
        ("class Near:\n    def __call__(self, completions): ...\nnear = Near()\nlog = open('x')", ["near"]),
        ("def extract(solution_str): ...\ndef compute_score(solution_str, ground_truth): ...", ["compute_score"]),
        ("try:\n    brief = lambda completions, **_: []\nexcept ImportError: ...", ["brief"]),
    ],
)
def test_reward_functions_are_found_without_running_the_file(source, functions):
    assert reward_file({"mine.py": source.encode()}).functions == functions


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"my_helpers.py": FILES["my_helpers.py"]}, "together with the file that imports it"),
        ({"a.py": FILES["factory.py"], "b.py": FILES["verl_style.py"]}, "a.py and b.py both have reward functions"),
        ({"../a.py": FILES["factory.py"]}, "outside its folder"),
        ({"a.py": FILES["factory.py"], "b.txt": "0" * 2**21}, "limited to 1 MiB"),
        ({"a.py": FILES["helper.py"], "my_helpers.py": "def clean(:"}, "my_helpers.py is not Python in UTF-8, line 1"),
    ],
)
def test_an_upload_that_is_no_grader_is_refused(files, words):
    with pytest.raises(BadUpload, match=words):
        reward_file({"files.zip": zipped(files)})
