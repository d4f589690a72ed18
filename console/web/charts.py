"""The data for `{% chart %}`, and the charts of a run's rewards and metrics. Each phase has its own line."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from runs.models import MetricSeries, Run
from runs.protocol.vocabulary import Phase
from runs.queries.curves import Axis, Curve, Line, Plot, lines_of, plots_of
from runs.queries.metrics import CURVE_POINTS, step_buckets

# About one for each pixel of these small charts.
HEALTH_POINTS = 200
COLOURS = 10
DASHES = ("", "7 3", "2 3", "9 3 2 3", "4 6")
# Above this, a chart leaves naming its lines to the page.
MOST_CAPTIONED = 6
Pairs = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Series:
    label: str
    # The name of a colour token.
    tone: str
    # In increasing order of x.
    points: Pairs
    # A low and a high for each point. They are shaded, or drawn as whiskers where the points are few.
    band: Pairs = ()
    # For each point, the value before smoothing. It is drawn faintly behind.
    raw: Sequence[float] = ()
    # For each point of a mean, how many runs it is of.
    counts: Sequence[int] = ()
    dash: str = ""

    @property
    def latest(self) -> float:
        return self.raw[-1] if self.raw else self.points[-1][1]

    def data(self) -> dict[str, Any]:
        xs, ys = zip(*self.points, strict=True)
        low, high = zip(*self.band, strict=True) if self.band else ((), ())
        columns = {"y": ys, "raw": self.raw, "low": low, "high": high, "counts": self.counts}
        rounded = {name: [float(f"{value:.6g}") for value in values] for name, values in columns.items() if values}
        return {"label": self.label, "tone": self.tone, "dash": self.dash, "x": xs, **rounded}


@dataclass(frozen=True)
class Chart:
    title: str
    series: list[Series]
    x_label: str = "Step"
    unit: Literal["number", "percent", "points"] = "number"
    note: str = ""
    # "x", "y" or both.
    log: Sequence[str] = field(default=(), kw_only=True)
    # The part of the x-axis that is shown.
    zoom: tuple[float, float] | None = field(default=None, kw_only=True)

    @property
    def id(self) -> str:
        return "chart-" + hashlib.sha256(f"{self.title}/{self.x_label}".encode()).hexdigest()[:12]

    @property
    def captioned(self) -> list[Series]:
        return [line for line in self.series if line.points] if len(self.series) <= MOST_CAPTIONED else []

    @property
    def json(self) -> str:
        """A value that is not finite becomes null, and leaves a gap in its line."""
        chart = {name: getattr(self, name) for name in ("x_label", "unit", "log", "zoom")}
        return msgspec.json.encode(chart | {"series": [line.data() for line in self.series if line.points]}).decode()


def tone(number: int) -> str:
    """For lines that have no colour of their own, as a phase has."""
    return f"line-{number % COLOURS}"


def dash(number: int) -> str:
    """Tells apart the lines that share a `tone`."""
    return DASHES[number // COLOURS % len(DASHES)]


_HEALTH = {
    "no_contrast_share": Chart("No-contrast groups", [], unit="percent", note="Equal rewards teach nothing."),
    "truncation_rate": Chart("Truncated replies", [], unit="percent", note="Cut off at the token limit."),
    "completion_length": Chart("Completion length", [], note="Mean tokens in a reply."),
    "entropy": Chart("Entropy", [], note="Near zero, exploring has ended."),
    "tokens_per_second": Chart("Tokens a second", [], note="As the job reports it."),
    "logprob_gap": Chart("Log-prob gap", [], note="Between sampler and trainer."),
    "staleness": Chart("Staleness", [], note="Steps by which rollouts lag."),
    "trainer_idle_share": Chart("Trainer idle", [], unit="percent", note="Waiting for rollouts."),
    "sampler_idle_share": Chart("Sampler idle", [], unit="percent", note="Waiting for updates or environments."),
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
    lines = lines_of(list(series.values()), HEALTH_POINTS)
    plots = plots_of({name: [line] for name, line in zip(series, lines, strict=True)}, Axis.STEP)
    return [
        replace(_HEALTH[name], series=[replace(phase_series(plot)[0], label="")], x_label=plot.axis.label)
        for name, plot in plots.items()
    ]


def metric_charts(series: list[MetricSeries]) -> list[Chart]:
    by_name: dict[str, list[Line]] = defaultdict(list)
    for line in lines_of(series, CURVE_POINTS):
        by_name[line.name].append(line)
    plots = plots_of(by_name, Axis.STEP)
    return [Chart(name, phase_series(plot), plot.axis.label, note=notes_on(plot)) for name, plot in plots.items()]


def phase_series(plot: Plot, smoothing: float = 0) -> list[Series]:
    """Of one run."""
    unnamed = "No phase" if len(plot.curves) > 1 else ""
    return [
        curve_series(each, each.line.phase.capitalize() or unnamed, each.line.phase or "info", plot, smoothing)
        for each in plot.curves
    ]


def curve_series(curve: Curve, label: str, colour: str, plot: Plot, smoothing: float) -> Series:
    ys = curve.smoothed(smoothing, plot.longest) if smoothing else curve.y
    points = list(zip(curve.x.tolist(), ys.tolist(), strict=True))
    return Series(label, colour, points, raw=curve.y.tolist() if smoothing else ())


def notes_on(plot: Plot, *, grouped: bool = False) -> str:
    absent = len({line.run.id for line in plot.absent})
    notes = {
        "Thinned to its highs and lows.": not grouped and any(each.line.is_thinned for each in plot.curves),
        "Reports for one step are averaged.": any(each.is_averaged for each in plot.curves),
        "NaN and infinities are left out." if grouped else "A gap is a NaN or an infinity.": any(
            not math.isfinite(abs(each.y).max()) for each in plot.curves
        ),
        "Endpoints' charges are spread evenly over a run's time.": plot.axis == Axis.COST
        and any(each.line.run.token_cost for each in plot.curves),
        f"{plot.axis.label}: unavailable for {absent} run{'s' * (absent > 1)}.": absent,
    }
    return " ".join(note for note, applies in notes.items() if applies)
