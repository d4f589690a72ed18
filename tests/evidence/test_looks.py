"""Run after run on the same held-out tasks."""

import json
import threading

import pytest
from django.db import connection

from heldout.cli.following import describe
from recipes.actions.launch import resume
from runs.actions.ingest import ingest
from runs.evidence.looks import detectable_effect
from tests.evidence.builders import (
    ScriptedJob,
    comparison,
    exported,
    files_of,
    imported,
    managed_launch,
    managed_run,
    paired,
    reported_run,
    resigned,
)
from tests.support.runs import QUICKSTART, completion, external_run, finish, make_worker, queued_run, start

# With p = 0.031, which only a first look calls improved.
NARROW = paired(10, 6, 0, 48)


@pytest.fixture
def client(api, owner):
    return api(owner)


def worded(events, text, task_id="{}"):
    numbers = [event["task_id"].removeprefix("test-") for event in events]
    return [
        event | {"task_id": task_id.format(number), "input": text.format(number)}
        for event, number in zip(events, numbers, strict=True)
    ]


def evaluated_at(step):
    return [event | {"step": step} for event in NARROW if event["phase"] == "evaluation"]


def test_a_second_run_is_held_to_a_stricter_level_that_report_bundle_and_show_explain(client, owner, web, verify):
    first, second = reported_run(owner, NARROW, name="The first try"), reported_run(owner, NARROW)
    assert [comparison(client, first)[name] for name in ("verdict", "look", "alpha")] == ["improved", 1, 0.05]
    found = comparison(client, second)
    assert (found["verdict"], found["look"], found["alpha"]) == ("inconclusive", 2, 0.05 / 8)
    assert [(each["id"], each["verdict"]) for each in found["earlier"]["latest"]] == [(str(first.id), "improved")]
    assert "The first try" in web(owner).get(f"/runs/{second.id}/comparison/").text
    report = web(owner).get(f"/runs/{second.id}/report/").text
    assert str(first.id) in report and "1 earlier run took 1 look" in report and "The first try" not in report
    shown = "\n".join(describe(client.get(f"/api/v1/runs/{second.id}/").json(), "", found))
    assert f"{first.id} (improved)" in shown and "2 at these tasks, so the level is 0.00625" in shown
    bundle = exported(client, second)
    assert verify(bundle).findings["comparison"]["verdict"] == "inconclusive"
    files = files_of(bundle)
    claim = json.loads(files["data/comparison.json"]) | {"verdict": "improved", "alpha": 0.05}
    forged = verify(resigned(files | {"data/comparison.json": json.dumps(claim).encode()}))
    assert forged.named == {"data/comparison.json": "figures"}
    # Checked again, the first keeps the verdict that it was sealed with.
    assert client.post(f"/api/v1/runs/{first.id}/evidence/check/").json()["verdict"] == "improved"


@pytest.mark.parametrize(
    ("before", "after", "look"),
    [
        (worded(NARROW, "What is {}?"), worded(NARROW, "what  is {}?", "other-{}"), 2),
        (worded(NARROW, "Solve: What is {}? Be brief."), worded(NARROW, "Think first.\nWhat is {}?"), 2),
        (worded(NARROW, "What is {}?", "test-{}"), NARROW, 2),
        (NARROW[:20], NARROW, 2),
        (worded(NARROW, "What is {}?"), worded(NARROW, "Spell {}."), 1),
        (worded(NARROW, "Guess my word.", "a-{}"), worded(NARROW, "Guess my word.", "b-{}"), 1),
        ([event for event in NARROW if event["phase"] == "baseline"], NARROW, 1),
    ],
    ids=["other ids", "other template", "no text", "fewer tasks", "row numbers", "one opening", "baseline only"],
)
def test_which_runs_are_on_the_same_tasks(client, owner, before, after, look):
    reported_run(owner, before)
    assert comparison(client, reported_run(owner, after))["look"] == look


