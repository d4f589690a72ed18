"""Harbor's environments at E2B, Daytona and Modal. Each is paid for before it starts, and has a time to live."""

import asyncio
import base64
import hashlib
import json
import math
import os
import tarfile
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx
from harbor.environments.daytona import DaytonaEnvironment
from harbor.environments.e2b import E2BEnvironment
from harbor.environments.modal import ModalEnvironment
from harbor.models.trial.config import ResourceMode

from environments.harbor.host.messages import INBOX, SCRATCH, SPOOL
from environments.harbor.host.session import Confined, Refused, current
from runs.runtimes.cloud import MODAL_APP, RUN_TAG, SANDBOXES, Booking, delete_sandboxes, session_prefix

# Beyond the agent's own time: for the start, the waits for the model, and the tests.
SPARE_SECONDS = 1800
MAX_REQUEST_BYTES = 48 * 1024 * 1024
COPY_SECONDS = 600
_TAKE_REQUEST = f"""
for _ in {{1..400}}; do
  for path in {SPOOL}/*.request; do [ -e "$path" ] && {{ head -c {MAX_REQUEST_BYTES} "$path"; rm "$path"; exit; }}; done
  sleep 0.05
done
"""


def _lifetime() -> int:
    """In seconds, and whole minutes."""
    return math.ceil((current.get().request.seconds + SPARE_SECONDS) / 60) * 60


class _Metered(Confined):
    _archives: dict[Path, Path] = {}
    _archiving = asyncio.Lock()
    _booking: asyncio.Future[str] | None = None
    _began: float | None = None

    def __init__(self, *args: Any, session_id: str, **options: Any) -> None:
        # E2B takes no label from Harbor, so there the run is found by the start of this name.
        self._name = session_prefix(current.get().settings.run_id) + session_id.removeprefix("heldout-")[:44]
        super().__init__(*args, session_id=self._name, **options)

    async def open(self, is_composed: bool) -> None:
        if is_composed:
            raise Refused("It has several containers, which Heldout runs only in the Docker sandbox.")
        request = self.session.request
        booking = Booking(trial=request.name, cpus=request.cpus, memory_mb=request.memory_mb, seconds=_lifetime())
        # A booking that is made after the trial was cancelled must still be given back.
        self._booking = asyncio.ensure_future(self._ask_gateway("POST", booking.model_dump_json()))
        await asyncio.shield(self._booking)
        self._began = time.monotonic()

    async def close(self, stop: Callable[[bool], Awaitable[None]]) -> None:
        """Harbor only logs a deletion that fails. The bill is cut to the time used once the provider lists nothing."""
        if not self._booking:
            return
        key, seconds = await self._booking, float(_lifetime() if self._began else 0)
        try:
            if self._began:
                await stop(True)
                await delete_sandboxes(self.session.settings.sandbox, self.session.settings.run_id, self._name)
                seconds = time.monotonic() - self._began
        finally:
            await self._ask_gateway("DELETE", json.dumps([key, seconds]))

    async def _ask_gateway(self, method: str, content: str) -> str:
        if not (gateway := self.session.settings.gateway):
            raise Refused("A cloud sandbox starts only within a run, whose limit pays for it.")
        async with httpx.AsyncClient(timeout=None, trust_env=False, verify=False) as client:
            response = await client.request(method, f"{gateway}/{SANDBOXES}", content=content)
        if not response.is_success:
            raise Refused(response.text)
        return response.text

    async def bring_mounts(self: Any) -> None:
        request = self.session.request
        for target, source in request.mounts.items():
            if target != INBOX and source != request.policy.parent:
                async with self._archiving:
                    if source not in self._archives:
                        self._archives[source] = await asyncio.to_thread(_archive, source, target)
                await self._unpack(self._archives[source])

    async def _unpack(self: Any, archive: Path) -> None:
        await self.upload_file(archive, there := f"{SCRATCH}.tar.gz")
        command = f"rm -rf {INBOX}; tar -xzf {there} -C / && rm {there}"
        if (done := await self.exec(command, timeout_sec=COPY_SECONDS, user="root")).return_code != 0:
            raise Refused(f"The harness could not be unpacked in the sandbox: {done.stderr or done.stdout}")

    @asynccontextmanager
    async def reaching_policy(self) -> AsyncIterator[None]:
        """The sandbox cannot call the worker, so the worker fetches its requests."""
        request = self.session.request
        assert request.policy
        await self._unpack(inbox := _archive(request.mounts[INBOX], INBOX))
        inbox.unlink()
        folder = os.open(request.policy.parent, os.O_RDONLY)
        transport = httpx.AsyncHTTPTransport(uds=f"/proc/self/fd/{folder}/{request.policy.name}", verify=False)
        try:
            async with httpx.AsyncClient(transport=transport, timeout=None) as client, asyncio.TaskGroup() as group:
                fetching = group.create_task(self._fetch_requests(client))
                yield
                fetching.cancel()
        finally:
            os.close(folder)

    async def _fetch_requests(self: Any, client: httpx.AsyncClient) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                if taken := (await self.exec(_TAKE_REQUEST, cwd="/", timeout_sec=COPY_SECONDS)).stdout:
                    group.create_task(self._forward(client, json.loads(taken)))

    async def _forward(self: Any, client: httpx.AsyncClient, asked: dict[str, Any]) -> None:
        headers = {name: value for name, value in asked["headers"].items() if name.lower() != "transfer-encoding"}
        content = base64.b64decode(asked["body"])
        response = await client.request(
            asked["method"], f"http://policy{asked['path']}", headers=headers, content=content
        )
        answer = {
            "status": response.status_code,
            "type": response.headers.get("content-type", ""),
            "body": response.text,
        }
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump(answer, file)
            file.flush()
            Path(file.name).chmod(0o644)
            await self.upload_file(file.name, f"{SPOOL}/{int(asked['id'])}.response")


def _archive(source: Path, target: str) -> Path:
    with (
        tempfile.NamedTemporaryFile(delete=False) as file,
        tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as tar,
    ):
        tar.add(source, target.lstrip("/"))
    return Path(file.name)


class E2B(_Metered, E2BEnvironment):
    def __init__(self, *args: Any, environment_name: str, **options: Any) -> None:
        # A template has its size built in, and Harbor finds one by this name and a hash of the environment.
        name = f"heldout-{options['override_cpus']}x{options['override_memory_mb']}"
        super().__init__(*args, environment_name=name, sandbox_timeout_secs=_lifetime(), **options)

    @property
    def environment_id(self) -> str:
        """Harbor leaves the image out of its hash if the task has files too."""
        return hashlib.sha256(f"{super().environment_id} {self.task_env_config.docker_image}".encode()).hexdigest()


class Daytona(_Metered, DaytonaEnvironment):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, labels={RUN_TAG: current.get().settings.run_id}, **options)

    async def _create_sandbox(self, params: Any, *args: Any, **options: Any) -> None:
        params.ttl_minutes = _lifetime() // 60
        await super()._create_sandbox(params, *args, **options)


class Modal(_Metered, ModalEnvironment):
    def __init__(self, *args: Any, **options: Any) -> None:
        # Modal bills for what a sandbox uses beyond its request, unless that is its limit too.
        options |= dict.fromkeys(("cpu_enforcement_policy", "memory_enforcement_policy"), ResourceMode.GUARANTEE)
        labels = {RUN_TAG: current.get().settings.run_id}
        super().__init__(*args, app_name=MODAL_APP, labels=labels, sandbox_timeout_secs=_lifetime(), **options)
