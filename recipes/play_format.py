"""What a person at an environment asks for, and what a worker is told about it."""

import json
from typing import Annotated, Any, Self

from pydantic import Field, StrictBool, model_validator

from environments.episodes import Reply, ToolCall
from environments.graders.spec import GraderSpec
from recipes.definition import Model, Part, TaskSource
from runs.protocol.fields import Label
from runs.protocol.spec import Input
from teams.validation import Body

MAX_REPLY_CHARACTERS = 100_000


class PlayRequest(Body):
    environment: Annotated[Label | None, Field(description="The id of a catalog entry.")] = None
    recipe: Annotated[Label | None, Field(description="Plays the recipe's environment, with its grader.")] = None

    @model_validator(mode="after")
    def _one_subject(self) -> Self:
        if bool(self.environment) == bool(self.recipe):
            raise ValueError("needs either environment or recipe")
        return self


class Move(Body):
    reply: Annotated[str | None, Field(max_length=MAX_REPLY_CHARACTERS)] = None
    tool: Annotated[Label | None, Field(description="The name of a tool to call.")] = None
    arguments: Annotated[dict[str, Any], Field(description="With `tool`.")] = {}
    reference: Annotated[StrictBool, Field(description="Let the environment's scripted player reply.")] = False
    next_task: StrictBool = False

    @model_validator(mode="after")
    def _one_move(self) -> Self:
        kinds = (self.reply is not None, bool(self.tool), self.reference, self.next_task)
        if sum(kinds) != 1 or (self.arguments and not self.tool):
            raise ValueError("needs exactly one of a reply, a tool call, the reference move and the next task")
        if len(json.dumps(self.arguments)) > MAX_REPLY_CHARACTERS:
            raise ValueError(f"has arguments of more than {MAX_REPLY_CHARACTERS:,} characters")
        return self

    def as_reply(self, turn: int) -> Reply:
        if not self.tool:
            return Reply(self.reply or "")
        arguments = json.dumps(self.arguments, ensure_ascii=False)
        call = ToolCall(id=f"call_{turn}", type="function", function={"name": self.tool, "arguments": arguments})
        return Reply("", tool_calls=[call])


class Table(Part):
    """All that a worker needs to host a play."""

    source: TaskSource
    grader: GraderSpec
    max_turns: int | None = None
    inputs: list[Input] = []
    # For a Python grader.
    system_prompt: str = ""
    model: Model | None = None
