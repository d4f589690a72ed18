"""Whole jobs in bfloat16, as on a GPU, and on 4-bit weights. The adapter itself stays in float32."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.quantizers import quantizer_mxfp4

from tests.training.families import family_policy
from tests.training.jobs import request_for, run
from tests.training.tiny import CPU, tiny_recipe
from training import phases
from training.qualification import MAX_LOGPROB_GAP


@pytest.mark.parametrize(
    ("family", "method", "dtype"),
    [
        *(("gemma3", method, torch.bfloat16) for method in ("lora", "qlora", "full")),
        ("qwen3", "qlora", torch.bfloat16),
        ("qwen3-moe", "lora", torch.bfloat16),
        ("lfm2", "qlora", torch.float32),
    ],
    ids=str,
)
def test_sampler_and_trainer_agree(family, method, dtype, tiny_hub, tmp_path, monkeypatch):
    monkeypatch.setattr(phases, "claim_hardware", lambda: replace(CPU, dtype=dtype))
    family_policy(family, tiny_hub)
    recipe = tiny_recipe(method=method, prompts_per_step=2, learning_rate=0.01)
    done = run(tmp_path / "run", request_for(recipe, steps=2, tasks=1))
    assert done.status == 0, (done.folder / "failure").read_text()
    gaps = [metric.values["logprob_gap"] for metric in done.events("metric", "training")]
    assert max(gaps) < (1e-4 if dtype == torch.float32 else MAX_LOGPROB_GAP)


def test_gpt_oss_as_it_is_published_is_unpacked_and_trained_where_there_is_triton(tiny_hub, tmp_path, monkeypatch):
    monkeypatch.setattr(quantizer_mxfp4, "is_triton_available", lambda *_: True)
    family_policy("gpt-oss", tiny_hub, intermediate_size=32)
    weights = load_file(path := tiny_hub / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(weights, path, {"format": "pt"})
    config = json.loads((path := tiny_hub / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    monkeypatch.setattr(phases, "claim_hardware", lambda: replace(CPU, dtype=torch.bfloat16))
    done = run(tmp_path / "run", request_for(tiny_recipe(prompts_per_step=2), steps=1, tasks=1))
    assert done.status == 0, (done.folder / "failure").read_text()
    assert done.events("metric", "training")[0].values["grad_norm"] > 0
