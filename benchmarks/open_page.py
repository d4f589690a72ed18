"""A page in a visible tab, as the server sees it: it polls as its htmx attributes say."""

import html
import re
import time
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import urlsplit

import requests

_POLLING = re.compile(r'id="(live|progress)"[^>]* hx-get="([^"]*)" hx-trigger="every (\d+)(m?)s')


class Poll(NamedTuple):
    path: str
    seconds: float


def polls_in(page: str) -> dict[str, Poll]:
    """By the id of the element that polls."""
    return {
        element: Poll(html.unescape(path), int(count) / (1000 if milli else 1))
        for element, path, count, milli in _POLLING.findall(page)
    }


def updates(browser: requests.Session, url: str) -> Iterator[str]:
    """The page, and then the answer to each poll, until one says that the page can no longer change."""
    page = browser.get(url)
    page.raise_for_status()
    yield page.text
    polls = polls_in(page.text)
    due = {element: time.monotonic() + poll.seconds for element, poll in polls.items()}
    cookies = "; ".join(f"{cookie.name}={cookie.value}" for cookie in browser.cookies)
    # Not `requests`, whose own work for each poll would come out of the processor that is being measured.
    with closing(HTTPConnection(urlsplit(page.url).netloc, timeout=600)) as server:
        while due:
            element = min(due, key=due.__getitem__)
            time.sleep(max(due[element] - time.monotonic(), 0))
            due[element] = time.monotonic() + polls[element].seconds
            server.request(
                "GET", polls[element].path, headers={"HX-Request": "true", "HX-Target": element, "Cookie": cookies}
            )
            answer = server.getresponse()
            assert answer.status in (200, 204), f"{page.url} answered {answer.status}"
            yield (text := answer.read().decode())
            fresh = polls_in(text)
            if element == "live" and "live" not in fresh:
                return
            # htmx starts an element's timer again when its attributes change.
            due |= {name: time.monotonic() + poll.seconds for name, poll in fresh.items() if poll != polls.get(name)}
            polls |= fresh
            if answer.headers["HX-Trigger"]:
                due["live"] = 0
