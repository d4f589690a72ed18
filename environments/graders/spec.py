"""A recipe's grader settings, and their description in words. They are only data, so anyone's may be read."""

from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from runs.protocol.endpoints import endpoint_name

MAX_PATTERN_CHARACTERS = 2000
# The time for each character of text is at worst proportional to this.
MAX_INSTRUCTIONS = 5000
MAX_GROUPS = 20

MAX_PARTS = 16
ANSWER_MARK = "{answer}"

Amount = Annotated[float, Field(ge=0, le=1e12, allow_inf_nan=False)]
TagName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,63}$")]
Role = Literal["required", "gate", "shaping"]
_ROLE_LABELS = {
    "required": "Needed for a pass",
    "gate": "Gate: no reward without it",
    "shaping": "Only adds to the reward",
}
_PLACE_LABELS = {
    "reply": "The whole reply",
    "last_line": "Its last line",
    "boxed": "In \\boxed{}",
    "tag": "In a tag",
    "after": "After a marker",
    "pattern": "Where a pattern finds it",
}
Separator = Annotated[
    Annotated[str, Field(min_length=1, max_length=20)] | None,
    Field(title="Separator", description="Between several right answers, if a task has them."),
]
IgnoreCase = Annotated[bool, Field(title="Ignore case")]

_OPENING = "Passes a reply that ends its turn and "
FIXED = {
    "last_number": "Passes a reply that ends its turn and whose last number equals the expected answer.",
    "environment": "The environment judges each attempt itself.",
}
_REQUIREMENTS = {
    "choice": "picks the expected choice",
    "math": "is mathematically equal to the expected answer",
    "tool_call": "makes the expected tool calls",
    "point": "gives a point within the expected box",
    "tests": "has code that passes the task's tests",
}
_MEASURES = {"edit_distance": "normalised edit distance", "wer": "word error rate", "cer": "character error rate"}
_PLACE_SENTENCES = {
    "reply": "",
    "last_line": " The answer is the reply's last line.",
    "boxed": " The answer is in the last \\boxed{{}}.",
    "tag": " The answer is in the last <{}> element.",
    "after": " The answer follows the last “{}”.",
    "pattern": " The answer is what {} finds.",
}


@lru_cache(maxsize=64)
def compiled(pattern: str, ignore_case: bool = False) -> Any:
    """Compiled with RE2, which takes linear time whoever wrote the pattern. A dot also matches a line break.

    Raises ValueError with the end of a sentence about the pattern.
    """
    import re2

    options = re2.Options()
    options.log_errors, options.dot_nl, options.case_sensitive = False, True, not ignore_case
    try:
        expression = re2.compile(pattern, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
        raise ValueError(f"is not an RE2 pattern ({cause}); RE2 has no lookaround and no back-references") from None
    if expression.programsize > MAX_INSTRUCTIONS:
        raise ValueError("is too large a pattern; use smaller repeat counts")
    if expression.groups > MAX_GROUPS:
        raise ValueError(f"has more than {MAX_GROUPS} groups; write those that are not needed as (?:...)")
    return expression


def first_match(pattern: str, text: str, ignore_case: bool = False) -> str | None:
    """The first group, or the whole match if the pattern has no group. A leading `.*` makes it the last match."""
    expression = compiled(pattern, ignore_case)
    found = expression.search(text)
    return None if found is None else found.group(1 if expression.groups else 0)


def _valid(pattern: str) -> str:
    compiled(pattern)
    return pattern


Pattern = Annotated[str, Field(min_length=1, max_length=MAX_PATTERN_CHARACTERS), AfterValidator(_valid)]
OptionalPattern = Annotated[Pattern | None, Field(title="Pattern")]


def _unset(value: object) -> bool:
    """For `exclude_if`: an unused setting stays out of a recipe's digest."""
    return not value


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class AnswerPlace(_Model):
    """Where in a reply the answer is."""

    place: Literal["reply", "last_line", "boxed", "tag", "after", "pattern"] = Field(
        default="reply", title="Where the answer is", json_schema_extra={"x-labels": {**_PLACE_LABELS}}
    )
    text: Annotated[str, Field(min_length=1, max_length=2000)] | None = Field(
        default=None, title="Tag, marker or pattern", examples=["answer"]
    )

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.text is None) == (self.place in ("tag", "after", "pattern")):
            raise ValueError("takes a text with tag, after and pattern, and with no other place")
        if self.place == "tag":
            FormatPart(tags=[self.text])
        if self.place == "pattern":
            RegexPart(pattern=self.text)
        return self


