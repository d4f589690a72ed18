"""Request bodies for launches, drafts and plays. Pages build the same bodies that scripts send."""

import json
import re
from typing import Annotated, Any, Literal, Self, TypeVar
from uuid import UUID

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    StrictInt,
    ValidationInfo,
    WithJsonSchema,
    create_model,
    field_validator,
    model_validator,
)

from environments.episodes import Reply, ToolCall
from environments.graders.spec import GraderSpec
from recipes.compile import MAX_SEED, Mode, Tokens
from recipes.definition import (
    LABELS,
    MAX_ATTEMPTS,
    MAX_ENVIRONMENTS,
    MAX_STEPS,
    FrozenModel,
    Model,
    SettingValue,
    TaskSource,
    Trainer,
    input_type,
    optional,
    settings_of,
)
from runs.protocol.endpoints import endpoint_name
from runs.protocol.fields import Dollars, Label, Notes, Seconds, Tags, inner_path
from runs.protocol.spec import Input
from runs.protocol.text import storable
from runs.protocol.vocabulary import Runtime
from teams.refusals import Refused, TooLarge
from teams.validation import Body, validated

MAX_BODY_BYTES = 1024 * 1024
MAX_SEEDS = 10
MAX_ARMS = 32
MAX_NODES = 1024
# Linux refuses a longer argument or variable, and would do so only after the run had been billed.
MAX_ARGUMENT_CHARACTERS = 32_000
RESERVED_VARIABLES = {f"HELDOUT_{name}" for name in ("RUN_ID", "EVENTS", "SPEC", "INPUTS", "RESUME", "FAILURE")}
Pattern = Annotated[str, AfterValidator(inner_path)]

DRAFT_FORMAT = "heldout.draft"
DRAFT_FORMAT_VERSION = 1
MAX_FILE_BYTES = 1024 * 1024

MAX_REPLY_CHARACTERS = 100_000


def _through_shell(command: object) -> object:
    return ["sh", "-c", command] if isinstance(command, str) and command.strip() else command


def _names_a_program(command: list[str]) -> list[str]:
    if not command[0].strip():
        raise ValueError("must begin with a program's name")
    return command


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", name):
        raise ValueError("must be a variable's name: letters, digits and underscores, not starting with a digit")
    if name in RESERVED_VARIABLES:
        raise ValueError("is set by Heldout")
    return name


def _folder_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise ValueError("must be up to 100 letters, digits, dots, dashes and underscores")
    return name


def _git_url(url: str) -> str:
    if not re.fullmatch(r"(https?|ssh|git|file)://\S+|\w[\w.-]*@[\w.-]+:\S+|/.+", url):
        raise ValueError("must be a git URL, such as https://host/team/repo.git or git@host:team/repo.git")
    if re.match(r"https?://[^/]*@", url):
        raise ValueError("must not hold a user or password, because every viewer and every export would show it")
    return url


def _git_ref(ref: str) -> str:
    if not re.fullmatch(r"[^\s:+-][^\s:]*", ref):
        raise ValueError("must be a branch, tag or commit")
    return ref


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _distinct(values: list[Any]) -> list[Any]:
    if len(set(values)) < len(values):
        raise ValueError("lists a value twice")
    return values


Argument = Annotated[str, Field(max_length=MAX_ARGUMENT_CHARACTERS)]

Command = Annotated[
    list[Argument],
    Field(min_length=1),
    AfterValidator(_names_a_program),
    BeforeValidator(_through_shell),
    WithJsonSchema(
        {"type": ["array", "string"], "items": {"type": "string"}, "description": "Words, or one line for `sh -c`."}
    ),
]

Variable = Annotated[str, AfterValidator(_variable)]

Megabytes = Annotated[StrictInt, Field(ge=1, le=2**30)]


T = TypeVar("T")

Values = Annotated[
    list[T],
    Field(min_length=1, max_length=MAX_ARMS),
    AfterValidator(_distinct),
    BeforeValidator(_listed, json_schema_input_type=float | str | bool | list[float | str | bool]),
]


_OVERRIDES: dict[str, Any] = {
    name: (Values[input_type(field)] | None, optional(title=field.title))  # type: ignore[misc]
    for name, field in settings_of(Trainer).items()
    if name in LABELS
}

