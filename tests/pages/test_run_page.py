import html
import json
import re
from decimal import Decimal
from io import BytesIO

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from recipes.actions.launch import launch, resume
from runs.actions.ingest import ingest
from runs.actions.outputs import store_output
from runs.actions.status import change_status
from runs.actions.storage import append_log
from runs.models import Run
from runs.protocol.vocabulary import Status
from tests.pages.reading import POLL, address, links, report_steps, text_of
from tests.support.runs import (
    QUICKSTART,
    completion,
    external_run,
    finish,
    make_worker,
    mark_qualified,
    queued_run,
    start,
)

TABS = ("run", "attempts", "run-metrics", "run-log", "run-outputs", "run-details", "run-rejections")


@pytest.fixture
def run(owner):
    return start(queued_run(owner, name="first"))


@pytest.fixture
def overview(web, owner):
    return lambda run: text_of(web(owner).get(address("run", run)))


def charts_in(response):
    return [json.loads(html.unescape(data)) for data in re.findall(r'data-chart="([^"]*)"', response.content.decode())]


def test_each_phase_has_its_own_rate_with_denominator_and_errors(run, overview):
    baseline = [completion("baseline", n, outcome) for n, outcome in enumerate(["passed", "failed", "failed", "error"])]
    started = {"kind": "task_started", "phase": "training", "task_id": "b"}
    ingest(run.id, [*baseline, completion("training", "a", "scored", reward=0.25), started])
    page = overview(run)
    assert "Pass rate 33.3% 1 of 3 graded, 1 error Mean reward unavailable None reported" in page
    assert "Pass rate unavailable None graded, 0 errors Mean reward 0.25 1 reward" in page
    assert "In progress 1" in page
    assert "No evaluation attempts so far." in page


def test_progress_toward_the_task_target(owner, overview):
    run = start(queued_run(owner, task_target=8))
    report_steps(run, [1])
    assert "2 of 8 attempts targeted 25.0%" in overview(run)


def test_a_recipe_run_shows_its_plan_and_time_left(owner, overview):
    make_worker()
    mark_qualified(owner)
    run = start(launch(owner, {"recipe": QUICKSTART, "spending_limit": "1", "mode": "evaluate"}))
    page = overview(run)
    assert "200 attempts are planned." in page
    assert "Not part of this run" in page
    assert "Time left about" in page


def test_a_resumed_recipe_plans_only_the_steps_after_its_checkpoint(owner, overview):
    make_worker()
    mark_qualified(owner)
    first = finish(start(launch(owner, {"recipe": QUICKSTART, "spending_limit": "1"})), Status.STOPPED, "user")
    second = start(resume(owner, first, {}))
    report_steps(second, [31], ["passed"] * 32)
    assert "32 of 320 attempts" in overview(second)


def test_a_qualification_run_shows_its_checks(owner, overview):
    make_worker()
    record = mark_qualified(owner)
    record.passed, record.checks = False, [{"name": "Junk fails", "passed": False, "detail": "Two passed."}]
    record.save()
    assert "Junk fails Two passed. Failed" in overview(record.managed.run)


def test_a_queued_run_says_what_it_waits_for(owner, overview):
    make_worker()
    assert "Waiting for a worker with 2 GPUs." in overview(queued_run(owner, gpus=2))


def test_an_external_run_has_no_cost_rather_than_a_zero_one(owner, overview):
    page = overview(external_run(owner))
    assert "neither bills nor limits" in page
    assert "$" not in page


def test_rejected_and_repeated_events_are_explained(run, web, owner, overview):
    ingest(run.id, [completion("baseline", "a"), completion("baseline", "a"), b"{broken"])
    page = overview(run)
    assert "1 event was rejected" in page
    assert "Repeated samples need distinct attempt numbers." in page
    assert re.search("Not JSON.*{broken", text_of(web(owner).get(address("run-rejections", run))))


def test_a_nan_is_flagged_and_leaves_a_gap(run, web, owner, overview):
    for step, loss in enumerate([1, "NaN", 3]):
        report_steps(run, [step], loss=loss)
    assert "reported NaN or infinity for loss" in overview(run)
    (chart,) = charts_in(web(owner).get(address("run-metrics", run)))
    assert chart["series"][0]["y"] == [1, None, 3]


