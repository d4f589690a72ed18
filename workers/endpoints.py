"""The only code that calls endpoints. It holds their keys, retries, and keeps their cost within a limit.

The most that a request can cost is charged before it is sent, and corrected once the server has reported its usage.
So requests in flight, a crash and a server that reports nothing can overstate a bill, but cannot pass a limit.
"""

import json
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import ROUND_UP, Decimal
from typing import Any, TypeVar

import httpx2
import openai
import tenacity
from django.db import connection

from environments.adapters.hosts import ENDPOINT_HOSTS, AddressRefused, allowed_address
from recipes.actions.endpoints import Account
from runs.models import Charge
from runs.protocol.endpoints import ChatFailed, ChatReply, ChatRequest, EndpointSpec, LimitReached, endpoint_name
from runs.protocol.spec import PRECISION
from runs.protocol.text import storable
from runs.runtimes.environment import inherited
from runs.runtimes.masking import Masker
from teams.actions.secrets import reveal
from teams.keys import decrypt
from teams.models import Team
from teams.refusals import Conflict, Refused
from workers.outages import OUTAGES

T = TypeVar("T")

TIMEOUT = httpx2.Timeout(600, connect=10)
# The waits double from the first. A rate limit's tries span the minute in which most are counted.
FIRST_WAIT, LONGEST_WAIT = 0.5, 60
TRIES, RATE_LIMITED_TRIES = 6, 8
# What a chat template may add to a request's own bytes, each of which is at most one token.
TEMPLATE_TOKENS = 256
# Some servers bill a large image as nearly this many. Sound is allowed 100 tokens a second at the lowest rate.
IMAGE_TOKENS, AUDIO_BYTES_PER_TOKEN = 50_000, 25
MAX_TOKEN_COUNT = 2**31
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)


class _Retry(ChatFailed):
    def __init__(self, sentence: str, tries: int = TRIES, wait: float | None = None) -> None:
        super().__init__(sentence)
        self.tries, self.wait = tries, wait


