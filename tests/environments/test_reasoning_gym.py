"""Reasoning Gym's traps, on the real library. The host is used wherever it is part of the remedy."""

import os
import sys
from itertools import islice

import pytest

from environments.adapters.offensive_words import is_offensive
from environments.adapters.reasoning_gym import families
from environments.adapters.reasoning_gym.adapter import DATASET_SIZE, EVALUATING, EXECUTING, PARSING, ReasoningGym
from environments.adapters.reasoning_gym.library import dataset_maker, family_modules, load_family
from environments.adapters.reasoning_gym.survey import survey
from environments.adapters.registry import source_problem
from environments.episodes import EnvironmentFailure, Reply
from environments.host.client import HostedEnvironment, recite, repeat, solve
from environments.splits import Split, scored_tasks, training_tasks
from tests.support.commands import run_command


def first_tasks(environment, count=1, seed=0):
    return list(islice(environment.tasks(seed), count))


def judge(gym, task, text, truncated=False):
    judgement = gym.episode(task).step(Reply(text, truncated))
    return judgement.outcome, judgement.reward


def test_a_scripted_player_passes_and_a_silent_one_fails_where_json_would_have_misgraded():
    with HostedEnvironment("reasoning_gym", "arc_agi") as hosted:
        tasks = first_tasks(hosted, 3)
        hosted.close()
        assert [episode.judgement.outcome for episode in solve(hosted, tasks)] == ["passed"] * 3
        assert [episode.judgement.outcome for episode in repeat(hosted, tasks, Reply(""), 1)] == ["failed"] * 3


@pytest.mark.parametrize("name", ["bf", "figlet_font", "group_anagrams", "spell_backward", "word_ladder"])
def test_offensive_words_of_the_librarys_lists_reach_no_task(name):
    def words(question, answer):
        return question.rpartition(": ")[2] if name == "spell_backward" else answer

    unfiltered = load_family(name).create_dataset(name, seed=0, size=150)
    assert any(is_offensive(words(entry["question"], entry["answer"])) for entry in unfiltered)
    tasks = first_tasks(ReasoningGym(name, {}, None), 150)
    assert not any(is_offensive(words(task.prompt, task.expected)) for task in tasks)


def test_only_a_full_score_on_the_stripped_answer_passes_and_partial_credit_is_no_reward():
    gym = ReasoningGym("gcd", {}, None)
    [task] = first_tasks(gym)
    right = task.expected
    for text in (right, f" {right}\n", f"Perhaps <answer>0</answer>? No: <answer>\n{right}</answer>."):
        assert judge(gym, task, text) == ("passed", 1)
    for text in (f"{right}0", f"-{right}", "", "\n", "<answer></answer>"):
        assert judge(gym, task, text) == ("failed", 0)
    assert judge(gym, task, right, truncated=True) == ("failed", 0)


def test_an_answer_is_read_from_its_mark_and_never_from_thinking():
    gym = ReasoningGym("gcd", {}, None)
    [task] = first_tasks(gym)
    assert judge(gym, task, f"<think><answer>0</answer></think>\n{task.expected}") == ("passed", 1)
    assert judge(gym, task, f"It is \\boxed{{{task.expected}}}.") == ("passed", 1)
    assert judge(gym, task, f"<think>Maybe <answer>{task.expected}</answer>") == ("failed", 0)


def test_prose_that_makes_a_scorer_raise_is_a_wrong_answer():
    gym = ReasoningGym("prime_factorization", {}, None)
    assert judge(gym, first_tasks(gym)[0], "I like turtles.") == ("failed", 0)


@pytest.mark.parametrize("family", ["graph_color", "rubiks_cube", "boxnet", "rush_hour"])
def test_a_family_with_no_answer_is_solved_from_its_metadata_or_by_search(family):
    gym = ReasoningGym(family, {}, None)
    [task] = first_tasks(gym)
    assert judge(gym, task, gym.solution(task)([]).text) == ("passed", 1)


def test_the_stream_is_the_librarys_own_and_neighbouring_seeds_share_nothing():
    gym = ReasoningGym("products", {"min_digits": 4}, None)
    whole = dataset_maker("products", {"min_digits": 4})(2**32, DATASET_SIZE + 10)
    assert [task.prompt for task in first_tasks(gym, len(whole), seed=1)] == [entry["question"] for entry in whole]
    assert not set(first_tasks(gym, 200, seed=42)) & set(first_tasks(gym, 200, seed=43))