Overrides: Any = create_model(
    "Overrides",
    __base__=Body,
    __doc__="A value, or a list of values. Several values make a sweep, with an arm for each combination.",
    **_OVERRIDES,
)


class Launch(Body):
    name: Label | None = None
    tags: Tags = []
    notes: Notes = ""
    mode: Mode = "train_and_compare"


class Limits(Body):
    spending_limit: Dollars | None = None
    time_limit: Seconds | None = None


class Placement(Body):
    cluster: Annotated[Label | None, Field(description="One that the operator has defined. By default, a worker.")] = (
        optional()
    )
    nodes: Annotated[StrictInt, Field(ge=1, le=MAX_NODES, description="Of the cluster. Each has the run's GPUs.")] = (
        optional(1)
    )

    @field_validator("nodes")
    @classmethod
    def _on_a_cluster(cls, nodes: int, given: ValidationInfo) -> int:
        if nodes > 1 and not given.data.get("cluster"):
            raise ValueError("can be more than 1 only on a cluster")
        return nodes


class Qualifying(Limits, Placement):
    pass


class Annotations(Body):
    name: Label | None = None
    tags: Tags | None = None
    notes: Notes | None = None
    archived: StrictBool | None = None


class RecipeSettings(Body):
    """What is left out takes the recipe's default."""

    tasks: Annotated[StrictInt, Field(ge=1)] | None = None
    steps: Annotated[StrictInt, Field(ge=1, le=MAX_STEPS)] | None = None
    seed: Annotated[StrictInt, Field(ge=0, le=MAX_SEED)] = 0
    traces: StrictBool = True
    # The limit of one reply, on both sides and in training.
    max_new_tokens: Tokens | None = optional()
    overrides: Overrides | None = optional()
    # The tasks on which a sweep chooses its winner. Giving it makes a sweep even of a single combination.
    validation_tasks: Annotated[StrictInt, Field(ge=1)] | None = optional()

    @property
    def values(self) -> dict[str, list[SettingValue]]:
        return {name: values for name in LABELS if (values := getattr(self.overrides, name, None))}

    @property
    def sweeps(self) -> bool:
        return bool(self.validation_tasks) or any(len(values) > 1 for values in self.values.values())


class Controls(Body):
    """Each control is a run of its own. All the launch's runs share its spending limit equally."""

    random_rewards: StrictBool = False
    seeds: Annotated[StrictInt, Field(ge=1, le=MAX_SEEDS)] = 1

    @property
    def any(self) -> bool:
        return self.random_rewards or self.seeds > 1


class RecipeLaunch(Launch, Limits, Placement):
    recipe: Label
    settings: RecipeSettings = RecipeSettings()
    controls: Controls = Controls()


class SelfReportedLaunch(Launch):
    """The labels only describe the run."""

    environment: Annotated[Label | None, Field(description="The id of a catalog entry.")] = None
    environment_label: Label | None = None
    model_label: Label | None = None
    algorithm_label: Label | None = None
    task_target: Annotated[StrictInt, Field(ge=1, le=10**12)] | None = None
    final_step: Annotated[StrictInt, Field(ge=0, le=10**15)] | None = None
    config: Annotated[dict[Label, Any], Field(max_length=1000)] = {}
    outputs: Annotated[list[Pattern], Field(max_length=100)] = []


class CodeSource(Body):
    upload: UUID | None = None
    git_url: Annotated[str, Field(max_length=2000), AfterValidator(_git_url)] | None = None
    git_ref: Annotated[Label, AfterValidator(_git_ref)] | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.upload) == bool(self.git_url) or (self.upload and self.git_ref):
            raise ValueError("needs either an upload, or a git URL with an optional branch, tag or commit")
        return self


class InputSource(Body):
    name: Annotated[str, AfterValidator(_folder_name)]
    upload: UUID | None = None
    run: UUID | None = None
    path: Annotated[Pattern | None, Field(description="With `run`: which of its outputs. All by default.")] = None
    folder: Label | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.upload, self.run, self.folder))) != 1 or (self.path and not self.run):
            raise ValueError("needs one of upload, folder, or run with an optional path")
        return self


