"""The transfer matrix."""

import json

import pytest

from runs.evidence.statistics import wilson
from runs.protocol.text import digest_of
from tests.evidence.builders import (
    ScriptedJob,
    comparison,
    exported,
    files_of,
    managed_launch,
    paired,
    reported_run,
    resigned,
)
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


def warm_started_in_harnesses(owner):
    """Of 20 tasks, 2, 14 and 16 pass in pi, and 2, 4 and 4 in codex: at first, after the warm start, and at the end."""
    job = ScriptedJob(managed_launch(owner, tasks=20, steps=1))
    manifest, tasks = job.manifest, job.manifest["held_out"]

    def scored(phase, counts, turns):
        return [
            completion(phase, task, "passed" if index < count else "failed", harness=harness, usage={"turns": turns})
            | {"grading": {"task": task, "expected": ""}}
            for harness, count in zip(("pi", "codex"), counts, strict=True)
            for index, task in enumerate(tasks)
        ]

    job.events = [*scored("baseline", (2, 2), 6), *job.of("training"), *scored("evaluation", (16, 4), 2)]
    plan = {"training": ["pi"], "evaluation": ["pi", "codex"]}
    manifest["recipe"] |= {"harnesses": plan, "grader": {"kind": "environment"}}
    manifest["recipe_digest"] = digest_of(manifest["recipe"])
    for phase in ("baseline", "evaluation"):
        manifest["phases"][phase]["conditions"]["harnesses"] = plan["evaluation"]
    manifest["stages"].insert(0, manifest["stages"][0] | {"kind": "supervised"})
    manifest["warm_start"] = {
        "run_id": str(job.run.id),
        "examples": 1,
        "dataset_sha256": "0" * 64,
        "adapter": manifest["adapter"],
        "conditions": manifest["phases"]["baseline"]["conditions"],
        "results": scored("evaluation", (14, 4), 3),
    }
    job.record_digests()
    return job.deliver()


def test_grpo_gets_no_credit_in_any_harness_for_the_warm_starts_gain(api, web, owner, verify):
    run = warm_started_in_harnesses(owner)
    found = comparison(api(owner), run)
    assert (found["verdict"], found["trust"]) == ("improved", "verified"), found["detail"]
    assert (found["best_constant"], found["warning_codes"]) == (None, [])
    pi, codex = found["transfer"]["harnesses"]
    assert [(pi[name]["score"], pi[name]["turns"]) for name in ("baseline", "warm_start", "evaluation")] == [
        (0.1, 6),
        (0.7, 3),
        (0.8, 2),
    ]
    gains = [row[name] for row in (pi, codex) for name in ("change", "change_from_warm_start")]
    assert [gain["difference"] for gain in gains] == pytest.approx([0.7, 0.1, 0.1, 0])
    assert [gain["verdict"] for gain in gains] == ["improved", *["inconclusive"] * 3]
    for name in ("comparison", "report"):
        text = text_of(web(owner).get(address(name, run)))
        assert "GRPO's part" in text
        assert "20 tasks 70.0% 48.1% to 85.5% 20 tasks 80.0%" in text
    assert verify(exported(api(owner), run)).findings["comparison"]["transfer"] == found["transfer"]


def test_a_released_bundle_whose_expected_answers_are_all_empty_still_verifies(api, member, verify):
    run = reported_run(member, [each | {"grading": {"expected": ""}} for each in paired(fixed=8)])
    files = files_of(exported(api(member), run))
    released = json.loads(files[COMPARISON])
    del released["transfer"], released["warm_start"]
    released |= {"best_constant": {"answer": "", "score": 1.0}, "warning_codes": ["no_better_than_constant"]}
    assert verify(resigned(files | {COMPARISON: json.dumps(released).encode()})).status == 0
