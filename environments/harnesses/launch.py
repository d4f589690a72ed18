"""Starts a harness in a sandbox, pointed at the policy."""

import math
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from environments.harnesses.definition import fill
from environments.harnesses.install import Installed
from environments.harnesses.sandbox import HOME, Finished, Sandbox, Watch

MODEL = "policy"
SOCKET_NAME = "socket"
PORT = 18400
_SOCKET_FOLDER = "/heldout/policy"
_BRIDGES = "/heldout/bridge"
_INSTRUCTION = f"{HOME}/.instruction"


@dataclass(frozen=True)
class Window:
    """What the model can read and write in one call, in tokens."""

    context: int
    reply: int


def mounts_for(program: Installed, socket_folder: Path) -> dict[str, Path]:
    # A program keeps its own path, because its scripts name it.
    bridges = Path(__file__).parent / "bridge"
    return {str(program.folder): program.folder, _SOCKET_FOLDER: socket_folder, _BRIDGES: bridges}


def run_harness(
    program: Installed,
    sandbox: Sandbox,
    instruction: str,
    env: Mapping[str, str],
    key: str,
    window: Window,
    watch: Watch,
) -> Finished:
    """`key` names the rollout to the proxy, and `watch` keeps its time."""
    harness = program.harness
    values = {
        "install": str(program.folder),
        "home": HOME,
        "arch": "arm64" if platform.machine() == "aarch64" else "x64",
        "url": f"http://127.0.0.1:{PORT}",
        "key": key,
        "model": MODEL,
        "context_tokens": str(window.context),
        "reply_tokens": str(window.reply),
        "instruction": instruction,
    }
    files = {f"{HOME}/{path}": fill(content, values).encode() for path, content in harness.files.items()}
    in_words = any("${instruction}" in word for word in harness.command)
    sandbox.write(files | {_INSTRUCTION: b"" if in_words else instruction.encode()})
    command = [*_bridge(program), str(PORT), f"{_SOCKET_FOLDER}/{SOCKET_NAME}", _INSTRUCTION]
    return sandbox.run(
        [*command, *fill(harness.command, values)], math.inf, {**env, **fill(harness.env, values)}, watch
    )


def _bridge(program: Installed) -> list[str]:
    """An image need hold no interpreter, so the bridge runs on the harness's own."""
    if program.harness.package.manager == "npm":
        return [f"{program.folder}/bin/node", f"{_BRIDGES}/bridge.js"]
    return [f"{program.folder}/bin/python", "-I", "-S", f"{_BRIDGES}/bridge.py"]
