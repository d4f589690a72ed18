"""Operating a screen from its screenshots: the actions that a model writes, and what it is shown."""

import re
from typing import Protocol

from environments import media
from environments.episodes import Message

KEYS = ("Enter", "Tab", "Backspace", "Escape", "Space", "ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight")
LONGEST_TEXT = 1000
# As in TextArena: the second invalid action in a row ends the episode.
ALLOWED_MISTAKES = 1
NO_ACTION = "That is not an action."

_ACTION = re.compile(
    r"\bclick\W{0,4}?(?:(?:at|on)\W{1,3}?)?(?:x ?= ?)?(?P<x>-?[0-9]{1,9})[, ]{1,3}(?:y ?= ?)?(?P<y>-?[0-9]{1,9})"
    rf"|\bpress +(?P<key>{'|'.join(KEYS)})\b"
    r"|\btype +(?P<text>.+)",
    re.IGNORECASE,
)


class Screen(Protocol):
    size: tuple[int, int]

    def click_at(self, x: int, y: int) -> None: ...
    def write(self, text: str) -> None: ...
    def press(self, key: str) -> None: ...
    def screenshot(self) -> bytes: ...


def instructions(size: tuple[int, int]) -> str:
    return (
        f"The screen is {size[0]} by {size[1]} pixels, counted from its top left. "
        "Reply with one action: click X Y, type TEXT or press KEY."
    )


def act(screen: Screen, reply: str) -> str | None:
    """Takes the reply's first action. Returns what was wrong with it, if anything."""
    if (action := _ACTION.search(reply)) is None:
        return NO_ACTION
    if action["key"]:
        screen.press(key_named(action["key"]))
    elif action["text"]:
        text = unquoted(action["text"].strip())
        if not (0 < len(text) <= LONGEST_TEXT and text.isascii() and text.isprintable()):
            return f"Type from 1 to {LONGEST_TEXT} characters of an English keyboard."
        screen.write(text)
    elif 0 <= (x := int(action["x"])) < screen.size[0] and 0 <= (y := int(action["y"])) < screen.size[1]:
        screen.click_at(x, y)
    else:
        return "That is outside the screen."
    return None


def shown(screen: Screen, text: str = "") -> Message:
    return Message(role="user", content=[media.image(screen.screenshot()), *([media.text(text)] if text else [])])


def key_named(name: str) -> str:
    return next(key for key in KEYS if key.lower() == name.lower())


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text
