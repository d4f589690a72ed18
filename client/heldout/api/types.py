"""What the client's calls take and return. They are plain dictionaries, and a value that is not known is None.

A running console describes each field at /api/v1/docs/. Money is a decimal string in US dollars.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Union

Json = Mapping[str, Any]
FilePath = Union[str, "os.PathLike[str]"]
Dollars = Union[str, float]
Setting = Union[float, str, bool]
Phase = Literal["baseline", "training", "validation", "evaluation"]
Outcome = Literal["passed", "failed", "scored", "error"]
Status = Literal["queued", "running", "stopping", "succeeded", "failed", "stopped", "lost"]
Kind = Literal["managed", "custom", "external", "imported"]
Verdict = Literal["improved", "regressed", "inconclusive", "unavailable"]
Mode = Literal["train_and_compare", "evaluate"]
Split = Literal["training", "validation", "qualification", "held_out"]


class Limits(TypedDict, total=False):
    spending_limit: Dollars
    # In seconds.
    time_limit: int | None


class PlacedLimits(Limits, total=False):
    cluster: str
    nodes: int


class Labels(TypedDict, total=False):
    name: str
    tags: list[str]
    notes: str


class RecipeSettings(TypedDict, total=False):
    tasks: int
    steps: int
    seed: int
    traces: bool
    max_new_tokens: int
    overrides: Mapping[str, Setting | Sequence[Setting]]
    validation_tasks: int


class Controls(TypedDict, total=False):
    random_rewards: bool
    seeds: int


class RecipeOptions(Labels, PlacedLimits, total=False):
    mode: Mode
    settings: RecipeSettings
    controls: Controls


class RunFilters(TypedDict, total=False):
    q: str
    status: Status | list[Status]
    kind: Kind
    verdict: Verdict
    recipe: str
    tag: str
    archived: bool | Literal["any"]
    sort: str


class AttemptFilters(TypedDict, total=False):
    q: str
    phase: Phase
    outcome: Outcome | Literal["in_progress"]
    task_id: str
    environment: str
    harness: str
    group: str
    step: int
    min_step: int
    max_step: int
    min_reward: float
    max_reward: float
    min_completion_tokens: int
    max_completion_tokens: int
    truncated: bool
    part: str
    min_part: float
    max_part: float
    ordering: str


class TaskOptions(TypedDict, total=False):
    """What is left out is worked out from the files."""

    prompt: str | list[str]
    media: str | list[str]
    instruction: str
    answer: str
    answer_after: str
    answer_list: Literal["any", "whole"]
    aliases: str | list[str]
    system: str
    solution: str
    choices: str | list[str]
    distractors: str | list[str]
    answer_form: Literal["letter", "text", "from_0", "from_1"]
    split: str
    split_by_content: bool
    held_out_percent: int
    evaluation_only: bool
    skip_bad_rows: bool
    skip_conflicts: bool
    text_only: bool
    sheet: str
    header_row: int
    delimiter: Literal[",", ";", "\t", "|"]
    encoding: str
    decimal_mark: Literal["point", "comma"]


class Tally(TypedDict):
    attempts: int
    passed: int
    failed: int
    scored: int
    errors: int
    in_progress: int
    pass_rate: float | None
    mean_reward: float | None


class Step(Tally):
    phase: Phase
    step: int


class Flag(TypedDict):
    code: str
    message: str


class Run(TypedDict):
    id: str
    name: str
    kind: Kind
    status: Status
    reason: str | None
    exit_code: int | None
    waiting_for: str | None
    flags: list[Flag]
    verdict: Verdict | None
    original_trust: str | None
    cost: str | None
    line_cost: str | None
    spending_limit: str | None
    time_limit: int | None
    idle_timeout: int | None
    price_per_hour: str | None
    seconds_left: float | None
    events: dict[str, int]
    results_lost: int
    phases: dict[Phase, Tally]
    plan: dict[Phase, int]
    log_size: int
    pruned: list[str]
    config: dict[str, Any]
    tags: list[str]
    notes: str
    request: dict[str, Any]
    provenance: dict[str, Any]
    resumes: str | None
    resumed_as: str | None
    worker: str | None
    created_by: str | None
    created_at: str
    started_at: str | None
    finished_at: str | None
    released_at: str | None
    ingested_at: str | None
    concluded_at: str | None
    archived_at: str | None
    environment_label: str | None
    model_label: str | None
    algorithm_label: str | None
    task_target: int | None
    final_step: int | None


class Preview(TypedDict):
    blockers: list[dict[str, Any]]
    notes: list[str]
    estimate: dict[str, Any] | None
    detectable_effect: dict[str, Any] | None
    memory: dict[str, Any] | None
    reserves: str | None
    waiting_for: str | None


class _SometimesCompared(TypedDict, total=False):
    step: int | None
    looks: int | None
    earlier: dict[str, Any] | None
    look: int | None
    alpha: float | None
    shares: list[dict[str, Any]] | None
    best_constant: dict[str, Any] | None
    pass_at_k: list[dict[str, Any]] | None
    cut_off: dict[str, Any] | None
    warm_start: dict[str, Any] | None
    transfer: dict[str, Any] | None
    environments: list[dict[str, Any]] | None
    overall: Verdict | None
    tests: int | None
    sampling: dict[str, Any] | None
    validation: dict[str, Any] | None
    judges: list[str] | None
    sides: list[dict[str, Any]] | None


class Comparison(_SometimesCompared):
    verdict: Verdict
    reason: str | None
    trust: Literal["verified", "imported", "self_reported"] | None
    pairs: int | None
    both_passed: int | None
    fixed: int | None
    regressed: int | None
    both_failed: int | None
    missing: int | None
    difference: float | None
    interval: list[float] | None
    p_value: float | None
    method: str | None
    measure: str | None
    baseline_score: float | None
    evaluation_score: float | None
    warning_codes: list[str]
    warnings: list[str]
    summary: str
    detail: str
    checks: list[dict[str, Any]]


class TwoRuns(TypedDict):
    a: str
    b: str
    a_phase: Phase
    b_phase: Phase
    comparison: Comparison
    differing_settings: list[dict[str, Any]]


class ChangedTask(TypedDict):
    task_id: str
    baseline_score: float
    evaluation_score: float
    baseline: dict[str, Any]
    evaluation: dict[str, Any]


class _AttemptColumns(TypedDict):
    seq: int
    phase: Phase
    task_id: str
    attempt: int
    step: int | None
    harness: str | None
    environment: str | None
    group: str | None
    source: str | None
    outcome: Outcome | None
    reward: float | None
    duration_ms: float | None
    message: str | None
    note: str | None
    has_trace: bool
    received_at: str


class _Attempt(_AttemptColumns):
    grading: dict[str, Any] | None
    usage: dict[str, int | None] | None
    reward_parts: dict[str, float] | None


class ListedAttempt(_Attempt):
    task: str | None
    distinct_task: str | None
    reply: str | None


class TracedAttempt(_Attempt):
    trace: dict[str, Any] | None


class AttemptRow(_AttemptColumns):
    """Each part of the reward adds a column, named `part.NAME`."""

    run: str
    # None for an attempt that neither passed nor failed, so that a mean of the column is the pass rate.
    passed: bool | None
    task: str | None
    expected: str | None
    answer: str | None
    reason: str | None
    truncated: bool | None
    turns: int | None
    tool_calls: int | None
    prompt_tokens: int | None
    completion_tokens: int | None


class _PointPlace(TypedDict):
    seq: int
    step: int | None
    wall_time: float | None


class Point(_PointPlace):
    value: float | Literal["NaN", "Infinity", "-Infinity"]


class RunSeries(TypedDict):
    run: str
    name: str
    phase: Phase | None
    count: int
    points: list[Point]


class MetricRow(_PointPlace):
    run: str
    name: str
    phase: Phase | None
    value: float


class Findings(TypedDict):
    results: list[dict[str, Any]]
    checks: list[dict[str, str]]
    attempts: int


class Group(TypedDict):
    size: int
    rewarded: int
    mean_reward: float | None
    reward_std: float | None
    members: list[dict[str, Any]]


class SavedFile(TypedDict):
    path: str
    size: int
    sha256: str


class Output(SavedFile):
    url: str


class TaskSet(TypedDict):
    id: str
    name: str
    adapter: str
    origin: str
    sha256: str
    size: int
    tasks: int
    splits: dict[Split, int]
    media: list[Literal["image", "audio"]]
    evaluation_only: bool
    report: dict[str, Any]
    created_by: str
    created_at: str


class StoredTask(TypedDict):
    id: str
    split: Split
    prompt: str
    messages: list[dict[str, Any]] | None
    answer: str
    solution: str | None
    columns: dict[str, Any]


class Recipe(TypedDict):
    id: str
    shipped: bool
    title: str
    summary: str
    digest: str
    available: bool
    unavailable_reason: str | None
    launchable: bool
    qualification: dict[str, Any] | None
    model: dict[str, Any]
    environment: dict[str, Any]
    grader: dict[str, Any]
    prompt: dict[str, Any]
    environments: list[dict[str, Any]]
    guards: list[dict[str, Any]]
    validation: dict[str, Any] | None
    evaluation: dict[str, Any]
    trainer: dict[str, Any]
    warm_start: dict[str, Any] | None
    harnesses: dict[str, Any] | None
    runtime: dict[str, Any]
    outputs: list[str]
    defaults: dict[str, Any]
    max_tasks: int


class SweepRun(TypedDict):
    run: str
    status: Status
    overrides: dict[str, Setting]
    cost: str
    spending_limit: str


class SweepArm(SweepRun):
    validation: Tally | None
    absence: str | None


class Sweep(TypedDict):
    id: str
    name: str
    recipe: str
    status: Status
    varied: list[str]
    validation_tasks: int
    baseline: SweepArm
    arms: list[SweepArm]
    chosen: str | None
    decision: str | None
    winner: SweepRun
    cost: str
    spending_limit: str
    created_at: str
