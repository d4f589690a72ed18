"""Words for the word games, from the spelling dictionary in TextArena's own package and not from NLTK's downloads."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

from environments.adapters.offensive_words import is_offensive
from environments.episodes import EnvironmentFailure

# Hunspell's flags: M takes a possessive, which nouns do, and ! marks a word that is never to be suggested.
_NOUN = re.compile(r"^([a-z]+)/(?=\w*M)\w+$", re.MULTILINE)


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
