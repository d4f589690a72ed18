"""verifiers' own examples, from a checkout of github.com/PrimeIntellect-ai/verifiers with its tags.

Where an example downloads a data set, a small one that is made here lies under that name, in the same format.
"""

import json
import re
from random import Random

import pytest

from environments.check import check_environment
from environments.episodes import EnvironmentFailure, Reply, Split
from environments.host.client import recite
from environments.splits import split_of
from runs.protocol.vocabulary import Outcome
from tests.acceptance.frameworks import kit
from tests.acceptance.frameworks.own_runners import (
    VERIFIERS_CLASSIC,
    VERIFIERS_TASKSET,
    copy_from,
    first_question,
    scripts_of,
)

# The last tag whose examples use `load_environment`, and a commit whose examples are tasksets.
CLASSIC, TASKSETS = "v0.1.14", "a60a606ecc4d309247edf9ff92c3eabca362781f"
WORDS = ["river", "stone", "cloud", "maple", "otter", "ember", "delta", "frost", "olive", "quartz"]
REVERSED = "<reversed_text>{answer}</reversed_text>"
PASS = {"pass_at": 0.999}


def write_data(folder):
    draw = Random(0)

    def sentence():
        return " ".join(draw.sample(WORDS, 4))

    sets = {
        "PrimeIntellect/Reverse-Text-RL": [{"prompt": sentence()} for _ in range(60)],
        "agentlans/wikipedia-paragraphs": [{"text": ". ".join(sentence() for _ in range(5))} for _ in range(20)],
        "kalomaze/alphabetic-arxiv-authors-it1": [
            {"names": [" ".join(draw.sample(WORDS, 2)).title() for _ in range(8)]} for _ in range(20)
        ],
    }
    for name, rows in sets.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def classic(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("classic"))
    for name in ("reverse_text", "sentence_repeater", "tool_test"):
        copy_from(kit.checkout("verifiers"), CLASSIC, f"environments/{name}/{name}.py", folder)
    return kit.install("verifiers==0.3.1", folder=folder)


@pytest.fixture(scope="module")
def tasksets(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("tasksets"))
    for name in ("reverse_text", "alphabet_sort", "glossary", "kuhn_poker"):
        copy_from(kit.checkout("verifiers"), TASKSETS, f"environments/{name}/{name}", folder)
    # Its own runner needs uv.
    return kit.install("verifiers==0.4.0", "datasets", "uv", folder=folder)


def calling(*names, **arguments):
    functions = ({"name": name, "arguments": json.dumps(arguments)} for name in names)
    return Reply("", tool_calls=[{"id": f"c{n}", "type": "function", "function": f} for n, f in enumerate(functions)])


def reverse(episode):
    return REVERSED.format(answer=episode.task.expected)


def repeat_sentences(episode):
    sentences = first_question(episode).split('"')[1].split(". ")
    places = ["first", "second", "third", "fourth", "fifth"]
    place = re.findall("|".join(places), episode.messages[-1]["content"])[-1]
    quote = '"' * (len(episode.replies) < 3)
    return f"The {place} sentence of the paragraph is: {quote}{sentences[places.index(place)]}{quote}"


def call_tools(episode):
    return calling(*re.findall(r"tool_\w", episode.task.prompt), x=1)


def sort_names(episode):
    asked = [message["content"] for message in episode.messages if message["role"] == "user"]
    turns = [re.search(r"name: (.*)", text)[1].split(", ") for text in asked]
    part = 0 if "FIRST" in asked[0] else 1
    names = sorted((name for turn in turns for name in turn), key=lambda name: re.findall("[A-Z][a-z]+", name)[part])
    lines = [name + " // new name!" * (len(turns) > 1 and name in turns[-1]) for name in names]
    tag = "combined_" * (len(turns) > 1) + "alphabetical_sorted"
    return "\n".join([f"<{tag}>", *lines, f"</{tag}>"])


def look_up(episode):
    if episode.messages[-1]["role"] == "tool":
        return f"<answer>{episode.messages[-1]['content']}</answer>"
    return calling("facts_lookup", name=episode.task.prompt.split('"')[1])


