"""Inspect's own examples, from a checkout of github.com/UKGovernmentBEIS/inspect_ai."""

import json

import pytest

from environments.check import check_environment
from environments.episodes import EnvironmentFailure, Reply, Split
from environments.host.client import recite, repeat
from environments.splits import split_of
from runs.protocol.vocabulary import Outcome
from tests.acceptance.frameworks import kit
from tests.acceptance.frameworks.own_runners import INSPECT, copy_from, first_question, scripts_of

EXAMPLES = ("popularity.py", "tool_use.py", "theory_of_mind.py", "prefill.py")
POPULARITY = "popularity.py@popularity"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspect")
    for name in EXAMPLES:
        copy_from(kit.checkout("inspect"), "HEAD", f"examples/{name}", folder)
    return kit.install("inspect-ai==0.3.299", folder=folder)


def own_run(package, name, episodes):
    return kit.run_in(package, INSPECT, {"name": name, "scripts": scripts_of(episodes)})


def test_the_package_lists_its_tasks(package):
    found = json.loads(package.installed.run(["-m", "environments.packages.survey", "inspect"], "It failed"))
    assert {POPULARITY, "tool_use.py@addition_problem"} <= set(found["inspect"]["names"])


def test_questions_are_scored_as_inspect_scores_them_and_split_by_content(package):
    with kit.hosted(package, "inspect", POPULARITY) as hosted:
        tasks = list(hosted.tasks(0))
        assert len(tasks) == 100 and {split_of(task) for task in tasks} >= {Split.HELD_OUT, Split.TRAINING}
        kit.assert_scripted_passes(hosted, tasks[:5])
        kit.assert_silent_fails(hosted, tasks[:5])
        episodes = repeat(hosted, tasks, Reply("I would say yes."), 1)
        theirs = own_run(package, POPULARITY, episodes)
        kit.assert_same_rewards(episodes, [theirs["rewards"][first_question(each)] for each in episodes])

        def ours():
            return kit.seconds_of(repeat, hosted, tasks, Reply("I would say yes."), 1)

        kit.assert_overhead("Inspect", ours, lambda: theirs["seconds"], len(tasks), rounds=1)
        findings = {each.key: each.result for each in check_environment(hosted, sample=10).findings}
        assert (findings["right"], findings["junk"]) == ("passed", "passed") and "failed" not in findings.values()


def test_tools_run_in_inspects_own_loop(package):
    name = "tool_use.py@addition_problem"
    call = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1, "y": 1}'}}
    broken = call | {"function": {"name": "add", "arguments": '{"x": '}}
    with kit.hosted(package, "inspect", name) as hosted:
        [task] = hosted.tasks(0)
        scripts = [[Reply("", tool_calls=[each]), Reply(said)] for each, said in ((call, "2"), (broken, "3"))]
        right, wrong, endless, cut = recite(hosted, [task] * 4, [*scripts, scripts[0][:1], [Reply("2", True)]])
    assert [tool["function"]["name"] for tool in right.tools] == ["add"]
    assert [(each["role"], each["content"]) for each in right.messages[2:]] == [("tool", "2"), ("assistant", "2")]
    assert [each.ending.outcome for each in (right, wrong, endless, cut)] == [Outcome.PASSED, *[Outcome.FAILED] * 3]
    kit.assert_same_rewards([right, wrong], [*own_run(package, name, [right])["rewards"].values(), 0.0])


def test_a_solver_may_start_new_conversations_and_a_scorer_may_not_ask_the_model(package):
    with kit.hosted(package, "inspect", "theory_of_mind.py", {"args": {"critique": True}}) as hosted:
        [episode] = hosted.start(kit.first_tasks(hosted, 1))
        critique, revision, ending = (hosted.step([episode], [Reply("GRADE: C")])[0] for _ in range(3))
    assert critique.fresh and revision.fresh and len(critique.messages) == 1
    assert ending.outcome is Outcome.ERROR and "grade itself" in ending.reason


def test_what_cannot_run_here_says_why(package):
    with kit.hosted(package, "inspect", "prefill.py") as hosted:
        [episode] = hosted.start(kit.first_tasks(hosted, 1))
        assert "start of the model's reply" in episode.ending.reason
    with kit.hosted(package, "inspect", "tool_use.py") as hosted, pytest.raises(EnvironmentFailure, match="not one"):
        next(hosted.tasks(0))


def test_the_real_model_completes_three_phases(package):
    kit.assert_three_phases(package, "inspect", POPULARITY, max_new_tokens=6)
