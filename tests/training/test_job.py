import hashlib
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from recipes.regrade import regrader
from runs.protocol.manifest import ResultRow
from tests.training.guessing import guessing_recipe
from tests.training.jobs import request_for, run
from tests.training.tiny import CPU, END, OTHER_END, tiny_policy, tiny_recipe, tiny_tokenizer
from training import phases
from training.chat import Chat
from training.checkpoints import last_whole_checkpoint
from training.hardware import claim_hardware
from training.workspace import JobFailure

pytestmark = pytest.mark.usefixtures("tiny_hub")
HEALTH = {"reward", "no_contrast_share", "truncation_rate", "completion_length", "entropy", "tokens_per_second"}


def test_a_job_reports_three_phases_and_a_manifest_that_matches_them(tmp_path):
    done = run(tmp_path / "run", request_for(steps=3))
    manifest = done.manifest
    assert done.status == 0
    assert {phase: record.attempts for phase, record in manifest.phases.items()} == {
        "baseline": 5,
        "training": 24,
        "evaluation": 5,
    }
    done.assert_manifest_matches_events()
    for phase in manifest.phases:
        started = {event.identity() for event in done.events("task_started", phase)}
        assert started == {event.identity() for event in done.attempts(phase)}
    assert manifest.phases["baseline"].conditions == manifest.phases["evaluation"].conditions
    assert set(manifest.stages[0].task_ids) == {event.task_id for event in done.attempts("training")}
    assert not set(manifest.stages[0].task_ids) & set(manifest.held_out)
    assert (manifest.provenance["sampler"], manifest.provenance["update"]) == ("tree", "packed")
    for step, metric in enumerate(done.events("metric", "training"), 1):
        assert metric.step == step
        assert metric.values.keys() >= HEALTH | {"loss", "step_seconds"}
        # The sampler has the weights of this very step.
        assert metric.values["logprob_gap"] < 1e-5
    adapter = {"adapter/adapter_config.json", "adapter/adapter_model.safetensors"}
    assert done.files == {"manifest.json", "checkpoints/baseline.json", "checkpoints/step-3.json", *adapter}


def test_plain_peft_loads_the_adapter_and_gives_the_evaluations_replies(tmp_path):
    recipe = tiny_recipe(learning_rate=0.02)
    done = run(tmp_path / "run", request_for(recipe, steps=2))
    weights = hashlib.sha256((done.outputs / "adapter/adapter_model.safetensors").read_bytes()).hexdigest()
    assert weights == done.manifest.adapter.sha256 == done.manifest.phases["evaluation"].adapter_sha256
    model, chat = (
        AutoPeftModelForCausalLM.from_pretrained(done.outputs / "adapter"),
        Chat(tiny_tokenizer(), recipe.prompt),
    )
    config = model.peft_config["default"]
    assert (config.base_model_name_or_path, config.revision) == (recipe.model.id, recipe.model.revision)
    for event in done.attempts("evaluation"):
        prompt = torch.tensor([chat.prompt_ids(event.messages[:-1])])
        output = model.generate(input_ids=prompt, max_new_tokens=6, do_sample=False, eos_token_id=[END, OTHER_END])
        assert chat.text(output[0, prompt.size(1) :].tolist()) == event.output
    assert [each.output for each in done.attempts("evaluation")] != [each.output for each in done.attempts("baseline")]


def test_evaluating_the_base_model_trains_nothing_and_keeps_gradings_without_traces(tmp_path):
    done = run(tmp_path / "run", request_for(mode="evaluate", traces=False))
    assert (done.status, done.files, list(done.manifest.phases)) == (0, {"manifest.json"}, ["baseline"])
    assert done.manifest.adapter is None
    for event in done.attempts("baseline"):
        assert not event.trace()
        assert event.grading.task and event.grading.expected and event.grading.reply_sha256


def test_random_rewards_leave_outcomes_true(tmp_path):
    done = run(tmp_path / "run", request_for(steps=2))
    attempts, regrade = done.attempts("training"), regrader(done.manifest)
    assert {event.reward for event in attempts if event.outcome == "failed"} == {0, 1}
    assert all(regrade(ResultRow.model_validate(event.model_dump())) == event.outcome for event in attempts)
    assert all(event.reward == (event.outcome == "passed") for event in done.attempts("evaluation"))


def test_trls_own_update_runs_where_packing_is_not_valid(tiny_hub, tmp_path):
    tiny_policy("lfm2").model.save_pretrained(tiny_hub)
    done = run(tmp_path / "run", request_for(tiny_recipe(kl_coefficient=0.1), steps=2))
    provenance = done.manifest.provenance
    assert (done.status, provenance["sampler"], provenance["update"]) == (0, "generate", "trl")
    assert "conv" in provenance["update_reason"]
    assert all(metric.values["logprob_gap"] < 1e-4 for metric in done.events("metric", "training"))


@pytest.mark.usefixtures("guessing")
def test_a_job_trains_on_the_very_tokens_of_multi_turn_episodes(tmp_path):
    done = run(tmp_path / "run", request_for(guessing_recipe(), steps=2, random_rewards=False))
    done.assert_manifest_matches_events()
    assert {event.usage.turns for event in done.attempts("training")} >= {1, 3}
    for metric in done.events("metric", "training"):
        assert metric.values["logprob_gap"] < 1e-5
        assert metric.values["grad_norm"] > 0
    # The hidden digit is all that tells these tasks apart.
    assert not {each.grading.task for each in done.attempts("training")} & {
        each.grading.task for each in done.attempts("evaluation")
    }


