import pytest

from recipes.actions.launch import resume
from runs.actions.ingest import ingest
from tests.evidence.builders import comparison, paired, reported_run
from tests.support.runs import completion, external_run, finish, make_worker, queued_run, start

FIGURES = ("pairs", "both_passed", "fixed", "regressed", "both_failed", "missing", "difference", "interval", "p_value")
# The first two intervals are published with the R package contingencytables (Fagerland, Lydersen and Laake).
CASES = [
    ((59, 16, 6, 80, 0), 0.0621, [0.0046, 0.1186], 0.052479, "inconclusive"),
    ((1, 0, 0, 1, 0), 0.0, [-0.5734, 0.5734], 1.0, "inconclusive"),
    ((10, 5, 0, 49, 0), 0.0781, [0.0035, 0.16], 0.0625, "inconclusive"),
    ((10, 6, 0, 48, 0), 0.0938, [0.0148, 0.1796], 0.03125, "improved"),
    ((10, 6, 0, 48, 3), 0.0938, [0.0148, 0.1796], 0.03125, "inconclusive"),
    ((15, 54, 10, 121, 0), 0.22, [0.1461, 0.292], 1.9965e-08, "improved"),
    ((15, 10, 54, 121, 2), -0.22, [-0.292, -0.1461], 1.9965e-08, "regressed"),
    ((0, 0, 0, 40, 0), 0.0, [-0.0876, 0.0876], 1.0, "inconclusive"),
]


@pytest.fixture
def compare(api, owner):
    return lambda events, **body: comparison(api(owner), reported_run(owner, events, **body))


def repeated(phase, task, outcomes, **fields):
    words = {"p": "passed", "f": "failed", "e": "error"}
    return [completion(phase, task, words[each], attempt=number, **fields) for number, each in enumerate(outcomes, 1)]


def at_step(step, events):
    return [event | {"step": step} for event in events if event["phase"] == "evaluation"]


@pytest.mark.parametrize(("cells", "difference", "interval", "p_value", "verdict"), CASES)
def test_reference_values(compare, cells, difference, interval, p_value, verdict):
    found = compare(paired(*cells))
    assert [found[name] for name in FIGURES[:6]] == [sum(cells[:4]), *cells]
    assert [found["difference"], *found["interval"]] == pytest.approx([difference, *interval], abs=6e-5)
    assert found["p_value"] == pytest.approx(p_value, rel=1e-4)
    assert (found["verdict"], found["reason"], found["trust"]) == (verdict, None, "self_reported")
    assert found["warnings"] == []


@pytest.mark.parametrize(
    ("events", "status", "reason"),
    [
        (paired(fixed=20), "failed", "not_finished"),
        (paired(fixed=20), "stopped", "not_finished"),
        ([], "succeeded", "no_baseline"),
        ([completion("evaluation", "a")], "succeeded", "no_baseline"),
        ([completion("baseline", "a"), completion("training", "b")], "succeeded", "no_evaluation"),
        ([completion("baseline", "a"), completion("evaluation", "b")], "succeeded", "different_tasks"),
        ([*paired(fixed=20), completion("training", "test-3")], "succeeded", "held_out_leak"),
        (
            [*paired(fixed=20), {"kind": "task_started", "phase": "training", "task_id": "test-3"}],
            "succeeded",
            "held_out_leak",
        ),
        (repeated("baseline", "a", "f") + repeated("evaluation", "a", "pp"), "succeeded", "different_settings"),
        (
            [completion("baseline", "a", harness="x"), completion("evaluation", "a", harness="y")],
            "succeeded",
            "different_settings",
        ),
    ],
)
def test_unavailable_has_a_reason_and_no_figures(compare, events, status, reason):
    found = compare(events, status=status)
    assert (found["verdict"], found["reason"]) == ("unavailable", reason)
    assert {found[name] for name in FIGURES} == {None}
    assert found["detail"]


def test_a_run_in_progress_has_no_verdict_and_only_its_team_may_ask(api, owner, viewer, outsider):
    run = external_run(owner)
    ingest(run.id, paired(fixed=20))
    assert comparison(api(viewer), run)["reason"] == "not_finished"
    assert api(outsider).get(f"/api/v1/runs/{run.id}/comparison/").status_code == 404


def test_asking_seals_evidence_that_is_due(api, owner):
    run = external_run(owner)
    ingest(run.id, paired(fixed=20))
    type(run).objects.filter(pk=run.pk).update(status="succeeded", ingested_at=run.created_at)
    assert comparison(api(owner), run)["verdict"] == "improved"


def test_errors_unfinished_and_one_sided_attempts_are_missing(compare):
    unfinished = [completion("baseline", "late"), {"kind": "task_started", "phase": "evaluation", "task_id": "late"}]
    found = compare(
        [*paired(5, 30, 0, 5, missing=1), *unfinished, completion("baseline", "x"), completion("evaluation", "y")]
    )
    assert (found["pairs"], found["missing"], found["difference"], found["verdict"]) == (40, 4, 0.75, "improved")


