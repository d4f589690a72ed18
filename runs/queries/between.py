"""Compares any two runs on the held-out tasks that they share: their scores, settings and results task by task."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from runs.evidence.assessment import judge, note_models
from runs.evidence.comparison import Comparison, Trust, Unavailable, Verdict
from runs.evidence.looks import Level, level_of
from runs.evidence.mix import Mix
from runs.evidence.pairing import change, pair, require_same_settings, require_shared_tasks
from runs.evidence.sides import Side, compact, key_of, split_key
from runs.evidence.statistics import ALPHA
from runs.evidence.verdict import transfer_of
from runs.evidence.wording import WARNINGS, counted, put_in_words, some_of, unavailable
from runs.models import Run
from runs.protocol.manifest import JobManifest
from runs.protocol.vocabulary import Phase, RunKind
from runs.queries.changes import Changes, Scoring
from runs.queries.comparison import comparison_of, original_trust
from runs.queries.results import results_of
from runs.queries.sealed import Sealed

# A run with only one held-out phase has no verdict of its own, and can still be a side.
_HARMLESS = (None, "no_baseline", "no_evaluation")
_WEAKEST_FIRST: tuple[Trust, ...] = ("self_reported", "imported", "verified")
_LABELS = ("kind", "model_label", "environment_label", "algorithm_label", "final_step")
_OF_A_COMMAND = ("command", "setup_command", "runtime", "image", "gpus", "env")
_CONDITIONS = ("prompt", "decoding", "grader", "environments")
_OF_A_ROLLOUT = (
    "harnesses.sandbox",
    "harnesses.image",
    "harnesses.limits.",
    "prompt.max_",
)
# Where a self-reported run states its sandbox and limits, in its `config`.
SANDBOX_CONFIG = "sandbox_limits"
# Where an imported evaluation log lists the scorers, metrics or filters that count.
SCORE_CONFIG = "scored_by"


@dataclass(frozen=True)
class Between:
    a: Scoring
    b: Scoring
    # Its baseline is `a`, and its evaluation is `b`.
    comparison: Comparison
    changes: Changes | None = None


@dataclass(frozen=True)
class Setting:
    name: str
    a: Any
    b: Any


def compare_runs(a: Run, b: Run) -> Between:
    """Each run enters with its evaluation, or with its baseline if it has none."""
    first, second = _scoring(a), _scoring(b)
    try:
        trust = min(_trust(a), _trust(b), key=_WEAKEST_FIRST.index)
        before, after = first.side(), second.side()
        if (before.environments == {None}) != (after.environments == {None}):
            first, second = replace(first, named=False), replace(second, named=False)
            before, after = first.side(), second.side()
        require_shared_tasks(before, after)
        _require_same_sandboxes(a, b, before, after)
        _require_same_scores(a, b)
        shared = before.tasks.keys() & after.tasks.keys()
        unshared = len(before.tasks) + len(after.tasks) - 2 * len(shared)
        if unshared:
            before, after = before.only(shared), after.only(shared)
        require_same_settings(before, after)
    except Unavailable as cause:
        return Between(first, second, unavailable(cause, None))
    pairing = pair(before, after)
    level = min(_level(first, before), _level(second, after), key=attrgetter("alpha"))
    guards = JobManifest.model_validate(manifest).members("guards") if (manifest := _manifest(b)) else ()
    mix = Mix(pairing, guards, managed=b.kind == RunKind.MANAGED)
    comparison = judge(mix, level)
    # A run's own warnings speak of a baseline and a trained model, which these two need not be.
    comparison.trust, comparison.warning_codes = trust, []
    comparison.transfer = transfer_of(mix.overall, comparison.alpha or ALPHA)
    jobs = [JobManifest.model_validate(manifest) if (manifest := _manifest(run)) else None for run in (a, b)]
    note_models(comparison, (jobs[0], first.phase), (jobs[1], second.phase))
    put_in_words(comparison)
    comparison.warnings = [*(WARNINGS[code] for code in comparison.warning_codes), *_warnings(first, second, unshared)]
    return Between(first, second, comparison, Changes(first, second, pairing))


def differing_settings(a: Run, b: Run) -> list[Setting]:
    first, second = dict(_flat(_settings(a))), dict(_flat(_settings(b)))
    settings = (Setting(name, first.get(name), second.get(name)) for name in sorted(first | second))
    return [setting for setting in settings if setting.a != setting.b]


def _scoring(run: Run) -> Scoring:
    evaluated = run.attempts.filter(phase=Phase.EVALUATION).exists()
    return Scoring(run, Phase.EVALUATION if evaluated else Phase.BASELINE)


def _level(scoring: Scoring, side: Side) -> Level:
    """The level of the run's own look, so that comparing again cannot avoid it. A baseline is not a look."""
    if scoring.phase == Phase.BASELINE:
        return Level(ALPHA)
    record = Sealed(scoring.run).record
    return (
        level_of(side, record.declared_step, record.earlier) if record else level_of(side, scoring.run.final_step, None)
    )


