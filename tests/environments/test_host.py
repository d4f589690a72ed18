"""The host process, against an installed third-party adapter."""

import os
import signal
import socket
import subprocess
import sys
import threading
from itertools import islice
from uuid import uuid4

import pytest

from environments.adapters.registry import adapter_names
from environments.episodes import EnvironmentFailure, Judgement, Reply, Task, Turn
from environments.host import process as sandbox
from environments.host.client import LOST, HostedEnvironment, repeat, solve
from runs.protocol.text import MAX_GRADING_CHARACTERS
from runs.protocol.vocabulary import Outcome
from runs.runtimes.processes import marked
from tests.support.toy_environment import say
from tests.support.waiting import wait_until

ESCAPING_CHILD = "!subprocess.Popen(['sleep', '600'], start_new_session=True).pid"


def started(hosted, count):
    return hosted.start(list(islice(hosted.tasks(0), count)))


def value_of(hosted, expression):
    [turn] = say(hosted, started(hosted, 1), f"!{expression}")
    return turn.messages[0]["content"] if isinstance(turn, Turn) else turn.reason


def outcomes(episodes):
    return [episode.judgement and episode.judgement.outcome for episode in episodes]


@pytest.fixture
def run_id(monkeypatch):
    monkeypatch.setenv("HELDOUT_RUN_ID", str(run_id := uuid4()))
    return run_id


def test_an_entry_points_adapter_plays_turns_and_tools_and_is_never_imported_by_its_caller(toy):
    hosted = toy()
    first, second = episodes = started(hosted, 2)
    call = {"id": "1", "type": "function", "function": {"name": "guess", "arguments": "101"}}
    responses = hosted.step(episodes, [Reply("7"), Reply("", tool_calls=[call])])
    assert responses[0] == Turn([{"role": "user", "content": "No."}], -0.25)
    assert (second.judgement.outcome, second.rewards) == ("passed", [1.0])
    assert second.messages[1:] == [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "user", "content": "Yes."},
    ]
    assert first.tools == [{"type": "function", "function": {"name": "guess"}}]
    assert "toy" in adapter_names()
    assert "adapter_toy" not in sys.modules

    # After `done` the environment hears nothing more, and so cannot pay again.
    assert say(hosted, episodes, "8", "101")[1] is second.judgement
    hosted.stop(episodes, "Out of turns.")
    assert first.judgement == Judgement(Outcome.FAILED, -0.5, None, "Out of turns.")
    assert value_of(hosted, "HEARD[:-1], CLOSED") == "(['7', '101', '8'], ['101', '100'])"


def test_what_goes_wrong_in_one_episode_is_its_error_and_costs_the_others_nothing(toy):
    hosted = toy()
    faults = {
        "!1 / 0": "The environment failed: ZeroDivisionError: division by zero",
        "!exit()": "The environment failed: SystemExit",
        "!print('Dying.') or os._exit(3)": "The environment's process ended with status 3. Its last output: Dying.",
        "!Judgement(Outcome.PASSED, float('nan'), None, '')": "its reward is not a finite number: nan",
        "!Judgement(Outcome.FAILED, 'Invalid move', None, '')": "its reward is not a finite number: 'Invalid move'",
        "!Judgement(Outcome.FAILED, None, None, '')": "it ended the episode without a reward",
        "!Judgement(Outcome.ERROR, 0.0, None, 'Outage.')": "Outage.",
    }
    before, *broken, after = episodes = started(hosted, len(faults) + 2)
    say(hosted, episodes, *["0"] * len(episodes))
    say(hosted, episodes, "1", *faults, "2")
    for episode, reason in zip(broken, faults.values(), strict=True):
        assert (episode.judgement.outcome, episode.judgement.reward) == ("error", None)
        assert reason in episode.judgement.reason
    say(hosted, [before, after], before.task.expected, after.task.expected)
    assert before.rewards == after.rewards == [-0.25, -0.25, 1.0]


def test_a_hang_is_an_error_and_episodes_that_cannot_be_replayed_are_lost_with_it(toy, run_id):
    hosted = toy(traits={"deterministic": False, "timeout_seconds": 3})
    done, hung, waiting = episodes = started(hosted, 3)
    say(hosted, episodes, done.task.expected, "!time.sleep(600)", waiting.task.expected)
    assert outcomes(episodes) == ["passed", "error", "error"]
    assert hung.judgement.reason == "The environment did not answer in 3 seconds."
    assert waiting.judgement.reason == LOST
    wait_until(lambda: not marked(run_id))
    assert outcomes(solve(hosted, [hung.task])) == ["passed"]


def test_a_groups_episodes_run_at_once_and_no_more_are_open_than_there_is_room_for(toy):
    hosted = toy(refined={"concurrency": 4, "capacity": 4})
    episodes = repeat(hosted, list(islice(hosted.tasks(0), 8)), Reply("!ALL_FOUR.wait(25) * 0 + len(CLOSED)"), 1)
    assert [episode.messages[-1]["content"] for episode in episodes] == ["0"] * 4 + ["4"] * 4


