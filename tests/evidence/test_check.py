"""The evidence check of a managed run, against a job that is wrong in one way at a time."""

import json

import pytest

from environments.episodes import Reply
from recipes.actions.launch import resume
from recipes.regrade import regrader
from runs.evidence.bundle.reader import open_bundle
from runs.evidence.bundle.verify import verify
from runs.models import Evidence
from tests.evidence.builders import (
    ADAPTER,
    ScriptedJob,
    answered,
    comparison,
    exported,
    managed_launch,
    managed_run,
    paired,
    reported_run,
    sum_task,
    untrained,
)


def results(found):
    return {check["name"]: check["result"] for check in found["checks"]}


@pytest.mark.parametrize("traces", [True, False])
def test_a_sound_run_is_verified_and_explains_itself(api, owner, traces):
    found = comparison(api(owner), managed_run(owner, traces=traces))
    assert (found["verdict"], found["trust"], found["fixed"], found["regressed"]) == ("improved", "verified", 28, 4)
    assert list(results(found).values()) == ["passed"] * 8
    shares = [(share["baseline"], share["tasks"], share["difference"]) for share in found["shares"]]
    assert shares == [("unreadable", 8, 0.2), ("wrong", 24, 0.5), ("right", 8, -0.1)]
    assert found["warnings"] == []


def test_a_gain_that_a_constant_answer_would_match_is_flagged(api, owner):
    events = paired(fixed=15, both_failed=5)
    for event in events:
        event["grading"] = {"expected": "yes" if int(event["task_id"].removeprefix("test-")) < 15 else "no"}
    found = comparison(api(owner), reported_run(owner, events))
    assert (found["verdict"], found["best_constant"]) == ("improved", {"answer": "yes", "score": 0.75})
    assert found["warning_codes"] == ["no_better_than_constant"]
    assert found["shares"] is None, "No answer was reported, so none can be called unreadable."


def test_scoring_the_base_model_is_verified_without_a_verdict(api, owner):
    found = comparison(api(owner), managed_run(owner, mode="evaluate"))
    assert (found["verdict"], found["reason"], found["trust"]) == ("unavailable", "no_evaluation", "verified")


def test_a_run_that_did_not_succeed_is_not_verified(api, owner):
    found = comparison(api(owner), ScriptedJob(managed_launch(owner)).deliver("stopped"))
    assert (found["reason"], found["trust"], found["difference"]) == ("not_finished", None, None)


@pytest.mark.parametrize("is_older", [True, False])
def test_an_answer_that_todays_rules_fail_is_named_in_an_older_run_and_voids_a_new_one(api, owner, is_older, tmp_path):
    job = ScriptedJob(managed_launch(owner))
    passed = next(event for event in job.of("evaluation") if event["outcome"] == "passed")
    passed["grading"]["answer"] = f"B{passed['grading']['expected']}"
    job.record_digests()
    if is_older:
        del job.manifest["grading_rules"]
    run = job.deliver()
    if is_older:
        # As an earlier release left it.
        stored = run.evidence.comparison | {"warnings": []}
        del stored["regraded_by"]
        Evidence.objects.filter(run=run).update(comparison=stored)

    found = comparison(api(owner), run)
    (tmp_path / "run.zip").write_bytes(exported(api(owner), run))
    with open_bundle(tmp_path / "run.zip") as bundle:
        findings, _ = verify(bundle, regrader)

    assert findings.sound
    if is_older:
        assert (found["verdict"], found["trust"], found["fixed"]) == ("improved", "verified", 28)
        [warning] = found["warnings"]
        assert "version 1 of the grading rules" in warning
        assert passed["task_id"] in warning
        assert findings.comparison.warnings == [warning]
    else:
        assert found["reason"] == "evidence_mismatch"


def no_manifest(job):
    job.manifest = None


def garbled_manifest(job):
    job.outputs["manifest.json"] = b'{"recipe": '


def an_event_was_lost(job):
    job.events.remove(job.of("training")[0])


def a_reward_was_changed(job):
    job.of("training")[0]["reward"] = 0.5


def another_recipe(job):
    job.manifest["recipe"]["trainer"]["learning_rate"] = 1


def it_claims_to_have_only_scored_the_base_model(job):
    job.manifest["mode"] = "evaluate"


def a_task_was_skipped(job):
    job.events.remove(job.of("evaluation")[9])
    job.record_digests()


def fewer_tasks_were_planned(job):
    job.manifest["held_out"].pop()


def other_tasks_are_declared(job):
    job.manifest["phases"]["evaluation"]["task_ids"].pop()


def a_task_was_made_easier(job):
    job.of("evaluation")[1]["grading"]["task"] += " It is 2."
    job.record_digests()


def other_decoding(job):
    job.manifest["phases"]["evaluation"]["conditions"]["decoding"]["temperature"] = 1


def trained_on_a_held_out_task(job):
    job.events.append(answered("training", sum_task(3), Reply("6"), step=1))
    job.record_digests()


def trained_on_it_under_another_id(job):
    job.events.append(answered("training", sum_task(3), Reply("6"), step=1) | {"task_id": "other"})
    job.record_digests()


def an_earlier_stage_had_it(job):
    job.manifest["stages"].append(job.manifest["stages"][0] | {"kind": "supervised", "task_ids": [sum_task(3).id]})


