"""The Charts page, which overlays runs, and its saved views."""

from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import Http404, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.views.decorators.http import require_GET, require_POST

from console.filters import RunFilter
from console.web.access import MemberRequest, member_required, render_live
from console.web.board import ALL_BUT_SEED, Trace, board, traces_of, varying_settings, with_address
from console.web.charts import Chart, Series
from console.web.query_string import filtered
from console.web.runs.layout import can_change
from console.web.runs.listing import RunRow
from runs.actions.chart_views import delete_view, save_view
from runs.models import Run
from runs.queries.access import line_cost, runs_of
from runs.queries.chart_views import MAX_RUNS, ViewState, get_view, in_picked_order, views_of
from teams.models import Role

SHOWN_MATCHES = 12
MAX_GROUP_CHOICES = 200
# A page of many lines is drawn less often.
LEAST_POLL_SECONDS, LINES_A_SECOND = 3, 20


@require_GET
@member_required()
def charts(request: MemberRequest) -> HttpResponse:
    state, find = ViewState.read(request.GET), request.GET.get("find", "").replace("\0", "")
    everything = runs_of(request.member).prefetch_related(None).defer("spec", "request")
    runs = in_picked_order(everything, state.run)
    if state.run and not runs and not Run.with_deleted.filter(team=request.member.team_id, pk__in=state.run).exists():
        raise Http404
    missing, state, traces = len(state.run) - len(runs), state.with_runs(runs), traces_of(runs, state.group)
    room = MAX_RUNS - len(runs)
    others = filtered(RunFilter({"q": find}, everything)).exclude(pk__in=state.run)
    matches = list(others[: room + 1 if find else SHOWN_MATCHES]) if room else []
    settings = sorted({*varying_settings(runs)[:MAX_GROUP_CHOICES], state.group} - {"", ALL_BUT_SEED})
    context: dict[str, Any] = board(request, runs, state, traces) | {
        "entries": [(trace, RunRow(run)) for run in runs for trace in traces if run in trace.runs],
        "missing": missing,
        "find": find,
        "matches": matches[:SHOWN_MATCHES],
        "all_matches": len(matches),
        "add_all": state.with_runs([*runs, *matches]).query() if find and 1 < len(matches) <= room else None,
        "max_runs": MAX_RUNS,
        "group_choices": [(ALL_BUT_SEED, "All but the seed"), *zip(settings, settings, strict=True)],
        "gain_charts": _gain_charts(traces),
        "views": views_of(request.member),
        "is_live": any(map(can_change, runs)),
    }
    context["trigger"] = f"every {max(context['line_count'] // LINES_A_SECOND, LEAST_POLL_SECONDS)}s"
    return with_address(request, render_live(request, "charts/charts.html", context), state, find=find)


def _gain_charts(traces: list[Trace]) -> list[Chart]:
    """A gain in pass rate and one in reward have different units, so each has its chart."""
    dots: dict[str, list[Series]] = {"pass_rate": [], "reward": []}
    rows = [(trace, RunRow(run)) for trace in traces for run in trace.runs]
    for trace, row in rows:
        if row.verdict and (found := row.comparison) and (cost := line_cost(row.run)) is not None:
            label = trace.label if len(trace.runs) == 1 else row.run.name
            band = [found["interval"]] if found["interval"] else []
            dots[found["measure"]].append(Series(label, trace.tone, [(float(cost), found["difference"])], band))
    note = "Each run against its own baseline, with its interval. Gains on different tasks are not comparable."
    if absent := len(rows) - sum(map(len, dots.values())):
        note += f" Left out for want of a verdict or a cost: {absent} of {len(rows)} runs."
    titles = {
        "pass_rate": "Held-out gain in points of pass rate, by cost",
        "reward": "Held-out gain in reward, by cost",
    }
    return [
        Chart(titles[measure], series, "Whole cost", "points" if measure == "pass_rate" else "number", note)
        for measure, series in dots.items()
        if series
    ]


@require_POST
@member_required(Role.MEMBER)
def save(request: MemberRequest) -> HttpResponse:
    given = request.POST
    view = save_view(request.member, given.get("name", ""), given.get("query", ""), replace="replace" in given)
    link = request.build_absolute_uri(reverse("chart-view", args=[view.id]))
    messages.success(request, f"Saved “{view.name}”. Anyone in the team can open it at {link}")
    return redirect("chart-view", view.id)


@require_GET
@member_required()
def saved(request: MemberRequest, view_id: UUID) -> HttpResponse:
    return redirect(f"{reverse('charts')}?{get_view(request.member, view_id).query}")


@require_POST
@member_required(Role.MEMBER)
def delete(request: MemberRequest, view_id: UUID) -> HttpResponse:
    delete_view(request.member, view_id)
    messages.success(request, "The view is deleted. Its runs are not.")
    return redirect("charts")
