"""The state that the phases of one job share."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from environments.episodes import Task
from environments.graders.judge import Judge
from environments.host.client import HostedEnvironment
from environments.splits import SCORING_SEED, task_set_digest
from recipes.compile import JobRequest
from recipes.runtime import library_versions, source_digest
from runs.protocol.endpoints import CONCURRENCY, LimitReached
from runs.protocol.manifest import GRADING_RULES, MANIFEST_PATH, JobManifest
from runs.protocol.vocabulary import Outcome, Phase
from training.chat import Chat
from training.episodes import EpisodeDriver, TokenPolicy
from training.policy import Policy
from training.reporter import PhaseReporter, replay_for
from training.rollouts import Driver, Group, Rollout
from training.samplers.base import Decoding, Sampler
from training.task_plan import TaskPlan
from training.workers import RolloutWorkers
from training.workspace import SamplerFailure, Workspace, write_output

logger = logging.getLogger(__name__)

# A harness's name, or None for the environment's own episodes.
Harness = str | None
# Scores appear a batch at a time. A GPU needs large batches, and finishes them quickly.
BATCH = {"cpu": 32, "cuda": 256}


class BaseSession:
    """What needs no model of the job's own. It is all that a comparison of two endpoints has."""

    def __init__(
        self, request: JobRequest, workspace: Workspace, tasks: TaskPlan, sampler: Sampler | None = None
    ) -> None:
        self.request, self.workspace, self.tasks = request, workspace, tasks
        self.batch = BATCH["cpu"]
        self.recipe, self.settings = request.tuned_recipe, request.settings
        self.workers = RolloutWorkers(sampler)
        # These two are by the name of the environment. `recipe` is the first one's.
        self.recipes = request.scored_recipes()
        self.episodes: dict[str | None, EpisodeDriver] = {}
        # Those of harnesses, by name.
        self.drivers: dict[Harness, Driver] = {}
        self._judging = ThreadPoolExecutor(CONCURRENCY)
        # In a qualification only: every group that has been played, and those of them that were trained on.
        self.groups: list[list[Rollout]] = []
        self.trained_groups: list[list[Rollout]] = []
        self.manifest = JobManifest(
            recipe=request.recipe.model_dump(mode="json"),
            recipe_digest=request.recipe.digest,
            mode=request.mode,
            settings=self.settings.model_dump(mode="json"),
            held_out=[task.id for task in tasks.held_out],
            environments={
                name: [task.id for task in tasks.held_out if task.environment == name] for name in self.recipes if name
            },
            grading_rules=GRADING_RULES,
            provenance=self._provenance(),
        )

    def play(
        self, tasks: Sequence[Task], harnesses: Sequence[Harness], attempts: int, temperature: float
    ) -> Iterator[list[Rollout]]:
        """A group of attempts at each task, with the weights that the sampler has. They come together and in order.

        Where tokens may be paid for, each group comes as soon as it ends, so that a stop at the limit leaves it saved.
        """
        groups = [Group(task, attempts, temperature, f":{task.id}") for task in tasks]
        is_paid = self.request.endpoints or any(grader.judges for grader in self.recipe.graders)
        size = 1 if is_paid else len(groups)
        started = [self.start(groups[at : at + size], harnesses[at : at + size]) for at in range(0, len(groups), size)]
        return map(self.wait_for, as_completed(started))

    def start(self, groups: Sequence[Group], harnesses: Sequence[Harness]) -> Future[list[list[Rollout]]]:
        """Returns at once. A group is played wholly in its harness."""

        async def play_all() -> list[list[Rollout]]:
            return await asyncio.gather(*map(self._play_group, range(len(groups)), groups, harnesses))

        return self.workers.submit(play_all())

    def wait_for(self, started: Future[list[list[Rollout]]]) -> list[Rollout]:
        try:
            groups = started.result()
        except LimitReached as limit:
            self.cancel()
            raise SamplerFailure(str(limit)) from None
        except BaseException:
            self.cancel()
            raise
        if self.request.qualification:
            self.groups += groups
        rollouts = [rollout for group in groups for rollout in group]
        for reason in {each.judgement.reason for each in rollouts if each.judgement.outcome is Outcome.ERROR}:
            logger.warning("An attempt ended in an error. %s", reason)
        return rollouts

    def cancel(self) -> None:
        """Ends every rollout that is under way, and frees what it held."""
        if self.workers.finish(cancel=True):
            for driver in (*self.episodes.values(), *self.drivers.values()):
                driver.abandon()

    def close(self) -> None:
        self.workers.close()
        self._judging.shutdown(wait=False, cancel_futures=True)

    def driver_for(self, task: Task, harness: Harness) -> Driver:
        return self.drivers[harness] if harness else self.episodes[task.environment]

    def harnesses(self, environment: str | None, purpose: Literal["training", "evaluation"]) -> Sequence[Harness]:
        plan = self.recipes[environment].harnesses
        return getattr(plan, purpose) if plan else [None]

    async def _play_group(self, number: int, group: Group, harness: Harness) -> list[Rollout]:
        """Every rollout of every phase passes through here."""
        rollouts = await self.driver_for(group.task, harness).play(group)
        if judge := self.judge_for(group.task):
            run = asyncio.get_running_loop().run_in_executor
            rollouts = await asyncio.gather(*(run(self._judging, each.judged_by, judge) for each in rollouts))
        return [replace(rollout, group=number, harness=harness) for rollout in rollouts]

    def judge_for(self, task: Task) -> Judge | None:
        grader = self.recipes[task.environment].grader
        if not grader.judges:
            return None
        # A sweep chooses by its scores, so those must not come from the judge that will test its choice.
        return Judge(grader, self.workspace.judges, task.id in self._held_out and not self.request.scores_validation)

    @cached_property
    def _held_out(self) -> set[str]:
        return set(self.manifest.held_out)

    def reporter(self, phase: Phase) -> PhaseReporter:
        return PhaseReporter(phase, self.settings.traces, replay_for(self.tasks.environments, self.workers.finish))

    def save_manifest(self) -> None:
        write_output(self.workspace.outputs, MANIFEST_PATH, self.manifest)

    def _provenance(self) -> dict[str, object]:
        trains = self.request.trains
        return {
            "recipe_digest": self.request.recipe.digest,
            "model": self.recipe.model.model_dump(),
            "libraries": library_versions(),
            "source_digest": source_digest(),
            "seeds": {"held_out": SCORING_SEED, "training": self.settings.seed if trains else None},
            "task_sets": {
                "held_out": task_set_digest(self.tasks.held_out),
                "training": task_set_digest(self.tasks.training) if trains else None,
                **({"validation": task_set_digest(self.tasks.validation)} if self.tasks.validation else {}),
            },
        }


