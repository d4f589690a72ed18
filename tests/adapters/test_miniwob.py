"""The library's pages in real Chromium, inside the host's sandbox."""

import re
import time

import pytest

from environments import media
from environments.adapters.miniwob.adapter import SOLVERS
from environments.adapters.registry import open_environment
from environments.episodes import EnvironmentFailure, Reply
from environments.host.client import HostedEnvironment, solve
from environments.splits import split_of
from tests.adapters.playing import assert_script_passes_and_silence_fails, first, played, results

# The page gives up after 10 seconds.
PAST_THE_PAGES_LIMIT = 11


@pytest.fixture(scope="module")
def buttons():
    with HostedEnvironment("miniwob", "click-button") as hosted:
        yield hosted


@pytest.fixture(scope="module")
def task(buttons):
    """One with a wrong button too."""
    return next(task for task in buttons.tasks(0) if len(set(re.findall(r'\] button (".*")', task.prompt))) > 1)


def test_a_scripted_player_passes_click_button_and_a_silent_one_fails(buttons):
    assert_script_passes_and_silence_fails(buttons, first(buttons, 3))


def test_a_slow_player_is_paid_as_much_as_a_quick_one(buttons, task):
    episodes = buttons.start([task])
    time.sleep(PAST_THE_PAGES_LIMIT)
    buttons.step(episodes, buttons.advise(episodes))
    assert results(episodes) == [("passed", 1.0)]


def test_the_page_tells_apart_tasks_with_one_instruction(buttons):
    tasks = first(buttons, 30)
    assert len({task.prompt.partition("\n")[0] for task in tasks}) < 20 < len({task.id for task in tasks})


def test_episodes_that_are_open_together_have_a_page_each_and_a_wrong_click_is_paid_nothing(buttons, task):
    episodes = buttons.start([task, task])
    right = buttons.advise(episodes[:1])[0]
    wanted = task.prompt.split('"')[1]
    wrong = next(ref for ref, text in re.findall(r'\[(\d+)\] button "(.*)"', task.prompt) if text != wanted)
    buttons.step(episodes, [right, Reply(wrong)])
    assert results(episodes) == [("passed", 1.0), ("failed", 0.0)]
    assert [episode.messages[0] for episode in episodes] == task.opening * 2


@pytest.mark.parametrize(
    ("reply", "answer"),
    [("click 999", "no element 999"), ("click 4); core.endEpisode(1", None), ("press F13", "not an action")],
)
def test_a_reply_is_an_action_and_never_code(buttons, reply, answer):
    task = next(task for task in buttons.tasks(0) if "[4] div" in task.prompt)
    episode = played(buttons, task, reply)
    assert results([episode]) == [("failed", 0.0)]
    assert (answer or "[4] div") in episode.messages[-1]["content"]


def test_each_scripted_player_passes_on_a_page_that_repeats(monkeypatch):
    """In this process, to share one browser. A page is played twice, and must open the same after the first time."""
    environment = open_environment("miniwob", "click-button", {}, None)
    monkeypatch.setattr("environments.adapters.miniwob.adapter.Browser", lambda: environment._browser)
    try:
        for name in SOLVERS:
            pages = open_environment("miniwob", name, {}, None)
            task = first(pages, 2)[-1]
            for _ in range(2):
                episode, player = pages.episode(task), pages.solution(task)
                assert episode.start() == task.opening, name
                while not hasattr(response := episode.step(player([])), "outcome"):
                    pass
                assert response.outcome == "passed", task.prompt
                episode.close()
    finally:
        environment.close()


def test_pages_are_typed_into_at_once_and_each_gets_its_own_keys():
    with HostedEnvironment("miniwob", "login-user") as pages:
        assert pages.traits.concurrency > 1
        assert results(solve(pages, first(pages, 3))) == [("passed", 1.0)] * 3


def test_a_page_is_played_from_screenshots_and_keeps_its_split(buttons):
    with HostedEnvironment("miniwob", "click-button.screenshots") as seen:
        tasks = first(seen, 12)
        assert list(map(split_of, tasks)) == list(map(split_of, first(buttons, 12)))
        assert_script_passes_and_silence_fails(seen, tasks[:2])
        episode = played(seen, tasks[0], "click(x=150, y=5)", "click 160 5", "click 5")
    opening, after_a_miss, outside = (message["content"] for message in episode.messages[::2])
    assert media.open_image(opening[0]).size == (160, 210) and "[4]" not in opening[1]["text"]
    assert [part["type"] for part in after_a_miss] == ["image"] and "outside the screen" in outside
    assert results([episode]) == [("failed", 0.0)]


def test_a_missing_browser_or_page_is_named(monkeypatch):
    monkeypatch.setenv("HELDOUT_CHROMIUM", "/nowhere/chromium")
    with pytest.raises(EnvironmentFailure, match=r"needs Chromium.*HELDOUT_CHROMIUM"):
        open_environment("miniwob", "click-button", {}, None)
    with pytest.raises(EnvironmentFailure, match=r"no page '\.\./core/core'"):
        open_environment("miniwob", "../core/core", {}, None)