def test_nothing_but_errors_gives_no_zeroes(compare):
    found = compare(paired(missing=5))
    assert (found["verdict"], found["pairs"], found["missing"]) == ("inconclusive", 0, 5)
    assert found["difference"] is found["interval"] is found["p_value"] is None


def test_retrying_failures_gains_nothing(compare):
    retries = [completion("evaluation", f"test-{index}", attempt=2) for index in range(10)]
    found = compare(paired(both_failed=30) + retries)
    assert (found["difference"], found["missing"], found["verdict"]) == (0, 10, "inconclusive")


def test_several_attempts_are_averaged_within_a_task(compare):
    events = [e for task in range(8) for e in repeated("baseline", task, "pfff") + repeated("evaluation", task, "pppf")]
    found = compare(events)
    assert (found["pairs"], found["difference"], found["p_value"], found["verdict"]) == (8, 0.5, 2 / 256, "improved")
    assert [found[name] for name in FIGURES[1:5]] == [None] * 4
    at_k = [(row["k"], row["baseline"], row["evaluation"]) for row in found["pass_at_k"]]
    assert at_k == [(1, 0.25, 0.75), (2, 0.5, 1), (4, 1, 1)]


def test_harnesses_weigh_the_same_whatever_their_errors(compare):
    before = repeated("baseline", "a", "ff", harness="x") + repeated("baseline", "a", "ff", harness="y")
    found = compare(
        before + repeated("evaluation", "a", "pe", harness="x") + repeated("evaluation", "a", "ff", harness="y")
    )
    assert (found["difference"], found["missing"], found["interval"], found["verdict"]) == (
        0.5,
        1,
        None,
        "inconclusive",
    )


def test_scored_attempts_are_compared_by_reward_with_no_threshold(compare):
    def scored(phase, rewards):
        return [completion(phase, task, "scored", reward=reward) for task, reward in enumerate(rewards)]

    before, after = [-5.0 + task for task in range(10)], [-4.5 + task * 1.1 for task in range(10)]
    found = compare(scored("baseline", before) + scored("evaluation", after))
    assert (found["verdict"], found["measure"], found["fixed"]) == ("improved", "reward", None)
    assert found["difference"] == pytest.approx(0.95)
    found = compare(scored("baseline", before) + scored("evaluation", [*after[:-1], "NaN"]))
    assert (found["verdict"], found["missing"]) == ("inconclusive", 1)


def test_a_rounding_error_is_not_a_change(compare):
    events = [
        completion(phase, task, "scored", attempt=number, reward=reward)
        for task in range(10)
        for phase, rewards in (("baseline", (0.3, 0.0)), ("evaluation", (0.1, 0.2)))
        for number, reward in enumerate(rewards, 1)
    ]
    found = compare(events)
    assert (found["verdict"], found["difference"], found["p_value"]) == ("inconclusive", 0, 1)


def test_the_last_look_counts_and_never_the_best(compare):
    baseline = [event for event in paired(both_failed=20) if event["phase"] == "baseline"]
    found = compare(baseline + at_step(20, paired(both_failed=20)) + at_step(10, paired(fixed=20)))
    assert (found["step"], found["looks"], found["fixed"], found["verdict"]) == (20, 2, 0, "inconclusive")


@pytest.mark.parametrize(
    ("final_step", "alpha", "verdict"),
    [(None, 0.05 / 8, "inconclusive"), (20, 0.05, "improved"), (30, 0.05 / 12, "inconclusive")],
)
def test_looks_lower_the_level_unless_the_last_was_declared(compare, final_step, alpha, verdict):
    events = paired(10, 6, 0, 48)
    baseline = [event for event in events if event["phase"] == "baseline"]
    found = compare(baseline + at_step(10, events) + at_step(20, events), final_step=final_step)
    assert (found["alpha"], found["verdict"]) == (alpha, verdict)


def test_a_leak_is_found_in_the_run_that_a_custom_run_resumes(api, owner):
    make_worker()
    first = start(queued_run(owner))
    ingest(first.id, [completion("training", "test-1", step=3)])
    second = start(resume(owner, finish(first, "stopped"), {}))
    ingest(second.id, paired(fixed=20))
    assert comparison(api(owner), finish(second))["reason"] == "held_out_leak"


def test_the_changed_tasks_come_in_pages(api, owner):
    run, client = reported_run(owner, paired(2, 3, 1, 2)), api(owner)
    first = client.get(f"/api/v1/runs/{run.id}/comparison/changes/?limit=2").json()
    last = client.get(first["next"]).json()
    assert [row["task_id"] for row in first["results"] + last["results"]] == ["test-2", "test-3", "test-4"]
    assert last["next"] is None
    (regressed,) = client.get(f"/api/v1/runs/{run.id}/comparison/changes/?kind=regressed").json()["results"]
    assert (regressed["baseline"]["outcome"], regressed["evaluation"]["outcome"]) == ("passed", "failed")
    assert client.get(f"/api/v1/runs/{run.id}/comparison/changes/?kind=best").json()["field"] == "kind"