def test_number_sequence_does_not_hang_on_a_rule_that_keeps_squaring():
    assert len(first_tasks(ReasoningGym("number_sequence", {"min_terms": 30, "max_terms": 30}, None), 200)) == 200


def test_a_family_that_repeats_itself_leaks_nothing_into_training():
    gym = ReasoningGym("prime_factorization", {"max_value": 100}, None)
    held_out = scored_tasks(gym, Split.HELD_OUT, 15)
    assert not set(held_out) & set(training_tasks(gym, 0, 200))


@pytest.mark.slow
def test_every_family_opens_with_its_listed_settings_and_only_the_declared_ones_execute_a_reply(monkeypatch):
    monkeypatch.setenv("EXECUTED", "")
    for name, family in families().items():
        gym = ReasoningGym(name, family.settings, None)
        [task] = first_tasks(gym)
        judge(gym, task, f"__import__('os').environ.update(EXECUTED=__import__('os').getenv('EXECUTED') + ' {name}')")
        assert judge(gym, task, "") == ("failed", 0)
    assert families().keys() == family_modules().keys()
    assert {name for name, family in families().items() if family.executes_replies} == EXECUTING
    # The others are given a parser for literals in place of `eval`.
    assert set(os.environ["EXECUTED"].split()) == EXECUTING - EVALUATING == PARSING


def test_an_executed_reply_reaches_no_file_and_its_crash_is_only_its_own_error(tmp_path):
    replies = [f"__import__('pathlib').Path('{tmp_path}/written').touch()", "__import__('os')._exit(1)"]
    with HostedEnvironment("reasoning_gym", "countdown") as hosted:
        [task] = first_tasks(hosted)
        episodes = recite(hosted, [task] * 3, [[Reply(text)] for text in (*replies, task.expected)])
    assert [episode.judgement.outcome for episode in episodes] == ["failed", "error", "passed"]
    assert not (tmp_path / "written").exists()


def test_a_family_that_draws_from_the_global_generator_still_repeats():
    one, other = (first_tasks(ReasoningGym("list_functions", {}, None), 100) for _ in range(2))
    assert one == other


def test_tasks_do_not_depend_on_the_callers_hash_seed():
    program = """
from environments.host.client import HostedEnvironment
with HostedEnvironment("reasoning_gym", "ransom_note") as hosted:
    print([task.id for task, _ in zip(hosted.tasks(0), range(20))])
"""
    one, other = (run_command(sys.executable, "-c", program, env={"PYTHONHASHSEED": seed}).stdout for seed in "12")
    assert one == other != ""


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("game_of_life_halting", "junk answers passed"),
        ("puzzle24", "Always answering"),
        *[
            (name, "Always answering")
            for name in ("syllogism", "circuit_logic", "course_schedule", "isomorphic_strings", "ransom_note")
        ],
    ],
)
def test_an_unsound_family_is_kept_out_with_the_reason(name, words):
    problem = source_problem("reasoning_gym", name, {})
    assert f"{name} is kept out" in problem
    assert words in problem


@pytest.mark.parametrize("name", ["chain_sum", "syllogism"])
def test_the_stored_results_are_what_the_survey_finds(name):
    def lasting(family):
        """How many tasks are counted depends on the machine's speed."""
        return family.settings, family.levels, [finding.result for finding in family.check.findings]

    assert lasting(survey(name)) == lasting(families()[name]), (
        "Run python -m environments.adapters.reasoning_gym.survey"
    )


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("chainsum", {}, "Did you mean chain_sum?"),
        ("composite", {}, "no family named 'composite'"),
        ("chain_sum", {"seed": 1}, "has no setting 'seed'. It has: min_terms"),
        ("chain_sum", {"max_terms": "3"}, "max_terms must be a whole number; got '3'"),
    ],
)
def test_a_wrong_name_or_setting_is_refused_on_saving_and_on_opening(name, settings, words):
    assert words in source_problem("reasoning_gym", name, settings)
    with pytest.raises(EnvironmentFailure):
        ReasoningGym(name, settings, None)


def test_a_level_makes_the_tasks_harder():
    easiest, *_, hardest = families()["chain_sum"].levels.values()
    assert source_problem("reasoning_gym", "chain_sum", hardest) is None
    easy, hard = (first_tasks(ReasoningGym("chain_sum", settings, None), 30) for settings in (easiest, hardest))
    assert sum(len(task.prompt) for task in easy) < sum(len(task.prompt) for task in hard)