@dataclass
class _Server:
    spec: EndpointSpec
    client: openai.OpenAI
    masker: Masker
    # The parameters that it has rejected.
    refuses: set[str] = field(default_factory=set)
    # The most by which it has exceeded a bound, as when it bills a hidden prompt. None until it has answered.
    excess: tuple[int, int] | None = None

    def bound(self, request: ChatRequest) -> tuple[int, int]:
        prompt = _size([request.messages, request.tools, request.reply_schema]) + TEMPLATE_TOKENS
        # A file's bytes say little about its tokens: a photo has millions, and a blank page a few hundred.
        for part in (
            part for each in request.messages if isinstance(each.get("content"), list) for part in each["content"]
        ):
            if part.get("type") in ("image_url", "input_audio"):
                size = _size(part)
                prompt += (IMAGE_TOKENS if part["type"] == "image_url" else size // AUDIO_BYTES_PER_TOKEN) - size
        more = self.excess or (0, 0)
        return prompt + more[0], request.max_tokens + more[1]

    def parameters(self, request: ChatRequest) -> dict[str, Any]:
        chosen: dict[str, Any] = {"temperature": request.temperature, "max_tokens": request.max_tokens}
        if request.tools:
            chosen["tools"] = request.tools
        if request.reply_schema:
            schema = {"name": "reply", "strict": True, "schema": request.reply_schema}
            chosen["response_format"] = {"type": "json_schema", "json_schema": schema}
        if "max_tokens" in self.refuses:
            chosen["max_completion_tokens"] = request.max_tokens
        return {name: value for name, value in chosen.items() if name not in self.refuses}

    def failure(self, error: openai.APIStatusError, sent: dict[str, Any]) -> ChatFailed:
        status, said = error.status_code, self.masker.sentence(error.response.text)
        opening = f"The endpoint {self.spec.name} answered {status}"
        if status in (401, 403):
            # Its words may hold a part of the key.
            return ChatFailed(f"{opening}: it does not accept the key.")
        if status < 400:
            return ChatFailed(f"{opening}, a redirect, which is not followed. Add it again with its final URL.")
        sentence = storable(f"{opening}: {' '.join(said.split())[:300].rstrip('.') or 'no reason given'}.")
        if status in (408, 409, 429) or status >= 500:
            asked = error.response.headers.get("retry-after", "")
            wait = min(int(asked), LONGEST_WAIT) if asked.isdecimal() else None
            return _Retry(sentence, RATE_LIMITED_TRIES if status == 429 else TRIES, wait)
        # Reasoning models take another name for the token limit and no temperature, and many servers take no schema.
        signs = {
            "max_tokens": "max_completion_tokens" in said and "support" in said,
            "temperature": "temperature" in said and "support" in said,
            "response_format": "response_format" in said or "schema" in said,
        }
        if rejected := {name for name, is_named in signs.items() if is_named and name in sent}:
            self.refuses |= rejected
            return _Retry(sentence, wait=0)
        return ChatFailed(sentence)


class MeteredChat:
    """A `Chat` with a team's endpoints. The constructor raises `Refused` if one cannot be used."""

    def __init__(self, team: Team, endpoints: Sequence[EndpointSpec], account: Account) -> None:
        self._servers = {spec.name: _connect(team, spec) for spec in endpoints}
        self._account = account
        # One thread, and so one connection to the database, however many requests are under way.
        self._books = ThreadPoolExecutor(1)
        self._settled = threading.Condition()
        self._in_flight: Counter[str] = Counter()
        # What rounding has charged beyond the exact cost, so that it does not add up over many small requests.
        self._overpaid: dict[str, Decimal] = defaultdict(Decimal)

    def __call__(self, model: str, request: ChatRequest) -> ChatReply:
        server = self._servers.get(endpoint_name(model) or "")
        if server is None:
            raise ChatFailed(f"{model} is not one of the endpoints that were named at the start.")
        costs: list[Decimal] = []
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Retry), stop=_is_spent, wait=_wait, reraise=True
        )
        try:
            reply = retrying(self._try, server, request, costs)
        except _Retry as failure:
            raise ChatFailed(f"{failure} It was tried {len(costs)} times.") from None
        return reply.model_copy(update={"cost": sum(costs)})

    def close(self) -> None:
        self._books.submit(lambda: connection.close())
        self._books.shutdown()
        for server in self._servers.values():
            server.client.close()

    def _try(self, server: _Server, request: ChatRequest, costs: list[Decimal]) -> ChatReply:
        bound, reserved, charge = self._reserve(server, request)
        sent, name, began = server.parameters(request), server.spec.name, time.monotonic()
        # None while it is not known what the server will bill.
        used: tuple[int, int] | None = None
        is_answered = False
        try:
            messages: Any = request.messages
            create = server.client.chat.completions.with_raw_response.create
            content = create(model=server.spec.model, messages=messages, **sent).content
            is_answered = True
            body = json.loads(server.masker.text(content))
            used = _usage(body)
            facts = {"seconds": time.monotonic() - began, "own_temperature": "temperature" not in sent}
            return _reply(name, body, used).model_copy(update=facts)
        except openai.APIStatusError as error:
            # After a proxy's timeout, the model behind it may well have done the work.
            used = None if error.status_code in (504, 524) else (0, 0)
            raise server.failure(error, sent) from None
        except openai.APIConnectionError as error:
            used = (0, 0) if isinstance(error.__cause__, _NEVER_SENT) else None
            raise _Retry(f"The endpoint {name} did not answer ({type(error.__cause__ or error).__name__}).") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ChatFailed(f"The endpoint {name} sent something that is not a chat completion.") from None
        finally:
            # Under one lock, or a request could be reserved between the first answer and what that has shown.
            with self._settled:
                if is_answered:
                    server.excess = server.excess or (0, 0)
                costs.append(self._settle(server, charge, reserved, bound, used))

    def _reserve(self, server: _Server, request: ChatRequest) -> tuple[tuple[int, int], Decimal, Charge]:
        name = server.spec.name
        with self._settled:
            while True:
                # Requests that cost money go singly until an answer has shown whether the server keeps to the bound.
                bound = server.bound(request)
                amount = server.spec.cost_of(*bound).quantize(PRECISION, ROUND_UP)
                if server.excess is not None or not (amount and self._in_flight[name]):
                    alone = not self._in_flight.total()
                    try:
                        charge = self._book(self._account.reserve, name, amount, alone)
                    except LimitReached:
                        if alone:
                            raise
                    except OUTAGES:
                        raise _Retry(f"A request to {name} could not be charged, as the database is away.") from None
                    else:
                        self._in_flight[name] += 1
                        return bound, amount, charge
                self._settled.wait()

    def _settle(
        self, server: _Server, charge: Charge, reserved: Decimal, bound: tuple[int, int], used: tuple[int, int] | None
    ) -> Decimal:
        name, cost = server.spec.name, reserved if used is None else server.spec.cost_of(*used)
        with self._settled:
            try:
                if used is not None:
                    if server.excess is not None:
                        over = [max(count - most, 0) for count, most in zip(used, bound, strict=True)]
                        server.excess = (server.excess[0] + over[0], server.excess[1] + over[1])
                    billed = max(cost - self._overpaid[name], Decimal(0)).quantize(PRECISION, ROUND_UP)
                    self._overpaid[name] += billed - cost
                    # Without the database, the reservation stands.
                    with suppress(*OUTAGES):
                        self._book(self._account.settle, charge, billed - reserved, *used)
            finally:
                self._in_flight[name] -= 1
                self._settled.notify_all()
        return cost

    def _book(self, write: Callable[..., T], *arguments: object) -> T:
        try:
            return self._books.submit(write, *arguments).result()
        except OUTAGES:
            self._books.submit(lambda: connection.close())
            raise


