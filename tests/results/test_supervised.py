"""What a warm start trains on: a rollout's own tokens, with TRL's own loss."""

import pytest
import torch
from transformers import AutoTokenizer
from trl import SFTTrainer
from trl.chat_template_utils import qwen3_chat_template

from environments.episodes import Task
from environments.host.client import HostedEnvironment
from recipes.definition import Example, Prompt, WarmStart, to_imitate
from tests.training.test_rollouts import END, TOOL, Reciting, call, played
from tests.training.tiny import randomise_adapter, tiny_policy, tiny_recipe
from training import packing
from training.adapters import lora_config
from training.chat import Chat
from training.demonstrations import rows_of
from training.rollouts import Row
from training.warm_start import RowTrainer, labelled, sft_config


@pytest.fixture(params=[None, qwen3_chat_template], ids=["smollm2", "qwen3"])
def chat(request, real_model_folder):
    tokenizer = AutoTokenizer.from_pretrained(real_model_folder)
    tokenizer.chat_template = request.param or tokenizer.chat_template
    return Chat(tokenizer, Prompt(system="Guess.", max_new_tokens=80, template_options={"enable_thinking": False}))


def taught(chat, rows):
    return chat.tokenizer.decode([token for row in rows for token in learnt(row)])


def learnt(row):
    return [token for token, marked in zip(row.completion_ids, row.loss_mask, strict=True) if marked]


def test_an_episode_with_tools_gives_the_very_tokens_of_its_rollout(chat, guessing):
    sampler = Reciting(chat.tokenizer, [call(1) + END, call(2) + END])
    with HostedEnvironment("guessing", "digit", {"tools": [TOOL]}) as hosted:
        [rollout] = played(hosted, chat, sampler, [Task("Two.", "2")])
    example = Example(task_id="two", messages=to_imitate(rollout.messages), tools=rollout.tools)
    [row], [sampled] = rows_of(chat, example), rollout.rows
    assert (row.token_ids, row.loss_mask) == (sampled.token_ids, sampled.loss_mask)
    assert "Tries a digit." in chat.tokenizer.decode(row.prompt_ids)
    assert taught(chat, [row]) == call(1) + END + call(2) + END


def test_each_reply_in_a_harness_is_learnt_once_after_the_prompt_that_the_harness_would_send(chat):
    roles = ["system", "user", "assistant", "user", "assistant", "user", "assistant", "user"]
    messages = [{"role": role, "content": f"Line {number}."} for number, role in enumerate(roles)]
    # The first reply came with the task.
    rows = rows_of(chat, Example(task_id="a", harness="pi", messages=to_imitate(messages, replies=2)))
    assert taught(chat, rows) == f"Line 4.{END}Line 6.{END}"
    prompts = [row.token_ids[:length] for row in rows for length in row.prompt_lengths]
    assert prompts == [chat.prompt_ids(messages[:4]), chat.prompt_ids(messages[:6])]


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_loss_and_gradients_equal_the_stock_trainers_however_a_batch_is_divided(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "MICRO_BATCH_TOKENS", 8)
    shared = [4, 5, 6, 7, 8]
    rows = [
        Row([9, 4], [5, 1], [1, 1]),
        Row([*shared, 9], [10, 1, 11, 12, 13, 14, 15, 1], [1, 1, 0, 0, 0, 0, 1, 1]),
        Row([*shared, 10], [10, 1], [1, 1]),
        Row([*shared, 10], [10, 1], [1, 1]),
    ]

    def step(make):
        policy = tiny_policy(kind)
        trainer = make(policy, sft_config(policy, tiny_recipe(), WarmStart(), 0, tmp_path))
        model, batch = randomise_adapter(trainer.model), trainer.data_collator(list(trainer.train_dataset))
        trainer.current_gradient_accumulation_steps = 1
        loss = trainer.training_step(model, batch)
        return loss, [each.grad for each in model.parameters() if each.requires_grad]

    def stock(policy, config):
        data = {"train_dataset": labelled(rows), "processing_class": policy.tokenizer}
        return SFTTrainer(policy.model, config, peft_config=lora_config(tiny_recipe()), **data)

    ours, theirs = step(lambda policy, config: RowTrainer(policy, tiny_recipe(), rows, config)), step(stock)
    assert ours[0] > 0
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
