from typing import Any
from uuid import UUID

from django.contrib import messages
from django.db import transaction
from django.http import Http404, HttpResponse, QueryDict
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize
from django.urls import reverse
from django.views.decorators.http import require_GET, require_POST
from django_htmx.http import HttpResponseClientRefresh

from console.filters.runs import CONFIG_PREFIX, RunFilter
from console.web.access import MemberRequest, local_url, member_required
from console.web.live import render_live
from console.web.runs.address import filtered, paged
from console.web.runs.columns import column_choices, config_columns, config_text, heading
from console.web.runs.facets import facets_of
from console.web.runs.layout import can_change
from console.web.runs.rows import RunRow
from runs.actions.annotate import annotate
from runs.models import Run
from runs.queries.access import runs_of
from teams.models import Role
from teams.refusals import Refused

RUNS_ON_A_PAGE = 50


@require_GET
@member_required()
def runs(request: MemberRequest) -> HttpResponse:
    filters = RunFilter(request.GET, runs_of(request.member).defer("spec", "request"))
    page = paged(request, filtered(filters), RUNS_ON_A_PAGE)
    shown = page["rows"]
    facets = facets_of(request, filters)
    applied = [chip for chip in (*facets["kind"], *facets["tag"]) if chip.active]
    context = {
        "facets": facets,
        # Kinds and tags are chosen from menus, and are chips only while they apply.
        "chip_groups": [facets["status"], facets["verdict"], [*applied, *facets["other"]]],
        "is_filtered": any(request.GET.get(name) for name in RunFilter.base_filters if name != "sort"),
        "is_live": any(map(can_change, shown)),
    }
    return render_live(request, "runs/list.html", page | _table(request, shown) | context)


def _table(request: MemberRequest, shown: list[Run]) -> dict[str, Any]:
    columns = config_columns(request, shown)
    return {
        "rows": [RunRow(run, [config_text(run, key) for key in columns]) for run in shown],
        "headings": {
            "name": heading(request, "name", "Run"),
            "status": heading(request, "status", "Status"),
            "cost": heading(request, "cost", "Cost", largest_first=True),
            "created": heading(request, "created_at", "Created", largest_first=True),
            "config": [heading(request, CONFIG_PREFIX + key, key) for key in columns],
        },
        "column_choices": column_choices(request, shown, columns),
    }


@require_GET
@member_required()
def pick_two(request: MemberRequest) -> HttpResponse:
    picked = _picked(request, request.GET)
    if len(picked) != 2:
        messages.error(request, f"Pick exactly two runs to compare; you picked {len(picked)}.")
        return redirect("runs")
    return redirect(reverse("compare", query={"a": picked[0].id, "b": picked[1].id}))


@require_POST
@member_required(Role.MEMBER)
def archive(request: MemberRequest) -> HttpResponse:
    picked, archived = _picked(request, request.POST), request.POST.get("archived") != "false"
    if not picked:
        raise Refused("Pick at least one run.")
    with transaction.atomic():
        for run in picked:
            annotate(request.member, run, archived=archived)
    messages.success(request, f"{'Archived' if archived else 'Restored'} {len(picked)} run{pluralize(picked)}.")
    if request.htmx:
        return HttpResponseClientRefresh()
    return redirect(local_url(request, request.headers.get("Referer")) or "runs")


def _picked(request: MemberRequest, values: QueryDict) -> list[Run]:
    """Oldest first."""
    try:
        ids = {UUID(text) for text in values.getlist("run")}
    except ValueError:
        raise Http404 from None
    picked = list(runs_of(request.member).filter(pk__in=ids).order_by("created_at"))
    if len(picked) != len(ids):
        raise Http404
    return picked