def _size(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False).encode())


def _connect(team: Team, spec: EndpointSpec) -> _Server:
    endpoint = team.endpoints.filter(name=spec.name).first()
    if endpoint is None or EndpointSpec.model_validate(endpoint, from_attributes=True) != spec:
        raise Conflict(f"The endpoint {spec.name} has been deleted or replaced since the launch.")
    try:
        allowed_address(spec.url, ENDPOINT_HOSTS)
    except AddressRefused as refusal:
        raise Refused(str(refusal)) from None
    key = ""
    if endpoint.secret_name:
        key = reveal(team, [endpoint.secret_name])[endpoint.secret_name].strip()
    elif endpoint.key_ciphertext:
        key = decrypt(endpoint.key_ciphertext, f"The key of {spec.name}")
    # The library would send the operator's own key, organisation and headers to a team's server.
    for name in inherited("OPENAI_*"):
        os.environ.pop(name, None)
    http = openai.DefaultHttpxClient(follow_redirects=False)
    # Its own retries would have no reservation.
    client = openai.OpenAI(base_url=spec.url, api_key=key or "none", max_retries=0, timeout=TIMEOUT, http_client=http)
    return _Server(spec, client, Masker([key]))


def _usage(body: Any) -> tuple[int, int] | None:
    """No request has no prompt, so a count of 0 is a server that does not count."""
    usage: Any = body.get("usage") or {}
    prompt, completion, total = (usage.get(f"{name}_tokens") for name in ("prompt", "completion", "total"))
    if not all(type(count) is int and 0 <= count < MAX_TOKEN_COUNT for count in (prompt, completion, total or 0)):
        return None
    # Some leave a model's thinking out of the completion, though they bill it.
    return (prompt, max(completion, (total or 0) - prompt)) if prompt else None


def _reply(name: str, body: Any, used: tuple[int, int] | None) -> ChatReply:
    # A server that has already sent its status can report a failure only in the body.
    if body.get("error") or body["choices"][0].get("finish_reason") in ("error", "abort"):
        raise _Retry(storable(f"The endpoint {name} broke off its reply: {json.dumps(body.get('error')):.300}."))
    choice = storable(body["choices"][0])
    if choice.get("finish_reason") == "content_filter":
        raise ChatFailed(f"The endpoint {name} withheld its reply, by a content filter.")
    message = choice["message"]
    text = message.get("content") or message.get("refusal") or ""
    calls = [
        {"id": str(call["id"]), "type": "function", "function": {k: call["function"][k] for k in ("name", "arguments")}}
        for call in message.get("tool_calls") or ()
    ]
    prompt, completion = used or (None, None)
    return ChatReply(
        text=text if isinstance(text, str) else "".join(part["text"] for part in text if part["type"] == "text"),
        tool_calls=calls,
        truncated=choice.get("finish_reason") == "length",
        prompt_tokens=prompt,
        completion_tokens=completion,
    )


def _failure_of(state: tenacity.RetryCallState) -> _Retry:
    failure = state.outcome and state.outcome.exception()
    assert isinstance(failure, _Retry)
    return failure


def _is_spent(state: tenacity.RetryCallState) -> bool:
    return state.attempt_number >= _failure_of(state).tries


def _wait(state: tenacity.RetryCallState) -> float:
    asked = _failure_of(state).wait
    doubling = tenacity.wait_exponential_jitter(multiplier=FIRST_WAIT, max=LONGEST_WAIT, jitter=FIRST_WAIT)
    return doubling(state) if asked is None else asked
