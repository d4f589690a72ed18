"""Any OpenEnv server. Tasks come from its task routes if it has them, and else from the seed of a reset."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from random import Random
from typing import Any, Literal
from urllib.parse import quote

from pydantic import Field

from environments.adapters.base import Options, refuse_grader, seeded_tasks
from environments.adapters.hosts import port_of
from environments.adapters.observations import content_of_blocks, content_of_fields
from environments.adapters.servers import (
    MAX_ANSWER_BYTES,
    Listing,
    Result,
    Server,
    ServerEpisode,
    ServerOptions,
    ServerRefused,
    as_tool,
    hidden_state,
    only_parameter,
    task_of,
)
from environments.episodes import (
    Environment,
    EnvironmentFailure,
    Judgement,
    Message,
    Player,
    QuestionEpisode,
    Reply,
    Split,
    Task,
    Tool,
    Traits,
    Turn,
    script,
)
from environments.graders import Grader
from environments.splits import with_given_split
from runs.protocol.media import Content

FULL = "CAPACITY_REACHED"
RETRY_SECONDS = 0.25
CLOSING_SECONDS = 5

# The server's own action, offered as a tool.
ACT = "act"
MODEL_MISTAKES = ("invalid_args", "tool_not_found")

# How many tasks may look the same without a reset argument, before it counts as dropped.
PROBES = 12


class Rejected(EnvironmentFailure):
    """The server answered with an error."""

    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(f"The server answered {error.get('code')}: {error.get('message')!s:.500}")
        self.error, self.code = error, error.get("code")


class Session:
    def __init__(self, server: Server) -> None:
        self._server, self._opened = server, ExitStack()
        self._socket = _connect(server, self._opened)

    def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        try:
            # A server that is full says so and hangs up. What it said can still be read.
            with suppress(ConnectionClosed):
                self._socket.send(json.dumps({"type": kind} | ({} if data is None else {"data": data})))
            answer = json.loads(self._socket.recv(self._server.timeout))
        except (ConnectionClosed, OSError) as error:
            raise self._server.unreachable(error) from error
        if answer["type"] == "error":
            raise Rejected(answer["data"])
        return answer["data"]

    def close(self) -> None:
        from websockets.exceptions import ConnectionClosed

        # The server hangs up once it has freed the place, which the next episode may need at once.
        with suppress(ConnectionClosed, OSError):
            self._socket.send(json.dumps({"type": "close"}))
            self._socket.recv(CLOSING_SECONDS)
        self._opened.close()


def free_session(server: Server) -> Session:
    """Waits while others have all of the server's places."""
    deadline = time.monotonic() + server.timeout
    while True:
        try:
            return _admitted(server)
        except Rejected as rejection:
            if rejection.code != FULL or time.monotonic() > deadline:
                raise
        time.sleep(RETRY_SECONDS)


def capacity_of(server: Server, wanted: int) -> int:
    """A server tells its limit only when it is reached. The library's default is one."""
    with ExitStack() as sessions:
        try:
            for _ in range(wanted):
                sessions.enter_context(closing(_admitted(server)))
        except Rejected as rejection:
            if rejection.code != FULL:
                raise
            return min(wanted, rejection.error.get("max_sessions") or 1)
    return wanted


def _admitted(server: Server) -> Session:
    """Only an answer shows that the server had room. An environment may well have no state before its reset."""
    session = Session(server)
    try:
        session.ask("state")
    except EnvironmentFailure as failure:
        if not (isinstance(failure, Rejected) and failure.code in ("EXECUTION_ERROR", "VALIDATION_ERROR")):
            session.close()
            raise
    return session


def _connect(server: Server, opened: ExitStack) -> Any:
    from websockets.exceptions import InvalidStatus, WebSocketException
    from websockets.sync.client import connect

    address = server.address
    url = address._replace(scheme=address.scheme.replace("http", "ws")).geturl() + "/ws"
    try:
        # Given a socket, the library can reach no other: neither a proxy nor the target of a redirect.
        connected = socket.create_connection((str(address.hostname), port_of(address)), server.timeout)
        connected.settimeout(None)
        # A server that computes in its event loop answers no ping, and is not dead.
        limits: dict[str, Any] = {"open_timeout": server.timeout, "close_timeout": CLOSING_SECONDS}
        return opened.enter_context(
            connect(url, sock=connected, ping_interval=None, max_size=MAX_ANSWER_BYTES, **limits)
        )
    except InvalidStatus as refusal:
        raise ServerRefused(url, refusal.response.status_code, "Episodes need this WebSocket.") from None
    except (WebSocketException, OSError, ValueError) as error:
        raise server.unreachable(error) from error


