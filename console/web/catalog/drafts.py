from uuid import UUID

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from console.downloads import draft_response
from console.web.access import MemberRequest, member_required
from console.web.catalog.editor import posted_version
from console.web.plans.launching import api_call, form_key, launch_key, outlook
from console.web.runs.address import paged
from environments.catalog import find_entry
from recipes.actions.drafts import create_draft, delete_draft, import_draft, launch_draft
from recipes.draft_format import MAX_FILE_BYTES, read_file
from recipes.queries.catalog import get_listing, listings
from recipes.queries.draft_review import review
from recipes.queries.drafts import drafts_of, get_draft, launch_body, title_of
from recipes.queries.recipes import recipe_of
from teams.models import Role
from teams.refusals import Refused


@member_required()
@require_http_methods(["GET", "POST"])
def drafts(request: MemberRequest) -> HttpResponse:
    if request.method == "POST":
        choices = {name: request.POST[name] for name in ("environment", "recipe") if request.POST.get(name)}
        return redirect("draft", create_draft(request.member, choices).id)
    page = paged(request, drafts_of(request.member))
    rows = [(draft, title_of(draft), find_entry(draft.environment or "")) for draft in page["rows"]]
    saved = [row for row in listings(request.member) if row.saved]
    return render(request, "catalog/drafts.html", page | {"rows": rows, "saved": saved})


@member_required()
@require_POST
def import_file(request: MemberRequest) -> HttpResponse:
    file = request.FILES.get("file")
    if file is None:
        raise Refused("Choose a draft's JSON file to import.", "file")
    draft = import_draft(request.member, read_file(file.read(MAX_FILE_BYTES + 1)))
    messages.success(request, "Imported as a new draft.")
    return redirect("draft", draft.id)


@member_required()
@require_GET
def export(request: MemberRequest, draft_id: UUID) -> HttpResponse:
    return draft_response(get_draft(request.member, draft_id))


@member_required()
@require_POST
def delete(request: MemberRequest, draft_id: UUID) -> HttpResponse:
    draft = get_draft(request.member, draft_id)
    delete_draft(request.member, draft)
    messages.info(request, f"Deleted the draft {title_of(draft)}.")
    return redirect("drafts")


@member_required()
@require_GET
def review_step(request: MemberRequest, draft_id: UUID) -> HttpResponse:
    draft = get_draft(request.member, draft_id)
    body, entry = launch_body(draft), find_entry(draft.environment or "")
    context = {
        "draft": draft,
        "title": title_of(draft),
        "row": entry and get_listing(request.member, entry.id),
        "recipe": recipe_of(draft.team, draft.recipe or ""),
        "form_key": form_key(request),
        "api_call": api_call(request, body),
    }
    return render(request, "catalog/review.html", context | outlook(review(request.member, draft), body))


@member_required(Role.MEMBER)
@require_POST
def launch(request: MemberRequest, draft_id: UUID) -> HttpResponse:
    draft, seen = get_draft(request.member, draft_id), {"version": posted_version(request)}
    return redirect("run", run_id=launch_draft(request.member, draft, seen, launch_key(request)).id)