class _Part(_Model):
    # The builder shows each field that has a title. That of `kind` names the check.
    role: Role = Field(default="required", title="Role", json_schema_extra={"x-labels": {**_ROLE_LABELS}})
    weight: Annotated[float, Field(ge=-1000, le=1000, allow_inf_nan=False, title="Weight")] = 1.0


class ExactPart(_Part):
    kind: Literal["exact"] = Field(default="exact", title="Exact text")
    ignore_case: IgnoreCase = True
    ignore_punctuation: bool = Field(default=False, title="Ignore punctuation")
    separator: Separator = None


class NumericPart(_Part):
    kind: Literal["numeric"] = Field(default="numeric", title="Number")
    absolute_tolerance: Amount = Field(default=0.0, title="Absolute tolerance")
    relative_tolerance: Amount = Field(default=0.0, title="Relative tolerance", description="0.01 is one percent.")
    # Whether an answer must name a unit when the expected one does. A unit that is named must always fit.
    require_unit: bool = Field(default=False, title="The unit must be named")
    # Of the replies.
    decimal_mark: Literal["point", "comma"] = Field(
        default="point",
        title="Decimal mark",
        json_schema_extra={"x-labels": {"point": "Point: 1,234.5", "comma": "Comma: 1.234,5"}},
    )
    separator: Annotated[Separator, Field(exclude_if=_unset)] = None


class ChoicePart(_Part):
    kind: Literal["choice"] = Field(default="choice", title="Multiple choice")
    letters: Annotated[str, Field(pattern=r"^[A-Z]{2,26}$", title="Letters")] = "ABCDEFGHIJ"


class RegexPart(_Part):
    kind: Literal["regex"] = Field(default="regex", title="Regular expression")
    # Must be found in the answer, and its first group must be the expected answer.
    # Without it, each task's expected answer is the pattern, and must match all of the answer.
    pattern: OptionalPattern = None
    ignore_case: IgnoreCase = False


class MathPart(_Part):
    kind: Literal["math"] = Field(default="math", title="Mathematical equivalence")
    separator: Annotated[Separator, Field(exclude_if=_unset)] = None


class JsonPart(_Part):
    """Its score is the share of the fields that are right, and it is met when all are."""

    kind: Literal["json"] = Field(default="json", title="JSON, by field")
    fields: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=200)]],
        Field(max_length=100, title="Only these fields", description="Such as name, address.city."),
    ] = []
    ignore_case: IgnoreCase = False


class ToolCallPart(_Part):
    kind: Literal["tool_call"] = Field(default="tool_call", title="Tool calls")
    in_order: bool = Field(default=False, title="Several calls must be in order")
    ignore_case: IgnoreCase = False


class _DistancePart(_Part):
    """Its score is 1 less the error, and it is met up to `max_error`."""

    max_error: Annotated[float, Field(ge=0, lt=1, title="Passes up to an error of", description="0.1 is a tenth.")] = (
        0.0
    )
    ignore_case: IgnoreCase = False
    ignore_punctuation: bool = Field(default=False, title="Ignore punctuation")

    @property
    def pass_at(self) -> float:
        # So that rounding cannot fail three errors in ten at a limit of 0.3.
        return 1 - self.max_error - 1e-9


IgnoreSpaces = Annotated[bool, Field(title="Ignore spaces")]


class EditDistancePart(_DistancePart):
    kind: Literal["edit_distance"] = Field(default="edit_distance", title="Edit distance")
    ignore_spaces: IgnoreSpaces = False


class CharacterErrorPart(_DistancePart):
    kind: Literal["cer"] = Field(default="cer", title="Character error rate")
    ignore_spaces: IgnoreSpaces = False


class WordErrorPart(_DistancePart):
    kind: Literal["wer"] = Field(default="wer", title="Word error rate")
    ignore_case: IgnoreCase = True
    ignore_punctuation: bool = Field(default=True, title="Ignore punctuation")
    ignore_spaces: ClassVar[bool] = False


class PointPart(_Part):
    kind: Literal["point"] = Field(default="point", title="Point within a box")
    box: Literal["corners", "size"] = Field(
        default="corners",
        title="The expected box is",
        json_schema_extra={"x-labels": {"corners": "Left, top, right, bottom", "size": "Left, top, width, height"}},
    )
    scale: Annotated[
        float,
        Field(gt=0, le=1e6, title="Scale of the reply", description="1000 if it counts to 1000 and the box to 1."),
    ] = 1.0


class TestsPart(_Part):
    """The expected answer is Python, which runs after the reply's code and must raise nothing."""

    kind: Literal["tests"] = Field(default="tests", title="Code, by its tests")
    timeout_seconds: Annotated[float, Field(gt=0, le=600, title="Seconds allowed")] = 10.0


