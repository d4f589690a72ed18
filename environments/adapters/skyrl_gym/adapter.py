"""SkyRL-Gym. A row of SkyRL's data is a task, and its environment is made and stepped as SkyRL's generator does it."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from environments.adapters.base import refuse_grader
from environments.adapters.gyms import SteppedEpisode
from environments.adapters.rows import Row, Rows, field_of, filled, package_file
from environments.adapters.skyrl_gym import SkyRLOptions
from environments.episodes import Environment, EnvironmentFailure, Message, Player, Task, Traits, script

if TYPE_CHECKING:
    from environments.graders import Grader

# These only compare text, and this is a right reply in each.
TEXT_COMPARISONS = {
    "gsm8k": "#### ${reward_spec.ground_truth}",
    "gsm8k_multi_turn": "#### ${reward_spec.ground_truth}",
    "aime": "Answer: ${reward_model.ground_truth}",
}
# The library's own environments, each of which pays 1 for a right answer and less for any other.
SHIPPED = (*TEXT_COMPARISONS, "lcb", "text2sql", "search", "searchcode")
# As SkyRL's `max_env_workers`.
THREADS = 32
FORMATS = {".parquet": "parquet", ".json": "json", ".jsonl": "json"}


class SkyRLGym(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        options = SkyRLOptions.read(settings)
        if name in TEXT_COMPARISONS:
            return options.traits(known_to_repeat=True)
        return options.traits(executes_replies=True, concurrency=THREADS)

    def __init__(self, name: str, settings: dict[str, Any], grader: "Grader | None") -> None:
        import skyrl_gym
        from omegaconf import OmegaConf

        refuse_grader(grader, "A SkyRL-Gym environment")
        self._name, self._options = name, SkyRLOptions.read(settings)
        if self._options.entry_point:
            skyrl_gym.register(id=name, entry_point=self._options.entry_point)
        if name not in skyrl_gym.registry:
            known = ", ".join(skyrl_gym.registry)
            raise EnvironmentFailure(f"SkyRL-Gym has no environment {name}. Set entry_point, or choose from: {known}.")
        # A wrong entry point fails here, and not in every episode.
        skyrl_gym.envs.registration.load_env_creator(skyrl_gym.spec(name).entry_point)
        self._make, self._config = skyrl_gym.make, OmegaConf.create(self._options.env_config)
        self._rows = Rows(self._options, _read, self._opening)
        # So that a path in `env_config`, such as that of a database, can name the package's files.
        os.chdir(os.environ["HELDOUT_PACKAGE"])

    def tasks(self, seed: int) -> Iterator[Task]:
        return self._rows.tasks(seed)

    def episode(self, task: Task) -> "SkyRLEpisode":
        extras: Row = self._rows.row(task) | {"max_turns": self._options.max_turns}
        prompt = extras.pop("prompt")
        extras.pop("env_class", None)
        pass_at = 1 if self._options.pass_at is None and self._name in SHIPPED else self._options.pass_at
        return SkyRLEpisode(self._make(self._name, env_config=self._config, extras=extras), prompt, pass_at)

    def solution(self, task: Task) -> Player | None:
        reference = self._options.reference or TEXT_COMPARISONS.get(self._name)
        return script(filled(reference, self._rows.row(task))) if reference else None

    def _opening(self, row: Row) -> list[Message]:
        if (own := row.get("env_class")) not in (None, self._name):
            raise EnvironmentFailure(f"Its env_class is {own}, not {self._name}. Give each its own file, and mix them.")
        prompt = field_of(row, "prompt")
        if not (isinstance(prompt, list) and all(isinstance(each, dict) and "role" in each for each in prompt)):
            raise EnvironmentFailure("Its prompt is not a list of messages.")
        return prompt


class SkyRLEpisode(SteppedEpisode):
    def __init__(self, env: Any, prompt: list[Message], pass_at: float | None) -> None:
        super().__init__(pass_at)
        self._env, self._prompt = env, prompt

    def start(self) -> list[Message]:
        return self._env.init(self._prompt)[0]

    def act(self, text: str) -> tuple[list[Message], float, bool]:
        output = self._env.step(text)
        return output["observations"], output["reward"], output["done"]

    def close(self) -> None:
        self._env.close()


def _read(name: str) -> Sequence[Row]:
    """With the library that SkyRL uses, so that a row's fields have the same types."""
    from datasets import Dataset

    path = package_file(name)
    if (kind := FORMATS.get(path.suffix.lower())) is None:
        raise EnvironmentFailure(f"{name} must end in one of: {', '.join(FORMATS)}.")
    try:
        return getattr(Dataset, f"from_{kind}")(str(path))
    except Exception as error:
        raise EnvironmentFailure(f"{name} cannot be read as {kind}: {error.__cause__ or error}") from error