def _trust(run: Run) -> Trust:
    own = comparison_of(run)
    if own["reason"] not in _HARMLESS or own["trust"] is None:
        raise Unavailable(own["reason"] or "missing_evidence", f"{run.name}: {own['detail']}")
    if any(check["result"] == "failed" for check in own["checks"]):
        raise Unavailable("held_out_leak", f"{run.name} was evaluated on tasks that it had trained on.")
    return "self_reported" if original_trust(run) == "self_reported" else own["trust"]


def _require_same_sandboxes(a: Run, b: Run, before: Side, after: Side) -> None:
    """An agent's score moves with its limits as much as with its weights, so here a warning is not enough."""
    first, second = dict(_flat(_sandbox(a))), dict(_flat(_sandbox(b)))
    if changed := [name for name in sorted(first | second) if first.get(name) != second.get(name)]:
        raise Unavailable("different_settings", f"The runs differ in their sandboxes or limits: {some_of(changed)}.")
    if first and _task_set(a) != _task_set(b):
        raise Unavailable("different_tasks", "The runs used different task sets, whose tests need not be the same.")
    if first and (unshared := before.tasks.keys() ^ after.tasks.keys()):
        raise Unavailable("different_tasks", f"Only one of the runs was scored on {some_of(unshared)}.")


def _require_same_scores(a: Run, b: Run) -> None:
    """The same replies score higher by a looser filter. A run with more tasks may have more scores."""
    first, second = (
        set(map(str, names)) if isinstance(names := run.config.get(SCORE_CONFIG), list) else set() for run in (a, b)
    )
    if first - second and second - first:
        scores = f"{some_of(first - second)} in one, and {some_of(second - first)} in the other"
        raise Unavailable("different_settings", f"The runs were scored differently: by {scores}.")


def _task_set(run: Run) -> object:
    return dict(_flat(_manifest(run).get("recipe", {}))).get("environment.settings.sha256")


def _sandbox(run: Run) -> dict[str, Any]:
    """Empty for a run that states none. An imported manifest may hold anything."""
    recipe = dict(_flat(_manifest(run).get("recipe", {})))
    if any(name.startswith("harnesses.") for name in recipe):
        return {name: value for name, value in recipe.items() if name.startswith(_OF_A_ROLLOUT)}
    return {name: run.config[name] for name in run.config.keys() & {SANDBOX_CONFIG}}


def _warnings(first: Scoring, second: Scoring, unshared: int) -> Iterator[str]:
    if unshared:
        yield f"Left out: {counted(unshared, 'task')} that only one of the runs was scored on."
    for run in (each.run for each in (first, second) if _manifest(each.run).get("candidate")):
        yield f"{run.name}: {WARNINGS['training_data_unchecked']}"
    if len({manifest.get("grading_rules", 1) for each in (first, second) if (manifest := _manifest(each.run))}) > 1:
        yield "The runs were graded by different versions of the grading rules, which can move a score by itself."
    before, after = (
        _manifest(each.run).get("phases", {}).get(each.phase, {}).get("conditions") for each in (first, second)
    )
    if before and after and (changed := [name for name in _CONDITIONS if before.get(name) != after.get(name)]):
        yield f"The runs differ in {' and '.join(changed)}, so the difference is not due to the weights alone."


