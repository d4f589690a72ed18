"""Sampling by a vLLM server, which is handed each version of the weights as files."""

import asyncio
import base64
import json
import logging
import math
import shutil
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from peft import PeftModel

from environments import media
from heldout.media import media_type
from recipes.definition import Recipe, Trainer
from recipes.memory import Machine, Shape, Workload, longest_sequence
from recipes.runtime import VLLM_LORA_RANKS, vllm_python, vllm_version
from runs.protocol.media import Part
from training.policy import Policy
from training.processor import vocabulary_ids
from training.samplers.base import Request, Sampler, Weights
from training.samplers.vllm_server import VllmServer
from training.weights import save_whole
from training.workspace import JobFailure, SamplerFailure

logger = logging.getLogger(__name__)

BASE = "base"
MAX_REQUESTS = 256
# Requests for further adapters wait in vLLM's queue.
MAX_ADAPTERS = 4
GIBIBYTE = 2**30
# Of a GPU that does nothing else.
WHOLE_GPU = 0.9


@dataclass(eq=False)
class _Served:
    """One version of the weights."""

    model: str
    # Under a name, path or salt that it has seen, vLLM would answer from the old weights' prefix cache.
    label: str
    version: int
    requests: int = 0


class VllmSampler(Sampler):
    """A reply ends on the adapter that began it. Whole weights are replaced between two of its tokens."""

    name = "vllm"

    def __init__(self, policy: Policy, recipe: Recipe, folder: Path) -> None:
        """Weights are written in `folder`."""
        self._folder, self._policy, self._labels = folder.absolute(), policy, count(1)
        settings, arguments, model = recipe.trainer, server_arguments(policy, recipe), policy.folder
        if settings.method != "lora":
            # vLLM reads no 4-bit weights, and only warns if those that it reloads have other names than its first.
            save_whole(policy, model := self._folder / BASE)
        logger.info("Starting vLLM, which can take a few minutes.")
        self.server = VllmServer(vllm_python(), [str(model), *arguments], _variables(policy, settings))
        super().__init__(min(self.server.context, policy.context))
        if self.context < policy.context:
            logger.warning("vLLM's cache has room for conversations of %s tokens.", f"{self.context:,}")
        self._served, self._places = _Served(BASE, BASE, 0), asyncio.Semaphore(MAX_REQUESTS)
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._serving = threading.Thread(target=self._serve, name="vllm", daemon=True)
        self._serving.start()

    def close(self) -> None:
        super().close()
        if self._serving.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._serving.join()
        self.server.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())

    def _start(self, work: Coroutine[Any, Any, None]) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _step(self) -> bool:
        while self._next_waiting():
            self._start(self._answer(self._admit()))
        return False

    async def _answer(self, request: Request) -> None:
        try:
            async with self._places:
                served = self._served
                served.requests += 1
                await self._sample(request, served)
                served.requests -= 1
            await self._retire(served)
        except Exception as error:
            self._fail(error)

    async def _sample(self, request: Request, served: _Served) -> None:
        if request.future.done():
            return
        asking = asyncio.create_task(self._ask(request, served))
        request.future.add_done_callback(lambda _: asking.done() or self._loop.call_soon_threadsafe(asking.cancel))
        await asyncio.wait([asking])
        if asking.cancelled():
            return
        choice = asking.result()
        # A server that is shutting down answers with what it has, which must not be graded as a cut-off reply.
        if choice["finish_reason"] not in ("stop", "length"):
            raise SamplerFailure(f"vLLM broke off a reply, giving the reason {choice['finish_reason']!r}.")
        request.token_ids, request.logprobs = choice["token_ids"], choice["logprobs"]
        request.version = served.version
        request.finish()

    async def _ask(self, request: Request, served: _Served) -> dict[str, Any]:
        weights, decoding = (
            {"model": served.model, "cache_salt": served.label, "return_token_ids": True},
            _decoding(request),
        )
        if not (self._policy.encoder and min(request.prompt) < 0):
            answer = await self.server.post("/v1/completions", weights | decoding | {"prompt": request.prompt})
            [choice] = answer.json()["choices"]
            return choice | {"logprobs": choice["logprobs"] and choice["logprobs"]["token_logprobs"]}
        # The only route that takes both tokens and files. It runs the processor and the encoder once for each file.
        processor = self._policy.encoder.processor
        prompt = processor.without_strays(request.prompt)
        ids, parts = processor.collapsed(prompt)
        body = {"token_ids": ids, "content_parts": list(map(_content_part, parts)), "sampling_params": decoding}
        answer = (await self.server.post("/inference/v1/generate", weights | body)).json()
        if answer["prompt_token_ids"] != vocabulary_ids(prompt):
            sizes = f"{len(answer['prompt_token_ids']):,} tokens against {len(prompt):,}"
            advice = "Give all environments the same prompt.processor_options, or set HELDOUT_SAMPLER=in-process."
            raise SamplerFailure(f"vLLM made another prompt of a task's media than the trainer: {sizes}. {advice}")
        [choice] = answer["choices"]
        return choice | {"logprobs": [each["logprob"] for each in (choice["logprobs"] or {}).get("content") or ()]}

    def _load(self, model: Weights, version: int) -> None:
        label = f"weights-{next(self._labels)}"
        if isinstance(model, PeftModel):
            model.save_pretrained(str(self._folder / label), save_embedding_layers=False)
        else:
            save_whole(replace(self._policy, model=model), self._folder / label)
        self._start(self._switch(_Served(label if isinstance(model, PeftModel) else BASE, label, version))).result()

    async def _switch(self, new: _Served) -> None:
        path = str(self._folder / new.label)
        if new.model == BASE:
            await self.server.post("/pause?mode=keep&clear_cache=false")
            await self.server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
            await self.server.post("/resume")
            await asyncio.to_thread(shutil.rmtree, path)
        else:
            await self.server.post("/v1/load_lora_adapter", {"lora_name": new.model, "lora_path": path})
        old, self._served = self._served, new
        await self._retire(old)

    async def _retire(self, served: _Served) -> None:
        """An adapter's files stay while it has requests, since vLLM may drop it and read it again."""
        if served is not self._served and not served.requests and served.model != BASE:
            await self.server.post("/v1/unload_lora_adapter", {"lora_name": served.model})
            shutil.rmtree(self._folder / served.label)


