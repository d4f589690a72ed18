"""A job's environment, and which of its tasks are scored and trained on. It imports no training library."""

from dataclasses import dataclass

from environments.episodes import Split, Task
from environments.host.client import HostedEnvironment
from environments.splits import scored_tasks, training_tasks
from recipes.compile import JobRequest
from recipes.definition import Recipe


@dataclass(frozen=True)
class TaskPlan:
    environment: HostedEnvironment
    # Those of baseline and evaluation, from whichever split the run may see.
    held_out: list[Task]
    # In the order of use.
    training: list[Task]


def environment_of(recipe: Recipe) -> HostedEnvironment:
    source = recipe.environment
    return HostedEnvironment(source.adapter, source.name, source.settings, recipe.grader.model_dump(mode="json"))


def plan_tasks(request: JobRequest, environment: HostedEnvironment) -> TaskPlan:
    settings = request.settings
    count = settings.steps * request.tuned_recipe.trainer.prompts_per_step
    held_out = scored_tasks(environment, _scored_split(request), settings.tasks)
    if not request.trains:
        return TaskPlan(environment, held_out, [])
    training = training_tasks(environment, settings.seed, count, validating=settings.sweep is not None, scored=held_out)
    return TaskPlan(environment, held_out, training)


def _scored_split(request: JobRequest) -> Split:
    # Qualifying shows its results to whoever writes the recipe, so it stays off the held-out tasks if it has others.
    if request.qualification and not request.recipe.environment.evaluation_only:
        return Split.QUALIFICATION
    return Split.VALIDATION if request.scores_validation else Split.HELD_OUT
