"""A job's environment, and which of its tasks are scored and trained on. It imports no training library."""

from dataclasses import dataclass

from pydantic import ValidationError

from environments.episodes import Split, Task
from environments.host.client import HostedEnvironment
from environments.splits import scored_tasks, training_tasks
from recipes.compile import JobRequest
from recipes.definition import Recipe, StartingAdapter
from runs.protocol.manifest import MANIFEST_PATH, JobManifest, Stage
from training.workspace import JobFailure, input_folder


@dataclass(frozen=True)
class TaskPlan:
    environment: HostedEnvironment
    # Those of baseline and evaluation, from whichever split the run may see.
    held_out: list[Task]
    # In the order of use.
    training: list[Task]


def environment_of(recipe: Recipe) -> HostedEnvironment:
    source, grader = recipe.environment, recipe.grader.model_dump(mode="json")
    return HostedEnvironment(source.adapter, source.name, source.settings, grader, system_prompt=recipe.prompt.system)


def plan_tasks(request: JobRequest, environment: HostedEnvironment) -> TaskPlan:
    settings = request.settings
    count = settings.steps * request.tuned_recipe.trainer.prompts_per_step
    held_out = _scored_tasks(request, environment)
    if not request.trains:
        return TaskPlan(environment, held_out, [])
    training = training_tasks(environment, settings.seed, count, validating=settings.sweep is not None, scored=held_out)
    return TaskPlan(environment, held_out, training)


def earlier_stages(adapter: StartingAdapter) -> list[Stage]:
    try:
        return JobManifest.model_validate_json((input_folder("adapter") / MANIFEST_PATH).read_bytes()).stages
    except (OSError, ValidationError) as error:
        raise JobFailure(f"The manifest of run {adapter.run} is missing or damaged.") from error


def _scored_tasks(request: JobRequest, environment: HostedEnvironment) -> list[Task]:
    """An earlier run's adapter may come from other tasks, or from a split that has moved as rows were added."""
    adapter, split = request.recipe.model.adapter, _scored_split(request)
    learnt = {task for stage in earlier_stages(adapter) for task in stage.task_ids} if adapter else set()
    # Any tasks will do to qualify on. Those of a score must be the same for every run.
    without = learnt if split is Split.QUALIFICATION else ()
    tasks = scored_tasks(environment, split, request.settings.tasks, without=without)
    if adapter and (leaked := sum(task.id in learnt for task in tasks)):
        sentence = f"The adapter of run {adapter.run} was trained on {leaked:,} of the {len(tasks):,} tasks to score"
        raise JobFailure(f"{sentence}, so no score would count. Keep that run's split, or start from the base model.")
    return tasks


def _scored_split(request: JobRequest) -> Split:
    # Qualifying shows its results to whoever writes the recipe, so it stays off the held-out tasks if it has others.
    if request.qualification and not request.recipe.environment.evaluation_only:
        return Split.QUALIFICATION
    return Split.VALIDATION if request.scores_validation else Split.HELD_OUT
