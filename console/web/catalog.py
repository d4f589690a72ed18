"""The catalog of environments, and trying one by hand."""

import json
from dataclasses import replace
from typing import Any
from uuid import UUID

from django.http import HttpResponse, QueryDict
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from console.filters import CATALOG_FACETS, CatalogFilter, Choice
from console.web.access import MemberRequest, member_required, render_live
from console.web.runs.attempts import turns_of
from environments.catalog import Entry, find_entry
from environments.catalog.entries import labels
from recipes.actions.drafts import set_saved
from recipes.actions.plays import close_play, make_move, open_play
from recipes.models import Play
from recipes.queries.catalog import checks_of, get_listing, listings
from recipes.queries.plays import answered, get_play
from teams.models import Role
from teams.refusals import Refused


@member_required()
@require_GET
def catalog(request: MemberRequest) -> HttpResponse:
    everything = listings(request.member)
    search = CatalogFilter(request.GET, everything)
    facets = {facet: [each for each in search.choices(facet) if each.count or each.chosen] for facet in CATALOG_FACETS}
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


@member_required(Role.MEMBER)
@require_POST
def try_it(request: MemberRequest) -> HttpResponse:
    subject = {name: request.POST[name] for name in ("environment", "recipe") if request.POST.get(name)}
    return redirect("play", play_id=open_play(request.member, subject).id)


@member_required(Role.MEMBER)
@require_http_methods(["GET", "POST"])
def play_page(request: MemberRequest, play_id: UUID) -> HttpResponse:
    play = get_play(request.member, play_id)
    if request.method == "GET":
        return _render(request, play)
    try:
        answered(make_move(request.member, play, _move(request.POST)))
    except Refused as refusal:
        return _render(request, play, refusal)
    return redirect("play", play_id=play.id)


@member_required(Role.MEMBER)
@require_POST
def leave(request: MemberRequest, play_id: UUID) -> HttpResponse:
    play = get_play(request.member, play_id)
    close_play(request.member, play)
    return redirect(_origin(play))


def _move(form: QueryDict) -> dict[str, Any]:
    if form.get("move") in ("reference", "next_task"):
        return {str(form["move"]): True}
    if "tool" not in form:
        # Browsers send a text area's line ends as CRLF, which a model would not write.
        return {"reply": form.get("reply", "").replace("\r\n", "\n")}
    try:
        return {"tool": form["tool"], "arguments": json.loads(form.get("arguments", "").strip() or "{}")}
    except (ValueError, RecursionError) as error:
        raise Refused(f"The arguments are not valid JSON: {error}.", "arguments") from None


def _render(request: MemberRequest, play: Play, refusal: Refused | None = None) -> HttpResponse:
    context = {
        "play": play,
        "origin": _origin(play),
        "turns": turns_of({"messages": play.messages}),
        "tools": [_tool(tool["function"], request.POST) for tool in play.tools],
        "refusal": refusal,
    }
    return render_live(request, "catalog/play.html", context, refusal.status if refusal else 200)


def _tool(function: dict[str, Any], sent: QueryDict) -> dict[str, Any]:
    """The arguments start as an outline of the tool's parameters, or as they were last typed."""
    properties = (function.get("parameters") or {}).get("properties")
    outline = json.dumps(dict.fromkeys(properties if isinstance(properties, dict) else (), ""), ensure_ascii=False)
    typed = sent.get("arguments") if sent.get("tool") == function["name"] else None
    return function | {"arguments": typed or outline, "schema": json.dumps(function.get("parameters"), indent=2)}


def _origin(play: Play) -> str:
    if play.recipe:
        return reverse("recipe", args=[play.recipe])
    return (
        reverse("environment", args=[play.environment]) if find_entry(play.environment or "") else reverse("packages")
    )
