"""What an adapter offers: a stream of tasks, and an episode for each attempt at one."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NotRequired, Protocol, TypedDict

from runs.protocol.media import Content, described
from runs.protocol.text import MAX_GRADING_CHARACTERS, digest_of, storable_text
from runs.protocol.vocabulary import Outcome

# The graders need Heldout's libraries, which a package's Python lacks.
if TYPE_CHECKING:
    from environments.graders import Grade, Grader, Submission

# As OpenAI's API has it: {"type": "function", "function": {"name", "description", "parameters"}}.
Tool = dict[str, Any]


class FunctionCall(TypedDict):
    name: str
    # JSON text as the model wrote it, so it need not parse.
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class Message(TypedDict):
    role: str
    # A list only where it has images or audio. `environments.media` makes the parts.
    content: Content
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]


class Split(StrEnum):
    HELD_OUT = "held_out"
    QUALIFICATION = "qualification"
    VALIDATION = "validation"
    TRAINING = "training"


@dataclass(frozen=True)
class Task:
    prompt: str
    # Empty where a rule judges the reply, and there is no reference answer.
    expected: str
    # JSON that the adapter needs to open an episode, in any process. The model never sees it.
    data: dict[str, Any] = field(default_factory=dict, compare=False)
    # The opening, where it is more than `prompt` as one user message.
    messages: list[Message] | None = field(default=None, hash=False)
    # Tells apart the tasks that share a prompt, such as two secret words. The model never sees it.
    state: str = ""
    # Where the source has a split of its own.
    split: Split | None = None
    # Set by a job that has several environments: the name of the one that it comes from.
    environment: str | None = None

    @property
    def opening(self) -> list[Message]:
        return list(self.messages or [Message(role="user", content=self.prompt)])

    @cached_property
    def text(self) -> str:
        """The text that identifies the task. Evidence keeps it, and the leak check compares it."""
        text = self.prompt
        first, *others = self.opening
        if isinstance(first["content"], list) and first["role"] == "user" and not others:
            text = described(first["content"])
        elif self.opening != [Message(role="user", content=self.prompt)]:
            text = "\n\n".join(f"{message['role']}: {described(message['content'])}" for message in self.opening)
        if self.state:
            text += f"\n\n[Hidden from the model: {self.state}]"
        text = storable_text(text)
        if len(text) > MAX_GRADING_CHARACTERS:
            ending = f" [cut from {digest_of(text)}]"
            return text[: MAX_GRADING_CHARACTERS - len(ending)] + ending
        return text

    @cached_property
    def id(self) -> str:
        """A hash of the content. The same question is the same task, whatever produced it."""
        return digest_of(self.text)[:24]


@dataclass(frozen=True)
class Reply:
    text: str
    truncated: bool = False
    tool_calls: list[ToolCall] = field(default_factory=list, hash=False)
    # Only for a Python grader: the reply's tokens and, in training, the trainer's state and a number that the attempts
    # of one group share.
    token_ids: list[int] | None = field(default=None, compare=False)
    trainer_state: dict[str, Any] | None = field(default=None, compare=False)
    group: int | None = field(default=None, compare=False)

    @property
    def message(self) -> Message:
        message = Message(role="assistant", content=self.text)
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


@dataclass(frozen=True)
class Turn:
    """The environment's response to a reply, and that reply's reward."""

    messages: list[Message]
    reward: float | None = None
    # The messages replace the conversation, for a loop that writes its prompt anew. Each part is trained on.
    fresh: bool = field(default=False, kw_only=True)
    # With `fresh`, what the model may call from now on, if that changes.
    tools: list[Tool] | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Judgement:
    """Ends an episode. The reward is the whole episode's, its turns' included. An error has no reward."""

    outcome: Outcome
    reward: float | None
    answer: str | None
    reason: str
    # The response to the last reply. It is for the transcript, and the model never sees it.
    last_turn: Turn | None = None
    # As a `Grade` has them.
    final: bool = field(default=False, compare=False, kw_only=True)
    parts: dict[str, float] = field(default_factory=dict, compare=False, kw_only=True)


# A scripted player: the next reply, given the conversation so far.
Player = Callable[[list[Message]], Reply]


@dataclass(frozen=True)
class Traits:
    """What the host must know before it starts an adapter."""

    # The same replies to the same task always end in the same outcome and reward, so replay can grade them again.
    deterministic: bool = False
    # Without a sandbox, such an environment is unavailable.
    executes_replies: bool = False
    needs_network: bool = False
    # How many calls may be under way at once, each in a thread. With 1, all are made in the main thread.
    concurrency: int = 1
    # How many episodes may be open at once, if there is a limit.
    capacity: int | None = None
    # For one call: an episode's start, one step, or a batch of tasks.
    timeout_seconds: float = 30
    # Folders and files to read, beyond the system's and Python's.
    readable: tuple[str, ...] = ()
    # Its environment variables. It inherits none.
    variables: dict[str, str] = field(default_factory=dict, hash=False)


class Episode:
    """One attempt at one task. It is used once. Whatever it raises makes the attempt an error."""

    def start(self) -> list[Message]:
        """The messages that open the conversation."""
        raise NotImplementedError

    def tools(self) -> list[Tool]:
        """What the model may call. This is asked once, after `start`."""
        return []

    def step(self, reply: Reply) -> Turn | Judgement:
        raise NotImplementedError

    def stop(self, reason: str) -> Judgement | None:
        """The model has run out of turns or tokens. With None it fails, and keeps its turns' rewards."""
        return None

    def close(self) -> None:
        """Called once, however the episode ended, and also if `start` raised."""


