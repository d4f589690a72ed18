"""What a recipe has where its builder said nothing."""

from collections.abc import Mapping
from typing import Any

from environments.adapters.registry import adapter_named
from environments.graders.spec import GraderSpec
from environments.queries.task_sets import source_of, suggested_grader
from recipes.building.environment import ChosenTasks
from recipes.building.files import choices_of
from recipes.building.prompt import default_prompt
from recipes.definition import LABELS, QUICKSTART, Prompt, Recipe, TaskSource, all_recipes, find_recipe
from recipes.model_facts import ModelFacts

TABLES = ("trainer", "runtime", "defaults", "qualification")
# The quickstart's rate and size. From there the rate falls about as the shipped recipes' do.
HIGHEST_RATE, SMALLEST_MODEL, RATE_EXPONENT = 3e-4, 135e6, 2 / 3
LOWEST_RATE, RATE_OF_UNKNOWN_SIZE = 1e-5, 5e-5


def quickstart() -> Recipe:
    recipe = find_recipe(QUICKSTART)
    assert recipe is not None
    return recipe


def default_choices(tasks: ChosenTasks) -> dict[str, Any]:
    """The `RecipeChoices` that follow from the tasks alone. Tasks with no answers get no grader."""
    shipped = tasks.shipped
    start = choices_of(shipped or quickstart())
    choices = {name: start[name] for name in ("model", "grader", "harnesses", *TABLES) if name in start}
    choices["trainer"]["open"] = list(LABELS)
    del choices["trainer"]["learning_rate"]
    # Another game's or page's recipe knows the sizes, but its words are for its own rules.
    if not _same_rules(tasks):
        choices["grader"] = GraderSpec(kind="environment").model_dump(mode="json")
    if tasks.task_set:
        source = source_of(tasks.task_set)
        held_out = source["held_out_tasks"] or 0
        scored = held_out if source["evaluation_only"] else source["qualification_tasks"]
        choices["defaults"]["tasks"] = max(1, min(choices["defaults"]["tasks"], held_out))
        choices["qualification"]["tasks"] = max(1, min(choices["qualification"]["tasks"], scored))
    if tasks.task_set and tasks.declared.judge == "grader":
        grader = suggested_grader(tasks.task_set)
        choices["grader"] = grader and grader.model_dump(mode="json", exclude_none=True)
    if tasks.task_set and tasks.declared.needs_harness:
        checked = tasks.task_set.report
        # A plan in Docker needs an image, and the check may have had none.
        names = ("limits", "sandbox", "image") if checked["image"] else ("limits",)
        choices["harnesses"] |= {name: checked[name] for name in names}
    return choices


def prompt_for(
    tasks: ChosenTasks, source: TaskSource, grader: GraderSpec, model: ModelFacts, given: Mapping[str, Any]
) -> Prompt:
    """A shipped recipe's limits are cut to its own tasks, words and model, so only the very same get them."""
    for recipe in all_recipes():
        prompt = recipe.prompt.with_limit(given.get("max_new_tokens")).model_copy(update=given)
        asks_alike = (prompt.system, prompt.template_options) == (recipe.prompt.system, recipe.prompt.template_options)
        if asks_alike and _is_for(recipe, source, grader, model):
            return prompt
    shipped = _same_rules(tasks)
    if shipped and shipped.grader.kind == grader.kind == "environment":
        given = shipped.prompt.model_dump(include={"system", "max_turns"}) | dict(given)
    return default_prompt(tasks, grader, model, given)


def learning_rate_for(tasks: ChosenTasks, model: ModelFacts) -> float:
    """Larger models need smaller steps."""
    usual = quickstart().environment.adapter
    for recipe in (tasks.shipped, *(each for each in all_recipes() if each.environment.adapter == usual)):
        if recipe and recipe.model.id == model.name:
            return recipe.trainer.learning_rate
    if model.parameters is None:
        return RATE_OF_UNKNOWN_SIZE
    rate = HIGHEST_RATE * (SMALLEST_MODEL / model.parameters) ** RATE_EXPONENT
    return float(f"{min(max(rate, LOWEST_RATE), HIGHEST_RATE):.0e}")


def _is_for(recipe: Recipe, source: TaskSource, grader: GraderSpec, model: ModelFacts) -> bool:
    own = recipe.environment
    named = (own.adapter, own.name, recipe.grader.kind, recipe.model.id)
    # A server's settings are its address.
    same_settings = own.settings == source.settings or bool(adapter_named(own.adapter).protocol)
    return same_settings and named == (source.adapter, source.name, grader.kind, model.name)


def _same_rules(tasks: ChosenTasks) -> Recipe | None:
    shipped = tasks.shipped
    return shipped if shipped and (shipped.environment.name == tasks.name or shipped.harnesses) else None
