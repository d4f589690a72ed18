"""The recipe builder's page, and importing, exporting and removing recipes."""

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from console.downloads import recipe_response
from console.web.access import MemberRequest, member_required
from console.web.builder_form import BuilderForm
from console.web.builder_start import builder_start, task_choices
from console.web.editing import Shown, stale_error
from recipes.actions.deletion import remove_recipe
from recipes.actions.launch import qualify
from recipes.actions.team_recipes import save_recipe
from recipes.building.choices import MAX_FILE_BYTES, read_recipe_file
from recipes.definition import Recipe
from recipes.queries.availability import default_availability
from recipes.queries.recipes import get_recipe, name_of, recipes_of
from teams.models import Role
from teams.refusals import Refused


@member_required(Role.MEMBER)
@require_http_methods(["GET", "POST"])
def new_recipe(request: MemberRequest) -> HttpResponse:
    team, start, status = request.member.team, builder_start(request), 200
    form = BuilderForm(team, start, request.POST if request.method == "POST" else None) if start else None
    newest = {name_of(recipe.id): recipe.id for recipe in recipes_of(team)}
    shown, name = Shown(newest, request), request.POST.get("id", "").strip()
    if form and shown.is_stale(name):
        form.add_error(None, stale_error(f"someone saved {newest[name]}"))
        status = 409
    elif request.method == "POST":
        status = 400
        if form and form.is_valid():
            try:
                return _saved(request, *save_recipe(request.member, form.body()))
            except Refused as refusal:
                form.show_refusal(refusal)
                status = refusal.status
    family = start and start.tasks.declared.family(start.tasks.name)
    context = {"start": start, "form": form, "shown": shown, "family": family, "task_choices": task_choices(team)}
    return render(request, "building/builder.html", context | {"refused": status != 200}, status=status)


@member_required(Role.MEMBER)
@require_POST
def import_recipe(request: MemberRequest) -> HttpResponse:
    file = request.FILES.get("file")
    if file is None:
        raise Refused("Choose a recipe's TOML or JSON file to import.", "file")
    return _saved(request, *save_recipe(request.member, read_recipe_file(file.read(MAX_FILE_BYTES + 1))))


@member_required()
@require_GET
def export_recipe(request: MemberRequest, recipe_id: str) -> HttpResponse:
    return recipe_response(get_recipe(request.member, recipe_id), request.GET.get("format"))


@member_required(Role.MEMBER)
@require_POST
def remove(request: MemberRequest, recipe_id: str) -> HttpResponse:
    deleted, name = remove_recipe(request.member, get_recipe(request.member, recipe_id)), name_of(recipe_id)
    messages.info(request, f"Deleted {name}." if deleted else f"Archived {name}, so that its runs can be resumed.")
    return redirect("recipes")


def _saved(request: MemberRequest, recipe: Recipe, is_new: bool) -> HttpResponse:
    messages.success(request, f"Saved as {recipe.id}." if is_new else f"{recipe.id} is the same, so nothing changed.")
    if "qualify" in request.POST and not (availability := default_availability(recipe)).available:
        try:
            qualify(request.member, recipe, {"cluster": availability.cluster})
        except Refused as refusal:
            messages.warning(request, refusal.message)
    return redirect("recipe", recipe.id)
