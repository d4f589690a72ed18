"""Chromium, with a tab for each open episode. Playwright drives it, so it needs no matching ChromeDriver."""

import os
import shutil
from pathlib import Path
from typing import Any

from environments.episodes import EnvironmentFailure

CHROMIUM_VARIABLE = "HELDOUT_CHROMIUM"
PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = ["--disable-gpu", "--disable-quic"]
PATIENCE_SECONDS = 120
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
    """It starts when first needed, and again after a crash."""

    def __init__(self) -> None:
        from playwright.sync_api import sync_playwright

        self._program = find_chromium()
        if self._program is None:
            raise EnvironmentFailure(f"MiniWoB++ needs Chromium. Put it on PATH, or name it in {CHROMIUM_VARIABLE}.")
        self._playwright = sync_playwright().start()
        self._context: Any = None
        # A new tab costs much more than loading a page in an old one.
        self._idle: list[Any] = []

    def open(self, url: str, *, reusable: bool) -> Any:
        """Loading takes most of an episode's time. A page that is `reusable` starts afresh without it."""
        if self._context is None or not self._context.browser.is_connected():
            self._launch()
        tab = self._idle.pop() if self._idle else self._context.new_page()
        if not (reusable and tab.url == url):
            tab.goto(url)
        return tab

    def release(self, tab: Any) -> None:
        self._idle.append(tab)

    def close(self) -> None:
        self._playwright.stop()

    def _launch(self) -> None:
        milliseconds = PATIENCE_SECONDS * 1000
        browser = self._playwright.chromium.launch(executable_path=self._program, args=FLAGS, timeout=milliseconds)
        self._context = browser.new_context(offline=True, locale="en-US", timezone_id="UTC")
        self._context.set_default_timeout(milliseconds)
        self._idle = []
