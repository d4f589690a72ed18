"""What a recipe says about any environment server."""

from typing import Annotated, Literal

from pydantic import Field

from environments.adapters.hosts import HOSTS_VARIABLE, AddressRefused, allowed_address
from environments.adapters.options import Options
from environments.episodes import EnvironmentFailure, Traits
from runs.runtimes.environment import inherited

# A start or a step is a few requests, each with its own time limit.
REQUESTS_PER_CALL = 4


class ServerOptions(Options):
    url: str
    # The most episodes to open at once.
    sessions: Annotated[int, Field(ge=1, le=256)] = 8
    timeout_seconds: Annotated[float, Field(gt=0, le=3600)] = 60
    # The total reward that passes. Without it an attempt is `scored`, since no threshold is ever guessed.
    pass_at: float | None = None
    # The tool that takes a reply with no tool call, as its one argument.
    answer_tool: str | None = None
    # The fields that tell apart tasks with one prompt.
    hidden: list[str] = []
    # What each of the server's splits is for, where their types do not say it. Others are not used.
    splits: dict[str, Literal["training", "held_out", "by_content"]] | None = None
    deterministic: bool = False

    def traits(self) -> Traits:
        try:
            allowed_address(self.url)
        except AddressRefused as refusal:
            raise EnvironmentFailure(str(refusal)) from None
        return Traits(
            deterministic=self.deterministic,
            needs_network=True,
            concurrency=self.sessions,
            capacity=self.sessions,
            timeout_seconds=max(30, REQUESTS_PER_CALL * self.timeout_seconds),
            variables=inherited(HOSTS_VARIABLE),
        )
