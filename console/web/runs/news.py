"""Answers the polls of a run's tab with as little as has changed, so that the page can ask every second.

An answer's `Heldout-Seen` header says what the page now shows, and static/js/live.js sends it back with the next poll.
That is answered with 204, with a few parts that replace those of the same ids, or with the whole tab.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import NamedTuple, Self
from uuid import UUID

from django.contrib.auth import HASH_SESSION_KEY, SESSION_KEY
from django.http import HttpResponse
from django.http.response import HttpResponseBase
from django.utils.cache import patch_cache_control
from django.utils.crypto import constant_time_compare

from console.web.access import MemberRequest, View
from console.web.live import is_poll
from runs.models import Run
from runs.queries.glimpse import glimpse_run

SEEN = "Heldout-Seen"
# The console may share its cores with a job, so a tab rests this many times as long as it took to draw: before it is
# drawn again for news that it has no parts for, and before it is drawn again anyway, for its charts, cost and times.
REST_BEFORE_NEWS = 30
REST = 150
SHORTEST_REST_SECONDS = 2
LONGEST_REST_SECONDS = 30
# However many pages are open, this process rests as much between the drawings that can wait.
SHARED_REST = 5
# The threads that are drawing a whole tab for a poll, and the latest tab that one has drawn.
_drawing: set[int] = set()
_drawn: deque["Seen"] = deque(maxlen=1)


class Seen(NamedTuple):
    # What decides which parts there are.
    shape: str
    events: int
    log_size: int
    drawn_at: float
    took_seconds: float

    @classmethod
    def parse(cls, header: str) -> Self | None:
        try:
            shape, events, log_size, drawn_at, took_seconds = header.split()
            return cls(shape, int(events), int(log_size), float(drawn_at), float(took_seconds))
        except ValueError:
            return None

    @property
    def has_attempts(self) -> bool:
        return self.shape[-4:-3] == "1"

    def has_rested(self, times: int, at_least: float = 0) -> bool:
        seconds = min(max(times * self.took_seconds, at_least), LONGEST_REST_SECONDS)
        return not 0 <= time.time() - self.drawn_at < seconds


Parts = Callable[[Run, Seen], str]


def follows_news(parts: Parts | None = None) -> Callable[[View], View]:
    """Goes above `member_required`, which still answers whoever may not see the run."""

    def decorate(view: View) -> View:
        @wraps(view)
        def following(request: MemberRequest, run_id: UUID) -> HttpResponseBase:
            # Before the tab is drawn, so that what arrives meanwhile is still news at the next poll.
            run = _glimpse(request, run_id) if is_poll(request) else None
            if run is None:
                return view(request, run_id=run_id)
            seen = Seen.parse(request.headers.get(SEEN, ""))
            if seen and (response := _short_answer(run, seen, parts)):
                patch_cache_control(response, private=True, no_store=True)
                return response
            began = time.monotonic()
            with _counted_as_drawing():
                whole = view(request, run_id=run_id)
            took = round(time.monotonic() - began, 3)
            _drawn.append(seen := Seen(_shape(run), run.events_accepted, run.log_size, time.time(), took))
            return _marked(whole, seen)

        return following

    return decorate


def _glimpse(request: MemberRequest, run_id: UUID) -> Run | None:
    """The checks of `request.user` and `member_required` in one query. Whoever fails one is left to those."""
    user_id, session_hash = request.session.get(SESSION_KEY), request.session.get(HASH_SESSION_KEY, "")
    glimpse = glimpse_run(user_id, run_id) if user_id else None
    return glimpse.run if glimpse and constant_time_compare(session_hash, glimpse.session_hash) else None


def _short_answer(run: Run, seen: Seen, parts: Parts | None) -> HttpResponseBase | None:
    """None when the whole tab is due."""
    if _is_stale(seen) or (seen.shape != _shape(run) and not (parts and _can_wait(run, seen))):
        return None
    now = seen._replace(events=run.events_accepted, log_size=run.log_size)
    if parts and now != seen:
        return _marked(HttpResponse(parts(run, seen)), now)
    if now.events != seen.events and seen.has_rested(REST_BEFORE_NEWS):
        return None
    return _marked(HttpResponse(status=204), seen)


def _is_stale(seen: Seen) -> bool:
    return seen.has_rested(REST, at_least=math.inf if _is_busy() else SHORTEST_REST_SECONDS)


def _can_wait(run: Run, seen: Seen) -> bool:
    """Parts can show a run's first attempts, and the runs of a sweep have theirs at the same moment."""
    return _is_busy() and seen.shape == _shape(run, has_attempts=False)


def _is_busy() -> bool:
    """Drawings that overlap share one interpreter and hold back each other's news, so one that can wait does."""
    return bool(_drawing or (_drawn and not _drawn[0].has_rested(SHARED_REST)))


@contextmanager
def _counted_as_drawing() -> Iterator[None]:
    _drawing.add(thread := threading.get_ident())
    try:
        yield
    finally:
        _drawing.discard(thread)


def _shape(run: Run, *, has_attempts: bool = True) -> str:
    facts = (has_attempts and run.last_seq, run.events_rejected, run.not_finite, run.concluded_at)
    return run.status + "".join(str(int(bool(fact))) for fact in facts)


def _marked(response: HttpResponseBase, seen: Seen) -> HttpResponseBase:
    response[SEEN] = " ".join(map(str, seen))
    return response
