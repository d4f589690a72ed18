"""What an evaluation's `environment` stands for: tasks, with the grader that goes with them."""

from environments.catalog import adapter_of, find_entry
from environments.graders.spec import GraderSpec
from environments.models import TaskSet
from environments.queries.task_sets import find_task_set, source_of, suggested_grader
from recipes.building.defaults import quickstart
from recipes.building.environment import ChosenTasks
from recipes.definition import Recipe, RecipeRuntime, Size, TaskSource, all_recipes
from recipes.queries.catalog import entry_of
from recipes.queries.recipes import recipe_of
from teams.models import Team
from teams.refusals import Refused

FIELD = "environment"
USUAL_TASKS = 200
CHECKED_TASKS = 16


def scoring_recipe(team: Team, name: str) -> tuple[Recipe, ChosenTasks | None]:
    """With the tasks, unless a recipe was named. Their prompt is then still to be fitted to the model."""
    if recipe := recipe_of(team, name):
        return recipe, None
    if task_set := find_task_set(team, name):
        return _of_task_set(task_set), ChosenTasks(task_set.adapter, task_set.name, task_set)
    entry = find_entry(name)
    if entry is None:
        raise Refused(f"There is no recipe, task set or catalog entry {name!r}.", FIELD)
    if recipe := next((recipe for recipe in all_recipes() if entry_of(recipe) is entry), None):
        return recipe, ChosenTasks(recipe.environment.adapter, recipe.environment.name)
    adapter, family = adapter_of(entry), entry.family
    if not (adapter and family and adapter.replies == "answer"):
        raise Refused(f"{entry.name} has no recipe here. Build one for it, and name that.", FIELD)
    if problem := adapter.problem(family, {}):
        raise Refused(problem, FIELD)
    source = TaskSource(adapter=adapter.name, name=family, label=f"{entry.project.name}: {family}")
    return _bare(source, GraderSpec(kind="environment")), ChosenTasks(source.adapter, family)


def _of_task_set(task_set: TaskSet) -> Recipe:
    if grader := suggested_grader(task_set):
        return _bare(TaskSource(**source_of(task_set)), grader)
    raise Refused(f"{task_set.name} has no answers to grade by. Build a recipe for it, and name that.", FIELD)


def _bare(source: TaskSource, grader: GraderSpec) -> Recipe:
    """On the quickstart, whose trainer an evaluation never reads."""
    tasks = min(source.held_out_tasks or USUAL_TASKS, USUAL_TASKS)
    own = {
        "id": "evaluation",
        "title": source.label,
        "summary": "Scores a checkpoint against its base model.",
        "environment": source,
        "grader": grader,
        "runtime": RecipeRuntime(device="any", description="On CUDA when there is one, else on the CPU."),
        "defaults": Size(tasks=tasks, steps=1),
        "qualification": Size(tasks=CHECKED_TASKS, steps=1),
    }
    return quickstart().model_copy(update=own)
