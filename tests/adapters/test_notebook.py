"""Real IPython kernels, each in a sandbox inside the host's."""

import os

import psutil
import pytest

from environments.adapters.notebook.questions import KINDS, LOAD, question_at
from environments.episodes import Reply
from environments.host.client import HostedEnvironment
from tests.adapters.playing import assert_script_passes_and_silence_fails, calling, first, played, results
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def notebook():
    with HostedEnvironment("notebook", "tables", {"output_characters": 200}) as hosted:
        yield hosted


def cell(code):
    return calling(("run_cell", {"code": code}))


def outputs(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def test_a_scripted_player_passes_and_a_silent_one_fails(notebook):
    assert_script_passes_and_silence_fails(notebook, first(notebook, 1))


def test_pandas_gives_the_same_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    questions = list(map(question_at, range(60)))
    assert len({question.cell[:12] + question.text[:14] for question in questions}) >= len(KINDS)
    for question in questions:
        for name, text in question.files.items():
            (tmp_path / name).write_text(text)
        *steps, last = f"{LOAD}\n{question.cell}".splitlines()
        exec("\n".join(steps), names := {})
        is_name = isinstance(question.answer, str)
        assert eval(last, names) == (question.answer if is_name else pytest.approx(float(question.answer)))


def test_two_decimals_are_enough_and_one_off_is_wrong(notebook):
    task = next(task for task in notebook.tasks(0) if len(task.expected.partition(".")[2]) > 2)
    replies = (f"It is {float(task.expected):.2f}.", f"{float(task.expected) + 0.02:.2f}", Reply(task.expected, True))
    assert [played(notebook, task, reply).ending.reward for reply in replies] == [1, 0, 0]


def test_each_episode_has_its_own_variables_and_files_and_survives_its_kernel(notebook):
    one, other = episodes = notebook.start(first(notebook, 1) * 2)
    notebook.step([one], [cell("x = 20\n!touch mine")])
    notebook.step(episodes, [cell("import os\nx + 1, os.path.exists('mine')")] * 2)
    notebook.step(episodes, [cell("print('a' * 9999, 'end')"), cell("os.path.exists('mine')")])
    notebook.step([one], [cell("os._exit(1)")])
    notebook.step(episodes, [Reply(one.task.expected)] * 2)
    _, kept, long, died = outputs(one)
    assert (kept, outputs(other)) == ("(21, True)", ["NameError: name 'x' is not defined", "False"])
    assert long.endswith("a end") and "left out" in long and len(long) < 250
    assert "was restarted" in died
    assert results(episodes) == [("passed", 1.0)] * 2


def test_an_endless_cell_is_interrupted_and_an_episode_leaves_no_process():
    mark = f"600.{os.getpid()}"

    def sleepers():
        return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", mark]]

    with HostedEnvironment("notebook", "tables", {"cell_seconds": 1}) as hosted:
        episodes = hosted.start(first(hosted, 1))
        hosted.step(episodes, [cell(f"import subprocess\nchild = subprocess.Popen(['sleep', '{mark}'])")])
        assert wait_until(sleepers)
        hosted.step(episodes, [cell("while True: pass")])
        # On a machine that is busy enough, the clock's limit comes first.
        assert "interrupted after 1 seconds" in (said := outputs(episodes[0])[-1]) or "took too long" in said
        hosted.stop(episodes, "Out of turns.")
        wait_until(lambda: not sleepers())