def a_wrong_answer_passed(job):
    job.of("evaluation")[0]["outcome"] = "passed"
    job.record_digests()


def an_answer_was_not_saved(job):
    del job.of("baseline")[0]["grading"]
    job.record_digests()


def another_adapter_was_saved(job):
    job.outputs[ADAPTER] = b"other weights"


def no_adapter_was_loaded(job):
    job.manifest["phases"]["evaluation"]["adapter_sha256"] = None


def no_adapter_was_saved(job):
    del job.outputs[ADAPTER]


@pytest.mark.parametrize(
    ("fault", "reason", "check"),
    [
        (no_manifest, "missing_evidence", "Hashes"),
        (garbled_manifest, "missing_evidence", "Hashes"),
        (an_event_was_lost, "missing_evidence", "Hashes"),
        (a_reward_was_changed, "evidence_mismatch", "Hashes"),
        (another_recipe, "evidence_mismatch", "Hashes"),
        (it_claims_to_have_only_scored_the_base_model, "evidence_mismatch", "Hashes"),
        (a_task_was_skipped, "missing_evidence", "planned task"),
        (fewer_tasks_were_planned, "missing_evidence", "planned task"),
        (other_tasks_are_declared, "different_tasks", "share their tasks"),
        (a_task_was_made_easier, "different_tasks", "share their tasks"),
        (other_decoding, "different_settings", "share their settings"),
        (trained_on_a_held_out_task, "held_out_leak", "trained on"),
        (trained_on_it_under_another_id, "held_out_leak", "trained on"),
        (an_earlier_stage_had_it, "held_out_leak", "trained on"),
        (a_wrong_answer_passed, "evidence_mismatch", "graded again"),
        (an_answer_was_not_saved, "missing_evidence", "graded again"),
        (another_adapter_was_saved, "evidence_mismatch", "adapter"),
        (no_adapter_was_loaded, "evidence_mismatch", "adapter"),
        (no_adapter_was_saved, "missing_evidence", "adapter"),
    ],
)
def test_a_fault_fails_its_check_in_the_console_and_offline(api, owner, verify, fault, reason, check):
    job = ScriptedJob(managed_launch(owner, tasks=20, steps=2))
    fault(job)
    run = job.deliver()
    found = comparison(api(owner), run)
    assert (found["verdict"], found["reason"], found["trust"], found["pairs"]) == ("unavailable", reason, None, None)
    assert check in next(name for name, result in results(found).items() if result == "failed")
    assert verify(exported(api(owner), run)).findings["comparison"] == found


def test_a_command_cannot_pass_for_a_recipe(api, owner):
    job = ScriptedJob(managed_launch(owner))
    outputs = job.outputs | {"manifest.json": json.dumps(job.manifest).encode()}
    assert comparison(api(owner), reported_run(owner, job.events, outputs=outputs))["trust"] == "self_reported"


@pytest.mark.parametrize(
    ("after", "codes"),
    [
        (untrained, ["outputs_unchanged", "reward_rose_without_gain"]),
        (lambda index, task: Reply("10"), ["no_better_than_constant", "reward_rose_without_gain"]),
    ],
)
def test_warnings(api, owner, after, codes):
    found = comparison(api(owner), managed_run(owner, after))
    assert found["warning_codes"] == codes
    assert len(found["warnings"]) == len(codes)


@pytest.mark.parametrize(("last_output", "codes"), [("reply 4", ["outputs_unchanged"]), ("another", [])])
def test_a_program_that_reports_only_outputs_is_warned_when_none_changed(api, web, owner, last_output, codes):
    events = [event | {"output": f"reply {index // 2}"} for index, event in enumerate(paired(2, both_failed=3))]
    events[-1]["output"] = last_output
    found = comparison(api(owner), run := reported_run(owner, events))
    assert (found["warning_codes"], found["shares"]) == (codes, None)
    assert "Extracted answer" not in web(owner).get(f"/runs/{run.id}/attempts/1/").text


def test_a_flat_reward_is_not_said_to_rise(api, owner):
    job = ScriptedJob(managed_launch(owner), untrained)
    for index, event in enumerate(job.of("training")):
        event["reward"] = float(index % 3 == 0)
    job.record_digests()
    assert comparison(api(owner), job.deliver())["warning_codes"] == ["outputs_unchanged"]


@pytest.mark.parametrize(("after_the_checkpoint", "reason"), [(sum_task(10_005), None), (sum_task(3), "held_out_leak")])
def test_a_resumed_run_answers_for_all_that_its_ancestors_trained_on(api, owner, verify, after_the_checkpoint, reason):
    first = ScriptedJob(managed_launch(owner))
    first.events = [event for event in first.events if event.get("step", 0) <= 4]
    first.events.append(answered("training", after_the_checkpoint, Reply("0"), step=5))
    second = ScriptedJob(resume(owner, first.deliver("stopped"), {}))
    second.events = [event for event in second.events if event["phase"] != "training" or event["step"] > 4]
    second.record_digests()
    found = comparison(api(owner), run := second.deliver())
    assert (found["reason"], found["trust"]) == (reason, None if reason else "verified")
    assert verify(exported(api(owner), run)).findings["comparison"] == found
