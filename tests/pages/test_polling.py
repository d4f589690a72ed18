"""A run's tabs poll its progress, and get only what has changed."""

import html
import re
from datetime import UTC, datetime

import pytest
from django.contrib.sessions.models import Session

from runs.actions.ingest import ingest
from runs.actions.status import request_stop
from runs.actions.storage import append_log
from teams.models import User
from tests.pages.reading import address, report_steps, text_of
from tests.support.runs import queued_run, start


class Page:
    def __init__(self, client, url):
        self.client = client
        self._read(client.get(url))

    def poll(self):
        return self._read(self.client.get(self._next, headers={"HX-Request": "true"}))

    def _read(self, answer):
        if found := re.search(r'id="progress"[^>]*hx-get="([^"]*)"', answer.content.decode()):
            self._next = html.unescape(found[1])
        return answer


@pytest.fixture
def run(owner):
    run = start(queued_run(owner))
    report_steps(run, [1], entropy=1)
    return run


def asks_for_the_whole(answer):
    return "run-changed" in answer.get("HX-Trigger", "")


def test_the_overview_gets_only_its_changed_parts(run, web, viewer, django_assert_num_queries):
    page = Page(web(viewer), address("run", run))
    with django_assert_num_queries(4):
        assert page.poll().status_code == 204

    report_steps(run, [2, 3], entropy=1)
    with django_assert_num_queries(5):
        counters = page.poll()
    assert text_of(counters).startswith("Attempts 6 Training Now Pass rate 50.0% 3 of 6 graded")
    assert "no-store" in counters["Cache-Control"]
    assert not asks_for_the_whole(counters)

    append_log(run.id, b"<b>a line\n")
    assert text_of(page.poll()) == "Log Whole log, 10 bytes <b>a line"
    assert page.poll().status_code == 204


@pytest.mark.parametrize("tab", ["attempts", "run-metrics"])
def test_a_tab_without_parts_is_drawn_whole_for_new_events(run, web, owner, tab):
    page = Page(web(owner), address(tab, run))
    append_log(run.id, b"a line\n")
    assert not asks_for_the_whole(page.poll())
    report_steps(run, [2], entropy=1)
    assert asks_for_the_whole(page.poll())


def test_a_first_attempt_a_rejection_and_a_new_status_ask_for_the_whole_until_it_has_come(web, owner):
    run = start(queued_run(owner))
    for change in (lambda: report_steps(run, [1]), lambda: ingest(run.id, [b"{"]), lambda: request_stop(owner, run)):
        page = Page(web(owner), address("run", run))
        assert not asks_for_the_whole(page.poll())
        change()
        assert asks_for_the_whole(page.poll())
        assert asks_for_the_whole(page.poll())


LOSSES = {
    "membership": lambda member: member.delete(),
    "account": lambda member: User.objects.filter(pk=member.user_id).update(is_active=False),
    "password": lambda member: User.objects.filter(pk=member.user_id).update(password="another"),
    "session": lambda member: Session.objects.all().delete(),
    "time": lambda member: Session.objects.update(expire_date=datetime(2020, 1, 1, tzinfo=UTC)),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_polling_ends_with_the_right_to_see_the_run(run, web, viewer, loss):
    page = Page(web(viewer), address("run", run))
    report_steps(run, [2])
    LOSSES[loss](viewer)
    answer = page.poll()
    assert (answer.status_code, answer.content) == (401, b"")
