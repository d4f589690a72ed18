"""Sampling by a vLLM server, which is handed the adapter as a file before every step."""

import logging
import os
import re
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx
import torch

from recipes.runtime import VLLM_LORA_RANKS, vllm_python
from training.policy import Policy
from training.samplers.base import Completion, Decoding, Request, WaveSampler, Weights
from training.workspace import JobFailure, SamplerFailure

logger = logging.getLogger(__name__)


# A first start on a GPU compiles kernels.
START_SECONDS = 1800
ANSWER_SECONDS = 1800
EXIT_SECONDS = 5
QUOTED_BYTES = 30_000
VARIABLES = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# Leads the server's process group. Its input ends when the job does, even by SIGKILL, and it then ends the group.
_WATCHER = """trap '' TERM INT HUP; read -r _; rm -rf "$0"; kill -KILL 0"""
_ERROR = re.compile(r"\b\w*(?:Error|Exception): .+|\berror: .+")

BASE = "base"
MAX_CONCURRENT_REQUESTS = 256
GIBIBYTE = 2**30


class VllmServer:
    """A `vllm serve` child that only this job can reach, and that cannot outlive it."""

    def __init__(self, python: str, arguments: list[str], variables: dict[str, str]) -> None:
        """Returns once the server answers."""
        with ExitStack() as cleanup:
            # Only our user can enter it. It is not in the run's folder, since a socket's path must be short.
            sockets = Path(tempfile.mkdtemp(prefix="heldout-vllm-"))
            cleanup.callback(shutil.rmtree, sockets, ignore_errors=True)
            self._log = cleanup.enter_context(tempfile.TemporaryFile("a+b"))
            watcher = subprocess.Popen(["/bin/sh", "-c", _WATCHER, sockets], stdin=subprocess.PIPE, process_group=0)
            cleanup.enter_context(watcher)
            cleanup.callback(os.killpg, watcher.pid, signal.SIGKILL)
            self.socket, key = sockets / "api", secrets.token_urlsafe()
            # vLLM runs build tools that are installed beside it.
            path = os.pathsep.join((str(Path(python).parent), os.environ.get("PATH", os.defpath)))
            private = {"VLLM_API_KEY": key, "VLLM_RPC_BASE_PATH": str(sockets), "TMPDIR": str(sockets), "PATH": path}
            self.process = subprocess.Popen(
                [python, "-I", "-u", "-m", "vllm.entrypoints.cli.main", "serve", *arguments, f"--uds={self.socket}"],
                env=os.environ | VARIABLES | variables | private,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                process_group=watcher.pid,
            )
            cleanup.callback(self._end)
            self._client = cleanup.enter_context(_client_of(self.socket, key))
            self._wait_until_ready()
            self._cleanup = cleanup.pop_all()

    def post(self, path: str, body: dict[str, Any]) -> httpx.Response:
        try:
            response = self._client.post(path, json=body)
        except httpx.TimeoutException:
            raise self._failure(f"vLLM gave no answer in {ANSWER_SECONDS // 60} minutes") from None
        except httpx.TransportError:
            raise self._failure("vLLM stopped during the run") from None
        if response.is_server_error:
            raise self._failure("vLLM failed during the run", _message_of(response))
        if not response.is_success:
            raise SamplerFailure(f"vLLM refused a request: {_clause(_message_of(response))}.")
        return response

    def close(self) -> None:
        self._cleanup.close()

    def _end(self) -> None:
        # Given a moment, it frees its shared memory.
        self.process.terminate()
        if self._exit_status(EXIT_SECONDS) is None:
            self.process.kill()
            self.process.wait()

    def _exit_status(self, timeout: float) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(timeout)
        return None

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self._exit_status(0.25) is None:
            with suppress(httpx.TransportError):
                if self._client.get("/health", timeout=5).is_success:
                    return
            if time.monotonic() > deadline:
                raise self._failure(f"vLLM did not start in {START_SECONDS // 60} minutes")
        raise self._failure("vLLM did not start")

    def _failure(self, what: str, answer: str = "") -> SamplerFailure:
        status, file = self._exit_status(1), self._log.fileno()
        output = os.pread(file, QUOTED_BYTES, max(os.fstat(file).st_size - QUOTED_BYTES, 0)).decode(errors="replace")
        # Its outer processes only report that an inner one failed, so the cause is the first error.
        cause = error.group() if (error := _ERROR.search(output)) else answer
        if status is not None:
            what += f" (killed by signal {-status})" if status < 0 else f" (exit status {status})"
        if cause:
            what += f": {_clause(cause)}"
        advice = "Its last output is in the log. A worker with HELDOUT_SAMPLER=in-process trains without it."
        return SamplerFailure(f"{what}. {advice}", output)


def _client_of(socket: Path, key: str) -> httpx.Client:
    # A kept connection may be closed by the server just as it is used again.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(
        transport=httpx.HTTPTransport(uds=str(socket), limits=limits),
        base_url="http://localhost",
        headers={"Authorization": f"Bearer {key}"},
        timeout=ANSWER_SECONDS,
        trust_env=False,
    )


def _message_of(response: httpx.Response) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(response.json()["error"]["message"])
    return response.text or response.reason_phrase


def _clause(text: str) -> str:
    return " ".join(text.split())[:400].rstrip(".")


class VllmSampler(WaveSampler):
    name = "vllm"

    def __init__(self, policy: Policy, lora_rank: int, folder: Path) -> None:
        """Adapters are written in `folder`."""
        super().__init__(policy.context)
        self._folder, self._model, self._adapters = folder.absolute(), BASE, 0
        arguments, variables = server_arguments(policy, lora_rank), _variables(policy)
        logger.info("Starting vLLM, which can take a few minutes.")
        self.server = VllmServer(vllm_python(), arguments, variables)

    def _load(self, model: Weights) -> None:
        # Under a name or path that it has seen, vLLM reports success and keeps the old weights' prefix cache.
        self._adapters += 1
        earlier, name = self._model, f"adapter-{self._adapters}"
        model.save_pretrained(str(self._folder / name), save_embedding_layers=False)
        self.server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(self._folder / name)})
        self._model = name
        if earlier != BASE:
            self.server.post("/v1/unload_lora_adapter", {"lora_name": earlier})
            shutil.rmtree(self._folder / earlier)

    def _sample(self, requests: list[Request]) -> list[Completion]:
        prompts, decoding = [each.prompt for each in requests], requests[0].decoding
        indices: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for position, prompt in enumerate(prompts):
            indices[tuple(prompt)].append(position)
        # A request has one seed, so prompts that shared a request would share their random numbers.
        bodies = [self._request(prompt, len(wanted), decoding) for prompt, wanted in indices.items()]
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            answers = list(pool.map(lambda body: self.server.post("/v1/completions", body).json(), bodies))
        completions = {}
        for wanted, answer in zip(indices.values(), answers, strict=True):
            choices = sorted(answer["choices"], key=lambda choice: choice["index"])
            for position, choice in zip(
                wanted, choices if decoding.temperature else choices * len(wanted), strict=True
            ):
                completions[position] = _completion_of(choice, decoding)
        return [completions[position] for position in range(len(prompts))]

    def forget(self) -> None:
        """The server manages its own prefix cache."""

    def close(self) -> None:
        self.server.close()
        super().close()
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
    if lora_rank > VLLM_LORA_RANKS[-1]:
        raise JobFailure(f"vLLM takes a LoRA rank of at most {VLLM_LORA_RANKS[-1]}, and this recipe's is {lora_rank}.")
    arguments = [
        str(policy.folder),
        f"--served-model-name={BASE}",
        f"--dtype={policy.hardware.dtype_name}",
        "--enable-lora",
        f"--max-lora-rank={min(rank for rank in VLLM_LORA_RANKS if rank >= lora_rank)}",
        "--logprobs-mode=processed_logprobs",
        # Not the top-k, top-p and penalties that the model suggests.
        "--generation-config=vllm",
        # The model's whole context, or as much as the cache holds.
        "--max-model-len=auto",
        f"--max-num-seqs={MAX_CONCURRENT_REQUESTS}",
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
