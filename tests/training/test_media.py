"""Images and audio in the samplers and the trainers, against transformers' and TRL's own code."""

import shutil

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from trl import GRPOTrainer

from environments import media
from environments.episodes import Judgement, Task
from recipes.definition import Example, Model, Prompt, TaskSource, WarmStart
from recipes.modalities import FAMILIES
from runs.protocol.media import media_in
from runs.protocol.vocabulary import Outcome
from tests.support.adapters import install_adapter
from tests.training.jobs import request_for, run
from tests.training.multimodal import MEDIA_FAMILIES, media_policy, picture, save_media_model, tone
from tests.training.test_update import assert_same_training, trained
from tests.training.tiny import CPU, randomise_adapter, tiny_policy, tiny_recipe
from training.adapters import lora_config
from training.demonstrations import read_examples, rows_of
from training.encoder import Encoder, model_inputs
from training.merge import merge
from training.packing import MicroBatch, packed_logprobs
from training.policy import load_policy, why_not_packable
from training.processor import UnusableMedia, vocabulary_ids
from training.rollouts import Rollout, Row
from training.samplers.base import Decoding
from training.samplers.candidate import CandidateSampler
from training.samplers.choice import open_sampler
from training.trainer import RolloutTrainer, grpo_config
from training.warm_start import RowTrainer, sft_config
from training.weights import save_whole
from training.workspace import JobFailure

PROMPT = Prompt(system="", max_new_tokens=6)


def user(*parts):
    return {"role": "user", "content": [media.text(each) if isinstance(each, str) else each for each in parts]}


def samples_for(policy):
    """The first two take as many tokens as each other."""
    sounds, pictures = [tone(300), tone(2000), tone(900, 0.5)], [picture(0), picture(1), picture(2, 24, 56)]
    kinds = policy.encoder.processor.placeholders
    return [*pictures[:2], sounds[2]] if len(kinds) == 2 else sounds if "audio" in kinds else pictures


def opened(message):
    def part(each):
        if each["type"] == "text":
            return each
        value = media.open_image(each) if each["type"] == "image" else media.open_audio(each, 16000)
        return {"type": each["type"], each["type"]: value}

    return message | {"content": list(map(part, message["content"]))}


