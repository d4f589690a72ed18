"""Chromium, and a MiniWoB++ page in one of its tabs, read as numbered lines of text or as a screenshot."""

import asyncio
import json
import os
import shutil
import threading
from collections.abc import Coroutine, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from environments.episodes import EnvironmentFailure

CHROMIUM_VARIABLE = "HELDOUT_CHROMIUM"
PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = ["--disable-gpu", "--disable-quic"]
TIMEOUT_SECONDS = 120
# Where `make test` puts a Chromium, and Playwright its own. A launcher on PATH may lead to either.
INSTALLATIONS = (Path(__file__).parents[3] / ".tools" / "debian", Path("~/.cache/ms-playwright").expanduser())


def find_chromium() -> str | None:
    named = os.environ.get(CHROMIUM_VARIABLE)
    return next(filter(None, map(shutil.which, [named] if named else PROGRAMS)), None)


def chromium_files(program: str) -> tuple[str, ...]:
    """What a sandbox must show for that program to run."""
    own = [] if program.startswith("/usr/") and not Path(program).is_symlink() else [Path(program).resolve().parent]
    return tuple(map(str, ("/etc/fonts", "/etc/chromium.d", *INSTALLATIONS, *own)))


class Browser:
    """It starts when first needed, and again after a crash. Any thread may use it."""

    def __init__(self) -> None:
        from playwright.async_api import async_playwright

        self._program = find_chromium()
        if self._program is None:
            raise EnvironmentFailure(f"MiniWoB++ needs Chromium. Put it on PATH, or name it in {CHROMIUM_VARIABLE}.")
        # Playwright belongs to one thread.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._playwright = self.wait(async_playwright().start())
        self._context: Any = None
        self._taking = threading.Lock()
        # A new tab costs much more than loading a page in an old one.
        self._idle: list[Any] = []

    def wait(self, call: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()

    def open(self, url: str, *, reusable: bool) -> Any:
        """Loading takes most of an episode's time. A page that is `reusable` starts afresh without it."""
        with self._taking:
            if self._context is None or not self._context.browser.is_connected():
                self._context, self._idle = self.wait(self._launch()), []
            tab = self._idle.pop() if self._idle else None
        tab = tab or self.wait(self._context.new_page())
        if not (reusable and tab.url == url):
            self.wait(tab.goto(url))
        return tab

    def release(self, tab: Any) -> None:
        self._idle.append(tab)

    def close(self) -> None:
        self.wait(self._playwright.stop())
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _launch(self) -> Any:
        milliseconds = TIMEOUT_SECONDS * 1000
        chromium = self._playwright.chromium
        browser = await chromium.launch(executable_path=self._program, args=FLAGS, timeout=milliseconds)
        context = await browser.new_context(offline=True, locale="en-US", timezone_id="UTC")
        context.set_default_timeout(milliseconds)
        return context


# The page's clock would end the episode while the model thinks. Some pages set a limit of their own, so the timer is
# cancelled, and not lengthened. `core.EP_TIMER` keeps its number, without which the page pays nothing.
# The focus goes back to the top, from wherever the last episode left it.
BEGIN = """seed => {
    core.endEpisode(0);
    document.body.tabIndex = -1;
    document.body.focus();
    document.body.removeAttribute("tabindex");
    if (window.jQuery) jQuery.fx.off = true;
    Math.seedrandom(seed);
    core.setDataMode("train");
    core.startEpisodeReal();
    clearTimeout(core.EP_TIMER);
    core.clearTimer();
    return WOB_TASK_READY;
}"""
READ = """() => {
    if (WOB_DONE_GLOBAL) return JSON.stringify({reward: WOB_RAW_REWARD_GLOBAL});
    const root = core.getDOMInfo(), said = core.getUtterance();
    for (const info of Object.values(core.flattenDOMInfo(root))) {
        const element = core.previousDOMInfo[info.ref];
        if (element instanceof HTMLSelectElement) {
            info.children = [];
            info.value = Array.from(element.selectedOptions, option => option.text).join(", ");
            info.options = Array.from(element.options, option => option.text);
        }
    }
    return JSON.stringify({instruction: said.utterance ?? said, root});
}"""
CHOOSE = """([ref, text]) => {
    const list = core.previousDOMInfo[ref];
    const option = Array.from(list.options ?? []).find(option => option.text === text);
    if (!option) return false;
    option.selected = true;
    list.dispatchEvent(new Event("change", {bubbles: true}));
    return true;
}"""
MIDDLE = """ref => {
    const box = core.previousDOMInfo[ref].getBoundingClientRect();
    return [box.left + box.width / 2, box.top + box.height / 2].map(Math.floor);
}"""


class Page:
    # The part of the tab that holds the task, as in the library's own screenshots.
    size = 160, 210

    def __init__(self, browser: Browser, tab: Any, seed: int) -> None:
        self.tab, self._wait = tab, browser.wait
        if not self._evaluate(BEGIN, seed):
            self._wait(tab.wait_for_function("WOB_TASK_READY"))
        self.read()

    def read(self) -> None:
        seen = json.loads(self._evaluate(READ))
        # From -1 to 1 and not scaled by time. None until the page has ended the episode.
        self.reward: float | None = seen.get("reward")
        self.instruction: str = seen.get("instruction", "")
        self.elements = list(_elements(seen["root"])) if "root" in seen else []

    @property
    def text(self) -> str:
        return "\n".join(f"[{ref}] {description}" for ref, description in self.elements)

    def click(self, ref: int) -> None:
        self._evaluate("ref => core.elementClick(ref)", ref)

    def type(self, ref: int, text: str) -> None:
        """Over what the field holds."""
        self._evaluate("ref => { core.elementClick(ref); core.previousDOMInfo[ref].select?.(); }", ref)
        self.write(text)

    def select(self, ref: int, text: str) -> bool:
        return self._evaluate(CHOOSE, [ref, text])

    def press(self, key: str) -> None:
        self._wait(self.tab.keyboard.press(key))

    def write(self, text: str) -> None:
        self._wait(self.tab.keyboard.type(text))

    def click_at(self, x: int, y: int) -> None:
        self._wait(self.tab.mouse.click(x, y))

    def move_mouse_away(self) -> None:
        self._wait(self.tab.mouse.move(2 * self.size[0], 2 * self.size[1]))

    def middle(self, ref: int) -> list[int]:
        return self._evaluate(MIDDLE, ref)

    def screenshot(self) -> bytes:
        clip = {"x": 0, "y": 0, "width": self.size[0], "height": self.size[1]}
        return self._wait(self.tab.screenshot(clip=clip, animations="disabled"))

    def _evaluate(self, function: str, argument: Any = None) -> Any:
        return self._wait(self.tab.evaluate(function, argument))


def _elements(element: dict[str, Any]) -> Iterator[tuple[int, str]]:
    """The leaves. Text between elements takes its parent's number, and is joined again where the layout broke it."""
    if not element["children"]:
        yield element["ref"], _description(element)
    for is_text, children in groupby(element["children"], key=lambda child: child["tag"] == "t"):
        if is_text:
            yield element["ref"], _description(element | {"text": " ".join(child["text"] for child in children)})
        else:
            for child in children:
                yield from _elements(child)


def _description(element: dict[str, Any]) -> str:
    words, value = [element["tag"].lower().replace("_", " ")], element.get("value")
    if text := " ".join(element.get("text", "").split()):
        words.append(_quoted(text))
    elif value is None and (name := element["id"] or element["classes"]) and isinstance(name, str):
        # An icon has nothing else to go by.
        words.append(f"({name})")
    if isinstance(value, bool):
        words.append("checked" if value else "unchecked")
    elif value:
        words.append(f"value {_quoted(value)}")
    if "options" in element:
        words.append(f"options {', '.join(map(_quoted, element['options']))}")
    return " ".join(words)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
