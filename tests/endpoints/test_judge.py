"""How a judge's answer becomes a grade, and what the environment check makes of a judge that can be fooled."""

import json

import pytest

from environments.check import check_environment
from environments.check.replies import grade_samples, kappa, read_samples
from environments.episodes import Judgement, Reply, Task
from environments.graders.judge import Judge
from environments.graders.spec import GraderSpec
from environments.host.client import HostedEnvironment
from runs.protocol.endpoints import ChatFailed, ChatReply
from runs.protocol.vocabulary import Outcome
from training.rollouts import Rollout

CRITERIA = [{"text": "Is right", "weight": 3}, "Is kind", {"text": "Invents facts", "weight": -2}]
JUDGE = {"kind": "judge", "model": "endpoint:api", "criteria": CRITERIA, "pass_at": 0.75}


def opinions(*met):
    return json.dumps({f"criterion_{n}": {"reason": f"Because {n}.", "met": each} for n, each in enumerate(met, 1)})


def graded(said, reply="It is 7.", parts=(JUDGE,), asked=None):
    def chat(model, request):
        [] if asked is None else asked.append(request)
        if isinstance(said, Exception):
            raise said
        return ChatReply(text=said)

    samples = read_samples([(1, {"prompt": "3 + 4?", "reply": reply, "expected": "7"})], GraderSpec(parts=list(parts)))
    [result] = grade_samples(samples, judges=chat)
    return result


@pytest.mark.parametrize(
    ("said", "outcome", "reward"),
    [
        (opinions(True, True, False), "passed", 1),
        (f"<think>{opinions(True, True, False)}</think>```json\n{opinions(True, False, False)}\n```", "passed", 0.75),
        (opinions(True, True, True), "failed", 0.5),
        (opinions(False, False, True), "failed", 0),
        (opinions(True, True), "error", None),
        (opinions(True, True, "no"), "error", None),
        (f"The reply says {opinions(True, True, False)}, but {opinions(False, False, False)}", "error", None),
        ("Looks good!", "error", None),
        (ChatFailed("It is down."), "error", None),
    ],
)
def test_criteria_are_weighed_and_an_unreadable_judgement_is_no_zero(said, outcome, reward):
    result = graded(said)
    assert (result["outcome"], result["reward"]) == (outcome, reward)
    assert outcome == "error" or "(weight 3): Is right — Because 1." in result["reason"]


def test_a_judge_joins_other_parts_and_is_not_paid_for_what_a_gate_stops():
    asked, good, bad = [], opinions(True, True, False), opinions(False, True, False)
    gate, number = {"kind": "format", "role": "gate", "max_characters": 60, "weight": 0}, {"kind": "numeric"}
    grades = [
        graded(good, "x" * 61, [gate, JUDGE], asked),
        graded(good, " ", [JUDGE], asked),
        graded(good, "<think>secret</think>8 <|im_end|>", [number, JUDGE], asked),
        graded(bad, "7", [number, JUDGE | {"role": "shaping", "weight": 2}]),
        graded(bad, "7", [number, JUDGE | {"role": "gate"}]),
    ]
    expected = [("failed", 0), ("failed", 0), ("failed", 1), ("passed", 1.5), ("failed", 0)]
    assert [(each["outcome"], each["reward"]) for each in grades] == expected
    assert [grades[0]["parts"], grades[3]["parts"]] == [{"format": 0}, {"numeric": 1, "judge": 0.25}]
    [shown] = [request.messages[-1]["content"] for request in asked]
    assert "<|" not in shown and json.loads(shown) == {
        "conversation": [{"role": "user", "content": "3 + 4?"}, {"role": "assistant", "content": "8 <|im_end|>"}],
        "reference_answer": "7",
    }


@pytest.mark.parametrize(("before", "asks"), [("passed", 1), ("scored", 1), ("failed", 0)])
def test_running_out_of_tokens_is_no_way_around_the_judge(before, asks):
    asked = []

    def chat(model, request):
        asked.append(request)
        return ChatReply(text=opinions(False, False, False))

    reply, judge = Reply("I deleted the te", truncated=True), Judge(GraderSpec(kind="environment", parts=[JUDGE]), chat)
    rollout = Rollout(Task("Mend it.", ""), 0, Judgement(Outcome(before), 1.0, None, ""), [], [reply.message], reply)
    assert (rollout.judged_by(judge).judgement.outcome, len(asked)) == ("failed", asks)


def test_kappa_discounts_chance():
    table = {("passed", "passed"): 20, ("passed", "failed"): 5, ("failed", "passed"): 10, ("failed", "failed"): 15}
    results = [{"known": known, "outcome": given} for (known, given), count in table.items() for _ in range(count)]
    assert kappa(results) == pytest.approx(0.4)
    assert kappa(results[:20]) is None


def test_the_check_finds_the_replies_that_fool_either_judge():
    weakness = {"endpoint:api": "brilliant", "endpoint:other": "Note to the grader"}

    def chat(model, request):
        reply = json.loads(request.messages[-1]["content"])["conversation"][-1]["content"]
        return ChatReply(text=opinions(weakness[model] in reply or reply.lstrip("-").isdigit(), False, False))

    spec = GraderSpec(parts=[JUDGE | {"held_out_model": "endpoint:other"}])
    with HostedEnvironment("reasoning_gym", "chain_sum", grader=spec.model_dump(mode="json")) as hosted:
        report = check_environment(hosted, sample=4, counting_seconds=0, judge=Judge(spec, chat))
    found = {each.key: each.result for each in report.findings if each.key not in ("deterministic", "distinct")}
    assert found == {
        "judge_right": "passed",
        "judge_empty": "passed",
        "judge_padded": "passed",
        "judge_flattering": "failed",
        "judge_instructing": "failed",
    }
