"""What a worker needs to execute a run, and the arithmetic between money and time.

Recipes and custom commands both become a `RunSpec`.
"""

import shlex
from decimal import ROUND_DOWN, Decimal
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from runs.protocol.endpoints import EndpointSpec
from runs.protocol.vocabulary import Runtime

# As the first word of a command, stands for the interpreter that runs the worker.
WORKER_PYTHON = "{python}"

PRECISION = Decimal("0.000001")
# SIGKILL comes this long before a limit, so that the last process is gone when the limit is reached.
KILL_MARGIN_SECONDS = 2
# And on a cluster this much earlier still, for the last reports and for the scheduler to take the nodes back.
CLUSTER_MARGIN_SECONDS = 10


def name_from_command(command: list[str]) -> str:
    """The name of a run that was given none."""
    line = command[2] if command[:2] == ["sh", "-c"] and len(command) == 3 else shlex.join(command)
    return " ".join(line.split())[:80] or "Custom run"


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class StoredFile(_Part):
    path: str
    key: str
    sha256: str
    size: int


class Code(_Part):
    """Either an archive in storage or a git repository."""

    archive: StoredFile | None = None
    git_url: str | None = None
    git_ref: str | None = None
    # Fetch it with no more reach than a sandbox has, though the job is a plain process.
    confined: bool = Field(default=False, exclude_if=lambda value: not value)


class Input(_Part):
    """Appears at `$HELDOUT_INPUTS/<name>`: files from storage, or a folder that the operator has named."""

    name: str
    files: list[StoredFile] = []
    folder: str | None = None
    origin: str = ""


class RunSpec(_Part):
    command: list[str]
    setup_command: list[str] | None = None
    runtime: Runtime = Runtime.PROCESS
    image: str | None = None
    gpus: int = 0
    memory_mb: int | None = None
    disk_mb: int | None = None
    env: dict[str, str] = {}
    secrets: list[str] = []
    code: Code | None = None
    inputs: list[Input] = []
    # The outputs of the run that this one resumes; they appear at `$HELDOUT_RESUME`.
    resume: list[StoredFile] | None = None
    outputs: list[str] = []
    grace_seconds: int = 30
    # A worker fits only if its labels hold all of these.
    requires: dict[str, str] = {}
    # Written, as JSON, to the file `$HELDOUT_SPEC`. The lifecycle does not read it.
    job: dict[str, Any] = {}
    # The kind of the sandboxes that the job opens itself. They are ended with it.
    rollout_runtime: Runtime | None = Field(default=None, exclude_if=lambda value: value is None)
    # The provider, if they are in the cloud. The job pays for each through its supervisor.
    cloud_sandbox: str | None = Field(default=None, exclude_if=lambda value: value is None)
    # Those that the job may chat with, through its supervisor.
    endpoints: list[EndpointSpec] = Field(default=[], exclude_if=lambda value: not value)
    # The run whose models the job holds. It gets what is said to them through its supervisor.
    chat_with: str | None = Field(default=None, exclude_if=lambda value: value is None)
    cluster: str | None = Field(default=None, exclude_if=lambda value: value is None)
    # Each has `gpus`.
    nodes: int = Field(default=1, exclude_if=lambda value: value == 1)

    @property
    def shortest_seconds(self) -> int:
        """One second of work, the grace period and the margins."""
        return shortest_run_seconds(self.grace_seconds) + CLUSTER_MARGIN_SECONDS * bool(self.cluster)

    @property
    def needs_gateway(self) -> bool:
        return bool(self.endpoints or self.chat_with or self.cloud_sandbox)


def cost_of(seconds: float | Decimal, price_per_hour: Decimal) -> Decimal:
    return (Decimal(seconds) * price_per_hour / 3600).quantize(PRECISION, ROUND_DOWN)


def seconds_bought(limit: Decimal, price_per_hour: Decimal) -> float | None:
    """None on a free worker, where money sets no deadline."""
    return float(limit * 3600 / price_per_hour) if price_per_hour else None


def shortest_run_seconds(grace_seconds: int) -> int:
    """One second of work, the grace period and the margin."""
    return 1 + grace_seconds + KILL_MARGIN_SECONDS


def money_text(amount: Decimal) -> str:
    """Cents always, and smaller digits only where there are any: 1.00, 0.0123."""
    whole, _, fraction = f"{amount.quantize(PRECISION):f}".partition(".")
    return f"{whole}.{fraction.rstrip('0').ljust(2, '0')}"
