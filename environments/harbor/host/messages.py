"""What a job and Harbor's process say to each other, as lines of JSON.

A trial is a `TrialRequest` and, at last, an `Ended`. Between them each step of a harness is `Started`, any number of
`Launch` and `Exited`, and "done". The word "end" kills the command that is running.
"""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

INBOX = "/heldout/inbox"
# Heldout's own files in a sandbox.
SCRATCH = "/tmp/.heldout"
# Where a harness in the cloud leaves its requests for the policy.
SPOOL = f"{SCRATCH}/spool"


class Settings(BaseModel):
    sandbox: str
    run_id: str
    secrets: list[str]
    gateway: str | None
    build_network: str


class TrialRequest(BaseModel):
    name: str
    # It has the task in `task`. For one that Heldout made, the settings are in `task.json` and what the agent is to
    # find is in `files`.
    folder: Path
    agent: Literal["oracle", "nop", "harness"]
    # Folders of the host, by where the sandbox sees them.
    mounts: dict[str, Path]
    # The capture proxy's socket.
    policy: Path | None
    # To be made, for a task that Heldout made.
    workdir: str | None
    may_build: bool
    networked: bool
    keeps_processes: bool
    seconds: int
    cpus: int
    memory_mb: int
    processes: int


class Started(BaseModel):
    step: int
    home: str
    mcp_servers: list[dict[str, Any]]


class Launch(BaseModel):
    words: list[str]
    env: dict[str, str]


class Exited(BaseModel):
    code: int = 0
    output: str = ""
    failure: str | None = None


class Ended(BaseModel):
    rewards: dict[str, float] | None = None
    # Why the tests gave none, and why the trial could not be held.
    no_reward: str | None = None
    failure: str | None = None
    output: str = ""
    solution_code: int = 0
    solution_output: str = ""
    left_processes: bool = False


_KINDS: dict[str, type[BaseModel]] = {
    kind.__name__: kind for kind in (Settings, TrialRequest, Started, Launch, Exited, Ended)
}


def encode(message: BaseModel | str) -> bytes:
    parts = [message, None] if isinstance(message, str) else [type(message).__name__, message.model_dump()]
    return json.dumps(parts, default=str).encode() + b"\n"


def decode(line: bytes) -> Any:
    kind, fields = json.loads(line)
    return kind if fields is None else _KINDS[kind].model_validate(fields)
