"""Puts metrics on an x-axis, smooths them, and averages them over runs."""

from dataclasses import dataclass, replace
from enum import StrEnum
from math import nan
from typing import Any, TypeVar
from uuid import UUID

import numpy as np
from django.db.models import Max
from django.utils import timezone

from heldout.protocol import SYSTEM_PREFIX
from runs.models import MetricSeries, Run
from runs.protocol.vocabulary import Phase, RunKind
from runs.queries.metrics import CURVE_POINTS, Points, points_of, step_buckets, thinned_parts, thinned_series

# The tokens so far, as recipes and TRL report them, and as TRL and Transformers write them for TensorBoard.
TOKEN_COUNTS = ("num_tokens", "train/num_tokens", "train/num_input_tokens_seen")
# verl reports each step's own.
STEP_TOKENS = "perf/total_num_tokens"
# The curves that are worked out from a run's attempts, and the figure of a step that each shows.
OF_ATTEMPTS = {"attempts/mean_reward": "mean_reward", "attempts/pass_rate": "pass_rate"}
# A zoom reads at most this many stored points in all. Beyond that, it enlarges the outlines.
ZOOM_POINTS = 400_000
Numbers = np.ndarray[Any, np.dtype[Any]]
Key = TypeVar("Key")


class Axis(StrEnum):
    STEP = "step"
    TIME = "time"
    TOKENS = "tokens"
    COST = "cost"
    # A point's place in its series, which stands in for a step that was not reported.
    REPORT = "report"

    @property
    def label(self) -> str:
        return self.capitalize()


@dataclass(frozen=True)
class Line:
    run: Run
    name: str
    phase: str
    points: Points
    series_id: int | None = None

    @property
    def span(self) -> int:
        """How many points it stands for."""
        return int(self.points["seq"][-1] - self.points["seq"][0]) + 1

    @property
    def is_thinned(self) -> bool:
        return self.span > len(self.points)


@dataclass(frozen=True)
class Curve:
    """A line on an axis, in increasing order of x. `total` and `weight` are those of `metrics.POINT`."""

    line: Line
    x: Numbers
    y: Numbers
    total: Numbers
    weight: Numbers
    is_averaged: bool = False

    def smoothed(self, smoothing: float, longest: int) -> Numbers:
        """A debiased exponential moving average of every point, also of those that thinning has dropped.

        Where a chart's `longest` line has more than `CURVE_POINTS`, the average reaches back that much further.
        """
        decays = smoothing ** (self.weight / max(longest / CURVE_POINTS, 1))
        means, total, weight = [], 0.0, 0.0
        for decay, more, count in zip(decays.tolist(), self.total.tolist(), self.weight.tolist(), strict=True):
            total, weight = total * decay + more, weight * decay + count
            means.append(total / weight if weight else nan)
        return np.where(np.isfinite(self.y), means, nan)


@dataclass(frozen=True)
class Plot:
    axis: Axis
    curves: list[Curve]
    # These have no place on the axis, as a run with no price has none on that of cost.
    absent: list[Line]

    @property
    def longest(self) -> int:
        return max(each.line.span for each in self.curves)


def lines_of(series: list[MetricSeries], most: int) -> list[Line]:
    points = thinned_series([each.id for each in series], most)
    return [Line(each.run, each.name, each.phase, points[each.id], each.id) for each in series]


def attempt_lines(run: Run, *, timed: bool) -> list[Line]:
    """A step's time is that of its last attempt's arrival, which for an imported run says nothing."""
    buckets, times = step_buckets(run), {}
    if timed and buckets and run.kind != RunKind.IMPORTED:
        last = run.attempts.filter(step__in={each.step for each in buckets}).values_list("phase", "step")
        times = {(phase, step): at.timestamp() for phase, step, at in last.annotate(Max("received_at"))}
    lines = []
    for name, figure in OF_ATTEMPTS.items():
        # Held-out scores are for the comparison, which knows whether they stand.
        for phase in (Phase.TRAINING, Phase.VALIDATION):
            values = [(each.step, getattr(each, figure)) for each in buckets if each.phase == phase]
            known = enumerate(((step, value) for step, value in values if value is not None), 1)
            if rows := [(seq, step, value, times.get((phase, step), nan)) for seq, (step, value) in known]:
                lines.append(Line(run, name, phase, points_of(rows)))
    return lines


def plots_of(
    charts: dict[Key, list[Line]],
    wanted: Axis,
    zoom: tuple[Axis, float, float] | None = None,
    most: int = CURVE_POINTS,
) -> dict[Key, Plot]:
    """With a `zoom`, the lines on its axis are read again for that part, so that thinning hides less."""
    everything = [line for lines in charts.values() for line in lines]
    ruler = _Ruler(everything, wanted)
    axes = {key: _axis_for(lines, wanted) for key, lines in charts.items()}
    finer: dict[int | None, Points] = {}
    if zoom:
        zoomed = (line for key, lines in charts.items() if axes[key] == zoom[0] for line in lines if line.is_thinned)
        parts = {line.series_id: part for line in zoomed if line.series_id and (part := ruler.part(line, *zoom))}
        if sum(high - low for low, high in parts.values()) <= ZOOM_POINTS:
            finer.update(thinned_parts(parts, most).items())
    plots = {}
    for key, lines in charts.items():
        shown = [replace(line, points=finer.get(line.series_id, line.points)) for line in lines]
        curves = [_curve(line, ruler.places(line, axes[key])) for line in shown]
        absent = [each.line for each in curves if not len(each.x)]
        plots[key] = Plot(axes[key], [each for each in curves if len(each.x)], absent)
    return plots


