"""The pages that list runs: runs, home, workers and spending."""

from decimal import Decimal

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from runs.actions.ingest import ingest
from runs.models import Charge, Run
from runs.protocol.vocabulary import Status
from runs.queries.spending import this_month
from tests.pages.reading import address, links, text_of
from tests.support.runs import completion, external_run, finish, make_worker, queued_run, start


def listed(response):
    by_address = {address("run", run): run.name for run in Run.objects.all()}
    return [by_address[link] for link in links(response, "data-row")]


def charged(run, amount):
    Run.objects.filter(pk=run.pk).update(cost=amount)
    price = run.worker.price_per_hour
    seconds = Decimal(amount) * 3600 / price
    Charge.objects.create(
        run=run, worker=run.worker, month=this_month(), seconds=seconds, price_per_hour=price, amount=amount
    )
    return run


def test_chips_count_with_the_other_filters_kept(web, owner, outsider):
    queued_run(owner, name="a", tags=["sweep"])
    finish(start(queued_run(owner, name="b", tags=["sweep", "best"])), Status.FAILED, "It broke.")
    queued_run(owner, name="c")
    external_run(outsider, name="theirs", tags=["sweep", "secret"])
    client = web(owner)
    page = client.get("/runs/", {"tag": "sweep", "status": "queued"})
    assert listed(page) == ["a"]
    assert "Remove filter Queued 1 Failed 1 Remove filter sweep 1" in text_of(page)
    assert listed(client.get(links(page, r"chip[\s\S]*Failed")[0])) == ["b", "a"]
    assert "secret" not in text_of(client.get("/runs/"))
    assert "No runs match" in text_of(client.get("/runs/", {"q": "theirs"}))


def test_every_chip_counts_what_the_list_holds_with_it_chosen(web, owner):
    for number in range(12):
        launch = external_run if number % 3 == 0 else queued_run
        run = launch(owner, name=f"run-{number % 5}", tags=["even", "all"] if number % 2 else ["all"])
        if number < 4:
            finish(run, Status.FAILED, "It broke.", archived_at=run.created_at if number < 2 else None)
    client = web(owner)
    for query in ({"tag": "even", "kind": "custom"}, {"verdict": "unavailable", "archived": "any"}, {"q": "run-1"}):
        page = client.get("/runs/", query).context
        chips = [chip for group in page["facets"].values() for chip in group if chip.count and not chip.active]
        assert chips
        assert [len(listed(client.get(chip.url))) for chip in chips] == [chip.count for chip in chips]


def test_config_values_that_differ_become_sortable_columns(web, owner):
    for name, rate in (("ten", 10), ("two", 2), ("none", None)):
        external_run(owner, name=name, config={"same": 1} | ({"lr": rate} if rate else {}))
    client = web(owner)
    page = client.get("/runs/")
    assert not links(page, "sort=config.same")
    ascending = client.get(links(page, "sort=config.lr")[0])
    assert listed(ascending) == ["two", "ten", "none"]
    assert listed(client.get(links(ascending, "sort=-config.lr")[0])) == ["ten", "two", "none"]
    assert links(client.get("/runs/", {"column": "same"}), "sort=config.same")


def test_a_verdict_is_shown_with_its_trust_and_finishing_is_none(web, owner):
    run = start(queued_run(owner))
    for phase, outcome in (("baseline", "failed"), ("evaluation", "passed")):
        ingest(run.id, [completion(phase, number, outcome) for number in range(20)])
    finish(run)
    finish(start(queued_run(owner)))
    page = text_of(web(owner).get("/runs/"))
    assert "Succeeded Improved +100.0 pts, self-reported 100.0% 20/20 Evaluation" in page
    assert "Succeeded No baseline No attempts" in page


def test_archiving_is_all_or_nothing_and_can_be_undone(web, member):
    ended, live = finish(start(queued_run(member, name="ended"))), queued_run(member, name="live")
    client = web(member)
    assert client.post(reverse("archive-runs"), {"run": [ended.id, live.id]}).status_code == 409
    assert listed(client.get("/runs/")) == ["live", "ended"]
    client.post(reverse("archive-runs"), {"run": ended.id})
    assert (listed(client.get("/runs/")), listed(client.get("/runs/?archived=true"))) == (["live"], ["ended"])
    client.post(reverse("archive-runs"), {"run": ended.id, "archived": "false"})
    assert listed(client.get("/runs/")) == ["live", "ended"]


def test_exactly_two_of_the_teams_runs_can_be_compared(web, owner, viewer, outsider):
    older, newer, theirs = external_run(owner), external_run(owner), external_run(outsider)
    client, pick = web(viewer), reverse("pick-runs")
    assert client.get(pick, {"run": [newer.id, older.id]}).url == f"{reverse('compare')}?a={older.id}&b={newer.id}"
    assert "Pick exactly two" in text_of(client.get(pick, {"run": older.id}, follow=True))
    assert client.get(pick, {"run": [older.id, theirs.id]}).status_code == 404


@pytest.mark.parametrize(("path", "count"), [("/runs/", 6), ("/", 10), ("/workers/", 8), ("/spending/", 8)])
def test_queries_do_not_grow_with_the_runs(web, owner, path, count):
    client, counts = web(owner), []
    for _ in range(2):
        for run in [charged(start(queued_run(owner, tags=["a"])), "0.10") for _ in range(3)]:
            ingest(run.id, [completion("baseline", "a")])
        finish(run, Status.FAILED, "It broke.")
        with CaptureQueriesContext(connection) as queries:
            assert client.get(path).status_code == 200
        counts.append(len(queries))
    assert counts == [count, count]


