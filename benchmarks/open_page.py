"""A page in a visible tab, as the server sees it: it asks and waits as console/static/js/live.js does."""

import time
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import requests

QUICK_WAIT, SHORTEST_REST, SHORTEST_WAIT, LONGEST_WAIT = 0.9, 0.2, 2, 5
REST = 100
SEEN = "Heldout-Seen"


def updates(browser: requests.Session, url: str) -> Iterator[str]:
    """The page, and then the answer to each poll, until one says that the page can no longer change."""
    page = browser.get(url)
    page.raise_for_status()
    yield (text := page.text)
    address, wait, seen = urlsplit(page.url), QUICK_WAIT, None
    cookies = "; ".join(f"{cookie.name}={cookie.value}" for cookie in browser.cookies)
    headers = {"HX-Request": "true", "HX-Target": "live", "Cookie": cookies}
    # Not `requests`, whose own work for each poll would come out of the processor that is being measured.
    with closing(HTTPConnection(address.netloc, timeout=600)) as server:
        while 'id="live"' not in text or "data-live=" in text:
            time.sleep(wait)
            began = time.monotonic()
            server.request("GET", address.path, headers=headers | ({SEEN: seen} if seen else {}))
            answer = server.getresponse()
            quick_wait = max(QUICK_WAIT - (time.monotonic() - began), SHORTEST_REST)
            assert answer.status in (200, 204), f"{page.url} answered {answer.status}"
            yield (text := answer.read().decode())
            seen = answer.headers[SEEN]
            worked = float(answer.headers.get("Server-Timing", "dur=0").partition("dur=")[2]) / 1000
            wait = quick_wait if seen else min(max(REST * worked, SHORTEST_WAIT), LONGEST_WAIT)