def test_the_host_has_no_secret_no_network_and_no_way_into_the_jobs_output(toy, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("HF_TOKEN", "a secret")
    (tmp_path / "data").write_text("the console's")
    hosted, online = toy(traits={"variables": {"ASKED_FOR": "yes"}}), toy(traits={"needs_network": True})
    assert value_of(hosted, "os.getenv('HF_TOKEN'), os.getenv('ASKED_FOR')") == "(None, 'yes')"
    assert value_of(hosted, f"list(map(os.path.exists, {[str(tmp_path / 'data'), __file__]}))") == "[False, False]"
    assert value_of(hosted, "hash('a')") == value_of(online, "hash('a')")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"bool(__import__('socket').create_connection({server.getsockname()}))"
        assert "ConnectionRefusedError" in value_of(hosted, connect)
        assert value_of(online, connect) == "True"
    noise = "print('heldout.event {}\\n' * 100_000), os.write(2, b'\\xff'), random.seed(0), 'said'"
    assert value_of(hosted, f"({noise})[-1]") == "said"
    assert "heldout.event" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("confined", [True, False])
def test_the_host_carries_the_runs_id_outlives_its_thread_and_leaves_nothing(toy, run_id, monkeypatch, confined):
    monkeypatch.setattr(sandbox, "is_available", lambda: confined)
    opened = []
    (thread := threading.Thread(target=lambda: opened.append(toy()))).start()
    thread.join()
    say(opened[0], started(opened[0], 1), ESCAPING_CHILD)
    assert "sleep" in [process.name() for process in marked(run_id)]
    opened[0].close()
    wait_until(lambda: not marked(run_id))


def test_a_busy_host_ends_with_a_caller_that_is_killed(toy, run_id):
    program = f"""
from environments.episodes import Reply
from environments.host.client import HostedEnvironment
hosted = HostedEnvironment("toy", "guess")
hosted.step(hosted.start([next(hosted.tasks(0))]), [Reply({ESCAPING_CHILD + " and time.sleep(600)"!r})])
"""
    with subprocess.Popen([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": sys.path[-1]}) as caller:
        wait_until(lambda: "sleep" in [process.name() for process in marked(run_id)])
        caller.send_signal(signal.SIGKILL)
    wait_until(lambda: not marked(run_id))


def test_a_stream_of_tasks_goes_on_where_it_was_after_a_restart(toy):
    hosted = toy(tasks=100)
    stream = hosted.tasks(0)
    tasks = list(islice(stream, 40))
    hosted.close()
    assert [task.expected for task in [*tasks, *stream]] == [str(number) for number in range(100, 200)]


def test_an_environment_that_cannot_open_says_why(toy):
    hosted = toy("closed")
    with pytest.raises(EnvironmentFailure, match=r"^The shop is closed\.$"):
        next(hosted.tasks(0))
    assert hosted.start([Task("?", "")])[0].judgement == Judgement(Outcome.ERROR, None, None, "The shop is closed.")
    with pytest.raises(EnvironmentFailure, match=r"No adapter is named 'tyo'.*reasoning_gym.*toy"):
        HostedEnvironment("tyo", "guess")


def test_without_a_sandbox_whatever_executes_a_reply_is_unavailable(monkeypatch):
    monkeypatch.setattr(sandbox, "is_available", lambda: False)
    for name, grader in (("countdown", None), ("chain_sum", {"parts": [{"kind": "math"}]})):
        with pytest.raises(EnvironmentFailure, match=f"Grading {name} executes code, so it needs a sandbox"):
            HostedEnvironment("reasoning_gym", name, grader=grader)


def test_a_tasks_id_covers_its_hidden_state_its_opening_and_all_of_a_long_text():
    long, user = "x" * MAX_GRADING_CHARACTERS, {"role": "user", "content": "Go."}
    tasks = [Task("Go.", ""), Task("Go.", "", state="crane"), Task("Go.", "", state="slate")]
    tasks += [Task("Go.", "", messages=[{"role": "system", "content": "Be brief."}, user])]
    tasks += [Task(long + "a", ""), Task(long + "b", "")]
    assert len({task.id for task in tasks}) == len({task.text[:MAX_GRADING_CHARACTERS] for task in tasks}) == 6
    assert Task("Go.", "other", {"seed": 1}, [user]).id == tasks[0].id


def test_a_host_that_a_worker_starts_outside_any_job_sees_no_data_folder_under_usr(monkeypatch):
    monkeypatch.setenv("HELDOUT_DATA_DIR", "/usr/share")
    listing = sandbox.confined(["/bin/sh", "-c", "ls -A /usr/share; ls -d /usr/bin"])
    assert subprocess.check_output(listing, env=sandbox.environment(), text=True) == "/usr/bin\n"
