"""The client of an environment's host process. All code but the adapters reaches environments through it."""

import copy
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, Self, TypeVar

from environments.adapters.registry import adapter_named
from environments.episodes import EnvironmentFailure, Judgement, Message, Reply, Task, Tool, Traits, Turn
from environments.graders.composed import most_seconds
from environments.graders.spec import GraderSpec, MathPart, PythonPart
from environments.host import process
from environments.host.process import Answer, Connection, traits_of
from environments.host.wire import messages_from, response_from, task_from
from environments.packages.archive import PACKAGES_INPUT, file_name, own_settings, package_in
from environments.packages.store import Installed, Store
from runs.protocol.vocabulary import Outcome

FIRST_BATCH, LARGEST_BATCH = 32, 512
ENVIRONMENT_GRADER: dict[str, Any] = {"kind": "environment"}
# A function that fails on a group is given each reply alone, and then the group of those that it could score.
CALLS_FOR_A_REPLY = 3
TESTS_AT_ONCE = min(2 * (os.cpu_count() or 1), 8)
LOST = "The episode was lost when the environment's process ended."

T = TypeVar("T")

SOLUTION_TURNS = 2000


@dataclass(eq=False)
class HostedEpisode:
    """An episode's messages, rewards and ending, on the client's side. Only `HostedEnvironment` changes it."""

    task: Task
    number: int
    # Which of the environment's successive processes holds it. They count from 1.
    generation: int = 0
    tools: list[Tool] = field(default_factory=list)
    # Whether it is a single question, whose grader can judge a group's replies together.
    is_question: bool = False
    # The episodes that were judged together with it, itself among them.
    group: list["HostedEpisode"] = field(default_factory=list, repr=False)
    # The whole conversation, from the opening on.
    messages: list[Message] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    # The reward of each reply's own turn, if it had one.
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


