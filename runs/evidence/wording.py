"""The sentences that pages, the API, reports and the verifier all use for a comparison."""

from collections.abc import Iterator

from runs.evidence.comparison import (
    Cause,
    Check,
    Comparison,
    Earlier,
    EnvironmentRow,
    Reason,
    Transfer,
    Trust,
    Unavailable,
    Validation,
    WarningCode,
)
from runs.evidence.statistics import ALPHA

ONE_CHECKPOINT = (
    "The interval covers one checkpoint: it allows for the choice of tasks, not for how training varies between seeds."
)
REASONS: dict[Reason, str] = {
    "not_finished": "Only a run that succeeded gets a verdict.",
    "no_baseline": "There is no baseline to compare with.",
    "no_evaluation": "There is no evaluation to compare.",
    "different_tasks": "The two sides were scored on different tasks.",
    "held_out_leak": "A held-out task was trained on.",
    "different_settings": "The two sides were scored under different settings.",
    "missing_evidence": "Some of the evidence is missing.",
    "evidence_mismatch": "The evidence does not match its record.",
    "validation_only": "This run was scored on validation tasks, so it gets no verdict.",
}
TRUST: dict[Trust | None, str] = {
    "verified": "Heldout ran the recipe and checked the saved evidence.",
    "self_reported": "The program reported its own results. Heldout computed the figures, but graded nothing.",
    "imported": "Another console's bundle. Its signature proves where it came from, not that it is true.",
    None: "The evidence has not passed the check.",
}
WARNINGS: dict[WarningCode, str] = {
    "no_better_than_constant": "The trained model does no better than giving the same constant answer to every task.",
    "outputs_unchanged": "The trained model's outputs equal the baseline's: it learnt nothing, or was not loaded.",
    "reward_rose_without_gain": "Training reward rose, but the held-out results show no established gain.",
    "gain_from_cut_off": (
        "Most of the gain is on tasks whose baseline reply was cut off, so it may be no more than shorter replies."
    ),
    "training_data_unchecked": (
        "The candidate's training data was not checked for leaks. If it held these tasks, the score is too high."
    ),
    "trained_against_judge": (
        "The judge that paid for training also scored the held-out tasks, so a gain may only be in pleasing it. "
        "Read some replies, or give the recipe another judge of held-out tasks."
    ),
    "endpoint_unchecked": "An endpoint's weights, settings and training data cannot be checked, and may change.",
    "endpoint_temperature": "An endpoint takes no temperature, so it sampled at its own.",
}
CAUSES: dict[Cause, str] = {
    "unreadable": "Cut off or unreadable",
    "wrong": "Readable but wrong",
    "right": "Right",
}
_LISTED = 3


def score_text(score: float | None, measure: str | None) -> str:
    if score is None:
        return "unavailable"
    return f"{score:.4g}" if measure == "reward" else f"{score:.1%}"


def change_text(change: float | None, measure: str | None) -> str:
    """A change of pass rate is in percentage points."""
    if change is None:
        return "unavailable"
    return (f"{change:+.3g}" if measure == "reward" else f"{change * 100:+.1f}").replace("-", "−")


def p_text(p_value: float | None) -> str:
    return "unavailable" if p_value is None else "< 0.0001" if p_value < 0.0001 else f"{p_value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: set[str] | list[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    # A task's key has a NUL between its environment and its id.
    return ", ".join(sorted(names)[:_LISTED]).replace("\0", "/") + more


def unavailable(cause: Unavailable, trust: Trust | None, checks: list[Check] | None = None) -> Comparison:
    return Comparison(
        verdict="unavailable",
        reason=cause.reason,
        trust=trust,
        summary=REASONS[cause.reason],
        detail=cause.detail,
        checks=checks or [],
    )


