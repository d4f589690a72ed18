"""Our trainer against the stock GRPOTrainer, on the same rollouts."""

import math
from dataclasses import replace
from functools import partial
from typing import get_args
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import TrainerCallback
from trl import GRPOTrainer

from environments.episodes import Judgement, Reply, Task
from recipes.definition import Correction, LossType, find_recipe
from runs.protocol.vocabulary import Outcome
from tests.training.tiny import CPU, END, randomise_adapter, tiny_policy, tiny_recipe
from training import packing
from training.adapters import lora_config
from training.packing import PrefixTree
from training.policy import PACKABLE_MODELS, load_policy
from training.rollouts import Rollout, Row
from training.trainer import RolloutTrainer, grpo_config

# A prompt, and for each attempt its tokens and reward. A negative token is the environment's, and None is an error.
DUPLICATES = ([5, 6, 7, 8], [([9, 10, END], 1), ([9, 10, END], 1), ([9, 10, END], 0), ([9, 11, 12, 13, 14, 15], 0)])
MASKED = ([5, 6, 9], [([7, END, -8, -9, 10, END], 0.7), ([7, END, -8, -9], 0.2), ([END], 0), ([7, END, 8], 1)])
NO_CONTRAST = ([5, 6, 7, 10, 11, 12], [([4, END], 1), ([5, 5, END], 1), ([6, END], 1), ([4, END], 1)])
WITH_ERROR = ([12], [([4, 5], 1), ([], None), ([6, END], 0), ([4, 5, 6, END], 0)])
MIXED = [DUPLICATES, MASKED, NO_CONTRAST, WITH_ERROR]


class Recorder(TrainerCallback):
    def __init__(self):
        self.gradients, self.logs = [], []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))

    def on_log(self, *_, logs, **__):
        self.logs += [logs] if "loss" in logs else []


def claimed(tokens):
    """A sampler's log-probabilities. Against a tiny model's, some ratios are clipped at either end and some are not."""
    return [-2.4 - 0.3 * (token % 5) if token > 0 else 0.0 for token in tokens]


def attempts_of(groups):
    return [(group, prompt, *attempt) for group, (prompt, attempts) in enumerate(groups) for attempt in attempts]


def ours(policy, recipe, steps, folder, rows_of=lambda row: [row], start=None, sampler="exact"):
    def collect(model, step):
        rollouts = []
        for group, prompt, tokens, reward in attempts_of(steps[step - 1]):
            row = Row(prompt, [abs(each) for each in tokens], [int(each > 0) for each in tokens], claimed(tokens))
            judgement = Judgement(Outcome.ERROR if reward is None else Outcome.SCORED, reward, None, "")
            reply = Reply("", truncated=tokens[-1:] != [END])
            rollout = Rollout(Task(str(group), ""), group, judgement, rows_of(row) if tokens else [], [], reply)
            rollouts.append(replace(rollout, policy_version=step - 1 - (sampler == "stale")))
        return rollouts

    torch.manual_seed(0)
    return RolloutTrainer(policy, recipe, len(steps), collect, 0, folder, start, corrects=sampler != "exact")


class Stock(GRPOTrainer):
    """TRL's own, told what it would be told by a vLLM, or by an earlier policy."""

    sampler = "exact"

    def _compute_loss(self, model, inputs):
        if self.sampler == "stale":
            inputs = inputs | {"old_per_token_logps": inputs["sampling_per_token_logps"]}
        with patch.object(self, "use_vllm", self.sampler != "exact"):
            return super()._compute_loss(model, inputs)


