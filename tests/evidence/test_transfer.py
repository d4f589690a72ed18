"""The transfer matrix."""

import json

import pytest

from runs.evidence.statistics import wilson
from runs.protocol.results import digest_of
from tests.evidence.builders import ScriptedJob, comparison, exported, files_of, managed_launch, reported_run, resigned
from tests.pages.reading import address, text_of
from tests.support.runs import completion

COMPARISON = "data/comparison.json"
# Of 20 tasks, how many pass before and after.
PASSED = {"pi": (4, 16), "codex": (4, 5)}


def events(passed=PASSED, attempts=1):
    found = [completion("training", "train-1", harness="pi", step=1)]
    for harness, counts in passed.items():
        for phase, count, turns in zip(("baseline", "evaluation"), counts, (6, 2), strict=True):
            found += [
                completion(phase, task, "passed" if task < count else "failed", harness=harness, attempt=attempt)
                | {"usage": {"turns": turns, "tool_calls": turns - 1, "completion_tokens": 10 * task}}
                for task in range(20)
                for attempt in range(1, attempts + 1)
            ]
    return found


def test_each_harness_has_scores_intervals_and_usage_and_the_task_is_the_unit(api, web, member):
    run = reported_run(member, events())
    found = comparison(api(member), run)
    assert (found["verdict"], found["pairs"], found["difference"]) == ("improved", 20, pytest.approx(13 / 40))
    pi, codex = found["transfer"]["harnesses"]
    assert [(row["harness"], row["trained_on"], row["change"]["verdict"]) for row in (pi, codex)] == [
        ("pi", True, "improved"),
        ("codex", False, "inconclusive"),
    ]
    usage = {"turns": 2, "tool_calls": 1, "prompt_tokens": None, "completion_tokens": 95}
    assert pi["evaluation"] == {"score": 0.8, "interval": list(wilson(16, 20)), "tasks": 20, "errors": 0} | usage
    assert (found["transfer"]["alpha"], found["transfer"]["not_trained_on"]["difference"]) == (0.025, 0.05)
    page, report = (text_of(web(member).get(address(name, run))) for name in ("comparison", "report"))
    for text in (page, report):
        assert "not trained on, the change from the baseline is +5.0 points" in text
        assert "trained on 20.0% 8.1% to 41.6% 20 tasks 25.0% 11.2% to 46.9% 20 tasks +5.0" in text


def test_more_rollouts_of_the_same_tasks_do_not_narrow_a_scores_interval(api, member):
    once, often = (comparison(api(member), reported_run(member, events(attempts=n))) for n in (1, 4))
    assert once["interval"] == pytest.approx(often["interval"])
    assert [row["baseline"] for row in once["transfer"]["harnesses"]] == [
        row["baseline"] for row in often["transfer"]["harnesses"]
    ]


def test_a_harness_that_only_erred_has_no_score_and_not_a_zero(api, web, member):
    erred = [each | {"outcome": "error"} if each["harness"] == "codex" else each for each in events()]
    run = reported_run(member, erred)
    codex = comparison(api(member), run)["transfer"]["harnesses"][1]
    assert [codex["evaluation"][name] for name in ("score", "interval", "turns", "errors")] == [None, None, None, 20]
    assert "Not trained on unavailable 0 tasks, 20 errors" in text_of(web(member).get(address("comparison", run)))


def test_the_verifier_recomputes_the_matrix_and_takes_a_bundle_from_before_it(api, member, verify):
    files = files_of(exported(api(member), reported_run(member, events())))
    claimed = json.loads(files[COMPARISON])
    assert verify(resigned(files)).status == 0
    claimed["transfer"]["harnesses"][1]["evaluation"]["score"] = 0.9
    assert verify(resigned(files | {COMPARISON: json.dumps(claimed).encode()})).named == {COMPARISON: "figures"}
    del claimed["transfer"]
    assert verify(resigned(files | {COMPARISON: json.dumps(claimed).encode()})).status == 0


def test_managed_runs_whose_sandbox_limits_or_tasks_differ_are_not_compared(api, owner):
    def run(tasks=10, turns=20):
        job = ScriptedJob(managed_launch(owner, tasks=tasks, steps=1))
        job.manifest["recipe"]["harnesses"] = {"training": ["pi"], "sandbox": "bubblewrap", "limits": {"turns": turns}}
        job.manifest["recipe_digest"] = digest_of(job.manifest["recipe"])
        return job.deliver()

    first = run()
    answers = [api(owner).get(f"/api/v1/runs/{first.id}/compare/?with={b.id}") for b in (run(), run(turns=5), run(12))]
    found = [answer.json()["comparison"] for answer in answers]
    assert [each["reason"] for each in found] == [None, "different_settings", "different_tasks"]
    assert "harnesses.limits.turns" in found[1]["detail"]
