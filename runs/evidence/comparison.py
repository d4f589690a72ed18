"""The comparison, as the API returns it and a bundle holds it."""

from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from runs.protocol.manifest import Serving, TaughtStage, Teacher
from runs.protocol.vocabulary import Phase

Verdict = Literal["improved", "regressed", "inconclusive", "unavailable"]
Trust = Literal["verified", "self_reported", "imported"]
Reason = Literal[
    "not_finished",
    "no_baseline",
    "no_evaluation",
    "different_tasks",
    "held_out_leak",
    "different_settings",
    "missing_evidence",
    "evidence_mismatch",
    "validation_only",
]
Measure = Literal["pass_rate", "reward"]
Cause = Literal["unreadable", "wrong", "right"]
WarningCode = Literal[
    "no_better_than_constant",
    "outputs_unchanged",
    "reward_rose_without_gain",
    "gain_from_cut_off",
    "training_data_unchecked",
    "trained_against_judge",
    "endpoint_unchecked",
    "endpoint_temperature",
]


class Document(BaseModel):
    """Part of a bundle. It may come from a stranger, and JSON has no NaN."""

    model_config = ConfigDict(allow_inf_nan=False)


class Check(Document):
    name: str
    result: Literal["passed", "failed", "skipped"]
    detail: str


class Share(Document):
    """The tasks whose baseline answers were of one kind, and their part of the difference."""

    baseline: Cause
    tasks: int
    difference: float


class Constant(Document):
    answer: str
    score: float


class PassAtK(Document):
    """For k = 1 it is the mean over all attempts, which is also called avg@n for n attempts at a task."""

    k: int
    tasks: int
    baseline: float
    evaluation: float
    # Of the difference.
    interval: tuple[float, float] | None = None

    @property
    def difference(self) -> float:
        return self.evaluation - self.baseline


class Sampling(Document):
    """How both sides were scored, where that was not one greedy attempt at each task."""

    attempts: int
    temperature: float


class ValidationPoint(Document):
    step: int
    # The mean over the tasks that have a result.
    score: float | None
    interval: tuple[float, float] | None
    tasks: int
    errors: int