class CommandLaunch(SelfReportedLaunch, Limits, Placement):
    command: Command
    setup_command: Command | None = None
    runtime: Runtime | None = None
    image: Label | None = None
    gpus: Annotated[StrictInt, Field(ge=0, le=64)] = 0
    memory_mb: Megabytes | None = None
    disk_mb: Megabytes | None = None
    env: Annotated[dict[Variable, Argument], Field(max_length=500)] = {}
    secrets: Annotated[list[Variable], Field(max_length=100)] = []
    code: CodeSource | None = None
    inputs: Annotated[list[InputSource], Field(max_length=100)] = []
    grace_seconds: Annotated[StrictInt, Field(ge=0, le=3600)] = 30


class ExternalLaunch(SelfReportedLaunch):
    external: Literal[True]
    idle_timeout: Seconds = 3600


class WeightsSource(Body):
    id: Annotated[Label | None, Field(description="On the model hub.")] = None
    revision: Annotated[Label | None, Field(description="With `id`: a branch, tag or commit.")] = None
    run: UUID | None = None
    uploads: Annotated[list[UUID], Field(max_length=1000, description="One for each of its files.")] = []
    path: Annotated[
        str | None, Field(max_length=1024, description="With `run`: its folder in the outputs. With `uploads`: a name.")
    ] = None
    folder: Annotated[Label | None, Field(description="One of the operator's input folders.")] = None
    endpoint: Annotated[Label | None, Field(description="The name of one of the team's endpoints.")] = None

    @model_validator(mode="before")
    @classmethod
    def _as_named_elsewhere(cls, data: Any) -> Any:
        """`endpoint:NAME` names one wherever a model's id would."""
        text = data.get("id") if isinstance(data, dict) and len(data) == 1 else data
        return {"endpoint": name} if isinstance(text, str) and (name := endpoint_name(text)) else data

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        strays = (self.revision and not self.id) or (self.path and not (self.run or self.uploads))
        if strays or sum(map(bool, (self.id, self.run, self.uploads, self.folder, self.endpoint))) != 1:
            sources = "id with an optional revision, run with an optional path, uploads, folder and endpoint"
            raise ValueError(f"needs one of {sources}")
        return self


class EvaluationSettings(Body):
    """What is left out comes with the environment. All of it applies to both sides."""

    tasks: Annotated[StrictInt, Field(ge=1)] | None = None
    system: Annotated[str, Field(max_length=MAX_ARGUMENT_CHARACTERS)] | None = None
    max_new_tokens: Tokens | None = None
    attempts: Annotated[StrictInt, Field(ge=1, le=MAX_ATTEMPTS, description="At each task.")] | None = None
    temperature: Annotated[float, Field(ge=0, le=5, strict=True)] | None = None
    traces: StrictBool = True


class CandidateLaunch(Launch, Limits, Placement):
    """Scores an adapter, a whole model or an endpoint against its base, however it was trained."""

    mode: Literal["evaluate"] = "evaluate"
    candidate: WeightsSource
    base: Annotated[WeightsSource | None, Field(description="By default, the model of the recipe.")] = None
    environment: Annotated[
        Label | Annotated[list[Label], Field(min_length=1, max_length=MAX_ENVIRONMENTS)],
        Field(description="A recipe, a task set or a catalog entry, or a list of them."),
    ]
    settings: EvaluationSettings = EvaluationSettings()


AnyLaunch = RecipeLaunch | CommandLaunch | ExternalLaunch | CandidateLaunch

_KINDS: dict[str, type[AnyLaunch]] = {
    "recipe": RecipeLaunch,
    "command": CommandLaunch,
    "external": ExternalLaunch,
    "candidate": CandidateLaunch,
}


def parse_launch(body: object) -> AnyLaunch:
    kinds = [kind for kind in _KINDS if isinstance(body, dict) and kind in body]
    if len(kinds) != 1:
        field = kinds[-1] if kinds else "recipe"
        raise Refused("A launch is a JSON object with exactly one of recipe, command, external and candidate.", field)
    if len(json.dumps(body)) > MAX_BODY_BYTES:
        raise TooLarge("A launch body is limited to 1 MiB. Send large values as an input.")
    # NaN in a `config` is common, and is kept by name.
    return validated(_KINDS[kinds[0]], storable(body))


