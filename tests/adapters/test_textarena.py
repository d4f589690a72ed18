"""The real library. Most tests open it in this process, which saves starting a host for each game."""

import random
import sys
from importlib import metadata

import pytest

from environments.adapters.registry import open_environment
from environments.adapters.textarena import GAMES, LEFT_OUT
from environments.adapters.textarena.game import SOLVERS
from environments.episodes import EnvironmentFailure, Judgement, Reply
from environments.graders import GRADERS
from environments.host.client import HostedEnvironment
from environments.splits import distinct_tasks
from tests.adapters.playing import assert_script_passes_and_silence_fails, first, played

SMALL_2048 = {"board_size": 3, "target_tile": 8}


def game(name, **settings):
    return open_environment("textarena", name, settings, None)


def ending(episode, *moves):
    return [episode.step(Reply(move)) for move in moves][-1]


def test_a_scripted_player_wins_2048_and_a_silent_one_loses():
    with HostedEnvironment("textarena", "2048", SMALL_2048) as hosted:
        assert_script_passes_and_silence_fails(hosted, first(hosted, 4))


def test_wordle_plays_with_no_nltk_data_and_its_tasks_differ_by_their_secret():
    with HostedEnvironment("textarena", "wordle") as hosted:
        tasks = first(hosted, 400)
        assert not hosted.traits.needs_network
        assert len({task.prompt for task in tasks}) == 1
        assert len({task.id for task in tasks}) == len({task.state for task in tasks}) > 156
        assert_script_passes_and_silence_fails(hosted, tasks[:2])
        episode = played(hosted, tasks[0], "[crane]", "[zzzzz]")
    heard = [message["content"] for message in episode.messages if message["role"] == "user"]
    assert "C R A N E" in heard[1]
    assert "not an English word" in heard[2]
    assert tasks[0].state.split()[-1] not in " ".join(heard)


def test_the_word_games_never_reach_nltk_and_its_downloads(monkeypatch):
    monkeypatch.setitem(sys.modules, "nltk", None)
    assert all(first(game(name), 1) for name, rules in GAMES.items() if rules.word_lengths)
    assert sys.modules["nltk"] is None


@pytest.mark.parametrize("name", ["hangman", "word-ladder", "word-search", "wordle"])
def test_no_word_game_draws_an_obscene_word_or_a_slur(name):
    words = set(game(name).episode(first(game(name), 1)[0]).env.word_list)
    assert {"cat", "crane"} & words
    assert not words & {"ass", "bitch", "chink", "coolie", "fag", "gook", "penis", "redskin", "squaw", "tit", "whore"}


def test_a_recipes_own_words_are_kept():
    assert [task.state for task in first(game("wordle", words=["organ"]), 1)] == ["secret_word organ"]


def test_a_move_that_was_only_considered_is_not_played():
    wordle = game("wordle", words=["crane"])
    [task] = first(wordle, 1)
    assert ending(wordle.episode(task), "<think>Maybe [slate].</think> [crane]").outcome == "passed"
    assert not isinstance(ending(wordle.episode(task), "<think>Maybe [crane]."), Judgement)


def test_a_recipe_may_bring_its_own_secret_words():
    tasks = distinct_tasks(game("wordle", words=["Crane ", "slate", "ox"]).tasks(0))
    assert {task.state for task in tasks} == {"secret_word crane", "secret_word slate"}


@pytest.mark.parametrize("name", GAMES)
def test_a_game_repeats_from_its_seed_and_pays_nothing_for_junk(name):
    environment = game(name)
    task = first(environment, 1)[0]
    random.seed()
    episode = environment.episode(task)
    assert (episode.start(), episode.secret) == (task.opening, task.state)
    responses = (episode.step(Reply("?!")) for _ in range(5))
    judgement = next((each for each in responses if isinstance(each, Judgement)), None) or episode.stop("")
    assert (judgement.outcome, judgement.reward) == ("failed", 0.0)


