"""Keeps obscene words and slurs out of the tasks that are drawn from word lists.

It joins three published lists, since each misses words that another has. Leaving out a harmless word costs nothing.
"""

import json
import re
from functools import cache
from importlib import metadata
from pathlib import Path

from environments.episodes import EnvironmentFailure

_WORD = re.compile(r"[a-z]+")
_ENDINGS = ("", "s", "es", "d", "ed", "ing", "er", "ers", "y")
SHORTEST_STEM = 3
# Slurs that dictionaries hold and all three lists lack. This addition is model-labelled.
_UNLISTED = """
    blackamoor bohunk boong catamite cretin darkey darky dike gipsy greaser harlot imbecile jewess midget mongoloid
    mulatto octoroon papist peckerwood pederast picaninny piccaninny poofter quadroon redneck redskin sheeny shiksa
    shylock sodomite spastic strumpet trollop wog
"""


def is_offensive(text: str) -> bool:
    """Whether any of its words is listed, with or without an ending."""
    forms, slurs = _lists()
    return bool(slurs.search(text := text.lower())) or not forms.isdisjoint(_WORD.findall(text))


@cache
def _lists() -> tuple[set[str], re.Pattern[str]]:
    obscene = _read("better-profanity", "better_profanity/profanity_wordlist.txt").lower().splitlines()
    obscene += json.loads(_read("glin-profanity", "glin_profanity/data/dictionaries/english.json"))["words"]
    obscene += _UNLISTED.split()
    # This list is meant to be found inside other words too.
    slurs = json.loads(_read("wordfilter", "wordfilter/badwords.json"))
    forms = {word + ending for word in obscene if len(word) >= SHORTEST_STEM for ending in _ENDINGS}
    return forms, re.compile("|".join(map(re.escape, slurs)))


def _read(package: str, path: str) -> str:
    """Only the lists are needed. The packages' own matching is for disguised words in chat, and is far slower."""
    try:
        return Path(str(metadata.distribution(package).locate_file(path))).read_text("utf-8")
    except metadata.PackageNotFoundError:
        raise EnvironmentFailure(f"This worker lacks {package}, which word tasks need. Run `make install`.") from None
