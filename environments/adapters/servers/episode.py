"""An episode on a server. It ends at the first `done`, because servers take further steps and pay for them again."""

import json
import math
from dataclasses import dataclass
from typing import Any

from environments.adapters.servers.options import ServerOptions
from environments.episodes import EnvironmentFailure, Episode, Judgement, Message, Reply, Task, Tool, ToolCall, Turn
from environments.graders.reading import without_thinking
from runs.protocol.vocabulary import Outcome


@dataclass(frozen=True)
class Result:
    text: str
    reward: float | None = None
    done: bool = False


def as_tool(specification: dict[str, Any]) -> Tool:
    parameters = specification.get("input_schema") or {"type": "object", "properties": {}}
    function = {"name": specification["name"], "description": specification.get("description") or ""}
    return {"type": "function", "function": function | {"parameters": parameters}}


def text_of(blocks: list[dict[str, Any]]) -> str:
    return "\n".join(block["text"] if "text" in block else f"[{block.get('type')} left out]" for block in blocks)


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
        self._paid: list[float] = []

    def call(self, name: str, arguments: dict[str, Any]) -> Result:
        """A mistake of the model's is a result. A failure of the server's is raised."""
        raise NotImplementedError

    def begin(self, prompt: str, tools: list[Tool], answer_tool: str | None) -> list[Message]:
        if prompt != self.task.prompt:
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
            return self.stop("The reply was cut off at the token limit.")
        if reply.tool_calls:
            return self._respond(self._calls(reply.tool_calls), None)
        if self._answering is None:
            return self.stop("The model called no tool, and the server had not ended the episode.")
        tool, parameter = self._answering
        answer = without_thinking(reply.text)
        result = self.call(tool, {parameter: answer})
        return self._respond([(Message(role="user", content=result.text), result)], answer)

    def stop(self, reason: str) -> Judgement:
        if not self._paid:
            return Judgement(Outcome.FAILED, 0.0, None, reason)
        return self._judgement(reason, None, None)

    def _calls(self, calls: list[ToolCall]) -> list[tuple[Message, Result]]:
        results = []
        for call in calls:
            result = self._checked_call(call["function"]["name"], call["function"]["arguments"])
            results.append((Message(role="tool", content=result.text, tool_call_id=call["id"]), result))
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
        paid = [float(result.reward) for _, result in results if result.reward is not None]
        if not all(map(math.isfinite, paid)):
            raise EnvironmentFailure("The server paid a reward that is not a finite number.")
        self._paid += paid
        turn = Turn([message for message, _ in results], math.fsum(paid) if paid else None)
        if not results[-1][1].done:
            return turn
        if not self._paid:
            return Judgement(Outcome.ERROR, None, answer, "The server ended the episode without any reward.", turn)
        return self._judgement("The server ended the episode.", answer, turn)

    def _judgement(self, reason: str, answer: str | None, turn: Turn | None) -> Judgement:
        total, pass_at = math.fsum(self._paid), self._options.pass_at
        if pass_at is None:
            return Judgement(Outcome.SCORED, total, answer, f"{reason} It was paid {total:g}.", turn)
        outcome = Outcome.PASSED if total >= pass_at or math.isclose(total, pass_at) else Outcome.FAILED
        return Judgement(outcome, total, answer, f"{reason} It was paid {total:g}, and {pass_at:g} passes.", turn)
