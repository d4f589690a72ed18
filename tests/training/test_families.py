"""The model families that people train, and the three methods, in the trainer and through whole jobs."""

import json
from dataclasses import replace

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file

from tests.training.families import FAMILIES, family_policy
from tests.training.jobs import request_for, run
from tests.training.test_resume import stopped_in
from tests.training.test_update import MIXED, assert_same_training, ours, stock, trained
from tests.training.tiny import CPU, tiny_policy, tiny_recipe
from training import packing
from training.adapters import lora_config
from training.policy import load_policy


@pytest.mark.parametrize(("name", "method"), [*((name, "lora") for name in FAMILIES), ("qwen3-moe", "full")])
def test_loss_and_gradients_equal_stock_trls_in_one_pass(name, method, tmp_path, monkeypatch):
    """Ours takes a pass for each row, and the longer ones compute their activations again."""
    monkeypatch.setattr(packing, "MICRO_BATCH_TOKENS", 5)
    # An error has no tokens here, and TRL would route its prompt.
    recipe, steps = tiny_recipe(method=method, prompts_per_step=3), [MIXED[:3]]
    actual, expected = (trained(make(family_policy(name), recipe, steps, tmp_path)) for make in (ours, stock))
    assert_same_training(actual, expected)
    assert actual.logs[0].get("aux_loss", 0) == pytest.approx(expected.logs[0].get("aux_loss", 0), rel=1e-4)


def test_qloras_gradients_equal_stock_trls(tmp_path):
    family_policy("qwen3", tmp_path / "base")
    policies = [load_policy(tmp_path / "base", CPU, "qlora") for _ in range(2)]
    assert policies[0].model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    recipe = tiny_recipe(method="qlora")
    assert_same_training(
        *(trained(make(p, recipe, [MIXED], tmp_path)) for make, p in zip((ours, stock), policies, strict=True))
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_job_samples_with_the_weights_that_it_trains(name, tiny_hub, tmp_path):
    family_policy(name, tiny_hub)
    recipe = tiny_recipe(prompts_per_step=1, learning_rate=0.01)
    recipe = recipe.model_copy(update={"prompt": recipe.prompt.model_copy(update={"system": ""})})
    done = run(tmp_path / "run", request_for(recipe, steps=3, tasks=1))
    assert done.status == 0, (done.folder / "failure").read_text()
    gaps = [metric.values.get("logprob_gap") for metric in done.events("metric", "training")]
    assert gaps[-1] is not None and max(filter(None, gaps), default=0) < 1e-4


def test_a_mixture_of_experts_gets_plain_lora_of_the_recipes_rank(tmp_path):
    model = family_policy("qwen3-moe").model
    get_peft_model(model, lora_config(tiny_recipe(), model)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert not (config["rank_pattern"] or config["target_parameters"])
    weights = load_file(tmp_path / "adapter_model.safetensors")
    assert {name.split(".")[-3] for name in weights} == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert {min(weight.shape) for weight in weights.values()} == {4}


@pytest.mark.parametrize(("name", "method"), [("qwen3", "qlora"), ("gemma3", "full"), ("qwen3-moe", "full")])
def test_a_stopped_run_resumes_to_the_very_weights_of_an_unbroken_one(name, method, tiny_hub, tmp_path):
    family_policy(name, tiny_hub)
    recipe = tiny_recipe(method=method, prompts_per_step=1, learning_rate=0.01, kl_coefficient=0.1)
    request = request_for(recipe, steps=3, tasks=1)
    stopped = stopped_in(2, tmp_path / "stopped", request=request)
    resumed, unbroken = run(tmp_path / "resumed", request, stopped.outputs), run(tmp_path / "unbroken", request)
    assert resumed.manifest.provenance["resumed_after_step"] == 2
    assert resumed.manifest.adapter == unbroken.manifest.adapter
    assert resumed.manifest.adapter.path == recipe.trainer.weights_path
    assert all(metric.values["logprob_gap"] < 1e-4 for metric in unbroken.events("metric", "training"))


def test_full_fine_tuning_in_bfloat16_keeps_updates_that_are_too_small_for_it(tmp_path):
    policy = tiny_policy()
    policy = replace(policy, model=policy.model.bfloat16(), hardware=replace(CPU, dtype=torch.bfloat16))
    before = policy.model.lm_head.weight.detach().clone()
    trainer = ours(policy, tiny_recipe(method="full", learning_rate=1e-6), [MIXED], tmp_path)
    trained(trainer)
    assert (policy.model.lm_head.weight != before).float().mean() > 0.9
    trainer.release()
    assert {parameter.dtype for parameter in policy.model.parameters()} == {torch.bfloat16}


def test_a_qualification_sees_that_full_fine_tuning_changed_the_model(tiny_hub, tmp_path):
    done = run(tmp_path / "run", request_for(tiny_recipe(method="full"), qualification=True, steps=2))
    assert done.checks()["An update changes the model"] == done.checks()["Sampler and trainer agree"] == "passed"
