"""One page asks before anything is deleted, and says what depends on it."""

from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_GET, require_http_methods

from console.web.access import MemberRequest, member_required
from console.web.query_string import paged
from recipes.actions.deletion import delete
from recipes.queries.dependents import dependents_of, get_deletable, name_in_words
from teams.models import Role

# By the name of the id in the address: what it is called, the page that lists such things, and its own page.
_KINDS = {
    "run_id": ("run", "runs", "run"),
    "recipe_id": ("recipe", "recipes", "recipe"),
    "task_set_id": ("task set", "task-sets", "task-set"),
    "grader_id": ("grader", "grader-files", None),
    "package_id": ("package", "packages", "package"),
    "upload_id": ("upload", "uploads", None),
}


@member_required(Role.MEMBER)
@require_http_methods(["GET", "POST"])
def confirm(request: MemberRequest, **path: Any) -> HttpResponse:
    [(noun, listing, page)] = map(_KINDS.__getitem__, path)
    thing = get_deletable(request.member, **path)
    name = name_in_words(thing)
    if request.method == "POST":
        delete(request.member, thing, force="force" in request.POST)
        messages.info(request, f"{name} was deleted.")
        return redirect(listing)
    context = {
        "noun": noun,
        "name": name,
        "back": reverse(page, kwargs=path) if page else reverse(listing),
        "found": dependents_of(request.member.team, thing),
    }
    return render(request, "confirm_delete.html", context)


@member_required()
@require_GET
def uploads(request: MemberRequest) -> HttpResponse:
    return render(
        request, "task_sets/uploads.html", paged(request, request.member.team.uploads.order_by("-created_at"))
    )
