"""Polls that say what the page has seen, and get only what has changed."""

import time
from datetime import UTC, datetime

import pytest
from django.contrib.sessions.models import Session
from django.db import connection
from django.test.utils import CaptureQueriesContext

from runs.actions.ingest import ingest
from runs.actions.logs import append_log
from runs.actions.stop import request_stop
from teams.models import User
from tests.pages.reading import POLL, address, report_steps, text_of
from tests.support.runs import queued_run, start


class Page:
    def __init__(self, client, url):
        self.client, self.url, self.seen = client, url, ""
        assert is_whole(self.poll())

    def poll(self):
        answer = self.client.get(self.url, headers=POLL | {"Heldout-Seen": self.seen})
        self.seen = answer.get("Heldout-Seen", "")
        return answer


class Clock:
    """Stands still until it is moved. Every drawing of a tab takes 40 ms by it."""

    def __init__(self):
        self.now, self._readings = time.time(), 0

    def time(self):
        return self.now

    def monotonic(self):
        self._readings += 1
        return 0.04 * self._readings


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr("console.web.runs.news.time", clock := Clock())
    return clock


@pytest.fixture
def run(owner):
    run = start(queued_run(owner))
    report_steps(run, [1], entropy=1)
    return run


def is_whole(answer):
    return answer.status_code == 200 and b'id="live"' in answer.content


def test_the_overview_gets_only_its_changed_parts_until_the_whole_is_due(run, web, viewer, clock):
    page = Page(web(viewer), address("run", run))
    with CaptureQueriesContext(connection) as queries:
        assert page.poll().status_code == 204
    assert len(queries) == 2

    report_steps(run, [2, 3], entropy=1)
    with CaptureQueriesContext(connection) as queries:
        counters = page.poll()
    assert len(queries) == 3
    assert text_of(counters).startswith("Attempts 6 Training Now Pass rate 50.0% 3 of 6 graded")
    assert "no-store" in counters["Cache-Control"]

    append_log(run.id, b"<b>a line\n")
    assert text_of(page.poll()) == "Log Whole log, 10 bytes <b>a line"
    assert page.poll().status_code == 204
    clock.now += 7
    assert is_whole(page.poll())


def test_a_whole_that_is_due_waits_for_other_drawings_but_not_for_ever(run, web, viewer, clock, monkeypatch):
    page = Page(web(viewer), address("run", run))
    monkeypatch.setattr("console.web.runs.news._drawing", {"another thread"})
    clock.now += 7
    report_steps(run, [2], entropy=1)
    assert text_of(page.poll()).startswith("Attempts 4 ")
    clock.now += 24
    assert is_whole(page.poll())


def test_pages_that_are_due_together_are_drawn_with_a_rest_between(run, web, viewer, clock):
    first, second = (Page(web(viewer), address("run", run)) for _ in range(2))
    clock.now += 7
    assert [is_whole(page.poll()) for page in (first, second)] == [True, False]
    clock.now += 0.3
    assert is_whole(second.poll())


@pytest.mark.parametrize("tab", ["attempts", "run-metrics"])
def test_a_tab_without_parts_is_drawn_for_news_after_a_short_rest(run, web, owner, clock, tab):
    page = Page(web(owner), address(tab, run))
    report_steps(run, [2], entropy=1)
    assert page.poll().status_code == 204
    clock.now += 1.5
    assert is_whole(page.poll())
    clock.now += 1.5
    assert page.poll().status_code == 204


def test_a_busy_console_shows_first_attempts_as_parts_and_the_whole_later(web, owner, clock):
    run = start(queued_run(owner))
    page = Page(web(owner), address("run", run))
    report_steps(run, [1])
    answer = page.poll()
    assert text_of(answer).startswith("Attempts 2 Baseline No baseline attempts so far. Training Now Pass rate 50.0%")
    assert b'<div id="phases" class="phases">' in answer.content and b'id="no-attempts" hidden' in answer.content
    clock.now += 0.3
    assert is_whole(page.poll())


def test_a_first_attempt_a_rejection_and_a_new_status_bring_the_whole_at_once(web, owner, clock):
    run = start(queued_run(owner))
    page = Page(web(owner), address("run", run))
    clock.now += 0.9
    for change in (lambda: report_steps(run, [1]), lambda: ingest(run.id, [b"{"]), lambda: request_stop(owner, run)):
        change()
        assert is_whole(page.poll())
        assert page.poll().status_code == 204


def test_a_header_that_makes_no_sense_brings_the_whole(run, web, owner):
    page = Page(web(owner), address("run", run))
    shape = page.seen.split()[0]
    for page.seen in ("x", "a b c d e", f"{shape} 0 0 nan nan", f"{shape} 0 0 inf 1", f"{shape} {'9' * 5000} 0 0 0"):
        assert is_whole(page.poll())


LOSSES = {
    "membership": lambda member: member.delete(),
    "account": lambda member: User.objects.filter(pk=member.user_id).update(is_active=False),
    "password": lambda member: User.objects.filter(pk=member.user_id).update(password="another"),
    "session": lambda member: Session.objects.all().delete(),
    "time": lambda member: Session.objects.update(expire_date=datetime(2020, 1, 1, tzinfo=UTC)),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_news_ends_with_the_right_to_see_the_run(run, web, viewer, loss):
    page = Page(web(viewer), address("run", run))
    report_steps(run, [2])
    LOSSES[loss](viewer)
    answer = page.poll()
    assert (answer.status_code, answer.content, page.seen) == (401, b"", "")


def test_another_team_gets_no_news(run, web, owner, outsider):
    page = Page(web(owner), address("run", run))
    page.client = web(outsider)
    assert page.poll().status_code == 404


def test_a_session_that_django_stored_still_signs_in(run, web, owner, settings):
    ours, settings.SESSION_ENGINE = settings.SESSION_ENGINE, "django.contrib.sessions.backends.db"
    client = web(owner)
    settings.SESSION_ENGINE = ours
    assert Page(client, address("run", run)).poll().status_code == 204
