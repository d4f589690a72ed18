"""The Charts page, a run's Metrics tab, and their API."""

import html
import json
import math
import random
import re
from datetime import timedelta
from decimal import Decimal
from statistics import fmean

import pytest
from playwright.sync_api import expect

from heldout.api import Client
from runs.actions.ingest import ingest
from runs.actions.ingest.metrics import outline_live_runs
from runs.models import Run
from tests.evidence.builders import exported, imported, make_available, managed_run
from tests.pages.reading import address, text_of
from tests.support.browser import assert_accessible, screenshot
from tests.support.runs import completion, external_run, finish, queued_run, start


def report(run, name, values, **fields):
    began = run.started_at.timestamp()
    events = [
        {"kind": "metric", "step": step, "wall_time": began + 10 * step, "values": {name: value}, **fields}
        for step, value in enumerate(values, 1)
    ]
    assert not ingest(run.id, events).rejected
    outline_live_runs()
    return run


@pytest.fixture
def charts(web, owner):
    """The data of each chart on the page, by its title."""
    client = web(owner)

    def read(*runs, path="/charts/", **query):
        response = client.get(path, {"run": [run.id for run in runs], **query})
        read.text = text_of(response)
        found = re.findall(r'<figcaption>\s*<strong>(.*?)<.*?data-chart="(.*?)"', response.content.decode(), re.DOTALL)
        return {title: json.loads(html.unescape(data)) for title, data in found}

    return read


def test_the_api_gives_one_series_for_each_run_and_keeps_spikes(api, owner):
    spiky, phased, silent = (external_run(owner) for _ in range(3))
    report(spiky, "reward", [{1234: 50, 2000: "NaN"}.get(n, n % 7) for n in range(3000)])
    report(report(phased, "reward", [9], phase="evaluation"), "reward", [1, 2], phase="training")

    def get(*runs, **query):
        return api(owner).get("/api/v1/metrics/", {"run": [run.id for run in runs], "name": "reward", **query})

    first, second, third = get(silent, spiky, phased).json()["results"]
    assert first == {"run": str(silent.id), "name": "reward", "phase": None, "count": 0, "points": []}
    assert len(second["points"]) <= 1000
    assert {(1235, 50), (2001, "NaN")} <= {(point["step"], point["value"]) for point in second["points"]}
    assert (third["phase"], [point["value"] for point in third["points"]]) == ("training", [1, 2])
    assert get(phased, phase="evaluation").json()["results"][0]["points"][0]["value"] == 9
    many = [Run() for _ in range(51)]
    assert [each.status_code for each in (get(), get(*many), get(many[0]), get(spiky, name=""))] == [400, 400, 404, 400]


def test_the_client_overlays_runs_and_saves_a_view(stack):
    client = Client(stack.url, stack.token)
    run_id = client.launch({"external": True})["id"]
    client.send_events(run_id, [{"kind": "metric", "step": 3, "values": {"reward": 0.5}}])
    assert client.metrics([run_id], "reward")[0]["points"][0]["value"] == 0.5
    view = client.save_chart_view("Mine", [run_id], smooth=0.9, log=["y"])
    assert view["query"] == f"run={run_id}&smooth=0.9&log=y"
    assert client.save_chart_view("Mine", [run_id], replace=True)["link"] == view["link"]
    assert [each["query"] for each in client.chart_views()] == [f"run={run_id}"]


def test_each_axis_places_a_point_or_says_that_it_cannot(charts, owner):
    priced, outside = start(queued_run(owner, name="priced")), external_run(owner, name="outside")
    for run in (priced, outside):
        report(run, "loss", [3, 2, 1])
    ingest(priced.id, [{"kind": "metric", "step": step, "values": {"num_tokens": 500 * step}} for step in (1, 3)])

    def places(x):
        return {line["label"]: line["x"] for line in charts(priced, outside, x=x)["loss"]["series"]}

    assert places("step") == {"priced": [1, 2, 3], "outside": [1, 2, 3]}
    assert places("time")["outside"] == pytest.approx([10, 20, 30], abs=0.01)
    assert places("cost") == {"priced": pytest.approx([0.01, 0.02, 0.03], abs=1e-5)}
    assert "Cost: unavailable for 1 run." in charts.text
    assert places("tokens") == {"priced": [500, 1000, 1500]}


