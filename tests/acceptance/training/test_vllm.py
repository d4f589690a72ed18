"""The vLLM sampler against a real server on the CPU. It starts slowly, so all share one, and the last ends it."""

import os
import signal
import stat
import time
from contextlib import closing

import httpx
import psutil
import pytest
import torch
from peft import get_peft_model

from recipes.definition import find_recipe
from scripts.install_vllm_cpu import PYTHON
from tests.training.jobs import request_for, run
from tests.training.test_samplers import generated, logprobs_of
from tests.training.tiny import CPU, randomise_adapter
from training import phases
from training.adapters import lora_config
from training.chat import Chat
from training.download import download_model
from training.policy import load_policy
from training.samplers.base import Decoding
from training.samplers.choice import open_sampler
from training.workspace import SamplerFailure

pytestmark = pytest.mark.timeout(3600)

QUICKSTART = find_recipe("arithmetic-135m")
TRAINER = {"prompts_per_step": 1, "samples_per_prompt": 4, "learning_rate": 1e-3, "checkpoint_steps": 10}
RECIPE = QUICKSTART.model_copy(
    update={
        "prompt": QUICKSTART.prompt.model_copy(update={"max_new_tokens": 6}),
        "trainer": QUICKSTART.trainer.model_copy(update=TRAINER),
    }
)
REQUEST = request_for(RECIPE, tasks=2, steps=3)
ROUNDING = 1e-3


@pytest.fixture(scope="module")
def model_folder():
    return download_model(RECIPE.model)


