"""A run's Findings tab, and the pages that a hunt leads to: a group side by side, and one task across training."""

from itertools import groupby
from urllib.parse import urlencode
from uuid import UUID

from django.http import HttpResponse
from django.views.decorators.http import require_GET

from console.web.access import MemberRequest, member_required, render_live
from console.web.charts import Chart, Series
from console.web.runs.attempts import Passage
from console.web.runs.layout import render_tab
from runs.protocol.vocabulary import Phase
from runs.queries.access import get_attempt, get_run
from runs.queries.findings import findings_of
from runs.queries.groups import Visit, part_curves, side_by_side, task_history, task_text
from runs.queries.media import task_media
from runs.queries.search import matcher
from teams.refusals import Refused

MOST_PART_CHARTS = 36


@require_GET
@member_required()
def findings(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)
    found = findings_of(run)
    cards = [
        {
            "finding": each,
            "query": urlencode(each.filters),
            "phrase": each.text and matcher(each.text),
        }
        for each in found.results
    ]
    charts = [
        Chart(name, [Series(curve.phase.capitalize(), curve.phase, curve.points) for curve in curves])
        for name, curves in groupby(part_curves(run), lambda curve: curve.name)
    ]
    context = {
        "cards": cards,
        "checks": found.checks,
        "checked": sum(check.result != "unavailable" for check in found.checks),
        "part_charts": charts[:MOST_PART_CHARTS],
        "live_trigger": "every 30s",
    }
    return render_tab(request, run, "runs/findings.html", context)


@require_GET
@member_required()
def group(request: MemberRequest, run_id: UUID, seq: int) -> HttpResponse:
    run = get_run(request.member, run_id)
    attempt = get_attempt(run, seq)
    shown = side_by_side(run, attempt)
    context = {
        "run": run,
        "attempt": attempt,
        "task": task_text(run, attempt),
        "task_media": task_media(run, [seq]).get(seq),
        "group": shown,
        "members": [(each, Passage(each.reply or "")) for each in shown.members],
        "is_waiting": not run.is_finished and not all(each.attempt.outcome for each in shown.members),
    }
    return render_live(request, "runs/group.html", context)


@require_GET
@member_required()
def task(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)
    if "%00" in request.get_full_path():
        raise Refused("The address holds a NUL character.")
    history = task_history(run, request.GET.get("task_id", ""), request.GET.get("environment"))
    charts = [
        Chart("Mean reward by step", _lines(history.visits, "mean_reward")),
        Chart("Pass rate by step", _lines(history.visits, "pass_rate"), unit="percent"),
    ]
    drawn = [chart for chart in charts if sum(len(line.points) for line in chart.series) > 1]
    shown = next(iter(task_media(run, [visit.seq for visit in history.visits[:1]]).values()), None)
    return render_live(
        request, "runs/task.html", {"run": run, "history": history, "charts": drawn, "task_media": shown}
    )


def _lines(visits: list[Visit], figure: str) -> list[Series]:
    known = [(each.phase, each.step, getattr(each, figure)) for each in visits]
    return [
        Series(phase.capitalize(), phase, points)
        for phase in Phase
        if (points := [(step, y) for its, step, y in known if its == phase and step is not None and y is not None])
    ]
