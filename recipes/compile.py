"""What the console and a managed job agree on: the job's request, its run specification, and the files it handles.

A recipe compiles to the same kind of specification as a custom command. Jobs import this, so it needs no Django.
"""

from collections.abc import Collection, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field, StrictBool, StrictInt

from environments.harnesses.offer import required_labels, sandbox_fields
from recipes.definition import (
    MAX_STEPS,
    MAX_TOKENS,
    WARM_START_FOLDER,
    WARM_START_OUTPUTS,
    FrozenModel,
    Model,
    Overridable,
    Recipe,
    SettingValue,
    optional,
)
from runs.protocol.endpoints import EndpointSpec
from runs.protocol.manifest import MANIFEST_PATH, ValidationPlan
from runs.protocol.spec import WORKER_PYTHON, Input, RunSpec
from runs.protocol.vocabulary import Phase

Mode = Literal["train_and_compare", "evaluate"]
SweepRole = Literal["baseline", "arm", "winner"]

Tokens = Annotated[StrictInt, Field(ge=1, le=MAX_TOKENS)]
# NumPy, which the trainer seeds, takes 32 bits.
MAX_SEED = 2**32 - 1
BASELINE_PATH = "checkpoints/baseline.json"
JOB_COMMAND = [WORKER_PYTHON, "-I", "-u", "-m", "training.job"]
JOB_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "DO_NOT_TRACK": "1",
    "TRL_EXPERIMENTAL_SILENCE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # By default an idle thread spins for milliseconds, which starves its partner whenever the console needs a core.
    "GOMP_SPINCOUNT": "3000",
}

QUALIFICATION_PATH = "qualification.json"

CANDIDATE_INPUT = "candidate"
ADAPTER_CONFIG, ADAPTER_FILE, MODEL_CONFIG = "adapter_config.json", "adapter_model.safetensors", "config.json"
# No pickles and no code.
LOADED_SUFFIXES = (".json", ".safetensors", ".txt", ".model", ".jinja")
_PICKLED = ("adapter_model.bin", "pytorch_model")

Kind = Literal["adapter", "model"]


class Settings(FrozenModel):
    tasks: Annotated[StrictInt, Field(ge=1)]
    # Not used when only the base model is evaluated.
    steps: Annotated[StrictInt, Field(ge=1, le=MAX_STEPS)]
    seed: Annotated[StrictInt, Field(ge=0, le=MAX_SEED)] = 0
    traces: StrictBool = True
    # The control arm: training rewards are coin flips, and outcomes stay true.
    random_rewards: StrictBool = False
    # Replaces the recipe's limit in every phase.
    max_new_tokens: Tokens | None = optional()
    # Values for the trainer settings that the recipe declares open.
    overrides: dict[Overridable, SettingValue] = optional({})
    # The run's part in a sweep. All three keep the validation tasks out of training.
    sweep: SweepRole | None = optional()
    # In place of the recipe's, for a qualification.
    validation: ValidationPlan | None = optional()


class JobRequest(FrozenModel):
    """A job's whole input. It carries the whole recipe, so the job runs what was reviewed."""

    recipe: Recipe
    mode: Mode
    settings: Settings
    qualification: bool = False
    # Of a model in a folder, as its qualification found it. The job refuses a folder that has changed since.
    model_digest: str | None = optional()
    # An adapter or a whole model that was trained elsewhere. It is scored after the base model, in place of training.
    candidate: Model | None = optional()
    # An endpoint that is the candidate's base. The recipe's model is then what the candidate is loaded on, or is.
    rival: Model | None = optional()

    @property
    def trains(self) -> bool:
        return self.mode == "train_and_compare"

    @property
    def endpoints(self) -> dict[Phase, EndpointSpec]:
        """The sides of an evaluation that are endpoints."""
        sides = {Phase.BASELINE: self.rival, Phase.EVALUATION: self.candidate}
        return {phase: model.endpoint for phase, model in sides.items() if model and model.endpoint}

    @property
    def scores_validation(self) -> bool:
        """Such a run never sees a held-out task."""
        return self.settings.sweep in ("baseline", "arm")

    @property
    def keeps_validation_apart(self) -> bool:
        """Any other run trains on the validation tasks too."""
        return bool(self.settings.sweep or self.recipe.validation)

    @property
    def validation(self) -> ValidationPlan | None:
        return (self.settings.validation or self.recipe.validation) if self.trains else None

    def scored_recipes(self) -> dict[str | None, Recipe]:
        """By environment. Only the winner of a sweep meets the guards."""
        return self.tuned_recipe.by_environment(guards=not self.scores_validation)

    def task_counts(self) -> dict[str | None, int]:
        """How many tasks each environment is scored on. In a mix, one that has fewer than were asked for gives all."""
        counts = {}
        for name, recipe in self.scored_recipes().items():
            source = recipe.environment
            most = source.most_for_validation if self.scores_validation else source.most_held_out
            most = max(source.most_to_qualify_on, 1) if self.qualification else most
            counts[name] = self.settings.tasks if name is None else min(self.settings.tasks, most)
        return counts

    @property
    def scored_tasks(self) -> int:
        return sum(self.task_counts().values())

    def validation_counts(self) -> dict[str | None, int]:
        """The most tasks of each environment that a checkpoint is validated on."""
        plan, recipes = self.validation, self.recipe.by_environment(guards=False)
        return {name: min(plan.tasks, each.environment.most_for_validation) for name, each in recipes.items() if plan}

    @property
    def tuned_recipe(self) -> Recipe:
        """What to train with. A manifest names `recipe` itself, whose digest is the one that qualified."""
        trainer = self.recipe.trainer.overridden(self.settings.overrides)
        if warm := self.recipe.warm_start:
            rate = self.recipe.trainer.rate_for(trainer.method, warm.learning_rate)
            warm = warm.model_copy(update={"learning_rate": rate})
        return self.recipe.with_limit(self.settings.max_new_tokens).model_copy(
            update={"trainer": trainer, "warm_start": warm}
        )

    def with_settings(self, **changes: object) -> "JobRequest":
        return self.model_copy(update={"settings": self.settings.model_copy(update=changes)})


