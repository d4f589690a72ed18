"""The real library, on a few errands that are made in its format, since its data is a separate download."""

import shutil
from pathlib import Path

import pytest

from environments.check import check_environment
from environments.episodes import Split
from environments.host.client import recite
from environments.splits import split_of
from runs.protocol.text import digest_of
from tests.acceptance.frameworks import kit
from tests.support.waiting import wait_until

LIBRARY, HOUR = "appworld==0.1.3.post1", 3600
DATA = kit.INPUTS / "appworld"
MAKER = Path(__file__).with_name("appworld_data.py")
# What `appworld install` does, on a copy, since the package is read-only.
INSTALLED = """
import importlib.util, json, os, runpy, shutil, sys, time
shutil.copytree(importlib.util.find_spec("appworld").submodule_search_locations[0], "/tmp/own/appworld")
sys.path.insert(0, "/tmp/own")
from appworld.install import install_package
install_package()
given = json.load(sys.stdin)
os.environ["APPWORLD_ROOT"] = "/tmp"
"""
MAKE = f"""{INSTALLED}
import pathlib
runpy.run_path(given)["write"](pathlib.Path("/tmp/data"))
shutil.copytree("/tmp/data", os.environ["XDG_CACHE_HOME"] + "/made", dirs_exist_ok=True)
print("null")
"""
OWN_RUNNER = f"""{INSTALLED}
from appworld import AppWorld
os.symlink(given["data"], "/tmp/data")

def play(task, blocks):
    with AppWorld(task) as world:
        outputs = [(world.execute(block), world.task_completed())[0] for block in blocks]
        return outputs, float(world.evaluate().success)

play(*given["episodes"][0])
began = time.perf_counter()
played = [play(*each) for each in given["episodes"]]
print(json.dumps([played, time.perf_counter() - began]))
"""
LOG_IN = """
password = apis.supervisor.show_account_passwords()[0]["password"]
token = apis.simple_note.login(username=apis.supervisor.show_profile()["email"], password=password)["access_token"]
"""
READ = "note = apis.simple_note.show_note(note_id=1, access_token=token)\nprint(note)"
PIN = "print(apis.simple_note.update_note(note_id=1, pinned=True, access_token=token))"
ADD = "print(apis.simple_note.create_note(title='More', content='', access_token=token))"
ANSWER = "apis.supervisor.complete_task(answer=note['content'].split()[-1])"
DOCS = "print(apis.api_docs.show_api_descriptions(app_name='simple_note'))"
SCRIPTS = [
    [DOCS, LOG_IN, READ, PIN, ANSWER],
    [LOG_IN, READ, ANSWER],
    [LOG_IN, READ, PIN, ADD, ANSWER],
    ["import subprocess", "1 +", "apis.simple_note.show_note(note_id=1)", "print(token)"],
]


@pytest.fixture(scope="module")
def package():
    package = kit.install(LIBRARY)
    if not (made := DATA / digest_of([LIBRARY, MAKER.read_text()])).exists():
        kit.run_in(package, MAKE, str(MAKER), readable=[MAKER])
        shutil.rmtree(DATA, ignore_errors=True)
        shutil.move(package.installed.folder / "cache/made", DATA / "data")
        made.touch()
    return package


@pytest.fixture(scope="module")
def world(package):
    with kit.hosted(package, "appworld", "test_normal", {"worlds": 1}) as hosted:
        yield hosted


def of_split(world, split):
    return [task for task in world.tasks(0) if split_of(task, validating=True) is split]


def scripted(world, tasks, scripts):
    return recite(world, tasks, [[kit.Reply(f"Next:\n```python\n{code}\n```") for code in each] for each in scripts])


def test_its_own_solutions_pass_a_silent_player_fails_and_its_sets_are_kept(world):
    sizes = [len(of_split(world, split)) for split in (Split.TRAINING, Split.VALIDATION, Split.HELD_OUT)]
    assert sizes == [6, 1, 3]
    tasks = of_split(world, Split.TRAINING)[:2]
    kit.assert_scripted_passes(world, tasks)
    [silent] = kit.assert_silent_fails(world, tasks[:1])
    assert "1 of its 3 tests passed" in silent.ending.reason


