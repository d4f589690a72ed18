"""Real servers on OpenEnv's library. tests/acceptance/environments has the two that OpenEnv itself publishes."""

import re
import threading
from contextlib import closing

import pytest

from environments import media
from environments.adapters.registry import open_environment
from environments.episodes import EnvironmentFailure, Reply, Split
from environments.graders import GRADERS
from environments.host.client import HostedEnvironment, play, repeat
from tests.adapters.playing import assert_script_passes_and_silence_fails, calling, first, played, results
from tests.media.files import picture, png, tone

QUESTIONS = [{"prompt": "What is 84 divided by 2?", "expected": "42"}]
APP = "tests.adapters.openenv_apps:app"


@pytest.fixture
def hosted(server):
    return lambda path, grader=None, **more: HostedEnvironment(
        "openenv", path, {"url": f"{server.url}/{path}", **more}, grader
    )


@pytest.fixture
def opened(server):
    """In this process, which is quicker."""
    return lambda path, grader=None, **more: open_environment(
        "openenv", path, {"url": f"{server.url}/{path}", **more}, grader
    )


def responses(environment, *replies):
    with closing(environment.episode(first(environment, 1)[0])) as episode:
        episode.start()
        return [episode.step(reply) for reply in replies]


def total(task):
    return str(sum(map(int, re.findall(r"\d+", task.prompt))))


def adding(episodes):
    return [Reply(total(episode.task)) for episode in episodes]


def test_a_scripted_player_passes_sums_and_a_silent_one_fails(hosted):
    with hosted("sums", pass_at=1, reset={"largest": 50}) as sums:
        tasks = first(sums, 10)
        assert results(play(sums, tasks, adding, 2)) == [("passed", 1.0)] * 10
        assert results(repeat(sums, tasks[:2], Reply(""), 5)) == [("failed", 0.0)] * 2
        # The second try meets the environment that the first did, and a third is not paid again.
        episode = played(sums, tasks[0], "no", total(tasks[0]), total(tasks[0]))
    assert (results([episode]), episode.rewards, episode.tools) == ([("passed", 1.0)], [0.0, 1.0], [])
    assert episode.messages[2] == {"role": "user", "content": "That is wrong. Try again."}


def test_a_server_with_one_session_plays_a_whole_group(hosted):
    with hosted("single", pass_at=1) as single:
        assert single.traits.capacity == 1
        assert results(play(single, first(single, 1) * 8, adding, 2)) == [("passed", 1.0)] * 8


def test_an_episode_waits_for_a_place_that_another_run_holds(opened):
    single, impatient = opened("single"), opened("single", timeout_seconds=3)
    task = first(single, 1)[0]
    held = single.episode(task)
    with pytest.raises(EnvironmentFailure, match="CAPACITY_REACHED"):
        impatient.episode(task)
    threading.Timer(0.5, held.close).start()
    with closing(single.episode(task)) as episode:
        assert episode.start() == task.opening


def test_a_reset_argument_that_the_server_drops_is_named(opened):
    with pytest.raises(EnvironmentFailure, match="reset argument largets changes nothing"):
        opened("sums", reset={"largets": 50})
    assert first(opened("sums", unchecked_reset={"largest": 9}), 1)


def test_a_server_that_ignores_the_seed_is_refused(opened):
    with pytest.raises(EnvironmentFailure, match="different tasks for the same seed"):
        opened("fickle")


def test_the_task_routes_give_the_splits_and_hidden_fields_tell_tasks_apart(opened):
    assert len({task.id for task in opened("listed").tasks(0)}) == 1
    tasks = list(opened("listed", hidden=["total"]).tasks(0))
    assert len({task.id for task in tasks}) == 6
    assert {(task.data["split"], task.split is Split.HELD_OUT) for task in tasks} == {("train", False), ("test", True)}


def test_an_action_with_several_fields_is_a_tool_and_rewards_add_up_to_a_score(opened):
    steps = [{"steps": "many"}, {"steps": 1, "paid": 0.25}, {"steps": 2}, {"steps": 3, "paid": 0.5, "last": True}]
    invalid, paid, unpaid, end = responses(opened("walk"), *(calling(("act", step)) for step in steps))
    assert "steps: Input should be a valid integer" in invalid.messages[0]["content"]
    assert paid.messages == [{"role": "tool", "content": "You walked 1.", "tool_call_id": "c0"}]
    assert (paid.reward, unpaid.reward, end.outcome, end.reward) == (0.25, None, "scored", 0.75)


