"""GEM's own environments, as its wheel has them."""

import json
from random import Random

import pytest

from environments.check.run import check_environment
from environments.episodes import EnvironmentFailure, Reply, Split
from environments.host.client import recite
from environments.splits import distinct_tasks
from runs.protocol.vocabulary import Outcome
from tests.acceptance.frameworks import kit

GUESS = "game:GuessTheNumber-v0-hard"
# The loop of GEM's README, one episode after another.
OWN_LOOP = """
import gem, json, sys, time
played = {}
for name, episodes in json.load(sys.stdin).items():
    env, rewards = gem.make(name), []
    began = time.perf_counter()
    for seed, replies in episodes:
        env.reset(seed=seed)
        rewards.append(sum(env.step(reply)[1] for reply in replies))
    played[name] = {"rewards": rewards, "seconds": time.perf_counter() - began}
print(json.dumps(played))
"""
DIRECTIONS = ["up", "down", "left", "right"]
# Every entry of the catalog, and the moves from which a random player draws. Several draw at random during play.
MOVES = {
    GUESS: range(1, 51),
    "game:Mastermind-v0-hard": ["1 2 3 4", "5 6 7 8", "2 4 6 8", "8 1 3 5"],
    "game:Sudoku-v0-easy": [f"{row} {column} {value}" for row in "1234" for column in "1234" for value in "1234"],
    "game:Game2048-v0-easy": DIRECTIONS,
    "game:Minesweeper-v0-easy": [f"reveal {row} {column}" for row in range(5) for column in range(5)],
    "game:Sokoban-v0-easy": DIRECTIONS,
    "rg:leg_counting": range(0, 100, 2),
}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """With a data set in the form of GEM's own for maths, which are on the hub."""
    folder = tmp_path_factory.mktemp("gem")
    rows = ({"problem": f"What is {number} squared?", "answer": str(number**2)} for number in range(40))
    (folder / "squares").mkdir()
    (folder / "squares" / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return kit.install("gem-llm==0.1.0", folder=folder)


def random_play(environment, name, count):
    choose = Random(0).choice
    return kit.played_by(
        environment, kit.first_tasks(environment, count), lambda _: f"\\boxed{{{choose(MOVES[name])}}}"
    )


def as_given(episodes):
    return [(each.task.data["seed"], [reply.text for reply in each.replies]) for each in episodes]


def test_it_passes_the_environment_check_and_is_as_quick_as_gems_own_loop(package):
    with kit.hosted(package, "gem", GUESS) as environment:
        # The random example in the rules makes no new task.
        tasks = list(distinct_tasks(environment.tasks(0)))
        assert len(tasks) == 50
        kit.assert_scripted_passes(environment, tasks)
        kit.assert_silent_fails(environment, tasks)
        assert check_environment(environment).problem is None
        played = random_play(environment, GUESS, 50)
        scripts = [each.replies for each in played]
        kit.assert_overhead(
            "GEM",
            lambda: kit.seconds_of(recite, environment, tasks, scripts),
            lambda: kit.run_in(package, OWN_LOOP, {GUESS: as_given(played)})[GUESS]["seconds"],
            sum(map(len, scripts)),
            rounds=2,
        )


def test_episodes_that_take_turns_earn_what_gem_pays_them_alone(package):
    played = {}
    for name in MOVES:
        with kit.hosted(package, "gem", name.lower().replace(":", "-")) as environment:
            played[name] = random_play(environment, name, 8) + kit.assert_silent_fails(
                environment, tasks := kit.first_tasks(environment, 3)
            )
            if name.startswith(("game:Mastermind", "game:Sudoku", "rg:")):
                played[name] += kit.assert_scripted_passes(environment, tasks)
    theirs = kit.run_in(package, OWN_LOOP, {name: as_given(episodes) for name, episodes in played.items()})
    for name, episodes in played.items():
        kit.assert_same_rewards(episodes, theirs[name]["rewards"])


def test_a_benchmark_is_all_held_out_and_a_tools_rewards_make_no_pass(package):
    arguments = {"dataset_name": "/package/squares", "split": "train"}
    with kit.hosted(package, "gem", "eval:MATH500", {"arguments": arguments, "wrappers": ["python_tool"]}) as maths:
        tasks = list(distinct_tasks(maths.tasks(0)))
        assert len(tasks) == 40 and {task.split for task in tasks} == {Split.HELD_OUT}
        kit.assert_scripted_passes(maths, tasks[:3])
        [idler] = recite(maths, tasks[:1], [[Reply("<python>print(6 * 7)</python>")] * 4 + [Reply("\\boxed{-1}")]])
    assert "42" in idler.messages[2]["content"]
    assert (idler.ending.outcome, idler.ending.reward) == (Outcome.FAILED, pytest.approx(1.2))


def test_an_unknown_name_gets_the_nearest(package):
    with (
        kit.hosted(package, "gem", "game:GuessTheNumber-v0") as environment,
        pytest.raises(EnvironmentFailure, match=f"The nearest: .*{GUESS}"),
    ):
        kit.first_tasks(environment, 1)


def test_the_real_model_completes_all_three_phases(package):
    kit.assert_three_phases(package, "gem", GUESS)
