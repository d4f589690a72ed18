"""MiniWoB++'s pages in real Chromium. A task is an instruction together with the page that it is about."""

from collections.abc import Iterator
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any

from environments.adapters.extras import require_extra
from environments.adapters.miniwob.browser import (
    CHROMIUM_VARIABLE,
    PATIENCE_SECONDS,
    Browser,
    chromium_files,
    find_chromium,
)
from environments.adapters.miniwob.episode import PageEpisode
from environments.adapters.miniwob.page import Page
from environments.adapters.miniwob.solutions import SOLVERS, winning_actions
from environments.adapters.options import Options, refuse_grader
from environments.adapters.seeded import seeded_tasks
from environments.episodes import Environment, EnvironmentFailure, Player, Task, Traits, script
from environments.graders import Grader

# Each holds a process of Chromium's.
OPEN_TABS = 8


class MiniWoB(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        Options.read(settings)
        program = find_chromium()
        return Traits(
            # Many pages have timers, or show the date. Those with a scripted player have been seen to repeat.
            deterministic=name in SOLVERS,
            capacity=OPEN_TABS,
            timeout_seconds=2 * PATIENCE_SECONDS,
            readable=(program, *chromium_files(program)) if program else (),
            variables={CHROMIUM_VARIABLE: program} if program else {},
        )

    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        refuse_grader(grader, "A MiniWoB++ page")
        require_extra("miniwob", "playwright")
        self._name, self._url = name, _page_file(name).as_uri()
        self._browser = Browser()

    def tasks(self, seed: int) -> Iterator[Task]:
        return seeded_tasks(self._task, seed)

    def episode(self, task: Task) -> PageEpisode:
        return self._episode(task.data["seed"])

    def solution(self, task: Task) -> Player | None:
        actions = winning_actions(self._name, task.prompt)
        return script(*actions) if actions else None

    def close(self) -> None:
        self._browser.close()

    def _task(self, seed: int) -> Task:
        with closing(self._episode(seed)) as episode:
            return Task(episode.start()[0]["content"], "", data={"seed": seed})

    def _episode(self, seed: int) -> PageEpisode:
        tab = self._browser.open(self._url, reusable=self._name in SOLVERS)
        return PageEpisode(self._browser, Page(tab, seed))


def _page_file(name: str) -> Path:
    """Found without importing the package, whose Selenium and Gymnasium are not needed."""
    folder = Path(str(metadata.distribution("miniwob").locate_file("miniwob/html/miniwob")))
    pages = {path.stem: path for path in folder.glob("*.html")}
    if name not in pages:
        raise EnvironmentFailure(f"MiniWoB++ has no page {name!r}. It has: {', '.join(sorted(pages))}.")
    return pages[name]