def _content_part(part: Part) -> dict[str, str]:
    data = media.read(part)
    return {"type": f"{part['type']}_url", "url": f"data:{media_type(data)};base64,{base64.b64encode(data).decode()}"}


def _decoding(request: Request) -> dict[str, Any]:
    return {
        "max_tokens": request.decoding.max_new_tokens,
        "temperature": request.decoding.temperature,
        "top_p": request.decoding.top_p,
        "seed": int(request.chance.integers(2**62)),
        # Our list decides alone where a turn ends.
        "ignore_eos": True,
        "stop_token_ids": sorted(request.decoding.stop_ids),
        "stop": [request.decoding.stop_text.text] if request.decoding.stop_text else [],
        "logprobs": 0,
    }


def server_arguments(policy: Policy, recipe: Recipe) -> list[str]:
    hardware, settings = policy.hardware, recipe.trainer
    # Its LoRA kernels refuse float32, which is what a GPU without bfloat16 trains in.
    halved = hardware.device == "cuda" and hardware.dtype == torch.float32
    arguments = [
        f"--served-model-name={BASE}",
        f"--dtype={'float16' if halved else hardware.dtype_name}",
        *([] if settings.method == "full" else _lora_arguments(policy, settings)),
        # The loss wants them after the temperature and before top-p. vLLM gives them before both, or after both.
        f"--logprobs-mode={'raw' if settings.top_p < 1 and settings.temperature == 1 else 'processed'}_logprobs",
        # Not the top-k, top-p and penalties that the model suggests.
        "--generation-config=vllm",
        # The model's whole context, or as much as the cache holds.
        "--max-model-len=auto",
        f"--max-num-seqs={MAX_REQUESTS}",
        "--disable-log-stats",
        "--disable-uvicorn-access-log",
    ]
    if policy.encoder:
        options = json.dumps(recipe.prompt.processor_options)
        arguments += ["--enable-scale-out", f"--mm-processor-kwargs={options}", '--limit-mm-per-prompt={"video": 0}']
    if hardware.device != "cuda":
        return [*arguments, "--enforce-eager"]
    if not (gpus := len(hardware.sampling_gpus)):
        free, total = torch.cuda.mem_get_info()
        share = gpu_share(2 * policy.model.num_parameters(), free, total, planned_room(policy, recipe, total))
        return [*arguments, f"--gpu-memory-utilization={share:.3f}"]
    if (used := math.gcd(policy.model.config.get_text_config().num_attention_heads, gpus)) < gpus:
        logger.info("vLLM can divide the attention heads among only %d of its GPUs. Set runtime.sampling_gpus.", used)
    return [*arguments, f"--tensor-parallel-size={used}", f"--gpu-memory-utilization={WHOLE_GPU}"]


