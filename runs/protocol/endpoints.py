"""Chat with an endpoint, which is an OpenAI-compatible server that a team has added.

A job holds no key and no money. It asks its supervisor's gateway, which holds both.
"""

import os
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    import httpx

PREFIX = "endpoint:"
# The gateway's address, with the job's password in its path.
GATEWAY_VARIABLE = "HELDOUT_GATEWAY"
# How many requests of one run are under way at once.
CONCURRENCY = 16
LIMIT_STATUS, FAILURE_STATUS = 402, 502


def endpoint_name(model: str) -> str | None:
    """The NAME of `endpoint:NAME`."""
    return model.removeprefix(PREFIX) if model.startswith(PREFIX) else None


class EndpointSpec(BaseModel):
    """An endpoint as it was at a launch, without its key. Prices are in dollars for a million tokens."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    url: str
    model: str
    input_price: Decimal
    output_price: Decimal

    def cost_of(self, prompt_tokens: int, completion_tokens: int) -> Decimal:
        return (prompt_tokens * self.input_price + completion_tokens * self.output_price) / 1_000_000


class ChatRequest(BaseModel):
    messages: list[dict[str, Any]]
    max_tokens: int
    temperature: float = 0.0
    tools: list[dict[str, Any]] = []
    # A JSON Schema that the reply should follow. Not every server enforces one.
    reply_schema: dict[str, Any] | None = None


class ChatReply(BaseModel):
    text: str
    tool_calls: list[Any] = []
    truncated: bool = False
    # None if the server reported none. The request then costs the most that it could have.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    # With that of any earlier try that may have been billed.
    cost: Decimal = Decimal(0)
    # Of the try that was answered.
    seconds: float = 0
    # True if the server takes no temperature, and so sampled at its own.
    own_temperature: bool = False


class ChatFailed(Exception):
    """No reply could be had, so the attempt is an error. The message is a sentence."""


class LimitReached(Exception):
    """The request was not sent, because it could have cost more than is left. The message is a sentence."""


# Takes a model, such as `endpoint:NAME`. It blocks, and may be called from many threads.
Chat = Callable[[str, ChatRequest], ChatReply]


def chat(model: str, request: ChatRequest) -> ChatReply:
    """For a job, and an endpoint in its `RunSpec.endpoints`. After `LimitReached`, the run is being stopped."""
    import httpx

    try:
        response = gateway("POST", endpoint_name(model) or "", request.model_dump_json())
    except httpx.HTTPError as error:
        raise ChatFailed(f"The run's gateway to {model} did not answer ({type(error).__name__}).") from None
    if response.is_success:
        return ChatReply.model_validate_json(response.content)
    raise (LimitReached if response.status_code == LIMIT_STATUS else ChatFailed)(response.text)


def worker_price() -> Decimal:
    """What an hour of this run costs, for a job that compares its own model's cost with an endpoint's."""
    return Decimal(gateway("GET", "price").text)


def gateway(method: str, name: str, content: str | None = None) -> "httpx.Response":
    return _client().request(method, f"{os.environ[GATEWAY_VARIABLE]}/{name}", content=content)


@cache
def _client() -> "httpx.Client":
    import httpx

    # The gateway has the timeouts, and no proxy must come between.
    return httpx.Client(timeout=None, trust_env=False, limits=httpx.Limits(max_connections=CONCURRENCY))
