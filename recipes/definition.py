"""A recipe fixes everything about a managed run but its size and seed. The files in data/ hold the shipped ones.

A field with a title is a setting. The file, the API's body, a launch's overrides and the forms take its type, range,
label and help from here. Stored recipes are read with these ranges too, so never narrow one.
"""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, Strict, model_validator
from pydantic.fields import FieldInfo

from environments.graders.spec import GraderSpec
from environments.harnesses.definition import HarnessPlan
from recipes.modalities import Modality
from runs.protocol.endpoints import EndpointSpec, endpoint_name
from runs.protocol.fields import Label
from runs.protocol.manifest import TaughtStage, ValidationPlan
from runs.protocol.text import digest_of

DATA = Path(__file__).parent / "data"
QUICKSTART = "arithmetic-135m"
MAX_GPUS = 16
DEFAULT_TURNS = 20
MAX_TASKS = 100_000
MAX_STEPS = 100_000
MAX_TOKENS = 2**20
MAX_ATTEMPTS = 1024
MAX_ENVIRONMENTS = 32
SAMPLED_TEMPERATURE = 0.6
THINKING_SWITCH = "enable_thinking"
# Before the name of an operator's folder that holds a teacher.
FOLDER_PREFIX = "folder:"
# Marks a setting of the trainer's that a launch may override or sweep, if the recipe lists it in `open`.
OVERRIDABLE = object()
# LoRA learns best at about this many times the learning rate of full fine-tuning.
LORA_RATE_FACTOR = 10

# A stored dataset appears at `$HELDOUT_INPUTS/warm_start/dataset.jsonl`, and a run's own in the outputs' `warm_start`.
WARM_START_FOLDER = "warm_start"
DATASET_NAME = "dataset.jsonl"
WARM_START_OUTPUTS = [f"{WARM_START_FOLDER}/{pattern}" for pattern in ("adapter/**", "checkpoints/**", "*.json*")]
MAX_EXAMPLES = 100_000
_MESSAGE_FIELDS = ("role", "content", "tool_calls", "tool_call_id", "name")


@dataclass(frozen=True)
class InputLimit:
    """A limit that applies only to users' input. A default that is derived from long tasks may exceed it."""

    limit: Any


def optional(default: Any = None, **options: Any) -> Any:
    """A field that is left out of a dump while it has its default, so that older recipes keep their digests."""
    return Field(default=default, exclude_if=lambda value: value == default, **options)


def settings_of(model: type[BaseModel]) -> dict[str, FieldInfo]:
    return {name: field for name, field in model.model_fields.items() if field.title}


def input_type(field: FieldInfo) -> Any:
    """The type of a setting in a request, where "8" and `true` are not numbers."""
    limits = [each.limit if isinstance(each, InputLimit) else each for each in field.metadata]
    is_scalar = field.annotation in (int, float, bool, int | None, float | None)
    return Annotated[(field.annotation, Strict() if is_scalar else Field(), *limits)]


def round_limit(tokens: float) -> int:
    """The next power of two."""
    return 1 << (ceil(tokens) - 1).bit_length()


class FrozenModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class StartingAdapter(FrozenModel):
    """An earlier run's adapter. The baseline is scored with it, and training continues it."""

    run: str
    # The hash of its weights file.
    sha256: str


class Model(FrozenModel):
    # On the hub, or the name of the folder.
    id: str
    # A commit, because a branch can move under a qualified recipe. A folder has none.
    revision: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")] | None = optional()
    # One of the operator's input folders. It appears at `$HELDOUT_INPUTS/model`, and so do stored files.
    folder: str | None = optional()
    # The SHA-256 of each stored file, by name.
    files: dict[str, str] = optional({})
    # Only in an evaluation, whose `id` is then `endpoint:NAME`.
    endpoint: EndpointSpec | None = optional()
    # Its download needs the team's HF_TOKEN secret.
    gated: bool = optional(False)
    adapter: StartingAdapter | None = optional()

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.revision, self.folder, self.files, self.endpoint))) != 1:
            raise ValueError("needs one of revision, folder and files")
        return self