class FormatPart(_Part):
    """The form of the whole reply. With nothing set, it only asks that the answer is in its place."""

    kind: Literal["format"] = Field(default="format", title="Format of the reply")
    # The reply is these elements, each once, in this order.
    tags: Annotated[
        list[TagName], Field(max_length=8, title="Tags, in order", description="Such as think, answer.")
    ] = []
    valid_json: bool = Field(default=False, title="Must be valid JSON")
    pattern: OptionalPattern = None
    max_characters: Annotated[int, Field(ge=1)] | None = Field(default=None, title="Most characters")


class PythonPart(_Part):
    kind: Literal["python"] = Field(default="python", title="Python function")
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    function: Annotated[str, Field(pattern=r"^[^\W\d]\w{0,127}$", title="Function")]
    # Whether prompts and completions are strings, as TRL gives them for a dataset that is not conversational.
    plain_text: bool = Field(default=False, title="Pass it text, not messages")
    # Whether the prompts begin with the recipe's system prompt, as well as with the task's own.
    with_system_prompt: Annotated[bool, Field(exclude_if=_unset, title="Pass it the system prompt too")] = False
    pass_at: Annotated[float, Field(allow_inf_nan=False, title="Passes from a score of")] = 1.0
    timeout_seconds: Annotated[float, Field(gt=0, le=600, title="Seconds allowed")] = 10.0


class Criterion(_Model):
    text: Annotated[str, Field(min_length=1, max_length=2000)]
    # Below zero for a fault, which costs that much when it is found.
    weight: Annotated[float, Field(ge=-1000, le=1000, allow_inf_nan=False)] = 1.0

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data: Any) -> Any:
        return {"text": data} if isinstance(data, str) else data


ModelName = Annotated[str, Field(min_length=1, max_length=200)]


class JudgePart(_Part):
    """Its score is the weight of the criteria that are met, as a share of the most that can be earned."""

    kind: Literal["judge"] = Field(default="judge", title="A model's judgement")
    model: ModelName = Field(title="Judge", description="endpoint:NAME, or a model on the hub.")
    held_out_model: ModelName | None = Field(
        default=None, title="Judge of held-out tasks", description="Another one, which training cannot learn to please."
    )
    rubric: Annotated[str, Field(max_length=20_000, title="Rubric", description="What a good reply is like.")] = ""
    criteria: Annotated[list[Criterion], Field(max_length=50, title="Criteria")] = []
    reads: Literal["trajectory", "reply"] = Field(
        default="trajectory",
        title="The judge reads",
        json_schema_extra={
            "x-labels": {"trajectory": "The whole conversation", "reply": "The task and the last reply"}
        },
    )
    pass_at: Annotated[float, Field(gt=0, le=1, title="Passes from a score of")] = 1.0
    max_tokens: Annotated[int, Field(ge=16, le=100_000, title="Tokens in a judgement")] = 2048
    # Filled in when a recipe is saved: for each judge, its commit on the hub, or the model that its endpoint serves.
    revisions: Annotated[dict[ModelName, ModelName], Field(max_length=2, exclude_if=_unset)] = {}
    # Filled in likewise. A download needs the team's HF_TOKEN secret.
    gated: Annotated[bool, Field(exclude_if=_unset)] = False

    @model_validator(mode="after")
    def _has_something_to_meet(self) -> Self:
        if not (self.rubric.strip() or self.criteria):
            raise ValueError("needs a rubric or criteria")
        if not any(each.weight > 0 for each in self.asked):
            raise ValueError("needs a criterion with a weight above 0")
        return self

    @property
    def asked(self) -> list[Criterion]:
        return self.criteria or [Criterion(text="The work satisfies the rubric.")]

    def model_for(self, held_out: bool) -> str:
        """As a `Chat` takes it: `endpoint:NAME`, or a hub id with its commit."""
        model = self.held_out_model if held_out and self.held_out_model else self.model
        is_pinned = model in self.revisions and endpoint_name(model) is None
        return f"{model}@{self.revisions[model]}" if is_pinned else model


DistancePart = EditDistancePart | WordErrorPart | CharacterErrorPart
TextPart = ExactPart | NumericPart | ChoicePart | RegexPart | JsonPart | ToolCallPart | DistancePart | PointPart
Part = Annotated[TextPart | MathPart | TestsPart | FormatPart | PythonPart | JudgePart, Field(discriminator="kind")]


