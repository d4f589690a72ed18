"""The state that the phases of one job share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from environments.episodes import Task
from environments.splits import SCORING_SEED, task_set_digest
from recipes.compile import JobRequest
from recipes.runtime import library_versions, source_digest
from runs.protocol.manifest import GRADING_RULES, MANIFEST_PATH, JobManifest
from runs.protocol.vocabulary import Phase
from training.chat import Chat
from training.episodes import EpisodeDriver
from training.policy import Policy
from training.reporter import PhaseReporter, replay_for
from training.rollouts import Driver, Rollout
from training.samplers.base import Decoding, Sampler
from training.task_plan import TaskPlan
from training.workspace import Workspace, write_output

# A harness's name, or None for the environment's own episodes.
Harness = str | None


class Session:
    def __init__(
        self, request: JobRequest, workspace: Workspace, tasks: TaskPlan, policy: Policy, sampler: Sampler
    ) -> None:
        self.request, self.workspace, self.tasks = request, workspace, tasks
        self.policy, self.sampler = policy, sampler
        self.recipe, self.settings = request.tuned_recipe, request.settings
        self.chat = Chat(policy.tokenizer, self.recipe.prompt)
        tasks.environment.tokenize = lambda text: self.chat.reply_ids({"role": "assistant", "content": text})
        self.driver = EpisodeDriver(tasks.environment, self.chat, sampler, policy.context)
        self.drivers: dict[Harness, Driver] = {None: self.driver}
        plan = self.recipe.harnesses
        self.training_harnesses: Sequence[Harness] = plan.training if plan else [None]
        self.evaluation_harnesses: Sequence[Harness] = plan.evaluation if plan else [None]
        # Raises the sampler's failure, if a harness's attempts have outlived it as errors.
        self.require_sampler: Callable[[], None] = lambda: None
        # The folder of an adapter that training continues.
        self.start_adapter: Path | None = None
        # In a qualification only: every group that has been played.
        self.groups: list[list[Rollout]] = []
        self.manifest = JobManifest(
            recipe=request.recipe.model_dump(mode="json"),
            recipe_digest=request.recipe.digest,
            mode=request.mode,
            settings=self.settings.model_dump(mode="json"),
            held_out=[task.id for task in tasks.held_out],
            grading_rules=GRADING_RULES,
            provenance=self._provenance(),
        )

    def play(
        self, tasks: Sequence[Task], harnesses: Sequence[Harness], attempts: int, temperature: float
    ) -> list[Rollout]:
        """A group of attempts at each task, in order. A group is played wholly in its task's harness."""
        groups: list[list[Rollout]] = [[] for _ in tasks]
        for harness in dict.fromkeys(harnesses):
            indices = [index for index, own in enumerate(harnesses) if own == harness]
            own_tasks = [tasks[index] for index in indices]
            for rollout in self.drivers[harness].play(own_tasks, attempts, self.decoding(temperature)):
                groups[indices[rollout.group]].append(replace(rollout, group=indices[rollout.group], harness=harness))
        if self.request.qualification:
            self.groups += groups
        return [rollout for group in groups for rollout in group]

    def decoding(self, temperature: float) -> Decoding:
        return Decoding(self.recipe.prompt.max_new_tokens, temperature, self.policy.stop_ids)

    def reporter(self, phase: Phase) -> PhaseReporter:
        return PhaseReporter(phase, self.settings.traces, replay_for(self.tasks.environment))

    def save_manifest(self) -> None:
        write_output(self.workspace.outputs, MANIFEST_PATH, self.manifest)

    def _provenance(self) -> dict[str, object]:
        hardware, trains = self.policy.hardware, self.request.trains
        return {
            "recipe_digest": self.request.recipe.digest,
            "model": self.recipe.model.model_dump(),
            "libraries": library_versions(),
            "source_digest": source_digest(),
            "hardware": {
                "name": hardware.name,
                "device": hardware.device,
                "dtype": hardware.dtype_name,
                "threads": hardware.threads,
                "processes": hardware.processes,
            },
            "seeds": {"held_out": SCORING_SEED, "training": self.settings.seed if trains else None},
            "task_sets": {
                "held_out": task_set_digest(self.tasks.held_out),
                "training": task_set_digest(self.tasks.training) if trains else None,
            },
            "sampler": self.sampler.name,
        }
