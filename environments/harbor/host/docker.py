"""Harbor's Docker environment, with Heldout's limits and labels, and no way out but the filtering proxy."""

import asyncio
import json
import os
import re
import socket
import sys
import tempfile
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from harbor.environments.base import ExecResult
from harbor.environments.docker.docker import DockerEnvironment

from environments.harbor.host.session import Confined, Refused
from environments.harbor.network import ANY_HOST, task_proxy
from runs.runtimes.environment import PROXIES, RUN_LABEL, TRIAL_LABEL

REPOSITORY = "heldout-task"
KEPT_BYTES = 256 * 1024
PROXY, PROXY_PORT = "heldout-proxy", 3128
# The proxy's service only opens a port on the task's networks, and hands us the socket. So its image is empty.
_OPEN_PORT = f"""
import signal, socket
with socket.socket(socket.AF_UNIX) as host, socket.create_server(("", {PROXY_PORT}), backlog=256) as listener:
    host.connect("/heldout/socket")
    socket.send_fds(host, [b"."], [listener.fileno()])
signal.pause()
"""
# With no address on the bridge, the host's own servers cannot be reached from it either.
_CLOSED = {"internal": True, "driver": "bridge", "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"}}
# A name that the task has put in /etc/hosts is its own affair, as it would be without a proxy.
_WITHOUT_OWN_HOSTS = (
    '{ while read -r _ names; do for name in ${names%%#*}; do no_proxy+=",$name"; done; done </etc/hosts; } '
    "2>/dev/null; export no_proxy NO_PROXY=$no_proxy\n"
)
_ON_THE_HOST = ("privileged", "devices", "device_cgroup_rules", "gpus", "security_opt", "use_api_socket", "provider")
_NAMESPACES = ("network_mode", "pid", "ipc", "uts", "userns_mode", "cgroup")
_HARMLESS = {"NET_ADMIN", "NET_RAW", "NET_BIND_SERVICE", "SYS_PTRACE", "SYS_NICE", "IPC_LOCK"}
# What Docker's own commands, and the programs that they start, would act on.
_OF_THE_HOST = re.compile(
    r"(LD|DOCKER|COMPOSE|BUILDX|BUILDKIT|GIT|SSH|SSL|XDG|OTEL)_.*|.*_PROXY|GCONV_PATH|BASH_ENV", re.I
)


