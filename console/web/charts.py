"""The data for `{% chart %}`, and the charts of a run's rewards and metrics. Each phase has its own line."""

import hashlib
import json
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

from runs.models import MetricSeries, Run
from runs.protocol.vocabulary import Phase
from runs.queries.metrics import CURVE_POINTS, Point, points_by_series, step_buckets

# About one for each pixel of these small charts.
HEALTH_POINTS = 200


@dataclass(frozen=True)
class Series:
    label: str
    # The name of a colour token.
    tone: str
    # In increasing order of x.
    points: list[tuple[int, float]]

    @property
    def latest(self) -> float:
        return self.points[-1][1]

    @property
    def gaps(self) -> bool:
        return not all(math.isfinite(y) for _, y in self.points)


@dataclass(frozen=True)
class Chart:
    title: str
    series: list[Series]
    x_label: str = "Step"
    unit: Literal["number", "percent"] = "number"
    note: str = ""

    @property
    def id(self) -> str:
        return "chart-" + hashlib.sha256(f"{self.title}/{self.x_label}".encode()).hexdigest()[:12]

    @property
    def json(self) -> str:
        """A value that is not finite leaves a gap in its line."""
        series = [
            {
                "label": line.label,
                "tone": line.tone,
                "x": [x for x, _ in line.points],
                "y": [float(f"{y:.6g}") if math.isfinite(y) else None for _, y in line.points],
            }
            for line in self.series
        ]
        return json.dumps({"x_label": self.x_label, "unit": self.unit, "series": series}, separators=(",", ":"))


_HEALTH = {
    "no_contrast_share": Chart("No-contrast groups", [], unit="percent", note="Equal rewards teach nothing."),
    "truncation_rate": Chart("Truncated replies", [], unit="percent", note="Cut off at the token limit."),
    "completion_length": Chart("Completion length", [], note="Mean tokens in a reply."),
    "entropy": Chart("Entropy", [], note="Near zero, exploring has ended."),
    "tokens_per_second": Chart("Tokens a second", [], note="As the job reports it."),
    "logprob_gap": Chart("Log-prob gap", [], note="Between sampler and trainer."),
}


def reward_chart(run: Run) -> Chart | None:
    """Drawn from the attempts themselves. Where they carry no reward, their pass rate takes its place."""
    buckets = step_buckets(run)
    rewarded = any(bucket.rewarded for bucket in buckets)
    lines: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for bucket in buckets:
        if (value := bucket.mean_reward if rewarded else bucket.pass_rate) is not None:
            lines[bucket.phase].append((bucket.step, value))
    if not lines:
        return None
    series = [Series(phase.capitalize(), phase, lines[phase]) for phase in Phase if phase in lines]
    note = "Training tasks change from step to step, so only the held-out comparison can show an improvement."
    if (width := max(bucket.steps for bucket in buckets)) > 1:
        note = f"Each point covers up to {width:,} steps. {note}"
    if rewarded:
        return Chart("Mean reward by step", series, note=note)
    return Chart("Pass rate by step", series, unit="percent", note=note)


def health_charts(series: dict[str, MetricSeries]) -> list[Chart]:
    points = points_by_series(list(series.values()), HEALTH_POINTS)
    charts = []
    for name, each in series.items():
        drawn = _chart(name, [each], points)
        charts.append(replace(_HEALTH[name], series=[replace(drawn.series[0], label="")], x_label=drawn.x_label))
    return charts


def metric_charts(series: list[MetricSeries]) -> list[Chart]:
    points = points_by_series(series)
    by_name: dict[str, list[MetricSeries]] = defaultdict(list)
    for each in series:
        by_name[each.name].append(each)
    return [_chart(name, phases, points) for name, phases in by_name.items()]


def _chart(title: str, series: list[MetricSeries], points: dict[int, list[Point]]) -> Chart:
    everything = [point for each in series for point in points[each.id]]
    by_step = all(point.step is not None for point in everything)
    unnamed = "No phase" if len(series) > 1 else ""
    lines = [
        Series(each.phase.capitalize() or unnamed, each.phase or "info", _line(points[each.id], by_step))
        for each in series
    ]
    notes = []
    if any(each.count > CURVE_POINTS for each in series):
        notes.append("Thinned to its highs and lows.")
    if sum(len(line.points) for line in lines) < len(everything):
        notes.append("Reports for one step are averaged.")
    if any(line.gaps for line in lines):
        notes.append("A gap is a NaN or an infinity.")
    return Chart(title, lines, x_label="Step" if by_step else "Report", note=" ".join(notes))


def _line(points: list[Point], by_step: bool) -> list[tuple[int, float]]:
    line = [(step if by_step and step is not None else seq, value) for seq, step, value in points]
    if len(dict(line)) == len(line):
        return sorted(line)
    values: dict[int, list[float]] = defaultdict(list)
    for x, y in line:
        values[x].append(y)
    return [(x, sum(ys) / len(ys)) for x, ys in sorted(values.items())]