def put_in_words(comparison: Comparison) -> None:
    comparison.warnings = [WARNINGS[code] for code in comparison.warning_codes]
    for code in (code for code in WARNINGS if code not in comparison.warning_codes):
        if names := [row.label for row in comparison.environments or [] if code in row.warning_codes and not row.guard]:
            comparison.warnings.append(f"{some_of(names)}: {WARNINGS[code]}")
    comparison.summary = " ".join([*_regressions(comparison), _summary(comparison)])
    if comparison.judges:
        comparison.summary += f" This rests on a model's judgement: the judge was {some_of(comparison.judges)}."
    choice = choice_text(comparison.validation) if comparison.validation else ""
    sentences = (_grounds(comparison), _limit(comparison), _attempts(comparison), choice, *_looks(comparison))
    comparison.detail = " ".join(filter(None, (*sentences, *teacher_sentences(comparison), _stages(comparison))))


def _regressions(comparison: Comparison) -> Iterator[str]:
    rows = [row for row in comparison.environments or [] if row.verdict == "regressed"]
    for row in rows[:_LISTED]:
        owner = "The guard" if row.guard else "The environment"
        yield f"{owner} {row.label} regressed: its {_movement(row, row.before, row.after)}."
    if len(rows) > _LISTED:
        yield f"Also regressed: {some_of([row.label for row in rows[_LISTED:]])}."


def _summary(comparison: Comparison) -> str:
    sentence = "no task has a result on both sides."
    if comparison.pairs:
        sentence = f"the {_movement(comparison, comparison.baseline_score, comparison.evaluation_score)}."
    return f"{comparison.overall_label}, {sentence}" if comparison.environments else sentence[0].upper() + sentence[1:]


def _movement(result: Comparison | EnvironmentRow, before: float | None, after: float | None) -> str:
    measure = result.measure
    name, unit = ("mean reward", "") if measure == "reward" else ("pass rate", " points")
    change = change_text(result.difference, measure) + unit
    if result.interval:
        change += f", 95% interval {interval_text(result.interval, measure, of_change=True)}"
    scores = f"from {score_text(before, measure)} to {score_text(after, measure)}"
    return f"{name} went {scores} on {counted(result.pairs or 0, 'held-out task')} ({change})"


def _attempts(comparison: Comparison) -> str:
    """Whether the model solves tasks that it could not before, or only the same ones more often."""
    if not comparison.pass_at_k or (last := comparison.pass_at_k[-1]).k == 1:
        return ""
    heat = f" at temperature {comparison.sampling.temperature:g}" if comparison.sampling else ""
    scores = f"from {score_text(last.baseline, None)} to {score_text(last.evaluation, None)}"
    text = f"The pass rate is avg@{last.k}{heat}, and pass@{last.k} went {scores}"
    if last.interval is None:
        return f"{text}."
    text += f" (95% interval of the change {interval_text(last.interval, None, of_change=True)})."
    if comparison.verdict == "improved" and last.interval[0] <= 0:
        text += " So the model is more reliable, but it is not shown to solve more tasks."
    return text


def choice_text(validation: Validation) -> str:
    points, step = validation.points, validation.chosen_step
    which = f"the {validation.keep} of {counted(len(points), 'checkpoint')} on validation"
    if validation.keep == "best" and all(point.score is None for point in points):
        which = "the last, as validation gave no result"
    text = f"Only step {step:,}, {which}, met the held-out tasks."
    if validation.stopped_early:
        waited = counted(validation.patience or 0, "validation")
        text = f"Training stopped at step {points[-1].step:,}, after {waited} with no gain. {text}"
    return text


def _grounds(comparison: Comparison) -> str:
    rows = comparison.environments or []
    if any(row.verdict == "regressed" for row in rows):
        return "A significant regression in any environment decides the verdict."
    if comparison.overall == "improved" and (unsure := [row.label for row in rows if row.could_have_regressed]):
        return f"The overall score rose, but {some_of(unsure)} fell or lacks results, and may have regressed."
    missing = counted(comparison.missing or 0, "missing result")
    if comparison.verdict != "inconclusive":
        return "The interval and the test agree" + (
            f", even at the worst for {missing}." if comparison.missing else "."
        )
    if comparison.cut_off and comparison.cut_off.bars_a_gain:
        return "Most baseline replies were cut off, so a gain would only show brevity. Allow longer replies."
    if comparison.interval is None or comparison.p_value is None or comparison.alpha is None:
        return "There are too few pairs for an interval."
    clear, significant = (
        not comparison.interval[0] <= 0 <= comparison.interval[1],
        comparison.p_value < comparison.alpha,
    )
    if clear and significant:
        return f"The interval and the test agree, but {missing} could undo that."
    if clear and comparison.p_value < ALPHA and (comparison.look or 1) > 1:
        return "After so many looks at these tasks, a change of this size could be chance. Fresh tasks would settle it."
    if clear and comparison.p_value < ALPHA and (comparison.tests or 1) > 1:
        return "Among so many tests, a change of this size could be chance. More tasks would settle it."
    if clear or significant:
        return "The interval and the test disagree, so the change could be chance. More tasks would settle it."
    return "A change of this size could be chance. That is not evidence that nothing changed."