class GraderSpec(_Model):
    # `environment` is the adapter's own judgement.
    kind: Literal["last_number", "environment", "composed"]
    description: Annotated[str, Field(max_length=4000)] = ""
    answer: Annotated[AnswerPlace | None, Field(exclude_if=_unset)] = None
    parts: Annotated[list[Part], Field(max_length=MAX_PARTS, exclude_if=_unset)] = []
    # A reply that passes, with {answer} for the expected answer. Only needed where Heldout cannot work one out.
    example: Annotated[str | None, Field(max_length=4000, exclude_if=_unset)] = None

    @model_validator(mode="before")
    @classmethod
    def _kind_follows_from_parts(cls, data: Any) -> Any:
        return {"kind": "composed", **data} if isinstance(data, dict) and data.get("parts") else data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        allowed = self.judges if self.kind == "environment" else []
        if self.kind != "composed" and (self.answer or self.parts != allowed or self.example):
            raise ValueError("takes answer, parts and example only when its kind is composed; an environment, judges")
        if self.kind == "composed" and not self.deciding:
            raise ValueError("needs a part that is required or a gate, since those decide what passes")
        if any(part.weight < 0 for part in self.deciding):
            raise ValueError("can give a negative weight only to a shaping part")
        if self.kind == "composed" and not any(part.weight for part in self.parts):
            raise ValueError("needs a part with a weight, or every reward is 0")
        if not self.description:
            object.__setattr__(self, "description", describe(self))
        return self

    @property
    def deciding(self) -> list[Part]:
        return [part for part in self.parts if part.role != "shaping"]

    @property
    def judges(self) -> list[JudgePart]:
        return [part for part in self.parts if isinstance(part, JudgePart)]

    @property
    def judge_models(self) -> set[str]:
        return {part.model_for(held_out) for part in self.judges for held_out in (False, True)}

    @property
    def files(self) -> list[str]:
        """The hashes of the uploaded files that it runs."""
        return sorted({part.sha256 for part in self.parts if isinstance(part, PythonPart)})


def is_generated(description: str) -> bool:
    return description.startswith((_OPENING, *FIXED.values()))


def describe(grader: GraderSpec) -> str:
    needed = " and ".join(map(requirement, grader.deciding))
    text = FIXED.get(grader.kind, f"{_OPENING}{needed}.")
    if grader.kind in FIXED and needed:
        text += f" An attempt passes only if it also {needed}."
    if grader.answer:
        text += _PLACE_SENTENCES[grader.answer.place].format(grader.answer.text)
    for part in grader.parts:
        if part.role == "shaping" and isinstance(part, PythonPart):
            text += f" Reward only: {part.weight:g} times the score of {part.function}."
        elif part.role == "shaping" and isinstance(part, JudgePart):
            text += f" Reward only: {part.weight:g} times the score from {part.model}."
        elif part.role == "shaping" and isinstance(part, DistancePart):
            text += f" Reward only: {part.weight:g} times 1 less the {_MEASURES[part.kind]}."
        elif part.role == "shaping":
            text += f" Reward only: {part.weight:+g} if it {requirement(part)}."
    return text[:4000]


def requirement(part: Part) -> str:
    """Ends the sentence "It passes a reply that ..."."""
    match part:
        case ExactPart():
            return "gives the expected text" + (", in any case" if part.ignore_case else "")
        case NumericPart():
            return f"gives the expected number{' with its unit' if part.require_unit else ''}{_within(part)}"
        case RegexPart():
            return f"matches {part.pattern or 'the expected pattern'}"
        case JsonPart():
            return f"gives JSON with the expected {', '.join(part.fields) or 'fields'}"
        case EditDistancePart() | WordErrorPart() | CharacterErrorPart():
            return f"has a {_MEASURES[part.kind]} of {'at most ' * bool(part.max_error)}{part.max_error:g}"
        case ChoicePart() | MathPart() | ToolCallPart() | TestsPart() | PointPart():
            return _REQUIREMENTS[part.kind]
        case FormatPart():
            return " and ".join(_forms(part)) or "has its answer in place"
        case PythonPart():
            return f"scores at least {part.pass_at:g} with {part.function}"
        case JudgePart():
            other = f" (on held-out tasks, {part.held_out_model})" if part.held_out_model else ""
            return f"scores at least {part.pass_at:g} on a rubric, as judged by {part.model}{other}"


def _within(part: NumericPart) -> str:
    margins = [f"{part.absolute_tolerance:g}"] if part.absolute_tolerance else []
    margins += [f"{part.relative_tolerance * 100:g}%"] if part.relative_tolerance else []
    return f" within {' or '.join(margins)}" if margins else ""


def _forms(part: FormatPart) -> list[str]:
    forms = {
        f"consists of {' then '.join(f'<{tag}>' for tag in part.tags)}": part.tags,
        "is valid JSON": part.valid_json,
        f"has the form {part.pattern}": part.pattern,
        f"has at most {part.max_characters} characters": part.max_characters,
    }
    return [words for words, asked in forms.items() if asked]