class Session(BaseSession):
    """With the job's own model."""

    def __init__(
        self, request: JobRequest, workspace: Workspace, tasks: TaskPlan, policy: Policy, sampler: Sampler
    ) -> None:
        super().__init__(request, workspace, tasks, sampler)
        self.policy, self.sampler, hardware = policy, sampler, policy.hardware
        self.batch = BATCH[hardware.device] * hardware.processes
        # `chat` and `driver` are the first environment's.
        self.chats = {name: policy.chat(recipe.prompt) for name, recipe in self.recipes.items()}
        self.episodes = {name: self._open_driver(tasks.environments[name], chat) for name, chat in self.chats.items()}
        self.chat, self.driver = next(zip(self.chats.values(), self.episodes.values(), strict=True))
        # The folder of an adapter that training continues.
        self.start_adapter: Path | None = None
        self.manifest.provenance |= {
            "hardware": {
                "name": hardware.name,
                "device": hardware.device,
                "dtype": hardware.dtype_name,
                "threads": hardware.threads,
                "processes": hardware.processes,
            },
            "sampler": self.sampler.name,
            "chat_format": self.chat.format,
            **({"modalities": list(policy.encoder.processor.placeholders)} if policy.encoder else {}),
        }

    def token_policy(self, chat: Chat) -> TokenPolicy:
        return TokenPolicy(chat, self.workers, self.policy.stop_ids, min(self.policy.context, self.sampler.context))

    def decoding(self, temperature: float) -> Decoding:
        return Decoding(self.recipe.prompt.max_new_tokens, temperature, self.policy.stop_ids, 1, self.chat.stop_text)

    def _open_driver(self, environment: HostedEnvironment, chat: Chat) -> EpisodeDriver:
        environment.tokenize = lambda text: chat.reply_ids({"role": "assistant", "content": text})
        return EpisodeDriver(environment, self.token_policy(chat))
