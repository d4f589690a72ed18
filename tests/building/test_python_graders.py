"""What a Python grader is given in a real job."""

import io
from statistics import fmean

import pytest

from environments.actions import store_grader_file
from runs.models import Worker
from tests.building.own import SMALL, save_tiny_model, saved
from tests.building.test_jobs import one_thread, work  # noqa: F401
from tests.training.jobs import Finished

# Each digit of `given` tells one thing that the function was given.
SOURCE = b"""
from lengths import mean_length

def right(completions, completion_ids, expected, **kwargs):
    return [c[0]["content"] == e and len(ids) > 1 for c, ids, e in zip(completions, completion_ids, expected)]

def given(completions, completion_ids, trainer_state, **kwargs):
    state = 1000 * trainer_state.max_steps + 100 * trainer_state.global_step + 10 * len(completions)
    return [state + len(ids) + mean_length(completion_ids) / 10 for ids in completion_ids]
"""
HELPER = b"def mean_length(rows): return sum(map(len, rows)) / len(rows)"


def test_training_gives_the_group_its_tokens_and_its_step_and_the_replay_agrees(client, member, tmp_path):
    Worker.objects.update(labels=Worker.objects.get().labels | {"sandbox": "bubblewrap"})
    file = store_grader_file(member, "lengths.py", io.BytesIO(HELPER), {"main.py": io.BytesIO(SOURCE)})
    right = {"kind": "python", "sha256": file.sha256, "function": "right", "weight": 0}
    # As a penalty, since most of this model's replies are cut off.
    given = right | {"function": "given", "role": "shaping", "weight": -1}
    saved(client, model={"folder": "tiny"}, grader={"parts": [right, given]}, **SMALL)
    model = save_tiny_model(tmp_path / "tiny")
    client.post("/api/v1/recipes/sums/qualify/")
    [qualification] = work(tmp_path, model)
    assert Finished(tmp_path / str(qualification.id), 0).checks()["Right answers pass"] == "passed"
    assert client.post("/api/v1/runs/", {"recipe": "sums", "spending_limit": "50"}).status_code == 201
    [run] = work(tmp_path, model)

    job = Finished(tmp_path / str(run.id), 0)
    trained = job.attempts("training")
    for attempt in trained:
        mean = fmean(each.usage.completion_tokens for each in trained if each.group == attempt.group)
        state = 2000 + 100 * (attempt.step - 1) + 40
        assert -attempt.reward == pytest.approx(state + attempt.usage.completion_tokens + mean / 10)
    for attempt in job.attempts("baseline") + job.attempts("evaluation"):
        assert -attempt.reward == pytest.approx(1010 + 1.1 * attempt.usage.completion_tokens)
    replay = job.manifest.phases["training"].replay
    assert (len(trained), replay.replayed, replay.differing) == (16, 16, [])
    assert run.evidence.comparison["trust"] == "verified"
