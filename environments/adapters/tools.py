"""An episode in which the model calls tools until it answers."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError

from environments.episodes import Episode, FunctionCall, Judgement, Message, Reply, Task, Tool, ToolCall, Turn
from environments.graders.grade import CUT_OFF
from runs.protocol.vocabulary import Outcome

# Of one reply. It bounds the time that a step can take.
MAX_CALLS = 8


class Call(BaseModel):
    """The arguments of a tool. A subclass's docstring describes the tool to the model."""

    model_config = ConfigDict(extra="forbid")
    name: ClassVar[str]

    @classmethod
    def tool(cls) -> Tool:
        schema = cls.model_json_schema()
        properties = {name: _untitled(each) for name, each in schema["properties"].items()}
        parameters = {"type": "object", "properties": properties, "required": schema.get("required", [])}
        function = {"name": cls.name, "description": schema["description"], "parameters": parameters}
        return {"type": "function", "function": function}

    def as_reply(self) -> Reply:
        """For a scripted player."""
        function = FunctionCall(name=self.name, arguments=self.model_dump_json(exclude_defaults=True))
        return Reply("", tool_calls=[ToolCall(id="call_1", type="function", function=function)])


def _untitled(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key != "title"}


class ToolEpisode(Episode):
    """The first reply with no tool call is the answer. A call that is not valid is explained, and the model goes on."""

    calls: ClassVar[tuple[type[Call], ...]]

    def __init__(self, task: Task) -> None:
        self.task = task

    def run(self, call: Any) -> str:
        """The result of one of `calls`."""
        raise NotImplementedError

    def judge(self, answer: Reply) -> Judgement:
        raise NotImplementedError

    def start(self) -> list[Message]:
        return self.task.opening

    def tools(self) -> list[Tool]:
        return [call.tool() for call in self.calls]

    def step(self, reply: Reply) -> Turn | Judgement:
        if reply.truncated:
            return Judgement(Outcome.FAILED, 0.0, None, CUT_OFF)
        if not reply.tool_calls:
            return self.judge(reply)
        results = [self._result(call["function"], place) for place, call in enumerate(reply.tool_calls)]
        pairs = zip(reply.tool_calls, results, strict=True)
        return Turn([Message(role="tool", content=result, tool_call_id=call["id"]) for call, result in pairs])

    def _result(self, function: FunctionCall, place: int) -> str:
        known = {call.name: call for call in self.calls}
        if place >= MAX_CALLS:
            return f"This call was not made. A reply may have {MAX_CALLS}."
        if function["name"] not in known:
            return f"There is no such tool. There are: {', '.join(known)}."
        try:
            call = known[function["name"]].model_validate_json(function["arguments"] or "{}")
        except ValidationError as error:
            first = error.errors()[0]
            return f"{'.'.join(map(str, first['loc'])) or 'Arguments':.80}: {first['msg']}."
        return self.run(call)
