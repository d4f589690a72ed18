"""Supervised training before GRPO, and the score that it reaches. Its outputs are laid out like a small run's."""

import logging
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from transformers import TrainerControl, TrainerState, TrainingArguments

import heldout
from recipes.training import checkpoints
from recipes.training.adapters import sampling_with
from recipes.training.checkpointing import Checkpointing
from recipes.training.checkpoints import ADAPTER, ADAPTER_WEIGHTS, Checkpoint, SavedBaseline
from recipes.training.demonstrations import gather_examples, inherited_examples, rows_of
from recipes.training.files import SCRATCH, publish, sha256_of, write_output
from recipes.training.reporter import Event, PhaseReporter
from recipes.training.scoring import conditions, score
from recipes.training.session import Session
from recipes.training.supervised import RowTrainer, sft_config
from recipes.warm_start import DATASET_NAME, WARM_START_FOLDER, Example, WarmStart
from runs.protocol.manifest import SavedAdapter, Stage, WarmStartRecord
from runs.protocol.results import ResultRow
from runs.protocol.vocabulary import Outcome, Phase

logger = logging.getLogger(__name__)

ATTEMPTS = "attempts.json"


def train_warm_start(session: Session, plan: WarmStart) -> None:
    """Leaves the adapter that GRPO continues, and the policy's model as it found it."""
    folder, earlier = session.place.outputs / WARM_START_FOLDER, _earlier(session)
    examples = inherited_examples(session, plan, earlier / DATASET_NAME) if earlier else gather_examples(session, plan)
    _save_dataset(session, examples)
    start = checkpoints.last_whole_checkpoint(earlier) if earlier else None
    if earlier and start and start.folder == ADAPTER:
        logger.info("Warm start: taken over from run %s.", start.stages[-1].run_id)
        checkpoints.inherit_adapter(folder, earlier, start)
        session.manifest.stages = start.stages
    else:
        # Whatever else the earlier run left came from other weights than those that are trained now.
        session.place = replace(session.place, earlier=None)
        _train(session, plan, examples, start, earlier / start.folder if earlier and start else None)
        checkpoints.prune_checkpoints(folder, kept=1)
    shutil.rmtree(folder / SCRATCH)
    session.start_adapter = folder / ADAPTER
    session.save_manifest()


def score_warm_start(session: Session) -> None:
    """Like the baseline, but no attempt is reported: they belong to none of the three phases."""
    manifest, folder = session.manifest, session.place.outputs / WARM_START_FOLDER
    scored = SavedBaseline(
        run_id=manifest.stages[-1].run_id, task_ids=manifest.held_out, conditions=conditions(session), completions=[]
    )
    scored.completions = _inherited_attempts(session, scored) or _attempts(session)
    write_output(session.place.outputs, f"{WARM_START_FOLDER}/{ATTEMPTS}", scored)
    results = [
        ResultRow.model_validate(event | {"grading": event["grading"] | {"task": None}}) for event in scored.completions
    ]
    with (folder / DATASET_NAME).open("rb") as lines:
        examples = sum(1 for _ in lines)
    manifest.warm_start = WarmStartRecord(
        run_id=scored.run_id,
        examples=examples,
        dataset_sha256=sha256_of(folder / DATASET_NAME),
        adapter=SavedAdapter(path=f"{WARM_START_FOLDER}/{ADAPTER_WEIGHTS}", sha256=sha256_of(folder / ADAPTER_WEIGHTS)),
        conditions=scored.conditions,
        results=results,
    )
    session.save_manifest()
    passed, errors = (sum(row.outcome is outcome for row in results) for outcome in (Outcome.PASSED, Outcome.ERROR))
    logger.info("After the warm start: %d of %d attempts passed, with %d errors.", passed, len(results), errors)


def _earlier(session: Session) -> Path | None:
    """Its checkpoints are of use only with the dataset that they were trained on."""
    folder = session.place.earlier and session.place.earlier / WARM_START_FOLDER
    return folder if folder and (folder / DATASET_NAME).is_file() else None


def _save_dataset(session: Session, examples: list[Example]) -> None:
    draft = session.place.outputs / SCRATCH / DATASET_NAME
    with draft.open("wb") as file:
        file.writelines(example.line() for example in examples)
    publish(draft, session.place.outputs / WARM_START_FOLDER / DATASET_NAME)


def _train(
    session: Session, plan: WarmStart, examples: list[Example], start: Checkpoint | None, checkpoint: Path | None
) -> None:
    rows = [row for example in examples for row in rows_of(session.chat, example)]
    logger.info(
        "Warm start: %d conversations, with %d tokens to learn.", len(examples), sum(sum(row.loss_mask) for row in rows)
    )
    config = sft_config(
        session.policy, session.recipe, plan, session.settings.seed, session.place.outputs / SCRATCH / "sft"
    )
    trainer = RowTrainer(session.policy, session.recipe, rows, config, session.ranks)
    SupervisedSteps(session, examples, start).train(trainer, checkpoint)
    trainer.model.unload().eval()


class SupervisedSteps(Checkpointing):
    def __init__(self, session: Session, examples: list[Example], start: Checkpoint | None) -> None:
        super().__init__(session, start, session.place.outputs / WARM_START_FOLDER)
        # All of them from the first step on, since the order is shuffled.
        self._task_ids = sorted({example.task_id for example in examples})

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        if "loss" in logs:
            heldout.metrics({"warm_start_loss": logs["loss"]}, step=state.global_step)
            logger.info("Warm start, step %d of %d: loss %.3f.", state.global_step, state.max_steps, logs["loss"])

    def _stages(self, last_step: int) -> list[Stage]:
        start = self._start
        own = Stage(
            kind="supervised",
            run_id=self._session.place.run_id,
            first_step=start.step + 1 if start else 1,
            last_step=last_step,
            task_ids=self._task_ids,
        )
        return [*(start.stages if start else []), own]


class _Unreported(PhaseReporter):
    """Its attempts go into the manifest instead."""

    def started(self, *_: object) -> None:
        """Nothing is shown as in progress."""

    def _report(self, event: Event) -> ResultRow:
        return ResultRow.model_validate(event)


def _attempts(session: Session) -> list[Event]:
    with sampling_with(session, session.place.outputs / WARM_START_FOLDER / ADAPTER):
        return score(session, _Unreported(Phase.EVALUATION, session.settings.traces), step=None)


def _inherited_attempts(session: Session, wanted: SavedBaseline) -> list[Event] | None:
    if earlier := _earlier(session):
        with suppress(OSError, ValidationError):
            saved = SavedBaseline.model_validate_json((earlier / ATTEMPTS).read_bytes())
            if saved.model_copy(update={"completions": []}) == wanted:
                return saved.completions
    return None