@pytest.fixture(scope="module")
def sampler(model_folder, tmp_path_factory):
    """Its copy of the model suggests top-k, top-p and a penalty, as Qwen's do."""
    assert PYTHON.exists(), "`make acceptance` installs vLLM."
    folder = tmp_path_factory.mktemp("model")
    for path in model_folder.iterdir():
        if path.name != "generation_config.json":
            (folder / path.name).symlink_to(path)
    (folder / "generation_config.json").write_text(
        '{"do_sample": true, "top_k": 3, "top_p": 0.5, "repetition_penalty": 1.5, "eos_token_id": 2}'
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HELDOUT_SAMPLER", "vllm")
        patch.setenv("HELDOUT_VLLM_PYTHON", str(PYTHON))
        torch.set_num_threads(1)
        policy, began = load_policy(folder, CPU), time.monotonic()
        with closing(open_sampler(policy, RECIPE, tmp_path_factory.mktemp("outputs"))) as sampler:
            print(f"vLLM started in {time.monotonic() - began:.0f} s")
            yield sampler


@pytest.fixture
def policy(model_folder):
    return load_policy(model_folder, CPU)


@pytest.fixture
def train(sampler, tmp_path, monkeypatch):
    """Runs the job on the shared server, which it leaves open."""
    monkeypatch.setattr(phases, "claim_hardware", lambda: CPU)
    monkeypatch.setattr(phases, "open_sampler", lambda *_: sampler)

    def train(name, resume=None):
        with monkeypatch.context() as patch:
            patch.setattr(sampler, "close", lambda: None)
            return run(tmp_path / name, REQUEST, resume)

    return train


def prompt_of(policy, question):
    chat = Chat(policy.tokenizer, RECIPE.prompt)
    return chat.prompt_ids(chat.opening([{"role": "user", "content": question}]))


def adapted(policy, seed):
    return randomise_adapter(get_peft_model(policy.model, lora_config(RECIPE)), seed, size=0.01)


def gap(model, prompt, completion, temperature):
    expected = logprobs_of(model, prompt, completion.token_ids, temperature)
    return max(abs(ours - theirs) for ours, theirs in zip(completion.logprobs, expected, strict=True))


def gaps_of(done):
    return [event.values["logprob_gap"] for event in done.events("metric", "training") if "logprob_gap" in event.values]


def processes_of(sampler):
    group = os.getpgid(sampler.server.process.pid)
    return [each for each in psutil.Process().children(recursive=True) if os.getpgid(each.pid) == group]


def test_greedy_replies_equal_those_of_generate_before_and_after_an_adapter(sampler, policy):
    prompts = [prompt_of(policy, question) for question in ("12 + 5 =", "Name a colour.", "12 + 5 =")]
    decoding, model = Decoding(10, 0, policy.stop_ids), policy.model
    for adapter in (False, True):
        if adapter:
            sampler.use_adapter(model := adapted(policy, seed=1))
        for prompt, completion in zip(prompts, sampler.sample(prompts, decoding), strict=True):
            assert completion.token_ids == generated(model, prompt, decoding)
            assert gap(model, prompt, completion, 1) < ROUNDING


def test_every_end_of_turn_token_ends_a_reply_and_no_other_does(sampler, policy):
    prompts = [prompt_of(policy, "12 + 5 =")]
    [whole] = sampler.sample(prompts, Decoding(24, 0, policy.stop_ids))
    assert (whole.finish_reason, whole.token_ids[-1]) == ("stop", policy.tokenizer.eos_token_id)
    second = whole.token_ids[1]
    [short] = sampler.sample(prompts, Decoding(24, 0, policy.stop_ids | {second}))
    assert (short.finish_reason, short.token_ids) == ("stop", whole.token_ids[: whole.token_ids.index(second) + 1])
    [endless] = sampler.sample(prompts, Decoding(len(whole.token_ids) + 1, 0, frozenset()))
    assert (endless.finish_reason, endless.token_ids[:-1]) == ("length", whole.token_ids)


def test_only_the_temperature_shapes_samples_and_torchs_generator_decides_them(sampler, policy):
    sampler.use_adapter(model := adapted(policy, seed=2))
    prompts = [prompt_of(policy, question) for question in ("Name a colour.", "Name a town.")] * 4
    torch.manual_seed(0)
    first, later = (sampler.sample(prompts, Decoding(3, 1.3, policy.stop_ids)) for _ in range(2))
    torch.manual_seed(0)
    again = sampler.sample(prompts, Decoding(3, 1.3, policy.stop_ids))
    first_ids, later_ids, again_ids = ([tuple(each.token_ids) for each in batch] for batch in (first, later, again))
    assert first_ids == again_ids != later_ids
    assert len(set(first_ids)) > 2
    assert max(gap(model, *pair, 1.3) for pair in zip(prompts, first, strict=True)) < ROUNDING


def test_a_new_adapter_gets_nothing_from_the_old_ones_prefix_cache(sampler, policy):
    # Only whole blocks of 128 tokens are cached.
    prompt = prompt_of(policy, " + ".join(map(str, range(100, 160))))
    assert len(prompt) > 256
    model = adapted(policy, seed=3)
    for seed in (3, 4):
        sampler.use_adapter(randomise_adapter(model, seed, size=0.01))
        [completion] = sampler.sample([prompt], Decoding(3, 0, policy.stop_ids))
        assert gap(model, prompt, completion, 1) < ROUNDING


def test_training_steps_agree_with_the_trainer_and_stale_weights_show(sampler, train, monkeypatch):
    fresh = train("fresh")
    assert (fresh.status, fresh.manifest.provenance["sampler"]) == (0, "vllm")
    assert "vllm" in fresh.manifest.provenance["libraries"]
    assert len(fresh.attempts("evaluation")) == 2
    use_adapter = sampler.use_adapter

    def only_once(model):
        use_adapter(model)
        monkeypatch.setattr(sampler, "use_adapter", lambda _: None)

    monkeypatch.setattr(sampler, "use_adapter", only_once)
    stale = train("stale")
    print(f"logprob_gap by step: {gaps_of(fresh)}; on stale weights: {gaps_of(stale)}")
    assert len(gaps_of(fresh)) > 1
    assert max(gaps_of(fresh)) < ROUNDING
    assert gaps_of(stale)[-1] > 20 * ROUNDING


def test_a_prompt_that_is_too_long_is_refused_in_a_sentence(sampler):
    with pytest.raises(SamplerFailure, match=r"^vLLM refused a request: .*8192"):
        sampler.sample([[5] * 9000], Decoding(2, 0, frozenset()))


def test_the_server_is_private(sampler):
    socket = sampler.server.socket
    assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(socket)), timeout=60) as keyless:
        assert keyless.get("http://localhost/v1/models").status_code == 401
    ports = [each for process in processes_of(sampler) for each in process.net_connections()]
    assert {each.laddr.ip for each in ports if each.status == "LISTEN"} <= {"127.0.0.1", "::1"}


def test_sigterm_to_every_process_leaves_a_checkpoint_and_nothing_running(sampler, train, monkeypatch):
    processes, use_adapter, calls = processes_of(sampler), sampler.use_adapter, []
    print(f"vLLM's memory: {sum(each.memory_full_info().pss for each in processes) / 1e9:.1f} GB")

    def stop_in_second_step(model):
        use_adapter(model)
        calls.append(model)
        if len(calls) == 2:
            for process in (psutil.Process(), *processes):
                process.send_signal(signal.SIGTERM)

    monkeypatch.setattr(sampler, "use_adapter", stop_in_second_step)
    stopped = train("stopped")
    sampler.close()
    assert stopped.status == 143
    # The server may still answer the step that was under way.
    steps = max(event.step for event in stopped.attempts("training"))
    assert f"checkpoints/step-{steps}/optimizer.pt" in stopped.files
    assert len(processes) > 2
    assert [each for each in psutil.wait_procs(processes, 30)[1] if each.status() != psutil.STATUS_ZOMBIE] == []
    assert not sampler.server.socket.parent.exists()
    with pytest.raises(ProcessLookupError):
        os.kill(sampler.server.process.pid, 0)
