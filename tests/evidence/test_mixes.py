"""Runs with several environments: a verdict for each, and one overall."""

import pytest

from runs.actions.webhooks.messages import ending_of
from tests.evidence.builders import comparison, exported, files_of, imported, paired, reported_run
from tests.support.runs import completion

UP, DOWN = {"both_passed": 20, "fixed": 40, "both_failed": 40}, {"both_passed": 20, "regressed": 60, "both_failed": 20}
FLAT = {"both_passed": 45, "fixed": 5, "regressed": 5, "both_failed": 45}


def mixed(**environments):
    """Every environment has the same task ids."""
    return [event | {"environment": name} for name, cells in environments.items() for event in paired(**cells)]


def verdicts(found):
    return {row["name"]: row["verdict"] for row in found["environments"]}


def test_a_regression_cannot_hide_behind_a_larger_gain(api, owner, outsider, verify):
    maths = {cell: 5 * count for cell, count in UP.items()}
    run, client = reported_run(owner, mixed(maths=maths, instructions=DOWN)), api(owner)

    found = comparison(client, run)
    assert (found["verdict"], found["overall"], found["pairs"], found["tests"]) == ("regressed", "improved", 600, 3)
    assert verdicts(found) == {"instructions": "regressed", "maths": "improved"}
    assert found["summary"].startswith("The environment instructions regressed: its pass rate went from 80.0% to 20.0%")
    assert "Regressed: instructions." in ending_of(run)
    lost = client.get(f"/api/v1/runs/{run.id}/comparison/changes/?kind=regressed&limit=100").json()["results"]
    assert len(lost) == 60 and {row["evaluation"]["environment"] for row in lost} == {"instructions"}
    assert lost[0]["task_id"] == "test-20"

    bundle = exported(client, run)
    assert b"instructions regressed" in files_of(bundle)["data/report.html"]
    checked = verify(bundle, as_json=False)
    assert checked.status == 0 and "instructions: regressed, 80.0% to 20.0%" in checked.text
    assert imported(api(outsider), bundle).json()["verdict"] == "regressed"


@pytest.mark.parametrize(
    ("other", "verdict", "own"),
    [
        (FLAT, "improved", "inconclusive"),
        (UP, "improved", "improved"),
        # p = 0.03 would be a verdict by itself, and is none among three tests.
        ({"regressed": 6, "both_passed": 94}, "improved", "inconclusive"),
        ({"both_passed": 90, "missing": 10}, "inconclusive", "inconclusive"),
    ],
)
def test_a_gain_stands_unless_another_environment_did_or_could_regress(api, owner, other, verdict, own):
    found = comparison(api(owner), reported_run(owner, mixed(maths=UP, other=other)))
    assert (found["verdict"], verdicts(found)) == (verdict, {"maths": "improved", "other": own})
    assert found["alpha"] == pytest.approx(0.05 / 3)
    assert ("may have regressed" in found["detail"]) == ("missing" in other)


def test_a_later_looks_stricter_level_does_not_let_harm_through(api, owner):
    events = mixed(maths=UP, other={"regressed": 8, "both_passed": 92})
    first, second = (comparison(api(owner), reported_run(owner, events)) for _ in range(2))
    assert (first["verdict"], second["verdict"], second["overall"]) == ("regressed", "inconclusive", "improved")


def test_an_environment_that_was_not_evaluated_again_bars_a_gain(api, owner):
    events = mixed(maths={"fixed": 200}, other={"both_passed": 6})
    kept = [event for event in events if (event["environment"], event["phase"]) != ("other", "evaluation")]
    found = comparison(api(owner), reported_run(owner, kept))
    assert (found["verdict"], found["overall"], found["environments"][0]["pairs"]) == ("inconclusive", "improved", 0)


def test_one_environment_or_one_for_each_task_leaves_the_level_as_it_was(api, owner, outsider):
    one = comparison(api(owner), reported_run(owner, mixed(maths=UP)))
    assert (one["verdict"], one["alpha"], one["environments"]) == ("improved", 0.05, None)

    images = [event | {"environment": f"image-{event['task_id']}"} for event in paired(fixed=20, both_failed=280)]
    many = comparison(api(outsider), reported_run(outsider, images))
    assert (many["verdict"], many["alpha"], len(many["environments"])) == ("improved", 0.05, 256)


def test_a_held_out_id_is_a_leak_in_whatever_environment_it_was_trained(api, owner):
    run = reported_run(owner, [*mixed(maths=UP, other=FLAT), completion("training", "test-3")])
    assert comparison(api(owner), run)["reason"] == "held_out_leak"


def test_two_runs_are_compared_by_environment_and_with_a_run_that_names_none(api, owner):
    def between(a, b):
        return api(owner).get(f"/api/v1/runs/{a.id}/compare/?with={b.id}").json()["comparison"]

    first, second = (reported_run(owner, mixed(maths=UP, other=cells)) for cells in (FLAT, {"both_failed": 100}))
    assert verdicts(between(first, second)) == {"other": "regressed", "maths": "inconclusive"}
    plain = between(reported_run(owner, paired(both_failed=100)), reported_run(owner, mixed(maths=UP)))
    assert (plain["verdict"], plain["fixed"]) == ("improved", 60)


def test_the_validation_curve_counts_tasks_and_leaves_errors_out(api, owner):
    outcomes = {10: ["passed", "failed", "failed", "failed"], 20: ["passed", "passed", "passed", "error"]}
    events = [
        completion("validation", task, outcome, step=step, attempt=attempt)
        for step, listed in outcomes.items()
        for task, outcome in enumerate(listed)
        for attempt in (1, 2)
    ]
    curve = api(owner).get(f"/api/v1/runs/{reported_run(owner, events).id}/validation/").json()

    assert [(p["step"], p["score"], p["tasks"], p["errors"]) for p in curve["points"]] == [
        (10, 0.25, 4, 0),
        (20, 1, 3, 2),
    ]
    # Wilson's interval for 1 of 4, and not for 2 of 8.
    assert curve["points"][0]["interval"] == pytest.approx([0.0456, 0.6994], abs=1e-4)
