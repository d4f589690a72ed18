"""Whole jobs whose rollouts run ahead of the trainer, in an environment with turns."""

import signal
import threading

import psutil
import pytest

from runs.protocol.manifest import ValidationPlan
from tests.training.guessing import guessing_recipe
from tests.training.jobs import request_for, run
from training import reporter
from training.loop import Steps

pytestmark = pytest.mark.usefixtures("tiny_hub", "guessing")


def request(staleness, **environment):
    recipe = guessing_recipe(**environment)
    trainer = recipe.trainer.model_copy(update={"max_staleness": staleness, "prompts_per_step": 2})
    return request_for(recipe.model_copy(update={"trainer": trainer}), tasks=2, steps=5)


def run_with(after_collecting, folder, job, resume=None):
    collect = Steps.collect

    def watched(self, model, step, *rest):
        rollouts = collect(self, model, step, *rest)
        after_collecting(self._session, step, rollouts)
        return rollouts

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Steps, "collect", watched)
        return run(folder, job, resume)


def stop_in_second_step(session, step, rollouts):
    if step == 2:
        signal.raise_signal(signal.SIGTERM)


def series(done, name):
    return [event.values[name] for event in done.events("metric", "training")]


@pytest.mark.parametrize("capacity", [None, 3])
def test_rollouts_lag_by_no_more_than_is_allowed_and_are_replayed_meanwhile(capacity, tmp_path, monkeypatch):
    monkeypatch.setattr(reporter, "REPLAY_BATCH", 24)
    versions = []

    def let_rollouts_win(session, step, rollouts):
        versions.append({rollout.policy_version for rollout in rollouts})
        # In the third step, the replay has just met episodes that were open.
        session.workers.finish()

    done = run_with(let_rollouts_win, tmp_path / "run", request(2, capacity=capacity))
    assert (done.status, versions) == (0, [{0}, {0}, {0}, {1}, {2}])
    assert series(done, "staleness") == [0, 1, 2, 2, 2]
    assert all(0 <= share <= 1 for name in ("trainer", "sampler") for share in series(done, f"{name}_idle_share"))
    phase = done.manifest.phases["training"]
    assert (phase.replay.replayed, phase.replay.differing, phase.replay.results_digest) == (
        40,
        [],
        phase.results_digest,
    )
    done.assert_manifest_matches_events()


def test_a_stop_drops_the_rollouts_that_ran_ahead_and_a_resumed_run_takes_their_steps(tmp_path):
    processes, threads = set(psutil.Process().children(recursive=True)), set(threading.enumerate())
    first = run_with(stop_in_second_step, tmp_path / "first", request(3, concurrency=4))
    assert set(psutil.Process().children(recursive=True)) == processes
    assert "rollouts" not in {thread.name for thread in set(threading.enumerate()) - threads}
    second = run(tmp_path / "second", request(3, concurrency=4), first.outputs)
    assert (first.status, second.status) == (143, 0)
    for done, stage, steps in zip((first, second), second.manifest.stages, ({1, 2}, {3, 4, 5}), strict=True):
        attempts = done.attempts("training")
        assert {event.step for event in attempts} == steps
        assert len(attempts) == len(done.events("task_started", "training")) == 8 * len(steps)
        assert set(stage.task_ids) == {event.task_id for event in attempts}
    tokens = series(first, "num_tokens") + series(second, "num_tokens")
    assert tokens == sorted(set(tokens))
    second.assert_manifest_matches_events()


@pytest.mark.slow
def test_a_synchronous_run_repeats_across_a_resume_however_its_turns_are_batched(tmp_path):
    unbroken = run(tmp_path / "unbroken", request(0, capacity=1))
    first = run_with(stop_in_second_step, tmp_path / "first", request(0, concurrency=4))
    second = run(tmp_path / "second", request(0, concurrency=4), first.outputs)
    assert set(series(unbroken, "staleness")) == {0}
    assert second.manifest.adapter == unbroken.manifest.adapter


def test_validation_goes_on_beside_rollouts_that_run_ahead_and_through_a_stop(tmp_path):
    job = request(2, concurrency=4)
    plan = ValidationPlan(every=2, tasks=3, keep="last")
    job = job.model_copy(update={"settings": job.settings.model_copy(update={"validation": plan})})
    first = run_with(stop_in_second_step, tmp_path / "first", job)
    second = run(tmp_path / "second", job, first.outputs)
    assert (first.status, second.status) == (143, 0)
    assert {event.step for event in second.attempts("validation")} >= {2, 4, 5}
    assert "error" not in {event.outcome for phase in ("training", "validation") for event in second.attempts(phase)}
    assert second.manifest.adapter.sha256 == second.manifest.selection.weights[5]
    second.assert_manifest_matches_events()
