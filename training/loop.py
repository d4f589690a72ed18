"""The training phase, from the start or a checkpoint to a saved adapter, with each step's rollouts and metrics."""

import logging
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments

import heldout
from environments.episodes import Task
from recipes.definition import Recipe
from runs.protocol.manifest import SavedAdapter, Stage, ValidationPlan
from runs.protocol.vocabulary import Outcome, Phase
from training.checkpoints import (
    Checkpoint,
    Checkpointing,
    StepwiseTrainer,
    copy_trained,
    inherit_adapter,
    last_whole_checkpoint,
    save_checkpoint,
)
from training.distillation import Distiller
from training.hardware import sharing_cores
from training.policy import why_not_packable
from training.rollouts import Group, Rollout
from training.samplers.base import Weights
from training.samplers.choice import uses_vllm
from training.session import Harness, Session
from training.sharding import open_trainer
from training.trainer import RolloutTrainer
from training.validation import Validator
from training.workspace import SCRATCH, JobFailure, SamplerFailure, sha256_of

logger = logging.getLogger(__name__)


# The fields of TrainerState that a Python grader gets.
# Token counts are left out: the trainer is given blank rows, so they would be false.
TRAINER_STATE_FIELDS = (
    "global_step",
    "max_steps",
    "epoch",
    "num_train_epochs",
    "train_batch_size",
    "logging_steps",
    "save_steps",
)
# The key under which a checkpoint's TrainerState keeps what the loop needs to go on.
SAVED_STATE = "heldout"
# An environment or a judge that stays down would otherwise spend the whole limit, and teach nothing.
MAX_STEPS_OF_ERRORS = 5
TRAINER_METRICS = ("loss", "grad_norm", "learning_rate", "kl", "logprob_gap", "clip_ratio", "aux_loss")


def run_training(session: Session) -> list[dict[str, float]]:
    """Returns the metrics of each step taken, and leaves the policy's model without an adapter."""
    workspace, manifest = session.workspace, session.manifest
    start = _starting_point(session)
    reason = why_not_packable(session.policy.model.config)
    if session.recipe.distillation:
        reason = "Distillation runs on TRL's own forward pass."
    manifest.provenance |= {"update": "trl" if reason else "packed", "update_reason": reason}
    session.save_manifest()
    plan = session.request.validation
    steps = ValidatedSteps(session, start, plan) if plan else Steps(session, start)
    if workspace.earlier and start and start.folder == session.recipe.trainer.weights_folder:
        inherit_adapter(workspace.outputs, workspace.earlier, start)
    elif session.settings.sweep == "winner":
        raise JobFailure("The adapter that won the sweep is missing or damaged, and another would not be the winner.")
    else:
        _train(session, steps, workspace.earlier / start.folder if workspace.earlier and start else None)
    manifest.phases[Phase.TRAINING] = steps.reporter.record()
    if teacher := manifest.teachers.get("distillation"):
        shown = session.tasks.training[: manifest.stages[-1].last_step * session.recipe.trainer.prompts_per_step]
        teacher.task_ids = sorted({task.id for task in shown})
    weights = session.recipe.trainer.weights_path
    manifest.adapter = SavedAdapter(path=weights, sha256=sha256_of(workspace.outputs / weights))
    session.save_manifest()
    return steps.history


def _starting_point(session: Session) -> Checkpoint | None:
    if session.workspace.earlier is None:
        return None
    start = last_whole_checkpoint(session.workspace.earlier)
    if start is None:
        logger.info("There is no whole checkpoint to resume from, so training starts from the beginning.")
        return None
    logger.info("Resuming from the checkpoint after step %d.", start.step)
    session.manifest.stages = start.stages
    session.manifest.provenance["resumed_after_step"] = start.step
    return start


def open_rollout_trainer(session: Session, recipe: Recipe, **options: Any) -> StepwiseTrainer:
    if teacher := session.workspace.teachers.get("distillation"):
        return open_trainer(Distiller, session.policy, recipe, teacher=teacher.folder, **options)
    # In process, the sampler differs only by rounding, and that depends on what else is in its batch.
    corrects = uses_vllm(session.policy.hardware.device)
    return open_trainer(RolloutTrainer, session.policy, recipe, corrects=corrects, **options)


def _train(session: Session, steps: "Steps", checkpoint: Path | None) -> None:
    folder, settings = session.workspace.outputs / SCRATCH / "trainer", session.settings
    options = {"steps": settings.steps, "collect": steps.collect, "seed": settings.seed, "folder": folder}
    trainer = open_rollout_trainer(session, session.recipe, start=session.start_adapter, **options)
    cores = sharing_cores(session.policy.hardware) if session.recipe.trainer.max_staleness else nullcontext()
    try:
        with cores, suppress(_NoStepLeft):
            steps.train(trainer, checkpoint)
    finally:
        # Steps that will not be taken may have begun their rollouts.
        session.cancel()
    trainer.release()


