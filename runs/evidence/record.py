"""What a bundle says of its run (`data/manifest.json`), and the lines of its tables."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, Field, ValidationInfo, model_validator

from runs.evidence.comparison import Document, Earlier
from runs.protocol.events import EARLIEST_TIME, LATEST_TIME, MAX_REWARD, Name, Number, RewardParts, Step
from runs.protocol.manifest import JobManifest, ResultRow, Stage
from runs.protocol.vocabulary import Phase, RunKind, Status

FORMAT_VERSION = 1
Label = Annotated[str, Field(max_length=200)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
# Postgres takes dates that Python cannot read back, and one of them would break a team's list of runs.
Moment = Annotated[AwareDatetime, Field(gt=datetime(1970, 1, 1, tzinfo=UTC), lt=datetime(9000, 1, 1, tzinfo=UTC))]


class RunFacts(Document):
    id: str
    name: Label
    kind: Literal[RunKind.MANAGED, RunKind.CUSTOM, RunKind.EXTERNAL]
    status: Literal[Status.SUCCEEDED, Status.FAILED, Status.STOPPED, Status.LOST]
    reason: str | None = None
    exit_code: Annotated[int, Field(ge=-(2**31), lt=2**31)] | None = None
    started_at: Moment | None = None
    finished_at: Moment | None = None
    plan: dict[Phase, Count] = {}
    final_step: Count | None = None
    model_label: Label | None = None
    environment_label: Label | None = None
    algorithm_label: Label | None = None
    config: dict[str, Any] = {}


class OutputEntry(Document):
    path: str
    # Where the bundle holds it. Not every path is a name that every file system takes.
    file: str
    size: Count
    sha256: str


class Leak(Document):
    """Held-out tasks that a run trained on: this one, or one that its weights came from."""

    run_id: str
    tasks: Count
    # The first of them, by their ids in the evaluation.
    task_ids: list[str]


class Record(Document):
    format_version: int = FORMAT_VERSION
    sealed_at: Moment
    run: RunFacts
    # The lines in each phase's results.
    attempts: dict[Phase, Count] = {}
    # Events that may have been held-out results, and are not among those lines. None if they were not counted.
    results_lost: Count | None = None
    # The last evaluation's lines may be of an earlier checkpoint, or of several. None if that was not looked into.
    checkpoints_mixed: bool | None = None
    outputs: list[OutputEntry] = []
    # All training that the weights may have been through, that of the runs which this one resumes included.
    stages: list[Stage] = []
    # None for a self-reported run, and for a managed one that left no readable manifest.
    job: JobManifest | None = None
    # What the console knew of other runs, and of the texts in traces, which may be pruned.
    leaks: list[Leak] = []
    # None in evidence that was sealed before looks were numbered. It keeps the level that it had.
    earlier: Earlier | None = Earlier()

    @property
    def declared_step(self) -> int | None:
        """Where validation chooses the checkpoint, the one evaluation is of a step that no launch could name."""
        return None if self.job and self.job.selection else self.run.final_step

    @model_validator(mode="after")
    def _as_sealed(self, info: ValidationInfo) -> Self:
        if info.mode == "json" and "earlier" not in self.model_fields_set:
            self.earlier = None
        return self


class ResultLine(ResultRow):
    # The attempt's place in the order of arrival, by which a trace names it.
    seq: Count
    task_id: Name
    attempt: Annotated[int, Field(ge=1, lt=2**31)] = 1
    step: Step | None = None
    harness: Name | None = None
    environment: Name | None = None
    group: Name | None = None
    source: Name | None = None
    reward: Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD)] | None = None
    duration_ms: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    message: str | None = None
    note: str | None = None
    reward_parts: RewardParts = Field(None, exclude_if=lambda parts: parts is None)


class TraceLine(Document):
    seq: Count
    task_id: str
    trace: dict[str, Any]


class MetricLine(Document, allow_inf_nan=True):
    name: Name
    phase: Phase | None
    step: Step | None
    source: Name | None
    value: Number
    wall_time: Annotated[float, Field(ge=EARLIEST_TIME, le=LATEST_TIME)] | None = None
