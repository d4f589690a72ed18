"""Scores checkpoints on the validation tasks during training, and keeps the weights that are to be shipped."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from runs.evidence.selection import Selection
from runs.evidence.sides import Side
from runs.evidence.wording import choice_text, counted, interval_text, score_text
from runs.protocol.events import TRACE_FIELDS
from runs.protocol.manifest import ResultRow, SelectionRecord, ValidationPlan
from runs.protocol.vocabulary import Phase
from training.checkpoints import BEST, CHECKPOINTS, KEPT, Checkpoint, prune_checkpoints
from training.reporter import Event, PhaseReporter
from training.samplers.base import Weights
from training.scoring import scored_batches
from training.session import Session
from training.weights import save_weights
from training.workspace import SCRATCH, SamplerFailure, publish, sha256_of, write_output

logger = logging.getLogger(__name__)


class SavedValidation(BaseModel):
    """A run that resumes this one reports these again, so that its evidence is whole by itself."""

    step: int
    completions: list[Event]
    # Only if the weights were kept.
    weights_sha256: str | None = None


class Validator:
    def __init__(self, session: Session, plan: ValidationPlan, start: Checkpoint | None) -> None:
        self._session, self._outputs = session, session.workspace.outputs
        self._reporter = PhaseReporter(Phase.VALIDATION, session.settings.traces)
        self._record = SelectionRecord(task_ids=[])
        self.selection = Selection(plan, session.settings.steps)
        # The hashes of the saved validations, and of the files of the weights that are kept, by path.
        self.results: dict[str, str] = {}
        self._weights: dict[str, str] = {}
        if start and session.workspace.earlier:
            self._inherit(session.workspace.earlier, start)

    @property
    def files(self) -> dict[str, str]:
        """What a checkpoint that is saved now needs in order to be resumed."""
        return self.results | self._weights

    @property
    def chosen_folder(self) -> Path:
        return self._outputs / f"{BEST}{self.selection.chosen}"

    def validate(self, model: Weights, step: int, is_stopping: Callable[[], bool]) -> None:
        session, completions = self._session, []
        session.sampler.load_weights(model, step)
        for batch in scored_batches(session, self._reporter, step, session.tasks.validation):
            if is_stopping():
                # The signal may have caused errors. The run that resumes this one validates the step again.
                raise SamplerFailure("The stop broke off this step's validation.")
            completions += [{name: each[name] for name in each if name not in TRACE_FIELDS} for each in batch]
        saved, selection = SavedValidation(step=step, completions=completions), self.selection
        point = selection.add(step, Side(map(ResultRow.model_validate, completions)))
        measure = selection.summary().measure
        score, interval = score_text(point.score, measure), interval_text(point.interval, measure)
        logger.info("Validation after step %d: %s (%s) on %s.", step, score, interval, counted(point.tasks, "task"))
        is_best = selection.plan.keep == "best" and selection.best == step
        if selection.chosen == step and (is_best or selection.next_step is None):
            saved.weights_sha256 = self._keep(model)
        write_output(self._outputs, path := f"{CHECKPOINTS}/validation-{step}.json", saved)
        self.results[path] = sha256_of(self._outputs / path)
        self._note(saved)
        if selection.next_step is None:
            logger.info("%s", choice_text(selection.summary()).replace(" met the", " meets the"))

    def _keep(self, model: Weights) -> str:
        session, draft, folder = self._session, self._outputs / SCRATCH / "best", self.chosen_folder
        save_weights(model, draft, session.policy, session.recipe.model)
        publish(draft, folder)
        self._weights = {str(path.relative_to(self._outputs)): sha256_of(path) for path in folder.iterdir()}
        prune_checkpoints(self._outputs, KEPT, self._weights)
        weights = folder / Path(session.recipe.trainer.weights_path).name
        return self._weights[str(weights.relative_to(self._outputs))]

    def _inherit(self, earlier: Path, start: Checkpoint) -> None:
        for path, digest in start.needs.items():
            (draft := self._outputs / SCRATCH / "inherited").parent.mkdir(exist_ok=True)
            publish(shutil.copyfile(earlier / path, draft), self._outputs / path)
            (self._weights if path.startswith(BEST) else self.results)[path] = digest
        for path in self.results:
            saved = SavedValidation.model_validate_json((self._outputs / path).read_bytes())
            self._reporter.report(saved.completions)
            self.selection.add(saved.step, Side(map(ResultRow.model_validate, saved.completions)))
            self._note(saved)

    def _note(self, saved: SavedValidation) -> None:
        manifest = self._session.manifest
        self._record.task_ids = list(dict.fromkeys(each["task_id"] for each in saved.completions))
        if saved.weights_sha256:
            self._record.weights[saved.step] = saved.weights_sha256
        manifest.selection, manifest.phases[Phase.VALIDATION] = self._record, self._reporter.record()
