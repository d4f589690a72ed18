"""What an evaluation's `environment` stands for: tasks, with the prompt and the grader that go with them."""

from environments.adapters.sources import source_problem
from environments.catalog import find_entry
from environments.graders.spec import GraderSpec
from environments.models import TaskSet
from environments.queries.task_sets import find_task_set, input_of, source_of, suggested_grader
from recipes.building.defaults import quickstart
from recipes.definition import Prompt, Recipe, RecipeRuntime, Size, TaskSource, all_recipes
from recipes.queries.catalog import entry_of
from recipes.queries.recipes import recipe_of
from runs.protocol.spec import Input
from teams.models import Team
from teams.refusals import Refused

FIELD = "environment"
USUAL_TASKS = 200
CHECKED_TASKS = 16
USUAL_PROMPT = Prompt(system="Reply with only the final answer.", max_new_tokens=256)


def scoring_recipe(team: Team, name: str) -> tuple[Recipe, list[Input]]:
    """The inputs are those that no stored recipe supplies."""
    if recipe := recipe_of(team, name):
        return recipe, []
    if task_set := find_task_set(team, name):
        return _of_task_set(task_set), [input_of(task_set)]
    entry = find_entry(name)
    if entry is None:
        raise Refused(f"There is no recipe, task set or catalog entry {name!r}.", FIELD)
    if recipe := next((recipe for recipe in all_recipes() if entry_of(recipe) is entry), None):
        return recipe, []
    project, _, family = entry.id.partition(".")
    if project != "reasoning-gym":
        raise Refused(f"{entry.name} has no recipe here. Build one for it, and name that.", FIELD)
    if problem := source_problem("reasoning_gym", family, {}):
        raise Refused(problem, FIELD)
    source = TaskSource(adapter="reasoning_gym", name=family, label=f"Reasoning Gym: {family}")
    return _bare(source, GraderSpec(kind="environment")), []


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
        "prompt": USUAL_PROMPT,
        "runtime": RecipeRuntime(device="any", description="On CUDA when there is one, else on the CPU."),
        "defaults": Size(tasks=tasks, steps=1),
        "qualification": Size(tasks=CHECKED_TASKS, steps=1),
    }
    return quickstart().model_copy(update=own)
