"""What a job does about its GPU, as far as that can be shown without one."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from benchmarks import gpu_check
from tests.building.test_memory import QWEN3_4B
from tests.training.jobs import request_for, run
from tests.training.tiny import CPU, tiny_recipe
from training import hardware, trainer
from training.policy import Policy
from training.samplers.vllm import server_arguments


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_card_gets_bfloat16_only_if_it_has_it_and_never_cudnn_attention(native, dtype, monkeypatch):
    answers = {"is_available": True, "get_device_name": "A card", "is_bf16_supported": native}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert (hardware.claim_hardware().dtype, torch.backends.cuda.cudnn_sdp_enabled()) == (dtype, False)


@pytest.mark.parametrize("quantisation", [{"quant_method": "fp8"}, {"format": "float-quantized"}])
def test_fp8_weights_are_refused_before_they_are_loaded(quantisation, tiny_hub, tmp_path):
    config = tiny_hub / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantisation}))
    assert run(tmp_path / "run", request_for()).status == 1
    assert "has FP8 weights" in (tmp_path / "run/failure").read_text()


@pytest.mark.usefixtures("tiny_hub")
def test_a_recipe_whose_longest_sequence_does_not_fit_fails_its_qualification(tmp_path, monkeypatch):
    forward = trainer.RolloutTrainer._forward

    def small_card(self, batch):
        if self.args.output_dir.endswith("longest") and batch.size > 6:
            raise torch.OutOfMemoryError
        return forward(self, batch)

    monkeypatch.setattr(trainer.RolloutTrainer, "_forward", small_card)
    assert run(tmp_path / "run", request_for(qualification=True, steps=1, tasks=1)).status == 1
    assert "ran out of memory on the longest sequence, of 2" in (tmp_path / "run/failure").read_text()


def test_vllm_leaves_the_trainer_its_planned_memory_and_takes_the_gpus_that_divide_the_heads(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (72 * 2**30, 80 * 2**30))
    with torch.device("meta"):
        model = Qwen3ForCausalLM(Qwen3Config(**QWEN3_4B | {"num_hidden_layers": 18}, tie_word_embeddings=True))
    card = replace(CPU, device="cuda", dtype=torch.bfloat16)

    def arguments(method, *gpus):
        policy = Policy(None, model, None, replace(card, sampling_gpus=gpus))
        return server_arguments(policy, tiny_recipe(4096, method=method))

    lora, full = (float(arguments(method)[-1].partition("=")[2]) for method in ("lora", "full"))
    assert 0.1 < full < 0.35 < lora < 0.5
    assert "--tensor-parallel-size=2" in arguments("lora", *"234567")


def test_the_gpu_check_passes_in_its_small_form_and_finds_a_wrong_gradient(capsys, monkeypatch):
    monkeypatch.setattr(gpu_check, "claim_hardware", lambda: CPU)
    assert gpu_check.main(["--small"]) == 0
    assert "× TRL's update" in capsys.readouterr().out
    loss = trainer.RolloutTrainer._loss
    monkeypatch.setattr(trainer.RolloutTrainer, "_loss", lambda *arguments: 1.01 * loss(*arguments))
    monkeypatch.setattr(gpu_check.Check, "speed", lambda *_: [])
    assert gpu_check.main(["--small"]) == 1
    assert "FAILED: Gradients" in capsys.readouterr().out
