"""What the clients of environment servers share: settings, HTTP, lists of tasks and an episode of tool calls."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from random import Random
from typing import Annotated, Any, Literal

from pydantic import Field

from environments.adapters.base import Options
from environments.adapters.hosts import HOSTS_VARIABLE, AddressRefused, allowed_address
from environments.episodes import (
    EnvironmentFailure,
    Episode,
    Judgement,
    Message,
    Reply,
    Split,
    Task,
    Tool,
    ToolCall,
    Traits,
    Turn,
)
from environments.graders.grade import CUT_OFF
from environments.graders.reading import without_thinking
from runs.protocol.media import Content, described, text_in
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Outcome
from runs.runtimes.environment import inherited

# A start or a step is a few requests, each with its own time limit.
REQUESTS_PER_CALL = 4

MAX_ANSWER_BYTES = 16 * 1024 * 1024

LARGEST_SPLIT = 1_000_000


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
    # Leaves images and audio out of the answers to the model's calls, for a model that cannot take them.
    text_only: bool = False

    def answered(self, content: Content) -> Content:
        if isinstance(content, str) or not self.text_only:
            return content
        return "\n".join(part.get("text", f"[{part['type']} left out]") for part in content)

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


class ServerRefused(EnvironmentFailure):
    def __init__(self, url: str, status: int, detail: str) -> None:
        redirect = "It redirects, and no redirect is followed: give its final address."
        super().__init__(f"{url} answered {status}. {redirect if 300 <= status < 400 else detail[:500]}")
        self.status = status


class Server:
    def __init__(self, options: ServerOptions) -> None:
        import httpx

        self.address = allowed_address(options.url)
        self.timeout = options.timeout_seconds
        # A kept connection may be closed just as it is used again, and a step must not be sent twice.
        transport = httpx.HTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))
        self._client = httpx.Client(transport=transport, timeout=self.timeout, follow_redirects=False, trust_env=False)

    def ask(self, path: str, body: dict[str, Any] | None = None, *, session: str | None = None) -> Any:
        """A GET, or a POST if there is a body."""
        try:
            return json.loads(self.text(path, body, session=session))
        except ValueError:
            raise EnvironmentFailure(f"{self.address.geturl()}{path} did not answer with JSON.") from None

    def text(self, path: str, body: dict[str, Any] | None = None, *, session: str | None = None) -> str:
        import httpx

        url, content = self.address.geturl() + path, bytearray()
        headers = {"Content-Type": "application/json"} | ({"X-Session-ID": session} if session else {})
        method, sent = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with self._client.stream(method, url, content=sent, headers=headers) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > MAX_ANSWER_BYTES:
                        raise EnvironmentFailure(f"{url} answered with more than {MAX_ANSWER_BYTES >> 20} MiB.")
        except httpx.HTTPError as error:
            raise self.unreachable(error) from error
        if not response.is_success:
            raise ServerRefused(url, response.status_code, content.decode(errors="replace"))
        return content.decode(errors="replace")

    def unreachable(self, error: Exception) -> EnvironmentFailure:
        cause = str(error).rstrip(".") or type(error).__name__
        return EnvironmentFailure(f"The server at {self.address.geturl()} did not answer: {cause}.")

    def close(self) -> None:
        self._client.close()


def server_events(stream: str) -> list[tuple[str, str]]:
    """The name and data of each server-sent event. Data keeps its spaces, because a chunk may end inside a string."""
    events = []
    for block in re.sub(r"\r\n?", "\n", stream).split("\n\n"):
        fields = [line.partition(":")[::2] for line in block.split("\n")]
        if names := [value.strip() for field, value in fields if field == "event"]:
            events.append((names[-1], "\n".join(value.removeprefix(" ") for field, value in fields if field == "data")))
    return events


class Listing:
    """A server's splits and their sizes. It never fetches the list of tasks, which would hold their answers."""

    def __init__(self, server: Server, root: str, options: ServerOptions) -> None:
        types = {split["name"]: split.get("type") for split in server.ask(f"{root}/splits")}
        uses = options.splits or _uses(types)
        if unknown := uses.keys() - types.keys():
            raise EnvironmentFailure(f"The server has no split {min(unknown)}. It has: {', '.join(types)}.")
        self._splits = {name: None if use == "by_content" else Split(use) for name, use in sorted(uses.items())}
        self._sizes = {name: server.ask(f"{root}/num_tasks", {"split": name})["num_tasks"] for name in self._splits}

    def places(self, seed: int) -> Iterator[tuple[dict[str, Any], Split | None]]:
        """Each task's split and index on the server, and its split here. The splits take turns, each shuffled."""
        orders = [Random(seed).sample(range(size), min(size, LARGEST_SPLIT)) for size in self._sizes.values()]
        for indices in zip_longest(*orders):
            for name, index in zip(self._sizes, indices, strict=True):
                if index is not None:
                    yield {"split": name, "index": index}, self._splits[name]


def hidden_state(fields: dict[str, Any], names: list[str]) -> str:
    """Only a digest, since the fields may be the answer."""
    if missing := set(names) - fields.keys():
        raise EnvironmentFailure(f"The task has no hidden field {min(missing)}. It has: {', '.join(fields)}.")
    return digest_of({name: fields[name] for name in names})[:16] if names else ""