def stock(policy, recipe, steps, folder, sampler="exact"):
    def roll_out(prompts, trainer):
        attempts = attempts_of(steps[trainer.state.global_step])
        return {
            "prompt_ids": [prompt for _, prompt, _, _ in attempts],
            "completion_ids": [[abs(each) for each in tokens] or [END] for _, _, tokens, _ in attempts],
            "env_mask": [[int(each > 0) for each in tokens] or [0] for _, _, tokens, _ in attempts],
            "logprobs": [claimed(tokens) or [0.0] for _, _, tokens, _ in attempts],
            "given": [reward for *_, reward in attempts],
        }

    torch.manual_seed(0)
    trainer = Stock(
        model=policy.model,
        processing_class=policy.tokenizer,
        args=grpo_config(recipe, CPU, len(steps), 0, folder, pad_to_multiple_of=None),
        peft_config=None if recipe.trainer.method == "full" else lora_config(recipe, policy.model),
        train_dataset=Dataset.from_dict({"prompt": ["?"] * len(steps) * len(steps[0])}),
        rollout_func=roll_out,
        reward_funcs=lambda given, **_: given,
    )
    trainer.sampler = sampler
    return trainer


def trained(trainer, adapter_size=0.05):
    recorder = Recorder()
    if adapter_size:
        randomise_adapter(trainer.model, size=adapter_size)
    trainer.add_callback(recorder)
    trainer.args.save_strategy = "no"
    trainer.train()
    recorder.weights = torch.cat([each.detach().flatten() for each in trainer.model.parameters() if each.requires_grad])
    return recorder


def assert_same_training(actual, expected):
    for name in ("loss", "grad_norm"):
        assert [log[name] for log in actual.logs] == pytest.approx([log[name] for log in expected.logs], 1e-4, 1e-6)
    assert expected.gradients[0].norm() > 0.01
    for got, wanted in zip(actual.gradients, expected.gradients, strict=True):
        assert (got - wanted).norm() <= 1e-4 * wanted.norm()


@pytest.mark.parametrize(
    ("kind", "settings", "tokens_per_pass"),
    [
        *((kind, {}, 1024) for kind in PACKABLE_MODELS),
        ("llama", {"temperature": 0.7}, 12),
        # So few that every pass computes its activations again.
        ("qwen3", {}, 2),
        ("llama", {"kl_coefficient": 0.1}, 24),
        ("lfm2", {}, 24),
        ("llama", {"scale_rewards": "batch", "max_grad_norm": 0.05, "lr_scheduler_type": "cosine"}, 24),
        ("llama", {"scale_rewards": "none", "weight_decay": 0.5, "warmup_steps": 2}, 24),
        *(("llama", {"mask_truncated_completions": True, "loss_type": loss}, 12) for loss in ("dapo", "grpo")),
        ("qwen2", {"method": "full", "learning_rate": 1e-5}, 12),
    ],
)
def test_loss_gradients_and_weights_equal_stock_trls(kind, settings, tokens_per_pass, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "MICRO_BATCH_TOKENS", tokens_per_pass)
    # The second step has nothing to learn from, and momentum must still move the weights.
    recipe, steps = tiny_recipe(**settings), [MIXED, [NO_CONTRAST] * 4, MIXED[::-1]]
    actual, expected = (trained(make(tiny_policy(kind), recipe, steps, tmp_path)) for make in (ours, stock))
    assert_same_training(actual, expected)
    torch.testing.assert_close(actual.weights, expected.weights, atol=1e-5, rtol=0)


def a_row_for_each_token(row):
    """As from a harness whose turns never join."""
    return [
        Row(row.token_ids[: len(row.prompt_ids) + place], [token], [1], [row.logprobs[place]])
        for place, token in enumerate(row.completion_ids)
        if row.loss_mask[place]
    ]


def split_the_long_ones(row):
    return a_row_for_each_token(row) if len(row.completion_ids) > 3 else [row]


