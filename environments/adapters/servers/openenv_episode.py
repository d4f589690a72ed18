"""An OpenEnv episode: observations become text, and replies become actions or calls of MCP tools."""

import json
from typing import Any, Literal

from pydantic import Field

from environments.adapters.options import Options
from environments.adapters.servers.episode import Result, ServerEpisode, as_tool, only_parameter, text_of
from environments.adapters.servers.http import Server
from environments.adapters.servers.openenv_session import Rejected, free_session
from environments.adapters.servers.options import ServerOptions
from environments.episodes import EnvironmentFailure, Judgement, Message, QuestionEpisode, Reply, Task, Tool, Turn
from environments.graders import Grader

# The server's own action, offered as a tool.
ACT = "act"
MODEL_MISTAKES = ("invalid_args", "tool_not_found")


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

    def observed(self, answer: dict[str, Any]) -> str:
        observation = answer["observation"]
        if unknown := set(self.show) - observation.keys():
            raise EnvironmentFailure(f"An observation has no field {min(unknown)}. It has: {', '.join(observation)}.")
        names = self.show or [name for name in observation if name != "metadata"]
        fields = {name: observation[name] for name in names if observation[name] not in (None, "", [], {})}
        fields = fields or ({} if self.show else observation.get("metadata") or {})
        lines = {name: _as_text(value) for name, value in fields.items()}
        return "\n".join(text if len(lines) == 1 else f"{name}: {text}" for name, text in lines.items())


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
        text = self._tool_text(answer["observation"]) if is_tool_result else self._options.observed(answer)
        # Where the recipe's grader judges, the server's pay for a tool call must not stand in for an answer.
        return Result(text) if self._grader else Result(text, answer.get("reward"), bool(answer.get("done")))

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

    def _tool_text(self, observation: dict[str, Any]) -> str:
        if error := observation.get("error"):
            kind, message = error["error_type"], error["message"]
            # The library files a wrong type of argument under execution errors.
            mistake = kind in MODEL_MISTAKES or "validation error" in message
            if mistake or (kind == "execution_error" and self._options.tool_errors == "show"):
                return message
            raise EnvironmentFailure(f"The server's tool {observation['tool_name']} failed: {message:.500}")
        result = observation.get("result")
        return text_of(result["content"]) if isinstance(result, dict) and "content" in result else _as_text(result)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
