"""The page that shows any two runs side by side."""

import json
from dataclasses import replace
from typing import Any
from uuid import UUID

from django.http import HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_GET

from console.web.access import MemberRequest, member_required
from console.web.charts import Chart, Series, metric_charts, reward_chart
from console.web.evidence import changes_context
from recipes.actions.conclude import checked
from runs.models import Run
from runs.queries.access import get_run, runs_of
from runs.queries.between import agreement_of, compare_runs, differing_settings
from teams.refusals import Refused

LISTED_RUNS = 200
MAX_CHARTS = 12
_TONES = {"A": ("info", "baseline"), "B": ("warn", "training")}


@require_GET
@member_required()
def compare(request: MemberRequest) -> HttpResponse:
    a, b = _chosen(request, "a"), _chosen(request, "b")
    recent = (
        runs_of(request.member).prefetch_related(None).filter(archived_at=None).order_by("-created_at")[:LISTED_RUNS]
    )
    choices = list(dict.fromkeys([*recent, *filter(None, (a, b))]))
    context = {"a": a, "b": b, "choices": choices, "pickers": {"a": a, "b": b}}
    return render(request, "evidence/compare.html", context | (_side_by_side(request, a, b) if a and b else {}))


def _chosen(request: MemberRequest, name: str) -> Run | None:
    if not (text := request.GET.get(name)):
        return None
    try:
        run_id = UUID(text)
    except ValueError:
        raise Refused(f"In the address, {name} must be the id of a run.", name) from None
    return checked(get_run(request.member, run_id))


def _side_by_side(request: MemberRequest, a: Run, b: Run) -> dict[str, Any]:
    between = compare_runs(a, b)
    return {
        "between": between,
        "changes": changes_context(request, between.changes, {"fixed": "Better in B", "regressed": "Better in A"}),
        "agreement": agreement_of(a, b).phases if between.changes else None,
        "settings": [(each.name, _text(each.a), _text(each.b)) for each in differing_settings(a, b)],
        "charts": _overlaid(a, b),
    }


def _text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _overlaid(a: Run, b: Run) -> list[Chart]:
    """Each run's reward curve, and the metrics that both report."""
    names = sorted({each.name for each in a.metric_series.all()} & {each.name for each in b.metric_series.all()})
    charts: dict[str, Chart] = {}
    for letter, run in (("A", a), ("B", b)):
        metrics = metric_charts(list(run.metric_series.filter(name__in=names[:MAX_CHARTS]).order_by("name", "phase")))
        for chart in filter(None, (reward_chart(run), *metrics)):
            merged = charts.setdefault(chart.id, replace(chart, series=[]))
            merged.series.extend(_labelled(chart, letter))
    return list(charts.values())


def _labelled(chart: Chart, letter: str) -> list[Series]:
    """A lone point is a held-out score, which the comparison above shows better."""
    lines = [line for line in chart.series if len(line.points) > 1] or chart.series
    main, other = _TONES[letter]
    return [
        replace(
            line,
            label=f"{letter}, {line.label.lower()}",
            tone=main if len(lines) == 1 or line.tone == "training" else other,
        )
        for line in lines
    ]
