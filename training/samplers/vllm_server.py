"""Starts, asks and ends the `vllm serve` process of one job."""

import asyncio
import os
import re
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Awaitable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx

from training.workspace import SamplerFailure

# A first start on a GPU compiles kernels.
START_SECONDS = 1800
# With no answer to any request. One may wait far longer for its turn, when replies are long and the cache is full.
ANSWER_SECONDS = 1800
EXIT_SECONDS = 5
QUOTED_BYTES = 30_000
VARIABLES = {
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
# What torchrun tells the trainer's processes. vLLM would join their group, or wait for it for ever.
_TORCHRUN = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")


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
            inherited = {name: value for name, value in os.environ.items() if not _TORCHRUN.fullmatch(name)}
            self.process = subprocess.Popen(
                [python, "-I", "-u", "-m", "vllm.entrypoints.cli.main", "serve", *arguments, f"--uds={self.socket}"],
                env=inherited | VARIABLES | variables | private,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                process_group=watcher.pid,
            )
            cleanup.callback(self._end)
            self._options: dict[str, Any] = {"base_url": "http://localhost", "trust_env": False}
            self._options["headers"] = {"Authorization": f"Bearer {key}"}
            # What its cache has room for, which may be less than the model's.
            self.context: int = self._wait_until_ready()["max_model_len"]
            # A kept connection may be closed by the server just as it is used again.
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
            transport = httpx.AsyncHTTPTransport(uds=str(self.socket), limits=limits)
            self._client = httpx.AsyncClient(transport=transport, timeout=None, **self._options)
            self._deadlines: set[asyncio.Timeout] = set()
            self._cleanup = cleanup.pop_all()

    async def post(self, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        """Cancelling it closes the connection, at which vLLM drops the request."""
        try:
            response = await self._while_it_answers(self._client.post(path, json=body))
        except TimeoutError:
            raise await asyncio.to_thread(
                self._failure, f"vLLM gave no answer in {ANSWER_SECONDS // 60} minutes"
            ) from None
        except httpx.TransportError:
            raise await asyncio.to_thread(self._failure, "vLLM stopped during the run") from None
        if response.is_server_error:
            raise await asyncio.to_thread(self._failure, "vLLM failed during the run", _message_of(response))
        if not response.is_success:
            raise SamplerFailure(f"vLLM refused a request: {_clause(_message_of(response))}.")
        return response

    async def _while_it_answers(self, request: Awaitable[httpx.Response]) -> httpx.Response:
        async with asyncio.timeout(ANSWER_SECONDS) as own:
            self._deadlines.add(own)
            try:
                response = await request
            finally:
                self._deadlines.remove(own)
        for other in self._deadlines:
            if not other.expired():
                other.reschedule(asyncio.get_running_loop().time() + ANSWER_SECONDS)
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

    def _wait_until_ready(self) -> dict[str, Any]:
        """Returns what it says of its model."""
        deadline = time.monotonic() + START_SECONDS
        while self._exit_status(0.25) is None:
            transport = httpx.HTTPTransport(uds=str(self.socket))
            with suppress(httpx.TransportError), httpx.Client(transport=transport, **self._options) as client:
                if (models := client.get("/v1/models")).is_success:
                    return models.json()["data"][0]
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


def _message_of(response: httpx.Response) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(response.json()["error"]["message"])
    return response.text or response.reason_phrase


def _clause(text: str) -> str:
    return " ".join(text.split())[:400].rstrip(".")