def test_home_tells_a_newcomer_what_to_do_and_does_not_poll(web, owner):
    page = web(owner).get("/")
    assert "Start with a recipe" in text_of(page)
    assert b"data-live" not in page.content


def test_home_shows_what_runs_what_it_costs_and_what_needs_attention(web, api, owner):
    charged(start(queued_run(owner, name="dear")), "0.90")
    finish(start(queued_run(owner, name="broken")), Status.FAILED, "It ran out of memory.")
    finish(start(queued_run(owner, name="fine")))
    page = text_of(web(owner).get("/"))
    assert "Running 1 0 queued Cost an hour, now $3.60" in page
    assert "Needs attention 2 dear $0.90 of the $1.00 limit is spent. Running broken It ran out of memory." in page
    concerns = api(owner).get("/api/v1/runs/attention/").json()["results"]
    assert [(row["name"], row["status"]) for row in concerns] == [("dear", "running"), ("broken", "failed")]


def test_workers_name_only_the_teams_runs_and_only_the_operator_drains(web, owner, outsider):
    worker = make_worker(slots=2)
    start(queued_run(owner, name="private"))
    theirs = text_of(web(outsider).get("/workers/"))
    assert "1 of 2 slots in use" in theirs
    assert "private" not in theirs
    assert "Drain" not in theirs
    drain = reverse("drain-worker", args=[worker.id])
    assert web(outsider).post(drain).status_code == 403
    queued_run(owner)
    assert "every one that fits is draining" in text_of(web(owner).post(drain, follow=True))
    assert "Online" in text_of(web(owner).post(drain, {"draining": "false"}, follow=True))


def test_spending_names_each_charges_worker_and_seconds(web, api, team, owner, outsider):
    team.monthly_budget = 10
    team.save()
    charged(start(queued_run(owner, name="first")), "0.25")
    page = text_of(web(owner).get("/spending/"))
    assert all(fact in page for fact in ("Spent $0.25", "Reserved $0.75", "Available $9.00"))
    assert "first bench 250.0 $3.60 $0.25" in page
    assert "Nothing was charged" in text_of(web(owner).get("/spending/?month=2020-01"))
    assert "Nothing was charged" in text_of(web(outsider).get("/spending/"))
    assert web(owner).get("/spending/?month=soon").status_code == 400
    for month, amounts in ((f"{this_month():%Y-%m}", ["0.25"]), ("2020-01", [])):
        charges = api(owner).get(f"/api/v1/spending/charges/?month={month}").json()["results"]
        assert [row["amount"] for row in charges] == amounts


def test_the_list_shows_the_start_of_a_runs_notes(web, owner):
    external_run(owner, notes="Diverged at <b>step 40</b>. " + "More. " * 100)
    page = text_of(web(owner).get("/runs/"))
    assert "Diverged at <b>step 40</b>." in page
    assert page.count("More.") < 100


def test_what_users_write_stays_text_in_rows_chips_menus_and_headings(web, owner):
    markup = "<i x='\">&lt;{{ 7 }}"
    labels = dict.fromkeys(("name", "notes", "model_label", "environment_label"), markup)
    external_run(owner, tags=[markup], config={markup: markup, "list": [markup]}, **labels)
    client = web(owner)
    asked = {"tag": markup, "q": markup, "column": [markup, "list"], "sort": f"config.{markup}"}
    page = client.get("/runs/", asked)
    assert listed(page) == [markup]
    # The four labels, the tag in its row, chip and menu, the key in its heading and menu, and the value.
    assert text_of(page).count(markup) == 10
    assert listed(client.get(links(page, 'class="tag"')[0])) == [markup]
    for answer in (page, client.get("/runs/", {"recipe": markup})):
        assert b"<i x" not in answer.content
        assert b"x='" not in answer.content


def test_an_address_that_is_asked_again_gives_what_is_true_now_in_the_askers_team(web, api, owner, outsider):
    def names(member):
        on_page = listed(web(member).get("/runs/?tag=a&sort=config.lr"))
        assert on_page == [
            run["name"] for run in api(member).get("/api/v1/runs/?tag=a&sort=config.lr").json()["results"]
        ]
        return on_page

    first = external_run(owner, name="first", tags=["a"], config={"lr": 1})
    assert (names(owner), names(outsider)) == (["first"], [])
    external_run(owner, name="second", tags=["a"], config={"lr": 2})
    Run.objects.filter(pk=first.pk).update(name="renamed", config={"lr": 3})
    assert names(owner) == ["second", "renamed"]
    assert "Running 2" in text_of(web(owner).get("/runs/?tag=a&sort=config.lr"))


def test_the_list_pages_through_every_run(web, owner, monkeypatch):
    monkeypatch.setattr("console.web.runs.listing.RUNS_ON_A_PAGE", 2)
    for name, config in (("a", {"lr": 0.5}), ("b", {"lr": 2}), ("c", {"lr": "auto"}), ("d", {}), ("e", {})):
        external_run(owner, name=name, config=config)
    client, names, following = web(owner), [], ["/runs/?sort=config.lr"]
    while following:
        page = client.get(following[0])
        names.append(listed(page))
        following = links(page, 'rel="next"')
    assert names == [["a", "b"], ["c", "e"], ["d"]]
    assert client.get("/runs/?cursor=mine").status_code == 400
