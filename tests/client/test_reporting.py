"""What a script's calls to the client print."""

import json

import pytest

import heldout
from runs.protocol.parsing import parse_event


@pytest.fixture
def reported(tmp_path, monkeypatch):
    """The events so far, as the console reads them."""
    path = tmp_path / "events"
    monkeypatch.setenv("HELDOUT_EVENTS", str(path))
    return lambda: [parse_event(line) for line in path.read_bytes().splitlines()]


def test_attempts_number_themselves_for_each_task_and_step(reported, tmp_path):
    for step, passed in [(1, True), (1, False), (2, None)]:
        with heldout.attempt("training", tmp_path.name, step=step, input="2+2") as attempt:
            attempt.result(passed=passed, reward=0.5, output="4\n\ud800")
    starts, completions = reported()[::2], reported()[1::2]
    assert [(each.step, each.attempt, each.outcome) for each in completions] == [
        (1, 1, "passed"),
        (1, 2, "failed"),
        (2, 1, "scored"),
    ]
    assert [each.identity() for each in starts] == [each.identity() for each in completions]
    assert completions[0].trace() == {"input": "2+2", "output": "4\n\ufffd"}


def test_an_exception_or_no_result_is_an_error_and_never_a_zero(reported):
    with pytest.raises(TimeoutError), heldout.attempt("baseline", "a") as attempt:
        attempt.result(passed=True, reward=1)
        raise TimeoutError("sandbox")
    with heldout.attempt("baseline", "b"):
        pass
    with pytest.raises(ValueError, match="Give a score as reward"), heldout.attempt("baseline", "c") as attempt:
        attempt.result(passed=0.7)
    assert [(each.outcome, each.reward) for each in reported()[1::2]] == [("error", None)] * 3
    assert reported()[1].message == "TimeoutError: sandbox"


def test_numpy_values_are_numbers(reported):
    import numpy as np

    with heldout.attempt("baseline", np.int64(3), step=np.int32(1)) as attempt:
        attempt.result(passed=np.True_, reward=np.array([0.5], dtype=np.float32))
    heldout.metrics({"loss": np.float32("inf"), "unknown": None, "done": True}, step=np.int64(2))
    _, completion, metric = reported()
    assert (completion.task_id, completion.outcome, completion.reward) == ("3", "passed", 0.5)
    assert metric.values == {"loss": float("inf"), "done": 1}


def test_forked_processes_and_threads_never_collide(offline, reported, tmp_path):
    script = """
import os, random, threading, heldout
random.seed(0)
def work():
    for _ in range(20):
        with heldout.attempt("training", "same") as attempt:
            attempt.result(reward=1, output="x" * 20_000)
work()
child = os.fork()
threads = [threading.Thread(target=work) for _ in range(2)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
child and os.waitpid(child, 0)
"""
    offline.python(script, env={"HELDOUT_EVENTS": str(tmp_path / "events")})
    assert len({(each.kind, each.identity()) for each in reported()}) == len(reported()) == 200


def test_with_no_events_file_within_reach_events_are_printed(offline):
    done = offline.python("import heldout; heldout.metrics({'kl': 1}, 3)", env={"HELDOUT_EVENTS": "/no/such/file"})
    assert json.loads(done.stdout.removeprefix("heldout.event "))["values"] == {"kl": 1}


def test_a_task_id_depends_on_content_alone():
    assert heldout.task_id({"a": 1, "b": [2]}) == heldout.task_id({"b": (2,), "a": 1}) != heldout.task_id({"a": 2})