class Steps(Checkpointing):
    """Each step's rollouts begin `max_staleness` steps before it, so none is ever too old, and none is thrown away."""

    def __init__(self, session: Session, start: Checkpoint | None) -> None:
        super().__init__(session, start, session.workspace.outputs)
        # The stages of training before this run's first step.
        self._earlier_stages = list(session.manifest.stages)
        self._began = self._waited = self._sampler_idle = 0.0
        self._started: dict[int, Future[list[list[Rollout]]]] = {}
        self._trainer_state: dict[str, Any] = {}
        self._tokens = 0
        turns = {name: cycle(session.harnesses(name, "training")) for name in session.recipes}
        self._harness_order = [next(turns[task.environment]) for task in session.tasks.training]
        self._health: dict[str, float] = {}
        self._errors_in_a_row: list[str] = []
        self.reporter = session.reporter(Phase.TRAINING)
        # The metrics of each step that this run has taken.
        self.history: list[dict[str, float]] = []

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._tokens = state.stateful_callbacks.get(SAVED_STATE, {}).get("tokens", 0)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.stateful_callbacks[SAVED_STATE] = {"tokens": self._tokens}
        super().on_step_end(args, state, control)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._trainer_state = {name: getattr(state, name) for name in TRAINER_STATE_FIELDS}

    def collect(self, model: Weights, step: int) -> list[Rollout]:
        session, settings = self._session, self._session.recipe.trainer
        if len(self._errors_in_a_row) >= MAX_STEPS_OF_ERRORS:
            cause = self._errors_in_a_row[-1]
            raise SamplerFailure(f"Every attempt of the last {MAX_STEPS_OF_ERRORS} steps was an error. {cause}")
        self._began, self._sampler_idle = time.monotonic(), session.workers.sampler_idle_seconds()
        self.reporter.started(self._tasks(step), self._harnesses(step), settings.samples_per_prompt, step)
        session.sampler.load_weights(model, step - 1)
        for later in range(step, min(step + settings.max_staleness, session.settings.steps) + 1):
            if later not in self._started:
                self._started[later] = session.start(self._groups(later), self._harnesses(later))
        rollouts = session.wait_for(self._started.pop(step))
        self._waited = time.monotonic() - self._began
        if self.stop_requested and any(rollout.judgement.outcome is Outcome.ERROR for rollout in rollouts):
            # The signal reaches the environment's processes too. The run that resumes this one takes the step again.
            raise SamplerFailure("The stop broke off this step's attempts.")
        if session.settings.random_rewards:
            coin = random.Random(f"{session.settings.seed}:{step}")
            rollouts = _with_rewards(rollouts, (coin.getrandbits(1) for _ in rollouts))
        self.reporter.completed(rollouts, step)
        is_graded = any(rollout.judgement.outcome is not Outcome.ERROR for rollout in rollouts)
        self._errors_in_a_row = [] if is_graded else [*self._errors_in_a_row, rollouts[0].judgement.reason]
        self._health = health_of(rollouts, step)
        self._tokens += sum(len(row.token_ids) for rollout in rollouts for row in rollout.rows)
        if not session.request.qualification:
            return rollouts
        session.trained_groups += session.groups[-settings.prompts_per_step :]
        if step == session.settings.steps and not (
            session.recipe.distillation or _has_contrast(session.trained_groups)
        ):
            logger.info("No group has had a better and a worse attempt, so made-up rewards test the update.")
            session.manifest.provenance["made_up_rewards_in_step"] = step
            return _with_rewards(rollouts, cycle((0, 1)))
        return rollouts

    def _tasks(self, step: int) -> list[Task]:
        per_step = self._session.recipe.trainer.prompts_per_step
        return self._session.tasks.training[(step - 1) * per_step : step * per_step]

    def _harnesses(self, step: int) -> list[Harness]:
        per_step = self._session.recipe.trainer.prompts_per_step
        return self._harness_order[(step - 1) * per_step : step * per_step]

    def _groups(self, step: int) -> list[Group]:
        settings, seed = self._session.recipe.trainer, f"{self._session.settings.seed}:{step}"
        attempts, temperature, top_p = settings.samples_per_prompt, settings.temperature, settings.top_p
        return [
            Group(task, attempts, temperature, f"{seed}:{number}", top_p, self._trainer_state)
            for number, task in enumerate(self._tasks(step))
        ]

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        if "loss" not in logs:
            return
        metrics = {name: logs[name] for name in TRAINER_METRICS if logs.get(name) is not None}
        metrics |= self._health | {"num_tokens": self._tokens, "step_seconds": time.monotonic() - self._began}
        seconds, workers = metrics["step_seconds"], self._session.workers
        metrics["trainer_idle_share"] = self._waited / seconds
        metrics["sampler_idle_share"] = min((workers.sampler_idle_seconds() - self._sampler_idle) / seconds, 1)
        self.history.append(metrics)
        heldout.metrics(metrics, step=state.global_step, phase=Phase.TRAINING)
        reward = f"mean reward {metrics['reward']:.3f}" if "reward" in metrics else "every attempt was an error"
        logger.info("Step %d of %d: %s, %.1f s.", state.global_step, state.max_steps, reward, metrics["step_seconds"])

    def _stages(self, last_step: int) -> list[Stage]:
        session, done = self._session, self._start.step if self._start else 0
        per_step = session.recipe.trainer.prompts_per_step
        own = Stage(
            kind="resumed" if self._start else "distillation" if session.recipe.distillation else "grpo",
            run_id=session.workspace.run_id,
            first_step=done + 1,
            last_step=last_step,
            task_ids=list({task.id: None for task in session.tasks.training[done * per_step : last_step * per_step]}),
        )
        return [*self._earlier_stages, own]