def in_its_own_runner(package, tasks, scripts):
    """Each episode's outputs and reward, and the seconds of all."""
    episodes = [(task.data["id"], script) for task, script in zip(tasks, scripts, strict=True)]
    return kit.run_in(package, OWN_RUNNER, {"data": str(DATA / "data"), "episodes": episodes}, readable=[DATA])


def test_outputs_and_rewards_are_the_librarys_own(package, world):
    # One task throughout, so that an episode which is judged on an earlier one's databases shows.
    tasks = kit.first_tasks(world, 1) * len(SCRIPTS)
    episodes, (theirs, _) = scripted(world, tasks, SCRIPTS), in_its_own_runner(package, tasks, SCRIPTS)
    kit.assert_same_rewards(episodes, [reward for _, reward in theirs])
    shown = [[message["content"] for message in each.messages[2::2]] for each in episodes]
    assert shown == [outputs for outputs, _ in theirs]


def test_an_episode_of_twenty_turns_takes_little_longer(package, world):
    """The fork and the separate evaluation cost the same for any episode, so a short one is slowed by more."""
    tasks, scripts = kit.first_tasks(world, 4), [[DOCS, LOG_IN, *[READ] * 16, PIN, ANSWER]] * 4
    kit.assert_overhead(
        "AppWorld",
        lambda: kit.seconds_of(scripted, world, tasks, scripts),
        lambda: in_its_own_runner(package, tasks, scripts)[1],
        sum(map(len, scripts)),
        rounds=2,
    )


def test_code_sees_no_answer_and_harms_no_later_episode(world):
    task = of_split(world, Split.HELD_OUT)[0]
    paths = [*(f"/appworld/data/tasks/{task.data['id']}/{each}" for each in ("dbs", "ground_truth")), str(DATA)]
    look = f"import os\nprint(*map(os.path.exists, {paths}))"
    scripts = [[look, "import json\njson.dumps = None"], ["import os\nos.abort()"], SCRIPTS[0]]
    looked, aborted, later = scripted(world, [task] * 3, scripts)
    assert looked.messages[2]["content"].strip() == "True False False"
    assert [str(each.ending.outcome) for each in (looked, aborted, later)] == ["failed", "failed", "passed"]


@pytest.mark.timeout(HOUR)
def test_a_console_installs_it_and_lets_one_try_it(package, new_stack):
    stack = new_stack(env={"HELDOUT_INPUT_FOLDERS": f"appworld={DATA}"}).start()
    api, entry = stack.api, "appworld.test_normal"
    token = {"HELDOUT_URL": stack.url, "HELDOUT_TOKEN": api.headers["Authorization"].split()[1]}
    assert api.read(f"environments/{entry}/")["status"] == "reference"
    done = stack.heldout("environments", "install", LIBRARY, "--spending-limit", "5", env=token, timeout=HOUR)
    assert done.returncode == 0, done.stdout + done.stderr
    assert api.read(f"environments/{entry}/")["status"] == "untried"

    play = f"plays/{api.post('plays/', json={'environment': entry}).json()['id']}/"
    wait_until(lambda: api.read(play)["status"] != "working", HOUR)
    assert api.post(f"{play}moves/", json={"reference": True}).ok, api.read(play)
    wait_until(lambda: api.read(play)["status"] != "working", HOUR)
    assert api.read(play)["judgement"]["outcome"] == "passed"


def test_the_check_finds_it_sound_with_two_worlds_at_once(package):
    with kit.hosted(package, "appworld", "test_normal", {"worlds": 2}) as hosted:
        findings = check_environment(hosted, of_split(hosted, Split.TRAINING)[:2]).findings
    results = {each.key: each.result for each in findings}
    assert [results[key] for key in ("right", "junk", "deterministic")] == ["passed"] * 3, findings


def test_the_real_model_completes_all_three_phases(package):
    kit.assert_three_phases(package, "appworld", "test_normal", {"worlds": 1})
