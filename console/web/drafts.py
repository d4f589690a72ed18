"""Drafts: listing, editing, reviewing and launching."""

from typing import Any
from uuid import UUID

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET, require_http_methods, require_POST
from django_htmx.http import HttpResponseClientRedirect

from console.downloads import draft_response
from console.web.access import MemberRequest, member_required
from console.web.fields import CountField, MoneyField, text_field
from console.web.launching import MODES, api_call, form_key, launch_key, preview_context
from console.web.new_run import environment_choices
from console.web.query_string import paged
from environments.catalog import find_entry
from recipes.actions.drafts import VersionConflict, change_draft, create_draft, delete_draft, import_draft, launch_draft
from recipes.models import Draft
from recipes.queries.catalog import get_listing, listings
from recipes.queries.drafts import choices_of, drafts_of, get_draft, launch_body, review, title_of
from recipes.queries.recipes import recipe_of, recipes_of
from recipes.requests import MAX_FILE_BYTES, read_file
from teams.models import Role
from teams.refusals import Refused


class DraftForm(forms.Form):
    use_required_attribute = False

    name = text_field("Name")
    mode = forms.ChoiceField(choices=MODES, widget=forms.RadioSelect)
    model_label = text_field("Model label", help_text="For your own command. A recipe fixes its model.")
    task_target = CountField(
        label="Task target",
        required=False,
        min_value=1,
        max_value=10**12,
        help_text="With a recipe, the number of held-out tasks.",
    )
    spending_limit = MoneyField(
        label="Planned spending limit", required=False, help_text="In US dollars. Nothing is reserved until a launch."
    )
    notes = forms.CharField(required=False, max_length=100_000, strip=False, widget=forms.Textarea({"rows": 4}))

    def __init__(self, draft: Draft, data: Any = None) -> None:
        super().__init__(data, initial=choices_of(draft))
        self._draft = draft
        environments = [("", "Not in the catalog"), *environment_choices()]
        listed = [recipe.id for recipe in recipes_of(draft.team)]
        recipes = [("", "Your own command"), *((each, f"The recipe {each}") for each in listed)]
        # An imported draft may name what this console lacks, and opening it must not erase that.
        if draft.environment and not find_entry(draft.environment):
            environments.append((draft.environment, f"{draft.environment} (unknown here)"))
        if draft.recipe and draft.recipe not in listed:
            known = recipe_of(draft.team, draft.recipe)
            recipes.append((draft.recipe, f"The recipe {draft.recipe}" if known else f"{draft.recipe} (unknown here)"))
        self.fields["environment"] = forms.ChoiceField(required=False, choices=environments)
        self.fields["recipe"] = forms.ChoiceField(label="Run with", required=False, choices=recipes)

    def clean_spending_limit(self) -> Any:
        limit = self.cleaned_data["spending_limit"]
        if limit == 0:
            raise forms.ValidationError("Enter more than $0, or leave it empty.")
        return limit

    def clean_notes(self) -> str:
        return self.cleaned_data["notes"].replace("\r\n", "\n")

    def valid_data(self) -> dict[str, Any]:
        """The fields without errors, so that one half-typed value does not keep the others from being saved."""
        self.is_valid()
        return self.cleaned_data

    def differences(self) -> list[tuple[Any, Any, Any]]:
        """Label, saved value and this form's value, wherever the two differ."""
        differing = [name for name, value in self.valid_data().items() if (value or None) != self._saved(name)]
        return [(self[name].label, self.initial[name], self[name].data) for name in differing]

    def _saved(self, name: str) -> Any:
        return getattr(self._draft, name) or None


@member_required()
@require_http_methods(["GET", "POST"])
def drafts(request: MemberRequest) -> HttpResponse:
    if request.method == "POST":
        choices = {name: request.POST[name] for name in ("environment", "recipe") if request.POST.get(name)}
        return redirect("draft", create_draft(request.member, choices).id)
    page = paged(request, drafts_of(request.member))
    rows = [(draft, title_of(draft), find_entry(draft.environment or "")) for draft in page["rows"]]
    saved = [row for row in listings(request.member) if row.saved]
    return render(request, "drafts/list.html", page | {"rows": rows, "saved": saved})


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
@require_http_methods(["GET", "POST"])
@never_cache
def editor(request: MemberRequest, draft_id: UUID) -> HttpResponse:
    """htmx posts the form as the user types, and gets back only the state of the save."""
    draft = get_draft(request.member, draft_id)
    if request.method == "GET":
        return _show(request, draft, DraftForm(draft), draft.version)
    form, seen = DraftForm(draft, request.POST), _posted_version(request)
    try:
        # Without its unreadable field, the save could look like a repeat and pass over another tab's change to it.
        if form.errors and seen != draft.version:
            raise VersionConflict(draft)
        draft = change_draft(request.member, draft, form.valid_data() | {"version": seen})
    except VersionConflict as overtaken:
        # The form keeps its old version, so it stays in conflict until the user has chosen.
        return _show(request, overtaken.draft, DraftForm(overtaken.draft, request.POST), seen, overtaken=True)
    if form.errors or "review" not in request.POST:
        return _show(request, draft, form, draft.version)
    url = reverse("draft-review", args=[draft.id])
    return HttpResponseClientRedirect(url) if request.htmx else redirect(url)


def _posted_version(request: MemberRequest) -> int:
    """The version that the page showed, or that the user chose to overwrite. No draft has version 0."""
    text = request.POST.get("overwrite") or request.POST.get("version", "")
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def _show(request: MemberRequest, draft: Draft, form: DraftForm, seen: int, *, overtaken: bool = False) -> HttpResponse:
    context = {"draft": draft, "title": title_of(draft), "form": form, "version": seen, "overtaken": overtaken}
    if request.htmx:
        # Half-typed values are normal here, and a browser would log each 4xx as an error.
        return render(request, "drafts/save_state.html", context)
    return render(request, "drafts/edit.html", context, status=409 if overtaken else 400 if form.errors else 200)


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
    return render(request, "drafts/review.html", context | preview_context(review(request.member, draft), body))


@member_required(Role.MEMBER)
@require_POST
def launch(request: MemberRequest, draft_id: UUID) -> HttpResponse:
    draft, seen = get_draft(request.member, draft_id), {"version": _posted_version(request)}
    return redirect("run", run_id=launch_draft(request.member, draft, seen, launch_key(request)).id)