def _limit(comparison: Comparison) -> str:
    cut = comparison.cut_off
    if cut is None or not (cut.baseline or cut.evaluation):
        return ""
    sides = f"{cut.baseline:,} of {cut.attempts:,} replies in the baseline, and {cut.evaluation:,} in the evaluation"
    return f"The limit of {counted(cut.limit, 'token')} cut off {sides}."


def _looks(comparison: Comparison) -> Iterator[str]:
    earlier = comparison.earlier or Earlier()
    if (comparison.looks or 0) > 1:
        declared = comparison.look == earlier.looks + 1 if comparison.look else comparison.alpha == ALPHA
        yield f"Evaluation ran at {comparison.looks} steps, and the last counts."
        yield (
            "The launch declared it as the final step." if declared else "The launch did not declare it as final_step."
        )
    if earlier.runs:
        yield f"{counted(earlier.runs, 'earlier run')} took {counted(earlier.looks, 'look')} at these held-out tasks."
    if (comparison.tests or 1) > 1:
        number = f" of look {comparison.look:,}" if (comparison.look or 1) > 1 else ""
        yield f"{comparison.tests:,} tests share the level{number}, so each has {comparison.alpha:.3g}."
    elif comparison.alpha != ALPHA:
        number = f"This is look {comparison.look:,}, so" if comparison.look else "So"
        yield f"{number} the test's level is {comparison.alpha:.3g}."


def teacher_sentences(comparison: Comparison) -> Iterator[str]:
    for row in comparison.teachers or []:
        tasks = counted(row.tasks, "training task")
        if counts := row.rollouts:
            results = f"{counts.passed:,} passed, {counts.kept:,} kept, {counted(counts.errors, 'error')}"
            results += f", {counts.cost_text}" if counts.cost_text else ""
            yield f"The teacher {row.label} made {counted(counts.tried, 'attempt')} at {tasks}: {results}."
        else:
            yield f"It was distilled from {row.label}, on its own replies to {tasks}."


def _stages(comparison: Comparison) -> str:
    if (warm := comparison.warm_start) is None:
        return ""
    score, added = score_text(warm.supervised.after, comparison.measure), warm.grpo
    change = change_text(added.difference, comparison.measure) + ("" if comparison.measure == "reward" else " points")
    return f"The warm start alone scored {score}. {comparison.algorithm}'s own part is {change} ({added.verdict})."


def interval_text(interval: tuple[float, float] | None, measure: str | None, *, of_change: bool = False) -> str:
    if interval is None:
        return "no interval"
    return " to ".join((change_text if of_change else score_text)(end, measure) for end in interval)


def transfer_text(transfer: Transfer, measure: str | None) -> str:
    if (gain := transfer.not_trained_on) is None:
        if any(row.trained_on for row in transfer.harnesses):
            return "Every harness was trained on, so this run does not show whether a gain transfers."
        return "Which harnesses were trained on is not known."
    if not gain.pairs:
        return "No task has a result on both sides in a harness that was not trained on."
    change = change_text(gain.difference, measure) + ("" if measure == "reward" else " points")
    interval = interval_text(gain.interval, measure, of_change=True)
    return (
        f"In the harnesses that were not trained on, the change from the baseline is {change} "
        f"({'95% interval ' if gain.interval else ''}{interval}): {gain.verdict}."
    )