class TaskStream(Protocol):
    def tasks(self, seed: int) -> Iterator[Task]:
        """The same stream for the same seed. It may repeat tasks and need not end."""


@dataclass(frozen=True)
class Survey:
    """What an adapter finds in a package that has just been installed."""

    # The environments that it can open, if it can list them.
    names: list[str] = field(default_factory=list)
    # What they need and their authors did not declare. The package is then made again, with these.
    requirements: list[str] = field(default_factory=list)


class Environment:
    """An adapter. It is made in the host process as `Adapter(name, settings, grader)`.

    `grader` is None where the recipe leaves the judgement to the environment.
    """

    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        """Called outside the sandbox, so neither this nor importing the adapter may load its library."""
        return Traits()

    @classmethod
    def survey(cls) -> Survey:
        """Called once, in a package's sandbox."""
        return Survey()

    def refine(self, declared: Traits) -> Traits:
        """For what is known only once it is open, such as a server's capacity. The sandbox cannot change now."""
        return declared

    def tasks(self, seed: int) -> Iterator[Task]:
        """The same stream for the same seed. It may repeat tasks and need not end."""
        raise NotImplementedError

    def episode(self, task: Task) -> Episode:
        raise NotImplementedError

    def solution(self, task: Task) -> Player | None:
        """A player that passes this task, if one is known."""
        return None

    def close(self) -> None:
        """Called when the host process ends in good order."""


class EnvironmentFailure(Exception):
    """The environment cannot be used. The message is a sentence for the user."""


def script(*replies: str | Reply) -> Player:
    """A player that gives these replies in order, and then nothing."""
    left = iter(replies)

    def play(_conversation: list[Message]) -> Reply:
        reply = next(left, "")
        return Reply(reply) if isinstance(reply, str) else reply

    return play


@dataclass(frozen=True)
class QuestionEpisode(Episode):
    """One question, one reply, and the grader's judgement of it."""

    task: Task
    grader: "Grader"

    def start(self) -> list[Message]:
        return self.task.opening

    def tools(self) -> list[Tool]:
        return self.task.data.get("tools", [])

    def step(self, reply: Reply) -> Judgement:
        return _judgement(self.grader.grade(self._submission(reply)))

    def judge_group(self, replies: Sequence[Reply]) -> list[Judgement]:
        """The replies of all the attempts at this task."""
        return list(map(_judgement, self.grader.grade_group(list(map(self._submission, replies)))))

    def _submission(self, reply: Reply) -> "Submission":
        from environments.graders import Submission

        task, columns = self.task, self.task.data.get("columns", {})
        # Whatever form the model's template has for calls, a grader reads this one.
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in reply.tool_calls)
        text = "\n".join(filter(None, (reply.text, *(f"<tool_call>{call}</tool_call>" for call in calls))))
        return Submission(
            text, task.expected, reply.truncated, task.opening, columns, reply.token_ids, reply.trainer_state
        )


def _judgement(grade: "Grade") -> Judgement:
    return Judgement(grade.outcome, grade.reward, grade.answer, grade.reason, final=grade.final, parts=grade.parts)