def _axis_for(lines: list[Line], wanted: Axis) -> Axis:
    if wanted in (Axis.TIME, Axis.COST) or all((line.points["step"] >= 0).all() for line in lines):
        return wanted
    return Axis.TIME if lines[0].name.startswith(SYSTEM_PREFIX) else Axis.REPORT


class _Ruler:
    """Says where a run's points lie on each axis: NaN where that is unknown."""

    def __init__(self, lines: list[Line], wanted: Axis) -> None:
        # A job that was spooled to disk began before its run did.
        self._starts: dict[UUID, float] = {}
        for line in lines:
            start = self._starts.get(line.run.id) or (line.run.started_at or line.run.created_at).timestamp()
            self._starts[line.run.id] = np.fmin.reduce(line.points["time"], initial=start)
        self._tokens: dict[UUID, Points] = {}
        if wanted == Axis.TOKENS:
            names = (*TOKEN_COUNTS, STEP_TOKENS)
            named = MetricSeries.objects.filter(run__in=self._starts, name__in=names, phase__in=["", "training"])
            series = {each.run_id: each for each in named.order_by("count", "-name")}
            points = thinned_series([each.id for each in series.values()])
            for run_id, each in series.items():
                counts = np.sort(points[each.id][points[each.id]["step"] >= 0], order="step")
                if each.name == STEP_TOKENS:
                    counts["value"] = counts["total"].cumsum()
                self._tokens[run_id] = counts

    def places(self, line: Line, axis: Axis) -> Numbers:
        points, run = line.points, line.run
        if axis in (Axis.STEP, Axis.REPORT):
            return points["step" if axis == Axis.STEP else "seq"].astype(int)
        if axis == Axis.TOKENS:
            if not len(counts := self._tokens.get(run.id, points[:0])):
                return np.full(len(points), nan)
            between = np.interp(points["step"], counts["step"], counts["value"], left=nan, right=nan).round()
            return np.where((points["step"] == 0) & np.isnan(between), 0, between)
        # Points that arrived together stay a microsecond apart, or a spike among them would be averaged away.
        seconds = ((points["time"] - self._starts[run.id]).round(3) + np.arange(len(points)) / 1e6).round(6)
        if axis == Axis.TIME:
            return seconds
        return seconds * (_cost_a_second(run) or nan)

    def part(self, line: Line, axis: Axis, low: float, high: float) -> tuple[int, int] | None:
        """The range of `seq` that holds this part of the axis."""
        x = self.places(line, axis)
        touching = np.flatnonzero((np.fmax(x[:-1], x[1:]) >= low) & (np.fmin(x[:-1], x[1:]) <= high))
        seqs = line.points["seq"]
        return (int(seqs[touching[0]]), int(seqs[touching[-1] + 1])) if len(touching) else None


def _cost_a_second(run: Run) -> float:
    """Only the sum of endpoints' charges is kept, so they are spread evenly over the run's time."""
    seconds = ((run.finished_at or timezone.now()) - (run.started_at or run.created_at)).total_seconds()
    return float(run.price_per_hour or 0) / 3600 + float(run.token_cost) / max(seconds, 1)


@np.errstate(over="ignore", invalid="ignore")
def _curve(line: Line, places: Numbers) -> Curve:
    points = line.points[known := np.isfinite(places)]
    x, owners, sizes = np.unique(places[known], return_inverse=True, return_counts=True)
    y, total, weight = (np.bincount(owners, points[column], len(x)) for column in ("value", "total", "weight"))
    return Curve(line, x, y / sizes, total, weight, is_averaged=len(x) < len(points))


@np.errstate(over="ignore", invalid="ignore")
def band_of(curves: list[Curve], smoothing: float, longest: int) -> tuple[Numbers, ...]:
    """x, and there the mean, the lowest, the highest and the number of the runs that reach so far."""
    x = np.unique(np.concatenate([each.x for each in curves]))
    x = x[np.unique(np.linspace(0, len(x) - 1, CURVE_POINTS).round().astype(int))]
    rows = []
    for each in curves:
        # The highs and lows of different runs do not line up, so a thinned one gives its local means.
        factor = max(smoothing, 0.7) if each.line.is_thinned else smoothing
        y = each.smoothed(factor, longest) if factor else each.y
        rows.append(np.interp(x, each.x, np.where(np.isfinite(y), y, nan), left=nan, right=nan))
    counts = np.isfinite(rows).sum(axis=0)
    return x, np.nansum(rows, axis=0) / counts, np.fmin.reduce(rows), np.fmax.reduce(rows), counts
