"""A page in a visible tab, as the server sees it: it asks and waits as console/static/js/live.js does."""

import time
from collections.abc import Iterator

import requests

QUICK_WAIT, SHORTEST_WAIT, LONGEST_WAIT = 0.9, 2, 5
REST = 100
SEEN = "Heldout-Seen"


def updates(browser: requests.Session, url: str) -> Iterator[str]:
    """The page, and then the answer to each poll, until one says that the page can no longer change."""
    page, wait, seen = browser.get(url), QUICK_WAIT, None
    while True:
        page.raise_for_status()
        yield (text := page.text)
        if 'id="live"' in text and "data-live=" not in text:
            return
        time.sleep(wait)
        page = browser.get(url, headers={"HX-Request": "true", "HX-Target": "live"} | ({SEEN: seen} if seen else {}))
        seen = page.headers.get(SEEN)
        worked = float(page.headers.get("Server-Timing", "dur=0").partition("dur=")[2]) / 1000
        wait = QUICK_WAIT if seen else min(max(REST * worked, SHORTEST_WAIT), LONGEST_WAIT)