class Question(Options):
    prompt: str = Field(min_length=1)
    expected: str


class OpenEnvOptions(ServerOptions):
    # Arguments of every reset. Each must be seen to change the first observation, since unknown ones are dropped.
    reset: dict[str, Any] = {}
    # The same, for those that act only later or repeat a default.
    unchecked_reset: dict[str, Any] = {}
    # The fields of an observation that the model reads. By default, all that are set but `metadata`.
    show: list[str] = []
    # Whether an exception in an MCP tool is the server's failure, or its way of answering the model.
    tool_errors: Literal["error", "show"] = "error"
    # Tasks for a server that has only tools. The recipe's grader judges the model's last reply.
    questions: list[Question] = []

    def reset_arguments(self, place: dict[str, Any]) -> dict[str, Any]:
        return self.reset | self.unchecked_reset | place

    def observed(self, answer: dict[str, Any]) -> Content:
        observation = answer["observation"]
        if unknown := set(self.show) - observation.keys():
            raise EnvironmentFailure(f"An observation has no field {min(unknown)}. It has: {', '.join(observation)}.")
        names = self.show or [name for name in observation if name != "metadata"]
        fields = {name: observation[name] for name in names if observation[name] not in (None, "", [], {})}
        fields = fields or ({} if self.show else observation.get("metadata") or {})
        return content_of_fields(fields)


class OpenEnvEpisode(ServerEpisode):
    _options: OpenEnvOptions

    def __init__(
        self, task: Task, options: OpenEnvOptions, server: Server, action: dict[str, Any], grader: Grader | None
    ) -> None:
        """`action` is the JSON schema of the server's actions."""
        super().__init__(task, options)
        self._action, self._grader = action, grader
        # A server with the bare base class as its action takes MCP's too.
        fields = action.get("properties", {}).keys() - {"metadata"}
        self._has_mcp = not fields or {"tool_name", "arguments"} <= fields
        self._session = free_session(server)

    def start(self) -> list[Message]:
        options = self._options
        first = self._session.ask("reset", options.reset_arguments(self.task.data))
        prompt = self.task.prompt if options.questions else options.observed(first)
        if self._has_mcp:
            return self.begin(prompt, self._mcp_tools(), options.answer_tool)
        return self.begin(prompt, [self._action_tool()], ACT if only_parameter(self._action) else None)

    def step(self, reply: Reply) -> Turn | Judgement:
        if self._grader and not reply.tool_calls:
            return QuestionEpisode(self.task, self._grader).step(reply)
        return super().step(reply)

    def call(self, name: str, arguments: dict[str, Any]) -> Result:
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments} if self._has_mcp else arguments
        try:
            answer = self._session.ask("step", action)
        except Rejected as rejection:
            if rejection.code != "VALIDATION_ERROR":
                raise
            problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in rejection.error["errors"]]
            return Result(f"The action is not valid. {'; '.join(problems)}")
        is_tool_result = self._has_mcp and "tool_name" in answer["observation"]
        shown = self._tool_result(answer["observation"]) if is_tool_result else self._options.observed(answer)
        # Where the recipe's grader judges, the server's pay for a tool call must not stand in for an answer.
        return Result(shown) if self._grader else Result(shown, answer.get("reward"), bool(answer.get("done")))

    def close(self) -> None:
        self._session.close()

    def _mcp_tools(self) -> list[Tool]:
        observation = self._session.ask("step", {"type": "list_tools"})["observation"]
        if not observation.get("tools"):
            raise EnvironmentFailure(f"The server lists no tools. {observation.get('metadata') or ''}".strip())
        return [as_tool(tool) for tool in observation["tools"]]

    def _action_tool(self) -> Tool:
        properties = {name: each for name, each in self._action["properties"].items() if name != "metadata"}
        schema = self._action | {"properties": properties}
        return as_tool({"name": ACT, "description": schema.pop("description", None), "input_schema": schema})

    def _tool_result(self, observation: dict[str, Any]) -> Content:
        if error := observation.get("error"):
            kind, message = error["error_type"], error["message"]
            # The library files a wrong type of argument under execution errors.
            mistake = kind in MODEL_MISTAKES or "validation error" in message
            if mistake or (kind == "execution_error" and self._options.tool_errors == "show"):
                return message
            raise EnvironmentFailure(f"The server's tool {observation['tool_name']} failed: {message:.500}")
        result = observation.get("result")
        if isinstance(result, dict) and "content" in result:
            return content_of_blocks(result["content"])
        return content_of_fields({"result": result})


