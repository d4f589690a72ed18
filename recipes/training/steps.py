"""What happens around each training step: its rollouts, its figures, and its checkpoint."""

import logging
import random
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from typing import Any

from peft import PeftModel
from transformers import TrainerControl, TrainerState, TrainingArguments

import heldout
from environments.episodes import Task
from recipes.training.checkpointing import Checkpointing
from recipes.training.checkpoints import Checkpoint
from recipes.training.failure import SamplerFailure
from recipes.training.health import has_contrast, health_of
from recipes.training.reporter import Outcome
from recipes.training.rollouts import Rollout
from recipes.training.session import Session
from runs.protocol.manifest import Stage
from runs.protocol.vocabulary import Phase

logger = logging.getLogger(__name__)

# Its counts of tokens are left out: the trainer is given blank rows, so they would be false.
GRADERS_STATE = (
    "global_step",
    "max_steps",
    "epoch",
    "num_train_epochs",
    "train_batch_size",
    "logging_steps",
    "save_steps",
)


class Steps(Checkpointing):
    def __init__(self, session: Session, start: Checkpoint | None) -> None:
        super().__init__(session, start, session.place.outputs)
        # What the weights have been through before this run's first step.
        self._earlier_stages = list(session.manifest.stages)
        self._began = 0.0
        self._trainer_state: dict[str, Any] = {}
        self._health: dict[str, float] = {}
        self.reporter = session.reporter(Phase.TRAINING)
        # The figures of each step that this run has taken.
        self.history: list[dict[str, float]] = []

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._trainer_state = {name: getattr(state, name) for name in GRADERS_STATE}

    def collect(self, model: PeftModel, step: int, tasks: list[Task]) -> list[Rollout]:
        session, settings = self._session, self._session.recipe.trainer
        self._began = time.monotonic()
        names = session.training_harnesses
        harnesses = [names[((step - 1) * len(tasks) + group) % len(names)] for group in range(len(tasks))]
        self.reporter.started(tasks, harnesses, settings.samples_per_prompt, step)
        session.sampler.use_adapter(model)
        session.driver.trainer_state = self._trainer_state
        rollouts = session.play(tasks, harnesses, settings.samples_per_prompt, settings.temperature)
        session.driver.trainer_state = None
        seconds = time.monotonic() - self._began
        if self.stop_requested and any(rollout.judgement.outcome is Outcome.ERROR for rollout in rollouts):
            # The signal reaches the environment's processes too. The run that resumes this one takes the step again.
            raise SamplerFailure("The stop broke off this step's attempts.")
        if session.settings.random_rewards:
            coin = random.Random(f"{session.settings.seed}:{step}")
            rollouts = _with_rewards(rollouts, (coin.getrandbits(1) for _ in rollouts))
        self.reporter.completed(rollouts, step, seconds)
        self._health = health_of(rollouts, seconds)
        if session.request.qualification and step == session.settings.steps and not has_contrast(session.groups):
            logger.info("No group has had a better and a worse attempt, so made-up rewards test the update.")
            session.manifest.provenance["made_up_rewards_in_step"] = step
            return _with_rewards(rollouts, cycle((0, 1)))
        return rollouts

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        if "loss" not in logs:
            return
        figures = {
            name: logs[name] for name in ("loss", "grad_norm", "kl", "logprob_gap") if logs.get(name) is not None
        }
        figures |= self._health | {"step_seconds": time.monotonic() - self._began}
        self.history.append(figures)
        heldout.metrics(figures, step=state.global_step, phase=Phase.TRAINING)
        reward = f"mean reward {figures['reward']:.3f}" if "reward" in figures else "every attempt was an error"
        logger.info("Step %d of %d: %s, %.1f s.", state.global_step, state.max_steps, reward, figures["step_seconds"])

    def _stages(self, last_step: int) -> list[Stage]:
        session, done = self._session, self._start.step if self._start else 0
        per_step = session.recipe.trainer.prompts_per_step
        own = Stage(
            kind="resumed" if self._start else "grpo",
            run_id=session.place.run_id,
            first_step=done + 1,
            last_step=last_step,
            task_ids=list({task.id: None for task in session.tasks.training[done * per_step : last_step * per_step]}),
        )
        return [*self._earlier_stages, own]


def _with_rewards(rollouts: list[Rollout], values: Iterator[int]) -> list[Rollout]:
    """Outcomes stay true, and errors stay without a reward."""
    rewards = [None if each.judgement.reward is None else float(next(values)) for each in rollouts]
    pairs = zip(rollouts, rewards, strict=True)
    return [replace(rollout, judgement=replace(rollout.judgement, reward=reward)) for rollout, reward in pairs]
