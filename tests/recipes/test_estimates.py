"""Estimates learn from finished runs. The steps' times are those of `make demo` in docs/performance.md."""

from datetime import timedelta

import pytest
from django.utils import timezone

from recipes.actions.launch import launch
from runs.actions.ingest import ingest
from runs.models import Run, Worker
from runs.protocol.vocabulary import Status
from tests.support.runs import QUICKSTART, completion, finish, make_worker, mark_qualified, start

LAUNCH = {"recipe": QUICKSTART, "spending_limit": "1.00"}
SETUP, BASELINE_TASK, EVALUATION_TASK = 12, 0.14, 0.06
# What small batches and the first three steps make of the same machine.
QUALIFIED = {"setup_seconds": 10, "seconds_per_task": 0.2, "seconds_per_step": 6}


def step_seconds(step):
    return 4.79 if step <= 14 else 2.10


def real_seconds(tasks=200, steps=40):
    return SETUP + tasks * (BASELINE_TASK + EVALUATION_TASK) + sum(map(step_seconds, range(1, steps + 1)))


@pytest.fixture(autouse=True)
def qualified(owner):
    make_worker()
    record = mark_qualified(owner)
    record.report |= QUALIFIED
    record.save()


@pytest.fixture
def preview(api, owner):
    return lambda **settings: api(owner).post("/api/v1/runs/preview/", LAUNCH | {"settings": settings}).json()


def finished_run(member, slowdown=1, status=Status.SUCCEEDED, tasks=200, steps=40, **settings):
    run = start(launch(member, LAUNCH | {"settings": {"tasks": tasks, "steps": steps, **settings}}))
    seconds = {step: slowdown * step_seconds(step) for step in range(1, steps + 1)}
    spans = {
        "baseline": tasks * BASELINE_TASK,
        "training": sum(seconds.values()),
        "evaluation": tasks * EVALUATION_TASK,
    }
    metrics = [
        {"kind": "metric", "phase": "training", "step": step, "values": {"step_seconds": value}}
        for step, value in seconds.items()
    ]
    assert not ingest(run.id, [*(completion(phase, phase) for phase in spans), *metrics]).rejected
    finish(run, status)
    now = timezone.now()
    for phase, span in spans.items():
        run.phase_tallies.filter(phase=phase).update(first_at=now - timedelta(seconds=span), last_at=now)
    Run.objects.filter(pk=run.pk).update(
        started_at=now - timedelta(seconds=SETUP + sum(spans.values())), finished_at=now
    )


@pytest.mark.parametrize("size", [{}, {"steps": 10}, {"steps": 200}, {"tasks": 1000, "steps": 5}], ids=str)
def test_one_finished_run_corrects_the_estimate_of_any_size(owner, preview, size):
    assert preview()["estimate"]["seconds"] > 1.8 * real_seconds()
    finished_run(owner)
    assert preview(**size)["estimate"]["seconds"] == pytest.approx(real_seconds(**size), rel=0.02)


def test_a_run_that_trained_also_tells_how_long_the_base_model_takes(api, owner):
    finished_run(owner)
    estimate = api(owner).post("/api/v1/runs/preview/", LAUNCH | {"mode": "evaluate"}).json()["estimate"]
    assert estimate["seconds"] == pytest.approx(SETUP + 200 * BASELINE_TASK)


def test_one_slow_run_among_several_does_not_move_it_and_the_page_names_its_source(owner, web, preview):
    for slowdown in (1, 1, 3):
        finished_run(owner, slowdown)
    assert preview()["estimate"]["seconds"] == pytest.approx(real_seconds(), rel=0.02)
    assert "From the speed of 3 finished runs" in web(owner).get(f"/recipes/{QUICKSTART}/").text
    assert sum(launch(owner, LAUNCH).estimate.values()) == pytest.approx(real_seconds(), rel=0.02)


def test_runs_that_were_stopped_tiny_or_under_another_limit_or_runtime_do_not_count(owner, preview):
    first = preview()["estimate"]
    finished_run(owner, status=Status.FAILED)
    finished_run(owner, tasks=4, steps=1)
    assert "no run with this limit" in preview(max_new_tokens=200)["notes"][0]
    finished_run(owner, 5, max_new_tokens=200)
    assert preview()["estimate"] == first
    assert preview(max_new_tokens=200)["estimate"]["seconds"] > 3 * real_seconds()
    finished_run(owner)
    Worker.objects.update(labels={"device": "cpu", "training": "runtime-2"})
    assert preview()["estimate"] == first
