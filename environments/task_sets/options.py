"""The options of an import, and its report. An option that is left out is worked out from the files."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr

from environments.splits import HELD_OUT_PERCENT
from environments.task_sets.stored import StoredTask
from heldout.cli.tasks import LISTINGS

Column = Annotated[str, Field(max_length=500)]
AnswerForm = Literal["letter", "text", "from_0", "from_1"]
AnswerList = Literal["any", "whole"]

MAX_EXAMPLES = 20


def _listed(value: Any) -> Any:
    return ([value] if value else []) if isinstance(value, str) else value


Columns = Annotated[list[Column], Field(max_length=26), BeforeValidator(_listed)]


class Options(BaseModel):
    """For a column, null means "work it out", and an empty text or list means "none"."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    prompt: Columns | None = Field(None, description="Joined by blank lines. One column may hold chat messages.")
    media: Columns | None = Field(None, description="Images or audio: file names, embedded files or data URIs.")
    instruction: Annotated[str, Field(max_length=10_000)] | None = Field(None, description="Ends every task's prompt.")
    answer: Column | None = None
    answer_after: Column | None = Field(None, description="The answer is what follows this mark, such as ####.")
    answer_list: AnswerList | None = Field(None, description="Whether any item of a list passes, or only all of it.")
    aliases: Columns | None = Field(None, description="Other answers that are accepted.")
    system: Column | None = Field(None, description="A system message for each task.")
    solution: Column | None = Field(None, description="A whole reply that is right.")
    choices: Columns | None = Field(None, description="One column that holds a list, or one column for each choice.")
    distractors: Columns | None = Field(None, description="Wrong choices, among which the answer is placed.")
    answer_form: AnswerForm | None = Field(None, description="How the answer names its choice.")
    tests: Columns | None = Field(None, description="Python that checks the reply's code, in place of an answer.")
    tools: Column | None = Field(None, description="Tools that the model is offered. The answer is its calls.")
    split: Column | None = None
    split_by_content: bool = Field(False, description="Ignore the split that the files give.")
    held_out_percent: Annotated[int, Field(ge=1, le=90)] = HELD_OUT_PERCENT
    evaluation_only: bool = Field(False, description="Hold out every task.")
    skip_bad_rows: bool = False
    skip_conflicts: bool = Field(False, description="Keep the first of each prompt, however many have other answers.")
    text_only: bool = Field(False, description="Import the text of tasks that have images, sound or tools.")
    sheet: Column | None = None
    header_row: Annotated[int, Field(ge=0, le=1000)] | None = Field(None, description="0 when there is no header.")
    delimiter: Literal[",", ";", "\t", "|"] | None = None
    encoding: Annotated[str, Field(max_length=40)] | None = None
    decimal_mark: Literal["point", "comma"] | None = Field(None, description="With point, answers stay as written.")


class Listing(BaseModel):
    count: int = 0
    examples: list[str] = Field([], description=f"The first {MAX_EXAMPLES}, each naming its rows.")

    def add(self, sentence: str) -> None:
        self.count += 1
        if len(self.examples) < MAX_EXAMPLES:
            self.examples.append(sentence)


class Report(BaseModel):
    error: str | None = Field(None, description="Why nothing can be imported, or null.")
    option: str | None = Field(None, description="The option that could put the error right.")
    complete: bool = Field(True, description="False when a preview read only the first rows.")
    rows: int = 0
    tasks: int = 0
    splits: dict[str, int] = {}
    media: dict[str, int] = Field({}, description="How many different files there are of `image` and of `audio`.")
    evaluation_only: bool = False
    sha256: str | None = Field(None, description="Of the tasks as they are stored, whatever file they came from.")
    columns: list[str] = []
    sheets: list[str] = []
    mapping: Options = Field(Options(), description="The options, with all that was worked out.")
    notes: list[str] = []
    bad_rows: Listing = Listing()
    duplicates: Listing = Field(Listing(), description="Repeats of a task. The first was kept.")
    conflicts: Listing = Field(Listing(), description="Repeats with another answer. The first was kept.")
    overlap: Listing = Field(Listing(), description="Rows that were left out because they are also held out.")
    grader: dict[str, Any] | None = Field(None, description="One that fits the answers.")
    sample: list[dict[str, Any]] = Field([], description="The first tasks.")
    _previews: dict[str, str] = PrivateAttr(default_factory=dict)

    @property
    def previews(self) -> dict[str, str]:
        """For the page: data URIs of the sample's files by their hashes, since a preview stores none."""
        return self._previews

    @property
    def listings(self) -> dict[str, Listing]:
        """The listings that are not empty, by title."""
        return {title: getattr(self, name) for name, title in LISTINGS.items() if getattr(self, name).count}

    @property
    def sample_tasks(self) -> list[StoredTask]:
        return [StoredTask(**fields) for fields in self.sample]
