"""The review's word on memory. tests/acceptance/training/test_memory.py compares it with what jobs really use."""

import json

import pytest
from playwright.sync_api import expect

from recipes.memory import GIB, Shape
from tests.building.own import saved
from tests.building.test_gpus import preview
from tests.support.browser import screenshot
from tests.support.runs import make_worker

QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_attention_heads": 32, "max_position_embeddings": 262144}
QWEN3_4B = QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
QWEN3_30B = QWEN3 | {
    **{"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "num_key_value_heads": 4},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "tie_word_embeddings": False},
}


@pytest.fixture
def review(client, settings, tmp_path):
    """The review of a recipe on a worker that has eight GPUs."""
    settings.INPUT_FOLDERS = {"large": str(tmp_path)}
    gpus = [{"id": f"GPU-{index}", "name": "H100", "memory_mb": 81_559} for index in range(8)]
    labels = {"device": "cuda", "training": "gpu", "sampler": "vllm", "dtype": "bfloat16"}
    make_worker(name="large", folders=["large"], gpus=gpus, labels=labels)

    def of(config, tokens=8192, launch=None, **tables):
        (tmp_path / "config.json").write_text(json.dumps(config))
        saved(client, model={"folder": "large"}, **{"prompt": {"max_new_tokens": tokens}} | tables)
        return preview(client, **launch or {})["memory"]

    return of


def test_a_shape_has_the_weights_that_its_publisher_counts():
    assert Shape.of(QWEN3_4B).parameters == pytest.approx(4.02e9, rel=0.01)
    assert Shape.of({"text_config": QWEN3_30B}).parameters == pytest.approx(30.5e9, rel=0.01)


def test_a_4b_model_with_long_replies_fits_one_gpu_and_a_sweep_is_judged_by_its_largest_arm(review, client):
    memory = review(QWEN3_4B)
    assert (memory["fits"], memory["longest_sequence"], memory["available_bytes"]) == (True, 8704, 81_559 * 2**20)
    assert 16 * GIB < memory["needed_bytes"] < 60 * GIB
    swept = preview(client, settings={"overrides": {"method": ["lora", "full"]}})["memory"]
    assert swept["fits"] is False and swept["summary"].startswith("Full fine-tuning")


def test_what_does_not_fit_comes_with_changes_that_do(review):
    memory = review(QWEN3_4B, trainer={"method": "full"})
    assert (memory["fits"], memory["remedies"]) == (False, ["set trainer.method to lora", "set runtime.gpus to 3"])
    assert review(QWEN3_4B, trainer={"method": "full"}, runtime={"gpus": 3})["fits"]
    assert "set prompt.max_episode_tokens to 32768" in review(QWEN3_4B, tokens=250_000)["remedies"]
    assert review(QWEN3_4B, prompt={"max_new_tokens": 250_000, "max_episode_tokens": 32768})["fits"]


@pytest.mark.parametrize("dark", [False, True])
def test_the_page_warns_until_the_launch_fits(dark, browse, review, member):
    review(QWEN3_4B, tokens=250_000)
    page = browse(member, "/recipes/sums/", dark=dark)
    expect(page.locator("#launch-preview")).to_contain_text("likely to run out of memory")
    screenshot(page, f"memory-{'dark' if dark else 'light'}")
    page.get_by_label("Tokens in a reply").fill("4096")
    expect(page.locator("#launch-preview")).to_contain_text("LoRA with sequences of up to 4,608 tokens needs about")


@pytest.mark.parametrize("config", [{}, [], {"hidden_size": "wide"}, QWEN3_4B | {"num_hidden_layers": -1}])
def test_a_model_of_unknown_shape_is_not_said_to_fit(review, config):
    memory = review(config)
    assert (memory["fits"], memory["needed_bytes"]) == (None, None)


def test_a_launch_with_a_local_judge_is_not_said_to_fit(review):
    judge = {"kind": "judge", "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "rubric": "A sum"}
    memory = review(QWEN3_4B, grader={"parts": [judge]})
    assert memory["fits"] is None and "a judge from the hub" in memory["summary"]


def test_some_gpu_must_be_left_for_training(client):
    body = {"id": "sums", "environment": {"catalog": "reasoning-gym.chain_sum"}}
    response = client.post("/api/v1/recipes/", body | {"runtime": {"gpus": 2, "sampling_gpus": 2}})
    assert (response.status_code, response.json()["field"]) == (400, "runtime.sampling_gpus")