@pytest.mark.parametrize("name", SOLVERS)
def test_each_scripted_player_wins(name):
    environment = game(name, **({"target_tile": 32} if name == "2048" else {}))
    for task in first(environment, 2):
        episode, player = environment.episode(task), environment.solution(task)
        while not isinstance(response := episode.step(player([])), Judgement):
            pass
        assert (response.outcome, response.reward) == ("passed", 1.0)


@pytest.mark.parametrize(
    ("name", "move"), [("countdown", "[0 1 +]"), ("cryptarithm", "[S 9]"), ("slitherlink", "[h 0 0]")]
)
def test_a_game_that_pays_its_error_text_pays_a_number_and_tells_the_player_the_text(name, move):
    environment = game(name)
    episode = environment.episode(first(environment, 1)[0])
    assert "action format" in ending(episode, move, "?!").messages[0]["content"]
    judgement = ending(episode, "?!")
    assert 0 <= judgement.reward < 1
    assert "action format" in judgement.reason


def test_games_in_one_process_do_not_take_each_others_random_numbers():
    environment, moves = game("2048"), ["left", "down", "right", "up"] * 2
    task, other = first(environment, 2)
    alone = environment.episode(task)
    expected = [alone.step(Reply(move)) for move in moves]
    together, neighbour, before = environment.episode(task), environment.episode(other), random.getstate()
    assert [(neighbour.step(Reply(move)), together.step(Reply(move)))[1] for move in moves] == expected
    assert random.getstate() == before
    assert environment.episode(task).start() == task.opening


def test_a_lost_game_that_the_library_pays_in_full_is_no_pass():
    environment = game("2048", target_tile=32)
    episode = environment.episode(first(environment, 1)[0])
    episode.state.update(score=144, board=[[16, 8, 16, 0], [2, 16, 4, 0], [0] * 4, [0] * 4])
    judgement = ending(episode, "right", "?!", "?!")
    assert episode.env.close()[0] == {0: 1.0}
    assert (judgement.outcome, judgement.reward) == ("failed", 0.95)


def test_a_game_that_runs_out_of_turns_is_paid_for_its_progress():
    environment = game("frozen-lake")
    task = first(environment, 1)[0]
    episode = environment.episode(task)
    episode.step(environment.solution(task)([]))
    assert episode.stop("Out of turns.").reward == pytest.approx(1 / 6)


def test_a_game_of_points_is_scored():
    environment = game("blackjack", num_hands=1)
    assert ending(environment.episode(first(environment, 1)[0]), "stand").outcome == "scored"


def test_the_stream_of_a_small_game_ends():
    assert len({task.id for task in game("guess-the-number").tasks(0)}) == 20
    assert len({task.id for task in game("tower-of-hanoi").tasks(0)}) == 1


def test_every_single_player_game_is_offered_or_left_out_with_a_reason():
    folder = metadata.distribution("textarena").locate_file("textarena/envs")
    alone = [path for path in folder.glob("*/env.py") if "SinglePlayerState" in path.read_text("utf-8")]
    assert len(alone) == len(GAMES) + len(LEFT_OUT) == 30


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("guess-who", {}, "hosted language model"),
        ("chess", {}, "no single-player game"),
        ("2048", {"size": 3}, "no setting size. It has: board_size, target_tile"),
        ("2048", {"board_size": 1}, "at least 2"),
        ("2048", {"target_tile": 10}, "power of 2"),
        ("wordle", {"words": ["zzzzz"]}, "refuse these words as guesses: zzzzz"),
        ("wordle", {"words": "crane"}, "must be a list"),
        ("wordle", {"word_length": 40}, "None of the words"),
    ],
)
def test_what_cannot_be_played_is_named(name, settings, message):
    with pytest.raises(EnvironmentFailure, match=message):
        game(name, **settings)


def test_a_game_takes_no_other_grader():
    with pytest.raises(EnvironmentFailure, match="judges its own"):
        open_environment("textarena", "2048", {}, GRADERS["last_number"])
