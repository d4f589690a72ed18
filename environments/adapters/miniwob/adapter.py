"""MiniWoB++'s pages in real Chromium. A task is an instruction together with the page that it is about."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any

from environments.adapters import screens
from environments.adapters.base import Options, refuse_grader, seeded_tasks
from environments.adapters.miniwob import SCREENSHOTS
from environments.adapters.miniwob.browser import (
    CHROMIUM_VARIABLE,
    TIMEOUT_SECONDS,
    Browser,
    Page,
    chromium_files,
    find_chromium,
)
from environments.adapters.screens import ALLOWED_MISTAKES, KEYS, LONGEST_TEXT, NO_ACTION, key_named, unquoted
from environments.episodes import (
    Environment,
    EnvironmentFailure,
    Episode,
    Judgement,
    Message,
    Player,
    Reply,
    Task,
    Traits,
    Turn,
    script,
)
from environments.graders import Grader
from environments.graders.reading import without_thinking
from environments.splits import split_of
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Outcome

ACTIONS = "Reply with one action: click NUMBER, type NUMBER TEXT, select NUMBER OPTION or press KEY."

_ON_ELEMENT = re.compile(r"\b(click|type|select)\s+(?:on\s+)?\[?([0-9]{1,9})\b\]?[ \t]*(.*)", re.IGNORECASE)
_PRESS = re.compile(rf"\bpress\s+({'|'.join(KEYS)})\b", re.IGNORECASE)
_NUMBER_FIRST = re.compile(r"\s*\[?([0-9]{1,9})\b")

# Each holds a process of Chromium's.
OPEN_TABS = 8


class PageEpisode(Episode):
    actions = ACTIONS

    def __init__(self, browser: Browser, page: Page) -> None:
        self._browser, self.page = browser, page
        self._mistakes = 0
        self._healthy = True

    def start(self) -> list[Message]:
        return [Message(role="user", content=_opening(self.page))]

    def step(self, reply: Reply) -> Turn | Judgement:
        self._healthy = False
        mistake = self._act(without_thinking(reply.text))
        self.page.read()
        self._healthy = True
        if self.page.reward is not None:
            return _judgement(self.page.reward)
        self._mistakes = self._mistakes + 1 if mistake else 0
        if self._mistakes > ALLOWED_MISTAKES:
            return Judgement(Outcome.FAILED, 0.0, None, f"Two actions in a row were invalid. {mistake}")
        return Turn([Message(role="user", content=f"{mistake} {self.actions}") if mistake else self._observation()])

    def close(self) -> None:
        if self._healthy:
            self._browser.release(self.page.tab)
        else:
            self._browser.wait(self.page.tab.close())

    def _observation(self) -> Message:
        return Message(role="user", content=self.page.text)

    def _act(self, text: str) -> str | None:
        """What was wrong with the action, if anything. A reply that begins with a number is a click."""
        if action := _ON_ELEMENT.search(text):
            return self._act_on(action[1].lower(), int(action[2]), unquoted(action[3].strip()))
        if press := _PRESS.search(text):
            self.page.press(key_named(press[1]))
            return None
        if number := _NUMBER_FIRST.match(text):
            return self._act_on("click", int(number[1]), "")
        return NO_ACTION

    def _act_on(self, verb: str, ref: int, text: str) -> str | None:
        if ref not in dict(self.page.elements):
            return f"The page has no element {ref}."
        if verb == "select":
            return None if self.page.select(ref, text) else f"Element {ref} has no such option."
        if verb == "click":
            self.page.click(ref)
        elif 0 < len(text) <= LONGEST_TEXT:
            self.page.type(ref, text)
        else:
            return f"Type from 1 to {LONGEST_TEXT} characters."
        return None


class ScreenshotEpisode(PageEpisode):
    actions = screens.instructions(Page.size)

    @property
    def prompt(self) -> str:
        return f"{self.page.instruction}\n\n{self.actions}"

    def start(self) -> list[Message]:
        self.page.move_mouse_away()
        return [screens.shown(self.page, self.prompt)]

    def _observation(self) -> Message:
        return screens.shown(self.page)

    def _act(self, text: str) -> str | None:
        return screens.act(self.page, text)


def _opening(page: Page) -> str:
    return f"{page.instruction}\n\n{page.text}\n\n{ACTIONS}"


def _judgement(reward: float) -> Judgement:
    if reward >= 1:
        return Judgement(Outcome.PASSED, 1.0, None, "The page paid its full reward.")
    # Were a wrong action paid less than none, the model would learn to do nothing.
    return Judgement(
        Outcome.FAILED, max(float(reward), 0.0), None, f"The page ended the episode and paid {reward:.2g}."
    )


class MiniWoB(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        Options.read(settings)
        program = find_chromium()
        return Traits(
            # Many pages have timers, or show the date. Those with a scripted player have been seen to repeat.
            deterministic=name.removesuffix(SCREENSHOTS) in SOLVERS,
            concurrency=OPEN_TABS,
            capacity=OPEN_TABS,
            timeout_seconds=2 * TIMEOUT_SECONDS,
            readable=(program, *chromium_files(program)) if program else (),
            variables={CHROMIUM_VARIABLE: program} if program else {},
        )

    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        refuse_grader(grader, "A MiniWoB++ page")
        self._name, self._sees = name.removesuffix(SCREENSHOTS), name.endswith(SCREENSHOTS)
        self._url = _page_file(self._name).as_uri()
        self._browser = Browser()

    def tasks(self, seed: int) -> Iterator[Task]:
        return seeded_tasks(self._task, seed)

    def episode(self, task: Task) -> PageEpisode:
        return self._episode(task.data["seed"])

    def solution(self, task: Task) -> Player | None:
        if self._sees:
            with closing(self.episode(task)) as episode:
                actions = _on_screen(episode.page, winning_actions(self._name, _opening(episode.page)))
        else:
            actions = winning_actions(self._name, task.prompt)
        return script(*actions) if actions else None

    def close(self) -> None:
        self._browser.close()

    def _task(self, seed: int) -> Task:
        with closing(self._episode(seed)) as episode:
            task = Task(_opening(episode.page), "", data={"seed": seed})
        if not isinstance(episode, ScreenshotEpisode):
            return task
        # Pixels depend on the worker's fonts, so the page's text tells tasks apart. Read or seen, a page has one split.
        state, split = f"page {digest_of(task.prompt)[:16]}", split_of(task, validating=True)
        return Task(episode.prompt, "", data=task.data, state=state, split=split)

    def _episode(self, seed: int) -> PageEpisode:
        tab = self._browser.open(self._url, reusable=self._name in SOLVERS)
        return (ScreenshotEpisode if self._sees else PageEpisode)(self._browser, Page(self._browser, tab, seed))


def _page_file(name: str) -> Path:
    """Found without importing the package, whose Selenium and Gymnasium are not needed."""
    folder = Path(str(metadata.distribution("miniwob").locate_file("miniwob/html/miniwob")))
    pages = {path.stem: path for path in folder.glob("*.html")}
    if name not in pages:
        raise EnvironmentFailure(f"MiniWoB++ has no page {name!r}. It has: {', '.join(sorted(pages))}.")
    return pages[name]


def winning_actions(name: str, opening: str) -> list[str]:
    """Empty when no way to pass is known."""
    return SOLVERS[name](opening) if name in SOLVERS else []


def _on_screen(page: Page, actions: list[str]) -> list[str]:
    """The same with the mouse. Empty for a drop-down list, whose options no screenshot shows."""
    moves = []
    for verb, ref, *text in (action.split(" ", 2) for action in actions):
        if verb == "select":
            return []
        moves += ["click {} {}".format(*page.middle(int(ref))), *(f"type {each}" for each in text)]
    return moves


def _numbers(opening: str, description: str) -> list[str]:
    return re.findall(rf"^\[(\d+)\] {description}", opening, re.MULTILINE)


def _named(opening: str) -> list[str]:
    """What the instruction has in quotes."""
    return re.findall(r'"([^"]*)"', opening.partition("\n")[0])


def _click_named(tag: str) -> Callable[[str], list[str]]:
    return lambda opening: [f"click {ref}" for ref in _numbers(opening, f'{tag} "{re.escape(_named(opening)[0])}"')[:1]]


def _submit(opening: str) -> str:
    return f"click {_numbers(opening, 'button')[-1]}"


def _fill(opening: str) -> list[str]:
    fields = zip(_numbers(opening, "input"), _named(opening), strict=True)
    return [*(f"type {ref} {text}" for ref, text in fields), _submit(opening)]


def _tick(opening: str) -> list[str]:
    wanted = opening.removeprefix("Select ").partition(" and click Submit.")[0].split(", ")
    boxes = [_numbers(opening, rf'input \w+ unchecked\n\[\d+\] label "{re.escape(name)}"') for name in wanted]
    return [*(f"click {refs[0]}" for refs in boxes if refs), _submit(opening)]


def _choose(opening: str) -> list[str]:
    wanted = opening.removeprefix("Select ").partition(" from the list")[0]
    return [f"select {_numbers(opening, 'select')[0]} {wanted}", _submit(opening)]


SOLVERS: dict[str, Callable[[str], list[str]]] = {
    "choose-list": _choose,
    "click-button": _click_named("button"),
    "click-checkboxes": _tick,
    "click-option": _tick,
    "enter-text": _fill,
    "login-user": _fill,
}
