"""GEM. A task is what a seeded `reset` gives, together with a game's secret."""

import random
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from environments.adapters.base import refuse_grader, seeded_tasks
from environments.adapters.gem import GemOptions, is_benchmark, slug
from environments.adapters.gem.games import GAME_SECRETS, winning_replies
from environments.adapters.gyms import SteppedEpisode
from environments.episodes import Environment, EnvironmentFailure, Message, Player, Split, Survey, Task, Traits, script
from runs.protocol.text import digest_of

if TYPE_CHECKING:
    from environments.graders import Grader

GAMES, SHIPPED = "gem.envs.game_env.", "gem.envs."
WIN = "Congratulations!"
ANY_MOVE = "\\boxed{…}"


class Gem(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        options = GemOptions.read(settings)
        # The graders of maths and code have time limits, and a tool runs whatever it is given.
        repeats = slug(name).startswith(("game-", "rg-")) and not (options.wrappers or options.entry_point)
        return options.traits(known_to_repeat=repeats, executes_replies=True)

    @classmethod
    def survey(cls) -> Survey:
        from gem.envs.registration import ENV_REGISTRY

        return Survey(list(ENV_REGISTRY))

    def __init__(self, name: str, settings: dict[str, Any], grader: "Grader | None") -> None:
        import gem

        refuse_grader(grader, "A GEM environment")
        self.options = GemOptions.read(settings)
        if self.options.entry_point:
            gem.register(name, self.options.entry_point)
        self._id = _registered(name)
        first = self._make()
        self.module = type(first.unwrapped).__module__
        first.reset(seed=0)
        # An environment with a data set is slow to make, and may start processes. Where it can save its state, one
        # instance serves every episode. Each reset starts from this state, or it would depend on those before it.
        self.shared_state = first.get_state() if hasattr(first.unwrapped, "get_state") else None
        self._idle = [first]

    def tasks(self, seed: int) -> Iterator[Task]:
        return seeded_tasks(self._task, seed)

    def episode(self, task: Task) -> "GemEpisode":
        return GemEpisode(self, task.data["seed"])

    def solution(self, task: Task) -> Player | None:
        with closing(self.episode(task)) as episode:
            episode.start()
            replies = winning_replies(episode.env.unwrapped)
        return script(*replies) if replies else None

    def borrow(self) -> Any:
        if self.shared_state is not None:
            return self._idle[0]
        return self._idle.pop() if self._idle else self._make()

    def give_back(self, env: Any) -> None:
        if self.shared_state is None:
            self._idle.append(env)

    def _make(self) -> Any:
        import gem

        env = gem.make(self._id, **self.options.arguments)
        for name in self.options.wrappers:
            from gem.wrappers.wrapper_factory import WRAPPER_FACTORY

            env = WRAPPER_FACTORY[name](env)
        return env

    def _task(self, seed: int) -> Task:
        with closing(GemEpisode(self, seed)) as episode:
            game = episode.env.unwrapped
            secrets = self.options.hidden or GAME_SECRETS.get(type(game).__name__, ())
            # A game's rules have a random example of a move, by which one puzzle would be on both sides of the split.
            has_example = self.module.startswith(GAMES) and "seed" not in secrets
            with patch.object(game, "sample_random_action", lambda: ANY_MOVE) if has_example else nullcontext():
                [opening] = episode.start()
            hidden = [seed if name == "seed" else getattr(game, name) for name in secrets]
        state = digest_of(repr(hidden))[:16] if hidden else ""
        split = Split.HELD_OUT if is_benchmark(self._id) else None
        return Task(str(opening["content"]), "", {"seed": seed}, state=state, split=split)


class GemEpisode(SteppedEpisode):
    def __init__(self, owner: Gem, seed: int) -> None:
        super().__init__(owner.options.pass_at)
        self._owner, self._seed, self.env = owner, seed, owner.borrow()
        self._state = owner.shared_state
        self._generators: tuple[Any, Any] | None = None
        self._last: tuple[str, float] = "", 0

    def start(self) -> list[Message]:
        with self._resumed():
            return [_message(*self.env.reset(seed=self._seed))]

    def act(self, text: str) -> tuple[list[Message], float, bool]:
        from gem.utils.constants import TERMINAL_STATE

        with self._resumed():
            observation, reward, terminated, truncated, info = self.env.step(text)
        self._last, done = (observation, reward), terminated or truncated
        # After the last move, the suffix would still ask for the next.
        return [] if observation == TERMINAL_STATE else [_message(observation, {} if done else info)], reward, done

    def has_won(self) -> bool | None:
        """Not by the total reward: games pay for progress, and tools for being used."""
        observation, reward = self._last
        if self._owner.module.startswith(GAMES):
            return observation.startswith(WIN)
        return reward >= 1 if self._owner.module.startswith(SHIPPED) else None

    def close(self) -> None:
        self._owner.give_back(self.env)

    @contextmanager
    def _resumed(self) -> Iterator[None]:
        """GEM draws from the global generators, also during play, and the open episodes take turns."""
        import numpy

        if self._generators:
            random.setstate(self._generators[0])
            numpy.random.set_state(self._generators[1])
        if self._state is not None:
            self.env.set_state(self._state)
        yield
        self._generators = random.getstate(), numpy.random.get_state()
        if self._state is not None:
            self._state = self.env.get_state()


def _message(observation: str, info: dict[str, Any]) -> Message:
    """As GEM's `ObservationWrapper` joins them. A game's board is in the suffix."""
    if (suffix := info.get("suffix", "")) and not observation.endswith("\n"):
        observation += "\n"
    return Message(role="user", content=info.get("prefix", "") + observation + suffix)


def _registered(name: str) -> str:
    from gem.envs.registration import ENV_REGISTRY

    ids = {slug(each): each for each in ENV_REGISTRY}
    if name in ENV_REGISTRY or name in ids:
        return name if name in ENV_REGISTRY else ids[name]
    nearest = ", ".join(get_close_matches(name, ENV_REGISTRY, n=5, cutoff=0))
    raise EnvironmentFailure(
        f"GEM has no environment {name}. Set entry_point, or choose another. The nearest: {nearest}."
    )