def _manifest(run: Run) -> dict[str, Any]:
    return (run.evidence.manifest if hasattr(run, "evidence") else None) or {}


def _settings(run: Run) -> dict[str, Any]:
    spec, manifest = run.spec or {}, _manifest(run)
    job = manifest or spec.get("job", {})
    labels = {name: getattr(run, name) for name in _LABELS}
    if "recipe" in job:
        return labels | {name: job.get(name) for name in ("mode", "settings", "recipe", "provenance")}
    return (
        labels | {"config": run.config, "provenance": run.provenance} | {name: spec.get(name) for name in _OF_A_COMMAND}
    )


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


class TaskResult(BaseModel):
    # The mean over the task's attempts: 1 for a pass, 0 for a failure, or the reward of one that was scored.
    score: float
    answer: str | None


class TaskAgreement(BaseModel):
    phase: Phase
    environment: str | None
    task_id: str
    task: str | None
    agrees: bool
    # Null unless both runs kept a hash of each reply.
    same_reply: bool | None
    run: TaskResult
    other: TaskResult


class PhaseAgreement(BaseModel):
    shared: int
    same_outcome: int
    same_reply: int | None
    only_run: int
    only_other: int


class Verdicts(BaseModel):
    run: Verdict
    other: Verdict


class Agreement(BaseModel):
    verdicts: Verdicts
    phases: dict[Phase, PhaseAgreement] = {}
    tasks: list[TaskAgreement] = []


class _Task:
    def __init__(self) -> None:
        self.values: list[float] = []
        self.replies: set[bytes | str | None] = set()
        self.text: str | None = None
        self.answer: str | None = None

    def result(self) -> TaskResult:
        return TaskResult(score=fmean(self.values), answer=self.answer)


def agreement_of(run: Run, other: Run) -> Agreement:
    """Shows whether a run was reproduced. Training samples at random, so its attempts are not expected to repeat."""
    agreement = Agreement(verdicts=Verdicts(run=comparison_of(run)["verdict"], other=comparison_of(other)["verdict"]))
    for phase in (Phase.BASELINE, Phase.EVALUATION):
        ours, theirs = _tasks(run, phase), _tasks(other, phase)
        if not (ours or theirs):
            continue
        shared = list(_shared(phase, ours, theirs))
        replies = [task.same_reply for task in shared if task.same_reply is not None]
        agreement.tasks += shared
        agreement.phases[phase] = PhaseAgreement(
            shared=len(shared),
            same_outcome=sum(task.agrees for task in shared),
            same_reply=sum(replies) if replies else None,
            only_run=len(ours) - len(shared),
            only_other=len(theirs) - len(shared),
        )
    return agreement


def _tasks(run: Run, phase: Phase) -> dict[str, _Task]:
    side = Scoring(run, phase).side()
    tasks: dict[str, _Task] = {}
    for row in filter(side.counts, results_of(run, phase)):
        attempt = compact(row)
        if (value := attempt.value(by_reward=False)) is not None:
            task = tasks.setdefault(key_of(row), _Task())
            task.values.append(value)
            task.replies.add(attempt.reply)
            if row.grading:
                task.text, task.answer = row.grading.task, row.grading.answer
    return tasks


def _shared(phase: Phase, ours: dict[str, _Task], theirs: dict[str, _Task]) -> Iterator[TaskAgreement]:
    for key, one in ours.items():
        if two := theirs.get(key):
            environment, task_id = split_key(key)
            yield TaskAgreement(
                phase=phase,
                environment=environment,
                task_id=task_id,
                task=one.text or two.text,
                agrees=not change(one.result().score, two.result().score),
                same_reply=None if None in one.replies | two.replies else one.replies == two.replies,
                run=one.result(),
                other=two.result(),
            )