def _uses(types: dict[str, str | None]) -> dict[str, Any]:
    def of_type(wanted: str) -> list[str]:
        return [name for name, kind in types.items() if kind == wanted]

    held_out = dict.fromkeys(of_type("test") or of_type("validation"), "held_out")
    return held_out | dict.fromkeys(of_type("train"), "training" if held_out else "by_content")


@dataclass(frozen=True)
class Result:
    content: Content
    reward: float | None = None
    done: bool = False


def as_tool(specification: dict[str, Any]) -> Tool:
    parameters = specification.get("input_schema") or {"type": "object", "properties": {}}
    function = {"name": specification["name"], "description": specification.get("description") or ""}
    return {"type": "function", "function": function | {"parameters": parameters}}


def task_of(shown: Content, place: dict[str, Any], state: str) -> Task:
    messages = [Message(role="user", content=shown)] if isinstance(shown, list) else None
    return Task(text_in(shown), "", data=place, messages=messages, state=state)


def only_parameter(schema: dict[str, Any]) -> str | None:
    """The name of the one text that must be given, if that is all."""
    properties = {name: each for name, each in schema.get("properties", {}).items() if name != "metadata"}
    needed = schema.get("required") or list(properties)
    return needed[0] if len(needed) == 1 and properties.get(needed[0], {}).get("type") == "string" else None


class ServerEpisode(Episode):
    def __init__(self, task: Task, options: ServerOptions) -> None:
        self.task, self._options = task, options
        self._tools: dict[str, Tool] = {}
        # The tool that takes a plain reply, and its parameter.
        self._answering: tuple[str, str] | None = None
        self._rewards: list[float] = []

    def call(self, name: str, arguments: dict[str, Any]) -> Result:
        """A mistake of the model's is a result. A failure of the server's is raised."""
        raise NotImplementedError

    def begin(self, prompt: Content, tools: list[Tool], answer_tool: str | None) -> list[Message]:
        if described(prompt) != described(self.task.opening[-1]["content"]):
            raise EnvironmentFailure("The server gave another task than before for the same seed or index.")
        self._tools = {tool["function"]["name"]: tool for tool in tools}
        if answer_tool:
            tool = self._tools.get(answer_tool)
            if not (tool and (parameter := only_parameter(tool["function"]["parameters"]))):
                raise EnvironmentFailure(f"The answer_tool {answer_tool} is not a tool that takes one text.")
            self._answering = answer_tool, parameter
        return self.task.opening

    def tools(self) -> list[Tool]:
        return [] if self._answering and len(self._tools) == 1 else list(self._tools.values())

    def step(self, reply: Reply) -> Turn | Judgement:
        if reply.truncated:
            return self.stop(CUT_OFF)
        if reply.tool_calls:
            return self._respond(self._calls(reply.tool_calls), None)
        if self._answering is None:
            return self.stop("The model called no tool, and the server had not ended the episode.")
        tool, parameter = self._answering
        answer = without_thinking(reply.text)
        result = self.call(tool, {parameter: answer})
        return self._respond([(Message(role="user", content=self._options.answered(result.content)), result)], answer)

    def stop(self, reason: str) -> Judgement:
        if not self._rewards:
            return Judgement(Outcome.FAILED, 0.0, None, reason)
        return self._judgement(reason, None, None)

    def _calls(self, calls: list[ToolCall]) -> list[tuple[Message, Result]]:
        results = []
        for call in calls:
            result = self._checked_call(call["function"]["name"], call["function"]["arguments"])
            results.append(
                (Message(role="tool", content=self._options.answered(result.content), tool_call_id=call["id"]), result)
            )
            if result.done:
                break
        return results

    def _checked_call(self, name: str, written: str) -> Result:
        if name not in self._tools:
            return Result(f"There is no tool {name}. There are: {', '.join(self._tools)}.")
        try:
            arguments = json.loads(written or "{}")
        except (ValueError, RecursionError):
            arguments = None
        return self.call(name, arguments) if isinstance(arguments, dict) else Result("Give arguments as a JSON object.")

    def _respond(self, results: list[tuple[Message, Result]], answer: str | None) -> Turn | Judgement:
        rewards = [float(result.reward) for _, result in results if result.reward is not None]
        if not all(map(math.isfinite, rewards)):
            raise EnvironmentFailure("The server paid a reward that is not a finite number.")
        self._rewards += rewards
        turn = Turn([message for message, _ in results], math.fsum(rewards) if rewards else None)
        if not results[-1][1].done:
            return turn
        if not self._rewards:
            return Judgement(Outcome.ERROR, None, answer, "The server ended the episode without any reward.", turn)
        return self._judgement("The server ended the episode.", answer, turn)

    def _judgement(self, reason: str, answer: str | None, turn: Turn | None) -> Judgement:
        total, pass_at = math.fsum(self._rewards), self._options.pass_at
        if pass_at is None:
            return Judgement(Outcome.SCORED, total, answer, f"{reason} It was paid {total:g}.", turn)
        outcome = Outcome.PASSED if total >= pass_at or math.isclose(total, pass_at) else Outcome.FAILED
        return Judgement(outcome, total, answer, f"{reason} It was paid {total:g}, and {pass_at:g} passes.", turn)
