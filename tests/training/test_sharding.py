"""Two CPU processes against one. This process is rank 0. tests/acceptance/training has stops, deaths and nodes."""

import os
import shutil
import subprocess
import sys
from contextlib import chdir
from dataclasses import replace

import pytest
import torch

from recipes.definition import WarmStart
from tests.training import test_update
from tests.training.families import family_policy
from tests.training.multimodal import picture, save_media_model
from tests.training.test_media import PROMPT, seeing_recipe, user
from tests.training.test_update import MIXED, NO_CONTRAST
from tests.training.tiny import CPU, END, tiny_recipe
from training import packing, sharding
from training.launch import RENDEZVOUS, Place
from training.policy import load_policy
from training.qualification import made_up_rollouts
from training.rollouts import Row
from training.sharding import joined, open_trainer
from training.trainer import RolloutTrainer
from training.warm_start import RowTrainer, sft_config

# With so few, a step has an odd number of micro-batches, of which only some use gradient checkpointing.
TOKENS = 6
RANK_1 = f"""
import pathlib, sys
from training import packing, sharding
from training.launch import Place
from tests.training.tiny import CPU
packing.MICRO_BATCH_TOKENS, sharding.claim_hardware = {TOKENS}, lambda: CPU
with sharding.joined(Place(1, 2)) as hardware:
    sharding.follow(pathlib.Path(sys.argv[1]), hardware)
"""
STEPS = [MIXED[:2], [NO_CONTRAST] * 2, MIXED[1::2], MIXED[:2]]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {RENDEZVOUS: f"file://{folder}/group", "GLOO_SOCKET_IFNAME": "lo"}.items():
            patch.setenv(name, value)
        patch.setattr(packing, "MICRO_BATCH_TOKENS", TOKENS)
        patch.setattr(sharding, "claim_hardware", lambda: CPU)
        command = [sys.executable, "-c", RANK_1, folder / "model"]
        with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) as other:
            try:
                with chdir(folder), joined(Place(0, 2)):
                    yield folder / "model"
                assert other.wait(120) == 0
            finally:
                other.kill()


@pytest.fixture
def trainer_of(pair, tmp_path, monkeypatch):
    def opened(policy, recipe, steps, collect, seed, folder, start, corrects):
        return open_trainer(RolloutTrainer, policy, recipe, steps=steps, collect=collect, seed=seed, folder=folder)

    def make(processes, family="qwen3", name="", **settings):
        shutil.rmtree(pair, ignore_errors=True)
        family_policy(family, pair)
        recipe = tiny_recipe(prompts_per_step=2, checkpoint_steps=1, learning_rate=1e-3, **settings)
        policy = load_policy(pair, replace(CPU, processes=processes), recipe.trainer.method)
        return test_update.ours(policy, recipe, STEPS, tmp_path / f"{name}{processes}")

    monkeypatch.setattr(test_update, "RolloutTrainer", opened)
    return make


def flat(tensors):
    return torch.cat([each.detach().flatten() for each in tensors])


def assert_close(actual, expected):
    assert (actual - expected).norm() <= 1e-4 * expected.norm() > 0


def assert_same(shared, alone):
    for name in ("loss", "grad_norm", "kl", "aux_loss", "logprob_gap"):
        actual, expected = ([log.get(name, 0) for log in each.state.log_history[:-1]] for each in (shared, alone))
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert_close(flat(shared.trained), flat(alone.trained))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {}),
        ("qwen3", {"method": "full", "kl_coefficient": 0.1, "lr_scheduler_type": "cosine", "weight_decay": 0.1}),
        ("qwen3", {"method": "qlora"}),
        ("qwen3-moe", {"method": "full"}),
        ("gemma3", {"kl_coefficient": 0.1}),
    ],
)
@pytest.mark.slow(but_first=1)
def test_two_processes_that_hold_half_the_weights_give_the_gradients_of_one(family, settings, trainer_of, tmp_path):
    alone = trainer_of(1, family, **settings)
    alone.train()
    shared = trainer_of(2, family, **settings)
    shared.train()
    assert_same(shared, alone)
    weights = [each for each in shared._twin.model.parameters() if not hasattr(each, "quant_state")]
    assert sum(each.to_local().numel() for each in weights) / sum(map(torch.numel, weights)) == pytest.approx(0.5, 0.01)
    # Adam's first moment is a sum of the gradients, and one process can read what two have saved.
    expected = flat(state["exp_avg"] for state in alone.optimizer_state().values())
    alone.optimizer.state.clear()
    alone.load_shards(tmp_path / "2/checkpoint-4", no_dist=True)
    assert_close(flat(state["exp_avg"] for state in alone.optimizer_state().values()), expected)
    assert len(list(tmp_path.glob("2/checkpoint-4/*.distcp"))) == 2


@pytest.mark.parametrize(("saved_by", "settings"), [(2, {}), (2, {"method": "full", "kl_coefficient": 0.1}), (1, {})])
@pytest.mark.slow(but_first=1)
def test_two_processes_resume_to_the_weights_of_an_unbroken_run(saved_by, settings, trainer_of, tmp_path):
    unbroken = trainer_of(saved_by, **settings)
    unbroken.train()
    resumed = trainer_of(2, name="resumed", **settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / f"{saved_by}/checkpoint-2"))
    assert_same(resumed, unbroken)
    assert saved_by == 1 or torch.equal(flat(resumed.trained), flat(unbroken.trained))


@pytest.mark.parametrize("family", ["qwen3", "lfm2"])
@pytest.mark.slow
def test_a_warm_start_is_shared_too(family, pair, tmp_path):
    shutil.rmtree(pair, ignore_errors=True)
    family_policy(family, pair)
    rows = [Row([5, 6, number], [7, number, END], [1, 1, 1], [0.0] * 3) for number in range(8, 13)]
    trainers, recipe = [], tiny_recipe()
    for processes in (2, 1):
        policy = load_policy(pair, replace(CPU, processes=processes))
        config = sft_config(policy, recipe, WarmStart(batch_size=3), 0, tmp_path / str(processes))
        torch.manual_seed(0)
        trainers.append(open_trainer(RowTrainer, policy, recipe, rows=rows, config=config))
        trainers[-1].train()
    assert_same(*trainers)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_another_process_gets_the_pictures_with_the_rollouts(method, pair, tmp_path):
    def trained(processes):
        shutil.rmtree(pair, ignore_errors=True)
        policy = load_policy(save_media_model("qwen3-vl", pair), replace(CPU, processes=processes), method)
        prompts = [policy.chat(PROMPT).prompt_ids([user(picture(number // 2), "?")]) for number in range(8)]
        rows = [Row(prompt, [9 + at, 10], [1, 1], [0.0, 0.0]) for at, prompt in enumerate(prompts)]
        options = {"steps": 2, "collect": lambda *_: made_up_rollouts(rows), "seed": 0, "folder": tmp_path}
        trainer = open_trainer(RolloutTrainer, policy, seeing_recipe(method=method), **options)
        trainer.args.save_strategy = "no"
        trainer.train()
        return trainer

    assert_same(trained(2), trained(1))
