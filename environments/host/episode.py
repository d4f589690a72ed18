"""An episode as the host's client knows it: all that was said and paid, and how it ended."""

from dataclasses import dataclass, field

from environments.episodes import Judgement, Message, Reply, Task, Tool, Turn
from runs.protocol.vocabulary import Outcome


@dataclass(eq=False)
class HostedEpisode:
    """Only `HostedEnvironment` changes it."""

    task: Task
    number: int
    # Which of the environment's successive processes holds it.
    generation: int = 0
    tools: list[Tool] = field(default_factory=list)
    # Whether it is a single question, whose grader can judge a group's replies together.
    is_question: bool = False
    # The episodes that were judged together with it, itself among them.
    group: list["HostedEpisode"] = field(default_factory=list, repr=False)
    # The whole conversation, from the opening on.
    messages: list[Message] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    # What each reply was paid on the spot, if anything. This runs in step with `replies`.
    rewards: list[float | None] = field(default_factory=list)
    # Why it was stopped before the environment had ended it.
    stopped: str | None = None
    judgement: Judgement | None = None

    @property
    def ending(self) -> Judgement:
        assert self.judgement is not None, "The episode is still open."
        return self.judgement

    def record(self, reply: Reply, response: Turn | Judgement) -> None:
        turn = response if isinstance(response, Turn) else response.last_turn or Turn([])
        self.replies.append(reply)
        self.rewards.append(turn.reward)
        self.messages += [reply.message, *turn.messages]
        if isinstance(response, Judgement):
            self.judgement = response

    def unfinished(self, reason: str) -> Judgement:
        return Judgement(Outcome.FAILED, float(sum(filter(None, self.rewards))), None, reason)