def test_a_long_reward_curve_is_drawn_in_buckets_and_phases_stay_apart(run, web, owner):
    report_steps(run, range(1, 801), ["passed", "failed", "failed", "failed", "error"])
    ingest(run.id, [completion("evaluation", "a", step=800, reward=1)])
    training, evaluation = charts_in(web(owner).get(address("run", run)))[0]["series"]
    assert (training["x"], set(training["y"])) == ([*range(3, 800, 4), 800], {0.25})
    assert (evaluation["x"], evaluation["y"]) == ([800], [1])


def test_a_resumed_run_shows_the_cost_of_its_line(run, owner, overview):
    finish(run, Status.STOPPED, "spending_limit", cost=Decimal("0.99"))
    assert "Spending limit reached" in overview(run)
    second = resume(owner, run, {})
    Run.objects.filter(pk=second.pk).update(cost=Decimal("0.50"))
    assert "This run $0.50 Whole line $1.49" in overview(second)


def test_outputs_download_and_a_missing_one_is_shown_as_missing(web, owner, viewer, overview):
    run = start(queued_run(owner, outputs=["out/**", "report.txt"]))
    store_output(run.id, "out/a b#1\n.html", BytesIO(b"<script>"))
    finish(run)
    assert "1 declared output is missing" in overview(run)
    page = web(viewer).get(address("run-outputs", run))
    assert "report.txt Missing" in text_of(page)
    download = web(viewer).get(links(page, "data-row")[0])
    assert b"".join(download.streaming_content) == b"<script>"
    assert download["Content-Disposition"].startswith("attachment")


def test_details_show_config_provenance_and_command(web, owner):
    run = start(queued_run(owner, command=["echo", "a b"], config={"items": 1, "optimizer": {"lr": 0.1}}))
    Run.objects.filter(pk=run.pk).update(provenance={"code": {"commit": "abc123"}})
    page = text_of(web(owner).get(address("run-details", run)))
    assert all(fact in page for fact in ("items 1", "optimizer.lr 0.1", "code.commit abc123", "echo 'a b'"))


@pytest.mark.parametrize("tab", TABS)
def test_a_tab_polls_until_the_run_has_its_verdict(run, web, owner, tab):
    client = web(owner)
    assert b"data-live" in client.get(address(tab, run)).content
    change_status(run.id, expect=[Status.RUNNING], to=Status.STOPPING)
    answer = client.get(address(tab, run), headers=POLL).content
    assert b"data-live" in answer
    assert b"<html" not in answer
    finish(run, Status.STOPPED, "user")
    assert b"data-live" not in client.get(address(tab, run), headers=POLL).content


def test_a_poll_makes_a_fixed_number_of_queries(run, web, owner):
    client, counts = web(owner), []
    for steps in (range(1, 3), range(3, 60)):
        report_steps(run, steps, no_contrast_share=0.5, entropy=1, truncation_rate=0, loss=1)
        append_log(run.id, b"a line\n")
        with CaptureQueriesContext(connection) as queries:
            client.get(address("run", run), headers=POLL)
        counts.append(len(queries))
    assert counts == [11, 11]


def test_what_users_and_models_write_stays_text(web, owner):
    markup = "<i x='\">{{ 7 }}"
    labels = dict.fromkeys(("name", "notes", "model_label", "environment_label", "algorithm_label"), markup)
    settings = {"tags": [markup], "config": {markup: markup}, "env": {"A": markup}, "outputs": [markup, "*"]}
    make_worker(name=markup)
    run = start(queued_run(owner, command=[markup], **labels, **settings))
    texts = dict.fromkeys(("message", "input", "harness", "group"), markup)
    trace = {"messages": [{"role": markup, "content": markup * 200}], "verifier": {markup: markup}}
    grading = dict.fromkeys(("task", "expected", "answer", "reason"), markup)
    metric = {"kind": "metric", "values": {markup: 1}}
    ingest(run.id, [completion("baseline", markup, grading=grading, **texts, **trace), metric, markup.encode()])
    append_log(run.id, f"{markup}\n\x1b[31m{markup}\n".encode())
    store_output(run.id, f"a{markup}", BytesIO(b""))
    pages = [address(tab, run) for tab in (*TABS, "edit-run", "raise-limits")] + [address("attempt", run, 1)]
    client = web(owner)

    def check(path):
        response = client.get(path, {"q": markup, "column": markup})
        assert response.status_code == 200, path
        assert b"<i x" not in response.content + client.get(path).content, path

    for path in (*pages, "/", "/runs/", "/workers/", "/spending/"):
        check(path)
    finish(run, Status.FAILED, markup)
    for path in (address("run", run), address("run-outputs", run), address("resume-run", run), "/"):
        check(path)
