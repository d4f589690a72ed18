"""Starts a harness in a sandbox, pointed at the policy."""

import json
import math
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from environments.harbor.host.messages import SPOOL
from environments.harnesses.definition import fill
from environments.harnesses.install import Installed
from environments.harnesses.sandbox import Finished, Sandbox, Turn, Watch

MODEL = "policy"
SOCKET_NAME = "socket"
PORT = 18400
SOCKET_FOLDER = "/heldout/policy"
_BRIDGES = "/heldout/bridge"


@dataclass(frozen=True)
class Window:
    """What the model can read and write in one call, in tokens."""

    context: int
    reply: int


def mounts_for(program: Installed, socket_folder: Path) -> dict[str, Path]:
    # A program keeps its own path, because its scripts name it.
    bridges = Path(__file__).parent / "bridge"
    return {str(program.folder): program.folder, SOCKET_FOLDER: socket_folder, _BRIDGES: bridges}


def run_harness(program: Installed, sandbox: Sandbox, turn: Turn, key: str, window: Window, watch: Watch) -> Finished:
    """`key` names the rollout to the proxy, and `watch` keeps its time."""
    harness, home = program.harness, sandbox.home
    words = [*harness.command, *(harness.mcp_arguments if turn.mcp_servers else ())]
    instruction = _instruction(turn, lists_servers=not harness.mcp_arguments)
    values = {
        "install": str(program.folder),
        "home": home,
        "arch": "arm64" if platform.machine() == "aarch64" else "x64",
        "url": f"http://127.0.0.1:{PORT}",
        "key": key,
        "model": MODEL,
        "context_tokens": str(window.context),
        "reply_tokens": str(window.reply),
        "instruction": instruction,
        "mcp_config": json.dumps({"mcpServers": {each["name"]: _server(each) for each in turn.mcp_servers}}),
    }
    files = {f"{home}/{path}": fill(content, values).encode() for path, content in harness.files.items()}
    given, in_words = f"{home}/.instruction", any("${instruction}" in word for word in words)
    sandbox.write(files | {given: b"" if in_words else instruction.encode()})
    command = [*_bridge(program, sandbox), given, *fill(words, values)]
    return sandbox.run(command, math.inf, {**turn.env, **fill(harness.env, values)}, watch)


def _instruction(turn: Turn, lists_servers: bool) -> str:
    parts = [turn.instruction]
    if turn.mcp_servers and lists_servers:
        listed = (f"- {each['name']}: {json.dumps(_server(each))}" for each in turn.mcp_servers)
        parts.append("\n".join(["You can call these MCP servers:", *listed]))
    if turn.skills_dir:
        parts.append(f"Your skills are in {turn.skills_dir}. Each is a folder with a SKILL.md.")
    return "\n\n".join(parts)


def _server(declared: Mapping[str, Any]) -> dict[str, Any]:
    """In the form that MCP clients' configuration files share."""
    transport = declared.get("transport", "sse").removeprefix("streamable-")
    return {"type": transport} | {
        key: declared[key] for key in ("url", "command", "args", "headers") if declared.get(key)
    }


def _bridge(program: Installed, sandbox: Sandbox) -> list[str]:
    """An image need hold no interpreter, so the bridge runs on the harness's own."""
    name, way = ("spool", SPOOL) if sandbox.is_remote else ("bridge", f"{SOCKET_FOLDER}/{SOCKET_NAME}")
    if program.harness.package.manager == "npm":
        return [f"{program.folder}/bin/node", f"{_BRIDGES}/{name}.js", str(PORT), way]
    return [f"{program.folder}/bin/python", "-I", "-S", f"{_BRIDGES}/{name}.py", str(PORT), way]
