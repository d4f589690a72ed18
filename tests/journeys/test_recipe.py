"""The main job, at small size, on real parts only: model, Postgres, Redis, a Celery worker and Chromium.

Heldout is installed outside the checkout with `train` and no other library: from its wheel, and then from a git URL.
"""

import hashlib
import json
import re
from decimal import Decimal

import pytest
import requests
from playwright.sync_api import expect

from tests.support.browser import assert_accessible, screenshot
from tests.support.commands import ROOT
from tests.support.installations import PINNED, Installation, build_wheel, git_url
from tests.support.runs import QUICKSTART
from tests.support.stack import SIGN_IN_LINK, sign_in

# Enough steps that Stop arrives during training on a fast machine too.
TASKS, STEPS = 8, 5
# On two cores a job then takes one thread. Two would spin while they wait for each other, beside other tests.
HALF_THE_CORES = ("--slots", 2)
SMALL_DEMO = ("--port", 0, "--tasks", 4, "--steps", 1, *HALF_THE_CORES)
ATTEMPTS_PER_STEP = 32
PATIENCE = 900
pytestmark = pytest.mark.timeout(3 * PATIENCE)


def run_id(page):
    page.wait_for_url(re.compile(r"/runs/[0-9a-f-]{36}/$"))
    return page.url.split("/")[-2]


def install(installation, source):
    installation.add(*PINNED, f"heldout-console[train] @ {source}")
    [origin] = installation.folder.glob("lib/*/site-packages/heldout_console-*/direct_url.json")
    assert json.loads(origin.read_text())["url"] == source.removeprefix("git+")
    assert not installation.packages() & {"pytest", "playwright", "openenv"}


def demo(stack):
    """Runs the console as `make demo` does, which also qualifies the recipe."""
    stack.process = stack.foreground("demo", *SMALL_DEMO)
    stack.process.wait_for(lambda: "still serving" in stack.process.output, timeout=PATIENCE)
    output = stack.process.output
    assert f"Qualifying {QUICKSTART}" in output
    assert re.search(r"^Verdict: (improved|inconclusive|regressed) \(verified\) on 4 held-out", output, re.M)
    [link] = SIGN_IN_LINK.findall(output)
    page = sign_in(requests.Session(), link)
    assert page.status_code == 200
    assert re.search(r"/runs/[0-9a-f-]{36}/$", page.url)
    assert stack.stop() == 0


def demo_again(stack):
    again = stack.foreground("demo", *SMALL_DEMO)
    again.wait_for(lambda: SIGN_IN_LINK.search(again.output))
    assert "Qualifying" not in again.output
    again.ctrl_c()
    assert again.wait(180) == 1
    assert "Traceback" not in again.output
    assert stack.processes() == []


def launch(page):
    page.get_by_role("link", name="Recipes", exact=True).click()
    page.get_by_role("link", name=f"Review and launch {QUICKSTART}").click()
    expect(page.get_by_text("The evidence checks out")).to_be_visible()
    page.get_by_label("Held-out tasks").fill(str(TASKS))
    page.get_by_label("Training steps").fill(str(STEPS))
    page.get_by_label("Spending limit").fill(" $0.50 ")
    page.get_by_label("Keep traces").uncheck()
    expect(page.locator("#launch-preview")).to_contain_text("$0.50")
    assert_accessible(page)
    page.get_by_role("button", name="Launch").click()
    return run_id(page)


def stop_during_training(page, api, run):
    page.on("dialog", lambda dialog: dialog.accept())
    api.wait(run, lambda now: now["phases"]["training"]["attempts"] or now["finished_at"], PATIENCE)
    page.get_by_role("button", name="Stop").click()
    assert api.comparison(run, PATIENCE)["reason"] == "not_finished"
    stopped = api.run(run)
    assert (stopped["status"], stopped["reason"]) == ("stopped", "user")
    return stopped


def resume(page):
    page.get_by_role("link", name="Resume").click()
    page.get_by_role("button", name="Resume").click()
    return run_id(page)


def export(page, folder):
    page.get_by_role("link", name="See the evidence").click()
    assert_accessible(page)
    screenshot(page, "journey-comparison")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the bundle").click()
    download.value.save_as(folder / "bundle.zip")
    return folder / "bundle.zip"


def test_demo_launch_stop_resume_compare_export_and_verify(new_stack, browse_stack, tmp_path):
    installation = Installation(tmp_path / "venv").with_libraries("train")
    stack = installation.take_over(new_stack(*HALF_THE_CORES))
    install(installation, build_wheel(ROOT, tmp_path / "wheel").as_uri())
    demo(stack)

    install(installation, git_url(tmp_path / "repository"))
    api, page = stack.start().api, browse_stack(stack)
    stopped = stop_during_training(page, api, launch(page))

    resumed = resume(page)
    comparison = api.comparison(resumed, PATIENCE)
    run = api.run(resumed)
    assert (run["status"], comparison["trust"], comparison["pairs"]) == ("succeeded", "verified", TASKS)
    assert run["phases"]["baseline"] == stopped["phases"]["baseline"]
    trained = sum(each["phases"]["training"]["attempts"] for each in (stopped, run))
    assert trained == STEPS * ATTEMPTS_PER_STEP
    assert Decimal(run["line_cost"]) == Decimal(run["cost"]) + Decimal(stopped["cost"]) > 0
    gain = run["phases"]["evaluation"]["passed"] - run["phases"]["baseline"]["passed"]
    assert comparison["fixed"] - comparison["regressed"] == gain
    assert not any(attempt["has_trace"] for attempt in api.rows(f"runs/{resumed}/attempts/"))

    outputs = {output["path"]: output for output in api.rows(f"runs/{resumed}/outputs/")}
    manifest = api.get(outputs["manifest.json"]["url"]).json()
    assert manifest["provenance"]["baseline_from"] == stopped["id"]
    weights = api.get(outputs[manifest["adapter"]["path"]]["url"]).content
    assert hashlib.sha256(weights).hexdigest() == manifest["phases"]["evaluation"]["adapter_sha256"]

    expect(page.locator("#verdict")).to_contain_text("Verified")
    screenshot(page, "journey-run")
    (tmp_path / "key.pem").write_text(api.get("public-key/").text)
    bundle = export(page, tmp_path)
    assert stack.stop() == 0
    verified = stack.heldout("verify", bundle, "--public-key", tmp_path / "key.pem", "--json")
    assert verified.returncode == 0, verified.stdout
    assert json.loads(verified.stdout)["comparison"]["verdict"] == comparison["verdict"]
    demo_again(stack)
