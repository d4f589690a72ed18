"""The sections of charts that a run's Metrics tab and the Charts page both show."""

import json
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django_htmx.http import replace_url

from console.web.charts import Chart, Series, curve_series, dash, notes_on, phase_series, tone
from console.web.query_string import numbered_page_links
from heldout.protocol import SYSTEM_PREFIX
from runs.models import MetricSeries, Run
from runs.protocol.vocabulary import Phase
from runs.queries.chart_views import AXES, MAX_SMOOTHING, ViewState
from runs.queries.curves import OF_ATTEMPTS, Axis, Line, Plot, attempt_lines, band_of, lines_of, plots_of
from runs.queries.metrics import CURVE_POINTS

# A page holds fewer metrics, and fewer points of each, the more runs it has.
MOST_METRICS, FEWEST_METRICS, LINES_ON_A_PAGE = 36, 8, 360
MANY_RUNS = 12
# In place of a setting's name: runs are grouped if they differ in nothing else.
ALL_BUT_SEED = "*"
_LABELS = {"model": "model_label", "environment": "environment_label", "algorithm": "algorithm_label"}
_PHASES = list(dict.fromkeys([Phase.TRAINING, "", *Phase]))
_WHY_ABSENT = {
    Axis.TOKENS: "It takes steps, and a running count in the metric num_tokens.",
    Axis.COST: "Only a run on a priced worker has one.",
}


@dataclass
class Trace:
    """One line of an overlay: a run, or a group of them."""

    label: str
    number: int
    runs: list[Run]

    @property
    def tone(self) -> str:
        return tone(self.number)

    @property
    def dash(self) -> str:
        return dash(self.number)


class Panel(NamedTuple):
    metric: str
    chart: Chart


def settings_of(run: Run) -> dict[str, str]:
    labels = {name: value for name, column in _LABELS.items() if (value := getattr(run, column))}
    return labels | flattened(run.config)