def test_nothing_is_sent_after_done_even_in_the_same_reply(opened):
    last = ("act", {"steps": 1, "paid": 1, "last": True})
    assert responses(opened("walk"), calling(last, last))[0].reward == 1


def test_a_null_reward_an_exception_and_silence_are_errors_and_no_zero(hosted):
    actions = [{"steps": 1, "last": True}, {"steps": -1}, {"steps": 60_000}]
    with hosted("walk", pass_at=1, timeout_seconds=5) as walk:
        episodes = walk.start(first(walk, 3))
        walk.step(episodes, [calling(("act", action)) for action in actions])
    assert results(episodes) == [("error", None)] * 3
    for episode, cause in zip(episodes, ("without any reward", "database is away", "did not answer"), strict=True):
        assert cause in episode.judgement.reason


def test_mcp_tools_serve_the_recipes_own_questions(hosted):
    with hosted("toolbox", {"kind": "last_number"}, questions=QUESTIONS) as toolbox:
        tasks = first(toolbox, 1)
        assert_script_passes_and_silence_fails(toolbox, tasks)
        episode = played(toolbox, tasks[0], calling(("divide", {"dividend": 84, "divisor": 2})), "It is 42.")
    assert episode.tools[0]["function"]["parameters"]["required"] == ["dividend", "divisor"]
    assert (episode.messages[2]["content"], results([episode])) == ("42", [("passed", 1.0)])


def test_where_the_recipes_grader_judges_the_server_neither_pays_nor_ends_the_episode(opened):
    walk = opened("walk", GRADERS["last_number"], questions=QUESTIONS)
    paid, end = responses(walk, calling(("act", {"steps": 1, "paid": 5, "last": True})), Reply("It is 41."))
    assert (paid.reward, end.outcome, end.reward) == (None, "failed", 0)


def test_the_models_mistakes_are_told_to_it_and_a_tools_exception_only_if_the_recipe_says_so(opened):
    toolbox = opened("toolbox", GRADERS["last_number"], questions=QUESTIONS)
    mistakes = calling(("add", {}), ("divide", "{"), ("divide", {}), ("divide", {"dividend": "x", "divisor": 1}))
    told = [message["content"] for message in responses(toolbox, mistakes)[0].messages]
    assert all(map(str.__contains__, told, ("no tool add", "JSON object", "dividend", "valid integer"))), told
    by_zero = calling(("divide", {"dividend": 1, "divisor": 0}))
    with pytest.raises(EnvironmentFailure, match="tool divide failed"):
        responses(toolbox, by_zero)
    showing = opened("toolbox", GRADERS["last_number"], questions=QUESTIONS, tool_errors="show")
    assert "by zero" in responses(showing, by_zero)[0].messages[0]["content"]


@pytest.mark.parametrize("path", ["gone", "moved"])
def test_no_redirect_is_followed(opened, path):
    with pytest.raises(EnvironmentFailure, match=r"no redirect is followed|cannot follow redirect"):
        opened(path)


def test_a_server_that_dies_in_an_episode_is_an_error(hosted, server):
    with hosted("sums", pass_at=1) as sums:
        episodes = sums.start(first(sums, 2))
        server.kill()
        sums.step(episodes, adding(episodes))
    assert results(episodes) == [("error", None)] * 2


def test_an_observation_may_hold_a_screenshot_in_base64_or_as_pixels(opened):
    screens = opened("screens")
    [task] = first(screens, 1)
    words = [media.text("goal: Look."), media.text("screenshot:")]
    assert task.opening[0]["content"] == [*words, media.image(png(task.data["seed"]))]
    assert responses(screens, Reply("On."))[0].messages[0]["content"] == [media.image(picture(1, (40, 32)))]


def test_an_mcp_tool_may_answer_with_an_image_and_a_sound(opened):
    [turn] = responses(opened("studio", GRADERS["last_number"], questions=QUESTIONS), calling(("record", {})))
    assert turn.messages[0]["content"] == [media.text("Here."), media.image(png()), media.audio(tone())]
