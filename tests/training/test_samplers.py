import random
from collections import Counter

import pytest
import torch
from peft import get_peft_model
from scipy.stats import chisquare

from environments.splits import Split, scored_tasks
from recipes.definition import find_recipe
from tests.training.tiny import CPU, END, OTHER_END, SYMBOLS, randomise_adapter, tiny_policy, tiny_recipe
from training.adapters import lora_config
from training.chat import Chat
from training.policy import PACKABLE_MODELS, load_policy
from training.samplers import tree
from training.samplers.base import Decoding
from training.samplers.choice import open_sampler
from training.samplers.generate import GenerateSampler
from training.samplers.model import SamplingModel
from training.samplers.tree import TreeSampler
from training.task_plan import environment_of

STOPS = frozenset({END, OTHER_END})
SAMPLERS = {"tree": TreeSampler, "static": lambda model: TreeSampler(model, True), "generate": GenerateSampler}


def prompts_of(count):
    """With shared beginnings, repeats, and one that is the beginning of others."""
    chance = random.Random(0)
    tails = [[chance.randrange(4, len(SYMBOLS)) for _ in range(chance.randrange(6))] for _ in range(count - 2)]
    return [[5, 6, 7, *tail] for tail in (*tails, tails[0], [])]


def generated(model, prompt, decoding):
    ids = torch.tensor([prompt])
    limits = {"max_new_tokens": decoding.max_new_tokens, "eos_token_id": sorted(decoding.stop_ids)}
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)
    return output[0, len(prompt) :].tolist()


@torch.no_grad()
def logprobs_of(model, prompt, tokens, temperature):
    logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens].tolist()


def adapted(model):
    return randomise_adapter(get_peft_model(model, lora_config(tiny_recipe())))


def test_the_real_models_greedy_replies_equal_those_of_generate(real_model_folder, tmp_path):
    recipe, policy = find_recipe("arithmetic-135m"), load_policy(real_model_folder, CPU)
    with environment_of(recipe) as environment:
        tasks = scored_tasks(environment, Split.QUALIFICATION, 3)
    chat = Chat(policy.tokenizer, recipe.prompt)
    prompts = [chat.prompt_ids(chat.opening(task.opening)) for task in tasks]
    decoding = Decoding(16, 0, policy.stop_ids)
    sampler = open_sampler(policy, recipe, tmp_path)
    model = randomise_adapter(get_peft_model(policy.model, lora_config(recipe)), size=0.005)
    sampler.use_adapter(model)
    for prompt, completion in zip(prompts, sampler.sample(prompts, decoding), strict=True):
        assert completion.token_ids == generated(model, prompt, decoding)
        assert completion.logprobs == pytest.approx(logprobs_of(model, prompt, completion.token_ids, 1), abs=2e-4)


@pytest.mark.parametrize("kind", PACKABLE_MODELS)
@pytest.mark.parametrize("name", ["tree", "static"])
def test_greedy_output_equals_that_of_generate_before_and_after_an_adapter(kind, name):
    model = tiny_policy(kind).model
    sampler, prompts, decoding = SAMPLERS[name](model), prompts_of(8), Decoding(9, 0, STOPS)
    before = [completion.token_ids for completion in sampler.sample(prompts, decoding)]
    assert before == [generated(model, prompt, decoding) for prompt in prompts]
    model = adapted(model)
    sampler.use_adapter(model)
    after = [completion.token_ids for completion in sampler.sample(prompts, decoding)]
    assert after == [generated(model, prompt, decoding) for prompt in prompts]
    assert after != before


@pytest.mark.parametrize(("kind", "name"), [*(("qwen3", name) for name in SAMPLERS), ("lfm2", "generate")])
def test_sampled_tokens_come_with_the_current_adapters_logprobs_and_stop_at_any_end_token(kind, name):
    policy = tiny_policy(kind)
    policy.model.generation_config.update(do_sample=True, top_p=0.5, top_k=3, repetition_penalty=2.0)
    sampler = SAMPLERS[name](policy.model)
    model = adapted(policy.model)
    sampler.use_adapter(model)
    sampler.use_adapter(randomise_adapter(model, seed=2))
    # More than one wave.
    prompts = prompts_of(70)
    completions = sampler.sample(prompts, Decoding(8, 0.7, policy.stop_ids))
    for prompt, completion in zip(prompts, completions, strict=True):
        tokens = completion.token_ids
        assert completion.logprobs == pytest.approx(logprobs_of(model, prompt, tokens, 0.7), abs=1e-4)
        assert not STOPS & set(tokens[:-1])
        assert completion.finish_reason == ("stop" if tokens[-1] in STOPS else "length")
        assert len(tokens) == 8 or tokens[-1] in STOPS
    assert {completion.token_ids[-1] for completion in completions} > STOPS


