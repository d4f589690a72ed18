"""Where a job's model comes from, and which tasks it may see."""

import json
import os
import shutil
from functools import partial
from types import SimpleNamespace

import pytest

from environments.episodes import Split, Task
from environments.splits import scored_tasks
from recipes.definition import Model, StartingAdapter
from runs.protocol.manifest import JobManifest, Stage
from tests.training import guessing
from tests.training.jobs import request_for, run
from tests.training.tiny import CPU
from training import download
from training.policy import load_policy
from training.task_plan import plan_tasks
from training.workspace import JobFailure

pytestmark = pytest.mark.usefixtures("tiny_hub", "guessing")
# A replay would start a process in every phase.
guessing_recipe = partial(guessing.guessing_recipe, deterministic=False)


def with_model(model, **options):
    return request_for(guessing_recipe().model_copy(update={"model": model}), **options)


def failure(done):
    assert done.status == 1
    return (done.folder / "failure").read_text()


def replies(done, phase):
    return [(event.task_id, event.messages) for event in done.attempts(phase)]


def test_a_model_in_a_folder_is_held_to_the_files_that_it_qualified_with(tiny_hub, tmp_path):
    folder, model = shutil.copytree(tiny_hub, tmp_path / "inputs/model"), Model(id="ours", folder="ours")
    done = run(tmp_path / "run", with_model(model, mode="evaluate", qualification=True), inputs=folder.parent)
    assert done.checks()["The model loads from its files"] == "passed"
    assert done.report.model_digest == done.manifest.provenance["model"]["digest"]
    (folder / "chat_template.jinja").write_text("Another.")
    request = with_model(model).model_copy(update={"model_digest": done.report.model_digest})
    assert "changed since the recipe qualified" in failure(run(tmp_path / "later", request, inputs=folder.parent))


def test_a_models_own_code_is_never_run(tiny_hub, tmp_path):
    config = {"model_type": "novel", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (tiny_hub / "config.json").write_text(json.dumps(config))
    (tiny_hub / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "code of its own, which Heldout never runs" in failure(run(tmp_path / "run", request_for(guessing_recipe())))
    assert not (tmp_path / "ran").exists()


def test_a_kernel_that_the_configuration_names_is_not_fetched(tiny_hub):
    config = json.loads((tiny_hub / "config.json").read_text())
    named = dict.fromkeys(("attn_implementation", "_attn_implementation", "experts_implementation"), "someone/kernel")
    (tiny_hub / "config.json").write_text(json.dumps(config | named))
    loaded = load_policy(tiny_hub, CPU).model.config
    assert (loaded._attn_implementation, loaded._experts_implementation) == ("sdpa", "eager")


def test_the_teams_token_goes_to_the_hub_and_to_no_process_that_the_job_starts(tiny_hub, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setattr(
        download, "snapshot_download", lambda *_, token, **__: seen.append((token, os.getenv("HF_TOKEN"))) or tiny_hub
    )
    assert run(tmp_path / "run", request_for(guessing_recipe(), mode="evaluate")).status == 0
    assert seen == [("hf_secret", None)]


def test_an_earlier_adapter_is_the_baseline_and_its_stages_come_first(tmp_path):
    first = run(tmp_path / "first", request_for(guessing_recipe(), steps=2, overrides={"learning_rate": 0.05}))
    inputs = shutil.copytree(first.outputs, tmp_path / "inputs/adapter").parent
    adapter = StartingAdapter(run="first", sha256=first.manifest.adapter.sha256)
    model = guessing_recipe().model.model_copy(update={"adapter": adapter})
    second = run(tmp_path / "second", with_model(model, steps=1, overrides={"lora_rank": 8}), inputs=inputs)
    assert replies(second, "baseline") == replies(first, "evaluation") != replies(first, "baseline")
    assert second.manifest.phases["baseline"].adapter_sha256 == adapter.sha256
    assert [stage.run_id for stage in second.manifest.stages] == ["first", "second"]
    assert second.events("metric", "training")[0].values["logprob_gap"] < 1e-4
    assert json.loads((second.outputs / "adapter/adapter_config.json").read_text())["r"] == 8
    assert second.manifest.recipe["trainer"]["lora_rank"] == 4
    (inputs / "adapter" / first.manifest.adapter.path).write_bytes(b"other")
    assert "is not the one that the recipe names" in failure(run(tmp_path / "third", with_model(model), inputs=inputs))


def test_what_an_earlier_adapter_was_trained_on_is_never_scored(tmp_path, monkeypatch):
    tasks = [Task(f"Sum {number}?", "") for number in range(200)]
    environment = SimpleNamespace(tasks=lambda seed: iter(tasks))
    learnt = [scored_tasks(environment, split, 1)[0].id for split in (Split.QUALIFICATION, Split.HELD_OUT)]
    stage = Stage(kind="grpo", run_id="first", first_step=1, last_step=1, task_ids=learnt)
    manifest = JobManifest(recipe={}, recipe_digest="", mode="evaluate", settings={}, held_out=[], stages=[stage])
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/manifest.json").write_text(manifest.model_dump_json())
    monkeypatch.setenv("HELDOUT_INPUTS", str(tmp_path))
    model = guessing_recipe().model.model_copy(update={"adapter": StartingAdapter(run="first", sha256="")})
    qualifying = plan_tasks(with_model(model, qualification=True), {None: environment}).held_out
    assert len({task.id for task in qualifying} - set(learnt)) == 5
    with pytest.raises(JobFailure, match="trained on 1 of the 5 tasks"):
        plan_tasks(with_model(model), {None: environment})


def test_an_adapter_on_the_hub_is_not_taken_for_a_base_model(tiny_hub):
    (tiny_hub / "adapter_config.json").write_text("{}")
    assert download.download_candidate(guessing_recipe().model, None) == tiny_hub
    with pytest.raises(JobFailure, match="holds an adapter"):
        download.download_model(guessing_recipe().model)


@pytest.mark.slow
def test_a_sweep_chooses_on_validation_tasks_and_its_winner_is_not_trained_again(tmp_path):
    def part(role, resume=None, name=None, **options):
        return run(tmp_path / (name or role), request_for(guessing_recipe(), sweep=role, steps=2, **options), resume)

    baseline = part("baseline", mode="evaluate")
    arm = part("arm", baseline.outputs)
    winner = part("winner", arm.outputs)
    assert arm.manifest.provenance["baseline_from"] == "baseline"
    validation, held_out = set(arm.manifest.held_out), set(winner.manifest.held_out)
    assert not validation & held_out
    assert not set(arm.manifest.stages[0].task_ids) & (validation | held_out)
    assert (winner.attempts("training"), winner.manifest.adapter) == ([], arm.manifest.adapter)
    assert winner.manifest.stages == arm.manifest.stages
    assert "missing or damaged" in failure(part("winner", baseline.outputs, "empty-handed"))


def test_an_evaluation_only_set_qualifies_without_training(tmp_path):
    recipe = guessing_recipe()
    recipe = recipe.model_copy(update={"environment": recipe.environment.model_copy(update={"evaluation_only": True})})
    done = run(tmp_path / "run", request_for(recipe, mode="evaluate", qualification=True))
    assert done.checks()["Attempts are graded"] == done.checks()["Right answers pass"] == "passed"
    assert "An update changes the adapter" not in done.checks()
    assert (list(done.manifest.phases), done.report.seconds_per_step) == (["baseline"], 0)
