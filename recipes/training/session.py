"""What the phases of one job share."""

from dataclasses import dataclass
from pathlib import Path

from environments.adapters.registry import open_environment
from environments.episodes import Environment, Task
from environments.graders import GRADERS
from environments.splits import SCORING_SEED, Split, scored_tasks, task_set_digest, training_tasks
from recipes.compile import JobRequest
from recipes.definition import Recipe
from recipes.runtime import library_versions, source_digest
from recipes.training.chat import Chat
from recipes.training.episode_driver import EpisodeDriver
from recipes.training.files import write_output
from recipes.training.policy import Policy
from recipes.training.sampler import Decoding, Sampler
from runs.protocol.manifest import MANIFEST_PATH, JobManifest


@dataclass(frozen=True)
class Workspace:
    run_id: str
    outputs: Path
    # The outputs of the run that this one resumes.
    earlier: Path | None = None


@dataclass(frozen=True)
class TaskPlan:
    environment: Environment
    held_out: list[Task]
    # In the order of use.
    training: list[Task]


def environment_of(recipe: Recipe) -> Environment:
    source = recipe.environment
    return open_environment(source.adapter, source.name, source.settings, GRADERS[recipe.grader.kind])


def plan_tasks(request: JobRequest) -> TaskPlan:
    environment, settings = environment_of(request.recipe), request.settings
    # Qualifying shows its results to whoever writes the recipe, so it stays off the held-out tasks.
    split = Split.QUALIFICATION if request.qualification else Split.HELD_OUT
    count = settings.steps * request.recipe.trainer.prompts_per_step if request.trains else 0
    held_out = scored_tasks(environment, split, settings.tasks)
    return TaskPlan(environment, held_out, training_tasks(environment, settings.seed, count))


class Session:
    def __init__(
        self, request: JobRequest, place: Workspace, tasks: TaskPlan, policy: Policy, sampler: Sampler
    ) -> None:
        self.request, self.place, self.tasks, self.policy, self.sampler = request, place, tasks, policy, sampler
        self.recipe, self.settings = request.recipe, request.settings
        self.driver = EpisodeDriver(tasks.environment, Chat(policy.tokenizer, self.recipe.prompt), sampler)
        self.manifest = JobManifest(
            recipe=self.recipe.model_dump(mode="json"),
            recipe_digest=self.recipe.digest,
            mode=request.mode,
            settings=self.settings.model_dump(mode="json"),
            held_out=[task.id for task in tasks.held_out],
            provenance=self._provenance(),
        )

    def decoding(self, temperature: float) -> Decoding:
        return Decoding(self.recipe.prompt.max_new_tokens, temperature, self.policy.stop_ids)

    def save_manifest(self) -> None:
        write_output(self.place.outputs, MANIFEST_PATH, self.manifest)

    def _provenance(self) -> dict[str, object]:
        hardware, trains = self.policy.hardware, self.request.trains
        return {
            "recipe_digest": self.recipe.digest,
            "model": self.recipe.model.model_dump(),
            "libraries": library_versions(),
            "source_digest": source_digest(),
            "hardware": {
                "name": hardware.name,
                "device": hardware.device,
                "dtype": hardware.dtype_name,
                "threads": hardware.threads,
            },
            "seeds": {"held_out": SCORING_SEED, "training": self.settings.seed if trains else None},
            "task_sets": {
                "held_out": task_set_digest(self.tasks.held_out),
                "training": task_set_digest(self.tasks.training) if trains else None,
            },
            "sampler": self.sampler.name,
        }
