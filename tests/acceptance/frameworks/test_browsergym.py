"""BrowserGym's MiniWoB++ tasks, as its wheels have them, in real Chromium."""

import pytest

from environments import media
from environments.adapters.miniwob.browser import chromium_files, find_chromium
from environments.check.run import check_environment
from environments.episodes import EnvironmentFailure, Reply
from environments.host.client import recite
from tests.acceptance.frameworks import kit

CLICK = "miniwob.click-button"
# The loop of BrowserGym's README. Only the browser's path is ours, since Playwright's own build may be absent.
OWN_LOOP = """
import browsergym.core, browsergym.miniwob, functools, gymnasium, importlib.metadata, json, os, sys, time
given = json.load(sys.stdin)
chromium = browsergym.core._get_global_playwright().chromium
chromium.launch = functools.partial(chromium.launch, executable_path=given["chromium"])
pages = importlib.metadata.distribution("miniwob").locate_file("miniwob/html/miniwob")
os.environ["MINIWOB_URL"] = f"file://{pages}/"
env, rewards, goals = gymnasium.make("browsergym/" + given["name"]), [], []
began = time.perf_counter()
for seed, replies in given["episodes"]:
    goals.append(env.reset(seed=seed)[0]["goal"])
    rewards.append(sum(env.step(reply)[1] for reply in replies))
env.close()
print(json.dumps({"rewards": rewards, "goals": goals, "seconds": time.perf_counter() - began}))
"""


@pytest.fixture(scope="module")
def package():
    return kit.install("browsergym-miniwob==0.14.3")


def test_rewards_and_speed_are_browsergyms_own(package):
    with kit.hosted(package, "browsergym", CLICK) as environment:
        tasks = kit.first_tasks(environment, 2)
        played = kit.assert_scripted_passes(environment, tasks) + kit.assert_silent_fails(environment, tasks[:1])
        played += recite(environment, tasks[1:], [[Reply("click('999')"), *played[1].replies]])
        assert "# Error" in played[-1].messages[2]["content"]
        episodes = [(each.task.data["seed"], [reply.text for reply in each.replies]) for each in played]
        program = find_chromium()
        given = {"chromium": program, "name": CLICK, "episodes": episodes}
        theirs = kit.run_in(package, OWN_LOOP, given, readable=[program, *chromium_files(program)])
        kit.assert_same_rewards(played, theirs["rewards"])
        assert [each.task.prompt.partition("\n")[0] for each in played] == theirs["goals"]
        scripts = [each.replies for each in played]
        kit.assert_overhead(
            "BrowserGym",
            lambda: kit.seconds_of(recite, environment, [each.task for each in played], scripts),
            lambda: theirs["seconds"],
            sum(map(len, scripts)),
            rounds=1,
        )


def test_several_tasks_together_pass_the_environment_check(package):
    with kit.hosted(package, "browsergym", "miniwob.enter-text, *.login-use?", {"deterministic": True}) as environment:
        tasks = {task.data["id"]: task for task in kit.first_tasks(environment, 8)}
        assert tasks.keys() == {"miniwob.enter-text", "miniwob.login-user"}
        [episode] = kit.assert_scripted_passes(environment, [tasks["miniwob.enter-text"]])
        assert "url='file:///tmp/pages/miniwob/enter-text.html'" in episode.messages[0]["content"]
        assert "InlineTextBox" not in episode.messages[0]["content"]
        report = check_environment(environment, list(tasks.values()), counting_seconds=0)
    results = {each.key: each.result for each in report.findings}
    assert [results[key] for key in ("right", "junk", "deterministic")] == ["passed"] * 3, report


def test_a_screenshot_comes_beside_the_tree(package):
    with kit.hosted(package, "browsergym", CLICK, {"screenshot": True}) as environment:
        [episode] = kit.assert_scripted_passes(environment, kit.first_tasks(environment, 1))
    picture, text = episode.messages[0]["content"]
    assert media.open_image(picture).size == (498, 321) and "button" in text["text"]


def test_an_unknown_name_says_what_to_install(package):
    with (
        kit.hosted(package, "browsergym", "webarena.1") as environment,
        pytest.raises(EnvironmentFailure, match="Install its benchmark"),
    ):
        kit.first_tasks(environment, 1)


def test_the_real_model_completes_all_three_phases(package):
    kit.assert_three_phases(package, "browsergym", CLICK, max_turns=1)
