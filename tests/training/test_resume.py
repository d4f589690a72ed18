import signal
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from environments.host.client import HostedEnvironment
from tests.training.guessing import guessing_recipe
from tests.training.jobs import request_for, run
from tests.training.tiny import CPU
from training import phases
from training.loop import Steps

pytestmark = pytest.mark.usefixtures("tiny_hub")


class WorkerLost(BaseException):
    pass


def lose_worker(*_):
    raise WorkerLost


def run_until(step, interruption, folder, resume=None, request=None):
    original = Steps.collect

    def collect(self, model, current):
        if current == step:
            interruption()
        return original(self, model, current)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Steps, "collect", collect)
        return run(folder, request or request_for(), resume)


def stopped_in(step, folder, resume=None, request=None):
    return run_until(step, lambda: signal.raise_signal(signal.SIGTERM), folder, resume, request)


def lost_in(step, folder):
    with pytest.raises(WorkerLost):
        run_until(step, lose_worker, folder)
    return folder / "outputs"


def replies(done, phase, after_step=0):
    attempts = [event for event in done.attempts(phase) if event.step is None or event.step > after_step]
    return [(event.step, event.task_id, event.attempt, event.output, event.reward) for event in attempts]


def stages(done):
    return [(stage.kind, stage.run_id, stage.first_step, stage.last_step) for stage in done.manifest.stages]


@pytest.fixture
def unbroken(tiny_hub, tmp_path):
    return run(tmp_path / "unbroken", request_for())


def test_a_run_stopped_twice_ends_with_the_very_adapter_of_an_unbroken_one(unbroken, tmp_path):
    first = stopped_in(3, tmp_path / "first")
    second = stopped_in(4, tmp_path / "second", first.outputs)
    third = run(tmp_path / "third", request_for(), second.outputs)
    assert (first.status, second.status, third.status) == (143, 143, 0)
    assert third.manifest.adapter == unbroken.manifest.adapter
    assert [reply for each in (first, second, third) for reply in replies(each, "training")] == replies(
        unbroken, "training"
    )
    assert stages(third) == [("grpo", "first", 1, 3), ("resumed", "second", 4, 4), ("resumed", "third", 5, 7)]
    assert [task for stage in third.manifest.stages for task in stage.task_ids] == unbroken.manifest.stages[0].task_ids
    assert third.manifest.provenance["baseline_from"] == "first"
    assert replies(third, "baseline") == replies(first, "baseline")
    third.assert_manifest_matches_events()


@pytest.mark.parametrize(
    ("damaged", "resumes_after"),
    [([], 6), (["step-6/optimizer.pt"], 4), (["step-6.json"], 4), (["step-6.json", "step-4/rng_state.pth"], 0)],
)
@pytest.mark.slow(but_first=2)
def test_a_lost_run_resumes_from_its_newest_whole_checkpoint(damaged, resumes_after, unbroken, tmp_path):
    outputs = lost_in(7, tmp_path / "lost")
    assert sorted(path.name for path in outputs.glob("checkpoints/*/")) == ["step-4", "step-6"]
    for name in damaged:
        path = outputs / "checkpoints" / name
        path.write_bytes(path.read_bytes()[:100])
    resumed = run(tmp_path / "resumed", request_for(), outputs)
    assert replies(resumed, "training") == replies(unbroken, "training", resumes_after)
    assert resumed.manifest.adapter == unbroken.manifest.adapter


def test_a_run_lost_in_evaluation_is_not_trained_again(unbroken, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(WorkerLost):
        patch.setattr(phases, "run_evaluation", lose_worker)
        run(tmp_path / "lost", request_for())
    resumed = run(tmp_path / "resumed", request_for(), tmp_path / "lost/outputs")
    assert (resumed.attempts("training"), stages(resumed)) == ([], [("grpo", "lost", 1, 7)])
    assert resumed.manifest.adapter == unbroken.manifest.adapter
    assert replies(resumed, "evaluation") == replies(unbroken, "evaluation")
    resumed.assert_manifest_matches_events()


@pytest.mark.usefixtures("guessing")
def test_a_step_whose_episodes_the_stop_broke_off_is_dropped_and_not_counted_as_errors(tmp_path, monkeypatch):
    others, step, collect = set(psutil.Process().children(recursive=True)), HostedEnvironment.step, Steps.collect

    def stopped_step(self, episodes, replies):
        signal.raise_signal(signal.SIGTERM)
        host = set(psutil.Process().children(recursive=True)) - others
        for process in host:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return step(self, episodes, replies)

    def collect_until_stopped(self, model, current):
        if current == 2:
            monkeypatch.setattr(HostedEnvironment, "step", stopped_step)
        return collect(self, model, current)

    monkeypatch.setattr(Steps, "collect", collect_until_stopped)
    done = run(tmp_path / "run", request_for(guessing_recipe(deterministic=False)))
    assert (done.status, stages(done)) == (143, [("grpo", "run", 1, 1)])
    assert {event.step for event in done.attempts("training")} == {1}


def test_the_baseline_is_taken_again_on_other_hardware(tmp_path, monkeypatch):
    first = stopped_in(1, tmp_path / "first")
    monkeypatch.setattr(phases, "claim_hardware", lambda: replace(CPU, name="another CPU"))
    manifest = run(tmp_path / "resumed", request_for(), first.outputs).manifest
    assert "baseline_from" not in manifest.provenance
    assert manifest.provenance["resumed_after_step"] == 1
    assert manifest.phases["baseline"].conditions == manifest.phases["evaluation"].conditions