_Blank = BeforeValidator(lambda value: None if isinstance(value, str) and not value.strip() else value)


class DraftChoices(Body):
    """Any of them may be left open while planning."""

    name: Annotated[Label | None, _Blank] = None
    environment: Annotated[Label | None, _Blank, Field(description="The id of a catalog entry.")] = None
    recipe: Annotated[Label | None, _Blank, Field(description="Null plans a run of your own command.")] = None
    mode: Mode = "train_and_compare"
    model_label: Annotated[Label | None, _Blank] = None
    task_target: Annotated[StrictInt, Field(ge=1, le=10**12)] | None = None
    spending_limit: Dollars | None = None
    notes: Notes = ""


class Seen(Body):
    version: Annotated[StrictInt | None, Field(description="The version that you read. A newer one gives 409.")] = None


class DraftChange(DraftChoices, Seen):
    """Only the fields that are sent change."""


class DraftFile(DraftChoices):
    format: Literal["heldout.draft"]
    format_version: Literal[1]


def read_file(content: bytes) -> Any:
    if len(content) > MAX_FILE_BYTES:
        raise TooLarge("A draft file is limited to 1 MiB.")
    try:
        return storable(json.loads(content))
    except (ValueError, RecursionError) as error:
        raise Refused(f"The file is not JSON: {error}.") from None


def choices_in(document: object) -> DraftChoices:
    """The format is looked at first, since the fields of another format or version would only mislead."""
    if not isinstance(document, dict) or document.get("format") != DRAFT_FORMAT:
        raise Refused(f'This is not a draft that Heldout exported: it lacks "format": "{DRAFT_FORMAT}".', "format")
    version = document.get("format_version")
    if isinstance(version, int) and version > DRAFT_FORMAT_VERSION:
        sentence = (
            f"This draft has format version {version}, and this console reads {DRAFT_FORMAT_VERSION}. Upgrade Heldout."
        )
        raise Refused(sentence, "format_version")
    return validated(DraftFile, document)


class PlayRequest(Body):
    environment: Annotated[Label | None, Field(description="The id of a catalog entry.")] = None
    recipe: Annotated[Label | None, Field(description="Plays the recipe's environment, with its grader.")] = None

    @model_validator(mode="after")
    def _one_subject(self) -> Self:
        if bool(self.environment) == bool(self.recipe):
            raise ValueError("needs either environment or recipe")
        return self


class Move(Body):
    reply: Annotated[str | None, Field(max_length=MAX_REPLY_CHARACTERS)] = None
    tool: Annotated[Label | None, Field(description="The name of a tool to call.")] = None
    arguments: Annotated[dict[str, Any], Field(description="With `tool`.")] = {}
    reference: Annotated[StrictBool, Field(description="Let the environment's scripted player reply.")] = False
    next_task: StrictBool = False

    @model_validator(mode="after")
    def _one_move(self) -> Self:
        kinds = (self.reply is not None, bool(self.tool), self.reference, self.next_task)
        if sum(kinds) != 1 or (self.arguments and not self.tool):
            raise ValueError("needs exactly one of a reply, a tool call, the reference move and the next task")
        if len(json.dumps(self.arguments)) > MAX_REPLY_CHARACTERS:
            raise ValueError(f"has arguments of more than {MAX_REPLY_CHARACTERS:,} characters")
        return self

    def as_reply(self, turn: int) -> Reply:
        if not self.tool:
            return Reply(self.reply or "")
        arguments = json.dumps(self.arguments, ensure_ascii=False)
        call = ToolCall(id=f"call_{turn}", type="function", function={"name": self.tool, "arguments": arguments})
        return Reply("", tool_calls=[call])


class PlaySetup(FrozenModel):
    """What a worker needs to host a play."""

    source: TaskSource
    grader: GraderSpec
    max_turns: int | None = None
    inputs: list[Input] = []
    # For a Python grader.
    system_prompt: str = ""
    model: Model | None = None