@pytest.mark.parametrize(
    ("sampler", "settings"),
    [
        *((sampler, {"loss_type": loss}) for loss in get_args(LossType) for sampler in ("vllm", "stale")),
        *(("vllm", {"vllm_importance_sampling_mode": mode}) for mode in get_args(Correction)[1:]),
        ("stale", {"loss_type": "grpo", "importance_sampling_level": "sequence", "kl_coefficient": 0.1}),
        ("stale", {"loss_type": "luspo", "importance_sampling_level": "sequence", "epsilon": 0.1}),
        ("stale", {"epsilon_high": 0.6}),
        ("exact", {"kl_coefficient": 0.1}),
    ],
    ids=str,
)
def test_every_loss_equals_stock_trls_though_rollouts_span_rows_and_passes(sampler, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "MICRO_BATCH_TOKENS", 7)
    makers, recipe = (partial(ours, rows_of=split_the_long_ones), stock), tiny_recipe(**settings)
    assert_same_training(*(trained(make(tiny_policy(), recipe, [MIXED], tmp_path, sampler=sampler)) for make in makers))


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("block_tokens", [1, 3])
def test_blocks_of_attention_and_tiles_of_logits_change_nothing(block_tokens, as_on_a_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_is_gpu", lambda _: as_on_a_gpu)
    monkeypatch.setattr(packing, "VOCABULARY_TILE", 7)
    monkeypatch.setattr(packing, "BLOCK_TOKENS", block_tokens)
    monkeypatch.setattr(packing, "POSITION_TILE", 3)
    monkeypatch.setattr(packing, "CPU_BLOCK_TOKENS", block_tokens + 1)
    assert_same_training(*(trained(make(tiny_policy(), tiny_recipe(), [MIXED], tmp_path)) for make in (ours, stock)))


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_kl_term_is_against_the_starting_weights(method, tmp_path):
    recipe = tiny_recipe(method=method, kl_coefficient=0.5, learning_rate=1e-3, max_grad_norm=0)
    # Stock TRL loads its reference from the model's folder.
    policy = tiny_policy()
    policy.model.save_pretrained(tmp_path / "base"), policy.tokenizer.save_pretrained(tmp_path / "base")
    actual, expected = (
        trained(make(load_policy(tmp_path / "base", CPU), recipe, [MIXED, [NO_CONTRAST] * 4], tmp_path), None)
        for make in (ours, stock)
    )
    assert actual.logs[1]["kl"] == pytest.approx(expected.logs[1]["kl"], rel=0.01) != 0
    assert (actual.gradients[1] - expected.gradients[1]).norm() < 0.01 * expected.gradients[1].norm()


def test_a_warm_up_applies_to_the_constant_schedule_and_steps_with_no_contrast_can_be_skipped(tmp_path):
    recipe = tiny_recipe(warmup_steps=2, learning_rate=1e-3, skip_steps_without_contrast=True)
    trainer = ours(tiny_policy(), recipe, [MIXED, MIXED, [NO_CONTRAST] * 4], tmp_path)
    weights = []
    trainer.add_callback(recorder := TrainerCallback())
    recorder.on_step_end = lambda *_, **__: weights.append(torch.nn.utils.parameters_to_vector(trainer.trained))
    trainer.train()
    assert [log["learning_rate"] for log in trainer.state.log_history[:3]] == [0, 5e-4, 1e-3]
    assert not weights[0].equal(weights[1]) and weights[1].equal(weights[2])


def test_a_prompt_longer_than_a_pass_is_still_computed_once_for_its_group():
    prompt = list(range(1500))
    rows = [Row(prompt, [attempt] * 100) for attempt in range(8)]
    batches = packing.micro_batches([*rows, Row(prompt[::-1], [0])], packed=True, limit=1024)
    assert [(len(each.rows), each.size, each.is_long) for each in batches] == [(8, 2300, True), (1, 1501, False)]


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_long_reply_keeps_neither_logits_nor_activations_for_the_backward_pass(as_on_a_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_is_gpu", lambda _: as_on_a_gpu)
    policy, length, kept = tiny_policy(), 1600, {}
    policy.model.resize_token_embeddings(4000, mean_resizing=False)
    trainer = ours(
        policy, tiny_recipe(prompts_per_step=1), [[([5], [([6] * length, 1), *[([], None)] * 2, ([7], 0)])]], tmp_path
    )

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        assert trained(trainer).gradients[0].norm() > 0
    # A few vectors for each token. Its logits alone would be 125 of them.
    assert sum(kept.values()) < 15 * length * policy.model.config.hidden_size * 4


def test_rows_that_are_not_packed_count_their_padding():
    rows = [Row([1] * length) for length in (900, 10, 10, 10)]
    assert [each.places for each in packing.micro_batches(rows, packed=False, limit=1024)] == [[0], [1, 2, 3]]


def test_training_continues_an_adapter_of_lower_rank_and_keeps_close_to_it(tmp_path):
    earlier = randomise_adapter(
        get_peft_model(tiny_policy().model, lora_config(tiny_recipe(lora_rank=2, lora_alpha=5)))
    )
    earlier.save_pretrained(tmp_path / "earlier")
    recipe = tiny_recipe(kl_coefficient=0.1, learning_rate=0.01)
    trainer, recorder = ours(tiny_policy(), recipe, [MIXED] * 2, tmp_path, start=tmp_path / "earlier"), Recorder()
    ids = torch.tensor([[5, 6, 7, 8]])
    torch.testing.assert_close(trainer.model(ids).logits, earlier(ids).logits)
    trainer.add_callback(recorder)
    trainer.train()
    assert recorder.logs[0]["kl"] == pytest.approx(0, abs=1e-7)
    assert recorder.logs[1]["kl"] > 1e-4


def test_the_real_models_loss_and_gradients_equal_stock_trls(real_model_folder, tmp_path):
    recipe = find_recipe("arithmetic-135m")
    recipe = recipe.model_copy(update={"trainer": recipe.trainer.model_copy(update={"samples_per_prompt": 4})})
    actual, expected = (
        trained(make(load_policy(real_model_folder, CPU), recipe, [MIXED], tmp_path), adapter_size=0.005)
        for make in (ours, stock)
    )
    assert_same_training(actual, expected)


def test_the_update_computes_each_useful_prefix_once_and_nothing_else(tmp_path, monkeypatch):
    packed, original = [], PrefixTree.visibility
    monkeypatch.setattr(PrefixTree, "visibility", lambda tree, *a: packed.append(tree.tokens) or original(tree, *a))
    recipe, steps = tiny_recipe(prompts_per_step=2), [[DUPLICATES, NO_CONTRAST], [NO_CONTRAST] * 2]
    logs = trained(ours(tiny_policy(), recipe, steps, tmp_path)).logs
    assert packed == [[5, 6, 7, 8, 9, 10, 11, 12, 13, 14]]
    # These rollouts' log-probabilities are made up, as those of a sampler on other weights would seem.
    assert logs[0]["logprob_gap"] > 0.3
    assert "logprob_gap" not in logs[1]


@pytest.mark.parametrize("sampler", ["vllm", "stale"])
def test_vllms_top_p_is_not_taken_for_another_policy(sampler, tmp_path):
    """It divides each probability by that of the nucleus. Here, that is a fifth, and the weights are the same."""
    recipe = tiny_recipe(temperature=0.7, top_p=0.2, loss_type="vespo")

    def as_vllm_reports(row):
        logits = trainer.model(torch.tensor([row.token_ids])).logits[0, len(row.prompt_ids) - 1 : -1].detach()
        logprobs = (logits / 0.7).log_softmax(-1)[range(len(logits)), row.completion_ids]
        return [replace(row, logprobs=(logprobs - math.log(0.2)).tolist())]

    trainer = ours(tiny_policy(), recipe, [MIXED], tmp_path, as_vllm_reports, sampler=sampler)
    actual = trained(trainer)
    assert_same_training(actual, trained(stock(tiny_policy(), recipe, [MIXED], tmp_path)))
    assert actual.logs[0]["logprob_gap"] < 1e-4
