"""TextArena's single-player games. A task is an opening position and its secret, and only a win passes."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

from environments.adapters.base import refuse_grader, seeded_tasks
from environments.adapters.offensive_words import is_offensive
from environments.adapters.textarena import ADAPTER, GAMES
from environments.adapters.textarena.game import Game, winning_moves
from environments.episodes import Environment, EnvironmentFailure, Player, Task, Traits, script
from environments.graders import Grader

# Hunspell's flags: M takes a possessive, which nouns do, and ! marks a word that is never to be suggested.
_NOUN = re.compile(r"^([a-z]+)/(?=\w*M)\w+$", re.MULTILINE)


class TextArena(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        return Traits(deterministic=True, timeout_seconds=60)

    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        if problem := ADAPTER.problem(name, settings):
            raise EnvironmentFailure(problem)
        refuse_grader(grader, "A TextArena game")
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


def word_list(lengths: range, chosen: object) -> list[str]:
    """`chosen` is the recipe's own list, if it has one."""
    if chosen is None:
        nouns = _NOUN.findall(files("textarena.envs.utils.data").joinpath("en_US.dic").read_text("latin-1"))
        words = [word for word in nouns if not is_offensive(word)]
    elif isinstance(chosen, list) and all(isinstance(word, str) for word in chosen):
        words = _guessable([word.strip().lower() for word in chosen])
    else:
        raise EnvironmentFailure("The setting words must be a list of words.")
    if not (fitting := sorted({word for word in words if len(word) in lengths})):
        raise EnvironmentFailure(f"None of the words has from {lengths[0]} to {lengths[-1]} letters.")
    return fitting


def _guessable(words: list[str]) -> list[str]:
    from textarena.envs.utils.word_lists import EnglishDictionary

    dictionary = EnglishDictionary(keep_proper_nouns=False, include_nltk=True)
    if unknown := [word for word in words if not dictionary.is_english_word(word)]:
        raise EnvironmentFailure(f"The game would refuse these words as guesses: {', '.join(unknown[:10])}.")
    return words


@contextmanager
def without_nltk() -> Iterator[None]:
    """TextArena is imported inside this. Its games call `nltk.download` on import, even when the data is there.

    They keep the stand-in that they imported, whose lists are empty, and are handed their words afterwards.
    """
    corpus = SimpleNamespace(words=SimpleNamespace(words=lambda *_: []))
    nltk = SimpleNamespace(corpus=corpus, download=lambda *_, **__: True, pos_tag=lambda _: [])
    stand_ins: dict[str, Any] = {"nltk": nltk, "nltk.corpus": corpus}
    real = {name: sys.modules[name] for name in stand_ins if name in sys.modules}
    sys.modules.update(stand_ins)
    try:
        _share_dictionary()
        yield
    finally:
        for name in stand_ins:
            del sys.modules[name]
        sys.modules.update(real)


@cache
def _share_dictionary() -> None:
    """Building one takes seconds, and every game would build its own."""
    from textarena.envs.utils import word_lists

    word_lists.EnglishDictionary = cache(word_lists.EnglishDictionary)
