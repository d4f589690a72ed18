"""The transfer matrix: a comparison, harness by harness. In each figure the task is the unit."""

from array import array
from collections.abc import Collection, Sequence
from math import ceil, floor, fsum
from statistics import fmean

from runs.evidence.comparison import Cell, HarnessRow, Transfer
from runs.evidence.pairing import Pairing, pair
from runs.evidence.sides import Side
from runs.evidence.statistics import Interval, t_interval, wilson
from runs.evidence.verdict import gain_of
from runs.protocol.events import Usage

# A program may put anything in `harness`, and each row costs a test.
MOST_HARNESSES = 64


def transfer_of(
    pairing: Pairing, alpha: float, trained: Collection[str] | None = None, warm: Side | None = None
) -> Transfer | None:
    """`trained` names the harnesses that were trained on, if that is known. None when no attempt names a harness."""
    names = sorted(filter(None, pairing.baseline.harnesses()))
    if not pairing.pairs or not 0 < len(names) <= MOST_HARNESSES:
        return None
    # Of several harnesses, one would look improved by chance too often.
    level = alpha / len(names)
    rows = [_row(name, pairing, level, None if trained is None else name in trained, warm) for name in names]
    others = [row.harness for row in rows if row.trained_on is False]
    return Transfer(
        harnesses=sorted(rows, key=lambda row: not row.trained_on),
        alpha=level,
        not_trained_on=gain_of(_within(pairing, others), alpha) if others else None,
    )


def _within(whole: Pairing, names: list[str]) -> Pairing:
    return pair(whole.baseline.within(names), whole.evaluation.within(names), whole.by_reward)


def _row(name: str, whole: Pairing, alpha: float, trained_on: bool | None, warm: Side | None) -> HarnessRow:
    pairing = _within(whole, [name])
    since_warm = pair(warm.within([name]), pairing.evaluation, whole.by_reward) if warm else None
    return HarnessRow(
        harness=name,
        trained_on=trained_on,
        baseline=_cell(pairing, pairing.baseline, pairing.pairs.before),
        warm_start=since_warm and _cell(since_warm, since_warm.baseline, since_warm.pairs.before),
        evaluation=_cell(pairing, pairing.evaluation, pairing.pairs.after),
        change=gain_of(pairing, alpha),
        change_from_warm_start=since_warm and gain_of(since_warm, alpha),
    )


def _cell(pairing: Pairing, side: Side, scores: Sequence[float]) -> Cell:
    errors, spent = 0, {name: array("d") for name in Usage.model_fields}
    for each in side.tries():
        if each.value(pairing.by_reward) is None:
            errors += 1
        elif each.usage:
            for reported, amount in zip(spent.values(), each.usage, strict=True):
                if amount is not None:
                    reported.append(amount)
    return Cell(
        score=fmean(scores) if scores else None,
        interval=t_interval(scores) if pairing.by_reward else _rate_interval(scores),
        tasks=len(scores),
        errors=errors,
        **{name: fmean(reported) if reported else None for name, reported in spent.items()},
    )


def _rate_interval(scores: Sequence[float]) -> Interval | None:
    """Wilson's. A task's mean of several attempts varies no more than one attempt, so this errs on the wide side."""
    if not scores:
        return None
    passed = round(fsum(scores), 9)
    return wilson(floor(passed), len(scores))[0], wilson(ceil(passed), len(scores))[1]