class Docker(Confined, DockerEnvironment):
    # The images that this process has built or made. It keeps them, so that every phase of a run has the same.
    _ready: set[str] = set()
    _making_proxy = asyncio.Lock()
    _overrides: Path | None = None
    _has_proxy = False

    @staticmethod
    def _requires_egress_control(**_: object) -> bool:
        """Harbor's own control is a container that may change the firewall, and lets a public task reach anything."""
        return False

    @property
    def capabilities(self) -> Any:
        names = [name for name in type(super().capabilities).model_fields if "network" in name or "internet" in name]
        return super().capabilities.model_copy(update=dict.fromkeys(names, True))

    async def _apply_network_policy(self, network_policy: object) -> None:
        """The proxy reads the policy at each connection."""

    @property
    def _docker_compose_paths(self) -> list[Path]:
        return [*super()._docker_compose_paths, *filter(None, [self._overrides])]

    def _compose_env_vars(self, include_os_env: bool = True) -> dict[str, str]:
        """Harbor runs `docker` on the host with the task's variables, so that its PATH would choose the program.

        Only a Compose file of the task's own needs them, or a `.env` beside it.
        """
        ours = (dict(os.environ) if include_os_env else {}) | self._compose_infra_env_vars()
        if not self._uses_compose:
            return ours | {"COMPOSE_DISABLE_ENV_FILE": "true"}
        given = super()._compose_env_vars(include_os_env=False)
        return {name: value for name, value in given.items() if not _OF_THE_HOST.fullmatch(name)} | ours

    def _startup_env(self) -> dict[str, str]:
        """They go in a Compose file, where `$NAME` would be the worker's variable."""
        return {name: value.replace("$", "$$") for name, value in super()._startup_env().items()}

    async def open(self, is_composed: bool) -> None:
        # Harbor builds one image of a name at a time, and every task's folder has the same name here.
        self.environment_name = self.environment_id
        self._opened = ExitStack()
        self._folder = Path(self._opened.enter_context(tempfile.TemporaryDirectory()))
        self._has_proxy = any(map(_hosts, (self.network_policy, *self._phase_network_policies)))
        self._use_prebuilt = bool(self.task_env_config.docker_image)
        model: dict[str, Any] = {"services": {"main": {"build": not self._use_prebuilt}}}
        if is_composed:
            await self._run_docker_compose_command(["config", "--format=json", f"--output={self._folder}/model"])
            _refuse_the_host(model := json.loads((self._folder / "model").read_text()), self.environment_dir.parent)
        request = self.session.request
        labels = {RUN_LABEL: self.session.settings.run_id, TRIAL_LABEL: request.name}
        networks = list(model.get("networks", ["default"] * self._has_proxy))
        services = {name: self._confined(name, model) for name in model["services"]}
        # A separate verifier's session has another ending.
        if request.agent == "harness" and self.session_id.endswith("__env"):
            services["main"]["volumes"] = _read_only(request.mounts)
        if not networks:
            services["main"] |= {"network_mode": "none", "dns": []}
        if self._has_proxy:
            services[PROXY] = await self._proxy_service(networks)
        for service in services.values():
            service |= {"labels": labels, "stop_grace_period": "0s", "logging": {"driver": "none"}}
        overrides = {
            "services": services,
            "networks": {name: _CLOSED | self._own(name, labels) for name in networks},
            "volumes": {name: self._own(name, labels) for name in model.get("volumes", ())},
        }
        self._overrides = self._folder / "overrides.json"
        self._overrides.write_text(json.dumps(overrides))

    def _own(self, name: str, labels: dict[str, str]) -> dict[str, Any]:
        """With a name that the task had fixed, the trials of a group would share it."""
        return {"name": f"{self.session_id}_{name}", "labels": labels}

    def _confined(self, name: str, model: dict[str, Any]) -> dict[str, Any]:
        request, service = self.session.request, model["services"][name]
        cpus, memory = self._effective_cpus, f"{request.memory_mb}m"
        # Where there is no proxy these are empty, or Docker would add the operator's, with their passwords.
        variables = dict.fromkeys(PROXIES, "")
        if self._has_proxy:
            variables |= dict.fromkeys(
                ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), f"http://{PROXY}:{PROXY_PORT}"
            )
            variables |= dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(["localhost", "127.0.0.1", *_names(model)]))
        confined = {
            "container_name": f"{self.session_id}-{name}-1",
            "cap_drop": ["MKNOD"],
            "cpus": cpus,
            "mem_limit": memory,
            "memswap_limit": memory,
            "pids_limit": request.processes,
            "deploy": {"resources": {"limits": {"cpus": str(cpus), "memory": memory, "pids": request.processes}}},
            "environment": variables,
        }
        if "network_mode" not in service:
            # An older engine would pass on the names that it does not know, even from a closed network.
            confined["dns"] = ["127.0.0.1"]
        if own_name := service.get("container_name"):
            confined["networks"] = {network: {"aliases": [own_name]} for network in service.get("networks", ())}
        if service.get("build"):
            network = self.session.settings.build_network
            tag = f"{REPOSITORY}:{self.environment_id}-{name}"
            confined |= {
                "image": tag,
                "pull_policy": "never",
                "build": {"network": "default" if network == "bridge" else network},
            }
        return confined

    async def _proxy_service(self, networks: list[str]) -> dict[str, Any]:
        async with self._making_proxy:
            if PROXY not in self._ready:
                (empty := self._folder / "empty.tar").write_bytes(bytes(1024))
                script = 'docker image inspect "$1" >/dev/null 2>&1 || docker import "$2" "$1" >/dev/null'
                await (await asyncio.create_subprocess_exec("sh", "-c", script, "sh", PROXY, empty)).wait()
                self._ready.add(PROXY)
        (shared := self._folder / "proxy").mkdir()
        self._handover = self._opened.enter_context(socket.socket(socket.AF_UNIX))
        # A socket's address has room for 107 bytes, and a run's folder may have a longer path.
        self._opened.callback(os.close, opened := os.open(shared, os.O_RDONLY))
        self._handover.bind(f"/proc/self/fd/{opened}/socket")
        self._handover.listen()
        self._handover.setblocking(False)
        system = [path for path in (sys.base_prefix, "/lib", "/lib64", "/usr/lib") if Path(path).exists()]
        return {
            "image": PROXY,
            "pull_policy": "never",
            "entrypoint": [sys.executable, "-I", "-S", "-c", _OPEN_PORT],
            "volumes": _read_only({"/heldout": shared} | {path: Path(path) for path in system}),
            "networks": networks,
            "dns": ["127.0.0.1"],
            "cap_drop": ["ALL"],
            "cap_add": ["DAC_OVERRIDE"],
        }

    async def _start_proxy(self) -> None:
        """Before the task's services, which may download something as they start."""
        await super()._run_docker_compose_command(["up", "--detach", PROXY])
        with (await asyncio.get_running_loop().sock_accept(self._handover))[0] as channel:
            channel.setblocking(True)
            listener = socket.socket(fileno=(await asyncio.to_thread(socket.recv_fds, channel, 1, 1))[1][0])
        self._opened.enter_context(listener)
        self._opened.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(
            target=task_proxy(lambda: _hosts(self.network_policy)).serve, args=[listener], daemon=True
        ).start()

    async def _run_docker_compose_command(self, command: list[str], *args: Any, **options: Any) -> Any:
        is_built = self.environment_id in self._ready
        # Harbor first takes down what an earlier trial of the same name has left, and ours have new names.
        if command == ["down", "--remove-orphans"] or (command == ["build"] and is_built):
            return ExecResult(return_code=0)
        if command[0] == "up" and self._has_proxy:
            await self._start_proxy()
        done = await super()._run_docker_compose_command(command, *args, **options)
        if command == ["build"]:
            self._ready.add(self.environment_id)
        return done

    @staticmethod
    async def _collect_buffered_output(
        process: Any, *, timeout_sec: int | None, stdin_data: bytes | None = None
    ) -> Any:
        """Harbor's own keeps all that a task's command prints, however much that is."""
        if stdin_data is not None:
            process.stdin.write(stdin_data)
            process.stdin.close()
        kept = b""
        try:
            async with asyncio.timeout(timeout_sec or None):
                while chunk := await process.stdout.read(KEPT_BYTES):
                    kept = (kept + chunk)[-KEPT_BYTES:]
                code = await process.wait()
        except TimeoutError:
            raise RuntimeError(f"A command timed out after {timeout_sec} seconds.") from None
        finally:
            # A container that a cancelled command went on to start would come after the others were taken down.
            await DockerEnvironment._terminate_process(process)
        return ExecResult(stdout=kept.decode(errors="replace") or None, return_code=code)

    async def exec(self, command: str, *args: Any, **options: Any) -> Any:
        return await super().exec(_WITHOUT_OWN_HOSTS * self._has_proxy + command, *args, **options)

    async def close(self, stop: Callable[[bool], Awaitable[None]]) -> None:
        # Without our overrides nothing was started, and Compose must not act on the task's own file.
        if self._overrides:
            await stop(True)
        with suppress(AttributeError, OSError):
            self._opened.close()

    async def bring_mounts(self) -> None:
        """They are mounted."""

    @asynccontextmanager
    async def reaching_policy(self) -> AsyncIterator[None]:
        yield


