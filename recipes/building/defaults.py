"""What a recipe has where its builder said nothing. A shipped recipe of the same environment knows best."""

from typing import Any

from environments.graders.spec import GraderSpec
from environments.queries.task_sets import source_of, suggested_grader
from recipes.building.environment import ChosenTasks
from recipes.building.files import choices_of
from recipes.definition import QUICKSTART, Recipe, find_recipe

PROMPT = {"system": "Reply with only the final answer.", "max_new_tokens": 64, "template_options": {}}
# Room for a real command. The shipped recipe's limits are cut to its one-command tasks.
HARBOR_REPLY_TOKENS = 512
ONE_MOVE = "Reply with one move at a time, in the form that the instructions give."
TABLES = ("prompt", "trainer", "runtime", "defaults", "qualification")


def quickstart() -> Recipe:
    recipe = find_recipe(QUICKSTART)
    assert recipe is not None
    return recipe


def default_choices(tasks: ChosenTasks) -> dict[str, Any]:
    """All of `RecipeChoices` but its names and its environment. Tasks with no answers get no grader."""
    shipped = tasks.shipped
    start = choices_of(shipped or quickstart())
    choices = {name: start[name] for name in ("model", "grader", "harnesses", *TABLES) if name in start}
    choices["trainer"]["open"] = quickstart().trainer.open
    # Another game's or page's recipe knows the sizes, but its words and limits are for its own rules.
    borrowed = shipped is not None and shipped.environment.name != tasks.name and not shipped.harnesses
    if shipped is None or borrowed:
        prompt = PROMPT | {"system": ONE_MOVE} if borrowed else dict(PROMPT)
        choices |= {"prompt": prompt, "grader": GraderSpec(kind="environment").model_dump(mode="json")}
    if tasks.task_set:
        source = source_of(tasks.task_set)
        held_out = source["held_out_tasks"] or 0
        scored = held_out if source["evaluation_only"] else source["qualification_tasks"]
        choices["defaults"]["tasks"] = max(1, min(choices["defaults"]["tasks"], held_out))
        choices["qualification"]["tasks"] = max(1, min(choices["qualification"]["tasks"], scored))
    if tasks.task_set and tasks.adapter == "task_set":
        grader = suggested_grader(tasks.task_set)
        choices["grader"] = grader and grader.model_dump(mode="json", exclude_none=True)
    if tasks.task_set and tasks.adapter == "harbor":
        checked = tasks.task_set.report
        # A plan in Docker needs an image, and the check may have had none.
        names = ("limits", "sandbox", "image") if checked["image"] else ("limits",)
        choices["harnesses"] |= {name: checked[name] for name in names}
        choices["prompt"]["max_new_tokens"] = HARBOR_REPLY_TOKENS
    return choices
