"""Environments of the verifiers library, in both of its interfaces."""

from typing import Any

from pydantic import Field

from environments.adapters.samples import SampleAdapter, SampleOptions


class VerifiersOptions(SampleOptions):
    # These are for a taskset. The first are its `args` that give the tasks to hold out, such as `split = "test"`.
    held_out_args: dict[str, Any] | None = None
    # Its `[env]` table, as verifiers has it.
    env: dict[str, Any] = {}
    # How many are taken of one that never ends.
    most_tasks: int = Field(default=2000, ge=1, le=1_000_000)
    # Each open episode has a process or two.
    sessions: int = Field(default=16, ge=1, le=1024)


ADAPTER = SampleAdapter(
    name="verifiers",
    environment="environments.adapters.verifiers.adapter:Verifiers",
    package="verifiers",
    judge="environment",
    settings_model=VerifiersOptions,
)
