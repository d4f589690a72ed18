"""What the console and a chat's job agree on. The job imports this, so it needs no Django."""

from typing import Any, Literal

from recipes.definition import FrozenModel, Model, Prompt

Side = Literal["base", "trained"]
SIDES: tuple[Side, ...] = ("base", "trained")
# The job's part of its gateway: GET waits for a `Question`, and PUT stores an `Answer`.
TURNS = "turns"


class ChatJob(FrozenModel):
    """The trained weights are the job's input `candidate`."""

    model: Model
    # Of a model in a folder, as it was during training.
    model_digest: str | None
    method: str
    # By the name of the environment, which is empty unless the run trained on a mix.
    prompts: dict[str, Prompt]
    temperature: float


class Question(FrozenModel):
    turn: int
    environment: str
    # Each side continues from its own earlier replies. Images and audio are in base64.
    messages: dict[Side, list[dict[str, Any]]]


class SideReply(FrozenModel):
    """Either `error`, or the rest."""

    text: str | None = None
    tokens: int | None = None
    truncated: bool | None = None
    seconds: float | None = None
    error: str | None = None


class Answer(FrozenModel):
    turn: int
    side: Side
    reply: SideReply
