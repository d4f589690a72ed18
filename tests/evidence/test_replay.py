"""Replay, from the job's side to the evidence check, on an environment that is really hosted."""

from itertools import islice

import pytest

from environments.episodes import Reply
from environments.host.client import recite
from runs.protocol.manifest import ResultRow
from runs.protocol.text import digest_of
from tests.evidence.builders import ScriptedJob, comparison, exported, managed_launch
from tests.support.runs import completion
from training.reporter import replay_for

GRADES = "Saved answers, graded again, agree"


def hosted_job(member, hosted, change=lambda events: None):
    """Its tasks all share a prompt. `change` alters a phase's events before they are replayed."""
    job = ScriptedJob(managed_launch(member, tasks=10, steps=1))
    tasks = list(islice(hosted.tasks(0), 12))
    job.events, manifest = [], job.manifest
    manifest["recipe"]["grader"] = {"kind": "environment"}
    manifest |= {"recipe_digest": digest_of(manifest["recipe"]), "held_out": [task.id for task in tasks[:10]]}
    for phase, own in (("baseline", tasks[:10]), ("training", tasks[10:]), ("evaluation", tasks[:10])):
        scripts = [[Reply("0"), Reply("1" if phase == "baseline" else task.expected)] for task in own]
        episodes, replay = recite(hosted, own, scripts), replay_for({None: hosted}, lambda: None)
        events = [event_of(phase, episode) for episode in episodes]
        change(events)
        for event, episode in zip(events, episodes, strict=True):
            replay.add(ResultRow.model_validate(event), episode)
        job.events += events
        manifest["phases"][phase] |= {"task_ids": [task.id for task in own], "replay": replay.record().model_dump()}
    job.record_digests()
    return job


def event_of(phase, episode):
    task, judgement = episode.task, episode.judgement
    grading = {"task": task.text, "expected": task.expected, "answer": judgement.answer}
    return completion(phase, task.id, judgement.outcome, reward=judgement.reward, grading=grading)


def grades_check(found):
    return next((check["result"], check["detail"]) for check in found["checks"] if check["name"] == GRADES)


def test_replayed_episodes_that_share_a_prompt_are_verified_offline_too(api, owner, toy, verify):
    run = hosted_job(owner, toy()).deliver()
    found = comparison(api(owner), run)
    assert (found["verdict"], found["trust"]) == ("improved", "verified")
    sentence = "22 episodes were replayed on the worker, in a new process, and got the same outcome and reward."
    assert grades_check(found) == ("passed", sentence)
    assert verify(exported(api(owner), run)).status == 0


def test_where_replay_is_impossible_the_evidence_says_so(api, owner, toy, verify):
    run = hosted_job(owner, toy(traits={"deterministic": False})).deliver()
    found = comparison(api(owner), run)
    result, detail = grades_check(found)
    assert (found["verdict"], result) == ("improved", "skipped")
    assert detail.startswith("No episode was graded again. The environment is not deterministic")
    assert f"{GRADES}: {detail}" in verify(exported(api(owner), run)).findings["not_checked"]


def test_a_replay_that_breaks_is_neither_agreement_nor_disagreement(api, owner, toy):
    # The training episodes are played in the process that replayed the baseline, and replayed in a new one.
    hosted = toy(passes="text == secret and (secret != '111' or '1' in HEARD or 1 / 0)")
    result, detail = grades_check(comparison(api(owner), hosted_job(owner, hosted).deliver()))
    assert result == "skipped"
    assert "Only 21 of 22 episodes were replayed" in detail
    assert "ZeroDivisionError" in detail


@pytest.mark.parametrize("fault", ["a reward that varies", "a misreported outcome", "a row changed after replay"])
def test_results_that_replay_does_not_give_get_no_verdict(api, owner, toy, fault):
    def flatter(events):
        events[0] |= {"outcome": "passed"}

    hosted = toy(reward="random.random()") if fault == "a reward that varies" else toy()
    job = hosted_job(owner, hosted, flatter) if fault == "a misreported outcome" else hosted_job(owner, hosted)
    if fault == "a row changed after replay":
        flatter(job.events)
        job.record_digests()
    found = comparison(api(owner), job.deliver())
    assert (found["verdict"], found["reason"], found["trust"]) == ("unavailable", "evidence_mismatch", None)
    assert "Replay gave other" in grades_check(found)[1]
