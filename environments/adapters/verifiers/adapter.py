"""Opens a verifiers package in the interface that it was written for."""

import os
import random
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from environments.adapters.base import refuse_grader
from environments.adapters.model_calls import LoopEpisode
from environments.adapters.verifiers import VerifiersOptions
from environments.adapters.verifiers.chat_server import ChatServer
from environments.episodes import Environment, Episode, Judgement, Player, Survey, Task, Traits

# Most packages on the Hub are written for `load_environment`, and set no upper limit. 0.4 has dropped it.
CLASSIC_VERSIONS = "verifiers>=0.1.11,<0.4"
CALLS_AT_ONCE = 64
_CLASSIC = re.compile(r"\bload_environment\b")
_TASKSET = re.compile(r"__all__\s*=.*Taskset", re.DOTALL)


class Verifiers(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        options = VerifiersOptions.read(settings)
        return Traits(
            deterministic=options.deterministic,
            needs_network=options.network,
            concurrency=CALLS_AT_ONCE,
            timeout_seconds=options.timeout_seconds,
        )

    @classmethod
    def survey(cls) -> Survey:
        """From their source, since importing one fails on the wrong version of the library."""
        sources = {name: _source_of(name) for name in _candidates()}
        names = sorted(name for name, source in sources.items() if _CLASSIC.search(source) or _TASKSET.search(source))
        version = tuple(map(int, re.findall(r"\d+", metadata.version("verifiers"))[:3]))
        is_classic = any(_CLASSIC.search(source) for source in sources.values())
        return Survey(names, [CLASSIC_VERSIONS] if is_classic and not (0, 1, 11) <= version < (0, 4) else [])

    def __init__(self, name: str, settings: dict[str, Any], grader: Any) -> None:
        refuse_grader(grader, "A verifiers environment")
        self._options, self._server = VerifiersOptions.read(settings), ChatServer()
        if any((folder := Path(os.environ["HELDOUT_PACKAGE"])).iterdir()):
            # Where its data files are.
            os.chdir(folder)
        # Some draw their tasks from the global generator.
        random.seed(0)
        if _CLASSIC.search(_source_of(name)):
            from environments.adapters.verifiers.classic import ClassicEnvironment

            self._library: Any = ClassicEnvironment(name, self._options, self._server.url)
        else:
            from environments.adapters.verifiers.taskset import TasksetEnvironment

            self._library = TasksetEnvironment(name, self._options, self._server.url)

    def refine(self, declared: Traits) -> Traits:
        return replace(declared, capacity=self._library.capacity)

    def tasks(self, seed: int) -> Iterator[Task]:
        return self._library.samples.tasks(seed)

    def episode(self, task: Task) -> Episode:
        own = self._library.samples.of(task).own

        async def play(episode: LoopEpisode) -> Judgement:
            with self._server.serving(episode) as model:
                return await self._library.play(own, model)

        return LoopEpisode(play)

    def solution(self, task: Task) -> Player | None:
        return self._library.samples.solution(task)

    def close(self) -> None:
        self._library.close()


def _candidates() -> Iterator[str]:
    """The distributions that need verifiers or were built from source, and the modules of a plain folder."""
    for each in metadata.distributions():
        needs_it = any(re.match(r"verifiers\b(?![-_])", requirement) for requirement in each.requires or ())
        if each.name != "verifiers" and (needs_it or each.read_text("direct_url.json")):
            yield each.name
    folder = Path(os.environ["HELDOUT_PACKAGE"])
    yield from (path.stem for path in folder.glob("[!_.]*.py"))
    yield from (path.parent.name for path in folder.glob("*/__init__.py"))


def _source_of(name: str) -> str:
    """Of the module that verifiers imports for this name. Empty for a taskset that it ships itself."""
    module = name.rpartition("/")[2].partition("@")[0].replace("-", "_")
    spec = module.isidentifier() and (find_spec(module) or find_spec(module.lower()))
    is_source = spec and spec.origin and spec.origin.endswith(".py")
    return Path(spec.origin).read_text(errors="replace") if is_source and spec and spec.origin else ""