class OpenEnv(Environment):
    """`name` is only a label, since a server has one environment."""

    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        return OpenEnvOptions.read(settings).traits()

    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        self._options, self._grader = OpenEnvOptions.read(settings), grader
        if not self._options.questions:
            refuse_grader(grader, "Unless the recipe brings questions, an OpenEnv server")
        self._server = Server(self._options)
        self._action = self._server.ask("/schema")["action"]
        self._listing = None if self._options.questions else self._find_listing()
        self._check_reset()

    def refine(self, declared: Traits) -> Traits:
        capacity = capacity_of(self._server, self._options.sessions)
        return replace(declared, capacity=capacity, concurrency=capacity)

    def tasks(self, seed: int) -> Iterator[Task]:
        if questions := self._options.questions:
            return (Task(each.prompt, each.expected) for each in Random(seed).sample(questions, len(questions)))
        if self._listing:
            return (self._task(place, split) for place, split in self._listing.places(seed))
        return seeded_tasks(lambda drawn: self._task({"seed": drawn}, None), seed)

    def episode(self, task: Task) -> OpenEnvEpisode:
        return OpenEnvEpisode(task, self._options, self._server, self._action, self._grader)

    def solution(self, task: Task) -> Player | None:
        return script(self._grader.right_reply(task.expected)) if self._grader else None

    def close(self) -> None:
        self._server.close()

    def _session(self) -> closing[Session]:
        return closing(free_session(self._server))

    def _task(self, place: dict[str, Any], split: Split | None) -> Task:
        """In a session of its own, like an episode: a server may carry something over from one reset to the next."""
        options = self._options
        with self._session() as session:
            prompt = options.observed(session.ask("reset", options.reset_arguments(place)))
            state = hidden_state(session.ask("state") | place, options.hidden) if options.hidden else ""
        return with_given_split(task_of(prompt, place, state), split)

    def _find_listing(self) -> Listing | None:
        try:
            root = "/" + quote(self._server.ask("/list_environments")[0], safe="")
            return Listing(self._server, root, self._options)
        except ServerRefused as refusal:
            # The task routes are optional, and older servers lack them altogether.
            if refusal.status in (404, 501) and not self._options.splits:
                return None
            raise

    def _check_reset(self) -> None:
        listed = next(self._listing.places(0), None) if self._listing else None
        places = [listed[0]] if listed else [{"seed": seed} for seed in range(1, PROBES + 1)]
        resets = [self._options.reset_arguments(place) for place in places]
        if not self._options.questions and self._task(places[0], None) != self._task(places[0], None):
            raise EnvironmentFailure(
                "The server gives different tasks for the same seed or index, so baseline and evaluation cannot be "
                "paired. If only some fields of its observations vary, name the others in show."
            )
        for name in self._options.reset:
            if not any(self._has_effect(name, arguments) for arguments in resets):
                raise EnvironmentFailure(
                    f"The reset argument {name} changes nothing that the server shows, and OpenEnv drops unknown "
                    "ones silently. If it is spelled right, move it to unchecked_reset."
                )

    def _has_effect(self, name: str, arguments: dict[str, Any]) -> bool:
        with self._session() as session:
            whole = self._options.observed(session.ask("reset", arguments))
        with self._session() as session:
            try:
                without = session.ask("reset", {key: value for key, value in arguments.items() if key != name})
            except Rejected:
                return True
        return self._options.observed(without) != whole