class HostedEnvironment:
    """What goes wrong in an episode is its `error`, and is not raised. The constructor does not wait for the process.

    Use an instance from one thread, or from up to `traits.concurrency` that each pass one episode or group at a time.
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
        store: Store | None = None,
    ) -> None:
        """`grader` is a recipe's, as JSON. The adapter finds `inputs`, by default the job's, at `$HELDOUT_INPUTS`.

        A package that `store` lacks is built first, and that is waited for.
        """
        self.adapter, self.name, self.settings, self.grader = (
            adapter,
            name,
            settings or {},
            grader or ENVIRONMENT_GRADER,
        )
        inputs = inputs or (Path(os.environ["HELDOUT_INPUTS"]) if "HELDOUT_INPUTS" in os.environ else None)
        package, own = _package(adapter, self.settings, inputs, store), own_settings(self.settings)
        traits, grader_spec = traits_of(adapter, name, own, package), GraderSpec.model_validate(self.grader)
        code_seconds = most_seconds(grader_spec)
        traits = replace(traits, timeout_seconds=traits.timeout_seconds + code_seconds)
        traits = replace(traits, executes_replies=traits.executes_replies or code_seconds > 0)
        if adapter == "task_set" and code_seconds and not _shares_a_process(grader_spec):
            # Each reply's tests have a sandbox of their own, so a reply that never ends need hold up no other.
            traits = replace(traits, concurrency=TESTS_AT_ONCE)
        if traits.executes_replies and not process.is_available():
            raise EnvironmentFailure(f"Grading {name} executes code, so it needs a sandbox. {process.NO_SANDBOX}")
        opening = {"adapter": adapter, "name": name, "settings": own, "grader": self.grader}
        self._connection = Connection(opening | {"system_prompt": system_prompt}, traits, inputs, package)
        self._numbers = count()
        # A Python grader is given a group's replies to a question together.
        self.judges_groups = bool(grader_spec.files)
        self.has_judge = bool(grader_spec.judges)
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

    def in_new_process(self) -> Self:
        """The same environment beside this one, with none of its episodes."""
        other = copy.copy(self)
        other._connection = self._connection.copy()
        return other

    def tasks(self, seed: int) -> Iterator[Task]:
        """Raises `EnvironmentFailure` if the environment cannot open, or cannot give its tasks."""
        offset = 0
        while True:
            arguments = {"seed": seed, "offset": offset, "count": min(max(offset, FIRST_BATCH), LARGEST_BATCH)}
            answer = self._connection.ready()[0].call("tasks", arguments, self.traits.timeout_seconds)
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
        if not self.judges_groups:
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
        def ask(episode: HostedEpisode) -> Answer:
            return self._ask(call, episode, asked[episode], timeouts)

        if len(asked) <= 1 or self.traits.concurrency == 1:
            return zip(asked, list(map(ask, asked)), strict=True)
        with ThreadPoolExecutor(self.traits.concurrency) as pool:
            return zip(asked, pool.map(ask, asked), strict=True)

    def _ask(self, call: str, episode: HostedEpisode, arguments: dict[str, Any], timeouts: int) -> Answer:
        """A crash costs only the calls that were under way. Replay brings the other episodes back, if it can."""
        is_lost = call != "start" and not self._connection.holds(episode.generation)
        if is_lost and call == "discard":
            return {"value": None}
        if is_lost and not self.traits.deterministic:
            return {"error": LOST}
        try:
            host, episode.generation = self._connection.ready()
        except EnvironmentFailure as failure:
            return {"error": str(failure)}
        seconds, threads, which = self.traits.timeout_seconds, self.traits.concurrency, {"episode": episode.number}
        if is_lost:
            restored = host.call(
                "restore", which | {"task": episode.task, "replies": episode.replies}, seconds, threads
            )
            if "error" in restored:
                return restored
        return host.call(call, which | arguments, timeouts * seconds, threads)

    def _discard_errors(self, episodes: list[HostedEpisode]) -> None:
        self._each(
            "discard", {each: {} for each in episodes if each.judgement and each.ending.outcome is Outcome.ERROR}
        )


def _package(adapter: str, settings: dict[str, Any], inputs: Path | None, store: Store | None) -> Installed | None:
    if sha256 := package_in(settings):
        return (store or Store()).unpacked((inputs or Path()) / PACKAGES_INPUT / file_name(sha256), sha256)
    if library := adapter_named(adapter).package:
        raise EnvironmentFailure(f"The adapter {adapter} needs a package that holds {library}, and none is named.")
    return None


def _shares_a_process(grader: GraderSpec) -> bool:
    return any(isinstance(part, PythonPart | MathPart) for part in grader.parts)


def _read(answer: Answer, parse: Callable[[Any], T]) -> T | Judgement:
    try:
        if "error" not in answer:
            return parse(answer["value"])
        reason = answer["error"]
    except (ValueError, TypeError, KeyError) as error:
        reason = f"The environment's answer is not valid: {error}."
    return Judgement(Outcome.ERROR, None, None, reason)


# The next reply of each open episode, or None to stop it. An episode comes with its task's place in the list.
Players = Callable[[dict[HostedEpisode, int]], list[Reply | None]]


def play(hosted: HostedEnvironment, tasks: Sequence[Task], players: Players, max_turns: int) -> list[HostedEpisode]:
    """Plays a whole episode of each task, with no model."""
    episodes: list[HostedEpisode] = []
    for wave in hosted.waves(tasks):
        started = hosted.start(wave)
        for _ in range(max_turns):
            going = {each: place for place, each in enumerate(started, len(episodes)) if not each.judgement}
            if not going:
                break
            replies = dict(zip(going, players(going), strict=True))
            hosted.stop([episode for episode in going if replies[episode] is None], "The player had nothing to say.")
            said = {episode: reply for episode, reply in replies.items() if reply}
            hosted.step(list(said), list(said.values()))
        hosted.stop(started, f"The episode had not ended after {max_turns} turns.")
        episodes += started
    return episodes


def solve(hosted: HostedEnvironment, tasks: Sequence[Task], max_turns: int = SOLUTION_TURNS) -> list[HostedEpisode]:
    """Plays with the adapter's scripted player. Where it has none, the episode has no `replies`."""
    return play(hosted, tasks, lambda going: hosted.advise(list(going)), max_turns)


def repeat(hosted: HostedEnvironment, tasks: Sequence[Task], reply: Reply, max_turns: int) -> list[HostedEpisode]:
    """Plays the same reply on every turn."""
    return play(hosted, tasks, lambda going: [reply for _ in going], max_turns)


def recite(hosted: HostedEnvironment, tasks: Sequence[Task], scripts: Sequence[Sequence[Reply]]) -> list[HostedEpisode]:
    """Plays a fixed list of replies for each task, and then stops."""

    def players(going: dict[HostedEpisode, int]) -> list[Reply | None]:
        return [next(iter(scripts[place][len(episode.replies) :]), None) for episode, place in going.items()]

    return play(hosted, tasks, players, max(map(len, scripts), default=0))


def replay(hosted: HostedEnvironment, episodes: Sequence[HostedEpisode]) -> list[HostedEpisode]:
    """A score may depend on the rest of its group, so whole groups are played again."""
    whole = list(dict.fromkeys(member for episode in episodes for member in episode.group or [episode]))
    played = recite(hosted, [episode.task for episode in whole], [episode.replies for episode in whole])
    again = dict(zip(whole, played, strict=True))
    return [again[episode] for episode in episodes]