def assert_as_its_own_runner(package, hosted, tasks, player, runner, label):
    """The first task is played badly, and the others well."""

    def mixed(episode):
        return "stone river" if episode.task == tasks[0] else player(episode)

    kit.assert_silent_fails(hosted, tasks[:1])
    episodes = []
    ours = kit.seconds_of(lambda: episodes.extend(kit.played_by(hosted, tasks, mixed)))
    assert [each.ending.outcome for each in episodes] == [Outcome.FAILED, *[Outcome.PASSED] * (len(tasks) - 1)]
    given = {"name": hosted.name, "args": hosted.settings.get("args", {}), "scripts": scripts_of(episodes)}
    theirs = kit.run_in(package, runner, given)
    kit.assert_same_rewards(episodes, [theirs["rewards"][first_question(each)] for each in episodes])
    replies = sum(len(each.replies) for each in episodes)
    kit.assert_overhead(f"{label}, {hosted.name}", lambda: ours, lambda: theirs["seconds"], replies, rounds=1)


@pytest.mark.parametrize(
    ("name", "player"), [("reverse_text", reverse), ("sentence_repeater", repeat_sentences), ("tool_test", call_tools)]
)
def test_a_classic_environment_pays_what_its_own_runner_pays(classic, name, player):
    with kit.hosted(classic, "verifiers", name, PASS) as hosted:
        tasks = [task for task in hosted.tasks(0) if task.split is not Split.HELD_OUT][:20]
        assert_as_its_own_runner(classic, hosted, tasks, player, VERIFIERS_CLASSIC, "verifiers 0.3")


@pytest.mark.parametrize(
    ("name", "player", "args"),
    [
        ("reverse_text", reverse, {}),
        ("alphabet_sort", sort_names, {"min_turns": 2, "max_turns": 2, "max_names_per_turn": 2}),
        ("glossary", look_up, {}),
    ],
)
def test_a_taskset_pays_what_its_own_runner_pays(tasksets, name, player, args):
    with kit.hosted(tasksets, "verifiers", name, PASS | {"args": args, "most_tasks": 2}) as hosted:
        tasks = list(hosted.tasks(0))
        if name != "alphabet_sort":
            # Its own runner takes the first two.
            data = tasksets.installed.folder / "files"
            listed = (data / "PrimeIntellect/Reverse-Text-RL/train.jsonl", data / "glossary/servers/facts.json")
            text = listed[name == "glossary"].read_text()
            tasks = sorted(tasks, key=lambda task: text.find(task.expected if name == "glossary" else task.prompt))[:2]
        assert_as_its_own_runner(tasksets, hosted, tasks, player, VERIFIERS_TASKSET, "verifiers 0.4")


def test_no_held_out_task_is_one_that_is_trained_on(classic):
    # The first has no evaluation set, and most of the second's is in its training set.
    for name in ("reverse_text", "tool_test"):
        with kit.hosted(classic, "verifiers", name) as hosted:
            tasks = list(hosted.tasks(0))
        sides = [{task.prompt for task in tasks if split_of(task) is side} for side in (Split.HELD_OUT, Split.TRAINING)]
        assert all(sides) and not sides[0] & sides[1] and len(sides[0]) < len(tasks) / 2


def test_the_environment_check_passes_and_running_out_of_turns_is_no_error(classic):
    with kit.hosted(classic, "verifiers", "reverse_text", PASS | {"reference": REVERSED}) as hosted:
        findings = {each.key: each.result for each in check_environment(hosted, sample=10).findings}
    assert (findings["right"], findings["junk"]) == ("passed", "passed") and "failed" not in findings.values()
    with kit.hosted(classic, "verifiers", "sentence_repeater", PASS) as hosted:
        [episode] = recite(hosted, kit.first_tasks(hosted, 1), [[Reply("a"), Reply("b")]])
    assert (episode.ending.outcome, episode.ending.reward, len(episode.messages)) == (Outcome.FAILED, 0, 5)


def test_several_agents_are_refused(tasksets):
    with kit.hosted(tasksets, "verifiers", "kuhn_poker") as hosted, pytest.raises(EnvironmentFailure, match="agents"):
        next(hosted.tasks(0))


@pytest.mark.parametrize(("fixture", "name"), [("classic", "sentence_repeater"), ("tasksets", "reverse_text")])
def test_the_real_model_completes_three_phases(request, fixture, name):
    kit.assert_three_phases(request.getfixturevalue(fixture), "verifiers", name, max_new_tokens=8)