class TaskSource(FrozenModel):
    adapter: str
    name: str
    label: str
    settings: dict[str, Any] = {}
    # None when there are too many to count.
    distinct_tasks: PositiveInt | None = None
    # How many of the distinct tasks fall in each split.
    held_out_tasks: PositiveInt | None = None
    validation_tasks: int | None = optional()
    qualification_tasks: int | None = optional()
    evaluation_only: bool = optional(False)
    # What its messages hold besides text.
    media: list[Modality] = optional([])

    @property
    def most_held_out(self) -> int:
        return min(self.held_out_tasks or MAX_TASKS, MAX_TASKS)

    @property
    def most_for_validation(self) -> int:
        if self.validation_tasks is not None:
            return min(self.validation_tasks, MAX_TASKS)
        # About three tasks go to validation for five that are held out. Half leaves room for chance.
        return min(self.held_out_tasks // 2, MAX_TASKS) if self.held_out_tasks else MAX_TASKS

    @property
    def most_to_qualify_on(self) -> int:
        most = self.held_out_tasks if self.evaluation_only else self.qualification_tasks
        return MAX_TASKS if most is None else most


# Those that set an image's size. vLLM hands them to `from_pretrained`, where others could load code.
ProcessorOption = Literal["size", "do_image_splitting", "min_pixels", "max_pixels", "max_soft_tokens"]


class Prompt(FrozenModel):
    system: Annotated[str, InputLimit(Field(max_length=100_000))] = Field(
        title="System prompt", description="By default, it asks for the answer where the grader looks for it."
    )
    max_new_tokens: Annotated[int, InputLimit(Field(le=MAX_TOKENS))] = Field(
        ge=1,
        title="Tokens in a reply",
        description="By default, it fits the tasks and the model. A reply that is cut off fails.",
    )
    # An episode that reaches either has failed. The tokens are those of the whole conversation.
    max_turns: int | None = optional(ge=1, le=10_000, title="Turns in an episode")
    max_episode_tokens: int | None = optional(ge=1, le=MAX_TOKENS, title="Tokens in an episode")
    template_options: dict[Label, Any] = Field(
        default={},
        max_length=200,
        title="Options of the chat template",
        description="By default, thinking is turned off where the model's template allows that.",
        examples=[{"enable_thinking": True}],
    )
    processor_options: dict[ProcessorOption, bool | PositiveInt | dict[Label, PositiveInt]] = optional(
        {},
        title="Options of the image processor",
        description="They set how many tokens an image takes. By default, the model's own.",
        examples=[{"do_image_splitting": False}],
    )
    # The builder's default is false. It is true here because the digests of recipes that lack it depend on that.
    brevity: bool = optional(True, title="Brevity is the aim: qualify even if most replies are cut off")

    def with_limit(self, max_new_tokens: int | None) -> "Prompt":
        """With a launch's own limit. `brevity` was set for the recipe's limit, so it no longer holds."""
        if max_new_tokens in (None, self.max_new_tokens):
            return self
        return self.model_copy(update={"max_new_tokens": max_new_tokens, "brevity": False})


METHODS = {"lora": "LoRA", "qlora": "QLoRA", "full": "Full fine-tuning"}
LossType = Literal["dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]
Schedule = Literal["constant", "constant_with_warmup", "linear", "cosine", "polynomial", "inverse_sqrt"]
Correction = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]

# Distillation has no rewards or probability ratios, so these settings do nothing in it.
GRPO_ONLY = (
    *("kl_coefficient", "max_staleness", "loss_type", "epsilon", "epsilon_high", "importance_sampling_level"),
    *("vllm_importance_sampling_mode", "scale_rewards", "skip_steps_without_contrast"),
)


class TrainerSettings(FrozenModel):
    """Give a new one its default with `optional`, or every recipe's digest changes."""

    algorithm: Literal["GRPO", "Distillation"] = "GRPO"
    method: Annotated[Literal["lora", "qlora", "full"], OVERRIDABLE] = optional(
        "lora", title="Method", json_schema_extra={"x-labels": {**METHODS}}
    )
    learning_rate: Annotated[float, OVERRIDABLE] = Field(
        gt=0, le=1, title="Learning rate", description="By default, it follows the model's size and the method."
    )
    # 512 is the largest that vLLM serves.
    lora_rank: Annotated[int, OVERRIDABLE] = Field(ge=1, le=512, title="LoRA rank")
    lora_alpha: Annotated[int, OVERRIDABLE] = Field(ge=1, le=4096, title="LoRA alpha")
    prompts_per_step: Annotated[int, OVERRIDABLE] = Field(ge=1, le=4096, title="Prompts per step")
    samples_per_prompt: Annotated[int, OVERRIDABLE] = Field(ge=2, le=1024, title="Samples per prompt")
    temperature: Annotated[float, OVERRIDABLE] = Field(default=1.0, ge=0.01, le=5, title="Temperature")
    kl_coefficient: Annotated[float, OVERRIDABLE] = Field(default=0.0, ge=0, le=10, title="KL coefficient")
    max_staleness: Annotated[int, OVERRIDABLE] = optional(
        0, ge=0, le=64, title="Most staleness", description="Steps by which a rollout may lag. 0 is synchronous."
    )
    loss_type: Annotated[LossType, OVERRIDABLE] = optional("dapo", title="Loss type")
    epsilon: Annotated[float, OVERRIDABLE] = optional(
        0.2, gt=0, le=1, title="Epsilon", description="Clips the probability ratios of stale rollouts."
    )
    epsilon_high: Annotated[float | None, OVERRIDABLE] = optional(
        gt=0, le=100, title="Upper epsilon", description="By default, epsilon, or 5 for cispo."
    )
    importance_sampling_level: Annotated[Literal["token", "sequence"], OVERRIDABLE] = optional(
        "token", title="Importance sampling level"
    )
    # TRL's default is sequence_mask. Over thousands of tokens, rounding alone takes a sequence's ratio far from 1.
    vllm_importance_sampling_mode: Annotated[Correction, OVERRIDABLE] = optional(
        "token_truncate", title="Correction for the sampler"
    )
    scale_rewards: Annotated[Literal["group", "batch", "none"], OVERRIDABLE] = optional("group", title="Reward scaling")
    top_p: Annotated[float, OVERRIDABLE] = optional(1.0, gt=0, le=1, title="Top-p")
    lr_scheduler_type: Annotated[Schedule, OVERRIDABLE] = optional("constant", title="Learning rate schedule")
    warmup_steps: Annotated[int, OVERRIDABLE] = optional(0, ge=0, le=MAX_STEPS, title="Warm-up steps")
    max_grad_norm: Annotated[float, OVERRIDABLE] = optional(
        1.0, ge=0, le=1e6, title="Largest gradient norm", description="0 turns clipping off."
    )
    weight_decay: Annotated[float, OVERRIDABLE] = optional(0.0, ge=0, le=10, title="Weight decay")
    mask_truncated_completions: Annotated[bool, OVERRIDABLE] = optional(False, title="Mask replies that are cut off")
    skip_steps_without_contrast: Annotated[bool, OVERRIDABLE] = optional(
        False, title="Skip steps with no contrast", description="Otherwise the optimizer's momentum moves the weights."
    )
    checkpoint_steps: int = Field(default=10, ge=1, le=MAX_STEPS, title="Steps between checkpoints")

    @property
    def weights_folder(self) -> str:
        """Among a run's outputs."""
        return "model" if self.method == "full" else "adapter"

    @property
    def weights_path(self) -> str:
        return "model/model.safetensors" if self.method == "full" else "adapter/adapter_model.safetensors"

    def rate_for(self, method: str, rate: float) -> float:
        """A learning rate that suits this method, scaled for another."""
        change = (self.method == "full") - (method == "full")
        return float(f"{rate * LORA_RATE_FACTOR**change:.12g}") if change else rate

    def overridden(self, values: Mapping[str, Any]) -> Self:
        """A launch that changes the method and not the learning rate gets a rate that suits its method."""
        rate = self.rate_for(values.get("method", self.method), self.learning_rate)
        return self.model_copy(update={"learning_rate": rate, **values})


# The label of each overridable setting, by its name.
LABELS = {name: str(each.title) for name, each in TrainerSettings.model_fields.items() if OVERRIDABLE in each.metadata}

Overridable: Any = Literal[tuple(LABELS)]
SettingValue = bool | int | float | str


def setting_text(value: SettingValue) -> str:
    """As it is typed in a form or a command."""
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


class Trainer(TrainerSettings):
    # It changes nothing that a job does, so no dump or digest has it.
    open: list[Overridable] = Field(
        default=[],
        exclude=True,
        max_length=50,
        title="Open settings",
        description="A launch may override or sweep these.",
        json_schema_extra={"x-labels": {**LABELS}},
    )

    @property
    def unused(self) -> tuple[str, ...]:
        return ("lora_rank", "lora_alpha") * (self.method == "full") + GRPO_ONLY * (self.algorithm != "GRPO")

    @property
    def in_words(self) -> list[tuple[str, Any]]:
        """Each setting's label, as it reads inside a sentence, and its value."""
        values = {name: value for name, value in self if value is not None and name not in self.unused}
        labelled = ((str(each.title), values[n]) for n, each in settings_of(TrainerSettings).items() if n in values)
        return [(label[0].lower() + label[1:] if label[1:].split()[0].islower() else label, n) for label, n in labelled]

    @property
    def attempts_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt


class Teaching(FrozenModel):
    """A table that can name a teacher. A model on the hub is saved as `ID@COMMIT`."""

    teacher: Label | None = optional()
    # These two are filled in when the recipe is saved. The first is an endpoint's model, as its server names it.
    served: Label | None = optional()
    gated: bool = optional(False)

    @property
    def local_teacher(self) -> Model | None:
        if self.teacher is None or endpoint_name(self.teacher) is not None:
            return None
        if self.teacher.startswith(FOLDER_PREFIX):
            return Model(id=self.teacher, folder=self.teacher.removeprefix(FOLDER_PREFIX))
        hub_id, _, revision = self.teacher.partition("@")
        return Model(id=hub_id, revision=revision, gated=self.gated)


class Distillation(Teaching):
    """In place of GRPO, the model learns a local teacher's probabilities along its own rollouts."""

    teacher: Label = Field(
        title="Teacher to distil",
        description="On the hub, or folder:NAME. It must have the model's vocabulary.",
        examples=["HuggingFaceTB/SmolLM2-360M-Instruct"],
    )
    beta: float = Field(
        default=1.0, ge=0, le=1, title="Beta", description="1 is the reverse KL divergence, and 0 the forward one."
    )
    # The teacher's, for the memory plan. It is filled in when the recipe is saved.
    parameters: int | None = optional()

    def another_vocabulary(self, student: Model, own: int = 0, theirs: int = 0) -> str:
        how = f"{theirs:,} tokens against {own:,}" if own != theirs else "their tokens differ"
        return (
            f"The teacher {self.teacher.partition('@')[0]} has another vocabulary than {student.id}: {how}. "
            "Distillation compares the two token by token. Choose a teacher with the same tokenizer, or have this one "
            "teach a warm start."
        )


# Supervised training before GRPO.
class WarmStart(Teaching):
    source: Annotated[
        Literal["solutions", "run", "teacher"],
        Field(description="The environment's reference solutions, or the passed attempts of `run` or `teacher`."),
    ] = "solutions"
    run: Annotated[str | None, Field(max_length=36)] = None
    # Of the dataset that was made from `run`. It is filled in when the recipe is saved.
    sha256: Annotated[str | None, Field(pattern=r"^[0-9a-f]{64}$")] = None
    teacher: Label | None = optional(
        title="Teacher", description="endpoint:NAME, a model on the hub, or folder:NAME.", examples=["endpoint:NAME"]
    )
    teacher_attempts: int = optional(
        2, ge=1, le=MAX_ATTEMPTS, title="Teacher's attempts", description="At each task, until one passes."
    )
    teacher_temperature: float = optional(SAMPLED_TEMPERATURE, ge=0, le=5, title="Teacher's temperature")
    examples: Annotated[int, Field(ge=1, le=MAX_EXAMPLES, title="Most examples")] = 256
    epochs: Annotated[int, Field(ge=1, le=100, title="Epochs")] = 1
    batch_size: Annotated[int, Field(ge=1, le=1024, title="Batch size")] = 8
    learning_rate: Annotated[float, Field(gt=0, le=1, title="Warm start's learning rate")] = 3e-4

    @model_validator(mode="after")
    def _names_its_source(self) -> Self:
        if (self.source == "run") != bool(self.run):
            raise ValueError("needs run when its source is run, and takes none otherwise")
        if (self.source == "teacher") != bool(self.teacher):
            raise ValueError("needs a teacher when its source is teacher, and takes none otherwise")
        return self


class RecipeRuntime(FrozenModel):
    # "any" takes CUDA where there is one, else the CPU.
    device: Literal["any", "cuda"] = Field(
        title="Runs on", json_schema_extra={"x-labels": {"any": "A CPU or a CUDA GPU", "cuda": "A CUDA GPU"}}
    )
    description: str
    gpus: int = optional(1, ge=1, le=MAX_GPUS, title="GPUs", description="Of one worker. On a CPU, as many processes.")
    sampling_gpus: int | None = optional(
        ge=1, lt=MAX_GPUS, title="GPUs for sampling", description="Of several, vLLM's. By default, up to half."
    )
    grace_seconds: int = Field(default=30, ge=1, le=3600, title="Seconds to save on a stop")

    def training_gpus(self, has_vllm: bool) -> int:
        """vLLM divides attention heads among its GPUs, so by default it gets a power of two."""
        if not has_vllm or self.gpus == 1:
            return self.gpus
        return self.gpus - (self.sampling_gpus or 1 << (self.gpus // 2).bit_length() - 1)


class Size(FrozenModel):
    tasks: int = Field(ge=1, le=MAX_TASKS, title="Tasks")
    steps: int = Field(ge=1, le=MAX_STEPS, title="Steps")


class Evaluation(FrozenModel):
    """How the baseline, each validation and the evaluation are all scored."""

    attempts: int = Field(
        default=1, ge=1, le=MAX_ATTEMPTS, title="Attempts at each task", description="Several give avg@k and pass@k."
    )
    temperature: float = Field(
        default=0.0,
        ge=0,
        le=5,
        title="Temperature of scoring",
        description=f"By default 0, which is greedy, and {SAMPLED_TEMPERATURE} for several attempts.",
    )


class MixMember(FrozenModel):
    """One of several environments in a recipe."""

    # What its attempts and its verdict go by.
    name: str
    environment: TaskSource
    grader: GraderSpec
    prompt: Prompt
    # Its share of the training prompts is its part of all the weights. A guard has none.
    weight: float | None = optional()


class Recipe(FrozenModel):
    # A team's recipe ends in its version, as in "invoices@2".
    id: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]*(@[1-9][0-9]*)?$")]
    title: str
    summary: str
    outputs: list[str]
    model: Model
    environment: TaskSource
    grader: GraderSpec
    prompt: Prompt
    trainer: Trainer
    runtime: RecipeRuntime
    defaults: Size
    qualification: Size
    warm_start: WarmStart | None = optional()
    distillation: Distillation | None = optional()
    harnesses: HarnessPlan | None = optional()
    # Empty unless there are several in all. `environment`, `grader`, `prompt` and `harnesses` are then the first's.
    environments: list[MixMember] = optional([])
    # Scored before and after, and never trained on.
    guards: list[MixMember] = optional([])
    validation: ValidationPlan | None = optional()
    evaluation: Evaluation = optional(Evaluation())
    # The id of the team that built it. Being in the digest, it keeps one team's qualification from serving another.
    team: str | None = optional()
    # For each of the job's stored inputs, by its name: a digest of its files' paths and hashes.
    inputs: dict[str, str] = optional({})

    @property
    def digest(self) -> str:
        return digest_of(self.model_dump(mode="json"))

    def in_full(self) -> dict[str, Any]:
        """With all of the trainer's settings, some of which a dump leaves out."""
        return self.model_dump(mode="json") | {"trainer": dict(self.trainer)}

    @property
    def members(self) -> list[MixMember]:
        return [*self.environments, *self.guards]

    def by_environment(self, *, guards: bool = True) -> dict[str | None, "Recipe"]:
        """The recipe as it is for each environment alone. Unless there are several, the one has no name."""
        plain = self.model_copy(update={"environments": [], "guards": []})
        recipes: dict[str | None, Recipe] = {}
        for each in self.members if guards else self.environments:
            own = {"environment": each.environment, "grader": each.grader, "prompt": each.prompt}
            recipes[each.name] = plain.model_copy(update=own | ({"harnesses": None} if recipes else {}))
        return recipes or {None: self}

    def with_members(self, members: Sequence[MixMember]) -> "Recipe":
        """The first is not a guard."""
        first, mixed = members[0], members if len(members) > 1 else []
        own = {"environment": first.environment, "grader": first.grader, "prompt": first.prompt}
        lists = {"environments": [m for m in mixed if m.weight], "guards": [m for m in mixed if not m.weight]}
        return self.model_copy(update=own | lists)

    def with_limit(self, max_new_tokens: int | None) -> "Recipe":
        members = [each.model_copy(update={"prompt": each.prompt.with_limit(max_new_tokens)}) for each in self.members]
        limited = self.model_copy(update={"prompt": self.prompt.with_limit(max_new_tokens)})
        return limited.with_members(members) if members else limited

    @property
    def teachers(self) -> dict[TaughtStage, Teaching]:
        tables: dict[TaughtStage, Teaching | None] = {"warm_start": self.warm_start, "distillation": self.distillation}
        return {stage: table for stage, table in tables.items() if table and table.teacher}

    @property
    def folders(self) -> dict[str, str]:
        """The operator's folders that hold its models, by the name of the job's input."""
        models = {f"{stage}_teacher": table.local_teacher for stage, table in self.teachers.items()}
        return {name: model.folder for name, model in {"model": self.model, **models}.items() if model and model.folder}

    @property
    def graders(self) -> list[GraderSpec]:
        return [each.grader for each in self.by_environment().values()]

    @property
    def media(self) -> list[Modality]:
        return sorted({kind for each in self.by_environment().values() for kind in each.environment.media})

    @property
    def longest_reply(self) -> int:
        return max(each.prompt.max_new_tokens for each in self.by_environment().values())

    @property
    def tasks_label(self) -> str:
        guarded = f", guarding {', '.join(each.name for each in self.guards)}" if self.guards else ""
        return " + ".join(each.name for each in self.environments) + guarded or self.environment.label

    @property
    def trainable(self) -> bool:
        return not (self.environment.evaluation_only or (self.harnesses and not self.harnesses.training))


@cache
def all_recipes(folder: Path = DATA) -> tuple[Recipe, ...]:
    """The shipped ones. Those that run anywhere come first."""
    files = (tomllib.loads(path.read_text("utf-8")) for path in folder.glob("*.toml"))
    recipes = (Recipe.model_validate(file | {"trainer": {"open": list(LABELS)} | file["trainer"]}) for file in files)
    return tuple(sorted(recipes, key=lambda recipe: (recipe.runtime.device != "any", recipe.id)))


def find_recipe(recipe_id: str) -> Recipe | None:
    """A retired one is listed nowhere. It is kept so that its runs can still be resumed and reproduced."""
    return next((recipe for recipe in (*all_recipes(), *all_recipes(DATA / "retired")) if recipe.id == recipe_id), None)


def portable_recipes() -> list[Recipe]:
    """Defaults come only from these, so that nobody is given a need for a GPU without asking."""
    return [recipe for recipe in all_recipes() if recipe.runtime.device == "any"]


class Example(BaseModel):
    """One conversation that passed, in the shape that TRL and OpenAI's API read."""

    task_id: str
    # The task's text, which gives its id in any environment that has it.
    task: str | None = None
    harness: str | None = None
    # In a mix, the name of the environment whose solution it is.
    environment: str | None = None
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None

    def with_messages(self, messages: list[Any]) -> Self:
        return self.model_copy(update={"messages": messages})

    def line(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode() + b"\n"


def to_imitate(messages: Sequence[Mapping[str, Any]], replies: int | None = None) -> list[dict[str, Any]]:
    """The conversation up to its last reply. Assistant messages before the last `replies` came with the task."""
    kept = [{name: message[name] for name in _MESSAGE_FIELDS if name in message} for message in messages]
    turns = [index for index, message in enumerate(kept) if message["role"] == "assistant"]
    for index in turns[:-replies] if replies else []:
        # OpenAI's mark for a message that is not to be learnt.
        kept[index]["weight"] = 0
    return kept[: turns[-1] + 1] if turns else []


def is_taught(message: Mapping[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0