def flattened(values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for name, value in sorted(values.items()):
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return flat


def varying_settings(runs: list[Run]) -> list[str]:
    settings = [settings_of(run) for run in runs]
    return sorted(name for name in set().union(*settings) if len({each.get(name) for each in settings}) > 1)


def traces_of(runs: list[Run], group: str) -> list[Trace]:
    if not group:
        names = [run.name for run in runs]
        labels = [run.name if names.count(run.name) == 1 else f"{run.name} ({str(run.id)[:8]})" for run in runs]
        return [Trace(label, number, [run]) for number, (label, run) in enumerate(zip(labels, runs, strict=True))]
    unseeded = (name for name in varying_settings(runs) if not name.lower().endswith("seed"))
    keys = list(unseeded) if group == ALL_BUT_SEED else [group]
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        own = settings_of(run)
        groups[", ".join(f"{key} = {own[key]}" if key in own else f"no {key}" for key in keys) or "All"].append(run)
    return [Trace(label, number, members) for number, (label, members) in enumerate(groups.items())]


def board(request: HttpRequest, runs: list[Run], state: ViewState, traces: list[Trace] | None = None) -> dict[str, Any]:
    """Context for charts/board.html. With `traces` a chart has a line for each, and otherwise one for each phase."""
    series = MetricSeries.objects.filter(run__in=runs)
    everything = set(series.values_list("name", flat=True).distinct())
    derived = [line for run in runs for line in _attempt_lines(run, state)] if traces else []
    derived = [line for line in derived if line.name not in everything]
    everything |= {line.name for line in derived}
    names = sorted((name for name in everything - {*state.pin} if state.q.lower() in name.lower()), key=_place)
    size = min(max(LINES_ON_A_PAGE // max(len(runs), 1), FEWEST_METRICS), MOST_METRICS)
    page = Paginator(names, size).get_page(request.GET.get("page"))
    pinned = sorted(everything & {*state.pin}, key=_place)

    most, by_id = CURVE_POINTS // (2 if len(runs) > MANY_RUNS else 1), {run.id: run for run in runs}
    shown = list(series.filter(name__in=[*pinned, *page]))
    for each in shown:
        each.run = by_id[each.run_id]
    charts: dict[tuple[str, str], list[Line]] = defaultdict(list)
    lines = [*lines_of(shown, most), *(line for line in derived if line.name in (*pinned, *page))]
    for line in sorted(lines, key=lambda line: _PHASES.index(line.phase)):
        charts[line.name, _chart_phase(line, charts) if traces else ""].append(line)
    panels: dict[str, list[Panel]] = defaultdict(list)
    for (name, phase), plot in plots_of(charts, state.x, state.zoom, most).items():
        panels[name].append(Panel(name, _chart(name, phase, plot, state, traces)))

    sections = [("Pinned", pinned), *((title, list(group)) for title, group in groupby(page, _section))]
    return {
        "state": state,
        "axes": AXES,
        "max_smoothing": MAX_SMOOTHING,
        "sections": [(title, [each for name in group for each in panels[name]]) for title, group in sections if group],
        "absent_pins": [name for name in state.pin if name not in everything],
        "has_metrics": bool(everything),
        "has_own_metrics": any(not name.startswith(SYSTEM_PREFIX) for name in everything),
        "line_count": len(shown),
        "page": page,
        **numbered_page_links(request, page),
    }


def with_address(request: HttpRequest, response: HttpResponse, state: ViewState, **more: object) -> HttpResponse:
    """The form sends every field, and the address bar should show only those that say something."""
    is_form = request.headers.get("HX-Trigger") == "board"
    return replace_url(response, f"{request.path}?{state.query(**more)}".removesuffix("?")) if is_form else response


def _attempt_lines(run: Run, state: ViewState) -> list[Line]:
    return attempt_lines(run, timed=state.x in (Axis.TIME, Axis.COST)) if run.last_seq else []


def _chart_phase(line: Line, charts: dict[tuple[str, str], list[Line]]) -> str:
    """A program that names no phase is overlaid on others' training, unless it has a training line of its own."""
    training = [] if line.phase else charts.get((line.name, Phase.TRAINING), [])
    return Phase.TRAINING if training and all(each.run != line.run for each in training) else line.phase


def _section(name: str) -> str:
    return name.partition("/")[0] if "/" in name.strip("/") else ""


def _place(name: str) -> tuple[object, ...]:
    return name.startswith(SYSTEM_PREFIX), name not in OF_ATTEMPTS, _section(name), name


def _chart(name: str, phase: str, plot: Plot, state: ViewState, traces: list[Trace] | None) -> Chart:
    is_grouped = bool(traces and state.group)
    if traces:
        lines = [line for trace in traces if (line := _trace_series(trace, plot, state))]
    else:
        lines = phase_series(plot, state.smooth)
    notes = [notes_on(plot, grouped=is_grouped), _WHY_ABSENT.get(plot.axis, "") if plot.absent else ""]
    if "y" in state.log and any((each.y <= 0).any() for each in plot.curves):
        notes.append("A log axis cannot show its values at or below zero.")
    return Chart(
        f"{name} · {phase}" if phase else name,
        lines,
        plot.axis.label,
        "percent"
        if name == "attempts/pass_rate" and all(not each.line.series_id for each in plot.curves)
        else "number",
        " ".join(filter(None, notes)),
        log=state.log,
        zoom=state.zoom[1:] if state.zoom and state.zoom[0] == plot.axis else None,
    )


def _trace_series(trace: Trace, plot: Plot, state: ViewState) -> Series | None:
    ids = {run.id for run in trace.runs}
    if not (curves := [each for each in plot.curves if each.line.run.id in ids]):
        return None
    if not state.group:
        return replace(curve_series(curves[0], trace.label, trace.tone, plot, state.smooth), dash=trace.dash)
    x, mean, low, high, counts = (column.tolist() for column in band_of(curves, state.smooth, plot.longest))
    points, band = list(zip(x, mean, strict=True)), list(zip(low, high, strict=True))
    return Series(trace.label, trace.tone, points, band, counts=counts, dash=trace.dash)
