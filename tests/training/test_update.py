"""Our trainer against the stock GRPOTrainer, on the same rollouts."""

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import TrainerCallback
from trl import GRPOTrainer

from environments.episodes import Judgement, Task
from recipes.definition import find_recipe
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


def attempts_of(groups):
    return [(group, prompt, *attempt) for group, (prompt, attempts) in enumerate(groups) for attempt in attempts]


def ours(policy, recipe, steps, folder, rows_of=lambda row: [row], start=None):
    def collect(model, step, tasks):
        rollouts = []
        for group, prompt, tokens, reward in attempts_of(steps[step - 1]):
            row = Row(prompt, [abs(each) for each in tokens], [int(each > 0) for each in tokens], [0.0] * len(tokens))
            judgement = Judgement(Outcome.ERROR if reward is None else Outcome.SCORED, reward, None, "")
            rollouts.append(Rollout(tasks[group], group, judgement, rows_of(row) if tokens else [], [], None))
        return rollouts

    tasks = [Task(str(number), "") for number in range(len(steps) * len(steps[0]))]
    return RolloutTrainer(policy, recipe, tasks, collect, 0, folder, start)


def stock(policy, recipe, steps, folder):
    def roll_out(prompts, trainer):
        attempts = attempts_of(steps[trainer.state.global_step])
        return {
            "prompt_ids": [prompt for _, prompt, _, _ in attempts],
            "completion_ids": [[abs(each) for each in tokens] or [END] for _, _, tokens, _ in attempts],
            "env_mask": [[int(each > 0) for each in tokens] or [0] for _, _, tokens, _ in attempts],
            "logprobs": None,
            "given": [reward for *_, reward in attempts],
        }

    return GRPOTrainer(
        model=policy.model,
        processing_class=policy.tokenizer,
        args=grpo_config(recipe, CPU, len(steps), 0, folder, pad_to_multiple_of=None),
        peft_config=lora_config(recipe),
        train_dataset=Dataset.from_dict({"prompt": ["?"] * len(steps) * len(steps[0])}),
        rollout_func=roll_out,
        reward_funcs=lambda given, **_: given,
    )


def trained(trainer, adapter_size=0.05):
    recorder = Recorder()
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
        Row(row.token_ids[: len(row.prompt_ids) + place], [token], [1], [0.0])
        for place, token in enumerate(row.completion_ids)
        if row.loss_mask[place]
    ]


@pytest.mark.parametrize("settings", [{}, {"kl_coefficient": 0.1}])
def test_a_rollout_in_several_rows_weighs_what_it_does_in_one(settings, tmp_path):
    def split_the_long_ones(row):
        return a_row_for_each_token(row) if len(row.completion_ids) > 3 else [row]

    recipe = tiny_recipe(**settings)
    actual = trained(ours(tiny_policy(), recipe, [MIXED], tmp_path, split_the_long_ones))
    assert_same_training(actual, trained(stock(tiny_policy(), recipe, [MIXED], tmp_path)))


def test_a_prompt_longer_than_a_pass_is_still_computed_once_for_its_group():
    prompt = list(range(1500))
    rows = [(Row(prompt, [attempt] * 100, [1] * 100, [0.0] * 100), 1.0) for attempt in range(8)]
    other = (Row(prompt[::-1], [0], [1], [0.0]), 1.0)
    found = [(len(each.rows), each.size, each.is_long) for each in packing.micro_batches([*rows, other], packed=True)]
    assert found == [(8, 2300, True), (1, 1501, False)]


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
    monkeypatch.setattr(PrefixTree, "visibility", lambda tree: packed.append(tree.tokens) or original(tree))
    recipe, steps = tiny_recipe(prompts_per_step=2), [[DUPLICATES, NO_CONTRAST], [NO_CONTRAST] * 2]
    logs = trained(ours(tiny_policy(), recipe, steps, tmp_path)).logs
    assert packed == [[5, 6, 7, 8, 9, 10, 11, 12, 13, 14]]
    # These rollouts claim a probability of 1 for every token, as a sampler on other weights might.
    assert logs[0]["logprob_gap"] > 1
    assert "logprob_gap" not in logs[1]
