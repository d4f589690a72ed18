from datetime import timedelta
from decimal import Decimal

import pytest
from django.utils import timezone

from runs.actions.status import change_status
from runs.models import Run
from runs.protocol.vocabulary import Status
from tests.pages.reading import address, text_of
from tests.plans.forms import submit
from tests.support.runs import finish, queued_run, start


@pytest.fixture
def run(member):
    return start(queued_run(member, name="first", time_limit=600))


def fresh(run):
    return Run.objects.get(pk=run.pk)


def test_stop(web, member, viewer, run):
    assert b"/stop/" not in web(viewer).get(address("run", run)).content
    assert web(viewer).post(address("stop-run", run)).status_code == 403
    assert "Stopping" in text_of(web(member).post(address("stop-run", run), follow=True))
    queued = queued_run(member)
    assert "Stopped on request" in text_of(web(member).post(address("stop-run", queued), follow=True))


def test_limits_are_raised_from_what_people_type(web, member, run):
    web(member).post(address("raise-limits", run), {"spending_limit": " $1,000.50 ", "time_limit": "1h 30m"})
    assert (fresh(run).spending_limit, fresh(run).time_limit) == (Decimal("1000.50"), 5400)


@pytest.mark.parametrize(("typed", "cause"), [("1,5", "ambiguous"), ("0.5", "can only be raised"), ("0", "than 0")])
def test_a_refused_limit_names_the_cause_and_keeps_the_form(web, member, run, typed, cause):
    response = web(member).post(address("raise-limits", run), {"spending_limit": typed, "time_limit": "2 hours"})
    assert cause in text_of(response, 400)
    assert b'value="2 hours"' in response.content
    assert (fresh(run).spending_limit, fresh(run).time_limit) == (1, 600)


def test_a_resume_form_that_is_sent_twice_starts_one_run(web, member, run):
    finish(run, Status.STOPPED, "user")
    client = web(member)
    form = {"spending_limit": "2", "key": client.get(address("resume-run", run)).context["key"]}
    first, second = (client.post(address("resume-run", run), form) for _ in range(2))
    resumed = run.resumed_by.get()
    assert first.url == second.url == address("run", resumed)
    assert resumed.spending_limit == 2


def test_a_run_that_cannot_be_resumed_says_why(web, member, run):
    assert "has not ended" in text_of(web(member).get(address("resume-run", run)))
    assert "has not ended" in text_of(web(member).post(address("resume-run", run), {"spending_limit": "2"}), 400)


def test_name_tags_and_notes(web, member, run):
    client = web(member)
    client.post(address("edit-run", run), {"name": "second", "tags": " a, b c,,a ,\0", "notes": "why"})
    assert (fresh(run).name, fresh(run).tags, fresh(run).notes) == ("second", ["a", "b c", "\ufffd"], "why")
    assert "64 characters" in text_of(client.post(address("edit-run", run), {"name": "x", "tags": "t" * 65}), 400)
    client.post(address("edit-run", run), {"name": "second"})
    assert (fresh(run).tags, fresh(run).notes) == ([], "")


def test_only_an_owner_releases_a_lost_run(web, member, owner, run):
    change_status(run.id, expect=[Status.RUNNING], to=Status.LOST, reason="Its worker went silent.")
    assert "holds a slot and reserved money" in text_of(web(member).get("/"))
    page = web(member).get(address("run", run)).content
    assert b"/release/" not in page
    assert b"data-live" not in page
    assert web(member).post(address("release-run", run)).status_code == 403
    web(owner).post(address("release-run", run))
    assert fresh(run).released_at


@pytest.mark.parametrize(("limit", "seconds"), [({"spending_limit": "1.00"}, 1000), ({"time_limit": 900}, 900)])
def test_the_warning_comes_before_a_long_grace_period_begins(api, member, limit, seconds):
    run = start(queued_run(member, grace_seconds=600, **limit))
    for before_stop, codes in ((70, []), (50, ["near_limit"])):
        elapsed = seconds - 602 - before_stop
        Run.objects.update(started_at=timezone.now() - timedelta(seconds=elapsed), cost=Decimal(elapsed) / 1000)
        assert [flag["code"] for flag in api(member).get(f"/api/v1/runs/{run.id}/").json()["flags"]] == codes


@pytest.mark.parametrize(("body", "kept"), [({}, 600), ({"time_limit": None}, None), ({"time_limit": 90}, 90)])
def test_resume_keeps_a_time_limit_only_if_it_is_left_out(api, member, run, body, kept):
    finish(run, Status.STOPPED, "time_limit")
    assert api(member).post(f"/api/v1/runs/{run.id}/resume/", body).json()["time_limit"] == kept


def test_a_cleared_time_limit_stays_cleared_and_the_new_run_is_marked(web, member, run):
    finish(run, Status.STOPPED, "time_limit")
    submit(web(member), address("resume-run", run), time_limit="")
    assert run.resumed_by.get().time_limit is None
    assert text_of(web(member).get("/runs/")).count("Resumed") == 1


def test_a_shutdown_is_not_called_a_request(web, member, run):
    finish(run, Status.STOPPED, "shutdown")
    page = text_of(web(member).get(address("run", run)))
    assert ("Its worker was shut down" in page, "on request" in page) == (True, False)
    assert "Its worker was shut down" in text_of(web(member).get("/"))
