from itertools import cycle

import pytest

from environments import splits
from environments.adapters.registry import open_environment
from environments.episodes import Task
from environments.graders import GRADERS
from environments.splits import Split, TooFewTasks, scored_tasks, split_of, training_tasks
from recipes.definition import all_recipes, find_recipe

SUMS = [recipe for recipe in all_recipes() if recipe.grader.kind == "last_number"]


def environment_of(recipe):
    source = recipe.environment
    return open_environment(source.adapter, source.name, source.settings, GRADERS[recipe.grader.kind])


class Small:
    def tasks(self, seed):
        return cycle(Task(str(number), "") for number in range(40))


@pytest.mark.parametrize("recipe", SUMS, ids=lambda recipe: recipe.id)
def test_no_seed_trains_on_a_task_that_is_scored(recipe):
    environment = environment_of(recipe)
    held_out = {task.prompt for task in scored_tasks(environment, Split.HELD_OUT, recipe.defaults.tasks)}
    qualifying = {task.prompt for task in scored_tasks(environment, Split.QUALIFICATION, recipe.qualification.tasks)}
    assert len(held_out) == recipe.defaults.tasks
    assert not held_out & qualifying
    # Seed 0 draws the very stream that the scored tasks come from.
    orders = [training_tasks(environment, seed, 160) for seed in (0, 1, 2**32 - 1)]
    assert not {task.prompt for order in orders for task in order} & (held_out | qualifying)
    # Seeds share some of the few one-digit sums. Streams that were one item apart would share nearly everything.
    assert len(set(orders[0]) & set(orders[1])) < 80
    assert training_tasks(environment, 1, 20) == orders[1][:20]


def test_the_quickstart_states_its_true_number_of_tasks():
    recipe = find_recipe("arithmetic-135m")
    wording = next(environment_of(recipe).tasks(0)).prompt.partition(": ")[0]
    pairs = [(a, b) for terms in (range(10), range(10, 100)) for a in terms for b in terms]
    tasks = {Task(f"{wording}: {a} {sign} {b} =", "") for a, b in pairs for sign in "+-"}
    assert {task.prompt for task in training_tasks(environment_of(recipe), 0, 500)} <= {task.prompt for task in tasks}
    assert len(tasks) == recipe.environment.distinct_tasks
    assert sum(split_of(task) is Split.HELD_OUT for task in tasks) == recipe.environment.held_out_tasks


def test_a_small_environment_says_how_many_tasks_it_has_and_repeats_training_tasks_in_rounds(monkeypatch):
    monkeypatch.setattr(splits, "MAX_REPEATS", 100)
    counts = {split: sum(split_of(Task(str(number), "")) is split for number in range(40)) for split in Split}
    with pytest.raises(TooFewTasks, match=f"has {counts[Split.HELD_OUT]} tasks to score on, and the run asks for 41"):
        scored_tasks(Small(), Split.HELD_OUT, 41)
    size = counts[Split.TRAINING]
    order = training_tasks(Small(), 0, 2 * size)
    assert len(set(order)) == size
    assert order[:size] == order[size:]


def test_only_a_sweep_takes_validation_tasks_and_it_takes_them_from_training():
    environment = environment_of(find_recipe("arithmetic-135m"))
    validation = set(scored_tasks(environment, Split.VALIDATION, 100))
    assert {split_of(task) for task in validation} == {Split.TRAINING}
    assert validation & set(training_tasks(environment, 0, 300))
    assert not validation & set(training_tasks(environment, 0, 300, validating=True))


@pytest.mark.parametrize("given", Split)
def test_a_given_split_is_kept_but_only_a_sweep_spares_its_validation_tasks(given):
    tasks = [Task(str(number), "", split=given) for number in range(50)]
    assert {split_of(task, validating=True) for task in tasks} == {given}
    assert {split_of(task) for task in tasks} == {Split.TRAINING if given is Split.VALIDATION else given}


class Overlapping:
    """It gives its own split, with no qualification tasks, and has 4 and 5 on both sides."""

    def tasks(self, seed):
        training = [Task(str(number), "", split=Split.TRAINING) for number in range(6)]
        held_out = [Task(str(number), "", split=Split.HELD_OUT) for number in range(4, 8)]
        return iter(training + held_out if seed else held_out + training)


def test_a_task_on_both_sides_of_a_given_split_is_not_trained_on_once_it_is_scored():
    held_out = scored_tasks(Overlapping(), Split.HELD_OUT, 4)
    assert {task.prompt for task in training_tasks(Overlapping(), 1, 12, scored=held_out)} == set("0123")


def test_a_small_environment_qualifies_on_training_tasks_and_keeps_one_to_train_on():
    scored = scored_tasks(Overlapping(), Split.QUALIFICATION, 3)
    assert [task.prompt for task in scored + training_tasks(Overlapping(), 0, 2, scored=scored)] == list("01233")
    with pytest.raises(TooFewTasks, match="has 3 tasks to score on"):
        scored_tasks(Overlapping(), Split.QUALIFICATION, 4)