def compile_job(request: JobRequest, inputs: Sequence[Input] = (), secrets: Sequence[str] = ()) -> RunSpec:
    runtime, plan = request.recipe.runtime, request.recipe.harnesses
    outputs = list(request.recipe.outputs) if request.trains else [MANIFEST_PATH]
    if request.qualification:
        outputs = [*outputs, QUALIFICATION_PATH]
    if request.trains and request.recipe.warm_start:
        outputs = [*outputs, *WARM_START_OUTPUTS]
    # A sweep's winner gets its method later.
    if request.trains and (request.tuned_recipe.trainer.method == "full" or request.settings.sweep == "winner"):
        outputs = [*outputs, "model/**", *([f"{WARM_START_FOLDER}/model/**"] if request.recipe.warm_start else [])]
    if request.settings.sweep == "baseline":
        outputs = [*outputs, BASELINE_PATH]
    return RunSpec(
        command=JOB_COMMAND,
        env=JOB_ENVIRONMENT,
        secrets=[*secrets, *(plan.secrets if plan else ())],
        inputs=list(inputs),
        outputs=outputs,
        grace_seconds=runtime.grace_seconds,
        requires=({"device": "cuda"} if runtime.device == "cuda" else {}) | (required_labels(plan) if plan else {}),
        **(sandbox_fields(plan.sandbox) if plan else {}),
        job=request.model_dump(mode="json"),
    )


def planned_attempts(request: JobRequest) -> dict[Phase, int]:
    """Of validation, those for one checkpoint."""
    settings, recipes = request.settings, request.scored_recipes()

    def attempts(counts: dict[str | None, int]) -> int:
        plays = (
            count * (len(plan.evaluation) if (plan := recipes[name].harnesses) else 1) for name, count in counts.items()
        )
        return sum(plays) * request.recipe.evaluation.attempts

    scored = attempts(request.task_counts())
    if request.candidate:
        return dict.fromkeys((Phase.BASELINE, Phase.EVALUATION), scored)
    if not request.trains:
        return {Phase.BASELINE: scored}
    # A sweep's winner takes over an adapter that is already trained.
    steps = 0 if settings.sweep == "winner" else settings.steps
    return {
        Phase.BASELINE: scored,
        Phase.TRAINING: steps * request.tuned_recipe.trainer.attempts_per_step,
        **({Phase.VALIDATION: attempts(request.validation_counts())} if request.validation else {}),
        Phase.EVALUATION: scored,
    }


def default_mode(recipe: Recipe) -> Mode:
    return "train_and_compare" if recipe.trainable else "evaluate"


def largest_task_count(recipe: Recipe) -> int:
    """The same in both modes, because both score the held-out split."""
    return max(each.environment.most_held_out for each in recipe.by_environment().values())


class QualificationCheck(BaseModel):
    name: str
    passed: bool
    detail: str
    # If false, a failure is only a warning, and the recipe still qualifies.
    blocking: bool = True

    @property
    def blocks(self) -> bool:
        return self.blocking and not self.passed


class QualificationReport(BaseModel):
    """What a qualification job found. It is written to `QUALIFICATION_PATH`."""

    checks: list[QualificationCheck]
    # Starting Python and loading the model. Downloading it is left out, since a worker does that once.
    setup_seconds: float
    # For one held-out task in one phase.
    seconds_per_task: float
    seconds_per_step: float
    hardware: str
    # Of the files of a model that has no revision.
    model_digest: str | None = None


class NotACheckpoint(ValueError):
    """The message is a clause that follows the checkpoint's name."""


def is_loaded(name: str) -> bool:
    return name.endswith(LOADED_SUFFIXES) and not name.startswith((".", "optimizer", "trainer_state"))


def kind_of(names: Collection[str]) -> Kind:
    """By the names of a checkpoint's files. A folder that holds both kinds is an adapter, as it is to transformers."""
    if ADAPTER_CONFIG in names and ADAPTER_FILE in names:
        return "adapter"
    whole = any(name.startswith("model") and name.endswith(".safetensors") for name in names)
    if whole and MODEL_CONFIG in names and ADAPTER_CONFIG not in names:
        return "model"
    if any(name.startswith(_PICKLED) for name in names) and not whole:
        raise NotACheckpoint("holds its weights as a pickle, which can run code. Save it again as safetensors")
    raise NotACheckpoint(
        f"is not a checkpoint. An adapter has {ADAPTER_CONFIG} and {ADAPTER_FILE}, "
        f"and a whole model has {MODEL_CONFIG} and model*.safetensors"
    )
