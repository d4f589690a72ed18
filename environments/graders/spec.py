"""How a recipe says what its grader is. It is data only, so a stranger's may be read."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from environments.graders.patterns import Pattern

MAX_PARTS = 16
ANSWER_MARK = "{answer}"

Amount = Annotated[float, Field(ge=0, le=1e12, allow_inf_nan=False)]
TagName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,63}$")]
# required: needed for a pass. gate: the same, and the reward is 0 without it. shaping: only adds to the reward.
Role = Literal["required", "gate", "shaping"]
# Divides the expected answer into several, any of which passes.
Separator = Annotated[str, Field(min_length=1, max_length=20)] | None


def _unset(value: object) -> bool:
    """A setting that is left out of a recipe's digest while it is not used."""
    return not value


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class AnswerPlace(_Model):
    """Where in a reply the answer is."""

    place: Literal["reply", "last_line", "boxed", "tag", "after", "pattern"] = "reply"
    # The tag's name, the marker that the answer follows, or the pattern.
    text: Annotated[str, Field(min_length=1, max_length=2000)] | None = None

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
    role: Role = "required"
    weight: Annotated[float, Field(ge=-1000, le=1000, allow_inf_nan=False)] = 1.0


class ExactPart(_Part):
    kind: Literal["exact"] = "exact"
    ignore_case: bool = True
    ignore_punctuation: bool = False
    separator: Separator = None


class NumericPart(_Part):
    kind: Literal["numeric"] = "numeric"
    absolute_tolerance: Amount = 0.0
    # A share of the expected value: 0.01 is one percent.
    relative_tolerance: Amount = 0.0
    # Whether an answer must name a unit when the expected one does. A unit that is named must always fit.
    require_unit: bool = False
    # Of the replies.
    decimal_mark: Literal["point", "comma"] = "point"
    separator: Annotated[Separator, Field(exclude_if=_unset)] = None


class ChoicePart(_Part):
    kind: Literal["choice"] = "choice"
    letters: Annotated[str, Field(pattern=r"^[A-Z]{2,26}$")] = "ABCDEFGHIJ"


class RegexPart(_Part):
    kind: Literal["regex"] = "regex"
    # Must be found in the answer, and its first group must be the expected answer.
    # Without it, each task's expected answer is the pattern, and must match all of the answer.
    pattern: Pattern | None = None
    ignore_case: bool = False


class MathPart(_Part):
    kind: Literal["math"] = "math"
    separator: Annotated[Separator, Field(exclude_if=_unset)] = None


class FormatPart(_Part):
    """The form of the whole reply. With nothing set, it only asks that the answer is in its place."""

    kind: Literal["format"] = "format"
    # The reply is these elements, each once, in this order.
    tags: Annotated[list[TagName], Field(max_length=8)] = []
    valid_json: bool = False
    pattern: Pattern | None = None
    max_characters: Annotated[int, Field(ge=1)] | None = None


class PythonPart(_Part):
    kind: Literal["python"] = "python"
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    function: Annotated[str, Field(pattern=r"^[^\W\d]\w{0,127}$")]
    # Whether prompts and completions are strings, as TRL gives them for a dataset that is not conversational.
    plain_text: bool = False
    # Whether the prompts begin with the recipe's system prompt, as well as with the task's own.
    with_system_prompt: Annotated[bool, Field(exclude_if=_unset)] = False
    # The least score that counts as a pass.
    pass_at: Annotated[float, Field(allow_inf_nan=False)] = 1.0
    timeout_seconds: Annotated[float, Field(gt=0, le=600)] = 10.0


TextPart = ExactPart | NumericPart | ChoicePart | RegexPart
Part = Annotated[TextPart | MathPart | FormatPart | PythonPart, Field(discriminator="kind")]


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
        if self.kind != "composed" and (self.answer or self.parts or self.example):
            raise ValueError("takes answer, parts and example only when its kind is composed")
        if self.kind == "composed" and not self.deciding:
            raise ValueError("needs a part that is required or a gate, since those decide what passes")
        if any(part.weight < 0 for part in self.deciding):
            raise ValueError("can give a negative weight only to a shaping part")
        if self.kind == "composed" and not any(part.weight for part in self.parts):
            raise ValueError("needs a part with a weight, or every reward is 0")
        if not self.description:
            from environments.graders.description import describe

            object.__setattr__(self, "description", describe(self))
        return self

    @property
    def deciding(self) -> list[Part]:
        return [part for part in self.parts if part.role != "shaping"]

    @property
    def files(self) -> list[str]:
        """The hashes of the uploaded files that it runs."""
        return sorted({part.sha256 for part in self.parts if isinstance(part, PythonPart)})
