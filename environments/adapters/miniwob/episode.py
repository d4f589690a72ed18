"""The model reads a page as numbered lines, and answers with one action each turn."""

import re

from environments.adapters.miniwob.browser import Browser
from environments.adapters.miniwob.page import Page
from environments.episodes import Episode, Judgement, Message, Reply, Turn
from environments.graders.reading import without_thinking
from runs.protocol.vocabulary import Outcome

ACTIONS = "Reply with one action: click NUMBER, type NUMBER TEXT, select NUMBER OPTION or press KEY."
KEYS = ("Enter", "Tab", "Backspace", "Escape", "Space", "ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight")
LONGEST_TEXT = 1000
# As in TextArena: the second invalid action in a row ends the episode.
FORGIVEN = 1

_ON_ELEMENT = re.compile(r"\b(click|type|select)\s+(?:on\s+)?\[?([0-9]{1,9})\b\]?[ \t]*(.*)", re.IGNORECASE)
_PRESS = re.compile(rf"\bpress\s+({'|'.join(KEYS)})\b", re.IGNORECASE)
_NUMBER_FIRST = re.compile(r"\s*\[?([0-9]{1,9})\b")


class PageEpisode(Episode):
    def __init__(self, browser: Browser, page: Page) -> None:
        self._browser, self._page = browser, page
        self._mistakes = 0
        self._healthy = True

    def start(self) -> list[Message]:
        return [Message(role="user", content=f"{self._page.instruction}\n\n{self._page.text}\n\n{ACTIONS}")]

    def step(self, reply: Reply) -> Turn | Judgement:
        self._healthy = False
        mistake = self._act(without_thinking(reply.text))
        self._page.read()
        self._healthy = True
        if self._page.reward is not None:
            return _judgement(self._page.reward)
        self._mistakes = self._mistakes + 1 if mistake else 0
        if self._mistakes > FORGIVEN:
            return Judgement(Outcome.FAILED, 0.0, None, f"Two actions in a row were invalid. {mistake}")
        return Turn([Message(role="user", content=f"{mistake} {ACTIONS}" if mistake else self._page.text)])

    def close(self) -> None:
        if self._healthy:
            self._browser.release(self._page.tab)
        else:
            self._page.tab.close()

    def _act(self, text: str) -> str | None:
        """What was wrong with the action, if anything. A reply that begins with a number is a click."""
        if action := _ON_ELEMENT.search(text):
            return self._act_on(action[1].lower(), int(action[2]), _unquoted(action[3].strip()))
        if press := _PRESS.search(text):
            self._page.press(next(key for key in KEYS if key.lower() == press[1].lower()))
            return None
        if number := _NUMBER_FIRST.match(text):
            return self._act_on("click", int(number[1]), "")
        return "That is not an action."

    def _act_on(self, verb: str, ref: int, text: str) -> str | None:
        if ref not in dict(self._page.elements):
            return f"The page has no element {ref}."
        if verb == "select":
            return None if self._page.select(ref, text) else f"Element {ref} has no such option."
        if verb == "click":
            self._page.click(ref)
        elif 0 < len(text) <= LONGEST_TEXT:
            self._page.type(ref, text)
        else:
            return f"Type from 1 to {LONGEST_TEXT} characters."
        return None


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text


def _judgement(reward: float) -> Judgement:
    if reward >= 1:
        return Judgement(Outcome.PASSED, 1.0, None, "The page paid its full reward.")
    # Were a wrong action paid less than none, the model would learn to do nothing.
    return Judgement(
        Outcome.FAILED, max(float(reward), 0.0), None, f"The page ended the episode and paid {reward:.2g}."
    )
