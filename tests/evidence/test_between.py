"""Two runs side by side, controls, and the reuse of a held-out set."""

import pytest

from tests.evidence.builders import (
    ScriptedJob,
    launch_with_controls,
    managed_launch,
    managed_run,
    paired,
    reported_run,
    untrained,
)
from tests.support.runs import completion, external_run


def compared(client, a, b):
    return client.get(f"/api/v1/runs/{a.id}/compare/?with={b.id}").json()


def context(client, run):
    return client.get(f"/api/v1/runs/{run.id}/comparison/context/").json()


def test_runs_that_other_rules_graded_are_compared_with_a_warning(api, owner):
    older = ScriptedJob(managed_launch(owner))
    del older.manifest["grading_rules"]
    [warning] = compared(api(owner), older.deliver(), managed_run(owner, seed=1))["comparison"]["warnings"]
    assert "different versions of the grading rules" in warning


def test_two_runs_are_compared_on_the_tasks_they_share(api, web, owner):
    a, b = managed_run(owner, untrained, tasks=40), managed_run(owner, tasks=50, seed=1)
    found = compared(api(owner), a, b)
    assert [found["comparison"][name] for name in ("verdict", "trust", "pairs", "missing")] == [
        "improved",
        "verified",
        40,
        0,
    ]
    assert found["comparison"]["warnings"] == ["Left out: 10 tasks that only one of the runs was scored on."]
    assert found["differing_settings"] == [
        {"name": "settings.seed", "a": 0, "b": 1},
        {"name": "settings.tasks", "a": 40, "b": 50},
    ]
    assert compared(api(owner), b, a)["comparison"]["verdict"] == "regressed"
    changes = api(owner).get(f"/api/v1/runs/{a.id}/comparison/changes/?with={b.id}&kind=regressed").json()
    assert len(changes["results"]) == 4
    page = web(owner).get(f"/compare/?a={a.id}&b={b.id}")
    assert [[line.label for line in chart.series] for chart in page.context["charts"]] == [
        ["A, training", "B, training"]
    ] * 2


def test_a_run_with_only_a_baseline_is_a_side_and_the_weaker_trust_counts(api, owner):
    base = managed_run(owner, mode="evaluate")
    events = [completion("evaluation", task) for task in base.evidence.manifest["held_out"]]
    found = compared(api(owner), base, reported_run(owner, events))
    assert (found["a_phase"], found["b_phase"]) == ("baseline", "evaluation")
    assert (found["comparison"]["verdict"], found["comparison"]["trust"]) == ("improved", "self_reported")


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        (None, "not_finished"),
        ([], "different_tasks"),
        ([completion("evaluation", "elsewhere")], "different_tasks"),
        ([completion("evaluation", "test-1"), completion("training", "test-1")], "held_out_leak"),
    ],
)
def test_two_runs_get_no_verdict_that_either_could_not_support(api, web, owner, events, reason):
    a, b = (
        reported_run(owner, paired(both_failed=9)),
        external_run(owner) if events is None else reported_run(owner, events),
    )
    assert compared(api(owner), a, b)["comparison"]["reason"] == reason
    assert "Unavailable" in web(owner).get(f"/compare/?a={a.id}&b={b.id}").text


def test_the_other_run_must_be_the_teams(api, web, owner, outsider):
    ours, theirs = reported_run(owner, paired(fixed=1)), reported_run(outsider, paired(fixed=1))
    for route in ("compare/", "agreement/", "comparison/changes/"):
        assert api(owner).get(f"/api/v1/runs/{ours.id}/{route}?with={theirs.id}").status_code == 404
        assert api(owner).get(f"/api/v1/runs/{ours.id}/{route}?with=junk").json()["field"] == "with"
    assert web(owner).get(f"/compare/?a={ours.id}&b={theirs.id}").status_code == 404
    assert web(owner).get("/compare/?a=junk").status_code == 400


def test_controls_give_the_spread_of_seeds_and_test_the_real_arm_against_random_rewards(api, web, owner):
    first, *others = launch_with_controls(owner)
    run = first.deliver()
    waiting = context(api(owner), run)["controls"]
    assert (waiting["seeds"]["counted"], waiting["seeds"]["mean"]) == (1, None)
    assert waiting["random_rewards"]["comparison"]["reason"] == "not_finished"
    for job in others:
        job.deliver()
    controls = context(api(owner), run)["controls"]
    assert [(row["arm"], row["seed"]) for row in controls["runs"]] == [
        ("real", 0),
        ("real", 1),
        ("real", 2),
        ("random_rewards", 0),
    ]
    seeds = controls["seeds"]
    assert [seeds[name] for name in ("improved", "lowest", "mean", "highest", "standard_deviation")] == pytest.approx(
        [3, 0.4, 0.6, 0.8, 0.2]
    )
    assert seeds["interval"] == pytest.approx([0.1032, 1.0968], abs=1e-4)
    assert controls["random_rewards"]["comparison"]["verdict"] == "improved"
    assert "did better than coin flips" in web(owner).get(f"/runs/{run.id}/comparison/").text


def test_other_runs_of_the_team_on_the_same_held_out_tasks_are_counted(api, owner, outsider):
    managed_run(owner, tasks=60, mode="evaluate")
    first, elsewhere = managed_run(owner, tasks=10), reported_run(owner, paired(fixed=3))
    managed_run(outsider, tasks=10)
    second = managed_run(owner, tasks=20)
    assert [context(api(owner), run)["other_runs_on_these_tasks"] for run in (first, second, elsewhere)] == [2, 2, 0]
    reported_run(owner, [event for event in paired(fixed=3) if event["phase"] == "evaluation"], status="stopped")
    assert context(api(owner), elsewhere)["other_runs_on_these_tasks"] == 1
