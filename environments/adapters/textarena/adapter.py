"""TextArena's single-player games. A task is an opening position and its secret, and only a win passes."""

import inspect
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

from environments.adapters.extras import require_extra
from environments.adapters.offensive_words import is_offensive
from environments.adapters.options import refuse_grader
from environments.adapters.seeded import seeded_tasks
from environments.adapters.textarena.game import Game
from environments.adapters.textarena.games import GAMES, game_problem
from environments.adapters.textarena.solutions import winning_moves
from environments.adapters.textarena.words import without_nltk, word_list
from environments.episodes import Environment, EnvironmentFailure, Player, Task, Traits, script
from environments.graders import Grader


class TextArena(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        return Traits(deterministic=True, timeout_seconds=60)

    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        if problem := game_problem(name):
            raise EnvironmentFailure(problem)
        refuse_grader(grader, "A TextArena game")
        require_extra("textarena")
        self._name, self._rules = name, GAMES[name]
        with without_nltk():
            from textarena.envs.registration import ENV_REGISTRY

            registered = ENV_REGISTRY[self._rules.id]
            self._game_class = resolve_name(registered.entry_point)
        self._arguments = registered.kwargs | settings
        self._words = self._word_list()
        self._check_settings(settings)

    def tasks(self, seed: int) -> Iterator[Task]:
        return seeded_tasks(self._task, seed)

    def episode(self, task: Task) -> Game:
        return self._game(task.data["seed"])

    def solution(self, task: Task) -> Player | None:
        moves = winning_moves(self._name, self.episode(task))
        return script(*moves) if moves else None

    def _task(self, seed: int) -> Task:
        game = self._game(seed)
        return Task(game.opening, "", data={"seed": seed}, state=game.secret)

    def _game(self, seed: int) -> Game:
        return Game(self._rules, self._new_game, seed)

    def _new_game(self) -> Any:
        game = self._game_class(**self._arguments)
        if self._words:
            game.word_list = self._words
        if self._name == "crosswords":
            game.word_data = [entry for entry in game.word_data if not is_offensive(entry["word"])]
        return game

    def _word_list(self) -> list[str]:
        if (lengths := self._rules.word_lengths) is None:
            return []
        if isinstance(length := self._arguments.get("word_length"), int):
            lengths = range(length, length + 1)
        return word_list(lengths, self._arguments.pop("words", None))

    def _check_settings(self, settings: dict[str, Any]) -> None:
        known = set(inspect.signature(self._game_class).parameters)
        if self._words:
            # `hardcore` would choose among NLTK's lists.
            known = known - {"hardcore"} | {"words"}
        if unknown := settings.keys() - known:
            listed = ", ".join(sorted(known)) or "none"
            raise EnvironmentFailure(f"TextArena's {self._name} has no setting {min(unknown)}. It has: {listed}.")
        try:
            self._game(0).stop("")
        except Exception as error:
            raise EnvironmentFailure(f"TextArena's {self._name} cannot start with these settings: {error}") from error