def test_other_teams_and_imported_bundles_take_no_look(client, api, owner, outsider):
    assert imported(client, exported(api(outsider), reported_run(outsider, NARROW))).status_code == 201
    assert comparison(client, reported_run(owner, NARROW))["look"] == 1


def test_every_evaluation_that_was_seen_counts_though_its_run_failed_or_never_ends(client, owner):
    reported_run(owner, evaluated_at(1) + evaluated_at(2), "failed")
    ingest(external_run(owner).id, NARROW)
    found = comparison(client, reported_run(owner, NARROW))
    assert (found["earlier"]["runs"], found["look"]) == (2, 4)


@pytest.mark.parametrize(("stopped_at", "look"), [(10, 1), (20, 2)])
def test_a_resumed_run_keeps_the_first_look_unless_its_parent_had_had_it(client, owner, stopped_at, look):
    make_worker()
    first = start(queued_run(owner, final_step=20))
    ingest(first.id, evaluated_at(stopped_at))
    second = start(resume(owner, finish(first, "stopped"), {}))
    ingest(second.id, [event for event in NARROW if event["phase"] == "baseline"] + evaluated_at(20))
    assert comparison(client, finish(second))["look"] == look


def test_of_runs_that_end_at_once_no_two_have_the_same_chance(transactional_db, client, owner):
    runs = [external_run(owner) for _ in range(4)]
    together = threading.Barrier(len(runs))

    def end(run):
        together.wait()
        ingest(run.id, NARROW)
        finish(run)
        connection.close()

    threads = [threading.Thread(target=end, args=[run]) for run in runs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    looks = sorted(comparison(client, run)["look"] for run in runs)
    assert all(place <= look <= len(runs) for place, look in enumerate(looks, 1))


def test_comparing_two_runs_is_no_way_round_the_level(client, owner):
    base = reported_run(owner, [event for event in NARROW if event["phase"] == "baseline"])
    tries = [reported_run(owner, evaluated_at(None)) for _ in range(2)]
    found = [client.get(f"/api/v1/runs/{base.id}/compare/?with={run.id}").json()["comparison"] for run in tries]
    assert [each["verdict"] for each in found] == ["improved", "inconclusive"]


def test_a_clear_gain_over_averaged_attempts_shows_at_a_level_finer_than_resampling(client, owner, verify):
    reported_run(owner, [completion("evaluation", "test-0", step=step) for step in range(100)])
    run = reported_run(owner, [event | {"attempt": n} for event in paired(fixed=40) for n in (1, 2)])
    found = comparison(client, run)
    assert (found["verdict"], found["look"]) == ("improved", 101) and 2 / 2**40 < found["p_value"] < found["alpha"]
    assert verify(exported(client, run)).status == 0


def test_the_quickstarts_smallest_gain_is_improved_at_the_first_look_and_the_tenth(client, owner):
    gain = paired(15, 35, 10, 140)
    assert comparison(client, reported_run(owner, gain))["verdict"] == "improved"
    reported_run(owner, [completion("evaluation", "test-0", step=step) for step in range(8)])
    found = comparison(client, reported_run(owner, gain))
    assert (found["verdict"], found["look"]) == ("improved", 10)


def test_a_launch_is_planned_for_the_look_that_it_will_be(client, owner):
    def planned(**body):
        body = {"recipe": QUICKSTART, "spending_limit": "1", "settings": {"tasks": 200}} | body
        return client.post("/api/v1/runs/preview/", body, content_type="application/json").json()["detectable_effect"]

    queued = managed_launch(owner)
    assert planned()["difference"] == detectable_effect(200, 0.2, 2) > detectable_effect(200, 0.2)
    ScriptedJob(queued).deliver()
    assert (planned()["look"], planned(controls={"seeds": 3})["look"]) == (2, 4)
    assert comparison(client, managed_run(owner))["look"] == 2
