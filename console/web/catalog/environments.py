from dataclasses import replace
from typing import Any

from django.http import HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_GET, require_POST

from console.filters.catalog import FACETS, CatalogFilter, Choice
from console.web.access import MemberRequest, member_required
from environments.catalog import Entry
from environments.catalog.entries import labels
from recipes.actions.saved import set_saved
from recipes.queries.catalog import get_listing, listings
from recipes.queries.checks import checks_of


@member_required()
@require_GET
def catalog(request: MemberRequest) -> HttpResponse:
    everything = listings(request.member)
    search = CatalogFilter(request.GET, everything)
    facets = {facet: [each for each in search.choices(facet) if each.count or each.chosen] for facet in FACETS}
    chosen = [choice for choices in facets.values() for choice in choices if choice.chosen]
    context = {
        "rows": [(row, labels()["task"][row.entry.task]) for row in search.results()],
        "facets": facets,
        "chips": [(choice, _url_without(request, search, choice)) for choice in chosen],
        "saved_only": search.saved_only,
        "total": len(everything),
    }
    return render(request, "catalog/catalog.html", context)


def _url_without(request: MemberRequest, search: CatalogFilter, choice: Choice) -> str:
    query = request.GET.copy()
    query.setlist(choice.facet, [value for value in search.chosen[choice.facet] if value != choice.value])
    return f"{request.path}?{query.urlencode()}"


@member_required()
@require_GET
def environment(request: MemberRequest, entry_id: str) -> HttpResponse:
    row = get_listing(request.member, entry_id)
    context = {"row": row, "entry": row.entry, "checks": checks_of(row), **_named(row.entry)}
    return render(request, "catalog/environment.html", context)


def _named(entry: Entry) -> dict[str, Any]:
    goals = {goal: labels()["goal"][goal] for goal in entry.goals}
    return {"task": labels()["task"][entry.task], "category": labels()["category"][entry.category], "goals": goals}


@member_required()
@require_POST
def save_environment(request: MemberRequest, entry_id: str) -> HttpResponse:
    row = replace(get_listing(request.member, entry_id), saved=request.POST.get("saved") == "true")
    set_saved(request.member, row.entry, row.saved)
    return render(request, "catalog/save_button.html", {"row": row})
