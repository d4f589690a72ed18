"""Sampling by a vLLM server, which is handed the adapter as a file before every step."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from recipes.training.failure import JobFailure, SamplerFailure
from recipes.training.policy import Policy
from recipes.training.sampler import Completion, Decoding
from recipes.training.vllm_server import VllmServer
from recipes.training.vllm_settings import RANKS, vllm_python

logger = logging.getLogger(__name__)

BASE = "base"
MOST_AT_ONCE = 256
GIBIBYTE = 2**30


class VllmSampler:
    name = "vllm"

    def __init__(self, policy: Policy, lora_rank: int, folder: Path) -> None:
        """Adapters are written in `folder`."""
        self._folder, self._model, self._adapters = folder.absolute(), BASE, 0
        arguments, variables = server_arguments(policy, lora_rank), _variables(policy)
        logger.info("Starting vLLM, which can take a few minutes.")
        self.server = VllmServer(vllm_python(), arguments, variables)

    def use_adapter(self, model: PeftModel) -> None:
        # Under a name or path that it has seen, vLLM reports success and keeps the old weights' prefix cache.
        self._adapters += 1
        earlier, name = self._model, f"adapter-{self._adapters}"
        model.save_pretrained(str(self._folder / name), save_embedding_layers=False)
        self.server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(self._folder / name)})
        self._model = name
        if earlier != BASE:
            self.server.post("/v1/unload_lora_adapter", {"lora_name": earlier})
            shutil.rmtree(self._folder / earlier)

    def sample(self, prompts: Sequence[Sequence[int]], decoding: Decoding) -> list[Completion]:
        places: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for place, prompt in enumerate(prompts):
            places[tuple(prompt)].append(place)
        # A request has one seed, so prompts that shared a request would share their random numbers.
        bodies = [self._request(prompt, len(wanted), decoding) for prompt, wanted in places.items()]
        with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
            answers = list(pool.map(lambda body: self.server.post("/v1/completions", body).json(), bodies))
        completions = {}
        for wanted, answer in zip(places.values(), answers, strict=True):
            choices = sorted(answer["choices"], key=lambda choice: choice["index"])
            for place, choice in zip(wanted, choices if decoding.temperature else choices * len(wanted), strict=True):
                completions[place] = _completion_of(choice, decoding)
        return [completions[place] for place in range(len(prompts))]

    def forget(self) -> None:
        """The server manages its own prefix cache."""

    def close(self) -> None:
        self.server.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _request(self, prompt: Sequence[int], count: int, decoding: Decoding) -> dict[str, Any]:
        draws = {"n": count, "seed": int(torch.randint(2**62, ()))} if decoding.temperature else {}
        return {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": decoding.max_new_tokens,
            "temperature": decoding.temperature,
            # Our list decides alone where a turn ends.
            "ignore_eos": True,
            "stop_token_ids": sorted(decoding.stop_ids),
            "logprobs": 0,
            "return_token_ids": True,
            **draws,
        }


def _completion_of(choice: dict[str, Any], decoding: Decoding) -> Completion:
    # A server that is shutting down answers with what it has, which must not be graded as a cut-off reply.
    if choice["finish_reason"] not in ("stop", "length"):
        raise SamplerFailure(f"vLLM broke off a reply, giving the reason {choice['finish_reason']!r}.")
    return decoding.completion(choice["token_ids"], choice["logprobs"]["token_logprobs"])


def server_arguments(policy: Policy, lora_rank: int) -> list[str]:
    if lora_rank > RANKS[-1]:
        raise JobFailure(f"vLLM takes a LoRA rank of at most {RANKS[-1]}, and this recipe's is {lora_rank}.")
    arguments = [
        str(policy.folder),
        f"--served-model-name={BASE}",
        f"--dtype={policy.hardware.dtype_name}",
        "--enable-lora",
        f"--max-lora-rank={min(rank for rank in RANKS if rank >= lora_rank)}",
        "--logprobs-mode=processed_logprobs",
        # Not the top-k, top-p and penalties that the model suggests.
        "--generation-config=vllm",
        # The model's whole context, or as much as the cache holds.
        "--max-model-len=auto",
        f"--max-num-seqs={MOST_AT_ONCE}",
        "--disable-log-stats",
        "--disable-uvicorn-access-log",
    ]
    if policy.hardware.device != "cuda":
        return [*arguments, "--enforce-eager"]
    share = gpu_share(policy.model.get_memory_footprint(), *torch.cuda.mem_get_info())
    return [*arguments, f"--gpu-memory-utilization={share:.3f}"]


def gpu_share(weights: int, free: int, total: int) -> float:
    """Room for vLLM's copy of the weights, and half of what is then left. The trainer's copy is already loaded."""
    spare = free - weights
    if spare < 2 * GIBIBYTE:
        raise JobFailure(
            f"vLLM needs its own {weights / GIBIBYTE:.1f} GiB copy of the model and 2 GiB more, and the GPU has "
            f"{free / GIBIBYTE:.1f} GiB free. Use a larger GPU, or a worker with HELDOUT_SAMPLER=in-process."
        )
    return (weights + spare / 2) / total


def _variables(policy: Policy) -> dict[str, str]:
    if policy.hardware.device == "cuda":
        return {}
    return {
        # In GiB. Left alone, it takes most of the machine's memory and pins a thread to every core.
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(policy.hardware.threads),
        # Spares the start of a third process, which only that pinning needs.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