def planned_room(policy: Policy, recipe: Recipe, total: int, is_vllm: bool = True) -> float:
    """What the memory plan leaves for the sampler on the trainer's GPU, and no less than it needs."""
    if (shape := Shape.of(policy.model.config.to_dict())) is None:
        return math.inf
    work = Workload(shape, recipe, longest_sequence(recipe, policy.context))
    machine = Machine(total, True, is_vllm, policy.hardware.dtype.itemsize)
    return max(total - work.trainer_bytes(machine, policy.hardware.processes), work.sampler_bytes(machine))


def _lora_arguments(policy: Policy, settings: Trainer) -> list[str]:
    if (rank := settings.lora_rank) > VLLM_LORA_RANKS[-1]:
        raise JobFailure(f"vLLM takes a LoRA rank of at most {VLLM_LORA_RANKS[-1]}, and this recipe's is {rank}.")
    if policy.model.config.model_type.startswith("qwen3_5") and Version(vllm_version() or "0") < Version("0.33"):
        raise JobFailure("Before version 0.33, vLLM ignores the adapters of Qwen3.5 models. Install a newer one.")
    return [
        "--enable-lora",
        f"--max-lora-rank={min(each for each in VLLM_LORA_RANKS if each >= rank)}",
        f"--max-loras={min(settings.max_staleness + 1, MAX_ADAPTERS)}",
    ]


def gpu_share(weights: int, free: int, total: int, most: float = math.inf) -> float:
    """Room for vLLM's copy of the weights, and up to half of what is then left. The trainer's is already loaded."""
    spare = free - weights
    if spare < 2 * GIBIBYTE:
        raise JobFailure(
            f"vLLM needs its own {weights / GIBIBYTE:.1f} GiB copy of the model and 2 GiB more, and the GPU has "
            f"{free / GIBIBYTE:.1f} GiB free. Use a larger GPU, or a worker with HELDOUT_SAMPLER=in-process."
        )
    return min(weights + spare / 2, most) / total


def _variables(policy: Policy, settings: Trainer) -> dict[str, str]:
    # Each opens the routes that take new weights.
    routes = {"VLLM_SERVER_DEV_MODE" if settings.method == "full" else "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    if gpus := policy.hardware.sampling_gpus:
        return routes | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    if policy.hardware.device == "cuda":
        return routes
    return routes | {
        # In GiB. Left alone, it takes most of the machine's memory and pins a thread to every core.
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(policy.hardware.threads),
        # Spares the start of a third process, which only that pinning needs.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