def test_weights_that_have_diverged_never_replace_a_sound_checkpoint(tmp_path, monkeypatch):
    def diverge(self, args, state, control, model, **_):
        if state.global_step == 2:
            next(each for each in model.parameters() if each.requires_grad).data.fill_(torch.nan)

    monkeypatch.setattr("training.loop.Steps.on_optimizer_step", diverge)
    done = run(tmp_path / "run", request_for(tasks=2))
    assert (done.status, last_whole_checkpoint(done.outputs).step) == (1, 2)


@pytest.mark.usefixtures("guessing")
def test_an_environment_that_stays_broken_ends_training_with_a_checkpoint(tmp_path):
    done = run(tmp_path / "run", request_for(guessing_recipe(fault="raises"), steps=9, tasks=2))
    assert (done.status, max(event.step for event in done.attempts("training"))) == (1, 5)
    assert "last 5 steps was an error" in (done.folder / "failure").read_text()
    assert last_whole_checkpoint(done.outputs).step == 5


@pytest.mark.usefixtures("guessing")
def test_a_broken_environment_gives_errors_and_no_gradient(tmp_path):
    done = run(tmp_path / "run", request_for(guessing_recipe(fault="raises"), steps=1, qualification=True))
    assert done.checks()["Attempts are graded"] == "failed"
    done.assert_manifest_matches_events()
    for event in (*done.attempts("baseline"), *done.attempts("training")):
        assert (event.outcome, event.reward) == ("error", None)
        assert "ZeroDivisionError" in event.message
    [metric] = done.events("metric", "training")
    assert metric.values["grad_norm"] == 0
    assert not metric.values.keys() & HEALTH


def test_a_sound_recipe_qualifies_without_touching_held_out_tasks(tmp_path):
    done = run(tmp_path / "run", request_for(qualification=True, steps=2))
    checks, lucky = done.checks(), any(each.outcome == "passed" for each in done.attempts("training"))
    assert checks.pop("The base model has something to learn") == ("passed" if lucky else "warning")
    assert set(checks.values()) == {"passed"}
    real = run(tmp_path / "real", request_for(mode="evaluate", tasks=50))
    assert not set(done.manifest.held_out) & set(real.manifest.held_out)


@pytest.mark.usefixtures("guessing")
def test_a_lax_grader_blocks_a_recipe_and_a_want_of_contrast_only_warns(tmp_path):
    request = request_for(guessing_recipe(fault="lax"), qualification=True, steps=1, random_rewards=False)
    done = run(tmp_path / "run", request)
    checks = done.checks()
    assert checks["Empty and junk answers fail"] == "failed"
    assert checks["The base model has something to learn"] == "warning"
    assert checks["An update changes the adapter"] == checks["Sampler and trainer agree"] == "passed"
    assert checks["The longest sequence fits"] == "passed"
    # The rewards that tested the update are not reported as the attempts' own.
    assert {event.reward for event in done.attempts("training")} == {1}


@pytest.mark.parametrize("left", ["nothing", "no weights"])
def test_a_model_that_cannot_be_downloaded_fails_with_a_sentence(left, tiny_hub, tmp_path):
    (tiny_hub / "model.safetensors").unlink()
    if left == "nothing":
        tiny_hub.rename(tmp_path / "elsewhere")
    done = run(tmp_path / "run", request_for())
    assert (done.status, done.files) == (1, set())
    sentence = (done.folder / "failure").read_text()
    assert sentence.startswith("The model HuggingFaceTB/SmolLM2-135M-Instruct could not be downloaded at revision 12fd")
    assert "\n" not in sentence


def test_the_download_is_tried_before_any_training_library_is_imported():
    code = "import sys, training.job; assert not {'torch', 'transformers', 'trl'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_running_out_of_gpu_memory_fails_with_a_sentence(tmp_path, monkeypatch):
    def exhaust(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(phases, "run_baseline", exhaust)
    done = run(tmp_path / "run", request_for())
    assert done.status == 1
    assert (done.folder / "failure").read_text().startswith("The GPU ran out of memory for HuggingFaceTB/")


def test_a_job_runs_in_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr(phases, "claim_hardware", lambda: replace(CPU, dtype=torch.bfloat16))
    done = run(tmp_path / "run", request_for(qualification=True, steps=2))
    assert done.manifest.provenance["hardware"]["dtype"] == "bfloat16"
    assert "failed" not in done.checks().values()
    assert done.checks()["Sampler and trainer agree"] == "passed"


@pytest.mark.parametrize(
    ("features", "dtype"), [({"avx512_f": True}, torch.float32), ({"amx_bf16": True}, torch.bfloat16)]
)
def test_a_cpu_gets_bfloat16_only_with_instructions_for_it_and_no_more_threads_than_its_share(
    features, dtype, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    hardware = claim_hardware()
    assert (hardware.dtype, hardware.threads) == (dtype, 1)


def test_a_gpu_that_torch_cannot_use_fails_the_job(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-absent")
    with pytest.raises(JobFailure, match=r"given a GPU.* cannot use the GPU: .* Install a CUDA build"):
        claim_hardware()