def stock_inputs(policy, messages):
    return policy.encoder.processor.stock.apply_chat_template(
        [opened(each) for each in messages],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


@torch.no_grad()
def stock_logprobs(model, inputs, reply):
    longer = dict(inputs)
    for name, more in {"input_ids": reply, "attention_mask": [1] * len(reply)}.items():
        longer[name] = torch.cat([inputs[name], torch.tensor([more])], dim=1)
    for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
        longer[name] = torch.nn.functional.pad(inputs[name], (0, len(reply)))
    logits = model(**longer, use_cache=False).logits[0, -len(reply) - 1 : -1]
    return logits.log_softmax(-1)[range(len(reply)), reply]


def test_every_family_that_planning_accepts_is_tested():
    assert {family["model_type"] for family in MEDIA_FAMILIES.values()} == FAMILIES.keys()


@pytest.mark.parametrize("name", MEDIA_FAMILIES)
def test_the_sampler_and_the_update_compute_what_the_stock_model_does(name, tmp_path, monkeypatch):
    policy, encoded, encode = media_policy(name, tmp_path), [], Encoder._encode
    monkeypatch.setattr(Encoder, "_encode", lambda self, medium: encoded.append(medium) or encode(self, medium))
    first, second, third = samples_for(policy)
    said = {"role": "assistant", "content": [media.text("Hm.")]}
    conversations = [[user(first, "?")], [user(second, "?")], [user("A", third, "B"), said, user(first)], [user("?")]]
    prompts = [policy.chat(PROMPT).prompt_ids(each) for each in conversations]
    sampler = open_sampler(policy, tiny_recipe(), tmp_path)
    model = randomise_adapter(get_peft_model(policy.model, lora_config(tiny_recipe(), policy.model)))
    sampler.load_weights(model, 1)
    replies = sampler.sample([prompt for prompt in prompts for _ in range(2)], Decoding(4, 1.0, frozenset()))
    sampler.close()
    rows = [Row(prompts[at // 2], reply.token_ids, [1] * 4) for at, reply in enumerate(replies)]
    ids, present, scored = MicroBatch(rows).tensors(policy.tokenizer.pad_token_id, "cpu")
    with torch.no_grad():
        if why_not_packable(policy.model.config):
            logits = policy.model(**model_inputs(policy.encoder, ids), attention_mask=present.long()).logits
            ours = logits[:, :-1][scored[:, 1:]].log_softmax(-1).gather(1, ids[scored][:, None])
        else:
            ours = packed_logprobs(policy.model, ids, present, scored, 1, policy.encoder)[scored]
    assert len(encoded) == 3
    special = set(policy.tokenizer.added_tokens_decoder)
    # The stock model fails on a placeholder that was sampled.
    compared = [at for at, reply in enumerate(replies) if special.isdisjoint(reply.token_ids)]
    assert {at // 2 for at in compared} == {0, 1, 2, 3}
    for at in compared:
        inputs = stock_inputs(policy, conversations[at // 2])
        assert vocabulary_ids(prompts[at // 2]) == inputs["input_ids"][0].tolist()
        expected = stock_logprobs(model, inputs, replies[at].token_ids).tolist()
        assert replies[at].logprobs == pytest.approx(expected, abs=1e-4)
        assert ours.view(-1, 4)[at].tolist() == pytest.approx(expected, abs=1e-4)
    # So the comparisons would have shown one picture taken for the other.
    swapped = stock_logprobs(model, stock_inputs(policy, conversations[1]), replies[compared[0]].token_ids)
    assert replies[compared[0]].logprobs != pytest.approx(swapped.tolist(), abs=1e-3)
    short, parts = policy.encoder.processor.collapsed(prompts[2])
    assert parts == media_in(conversations[2])
    assert policy.tokenizer.decode(short) == policy.chat(PROMPT)._render(conversations[2])


def test_features_are_the_same_under_the_trainers_autocast(tmp_path):
    policies = [media_policy("qwen2-audio", tmp_path) for _ in range(2)]
    tokens = [token for token in policies[0].chat(PROMPT).prompt_ids([user(tone(440))]) if token < 0]
    with torch.autocast("cpu"):
        trainers = policies[0].encoder.states(tokens)
    assert trainers.equal(policies[1].encoder.states(tokens))


def seeing_recipe(**trainer):
    recipe = tiny_recipe(prompts_per_step=2, **trainer)
    return recipe.model_copy(update={"environment": recipe.environment.model_copy(update={"media": ["image"]})})


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "gemma3"])
def test_loss_and_gradients_equal_stock_trls(name, tmp_path):
    recipe, (ours, theirs) = seeing_recipe(), (media_policy(name, tmp_path / "base") for _ in range(2))
    prompts, end = [[user(each, "?")] for each in samples_for(ours)[1:]], ours.tokenizer.eos_token_id
    replies, rewards = [[9, 10, end], [9, 11, 12, end], [end], [9, 10, end]] * 2, [1, 0, 0.5, 1, 0, 0, 1, 0.2]

    def collect(model, step):
        rollouts = []
        for at, (reply, reward) in enumerate(zip(replies, rewards, strict=True)):
            row = Row(ours.chat(PROMPT).prompt_ids(prompts[at // 4]), reply, [1] * len(reply), [0.0] * len(reply))
            rollouts.append(
                Rollout(Task("", ""), at // 4, Judgement(Outcome.SCORED, reward, None, ""), [row], [], None)
            )
        return rollouts

    theirs.tokenizer.padding_side = "left"
    stock = GRPOTrainer(
        model=theirs.model,
        processing_class=theirs.encoder.processor.stock,
        args=grpo_config(recipe, CPU, 1, 0, tmp_path, pad_to_multiple_of=None),
        peft_config=lora_config(recipe, theirs.model),
        train_dataset=Dataset.from_dict({"number": [0, 1], "prompt": ["", ""]}).with_transform(
            lambda rows: {
                "prompt": [[{"role": "user", "content": "?"}] for _ in rows["number"]],
                "image": [media.open_image(prompts[number][0]["content"][0]) for number in rows["number"]],
            }
        ),
        reward_funcs=lambda **_: rewards,
    )
    # All else is TRL's own, from the pictures to the gradient.
    generate = stock._generate_single_turn
    stock._generate_single_turn = lambda *given, **named: (replies, *generate(*given, **named)[1:])
    assert_same_training(trained(RolloutTrainer(ours, recipe, 1, collect, 0, tmp_path)), trained(stock))


@pytest.mark.parametrize("name", ["qwen3-vl", "qwen3.5"])
def test_a_warm_starts_loss_is_the_stock_models(name, tmp_path):
    policy, messages = media_policy(name, tmp_path / "base"), [user(picture(0), "?")]
    example = Example(task_id="", messages=[*messages, {"role": "assistant", "content": "Yes"}])
    [row] = rows_of(policy.chat(PROMPT), example)
    expected = -stock_logprobs(policy.model, stock_inputs(policy, messages), row.completion_ids).mean()
    recipe = seeing_recipe()
    trainer = RowTrainer(policy, recipe, [row], sft_config(policy, recipe, WarmStart(), 0, tmp_path))
    del row
    assert trained(trainer, None).logs[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "gemma3", "gemma4"])
def test_a_tools_picture_reaches_the_next_turn(name, tmp_path):
    chat, shot = media_policy(name, tmp_path).chat(PROMPT), picture(3)
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "name": "look", "content": [media.text("Seen <image>"), shot]}
    bridge = chat.bridge_ids([9, chat.tokenizer.eos_token_id], [result], [call])
    assert chat.processor.collapsed(bridge)[1] == [shot]
    assert "Seen" in chat.tokenizer.decode(vocabulary_ids(bridge))


def test_what_a_model_cannot_take_is_never_left_out(tmp_path):
    hearing = media_policy("qwen2-audio", tmp_path).chat(PROMPT)
    for chat in (tiny_policy().chat(PROMPT), hearing):
        with pytest.raises(JobFailure, match="These tasks have images"):
            chat.prompt_ids([user(picture(0), "?")])
    with pytest.raises(UnusableMedia, match=r"lasts 2\.5 seconds, and the model hears 2\."):
        hearing.prompt_ids([user(tone(440, 2.5))])


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_whole_and_merged_models_keep_their_encoder_and_processor(name, tmp_path, monkeypatch):
    inputs, messages = tmp_path / "inputs", [user(picture(0), "?")]
    policy = media_policy(name, inputs / "model")
    save_whole(policy, tmp_path / "whole")
    before = stock_logprobs(policy.model, stock_inputs(policy, messages), [9, 10])
    adapted = randomise_adapter(get_peft_model(policy.model, lora_config(tiny_recipe(), policy.model)))
    adapted.save_pretrained(inputs / "adapter" / "adapter")
    after = stock_logprobs(adapted, stock_inputs(policy, messages), [9, 10])
    (inputs / "card").mkdir()
    (inputs / "card" / "README.md").touch()
    monkeypatch.chdir(tmp_path)
    merge(inputs, {"base": "model", "adapter": "adapter"}, tmp_path / "merged")
    for folder, expected in (("whole", before), ("merged", after)):
        saved = load_policy(tmp_path / folder, CPU, with_encoders=True)
        assert torch.allclose(stock_logprobs(saved.model, stock_inputs(saved, messages), [9, 10]), expected, atol=1e-4)
    assert not torch.allclose(before, after, atol=1e-3)


@pytest.mark.parametrize("kind", ["adapter", "model"])
def test_a_candidate_that_changed_its_encoder_is_scored_with_its_own_features(kind, tmp_path):
    policy, other = (media_policy("smolvlm", tmp_path / "base") for _ in range(2))
    messages, folder = [user(picture(0), "?")], tmp_path / "candidate"
    changed = randomise_adapter(get_peft_model(other.model, LoraConfig(target_modules=["fc1"])), size=0.5)
    (changed if kind == "adapter" else changed.merge_and_unload()).save_pretrained(folder)
    sampler = CandidateSampler(policy, seeing_recipe(), tmp_path, Model(id="theirs", folder="theirs"), folder)
    prompt, greedy = policy.chat(PROMPT).prompt_ids(messages), Decoding(1, 0, frozenset())
    [before] = sampler.sample([prompt], greedy)
    sampler.switch()
    [after] = sampler.sample([prompt], greedy)
    sampler.close()
    expected = stock_logprobs(other.model, stock_inputs(other, messages), after.token_ids).tolist()
    assert after.logprobs == pytest.approx(expected, abs=1e-4)
    assert before.logprobs != pytest.approx(expected, abs=1e-3)


SCREENS = """
from environments import media

def screen(number):
    from PIL import Image
    return [media.image(Image.new("RGB", (24, 16 + 8 * (number % 2)), (number, 0, 0))), media.text("?")]

class Look(Episode):
    def __init__(self, task):
        self.task, self.turns = task, 0

    def start(self):
        return self.task.opening

    def step(self, reply):
        self.turns += 1
        if self.turns == 1:
            return Turn([{"role": "user", "content": screen(len(reply.text))}])
        return Judgement(Outcome.PASSED if reply.text == "7" else Outcome.FAILED, reply.text == "7", reply.text, "")

class Adapter(Environment):
    def __init__(self, name, settings, grader):
        pass

    def tasks(self, seed):
        return (Task("?", "7", messages=[{"role": "user", "content": screen(number)}]) for number in range(250))

    def episode(self, task):
        return Look(task)

    def solution(self, task):
        return script("Hm", "7")
"""


@pytest.fixture
def screens(tmp_path, monkeypatch):
    install_adapter(tmp_path, monkeypatch, "screens", SCREENS)

    def request(**trainer):
        recipe = tiny_recipe(prompts_per_step=1, learning_rate=0.01, **trainer)
        changes = {
            "environment": TaskSource(adapter="screens", name="look", label="Screens", media=["image"]),
            "grader": recipe.grader.model_copy(update={"kind": "environment"}),
            "warm_start": WarmStart(examples=2),
        }
        return request_for(recipe.model_copy(update=changes), steps=2, tasks=1)

    return request


@pytest.mark.slow(but_first=1)
@pytest.mark.parametrize(("name", "method"), [("smolvlm", "lora"), ("qwen3-vl", "qlora"), ("qwen3.5", "full")])
def test_a_job_trains_on_pictures_in_prompts_and_observations(name, method, screens, tiny_hub, tmp_path):
    shutil.rmtree(tiny_hub)
    save_media_model(name, tiny_hub)
    done = run(tmp_path / "run", screens(method=method, weight_decay=0.1))
    assert done.status == 0, (done.folder / "failure").read_text()
    gaps = [metric.values.get("logprob_gap") for metric in done.events("metric", "training")]
    assert any(gap is not None for gap in gaps) and max(filter(None, gaps), default=0) < 1e-4
    assert [attempt.usage.turns for attempt in done.attempts("evaluation")] == [2]
    if method == "full":
        base, saved = (load_file(folder / "model.safetensors") for folder in (tiny_hub, done.outputs / "model"))
        assert {key for key in base if base[key].equal(saved[key])} == {key for key in base if "visual" in key}


@pytest.mark.slow
def test_a_warm_starts_dataset_holds_its_pictures_for_a_run_that_resumes_it(screens, tiny_hub, tmp_path, monkeypatch):
    shutil.rmtree(tiny_hub)
    chat = media_policy("smolvlm", tiny_hub).chat(PROMPT)
    done = run(tmp_path / "run", screens())
    monkeypatch.setenv(media.FOLDER_VARIABLE, str(tmp_path / "run"))
    first, _ = read_examples(done.outputs / "warm_start/dataset.jsonl")
    assert len(chat.processor.collapsed(rows_of(chat, first)[0].token_ids)[1]) == 2


def test_a_job_fails_rather_than_show_a_text_model_the_text_alone(screens, tiny_hub, tmp_path):
    done = run(tmp_path / "run", screens())
    assert (done.folder / "failure").read_text().startswith("These tasks have images, which Heldout cannot give")
    assert not done.attempts("baseline")
