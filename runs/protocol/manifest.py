"""A managed job's record of what it did. The job rewrites it as it goes, and the evidence check verifies it."""

import hashlib
from typing import Any, Literal

from pydantic import BaseModel, Field

from runs.protocol.events import Grading, Usage
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Outcome, Phase

MANIFEST_PATH = "manifest.json"
# Goes up with any change that may give a reply or a saved answer another grade.
GRADING_RULES = 2


class ResultRow(BaseModel):
    """One attempt, as evidence holds it."""

    phase: Phase
    task_id: str
    attempt: int = 1
    step: int | None = None
    harness: str | None = None
    environment: str | None = Field(None, exclude_if=lambda value: value is None)
    group: str | None = None
    source: str | None = None
    # None while the attempt is unfinished.
    outcome: Outcome | None = None
    reward: float | None = None
    grading: Grading | None = None
    usage: Usage | None = None


def reply_digest(reply: Any) -> str:
    return hashlib.sha256(reply.encode()).hexdigest() if isinstance(reply, str) else digest_of(reply)


class ResultsDigest:
    """The sum of the rows' SHA-256 hashes, modulo 2^256, so that neither order nor count needs memory."""

    def __init__(self) -> None:
        self.attempts = 0
        self._sum = 0

    def add(self, row: ResultRow) -> None:
        grading = row.grading or Grading()
        # The reward goes in as text of 17 significant digits, which other languages can reproduce exactly.
        reward = None if row.reward is None else f"{row.reward + 0.0:.16e}"
        identity = [row.phase, row.task_id, row.attempt, row.step, row.harness, row.group]
        if row.environment is not None:
            identity.append(row.environment)
        judged = [grading.task, grading.expected, grading.answer, grading.truncated, grading.reply_sha256]
        self._sum = (self._sum + int(digest_of([*identity, row.outcome, reward, *judged]), 16)) % 2**256
        self.attempts += 1

    def hexdigest(self) -> str:
        return f"{self._sum:064x}"


class Conditions(BaseModel):
    """Everything but the weights that can change a held-out score."""

    prompt: dict[str, Any]
    decoding: dict[str, Any]
    grader: dict[str, Any]
    attempts_per_task: int = 1
    harnesses: list[str] = []
    # In a mix, each environment's own. The fields above are then those of the first.
    environments: dict[str, "Conditions"] = Field({}, exclude_if=lambda value: not value)


class ReplayRecord(BaseModel):
    """A phase's episodes, played again with the same replies in a new process."""

    replayed: int = 0
    # The attempts that were judged and not replayed, and why not.
    not_replayed: int = 0
    reason: str | None = None
    # A `ResultsDigest` of the phase, with each outcome and reward as replay gave it.
    results_digest: str
    # Some of the tasks on which replay disagreed.
    differing: list[str] = []


class Serving(BaseModel, allow_inf_nan=False):
    """Who answered a phase of a comparison with an endpoint, at what cost and how fast."""

    model: str
    # For an endpoint: the model as its server names it, and the server.
    served: str | None = None
    url: str | None = None
    attempts: int = Field(ge=1, lt=2**63)
    errors: int
    # In dollars: an endpoint's tokens, or the worker's time.
    cost: float = Field(ge=0)
    # Some usage was not reported, so those requests count at the most that they could have cost.
    cost_is_bound: bool = False
    prompt_tokens: int | None
    completion_tokens: int | None
    # Over the attempts that had a reply.
    median_seconds: float | None
    p95_seconds: float | None
    own_temperature: bool = False


class PhaseRecord(BaseModel):
    """Written when a phase is complete. `results_digest` is a `ResultsDigest` of the attempts this run reported."""

    attempts: int
    results_digest: str
    # These three describe baseline and evaluation only.
    task_ids: list[str] = []
    conditions: Conditions | None = None
    # Of the weights file, hashed as it was loaded. None for the base model.
    adapter_sha256: str | None = None
    # None where the evidence check can grade the saved answers again by itself.
    replay: ReplayRecord | None = Field(None, exclude_if=lambda value: value is None)
    serving: Serving | None = Field(None, exclude_if=lambda value: value is None)


class Stage(BaseModel):
    """One stretch of training that the weights have been through, in this run or one that it resumes."""

    kind: Literal["supervised", "grpo", "distillation", "resumed"]
    run_id: str
    first_step: int
    last_step: int
    task_ids: list[str]


class SavedAdapter(BaseModel):
    path: str
    sha256: str


class WarmStartRecord(BaseModel):
    """The weights between supervised training and GRPO. Their attempts belong to no phase, so they are kept here."""

    # The run that trained them: this one, or one that it resumes.
    run_id: str
    examples: int
    dataset_sha256: str
    adapter: SavedAdapter
    conditions: Conditions
    # Without the text of the tasks, which the baseline has.
    results: list[ResultRow]