def _read_only(mounts: dict[str, Path]) -> list[dict[str, Any]]:
    return [{"type": "bind", "source": str(path), "target": at, "read_only": True} for at, path in mounts.items()]


def _hosts(policy: Any) -> list[str]:
    return [ANY_HOST] if policy.network_mode == "public" else list(policy.allowed_hosts)


def _names(model: dict[str, Any]) -> list[str]:
    """All by which the services may call each other."""
    names = []
    for name, service in model["services"].items():
        aliases = [alias for each in service.get("networks", {}).values() for alias in (each or {}).get("aliases", ())]
        names += [name, *aliases, *filter(None, map(service.get, ("hostname", "container_name")))]
    return names


def _refuse_the_host(model: dict[str, Any], task: Path) -> None:
    """A published Compose file is someone else's, even where the operator has imported it."""
    asked = []
    for service in model["services"].values():
        asked += [key for key in _ON_THE_HOST if service.get(key)]
        asked += [
            key
            for key in _NAMESPACES
            if service.get(key, "none").partition(":")[0] not in ("none", "service", "private", "shareable")
        ]
        asked += [name for name in service.get("cap_add", ()) if name.removeprefix("CAP_") not in _HARMLESS]
        binds = [each["source"] for each in service.get("volumes", ()) if each["type"] == "bind"]
        # The folder above the task is the trial's own, where Harbor's log folders are.
        asked += [
            f"the folder {path}" for path in binds if not Path(path).resolve().is_relative_to(task.parent.resolve())
        ]
        asked += ["volumes_from"] * any(each.startswith("container:") for each in service.get("volumes_from", ()))
    for kind in ("networks", "volumes"):
        asked += [
            f"{kind} of the host"
            for each in model.get(kind, {}).values()
            if each.get("external") or each.get("driver_opts")
        ]
    for each in (*model.get("secrets", {}).values(), *model.get("configs", {}).values()):
        asked += [
            f"the file {path}"
            for path in filter(None, [each.get("file")])
            if not Path(path).resolve().is_relative_to(task.resolve())
        ]
    if asked:
        raise Refused(
            f"Its Compose file asks for what would reach the worker's host: {', '.join(dict.fromkeys(asked))}."
        )
