"""An environment in a process of its own. Everything but the adapters themselves reaches environments through this."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, Self, TypeVar

from environments.episodes import EnvironmentFailure, Judgement, Reply, Task, Traits, Turn
from environments.graders.opening import most_seconds
from environments.graders.spec import GraderSpec
from environments.host import sandbox
from environments.host.connection import Answer, Connection
from environments.host.declaration import traits_of
from environments.host.episode import HostedEpisode
from environments.host.wire import messages_from, response_from, task_from
from runs.protocol.vocabulary import Outcome

FIRST_BATCH, LARGEST_BATCH = 32, 512
OWN_JUDGEMENT = {"kind": "environment"}
# A function that fails on a group is given each reply alone, and then the group of those that it could score.
CALLS_FOR_A_REPLY = 3
LOST = "The episode was lost when the environment's process ended."

T = TypeVar("T")


class HostedEnvironment:
    """A call on many episodes is one round trip. What goes wrong in an episode is its `error`, and is not raised.

    The constructor does not wait for the process. Use an instance from one thread at a time.
    """

    def __init__(
        self,
        adapter: str,
        name: str,
        settings: dict[str, Any] | None = None,
        grader: dict[str, Any] | None = None,
        *,
        inputs: Path | None = None,
        system_prompt: str = "",
    ) -> None:
        """`grader` is a recipe's, as JSON. The adapter finds `inputs`, by default the job's, at `$HELDOUT_INPUTS`."""
        self.adapter, self.name, self.settings, self.grader = adapter, name, settings or {}, grader or OWN_JUDGEMENT
        inputs = inputs or (Path(os.environ["HELDOUT_INPUTS"]) if "HELDOUT_INPUTS" in os.environ else None)
        traits, grader_spec = traits_of(adapter, name, self.settings), GraderSpec.model_validate(self.grader)
        code_seconds = most_seconds(grader_spec)
        traits = replace(traits, timeout_seconds=traits.timeout_seconds + code_seconds)
        traits = replace(traits, executes_replies=traits.executes_replies or code_seconds > 0)
        if traits.executes_replies and not sandbox.is_available():
            raise EnvironmentFailure(f"Grading {name} executes code, so it needs a sandbox. {sandbox.NO_SANDBOX}")
        opening = {"adapter": adapter, "name": name, "settings": self.settings, "grader": self.grader}
        self._connection = Connection(opening | {"system_prompt": system_prompt}, traits, inputs)
        self._numbers = count()
        self._calls_functions = bool(grader_spec.files)
        # Gives a Python grader the tokens of a reply that no model has sampled.
        self.tokenize: Callable[[str], list[int] | None] | None = None

    @property
    def traits(self) -> Traits:
        return self._connection.traits

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the process. A later call starts another."""
        self._connection.close()

    def tasks(self, seed: int) -> Iterator[Task]:
        """Raises `EnvironmentFailure` if the environment cannot open, or cannot give its tasks."""
        offset = 0
        while True:
            arguments = {"seed": seed, "offset": offset, "count": min(max(offset, FIRST_BATCH), LARGEST_BATCH)}
            answer = self._connection.call("tasks", [arguments], threads=1)[0]
            batch = _read(answer, lambda tasks: list(map(task_from, tasks)))
            if isinstance(batch, Judgement):
                raise EnvironmentFailure(batch.reason)
            if not batch:
                return
            yield from batch
            offset += len(batch)

    def waves(self, items: Sequence[T]) -> Iterator[Sequence[T]]:
        """Cuts a list of attempts into parts whose episodes may be open together."""
        size = self.traits.capacity or len(items) or 1
        return (items[first : first + size] for first in range(0, len(items), size))

    def start(self, tasks: Sequence[Task]) -> list[HostedEpisode]:
        """An episode for each task. One that could not start already has its judgement."""
        episodes = [HostedEpisode(task, next(self._numbers)) for task in tasks]
        for episode, answer in self._each("start", {episode: {"task": episode.task} for episode in episodes}):
            opened = _read(answer, lambda value: (messages_from(value["messages"]), list(value["tools"])))
            if isinstance(opened, Judgement):
                episode.judgement = opened
            else:
                episode.messages, episode.tools = opened
                episode.is_question = answer["value"]["is_question"]
        self._discard_errors(episodes)
        return episodes

    def step(self, episodes: Sequence[HostedEpisode], replies: Sequence[Reply]) -> list[Turn | Judgement]:
        """An episode that has ended gives its judgement again, and the environment never hears the reply."""
        pairs = zip(episodes, replies, strict=True)
        said = {episode: self._for_the_grader(reply) for episode, reply in pairs if not episode.judgement}
        responses = self._judge_groups(said)
        alone = {episode: {"reply": reply} for episode, reply in said.items() if episode not in responses}
        responses |= {episode: _read(answer, response_from) for episode, answer in self._each("step", alone)}
        for episode, reply in said.items():
            episode.record(reply, responses[episode])
        self._discard_errors(list(said))
        return [episode.judgement or responses[episode] for episode in episodes]

    def stop(self, episodes: Sequence[HostedEpisode], reason: str) -> None:
        """Ends those still open, because the model has run out of turns or tokens. Each then has its judgement."""
        going = [episode for episode in episodes if not episode.judgement]
        for episode, answer in self._each("stop", {episode: {"reason": reason} for episode in going}):
            judgement = _read(answer, lambda value: value and response_from(value))
            episode.judgement = judgement if isinstance(judgement, Judgement) else episode.unfinished(reason)
            episode.stopped = reason
        self._discard_errors(going)

    def advise(self, episodes: Sequence[HostedEpisode]) -> list[Reply | None]:
        """What the adapter's scripted player would say next. None if it has none, or the episode has ended."""
        asked = {each: {"task": each.task, "messages": each.messages} for each in episodes if not each.judgement}
        replies = {}
        for episode, answer in self._each("advise", asked):
            reply = _read(answer, lambda value: value and Reply(**value))
            if isinstance(reply, Judgement):
                episode.judgement = reply
            else:
                replies[episode] = reply
        self._discard_errors(list(asked))
        return [replies.get(episode) for episode in episodes]

    def _for_the_grader(self, reply: Reply) -> Reply:
        if not self._calls_functions:
            return replace(reply, token_ids=None, trainer_state=None, group=None)
        if reply.token_ids is None and self.tokenize:
            return replace(reply, token_ids=self.tokenize(reply.text))
        return reply

    def _judge_groups(self, said: dict[HostedEpisode, Reply]) -> dict[HostedEpisode, Turn | Judgement]:
        """One call for each group of replies to a question, made on its first episode."""
        groups: dict[int, list[HostedEpisode]] = defaultdict(list)
        for episode, reply in said.items():
            if episode.is_question and reply.group is not None:
                episode.group = groups[reply.group]
                episode.group.append(episode)
        asked = {
            first: {"others": [each.number for each in others], "replies": [said[each] for each in first.group]}
            for first, *others in groups.values()
        }
        responses: dict[HostedEpisode, Turn | Judgement] = {}
        timeouts = CALLS_FOR_A_REPLY * max(map(len, groups.values()), default=1)
        for first, answer in self._each("judge_group", asked, timeouts):
            answers = (
                [answer] * len(first.group) if "error" in answer else [{"value": each} for each in answer["value"]]
            )
            responses |= {each: _read(own, response_from) for each, own in zip(first.group, answers, strict=True)}
        return responses

    def _each(
        self, call: str, asked: dict[HostedEpisode, dict[str, Any]], timeouts: int = 1
    ) -> Iterator[tuple[HostedEpisode, Answer]]:
        """Every episode gets one answer. Those that only waited behind a crash get theirs from the next process."""
        while asked:
            answers = {} if call == "start" else self._restore(list(asked))
            answers = answers or self._call(call, asked, timeouts)
            yield from answers.items()
            asked = {episode: arguments for episode, arguments in asked.items() if episode not in answers}

    def _restore(self, episodes: list[HostedEpisode]) -> dict[HostedEpisode, Answer]:
        """Brings the episodes of a lost process back by replay. Returns the errors of those that cannot be."""
        lost = [episode for episode in episodes if episode.generation != self._connection.generation]
        if not self.traits.deterministic:
            return {episode: {"error": LOST} for episode in lost}
        answers = self._call("restore", {each: {"task": each.task, "replies": each.replies} for each in lost})
        return {episode: answer for episode, answer in answers.items() if "error" in answer}

    def _call(
        self, call: str, asked: dict[HostedEpisode, dict[str, Any]], timeouts: int = 1
    ) -> dict[HostedEpisode, Answer]:
        episodes, threads = list(asked), self.traits.concurrency
        for episode in episodes:
            episode.generation = self._connection.generation
        arguments = [{"episode": episode.number, **asked[episode]} for episode in episodes]
        answers = self._connection.call(call, arguments, threads, timeouts) if asked else {}
        return {episodes[index]: answer for index, answer in answers.items()}

    def _discard_errors(self, episodes: list[HostedEpisode]) -> None:
        held = [episode for episode in episodes if episode.generation == self._connection.generation]
        self._call("discard", {each: {} for each in held if each.judgement and each.judgement.outcome is Outcome.ERROR})


def _read(answer: Answer, parse: Callable[[Any], T]) -> T | Judgement:
    try:
        if "error" not in answer:
            return parse(answer["value"])
        reason = answer["error"]
    except (ValueError, TypeError, KeyError) as error:
        reason = f"The environment's answer is not valid: {error}."
    return Judgement(Outcome.ERROR, None, None, reason)
