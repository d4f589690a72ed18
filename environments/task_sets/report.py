"""What an import found. The command, the preview and a stored set all show this."""

from typing import Any

from pydantic import BaseModel, Field

from environments.task_sets.options import Options
from environments.task_sets.stored import StoredTask
from heldout.cli.tasks import LISTINGS

MAX_EXAMPLES = 20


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

    @property
    def listings(self) -> dict[str, Listing]:
        """Those that have something to say, by what to call them."""
        return {title: getattr(self, name) for name, title in LISTINGS.items() if getattr(self, name).count}

    @property
    def sample_tasks(self) -> list[StoredTask]:
        return [StoredTask(**fields) for fields in self.sample]
