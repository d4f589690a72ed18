"""What needs no library of the four gyms. tests/acceptance/frameworks has the rest."""

import io

import pytest

from environments.actions import store_package
from environments.adapters.gyms import SteppedEpisode
from environments.adapters.rows import RowOptions, Rows, filled
from environments.episodes import EnvironmentFailure, Reply, Split
from environments.splits import scored_tasks, split_of, training_tasks
from recipes.queries.recipes import recipe_of
from runs.protocol.vocabulary import Outcome


def rows_of(train, validation, **settings):
    files = {"train": train, "validation": validation}
    options = RowOptions.read({"train_data": "train", "val_data": ["validation"] if validation else [], **settings})
    return Rows(options, files.get, lambda row: [{"role": "user", "content": row["question"]}])


def questions(numbers, wording="What is {} + 1?"):
    return [{"question": wording.format(number), "info": {"answer": number + 1}} for number in numbers]


def sides(rows, seed):
    return {task.prompt.lower(): split_of(task) for task in rows.tasks(seed)}


def test_a_validation_file_is_held_out():
    rows = rows_of(questions(range(100)), questions(range(100, 120)))
    held_out = {rows.row(task)["info"]["answer"] for task in rows.tasks(0) if split_of(task) is Split.HELD_OUT}
    assert held_out == set(range(101, 121))


@pytest.mark.parametrize("wording", ["What is {} + 1?", "what is {}+1?"])
def test_a_validation_file_that_repeats_the_training_file_decides_nothing(wording):
    train = questions(range(100))
    rows = rows_of(train, questions(range(100), wording))
    assert sides(rows, 0) == sides(rows, 1) == sides(rows_of(train, []), 2)
    assert not set(scored_tasks(rows, Split.HELD_OUT, 10)) & set(training_tasks(rows, 1, 200))


def test_rows_that_differ_in_the_system_prompt_stay_together_unless_it_holds_the_task():
    def splits(pairs):
        rows = [[{"role": "system", "content": system}, {"role": "user", "content": user}] for system, user in pairs]
        tasks = list(Rows(RowOptions.read({"train_data": "train"}), lambda _: rows, list).tasks(0))
        assert len(tasks) == len(rows)
        return {(task.prompt, split_of(task, validating=True)) for task in tasks}

    assert len(splits((system, f"{number}?") for system in ("Think.", "Be brief.") for number in range(40))) == 40
    assert splits((f"Say {number}.", "Go.") for number in range(40)) >= {
        ("Go.", Split.HELD_OUT),
        ("Go.", Split.TRAINING),
    }


def test_a_new_system_prompt_does_not_make_a_training_question_held_out():
    def splits(validation):
        files = {"train": [("Think.", f"{number}?") for number in range(40)], "validation": validation}
        options = RowOptions.read({"train_data": "train", "val_data": "validation"})
        rows = Rows(
            options,
            files.get,
            lambda row: [{"role": r, "content": c} for r, c in zip(("system", "user"), row, strict=True)],
        )
        return sorted((task.prompt, split_of(task)) for task in rows.tasks(0))

    same, reworded = ([(system, f"{number}?") for number in range(20, 50)] for system in ("Think.", "Be brief."))
    assert splits(reworded) == splits(same) and len(splits(same)) == 50


def test_rows_with_one_prompt_are_one_task_unless_a_field_tells_them_apart():
    train = questions(range(10), "Guess the number.")
    assert len(list(rows_of(train, []).tasks(0))) == 1
    assert len(list(rows_of(train, [], hidden=["info.answer"]).tasks(0))) == 10
    with pytest.raises(EnvironmentFailure, match=r"train, row 1: A row has no field info\.secret"):
        rows_of(train, [], hidden=["info.secret"]).tasks(0)


def test_a_reference_takes_fields_of_the_row():
    assert filled("\\boxed{${a.b}} ${c} $5", {"a": {"b": "x"}, "c": ["y", 1]}) == '\\boxed{x} ["y", 1] $5'


class Paying(SteppedEpisode):
    def act(self, text):
        return [], float(text), True


@pytest.mark.parametrize(
    ("pass_at", "reply", "outcome"),
    [
        (1, Reply("1"), Outcome.PASSED),
        (1, Reply("1", truncated=True), Outcome.FAILED),
        (1, Reply("-1", truncated=True), Outcome.FAILED),
        (None, Reply("1"), Outcome.SCORED),
    ],
)
def test_the_reward_is_the_librarys_and_no_pass_mark_is_guessed(pass_at, reply, outcome):
    judgement = Paying(pass_at).step(reply)
    assert (judgement.outcome, judgement.reward) == (outcome, float(reply.text))


@pytest.mark.parametrize(
    ("environment", "trains"),
    [
        ({"catalog": "gem.game-sudoku-v0-easy"}, True),
        ({"adapter": "gem", "name": "eval:MATH500"}, False),
        ({"adapter": "skyrl_gym", "name": "aime", "settings": {"train_data": "a.json", "val_data": "b.json"}}, True),
        ({"adapter": "skyrl_gym", "name": "aime", "settings": {"val_data": "b.json"}}, False),
    ],
)
def test_a_benchmark_cannot_be_trained_on(api, member, environment, trains):
    contents = {"python": "3.12", "distributions": {}, "environments": {"gem": [], "skyrl_gym": []}}
    store_package(member, "gyms", io.BytesIO(b"1"), origin="gyms", **contents)
    saved = api(member).post("/api/v1/recipes/", {"id": "gym", "environment": environment})
    assert saved.status_code == 201, saved.text
    assert recipe_of(member.team, saved.json()["id"]).environment.evaluation_only is not trains