TaughtStage = Literal["warm_start", "distillation"]


class RolloutCounts(BaseModel, allow_inf_nan=False):
    """What became of a teacher's attempts, in this run and those that it resumes."""

    tried: int = Field(ge=0)
    errors: int = Field(ge=0)
    passed: int = Field(ge=0)
    # Those that passed and fit the student's context.
    kept: int = Field(ge=0)
    # In dollars, of an endpoint's replies. As in `Serving`, it may be a bound.
    cost: float | None = None
    cost_is_bound: bool = False

    @property
    def cost_text(self) -> str:
        return "" if self.cost is None else f"{'at most ' * self.cost_is_bound}${self.cost:,.4f} in tokens"


class Teacher(BaseModel):
    # As the recipe names it.
    model: str
    # An endpoint's model, as its server names it.
    served: str | None = None
    # Of a folder's files.
    digest: str | None = None
    # None in distillation, where the rollouts are the student's.
    rollouts: RolloutCounts | None = None

    @property
    def label(self) -> str:
        return f"{self.model} ({self.served})" if self.served else self.model.partition("@")[0]


class TeacherRecord(Teacher):
    # All that it was given, whether or not it passed them.
    task_ids: list[str] = []


class CandidateRecord(BaseModel):
    """A checkpoint that was trained elsewhere, as the job loaded it."""

    id: str
    revision: str | None = None
    kind: Literal["adapter", "model", "endpoint"]
    # The SHA-256 of each file, by name. The evaluation's `adapter_sha256` is the digest of this mapping.
    files: dict[str, str]


class ValidationPlan(BaseModel, extra="forbid", frozen=True):
    """A recipe's `[validation]`."""

    every: int = Field(default=10, ge=1, le=100_000, title="Steps between validations")
    tasks: int = Field(default=64, ge=1, le=100_000, title="Validation tasks", description="Of each environment.")
    keep: Literal["best", "last"] = Field(
        default="best",
        title="Checkpoint to keep",
        json_schema_extra={"x-labels": {"best": "The best on validation", "last": "The last"}},
    )
    patience: int | None = Field(
        default=None, ge=1, le=100_000, title="Patience", description="Stop after so many validations with no gain."
    )


class SelectionRecord(BaseModel):
    task_ids: list[str]
    # The hash of the weights that were validated at each step, as `adapter_sha256` gives it.
    weights: dict[int, str] = {}


class JobManifest(BaseModel):
    recipe: dict[str, Any]
    recipe_digest: str
    mode: Literal["train_and_compare", "evaluate"]
    settings: dict[str, Any]
    # The plan, fixed before the first attempt. A task's id is a hash of its content.
    held_out: list[str]
    # In a mix, the same by the name of the environment.
    environments: dict[str, list[str]] = Field({}, exclude_if=lambda value: not value)
    selection: SelectionRecord | None = Field(None, exclude_if=lambda value: value is None)
    # The version that graded the attempts. The first wrote no number.
    grading_rules: int = 1
    phases: dict[Phase, PhaseRecord] = {}
    stages: list[Stage] = []
    adapter: SavedAdapter | None = None
    warm_start: WarmStartRecord | None = Field(None, exclude_if=lambda value: value is None)
    teachers: dict[TaughtStage, TeacherRecord] = Field({}, exclude_if=lambda value: not value)
    candidate: CandidateRecord | None = Field(None, exclude_if=lambda value: value is None)
    # Model revision, library versions, hardware, seeds, task-set hashes, and which sampler and update ran.
    provenance: dict[str, Any] = {}

    @property
    def is_part_of_sweep(self) -> bool:
        """Its baseline or an arm, which are scored on validation tasks. Only the winner meets the held-out ones."""
        return self.settings.get("sweep") in ("baseline", "arm")

    def judges(self) -> set[tuple[str, str]]:
        """Of each judge that decides what passes: its model in training, and its model on held-out tasks."""
        graders = [each.get("grader") for each in (self.recipe, *self.members("environments", "guards").values())]
        lists = [grader.get("parts") for grader in graders if isinstance(grader, dict)]
        parts = [part for each in lists if isinstance(each, list) for part in each if isinstance(part, dict)]
        deciding = [part for part in parts if part.get("kind") == "judge" and part.get("role") != "shaping"]
        return {(str(part.get("model")), str(part.get("held_out_model") or part.get("model"))) for part in deciding}

    def members(self, *tables: str) -> dict[str, dict[str, Any]]:
        """The recipe's `environments` or `guards`, by name. The recipe may be a stranger's, and hold anything."""
        listed = (each for table in tables if isinstance(found := self.recipe.get(table), list) for each in found)
        return {str(each.get("name")): each for each in listed if isinstance(each, dict)}
