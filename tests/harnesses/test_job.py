"""The whole job, with a tiny model."""

import psutil
import pytest

from environments.harbor.check import check_folders
from environments.harbor.task import CheckJob
from recipes.definition import Recipe, find_recipe
from tests.harbor.builders import task, write
from tests.training.conftest import empty_hub, one_thread, tiny_hub  # noqa: F401
from tests.training.jobs import request_for, run
from tests.training.test_resume import stopped_in
from training.checkpoints import saved_baseline
from training.samplers.tree import TreeSampler
from training.workspace import SamplerFailure

pytestmark = pytest.mark.usefixtures("tiny_hub")
# It rewrites its history, so each rollout has two rows.
REWRITES = """
const first = await ask([task], bash);
await ask(first.tool_calls ? [task, first, act(first)] : [{ role: "user", content: "1+1" }], bash);
"""


def recipe_in(training, evaluation, **changes):
    recipe = find_recipe("harnesses-135m").model_dump()
    recipe["prompt"]["max_new_tokens"] = 6
    recipe["trainer"] |= {"lora_rank": 4, "samples_per_prompt": 3}
    plan = {"training": training, "evaluation": evaluation, "limits": {"turns": 4}}
    return Recipe.model_validate(recipe | {"harnesses": plan, "warm_start": {"examples": 2}} | changes)


def uploaded_set(inputs):
    """Four tasks with one instruction, as the check stores them. Returns a recipe's `environment`."""
    for name in "abcd":
        write(inputs / "source", task({"environment/in.txt": name}, name))
    (inputs / "tasks").mkdir()
    assert len(check_folders(inputs / "source", CheckJob(), inputs / "tasks").used) == 4
    return {"adapter": "harbor", "name": "chores", "label": "Chores", "settings": {"sha256": "0" * 64}}


def test_a_job_trains_on_the_captured_tokens_of_two_harnesses_and_scores_a_third(own_harness, tmp_path):
    one, two, unseen = (own_harness(REWRITES, name) for name in ("one", "two", "unseen"))
    recipe = recipe_in([one, two], [one, unseen], environment=uploaded_set(inputs := tmp_path / "inputs"))
    job = run(tmp_path / "run", request_for(recipe, tasks=1, steps=1), inputs=inputs)
    assert job.status == 0
    job.assert_manifest_matches_events()
    assert [event.harness for event in job.attempts("training")] == [one] * 3 + [two] * 3
    assert len({(event.group, event.task_id, event.harness) for event in job.attempts("training")}) == 2
    for phase in ("baseline", "evaluation"):
        scored = [(event.harness, event.outcome, event.usage.turns) for event in job.attempts(phase)]
        assert scored == [(one, "failed", 2), (unseen, "failed", 2)]
    [step] = job.events("metric", "training")
    assert step.values["logprob_gap"] < 1e-4 < step.values["grad_norm"]
    manifest = job.manifest
    assert manifest.provenance["sandbox"]["limits"]["turns"] == 4
    assert manifest.provenance["harnesses"][unseen]["version"] == "0.73.1"
    assert manifest.warm_start.examples == 2
    assert set(manifest.held_out).isdisjoint(task_id for stage in manifest.stages for task_id in stage.task_ids)
    assert f'"{unseen}"' not in (job.outputs / "warm_start/dataset.jsonl").read_text()


def test_a_dead_sampler_ends_the_job_and_gives_no_attempt_a_result(own_harness, tmp_path, monkeypatch):
    def dead(*_):
        raise SamplerFailure("The server has gone.")

    monkeypatch.setattr(TreeSampler, "_step", dead)
    name = own_harness()
    job = run(tmp_path / "run", request_for(recipe_in([name], [name], warm_start=None), tasks=2, steps=1))
    assert (job.status, job.attempts("baseline"), job.attempts("training")) == (1, [], [])
    assert "The server has gone." in (job.folder / "failure").read_text()
    assert saved_baseline(job.outputs) is None


def test_a_stop_ends_the_sandboxes_that_ran_ahead_and_a_resumed_run_takes_their_steps(own_harness, tmp_path):
    name, processes = own_harness(REWRITES), set(psutil.Process().children(recursive=True))
    recipe = recipe_in([name], [name], environment=uploaded_set(inputs := tmp_path / "inputs"), warm_start=None)
    trainer = recipe.trainer.model_copy(update={"max_staleness": 3, "prompts_per_step": 1})
    request = request_for(recipe.model_copy(update={"trainer": trainer}), tasks=1, steps=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HELDOUT_INPUTS", str(inputs))
        first = stopped_in(2, tmp_path / "first", request=request)
    assert set(psutil.Process().children(recursive=True)) <= processes
    second = run(tmp_path / "second", request, first.outputs, inputs)
    assert (first.status, second.status) == (143, 0)
    attempts = [(event.step, event.outcome) for job in (first, second) for event in job.attempts("training")]
    assert attempts == [(step, "failed") for step in (1, 2, 3, 4) for _ in range(3)]
    second.assert_manifest_matches_events()
