"""A job's environments, and which of their tasks are scored and trained on. It imports no training library."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from heapq import merge
from itertools import count, islice

from pydantic import ValidationError

from environments.episodes import Split, Task
from environments.host.client import HostedEnvironment
from environments.splits import TooFewTasks, scored_tasks, training_tasks, validation_tasks
from recipes.compile import JobRequest
from recipes.definition import Recipe, StartingAdapter
from runs.protocol.manifest import MANIFEST_PATH, JobManifest, Stage
from training.workspace import JobFailure, input_folder

# By name, as `Recipe.by_environment` gives them.
Environments = Mapping[str | None, HostedEnvironment]


@dataclass(frozen=True)
class TaskPlan:
    environments: Environments
    # Those of baseline and evaluation, from whichever split the run may see. One environment's follow another's.
    held_out: list[Task]
    validation: list[Task]
    # In the order of use.
    training: list[Task]

    @property
    def environment(self) -> HostedEnvironment:
        """The first."""
        return next(iter(self.environments.values()))


def environment_of(recipe: Recipe) -> HostedEnvironment:
    source, grader = recipe.environment, recipe.grader.model_dump(mode="json")
    return HostedEnvironment(source.adapter, source.name, source.settings, grader, system_prompt=recipe.prompt.system)


def plan_tasks(request: JobRequest, environments: Environments) -> TaskPlan:
    adapter = request.recipe.model.adapter
    held_out: list[Task] = []
    validation: list[Task] = []
    learnt = {task for stage in earlier_stages(adapter) for task in stage.task_ids} if adapter else set()
    for name, wanted in request.task_counts().items():
        with _naming(name):
            held_out += _named(name, _scored_tasks(request, name, environments[name], wanted, learnt))
    for name, wanted in request.validation_counts().items():
        # The arms of a sweep are scored on validation tasks throughout.
        scored = [] if request.scores_validation else held_out
        with _naming(name):
            validation += _named(name, validation_tasks(environments[name], wanted, scored=scored, without=learnt))
    plan = TaskPlan(environments, held_out, validation, [])
    wanted = request.settings.steps * request.tuned_recipe.trainer.prompts_per_step
    return replace(plan, training=mixed_tasks(request, plan, request.settings.seed, wanted)) if request.trains else plan


def mixed_tasks(request: JobRequest, plan: TaskPlan, seed: int, wanted: int) -> list[Task]:
    """Training tasks, in which each environment keeps as near to its share as it can at every point."""
    # A qualification is short, and must try every one.
    weights = {each.name: 1 if request.qualification else each.weight or 1 for each in request.recipe.environments}
    turns = merge(*(_turns(name, weight) for name, weight in weights.items() or [(None, 1)]), key=lambda turn: turn[0])
    order, streams = [name for _, name in islice(turns, wanted)], {}
    apart, scored = request.keeps_validation_apart, [*plan.held_out, *plan.validation]
    for name, share in Counter(order).items():
        with _naming(name):
            streams[name] = _named(
                name, training_tasks(plan.environments[name], seed, share, validating=apart, scored=scored)
            )
    return [next(streams[name]) for name in order]


def _turns(name: str | None, weight: float) -> Iterator[tuple[float, str | None]]:
    return (((number + 0.5) / weight, name) for number in count())


def _named(name: str | None, tasks: Iterable[Task]) -> Iterator[Task]:
    return (replace(task, environment=name) if name else task for task in tasks)


@contextmanager
def _naming(name: str | None) -> Iterator[None]:
    try:
        yield
    except TooFewTasks as error:
        raise TooFewTasks(f"{name}: {error}" if name else str(error)) from None


def earlier_stages(adapter: StartingAdapter) -> list[Stage]:
    try:
        return JobManifest.model_validate_json((input_folder("adapter") / MANIFEST_PATH).read_bytes()).stages
    except (OSError, ValidationError) as error:
        raise JobFailure(f"The manifest of run {adapter.run} is missing or damaged.") from error


def _scored_tasks(
    request: JobRequest, name: str | None, environment: HostedEnvironment, wanted: int, learnt: set[str]
) -> list[Task]:
    """An earlier run's adapter may come from other tasks, or from a split that has moved as rows were added."""
    adapter, split = request.recipe.model.adapter, _scored_split(request, request.scored_recipes()[name])
    # Any tasks will do to qualify on. Those of a score must be the same for every run.
    tasks = scored_tasks(environment, split, wanted, without=learnt if split is Split.QUALIFICATION else ())
    if adapter and (leaked := sum(task.id in learnt for task in tasks)):
        sentence = f"The adapter of run {adapter.run} was trained on {leaked:,} of the {len(tasks):,} tasks to score"
        raise JobFailure(f"{sentence}, so no score would count. Keep that run's split, or start from the base model.")
    return tasks


def _scored_split(request: JobRequest, recipe: Recipe) -> Split:
    # Qualifying shows its results to whoever writes the recipe, so it stays off the held-out tasks if it has others.
    if request.qualification and not recipe.environment.evaluation_only:
        return Split.QUALIFICATION
    return Split.VALIDATION if request.scores_validation else Split.HELD_OUT