class Validation(Document):
    """How the checkpoint that met the held-out tasks was chosen."""

    measure: Measure
    keep: Literal["best", "last"]
    patience: int | None
    chosen_step: int
    stopped_early: bool
    points: list[ValidationPoint]

    @property
    def listed(self) -> list[ValidationPoint]:
        """As many as suit a table, with the chosen one and the last among them."""
        steps = {self.chosen_step, *(each.step for each in self.points[:: -(len(self.points) // 25 + 1)])}
        return [point for point in self.points if point.step in steps]


class Gain(Document):
    """What one stage of training changed, by the same rule as the verdict."""

    verdict: Verdict
    pairs: int
    missing: int
    before: float | None
    after: float | None
    difference: float | None
    interval: tuple[float, float] | None
    p_value: float | None


class WarmStartScore(Document):
    examples: int
    # From the baseline to the warm start, and from there to the evaluation.
    supervised: Gain
    grpo: Gain


class Cell(Document):
    """One model in one harness, over the tasks that have a result on both sides."""

    score: float | None
    interval: tuple[float, float] | None
    tasks: int
    # Attempts that were errors or unfinished.
    errors: int
    # Means over the other attempts.
    turns: float | None
    tool_calls: float | None
    prompt_tokens: float | None
    completion_tokens: float | None


class HarnessRow(Document):
    harness: str
    # None when the run does not say what it trained in.
    trained_on: bool | None
    baseline: Cell
    warm_start: Cell | None
    evaluation: Cell
    change: Gain
    change_from_warm_start: Gain | None


class Transfer(Document):
    harnesses: list[HarnessRow]
    # The level of each harness's test.
    alpha: float
    # The change over all the harnesses that were not trained on.
    not_trained_on: Gain | None


class EarlierRun(Document):
    id: str
    launched_at: AwareDatetime
    looks: int
    # None if it was not sealed yet, or had been deleted.
    verdict: Verdict | None
    deleted: bool


class Earlier(Document):
    """The team's other runs that had been evaluated on any of the same tasks when this one was sealed."""

    runs: int = 0
    looks: Annotated[int, Field(ge=0, lt=2**63)] = 0
    # The last of them, oldest first.
    latest: list[EarlierRun] = []


class CutOff(Document):
    """The held-out replies that ran out of tokens, where brevity is not the aim."""

    limit: int
    # False if a launch chose the limit, or the run scored a candidate.
    qualified: bool
    # Of the baseline.
    attempts: int
    baseline: int
    evaluation: int

    @property
    def bars_a_gain(self) -> bool:
        """A recipe would not have qualified with this limit."""
        return not self.qualified and 2 * self.baseline > self.attempts


class EnvironmentRow(Gain):
    # None for the tasks that name no environment, beside others that do.
    name: str | None
    # It was only scored, and is no part of the overall figures.
    guard: bool
    measure: Measure | None
    # It fell so far, or so many of its results are missing, that the run cannot be called improved.
    could_have_regressed: bool
    pass_at_k: list[PassAtK] | None
    cut_off: CutOff | None = None
    warning_codes: list[WarningCode]

    @property
    def label(self) -> str:
        return self.name or "(unnamed)"


class SideRow(Serving):
    phase: Phase
    score: float | None
    cost_per_thousand: float


class TeacherRow(Teacher):
    stage: TaughtStage
    tasks: int


class Figures(Document):
    """What is not known is null."""

    pairs: int | None = None
    both_passed: int | None = None
    fixed: int | None = None
    regressed: int | None = None
    both_failed: int | None = None
    missing: int | None = None
    difference: float | None = None
    interval: tuple[float, float] | None = None
    p_value: float | None = None
    method: Literal["mcnemar", "sign_flip"] | None = None
    measure: Measure | None = None
    baseline_score: float | None = None
    evaluation_score: float | None = None
    # The evaluation step that counts, and the number of steps that were evaluated.
    step: int | None = None
    looks: int | None = None
    # Which look at these tasks it is, over all runs, and the level that follows.
    earlier: Earlier | None = None
    look: int | None = None
    alpha: float | None = None
    shares: list[Share] | None = None
    best_constant: Constant | None = None
    pass_at_k: list[PassAtK] | None = None
    cut_off: CutOff | None = None
    warm_start: WarmStartScore | None = None
    transfer: Transfer | None = None
    # With several environments: each one's result, the verdict of the figures above alone, and the number of tests
    # that share the look's level.
    environments: list[EnvironmentRow] | None = None
    overall: Verdict | None = None
    tests: int | None = None
    sampling: Sampling | None = None
    validation: Validation | None = None
    # The models whose opinion decided what passed.
    judges: list[str] | None = None
    # Where an endpoint is a side.
    sides: list[SideRow] | None = None
    teachers: list[TeacherRow] | None = None

    @property
    def algorithm(self) -> str:
        """Of the stage that follows a warm start."""
        return "Distillation" if any(row.stage == "distillation" for row in self.teachers or []) else "GRPO"


class _Finding(Document):
    verdict: Verdict
    reason: Reason | None = None
    trust: Trust | None = None


class Comparison(Figures, _Finding):
    warning_codes: list[WarningCode] = []
    # The rest is wording, which a verifier does not compare.
    warnings: list[str] = []
    summary: str = ""
    detail: str = ""
    checks: list[Check] = []
    # The version of the grading rules that the saved answers were last held to, where another graded them.
    regraded_by: int | None = Field(None, exclude_if=lambda value: value is None)

    @property
    def overall_label(self) -> str:
        """What the figures are about, where there are several environments."""
        return "Without guards" if any(row.guard for row in self.environments or []) else "Over all environments"


WORDING = {"warnings", "summary", "detail", "checks", "regraded_by"}


class Unavailable(Exception):
    """No verdict can be given. The message is the sentence that says why."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail
