import random
import threading
import weakref
from collections import Counter
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from scipy.stats import chisquare
from transformers import AutoConfig, AutoModelForCausalLM

from environments.splits import Split, scored_tasks
from recipes.definition import find_recipe
from tests.training.families import FAMILIES, family_policy
from tests.training.jobs import request_for, run
from tests.training.tiny import CPU, END, OTHER_END, SYMBOLS, randomise_adapter, tiny_policy, tiny_recipe
from training import phases
from training.chat import Chat
from training.policy import load_policy
from training.samplers import cache, choice, continuous, draw, generate, tree
from training.samplers.base import Decoding, PromptTooLong, Request, StopText
from training.samplers.choice import open_sampler
from training.samplers.continuous import ContinuousSampler, is_batchable
from training.samplers.generate import GenerateSampler
from training.samplers.model import SamplingModel
from training.samplers.tree import TreeSampler
from training.task_plan import environment_of
from training.workspace import SamplerFailure

STOPS, ENDLESS = frozenset({END, OTHER_END}), frozenset()
CONTEXT = 2048
BATCHABLE = ("qwen3", "qwen3-moe", "llama3", "gemma3", "gpt-oss")


def batching(model, context, size=2**22):
    """The sampler of a GPU without vLLM, on the CPU, with about that many bytes."""
    free = psutil.virtual_memory().total - psutil.Process().memory_info().rss
    return ContinuousSampler(model, context, size / free)


EACH = pytest.mark.parametrize("kind", [TreeSampler, GenerateSampler, batching])


def prompts_of(count):
    """With shared beginnings, repeats, and one that is the beginning of others."""
    chance = random.Random(0)
    tails = [[chance.randrange(4, len(SYMBOLS)) for _ in range(chance.randrange(6))] for _ in range(count - 2)]
    return [[5, 6, 7, *tail] for tail in (*tails, tails[0], [])]


def generated(model, prompt, decoding):
    ids = torch.tensor([prompt])
    limits = {"max_new_tokens": decoding.max_new_tokens, "eos_token_id": sorted(decoding.stop_ids)}
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, repetition_penalty=1.0, **limits
    )
    return output[0, len(prompt) :].tolist()


@torch.no_grad()
def logprobs_of(model, prompt, tokens, temperature):
    logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens].tolist()


def adapted(model):
    return randomise_adapter(get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")))


def assert_agree(model, prompts, completions, temperature=1, within=1e-4):
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = logprobs_of(model, prompt, completion.token_ids, temperature or 1)
        assert completion.logprobs == pytest.approx(expected, abs=within)


@pytest.fixture
def after_token(monkeypatch):
    """Calls a function on the sampler's thread, once some reply has that many tokens."""
    actions, add = {}, Request.add

    def adding(request, *token):
        add(request, *token)
        actions.pop(len(request.token_ids), lambda: None)()

    monkeypatch.setattr(Request, "add", adding)
    return actions.__setitem__


@pytest.fixture
def computed(monkeypatch):
    """The tokens of each pass through the model."""
    found, original = [], SamplingModel.hidden_states

    def counting(self, tokens, *rest):
        found.append(tokens)
        return original(self, tokens, *rest)

    monkeypatch.setattr(SamplingModel, "hidden_states", counting)
    return found


@pytest.mark.slow
def test_the_real_models_greedy_replies_equal_those_of_generate(real_model_folder, tmp_path):
    recipe, policy = find_recipe("arithmetic-135m"), load_policy(real_model_folder, CPU)
    with environment_of(recipe) as environment:
        tasks = scored_tasks(environment, Split.QUALIFICATION, 3)
    chat = Chat(policy.tokenizer, recipe.prompt)
    prompts = [chat.prompt_ids(chat.opening(task.opening)) for task in tasks]
    decoding = Decoding(16, 0, policy.stop_ids)
    sampler = open_sampler(policy, recipe, tmp_path)
    sampler.load_weights(model := randomise_adapter(adapted(policy.model), size=0.005), 1)
    completions = sampler.sample(prompts, decoding)
    assert [each.token_ids for each in completions] == [generated(model, prompt, decoding) for prompt in prompts]
    assert_agree(model, prompts, completions, within=2e-4)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_greedy_output_equals_that_of_generate_before_and_after_an_adapter(architecture):
    model = tiny_policy(architecture).model
    sampler, prompts, decoding = TreeSampler(model, CONTEXT), prompts_of(8), Decoding(9, 0, STOPS)
    before = [completion.token_ids for completion in sampler.sample(prompts, decoding)]
    assert before == [generated(model, prompt, decoding) for prompt in prompts]
    sampler.load_weights(model := adapted(model), 1)
    after = [completion.token_ids for completion in sampler.sample(prompts, decoding)]
    assert before != after == [generated(model, prompt, decoding) for prompt in prompts]


@pytest.mark.parametrize(
    ("family", "kind"),
    [*((name, None) for name in FAMILIES), ("qwen3", GenerateSampler), *((name, batching) for name in BATCHABLE)],
)
def test_requests_with_settings_of_their_own_join_and_leave_a_batch(family, kind, tmp_path, monkeypatch):
    for name, size in {"MAX_REQUESTS": 5, "STEP_TOKENS": 7, "PAGE_TOKENS": 4}.items():
        monkeypatch.setattr(continuous, name, size)
    monkeypatch.setattr(tree, "MAX_REQUESTS", 5)
    monkeypatch.setitem(generate.MAX_REQUESTS, "cpu", 5)
    policy, chance = family_policy(family), random.Random(0)
    policy.model.generation_config.update(do_sample=True, top_p=0.5, top_k=3, repetition_penalty=2.0)
    sampler = kind(policy.model, CONTEXT) if kind else open_sampler(policy, tiny_recipe(), tmp_path)
    assert kind or sampler.name == ("tree" if family in ("qwen3", "llama3") else "generate")
    assert is_batchable(policy.model.config) == (family in BATCHABLE)
    sampler.load_weights(model := adapted(policy.model), 3)
    stops = frozenset(range(30))
    asked = [
        (prompt, Decoding(chance.randint(1, 9), chance.choice([0, 0.7, 1.2]), stops))
        for prompt in ([9], *prompts_of(9), [7, 8] * 9)
        for _ in range(2)
    ]
    with sampler.together():
        futures = [sampler.submit(*request, seed) for seed, request in enumerate(asked)]
    for (prompt, decoding), completion in zip(asked, [future.result() for future in futures], strict=True):
        *said, last = completion.token_ids
        assert_agree(model, [prompt], [completion], decoding.temperature)
        assert (stops & set(said), completion.version) == (set(), 3)
        assert completion.finish_reason == ("stop" if last in stops else "length")
        assert last in stops or len(said) + 1 == decoding.max_new_tokens
        assert decoding.temperature or completion.token_ids == generated(model, prompt, decoding)


@EACH
def test_a_seed_gives_the_same_reply_in_any_company(kind):
    sampler, prompts, decoding = kind(tiny_policy().model, CONTEXT), prompts_of(8), Decoding(12, 1.5, ENDLESS)
    together = [each.token_ids for each in sampler.sample(prompts, decoding)]
    with ThreadPoolExecutor(3) as pool:
        apart = pool.map(lambda seed: sampler.submit(prompts[seed], decoding, seed).result().token_ids, range(8))
    assert list(apart) == together
    assert len(set(map(tuple, together))) == 8


@pytest.mark.parametrize("top_p", [1, 0.7])
def test_repeats_of_one_prompt_are_independent_draws_from_the_models_distribution(top_p, monkeypatch):
    monkeypatch.setattr(draw, "BLOCK", 3)
    monkeypatch.setattr(tree, "MAX_REQUESTS", 1000)
    model, tokens = tiny_policy().model, range(len(SYMBOLS))

    def chances_after(prompt):
        chances = model(torch.tensor([prompt])).logits[0, -1].detach().double().div(2).softmax(0)
        kept = chances * torch.tensor([chances[chances > each].sum() < top_p for each in chances])
        return kept / kept.sum()

    completions = TreeSampler(model, CONTEXT).sample([[5, 6]] * 6400, Decoding(2, 2.0, ENDLESS, top_p))
    counts = Counter(tuple(completion.token_ids) for completion in completions)
    seen = torch.tensor([[counts[first, second] for second in tokens] for first in tokens])
    expected = 6400 * chances_after([5, 6])[:, None] * torch.stack([chances_after([5, 6, each]) for each in tokens])
    assert not seen[expected == 0].any()
    assert chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 0.001
    assert_agree(model, [[5, 6]] * 5, completions[:5], 2.0)


@EACH
def test_a_short_request_overtakes_a_long_one_which_can_be_cancelled(kind, after_token):
    model = tiny_policy().model
    sampler, short, ended = kind(model, 10**5), [], threading.Event()

    def join():
        short.append(sampler.submit([8, 9, 5], Decoding(3, 0, ENDLESS), 0))
        short[0].add_done_callback(lambda _: (long.cancel(), ended.set()))

    after_token(4, join)
    with sampler.together():
        long = sampler.submit([5, 6], Decoding(10**4, 1, ENDLESS), 0)
    ended.wait()
    assert long.cancelled()
    assert_agree(model, [[8, 9, 5]], [short[0].result()])
    waiting = sampler.submit([5], Decoding(10**4, 1, ENDLESS), 0)
    sampler.close()
    with pytest.raises(CancelledError):
        waiting.result()


@EACH
@pytest.mark.parametrize("method", ["lora", "full"])
def test_weights_arrive_in_the_middle_of_a_reply_and_the_trainers_later_changes_do_not(kind, method, after_token):
    model, prompt, decoding = tiny_policy().model, [5, 6, 7], Decoding(8, 0, ENDLESS)
    sampler, paused = kind(model, CONTEXT), threading.Event()
    model = adapted(model) if method == "lora" else model

    @torch.no_grad()
    def train(step):
        for weight in [each for each in model.parameters() if each.requires_grad]:
            weight += step * torch.linspace(-1, 1, weight.numel()).view_as(weight)

    def wait_for_weights():
        paused.set()
        while not sampler._loads:
            paused.wait(0.001)

    sampler.load_weights(model, 1)
    [before] = sampler.sample([prompt], decoding)
    after_token(3, wait_for_weights)
    begun = sampler.submit(prompt, decoding, 0)
    paused.wait()
    train(0.05)
    sampler.load_weights(model, 2)
    train(0.5)
    [after] = sampler.sample([prompt], decoding)
    train(-0.5)
    assert (begun.result().version, after.version) == (1, 2)
    assert begun.result().logprobs[:3] == pytest.approx(before.logprobs[:3], abs=1e-5)
    assert begun.result().logprobs[3] != pytest.approx(before.logprobs[3], abs=1e-3)
    assert_agree(model, [prompt], [after])


@EACH
def test_a_prompt_with_no_room_fails_alone_and_a_broken_model_fails_everything(kind):
    model, decoding = tiny_policy().model, Decoding(9, 0, ENDLESS)
    sampler = kind(model, 6)
    with pytest.raises(PromptTooLong, match="has 6 tokens, and the context has room for 6"):
        sampler.sample([[5] * 6], decoding)
    [cut] = sampler.sample([[5] * 4], decoding)
    assert (len(cut.token_ids), cut.finish_reason) == (2, "length")
    model.lm_head.weight.data.fill_(torch.nan)
    sampler.load_weights(model, 1)
    for call in (*[lambda: sampler.sample([[5], [6]], decoding)] * 2, lambda: sampler.load_weights(model, 2)):
        with pytest.raises(SamplerFailure, match="not a number"):
            call()


def test_no_token_is_computed_twice_or_after_its_completion_has_ended(computed):
    prompts = [[5, 6, 7]] * 16 + [[5, 6, 8]] * 16
    completions = TreeSampler(tiny_policy().model, CONTEXT).sample(prompts, Decoding(6, 0.5, STOPS))
    needed = [(*prompt, *each.token_ids[:-1]) for prompt, each in zip(prompts, completions, strict=True)]
    assert sum(map(len, computed)) == len({row[: end + 1] for row in needed for end in range(len(row))})


def test_a_later_turn_computes_only_its_new_tokens_until_the_weights_change(computed):
    model = tiny_policy().model
    sampler, prompt, decoding = TreeSampler(model, CONTEXT), [5, 6, 7] * 20, Decoding(4, 0, ENDLESS)
    prompt += [*sampler.sample([prompt], decoding)[0].token_ids, 8, 9]
    computed.clear()
    sampler.sample([prompt], decoding)
    # The last reply's last token, the environment's two, and three of the new reply.
    assert sum(map(len, computed)) == 1 + 2 + 3
    sampler.load_weights(model := adapted(model), 1)
    assert_agree(model, [prompt], sampler.sample([prompt], decoding))


@pytest.mark.parametrize(("shared", "kept_tokens"), [(1000, 1000), (1, 1000), (8, 1000), (8, 40)])
def test_conversations_keep_the_models_logprobs_however_their_caches_are_shared(shared, kept_tokens, monkeypatch):
    monkeypatch.setattr(tree, "PREFIX_BYTES", kept_tokens * 256)
    monkeypatch.setattr(tree, "MAX_REQUESTS", 6)
    monkeypatch.setattr(cache, "SHARED_TOKENS", shared)
    for name, tokens in {"CHUNK": 5, "PIECE": 3, "GROWTH": 2}.items():
        monkeypatch.setattr(cache, name, tokens)
    model, chance = tiny_policy().model, random.Random(1)
    sampler, prompts = TreeSampler(model, CONTEXT), [*prompts_of(7), *([7, 8, 9] * 5 for _ in range(4))]
    for _ in range(4):
        completions = sampler.sample(prompts, Decoding(5, 0.7, STOPS))
        assert_agree(model, prompts, completions, 0.7)
        for prompt, completion in zip(prompts, completions, strict=True):
            prompt += completion.token_ids + [chance.randrange(4, 9) for _ in range(chance.randrange(3))]


@pytest.mark.parametrize("kind", [TreeSampler, GenerateSampler])
def test_with_little_memory_free_fewer_replies_share_a_batch_and_come_out_the_same(kind, monkeypatch):
    module, sizes = tree if kind is TreeSampler else generate, []
    monkeypatch.setattr(module, "cache_budget", lambda _: 256 * 60)
    monkeypatch.setattr(module, "draw", lambda logits, rows: (sizes.append(len(rows)), draw.draw(logits, rows)))
    model, prompts, decoding = tiny_policy().model, prompts_of(8), Decoding(9, 0, STOPS)
    replies = [completion.token_ids for completion in kind(model, CONTEXT).sample(prompts, decoding)]
    assert replies == [generated(model, prompt, decoding) for prompt in prompts]
    assert 1 < max(sizes) <= 4


@EACH
def test_bfloat16_sampling_agrees_with_the_model_to_its_precision(kind, monkeypatch):
    monkeypatch.setattr(cache, "SHARED_TOKENS", 8)
    model, prompts = tiny_policy("qwen2").model.bfloat16(), prompts_of(6)
    sampler = kind(model, CONTEXT)
    sampler.load_weights(model := adapted(model), 1)
    assert_agree(model, prompts, sampler.sample(prompts, Decoding(5, 1.0, STOPS)), within=0.1)


@pytest.mark.parametrize("unusual", [PromptTuningConfig, PrefixTuningConfig, "mamba"])
def test_virtual_tokens_and_models_without_attention_are_sampled_as_generate_does(unusual, tmp_path):
    policy, prompts, decoding = tiny_policy(), prompts_of(4), Decoding(5, 0, STOPS)
    if unusual == "mamba":
        config = AutoConfig.for_model("mamba", hidden_size=16, num_hidden_layers=2, vocab_size=len(SYMBOLS))
        model = AutoModelForCausalLM.from_config(config).eval()
        sampler = open_sampler(replace(policy, model=model), tiny_recipe(), tmp_path)
    else:
        sampler = GenerateSampler(policy.model, CONTEXT)
        model = get_peft_model(policy.model, unusual(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
        sampler.load_weights(model, 1)
    completions = sampler.sample(prompts, decoding)
    assert [each.token_ids for each in completions] == [generated(model, prompt, decoding) for prompt in prompts]


@pytest.mark.parametrize(
    ("family", "room", "name", "share"),
    [("qwen3", 90, "continuous", 0.5), ("qwen3", 20, "continuous", 0.2), ("lfm2", 90, "generate", None)],
)
def test_a_gpu_without_vllm_leaves_the_update_its_memory(family, room, name, share, tmp_path, monkeypatch):
    monkeypatch.setenv("HELDOUT_SAMPLER", "in-process")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (100 * 2**30, 120 * 2**30))
    monkeypatch.setattr(choice, "planned_room", lambda *_, **__: room * 2**30)
    sampler = open_sampler(
        replace(family_policy(family), hardware=replace(CPU, device="cuda")), tiny_recipe(), tmp_path
    )
    assert sampler.name == name
    assert not share or sampler._manager.continuous_batching_config.max_memory_percent == share


def test_continuous_batching_outlasts_a_full_cache_and_then_gives_it_back(after_token, monkeypatch):
    monkeypatch.setattr(continuous, "PAGE_TOKENS", 4)
    model, prompts, decoding = (
        tiny_policy().model,
        [[5, 6] * 5 + each for each in prompts_of(8)],
        Decoding(20, 1, ENDLESS),
    )
    sampler = batching(model, CONTEXT)
    sampler._manager.continuous_batching_config.num_blocks = 16
    random_state, caches = torch.get_rng_state(), []
    after_token(2, lambda: caches.append(weakref.ref(sampler._manager.batch_processor.cache.cache_tensor)))
    assert_agree(model, prompts, sampler.sample(prompts, decoding))
    if thread := sampler._thread:
        thread.join()
    assert caches[0]() is None
    assert torch.equal(random_state, torch.get_rng_state())
    sampler.load_weights(model := adapted(model), 1)
    assert_agree(model, prompts, sampler.sample(prompts, decoding))
    with pytest.raises(SamplerFailure, match="too little memory"):
        sampler.sample(prompts[:1], Decoding(100, 1, ENDLESS))


@pytest.mark.parametrize(("family", "method", "staleness"), [("gpt-oss", "full", 0), ("qwen3", "qlora", 1)])
def test_a_whole_job_samples_by_continuous_batching(family, method, staleness, tiny_hub, tmp_path, monkeypatch):
    family_policy(family, tiny_hub)
    monkeypatch.setattr(phases, "open_sampler", lambda policy, *_: batching(policy.model, policy.context, 2**25))
    recipe = tiny_recipe(method=method, prompts_per_step=1, learning_rate=0.01, max_staleness=staleness)
    done = run(tmp_path / "run", request_for(recipe, steps=3, tasks=1))
    assert (done.status, done.manifest.provenance["sampler"]) == (0, "continuous")
    gaps = [metric.values.get("logprob_gap") for metric in done.events("metric", "training")]
    assert max(gap for gap in gaps if gap is not None) < 1e-4
    assert len(done.attempts("baseline")) == len(done.attempts("evaluation")) > 0


@EACH
def test_a_reply_ends_with_its_stop_text(kind):
    sampler, decoding = kind(tiny_policy().model, CONTEXT), Decoding(9, 1.5, ENDLESS)
    [whole] = sampler.sample([[5, 6]], decoding)

    def decode(tokens):
        return "".join(map(chr, tokens))

    text = decode(whole.token_ids[3:5])
    [cut] = sampler.sample([[5, 6]], replace(decoding, stop_text=StopText(text, decode)))
    assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[: decode(whole.token_ids).index(text) + 2], "stop")
