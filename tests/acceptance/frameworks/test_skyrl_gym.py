"""SkyRL's `multiply` example, with the data that its own script makes, and the library's GSM8K environments."""

import json
import shutil
import subprocess
import sys

import pytest

from environments.check.run import check_environment
from environments.episodes import EnvironmentFailure, Reply, Split
from environments.host.client import recite
from environments.splits import split_of
from runs.protocol.vocabulary import Outcome
from tests.acceptance.frameworks import kit

LIBRARY = "skyrl-gym==0.4.0"
MULTIPLY = {
    "entry_point": "env:MultiplyEnv",
    "train_data": "train.parquet",
    "val_data": "validation.parquet",
    "max_turns": 3,
    "pass_at": 1,
    "deterministic": True,
    "reference": "\\boxed{${reward_spec.ground_truth}}",
}
# The calls that SkyRL's generator makes, each in a pool of threads. The generator itself needs Ray and a GPU's engine.
OWN_LOOP = """
import asyncio, concurrent.futures, datasets, json, sys, time, skyrl_gym
skyrl_gym.register(id="multiply", entry_point="env:MultiplyEnv")
given = json.load(sys.stdin)
files = {name: datasets.Dataset.from_parquet("/package/" + name) for name in ("train.parquet", "validation.parquet")}
pool = concurrent.futures.ThreadPoolExecutor(32)

async def episode(place, replies):
    call = lambda *arguments: asyncio.get_running_loop().run_in_executor(pool, *arguments)
    row = files[place["file"]][place["row"]]
    prompt = row.pop("prompt")
    env = skyrl_gym.make(row.pop("env_class"), env_config={}, extras=row | {"max_turns": 3})
    await call(env.init, prompt)
    rewards = [(await call(env.step, reply))["reward"] for reply in replies]
    await call(env.close)
    return sum(rewards)

async def play():
    began = time.perf_counter()
    rewards = await asyncio.gather(*(episode(*each) for each in given))
    return {"rewards": rewards, "seconds": time.perf_counter() - began}

print(json.dumps(asyncio.run(play())))
"""


def gsm8k_rows(numbers):
    question = "A crate holds {} rows of 6 eggs. How many eggs is that?".format
    rows = (
        {"prompt": [{"role": "user", "content": question(each)}], "reward_spec": {"ground_truth": str(6 * each)}}
        | {"reward_model": {"ground_truth": str(6 * each)}}
        for each in numbers
    )
    return "".join(f"{json.dumps(row)}\n" for row in rows)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skyrl") / "multiply"
    shutil.copytree(kit.checkout("skyrl") / "examples/train/multiply", folder)
    seeded = "import random, runpy; random.seed(0); runpy.run_path('multiply_dataset.py', run_name='__main__')"
    sizes = ["--train_size", "2000", "--test_size", "200"]
    subprocess.run([sys.executable, "-c", seeded, "--output_dir", ".", *sizes], cwd=folder, check=True)
    (folder / "eggs.jsonl").write_text(gsm8k_rows(range(1, 201)))
    (folder / "eggs_again.jsonl").write_text(gsm8k_rows(range(200, 0, -1)))
    return kit.install(LIBRARY, folder=folder)


@pytest.fixture(scope="module")
def multiply(package):
    with kit.hosted(package, "skyrl_gym", "multiply", MULTIPLY) as environment:
        yield environment


def test_it_passes_the_environment_check(multiply):
    tasks = kit.first_tasks(multiply, 20)
    kit.assert_scripted_passes(multiply, tasks)
    kit.assert_silent_fails(multiply, tasks)
    assert check_environment(multiply).problem is None


def test_rewards_and_speed_are_skyrls_own(package, multiply):
    tasks = kit.first_tasks(multiply, 240)
    right = [each.replies[0] for each in kit.assert_scripted_passes(multiply, tasks)]
    wrong, none = Reply("\\boxed{1}"), Reply("No idea.")
    scripts = [([reply], [none, wrong, reply], [wrong] * 3, [none] * 3)[place % 4] for place, reply in enumerate(right)]
    given = [(task.data, [each.text for each in replies]) for task, replies in zip(tasks, scripts, strict=True)]
    kit.assert_same_rewards(recite(multiply, tasks, scripts), kit.run_in(package, OWN_LOOP, given)["rewards"])
    kit.assert_overhead(
        "SkyRL-Gym",
        lambda: kit.seconds_of(recite, multiply, tasks, scripts),
        lambda: kit.run_in(package, OWN_LOOP, given)["seconds"],
        sum(map(len, scripts)),
    )


def test_a_task_that_is_in_both_files_has_one_side_for_every_seed(multiply):
    one, other = ({task.id: split_of(task) for task in multiply.tasks(seed)} for seed in (0, 1))
    assert one == other and {Split.HELD_OUT, Split.TRAINING} <= set(one.values())


@pytest.mark.parametrize("name", ["gsm8k", "gsm8k_multi_turn", "aime"])
def test_a_shipped_environment_needs_only_its_data(package, name):
    settings = {"train_data": "eggs.jsonl", "val_data": "eggs_again.jsonl", "max_turns": 2}
    with kit.hosted(package, "skyrl_gym", name, settings) as environment:
        tasks = list(environment.tasks(0))
        # The validation file is the training file again, so neither decides a split.
        assert len(tasks) == 200 and {task.split for task in tasks} == {None}
        kit.assert_scripted_passes(environment, tasks[:5])
        [silent] = kit.assert_silent_fails(environment, tasks[:1])
        [cut] = recite(environment, tasks[:1], [[Reply("Let me think", truncated=True)] * 2])
    assert (cut.ending.outcome, cut.ending.reward) == (Outcome.FAILED, silent.ending.reward)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("gsm8k", "missing.parquet", "The package has no file missing.parquet"),
        ("gsm8k", "train.parquet", "train.parquet, row 1: Its env_class is multiply"),
        ("multiply", "train.parquet", "no environment multiply. Set entry_point"),
    ],
)
def test_a_mistake_is_named(package, name, data, cause):
    with (
        kit.hosted(package, "skyrl_gym", name, {"train_data": data}) as environment,
        pytest.raises(EnvironmentFailure, match=cause),
    ):
        kit.first_tasks(environment, 1)


def test_the_real_model_completes_all_three_phases(package):
    kit.assert_three_phases(package, "skyrl_gym", "multiply", MULTIPLY | {"max_turns": 2})