def test_verls_tokens_of_each_step_are_summed_also_where_thinning_drops_them(charts, owner):
    sizes = [1000 + n * 37 % 500 for n in range(1500)]
    run = report(report(external_run(owner), "perf/total_num_tokens", sizes), "loss", [3, 2, 1])
    found = charts(run, x="tokens")
    assert found["loss"]["series"][0]["x"][0] == sizes[0]
    assert found["perf/total_num_tokens"]["series"][0]["x"][-1] == sum(sizes)


def test_the_cost_axis_includes_endpoints_charges(charts, owner):
    run = report(start(queued_run(owner)), "loss", [3, 2, 1])
    Run.objects.filter(pk=run.pk).update(token_cost=3, finished_at=run.started_at + timedelta(seconds=30))
    assert charts(run, x="cost")["loss"]["series"][0]["x"] == pytest.approx([1.01, 2.02, 3.03], abs=1e-3)
    assert "spread evenly" in charts.text


def test_the_api_gives_the_curves_of_attempts_that_the_page_has(api, owner):
    run = external_run(owner)
    ingest(run.id, [completion("training", n, step=n // 2, reward=n) for n in range(4)])
    (found,) = api(owner).get("/api/v1/metrics/", {"run": run.id, "name": "attempts/mean_reward"}).json()["results"]
    assert found["phase"] == "training"
    assert [(each["step"], each["value"]) for each in found["points"]] == [(0, 0.5), (1, 2.5)]


def test_times_survive_a_bundle(api, charts, owner):
    run = finish(report(external_run(owner), "loss", [3, 2]))
    copy = Run.objects.get(pk=imported(api(owner), exported(api(owner), run)).json()["id"])
    assert charts(copy, x="time")["loss"]["series"][0]["x"] == pytest.approx([10, 20], abs=0.01)


def test_smoothing_follows_every_point_and_not_the_highs_and_lows(charts, owner):
    chance, run = random.Random(0), external_run(owner)
    report(run, "rare", [int(chance.random() < 0.1) for _ in range(8000)])
    report(run, "short", [1, 2, "NaN", 4])
    found = charts(path=address("run-metrics", run), smooth=0.5)
    assert found["short"]["series"][0]["y"] == pytest.approx([1, 5 / 3, None, 5.25 / 1.75], abs=1e-5)
    (line,) = charts(run, smooth=0.95)["rare"]["series"]
    assert set(line["raw"]) == {0, 1}
    assert line["y"][50:] == pytest.approx([0.1] * len(line["y"][50:]), abs=0.04)
    assert fmean(charts(run, group="*")["rare"]["series"][0]["y"]) == pytest.approx(0.1, abs=0.02)


def test_a_zoom_shows_the_points_that_thinning_hid(charts, owner):
    run = report(external_run(owner), "loss", [math.sin(n) for n in range(5000)])
    chart = charts(run, zoom="step~2000~2100")["loss"]
    assert chart["zoom"] == [2000, 2100]
    assert set(range(2000, 2101)) <= set(chart["series"][0]["x"])
    assert charts(run, zoom="step~9000~9100")["loss"]["series"]


def test_a_group_has_the_mean_and_range_of_the_seeds_that_reach_a_step(charts, owner):
    arms = [(0.1, [1, 2, 3]), (0.1, [3, 6]), (0.2, [7])]
    runs = [
        report(external_run(owner, config={"optim": {"lr": lr}, "seed": seed}), "reward", values)
        for seed, (lr, values) in enumerate(arms)
    ]
    slow, fast = charts(*runs, group="optim.lr")["reward"]["series"]
    assert (slow["label"], fast["label"], fast["y"]) == ("optim.lr = 0.1", "optim.lr = 0.2", [7])
    assert [slow[name] for name in ("y", "low", "high", "counts")] == [[2, 4, 3], [1, 2, 3], [3, 6, 3], [2, 2, 1]]
    assert charts(*runs, group="*")["reward"]["series"] == [slow, fast]


def test_sections_pins_and_phases(charts, owner):
    run = external_run(owner)
    for name in ("system/x", "train/loss", "val/loss", "reward", *(f"layer/{n:02}" for n in range(40))):
        report(run, name, [1])
    report(run, "reward", [2], phase="validation")
    assert list(charts(run, pin="val/loss"))[:4] == ["val/loss", "reward", "reward · validation", "layer/00"]
    last = list(charts(run, pin="val/loss", page=2))
    assert (last[0], last[-2:]) == ("val/loss", ["train/loss", "system/x"])
    assert list(charts(run, q="LOSS")) == ["train/loss", "val/loss"]
    phased = report(external_run(owner), "reward", [3], phase="training")
    assert [line["y"] for line in charts(run, phased)["reward · training"]["series"]] == [[1], [3]]


def test_gain_against_cost_leaves_out_a_run_with_no_verdict(charts, owner):
    make_available(owner)
    trained = managed_run(owner, name="trained")
    Run.objects.update(cost=Decimal("1.25"))
    found, comparison = charts(trained, external_run(owner), x="time"), trained.evidence.comparison
    (dot,) = found["Held-out gain in points of pass rate, by cost"]["series"]
    assert (dot["x"], dot["y"]) == ([1.25], [pytest.approx(comparison["difference"])])
    assert dot["low"] + dot["high"] == pytest.approx(comparison["interval"], abs=1e-5)
    assert "1 of 2 runs" in charts.text
    assert found["attempts/pass_rate · training"]["series"]


@pytest.mark.parametrize("query", ["run=7", "x=moon", "smooth=nan", "smooth=1", "zoom=step~2~1", "zoom=a", "pin=%00"])
def test_an_address_that_cannot_be_read_is_refused(web, api, owner, query):
    assert web(owner).get(f"/charts/?{query}").status_code == 400
    assert api(owner).post("/api/v1/chart-views/", {"name": "v", "query": query}, format="json").status_code == 400


def test_a_saved_view_is_not_overwritten_by_chance_and_outlives_its_runs(web, api, owner):
    run = finish(external_run(owner))
    client, body = api(owner), {"name": "Mine", "query": f"run={run.id}"}
    link = client.post("/api/v1/chart-views/", body, format="json").json()["link"]
    assert client.post("/api/v1/chart-views/", body | {"query": ""}, format="json").status_code == 409
    assert client.delete(f"/api/v1/runs/{run.id}/").status_code == 204
    assert "1 of the runs in this address is deleted" in text_of(web(owner).get(link, follow=True))


@pytest.mark.slow
def test_ten_runs_are_picked_across_searches_grouped_zoomed_and_saved(browse, owner):
    make_available(owner)
    chance = random.Random(0)
    for number in range(10):
        name, lr = (("slow", 1e-5), ("fast", 3e-5))[number % 2]
        run = external_run(owner, name=f"{name} seed {number // 2}", config={"lr": lr, "seed": number // 2})
        pace = lr * 300 * chance.uniform(0.7, 1.3)
        report(run, "reward", [1 - math.exp(-pace * n) + chance.gauss(0, 0.04) for n in range(200)])
        report(run, "train/loss", [math.exp(-4 * pace * n + chance.gauss(0, 0.2)) for n in range(200)])
        report(run, "train/kl", [pace * n / 50 + (n == 120 and number == 3) / 10 for n in range(200)])
    page = browse(owner, "/runs/?q=slow")
    for box in page.get_by_role("checkbox").all():
        box.check()
    page.get_by_role("button", name="Chart").click()
    page.get_by_label("Find runs to add").fill("fast")
    expect(page.get_by_role("link", name="Add all 5")).to_be_visible()
    page.get_by_label("Chart fast seed 0").check()
    page.get_by_role("link", name="Add all 4").click()
    expect(page.locator("#picker")).to_contain_text("10 of up to 50")

    def chart(title):
        return page.locator("figure").filter(has_text=title).locator(".plot")

    def data(title):
        return json.loads(chart(title).get_attribute("data-chart"))

    def change(action, shown):
        action()
        expect(page).to_have_url(re.compile(shown))

    assert len(data("reward")["series"]) == 10
    change(lambda: page.get_by_label("Smoothing").fill("0.8"), "smooth=0.8")
    expect(page.get_by_label("Smoothing")).to_be_focused()
    chart("reward").hover()
    expect(chart("reward").locator(".readout > div")).to_have_count(10)
    expect(chart("train/kl").locator(".u-cursor-x")).not_to_have_class(re.compile("u-off"))
    screenshot(page, "charts-ten")
    change(lambda: page.get_by_label("Group by").select_option("lr"), "group=lr")
    change(page.get_by_label("Log y").check, "log=y")
    change(page.locator("figure").filter(has_text="train/loss").locator(".pin").click, "pin=train/loss")
    expect(page.locator("#section-Pinned canvas")).to_be_visible()
    box = chart("reward").bounding_box()
    page.mouse.move(box["x"] + 120, box["y"] + 60)
    page.mouse.down()
    page.mouse.move(box["x"] + 280, box["y"] + 60, steps=3)
    change(page.mouse.up, "zoom=step")
    expect(page.get_by_role("button", name="Show everything")).to_be_visible()
    assert data("train/kl")["zoom"] == data("reward")["zoom"]
    assert_accessible(page)

    view = page.url
    page.get_by_role("button", name="Save this view").click()
    page.get_by_label("Name", exact=True).fill("Learning rates")
    with page.expect_navigation():
        page.get_by_role("button", name="Save", exact=True).click()
    page.goto("/charts/")
    screenshot(page, "charts-empty")
    page.get_by_role("button", name="Saved views").click()
    screenshot(page, "charts-views")
    page.get_by_role("link", name="Learning rates").click()
    expect(page).to_have_url(view)
    assert [line["counts"][0] for line in data("reward")["series"]] == [5, 5]
    page.emulate_media(color_scheme="dark")
    screenshot(page, "charts-grouped-dark")
    change(page.get_by_role("button", name="Show everything").click, "loss$")
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth === 390")
    screenshot(page, "charts-phone")


def test_a_live_runs_own_charts_have_the_same_controls(browse, owner):
    run = report(start(queued_run(owner, name="live")), "loss", [9, 5, 0, 2, 1])
    page = browse(owner, address("run-metrics", run), dark=True)
    page.get_by_label("X-axis").select_option("time")
    page.get_by_label("Log x").check()
    expect(page).to_have_url(re.compile(r"\?x=time&log=x$"))
    report(run, "train/entropy", [math.exp(-n / 90) for n in range(400)])
    expect(page.locator("#section-train canvas")).to_be_visible()
    expect(page.get_by_label("X-axis")).to_have_value("time")
    screenshot(page, "run-metrics")
    page.get_by_label("Search metrics").fill("entro")
    expect(page.locator("figure")).to_have_count(1)
    assert_accessible(page)
    page.get_by_role("link", name="Overlay other runs").click()
    expect(page.get_by_label("Chart live")).to_be_checked()


def test_fifty_runs_and_their_gains_are_drawn(browse, owner):
    make_available(owner)
    runs = [managed_run(owner, name=f"trained {tasks}", tasks=tasks) for tasks in (20, 40)]
    for run, cost in zip(runs, ("0.80", "2.10"), strict=True):
        Run.objects.filter(pk=run.pk).update(cost=Decimal(cost))
    runs += [
        report(external_run(owner), "reward", [math.sin(n + step / 9) + n / 9 for step in range(30)]) for n in range(48)
    ]
    page = browse(owner, "/charts/?" + "&".join(f"run={run.id}" for run in runs))
    expect(page.locator("#picker")).to_contain_text("50 of up to 50")
    expect(page.get_by_role("checkbox", name="Chart", checked=False)).to_have_count(0)
    expect(page.locator("figure").filter(has_text="Held-out gain").locator("canvas")).to_be_visible()
    page.locator("[data-line]").nth(12).hover()
    screenshot(page, "charts-fifty")