class _NoStepLeft(Exception):
    """Ends a trainer before its first step, which no callback can ask for."""


class ValidatedSteps(Steps):
    """Training ends when the last validation is done, and its result is the weights that validation chose."""

    def __init__(self, session: Session, start: Checkpoint | None, plan: ValidationPlan) -> None:
        super().__init__(session, start)
        self._validator = Validator(session, plan, start)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        """A stop may have come between a step and its validation."""
        super().on_train_begin(args, state, control)
        if self._validate(parts["model"], state.global_step):
            self._ship(state.global_step, self._earlier_stages)
            raise _NoStepLeft

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **parts: Any
    ) -> None:
        """Here, a step's metrics are reported and its checkpoint is still to come."""
        super().on_log(args, state, control, logs)
        if "loss" in logs and self._validate(parts["model"], state.global_step):
            control.should_save = control.should_training_stop = True

    def _validate(self, model: Weights, step: int) -> bool:
        """If one is due. Returns whether training is over."""
        if step == self._validator.selection.next_step and not self.stop_requested:
            self._validator.validate(model, step, lambda: self.stop_requested)
        return self._validator.selection.next_step is None

    def _save(self, model: Weights, written: Path, state: TrainerState, stages: list[Stage]) -> None:
        if self._validator.selection.next_step is None:
            self._ship(state.global_step, stages)
        else:
            save_checkpoint(self._folder, written, state.global_step, stages, self._validator.files)

    def _ship(self, step: int, stages: list[Stage]) -> None:
        folder, validator = self._session.recipe.trainer.weights_folder, self._validator
        last = Checkpoint(step=step, stages=stages, folder=folder, sha256={}, needs=validator.results)
        copy_trained(self._folder, validator.chosen_folder, last)


def _with_rewards(rollouts: list[Rollout], values: Iterator[int]) -> list[Rollout]:
    """Outcomes stay true, and errors stay without a reward."""
    rewards = [None if each.judgement.reward is None else float(next(values)) for each in rollouts]
    pairs = zip(rollouts, rewards, strict=True)
    return [replace(rollout, judgement=replace(rollout.judgement, reward=reward)) for rollout, reward in pairs]


def _has_contrast(groups: list[list[Rollout]]) -> bool:
    return any(len({rollout.judgement.reward for rollout in group} - {None}) > 1 for group in groups)


def health_of(rollouts: list[Rollout], step: int) -> dict[str, float]:
    """Errors are left out, so a step of nothing but errors has no metrics."""
    rewards: dict[int, list[float]] = defaultdict(list)
    by_environment: dict[str | None, list[float]] = defaultdict(list)
    for rollout in rollouts:
        if rollout.judgement.reward is not None:
            by_environment[rollout.task.environment].append(rollout.judgement.reward)
            rewards[rollout.group].append(rollout.judgement.reward)
    played = [rollout for rollout in rollouts if rollout.rows]
    rows = [row for rollout in played for row in rollout.rows]
    sampled = [logprob for row in rows for logprob, own in zip(row.logprobs, row.loss_mask, strict=True) if own]
    if not (rewards and sampled):
        return {}
    return {
        "reward": fmean(reward for group in rewards.values() for reward in group),
        "no_contrast_share": fmean(len(set(group)) == 1 for group in rewards.values()),
        "truncation_rate": fmean(each.cut_off for each in played),
        "completion_length": len(sampled) / len(played),
        "turns": sum(len(row.prompt_lengths) for row in rows) / len(played),
        # The mean negative log-probability of sampled tokens estimates the entropy, whatever the sampler.
        "entropy": -fmean(sampled),
        "tokens_per_second": len(sampled) / max(each.seconds for each in played),
        "staleness": fmean(step - 1 - (each.policy_version or 0) for each in played),
        **{f"reward_by_environment/{name}": fmean(own) for name, own in by_environment.items() if name},
    }