def test_repeats_of_one_prompt_are_independent_draws_from_the_models_distribution():
    model = tiny_policy().model
    completions = TreeSampler(model).sample([[5, 6]] * 6400, Decoding(2, 2.0, frozenset()))
    counts = Counter(tuple(completion.token_ids) for completion in completions)
    pairs = [(first, second) for first in range(len(SYMBOLS)) for second in range(len(SYMBOLS))]
    chances = torch.tensor([sum(logprobs_of(model, [5, 6], pair, 2.0)) for pair in pairs], dtype=torch.float64)
    assert chisquare([counts[pair] for pair in pairs], chances.softmax(0).numpy() * 6400).pvalue > 0.001


@pytest.fixture
def computed(monkeypatch):
    """The tokens that have gone through the model."""
    found, original = [], SamplingModel.hidden_states

    def counting(self, cache, tokens, *rest):
        found.extend(tokens)
        return original(self, cache, tokens, *rest)

    monkeypatch.setattr(SamplingModel, "hidden_states", counting)
    return found


def test_no_token_is_computed_twice_or_after_its_completion_has_ended(computed):
    prompts = [[5, 6, 7]] * 16 + [[5, 6, 8]] * 16
    completions = TreeSampler(tiny_policy().model).sample(prompts, Decoding(6, 0.5, STOPS))
    needed = [(*prompt, *each.token_ids[:-1]) for prompt, each in zip(prompts, completions, strict=True)]
    assert len(computed) == len({row[: end + 1] for row in needed for end in range(len(row))})


def test_a_later_turn_computes_only_its_new_tokens_until_the_weights_change(computed):
    model = tiny_policy().model
    sampler, prompt, decoding = TreeSampler(model), [5, 6, 7] * 20, Decoding(4, 0, frozenset())
    prompt += [*sampler.sample([prompt], decoding)[0].token_ids, 8, 9]
    computed.clear()
    sampler.sample([prompt], decoding)
    # The last reply's last token, the environment's two, and three of the new reply.
    assert len(computed) == 1 + 2 + 3
    sampler.use_adapter(model := adapted(model))
    [completion] = sampler.sample([prompt], decoding)
    assert completion.logprobs == pytest.approx(logprobs_of(model, prompt, completion.token_ids, 1), abs=1e-4)


@pytest.mark.parametrize(("name", "kept_slots"), [("tree", 1000), ("static", 1000), ("tree", 40), ("tree", 10)])
def test_conversations_keep_the_models_logprobs_across_turns_waves_and_a_full_cache(name, kept_slots, monkeypatch):
    monkeypatch.setattr(tree, "CPU_BYTES", kept_slots * 256)
    monkeypatch.setattr(tree, "WAVE_TOKENS", 20)
    monkeypatch.setattr(tree, "CHUNK", 5)
    model, chance = tiny_policy().model, random.Random(1)
    sampler, prompts = SAMPLERS[name](model), prompts_of(7)
    for _ in range(3):
        completions = sampler.sample(prompts, Decoding(3, 0.7, STOPS))
        for prompt, completion in zip(prompts, completions, strict=True):
            assert completion.logprobs == pytest.approx(logprobs_of(model, prompt, completion.token_ids, 0.7), abs=1e-4)
            prompt += completion.token_ids + [chance.randrange(4, 9) for _ in range(chance.randrange(3))]


def test_a_static_cache_grows_for_longer_prompts():
    model = tiny_policy().model
    sampler, decoding = TreeSampler(model, fixed_shapes=True), Decoding(4, 0, frozenset({END}))
    for prompt in ([5, 6], [5, 6, 7] * 400, [8, 9]):
        assert sampler.sample([prompt], decoding)[0].token_ids == generated(model, prompt, decoding)


def test_bfloat16_sampling_agrees_with_the_model_to_its_precision():
    model = tiny_policy("qwen2").model.bfloat16()
    sampler = TreeSampler(model)
    model = adapted(model)
    sampler.use_adapter(model)
    prompts = prompts_of(6)
    for prompt, completion in zip(prompts, sampler.sample(prompts, Decoding(5, 1.0, STOPS)), strict=True):
        assert completion.logprobs == pytest.approx(logprobs_of(model, prompt, completion.token_ids, 1), abs=0.1)


def test_a_model_with_convolutions_is_sampled_by_generate(tmp_path):
    assert open_sampler(tiny_policy("lfm2"), tiny_recipe(), tmp_path).name == "generate"
    assert open_sampler(tiny_policy("llama"), tiny_recipe(), tmp_path).name == "tree"


@pytest.mark.parametrize("name", ["tree", "static"])
def test_under_a_high_limit_fewer_replies_share_the_cache_and_come_out_the_same(name, monkeypatch):
    model, prompts, decoding = tiny_policy().model, prompts_of(8), Decoding(9, 0, STOPS)
    for bound in ("WAVE_REPLY_TOKENS", "FIXED_WAVE_REPLY_TOKENS"):
        monkeypatch.setattr(tree, bound, 20)
    sampler = SAMPLERS[name](model)
    assert [len(ends) for _, ends in sampler._waves(prompts, decoding.max_new_tokens)] == [2] * 4
    replies = [completion.token_ids for completion in sampler.sample(prompts, decoding)]
    assert replies == [generated(model, prompt, decoding) for prompt in prompts]
